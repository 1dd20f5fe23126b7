"""`clip_grad_norm_`."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from .._errors import ShardingError
from .._runtime.units.lookup import HOOKS
from .._runtime.units.param import managed_of
from .._runtime.units.unit import Unit
from .._tensor.agreement import EQUAL_ON_ALL_RANKS
from .._tensor.clipping import by_kind, combine_norms, local_norm, sharded_norms, stacking_of
from .._tensor.sharded import ShardedTensor
from .._tensor.unreduced import Unreduced
from .._torch.dtensor import is_dtensor, local_of
from .._torch.modules import never_compiled, parameters_of, submodules_of
from .._torch.tensors import foreach_mul
from . import arguments
from .stages import IN_STAGE, STAGE, norm_of_pipeline, stages_in
from .training import not_a_model


@never_compiled
@torch.no_grad()
def clip_grad_norm_(
    model: nn.Module, max_norm: float, norm_type: float = 2.0, error_if_nonfinite: bool = False
) -> Tensor:
    """Scale all gradients so that their norm is at most `max_norm`, and return the norm that they had.

    Each element counts once, and ignored parameters count once for each rank. All ranks must call this.
    For the stages of a pipeline, the norm is that of the whole pipeline.
    """
    if not isinstance(model, nn.Module):
        raise not_a_model(model, "clip_grad_norm_")
    params, units, has_stages = _contents(model)
    try:
        max_norm, order = float(max_norm), float(norm_type)
    except (TypeError, ValueError) as error:
        raise arguments.wrong("max_norm and norm_type", (max_norm, norm_type), "numbers") from error
    if not max_norm >= 0:
        raise arguments.wrong("max_norm", max_norm, "at least 0")
    grads = [grad for param in params if (grad := param.grad) is not None]
    if held := [grad for grad in grads if type(grad) is Unreduced]:
        raise held[0].refusal()
    buffers = _full_buckets(units, grads) if order >= 0 else {}  # Padding would count for a negative order.
    norm = _global_norm(params, units, buffers, order)
    if has_stages and (stages := stages_in(model)):
        devices = (bucket.topologies[0].device for unit in units for bucket in unit.handle.own)
        norm = norm_of_pipeline(norm, order, stages, next(devices, norm.device))
    if error_if_nonfinite and not norm.isfinite():
        raise ShardingError(
            f"The gradients' norm of order {order} is non-finite ({norm.item()}), so they can't be clipped. "
            "Pass error_if_nonfinite=False to scale by it anyway."
        )
    factor = (max_norm / (norm + 1e-6)).clamp(max=1.0)
    for runtime in dict.fromkeys(unit.runtime for unit in units):
        runtime.note_scaling("the gradients by clipping", hash((max_norm, order)))
    _scale(grads, buffers, factor)
    return norm


def scale_gradients(units: list[Unit], grads: list[Tensor], factor: Tensor) -> None:
    """`factor` must be equal on all ranks."""
    _scale(grads, _full_buckets(units, grads), factor)


def _scale(grads: list[Tensor], buffers: "Buffers", factor: Tensor) -> None:
    for (device, dtype, _), group in by_kind(_to_scale(grads, buffers)).items():
        moved = factor.to(device, torch.promote_types(dtype, torch.float32).to_real())
        setattr(moved, EQUAL_ON_ALL_RANKS, True)
        foreach_mul(group, moved)


def _contents(model: nn.Module) -> tuple[list[nn.Parameter], list[Unit], bool]:
    """The model's parameters, its units, and whether it has any pipeline stage, from one quick walk."""
    params: dict[int, nn.Parameter] = {}
    units: dict[Unit, None] = {}
    waiting: list[nn.Module | None] = [model]
    seen, has_stages = set[int](), False
    while waiting:
        if (module := waiting.pop()) is None or id(module) in seen:
            continue
        seen.add(id(module))
        waiting += reversed(submodules_of(module).values())
        attributes = vars(module)
        has_stages = has_stages or IN_STAGE in attributes or STAGE in attributes
        if HOOKS in attributes:
            units[attributes[HOOKS].unit] = None
        for param in parameters_of(module).values():
            if param is not None:
                params[id(param)] = param
    return list(params.values()), list(units), has_stages


Buffers = dict[int, tuple[Tensor, ...]]
"""By a gradient's `id`: its bucket's buffer if it is the bucket's first gradient, and else nothing."""


