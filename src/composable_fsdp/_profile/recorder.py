"""Notes what one rank's device is doing at each moment of the block."""

import contextlib
import itertools
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from .._runtime.runtime import Runtime
from .._runtime.schedule.spans import Span
from .._runtime.units.unit import Unit
from .._torch.autograd import in_backward
from .._transport.timing import Stamp, Stopwatch
from .._transport.traffic import Traffic
from .memory import MemoryWatch

KINDS = {
    "gather": "gathers",
    "wait for gather": "gathers",
    "read": "gathers",
    "reduce": "reductions",
    "wait for reduce": "reductions",
    "small gather": "sync_points",
    "sync point": "sync_points",
}
"""The spans that hold up the computation, and the row of the report that each goes to."""

_MOST_STAMPS = 4096
"""Beyond this many, events that the device has passed are turned into numbers."""
_OUTSIDE = Span("", "", 0)


class Segment(NamedTuple):
    """A stretch of time, and the innermost span that was open in it."""

    start: float
    end: float
    what: str
    message: int
    """Counted from 0 at the start of the block. Negative for a span that has none."""


@dataclass
class Log:
    """One rank's block. Times are in seconds since the ranks' common moment."""

    segments: list[Segment]
    """They follow each other without a gap."""
    messages: int
    steps: int
    step_starts: list[float]
    """When each forward began that followed an optimizer step."""
    forward_starts: list[float]
    synced_backwards: int
    sent: dict[str, int]
    memory: dict[str, Any]


class Recorder:
    """A tracer. It takes one stamp wherever a span opens or closes, and never waits for the device."""

    def __init__(
        self,
        runtime: Runtime,
        units: Sequence[Unit],
        device: torch.device,
        stopwatch: Stopwatch,
        began: Stamp,
        traffic: Traffic,
    ) -> None:
        self._runtime, self._stopwatch, self._began, self._traffic = runtime, stopwatch, began, traffic
        self._memory = MemoryWatch(runtime, units, device)
        self._first_message, self._first_pass = runtime.executor.messages + 1, runtime.backward.passes
        self._clock, self._counted = runtime.schedule.writes.steps, traffic.sent
        self._open = [_OUTSIDE]
        self._spans: list[Span] = []
        """The innermost span from each stamp on."""
        self._stamps: deque[Stamp] = deque()
        self._times: list[float] = []
        """For the stamps that have left `_stamps`."""
        self._forwards: list[int] = []
        self._steps: list[int] = []
        """Like `_forwards`, places in `_spans`."""
        self._sent = Counter[str]()
        self._memory.sample()
        self._mark()

    @contextlib.contextmanager
    def span(self, span: Span) -> Iterator[None]:
        if span.what == "forward" and len(self._open) == 1 and not in_backward():
            self._forwards.append(len(self._spans))
            self._look_for_step()
        sent = self._traffic.sent
        self._open.append(span)
        self._mark()
        try:
            yield
        finally:
            self._open.remove(span)
            self._mark()
            self._memory.after(span, has_sent=self._traffic.sent > sent)

    def _look_for_step(self) -> None:
        """Optimizers that step with no forward between them make one step."""
        if self._clock != self._runtime.schedule.writes.steps:
            self._clock = self._runtime.schedule.writes.steps
            self._steps.append(len(self._spans))

    def _mark(self) -> None:
        stamps, stopwatch = self._stamps, self._stopwatch
        stamps.append(stopwatch.stamp())
        if self._traffic.sent > self._counted:
            kind = KINDS.get(self._spans[-1].what)
            self._sent[kind if kind in ("gathers", "reductions") else "other"] += (
                self._traffic.sent - self._counted
            )
            self._counted = self._traffic.sent
        self._spans.append(self._open[-1])
        while len(stamps) > _MOST_STAMPS and stopwatch.has_passed(stamps[0]):
            self._times.append(stopwatch.seconds(self._began, stamps.popleft()))

    def finish(self) -> Log:
        """Waits for the device."""
        self._look_for_step()
        self._mark()
        self._memory.sample()
        self._times += [self._stopwatch.seconds(self._began, stamp) for stamp in self._stamps]
        self._stamps.clear()
        # A forward on a stream of the program's own may overtake the stream that the library works on.
        times = list(itertools.accumulate(self._times, max))
        return Log(
            segments=[
                Segment(start, end, span.what, span.message - self._first_message)
                for (start, end), span in zip(itertools.pairwise(times), self._spans, strict=False)
            ],
            messages=self._runtime.executor.messages + 1 - self._first_message,
            steps=len(self._steps),
            step_starts=[times[place] for place in self._steps if place < len(times) - 1],
            forward_starts=[times[place] for place in self._forwards],
            synced_backwards=self._runtime.backward.passes - self._first_pass,
            sent={kind: self._sent[kind] for kind in ("gathers", "reductions", "other")},
            memory=self._memory.result(),
        )
