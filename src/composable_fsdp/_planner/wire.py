"""Transports on the meta device. They allocate what the real ones do, and count what those would send."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .._transport.base import Transport, Wait, done
from .._transport.offload import Copier
from .._transport.pool import Pool
from .._transport.solo import SoloTransport
from .job import Hardware
from .meter import META, Meter


@dataclass
class Sent:
    """The bytes that rank 0 sends in one step. It receives as many.

    Attributes:
        gather: Its shards, to each rank of its shard group.
        reduce: The other ranks' shares of its gradients.
        all_reduce: Gradients averaged across replicas, as a ring sends them.
        collectives: How many calls that takes.
    """

    gather: int = 0
    reduce: int = 0
    all_reduce: int = 0
    collectives: int = 0

    @property
    def total(self) -> int:
        return self.gather + self.reduce + self.all_reduce


class _Pool(Pool):
    def __init__(self, meter: Meter, label: str, hardware: Hardware, *, exact: bool = False) -> None:
        super().__init__(META, exact=exact)
        self.keeps, self._meter, self._label = hardware.keeps_buffers, meter, label

    def take(self, numel: int, dtype: torch.dtype) -> Tensor:
        before, self._meter.label = self._meter.label, self._label
        buffer = super().take(numel, dtype)
        self._meter.count(buffer)
        self._meter.label = before
        return buffer


class _Dry(Transport):
    name = "planned"

    def __init__(self, size: int, hardware: Hardware, sent: Sent) -> None:
        super().__init__(0, size, META)
        self.takes_short_rows, self._pairwise, self._sent = hardware.pairwise, hardware.pairwise, sent

    def _all_gather(self, out: Tensor, part: Tensor) -> Wait:
        self._sent.gather += part.nbytes * (self.size - 1)
        return self._started(out, part)

    def _reduce_scatter(self, out: Tensor, source: Tensor, scale: float) -> Wait:
        own = min(out.numel(), source.numel())
        self._sent.reduce += (source.numel() - own) * out.itemsize
        inbox = [self.scratch.take(own, out.dtype) for _ in range(self.size - 2 if self._pairwise else 0)]
        return self._started(out, source, *inbox)

    def all_reduce(self, tensor: Tensor, scale: float = 1.0) -> Wait:
        self._sent.all_reduce += 2 * (self.size - 1) * tensor.nbytes // self.size
        return self._started(tensor)

    def broadcast(self, tensor: Tensor, source: int = 0) -> None:
        raise NotImplementedError("A training step broadcasts nothing.")

    def _started(self, *held: Tensor) -> Wait:
        self._sent.collectives += 1
        return lambda _held=held: done()  # type: ignore[misc]


def dry_transport(size: int, hardware: Hardware, meter: Meter, sent: Sent) -> Transport:
    transport = SoloTransport(META) if size == 1 else _Dry(size, hardware, sent)
    transport.tuning, transport.copier = hardware.tuning, Copier(torch.device("cpu"))
    transport.scratch = _Pool(meter, "in_flight", hardware)
    transport.results = _Pool(meter, "gradients", hardware, exact=True)
    return transport
