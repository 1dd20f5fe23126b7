"""One rank's way through a message plan."""

import itertools
from collections.abc import Callable
from typing import Any

from .executor import Executor
from .ops import Op
from .plan import MessagePlan


class Cursor:
    """Owns the payloads that wait for their message to be sent, and the results that wait for their op."""

    def __init__(self, plan: MessagePlan, executor: Executor) -> None:
        self.plan, self._executor = plan, executor
        self.position = self._sent = 0
        self._payloads: dict[int, Any] = {}
        self._results: dict[int, Callable[[], Any]] = {}

    def next_op(self) -> Op | None:
        return self.plan.ops[self.position] if self.position < len(self.plan.ops) else None

    def reaches(self, op: Op) -> bool:
        """Whether `op` comes next, with no meeting before it."""
        plan, index = self.plan, self.position
        return index < len(plan.ops) and plan.ops[index] == op and index not in plan.meetings

    def advance(self, payload: Any) -> Any:
        """Send the messages that are due at the next op, and wait for that op's result."""
        plan, index = self.plan, self.position
        self.position += 1
        if payload is not None:
            self._payloads[index] = payload
        while self._sent < plan.due[index]:
            message, ops = plan.messages[self._sent], plan.message_ops[self._sent]
            self._sent += 1
            results = self._executor.send(ops, list(map(self._payloads.pop, message, itertools.repeat(None))))
            self._results.update(zip(message, results, strict=False))
        result = self._results.pop(index, None)
        return result() if result else None
