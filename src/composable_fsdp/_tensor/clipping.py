"""Norms of many sharded tensors, and the scaling of many gradients: the two halves of clipping."""

import functools
import math
import operator
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._torch.tensors import Operator, argument, bump_versions, foreach_norm
from .agreement import EQUAL_ON_ALL_RANKS
from .elementwise import foreach, is_model_code
from .fallback import on_full_tensors
from .recording import record
from .sharded import ShardedTensor
from .spec import ShardSpec
from .views import ShardedView


def precise(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype


def stacking_of(sharding: ShardSpec) -> object:
    """Equal for tensors whose partial results can go through `stack_partials` together."""
    return (sharding.with_peers, sharding.split.distinct) if sharding.split else sharding.topology


def stack_partials(sharding: ShardSpec, partial: Tensor, doing: str) -> Tensor:
    """Collective. Stacks the ranks' partial results, so that each distinct local shard counts once."""
    stack = functools.partial(sharding.runtime.stack, tensor=partial, doing=doing, key=sharding.key)
    if not (sharding.split and sharding.with_peers):
        return stack(sharding.topology)
    stacked = stack(sharding.with_peers, across_replicas=True)
    rows = stacked.split(sharding.cut.ranks)
    return torch.cat([rows[peer] for peer in sharding.split.distinct or (0,)])


def before_reducing(tensor: ShardedTensor) -> None:
    """The ranks' partial results belong together only if they have computed `tensor` alike."""
    if tensor._sharding.is_divided and not tensor._is_gradient:
        tensor._announce_history(f"a tensor like {tensor._sharding.name}")


def norms(tensors: Sequence[Tensor], order: float, dtype: torch.dtype | None) -> list[Tensor]:
    """The norm of each tensor, with one message for all that share their ranks."""
    results: dict[int, Tensor] = {}
    groups: defaultdict[object, list[tuple[int, ShardedTensor]]] = defaultdict(list)
    for index, tensor in enumerate(tensors):
        if isinstance(tensor, ShardedTensor) and type(tensor) is not ShardedView:
            sharding = tensor._sharding
            if not tensor._is_gradient:
                before_reducing(tensor)
            # Few parameters are split by tensor parallelism. The others do without a call each.
            stacking = stacking_of(sharding) if sharding.split else sharding.topology
            groups[stacking, tensor.dtype, tensor.device].append((index, tensor))
        else:
            full = tensor.full_tensor() if isinstance(tensor, ShardedView) else tensor
            results[index] = torch.linalg.vector_norm(full, order, dtype=dtype)
    for group in groups.values():
        first = group[0][1]
        local_shards = [tensor._local if tensor._owner is None else tensor._current() for _, tensor in group]
        partials = local_norms(local_shards, order, precise(dtype or first.dtype))
        stacked = stack_partials(first._sharding, partials, f"computing the norm of {first._sharding.name}")
        combined = combine_norms(stacked, order).to((dtype or first.dtype).to_real())
        results.update(zip([index for index, _ in group], combined.unbind(), strict=True))
    return [results[index] for index in range(len(tensors))]


def local_norms(local_shards: Sequence[Tensor], order: float, dtype: torch.dtype) -> Tensor:
    """The norm of each local shard. An empty one gets the value that leaves a combined norm unchanged."""
    if all(map(Tensor.numel, local_shards)):
        return torch.stack(list(foreach_norm(local_shards, order, dtype=dtype)))
    filled = list(filter(Tensor.numel, local_shards))
    found = iter(foreach_norm(filled, order, dtype=dtype) if filled else ())
    neutral = torch.full(
        (), math.inf if order < 0 else 0.0, dtype=dtype.to_real(), device=local_shards[0].device
    )
    return torch.stack([next(found) if local_shard.numel() else neutral for local_shard in local_shards])


def combine_norms(partials: Tensor, order: float) -> Tensor:
    """The norm of several tensors together, from their own norms, stacked along the first dimension."""
    combined: Tensor = torch.linalg.vector_norm(partials, order or 1, dim=0)
    return combined


_is_gradient, _requires_grad = operator.attrgetter("_is_gradient"), operator.attrgetter("requires_grad")
_runtime_and_device = operator.attrgetter("_sharding.runtime", "_local.device")
_key = operator.attrgetter("_sharding.key")


def _are_gradients(tensors: Sequence[Tensor]) -> bool:
    """Whether all are ordinary sharded `.grad`s."""
    are_sharded = set(map(type, tensors)) == {ShardedTensor}
    return are_sharded and all(map(_is_gradient, tensors)) and not any(map(_requires_grad, tensors))


def foreach_scale(func: Operator, args: Any, kwargs: Any) -> None:
    """`_foreach_mul_` by one tensor. Gradients need none of the bookkeeping of other sharded tensors."""
    grads, factor = args
    is_number = type(factor) is Tensor and not factor.ndim and not hasattr(factor, EQUAL_ON_ALL_RANKS)
    if not (is_number and _are_gradients(grads) and len(set(map(_runtime_and_device, grads))) == 1):
        foreach(func, args, kwargs)
        record(func, args, kwargs, None)
        return
    sharding, local_shards = grads[0]._sharding, [grad._local for grad in grads]
    if sharding.topology.size > 1 or sharding.split:
        sharding.runtime.require_equal(f"{sharding.name}.grad", factor)
    sharding.runtime.note_scaling(f"{sharding.name}.grad", sum(map(_key, grads)))
    bump_versions(grads)
    func(
        local_shards,
        factor.to(local_shards[0].device) if factor.device == sharding.topology.device else factor,
    )


def foreach_norms(func: Operator, args: Any, kwargs: Any) -> Any:
    if not _are_gradients(args[0]) and is_model_code(args[0]):
        return on_full_tensors(func, args, kwargs)
    return norms(args[0], argument(func, args, kwargs, "ord"), argument(func, args, kwargs, "dtype"))


def by_kind(tensors: Sequence[Tensor]) -> dict[tuple[torch.device, torch.dtype, type], list[Tensor]]:
    """Groups that one foreach kernel can take."""
    groups = defaultdict(list)
    for tensor in tensors:
        groups[tensor.device, tensor.dtype, type(tensor)].append(tensor)
    return groups


def local_norm(tensors: Sequence[Tensor], order: float, device: torch.device, dtype: torch.dtype) -> Tensor:
    norms = [
        local_norms(group, order, torch.promote_types(kind, torch.float32)).to(device, dtype)
        for (_, kind, _), group in by_kind(tensors or [torch.empty(0, device=device)]).items()
    ]
    return combine_norms(torch.cat(norms), order)


def sharded_norms(
    sharding: ShardSpec, local_shards: Sequence[Tensor], order: float, dtype: torch.dtype
) -> Tensor:
    """Each rank's norm of its `local_shards` of gradients.

    The gradients must be on one device, and have the same `stacking_of` as `sharding`.
    """
    return stack_partials(
        sharding, local_norm(local_shards, order, local_shards[0].device, dtype), "clipping the gradients"
    )
