"""The plain tensors that stand in for a unit's parameters while its forward runs."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ..._errors import ShardingError
from ..._quantized.packing import ASSEMBLED
from ..._torch.autograd import accumulates_all, gradient_hooks
from ..._torch.tensors import (
    NO_TORCH_FUNCTION,
    Unobserved,
    make_subclass,
    native_data,
    native_requires_grad,
    without_torch_function,
)
from ..._transport.storage import ReusedTensors, Unsharded
from ..._xla.devices import is_lazy
from ..buckets.bucket import Bucket
from .handle import Handle


@dataclass(eq=False)
class WeightOrigin:
    """Says how to gather a bucket's weights again. Autograd saves this in place of the weights."""

    handle: Handle
    position: int
    reshards: bool
    """Whether the unsharded bucket is dropped after forward, so that autograd must not hold it."""
    on_plain_gradients: Callable[[Bucket, Sequence[int], Sequence[Tensor | None]], None]
    """Takes gradients that don't go through their parameters' accumulators."""
    aliases: list[tuple[int, Tensor]] = field(default_factory=list)
    """Tensors handed out through `.data`. Each has a version counter of its own, and may be written to."""
    assigned: dict[int, "Weight"] = field(default_factory=dict)
    """The weights that `.data = ...` has pointed at other memory, until the forward ends."""
    copies: list["Weight"] = field(default_factory=list)
    """The weights whose elements are in another order than the stored one, until the forward ends."""
    renew: Callable[["WeightOrigin", int], None] | None = None
    """While a forward runs: gives the modules a new weight for one parameter."""

    @cached_property
    def bucket(self) -> Bucket:
        return self.handle.buckets[self.position]

    @cached_property
    def is_lazy(self) -> bool:
        return is_lazy(self.bucket.topologies[0].device)

    def parameter(self, index: int) -> Tensor | None:
        return self.bucket.params[index]()

    def for_autograd(self, index: int, grad: Tensor | None) -> Tensor | None:
        """A weight's gradient as its parameter's. An adapter makes it full only for the program to see."""
        if index not in self.bucket.adapters or grad is None:
            return grad
        param = self.parameter(index)
        if param is None or not param.requires_grad:
            return None
        if gradient_hooks(param) or not accumulates_all():
            return self.bucket.trainable_adapter(index).full_gradient(grad)
        self.on_plain_gradients(self.bucket, [index], [grad])
        return None


@dataclass
class WeightBinding:
    """The parameters that a unit has from one bucket, and where its modules hold them.

    Only the unit holds this. If autograd did, as it holds `origin`, the weights would keep themselves alive.
    """

    bucket: Bucket
    origin: WeightOrigin | None
    """None for plain parameters, which need no gather."""
    dtype: torch.dtype
    indices: list[int] = field(default_factory=list)
    params: list[Tensor] = field(default_factory=list)
    tensor_refs: list[tuple[dict[str, Any], str, int]] = field(default_factory=list)
    reused: weakref.WeakKeyDictionary[Unsharded, tuple[list[bool], ReusedTensors]] = field(
        default_factory=weakref.WeakKeyDictionary
    )
    """For each live unsharded bucket: its weights, and the parameter state that they were made for."""
    writes_unseen: bool = False
    """Whether an audit has found a write that torch does not count. See Note [Audits]."""


class Weight(Tensor):
    """A view of gathered memory, whose gradient goes to the parameter. The two share their attributes."""

    __slots__ = ("bucket_index", "origin")
    origin: WeightOrigin
    bucket_index: int

    __torch_function__ = NO_TORCH_FUNCTION
    _is_param = True
    """Makes it an instance of `nn.Parameter`, the only kind of subclass that a compiled graph accepts."""

    @property
    def data(self) -> Tensor:
        with torch.inference_mode(False):
            alias: Tensor = native_data.__get__(self)
        if self.origin.handle.users:
            self.origin.aliases.append((self.bucket_index, alias))
        return alias

    @data.setter
    def data(self, value: Tensor) -> None:
        if value is self:
            return
        if self.origin.renew is None:
            self._parameter().data = value
        elif value.shape != self.shape:
            name = self.origin.bucket.names[self.bucket_index]
            raise ShardingError(f"{name} is sharded, so its shape can't change in its unit's forward.")
        else:
            native_data.__set__(self, value)
            self.origin.assigned[self.bucket_index] = self

    @property
    def grad(self) -> Tensor | None:
        param = self.origin.parameter(self.bucket_index)
        return None if param is None else param.grad

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        self._parameter().grad = value

    @property
    def grad_fn(self) -> None:  # type: ignore[override]
        """Hidden, since a module refuses a parameter that has one."""

    def requires_grad_(self, mode: bool = True) -> Tensor:
        param = self._parameter()
        if param.requires_grad != mode:
            param.requires_grad_(mode)
            if self.origin.renew:
                self.origin.renew(self.origin, self.bucket_index)
        return self

    requires_grad: Any = property(native_requires_grad.__get__, requires_grad_)  # type: ignore[arg-type]

    def register_hook(self, hook: Any) -> Any:
        return self._parameter().register_hook(hook)

    def register_post_accumulate_grad_hook(self, hook: Any) -> Any:
        return self._parameter().register_post_accumulate_grad_hook(hook)

    def _parameter(self) -> Tensor:
        param = self.origin.parameter(self.bucket_index)
        if param is None:
            raise ShardingError(f"This weight is from {self.origin.handle.name}, which no longer has it.")
        return param

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self.as_subclass(Tensor))

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.detach().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().clone().__reduce_ex__(protocol)


class CastWeight(Weight):
    """The copy that autocast would have made of a frozen weight."""

    __slots__ = ()


_AUTOCAST = {"linear", "conv1d", "conv2d", "conv3d", "matmul", "__matmul__", "__rmatmul__", "mm", "addmm"}


class FrozenWeight(Weight):
    """A frozen weight under autocast. It casts itself, as autocast's copy can't be traced back to it."""

    __slots__ = ()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with without_torch_function():
            if getattr(func, "__name__", "") in _AUTOCAST:
                args = [value._precast() if isinstance(value, FrozenWeight) else value for value in args]
            return func(*args, **kwargs or {})

    def _precast(self) -> Tensor:
        kind = self.device.type
        if not torch.is_autocast_enabled(kind) or self.dtype in (
            torch.float64,
            torch.get_autocast_dtype(kind),
        ):
            return self
        cast: Weight = make_subclass(CastWeight, self.to(torch.get_autocast_dtype(kind)))
        cast.origin, cast.bucket_index = self.origin, self.bucket_index
        return cast


def as_computed(gathered: Tensor, param: Any) -> Tensor:
    """The weight as its module sees it. It is a copy if it is channels last, or not sharded by rows."""
    if param is None:
        return gathered
    shard_dim, memory_format = param._sharding.shard_dim, param._sharding.memory_format
    with Unobserved():
        weight: Tensor = shard_dim.full(gathered) if shard_dim else gathered
        return weight.clone(memory_format=memory_format) if memory_format else weight


def assemble(origin: WeightOrigin, indices: Sequence[int], weights: Sequence[Tensor]) -> list[Tensor]:
    """The weights as their modules expect them."""
    adapters, results = origin.bucket.adapters, list(weights)
    for at, index in enumerate(indices):
        if index in adapters:
            results[at] = adapters[index].assemble(weights[at])
            vars(results[at]).update({ASSEMBLED: weights[at], "_is_param": True})
            if adapters[index].counts_writes and not results[at].is_inference():
                origin.aliases.append((index, results[at]))
    return results
