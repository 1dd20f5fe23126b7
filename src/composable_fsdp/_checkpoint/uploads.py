"""Streams one object into a store, with several parts under way at once.

A file of s3fs or gcsfs waits for each part before it takes the next, and one connection is too slow for the
half minute that a preemption leaves. Their calls that send parts together want the whole object in memory. So
the multipart protocol is spoken here, through the library, which still signs and retries each request.
"""

import asyncio
import contextlib
import functools
from collections import deque
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Future, wait
from typing import Any, Protocol, TypeVar
from urllib.parse import quote
from xml.etree import ElementTree

T = TypeVar("T")
Write = Callable[[bytes | memoryview], object]

_MIB = 1 << 20
_PART_BYTES, _MOST_PARTS = 16 * _MIB, 9000
"""S3 and Google take up to 10,000 parts of at least 5 MiB. Google's streams take multiples of 256 KiB."""
_SINGLE_BYTES = 50 * _MIB
"""A smaller file goes up in one request, which is quicker than in parts."""
_UNDER_WAY_BYTES = 128 * _MIB
"""Of the parts that are being sent. That makes eight, and s3fs keeps ten connections."""


def speaks(store: Any, protocol: str) -> bool:
    protocols = type(store).protocol
    return protocol in (protocols if isinstance(protocols, tuple | list) else [protocols])


def part_bytes(size: int) -> int:
    return max(_PART_BYTES, -(-size // (_MOST_PARTS * _MIB)) * _MIB)


class _Multipart(Protocol):
    """One upload. The object appears when it is completed."""

    async def begin(self) -> None: ...

    async def send(self, number: int, data: bytes) -> dict[str, Any]:
        """Returns what `complete` must be told of this part."""

    async def complete(self, parts: list[dict[str, Any]]) -> None: ...

    async def abort(self) -> None: ...


class _S3:
    def __init__(self, store: Any, key: str) -> None:
        bucket, name, _ = store.split_path(key)
        self._call = functools.partial(store._call_s3, Bucket=bucket, Key=name)
        self._acl = store.s3_additional_kwargs.get("acl")  # Its files take this spelling too.

    async def begin(self) -> None:
        begun = await self._call("create_multipart_upload", **({"ACL": self._acl} if self._acl else {}))
        self._call = functools.partial(self._call, UploadId=begun["UploadId"])
        self._receipt = "ETag", f"Checksum{begun.get('ChecksumAlgorithm', 'SHA256')}"

    async def send(self, number: int, data: bytes) -> dict[str, Any]:
        answer = await self._call("upload_part", PartNumber=number, Body=data)
        return {"PartNumber": number, **{field: answer[field] for field in self._receipt if field in answer}}

    async def complete(self, parts: list[dict[str, Any]]) -> None:
        await self._call("complete_multipart_upload", MultipartUpload={"Parts": parts})

    async def abort(self) -> None:
        await self._call("abort_multipart_upload")


class _Google:
    """The same protocol, in Google's XML API. Parts that were objects of their own would outlive a kill."""

    def __init__(self, store: Any, key: str) -> None:
        self._store, self._key = store, key

    async def begin(self) -> None:
        self._url = f"{self._store.base.removesuffix('/storage/v1/')}/{quote(self._key)}"
        headers = {"Content-Type": "application/octet-stream"}
        _, answer = await self._store._call("POST", f"{self._url}?uploads", headers=headers)
        (self._id,) = (node.text for node in ElementTree.fromstring(answer).findall("{*}UploadId"))

    async def send(self, number: int, data: bytes) -> dict[str, Any]:
        headers, _ = await self._store._call(
            "PUT", self._url, partNumber=number, uploadId=self._id, data=data
        )
        return {"PartNumber": number, "ETag": headers["ETag"]}

    async def complete(self, parts: list[dict[str, Any]]) -> None:
        root = ElementTree.Element("CompleteMultipartUpload")
        for part in parts:
            node = ElementTree.SubElement(root, "Part")
            for field, value in part.items():
                ElementTree.SubElement(node, field).text = str(value)
        await self._store._call("POST", self._url, uploadId=self._id, data=ElementTree.tostring(root))

    async def abort(self) -> None:
        await self._store._call("DELETE", self._url, uploadId=self._id)


def _start(store: Any, request: Coroutine[Any, Any, T]) -> Future[T]:
    """On the library's own loop. That needs no new thread, which a program that is ending can't start."""
    return asyncio.run_coroutine_threadsafe(request, store.loop)


@contextlib.contextmanager
def _in_pieces(size: int, take: Callable[[bytes], object]) -> Iterator[Write]:
    """What is written goes to `take`, in pieces of `size` bytes and a last one that may be shorter."""
    held: list[memoryview] = []
    room = size

    def pass_on() -> None:
        piece = b"".join(held)
        held.clear()
        take(piece)

    def write(data: bytes | memoryview) -> None:
        nonlocal room
        rest = memoryview(data)
        while rest:
            held.append(rest[:room])
            rest, room = rest[room:], room - len(held[-1])
            if not room:
                pass_on()
                room = size

    yield write
    if held:
        pass_on()


@contextlib.contextmanager
def _in_parts(store: Any, upload: _Multipart, part: int) -> Iterator[Write]:
    """`upload` has begun."""
    under_way: deque[Future[dict[str, Any]]] = deque()
    arrived: list[dict[str, Any]] = []

    def wait_until(left: int) -> None:
        while len(under_way) > left:
            arrived.append(under_way[0].result())
            under_way.popleft()

    def send(data: bytes) -> None:
        wait_until(max(_UNDER_WAY_BYTES // part, 2) - 1)
        under_way.append(_start(store, upload.send(len(arrived) + len(under_way) + 1, data)))

    try:
        with _in_pieces(part, send) as write:
            yield write
        wait_until(0)
        _start(store, upload.complete(arrived)).result()
    except BaseException:
        wait(under_way)  # The store may keep a part that arrives after the abort.
        with contextlib.suppress(Exception):
            _start(store, upload.abort()).result()
        raise


@contextlib.contextmanager
def _through_file(store: Any, key: str, block: int) -> Iterator[Write]:
    file = store.open(key, "wb", block_size=block)
    try:
        if speaks(store, "abfs"):  # adlfs sends the blocks of one write together, from a copy.
            with _in_pieces(max(_UNDER_WAY_BYTES // 2 // block, 2) * block, file.write) as write:
                yield write
        else:
            yield file.write
        file.close()
    except BaseException:
        with contextlib.suppress(Exception):
            file.discard()
        with contextlib.suppress(Exception):
            file.closed = True  # or it would be completed when it is collected
        raise


def uploading(store: Any, key: str, size: int) -> contextlib.AbstractContextManager[Write]:
    """Takes `size` bytes, which must not change until the block ends. If that raises, no object is made."""
    if size < _SINGLE_BYTES:
        return _through_file(store, key, _SINGLE_BYTES)
    upload: _Multipart
    if speaks(store, "s3"):
        _start(store, (upload := _S3(store, key)).begin()).result()
        return _in_parts(store, upload, part_bytes(size))
    # A zonal bucket, an emulator or a narrow role may refuse this protocol, and take gcsfs's own.
    if speaks(store, "gs") and _start(store, (upload := _Google(store, key)).begin()).exception() is None:
        return _in_parts(store, upload, part_bytes(size))
    return _through_file(store, key, part_bytes(size))
