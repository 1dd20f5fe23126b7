"""`memory`: measures what a step needs on this rank, and notices when it is about to need more.

Nothing is spent while it measures. What the cache then keeps can at most add to the measured peak, so a step
like the measured ones stays within the budget. A larger input, or more memory in use at a unit than that
leaves room for, makes the rank `is_short`. The cache then gives everything back, and the measuring starts
again.
"""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from ..._transport.memory import Gauge
from ..._transport.timing import Stamp, Stopwatch
from ..._tree import leaves
from .choice import Option, Use

_FIRST_STEPS = 2
"""The optimizer makes its state at the end of the first step, so only the second shows the peak."""
_FORWARDS_FOR_A_STEP = 8
"""This many forwards count as a step in a program that only evaluates, and so do as many updates by hand."""
_LEAST_WAIT = 0.1
"""A step that waits for its messages for this share of its time is held up by them."""
_MOST_WAITS = 4096


class Progress(NamedTuple):
    """Counts what the program has done."""

    steps: int
    """Of optimizers."""
    updates: int
    """Changes of the weights that followed a backward."""
    passes: int
    """Backward passes."""


class Measurement(NamedTuple):
    limit: int
    need: int
    waits: bool
    """Whether messages hold up the step. A device that can't tell time is taken to wait."""
    activations: dict[str, int]
    """For each recomputed module, the bytes that it would otherwise keep."""
    in_passes: int = 0
    between_steps: int = 0
    """The two peaks of which `need` is the higher: up to an optimizer's step, and from there to a forward."""
    inputs: Mapping[str, int] = {}
    """For each module that offloads its inputs, the bytes that it would otherwise keep."""

    @property
    def room(self) -> int:
        """In forward and backward. A job that needs more than the limit has none."""
        return self.limit - (self.in_passes if self.need <= self.limit else self.need)

    def options(self) -> Iterator[Option]:
        """What the modules of `checkpoint_module` could keep."""
        for use, sizes in ((Use.ACTIVATIONS, self.activations), (Use.INPUTS, self.inputs)):
            yield from (Option(use, name, size) for name, size in sizes.items())


def pooled(found: list[Measurement]) -> Measurement:
    """What all ranks can afford. A late rank makes the others wait, so the step waits only if all do."""
    recomputed = set.intersection(*(set(each.activations) for each in found))
    offloading = set[str]().union(*(each.inputs for each in found))
    tightest = min(found, key=lambda each: each.room)
    return tightest._replace(
        between_steps=tightest.limit - min(each.limit - each.between_steps for each in found),
        waits=all(each.waits for each in found),
        activations=_largest(recomputed, [each.activations for each in found]),
        inputs=_largest(offloading, [each.inputs for each in found]),
    )


def _largest(names: set[str], sizes: list[Mapping[str, int]]) -> dict[str, int]:
    in_order = sorted(names, key=lambda name: (len(name), name))
    return {name: max(each.get(name, 0) for each in sizes) for name in in_order}


class FreeMemory:
    """For `weight_cache="auto"`: what the device has left once the first steps have shown their peak."""

    def __init__(self, read: Callable[[], int], progress: Callable[[], Progress]) -> None:
        self._read, self._progress, self._at_set_up = read, progress, progress()
        self._iterations = 0

    def measure(self) -> int | None:
        """Call it as each iteration opens. It gives None while it is too early to tell."""
        now, first = self._progress(), self._at_set_up
        has_trained = min(now.steps - first.steps, now.passes - first.passes) >= _FIRST_STEPS
        has_evaluated = now.passes == first.passes and self._iterations >= _FORWARDS_FOR_A_STEP
        self._iterations += 1
        return self._read() if has_trained or has_evaluated else None


