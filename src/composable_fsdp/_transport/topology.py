"""The ranks of one unit: those that share its shards, times those that hold replicas of them."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from .._layout import Cut
from .base import Transport


@dataclass(frozen=True, eq=False)
class Topology:
    """Plain sharding has one replica, replication has one shard, and hybrid sharding has several of each."""

    shards: Transport
    replicas: Transport
    shard_ranks: tuple[int, ...] = ()
    divisor: float | None = None
    """What a mean divides the sum of the gradients by, if not by the number of ranks."""

    @cached_property
    def size(self) -> int:
        return self.shards.size * self.replicas.size

    @property
    def rank(self) -> int:
        return self.replicas.rank * self.shards.size + self.shards.rank

    @cached_property
    def device(self) -> torch.device:
        return self.shards.device

    def full(self, local_shard: Tensor, cut: Cut, *, in_step: bool = False) -> Tensor:
        """A new full tensor from all ranks' local shards. `in_step` lets a lazy device trace the gather."""
        if cut.ranks == 1:
            return local_shard.clone(memory_format=torch.contiguous_format)
        stack = self.shards.stack if in_step else self.shards.stack_now
        rows = stack(padded(local_shard, cut.longest))
        if cut.flat:
            full = unpadded(rows, cut)
        else:
            full = rows.view(-1)[: cut.numel]
            if rows.numel() > cut.numel and not in_step:  # Whoever saves it would save the padding too.
                full = full.clone()
        return full.view(cut.shape).to(local_shard.device)

    def broadcast(self, tensor: Tensor) -> Tensor:
        """The first rank's `tensor`, on the compute device. `tensor` may be overwritten."""
        tensor = tensor.to(self.device).contiguous()
        if tensor.numel():
            self.shards.broadcast(tensor)
            self.replicas.broadcast(tensor)
        return tensor

    def sum(self, tensor: Tensor) -> Tensor:
        """The sum of all ranks' `tensor`, as a new tensor on the compute device."""
        total = tensor.to(self.device, memory_format=torch.contiguous_format, copy=True)
        if total.numel():
            self.shards.all_reduce(total.view(-1))()
            self.replicas.all_reduce(total.view(-1))()
        return total

    def combine(self, grad: Tensor, *, mean: bool) -> Tensor:
        """The mean or the sum of all ranks' own full gradients, which no backward has reduced."""
        total = self.sum(grad.detach().to_dense())
        return total / (self.divisor or self.size) if mean else total


def unpadded(rows: Tensor, cut: Cut) -> Tensor:
    """A new full tensor, from a row for each rank that holds its padded local shard."""
    lengths = (stop - start for start, stop in map(cut.bounds, range(cut.ranks)))
    return torch.cat([row[:length] for row, length in zip(rows, lengths, strict=True)]).view(cut.shape)


def padded(local_shard: Tensor, numel: int) -> Tensor:
    flat = local_shard.reshape(-1)
    return flat if flat.numel() == numel else torch.cat([flat, flat.new_zeros(numel - flat.numel())])
