"""`torch.distributed` collectives: NCCL and its kin, on any number of hosts."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._torch.groups import (
    all_gather_coalesced,
    all_gather_single,
    checks_each_collective,
    reduce_scatter_coalesced,
    reduce_scatter_single,
)
from .._torch.tensors import foreach_mul
from .base import Transport
from .communicators import Communicator, Communicators
from .storage import BucketSpec, Shards
from .streams import Wait

_COALESCING = "nccl", "xccl", "fake"
"""The back ends that take several tensors in one call. Others need not.

gloo takes them too, but may then corrupt the heap: its two workers store the name of the collective that they
have finished in one string, without a lock, and a coalesced gather's name is long enough to be allocated.
"""
_KNOWN_DTYPES = {torch.bfloat16, torch.float16, torch.float32, torch.uint8}
_dtype = operator.attrgetter("dtype")


def as_bytes(tensor: Tensor) -> Tensor:
    """Back ends move bytes of any dtype, but know only some dtypes."""
    return tensor.view(-1).view(torch.uint8)


def as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor).view(-1) if tensor.is_complex() else tensor


class CollectivesTransport(Transport):
    """Asynchronous collectives into buffers that are held until the wait.

    On NCCL a collective starts behind the calling stream's work and `wait` puts the calling stream
    behind the collective, without blocking the host.

    A communicator runs its collectives in turn, so gathers and reductions overlap only if they get one
    each. A group that only holds replicas gathers no weights, and keeps to one.
    """

    name = "collectives"

    def __init__(
        self, communicators: Communicators, connect: Callable[[], Communicator], device: torch.device
    ) -> None:
        self.gathers = self.reductions = connect()
        super().__init__(self.gathers.group.rank(), self.gathers.group.size(), device)
        self._communicators, self._launch = communicators, communicators.launch
        self._connect: Callable[[], Communicator] | None = connect
        self._can_average = "nccl" in (self.reductions.backend or "")
        is_known = any(name in (self.reductions.backend or "fake") for name in _COALESCING)
        self._coalesces = is_known and not checks_each_collective()

    def allocate(self, specs: Sequence[BucketSpec]) -> list[Shards]:
        connect, self._connect = self._connect, None
        if connect and self._all_may_overlap():
            self.gathers = connect()
        return super().allocate(specs)

    def _all_may_overlap(self) -> bool:
        """The ranks' environments may differ, and all must open the same communicators."""
        if self._communicators.overlap is None:  # torch's fake group stands in for the communicator
            return False
        objections = torch.full((1,), float(not self._communicators.overlap), device=self.device)
        self.all_reduce(objections)()
        return not objections.item()

    def _all_gather(self, out: Tensor, part: Tensor) -> Wait:
        return self._launch(self.gathers, all_gather_single, as_bytes(out), as_bytes(part))

    def _all_gather_many(self, outs: Sequence[Tensor], parts: Sequence[Tensor]) -> Wait:
        if len(outs) == 1 or not self._coalesces:
            return super()._all_gather_many(outs, parts)
        dtypes = set(map(_dtype, outs))
        if len(dtypes) > 1 or not dtypes <= _KNOWN_DTYPES:
            outs, parts = list(map(as_bytes, outs)), list(map(as_bytes, parts))
        return self._launch(self.gathers, all_gather_coalesced, outs, parts)

    def _reduce_scatter(self, out: Tensor, source: Tensor, scale: float) -> Wait:
        return self._reduce(reduce_scatter_single, scale, [out], as_real(out), as_real(source))

    def _reduce_scatter_many(self, outs: Sequence[Tensor], sources: Sequence[Tensor], scale: float) -> Wait:
        if len(outs) == 1 or not self._coalesces:
            return super()._reduce_scatter_many(outs, sources, scale)
        if outs[0].is_complex():
            outs, sources = list(map(as_real, outs)), list(map(as_real, sources))
        return self._reduce(reduce_scatter_coalesced, scale, outs, outs, sources)

    def all_reduce(self, tensor: Tensor, scale: float = 1.0) -> Wait:
        return self._reduce(dist.all_reduce, scale, [tensor], as_real(tensor))

    def all_to_all(self, out: Tensor, source: Tensor, out_sizes: list[int], source_sizes: list[int]) -> Wait:
        sizes = ([size * out.itemsize for size in each] for each in (out_sizes, source_sizes))
        return self._launch(self.gathers, dist.all_to_all_single, as_bytes(out), as_bytes(source), *sizes)

    def broadcast(self, tensor: Tensor, source: int = 0) -> None:
        self._launch(self.gathers, dist.broadcast, as_bytes(tensor), group_src=source)()

    def _reduce(
        self, collective: Callable[..., Any], scale: float, outs: Sequence[Tensor], *args: Any
    ) -> Wait:
        # NVSwitch can only add (NVLS), which is worth most to an all-reduce.
        averages = self._can_average and scale == 1 / self.size and collective is not dist.all_reduce
        wait = self._launch(
            self.reductions, collective, *args, dist.ReduceOp.AVG if averages else dist.ReduceOp.SUM
        )
        if scale == 1 or averages:
            return wait

        def finish() -> None:
            wait()
            foreach_mul(outs, scale)

        return finish
