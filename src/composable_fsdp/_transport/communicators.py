"""The process groups that carry a network's collectives on accelerators, and NCCL's rules for them.

Note [Several communicators]: two collectives that start in different orders on two devices can deadlock.
All ranks launch ours in one order, and from version 2.26 NCCL keeps that order on the device if
`NCCL_LAUNCH_ORDER_IMPLICIT` is set. Gathers and reductions then get a communicator each, and overlap.
Otherwise they share one, and a collective on another group's communicator waits for the one before it. If the
model has collectives of its own, ours then also take turns with the computation, which waits for those.
"""

import contextlib
import datetime
import os
import socket
import threading
import time
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from .._errors import ShardingError
from .._torch.groups import (
    all_gather_single,
    is_nccl,
    nccl_has_started,
    nccl_version,
    private_group,
    reduce_scatter_single,
)
from .base import Tuning
from .streams import DeviceStreams, Streams, Wait, on_stream, streams_of
from .watchdog import Watchdog

VARIABLE = "COMPOSABLE_FSDP_COMMUNICATORS"
_ORDER = "NCCL_LAUNCH_ORDER_IMPLICIT"
POSED_HOST = "-shared-by-rank-"
"""Part of the host name that `pose_as_host` gives NCCL."""


def communicator_choice() -> str:
    choice = os.environ.get(VARIABLE, "").strip().lower() or "auto"
    if choice not in ("auto", "1", "2"):
        raise ShardingError(f"{VARIABLE} is {os.environ[VARIABLE]!r}. Set it to one of auto, 1, 2.")
    return choice


def ask_for_launch_order() -> None:
    """NCCL reads the variable only once, so call this as early as possible.

    ROCm's RCCL reports a version that would have it, and some releases crash on it.
    """
    if communicator_choice() != "1" and not torch.version.hip and not nccl_has_started():
        os.environ.setdefault(_ORDER, "1")


def pose_as_host(rank: int, *, loopback: bool) -> None:
    """NCCL refuses two ranks on one GPU of one host. Ranks that seem to be on different hosts use sockets.

    `loopback` says that all ranks are really on this host.
    """
    os.environ["NCCL_HOSTID"] = f"{socket.gethostname()}{POSED_HOST}{rank}"
    if loopback:
        os.environ.update(NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")


def may_overlap(backend: str) -> bool:
    """Whether collectives of different communicators may be in flight together."""
    ask_for_launch_order()
    if (choice := communicator_choice()) != "auto":
        return choice == "2"
    return os.environ.get(_ORDER) == "1" and (not is_nccl(backend) or nccl_version() >= (2, 26))


def backend_for(group: dist.ProcessGroup | None, device: torch.device) -> str | None:
    """The name of what serves `device` in `group`. The group's own name may be a list, or `undefined`."""
    return dict(pair.split(":") for pair in dist.get_backend_config(group).split(",")).get(device.type)


class Communicator:
    """One process group on one device, and the collectives that are in flight on it."""

    def __init__(self, group: dist.ProcessGroup, backend: str | None, device: torch.device) -> None:
        self.group, self.backend, self.streams = group, backend, streams_of(device)
        self.unwaited: dict[int, Any] = {}
        """torch's `Work`s by the number of their launch. One may hold its tensors, so its wait drops it."""
        self.waited: torch.Event | None = None
        """Recorded behind the latest launch that has been waited for, and so behind all before it."""
        self._last_waited = 0

    def wait(self, number: int) -> None:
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
"""For each device, the one that launched last. Models on different sets of ranks must take turns too."""


class Communicators:
    """Opens a network's communicators, launches all collectives on them, and aborts them.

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
        self, ranks: Sequence[int], like: dist.ProcessGroup | None, device: torch.device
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
        self._warm_up(communicator, device)
        return communicator

    def _warm_up(self, communicator: Communicator, device: torch.device) -> None:
        """NCCL connects, and takes its memory, when it first uses an algorithm, which it chooses by the
        collective and its size. The first reduction comes when the device is fullest, and NCCL can't have
        what torch's allocator has cached.
        """
        size = communicator.group.size()
        for numel in (1, max(Tuning.of(device.type).message_bytes // (4 * size), 1)):
            whole = torch.zeros(size * numel, dtype=torch.float32, device=device)
            part = whole.new_zeros(numel)
            self.launch(communicator, all_gather_single, whole, part)()
            self.launch(communicator, reduce_scatter_single, part, whole)()
            self.launch(communicator, dist.all_reduce, whole)()
            self.launch(communicator, dist.broadcast, part, group_src=0)()

    def expect_others(self) -> None:
        """Say that the model runs collectives of its own. See Note [Several communicators]."""
        if self.overlap is False and not self._takes_turns:
            self._takes_turns = True
            if communicator_choice() == "auto":
                remedy = f" Export {_ORDER}=1 before the program starts, with NCCL 2.26 or later."
                warnings.warn(
                    "NCCL does not keep the order of its launches, so the library's collectives could "
                    "deadlock with the model's own, and will not overlap with its computation."
                    + ("" if torch.version.hip else remedy),
                    stacklevel=2,
                )

    def launch(
        self, communicator: Communicator, collective: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Wait:
        """Start a collective behind the current stream's work. Its tensors are held until the wait."""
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
                work = collective(*args, **kwargs, group=communicator.group, async_op=True)
            else:
                with streams.aside("order"):
                    before.precede_current_stream()
                    work = collective(*args, **kwargs, group=communicator.group, async_op=True)
            if home is not None:
                with on_stream(home):
                    work.wait()
        communicator.unwaited[number] = work

        def wait(_held: Any = args) -> None:
            with self._watchdog:
                communicator.wait(number)

        return wait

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
        """All at once: an abort waits for the device, where another communicator's kernel may be stuck."""
        opened, self._opened = self._opened, []
        threads = [threading.Thread(target=each.group.abort, daemon=True) for each in opened]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join(10)
