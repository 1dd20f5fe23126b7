"""A recorded order of operations, turned into an order of messages. Pure.

Glossary:
    op       one thing that a rank's program needs from the others, such as a unit's gather
    trace    the ops of one segment, which is the stretch between two closing meetings: as a rule, a step
    plan     a trace with its ops grouped into messages, and the gathers moved ahead
    serve    take part in an op that only other ranks need
"""

import bisect
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

Op = tuple[Any, ...]
"""A kind and its arguments, all JSON scalars, and equal on all ranks that mean the same."""
Trace = tuple[Op, ...]

GATHER, READ, REDUCE, STACK = "gather", "read", "reduce", "stack"
MARK: Op = ("mark",)
"""The end of an outermost forward, where a rank catches up on what it skipped."""
SERVABLE = (GATHER, READ, REDUCE)

_SHARE_OF_MODEL = 8
"""Small neighbours travel together up to this fraction of the model, so that it is never all gathered."""


@dataclass(frozen=True)
class Cost:
    """What a gather or a reduction weighs. Only ops of one `lane` can share a message."""

    lane: Hashable
    subject: int
    size: int
    message_size: int
    ahead: int = 0
    """How many messages are gathered ahead of this one's use."""


class Plan:
    """All ranks send `messages` in this order, whichever of the ops each needs."""

    def __init__(self, ops: Trace, cost_of: Callable[[Op], Cost], *, wary: bool = False) -> None:
        self.ops = ops
        self.meetings = [index for index, op in enumerate(ops) if wary and op == MARK]
        """Where all ranks wait for each other, and may ask for what the plan lacks."""
        self.messages: list[list[int]] = []
        self.due: list[int] = []
        """How many messages have been sent once each op is reached."""
        self._positions: defaultdict[Op, list[int]] = defaultdict(list)
        for index, op in enumerate(ops):
            self._positions[op].append(index)
        costs = {index: cost_of(op) for index, op in enumerate(ops) if op[0] in (GATHER, REDUCE)}
        starts = [0, *(index + 1 for index in self.meetings)]
        for start, stop in zip(starts, [*starts[1:], len(ops)], strict=True):
            self._arrange(range(start, stop), costs)

    def find(self, op: Op, start: int) -> int | None:
        positions = self._positions.get(op, ())
        at = bisect.bisect_left(positions, start)
        return positions[at] if at < len(positions) else None

    def next_meeting(self, start: int) -> int:
        at = bisect.bisect_left(self.meetings, start)
        return self.meetings[at] if at < len(self.meetings) else len(self.ops)

    def gathered_before(self, meeting: int) -> set[int]:
        """What is gathered between a meeting and the one before it."""
        at = bisect.bisect_left(self.meetings, meeting)
        return {op[1] for op in self.ops[self.meetings[at - 1] if at else 0 : meeting] if op[0] == GATHER}

    def _arrange(self, stretch: range, costs: dict[int, Cost]) -> None:
        gathers, reductions = (
            _group([index for index in stretch if self.ops[index][0] == kind], costs)
            for kind in (GATHER, REDUCE)
        )
        gather_of = {index: number for number, message in enumerate(gathers) for index in message}
        completes = {message[-1]: message for message in reductions}
        sent = 0
        for index in stretch:
            if index in gather_of:
                wanted = max(sent, gather_of[index] + 1 + costs[index].ahead)
                self.messages += gathers[sent:wanted]
                sent = wanted
            elif index in completes:
                self.messages.append(completes[index])
            elif self.ops[index][0] in (READ, STACK):
                self.messages.append([index])
            self.due.append(len(self.messages))


def _group(indices: Sequence[int], costs: dict[int, Cost]) -> list[list[int]]:
    total = sum({costs[index].subject: costs[index].size for index in indices}.values())
    messages: list[list[int]] = []
    room, lane, subjects = 0, None, set[int]()
    for index in indices:
        cost = costs[index]
        if not messages or cost.lane != lane or cost.size > room or cost.subject in subjects:
            room, lane, subjects = min(cost.message_size, total // _SHARE_OF_MODEL), cost.lane, set()
            messages.append([])
        messages[-1].append(index)
        subjects.add(cost.subject)
        room -= cost.size
    return messages
