"""What torchtune asks of an NF4 weight in a state dict. It would take our bytes for the weight otherwise."""

from typing import Any

import torch
from torch import Tensor, nn

from .._tensor.sharded import sharded_packing


def mesh_of(tensor: Tensor) -> Any:
    """None unless it is such an entry. A parameter has no mesh, so that looking at one sends nothing."""
    packing = sharded_packing(tensor)
    return None if packing is None or isinstance(tensor, nn.Parameter) else packing.mesh


def own_rows(tensor: Any) -> Any:
    """Collective. A copy of the `NF4Tensor` that FSDP2 would have on this rank."""
    shards = tensor._sharding.topology.shards
    weight = tensor._sharding.packing.assemble(tensor.full_tensor(), apart=True)
    return torch.chunk(weight, shards.size)[shards.rank]
