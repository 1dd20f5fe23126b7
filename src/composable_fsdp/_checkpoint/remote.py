"""Paths in an object store, or in anything else that fsspec reaches.

Note [What a store must do]: write an object whole or not at all, and show a finished write or deletion to
the next read or listing. S3, Google Cloud Storage and Azure's blobs all promise that. Nothing here needs a
rename or a conditional write. Retries and credentials are the library's.
"""

import contextlib
import posixpath
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

from .._errors import CheckpointError
from . import uploads
from .secrecy import hidden, printable_url, secrets_in


class StoreError(CheckpointError, OSError):
    """The store could not be reached, or has refused. That says nothing about what it holds."""


def is_url(text: str) -> bool:
    return bool(re.match(r"[A-Za-z][A-Za-z0-9+._-]+(://|::[A-Za-z].*://)", text))


def _raise_alone(error: Exception) -> NoReturn:
    """The library's error may hold a secret. `from None` only keeps it out of Python's own tracebacks."""
    try:
        raise error from None
    finally:
        error.__context__ = None


def _not_found(ask: Callable[[], object]) -> bool:
    try:
        ask()
    except Exception as error:
        return isinstance(error, FileNotFoundError)
    return False


@dataclass(frozen=True)
class RemotePath:
    """Has those methods of `pathlib.Path` that checkpoints use. Only a missing object is an answer: any other
    failure raises `StoreError`, where fsspec's own `exists` would say no.
    """

    url: str
    """Without secrets."""
    key: str = field(compare=False, repr=False)
    store: Any = field(compare=False, repr=False)
    secrets: tuple[str, ...] = field(compare=False, repr=False)

    @staticmethod
    def of(url: str, options: Mapping[str, Any]) -> "RemotePath":
        path = RemotePath(printable_url(url).rstrip("/"), "", None, secrets_in(url, options))
        try:
            from fsspec.core import url_to_fs

            store, key = url_to_fs(url, **options)
        except ImportError as error:
            remedy = "pip install 'composable-fsdp[s3]' or [gcs], or the store's own package for fsspec"
            cause = hidden(str(error), path.secrets)
            _raise_alone(CheckpointError(f"{path} is a URL, which needs a package ({cause}): {remedy}."))
        except Exception as error:
            _raise_alone(path._failure("open", error))
        return replace(path, key=key.rstrip("/"), store=store)

    def __str__(self) -> str:
        return self.url

    def __truediv__(self, name: str) -> "RemotePath":
        return replace(self, url=f"{self.url}/{name}", key=posixpath.join(self.key, name))

    @property
    def name(self) -> str:
        return posixpath.basename(self.key).partition("?")[0]

    @property
    def suffix(self) -> str:
        return posixpath.splitext(self.name)[1]

    @property
    def parent(self) -> "RemotePath":
        return replace(self, url=posixpath.dirname(self.url), key=posixpath.dirname(self.key))

    def _failure(self, verb: str, error: Exception) -> StoreError:
        return StoreError(f"Can't {verb} {self}: {type(error).__name__}: {hidden(str(error), self.secrets)}")

    @contextlib.contextmanager
    def _asking(self, verb: str, *, may_be_missing: bool = True) -> Iterator[None]:
        try:
            self.store.invalidate_cache()
            yield
        except Exception as error:
            if may_be_missing and isinstance(error, FileNotFoundError):
                _raise_alone(FileNotFoundError(f"{self} does not exist."))
            _raise_alone(self._failure(verb, error))

    # Looking

    def _details(self) -> dict[str, Any]:
        with contextlib.suppress(FileNotFoundError), self._asking("look at"):
            return dict(self.store.info(self.key))
        return {}

    def exists(self) -> bool:
        return bool(self._details())

    def is_dir(self) -> bool:
        return self._details().get("type") == "directory"

    def is_file(self) -> bool:
        return self.size() is not None

    def is_symlink(self) -> bool:
        return False

    def size(self) -> int | None:
        details = self._details()
        return int(details["size"]) if details.get("type") == "file" else None

    def iterdir(self) -> list["RemotePath"]:
        with self._asking("list"):
            keys = [key.rstrip("/") for key in self.store.ls(self.key, detail=False)]
        return [self / posixpath.basename(key) for key in keys if key.strip("/") != self.key.strip("/")]

    def require_bucket(self) -> None:
        """A listing does not tell a bucket that is missing from a folder that has nothing yet.

        Credentials are often good for objects only, and each library has its own error for that. So the
        one answer that counts is that there is no such bucket.
        """
        if bucket := self.key.partition("/")[0]:
            with self._asking("find the bucket of", may_be_missing=False):
                # gcsfs also says so of an empty bucket that it may list and not look at.
                if _not_found(lambda: self.store.info(bucket)):
                    self.store.ls(bucket)

    # Reading

    def read_bytes(self) -> bytes:
        with self._asking("read"):
            return bytes(self.store.cat_file(self.key))

    def read_ranges(self, ranges: Sequence[tuple[int, int]]) -> list[bytes]:
        """A store that can do so is asked for them all at once."""
        starts, stops = map(list, zip(*ranges, strict=True))
        with self._asking("read"):
            pieces: list[bytes] = self.store.cat_ranges(
                [self.key] * len(ranges), starts, stops, on_error="raise"
            )
            for piece, (start, stop) in zip(pieces, ranges, strict=True):
                if isinstance(piece, Exception):  # An older fsspec returns it.
                    raise piece
                if len(piece) != stop - start:
                    raise OSError(f"{len(piece)} bytes came, where {stop - start} were asked for")
        return pieces

    # Writing

    def mkdir(self, exist_ok: bool = True) -> None:
        """Only a store whose paths start at a root has folders. Any other would make a bucket."""
        if self.key.startswith("/"):
            with self._asking("make", may_be_missing=False):
                self.store.makedirs(self.key, exist_ok=exist_ok)

    def rmdir(self) -> None:
        """An empty folder. A bucket with a hierarchical namespace keeps one when its last object is gone."""
        if self.key.startswith("/"):
            with self._asking("remove"):
                self.store.rmdir(self.key)
        elif "/" in self.key and not uploads.speaks(self.store, "s3"):  # Without a slash it is the bucket.
            # It takes a right of its own, and an empty folder does no harm.
            with contextlib.suppress(OSError), self._asking("remove"):
                if self.is_dir():
                    # adlfs's `rmdir` removes only containers. Azure deletes an empty folder like a blob.
                    remove = self.store.rm_file if uploads.speaks(self.store, "abfs") else self.store.rmdir
                    remove(self.key)

    def write_bytes(self, data: bytes) -> None:
        with self._asking("write", may_be_missing=False):
            self.store.pipe_file(self.key, data)

    def copy_to(self, target: "RemotePath") -> None:
        """Within one store, which does it without a download."""
        with self._asking("copy", may_be_missing=False):
            self.store.cp_file(self.key, target.key)

    def touch(self) -> None:
        self.write_bytes(b"")

    def unlink(self) -> None:
        """As S3's, it does not mind if there is no such object."""
        with contextlib.suppress(FileNotFoundError), self._asking("remove"):
            self.store.rm_file(self.key)

    @contextlib.contextmanager
    def uploading(self, size: int) -> Iterator[uploads.Write]:
        """Takes `size` bytes. If the block raises, no object is made."""
        with (
            self._asking("write", may_be_missing=False),
            uploads.uploading(self.store, self.key, size) as write,
        ):
            yield write