class Budget:
    """One rank's measurements, from a set-up to the next. While it measures it is one of the `tracers`."""

    def __init__(
        self,
        memory: float,
        instruments: Callable[[], tuple[Gauge, Stopwatch | None]],
        progress: Callable[[], Progress],
        tracers: list[Any],
    ) -> None:
        self.is_measuring, self.is_short = True, False
        self.spent: int | None = None
        """None while the cache keeps nothing."""
        self._memory, self._instruments = memory, instruments
        self._progress, self._tracers = progress, tracers
        self._gauge: Gauge | None = None
        self._stopwatch: Stopwatch | None = None
        self._limit = self._need = self._between_steps = 0
        self._is_between_steps = False
        self._levels: dict[str, int] = {}
        """The most memory in use as each unit was entered."""
        self._inputs: dict[tuple[str, bool], tuple[int, int]] = {}
        """The most elements and the longest dimension that each outermost unit was given."""
        self._activations: dict[str, int] = {}
        self._unrecomputed = Counter[str]()
        self._offloaded, self._most_offloaded = Counter[str](), Counter[str]()
        """The bytes of each module's inputs that have left: since the last backward, and at most."""
        self._at_set_up = self._since = progress()
        self._forwards = 0
        """Without gradients, since the last forward with them or the last larger input."""
        self._waits: list[tuple[Stamp, Stamp]] = []

    def measure_again(self) -> None:
        """All that was spent has been given back."""
        if not self.is_measuring:
            self.is_measuring, self.is_short, self.spent = True, False, None
            self._start()

    def _start(self) -> None:
        assert self._gauge is not None
        self._gauge.restart()
        self._since, self._forwards, self._waits = self._progress(), 0, []
        self._is_between_steps = False
        self._tracers.append(self)

    def stop(self) -> None:
        if self in self._tracers:
            self._tracers.remove(self)

    # What a forward reports

    def forward_starts(self, unit: str, inputs: Any, *, recorded: bool) -> None:
        """For an outermost unit, before `unit_starts`."""
        if self._gauge is None:
            self._gauge, self._stopwatch = self._instruments()
            self._limit = self._gauge.limit(self._memory)
            self._start()
        if self.is_measuring and self._is_between_steps:
            self._read_peak()
            self._gauge.restart()
        self._is_between_steps = False
        tensors = [leaf for leaf in leaves(inputs) if isinstance(leaf, Tensor) and not leaf.is_nested]
        numel = sum(map(Tensor.numel, tensors))
        longest = max((length for tensor in tensors for length in tensor.shape), default=0)
        known = self._inputs.get((unit, recorded), (-1, -1))
        self._forwards = 0 if recorded else self._forwards + 1
        if numel > known[0] or longest > known[1]:
            self._inputs[unit, recorded] = max(numel, known[0]), max(longest, known[1])
            self._since, self._forwards = self._progress(), 0
            self.is_short |= self.spent is not None
        elif self.spent is not None:
            self._expect(self._gauge.peak())

    def unit_starts(self, unit: str) -> None:
        if self._gauge is None:
            return
        if self.is_measuring:
            self._levels[unit] = max(self._levels.get(unit, 0), self._gauge.used())
        elif self.spent is not None and unit in self._levels and not self.is_short:
            still_to_come = self._need - self._levels[unit]
            self._expect(self._gauge.used() + still_to_come)

    def _expect(self, peak: int) -> None:
        """A peak above the limit raises the need, so that the next choice is smaller than this one."""
        if peak > self._limit:
            self.is_short, self._need = True, max(self._need, peak - (self.spent or 0))

    def step_starts(self) -> None:
        """An optimizer's temporaries come when most of what was kept has gone, so their peak counts apart."""
        if self.is_measuring and self._gauge and not self._is_between_steps:
            self._read_peak()
            self._gauge.restart()
            self._is_between_steps = True

    def pause(self) -> None:
        """Until `resume` the device serves something else, whose peak says nothing about a step."""
        if self.is_measuring and self._gauge:
            self._read_peak()

    def resume(self) -> None:
        if self._gauge:
            self._gauge.restart()

    def _read_peak(self) -> None:
        assert self._gauge is not None
        if self._is_between_steps:
            self._between_steps = max(self._between_steps, self._gauge.peak())
        else:
            self._need = max(self._need, self._gauge.peak())

    def will_recompute(self, module: str, size: float) -> None:
        """A forward of `module` has dropped `size` bytes. Infinity says that it must always be recomputed."""
        self._unrecomputed[module] += 1
        size = min(size * self._unrecomputed[module], 2**62)
        self._activations[module] = max(self._activations.get(module, 0), int(size))

    def has_offloaded(self, module: str, size: int) -> None:
        if self.is_measuring:
            self._offloaded[module] += size
            self._most_offloaded[module] = max(self._most_offloaded[module], self._offloaded[module])

    def backward_has_ended(self) -> None:
        self._unrecomputed.clear()
        self._offloaded.clear()

    @contextlib.contextmanager
    def span(self, span: tuple[str, str, int]) -> Iterator[None]:
        """Reads the peak often, since the program may reset it. The first step is slow for other reasons."""
        assert self._gauge is not None
        is_timed = span[0].startswith("wait") and self._progress().steps > self._at_set_up.steps
        watch = self._stopwatch if is_timed and len(self._waits) < _MOST_WAITS else None
        start = watch.stamp() if watch else None
        yield
        if watch and start is not None:
            self._waits.append((start, watch.stamp()))
        if self.is_measuring:
            self._read_peak()

    # What the cache asks

    def is_ready(self) -> bool:
        """Whether a whole step has been measured with the largest input so far."""
        now, first, since = self._progress(), self._at_set_up, self._since
        if self._gauge is None:
            return False
        has_evaluated = self._forwards >= _FORWARDS_FOR_A_STEP
        if now.passes == first.passes:
            return has_evaluated
        if now.steps == first.steps:
            return now.updates >= since.updates + _FORWARDS_FOR_A_STEP
        has_trained = now.steps > since.steps and now.passes > since.passes
        return now.steps >= first.steps + _FIRST_STEPS and (has_trained or has_evaluated)

    def finish(self) -> Measurement:
        self._read_peak()
        self.stop()
        self.is_measuring, peaks = False, (self._need, self._between_steps)
        inputs = dict(self._most_offloaded)
        return Measurement(self._limit, max(peaks), self._has_waited(), self._activations, *peaks, inputs)

    def _has_waited(self) -> bool:
        if not (watch := self._stopwatch) or not self._waits:
            return True
        waited = sum(watch.seconds(start, end) for start, end in self._waits)
        return waited >= _LEAST_WAIT * watch.seconds(self._waits[0][0], self._waits[-1][1])
