"""Puts a reduced part into a parameter's `.grad`."""

import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._errors import ShardingError
from ..._layout import Layout
from ..._tensor.parameter import ShardedParameter
from ..._tensor.sharded import Lease, ShardedTensor, wrap_gradient
from ..._tensor.unreduced import Unreduced
from ..._torch.tensors import storage_holders
from ..._transport.reused import ReusedTensors
from ..._transport.storage import parts_of


class GradientSet:
    """A bucket's `.grad` tensors on one buffer. Once `zero_grad` has dropped them all, they serve again.

    On an accelerator the buffer gives up its memory in between.
    """

    def __init__(
        self, flat: Tensor, layout: Layout, rank: int, params: Sequence[Any], on_dropped: Callable[[], None]
    ) -> None:
        """`on_dropped` is a method, which is called when sharded parameters have dropped them all."""
        self.flat = flat = flat.data  # no view, so that it is the base of those that `claim` gives
        self.lease = Lease(weakref.WeakMethod(on_dropped))
        self._padding = layout.padding(rank)
        parts = parts_of(flat, layout, rank)
        if type(params[0]) is torch.nn.Parameter:
            self.parts = self.grads = ReusedTensors(part.data for part in parts)
        else:
            self.parts = ReusedTensors((part.data for part in parts), references=1)
            self.grads = ReusedTensors(
                wrap_gradient(part, param._sharding) for part, param in zip(self.parts, params, strict=True)
            )
            for grad in self.grads:
                vars(grad)["_lease"] = self.lease

    def is_free(self) -> bool:
        alone = storage_holders(self.flat.untyped_storage()) == 1 + len(self.parts)
        return alone and not self.grads.is_shared() and not self.parts.is_shared()

    def claim(self) -> Tensor:
        """The buffer, with memory. The set is not free while the result is held."""
        if not (storage := self.flat.untyped_storage()).nbytes():
            storage.resize_(self.flat.nbytes)
        return self.flat[:]

    def free_memory(self) -> None:
        self.flat.untyped_storage().resize_(0)

    def add(self, shard: Tensor) -> None:
        self.flat.add_(shard)
        clear_padding(self.flat, self._padding)

    def deliver(self, params: Sequence[Tensor | None]) -> None:
        clear_padding(self.flat, self._padding)
        self.lease.count = 0
        for param, part, grad in zip(params, self.parts, self.grads, strict=True):
            if isinstance(param, ShardedParameter) and param._grad_value is None:
                param._grad_value = grad
                self.lease.count += 1
            elif type(param) is torch.nn.Parameter and param.grad is None and param.is_contiguous():
                param.grad = grad
                self.lease.count += 1
            elif param is not None:
                accumulate(param, part)

    def is_all_of(self, grads: Sequence[Any]) -> bool:
        """Whether these are the set's own, so that to read or scale the buffer does that to them."""
        if not all(map(operator.is_, grads, self.grads)):
            return False
        return self.grads is self.parts or all(map(operator.is_, map(_part, grads), self.parts))


_part = operator.attrgetter("_part")


def clear_padding(shard: Tensor, stretches: Sequence[tuple[int, int]]) -> None:
    """A reduction need not write the padding, and a norm of the whole shard would read it."""
    for start, stop in stretches:
        shard[start:stop].zero_()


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
