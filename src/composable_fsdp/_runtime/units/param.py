"""The link from a parameter to its bucket and its unit."""

import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Protocol, cast

import torch
from torch import Tensor

from ..._errors import ShardingError
from ..._facade.shown import ShownShard
from ..._tensor.history import NO_HISTORY
from ..._tensor.parameter import ShardedParameter
from ..._tensor.shard_dim import Reordering
from ..._tensor.unreduced import Unreduced
from ..._torch.autograd import Node, accumulator
from ..._torch.tensors import address_of, bump_versions, on_own_storage
from ..buckets.bucket import Bucket, stored_gradient
from ..runtime import Runtime

_managed: weakref.WeakValueDictionary[int, "ManagedParam"] = weakref.WeakValueDictionary()


def all_managed() -> list["ManagedParam"]:
    """All managed parameters, in the order in which they were set up."""
    return list(_managed.values())


def managed_of(param: Tensor) -> "ManagedParam | None":
    managed = _managed.get(id(param))
    return managed if managed is not None and managed.param() is param else None


class OwningUnit(Protocol):
    """A unit, as its parameters see it."""

    runtime: Runtime
    sleep: Callable[[str], None] | None
    checks: dict[Callable[[Any], None], None]

    @property
    def stale(self) -> bool: ...

    def root(self) -> "OwningUnit": ...

    def parameters(self) -> Iterator[Tensor]: ...

    def prepare(self, *, rescan: bool) -> None: ...

    def materialize(self, wanted: "ManagedParam") -> None: ...

    def parameter_changed(self, managed: "ManagedParam") -> None: ...


