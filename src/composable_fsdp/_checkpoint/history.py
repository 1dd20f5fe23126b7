"""The checkpoints in a manager's folder, and which of them belong to the run that saved last.

Note [Runs]: a run that goes back to an earlier checkpoint leaves the later ones behind, so the highest step
need not be the newest. Clocks can't tell either, since hosts disagree. So each save has a `Run` in its
manifest, which puts it after all that the folder held, and names the checkpoints that led to it.
"""

import dataclasses
import itertools
import re
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn

from .._errors import CheckpointError
from . import folder as folders
from . import manifest
from .locations import Location, is_file, is_symlink, names_in
from .remote import RemotePath, StoreError
from .visibility import exists_now

_STEP = re.compile(r"step-(0|[1-9][0-9]*)")
_DRAFT = re.compile(rf"\.{_STEP.pattern}\.(?P<id>[0-9a-f]{{16}})\.(partial|notes)")

_parents: weakref.WeakKeyDictionary[nn.Module, dict[str, tuple[int, str]]] = weakref.WeakKeyDictionary()
"""For each folder, the last moment at which a model was loaded from it or saved to it, and that identity."""
_moments = itertools.count()
_noting = threading.Lock()


def moment() -> int:
    """Orders this process's loads and saves. A save counts from its start, since a load may overtake it."""
    return next(_moments)


def note_parent(model: nn.Module, checkpoint: Location, identity: str, when: int) -> None:
    with _noting:
        parents, folder = _parents.get(model, {}), str(checkpoint.parent)
        _parents[model] = parents | {folder: max((when, identity), parents.get(folder, (-1, "")))}


@dataclass(frozen=True)
class Run:
    """The manifest's field `run`. docs/checkpoint-format.md describes it."""

    serial: int
    since: int
    earlier: list[str]
    others: list[str]

    @staticmethod
    def in_manifest(fields: dict[str, Any]) -> "Run | None":
        if "run" not in fields:
            return None
        return Run(*(fields["run"][field.name] for field in dataclasses.fields(Run)))


@dataclass(frozen=True)
class Entry:
    """What is in one step's folder."""

    step: int
    names: list[str]
    identity: str | None = None
    """None if there is no manifest that can be read."""
    is_managed: bool = False
    """Whether a manager saved it as this step, unlike a copy or a link."""
    serial: int = 0
    """0 if it is not managed, or has no `Run`."""
    has_all_files: bool = False

    @property
    def identities(self) -> set[str]:
        return {self.identity} if self.identity else folders.finished_in(self.names)

    @property
    def is_checkpoint(self) -> bool:
        """Whether it is a checkpoint, be it intact or damaged."""
        return manifest.NAME in self.names or not folders.is_unfinished(self.names)


