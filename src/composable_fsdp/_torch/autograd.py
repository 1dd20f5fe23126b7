"""The engine, its nodes and its hooks."""

import contextlib
from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import Any, cast

import torch
from torch import Tensor

Node = torch.autograd.graph.Node
_C: Any = torch._C
_torch: Any = torch
CastNode: type[Node] = _C._functions.ToCopyBackward0

graph_task: Callable[[], int] = _C._current_graph_task_id
running_node: Callable[[], Node | None] = _C._current_autograd_node
will_run: Callable[[Node], bool] = _C._will_engine_execute_node
accumulates_all: Callable[[], bool] = _torch.autograd._is_checkpoint_valid
"""In a backward: false for `autograd.grad`, and for `backward(inputs=...)`."""
in_functorch: Callable[[], bool] = _C._are_functorch_transforms_active
in_autocast: Callable[[], bool] = _C._is_any_autocast_enabled
push_saved_tensor_hooks: Callable[..., None] = _C._autograd._push_saved_tensors_default_hooks
pop_saved_tensor_hooks: Callable[[], None] = _C._autograd._pop_saved_tensors_default_hooks
saved_tensor_hooks_allowed: Callable[[], bool] = _C._autograd._saved_tensors_hooks_is_enabled


post_accumulate_hooks: Callable[[Tensor], dict[int, Any] | None] = attrgetter("_post_accumulate_grad_hooks")
gradient_hooks: Callable[[Tensor], dict[int, Any] | None] = attrgetter("_backward_hooks")
version_of: Callable[[Tensor], int] = attrgetter("_version")
base_of: Callable[[Tensor], Tensor | None] = attrgetter("_base")


def in_backward() -> bool:
    return graph_task() != -1


def saved_tensor_hooks() -> tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]] | None:
    return cast(Any, _C._autograd._top_saved_tensors_default_hooks(False))  # type: ignore[no-any-return]


def after_backward(callback: Callable[[], None]) -> None:
    _torch.autograd.Variable._execution_engine.queue_callback(callback)


def set_priority(node: Node | None, priority: int) -> None:
    """Of the nodes whose inputs are there, the engine runs the highest first: as a rule, the newest."""
    cast(Any, node)._set_sequence_nr(priority)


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
