"""Gives a unit's messages in backward the same places on all ranks, whichever weights each has used.

Note [Fixed order]: as a rule a rank gathers and reduces only what it needs, and takes part in the others'
ops when it next needs something itself. That fails in a model that runs collectives of its own, such as the
all-to-all of experts: a rank whose experts got no token would wait in that collective for a rank that waits
for it to take part in an op. So there each unit is gathered when backward reaches its output, and is reduced
when autograd has done all that was recorded after the unit opened. Ranks that call the same modules then send
the same messages between the same collectives.
"""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._torch.autograd import base_of, gradient_hooks, nodes_below, priority_of
from ..._torch.modules import untraced
from ..._torch.tensors import native_grad_fn
from ..._tree import leaves, map_instances
from .handle import Handle
from .weights import GatheredWeights


@untraced
def _unshard(ref: Callable[[], Handle | None], gradients: object = None) -> None:
    if handle := ref():
        handle.unshard("backward")


class _Reach(torch.autograd.Function):
    """Passes an output on, and makes backward reach the weights from it."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, *weights: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.count = len(weights)
        return output.detach()

    @staticmethod
    @untraced
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        return grad, *[None] * ctx.count

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *of_weights: object) -> Tensor:
        return tangent


def reaching(output: Any, gathered: Sequence[GatheredWeights]) -> Any:
    """A unit's output, from which backward gathers the unit and reaches the weights of each bucket.

    It is the same object, unless this rank has used none of some bucket's weights.
    """
    tied = [
        weight
        for weights in gathered
        for weight in weights.gathered
        if weight.requires_grad and not gradient_hooks(weights.parameter(weight.bucket_index))
    ]
    if unused := _unused(tied, _recorded(output)):
        output = _with_edges_to(unused, output)
    if regathered := next((weights for weights in gathered if weights.reshards), None):
        hook = functools.partial(_unshard, weakref.ref(regathered.handle))
        for tensor in _recorded(output):
            base = base_of(tensor)  # A write to a view takes the view's own node out of the graph.
            for node in filter(None, [tensor.grad_fn, None if base is None else base.grad_fn]):
                node.register_prehook(hook)
    return output


def _recorded(output: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(output) if isinstance(leaf, Tensor) and leaf.grad_fn is not None]


def _unused(weights: Sequence[Tensor], outputs: Sequence[Tensor]) -> list[Tensor]:
    missing = {node: weight for weight in weights if (node := native_grad_fn.__get__(weight))}
    if missing:
        for node in nodes_below(outputs, down_to=min(map(priority_of, missing))):
            missing.pop(node, None)
            if not missing:
                break
    return list(missing.values())


def _with_edges_to(weights: Sequence[Tensor], output: Any) -> Any:
    reached: dict[int, Tensor] = {}

    def reach(tensor: Tensor) -> Tensor:
        if id(tensor) not in reached and tensor.requires_grad and not isinstance(tensor, torch.nn.Parameter):
            reached[id(tensor)] = _Reach.apply(tensor, *weights)  # type: ignore[no-untyped-call]
        return reached.get(id(tensor), tensor)

    return _replace(reach, output)


def _replace(reach: Callable[[Tensor], Tensor], value: Any) -> Any:
    """A list or a dict stays the same object, since the program may have other references to it."""
    if type(value) is tuple:
        return tuple(_replace(reach, item) for item in value)
    if type(value) not in (list, dict):
        return map_instances(Tensor, reach, value)
    for key in list(value) if type(value) is dict else range(len(value)):
        value[key] = _replace(reach, value[key])
    return value
