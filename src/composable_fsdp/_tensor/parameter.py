"""The type that a user's `Parameter` is turned into."""

import copy
import operator
import weakref
from typing import Any, cast

import torch
from torch import Tensor

from .._errors import ShardingError
from .._torch.dtensor import DTensorSlots, is_dtensor, local_of
from .._torch.modules import untraced
from .._torch.tensors import become, native_grad, native_grad_dtype
from .agreement import reduced
from .sharded import ShardedTensor, Upcast, wrap
from .spec import ShardSpec
from .unreduced import Unreduced

OWN_ATTRIBUTES = (
    "_local",
    "_sharding",
    "_owner",
    "_grad_value",
    "_last_gradient",
    "_uninitialized",
    "_is_param",
)


def check_grad_dtype(param: Tensor, grad_dtype: torch.dtype | None, name: str) -> None:
    """`None` allows any dtype, and so the one that the engine delivers."""
    if grad_dtype not in (None, param.dtype):
        raise ShardingError(
            f"{name} is stored in {param.dtype}, so it can't have grad_dtype={grad_dtype}. Store it in the "
            "dtype that its gradient is to have, and choose the one to compute in with param_dtype."
        )


class _NoGradientYet:
    """`_grad_value` until it is set. Autograd leaves a gradient unseen on a parameter that no model has."""

    def __get__(self, param: "ShardedParameter | None", kind: type) -> None:
        if param is not None and param._owner is not None:
            param._grad_value = None
        elif param is not None and native_grad.__get__(param) is not None:
            raise ShardingError(
                f"This copy of {param._sharding.name} is in no sharded module, so nothing averages its "
                "gradient. Copy the module that has it, or assign the copy to one."
            )


class ShardedParameter(ShardedTensor):
    """A sharded parameter. Its `.grad` is a property, which checks what is set and allows another dtype."""

    _is_param = True
    _grad_value = cast("Tensor | None", _NoGradientYet())
    _last_gradient = 0
    """The identity of the tensor that was last taken out of `.grad`."""

    def _set_grad(self, value: Tensor | None = None) -> None:
        if value is None and self._owner is None:
            native_grad.__set__(self, None)
            vars(self).pop("_grad_value", None)
            return
        if _watchers is not None:
            self._sharding.runtime.look_at_gradients()
        if type(value) is Tensor and self._is_held_back(value):
            return
        if value is not None and value is not self._grad_value:
            self._sharding.runtime.note_assignment(f"{self._sharding.name}.grad")
            value = self._as_gradient(value)
            if isinstance(value, ShardedTensor) and not self._is_same_gradient(value):
                value._announce_assignment(self._sharding, to_gradient=True)
            vars(value)["_is_gradient"] = True
        lease = None
        if self._grad_value is not None and value is not self._grad_value:
            # No variable may hold the old gradient: its buffer is used again only if nothing does.
            self._last_gradient, lease = id(self._grad_value), getattr(self._grad_value, "_lease", None)
        self._grad_value = value
        if lease:
            lease.count -= 1
            if not lease.count and (on_end := lease.on_end()):
                on_end()
        if self._sharding.is_compiled:
            self._show_native_grad(self._sharding.runtime.state.updating)

    def _is_same_gradient(self, value: ShardedTensor) -> bool:
        """Whether it is an alias of `.grad`, or was `.grad` last. One rank alone may assign such a tensor."""
        if (grad := self._grad_value) is None:
            return (
                value._sharding is self._sharding and value._is_gradient and id(value) == self._last_gradient
            )
        return vars(value).get("_local") is vars(grad).get("_local")

    def _is_held_back(self, full: Tensor) -> bool:
        """Under the `fsdp2` adapter, holds a full gradient that is assigned while gradient sync is off.

        It goes into the next reduction. A zero-bubble schedule assigns gradients like this, in an order that
        differs between ranks.
        """
        facade, owner = self._sharding.facade, self._owner
        return bool(facade and owner and full.shape == self.shape and owner.hold_gradient(full))

    def _show_native_grad(self, show: bool) -> None:
        """The compiler's guards read `.grad` in C++. Outside a step that must not keep a gradient alive."""
        grad = self._grad_value
        fits = type(grad) is ShardedTensor and (grad.dtype, grad.device) == (self.dtype, self.device)
        native_grad.__set__(self, grad if show and fits else None)

    # Optimizers read this several times for each parameter, so the getter is not a Python function.
    grad: Any = property(operator.attrgetter("_grad_value"), _set_grad, _set_grad)

    def _set_grad_dtype(self, grad_dtype: torch.dtype | None) -> None:
        check_grad_dtype(self, grad_dtype, self._sharding.name)
        native_grad_dtype.__set__(self, grad_dtype)

    if native_grad_dtype:
        grad_dtype: Any = property(native_grad_dtype.__get__, _set_grad_dtype)

    def _as_gradient(self, value: Tensor) -> Tensor:
        """`value` as a sharded gradient.

        A plain tensor is one rank's own gradient, as `autograd.grad` gives it, so it is averaged.
        """
        sharding = self._sharding
        if not isinstance(value, Tensor):
            raise TypeError(f"{sharding.name}.grad must be a tensor or None, not {type(value).__name__}.")
        if value.shape != self.shape:
            raise ShardingError(
                f"{sharding.name} has shape {tuple(self.shape)}, "
                f"so its .grad can't have {tuple(value.shape)}."
            )
        if isinstance(value, Unreduced) or (
            type(value) in SHARD_HOLDERS and cast(Any, value)._sharding == sharding
        ):
            return value
        if is_dtensor(value) and sharding.holds(value):
            return wrap(local_of(value).detach().to(self._local.device), sharding)
        if hasattr(value, "full_tensor"):
            full = cast(Any, value.detach()).full_tensor()
        else:
            full = reduced(value.to(self.dtype), sharding)
        return wrap(sharding.shard_of(full).to(self._local.device, copy=True), sharding)

    def __deepcopy__(self, memo: dict[int, Any]) -> ShardedTensor:
        duplicate = make_parameter(
            self._copy_of_values(), copy.copy(self._sharding), self.requires_grad, type(self)
        )
        memo[id(self)] = duplicate
        duplicate._history, duplicate._sharding.is_copy = self._history_of_copy(), True
        vars(duplicate).update(
            copy.deepcopy({k: v for k, v in vars(self).items() if k not in OWN_ATTRIBUTES}, memo)
        )
        return duplicate


