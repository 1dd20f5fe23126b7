"""The norm of many gradients together, accumulated in at least float32."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from ..._tensor.reductions import combine_norms, local_norms
from ..._tensor.spec import ShardSpec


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
