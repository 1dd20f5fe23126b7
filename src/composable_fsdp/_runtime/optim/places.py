"""Which elements of a parameter an optimizer's state is for, and how to cut such state anew."""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..._layout import Shape
from ..._region import Box, Region
from ..._tensor.sharded import ShardedTensor
from .low_bit import Library, State


@dataclass(frozen=True)
class Place:
    """A run of the elements of a region of a parameter."""

    start: int
    stop: int
    region: Region

    @staticmethod
    def of(param: ShardedTensor) -> "Place":
        sharding = param._sharding
        region = sharding.split.region if sharding.split else Region.all_of(param.shape)
        return Place(sharding.bounds[0], sharding.bounds[1], region)

    @staticmethod
    def all_of(param: Tensor) -> "Place":
        return Place(0, param.numel(), Region.all_of(param.shape))

    @staticmethod
    def parse(text: str) -> "Place":
        start, stop, runs = json.loads(text)
        return Place(start, stop, Region(tuple(tuple(map(tuple, dim)) for dim in runs)))

    def __str__(self) -> str:
        return json.dumps([self.start, self.stop, self.region.runs], separators=(",", ":"))

    def _views(self, values: Tensor) -> Iterator[tuple[Box, Tensor]]:
        return self.region.views(self.start, values[: self.stop - self.start])

    def common(self, mine: Tensor, other: "Place", theirs: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Views of two places' flat values, in pairs that stand for the same elements."""
        for box, view in self._views(mine):
            for other_box, other_view in other._views(theirs):
                if (both := box.overlap(other_box)) is not None:
                    yield both.moved(box.offsets).of(view), both.moved(other_box.offsets).of(other_view)

    def overlaps(self, other: "Place") -> bool:
        blank = torch.empty(max(self.stop, other.stop), device="meta")
        return next(self.common(blank, other, blank), None) is not None


def recut(
    library: Library,
    optimizer: Optimizer,
    param: Tensor,
    sources: Mapping[Place, Callable[[], State]],
    wanted: Place,
    shape: Shape,
) -> State:
    """The state for `wanted`, whose tensors get `shape`. Unless a source has that very place, the blocks
    start elsewhere, so the moments are quantized again.
    """
    if wanted in sources:
        return sources[wanted]()
    moments: dict[str, Tensor] = {}
    for place in [place for place in sources if place.overlaps(wanted)] or list(sources)[:1]:
        state = sources[place]()
        for key, rows in library.moments(state).items():
            if key not in moments:
                moments[key] = rows.new_zeros(len(rows), *shape).view(len(rows), -1)
            for row, target in zip(rows, moments[key], strict=True):
                for source, view in place.common(row, wanted, target):
                    view.copy_(source)
    return library.with_moments(optimizer, state, moments, param, shape)
