"""The schedule and the late checks for devices that run a step as one compiled program."""

import hashlib
from typing import Any

import torch
from torch import Tensor

from .._runtime.schedule.checks import LateChecks
from .._runtime.schedule.ops import FORWARD_END, IDLE, Op, Transfer
from .._runtime.schedule.schedule import NEEDED, Schedule
from .._torch.tensors import Unobserved
from .._transport.context import CommContext
from .devices import is_lazy


class LockstepSchedule(Schedule):
    """All ranks must ask for the same ops, and compare them only when the iteration closes.

    No rank can take part in an op that only others need, because the compiler drops a collective whose result
    a rank does not use. Comparing late is safe, because nothing runs before the iteration closes.
    """

    def _ask(self, op: Op, payload: Any) -> Any:
        if not isinstance(op, Transfer) and op != FORWARD_END:
            self._compare(op)
            self._sync_ranks(op)
            self._close(hard=op != IDLE)
            return [op]
        if not self._log:
            self._open_with(op)
        if self._cursor and self._cursor.next_op() == op:
            return self._step(NEEDED, payload)
        self._cursor = None
        return self._improvise(op, True, payload)

    def may_gather(self, needs: list[tuple[int, ...]]) -> list[tuple[int, ...]]:
        everyone = self._comm.control.exchange(needs)
        return [numbers for numbers in needs if all(list(numbers) in theirs for theirs in everyone)]

    def _compare(self, closing: Op) -> None:
        control, ops = self._comm.control, [*self._log, closing]
        self._comm.watchdog.doing = self._executor.describe(closing)
        if len(set(control.exchange(hashlib.sha256(repr(ops).encode()).hexdigest()[:16]))) > 1:
            traces = control.exchange([[op, self._executor.describe(op)] for op in ops])
            steps = zip(*traces, strict=False)
            parting = next(step for step in steps if any(entry[0] != step[0][0] for entry in step))
            # What stayed alive would run at the next sync, where the ranks' collectives would not pair up.
            self._executor.absorb(self._executor.report())
            self._program.iteration_closed(hard=False)
            raise self._mismatch(
                "The ranks are doing different things",
                [doing for _, doing in parting],
                "On XLA every rank must run the same units in the same order, and make the same calls.",
            )


class LazyChecks(LateChecks):
    """Reading a lazy tensor would cut the step's graph in two, so what is noted adds up on the device."""

    def __init__(self, comm: CommContext) -> None:
        super().__init__(comm)
        self._totals: dict[str, Tensor] = {}

    def note(self, name: str, tensor: Tensor, key: int = 0) -> None:
        if not is_lazy(tensor.device):
            super().note(name, tensor, key)
        elif tensor.ndim:  # Optimizers and schedulers have many numbers, and each would grow the graph.
            self._totals[name] = self._totals.get(name, 0) + _weighted_sum(tensor)

    def read_traced(self) -> None:
        totals, self._totals = self._totals, {}
        for name, total in totals.items():
            super().note(name, total.cpu())

    def forget(self) -> None:
        super().forget()
        self._totals = {}


def _weighted_sum(tensor: Tensor) -> Tensor:
    """The values, weighted by position. Inside a dispatch, `fingerprint` crashes torch_xla."""
    with Unobserved():
        values = tensor.float().flatten()
        return (values * (torch.arange(values.numel(), device=values.device) % 1021 + 1)).sum()
