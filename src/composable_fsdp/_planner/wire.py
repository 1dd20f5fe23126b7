"""A communication context on the meta device.

It allocates what a real one does, and counts the bytes that a real one would send.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .._transport.base import Transport
from .._transport.context import CommContext, Group
from .._transport.links import MOST_DIRECT
from .._transport.solo import SoloTransport
from .._transport.storage import Pool
from .._transport.streams import Streams, Wait, done
from .job import Hardware, Job
from .meter import META, ON_HOST, Meter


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
        with self._meter.labelled(self._label):
            self._meter.count(buffer := super().take(numel, dtype))
        return buffer


class _Streams(Streams):
    def __init__(self, meter: Meter, hardware: Hardware) -> None:
        self._meter, self.asynchronous = meter, hardware.name != "cpu"

    def download(self, tensor: Tensor, dtype: torch.dtype, *, pin: bool) -> Tensor:
        cast = tensor.to(dtype)  # as a copy to the host does on the device
        with self._meter.labelled(ON_HOST):
            return torch.empty_like(cast)


class _Dry(Transport):
    """Holds the buffers that a collective would, and moves no data."""

    name = "planned"

    def __init__(self, size: int, hardware: Hardware, sent: Sent) -> None:
        super().__init__(0, size, META)
        self.takes_short_rows = hardware.pairwise and size <= MOST_DIRECT
        self._pairwise, self._sent = hardware.pairwise, sent

    def _all_gather(self, out: Tensor, part: Tensor) -> Wait:
        self._sent.gather += part.nbytes * (self.size - 1)
        return self._started(out, part)

    def _reduce_scatter(self, out: Tensor, source: Tensor, scale: float) -> Wait:
        own = min(out.numel(), source.numel())
        self._sent.reduce += (source.numel() - own) * out.itemsize
        rows = [1] * (self.size - 2) if self.takes_short_rows else [self.size, self.size // 2]
        inbox = [self.scratch.take(count * own, out.dtype) for count in rows if self._pairwise]
        return self._started(out, source, *inbox)

    def _all_gather_many(self, outs: Sequence[Tensor], parts: Sequence[Tensor]) -> Wait:
        self._sent.collectives -= 0 if self._pairwise else len(outs) - 1
        return super()._all_gather_many(outs, parts)

    def _reduce_scatter_many(self, outs: Sequence[Tensor], sources: Sequence[Tensor], scale: float) -> Wait:
        self._sent.collectives -= 0 if self._pairwise else len(outs) - 1
        return super()._reduce_scatter_many(outs, sources, scale)

    def all_reduce(self, tensor: Tensor, scale: float = 1.0) -> Wait:
        self._sent.all_reduce += 2 * (self.size - 1) * tensor.nbytes // self.size
        return self._started(tensor)

    def broadcast(self, tensor: Tensor, source: int = 0) -> None:
        """Only set-up does this, and it is not counted."""

    def _started(self, *held: Tensor) -> Wait:
        self._sent.collectives += 1
        return lambda _held=held: done()  # type: ignore[misc]


class DryCommContext(CommContext):
    """Rank 0 of a job's ranks. Its memory goes to `meter`, and its traffic to `sent`."""

    has_values = False

    def __init__(self, job: Job, meter: Meter, sent: Sent) -> None:
        super().__init__(range(job.data_size), None, "planning")
        self._hardware, self._meter, self._sent = job.hardware, meter, sent

    def _own_rank(self) -> int:
        return 0

    def _is_simulated(self) -> bool:
        return True

    def transport(self, group: Group, device: torch.device, choice: str | None = None) -> Transport:
        key = group.ranks[:2]  # The second rank tells rank 0's groups apart.
        if key not in self._transports:
            hardware, meter, size = self._hardware, self._meter, len(group.ranks)
            transport = SoloTransport(META) if size == 1 else _Dry(size, hardware, self._sent)
            transport.tuning, transport.streams, transport.host = (
                hardware.tuning,
                _Streams(meter, hardware),
                META,
            )
            transport.scratch = _Pool(meter, "in_flight", hardware)
            transport.results = _Pool(meter, "gradients", hardware, exact=True)
            self._transports[key] = transport
        return self._transports[key]
