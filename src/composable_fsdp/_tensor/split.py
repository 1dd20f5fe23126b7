"""How tensor or expert parallelism has divided a parameter, before it is sharded any further."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor

from .._layout import Shape
from .._region import Region
from .._torch.dtensor import dtensor_from, local_of, sharded_along, wrapper_like
from .._transport.context import Group
from .._transport.topology import Topology, padded


@dataclass(frozen=True)
class MeshSplit:
    """A DTensor's shape and placements. It is the `Adapter` of a parameter that was a DTensor.

    The ranks of its mesh are called peers. Each has one tensor-parallel shard of the full tensor, and
    that is what its unit cuts into local shards.
    """

    shape: Shape
    mesh: Any
    placements: tuple[Any, ...]
    counts_writes: ClassVar[bool] = True

    @staticmethod
    def of(dtensor: Any) -> "MeshSplit":
        return MeshSplit(tuple(dtensor.shape), dtensor.device_mesh, tuple(dtensor.placements))

    def __deepcopy__(self, memo: dict[int, Any]) -> "MeshSplit":
        return self

    def __str__(self) -> str:
        return f"{', '.join(map(str, self.placements))} on a mesh of {tuple(self.mesh.shape)}"

    @cached_property
    def peers(self) -> Group:
        ranks = tuple(sorted(self.mesh.mesh.flatten().tolist()))
        return Group(ranks, self.mesh.get_group() if self.mesh.ndim == 1 else None)

    @cached_property
    def tp_shards(self) -> list[Region]:
        """In the order of `peers`."""
        coordinates = itertools.product(*map(range, self.mesh.shape))
        placed = sorted(zip(self.mesh.mesh.flatten().tolist(), coordinates, strict=True))
        return [self._tp_shard_at(coordinate) for _, coordinate in placed]

    @cached_property
    def tp_shard(self) -> Region:
        """This rank's."""
        return self._tp_shard_at(self.mesh.get_coordinate())

    @cached_property
    def largest(self) -> Shape:
        """The shape of the first peer's shard, by which all peers arrange their buckets alike."""
        return self._tp_shard_at([0] * self.mesh.ndim).shape

    @cached_property
    def distinct(self) -> tuple[int, ...]:
        """For each shard that has elements, the first peer that has it."""
        first = {tp_shard: peer for peer, tp_shard in reversed(list(enumerate(self.tp_shards)))}
        return tuple(sorted(peer for tp_shard, peer in first.items() if tp_shard.boxes))

    def _tp_shard_at(self, coordinate: Any) -> Region:
        tp_shard = Region.all_of(self.shape)
        for placement, index, count in zip(self.placements, coordinate, self.mesh.shape, strict=True):
            if along := sharded_along(placement):
                tp_shard = tp_shard.chunk(along[0] % len(self.shape), index, count, along[1])
        return tp_shard

    def blocks_along(self, dim: int) -> int:
        """Into how many blocks the mesh has cut dimension `dim`."""
        cuts = zip(map(sharded_along, self.placements), self.mesh.shape, strict=True)
        return math.prod(count for along, count in cuts if along and along[0] % len(self.shape) == dim)

    def nests_evenly(self, dim: int) -> bool:
        """Whether DTensor placements can describe local shards that are cut from the peers' along `dim`.

        What is cut twice needs blocks of one size, and torch's own checkpoints need each local shard to be
        one box.
        """
        sizes = {tp_shard.shape[dim : dim + 1] for tp_shard in self.tp_shards}
        return len(sizes) == 1 and all(len(tp_shard.boxes) <= 1 for tp_shard in self.tp_shards)

    def full_from(self, local: Tensor, topology: Topology) -> Tensor:
        """Collective. The full tensor, from each peer's `local`. The replicas of `topology` are the peers."""
        rows = topology.replicas.stack(padded(local, math.prod(self.largest)))
        full = local.new_empty(self.shape)
        for peer in self.distinct:
            tp_shard = self.tp_shards[peer]
            tp_shard.put(full, rows[peer, : math.prod(tp_shard.shape)].view(tp_shard.shape))
        return full

    def distribute(self, full: Tensor) -> Tensor:
        """The DTensor with the values of `full`, on the mesh's device. It sends nothing."""
        return self.assemble(self.tp_shard.take(full).contiguous().to(self.mesh.device_type))

    # The `Adapter` protocol

    def take_apart(self, tensor: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        return local_of(tensor), wrapper_like(tensor)

    def assemble(self, plain: Tensor) -> Tensor:
        """A DTensor around the gathered weight. Its backward sums a partial gradient over the peers."""
        return dtensor_from(plain, self.mesh, self.placements, torch.Size(self.shape))

    def plain_gradient(self, full: Tensor) -> Tensor:
        return self.tp_shard.take(full.to_dense())

    def full_gradient(self, plain: Tensor) -> Tensor:
        full: Tensor = self.assemble(plain.to_dense()).full_tensor()  # type: ignore[attr-defined]
        return full
