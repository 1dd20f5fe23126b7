"""The ranks of one unit: those that share its shards, times those that hold replicas of them."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .._layout import Cut
from .base import Pending, Reduced, Transport
from .packing import Gradients
from .storage import Spec


class Reduction:
    """Gradients on their way: summed within the shard group, and then across the replicas."""

    def __init__(self, first: Pending[Reduced], replicas: Transport, scale: float) -> None:
        self._pending, self._scale = first, scale
        self._replicas = replicas if replicas.size > 1 else None

    def advance(self) -> None:
        """Start the second stage. All ranks must do so at the same point among their messages."""
        if replicas := self._replicas:
            reduced, self._replicas = self._pending.wait(), None
            waits = [replicas.all_reduce(buffer, self._scale) for buffer in reduced.buffers if buffer.numel()]
            self._pending = Pending(reduced, waits)

    def wait(self) -> list[Tensor]:
        self.advance()
        return self._pending.wait().shards


@dataclass(frozen=True, eq=False)
class Topology:
    """Plain sharding has one replica, replication has one shard, and hybrid sharding has several of each."""

    shards: Transport
    replicas: Transport

    @property
    def size(self) -> int:
        return self.shards.size * self.replicas.size

    @property
    def rank(self) -> int:
        return self.replicas.rank * self.shards.size + self.shards.rank

    @property
    def device(self) -> torch.device:
        return self.shards.device

    def reduce(
        self, specs: Sequence[Spec], gradients: Sequence[Gradients], *, mean: bool, lasting: bool
    ) -> Reduction:
        scales = [1 / self.shards.size, 1 / self.replicas.size] if mean else [1.0, 1.0]
        if mean and any(spec.reduce_dtype == torch.float16 for spec in specs):
            scales = [1 / self.size, 1.0]  # divided before either sum, which could overflow
        first = self.shards.reduce(specs, gradients, scales[0], lasting=lasting)
        reduction = Reduction(first, self.replicas, scales[1])
        if self.shards.size == 1:
            reduction.advance()
        return reduction

    def whole(self, part: Tensor, cut: Cut, *, in_step: bool = False) -> Tensor:
        """A new tensor made of all ranks' parts. `in_step` lets a lazy device trace the gather."""
        if cut.ranks == 1:
            return part.clone(memory_format=torch.contiguous_format)
        lengths = [stop - start for start, stop in map(cut.bounds, range(cut.ranks))] if cut.flat else []
        stack = self.shards.stack if in_step else self.shards.stack_now
        rows = stack(_padded(part, max(lengths) if cut.flat else cut.step))
        if cut.flat:
            whole = torch.cat([row[:n] for row, n in zip(rows, lengths, strict=True)])
        else:
            whole = rows.view(-1) if rows.numel() == cut.numel else rows.view(-1)[: cut.numel].clone()
        return whole.view(cut.shape).to(part.device)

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
        """The mean or the sum of all ranks' own whole gradients, which no backward has reduced."""
        total = self.sum(grad.detach().to_dense())
        return total / self.size if mean else total


def _padded(part: Tensor, numel: int) -> Tensor:
    flat = part.reshape(-1)
    return flat if flat.numel() == numel else torch.cat([flat, flat.new_zeros(numel - flat.numel())])
