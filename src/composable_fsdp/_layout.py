"""Which elements each rank owns, and where they lie in a buffer. Pure arithmetic.

Glossary:
    cut               how one tensor is divided among the ranks
    local shard       what one rank owns of one tensor
    bucket            parameters of one unit and one dtype that are stored and sent together
    shard             what one rank owns of one bucket: its local shards side by side, then padding
    unsharded bucket  a bucket after its all-gather, in which each parameter is a full tensor
    run               a stretch of a shard that travels as one tensor: one large parameter, or all small ones
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

Shape = tuple[int, ...]

ALIGNMENT = 8
"""Shards of several parameters are padded to this many elements: 16 bytes of the smallest float."""


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def _strides(shape: Shape) -> Shape:
    return tuple(math.prod(max(n, 1) for n in shape[i + 1 :]) for i in range(len(shape)))


@dataclass(frozen=True)
class Cut:
    """Rank `r` owns the elements from `r * step - origin` up to where rank `r + 1` starts.

    Cut by rows, `step` is whole rows and `origin` is 0, which is what `torch.chunk` and DTensor's
    `Shard(0)` do. Cut flat, `origin` is the tensor's place in a vector that is divided evenly.
    """

    shape: Shape
    ranks: int
    step: int
    origin: int = 0
    flat: bool = False

    @staticmethod
    def by_rows(shape: Shape, ranks: int) -> "Cut":
        rows = shape[0] if shape else 1
        return Cut(shape, ranks, _ceil_div(rows, ranks) * math.prod(shape[1:]))

    @cached_property
    def numel(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def strides(self) -> Shape:
        return _strides(self.shape)

    def bounds(self, rank: int) -> tuple[int, int]:
        """The range of the flattened tensor that `rank` owns."""
        start = rank * self.step - self.origin
        return min(max(start, 0), self.numel), min(max(start + self.step, 0), self.numel)

    @cached_property
    def longest(self) -> int:
        """How many elements each rank sends in a gather of this tensor: the longest local shard's."""
        return (
            max(stop - start for start, stop in map(self.bounds, range(self.ranks)))
            if self.flat
            else self.step
        )

    def shard_shape(self, rank: int) -> Shape:
        if self.ranks == 1:
            return self.shape
        if self.flat or not self.shape:
            start, stop = self.bounds(rank)
            return (stop - start,)
        each = _ceil_div(self.shape[0], self.ranks)
        return (min(max(self.shape[0] - rank * each, 0), each), *self.shape[1:])


class Run(NamedTuple):
    start: int
    """The run's offset in the shard. Its offset in the unsharded bucket is `ranks` times as large."""
    members: slice
    """Which of the bucket's parameters are in the run."""
    layout: "Layout"
    """The layout of those parameters alone."""


