"""Puts a reduced part into a parameter's `.grad`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._errors import ShardingError
from ..._tensor.parameter import ShardedParameter
from ..._tensor.sharded import ShardedTensor, wrap_gradient
from ..._tensor.unreduced import Unreduced
from ..._torch.tensors import storage_holders
from ..._transport.reused import ReusedTensors


class GradientSet:
    """A bucket's `.grad` tensors on one buffer. Once `zero_grad` has dropped them all, they serve again."""

    def __init__(self, flat: Tensor, parts: Sequence[Tensor], params: Sequence[Any]) -> None:
        self.flat = flat
        if type(params[0]) is torch.nn.Parameter:
            self.parts = self.grads = ReusedTensors(part.data for part in parts)
        else:
            self.parts = ReusedTensors((part.data for part in parts), references=1)
            self.grads = ReusedTensors(
                wrap_gradient(part, param._sharding) for part, param in zip(self.parts, params, strict=True)
            )

    def is_free(self) -> bool:
        alone = storage_holders(self.flat.untyped_storage()) == 1 + len(self.parts)
        return alone and not self.grads.is_shared() and not self.parts.is_shared()

    def deliver(self, params: Sequence[Tensor | None]) -> None:
        for param, part, grad in zip(params, self.parts, self.grads, strict=True):
            if type(param) is ShardedParameter and param._grad_value is None:
                param._grad_value = grad
            elif type(param) is torch.nn.Parameter and param.grad is None and param.is_contiguous():
                param.grad = grad
            elif param is not None:
                accumulate(param, part)


def stored_gradient(param: Tensor) -> Tensor | None:
    return param._grad_value if isinstance(param, ShardedParameter) else param.grad


def store_gradient(param: Tensor, grad: Tensor | None) -> None:
    if isinstance(param, ShardedParameter):
        param._grad_value = grad
    else:
        param.grad = grad


def accumulate(param: Tensor, part: Tensor) -> None:
    old = stored_gradient(param)
    held = old if isinstance(old, Unreduced) else None
    old = held.reduced if held is not None else old
    if isinstance(old, ShardedTensor):
        old._part.add_(part)
        return
    if old is not None:
        old.add_(part)
        return
    if isinstance(param, ShardedParameter):
        grad: Tensor = wrap_gradient(part, param._sharding)
    else:
        # Fused optimizers walk a parameter and its gradient in the order of memory.
        grad = part.detach() if param.is_contiguous() else torch.empty_like(param).copy_(part)
    if held is not None:
        held.reduced = grad
    else:
        store_gradient(param, grad)


def forbid_differentiation(grad: Tensor, name: str) -> None:
    def refuse(_: Any) -> None:
        raise ShardingError(
            f"{name}.grad is an average over the ranks, and can't be differentiated again. "
            "Use torch.autograd.grad(loss, params, create_graph=True), which gives this rank's own gradients."
        )

    grad.requires_grad_().register_hook(refuse)
