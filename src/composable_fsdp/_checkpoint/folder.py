"""Replaces a checkpoint in one step.

Note [One rename]: each save has an identity, which is in the name of every file that it writes. So it
writes beside the old files, and renaming its pending manifest to the real one switches over. A folder
that does not exist yet is built under a hidden name, so that it appears whole or not at all.

Note [Sweeping]: a save's pending manifest exists before its other files. Whoever removes that file has
made sure that the save will never be committed. Only then is the manifest read, to learn which files
to keep. So even two jobs that save to one path can't leave it without a checkpoint.
"""

import contextlib
import errno
import hashlib
import os
import re
import secrets
import shutil
import time
from dataclasses import dataclass
from pathlib import Path

from .._errors import CheckpointError
from . import manifest

_ID = "(?P<id>[0-9a-f]{16})"
_OURS = (manifest.DATA_FILE, re.compile(rf"\.{_ID}\.(pending|notes)"))
VISIBLE_SECONDS = 5.0
"""How long a network file system may take to show one host what another has made."""


def sync_folder(path: Path) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):  # not all file systems can
            raise
    finally:
        os.close(fd)


def make_parents(path: Path) -> None:
    if not path.parent.is_dir():
        make_parents(path.parent)
        path.parent.mkdir(exist_ok=True)
        sync_folder(path.parent.parent)


def _identity_in(name: str) -> str | None:
    return next((found["id"] for pattern in _OURS if (found := pattern.fullmatch(name))), None)


def _hidden_prefix(path: Path) -> str:
    """Short enough for any name that the file system allows."""
    name = os.fsencode(path.name)
    return f".{path.name if len(name) < 200 else hashlib.sha256(name).hexdigest()}"


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def refuse_foreign(path: Path) -> None:
    if not path.is_dir():
        raise CheckpointError(f"{path} is a file, not a checkpoint, so it is not replaced.")
    names = os.listdir(path)
    if manifest.NAME in names:
        try:
            manifest.read(path)
            return
        except manifest.NewerFormatError:
            raise
        except CheckpointError:
            if any(map(manifest.DATA_FILE.fullmatch, names)):
                return  # a damaged checkpoint must not cost the run its next one
    ignored = ("lost+found", ".DS_Store")
    if foreign := sorted(name for name in names if not _identity_in(name) and name not in ignored):
        raise CheckpointError(
            f"{path} is not a checkpoint, and holds {foreign[0]}, so it is not replaced. Use a new folder."
        )


def sweep(path: Path, only: str | None = None) -> None:
    """Remove what the saves to `path` have left, or one of them, but for the current checkpoint."""
    pattern = re.compile(rf"{re.escape(_hidden_prefix(path))}\.{_ID}\.(partial|notes)")
    with contextlib.suppress(OSError):
        for name in os.listdir(path.parent):
            if (found := pattern.fullmatch(name)) and only in (None, found["id"]):
                # Out of its owner's reach first, which could otherwise commit half a folder.
                doomed = path.with_name(f"{_hidden_prefix(path)}.{secrets.token_hex(8)}.partial")
                _remove(path.with_name(name).rename(doomed))
    with contextlib.suppress(OSError, CheckpointError):
        files = {
            name: who for name in os.listdir(path) if (who := _identity_in(name)) and only in (None, who)
        }
        for identity in set(files.values()):
            _remove(path / f".{identity}.pending")
        current = manifest.read(path)["id"] if manifest.NAME in os.listdir(path) else None
        for name, identity in files.items():
            if identity != current:
                _remove(path / name)


@dataclass(frozen=True)
class Draft:
    """A save in progress. The first rank begins and commits it."""

    path: Path
    identity: str
    is_new: bool

    @staticmethod
    def begin(path: Path) -> "Draft":
        draft = Draft(path, secrets.token_hex(8), not path.exists())
        if not draft.is_new:
            refuse_foreign(path)
        make_parents(path)
        sweep(path)
        try:
            draft.folder.mkdir(exist_ok=True)
            draft.pending.touch()
        except OSError:
            draft.abandon()
            raise
        return draft

    def _beside(self, kind: str) -> Path:
        return self.path.with_name(f"{_hidden_prefix(self.path)}.{self.identity}.{kind}")

    @property
    def folder(self) -> Path:
        return self._beside("partial") if self.is_new else self.path

    @property
    def pending(self) -> Path:
        return self.folder / f".{self.identity}.pending"

    @property
    def notes(self) -> Path:
        """Where the ranks of a background save talk. It stays in place when the save is committed."""
        return self._beside("notes") if self.is_new else self.path / f".{self.identity}.notes"

    def file_of(self, rank: int) -> Path:
        return self.folder / manifest.data_file(rank, self.identity)

    def require_visible(self, first_path: str) -> None:
        deadline = time.monotonic() + VISIBLE_SECONDS * (first_path == str(self.path))
        while not self.pending.exists():
            if time.monotonic() >= deadline:
                raise CheckpointError(
                    f"What the first rank wrote to {first_path} is not at {self.path} on this rank. "
                    "All ranks must give the same path, on a file system that they share."
                )
            time.sleep(0.05)

    def commit(self, text: str) -> None:
        if not self.pending.exists():
            raise CheckpointError(f"Another save to {self.path} has started, and has cancelled this one.")
        with open(self.pending, "r+b") as file:  # must not make it anew: see Note [Sweeping]
            file.write(text.encode())
            file.flush()
            os.fsync(file.fileno())
        sync_folder(self.folder)
        os.replace(self.pending, self.folder / manifest.NAME)
        sync_folder(self.folder)
        if self.is_new:
            try:
                os.rename(self.folder, self.path)
            except OSError as error:
                if error.errno not in (errno.ENOTEMPTY, errno.EEXIST) or (self.path / manifest.NAME).exists():
                    raise
                self._move_in()
            sync_folder(self.path.parent)

    def _move_in(self) -> None:
        """The program has made the folder meanwhile, for files of its own such as a tokenizer's."""
        pending = self.path / self.pending.name
        os.rename(self.folder / manifest.NAME, pending)
        for name in os.listdir(self.folder):
            os.rename(self.folder / name, self.path / name)
        sync_folder(self.path)
        os.replace(pending, self.path / manifest.NAME)
        sync_folder(self.path)

    def abandon(self) -> None:
        sweep(self.path, self.identity)