class Layout:
    """The arrangement of one bucket, both sharded and unsharded.

    A shard is a row of columns, `widths`. The unsharded bucket holds each column of all ranks side by side,
    so that every parameter is contiguous in it. A flattened bucket has a single column.

    The first `large` parameters are each a run of their own, and start at an aligned offset. With `apart` the
    small ones are gathered one by one too, which spares the copy that would sort them.
    """

    def __init__(
        self,
        shapes: Sequence[Shape],
        ranks: int,
        *,
        flatten: bool = False,
        multiple: int | None = None,
        large: int = 0,
        apart: bool = False,
    ) -> None:
        self.ranks = ranks
        self.apart = apart and not flatten and any(map(math.prod, shapes))
        self.flat = flatten and ranks > 1
        self.runs: list[Run] = []
        """Empty if the bucket is a single run."""
        if large and len(shapes) > 1:
            self._join_runs(shapes, large, multiple)
        elif self.flat:
            self._cut_flat(shapes, multiple or (ALIGNMENT if len(shapes) > 1 else 1))
        else:
            self._cut_by_rows(shapes, multiple or (ALIGNMENT if len(shapes) > 1 else 1))
        self.full_numel = ranks * self.shard_numel
        self.numel = sum(cut.numel for cut in self.cuts)
        self.in_rank_order = len(self.widths) == 1
        """Whether the unsharded bucket is the ranks' shards end to end, so that no copy has to sort it."""
        self._geometries: dict[int, list[tuple[Shape, Shape, int]]] = {}

    def _cut_by_rows(self, shapes: Sequence[Shape], multiple: int) -> None:
        self.cuts = [Cut.by_rows(shape, self.ranks) for shape in shapes]
        self.widths = [cut.step for cut in self.cuts]
        *offsets, used = itertools.accumulate(self.widths, initial=0)
        self.full_offsets = [self.ranks * offset for offset in offsets]
        self.shard_numel = _ceil_div(used, multiple) * multiple
        if self.shard_numel > used:
            self.widths.append(self.shard_numel - used)

    def _cut_flat(self, shapes: Sequence[Shape], multiple: int) -> None:
        *self.full_offsets, total = itertools.accumulate(map(math.prod, shapes), initial=0)
        self.shard_numel = _ceil_div(total, self.ranks * multiple) * multiple
        self.cuts = [
            Cut(shape, self.ranks, self.shard_numel, origin, flat=True)
            for shape, origin in zip(shapes, self.full_offsets, strict=True)
        ]
        self.widths = [self.shard_numel]

    def _join_runs(self, shapes: Sequence[Shape], large: int, multiple: int | None) -> None:
        self.cuts, self.widths, self.full_offsets, self.shard_numel = [], [], [], 0
        ends = sorted({*range(large + 1), len(shapes)})
        for members in itertools.starmap(slice, itertools.pairwise(ends)):
            if gap := -self.shard_numel % (multiple or ALIGNMENT):
                self.widths.append(gap)
            start, layout = self.shard_numel + gap, Layout(shapes[members], self.ranks, multiple=multiple)
            self.runs.append(Run(start, members, layout))
            self.cuts += layout.cuts
            self.widths += layout.widths
            self.full_offsets += [self.ranks * start + offset for offset in layout.full_offsets]
            self.shard_numel = start + layout.shard_numel

    @cached_property
    def gathered(self) -> list[Run]:
        """The runs of a gather."""
        if not self.apart:
            return self.runs or [Run(0, slice(None), self)]
        return [
            Run(offset // self.ranks, slice(index, index + 1), Layout([cut.shape], self.ranks))
            for index, (cut, offset) in enumerate(zip(self.cuts, self.full_offsets, strict=True))
            if cut.step
        ]

    @cached_property
    def gaps(self) -> list[int]:
        """The width of the padding that follows each parameter's column."""
        stretches = itertools.pairwise([*self.full_offsets, self.full_numel])
        return [(b - a) // self.ranks - cut.step for cut, (a, b) in zip(self.cuts, stretches, strict=True)]

    @cached_property
    def is_gapless(self) -> bool:
        """Whether a shard is just some rows of each parameter, with nothing between or after them."""
        return not (self.flat or any(self.gaps)) and all(cut.shape and cut.numel for cut in self.cuts)

    @cached_property
    def pieces(self) -> tuple[list[int], list[tuple[int, Shape]]]:
        """The lengths that split the unsharded bucket into parameters and padding.

        Also returns, for each parameter, the index of its piece and its shape.
        """
        sizes: list[int] = []
        geometries = []
        for cut, gap in zip(
            self.cuts, itertools.pairwise([*self.full_offsets, self.full_numel]), strict=True
        ):
            geometries.append((len(sizes), cut.shape))
            padding = gap[1] - gap[0] - cut.numel
            sizes += [cut.numel, padding] if padding else [cut.numel]
        return sizes, geometries

    def geometries(self, rank: int) -> list[tuple[Shape, Shape, int]]:
        """The shape, strides and offset of each of `rank`'s local shards in its shard."""
        if rank not in self._geometries:
            size = self.shard_numel
            offsets = [
                min(max(at - rank * size, 0), size) if self.flat else at // self.ranks
                for at in self.full_offsets
            ]
            shapes = [cut.shard_shape(rank) for cut in self.cuts]
            self._geometries[rank] = list(zip(shapes, map(_strides, shapes), offsets, strict=True))
        return self._geometries[rank]

    def padding(self, rank: int) -> list[tuple[int, int]]:
        """The stretches of `rank`'s shard that belong to no parameter."""
        parts = [(offset, offset + math.prod(shape)) for shape, _, offset in self.geometries(rank)]
        between = itertools.pairwise([(0, 0), *parts, (self.shard_numel, self.shard_numel)])
        return [(stop, start) for (_, stop), (start, _) in between if stop < start]


@dataclass(frozen=True)
class Member:
    """What `form_buckets` needs to know about a parameter. Only equal `kind`s share a bucket."""

    shape: Shape
    itemsize: int
    kind: Hashable
    flat: bool = False
    """Whether it is cut as a vector, in a bucket of its own."""
    alone: bool = False
    """Whether it has a bucket of its own, however small it is."""


_PADDING_BYTES = 1 << 16


def is_short_stack(shape: Shape, itemsize: int, ranks: int, *, of_experts: bool) -> bool:
    """Whether a stack of matrices is so short that padding for a cut by rows would at least double it.

    A small stack that is not known to hold experts is still cut by rows, so that it stays a DTensor in the
    state dict.
    """
    if len(shape) != 3 or not 0 < 2 * shape[0] <= ranks:
        return False
    padding = (ranks - shape[0]) * math.prod(shape[1:]) * itemsize
    return of_experts or (shape[0] > 1 and padding >= _PADDING_BYTES)


class Formed(NamedTuple):
    indices: list[int]
    large: int
    """How many parameters are large. They come first in `indices`."""


def form_buckets(
    members: Sequence[Member],
    ranks: int,
    *,
    alone_bytes: float,
    bucket_bytes: float = 0,
    most_bytes: float = math.inf,
) -> list[Formed]:
    """Divide a unit's parameters into buckets, by their indices in `members`.

    Parameters of one kind share a bucket, up to `bucket_bytes` when gathered. One whose local shard has at
    least `alone_bytes` is large: it travels without being packed or unpacked. The rest are packed, up to
    `most_bytes` a shard.
    """
    steps = [Cut.by_rows(member.shape, ranks).step for member in members]
    sizes = [step * member.itemsize for step, member in zip(steps, members, strict=True)]
    buckets = [Formed([index], 0) for index, member in enumerate(members) if member.flat or member.alone]
    kinds: defaultdict[Hashable, list[int]] = defaultdict(list)
    for index, member in enumerate(members):
        if not (member.flat or member.alone):
            kinds[member.kind].append(index)
    for indices in kinds.values():
        large = _filled([i for i in indices if sizes[i] >= alone_bytes], sizes, bucket_bytes / ranks)
        small = _filled([i for i in indices if sizes[i] < alone_bytes], sizes, most_bytes)
        # Odd sizes go last, which keeps the others aligned without gaps between them.
        small = [sorted(group, key=lambda index: -math.gcd(steps[index], 64)) for group in small]
        formed = [Formed(group, len(group)) for group in large]
        # The small ones are spread over the unit, so they wait for the gradients that come last.
        if large and len(small) == 1 and sum(sizes[i] for i in large[0] + small[0]) <= bucket_bytes / ranks:
            formed[0].indices.extend(small.pop())
        buckets += [*formed, *(Formed(group, 0) for group in small)]
    return sorted(buckets, key=lambda bucket: min(bucket.indices))


def _filled(indices: Sequence[int], sizes: Sequence[int], most: float) -> list[list[int]]:
    """Group neighbours up to a total size of `most`. One that is larger gets a group of its own."""
    groups: list[list[int]] = []
    filled = 0
    for index in indices:
        if not groups or filled + sizes[index] > most:
            groups.append([])
            filled = 0
        groups[-1].append(index)
        filled += sizes[index]
    return groups
