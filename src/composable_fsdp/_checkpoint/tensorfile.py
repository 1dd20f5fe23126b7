"""Streams safetensors files in and out, with a checksum for each block.

The safetensors library wants full tensors in memory and can't check what it reads, and a rank needs
neither: it moves byte ranges straight between a file and its local shards.
"""

import contextlib
import ctypes
import functools
import hashlib
import json
import math
import queue
import sys
import threading
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .._errors import CheckpointError, DamagedError
from .._layout import Shape
from .._xla.devices import is_lazy
from .locations import Location, creating, size_of
from .ranges import Range, ranges_of

BLOCK = 1 << 20
"""The bytes that one checksum covers. Part of the format."""
CHUNK = 8 * BLOCK
"""The most that is moved, cast or brought from a device at once."""

_CODES = {
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
    "bfloat16": "BF16",
    "bool": "BOOL",
    "complex64": "C64",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
}
CODES: dict[torch.dtype, str] = {getattr(torch, name): code for name, code in _CODES.items()}
_DTYPES = {code: dtype for dtype, code in CODES.items()}
_MOST_HEADER_BYTES = 100_000_000


def bytes_of(tensor: Tensor) -> memoryview:
    """The memory of a contiguous CPU tensor, which the view keeps alive."""
    if sys.byteorder != "little":
        raise CheckpointError("safetensors files are little-endian, and this machine is not.")
    if not tensor.numel():
        return memoryview(bytearray())
    array = (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())
    vars(array)["tensor"] = tensor
    return memoryview(array).cast("B")


def chunks_of(tensor: Tensor) -> Iterator[memoryview]:
    """A tensor's bytes in row-major order, from any device."""
    tensor = tensor.detach()
    flat = (tensor.cpu() if is_lazy(tensor.device) else tensor).reshape(-1)
    step = CHUNK // flat.dtype.itemsize
    for start in range(0, flat.numel(), step):
        yield bytes_of(flat[start : start + step].cpu().resolve_conj().resolve_neg().contiguous())


def is_shape(value: object) -> bool:
    return isinstance(value, list) and all(type(size) is int and size >= 0 for size in value)


@dataclass(frozen=True)
class Item:
    """A tensor to write. Its bytes are asked for when their turn comes."""

    name: str
    dtype: torch.dtype
    shape: Shape
    chunks: Callable[[], Iterable[memoryview]]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def _header(items: Sequence[Item], metadata: dict[str, str]) -> bytes:
    table: dict[str, object] = {"__metadata__": metadata}
    offset = 0
    for item in items:
        code, shape = (CODES[item.dtype], item.shape) if item.dtype in CODES else ("U8", (item.nbytes,))
        table[item.name] = {"dtype": code, "shape": shape, "data_offsets": [offset, offset + item.nbytes]}
        offset += item.nbytes
    text = json.dumps(table, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def started(thread: threading.Thread) -> bool:
    """From 3.12 on, Python starts no thread in a program that is ending. Its last save must do without."""
    try:
        thread.start()
    except RuntimeError:
        return False
    return True


class _Summer:
    """Takes the checksums of chunks while they are being written."""

    def __init__(self) -> None:
        self.sums: list[int] = []
        self._room = 0

    @contextlib.contextmanager
    def running(self) -> Iterator[Callable[[memoryview], None]]:
        chunks: queue.Queue[memoryview | None] = queue.Queue(1)

        def run() -> None:
            while (chunk := chunks.get()) is not None:
                self.add(chunk)

        if not started(thread := threading.Thread(target=run, name="composable_fsdp checksums", daemon=True)):
            yield self.add
            return
        try:
            yield chunks.put
        finally:
            chunks.put(None)
            thread.join()

    def add(self, chunk: memoryview) -> None:
        while chunk:
            if not self._room:
                self.sums.append(0)
                self._room = BLOCK
            piece, chunk = chunk[: self._room], chunk[self._room :]
            self.sums[-1] = zlib.crc32(piece, self.sums[-1])
            self._room -= len(piece)


def _batched(chunks: Iterable[memoryview]) -> Iterator[memoryview]:
    """Small chunks are joined, to spare system calls and handovers between threads."""
    small = bytearray()
    for chunk in chunks:
        large = len(chunk) >= BLOCK // 4
        if not large:
            small += chunk
        if small and (large or len(small) >= BLOCK):
            yield memoryview(small)
            small = bytearray()
        if large:
            yield chunk
    yield memoryview(small)


def write_file(
    path: Location, items: Sequence[Item], *, checksums: bool, metadata: dict[str, str] | None = None
) -> tuple[int, str]:
    """Write a new file through to the disk or the store. Returns its size and the SHA-256 of its header."""
    items = sorted(items, key=lambda item: -item.dtype.itemsize)  # keeps every tensor aligned
    total, summer = sum(item.nbytes for item in items), _Summer()

    def chunks() -> Iterator[memoryview]:
        return _batched(chunk for item in items for chunk in item.chunks())

    def header() -> bytes:
        sums = "".join(f"{crc:08x}" for crc in summer.sums).ljust(8 * -(-total // BLOCK), "0")
        return _header(items, {"format": "pt", **({"crc32": sums} if checksums else {}), **(metadata or {})})

    size = len(head := header()) + total
    with creating(path, size) as file:
        on_the_way = checksums and file.can_rewind
        if checksums and not on_the_way:  # The header goes first, and has them.
            for chunk in chunks():
                summer.add(chunk)
            head = header()
        with summer.running() if on_the_way else contextlib.nullcontext(len) as add_to_sums:
            file.write(head)
            for chunk in chunks():
                add_to_sums(chunk)
                file.write(chunk)
        if file.written != size:
            raise CheckpointError(f"A tensor changed its size while {path} was written.")
        if on_the_way:
            file.rewrite_start(head := header())
    return size, hashlib.sha256(head).hexdigest()


@dataclass(frozen=True)
class Extent:
    """Where a tensor lies after the header. `dtype` is None for a code that torch lacks."""

    dtype: torch.dtype | None
    shape: Shape
    start: int
    stop: int


class _Scratch(threading.local):
    """For all checks of a thread. A new block for each would leave a hole in the heap beside each tensor."""

    @functools.cached_property
    def block(self) -> memoryview:
        return memoryview(bytearray(BLOCK))


_scratch = _Scratch()


class TensorFile:
    """An open file. Given the size and header digest that it must have, it checks all that is read."""

    def __init__(self, path: Location, expected: tuple[int, str] | None = None) -> None:
        self.path = path
        self._checked: set[int] = set()
        self._sums = ""
        if (size := size_of(path)) is None:
            raise DamagedError(f"{path} is missing.")
        self._ranges = ranges_of(path, size)
        if expected and size != expected[0]:
            how = "truncated" if size < expected[0] else "corrupt"
            raise DamagedError(f"{path} is {how}: it has {size} bytes, and should have {expected[0]}.")
        try:
            self._read_header(size, expected)
        except BaseException:
            self.close()
            raise

    def _read_header(self, size: int, expected: tuple[int, str] | None) -> None:
        prefix = self._bytes_at(0, min(8, size))
        length = int.from_bytes(prefix, "little")
        if length > min(size - 8, _MOST_HEADER_BYTES):
            if prefix == b"version ":
                raise CheckpointError(f"{self.path} is a Git LFS pointer. Fetch it with `git lfs pull`.")
            raise DamagedError(f"{self.path} is truncated or corrupt, or is not a safetensors file.")
        text = self._bytes_at(8, length)
        if expected and hashlib.sha256(prefix + text).hexdigest() != expected[1]:
            raise DamagedError(f"{self.path} is corrupt: its header does not match its checksum.")
        self._base, self.data_bytes = 8 + length, size - 8 - length
        try:
            table = json.loads(text)
            metadata = table.pop("__metadata__", None)
            self._sums = metadata["crc32"] if expected else ""
            self.tensors = {name: self._extent(name, entry) for name, entry in table.items()}
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise DamagedError(f"{self.path} is corrupt, or is not a safetensors file.") from error
        if expected and len(self._sums) != 8 * -(-self.data_bytes // BLOCK):
            raise DamagedError(f"{self.path} is corrupt: it lacks checksums.")

    def _extent(self, name: str, entry: dict[str, list[int]]) -> Extent:
        dtype, shape, (start, stop) = _DTYPES.get(str(entry["dtype"])), entry["shape"], entry["data_offsets"]
        if not is_shape(shape) or not is_shape([start, stop, stop - start]):
            raise ValueError(name)
        if dtype and stop - start != math.prod(shape) * dtype.itemsize:
            raise ValueError(name)
        if stop > self.data_bytes:
            raise DamagedError(f"{self.path} is truncated: it ends before {name} does.")
        return Extent(dtype, tuple(shape), start, stop)

    def _bytes_at(self, start: int, length: int) -> bytes:
        self._ranges.fill(start, memoryview(data := bytearray(length)))
        return bytes(data)

    def close(self) -> None:
        """It opens again if it is read."""
        self._ranges.close()

    def plan(self, ranges: Iterable[Range], ahead: int) -> None:
        """These will be read, in this order. So a store may be asked for `ahead` bytes of them at once."""
        self._ranges.plan((self._around(*each) for each in ranges), ahead)

    def _around(self, start: int, stop: int) -> Range:
        """What a read needs of the file. A checksum needs its whole block."""
        if self._sums and stop > start:
            start, stop = start - start % BLOCK, min(stop + -stop % BLOCK, self.data_bytes)
        return self._base + start, self._base + stop

    def read(self, start: int, out: memoryview) -> None:
        """Fill `out` from `start` on. A block is checked where it lands, while the cache still holds it."""
        within = self._around(start, start + len(out))
        while out:
            block = start // BLOCK
            length = BLOCK - start % BLOCK if self._sums and block not in self._checked else CHUNK
            piece, out = out[:length], out[length:]
            self._ranges.fill(self._base + start, piece, within)
            if self._sums and len(piece) == BLOCK and not start % BLOCK:
                self._compare(block, piece)
            self.check(start, start + len(piece))
            start += len(piece)

    def check(self, start: int, stop: int) -> None:
        """Check the blocks that hold this range, and keep nothing."""
        if not self._sums or stop <= start:
            return
        for block in range(start // BLOCK, -(-stop // BLOCK)):
            if block not in self._checked:
                piece = _scratch.block[: self.data_bytes - block * BLOCK]
                self._ranges.fill(self._base + block * BLOCK, piece, self._around(start, stop))
                self._compare(block, piece)

    def _compare(self, block: int, data: memoryview) -> None:
        if f"{zlib.crc32(data):08x}" != self._sums[8 * block : 8 * block + 8]:
            low, high = block * BLOCK, (block + 1) * BLOCK
            names = [name for name, at in self.tensors.items() if at.start < high and at.stop > low]
            more = f" and {len(names) - 3} more" if len(names) > 3 else ""
            raise DamagedError(
                f"{self.path} is corrupt: the block with {', '.join(names[:3])}{more} fails its checksum."
            )
        self._checked.add(block)
