"""The tensor that reports the full shape and holds one rank's local shard."""

import copy
import operator
import warnings
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, cast

import torch
from torch import Tensor

from .._errors import ShardingError
from .._quantized.packing import Packing
from .._torch.frames import dcp_is_staging
from .._torch.tensors import (
    NO_TORCH_FUNCTION,
    Unobserved,
    class_slot,
    is_traced,
    make_wrapper,
    on_own_storage,
)
from .._xla.devices import is_lazy
from .history import HISTORY, NO_HISTORY, History
from .pickled import SavedPart
from .spec import Owner, ShardSpec

HOW_TO_SAVE = (
    "To save the weights, call full_state_dict, save_checkpoint or "
    "composable_fsdp.integrations.transformers.save_pretrained on all ranks."
)


@dataclass(slots=True)
class Lease:
    """Counts the gradients on one buffer that are in a `.grad`, and says when none is left."""

    on_end: "weakref.WeakMethod[Callable[[], None]]"
    count: int = 0


class ShardedTensor(Tensor):
    """Behaves as the full tensor would. `dispatch` holds the rules that make it so."""

    _local: Tensor
    _sharding: ShardSpec
    _owner: Owner | None = None
    """Set on a parameter and on its aliases."""
    _versioned = True
    """False for `.data`, whose writes autograd does not see."""
    _uninitialized = False
    """True for the result of `empty_like`, until it is written to."""
    _memory_format: torch.memory_format | None = None
    """The memory format that `to` was asked for. A parameter to which this is assigned takes it over."""
    _is_gradient = False
    _lease: Lease | None = None
    """Set on a gradient whose buffer is used again."""
    _is_state = False
    """True for an entry of `state_dict()`, which is known to be a shard."""
    _asks_for_device = False
    """Whether torch's C++ calls `_native_device`. See Note [Two devices]."""
    _assign_data: ClassVar[Callable[["ShardedTensor", Tensor], None]]
    """The rule for `.data = value`. Like `__torch_dispatch__` it needs this class, so `dispatch` sets it."""

    __torch_function__ = NO_TORCH_FUNCTION

    _shown_class = property(type)
    __class__ = property(operator.attrgetter("_shown_class"), class_slot.__set__)
    """Lets the facade answer `isinstance`. See Note [DTensor facade]."""

    def _native_device(self) -> torch.device:
        return self.device

    def to_local(self) -> Tensor:
        """This rank's local shard. It shares this tensor's memory, and its gradient goes to this tensor's."""
        if self.requires_grad and torch.is_grad_enabled():
            return cast(Tensor, _ToLocal.apply(self))
        return self._lent()

    def _catch_gradients(self) -> None:
        """Call it once a graph holds the parameter's accumulator, which a dropped model no longer watches."""
        if self._owner is not None and self._owner.model() is None:
            self._owner.catch_gradients()

    def _lent(self) -> Tensor:
        alias = self._values()
        if self._owner is not None:
            self._owner.lend(alias)
        return alias

    def _values(self) -> Tensor:
        """An alias of the local shard. An uninitialized parameter is materialized first."""
        self._require_values()
        return self._local.detach()

    def _current(self) -> Tensor:
        """The local shard's values, to compute with. It may be a copy, so it must not be written to."""
        self._require_values()
        return self._local if self._owner is None else self._owner.with_own_edits(self._local)

    def _copy_of_values(self) -> Tensor:
        return self._current().detach().clone()

    def full_tensor(self) -> Tensor:
        """Gathers the full tensor, as a new plain one. All ranks must call this."""
        if self.requires_grad and torch.is_grad_enabled():
            return cast(Tensor, _FullTensor.apply(self))
        return self._gather(f"gathering {self._sharding.name} with full_tensor()", in_step=False)

    def _gather(self, doing: str, *, in_step: bool = True) -> Tensor:
        self._require_values()
        sharding, history = self._sharding, self._history
        if history.tally is not None:
            sharding.runtime.require_equal(f"a tensor like {sharding.name}", history.tally)
        with Unobserved():
            if sharding.facade and self._local.is_meta:
                return self._local.new_empty(sharding.shape)
            if sharding.is_divided:
                sharding.runtime.sync_ranks(doing, hash((sharding.key, history.digest)))
            return sharding.full_of(self._local if sharding.is_divided else self._current(), in_step=in_step)

    @property
    def _history(self) -> History:
        local_shard = vars(self).get("_local")
        return NO_HISTORY if local_shard is None else getattr(local_shard, HISTORY, NO_HISTORY)

    @_history.setter
    def _history(self, history: History) -> None:
        if (local_shard := vars(self).get("_local")) is not None:
            setattr(local_shard, HISTORY, history)

    @property
    def _is_watched(self) -> bool:
        """Whether the ranks compare each write to it as it is made."""
        return self._owner is not None or self._is_gradient

    @property
    def _has_history(self) -> bool:
        """Whether only its history says what it is. A weight or a gradient has a key and a version."""
        return not self._is_gradient if self._owner is None else self._sharding.is_copy

    def _history_of_copy(self) -> History:
        """It says which tensor this is, as well as how it was computed."""
        sharding, history = self._sharding, self._history
        if not self._has_history:
            return History(sharding.runtime.version_of(sharding.key, of_gradient=self._is_gradient))
        if history.is_shared:
            return History(hash((sharding.key, history.digest, sharding.runtime.clock)))
        return history

    def _announce_history(self, target: str) -> None:
        """This tensor goes into something that all ranks share, so all must have computed it alike."""
        history = self._history
        if history.digest:
            self._sharding.runtime.note_change(target, history.digest)
        if history.tally is not None:
            self._sharding.runtime.require_equal(target, history.tally, self._sharding.key)

    def _announce_assignment(self, sharding: ShardSpec, *, to_gradient: bool) -> None:
        """This tensor becomes the weight of `sharding`, or its gradient."""
        self._announce_history(sharding.name + (".grad" if to_gradient else ""))
        if self._sharding.runtime is sharding.runtime and (digest := self._history_of_copy().digest):
            sharding.runtime.note_write(sharding.name, sharding.key, digest, to_gradient=to_gradient)

    def _hint_for_optimizers(self) -> str:
        if self._sharding.runtime.state.stepping:
            return " An optimizer that needs full matrices gets them from distribute_optimizer."
        return ""

    def _require_values(self) -> None:
        if self._owner is not None and self._owner.uninitialized:
            self._owner.materialize()

    def _beside(self, operand: Tensor) -> Tensor:
        """An operand from the device that computes, brought to the host if this tensor is offloaded."""
        return operand.to(self._local.device) if operand.device == self._sharding.topology.device else operand

    def _await_scaling(self) -> None:
        """`GradScaler` and fused optimizers copy the scale to an offloaded gradient's host and don't wait."""
        if self._local.is_cpu:
            self._sharding.topology.shards.streams.synchronize()

    def _alias(self) -> "ShardedTensor":
        alias = wrap(self._local, self._sharding)
        alias._owner, alias._versioned = self._owner, self._versioned
        alias._is_gradient = self._is_gradient
        return alias

    @property
    def data(self) -> Tensor:
        with torch.inference_mode(self.is_inference()):
            alias = self._alias()
        alias._versioned = False
        return alias

    @data.setter
    def data(self, value: Tensor) -> None:
        self._assign_data(value)

    def set_(self, *args: Any, **kwargs: Any) -> Tensor:
        if len(args) != 1 or not isinstance(args[0], Tensor):
            return super().set_(*args, **kwargs)
        self.data = args[0]
        return self

    # torch does the following in C, on memory that it takes to hold the full tensor.

    def _memory(self, wanted: str) -> Tensor:
        """The full tensor's memory, if this rank has all of it. Otherwise it raises."""
        if not self._sharding.is_divided:
            return self._lent()
        raise ShardingError(
            f"{self._sharding.name} is sharded, so no one pointer leads to its {self.numel()} elements, as "
            f"{wanted} needs. Use .to_local() or .full_tensor(), or call it inside the module's forward or "
            f"summon_full_params.{self._hint_for_optimizers() or ' ' + HOW_TO_SAVE}"
        )

    def data_ptr(self) -> int:
        if dcp_is_staging() or (self._sharding.facade and self._sharding.is_divided):  # A DTensor has none.
            self._require_values()
            return 0
        return self._memory("data_ptr").data_ptr()

    const_data_ptr = data_ptr

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        return self._memory("DLPack").__dlpack__(*args, **kwargs)

    def __dlpack_device__(self) -> Any:
        return self._memory("DLPack").__dlpack_device__()

    def untyped_storage(self) -> torch.UntypedStorage:
        """The local shard's storage. Hooks tell a weight from an activation by its address."""
        local_shard = vars(self).get("_local")
        if (
            local_shard is None
            or is_traced(local_shard)
            or local_shard.is_meta
            or is_lazy(local_shard.device)
        ):
            return super().untyped_storage()
        with Unobserved():  # To the compiler, an empty storage is one that was freed.
            return (
                on_own_storage(local_shard) if local_shard.numel() else local_shard.new_empty(1)
            ).untyped_storage()

    def share_memory_(self) -> Tensor:
        if self._sharding.topology.device.type != "cpu" and not self.is_cpu:
            return self  # as for any tensor on an accelerator
        raise ShardingError(
            f"{self._sharding.name} is sharded, so it can't move to shared memory for another process. "
            "Share a plain copy, from full_state_dict."
        )

    def _edit_full(self, method: str, *args: Any) -> Tensor:
        full = cast(ShardedTensor, self.detach()).full_tensor().requires_grad_(self.requires_grad)
        getattr(full, method)(*(arg.full_tensor() if isinstance(arg, ShardedTensor) else arg for arg in args))
        return self.copy_(full)

    def apply_(self, callable: Callable[..., Any]) -> Tensor:
        return self._edit_full("apply_", callable)

    def map_(self, other: Tensor, callable: Callable[..., Any]) -> Tensor:
        return self._edit_full("map_", other, callable)

    def map2_(self, x: Tensor, y: Tensor, callable: Callable[..., Any]) -> Tensor:
        return self._edit_full("map2_", x, y, callable)

    def numpy(self, *, force: bool = False) -> Any:
        array = self.full_tensor().numpy(force=force)
        if self._is_watched:
            array.flags.writeable = False  # It is a copy, so an edit of a weight or a gradient would be lost.
        return array

    def tolist(self) -> Any:
        return self.full_tensor().tolist()

    def is_pinned(self, device: Any = None) -> bool:
        return self._local.is_pinned()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        group = self._sharding.topology.shards
        local = (
            "uninitialized" if self._owner is not None and self._owner.uninitialized else repr(self._local)
        )
        return (
            f"{type(self).__name__}(shape={tuple(self.shape)}, dtype={self.dtype}, "
            f"requires_grad={self.requires_grad}, rank {group.rank} of {group.size}: {local})"
        )

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec and not self.ndim else repr(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> "ShardedTensor":
        duplicate = wrap(self._copy_of_values(), copy.copy(self._sharding))
        duplicate._history = self._history_of_copy()
        return cast(ShardedTensor, duplicate.requires_grad_(self.requires_grad))

    def __reduce_ex__(self, protocol: Any) -> Any:
        if not self._sharding.is_divided:
            return self._copy_of_values().__reduce_ex__(protocol)
        if (self._is_watched or self._history.digest) and not self._is_state:
            warnings.warn(
                f"Only this rank's rows of {self._sharding.name} are saved. It is sharded, although it is no "
                f"DTensor: test for hasattr(tensor, 'full_tensor'). {HOW_TO_SAVE}",
                stacklevel=2,
            )
        quantized = self._sharding.packing and self._sharding.packing.description()
        return SavedPart, (self._copy_of_values(), self._sharding.shape, self._sharding.bounds, quantized)


def wrap(
    local_shard: Tensor, sharding: ShardSpec, kind: type[ShardedTensor] = ShardedTensor
) -> ShardedTensor:
    tensor: ShardedTensor = make_wrapper(
        kind,
        sharding.shape,
        dtype=local_shard.dtype,
        device=local_shard.device,
        dispatch_device=kind._asks_for_device,
    )
    tensor._local, tensor._sharding = local_shard, sharding
    return tensor


def sharded_packing(value: object) -> Packing | None:
    """How `value` was packed into bytes, if it is a quantized weight that is sharded."""
    return value._sharding.packing if isinstance(value, ShardedTensor) else None


def wrap_gradient(local_shard: Tensor, sharding: ShardSpec) -> ShardedTensor:
    grad = wrap(local_shard, sharding)
    grad._is_gradient = True
    return grad


class Upcast(ShardedTensor):
    """A low-precision gradient as an optimizer sees it: in the parameter's dtype, and cast on use."""

    _low: Tensor
    _written: Tensor | None = None

    @staticmethod
    def of(grad: ShardedTensor, dtype: torch.dtype) -> "Upcast":
        upcast: Upcast = make_wrapper(Upcast, grad.shape, dtype=dtype, device=grad.device)
        upcast._low, upcast._sharding = grad._local, grad._sharding
        return upcast

    @property
    def _local(self) -> Tensor:  # type: ignore[override]
        return self._low.to(self.dtype) if self._written is None else self._written

    def _alias(self) -> ShardedTensor:
        alias: Upcast = make_wrapper(Upcast, self.shape, dtype=self.dtype, device=self.device)
        vars(alias).update(vars(self))
        return alias

    def store(self, local_shard: Tensor) -> None:
        self._written = local_shard
        self._low.copy_(local_shard)


class _ToLocal(torch.autograd.Function):
    """As in FSDP2, the gradient of a local shard is not averaged with the other ranks' zeros."""

    @staticmethod
    def forward(ctx: Any, tensor: ShardedTensor) -> Tensor:
        ctx.sharding = tensor._sharding
        tensor._catch_gradients()
        return tensor._lent()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        sharding, shards = ctx.sharding, ctx.sharding.topology.shards
        full = grad.new_zeros(sharding.shape, device=shards.device)
        if sharding.shard_dim:
            sharding.region.put(full, grad)
        elif sharding.split:
            of_tp_shard = full.new_zeros(sharding.cut.shape)
            sharding.local_of_tp_shard(of_tp_shard).copy_(grad)
            sharding.split.tp_shard.put(full, of_tp_shard)
        else:
            sharding.shard_of(full).copy_(grad)
        topology = sharding.topology
        return (
            full.mul_((topology.divisor or topology.size) / topology.replicas.size) if sharding.mean else full
        )


class _FullTensor(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: ShardedTensor) -> Tensor:
        ctx.device = tensor._sharding.topology.device  # where an offloaded parameter takes its gradient
        tensor._catch_gradients()
        return tensor.full_tensor()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad.to(ctx.device)
