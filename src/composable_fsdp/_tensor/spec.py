"""Where a sharded tensor lives, and what it needs from the layer above."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from .._layout import Cut, Shape
from .._transport.storage import part_of
from .._transport.topology import Topology
from .encoding import Wrapping
from .packing import Packing
from .split import MeshSplit


class ProgramState(Protocol):
    @property
    def stepping(self) -> bool:
        """Whether an optimizer's `step` is running."""

    @property
    def updating(self) -> bool:
        """Whether a step is running that has not run the model, and so has seen no rank's own batch."""

    def note_write(self, param: object) -> bool:
        """A parameter is about to be written. Returns whether by a step."""

    @property
    def filling(self) -> bool:
        """Whether a model from the meta device is being filled, from random numbers that all ranks share."""


class Generators(Protocol):
    def mark(self) -> None:
        """The model is running."""

    def since_the_model_ran(self) -> bool:
        """Whether this rank has drawn random numbers."""

    def digest(self) -> int:
        """Equal for ranks that draw the same numbers."""


class RuntimeHooks(Protocol):
    """What a sharded tensor needs from the runtime: to meet the other ranks, and to announce writes."""

    backward_passes: int

    @property
    def clock(self) -> int:
        """Counts optimizer steps, alike on all ranks."""

    @property
    def state(self) -> ProgramState: ...

    @property
    def draws(self) -> Generators: ...

    def computing(self) -> bool:
        """Whether a unit's forward or a backward is running, where ranks may do different things."""

    def meet(self, doing: str, history: int = 0) -> None:
        """Wait until all ranks are here. Raises on all if any is elsewhere, or has another `history`."""

    def exchange(self, doing: str, value: Any) -> list[Any]:
        """Meet, and return all ranks' `value`, which must be JSON."""

    def require_equal(self, name: str, tensor: Tensor | None, *, may_be_noise: bool = False) -> None:
        """Raise later if the ranks write different tensors into `name`, unless one gives `None`.

        For one that `may_be_noise` it only warns.
        """

    def stack(
        self, topology: Topology, tensor: Tensor, doing: str, *, across_replicas: bool = False
    ) -> Tensor:
        """The `tensor` of each rank that shares the shards. All of them must ask."""

    def everyone(self, device: torch.device) -> Topology:
        """Collective the first time. All the runtime's ranks, as if they shared shards."""

    def before_write(self, name: str, digest: int, owners: Sequence[Any]) -> bool:
        """Make it safe to change stored weights, and note the change, which all ranks must make.

        Returns whether autograd or user code holds any gathered weights on this rank.
        """

    def note_change(self, name: str, digest: int) -> None:
        """Note a change outside an optimizer's step, as to a gradient, which all ranks must make."""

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
    def runtime(self) -> RuntimeHooks: ...

    def fill(self) -> None: ...

    def stores(self, part: Tensor) -> bool:
        """Whether `part` is still the parameter's, and not one that `.data = ...` has replaced."""

    def read(self) -> Tensor:
        """The whole, which must not be written to. Other ranks need not ask."""

    def note_gradients_by_hand(self) -> None:
        """The program is taking this rank's own gradient of the parameter."""

    def lend(self) -> None:
        """The program is getting a plain tensor on the part, through which it can write unseen."""

    def outdate(self) -> None:
        """Make a pending backward raise if it needs the values that the parameter had."""

    def rebind(self, part: Tensor) -> None:
        """Note the parameter's new part: an alias of the old, or one of another dtype, shape or device."""


@dataclass(eq=False)
class ShardSpec:
    """Shared by a parameter and all that is derived from it. Parts of equal places line up."""

    cut: Cut
    topology: Topology
    runtime: RuntimeHooks
    name: str
    mean: bool = True
    """Whether the ranks' gradients are averaged, or summed."""
    memory_format: torch.memory_format | None = None
    """In which a forward gets the weight, if not contiguous. Parts always are."""
    by_hand: bool = False
    """Whether the program has taken this rank's own gradients, with `autograd.grad` or `torch.func`."""
    own_gradient: Callable[[], Tensor | None] | None = None
    """A weak reference to the last one that `autograd.grad` gave."""
    gets_gradients: bool = False
    """Whether a backward has ever put a gradient into the parameter's `.grad`."""
    is_compiled: bool = False
    """Whether a compiled step has been given the parameter itself."""
    has_noise: bool = False
    """Whether random numbers have been added to the parameter, which may later be taken off again."""
    written_after: int = 0
    """How many backward passes the runtime had seen when the parameter was last written to."""
    packing: Packing | None = None
    """For a parameter that was quantized, and is now a vector of bytes."""
    wrapping: Wrapping | None = None
    """For a parameter that was a subclass around a plain weight, and is now that weight."""
    in_pipeline: bool = False
    split: MeshSplit | None = None
    """For a parameter that was a DTensor. `cut` then divides this rank's region, and not the whole."""
    with_peers: Topology | None = None
    """With `split`: the ranks that share the shards, with the DTensor's mesh in the place of replicas."""

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, ShardSpec)
            and self.cut == other.cut
            and self.topology.shard_ranks == other.topology.shard_ranks
            and self.runtime is other.runtime
            and self.split == other.split
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> "ShardSpec":
        return copy.copy(self)

    @property
    def shape(self) -> Shape:
        return self.split.shape if self.split else self.cut.shape

    @property
    def is_divided(self) -> bool:
        """Whether it takes other ranks to make the whole."""
        return self.cut.ranks > 1 or self.split is not None

    @property
    def has_copies(self) -> bool:
        """Whether another rank may store the same part."""
        return self.topology.replicas.size > 1 or self.split is not None

    @property
    def holders(self) -> Topology:
        """All ranks that have a part or a copy. Ask only after a meeting."""
        return self.runtime.everyone(self.topology.device) if self.split else self.topology

    @property
    def bounds(self) -> tuple[int, ...]:
        """The range of elements that this rank owns, and then the runs of any region that it lies in."""
        runs = self.split.region.runs if self.split else ()
        return *self.cut.bounds(self.topology.shards.rank), *(n for dim in runs for run in dim for n in run)

    def part_of(self, whole: Tensor) -> Tensor:
        whole = whole.expand(self.shape)
        local = self.split.region.take(whole) if self.split else whole
        return part_of(local, self.cut, self.topology.shards.rank)

    def whole_of(self, part: Tensor, *, in_step: bool = False) -> Tensor:
        """Collective, after a meeting. A new tensor."""
        local = self.topology.whole(part, self.cut, in_step=in_step)
        return self.split.whole_from(local, self.with_peers) if self.split and self.with_peers else local

    def gather(self, part: Tensor, doing: str, *, in_step: bool, history: int = 0) -> Tensor:
        if self.is_divided:
            self.runtime.meet(doing, history)
        return self.whole_of(part, in_step=in_step)

    @property
    def stacking(self) -> object:
        """Equal for tensors whose partial results can go through `stack` together."""
        return (self.with_peers, self.split.distinct) if self.split else self.topology

    def stack(self, partial: Tensor, doing: str) -> Tensor:
        """Collective. What the ranks have computed from their parts, with each part once."""
        if not (self.split and self.with_peers):
            return self.runtime.stack(self.topology, partial, doing)
        rows = self.runtime.stack(self.with_peers, partial, doing, across_replicas=True).split(self.cut.ranks)
        return torch.cat([rows[peer] for peer in self.split.distinct or (0,)])
