"""Where a sharded tensor lives, and what it needs from the layer above."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from .._layout import Cut
from .._transport.storage import part_of
from .._transport.topology import Topology


class Ranks(Protocol):
    """The runtime, as a tensor sees it."""

    stepping: bool
    """Whether an optimizer's `step` is running."""
    filling: bool
    """Whether a model from the meta device is being filled, from random numbers that all ranks share."""

    def computing(self) -> bool:
        """Whether a unit's forward or a backward is running, where ranks may do different things."""

    def meet(self, doing: str) -> None:
        """Wait until all ranks are here. Raises on all of them if they are elsewhere."""

    def stack(self, topology: Topology, tensor: Tensor, doing: str) -> Tensor:
        """The `tensor` of each rank that shares the shards. All of them must ask."""

    def before_write(self, name: str, digest: int) -> bool:
        """Make it safe to change stored weights, and note the change, which all ranks must make.

        Returns whether autograd or user code holds any gathered weights on this rank.
        """

    def before_gradient_write(self, name: str, digest: int) -> None:
        """Note a change to a gradient outside an optimizer's step, which all ranks must make."""

    def note_assignment(self, name: str) -> None:
        """Something was assigned to a sharded tensor, which is no operation that could be observed."""

    def after_write(self, owners: Sequence[Any]) -> None:
        """Bring the gathered weights that autograd or user code holds up to date, outside a step."""


class Owner(Protocol):
    """What stores a parameter's part."""

    unfilled: bool
    """Whether the parameter came from the meta device, and has no values yet."""
    summoned: bool
    """Whether a whole copy is out that will be written back."""
    compute_dtype: torch.dtype
    mirror: Tensor | None
    """The lasting whole that autograd may have saved, whose version must follow the parameter's."""

    @property
    def runtime(self) -> Ranks: ...

    def fill(self) -> None: ...

    def stores(self, part: Tensor) -> bool:
        """Whether `part` is still the parameter's, and not one that `.data = ...` has replaced."""

    def read(self) -> Tensor:
        """The whole, which must not be written to. Other ranks need not ask."""

    def outdate(self) -> None:
        """Make a pending backward raise if it needs the values that the parameter had."""

    def rebind(self, part: Tensor) -> None:
        """Note the parameter's new part: an alias of the old, or one of another dtype, shape or device."""


@dataclass(eq=False)
class Place:
    """Shared by a parameter and all that is derived from it. Parts of equal places line up."""

    cut: Cut
    topology: Topology
    ranks: Ranks
    name: str
    mean: bool = True
    """Whether the ranks' gradients are averaged, or summed."""
    by_hand: bool = False
    """Whether the program has taken this rank's own gradients, with `autograd.grad`."""

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Place)
            and self.cut == other.cut
            and self.topology.shards.rank == other.topology.shards.rank
            and self.ranks is other.ranks
        )

    def part_of(self, whole: Tensor) -> Tensor:
        return part_of(whole.expand(self.cut.shape), self.cut, self.topology.shards.rank)

    def gather(self, part: Tensor, doing: str, *, in_step: bool) -> Tensor:
        if self.cut.ranks > 1:
            self.ranks.meet(doing)
        return self.topology.whole(part, self.cut, in_step=in_step)
