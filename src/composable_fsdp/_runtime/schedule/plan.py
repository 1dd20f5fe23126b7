"""Turns a recorded order of ops into an order of messages, with small ones merged and gathers moved ahead.

Nothing here communicates: equal traces give equal plans on all ranks.
"""

import bisect
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

from .ops import FORWARD_END, AllGather, Op, Read, Reduce, SmallGather, Trace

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
    unit: Hashable = None
    unit_size: int = 0
    """Neighbours of one `unit` share a message up to this size, even if they are not small."""


class MessagePlan:
    """The messages of one segment. All ranks send them in this order, whichever of the ops each needs.

    A `wary` plan is for ranks that have lately needed different ops. It has a meeting after each forward.
    """

    def __init__(
        self, ops: Trace, cost_of: Callable[[AllGather | Reduce], Cost], *, wary: bool = False
    ) -> None:
        self.ops = ops
        self.meetings = [index for index, op in enumerate(ops) if wary and op == FORWARD_END]
        """Where all ranks wait for each other, and may ask for what the plan lacks."""
        self.messages: list[list[int]] = []
        self.due: list[int] = []
        """How many messages have been sent once each op is reached."""
        self._positions: defaultdict[Op, list[int]] = defaultdict(list)
        for index, op in enumerate(ops):
            self._positions[op].append(index)
        costs = {index: cost_of(op) for index, op in enumerate(ops) if isinstance(op, AllGather | Reduce)}
        starts = [0, *(index + 1 for index in self.meetings)]
        for start, stop in zip(starts, [*starts[1:], len(ops)], strict=True):
            self._arrange(range(start, stop), costs)
        self.message_ops = [tuple(ops[index] for index in message) for message in self.messages]

    def find(self, op: Op, start: int) -> int | None:
        positions = self._positions.get(op, ())
        at = bisect.bisect_left(positions, start)
        return positions[at] if at < len(positions) else None

    def next_meeting(self, start: int) -> int:
        at = bisect.bisect_left(self.meetings, start)
        return self.meetings[at] if at < len(self.meetings) else len(self.ops)

    def gathered_before(self, meeting: int) -> set[int]:
        """The routes that are gathered between `meeting` and the one before it."""
        at = bisect.bisect_left(self.meetings, meeting)
        ops = self.ops[self.meetings[at - 1] if at else 0 : meeting]
        return {op.route for op in ops if isinstance(op, AllGather)}

    def _arrange(self, stretch: range, costs: dict[int, Cost]) -> None:
        gathers, reductions = (
            _group([index for index in stretch if isinstance(self.ops[index], kind)], costs)
            for kind in (AllGather, Reduce)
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
            elif isinstance(self.ops[index], Read | SmallGather):
                self.messages.append([index])
            self.due.append(len(self.messages))


def _group(indices: Sequence[int], costs: dict[int, Cost]) -> list[list[int]]:
    total = sum({costs[index].subject: costs[index].size for index in indices}.values())
    messages: list[list[int]] = []
    room, filled, lane, subjects = 0, 0, None, set[int]()
    for index in indices:
        cost = costs[index]
        same_unit = bool(messages) and costs[messages[-1][0]].unit == cost.unit
        fits = filled + cost.size <= max(room, cost.unit_size * same_unit)
        if not messages or cost.lane != lane or not fits or cost.subject in subjects:
            room, filled, lane, subjects = (
                min(cost.message_size, total // _SHARE_OF_MODEL),
                0,
                cost.lane,
                set(),
            )
            messages.append([])
        messages[-1].append(index)
        subjects.add(cost.subject)
        filled += cost.size
    return messages
