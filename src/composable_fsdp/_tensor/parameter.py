"""The type that a user's `Parameter` is turned into."""

import copy
import operator
from typing import Any, cast

import torch
from torch import Tensor

from .._errors import ShardingError
from .._torch.modules import grad_scaler_would_refuse_float16
from .._torch.tensors import Unobserved, allow_foreach
from .place import Place
from .sharded import ShardedTensor, Upcast, wrap
from .unreduced import Unreduced
from .views import ShardedView

OWN_ATTRIBUTES = ("_part", "_place", "_owner", "_grad_value", "_uninitialized", "_is_param")


class ShardedParameter(ShardedTensor):
    """`.grad` is an attribute of our own, so that it may differ in dtype and be checked when it is set."""

    _is_param = True
    _grad_value: Tensor | None = None

    def _set_grad(self, value: Tensor | None = None) -> None:
        if value is not None and value is not self._grad_value:
            self._place.ranks.note_assignment(f"{self._place.name}.grad")
            value = self._as_gradient(value)
            vars(value).update(_is_gradient=True, _improvised=False)
        self._grad_value = value

    # Optimizers read this several times for each parameter, so the getter is not a Python function.
    grad: Any = property(operator.attrgetter("_grad_value"), _set_grad, _set_grad)

    def _as_gradient(self, value: Tensor) -> Tensor:
        """A whole tensor is one rank's gradient, as `autograd.grad` gives it, so it is averaged."""
        place = self._place
        if not isinstance(value, Tensor):
            raise TypeError(f"{place.name}.grad must be a tensor or None, not {type(value).__name__}.")
        if value.shape != self.shape:
            raise ShardingError(
                f"{place.name} has shape {tuple(self.shape)}, so its .grad can't have {tuple(value.shape)}."
            )
        if isinstance(value, Unreduced) or (type(value) in PART_HOLDERS and cast(Any, value)._place == place):
            return value
        if isinstance(value, ShardedView) or hasattr(value, "full_tensor"):
            whole = cast(Any, value.detach()).full_tensor()
        else:
            if place.topology.size > 1:
                place.ranks.meet(f"averaging the tensor that is assigned to {place.name}.grad")
            with Unobserved():
                whole = place.topology.combine(value.to(self.dtype), mean=place.mean)
        return wrap(place.part_of(whole).to(self.device, copy=True), place)

    def __deepcopy__(self, memo: dict[int, Any]) -> ShardedTensor:
        twin = make_parameter(self.to_local().clone(), copy.copy(self._place), self.requires_grad, type(self))
        memo[id(self)] = twin
        vars(twin).update(
            copy.deepcopy({k: v for k, v in vars(self).items() if k not in OWN_ATTRIBUTES}, memo)
        )
        return twin


class LowPrecisionParameter(ShardedParameter):
    """Keeps `.grad` in a low dtype. torch's optimizers refuse that, so they are shown a cast of it."""

    def _get_grad(self) -> Tensor | None:
        grad = self._grad_value
        if grad is not None and grad.dtype == torch.float16 and grad_scaler_would_refuse_float16():
            raise ShardingError(
                f"GradScaler can't unscale the float16 gradient of {self._place.name}. "
                "Set keep_low_precision_grads=False, or train in bfloat16, which needs no scaler."
            )
        if self._place.ranks.stepping and type(grad) is ShardedTensor and grad.dtype != self.dtype:
            return Upcast.of(grad, self.dtype)
        return grad

    grad: Any = property(_get_grad, ShardedParameter._set_grad, ShardedParameter._set_grad)


PART_HOLDERS: frozenset[type] = frozenset({ShardedTensor, ShardedParameter, LowPrecisionParameter})
"""The types whose `_part` is their storage."""

allow_foreach(*PART_HOLDERS, Upcast)


def make_parameter(
    part: Tensor, place: Place, requires_grad: bool, kind: type[ShardedParameter] = ShardedParameter
) -> ShardedParameter:
    with torch.inference_mode(False):
        return cast(ShardedParameter, wrap(part, place, kind).requires_grad_(requires_grad))


def promote(tensor: ShardedTensor, kind: type[ShardedParameter]) -> None:
    """Make a parameter of our own from `nn.Parameter(sharded)`, which is only a marked alias."""
    tensor.grad = None
    tensor._part, tensor._place = tensor.to_local().clone(), copy.copy(tensor._place)
    tensor._owner, tensor._versioned, tensor._improvised = None, True, False
    tensor.__class__ = kind
