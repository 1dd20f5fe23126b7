"""Regions of a tensor, such as a tensor-parallel shard or a block of `Shard(dim)`, and their boxes."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from torch import Tensor

from ._layout import Shape

Runs = tuple[tuple[int, int], ...]
"""The starts and stops of ascending ranges of indices."""


class Box(NamedTuple):
    offsets: Shape
    sizes: Shape

    def of(self, tensor: Tensor) -> Tensor:
        return tensor[tuple(slice(at, at + size) for at, size in zip(*self, strict=True))]

    def overlap(self, other: "Box") -> "Box | None":
        starts = tuple(map(max, self.offsets, other.offsets))
        stops = map(min, map(int.__add__, *self), map(int.__add__, *other))
        sizes = tuple(stop - start for start, stop in zip(starts, stops, strict=True))
        return Box(starts, sizes) if all(size > 0 for size in sizes) else None

    def moved(self, old: Shape, new: Shape = ()) -> "Box":
        """The same box, shifted so that the point `old` lands on `new`, which defaults to all zeros."""
        shifts = itertools.zip_longest(self.offsets, old, new, fillvalue=0)
        return Box(tuple(at - before + after for at, before, after in shifts), self.sizes)


def boxes(shape: Shape, start: int, stop: int) -> Iterator[Box]:
    """The boxes that make up a range of a tensor's elements, in row-major order."""
    if start < stop and not shape:
        yield Box((), ())
    while start < stop and shape:
        width = math.prod(shape[1:])
        row, column = divmod(start, width)
        if column or stop - start < width:
            end = min(stop, (row + 1) * width)
            for offsets, sizes in boxes(shape[1:], column, end - row * width):
                yield Box((row, *offsets), (1, *sizes))
        else:
            end = stop - stop % width
            yield Box((row, *[0] * len(shape[1:])), ((end - start) // width, *shape[1:]))
        start = end


def _chunk(runs: Runs, index: int, count: int) -> Runs:
    """Chunk `index` of `count` of the indices in `runs`, as `torch.chunk` would cut them."""
    step = -(-sum(stop - start for start, stop in runs) // count)
    low, found = index * step, []
    for start, stop in runs:
        first, last = start + max(low, 0), min(start + low + step, stop)
        found += [(first, last)] * (first < last)
        low -= stop - start
    return tuple(found)


@dataclass(frozen=True)
class Region:
    """Some elements of a tensor, given as runs of indices along each dimension.

    Side by side, the elements at those indices make up a rank's local tensor.
    """

    runs: tuple[Runs, ...]

    @staticmethod
    def all_of(shape: Sequence[int]) -> "Region":
        return Region(tuple(((0, size),) if size else () for size in shape))

    def chunk(self, dim: int, index: int, count: int, blocks: int = 1) -> "Region":
        """Chunk `index` of `count`, of each of `blocks` blocks along `dim`."""
        pieces = (_chunk(_chunk(self.runs[dim], block, blocks), index, count) for block in range(blocks))
        return Region((*self.runs[:dim], tuple(itertools.chain(*pieces)), *self.runs[dim + 1 :]))

    @cached_property
    def shape(self) -> Shape:
        return tuple(sum(stop - start for start, stop in runs) for runs in self.runs)

    @cached_property
    def boxes(self) -> list[tuple[Box, Box]]:
        """Each box as it lies in the full tensor, and as it lies in the local tensor."""
        edges = []
        for runs in self.runs:
            sizes = [stop - start for start, stop in runs]
            local = itertools.accumulate(sizes, initial=0)
            edges.append(list(zip((start for start, _ in runs), local, sizes, strict=False)))
        found = []
        for corner in itertools.product(*edges):
            outer, inner, lengths = (tuple(edge[at] for edge in corner) for at in range(3))
            found.append((Box(outer, lengths), Box(inner, lengths)))
        return found

    def take(self, full: Tensor) -> Tensor:
        """The local tensor: a view, if it is one box."""
        if len(self.boxes) == 1:
            return self.boxes[0][0].of(full)
        local = full.new_empty(self.shape)
        for outer, inner in self.boxes:
            inner.of(local).copy_(outer.of(full))
        return local

    def put(self, full: Tensor, local: Tensor) -> None:
        for outer, inner in self.boxes:
            outer.of(full).copy_(inner.of(local))

    def views(self, start: int, part: Tensor) -> Iterator[tuple[Box, Tensor]]:
        """Yields `part`, the local tensor's elements from `start` on, as boxes of the full tensor."""
        found = list(boxes(self.shape, start, start + part.numel()))
        runs = part.view(-1).split_with_sizes([math.prod(box.sizes) for box in found])
        for (box, run), (outer, inner) in itertools.product(zip(found, runs, strict=True), self.boxes):
            if (both := box.overlap(inner)) is not None:
                yield (
                    both.moved(inner.offsets, outer.offsets),
                    both.moved(box.offsets).of(run.view(box.sizes)),
                )
