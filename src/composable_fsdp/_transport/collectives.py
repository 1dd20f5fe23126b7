"""`torch.distributed` collectives, on process groups of our own: NCCL and its kin, on any number of hosts.

Note [Several communicators]: two collectives that start in different orders on two devices can deadlock.
All ranks launch ours in one order, and from version 2.26 NCCL keeps that order on the device if
`NCCL_LAUNCH_ORDER_IMPLICIT` is set. Gathers and reductions then get a communicator each, and overlap.
Otherwise they share one, and a collective on another group's communicator waits for the one before it. If the
model has collectives of its own, ours then also take turns with the computation, which waits for those.
"""

import contextlib
import datetime
import functools
import operator
import threading
import time
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._torch.groups import (
    all_gather_single,
    asynchronous_options,
    checks_each_collective,
    coalesced_methods,
    direct_all_to_all,
    private_group,
    reduce_scatter_single,
)
from .._torch.tensors import foreach_mul
from .base import Transport, Tuning
from .nccl import LAUNCH_ORDER, backend_for, communicator_choice, may_overlap
from .storage import BucketSpec, Shards
from .streams import DeviceStreams, Streams, Wait, on_stream, streams_of
from .watchdog import Watchdog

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


class Communicator:
    """One process group on one device, and the collectives that are in flight on it."""

    def __init__(self, group: dist.ProcessGroup, backend: str | None, device: torch.device) -> None:
        self.group, self.backend, self.streams = group, backend, streams_of(device)
        self.unwaited: dict[int, Any] = {}
        """torch's `Work`s by the number of their launch. One may hold its tensors, so its wait drops it."""
        self.waited: torch.Event | None = None
        """Recorded behind the latest launch that has been waited for, and so behind all before it."""
        self._last_waited = 0

    def wait(self, number: int, watchdog: Watchdog, held: object) -> None:
        with watchdog:
            self.unwaited[number].wait()
        if number > self._last_waited and isinstance(self.streams, DeviceStreams):
            self.waited, self._last_waited = self.streams.current().record_event(), number
        del self.unwaited[number]

    def precede_current_stream(self) -> None:
        for work in self.unwaited.values():
            work.wait()
        if self.waited is not None and isinstance(self.streams, DeviceStreams):
            self.streams.current().wait_event(self.waited)

    def is_busy(self) -> bool:
        running = any(not work.is_completed() for work in list(self.unwaited.values()))
        return running or (self.waited is not None and not self.waited.query())


_latest: weakref.WeakValueDictionary[Streams, Communicator] = weakref.WeakValueDictionary()
"""For each device, the communicator that launched last. Models on different ranks must take turns too."""