_watchers: weakref.WeakSet[object] | None = None
_UNWATCHED = vars(ShardedParameter)["grad"]


@untraced
def _watched_gradient(param: ShardedParameter) -> Tensor | None:
    param._sharding.runtime.look_at_gradients()
    return param._grad_value


def watch_gradients(runtime: object, watch: bool) -> None:
    """While any runtime may hold gradients back, each use of a `.grad` is reported. Others pay nothing."""
    global _watchers
    watchers = _watchers or weakref.WeakSet()
    if watch:
        watchers.add(runtime)
    else:
        watchers.discard(runtime)
    _watchers = watchers or None
    wanted = _UNWATCHED.getter(_watched_gradient) if _watchers else _UNWATCHED
    if vars(ShardedParameter)["grad"].fget is not wanted.fget:
        ShardedParameter.grad = wanted


class LowPrecisionParameter(ShardedParameter):
    """Keeps `.grad` in a low dtype. torch's optimizers refuse that, so they are shown a cast of it."""

    def _get_grad(self) -> Tensor | None:
        grad = _watched_gradient(self) if _watchers is not None else self._grad_value
        if self._sharding.runtime.state.stepping and type(grad) is ShardedTensor and grad.dtype != self.dtype:
            return Upcast.of(grad, self.dtype)
        return grad

    grad: Any = property(_get_grad, ShardedParameter._set_grad, ShardedParameter._set_grad)


class OffloadedParameter(ShardedParameter):
    """Stored on the host, and computed with on an accelerator.

    Note [Two devices]: autograd gives each node the stream and the thread of its tensor's device, and a
    node on the host can't take a gradient from an accelerator. Optimizers, though, must find a parameter
    where its `.grad` is. So the device that torch's C++ sees is asked for each time: it is the accelerator
    while gradients are enabled, and in a forward or a backward. Python sees it only in the latter. A frozen
    parameter follows the same rule, so that results from both kinds can be combined.
    """

    _asks_for_device = True

    def _native_device(self) -> torch.device:
        return self._sharding.topology.device if torch.is_grad_enabled() else self.device

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return self._sharding.topology.device if self._sharding.runtime.computing() else self._local.device

    @property
    def is_cpu(self) -> bool:  # type: ignore[override]
        return self.device.type == "cpu"

    @property
    def is_meta(self) -> bool:  # type: ignore[override]
        return self._local.is_meta

    @property
    def is_cuda(self) -> bool:  # type: ignore[override]
        return self.device.type == "cuda"


class OffloadedLowPrecisionParameter(OffloadedParameter, LowPrecisionParameter):
    pass


_KINDS: dict[tuple[bool, bool], type[ShardedParameter]] = {
    (False, False): ShardedParameter,
    (True, False): LowPrecisionParameter,
    (False, True): OffloadedParameter,
    (True, True): OffloadedLowPrecisionParameter,
}
_FROM_DTENSORS = {kind: type(kind.__name__, (kind, DTensorSlots), {}) for kind in _KINDS.values()}


def parameter_type(
    *, keeps_low_precision_grads: bool, offloaded: bool, was_dtensor: bool = False
) -> type[ShardedParameter]:
    kind = _KINDS[keeps_low_precision_grads, offloaded]
    return _FROM_DTENSORS[kind] if was_dtensor else kind


SHARD_HOLDERS: frozenset[type] = frozenset({ShardedTensor, *_KINDS.values(), *_FROM_DTENSORS.values()})
"""The types whose `_local` is their storage."""


def make_parameter(
    local_shard: Tensor, sharding: ShardSpec, requires_grad: bool, kind: type[ShardedParameter]
) -> ShardedParameter:
    with torch.inference_mode(False):
        return cast(ShardedParameter, wrap(local_shard, sharding, kind).requires_grad_(requires_grad))


def promote(tensor: ShardedTensor, kind: type[ShardedParameter]) -> None:
    """Make a parameter of our own from `nn.Parameter(sharded)`, which is only a marked alias."""
    tensor.grad = None
    local_shard, sharding = tensor._copy_of_values(), copy.copy(tensor._sharding)
    history = tensor._history_of_copy()
    become(tensor, make_parameter(local_shard, sharding, tensor.requires_grad, kind))
    tensor._owner, tensor._versioned, tensor._history = None, True, history
