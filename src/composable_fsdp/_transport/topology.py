"""The ranks of one unit: those that share its shards, times those that hold replicas of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter

import torch
from torch import Tensor

from .._layout import Cut
from .base import Gradients, Pending, Reduced, Transport
from .storage import BucketSpec

_is_offloaded, _reduce_dtype = attrgetter("offload"), attrgetter("reduce_dtype")


class Reduction:
    """Gradients on their way: summed within the shard group, then across the replicas, then downloaded.

    On an accelerator all stages are queued at once, on side streams, so that the computation waits for
    none of them before `wait`. Elsewhere a wait blocks the host, and so is put off for as long as it can be.
    """

    def __init__(
        self, first: Pending[Reduced], topology: "Topology", specs: Sequence[BucketSpec], scale: float
    ) -> None:
        self._pending, self._specs, self._scale = first, specs, scale
        self._replicas = topology.replicas if topology.replicas.size > 1 else None
        self._streams, self._downloads = topology.shards.streams, any(map(_is_offloaded, specs))
        # See Note [Memory belongs to a stream]. A wait holds the message that was sent.
        self._held = [*first.waits, first.value] if self._streams.asynchronous else []
        if self._replicas and (self._streams.asynchronous or topology.shards.size == 1):
            self.advance()
        if self._downloads and self._streams.asynchronous:
            self._download()

    def advance(self) -> None:
        """Start the second stage. All ranks must do so at the same point among their messages."""
        if replicas := self._replicas:
            with self._streams.aside("relay"):
                reduced, self._replicas = self._pending.wait(), None
                waits = [replicas.all_reduce(part, self._scale) for part in reduced.buffers if part.numel()]
            self._pending = Pending(reduced, waits)

    def _download(self) -> None:
        self._downloads, streams = False, self._streams
        with streams.aside("download"):
            shards = [
                streams.download(shard, spec.grad_dtype, pin=spec.pin) if spec.offload else shard
                for shard, spec in zip(self._pending.wait().shards, self._specs, strict=True)
            ]
            self._pending = Pending(Reduced(shards, []), [streams.mark()])

    def wait(self) -> list[Tensor]:
        """Each bucket's shard. That of an offloaded one is on the host, and ready after `finish_copies`."""
        if self._replicas:
            self.advance()
        if self._downloads:
            self._download()
        return self._pending.wait().shards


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

    def reduce(
        self,
        specs: Sequence[BucketSpec],
        gradients: Sequence[Gradients],
        *,
        mean: bool,
        lasting: bool,
        into: Sequence[Tensor | None] = (),
    ) -> Reduction:
        scales, whole_scale = [1.0, 1.0], 1 / (self.divisor or self.size)
        if mean:
            # float16 is divided before either sum, which could overflow. An all-reduce only sums, so a
            # replica divides in the copy that makes its message.
            at_once = torch.float16 in map(_reduce_dtype, specs) or self.divisor
            at_once = at_once or (self.shards.size == 1 and not self.shards.lazy)
            scales = [whole_scale, 1.0] if at_once else [1 / self.shards.size, 1 / self.replicas.size]
        first = self.shards.reduce(specs, gradients, scales[0], lasting=lasting, into=into)
        return Reduction(first, self, specs, scales[1])

    def whole(self, part: Tensor, cut: Cut, *, in_step: bool = False) -> Tensor:
        """A new tensor made of all ranks' parts. `in_step` lets a lazy device trace the gather."""
        if cut.ranks == 1:
            return part.clone(memory_format=torch.contiguous_format)
        lengths = [stop - start for start, stop in map(cut.bounds, range(cut.ranks))] if cut.flat else []
        stack = self.shards.stack if in_step else self.shards.stack_now
        rows = stack(padded(part, cut.longest))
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
        return total / (self.divisor or self.size) if mean else total


def padded(part: Tensor, numel: int) -> Tensor:
    flat = part.reshape(-1)
    return flat if flat.numel() == numel else torch.cat([flat, flat.new_zeros(numel - flat.numel())])
