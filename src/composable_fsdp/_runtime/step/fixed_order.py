"""Gives a unit's messages in backward the same places on all ranks, whichever weights each has used.

Note [Fixed places]: as a rule a rank gathers and reduces only what it needs, and takes part in the others'
ops when it next needs something itself. That fails in a model that runs collectives of its own, such as the
all-to-all of experts: a rank whose experts got no token would wait in that collective for a rank that waits
for it to take part in an op. So there each unit is gathered when backward reaches its output, and is reduced
when autograd has done all that was recorded after the unit opened. Ranks that call the same modules then send
the same messages between the same collectives.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._torch.modules import untraced
from ..._tree import map_instances
from .weights import WeightOrigin


class _Reach(torch.autograd.Function):
    """Passes an output on, and makes backward reach the weights from it."""

    @staticmethod
    def forward(ctx: Any, origin: WeightOrigin | None, output: Tensor, *weights: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.origin, ctx.count = origin and weakref.ref(origin), len(weights)
        return output.detach()

    @staticmethod
    @untraced
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if origin := ctx.origin and ctx.origin():
            origin.handle.unshard("backward")
        return None, grad, *[None] * ctx.count


def reaching(output: Any, origins: Sequence[WeightOrigin], weights: Sequence[Tensor]) -> Any:
    """`weights` has one weight for each autograd node that ties the unit's weights to their parameters."""
    regathered = next((origin for origin in origins if origin.reshards), None)
    reached: dict[int, Tensor] = {}

    def reach(tensor: Tensor) -> Tensor:
        if id(tensor) not in reached and tensor.requires_grad and not isinstance(tensor, torch.nn.Parameter):
            reached[id(tensor)] = _Reach.apply(regathered, tensor, *weights)  # type: ignore[no-untyped-call]
        return reached.get(id(tensor), tensor)

    return map_instances(Tensor, reach, output)
