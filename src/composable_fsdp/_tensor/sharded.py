"""The tensor that reports a whole shape and holds one rank's part."""

import copy
from typing import Any, cast

import torch
from torch import Tensor

from .._errors import ShardingError
from .._torch.tensors import NO_TORCH_FUNCTION, Unobserved, make_wrapper
from .pickled import SavedPart
from .place import Owner, Place


class ShardedTensor(Tensor):
    """Behaves as the whole tensor would. `dispatch` holds the rules that make it so."""

    _part: Tensor
    _place: Place
    _owner: Owner | None = None
    """Set on a parameter and on its aliases."""
    _versioned = True
    """False for `.data`, whose writes autograd does not see."""
    _uninitialized = False
    """True for the result of `empty_like`, until it is written to."""
    _is_gradient = False
    _improvised = False
    """True for the result of `zeros_like` and its kin, in which a program may collect its own values."""

    __torch_function__ = NO_TORCH_FUNCTION

    def to_local(self) -> Tensor:
        """This rank's part. It shares memory with this tensor, and has no gradient."""
        self._require_values()
        return self._part.detach()

    def full_tensor(self) -> Tensor:
        """The whole, as a new plain tensor. All ranks must call this."""
        if self.requires_grad and torch.is_grad_enabled():
            return cast(Tensor, _FullTensor.apply(self))
        return self._gather(f"gathering {self._place.name} with full_tensor()", in_step=False)

    def _gather(self, doing: str, *, in_step: bool = True) -> Tensor:
        self._require_values()
        with Unobserved():
            return self._place.gather(self._part, doing, in_step=in_step)

    def _require_values(self) -> None:
        if self._owner is not None and self._owner.unfilled:
            self._owner.fill()

    def _alias(self) -> "ShardedTensor":
        alias = wrap(self._part, self._place)
        alias._owner, alias._versioned = self._owner, self._versioned
        alias._is_gradient, alias._improvised = self._is_gradient, self._improvised
        return alias

    @property
    def data(self) -> Tensor:
        with torch.inference_mode(self.is_inference()):
            alias = self._alias()
        alias._versioned = False
        return alias

    @data.setter
    def data(self, value: Tensor) -> None:
        from .writes import assign_data

        assign_data(self, value)

    def set_(self, *args: Any, **kwargs: Any) -> Tensor:
        if len(args) != 1 or not isinstance(args[0], Tensor):
            return super().set_(*args, **kwargs)
        self.data = args[0]
        return self

    def data_ptr(self) -> int:
        if self._place.cut.ranks == 1:
            return self.to_local().data_ptr()
        raise ShardingError(
            f"{self._place.name} is sharded, so no one pointer leads to its {self.numel()} elements. "
            "Give the kernel .to_local(), or call it inside the module's forward or summon_full_params."
        )

    def numpy(self, *, force: bool = False) -> Any:
        array = self.full_tensor().numpy(force=force)
        array.flags.writeable = self._owner is None  # It is a copy, so an edit of a weight would be lost.
        return array

    def tolist(self) -> Any:
        return self.full_tensor().tolist()

    def is_pinned(self, device: Any = None) -> bool:
        return self._part.is_pinned()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        group = self._place.topology.shards
        local = "unfilled" if self._owner is not None and self._owner.unfilled else repr(self._part)
        return (
            f"{type(self).__name__}(shape={tuple(self.shape)}, dtype={self.dtype}, "
            f"requires_grad={self.requires_grad}, rank {group.rank} of {group.size}: {local})"
        )

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec and not self.ndim else repr(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> "ShardedTensor":
        twin = wrap(self.to_local().clone(), copy.copy(self._place))
        return cast(ShardedTensor, twin.requires_grad_(self.requires_grad))

    def __reduce_ex__(self, protocol: Any) -> Any:
        cut, rank = self._place.cut, self._place.topology.shards.rank
        if cut.ranks == 1:
            return self.to_local().clone().__reduce_ex__(protocol)
        return SavedPart, (self.to_local().clone(), cut.shape, cut.bounds(rank))


def wrap(part: Tensor, place: Place, kind: type[ShardedTensor] = ShardedTensor) -> ShardedTensor:
    tensor: ShardedTensor = make_wrapper(kind, place.cut.shape, dtype=part.dtype, device=part.device)
    tensor._part, tensor._place = part, place
    return tensor


def wrap_gradient(part: Tensor, place: Place) -> ShardedTensor:
    grad = wrap(part, place)
    grad._is_gradient = True
    return grad


class Upcast(ShardedTensor):
    """A low-precision gradient as an optimizer sees it: in the parameter's dtype, and cast on use."""

    _low: Tensor
    _written: Tensor | None = None

    @staticmethod
    def of(grad: ShardedTensor, dtype: torch.dtype) -> "Upcast":
        upcast: Upcast = make_wrapper(Upcast, grad.shape, dtype=dtype, device=grad.device)
        upcast._low, upcast._place = grad._part, grad._place
        return upcast

    @property
    def _part(self) -> Tensor:  # type: ignore[override]
        return self._low.to(self.dtype) if self._written is None else self._written

    def _alias(self) -> ShardedTensor:
        alias: Upcast = make_wrapper(Upcast, self.shape, dtype=self.dtype, device=self.device)
        vars(alias).update(vars(self))
        return alias

    def store(self, part: Tensor) -> None:
        self._written = part
        self._low.copy_(part)


class _FullTensor(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: ShardedTensor) -> Tensor:
        return tensor.full_tensor()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad
