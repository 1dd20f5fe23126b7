"""Norms of many sharded tensors, and the scaling of many gradients: the two halves of clipping."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._torch.tensors import Operator, argument, foreach_norm
from .elementwise import is_model_code
from .fallback import on_wholes
from .sharded import ShardedTensor
from .spec import ShardSpec
from .views import ShardedView


def precise(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype


def stack_partials(tensor: ShardedTensor, partial: Tensor, what: str) -> Tensor:
    return tensor._sharding.stack(partial, f"computing the {what} of {tensor._sharding.name}")


def norms(tensors: Sequence[Tensor], order: float, dtype: torch.dtype | None) -> list[Tensor]:
    """The norm of each tensor, with one message for all that share their ranks."""
    results: dict[int, Tensor] = {}
    groups: defaultdict[object, list[tuple[int, ShardedTensor]]] = defaultdict(list)
    for index, tensor in enumerate(tensors):
        if isinstance(tensor, ShardedTensor) and type(tensor) is not ShardedView:
            if tensor._owner is not None:
                tensor._require_values()
            sharding = tensor._sharding
            stacking = sharding.stacking if sharding.split else sharding.topology
            groups[stacking, tensor.dtype, tensor.device].append((index, tensor))
        else:
            whole = tensor.full_tensor() if isinstance(tensor, ShardedView) else tensor
            results[index] = torch.linalg.vector_norm(whole, order, dtype=dtype)
    for group in groups.values():
        first = group[0][1]
        partials = local_norms([tensor._part for _, tensor in group], order, precise(dtype or first.dtype))
        combined = combine_norms(stack_partials(first, partials, "norm"), order).to(
            (dtype or first.dtype).to_real()
        )
        results.update(zip([index for index, _ in group], combined.unbind(), strict=True))
    return [results[index] for index in range(len(tensors))]


def local_norms(parts: Sequence[Tensor], order: float, dtype: torch.dtype) -> Tensor:
    """A vector of norms. An empty part gets the value that leaves a combined norm as it is."""
    filled = [part for part in parts if part.numel()]
    found = iter(foreach_norm(filled, order, dtype=dtype) if filled else ())
    neutral = torch.full((), math.inf if order < 0 else 0.0, dtype=dtype.to_real(), device=parts[0].device)
    return torch.stack([next(found) if part.numel() else neutral for part in parts])


def combine_norms(partials: Tensor, order: float) -> Tensor:
    """The norm of several tensors together, from theirs along the first dimension."""
    combined: Tensor = torch.linalg.vector_norm(partials, order or 1, dim=0)
    return combined


def foreach_norms(func: Operator, args: Any, kwargs: Any) -> Any:
    if is_model_code(args[0]):
        return on_wholes(func, args, kwargs)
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


def sharded_norms(sharding: ShardSpec, parts: Sequence[Tensor], order: float, dtype: torch.dtype) -> Tensor:
    """Each rank's norm of its parts of gradients that have the `stacking` of `sharding`, and one device."""
    return sharding.stack(local_norm(parts, order, parts[0].device, dtype), "clipping the gradients")
