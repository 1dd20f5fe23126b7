"""Which elements of a parameter an optimizer's state is for, and how to cut such state anew."""

import json
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._errors import ShardingError
from .._layout import Shape
from .._region import Box, Region
from .._tensor.sharded import ShardedTensor
from .low_bit import Library, State


@dataclass(frozen=True)
class Place:
    """The elements of a parameter that some state is for: those from `start` to `stop` within `region`.

    The region is the full parameter, unless `ShardSpec.region` names a smaller one, such as a tensor-parallel
    shard.
    """

    start: int
    stop: int
    region: Region

    @staticmethod
    def of(param: ShardedTensor) -> "Place":
        sharding = param._sharding
        region = sharding.region or Region.all_of(param.shape)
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

    def overlap(self, other: "Place") -> int:
        """How many elements both have."""
        meta = torch.empty(max(self.stop, other.stop), device="meta")
        return sum(view.numel() for view, _ in self.common(meta, other, meta))


def recut(
    library: Library,
    optimizer: Optimizer,
    param: Tensor,
    sources: Mapping[Place, Callable[[], State]],
    wanted: Place,
    shape: Shape,
) -> State:
    """The state for `wanted`, whose tensors get `shape`. Unless a source is for that very tensor, the
    moments are quantized again.
    """
    places = [wanted] if wanted in sources else [place for place in sources if place.overlap(wanted)]
    moments: dict[str, Tensor] = {}
    covered = 0
    for place in places or list(sources)[:1]:  # An empty local shard still counts the steps.
        state = sources[place]()
        if not state or (place == wanted and library.shape_of(state) == shape):
            return state
        for key, rows in library.moments(state).items():
            if key not in moments:
                moments[key] = rows.new_zeros(len(rows), math.prod(shape))
            for row, target in zip(rows, moments[key], strict=True):
                for source, view in place.common(row, wanted, target):
                    view.copy_(source)
        covered += place.overlap(wanted)
    if covered < wanted.stop - wanted.start:
        raise ShardingError(
            f"The optimizer's state lacks a part of a parameter of shape {tuple(param.shape)}."
        )
    return library.with_moments(optimizer, state, moments, param, shape)
