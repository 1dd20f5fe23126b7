"""`ShardSpec`, which says how a tensor is sharded, and the protocols by which it reaches the runtime."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol

import torch
from torch import Tensor

from .._errors import ShardingError
from .._layout import Cut, Shape
from .._quantized.encoding import Wrapping
from .._quantized.packing import Packing
from .._region import Region
from .._torch.dtensor import is_own_shard
from .._transport.storage import shard_of
from .._transport.topology import Topology
from .shard_dim import ShardDim
from .split import MeshSplit


class ProgramState(Protocol):
    @property
    def stepping(self) -> bool:
        """Whether an optimizer's `step` is running."""

    @property
    def updating(self) -> bool:
        """Whether an optimizer's step is running and has not run the model, so has seen no batch."""

    @property
    def in_optimizer(self) -> bool:
        """Whether it is `updating`, and in the optimizer's own code, not in one of the program's hooks."""

    @property
    def materializing(self) -> bool:
        """Whether a meta-device model is being materialized, from random numbers that all ranks share."""


class RuntimeHooks(Protocol):
    """What a sharded tensor needs from the runtime: to sync with the other ranks, and to announce writes."""

    @property
    def observer(self) -> Any:
        """Set while `join` or the planner follows what this rank does."""

    @property
    def clock(self) -> int:
        """Counts optimizer steps, alike on all ranks."""

    @property
    def state(self) -> ProgramState: ...

    def computing(self) -> bool:
        """Whether a unit's forward or a backward is running, where ranks may do different things."""

    def sync_ranks(self, doing: str, history: int = 0) -> None:
        """Wait until all ranks are here. Raises on all if any is elsewhere, or has another `history`."""

    def require_equal(self, name: str, tensor: Tensor, key: int = 0) -> None:
        """Raise later if the ranks write different tensors into `name`. See `ShardSpec.key`."""

    def stack(
        self, topology: Topology, tensor: Tensor, doing: str, *, across_replicas: bool = False, key: int = 0
    ) -> Tensor:
        """The `tensor` of each rank that shares the shards. All must ask, for the same `key`."""

    def everyone(self, device: torch.device) -> Topology:
        """Collective the first time. All the runtime's ranks, as if they shared shards."""

    def before_write(
        self, name: str, owners: Sequence[Any], versioned: Sequence[Any] = (), *, counted: bool = True
    ) -> None:
        """Make it safe to change stored weights, and note the change, which all ranks must make.

        A pending backward will raise if it needs the old values of those that are `versioned`.
        """

    def note_change(self, name: str, digest: int) -> None:
        """Note a change outside an optimizer's step, as to a gradient, which all ranks must make."""

    def note_write(self, name: str, key: int, digest: int, *, to_gradient: bool) -> None:
        """Note a write to a weight or its gradient. All ranks must make the same ones, in one order."""

    def note_scaling(self, name: str, digest: int) -> None:
        """Note that many gradients have been scaled, which all ranks must do."""

    def version_of(self, key: int, *, of_gradient: bool) -> int:
        """Stands for the values that a weight or its gradient has now."""

    def look_at_gradients(self) -> None:
        """Reduce what a memory budget has held back, since a `.grad` is about to be read or set."""

    def note_assignment(self, name: str) -> None:
        """Note an assignment to a sharded tensor. It is not dispatched, so no observer sees it."""

    def after_write(self, owners: Sequence[Any]) -> None:
        """Bring the gathered weights that autograd or user code holds up to date, outside a step."""


class Owner(Protocol):
    """What stores a parameter's local shard."""

    uninitialized: bool
    """Whether the parameter came from the meta device, and has no values yet."""
    summoned: bool
    """Whether `summon_full_params` has handed out a full copy that will be written back."""
    compute_dtype: torch.dtype

    @property
    def runtime(self) -> RuntimeHooks: ...

    def materialize(self) -> None: ...

    @property
    def is_current(self) -> bool:
        """False if the local shard is uninitialized, or may lack an edit of a gathered weight."""

    def with_own_edits(self, local_shard: Tensor) -> Tensor:
        """`local_shard`, or a copy with this rank's edits of gathered weights that are not merged yet."""

    def model(self) -> object | None:
        """None once the program has dropped the parameter's model."""

    def catch_gradients(self) -> object:
        """Have the parameter's gradients reduced into `.grad`, for as long as its accumulator lives."""

    def stores(self, local_shard: Tensor) -> bool:
        """Whether `local_shard` is still the parameter's, and not one that `.data = ...` has replaced."""

    def read(self, *, casts: bool = False) -> Tensor:
        """The full tensor, which must not be written to. The other ranks need not ask for it too.

        If the caller `casts` it to `compute_dtype` anyway, it may come in that.
        """

    def hold_gradient(self, full: Tensor) -> bool:
        """Make `full` the unreduced `.grad`, if gradient sync is off. Returns whether it did."""

    def lend(self, alias: Tensor) -> None:
        """Note that the program gets the local shard as a plain tensor, through which it can write unseen."""

    def move_lent(self, old: Tensor, new: Tensor) -> None:
        """The local shard gets other memory. What the program has been lent of it must not stay behind."""

    def outdate(self) -> None:
        """Make a pending backward raise if it needs the values that the parameter had."""

    def rebind(self, local_shard: Tensor) -> None:
        """Note the new local shard: an alias of the old one, or one of another dtype, shape or device."""


class FacadeSpec(NamedTuple):
    """The DTensor that FSDP2 would have made of a parameter. See Note [DTensor facade]."""

    mesh: Any
    placements: tuple[Any, ...]
    replicated: tuple[Any, ...]
    """The placements of a full tensor on that mesh."""


