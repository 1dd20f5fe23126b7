"""`CheckpointManager`."""

import contextlib
import dataclasses
import functools
import operator
import warnings
from concurrent.futures import Future, wait
from types import TracebackType
from typing import Any

from torch import nn
from typing_extensions import Self

from .._api import arguments
from .._api.training import units_of
from .._errors import CheckpointError, DamagedError
from . import folder as folders
from . import manifest
from .group import CheckpointGroup
from .history import Entry, History, Run, moment, note_parent
from .load import load
from .locations import Location, PathLike, StorageOptions, is_symlink, location_of, names_in
from .model import LoadResult
from .optimizer import Optimizers, by_name
from .preemption import StopSignals
from .save import Series, save
from .staging import Staging
from .writers import Writers


class CheckpointManager:
    """Keeps the checkpoints of one run in `folder`, as `step-N`. All the model's ranks must use it alike.

    Inside its `with` block, SIGTERM and SIGUSR1 only make `stop_requested` true. Leaving the block waits for
    the last save, and puts the signal handlers back.

    Args:
        folder: A path that all ranks share, or a URL.
        model: Sharded, replicated or plain.
        optimizer: One, or a mapping of names to several.
        keep: How many of the run's checkpoints to keep, or None for all.
        storage_options: For a URL, the arguments of its fsspec file system.
    """

    def __init__(
        self,
        folder: PathLike,
        model: nn.Module,
        optimizer: Optimizers = None,
        *,
        keep: int | None = 3,
        storage_options: StorageOptions = None,
    ) -> None:
        units_of(model, "CheckpointManager")
        by_name(optimizer)
        self._folder, self._keep = location_of(folder, storage_options), arguments.count("keep", keep, 1)
        self._model, self._optimizer = model, optimizer
        self._staging, self._signals = Staging(lasting=True), StopSignals()
        self._saving: Future[None] | None = None
        self._history = History(self._folder)
        self._damaged: set[str] = set()
        """The identities of the checkpoints that `resume` has passed over."""
        self._stopping = False
        self._everyone: CheckpointGroup | None = None

    def __enter__(self) -> Self:
        self._signals.catch()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        try:
            self.wait()
        except CheckpointError:
            if error is None:  # Else the first error says more.
                raise
        finally:
            self._staging = Staging(lasting=True)
            self._signals.release()

    def resume(self) -> LoadResult | None:
        """Load the newest intact checkpoint of the run that saved last.

        Returns:
            Its `LoadResult`, with `.step`. None if the folder has no checkpoint, not even a damaged one.

        Raises:
            CheckpointError: On all ranks, if all that run's checkpoints are damaged, if the newest is another
                model's, or if the disk or the store fails.
        """
        self.wait()
        group = self._group("CheckpointManager.resume")
        self._damaged.clear()
        problems: list[str] = []
        for step in reversed(group.from_first(self._history.to_resume)):
            try:
                loaded = load(group, functools.partial(self._at, step), self._model, self._optimizer)
            except DamagedError as error:
                self._damaged.update(group.from_first(functools.partial(self._saves_at, step)))
                problems.append(f"{self._at(step)}: {error}")
                continue
            for problem in problems:
                group.from_first(functools.partial(warnings.warn, f"Passing over {problem}", stacklevel=6))
            return dataclasses.replace(loaded, step=step)
        if problems:
            raise DamagedError(
                f"Every checkpoint of the last run in {self._folder} is damaged. Repair one, or give another "
                f"folder to start from nothing. The newest of {len(problems)} is {problems[0]}"
            )
        return None

    def save(
        self, step: int, *, extra: Any = None, rank_extra: Any = None, trainable_only: bool = False
    ) -> None:
        """Copy the state to host memory, and write it in the background. Keywords as in `save_checkpoint`.

        Raises:
            CheckpointError: On all ranks, also if the save before this one has failed.
        """
        self.wait()
        number = -1
        with contextlib.suppress(TypeError):  # A counter that is a tensor may change while the save runs.
            number = -1 if isinstance(step, bool) else operator.index(step)

        def location() -> Location:
            if number < 0:
                raise arguments.wrong("step", step, "an integer of at least 0")
            return self._at(number)

        planned: list[Run] = []
        began = moment()

        def before_begin(writers: Writers) -> dict[str, Any]:
            planned.append(self._make_way(number, writers))
            return {"step": number, "run": dataclasses.asdict(planned[0])}

        def after_commit(identity: str, writers: Writers) -> None:
            note_parent(self._model, self._at(number), identity, began)
            if self._history.origin_of(self._model) == identity:  # Else the program has gone back meanwhile.
                self._prune(number, planned[0], writers)

        series = Series(self._staging, before_begin, after_commit)
        self._saving = save(
            location, self._model, self._optimizer, extra, rank_extra, trainable_only, False, series
        )

    def wait(self) -> None:
        """Return when the last save is complete, or raise its error."""
        if saving := self._saving:
            wait([saving])
            self._saving = None
            saving.result()

    def stop_requested(self) -> bool:
        """Whether any rank has had SIGTERM or SIGUSR1. All ranks must ask, and all get the same answer.

        It takes two small messages between the hosts, and none on the device.
        """
        if not self._signals.were_caught:
            raise CheckpointError(
                "stop_requested needs the signal handlers: use the manager in a with block."
            )
        if not self._stopping:
            group = self._everyone = self._everyone or self._group("CheckpointManager.stop_requested")
            for runtime in dict.fromkeys(filter(None, (*group.runtimes, group.runtime))):
                runtime.sync_ranks("asking whether to stop")
            assert group.runtime is not None
            self._stopping = any(group.runtime.comm.control.bitwise_or(bytes([self._signals.arrived])))
        return self._stopping

    def steps(self) -> list[int]:
        """Those with a checkpoint, of any run, once the last save has ended. One rank may ask alone."""
        wait([self._saving] if self._saving else [])
        found = {step: names_in(self._at(step)) for step in self._history.list_steps()}
        return [
            step
            for step, names in found.items()
            if manifest.NAME in names and not folders.identities_in(names) & self._damaged
        ]

    def _group(self, api: str) -> CheckpointGroup:
        group = CheckpointGroup(self._model, api)
        group.join_stages(lambda: self._folder)
        return group

    def _at(self, step: int) -> Location:
        return self._history.at(step)

    def _saves_at(self, step: int) -> list[str]:
        return sorted(folders.identities_in(names_in(self._at(step))))

    def _saves_in(self, entry: Entry) -> set[str]:
        """Finished or not."""
        return folders.identities_in(entry.names) | self._history.drafts.get(entry.step, set())

    def _make_way(self, step: int, writers: Writers) -> Run:
        """On the first rank. Finds the save's `Run`, and keeps another run's checkpoint that it replaces."""
        entries, path = self._history.update(lambda each: each == step), self._at(step)
        writers.refuse_others(self._folder, (save for entry in entries for save in self._saves_in(entry)))
        old = next((entry for entry in entries if entry.step == step), Entry(step, []))
        if is_symlink(path) or (old.identity and not old.is_managed):
            raise CheckpointError(f"No manager saved {path} as this step, so it is not replaced.")
        run = self._history.next_run(step, self._model, self._damaged)
        if old.identities and not _is_only_of(run, old):
            folders.keep_as(path, self._folder / f"abandoned-{path.name}.{min(old.identities)}")
        return run

    def _prune(self, newest: int, run: Run, writers: Writers) -> None:
        """On the first rank, once `newest` is complete. Other runs' checkpoints and damaged ones stay."""
        try:
            entries = self._history.update(lambda step: step == newest)
            older = [entry for entry in entries if entry.step < newest]
            if self._keep is not None:
                steps = {entry.step for entry in older if entry.identity in run.earlier}
                own = [entry for entry in self._history.update(steps.__contains__) if entry.step in steps]
                full = [entry for entry in own if entry.has_all_files and entry.identity in run.earlier]
                for entry in full[: max(len(full) + 1 - self._keep, 0)]:
                    if _is_only_of(run, entry):
                        folders.discard(self._at(entry.step), entry.identity)
            for entry in older:
                if manifest.NAME in entry.names or is_symlink(self._at(entry.step)):
                    continue
                if not writers.others_in(self._saves_in(entry)):
                    folders.discard(self._at(entry.step), None)
        except (OSError, CheckpointError) as error:
            warnings.warn(f"Old checkpoints in {self._folder} were not removed: {error}", stacklevel=1)


def _is_only_of(run: Run, entry: Entry) -> bool:
    """Whether a manager saved it for this run, and no run that was left behind shares it."""
    return entry.is_managed and entry.identity in run.earlier and entry.serial >= run.since
