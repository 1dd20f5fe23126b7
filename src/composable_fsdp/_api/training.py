"""`no_sync` and `clip_grad_norm_`."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from .._errors import ShardingError
from .._runtime.norms import by_kind, local_norm, sharded_norms
from .._runtime.scope import unit_around
from .._runtime.slot import slot_of
from .._runtime.unit import Unit
from .._tensor.reductions import combine_norms
from .._tensor.sharded import ShardedTensor
from .._tensor.unreduced import Unreduced
from .._torch.modules import never_compiled
from .._torch.tensors import foreach_mul
from . import arguments


def units_of(model: object, api: str) -> list[Unit]:
    """The units that have a module in `model`, outermost first."""
    if not isinstance(model, nn.Module):
        raise ShardingError(f"{api} takes the model, an nn.Module, not a {type(model).__name__}.")
    return list(dict.fromkeys(unit for module in model.modules() if (unit := unit_around(module))))


@contextlib.contextmanager
def no_sync(model: nn.Module) -> Iterator[None]:
    """Keep the gradients of backward passes on this rank. The next backward outside reduces them too.

    Each rank then holds whole gradients, in `reduce_dtype`, and `.grad` can't be read until then.
    """
    units = [unit for unit in units_of(model, "no_sync") if unit.sync]
    for unit in units:
        unit.set_sync(False)
    try:
        yield
    finally:
        for unit in units:
            unit.set_sync(True)


@never_compiled
@torch.no_grad()
def clip_grad_norm_(
    model: nn.Module, max_norm: float, norm_type: float = 2.0, error_if_nonfinite: bool = False
) -> Tensor:
    """Scale all gradients so that their norm is at most `max_norm`, and return the norm that they had.

    Each element counts once, and ignored parameters count once for each rank. All ranks must call this.
    """
    units = units_of(model, "clip_grad_norm_")
    try:
        max_norm, order = float(max_norm), float(norm_type)
    except (TypeError, ValueError) as error:
        raise arguments.wrong("max_norm and norm_type", (max_norm, norm_type), "numbers") from error
    if not max_norm >= 0:
        raise arguments.wrong("max_norm", max_norm, "at least 0")
    params = list(model.parameters())
    grads = [grad for param in params if (grad := param.grad) is not None]
    if held := [grad for grad in grads if isinstance(grad, Unreduced)]:
        raise held[0].refusal()
    norm = _global_norm(params, units, order)
    if error_if_nonfinite and not norm.isfinite():
        raise ShardingError(
            f"The gradients' norm of order {order} is non-finite ({norm.item()}), so they can't be clipped. "
            "Pass error_if_nonfinite=False to scale by it anyway."
        )
    factor = (max_norm / (norm + 1e-6)).clamp(max=1.0)
    for (device, *_), group in by_kind(grads).items():
        foreach_mul(group, factor.to(device))
    return norm


def _global_norm(params: list[nn.Parameter], units: list[Unit], order: float) -> Tensor:
    """One message for each group of ranks that shares shards, and one more if parameters are ignored."""
    sharded: defaultdict[object, list[ShardedTensor]] = defaultdict(list)
    replicated: list[Tensor] = []
    own: list[Tensor] = []
    has_own = False
    for param in params:
        grad, managed = param.grad, slot_of(param) is not None
        has_own |= not managed and param.requires_grad
        if isinstance(grad, ShardedTensor):
            sharded[grad._place.topology].append(grad)
        elif grad is not None:
            (replicated if managed else own).append(grad.coalesce().values() if grad.is_sparse else grad)
    slabs = [(unit, slab) for unit in units for slab in unit.handle.own]
    device = (
        slabs[0][1].topologies[0].device if slabs else next((p.device for p in params), torch.device("cpu"))
    )
    dtype = torch.float64 if any(param.dtype == torch.float64 for param in params) else torch.float32
    norms = [local_norm(replicated, order, device, dtype).view(1)]
    for grads in sharded.values():
        place = grads[0]._place
        if journal := getattr(place.ranks, "journal", None):
            journal.announce_norm(grads, order, dtype)
        norms.append(sharded_norms(grads, order, dtype).to(device))
    mine = local_norm(own, order, device, dtype)
    if has_own and slabs:
        unit, slab = max(slabs, key=lambda pair: pair[1].topologies[0].size)
        if unit.runtime.journal:
            unit.runtime.journal.announce_own_norm(slab, order, dtype)
        mine = unit.runtime.stack(
            slab.topologies[0], mine, "clipping ignored gradients", across_replicas=True
        )
    return combine_norms(torch.cat([*norms, mine.view(-1)]), order)
