"""The engine, its nodes and its hooks, and `torch.utils.checkpoint`, which has no hook."""

import contextlib
import functools
import inspect
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from operator import attrgetter, methodcaller
from types import CodeType
from typing import Any, cast

import torch
import torch.utils.checkpoint
from torch import Tensor

Node = torch.autograd.graph.Node
_C: Any = torch._C
_torch: Any = torch
CastNode: type[Node] = _C._functions.ToCopyBackward0

graph_task: Callable[[], int] = _C._current_graph_task_id
running_node: Callable[[], Node | None] = _C._current_autograd_node
next_priority: Callable[[], int] = _C._autograd._get_sequence_nr
"""That of the next node which this thread records."""
will_run: Callable[[Node], bool] = _C._will_engine_execute_node
accumulates_all: Callable[[], bool] = _torch.autograd._is_checkpoint_valid
"""In a backward: false for `autograd.grad`, and for `backward(inputs=...)`."""
in_functorch: Callable[[], bool] = _C._are_functorch_transforms_active
in_autocast: Callable[[], bool] = _C._is_any_autocast_enabled
push_saved_tensor_hooks: Callable[..., None] = _C._autograd._push_saved_tensors_default_hooks
pop_saved_tensor_hooks: Callable[[], None] = _C._autograd._pop_saved_tensors_default_hooks
saved_tensor_hooks: Callable[[], Any] = functools.partial(
    _C._autograd._top_saved_tensors_default_hooks, False
)
after_backward: Callable[[Callable[[], None]], None] = (
    _torch.autograd.Variable._execution_engine.queue_callback
)
saved_tensor_hooks_allowed: Callable[[], bool] = _C._autograd._saved_tensors_hooks_is_enabled


post_accumulate_hooks: Callable[[Tensor], dict[int, Any] | None] = attrgetter("_post_accumulate_grad_hooks")
gradient_hooks: Callable[[Tensor], dict[int, Any] | None] = attrgetter("_backward_hooks")
version_of: Callable[[Tensor], int] = attrgetter("_version")
base_of: Callable[[Tensor], Tensor | None] = attrgetter("_base")


def in_backward() -> bool:
    return graph_task() != -1


def is_last_on_its_path(node: Any) -> bool:
    """In a partial backward: whether the engine goes as far as `node`, and no further."""
    try:
        return will_run(node) and not any(will_run(below) for below, _ in node.next_functions if below)
    except RuntimeError:  # torch raises it for a leaf that `autograd.grad` has asked for.
        return False


def in_compiled_autograd() -> bool:
    module = sys.modules.get("torch._dynamo.compiled_autograd")
    return bool(module and module.in_compiled_autograd_region)


def set_priority(node: Node | None, priority: int) -> None:
    """Of the nodes whose inputs are there, the engine runs the highest first: as a rule, the newest."""
    cast(Any, node)._set_sequence_nr(priority)


priority_of: Callable[[Node], int] = methodcaller("_sequence_nr")


def nodes_below(tensors: Iterable[Tensor], *, down_to: int = 0) -> Iterator[Node]:
    """Those that a backward from `tensors` would reach, nearest first, and none older than `down_to`."""
    found = list(dict.fromkeys(filter(None, (tensor.grad_fn for tensor in tensors))))
    seen = set(found)
    for node in found:
        yield node
        for below, _ in node.next_functions:
            if below is not None and below not in seen and (not down_to or priority_of(below) >= down_to):
                seen.add(below)
                found.append(below)


def run_when_ready(node: Node | None) -> None:
    set_priority(node, 2**63)


@contextlib.contextmanager
def outside_functorch() -> Iterator[None]:
    with _torch._functorch.pyfunctorch.temporarily_clear_interpreter_stack():
        yield


def accumulator(param: Tensor) -> Node:
    """The node that receives a leaf's gradient. It lasts while it is held, even through a freeze."""
    trainable = param.requires_grad
    with torch.inference_mode(False), torch.enable_grad():
        param.requires_grad_(True)
        node = param.view_as(param).grad_fn.next_functions[0][0]  # type: ignore[union-attr]
        param.requires_grad_(trainable)
    return cast(Node, node)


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


def passing_on(hook: Callable[[Tensor], Any], outer: object) -> Callable[[Tensor], Any]:
    """Mark a hook on saved tensors that hands activations on to the `outer` hooks, and so is not the user's.

    From torch 2.16, selective checkpointing refuses to run under the user's hooks without a keyword.
    """
    vars(hook).update(_checkpoint_internal=True, _user_hooks=outer)
    return hook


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
