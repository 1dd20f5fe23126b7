"""Reads any range of any tensor of a checkpoint. Needs no ranks and no model."""

import json
import math
import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._errors import DamagedError
from .._layout import Cut, Shape
from .._region import Region
from .._tensor.sharded import ShardedTensor, wrap
from .._xla.devices import is_lazy
from . import manifest, values
from .locations import Location, is_file, location_of
from .manifest import Stored
from .pickled import PickledFile, is_pickled
from .ranges import AHEAD_BYTES, Range
from .remote import RemotePath
from .tensorfile import CHUNK, TensorFile, bytes_of

_MOST_OPEN_FILES = 64


class Source:
    """Files that hold tensors in pieces. `Stored.ranks` index `paths`."""

    def __init__(self, paths: list[Location], expected: list[tuple[int, str]] | None = None) -> None:
        self.paths, self._expected = paths, expected
        self._files: dict[int, TensorFile] = {}
        self._open: dict[int, TensorFile] = {}

    def file(self, index: int) -> TensorFile:
        if index not in self._files:
            self._files[index] = self._opened(index)
        self._open[index] = self._open.pop(index, self._files[index])
        if len(self._open) > _MOST_OPEN_FILES:
            self._open.pop(next(iter(self._open))).close()
        return self._files[index]

    def _opened(self, index: int) -> TensorFile:
        path = self.paths[index]
        if self._expected:
            return TensorFile(path, self._expected[index])
        return PickledFile(path) if is_pickled(path) else TensorFile(path)

    @property
    def is_remote(self) -> bool:
        return any(isinstance(path, RemotePath) for path in self.paths[:1])

    def expect(self, reads: Iterable[tuple["Saved", Tensor | None]]) -> None:
        """Tell a store what will be read, in order: each tensor in full, or a given one's local shard."""
        if not self.is_remote:
            return
        wanted = defaultdict[TensorFile, list[Range]](list)
        for saved, like in reads:
            start, count = 0, saved.stored.numel
            if like is not None:
                saved, start, count = saved.as_seen_by(like), window_of(like)[0], window_of(like)[1].numel()
            for file, offset, length in saved.spans(start, start + count):
                wanted[file].append((offset, offset + length))
        sizes = Counter({file: sum(stop - start for start, stop in wanted[file]) for file in wanted})
        total = max(sizes.total(), 1)
        for file, ranges in wanted.items():
            file.plan(ranges, AHEAD_BYTES * sizes[file] // total)

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1].close()


def window_of(tensor: Tensor) -> tuple[int, Tensor]:
    """The element at which this rank's local shard starts, and that shard. Nothing is materialized.

    Elements are counted in the tensor's region, such as its tensor-parallel shard, if it has one.
    """
    if isinstance(tensor, ShardedTensor):
        return tensor._sharding.bounds[0], tensor._local
    return 0, tensor.detach()


def region_of(tensor: Tensor) -> Region | None:
    return tensor._sharding.region if isinstance(tensor, ShardedTensor) else None


