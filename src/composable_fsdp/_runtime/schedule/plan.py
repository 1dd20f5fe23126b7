"""Guesses the next iteration's ops from the earlier ones, and turns them into an order of messages.

Small messages are merged, and gathers are moved ahead. Nothing here communicates: all ranks record the same
traces, and so make the same plans.
"""

import bisect
import difflib
import functools
import itertools
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import TypeVar, cast

from .ops import FIRST_LEVEL, FORWARD_END, AllGather, Op, Read, Reduce, SmallGather, Trace


@dataclass(frozen=True)
class Cost:
    """The size of a gather or a reduction, and its limits. Only ops of one `lane` can share a message."""

    lane: Hashable
    subject: int
    size: int
    message_size: int
    ahead: int = 0
    """How many messages are gathered ahead of this one's use."""
    grown_size: int = 0
    """What `message_size` grows to in the middle of a forward or a backward."""
    unit: Hashable = None
    unit_size: int = 0
    """Neighbours of one `unit` share a message up to this size, even if they are not small."""
    has_levels: bool = False
    """Whether it is a gather whose first level starts one message further ahead."""
    weights: int = 0
    """The bytes of all weights of its `unit`. That is more than `size` if some are cached, or frozen."""


class MessagePlan:
    """The messages of one iteration. All ranks send them in this order, whichever of the ops each needs.

    A `wary` plan is for ranks that have lately needed different ops. It has a sync point after each forward.
    """

    def __init__(
        self, ops: Trace, cost_of: Callable[[AllGather | Reduce], Cost], *, wary: bool = False, parts: int
    ) -> None:
        """Small neighbours travel together up to one of `parts` of the model, so it is never all gathered."""
        self.ops, self._parts = ops, parts
        self.sync_points = [index for index, op in enumerate(ops) if wary and op == FORWARD_END]
        """Where all ranks wait for each other, and may ask for what the plan lacks."""
        self.direct: list[Op | None] = [*ops, None]
        """For each position, the op that can be done there with no sync point first."""
        for index in self.sync_points:
            self.direct[index] = None
        self.messages: list[list[int]] = []
        self.message_ops: list[tuple[Op, ...]] = []
        self.due: list[int] = []
        """How many messages have been sent once each op is reached."""
        self.deferred: dict[int, int] = {}
        """For the end of each forward: how many messages may have been sent once its backward has begun.

        Until then nothing is gathered for that backward, since the loss often takes the most memory of all.
        """
        self._positions: defaultdict[Op, list[int]] = defaultdict(list)
        for index, op in enumerate(ops):
            self._positions[op].append(index)
        costs = {index: cost_of(op) for index, op in enumerate(ops) if isinstance(op, AllGather | Reduce)}
        starts = [0, *(index + 1 for index in self.sync_points)]
        for start, stop in zip(starts, [*starts[1:], len(ops)], strict=True):
            self._arrange(range(start, stop), costs)

    def find(self, op: Op, start: int) -> int | None:
        positions = self._positions.get(op, ())
        at = bisect.bisect_left(positions, start)
        return positions[at] if at < len(positions) else None

    def next_sync_point(self, start: int) -> int:
        at = bisect.bisect_left(self.sync_points, start)
        return self.sync_points[at] if at < len(self.sync_points) else len(self.ops)

    def gathered_before(self, sync_point: int) -> set[int]:
        """The routes that are gathered between `sync_point` and the one before it."""
        at = bisect.bisect_left(self.sync_points, sync_point)
        ops = self.ops[self.sync_points[at - 1] if at else 0 : sync_point]
        return {op.route for op in ops if isinstance(op, AllGather)}

    def _arrange(self, stretch: range, costs: dict[int, Cost]) -> None:
        ends = [index for index in stretch if self.ops[index] == FORWARD_END]
        passes = [range(*pair) for pair in itertools.pairwise([stretch.start, *ends, stretch.stop])]
        gathers, reductions = (
            _group(
                ([i for i in each if isinstance(self.ops[i], kind)] for each in passes), costs, self._parts
            )
            for kind in (AllGather, Reduce)
        )
        gather_of = {index: number for number, message in enumerate(gathers) for index in message}
        completes = {message[-1]: message for message in reductions}
        waiting, wanted = deque(gathers), 0  # `wanted` is how many gathers should have been sent by now.
        for index in stretch:
            if index in gather_of:
                wanted = max(wanted, gather_of[index] + 1 + costs[index].ahead)
                sent = len(gathers) - len(waiting)
                self._add_gathers(waiting, wanted - sent, index, costs)
            elif index in completes:
                self._add(completes[index])
            elif isinstance(self.ops[index], Read | SmallGather):
                self._add([index])
            self.due.append(len(self.messages))
            if self.ops[index] == FORWARD_END:
                sent = len(gathers) - len(waiting)
                self._add_gathers(waiting, wanted - sent, index + 1, costs)
                if len(self.messages) > self.due[-1]:
                    self.deferred[index] = len(self.messages)

    def _add(self, message: list[int]) -> None:
        self.messages.append(message)
        self.message_ops.append(tuple(self.ops[index] for index in message))

    def _add_gathers(self, waiting: deque[list[int]], count: int, now: int, costs: dict[int, Cost]) -> None:
        """Add up to `count` gathers at position `now`, and then the first level of the next."""
        added = False
        for _ in range(min(count, len(waiting))):
            first = cast(AllGather, self.ops[waiting[0][0]])
            if first.purpose == "backward" and FORWARD_END in self.ops[now : waiting[0][0]]:
                return
            self._add(waiting.popleft())
            added = True
        if (
            added
            and waiting
            and costs[waiting[0][0]].has_levels
            and FORWARD_END not in self.ops[now : waiting[0][0]]
        ):
            routes = (cast(AllGather, self.ops[index]).route for index in waiting[0])
            self.messages.append([])
            self.message_ops.append(tuple(AllGather(route, FIRST_LEVEL) for route in routes))


