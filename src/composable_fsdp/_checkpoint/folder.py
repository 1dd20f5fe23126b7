"""Replaces a checkpoint in one step.

Note [One step]: each save has an identity, which is in the name of every file that it writes. So it writes
beside the old files, and a new manifest switches over. On a disk the save renames its pending file to that,
and a folder that does not exist yet is built under a hidden name, so that it appears whole or not at all. In
a store the save writes the manifest, which is one step there.

Note [Sweeping]: a save's pending file exists before its other files, and to remove it cancels the save. Only
then is the manifest read, to learn which files to keep. So even two jobs that save to one path can't leave it
without a checkpoint. A store can't look for the pending file and write the manifest at once. So a save there
first raises a flag, and then looks, while a sweep first cancels, and then looks for flags. One of the two
sees the other: the save gives up, or the sweep leaves its files.
"""

import contextlib
import errno
import hashlib
import os
import re
import secrets
import shutil
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from .._errors import CheckpointError
from . import manifest
from .locations import Location, exists, is_file, make_parents, names_in, remove, sync_folder
from .remote import RemotePath, StoreError
from .visibility import appears, exists_now, is_on_a_local_disk
from .writers import Writers

_ID = "(?P<id>[0-9a-f]{16})"
_MARK = re.compile(rf"\.{_ID}\.(?P<kind>pending|notes|discarded|committing-(?P<time>\d+))")
FLAG_SECONDS = 3600
"""A save whose flag is this old has been killed. No library tries a request for so long."""


def _identity_in(name: str) -> str | None:
    found = manifest.DATA_FILE.fullmatch(name) or _MARK.fullmatch(name)
    return found["id"] if found else None


def _marked(names: list[str], *kinds: str) -> set[str]:
    return {found["id"] for found in map(_MARK.fullmatch, names) if found and found["kind"] in kinds}


def _committing(names: list[str]) -> set[str]:
    flags = (found for found in map(_MARK.fullmatch, names) if found and found["time"])
    return {flag["id"] for flag in flags if time.time() - int(flag["time"]) < FLAG_SECONDS}


def _hidden_prefix(path: Path) -> str:
    """Short enough for any name that the file system allows."""
    name = os.fsencode(path.name)
    return f".{path.name if len(name) < 200 else hashlib.sha256(name).hexdigest()}"


def _refuse_foreign(path: Location, names: list[str]) -> None:
    if not names and is_file(path):
        raise CheckpointError(f"{path} is a file, not a checkpoint, so it is not replaced.")
    if manifest.NAME in names:
        try:
            manifest.read(path)
            return
        except (manifest.NewerFormatError, StoreError):
            raise
        except CheckpointError:
            if manifest.is_among(names):
                return  # a damaged checkpoint must not cost the run its next one
    ignored = ("lost+found", ".DS_Store")
    if foreign := [name for name in names if not _identity_in(name) and name not in ignored]:
        raise CheckpointError(
            f"{path} is not a checkpoint, and holds {foreign[0]}, so it is not replaced. Use a new folder."
        )


def _drafts_beside(path: Path) -> dict[str, str]:
    """The name and the identity of each."""
    pattern = re.compile(rf"{re.escape(_hidden_prefix(path))}\.{_ID}\.(partial|notes)")
    return {found[0]: found["id"] for found in map(pattern.fullmatch, names_in(path.parent)) if found}


def identities_in(names: list[str]) -> set[str]:
    return {who for who in map(_identity_in, names) if who}


def _refuse_other_writers(path: Location, writers: Writers) -> None:
    if writers.may_meet_others:
        # The drafts come first, since one may be renamed to `path` meanwhile.
        drafts = _drafts_beside(path).values() if isinstance(path, Path) else ()
        writers.refuse_others(path, {*drafts, *identities_in(names_in(path))})


