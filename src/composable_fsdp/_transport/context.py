"""Finds the ranks, connects them, and chooses a transport for each group of them."""

import contextlib
import datetime
import functools
import hashlib
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import torch
import torch.distributed as dist

from .._errors import ShardingError
from .._torch.groups import default_store, device_to_bind, is_nccl, timeout_of
from . import links
from .base import Transport
from .collectives import CollectivesTransport, Communicator, Communicators
from .control import ControlPlane, GlooControlPlane
from .gloo import gloo_transport
from .host import host_identity, launched_here
from .levels import MOST_HOSTS, TwoLevelTransport, ranks_per_host
from .memory import Gauge, HostGauge
from .nccl import ask_for_launch_order, backend_for, may_overlap
from .shared_memory import SharedMemoryTransport, UnavailableError
from .solo import SoloTransport
from .storage import BucketSpec, Shards
from .streams import streams_of
from .timing import Stopwatch, stopwatch_of
from .traffic import Traffic
from .watchdog import Watchdog

VARIABLE = "COMPOSABLE_FSDP_TRANSPORT"
_LAZY = "TORCH_GLOO_LAZY_INIT"


@dataclass(frozen=True)
class Group:
    """Global ranks in their order within the group, and torch's group of them if there is one."""

    ranks: tuple[int, ...]
    handle: dist.ProcessGroup | None = field(default=None, compare=False)
    partition: tuple[tuple[int, ...], ...] = ()
    """On XLA: all groups like this one, which a compiled collective must list."""

    @staticmethod
    def of(group: dist.ProcessGroup) -> "Group":
        return Group(tuple(dist.get_process_group_ranks(group)), group)

    @staticmethod
    def alone() -> "Group":
        return Group((dist.get_rank() if dist.is_initialized() else 0,))


def default_group(
    device: torch.device,
    timeout: datetime.timedelta | None = None,
    before_start: Callable[[dist.Store, int, int], None] | None = None,
) -> Group:
    """The default group, started from torchrun's variables if need be; with no launcher, one rank.

    `before_start` gets the job's store, the rank and the size of a group that is about to be started.
    """
    if not dist.is_initialized():
        if "RANK" not in os.environ or "WORLD_SIZE" not in os.environ:
            return Group.alone()
        backend = dist.Backend.default_device_backend_map.get(device.type, "gloo")
        store, rank, size = next(
            dist.rendezvous("env://", timeout=timeout or dist.constants.default_pg_timeout)
        )
        # torchrun's store outlives a restart, and would hand out the addresses of the dead ranks.
        store = dist.PrefixStore(f"attempt{_attempt()}", store)
        if before_start:
            before_start(store, rank, size)
        bound = None
        if is_nccl(backend):
            ask_for_launch_order()
            bound = device_to_bind(device)
        backend = backend if device.type == "cpu" else f"cpu:gloo,{device.type}:{backend}"
        with _lazy_gloo() if size > links.MOST_DIRECT else contextlib.nullcontext():
            dist.init_process_group(
                backend, store=store, rank=rank, world_size=size, timeout=timeout, device_id=bound
            )
    assert dist.group.WORLD is not None
    return Group.of(dist.group.WORLD)


@contextlib.contextmanager
def _lazy_gloo() -> Iterator[None]:
    """A gloo group that is made in this block connects two ranks only when they first talk."""
    if _LAZY in os.environ:
        yield
        return
    os.environ[_LAZY] = "1"
    try:
        yield
    finally:
        del os.environ[_LAZY]


def _attempt() -> str:
    return os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")


def _launchers_node(rank: int) -> object:
    """Ranks that different launchers have started count as different hosts, even on one machine."""
    return rank // size if (size := launched_here()) else 0


def transport_choice() -> str:
    choice = os.environ.get(VARIABLE, "").strip().lower().replace("_", "-") or "auto"
    if choice not in TRANSPORTS:
        raise ShardingError(
            f"{VARIABLE} is {os.environ[VARIABLE]!r}. Set it to one of {', '.join(TRANSPORTS)}."
        )
    return choice