class Communicators:
    """Opens a communication context's communicators, launches all collectives on them, and aborts them.

    They are our own, so the user's collectives can't pair up with ours, and an abort leaves theirs alone.
    """

    def __init__(
        self,
        watchdog: Watchdog,
        timeout: datetime.timedelta,
        store_for: Callable[[Sequence[int]], dist.Store],
    ) -> None:
        self.overlap: bool | None = None
        """See Note [Several communicators]. It is settled when the first one is opened."""
        self._takes_turns = False
        self._watchdog, self._timeout, self._store_for = watchdog, timeout, store_for
        self._opened: list[Communicator] = []
        self._launches = 0
        self._quiet_since = 0, 0.0
        """A number of launches, and when the watchdog first saw it."""
        self._finished = 0
        """The number of launches that the watchdog has seen to be done."""

    def open(
        self, ranks: Sequence[int], like: dist.ProcessGroup | None, device: torch.device, on_one_host: bool
    ) -> Communicator:
        """Collective for `ranks`. It has the back end of `like`, and is ready for use."""
        backend = backend_for(like, device)
        if self.overlap is None:
            self.overlap = may_overlap(backend or "")
        # Only the device's back end: gloo beside it would connect each rank to all others.
        config = f"{device.type}:{backend}" if backend else dist.get_backend_config(like)
        with self._watchdog:
            group = private_group(self._store_for(ranks), ranks, config, device, self._timeout)
        self._opened.append(communicator := Communicator(group, backend, device))
        self._watchdog.device = self
        self._warm_up(communicator, device, on_one_host)
        return communicator

    def _warm_up(self, communicator: Communicator, device: torch.device, on_one_host: bool) -> None:
        """Run each collective at a small and a large size, so that NCCL takes its memory now.

        NCCL connects, and takes its memory, when it first uses an algorithm, which it chooses by the
        collective and its size. The first reduction comes when the device is fullest, and NCCL can't have
        what torch's allocator has cached.
        """
        size = communicator.group.size()
        for numel in (1, max(Tuning.of(device.type).message_bytes // (4 * size), 1)):
            full = torch.zeros(size * numel, dtype=torch.float32, device=device)
            local_shard = full.new_zeros(numel)
            self.launch(communicator, all_gather_single, full, local_shard)()
            self.launch(communicator, reduce_scatter_single, local_shard, full)()
            self.launch(communicator, dist.all_reduce, full)()
            self.launch(communicator, dist.broadcast, local_shard, group_src=0)()
            if on_one_host:
                self.launch(communicator, dist.all_to_all_single, torch.empty_like(full), full)()

    def expect_others(self) -> None:
        """Say that the model runs collectives of its own. See Note [Several communicators]."""
        if self.overlap is False and not self._takes_turns:
            self._takes_turns = True
            if communicator_choice() == "auto":
                remedy = f" Export {LAUNCH_ORDER}=1 before the program starts, with NCCL 2.26 or later."
                warnings.warn(
                    "NCCL does not keep the order of its launches, so the library's collectives could "
                    "deadlock with the model's own, and will not overlap with its computation."
                    + ("" if torch.version.hip else remedy),
                    stacklevel=2,
                )

    def launch(
        self, communicator: Communicator, collective: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Wait:
        """Start a function of `torch.distributed`."""
        run = functools.partial(collective, *args, **kwargs, group=communicator.group, async_op=True)
        return self.start(communicator, run)

    def start(self, communicator: Communicator, run: Callable[[], Any]) -> Wait:
        """Start a collective behind the current stream's work. `run` and its tensors are held by the wait."""
        before = None if self.overlap else _latest.get(communicator.streams)
        if before is not communicator and not self.overlap:
            _latest[communicator.streams] = communicator
        number = self._launches = self._launches + 1
        streams = communicator.streams
        home = streams.home if self._takes_turns and isinstance(streams, DeviceStreams) else None
        if home is not None:
            torch.accelerator.current_stream(home.device).wait_stream(home)
        with self._watchdog:
            if before is None or before is communicator:
                work = run()
            else:
                with streams.aside("order"):
                    before.precede_current_stream()
                    work = run()
            if home is not None:
                with on_stream(home):
                    work.wait()
        communicator.unwaited[number] = work
        return functools.partial(communicator.wait, number, self._watchdog, run)

    # What the watchdog asks, on its own thread

    def stalled_since(self, patience: float) -> float | None:
        launches, now = self._launches, time.monotonic()
        if launches != self._quiet_since[0]:
            self._quiet_since = launches, now
        elif launches != self._finished and now - self._quiet_since[1] >= patience:
            with contextlib.suppress(RuntimeError):  # The program gets a device's errors anyway.
                if any(communicator.is_busy() for communicator in self._opened):
                    return self._quiet_since[1]
            self._finished = launches
        return None

    def abort(self) -> None:
        """Abort all at once: an abort waits for the device, where another one's kernel may be stuck."""
        opened, self._opened = self._opened, []
        threads = [threading.Thread(target=each.group.abort, daemon=True) for each in opened]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join(10)


class CollectivesTransport(Transport):
    """Asynchronous collectives into buffers that are held until the wait.

    On NCCL a collective starts behind the calling stream's work and `wait` puts the calling stream
    behind the collective, without blocking the host.

    A communicator runs its collectives in turn, so gathers and reductions overlap only if they get one
    each. A group that only holds replicas gathers no weights, and keeps to one.
    """

    name = "collectives"

    def __init__(
        self,
        communicators: Communicators,
        connect: Callable[[], Communicator],
        device: torch.device,
        *,
        on_one_host: bool = False,
    ) -> None:
        self.gathers = self.reductions = connect()
        super().__init__(self.gathers.group.rank(), self.gathers.group.size(), device)
        self._communicators, self._launch = communicators, communicators.launch
        self._connect: Callable[[], Communicator] | None = connect
        self.widens = on_one_host  # Across hosts an all-to-all is far slower than a ring.
        self._can_average = any(name in (self.reductions.backend or "") for name in ("nccl", "fake"))
        self._all_to_all = direct_all_to_all(self.reductions.group)
        is_known = any(name in (self.reductions.backend or "fake") for name in _COALESCING)
        self._coalesces = is_known and not checks_each_collective()
        self._coalesced: dict[bool | None, tuple[Callable[..., Any], Any]] = {}
        """A method and its options: for all-gathers under `None`, for reductions by whether they average."""

    def allocate(self, specs: Sequence[BucketSpec]) -> list[Shards]:
        connect, self._connect = self._connect, None
        if connect and self._all_may_overlap():
            self.gathers = connect()
        return super().allocate(specs)

    def _all_may_overlap(self) -> bool:
        """The ranks' environments may differ, and all must open the same communicators."""
        refusals = torch.full((1,), float(not self._communicators.overlap), device=self.device)
        self.all_reduce(refusals)()
        return not refusals.item()

    def _all_gather(self, out: Tensor, local_shard: Tensor) -> Wait:
        return self._launch(self.gathers, all_gather_single, as_bytes(out), as_bytes(local_shard))

    def _all_gather_many(self, outs: Sequence[Tensor], local_shards: Sequence[Tensor]) -> Wait:
        if not self._coalesces:
            return super()._all_gather_many(outs, local_shards)
        dtypes = set(map(_dtype, outs))
        if len(dtypes) > 1 or not dtypes <= _KNOWN_DTYPES:
            outs, local_shards = list(map(as_bytes, outs)), list(map(as_bytes, local_shards))
        if None not in self._coalesced:
            self._coalesced[None] = coalesced_methods(self.gathers.group)[0], asynchronous_options()
        method, options = self._coalesced[None]
        return self._communicators.start(self.gathers, functools.partial(method, outs, local_shards, options))

    def _reduce_scatter(self, out: Tensor, source: Tensor, scale: float) -> Wait:
        averages = self._can_average and scale == 1 / self.size
        op = dist.ReduceOp.AVG if averages else dist.ReduceOp.SUM
        wait = self._launch(self.reductions, reduce_scatter_single, as_real(out), as_real(source), op)
        return wait if scale == 1 or averages else functools.partial(_then_scale, wait, [out], scale)

    def _reduce_scatter_many(self, outs: Sequence[Tensor], sources: Sequence[Tensor], scale: float) -> Wait:
        if sources[0].dtype != outs[0].dtype:
            return self._exchange_and_sum(outs, sources, scale)
        if not self._coalesces:
            return super()._reduce_scatter_many(outs, sources, scale)
        if outs[0].is_complex():
            outs, sources = list(map(as_real, outs)), list(map(as_real, sources))
        averages = self._can_average and scale == 1 / self.size
        if averages not in self._coalesced:
            options = asynchronous_options(dist.ReduceOp.AVG if averages else dist.ReduceOp.SUM)
            self._coalesced[averages] = coalesced_methods(self.reductions.group)[1], options
        method, options = self._coalesced[averages]
        wait = self._communicators.start(self.reductions, functools.partial(method, outs, sources, options))
        return wait if scale == 1 or averages else functools.partial(_then_scale, wait, outs, scale)

    def _exchange_and_sum(self, outs: Sequence[Tensor], sources: Sequence[Tensor], scale: float) -> Wait:
        """Send each rank its rows in their narrow dtype, and sum those that arrive in that of `outs`.

        It is as exact as a reduce-scatter of wide gradients, in half the bytes and with no cast.
        """
        sizes = list(map(Tensor.numel, sources))
        inboxes = self.scratch.take(sum(sizes), sources[0].dtype).split_with_sizes(sizes)
        run = functools.partial(_AllToAlls, *self._all_to_all, inboxes, sources)
        wait = self._communicators.start(self.reductions, run)
        return functools.partial(_then_sum, wait, outs, inboxes, self.size, scale)

    def all_reduce(self, tensor: Tensor, scale: float = 1.0) -> Wait:
        # NVSwitch can only add (NVLS), which is worth most to an all-reduce. So it never averages.
        wait = self._launch(self.reductions, dist.all_reduce, as_real(tensor), dist.ReduceOp.SUM)
        return wait if scale == 1 else functools.partial(_then_scale, wait, [tensor], scale)

    def all_to_all(self, out: Tensor, source: Tensor, out_sizes: list[int], source_sizes: list[int]) -> Wait:
        sizes = ([size * out.itemsize for size in each] for each in (out_sizes, source_sizes))
        return self._launch(self.gathers, dist.all_to_all_single, as_bytes(out), as_bytes(source), *sizes)

    def broadcast(self, tensor: Tensor, source: int = 0) -> None:
        self._launch(self.gathers, dist.broadcast, as_bytes(tensor), group_src=source)()


class _AllToAlls:
    """Starts one for each pair of tensors, on one group. It is waited for like one of torch's `Work`s."""

    def __init__(
        self, method: Callable[..., Any], options: Any, outs: Sequence[Tensor], sources: Sequence[Tensor]
    ) -> None:
        self._works = []
        for out, source in zip(outs, sources, strict=True):
            self._works.append(method(out, source, [], [], options))
        self.is_completed = self._works[-1].is_completed

    def wait(self) -> None:
        for work in self._works:
            work.wait()


def _then_scale(wait: Wait, outs: Sequence[Tensor], scale: float) -> None:
    wait()
    foreach_mul(outs, scale)


def _then_sum(
    wait: Wait, outs: Sequence[Tensor], inboxes: Sequence[Tensor], ranks: int, scale: float
) -> None:
    """Neighbours of one size are summed by one kernel."""
    wait()
    add, first = torch.mean if scale == 1 / ranks else torch.sum, 0
    while first < len(outs):
        out, width, count = outs[first], outs[first].numel(), 1
        for other in outs[first + 1 :]:
            is_next = (
                other.numel() == width and other.storage_offset() == out.storage_offset() + count * width
            )
            if not (is_next and other.untyped_storage() is out.untyped_storage()):
                break
            count += 1
        terms = inboxes[first].as_strided((count, ranks, width), (ranks * width, width, 1))
        add(terms, 1, dtype=out.dtype, out=out.as_strided((count, width), (width, 1)))
        first += count
    if scale not in (1, 1 / ranks):
        foreach_mul(outs, scale)
