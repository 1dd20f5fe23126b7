"""Parameters that are stored in another order than they compute in: under `Shard(1)`, or channels last."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .._layout import Shape
from .._torch.tensors import Unobserved


@dataclass(frozen=True)
class ShardDim:
    """The ranks' equal blocks of columns are stored one below the other, and that is cut by rows.

    So each local shard is its rank's block, and buckets and transports see nothing unusual. A forward gets a
    copy in which the blocks lie side by side again.
    """

    dim: int
    ranks: int

    def stored_shape(self, shape: Shape) -> Shape:
        sizes = list(shape)
        sizes[0], sizes[self.dim] = sizes[0] * self.ranks, sizes[self.dim] // self.ranks
        return tuple(sizes)

    def full_shape(self, stored: Shape) -> Shape:
        sizes = list(stored)
        sizes[0], sizes[self.dim] = sizes[0] // self.ranks, sizes[self.dim] * self.ranks
        return tuple(sizes)

    def stored(self, full: Tensor) -> Tensor:
        return torch.cat(full.tensor_split(self.ranks, self.dim))

    def full(self, stored: Tensor) -> Tensor:
        return torch.cat(stored.tensor_split(self.ranks), self.dim)


@dataclass(frozen=True)
class Reordering:
    """Between a gathered weight and the copy that its module sees."""

    shard_dim: ShardDim | None
    memory_format: torch.memory_format | None

    def as_computed(self, stored: Tensor) -> Tensor:
        with Unobserved():
            weight = self.shard_dim.full(stored) if self.shard_dim else stored
            return weight.clone(memory_format=self.memory_format) if self.memory_format else weight

    def as_stored(self, computed: Tensor) -> Tensor:
        return self.shard_dim.stored(computed) if self.shard_dim else computed