def _full_buckets(units: list[Unit], grads: list[Tensor]) -> Buffers:
    """The sharded gradients that fill a buffer together, so that one tensor can stand for them all."""
    given, found = set(map(id, grads)), Buffers()
    for unit in units:
        if unit.runtime.observer or unit.settings.plain or unit.settings.has_dtensors:
            continue
        for bucket in unit.handle.own:
            stored = bucket.stored_gradients()
            if bucket.gradients and bucket.gradients.is_all_of(stored) and given.issuperset(map(id, stored)):
                found.update(dict.fromkeys(map(id, stored), ()))
                found[id(stored[0])] = (bucket.gradients.flat,)
    return found


def _to_scale(grads: list[Any], buffers: Buffers) -> list[Tensor]:
    """The tensors to scale, plain where possible.

    Inside `join` they stay sharded, so that the operation is recorded for the ranks without data.
    """
    tensors: list[Tensor] = []
    for grad in grads:
        if id(grad) in buffers:
            tensors += buffers[id(grad)]
        elif type(grad) is ShardedTensor and not grad._sharding.runtime.observer:
            tensors.append(grad._local)
        else:
            tensors.append(local_of(grad) if is_dtensor(grad) else grad)
    return tensors


def _values_of(grad: Any) -> Tensor:
    if isinstance(grad, ShardedTensor):
        return grad._values()
    values: Tensor = grad.full_tensor() if is_dtensor(grad) else grad
    return values.coalesce().values() if values.is_sparse else values


def _global_norm(params: list[nn.Parameter], units: list[Unit], buffers: Buffers, order: float) -> Tensor:
    """The norm of all gradients.

    It takes one message for each group of ranks that shares shards, and one more for what differs among the
    ranks: ignored parameters, and those of a unit that only some ranks train together, such as their own
    experts.
    """
    buckets = [(unit, bucket) for unit in units for bucket in unit.handle.own]
    widest = max(buckets, key=lambda pair: pair[1].topologies[0].size, default=None)
    everyone = len(widest[0].settings.data_ranks) if widest else 0
    apart = {
        bucket
        for unit, bucket in buckets
        if len(unit.settings.data_ranks) < everyone and not unit.settings.has_dtensors
    }
    sharded: defaultdict[object, list[ShardedTensor]] = defaultdict(list)
    replicated: list[Tensor] = []
    own: list[Tensor] = []
    has_own = False
    for param in params:
        grad = param.grad
        if not apart and id(grad) in buffers and not buffers[id(grad)]:
            continue  # Another parameter stands for its bucket.
        managed: Any = param._owner if isinstance(param, ShardedTensor) else managed_of(param)
        bucket = managed.bucket if managed and managed.bucket in apart else None
        has_own |= (not managed or bool(bucket)) and param.requires_grad
        if grad is not None and bucket:
            own += [_values_of(grad)] * (bucket.topologies[0].replicas.rank == 0)
        elif isinstance(grad, ShardedTensor):
            sharded[stacking_of(grad._sharding), grad.device].append(grad)
        elif grad is not None:
            (replicated if managed else own).append(_values_of(grad))
    # On the host only if all gradients are: to bring a number from an accelerator makes the host wait.
    devices = (param.device for param in params if param.requires_grad and not param.is_cpu)
    device = next(devices, params[0].device if params else torch.device("cpu"))
    dtype = torch.float64 if torch.float64 in {param.dtype for param in params} else torch.float32
    norms = [local_norm(replicated, order, device, dtype).view(1)]
    for grads in sharded.values():
        sharding = grads[0]._sharding
        if observer := sharding.runtime.observer:
            observer.observe_norm(grads, order, dtype)
        parts = [part for grad in grads for part in buffers.get(id(grad), [grad._local])]
        norms.append(sharded_norms(sharding, parts, order, dtype).to(device))
    mine = local_norm(own, order, device, dtype)
    if has_own and widest:
        unit, bucket = widest
        if observer := unit.runtime.observer:
            observer.observe_own_norm(bucket, order, dtype)
        topology, doing = bucket.topologies[0], "clipping ignored gradients"
        mine = unit.runtime.stack(topology, mine.to(topology.device), doing, across_replicas=True).to(device)
    return combine_norms(torch.cat([*norms, mine.view(-1)]), order)
