"""`torch.utils.checkpoint`, which has no hook for a recomputation."""

import inspect
import threading
from collections.abc import Callable
from types import CodeType
from typing import Any

import torch.utils.checkpoint

Wrap = Callable[[Callable[..., Any]], Callable[..., Any]]

_module: Any = torch.utils.checkpoint
_HOOK_CODE = {
    constant
    for hooks in (_module._checkpoint_hook, _module._recomputation_hook)
    for constant in hooks.__init__.__code__.co_consts
    if isinstance(constant, CodeType)
}


def is_checkpoints_hook(hook: Callable[..., Any]) -> bool:
    """Whether this hook on saved tensors is that of a checkpoint or of its recomputation."""
    return getattr(inspect.unwrap(hook), "__code__", None) in _HOOK_CODE


class WrappingRecomputations:
    """In this context, each `checkpoint` that this thread starts will run `wrap(function)` in backward.

    The innermost context counts. torch's two places that keep the function are patched from the first
    context with a `wrap` until all have ended, and at no other time.
    """

    __slots__ = ("thread", "wrap")

    def __init__(self, wrap: Wrap | None) -> None:
        self.thread, self.wrap = threading.get_ident(), wrap

    def __enter__(self) -> None:
        with _lock:
            _contexts.append(self)
            if self.wrap and not _patches:
                _patch()

    def __exit__(self, *error: object) -> None:
        with _lock:
            _contexts.remove(self)
            while _patches and not _contexts:
                owner, name, original, ours = _patches.pop()
                if vars(owner)[name] is ours:  # or else another library has patched ours since
                    setattr(owner, name, original)


_lock = threading.Lock()
_contexts: list[WrappingRecomputations] = []
_patches: list[tuple[type, str, object, object]] = []


def _wrapped(function: Callable[..., Any]) -> Callable[..., Any]:
    thread = threading.get_ident()
    wrap = next((context.wrap for context in _contexts[::-1] if context.thread == thread), None)
    return wrap(function) if wrap else function


def _patch() -> None:
    frame, reentrant = _module._CheckpointFrame, _module.CheckpointFunction
    start_frame, forward = frame.__init__, reentrant.forward

    def start_wrapped_frame(self: Any, recompute_fn: Any, *args: Any, **kwargs: Any) -> None:
        start_frame(self, _wrapped(recompute_fn), *args, **kwargs)

    def reentrant_forward(ctx: Any, run_function: Any, *args: Any) -> Any:
        again = _wrapped(run_function)
        outputs = forward(ctx, run_function, *args)
        ctx.run_function = again
        return outputs

    for owner, name, ours in (
        (frame, "__init__", start_wrapped_frame),
        (reentrant, "forward", staticmethod(reentrant_forward)),
    ):
        _patches.append((owner, name, vars(owner)[name], ours))
        setattr(owner, name, ours)
