"""Tells waiting for a late rank from waiting for a transfer.

A message can't travel before the last of its ranks has started it. So the part of a wait that lies before
that moment is that rank's lateness, and only the rest is the message's own time. All ranks number their
messages alike, so nothing has to be sent during the steps. Times are on a scale that all ranks share.
"""

import bisect
import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from .._transport.control import ControlPlane
from .recorder import Segment

_NEVER = -1.0
_CHUNK = 512
"""How many messages' times are exchanged at once, so that a long block on many ranks needs little memory."""
_SHARED_DELAYS = 200
"""How many of its longest delays a rank tells the others."""


class Arrival(NamedTuple):
    time: float
    rank: int


class Delay(NamedTuple):
    """A stretch in which a rank waited for `rank` to arrive."""

    start: float
    end: float
    rank: int


Needs = Mapping[str, Sequence[Sequence[Arrival]]]
"""For each kind of span, what it may have to wait for: lists with the last arrival for each message."""


def first_times(segments: Sequence[Segment], count: int, what: str | None = None) -> list[float]:
    """When this rank launched each message, or first did `what` for it.

    It has no time for the messages that it took part in after its block.
    """
    times = [_NEVER] * count
    for segment in reversed(segments):
        if segment.message >= 0 and what in (None, segment.what):
            times[segment.message] = segment.start
    return times


def replica_sum_times(segments: Sequence[Segment], count: int) -> list[float]:
    """A CPU starts a sum across the replicas when it launches the next reduction, or waits for this one."""
    times, launched = first_times(segments, count, "wait for reduce"), -1
    for start, _, what, message in segments:
        if what == "reduce" and message > launched:
            if launched >= 0:
                times[launched] = min(times[launched], start)
            launched = message
    return times


def last_arrivals(
    control: ControlPlane, times: list[float], groups: Sequence[Collection[int]]
) -> list[list[Arrival]]:
    """Collective. For each group and message, the last of the group to start it or any message before it."""
    found: list[list[Arrival]] = [[] for _ in groups]
    for start in range(0, len(times), _CHUNK):
        rows = control.exchange([round(time, 9) for time in times[start : start + _CHUNK]])
        for column in zip(*rows, strict=True):
            for group, arrivals in zip(groups, found, strict=True):
                last = max(group, key=column.__getitem__, default=None)
                arrivals.append(Arrival(_NEVER, -1) if last is None else Arrival(column[last], last))
    return [list(itertools.accumulate(arrivals, max)) for arrivals in found]


def delay_in(segment: Segment, needs: Needs, error: float) -> Delay | None:
    """The first part of `segment`, if a rank was late for it. The ranks' clocks differ by up to `error`."""
    if segment.message < 0:
        return None
    candidates = []
    for arrivals in needs.get(segment.what, ()):
        # A rank that came after the end was not waited for, except at a sync point, which its host may reach
        # before its device. In shared memory a launch may also wait for a slot that an earlier message holds.
        end = math.inf if segment.what == "sync point" else segment.end + error
        if place := bisect.bisect_right(arrivals, Arrival(end, 0), hi=segment.message + 1):
            candidates.append(arrivals[place - 1])
    last = max(candidates, default=Arrival(_NEVER, -1))
    end_of_delay = min(last.time, segment.end)
    return Delay(segment.start, end_of_delay, last.rank) if end_of_delay > segment.start else None


def share_delays(control: ControlPlane, delays: Sequence[Delay]) -> dict[int, list[Delay]]:
    """Collective. Each rank's longest delays, in order."""
    longest = sorted(delays, key=lambda delay: delay.start - delay.end)[:_SHARED_DELAYS]
    said = control.exchange(sorted(longest))
    return {rank: list(itertools.starmap(Delay, theirs)) for rank, theirs in enumerate(said)}


def first_causes(delay: Delay, delays: Mapping[int, Sequence[Delay]], waiting: set[int]) -> Iterator[Delay]:
    """Pass the blame on for as long as the late rank was itself waiting, as on a hybrid mesh.

    `waiting` are the ranks that wait through this chain. Only the clocks' error can lead back to them.
    """
    start, theirs = delay.start, delays[delay.rank]
    for other in theirs[bisect.bisect_right(theirs, start, key=lambda other: other.end) :]:
        if other.start >= delay.end:
            break
        if other.rank not in waiting:
            if other.start > start:
                yield Delay(start, other.start, delay.rank)
            shared = Delay(max(start, other.start), min(other.end, delay.end), other.rank)
            yield from first_causes(shared, delays, waiting | {delay.rank})
            start = shared.end
    if start < delay.end:
        yield Delay(start, delay.end, delay.rank)
