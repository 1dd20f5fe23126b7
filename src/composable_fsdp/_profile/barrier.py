"""Brings the ranks together at the edges of the block, and gives their clocks a moment in common."""

import time
from typing import NamedTuple

from .._runtime.runtime import Runtime
from .._transport.control import ControlPlane
from .._transport.timing import Stamp, Stopwatch

PATIENCE = 10.0
"""Seconds until a rank suspects that the others are not late, but need it for their messages."""
_ROUNDS = 5


def wait_for_ranks(runtime: Runtime, doing: str) -> None:
    """Return once all ranks are here, so that the control plane is free.

    A sync point would do, but one that the schedule has not forecast wastes a step's messages, and changes
    those of the steps that are to be measured. So the ranks meet in the store. A rank that waits there takes
    part in nothing, so if the others stay away, all go to a sync point after all. It serves the ranks that
    are still running the model, and names those that do something else.
    """
    comm = runtime.comm
    if comm.simulated:
        return
    store = comm._store(f"{doing} after {runtime.executor.messages}", comm.ranks)
    if store.add("arrived", 1) == comm.size:
        store.compare_set("outcome", "", "met")
    start = time.monotonic()
    while not store.check(["outcome"]):
        waited = time.monotonic() - start
        if waited > PATIENCE:
            store.compare_set("outcome", "", "gave up")
        time.sleep(min(0.001 + waited / 10, 0.1))
    if store.get("outcome") != b"met":
        runtime.sync_ranks(doing)
    comm.watchdog.doing = doing


class Moment(NamedTuple):
    stamp: Stamp
    error: float
    """The ranks' stamps are at most this many seconds apart."""


def common_moment(control: ControlPlane, stopwatch: Stopwatch) -> Moment:
    """Collective, for a device that is idle. Hosts need not agree on the time of day.

    No rank leaves a barrier before the last has entered it. So the stamps behind a barrier are no further
    apart than the longest that any rank spent in it, and the quickest of a few barriers is taken.
    """
    stamps, durations = [], []
    for _ in range(_ROUNDS):
        start = time.perf_counter()
        control.bitwise_or(b"\0")
        stamps.append(stopwatch.stamp())
        durations.append(time.perf_counter() - start)
    errors = list(map(max, zip(*control.exchange(durations), strict=True)))
    return Moment(stamps[errors.index(min(errors))], min(errors))
