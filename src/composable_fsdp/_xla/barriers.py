"""Keeps a compiler from undoing resharding and recomputation.

It would notice that backward gathers, or recomputes, what forward already had, and keep that alive
instead. So the second time starts from operands that have passed a barrier together with a gradient.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor

from .._runtime.step.handle import Handle
from .._tensor.sharded import ShardedTensor
from .._torch.autograd import in_backward
from .._transport.base import Transport
from .._tree import leaves, map_instances
from .devices import is_lazy


def lazy_tensors(tree: Any) -> list[Tensor]:
    tensors = (
        leaf for leaf in leaves(tree) if isinstance(leaf, Tensor) and not isinstance(leaf, ShardedTensor)
    )
    return list({id(tensor): tensor for tensor in tensors if is_lazy(tensor.device)}.values())


@contextlib.contextmanager
def anchored(transport: Transport, tree: Any) -> Iterator[None]:
    """Gathers in this block wait for the tensors of `tree`."""
    transport.anchors = lazy_tensors(tree)
    try:
        yield
    finally:
        transport.anchors = []


def _on_gradients(output: Any, hook: Callable[[Tensor], None]) -> None:
    def with_a_copy(grad: Tensor | None) -> Tensor | None:
        if grad is not None:
            hook(grad := grad.clone())
        return grad

    for tensor in lazy_tensors(output):
        if tensor.grad_fn is not None:
            tensor.register_hook(with_a_copy)


def guard_outputs(output: Any, handle: Handle, *, reshards: bool) -> None:
    """End a unit's forward with a barrier, and start its backward with one."""
    from .transport import barrier

    barrier(lazy_tensors(output))
    ref = weakref.ref(handle)

    def before_backward(grad: Tensor) -> None:
        if (handle := ref()) and reshards and handle.unsharded is None:
            with anchored(handle.buckets[0].topologies[0].shards, grad):
                handle.unshard("backward")
        else:
            barrier([grad])

    _on_gradients(output, before_backward)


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