def _sweep_beside(path: Path, only: str | None) -> None:
    # The notes go last, since the other ranks of a background save wait for that.
    for name, identity in sorted(_drafts_beside(path).items(), key=lambda item: item[0].endswith(".notes")):
        if only in (None, identity):
            # Out of its owner's reach first, which could otherwise commit half a folder.
            doomed = path.with_name(f"{_hidden_prefix(path)}.{secrets.token_hex(8)}.partial")
            remove(path.with_name(name).rename(doomed))


def _sweep_inside(path: Location, identities: set[str]) -> None:
    """A mark of a discarded checkpoint goes last, so that what is left is always known for ours."""
    for identity in identities:
        remove(path / f".{identity}.pending")
    names = names_in(path) if identities else []
    doomed = identities - _committing(names) - {manifest.read(path)["id"] if manifest.NAME in names else None}
    for name in sorted(names, key=lambda name: name.endswith(".discarded")):
        if _identity_in(name) in doomed:
            remove(path / name)


def sweep(path: Location, only: str | None = None) -> None:
    """Remove what the saves to `path` have left, or one of them, but for the current checkpoint."""
    if isinstance(path, Path):
        with contextlib.suppress(OSError):
            _sweep_beside(path, only)
    with contextlib.suppress(OSError, CheckpointError):
        names = names_in(path)
        doomed = {who for who in identities_in(names) if only in (None, who)}
        if manifest.NAME not in names:  # What a kill leaves must not look like a checkpoint that has lost it.
            for who in doomed & _with_data(names):
                with contextlib.suppress(OSError):  # The disk may be full.
                    (path / f".{who}.discarded").touch()
        _sweep_inside(path, doomed)


def discard(path: Location, identity: str | None) -> None:
    """Remove the checkpoint with that identity, and what unfinished saves have left. Other files stay."""
    if identity:
        (path / f".{identity}.discarded").touch()
        remove(path / manifest.NAME)
    if isinstance(path, Path):
        _sweep_beside(path, None)
    marked = _debris(names_in(path))
    for each in marked - {identity}:
        (path / f".{each}.discarded").touch()
    _sweep_inside(path, marked)
    if marked and not names_in(path):
        with contextlib.suppress(FileNotFoundError):
            path.rmdir()


def _with_data(names: list[str]) -> set[str]:
    return {found["id"] for found in map(manifest.DATA_FILE.fullmatch, names) if found}


def _debris(names: list[str]) -> set[str]:
    """The saves that are marked as unfinished or discarded, or of which nothing but marks is left."""
    return _marked(names, "pending", "discarded") | (identities_in(names) - _with_data(names))


def finished_in(names: list[str]) -> set[str]:
    """The saves that have been committed and not discarded, as far as the names of the files tell."""
    return _with_data(names) - _debris(names)


def is_unfinished(names: list[str]) -> bool:
    """Whether a folder with these files, and no manifest, is from a save or a removal that was cut short."""
    return not finished_in(names)


def _duplicate(source: Location, target: Location) -> None:
    if isinstance(source, RemotePath):
        assert isinstance(target, RemotePath)
        return source.copy_to(target)
    assert isinstance(target, Path)
    if exists(target) and source.samefile(target):
        return
    target.unlink(missing_ok=True)
    try:
        os.link(source, target)
    except OSError:  # Not all file systems have hard links.
        shutil.copyfile(source, target)
        with open(target, "rb") as file:
            os.fsync(file.fileno())


def keep_as(path: Location, target: Location) -> None:
    """Give the checkpoint, intact or damaged, a second path, so that a save can replace it at the first."""
    names = names_in(path)
    target.mkdir(exist_ok=True)
    with ThreadPoolExecutor(16) as pool:
        data = filter(manifest.DATA_FILE.fullmatch, names)
        list(pool.map(lambda name: _duplicate(path / name, target / name), data))
    if manifest.NAME in names:
        _duplicate(path / manifest.NAME, target / manifest.NAME)
    if isinstance(target, Path):
        sync_folder(target)
        sync_folder(target.parent)


