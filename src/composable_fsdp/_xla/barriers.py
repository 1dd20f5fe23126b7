"""Keeps a compiler from undoing resharding and recomputation.

It would notice that backward gathers, or recomputes, what forward already had, and keep that alive
instead. So the second time starts from operands that have passed a barrier together with a gradient.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, cast

import torch
import torch.utils.checkpoint
from torch import Tensor

from .._runtime.step.handle import Handle
from .._tensor.sharded import ShardedTensor
from .._torch.autograd import in_backward
from .._transport.base import Transport
from .._tree import leaves, map_instances
from .devices import is_lazy

if TYPE_CHECKING:  # It imports torch_xla.
    from .transport import XlaTransport


def lazy_tensors(tree: Any) -> list[Tensor]:
    tensors = (
        leaf for leaf in leaves(tree) if isinstance(leaf, Tensor) and not isinstance(leaf, ShardedTensor)
    )
    return list({id(tensor): tensor for tensor in tensors if is_lazy(tensor.device)}.values())


def _on_gradients(output: Any, hook: Callable[[Tensor], None]) -> None:
    def with_a_copy(grad: Tensor | None) -> Tensor | None:
        if grad is not None:
            hook(grad := grad.clone())
        return grad

    for tensor in lazy_tensors(output):
        if tensor.grad_fn is not None:
            tensor.register_hook(with_a_copy)


class UnitBarriers:
    """The `Barriers` of one unit, which `transport` gathers."""

    def __init__(self, transport: "XlaTransport") -> None:
        self._transport = transport

    @contextlib.contextmanager
    def gathering_after(self, tree: Any) -> Iterator[None]:
        self._transport.anchors = lazy_tensors(tree)
        try:
            yield
        finally:
            self._transport.anchors = []

    def guard_outputs(self, output: Any, handle: Handle, *, reshards: bool) -> None:
        from .transport import barrier

        barrier(lazy_tensors(output))
        ref = weakref.ref(handle)

        def before_backward(grad: Tensor) -> None:
            if (handle := ref()) and reshards and handle.unsharded is None:
                with self.gathering_after(grad):
                    handle.unshard("backward")
            else:
                barrier([grad])

        _on_gradients(output, before_backward)


def barriers_for(transports: Iterable[Transport]) -> UnitBarriers | None:
    """For a unit with these transports. None unless one of them gathers on a lazy device."""
    for transport in transports:
        if transport.lazy and transport.size > 1:
            return UnitBarriers(cast("XlaTransport", transport))
    return None


def checkpoint_lazily(run: Callable[..., Any], args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """`torch.utils.checkpoint`, with barriers and with the device's own random state."""
    from . import transport as xla

    inputs = lazy_tensors(args)
    device, guarded = inputs[0].device, dict[int, Tensor]()
    state = xla.random_state(device)
    autocast = torch.autocast("xla", torch.get_autocast_dtype("xla"), torch.is_autocast_enabled("xla"))

    def before_backward(grad: Tensor) -> None:
        if not guarded:
            with torch.no_grad():
                guarded.update({id(x): x.clone().requires_grad_(x.requires_grad) for x in inputs})
            xla.barrier([grad, *guarded.values()])

    def run_guarded() -> Any:
        if not in_backward():
            return run(*args)
        if not guarded:
            before_backward(inputs[0].new_zeros(()))
        with xla.at_random_state(device, state), autocast:
            return run(*map_instances(Tensor, lambda tensor: guarded.get(id(tensor), tensor), args))

    output = torch.utils.checkpoint.checkpoint(
        run_guarded, use_reentrant=False, preserve_rng_state=False, **options
    )
    _on_gradients(output, before_backward)
    return output