def _group(passes: Iterable[list[int]], costs: dict[int, Cost], parts: int) -> list[list[int]]:
    """Each pass is the gathers of one forward or backward, or the reductions of one backward."""
    rooms = {index: room for indices in passes for index, room in _rooms(indices, costs)}
    sizes = {costs[index].subject: costs[index].size for index in rooms}
    weights = {costs[index].unit: costs[index].weights for index in rooms}
    total = max(sum(sizes.values()), sum(weights.values()))
    messages: list[list[int]] = []
    room, filled, lane, subjects = 0, 0, None, set[int]()
    for index in rooms:
        cost = costs[index]
        same_unit = bool(messages) and costs[messages[-1][0]].unit == cost.unit
        fits = filled + cost.size <= (max(room, cost.unit_size) if same_unit else room)
        if not messages or cost.lane != lane or not fits or cost.subject in subjects:
            room, filled, lane, subjects = min(rooms[index], total // parts), 0, cost.lane, set()
            messages.append([])
        messages[-1].append(index)
        subjects.add(cost.subject)
        filled += cost.size
    return messages


def _rooms(indices: list[int], costs: dict[int, Cost]) -> Iterator[tuple[int, int]]:
    """For each op of a pass, the size of a message that starts with it.

    Fewer messages spare the host. But at either end of a pass nothing hides a message, and memory peaks. So
    one is no larger than all that comes before it, or all that comes after.
    """
    before, rest = 0, sum(costs[index].size for index in indices)
    for index in indices:
        cost = costs[index]
        yield index, max(cost.message_size, min(before, rest // 2, cost.grown_size))
        before, rest = before + cost.size, rest - cost.size


K = TypeVar("K")
V = TypeVar("V")

_REMEMBERED = 64
_MOST_REPEATS = 64
_RECENT = 8


def merge(traces: Iterable[Trace]) -> Trace:
    """A short trace that holds each of `traces` in order."""
    return functools.reduce(_merge_two, dict.fromkeys(traces), ())


def _merge_two(first: Trace, second: Trace) -> Trace:
    rest = iter(first)
    if all(op in rest for op in second):
        return first
    merged: list[Op] = []
    for tag, a, b, c, d in difflib.SequenceMatcher(None, first, second, autojunk=False).get_opcodes():
        merged += first[a:b] if tag == "equal" else first[a:b] + second[c:d]
    return tuple(merged)


def remember(table: dict[K, V], key: K, value: V) -> V:
    """Store an entry, and forget the one that was stored longest ago if there are too many."""
    table.pop(key, None)
    table[key] = value
    if len(table) > _REMEMBERED:
        del table[next(iter(table))]
    return value


@dataclass
class _Guess:
    trace: Trace
    repeats: int = 0
    required: int = 2


@dataclass
class _Cover:
    """For steps that vary: a trace that contains all recent traces that open with the same op."""

    trace: Trace = ()
    recent: deque[Trace] = field(default_factory=lambda: deque(maxlen=_RECENT))
    age: int = 0

    def add(self, trace: Trace) -> None:
        self.recent.append(trace)
        self.age += 1
        self.trace = merge(self.recent if self.age % _RECENT == 0 else (self.trace, trace))


class Forecast:
    """Owns the recent traces, and which has followed which.

    A trace that has repeated is certain, and the ranks follow it without asking each other. A wrong forecast
    wastes the messages of one iteration, so each one raises the number of repeats that is required.
    """

    def __init__(self) -> None:
        self._situation: tuple[Trace, bool, int] = ((), False, 0)
        """The last trace that had ops, whether it ended a step, and how many empty iterations came since."""
        self._guesses: dict[tuple[Trace, bool, int], _Guess] = {}
        self._covers: dict[Op, _Cover] = {}

    def certain(self) -> Trace | None:
        """The next trace, if it is sure enough to be followed without asking the other ranks."""
        guess = self._guesses.get(self._situation)
        return guess.trace if guess and guess.repeats >= guess.required else None

    def opening_with(self, op: Op) -> Trace | None:
        guess, cover = self._guesses.get(self._situation), self._covers.get(op)
        if guess and guess.repeats >= 2 and guess.trace[:1] == (op,):
            return guess.trace
        return cover.trace if cover else None

    def record(self, trace: Trace, opening: Op | None, *, ends_step: bool = False) -> None:
        """With a cache, the iteration after one that `ends_step` differs from the other micro-batches'."""
        guess = self._guesses.get(self._situation)
        if guess and guess.trace != trace:
            if guess.repeats >= guess.required:
                guess.required = min(4 * guess.required, _MOST_REPEATS)
            guess.trace, guess.repeats = trace or guess.trace, 0
        if not trace:
            self._situation = *self._situation[:2], self._situation[2] + 1
            return
        remember(self._guesses, self._situation, guess or _Guess(trace)).repeats += 1
        opening = opening or trace[0]
        remember(self._covers, opening, self._covers.get(opening) or _Cover()).add(trace)
        self._situation = trace, ends_step, 0