@dataclass(frozen=True)
class Draft:
    """A save in progress. The first rank begins and commits it."""

    path: Location
    identity: str
    is_new: bool
    """Whether it is built under a hidden name."""

    @staticmethod
    def begin(path: Location, writers: Writers | None = None) -> "Draft":
        draft = Draft(path, secrets.token_hex(8), isinstance(path, Path) and not exists_now(path))
        _refuse_foreign(path, names := names_in(path))
        if writers:
            _refuse_other_writers(path, writers)
            writers.sign(draft.identity)
        if isinstance(path, Path):
            make_parents(path)
        if names or isinstance(path, Path):
            sweep(path)
        try:
            draft.folder.mkdir(exist_ok=True)
            draft.pending.touch()
            if writers:  # Of two groups that begin at once, at least one now sees the other.
                _refuse_other_writers(path, writers)
        except (OSError, CheckpointError):
            draft.abandon()
            raise
        return draft

    def _beside(self, kind: str) -> Path:
        assert isinstance(self.path, Path)
        return self.path.with_name(f"{_hidden_prefix(self.path)}.{self.identity}.{kind}")

    @property
    def folder(self) -> Location:
        return self._beside("partial") if self.is_new else self.path

    @property
    def pending(self) -> Location:
        return self.folder / f".{self.identity}.pending"

    @property
    def notes(self) -> Location:
        """Where the ranks of a background save talk. It stays in place when the save is committed."""
        return self._beside("notes") if self.is_new else self.path / f".{self.identity}.notes"

    def file_of(self, rank: int) -> Location:
        return self.folder / manifest.data_file(rank, self.identity)

    def require_visible(self, first_path: str, first_host: str) -> None:
        """It waits only where a cache may be in the way: not for another path, or another host's disk."""
        if exists_now(self.pending):
            return
        is_unshared = first_host != socket.gethostname() and is_on_a_local_disk(self.pending)
        if first_path != str(self.path) or is_unshared or not appears(self.pending):
            raise CheckpointError(
                f"What the first rank wrote to {first_path} is not at {self.path} on this rank. All "
                "ranks must give the same path, on a file system that they share, and no other job may "
                "save there."
            )

    def commit(self, text: str) -> None:
        if isinstance(self.path, RemotePath):
            self._commit_in_store(self.path, text)
        else:
            self._commit_on_disk(self.path, text)

    def _cancelled(self) -> CheckpointError:
        return CheckpointError(f"Another save to {self.path} has started, and has cancelled this one.")

    def _commit_in_store(self, path: RemotePath, text: str) -> None:
        """If a request fails the flag stays, since the manifest may yet arrive."""
        flag = path / f".{self.identity}.committing-{int(time.time())}"
        flag.touch()
        if not exists(self.pending):
            flag.unlink()
            raise self._cancelled()
        (path / manifest.NAME).write_bytes(text.encode())
        with contextlib.suppress(OSError):
            self.pending.unlink()
            flag.unlink()

    def _commit_on_disk(self, path: Path, text: str) -> None:
        folder = self._beside("partial") if self.is_new else path
        pending = folder / self.pending.name
        if not exists(pending):
            raise self._cancelled()
        with open(pending, "r+b") as file:  # must not make it anew: see Note [Sweeping]
            file.write(text.encode())
            file.flush()
            os.fsync(file.fileno())
        sync_folder(folder)
        os.replace(pending, folder / manifest.NAME)
        sync_folder(folder)
        if self.is_new:
            try:
                os.rename(folder, path)
            except OSError as error:
                if error.errno not in (errno.ENOTEMPTY, errno.EEXIST) or exists(path / manifest.NAME):
                    raise
                self._move_in(folder, path)
            sync_folder(path.parent)

    def _move_in(self, folder: Path, path: Path) -> None:
        """The program has made the folder meanwhile, for files of its own such as a tokenizer's."""
        pending = path / self.pending.name
        os.rename(folder / manifest.NAME, pending)
        for name in os.listdir(folder):
            os.rename(folder / name, path / name)
        sync_folder(path)
        os.replace(pending, path / manifest.NAME)
        sync_folder(path)

    def abandon(self) -> None:
        sweep(self.path, self.identity)
