"""Uploads in parts, and stand-ins that answer as gcsfs and adlfs do where they differ from s3fs."""

import asyncio
import contextlib
import http.client
import threading
import urllib.parse

import fsspec
import pytest
from checkpoint.helpers import filled_with
from fsspec.asyn import get_loop
from fsspec.implementations.memory import MemoryFileSystem

from composable_fsdp import CheckpointError, CheckpointManager
from composable_fsdp._checkpoint import uploads
from composable_fsdp._checkpoint.locations import creating
from composable_fsdp._checkpoint.remote import RemotePath

MIB = 1 << 20


class Hierarchical(fsspec.AbstractFileSystem):
    """A bucket with real folders, in memory."""

    cachable = False

    def __init__(self, refusal=None, endpoint=None):
        super().__init__()
        self.memory, self.refusal, self.writes = MemoryFileSystem(), refusal, []
        self.base, self.loop = f"{endpoint}/storage/v1/", get_loop()

    def info(self, path):
        if "/" not in path and self.refusal:
            raise self.refusal
        return self.memory.info(path)

    def ls(self, path, detail=True):
        if "/" not in path and not isinstance(self.refusal, FileNotFoundError | None):
            raise self.refusal
        return self.memory.ls(path, detail)

    def pipe_file(self, path, data):
        self.memory.makedirs(self._parent(path), exist_ok=True)
        self.memory.pipe_file(path, data)

    def open(self, path, mode, block_size):
        file = self.memory.open(path, mode)
        file.write = lambda data, write=file.write: self.writes.append(len(data) / block_size) or write(data)
        return file

    def cat_file(self, path, start=None, end=None):
        return self.memory.cat_file(path, start, end)

    def rm_file(self, path):
        self.memory.rm_file(path)


class Google(Hierarchical):
    protocol = "gs", "gcs"

    def rmdir(self, path):
        self.memory.rmdir(path)

    async def _call(self, method, url, headers=None, data=None, **params):
        """Its XML API is S3's, so the test's own server can answer."""
        if self.refusal:
            raise self.refusal
        where = urllib.parse.urlsplit(url)
        target = f"{where.path}?{where.query or urllib.parse.urlencode(params)}"

        def ask():
            with contextlib.closing(http.client.HTTPConnection("127.0.0.1", where.port)) as connection:
                connection.request(method, target, data, headers or {})
                with connection.getresponse() as answer:
                    if answer.status >= 400:
                        raise OSError(answer.status)
                    return answer.headers, answer.read()

        return await asyncio.to_thread(ask)


class Azure(Hierarchical):
    """Its `rmdir` does nothing to a folder."""

    protocol = "abfs", "az"

    def rm_file(self, path):
        (self.memory.rmdir if self.memory.isdir(path) else self.memory.rm_file)(path)


@pytest.fixture(autouse=True)
def empty_memory(monkeypatch):
    monkeypatch.setattr(MemoryFileSystem, "store", {})
    monkeypatch.setattr(MemoryFileSystem, "pseudo_dirs", ["", "/bucket"])


def path_in(store, key):
    return RemotePath(f"cloud://{key}", key, store, ())


@pytest.mark.parametrize(
    "store",
    [
        lambda: Google(OSError("Forbidden: b/bucket/o")),
        lambda: Google(FileNotFoundError("bucket")),  # It may list the bucket, which is empty.
        lambda: Azure(Exception("AuthorizationFailure")),
    ],
    ids=["forbidden", "empty", "azure"],
)
def test_a_first_resume_needs_no_right_to_the_bucket_itself(store):
    assert CheckpointManager(path_in(store(), "bucket/run"), filled_with(1)).resume() is None
    with pytest.raises(CheckpointError, match="bucket"):
        CheckpointManager(path_in(Google(), "missing/run"), filled_with(1)).resume()


@pytest.mark.parametrize("kind", [Google, Azure])
def test_pruning_leaves_no_folder_behind(kind):
    with CheckpointManager(path_in(store := kind(), "bucket/run"), filled_with(1), keep=1) as manager:
        for step in (1, 2):
            manager.save(step)
    assert [name for name in store.memory.pseudo_dirs if "step" in name] == ["/bucket/run/step-2"]
    path_in(store, "bucket").rmdir()
    assert store.memory.isdir("bucket")


@pytest.fixture
def data(monkeypatch):
    """Five parts, of which three may be under way."""
    for name, value in {"_SINGLE_BYTES": 0, "_PART_BYTES": 5 * MIB, "_UNDER_WAY_BYTES": 15 * MIB}.items():
        monkeypatch.setattr(uploads, name, value)
    return b"".join(bytes([number]) * MIB for number in range(21))


def upload(path, data, after_each=lambda written: None):
    with creating(path, len(data)) as file:
        for start in range(0, len(data), 3 * MIB):
            file.write(data[start : start + 3 * MIB])
            after_each(file.written)


@pytest.mark.parametrize("cloud", ["s3", "google"])
def test_several_parts_are_under_way_and_no_more(server, bucket, data, cloud):
    together, arrived = threading.Barrier(3, timeout=60), []

    def hold_the_first_three(request):
        if any(f"partNumber={number}" in request.query for number in (1, 2, 3)):
            together.wait()

    def is_bounded(written):
        assert written - 5 * MIB * sum("partNumber" in request.query for request in arrived) < 20 * MIB

    server.before, server.after = hold_the_first_three, arrived.append
    google = path_in(Google(endpoint=server.endpoint), f"{bucket.name}/a b")
    upload(RemotePath.of(bucket / "a b", bucket.options()) if cloud == "s3" else google, data, is_bounded)
    assert server.objects(bucket) == {"a b": data} and not together.broken


def test_a_failed_upload_to_google_is_aborted(server, bucket, data):
    server.before = lambda request: "500" if "partNumber=2" in request.query else None
    with pytest.raises(CheckpointError, match="Can't write"):
        upload(path_in(Google(endpoint=server.endpoint), f"{bucket.name}/file"), data)
    assert (server.objects(bucket), server.open_uploads(bucket)) == ({}, 0)


def test_a_google_bucket_that_refuses_parts_gets_one_stream(data):
    upload(path_in(store := Google(OSError("Forbidden")), "bucket/file"), data)
    assert store.cat_file("bucket/file") == data


def test_azure_is_given_several_blocks_at_once(data):
    upload(path_in(store := Azure(), "bucket/file"), data)
    assert store.cat_file("bucket/file") == data and store.writes == [2, 2, 0.2]
