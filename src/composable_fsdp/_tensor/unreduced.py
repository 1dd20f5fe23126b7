"""What `.grad` is after a backward under `no_sync`."""

from typing import Any

import torch
from torch import Tensor

from .._errors import ShardingError
from .._torch.tensors import NO_TORCH_FUNCTION, make_wrapper, name_of, native_data


class Unreduced(Tensor):
    """A gradient that is still to be averaged. It can be zeroed, scaled, added to or moved, but not read.

    It holds this rank's full gradient itself, so that `zero_grad` drops that too.
    """

    own: Tensor
    reduced: Tensor | None
    """What `.grad` was before."""
    label: str

    __torch_function__ = NO_TORCH_FUNCTION

    @staticmethod
    def of(param: Tensor, own: Tensor, reduced: Tensor | None, label: str) -> "Unreduced":
        grad: Unreduced = make_wrapper(Unreduced, param.shape, dtype=param.dtype, device=param.device)
        grad.own, grad.reduced, grad.label = own, reduced, label
        return grad

    def refusal(self) -> ShardingError:
        return ShardingError(
            f"The gradient of {self.label} was computed under no_sync and has not been reduced. "
            "Run the last backward before the step outside no_sync."
        )

    def _moved(self, device: torch.device) -> "Unreduced":
        grad: Unreduced = make_wrapper(Unreduced, self.shape, dtype=self.dtype, device=device)
        grad.own, grad.label = self.own.to(device), self.label
        grad.reduced = None if self.reduced is None else self.reduced.to(device)
        return grad

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        name = name_of(func).removeprefix("_foreach_")
        if name_of(func) == "add_" and _is_term(*args[:2]):
            args[0].own.add_(args[1].detach(), **kwargs or {})
            return args[0]
        if name == "_has_compatible_shallow_copy_type":
            return True
        if name == "_to_copy" and "device" in kwargs and kwargs.get("dtype") in (None, args[0].dtype):
            return args[0]._moved(kwargs["device"])
        targets = args[0] if isinstance(args[0], list) else [args[0]]
        scalars = all(not isinstance(v, list | Unreduced) and not getattr(v, "ndim", 0) for v in args[1:])
        if name not in ("zero_", "mul_", "div_") or not scalars:
            operands = (item for v in args for item in (v if isinstance(v, list) else [v]))
            raise next(item for item in operands if isinstance(item, Unreduced)).refusal()
        for target in targets:
            for tensor in (target.own, target.reduced) if isinstance(target, Unreduced) else (target,):
                if tensor is not None:
                    getattr(tensor, name)(*args[1:], **kwargs or {})
        return None if isinstance(args[0], list) else args[0]

    @property
    def data(self) -> Tensor:
        return self

    @data.setter
    def data(self, value: Tensor) -> None:
        if not isinstance(value, Unreduced) or value.label != self.label:
            raise self.refusal()
        self.own, self.reduced = value.own, value.reduced
        native_data.__set__(self, value)

    def to_local(self) -> Tensor:
        raise self.refusal()

    def full_tensor(self) -> Tensor:
        raise self.refusal()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"Unreduced(shape={tuple(self.shape)}, dtype={self.own.dtype}, the gradient of {self.label})"


def _is_term(grad: Any, other: Any) -> bool:
    return type(grad) is Unreduced and type(other) is Tensor and other.shape == grad.own.shape == grad.shape