@dataclass(frozen=True)
class Saved:
    """One tensor of a source. Ranges count the elements of the full tensor, or of `region`, row-major."""

    source: Source
    name: str
    stored: Stored
    region: Region | None = None
    quantized: Any = field(default=None, compare=False)
    """For the bytes of a quantized weight: its `Packing.description`."""

    @property
    def shape(self) -> Shape:
        return self.stored.shape

    @property
    def dtype(self) -> torch.dtype:
        return self.stored.dtype

    def as_seen_by(self, tensor: Tensor) -> "Saved":
        """For ranges like `window_of(tensor)`. It is a plain read if the region was saved as it is now."""
        region = region_of(tensor)
        if same := [tile for place, tile in self.stored.tiles if place == region]:
            return Saved(self.source, self.name, same[0])
        return Saved(self.source, self.name, self.stored, region)

    def read_for(self, tensor: ShardedTensor) -> Tensor:
        """This rank's local shard of the saved tensor, cut as `tensor` is."""
        start, part = window_of(tensor)
        return self.as_seen_by(tensor).read(start, tuple(part.shape))

    @property
    def _is_one_run(self) -> bool:
        return self.region is None and not self.stored.tiles

    def _reads(self, start: int, out: Tensor) -> Iterator["_Read"]:
        """What fills the contiguous `out` with the elements from `start` on."""
        tiles = self.stored.tiles or ((Region.all_of(self.shape), self.stored),)
        for wanted, view in (self.region or Region.all_of(self.shape)).views(start, out):
            for region, tile in tiles:
                for outer, inner in region.boxes:
                    if (both := wanted.overlap(outer)) is not None:
                        corner = both.moved(outer.offsets, inner.offsets).offsets
                        saved = Saved(self.source, self.name, tile)
                        yield from _bounded_reads(saved, corner, both.moved(wanted.offsets).of(view))

    def spans(self, start: int, stop: int) -> Iterator[tuple[TensorFile, int, int]]:
        if not self._is_one_run:
            for read in self._reads(start, torch.empty(stop - start, dtype=self.dtype, device="meta")):
                yield from read.saved.spans(read.start, read.start + read.length)
            return
        size = self.dtype.itemsize
        for rank, low, high in self.stored.pieces(start, stop):
            file = self.source.file(rank)
            extent = file.tensors.get(self.name)
            if extent is None or extent.stop - extent.start != (high - low) * size:
                raise DamagedError(f"{file.path} is corrupt: it lacks its piece of {self.name}.")
            first = max(start, low)
            yield file, extent.start + (first - low) * size, (min(stop, high) - first) * size

    def check(self, start: int, stop: int) -> None:
        for file, offset, length in self.spans(start, stop):
            file.check(offset, offset + length)

    def read(self, start: int, shape: Shape) -> Tensor:
        """A new CPU tensor, with the elements from `start` on."""
        for _ in self.spans(start, start + math.prod(shape)):
            pass  # It raises if the files are too small for the shape, before that is allocated.
        out = torch.empty(shape, dtype=self.dtype, device="cpu")
        self.read_into(start, out)
        return out

    def full(self) -> Tensor:
        return self.read(0, self.shape)

    def read_into(self, start: int, out: Tensor) -> None:
        """`out` may have any dtype, device and strides."""
        if is_lazy(out.device) or not out.is_contiguous() or out.is_conj() or out.is_neg():
            out.copy_(self.read(start, tuple(out.shape)))
        elif not self._is_one_run:
            for read in self._reads(start, out):
                run = read.saved.read(read.start, (read.length,))
                read.out.copy_(run.as_strided(read.out.shape, read.strides))
        elif out.device.type == "cpu" and out.dtype == self.dtype:
            memory = bytes_of(out)
            for file, offset, length in self.spans(start, start + out.numel()):
                file.read(offset, memory[:length])
                memory = memory[length:]
        else:
            for piece in out.view(-1).split(CHUNK // self.dtype.itemsize):
                piece.copy_(self.read(start, (piece.numel(),)))
                start += piece.numel()


class _Read(NamedTuple):
    """A run of a stored tensor, in which a box lies with these strides."""

    saved: Saved
    start: int
    length: int
    strides: Shape
    out: Tensor


def _bounded_reads(saved: Saved, corner: Shape, out: Tensor) -> Iterator[_Read]:
    """A box is read with the gaps between its rows, so a large one is halved until that is little."""
    strides = Cut.by_rows(saved.shape, 1).strides
    length = 1 + sum((size - 1) * stride for size, stride in zip(out.shape, strides, strict=True))
    if length * saved.dtype.itemsize <= CHUNK:
        yield _Read(saved, sum(map(operator.mul, corner, strides)), length, strides, out)
        return
    dim = next(dim for dim, size in enumerate(out.shape) if size > 1)
    first, second = out.chunk(2, dim)
    yield from _bounded_reads(saved, corner, first)
    yield from _bounded_reads(
        saved, (*corner[:dim], corner[dim] + first.shape[dim], *corner[dim + 1 :]), second
    )


@dataclass(frozen=True)
class View:
    """The state as one rank saved it."""

    source: Source
    state: dict[str, Any]
    tensors: dict[str, Stored]

    def tensor(self, name: str) -> Saved:
        if name not in self.tensors:
            raise DamagedError(f"The checkpoint is corrupt: it refers to {name}, which it lacks.")
        return Saved(self.source, name, self.tensors[name])

    def value(self, encoded: Any) -> Any:
        return values.decode(encoded, lambda reference: self.tensor(reference["tensor"]).full())

    def extra(self, encoded: Any, parameters: Mapping[str, Tensor]) -> Any:
        """As `value`. What was sharded like a parameter is sharded as that is now, if it is."""

        def get(reference: Any) -> Tensor:
            saved, like = self.tensor(reference["tensor"]), parameters.get(reference.get("like"))
            if not isinstance(like, ShardedTensor) or saved.shape != like.shape:
                return saved.full()
            return wrap(saved.read_for(like).to(like._local.device), like._sharding)

        return values.decode(encoded, get)

    def model(self, wanted: Callable[[str], bool] = lambda key: True) -> dict[str, Any]:
        """The state dict, with a `Saved` for each value that is a tensor."""
        return {
            key: replace(self.tensor(name), quantized=value.get("quantized"))
            if (name := values.tensor_name(value))
            else self.value(value)
            for key, value in self.state["model"]
            if wanted(key)
        }


class Checkpoint(Source):
    """A checkpoint's folder, opened for reading. It owns the manifest and the open files."""

    def __init__(self, path: object) -> None:
        self.folder = location_of(path)
        if self.folder.name == manifest.NAME and is_file(self.folder):
            self.folder = self.folder.parent
        self.manifest = manifest.read(self.folder)
        self.world_size: int = self.manifest["world_size"]
        try:
            files = self.manifest["files"]
            expected = [(file["bytes"], file["header_sha256"]) for file in files]
            tensors = manifest.tensors_from_json(self.manifest, self.world_size)
            self.first = View(self, self.manifest["state"], tensors)
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise DamagedError(f"{self.folder / manifest.NAME} has a missing or wrong {error}.") from error
        super().__init__([self.folder / file["name"] for file in files], expected)
        self._views: dict[int, tuple[View, dict[str, Any]]] = {}

    def view_of(self, rank: int) -> tuple[View, dict[str, Any]]:
        """The first rank's view with `rank`'s differences laid over it, and `rank`'s record."""
        if rank not in self._views:
            self._views[rank] = self._read_view(rank)
        return self._views[rank]

    def _read_view(self, rank: int) -> tuple[View, dict[str, Any]]:
        file = self.file(rank)
        extent = file.tensors[manifest.RANK_RECORD]
        manifest.refuse_size(f"The record in {file.path}", extent.stop - extent.start)
        text = bytearray(extent.stop - extent.start)
        file.read(extent.start, memoryview(text))
        record = json.loads(text)
        tensors = self.first.tensors | manifest.tensors_from_json(record, self.world_size)
        return View(self, record["state"] or self.first.state, tensors), record