class CommContext:
    """The communication context of one set of ranks: their transports, control plane and watchdog.

    Every method is collective for the ranks it concerns. The library talks on groups of its own, so that the
    user's collectives can't pair up with its.
    """

    lockstep = False
    """Whether all ranks must ask for the same ops, because none can take part in one it does not need."""
    has_values = True
    """Whether a tensor's values can be looked at during a step."""

    def __init__(self, ranks: Sequence[int], timeout_from: dist.ProcessGroup | None, doing: str) -> None:
        self.ranks = tuple(ranks)
        self.global_rank = self._own_rank()
        self.rank, self.size = self.ranks.index(self.global_rank), len(self.ranks)
        self.simulated = self._is_simulated()
        self._transports: dict[object, Transport] = {}
        self._traffic: Traffic | None = None
        self._warned = False
        if self.simulated:
            self._timeout = datetime.timedelta(0)
            self.watchdog, self.control = Watchdog(self.global_rank, (), 0), ControlPlane(self.size)
            hosts = [_launchers_node(rank) for rank in self.ranks]
        else:
            self._timeout = self._timeout_of(timeout_from)
            # The watch needs a connection of its own: a store's client is locked while it waits for a key.
            store = cast(Any, self._store("watch", self.ranks)).clone()
            self.watchdog = Watchdog(self.global_rank, self.ranks, self._timeout.total_seconds(), store)
            self.watchdog.doing = doing
            if self._ranks_are_threads():
                self.watchdog.follow_this_thread()
            everyone = self.link(self.ranks)
            self.control, self.watchdog.peer_is_gone = (
                GlooControlPlane(everyone, self.watchdog),
                everyone.is_broken,
            )
            hosts = self.control.exchange(f"{host_identity()} {_launchers_node(self.global_rank)}")
        self.hosts: dict[int, object] = dict(zip(self.ranks, hosts, strict=True))
        """By global rank: a value that is equal for the ranks of one host."""
        self.communicators = Communicators(
            self.watchdog, self._timeout, functools.partial(self._store, "device")
        )

    def _own_rank(self) -> int:
        return Group.alone().ranks[0]

    def _is_simulated(self) -> bool:
        return self.size == 1 or dist.get_backend() == "fake"

    def _ranks_are_threads(self) -> bool:
        return dist.get_backend() == "threaded"

    def _timeout_of(self, group: dist.ProcessGroup | None) -> datetime.timedelta:
        return timeout_of(group or cast(dist.ProcessGroup, dist.group.WORLD))

    def _root_store(self) -> dist.Store:
        return default_store()

    def transport(self, group: Group, device: torch.device, choice: str | None = None) -> Transport:
        choice = choice or transport_choice()
        key = (group.ranks, device, choice if len(group.ranks) > 1 else None)
        if key not in self._transports:
            alone = len(group.ranks) == 1
            self._transports[key] = (
                SoloTransport(device) if alone else TRANSPORTS[choice](self, group, device)
            )
        transport = self._transports[key]
        if self._traffic:
            self._traffic.watch(transport)
        if len(group.ranks) == self.size and choice == transport_choice():
            shares_memory = isinstance(transport, SharedMemoryTransport)
            self.control.shortcut = cast(Any, transport).bitwise_or if shares_memory else None
        return transport

    def allocate(
        self, group: Group, device: torch.device, specs: Sequence[BucketSpec], choice: str | None
    ) -> tuple[Transport, list[Shards]]:
        transport = self.transport(group, device, choice)
        try:
            return transport, transport.allocate(specs)
        except UnavailableError as error:
            transport = self.fall_back(group, device, error)
            return transport, transport.allocate(specs)

    def ranks_per_host(self, group: Group) -> int:
        return ranks_per_host([self.hosts.get(rank, rank) for rank in group.ranks])

    def two_levels(self, group: Group, device: torch.device, size: int) -> TwoLevelTransport:
        """A transport whose first level is each `size` neighbours of `group`."""
        key = group.ranks, device, size
        if key not in self._transports:
            host, place = divmod(group.ranks.index(self.global_rank), size)
            levels = group.ranks, group.ranks[host * size : (host + 1) * size], group.ranks[place::size]
            self._transports[key] = TwoLevelTransport(
                *(self.one_level(Group(ranks, group.handle), device) for ranks in levels)
            )
        return cast(TwoLevelTransport, self._transports[key])

    def one_level(self, group: Group, device: torch.device) -> Transport:
        if (key := (group.ranks, device)) not in self._transports:
            self._transports[key] = self._connect(group, device)
            if self._traffic:
                self._traffic.watch(self._transports[key])
        return self._transports[key]

    def _connect(self, group: Group, device: torch.device) -> Transport:
        if device.type == "cpu" and not self.simulated:
            return gloo_transport(self.link(group.ranks), self.watchdog)
        on_one_host = self.ranks_per_host(group) == len(group.ranks) and transport_choice() != "ring"
        connect = functools.partial(self._communicator, group, device, on_one_host)
        return CollectivesTransport(self.communicators, connect, device, on_one_host=on_one_host)

    def fall_back(self, group: Group, device: torch.device, error: UnavailableError) -> Transport:
        if transport_choice() != "auto":
            raise ShardingError(f"{VARIABLE}=shared-memory can't be honoured: {error}.")
        if not self._warned and "different hosts" not in str(error):
            self._warned = True
            warnings.warn(f"Shared memory is not available ({error}), so collectives are used.", stacklevel=2)
        return self.transport(group, device, "collectives")

    def link(self, ranks: Sequence[int]) -> links.Links:
        store = self._store("gloo", ranks)
        with self.watchdog:
            made = links.Links(store, ranks.index(self.global_rank), len(ranks), self._timeout)
        self.watchdog.on_close(made.hang_up)
        return made

    def _communicator(self, group: Group, device: torch.device, on_one_host: bool) -> Communicator:
        if self.simulated and (handle := group.handle) is not None:
            if handle.size() != len(group.ranks):  # One level of it. There are no other ranks to ask too.
                handle = dist.new_group(list(group.ranks))
            self.communicators.overlap = may_overlap("fake")
            return Communicator(handle, backend_for(handle, device), device)
        if self._ranks_are_threads():
            raise ShardingError(f"torch's threaded process group is supported on the CPU, not on {device}.")
        return self.communicators.open(group.ranks, group.handle, device, on_one_host)

    @contextlib.contextmanager
    def counting(self) -> Iterator[Traffic]:
        """Count what this rank sends in the block. Nested blocks share one count. Not collective."""
        if self._traffic:
            yield self._traffic
            return
        traffic = self._traffic = Traffic()
        try:
            for transport in self._transports.values():
                traffic.watch(transport)
            yield traffic
        finally:
            self._traffic = None
            traffic.stop()

    def instruments(self, device: torch.device, stored: int) -> tuple[Gauge, Stopwatch | None]:
        """For a device's memory and time. `stored` is what this rank's shards take."""
        gauge = HostGauge(self.size, stored) if device.type == "cpu" else Gauge(device)
        return gauge, None if self.simulated else stopwatch_of(streams_of(device))

    def run_traced_work(self) -> None:
        """Collective. Call it before the ranks read different tensors from a lazy device."""

    def release_memory(self) -> None:
        for transport in list(self._transports.values()):
            transport.release_memory()

    def close(self) -> None:
        self.watchdog.stop()
        self.watchdog.close()
        self._transports.clear()

    def _store(self, purpose: str, ranks: Sequence[int]) -> dist.Store:
        members = hashlib.sha256(repr((self.ranks, tuple(ranks))).encode()).hexdigest()[:16]
        name = f"composable_fsdp/{_attempt()}/{members}/{purpose}"
        store = self._root_store()  # It may still have the keys of earlier groups.
        return dist.PrefixStore(f"{name}/{store.add(f'{name}/made-by-{self.global_rank}', 1)}", store)


def _collectives(comm: CommContext, group: Group, device: torch.device) -> Transport:
    size = comm.ranks_per_host(group)
    if size > 1 and 1 < len(group.ranks) // size <= MOST_HOSTS:
        return comm.two_levels(group, device, size)
    return comm.one_level(group, device)


def _shared_memory(comm: CommContext, group: Group, device: torch.device) -> Transport:
    wire = comm.transport(group, device, "collectives")
    if device.type != "cpu" or comm.simulated:
        if transport_choice() == "auto":
            return wire
        raise ShardingError(f"{VARIABLE}=shared-memory serves real CPU ranks only. Unset it for {device}.")
    control = comm.control
    if group.ranks != comm.ranks:
        control = GlooControlPlane(comm.link(group.ranks), comm.watchdog)
    try:
        return SharedMemoryTransport(wire, control, comm.watchdog)
    except UnavailableError as error:
        return comm.fall_back(group, device, error)


TRANSPORTS: dict[str, Callable[[CommContext, Group, torch.device], Transport]] = {
    "auto": _shared_memory,
    "collectives": _collectives,
    "ring": CommContext.one_level,
    "shared-memory": _shared_memory,
}