class ManagedParam:
    """Links one parameter to its unit and to its place in a bucket, and hands on its gradients.

    From the meta device it starts `uninitialized`. A cast, a move or a new shape takes it out of its bucket
    until the unit is set up again.
    """

    count = 0
    """How many instances have been made."""
    attachments = 0
    """How often any has been given a place in a bucket."""

    def __init__(self, param: Tensor, unit: OwningUnit, name: str) -> None:
        self.param, self.unit, self.name = weakref.ref(param), weakref.ref(unit), name
        self.runtime = unit.runtime
        self.bucket: Bucket | None = None
        self.index = 0
        self.key = 1
        """See `ShardSpec.key`."""
        self.uninitialized = self.summoned = False
        self.compute_dtype = param.dtype
        self.mirror: Tensor | None = None
        self.shown = ShownShard()
        self._lent: list[weakref.ref[Tensor]] = []
        """The local shards that the program was given.

        The references have no callbacks, since Python would swallow a watchdog's error that is raised in one.
        See Note [Stuck on the device].
        """
        self._local: Tensor | None = None
        if isinstance(param, ShardedParameter):
            param._owner, self._local = self, param._local
        _managed[id(param)] = self
        ManagedParam.count += 1

    def __deepcopy__(self, memo: dict[int, Any]) -> None:
        """Returns `None`, since a deep copy of an alias of the parameter is not an alias."""

    def rename(self, name: str) -> None:
        self.name = name
        if isinstance(param := self.param(), ShardedParameter):
            param._sharding.name = name
        if self.bucket:
            self.bucket.names[self.index] = name

    def attach(self, bucket: Bucket, index: int) -> None:
        self.bucket, self.index, self.compute_dtype = bucket, index, bucket.spec.compute_dtype
        self.mirror = bucket.shards.visible.tensors[index] if bucket.shards.visible else None
        bucket.names[index] = self.name
        ManagedParam.attachments += 1
        self.key = hash((bucket.number, index))
        if isinstance(param := self.param(), ShardedParameter):
            param._announce_history(self.name)  # of a deep copy, which the ranks must have taken alike
            param._sharding.key, param._history = self.key, NO_HISTORY
        if param is not None:
            self._bring_gradient(param, bucket)
        self._note_order(bucket)
        if self._living_lent():
            self._note_lent(bucket)

    def _note_order(self, bucket: Bucket) -> None:
        param = self.param()
        if isinstance(param, ShardedParameter) and (
            param._sharding.memory_format or param._sharding.shard_dim
        ):
            bucket.reordered[self.index] = Reordering(
                param._sharding.shard_dim, param._sharding.memory_format
            )
        else:
            bucket.reordered.pop(self.index, None)

    def _bring_gradient(self, param: Tensor, bucket: Bucket) -> None:
        """Let the gradient follow its parameter, which a set-up may have moved back, as under offload."""
        grad = stored_gradient(param)
        if isinstance(grad, Unreduced):
            self.runtime.executor.unsynced.add(bucket)
            grad = grad.reduced
        if isinstance(param, ShardedParameter) and grad is not None and grad.device != param._local.device:
            grad.data = grad.to(param._local.device)

    @property
    def is_parked(self) -> bool:
        """Whether the program has moved it from its accelerator to the host, and it has not run since."""
        param = self.param()
        if self.bucket or not isinstance(param, ShardedParameter):
            return False
        return param._local.is_cpu and param._sharding.topology.device.type != "cpu"

    def catch_gradients(self) -> Node | None:
        """Have the parameter's gradients go to the runtime, for as long as the returned node is held."""
        param = self.param()
        if param is None or not (param.is_floating_point() or param.is_complex()):
            return None
        node = accumulator(param)
        metadata = cast(dict[str, object], node.metadata)
        if metadata.get("composable_fsdp") != weakref.ref(self):
            metadata["composable_fsdp"] = weakref.ref(self)
            node.register_prehook(functools.partial(self.runtime.backward.catch, weakref.ref(self)))
        return node

    def model(self) -> object | None:
        return unit.root() if (unit := self.unit()) else None

    def require_awake(self, doing: str) -> None:
        if (unit := self.unit()) and unit.sleep:
            unit.sleep(doing)

    def _live_unit(self) -> OwningUnit:
        if unit := self.unit():
            return unit
        raise ShardingError(f"{self.name} is sharded, and its module no longer exists. Keep the module.")

    # What the sharded tensor asks of its owner

    def materialize(self) -> None:
        if self.runtime.state.materializing:
            self.uninitialized = False  # a parent is initialising it, piece by piece
        else:
            self._live_unit().root().materialize(self)

    @property
    def is_current(self) -> bool:
        return not (self.uninitialized or (self.bucket and self.bucket.full))

    def with_own_edits(self, local_shard: Tensor) -> Tensor:
        if self.bucket is None or self.is_current:
            return local_shard
        return self.runtime.edits.applied_to(local_shard, self.bucket, self.index)

    def stores(self, local_shard: Tensor) -> bool:
        return local_shard is self._local

    def read(self, *, casts: bool = False) -> Tensor:
        unit, param = self.unit(), self.param()
        if isinstance(param, ShardedParameter) and (packing := param._sharding.packing):
            raise ShardingError(
                f"{self.name} is a sharded {packing.kind}, and only bytes outside its unit's forward. Use it "
                "there, or inside summon_full_params."
            )
        if self.uninitialized:
            self.materialize()
        if unit is None and param is not None and param.requires_grad and torch.is_grad_enabled():
            self._live_unit()
        is_recorded = torch.is_grad_enabled() and param is not None and param.requires_grad
        if is_recorded and unit is not None and unit.sleep:
            unit.sleep(f"compute with {self.name} while gradients are enabled")
        is_asleep = unit is not None and unit.sleep is not None
        stays = is_asleep or (self.is_parked and not is_recorded)
        if unit is not None and unit.stale and not self.runtime.state.materializing and not stays:
            unit.root().prepare(rescan=False)
        if self.bucket is None or is_asleep:
            assert isinstance(param, ShardedParameter)
            return param._gather(f"reading {self.name}")
        full, bucket = self.runtime.read(self.bucket, self.index, casts=casts), self.bucket
        order = None if self.index in bucket.adapters else bucket.reordered.get(self.index)
        return order.shard_dim.full(full) if order and order.shard_dim else full

    def hold_gradient(self, full: Tensor) -> bool:
        bucket, param = self.bucket, cast(Tensor, self.param())
        if bucket is None or bucket.sync or self.index in bucket.adapters:
            return False
        param.grad = None
        bucket.add([self.index], [full.detach().clone()])
        bucket.hold()
        self.runtime.executor.unsynced.add(bucket)
        return True

    def lend(self, alias: Tensor) -> None:
        self._lent = [*map(weakref.ref, self._living_lent()), weakref.ref(alias)]
        if self.bucket:
            self._note_lent(self.bucket)
            self.runtime.edits.after_lending(self.bucket, self.index)

    def _living_lent(self) -> list[Tensor]:
        return [alias for ref in self._lent if (alias := ref()) is not None]

    def _note_lent(self, bucket: Bucket) -> None:
        bucket.is_lent = True
        self.runtime.let_go_of(bucket)

    def move_lent(self, old: Tensor, new: Tensor) -> None:
        for alias in self._living_lent():
            address = address_of(alias)
            if address and address == address_of(old) and alias.shape == old.shape:
                with torch.inference_mode(alias.is_inference()):
                    alias.data = on_own_storage(new)

    def show(self) -> Tensor:
        """The DTensor facade's `_local_tensor`."""
        param = cast(ShardedParameter, self.param())
        self.lend(shown := self.shown.show(param._local, param._sharding.wrapping))
        if unit := self.unit():
            unit.checks[self._take_hooks] = unit.root().checks[self._take_hooks] = None
        return shown

    def _take_hooks(self, unit: OwningUnit) -> None:
        """A parameter that has been given gather hooks needs a bucket of its own."""
        if self.shown.has_hooks and not self.shown.hooks_are_called:
            if self.runtime.computing():
                raise ShardingError(
                    f"Gather hooks were set on the _local_tensor of {self.name} during a forward, or before "
                    "the root module was sharded. Set them between that and the forward."
                )
            self._leave_bucket()

    def outdate(self) -> None:
        if self.mirror is not None:
            bump_versions([self.mirror])
        if self.bucket and self.bucket.full:
            self.bucket.full.outdate(self.index)

    def rebind(self, local_shard: Tensor) -> None:
        old, self._local = self._local, local_shard
        assert old is not None
        if (old.dtype, old.device) != (local_shard.dtype, local_shard.device):
            self.shown.forget()
        sharding = getattr(self.param(), "_sharding", None)
        if self.bucket and (old.dtype, old.device, self.bucket.spec.layout.cuts[self.index].shape) == (
            local_shard.dtype,
            local_shard.device,
            sharding and sharding.cut.shape,
        ):
            self.bucket.shards.local_shards[self.index] = local_shard
            self._note_order(self.bucket)
            return
        self._leave_bucket()

    def _leave_bucket(self) -> None:
        if self.bucket:
            # A running forward may still gather the bucket for a tied weight, and edits are merged into it.
            self.bucket.lose_parameter(
                may_vacate=not (self.runtime.computing() or self.runtime.edits.pending)
            )
        self.bucket = self.mirror = None
        if unit := self.unit():
            unit.parameter_changed(self)
