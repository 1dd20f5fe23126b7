"""Places the meshes of a module's DTensors beside the one that it is sharded over."""

from collections.abc import Collection, Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..._errors import ShardingError, name_ranks
from ..._facade.whole_mesh import on_whole_mesh
from ..._tensor.shard_dim import ShardDim
from ..._tensor.sharded import ShardedTensor
from ..._tensor.split import MeshSplit
from ..._torch.dtensor import is_dtensor, ranks_of_root, sharded_along
from ..._xla.devices import is_lazy
from ..units.lookup import units_in
from ..units.settings import Settings
from ..units.unit import Unit


def split_of(param: Tensor) -> MeshSplit | None:
    if isinstance(param, ShardedTensor):
        return param._sharding.split
    if whole := on_whole_mesh(param):
        return whole.split
    return MeshSplit.of(param) if is_dtensor(param) else None


def shard_dim_of(param: Tensor, settings: Settings) -> ShardDim | None:
    if isinstance(param, ShardedTensor):
        return param._sharding.shard_dim
    dim = settings.facade.dims.get(param) if settings.facade else None
    return ShardDim(dim, len(settings.shard_group.ranks)) if dim else None


def check_shard_dim(shard_dim: ShardDim, param: Tensor, name: str) -> None:
    split = split_of(param)
    size = (split.tp_shard.shape if split else param.shape)[shard_dim.dim]
    if size % shard_dim.ranks:
        raise ShardingError(
            f"Dimension {shard_dim.dim} of {name} has {size} elements, which {shard_dim.ranks} ranks "
            "can't share evenly. Uneven sharding is possible only along dimension 0."
        )


def grid_of(ranks: Sequence[int], split: MeshSplit) -> list[list[int]]:
    """For each of `ranks`, the ranks of the mesh slice that holds it and is parallel to `split`'s mesh."""
    order = ranks_of_root(split.mesh)
    order = order if set(ranks) <= set(order) else list(range(dist.get_world_size()))
    place = {rank: index for index, rank in enumerate(order)}
    shifts = [place[peer] - place[dist.get_rank()] for peer in split.mesh.mesh.flatten().tolist()]
    return [[order[(place[rank] + shift) % len(order)] for shift in shifts] for rank in ranks]


def ranks_with_dtensors(
    module: nn.Module, data_ranks: Sequence[int], ignored: Collection[int], *, with_children: bool
) -> tuple[int, ...] | None:
    """All ranks that train `module` together, if it has DTensors. `ignored` holds identities.

    They get one runtime, so that units on different meshes have one order of messages.
    """
    splits = {
        name: split
        for name, param in module.named_parameters()
        if id(param) not in ignored and not isinstance(param, ShardedTensor) and (split := split_of(param))
    }
    ranks = set(data_ranks)
    for name, split in sorted(splits.items(), key=lambda item: -item[1].mesh.size()):
        _refuse_overlap(split, name, data_ranks)
        if not ranks.issuperset(split.peers.ranks):
            grid = grid_of(sorted(ranks), split)
            ranks = {rank for row in grid for rank in row}
            if len(ranks) != len(grid) * len(split.peers.ranks):
                raise ShardingError(
                    f"{name} is a DTensor whose mesh does not lie across the others. Take them all as "
                    "slices of one DeviceMesh, and shard modules on other meshes first, each by itself."
                )
    below = [unit.runtime.comm.ranks for unit in units_in(module) if unit.settings.has_dtensors]
    if not splits and not (below and with_children):
        return None
    return max([tuple(sorted(ranks)), *filter(ranks.issubset, below)], key=len)


def _refuse_overlap(split: MeshSplit, name: str, data_ranks: Sequence[int]) -> None:
    if split.mesh.get_coordinate() is None:
        raise ShardingError(f"{name} is a DTensor on a mesh that rank {dist.get_rank()} is not in.")
    if len(both := set(split.peers.ranks) & set(data_ranks)) > 1:
        raise ShardingError(
            f"{name} is a DTensor whose mesh overlaps the one to shard over, in {name_ranks(both)}. Pass the "
            'data-parallel ranks alone, as in mesh=mesh["dp"].'
        )


def check_split(split: MeshSplit, name: str, unit: Unit, device: torch.device) -> None:
    _refuse_overlap(split, name, unit.settings.data_ranks)
    if not unit.settings.has_dtensors or not set(split.peers.ranks) <= set(unit.runtime.comm.ranks):
        raise ShardingError(f"{name} became a DTensor after sharding. Parallelize the module first.")
    if not all(each.is_replicate() or sharded_along(each) for each in split.placements):
        raise ShardingError(f"{name} is a DTensor with {split}. Only Shard and Replicate can be sharded.")
    if is_lazy(device):
        raise ShardingError(f"{name} is a DTensor, and those can't be sharded on XLA.")
    if device.type not in ("meta", split.mesh.device_type):
        raise ShardingError(
            f"{name} is a DTensor on a {split.mesh.device_type} mesh, but would compute on {device}. Pass "
            "a device_id of the mesh's type."
        )
    if unit.settings.facade:
        unit.settings.facade.check_beside(split, name)
    if unit.settings.local_from is not None:
        raise ShardingError(f"{name} is a DTensor, which post_local_sgd can't take.")