class History:
    """One manager's knowledge of its folder. It reads a manifest once, however many checkpoints are kept."""

    def __init__(self, folder: Location) -> None:
        self.folder = folder
        self._entries: dict[int, Entry] = {}
        self.drafts: dict[int, set[str]] = {}
        """The identities of the saves under a hidden name, at the last listing."""

    def at(self, step: int) -> Location:
        return self.folder / f"step-{step}"

    def list_steps(self) -> list[int]:
        """Those with a folder or a hidden draft, in ascending order."""
        names = names_in(self.folder)
        if not names and exists_now(self.folder):
            if is_file(self.folder):
                raise CheckpointError(f"{self.folder} is a file. Give a folder.")
            names = names_in(self.folder)
        if not names and isinstance(self.folder, RemotePath):
            self.folder.require_bucket()
        if manifest.is_among(names):
            raise CheckpointError(f"{self.folder} is a checkpoint itself. Give the folder that holds them.")
        self.drafts = {}
        for draft in filter(None, map(_DRAFT.fullmatch, names)):
            self.drafts.setdefault(int(draft[1]), set()).add(draft["id"])
        return sorted({int(found[1]) for found in map(_STEP.fullmatch, names) if found} | set(self.drafts))

    def update(self, again: Callable[[int], bool] = lambda _: False) -> list[Entry]:
        """All entries. Those of the steps that `again` picks are read anew, as are all without a manifest."""
        known = {step: entry for step, entry in self._entries.items() if entry.identity and not again(step)}
        self._entries = {step: known.get(step) or self._read(step)[0] for step in self.list_steps()}
        return list(self._entries.values())

    def _read(self, step: int) -> tuple[Entry, Run | None]:
        names = names_in(path := self.at(step))
        if manifest.NAME not in names:
            return Entry(step, names), None
        try:
            fields = manifest.read(path)
        except StoreError:
            raise
        except CheckpointError:
            return Entry(step, names), None
        is_managed = fields.get("step") == step and not is_symlink(path)
        run = Run.in_manifest(fields) if is_managed else None
        has_all_files = {file["name"] for file in fields["files"]} <= set(names)
        return Entry(step, names, fields["id"], is_managed, run.serial if run else 0, has_all_files), run

    def _run_of(self, entry: Entry) -> Run | None:
        """Each names all the others, which is too much to keep. So this reads the entry anew."""
        if not entry.serial:
            return None
        self._entries[entry.step], run = self._read(entry.step)
        return run

    def _checkpoints(self) -> list[Entry]:
        return [entry for entry in self._entries.values() if entry.is_checkpoint]

    def _leading_to(self, last: Entry, run: Run | None) -> list[Entry]:
        if run is None:
            return [entry for entry in self._checkpoints() if entry.step <= last.step and not entry.serial]
        members = {*run.earlier, *last.identities}
        return [e for e in self._checkpoints() if e.step <= last.step and e.identities & members]

    def _last_run(self) -> tuple[list[Entry], Run | None, list[Entry]]:
        """Its checkpoints, its latest `Run`, and the checkpoints that have come since and have none."""
        found = self._checkpoints()
        last = max(found, key=lambda entry: (entry.serial, entry.step), default=None)
        if last is None or not last.serial:
            return found, None, []
        run = self._run_of(last)
        if run is None or self._entries[last.step] != last:  # It has changed since it was first read.
            return self._last_run()
        seen = {*run.earlier, *run.others}
        later = [e for e in found if not e.serial and e.identities and not e.identities & seen]
        return self._leading_to(last, run) + [e for e in later if e.step > last.step], run, later

    def to_resume(self) -> list[int]:
        """The steps of the run that saved last, oldest first."""
        self.update(lambda _: True)
        line, _, later = self._last_run()
        if unplaced := [entry for entry in later if entry not in line and not entry.identity]:
            raise CheckpointError(
                f"{self.at(unplaced[0].step)} was saved after {self.at(line[-1].step)}, so that run was "
                f"left behind, but its {manifest.NAME} is missing or can't be read. Repair it, or move it "
                "away and load the checkpoint that you want with load_checkpoint."
            )
        return [entry.step for entry in line]

    def next_run(self, step: int, model: nn.Module, damaged: set[str]) -> Run:
        """The `Run` that a save of `model` as `step` belongs to, by the entries of the last update."""
        line, run, _ = self._last_run()
        found = self._checkpoints()
        intact = [entry for entry in line if entry.has_all_files and entry.identity not in damaged]
        origin = self.origin_of(model)
        if origin is None:  # Nothing of this folder was loaded, so only the step can tell.
            goes_back = any(entry.step >= step for entry in intact)
            earlier = [] if goes_back else intact
        elif start := next((entry for entry in line if origin in entry.identities), None):
            earlier = [entry for entry in line if entry.step <= start.step]
            goes_back = any(entry.step > min(start.step, step) for entry in intact)
        elif start := next((entry for entry in found if entry.identity == origin), None):
            earlier, goes_back = self._leading_to(start, self._run_of(start)), True
        else:
            earlier, goes_back = [], True
        # A manifest that can't be read may be repaired, and must then still come before this one.
        serial = max((e.serial for e in found), default=0) + sum(not e.identity for e in found) + 1
        own_ids = {e.identity for e in earlier if e.identity and e.step <= step} - damaged
        other_ids = {identity for entry in found for identity in entry.identities} - own_ids
        since = serial if goes_back else run.since if run else 0
        return Run(serial, since, sorted(own_ids), sorted(other_ids))

    def origin_of(self, model: nn.Module) -> str | None:
        """What the model was last loaded from or saved as, in this folder or as a copy of what is there."""
        present = {entry.identity for entry in self._entries.values()}
        noted = [
            (when, identity)
            for folder, (when, identity) in _parents.get(model, {}).items()
            if folder == str(self.folder) or identity in present
        ]
        return max(noted)[1] if noted else None
