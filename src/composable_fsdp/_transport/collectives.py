"""`torch.distributed` collectives: NCCL and its kin, on any number of hosts."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._torch.groups import all_gather_single, reduce_scatter_single
from .base import Transport, Wait
from .watch import Watch


def as_bytes(tensor: Tensor) -> Tensor:
    """Back ends move bytes of any dtype, but know only some dtypes."""
    return tensor.view(-1).view(torch.uint8)


def as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor).view(-1) if tensor.is_complex() else tensor


class CollectivesTransport(Transport):
    """Asynchronous collectives into buffers that are held until the wait.

    On NCCL a collective starts behind the calling stream's work and `wait` puts the calling stream
    behind the collective, without blocking the host. A buffer that is released only after its wait is
    therefore never reused while a stream needs it.

    A group runs its collectives in turn, so gathers and reductions overlap only if they get one each.
    """

    name = "collectives"

    def __init__(
        self, gathers: dist.ProcessGroup, reductions: dist.ProcessGroup, device: torch.device, watch: Watch
    ) -> None:
        super().__init__(gathers.rank(), gathers.size(), device)
        self._gathers, self._reductions, self._watch = gathers, reductions, watch
        self._can_average = device.type == "cuda" and "nccl" in dist.get_backend(reductions)

    def _all_gather(self, out: Tensor, part: Tensor) -> Wait:
        work = all_gather_single(as_bytes(out), as_bytes(part), group=self._gathers, async_op=True)
        return self._waiter(work, out, part)

    def _reduce_scatter(self, out: Tensor, source: Tensor, scale: float) -> Wait:
        op, scale = self._operation(scale)
        work = reduce_scatter_single(as_real(out), as_real(source), op, group=self._reductions, async_op=True)
        return self._waiter(work, out, source, scale)

    def all_reduce(self, tensor: Tensor, scale: float = 1.0) -> Wait:
        op, scale = self._operation(scale)
        work = dist.all_reduce(as_real(tensor), op, group=self._reductions, async_op=True)
        return self._waiter(work, tensor, tensor, scale)

    def broadcast(self, tensor: Tensor, source: int = 0) -> None:
        self._watch.wait(
            dist.broadcast(as_bytes(tensor), group_src=source, group=self._gathers, async_op=True)
        )

    def _operation(self, scale: float) -> tuple[Any, float]:
        if self._can_average and scale == 1 / self.size:
            return dist.ReduceOp.AVG, 1.0
        return dist.ReduceOp.SUM, scale

    def _waiter(self, work: Any, out: Tensor, source: Tensor, scale: float = 1.0) -> Wait:
        def wait(_held: Tensor = source) -> None:
            self._watch.wait(work)
            if scale != 1:
                out.mul_(scale)

        return wait
