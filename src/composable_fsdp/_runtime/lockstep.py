"""The schedule for devices that run a step as one compiled program."""

import hashlib
from typing import Any

from .plan import MARK, SERVABLE, STACK, Op
from .schedule import NEEDED, REST, Schedule


class LockstepSchedule(Schedule):
    """A collective whose result a rank does not use never gets into its program, so no rank can serve
    another. All must ask for the same. Nothing runs before the segment closes, so they compare only then.
    """

    def _ask(self, op: Op, payload: Any) -> Any:
        if op[0] not in (*SERVABLE, STACK) and op != MARK:
            self._compare(op)
            self._meet(op)
            self._close(hard=op != REST)
            return [op]
        if not self._log:
            self._open_with(op)
        plan = self._plan
        if plan and self._cursor < len(plan.ops) and plan.ops[self._cursor] == op:
            return self._step(plan, NEEDED, payload)
        self._follow(None)
        return self._improvise(op, True, payload)

    def _compare(self, closing: Op) -> None:
        channel, ops = self._network.channel, [*self._log, closing]
        self._network.watch.doing = self._describe(closing)
        if len(set(channel.exchange(hashlib.sha256(repr(ops).encode()).hexdigest()[:16]))) > 1:
            traces = channel.exchange([[op, self._describe(op)] for op in ops])
            steps = zip(*traces, strict=False)
            parting = next(step for step in steps if any(entry[0] != step[0][0] for entry in step))
            raise self._mismatch(
                "The ranks are doing different things",
                [doing for _, doing in parting],
                "On XLA every rank must run the same units in the same order, and make the same calls.",
            )