@dataclass(eq=False)
class ShardSpec:
    """How a tensor is sharded. A parameter shares its spec with all that is derived from it.

    The local shards of tensors with equal specs line up element by element.
    """

    cut: Cut
    topology: Topology
    runtime: RuntimeHooks
    name: str
    mean: bool = True
    """Whether the ranks' gradients are averaged, or summed."""
    memory_format: torch.memory_format | None = None
    """The format in which a forward gets the weight, if not contiguous.

    Local shards always are contiguous.
    """
    is_compiled: bool = False
    """Whether a compiled step has been given the parameter itself."""
    any_is_compiled: ClassVar[bool] = False
    """Spares the steps of all other programs a look at each parameter."""
    packing: Packing | None = None
    """For a parameter that was quantized, and is now a vector of bytes."""
    wrapping: Wrapping | None = None
    """For a parameter that was a subclass around a plain weight, and is now that weight."""
    is_copy: bool = False
    """For a deep copy of a parameter, until its model is set up. It has no `key` of its own yet."""
    copies_accepted: bool = False
    """Whether its copies on other meshes have been found equal, or were loaded from a checkpoint."""
    split: MeshSplit | None = None
    """For a parameter that was a DTensor. `cut` then divides this rank's tensor-parallel shard."""
    with_peers: Topology | None = None
    """With `split`: the ranks that share the shards, with the tensor-parallel peers as their replicas."""
    shard_dim: ShardDim | None = None
    """For a parameter that is not cut by rows. `cut` then divides its stored shape."""
    facade: FacadeSpec | None = None
    key: int = 1
    """Stands for the parameter in the digests that the ranks compare. Unlike its name, it is equal on all."""

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, ShardSpec)
            and self.cut == other.cut
            and self.topology.shard_ranks == other.topology.shard_ranks
            and self.runtime is other.runtime
            and self.split == other.split
            and self.shard_dim == other.shard_dim
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> "ShardSpec":
        return copy.copy(self)

    @property
    def shape(self) -> Shape:
        if self.split:
            return self.split.shape
        return self.shard_dim.full_shape(self.cut.shape) if self.shard_dim else self.cut.shape

    @property
    def region(self) -> Region | None:
        """The region in which `bounds` counts elements, or None if that is the full tensor.

        It is this rank's tensor-parallel shard, its block along `shard_dim`, or that block of that shard.
        """
        region = self.split.tp_shard if self.split else None
        if self.shard_dim is None:
            return region
        shards = self.topology.shards
        return (region or Region.all_of(self.shape)).chunk(self.shard_dim.dim, shards.rank, shards.size)

    @property
    def fits_placements(self) -> bool:
        """Whether a real DTensor can have the local shard as its local tensor."""
        return self.split is None or self.split.nests_evenly(self.shard_dim.dim if self.shard_dim else 0)

    def holds(self, dtensor: Any) -> bool:
        """Whether a real DTensor's local tensor is cut just as this rank's local shard is."""
        facade, mesh = self.facade, dtensor.device_mesh
        if not (facade and self.shape and self.fits_placements) or dtensor.shape != self.shape:
            return False
        if not is_own_shard(dtensor):
            raise ShardingError(
                f"This rank was given another rank's shard of a DTensor like {self.name}. torch.save writes "
                "one rank's shards. To save on one rank and load on all, use torch.distributed.checkpoint."
            )
        same_ranks = mesh is facade.mesh or mesh.mesh.tolist() == facade.mesh.mesh.tolist()
        return same_ranks and tuple(dtensor.placements) == facade.placements

    @property
    def is_divided(self) -> bool:
        """Whether it takes other ranks to make the full tensor."""
        return self.cut.ranks > 1 or self.split is not None

    @property
    def has_copies(self) -> bool:
        """Whether another rank may store the same local shard."""
        return self.topology.replicas.size > 1 or self.split is not None

    @property
    def holders(self) -> Topology:
        """All ranks that have a local shard or a copy of one. Read it only after a sync point."""
        return self.runtime.everyone(self.topology.device) if self.split else self.topology

    @property
    def bounds(self) -> tuple[int, ...]:
        """The range of elements that this rank owns, and then the runs of any region that it lies in."""
        runs = region.runs if (region := self.region) else ()
        start, stop = self.cut.bounds(0 if self.shard_dim else self.topology.shards.rank)
        return start, stop, *(n for dim in runs for run in dim for n in run)

    def shard_of(self, full: Tensor) -> Tensor:
        full = full.expand(self.shape)
        return self.local_of_tp_shard(self.split.tp_shard.take(full) if self.split else full)

    def local_of_tp_shard(self, local: Tensor) -> Tensor:
        shards = self.topology.shards
        if self.shard_dim:
            return local.tensor_split(shards.size, self.shard_dim.dim)[shards.rank].contiguous()
        return shard_of(local, self.cut, shards.rank)

    def full_of(self, local_shard: Tensor, *, in_step: bool = False) -> Tensor:
        """Collective, after a sync point. Gathers the full tensor into new memory."""
        return self.completed(self.topology.full(local_shard, self.cut, in_step=in_step))

    def completed(self, stored: Tensor) -> Tensor:
        """The full tensor, from what the shard group has gathered.

        It is collective under tensor parallelism.
        """
        local = self.shard_dim.full(stored) if self.shard_dim else stored
        return self.split.full_from(local, self.with_peers) if self.split and self.with_peers else local
