"""Where files are: a `pathlib.Path`, or a `RemotePath` with the same methods. Here is where they differ."""

import contextlib
import errno
import os
import re
import shutil
import stat
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from .._errors import CheckpointError
from .remote import RemotePath, is_url
from .secrecy import printable_url
from .uploads import Write

Location = Path | RemotePath
PathLike = str | os.PathLike[str]
StorageOptions = Mapping[str, Any] | None

_FLUSH_BYTES = 8 << 20


def location_of(path: object, options: StorageOptions = None) -> Location:
    """What a user gave. A local path is made absolute, and without links."""
    if isinstance(path, RemotePath):
        return path
    if not isinstance(path, str | bytes | os.PathLike):
        raise CheckpointError(f"path must be a string or a Path, not a {type(path).__name__}.")
    if not isinstance(options, Mapping | None):
        raise CheckpointError(f"storage_options must be a dict, not a {type(options).__name__}.")
    text = re.sub(r"^(file|local)://(?=/)", "", os.fsdecode(path))
    if not text.strip():
        raise CheckpointError("path is empty.")
    if is_url(text):
        return RemotePath.of(text, options or {})
    if scheme := re.match(r"[A-Za-z][A-Za-z0-9+.-]+:/", text):
        raise CheckpointError(
            f"{scheme[0]}... is a URL that has lost a slash, as a Path does. Give it as a string."
        )
    return Path(os.path.realpath(os.path.expanduser(text)))


def local_path_of(path: object) -> Path:
    """For what another library writes."""
    if isinstance(path, str) and is_url(path) and not path.startswith("file://"):
        raise CheckpointError(f"{printable_url(path)} is a URL. Give a path on a mounted file system.")
    return Path(str(location_of(path)))


def names_in(folder: Location) -> list[str]:
    """Sorted. None if there is no such folder, as in a store that knows only objects."""
    try:
        return sorted(entry.name for entry in folder.iterdir())
    except (FileNotFoundError, NotADirectoryError):
        return []


def _status(path: Path, *, follow_links: bool = True) -> os.stat_result | None:
    """None if nothing is there. Any other failure raises.

    From Python 3.14 on, `Path.exists` and its like answer False to every error. A disk that fails for a
    moment would then look like a checkpoint that has lost a file. So use the functions below instead.
    """
    try:
        return os.stat(path, follow_symlinks=follow_links)
    except (FileNotFoundError, NotADirectoryError):
        return None


def size_of(path: Location) -> int | None:
    """None if it is no file."""
    if isinstance(path, RemotePath):
        return path.size()
    status = _status(path)
    return status.st_size if status and stat.S_ISREG(status.st_mode) else None


def exists(path: Location) -> bool:
    return path.exists() if isinstance(path, RemotePath) else _status(path) is not None


def is_file(path: Location) -> bool:
    return size_of(path) is not None


def is_dir(path: Location) -> bool:
    if isinstance(path, RemotePath):
        return path.is_dir()
    status = _status(path)
    return status is not None and stat.S_ISDIR(status.st_mode)


def is_symlink(path: Location) -> bool:
    status = None if isinstance(path, RemotePath) else _status(path, follow_links=False)
    return status is not None and stat.S_ISLNK(status.st_mode)


def remove(path: Location) -> None:
    """A file, or a folder of our own with the files in it."""
    if isinstance(path, RemotePath) and path.suffix == ".notes":
        for name in names_in(path):
            (path / name).unlink()
        with contextlib.suppress(FileNotFoundError):
            path.rmdir()
    elif isinstance(path, RemotePath):
        with contextlib.suppress(FileNotFoundError):
            path.unlink()
    elif is_dir(path) and not is_symlink(path):
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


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
    if not is_dir(path.parent):
        make_parents(path.parent)
        path.parent.mkdir(exist_ok=True)
        sync_folder(path.parent.parent)


def overwrite(path: Location, data: bytes, room: int) -> None:
    """Replace a small file. On a disk it keeps the `room` that it had, so a full one can't refuse."""
    if isinstance(path, RemotePath):
        path.write_bytes(data)
    else:
        with open(path, "r+b") as file:
            file.write(data.ljust(room))


class Writer:
    """A new file, written from start to end."""

    def __init__(self, write: Write, on_disk: BinaryIO | None = None) -> None:
        self.can_rewind = on_disk is not None
        self.written = self._flushed = 0
        self._write, self._file = write, on_disk

    def write(self, data: bytes | memoryview) -> None:
        self._write(data)
        self.written += len(data)
        waiting = self.written - self._flushed
        if self._file and waiting >= _FLUSH_BYTES and hasattr(os, "posix_fadvise"):
            # Linux starts to write these pages now, which leaves little for fsync to wait for.
            with contextlib.suppress(OSError):
                os.posix_fadvise(self._file.fileno(), self._flushed, waiting, os.POSIX_FADV_DONTNEED)
            self._flushed = self.written

    def rewrite_start(self, data: bytes) -> None:
        assert self._file is not None
        self._file.seek(0)
        self._file.write(data)


@contextlib.contextmanager
def creating(path: Location, size: int) -> Iterator[Writer]:
    """When the block has ended, the file is on the disk or in the store."""
    if isinstance(path, RemotePath):
        with path.uploading(size) as write:
            yield Writer(write)
        return
    with open(path, "xb") as file:
        yield Writer(file.write, on_disk=file)
        file.flush()
        os.fsync(file.fileno())
