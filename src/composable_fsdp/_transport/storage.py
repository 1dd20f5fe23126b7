"""The two states of a slab's weights: one rank's shards, and the gathered whole."""

import weakref
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from .._layout import Cut, Layout
from .._torch.autograd import version_of
from .._torch.tensors import Unobserved, storage_holders
from .kept import Kept


@dataclass(frozen=True, eq=False)
class Spec:
    """All that a rank needs to take part in a slab's messages."""

    layout: Layout
    dtype: torch.dtype
    compute_dtype: torch.dtype
    reduce_dtype: torch.dtype
    offload: bool = False
    pin: bool = False


def part_of(whole: Tensor, cut: Cut, rank: int) -> Tensor:
    """What `rank` owns of `whole`: a view, if `whole` is contiguous."""
    start, stop = cut.bounds(rank)
    return whole.reshape(-1)[start:stop].view(cut.part_shape(rank))


def parts_of(shard: Tensor, layout: Layout, rank: int) -> list[Tensor]:
    """Views of each parameter's part in `rank`'s shard."""
    base = int(shard.storage_offset())
    return [shard.as_strided(shape, strides, base + offset) for shape, strides, offset in layout.places(rank)]


class Whole:
    """A slab's gathered weights, in the dtype and on the device that compute with them."""

    def __init__(self, flat: Tensor, layout: Layout, *, lasting: bool = False) -> None:
        self.flat, self.layout = flat, layout
        self.lasting = lasting
        """Whether this is the stored weights' own memory, which costs nothing to keep."""
        self.kept: list[weakref.ref[Kept]] = []
        """Aliases that units keep from one forward to the next."""
        self.versions: list[int] = []
        """Those of `tensors` when they were last looked at."""

    @cached_property
    def tensors(self) -> list[Tensor]:
        """The parameters. They are no views, so each has a version counter of its own, as plain ones have."""
        sizes, places = self.layout.pieces
        with Unobserved():
            pieces = self.flat.unsafe_split_with_sizes(sizes)
            return [pieces[at] if len(shape) == 1 else pieces[at].view(shape).data for at, shape in places]

    def take_edits(self) -> set[int]:
        """The parameters that have been written to since the last call."""
        old, self.versions = self.versions, list(map(version_of, self.tensors))
        if not old or old == self.versions:
            return set()
        return {index for index, (a, b) in enumerate(zip(old, self.versions, strict=True)) if a != b}

    def is_aliased(self) -> bool:
        """Whether a tensor outside this object still uses its memory."""
        kept = [weights for ref in self.kept if (weights := ref())]
        own = 1 + len(vars(self).get("tensors", ())) + sum(map(len, kept))
        return storage_holders(self.flat.untyped_storage()) > own or any(map(Kept.is_shared, kept))

    def forget_edits(self) -> None:
        """Show the stored weights again, after this rank wrote to a lasting whole."""


@dataclass(eq=False)
class Shards:
    """What one rank stores of a slab. The optimizer writes `parts`, which is what a gather reads."""

    spec: Spec
    parts: list[Tensor]
    flat: Tensor | None = None
    """The shard as one vector, where the parts lie side by side."""
    visible: Whole | None = None
    """All ranks' parts, where this rank can read them without a message."""
