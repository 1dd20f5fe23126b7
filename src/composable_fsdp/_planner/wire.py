"""A communication context on the meta device.

It allocates what a real one does, and counts the bytes that a real one would send.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

import torch
from torch import Tensor

from .._transport.base import Transport
from .._transport.context import TRANSPORTS, CommContext, Group
from .._transport.links import MOST_DIRECT
from .._transport.memory import Gauge
from .._transport.solo import SoloTransport
from .._transport.storage import Pool
from .._transport.streams import Streams, Wait, done
from .job import Hardware, Job
from .ledger import Ledger
from .meter import META, ON_HOST, Meter


@dataclass
class Sent:
    """The bytes that rank 0 sends in one step. It receives as many.

    Attributes:
        gather: Its shards, to each rank of its shard group.
        reduce: The other ranks' shares of its gradients.
        all_reduce: Gradients averaged across replicas, as a ring sends them.
        across_hosts: The part of all these that goes over the network, as a mean over a host's ranks.
        collectives: How many calls that takes.
    """

    gather: int = 0
    reduce: int = 0
    all_reduce: int = 0
    across_hosts: int = 0
    collectives: int = 0

    @property
    def total(self) -> int:
        return self.gather + self.reduce + self.all_reduce

    @property
    def within_hosts(self) -> int:
        return self.total - self.across_hosts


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


class _Gauge(Gauge):
    def __init__(self, ledger: Ledger) -> None:
        self.device, self._ledger = META, ledger

    def used(self) -> int:
        return self._ledger.used

    def peak(self) -> int:
        return self._ledger.high_water_mark

    def restart(self) -> None:
        self._ledger.high_water_mark = self._ledger.used

    def limit(self, memory: float) -> int:
        return int(memory)


class _Dry(Transport):
    """Holds the buffers that a collective would, and moves no data. `hosts` has each rank's host."""

    name = "planned"

    def __init__(self, hosts: Sequence[object], hardware: Hardware, sent: Sent) -> None:
        super().__init__(0, size := len(hosts), META)
        count = len(set(hosts))
        self.takes_short_rows = hardware.pairwise and size <= MOST_DIRECT
        self.widens = self.takes_short_rows if hardware.pairwise else count == 1
        self._pairwise, self._sent = hardware.pairwise, sent
        # In a ring, one of each host's ranks sends to another host. In pairs, each peer gets as much.
        self._ring_across = Fraction(count, size) if count > 1 else Fraction(0)
        self._across = (
            Fraction(size - hosts.count(hosts[0]), size - 1) if hardware.pairwise else self._ring_across
        )

    def _all_gather(self, out: Tensor, local_shard: Tensor) -> Wait:
        self._sent.gather += (size := local_shard.nbytes * (self.size - 1))
        return self._started(size * self._across, out, local_shard)

    def _reduce_scatter(self, out: Tensor, source: Tensor, scale: float) -> Wait:
        own, is_narrow = min(out.numel(), source.numel()), source.dtype != out.dtype
        self._sent.reduce += (size := (source.numel() - own) * source.itemsize)
        if self.takes_short_rows:  # The first peer's row arrives in `out`, if it has that dtype.
            rows = [1] * (self.size - 1 if is_narrow else self.size - 2)
        elif self._pairwise:
            rows = [self.size, self.size // 2]
        else:  # Narrow rows come by an all-to-all, and are summed here.
            rows = [self.size] if is_narrow else []
        inbox = [self.scratch.take(count * own, source.dtype) for count in rows]
        return self._started(size * self._across, out, source, *inbox)

    def _all_gather_many(self, outs: Sequence[Tensor], local_shards: Sequence[Tensor]) -> Wait:
        self._sent.collectives -= 0 if self._pairwise else len(outs) - 1
        return super()._all_gather_many(outs, local_shards)

    def _reduce_scatter_many(self, outs: Sequence[Tensor], sources: Sequence[Tensor], scale: float) -> Wait:
        if not self._pairwise and sources[0].dtype == outs[0].dtype:
            self._sent.collectives -= len(outs) - 1
        return super()._reduce_scatter_many(outs, sources, scale)

    def all_reduce(self, tensor: Tensor, scale: float = 1.0) -> Wait:
        self._sent.all_reduce += (size := 2 * (self.size - 1) * tensor.nbytes // self.size)
        return self._started(size * self._ring_across, tensor)

    def broadcast(self, tensor: Tensor, source: int = 0) -> None:
        """Only set-up does this, and it is not counted."""

    def _started(self, across_hosts: Fraction, *held: Tensor) -> Wait:
        self._sent.across_hosts += int(across_hosts)
        self._sent.collectives += 1
        return lambda _held=held: done()  # type: ignore[misc]


class DryCommContext(CommContext):
    """Rank 0 of a job's ranks. Its memory goes to `ledger`, and its traffic to `sent`.

    Only the transports of one level are dry. Those of two levels are the real ones, on top of these.
    """

    has_values = False

    def __init__(self, job: Job, ledger: Ledger, sent: Sent) -> None:
        super().__init__(range(job.data_size), None, "planning")
        self.hosts = {rank: job.host_of(rank) for rank in self.ranks}
        self._hardware, self._ledger, self._sent = job.hardware, ledger, sent

    def _own_rank(self) -> int:
        return 0

    def _is_simulated(self) -> bool:
        return True

    def transport(self, group: Group, device: torch.device, choice: str | None = None) -> Transport:
        if (key := group.ranks[:2]) not in self._transports:  # The second rank tells rank 0's groups apart.
            self._transports[key] = TRANSPORTS["collectives"](self, group, META)
        return self._transports[key]

    def _connect(self, group: Group, device: torch.device) -> Transport:
        hardware, ledger, hosts = self._hardware, self._ledger, [self.hosts[rank] for rank in group.ranks]
        transport = SoloTransport(META) if len(hosts) == 1 else _Dry(hosts, hardware, self._sent)
        transport.tuning, transport.streams, transport.host = (
            hardware.tuning,
            _Streams(ledger, hardware),
            META,
        )
        transport.scratch = _Pool(ledger, "in_flight", hardware)
        transport.results = _Pool(ledger, "gradients", hardware, exact=True)
        return transport

    def instruments(self, device: torch.device, stored: int) -> tuple[Gauge, None]:
        return _Gauge(self._ledger), None
