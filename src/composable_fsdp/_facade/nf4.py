"""What torchtune asks of an NF4 weight in a state dict. It would take our bytes for the weight otherwise."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .._errors import ShardingError
from .._quantized.packing import Packing
from .._tensor.sharded import ShardedTensor, sharded_packing
from .._torch.dtensor import cut_placement, dtensor_from, is_dtensor, local_of


def mesh_of(tensor: Tensor) -> Any:
    """None unless it is such an entry. A parameter has no mesh, so that looking at one sends nothing."""
    packing = sharded_packing(tensor)
    return None if packing is None or isinstance(tensor, nn.Parameter) else packing.mesh


def own_rows(tensor: Any) -> Any:
    """Collective. A copy of the `NF4Tensor` that FSDP2 would have on this rank."""
    return _cut(tensor, tensor._sharding.packing.assemble(tensor.full_tensor(), apart=True))


def _cut(tensor: ShardedTensor, weight: Tensor) -> Tensor:
    shards = tensor._sharding.topology.shards
    return torch.chunk(weight, shards.size)[shards.rank]


def without_values(tensor: ShardedTensor) -> Tensor:
    """For an entry on the meta device: FSDP2's DTensor, from which a loader learns how to quantize."""
    from torch.distributed.tensor import Replicate

    packing = tensor._sharding.packing
    assert packing is not None
    weight = packing.assemble(torch.empty(tensor.shape, dtype=tensor.dtype, device="meta"), apart=True)
    placements = *[Replicate()] * (packing.mesh.ndim - 1), cut_placement(0, 1)
    return dtensor_from(_cut(tensor, weight), packing.mesh, placements, weight.shape)


def is_rows_for(value: Any, target: object) -> bool:
    """Whether `value` is a DTensor of `NF4Tensor`s, as FSDP2 would load into `target`."""
    packing = sharded_packing(target)
    if packing is None or packing.mesh is None:
        return False
    return is_dtensor(value) and type(local_of(value)).__name__ == packing.kind


def as_bytes(key: str, value: Any, target: Any) -> Tensor:
    """Collective. All the bytes of such a DTensor, as `target` packs them."""
    packing: Packing = target._sharding.packing
    mesh, rows, weight = value.device_mesh, local_of(value), None
    if mesh.ndim == 1 and value.placements[0].is_shard(0) and not rows.is_meta:
        weight = _joined(rows, mesh)
    if weight is None or (vector := packing.pack(weight)) is None:
        raise ShardingError(
            f"The state does not fit: {key} must have values, be cut by rows over a 1-D mesh, and be "
            f"quantized as in the model, where it is {packing}."
        )
    return vector


def _joined(rows: Any, mesh: Any) -> Any:
    """The ranks' rows, gathered by the hooks that torchao has for FSDP2."""
    parts, metadata = rows.fsdp_pre_all_gather(mesh)
    gathered = []
    for part in parts:
        full = torch.empty(mesh.size(), *part.shape, dtype=part.dtype, device=mesh.device_type)
        dist.all_gather(list(full.unbind()), part.to(full.device), mesh.get_group())
        gathered.append(full.flatten(0, 1).to(part.device))
    return rows.fsdp_post_all_gather(gathered, metadata, rows.dtype)[0]
