"""Keeps all ranks' messages in one order, whatever each rank's program does.

Note [One order]: ranks follow a shared plan. A rank that skips an op of the plan serves it on its way
to the next op that it needs. A rank that needs what the plan lacks serves the rest of the plan and
then meets the others on the side channel, where they serve it in turn. So no rank ever sends a
message that the others will not send, and they only have to talk when the plan runs out.

A meeting is one small OR. It holds a digest of what each rank asks and its complement, which shows
whether all agree, and says which ops and parameters any rank used. Only ranks that disagree go on to
exchange what they ask in full.
"""

import hashlib
import threading
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from .._errors import RankMismatchError, ShardingError, name_ranks
from .._torch.tensors import Unobserved
from .._transport.network import Network
from .forecast import Forecast, merge, remember
from .plan import MARK, SERVABLE, STACK, Op, Plan, Trace
from .traffic import Traffic

REST: Op = ("rest",)
"""Closes the segment once no rank needs anything, whatever the others wait for."""
MEET = "meet"
"""Closes the segment. All ranks must ask for the same."""
FOLLOW = "follow"
"""A `MEET` in which joined ranks take part by doing what the others do."""
JOINED: Op = ("joined",)

NEEDED, _SERVED, _FAKED = 1, 2, 4
_WARY_SEGMENTS = 64


class Schedule:
    def __init__(
        self,
        network: Network,
        traffic: Traffic,
        on_close: Callable[[bool], None],
        running: Callable[[], set[int]],
    ) -> None:
        """`running` gives the handles in and below the outermost forward that this rank is in, if any."""
        self.writes = 0
        """A digest of this rank's changes to the weights. Ranks that meet must have made the same."""
        self.last_write = "nothing"
        self.mismatches = 0
        self.note: Callable[[], Any] | None = None
        """What this rank tells joined ranks."""
        self.followed: tuple[int, Op, Any] | None = None
        """While some rank has joined: the first one that has not, what it last asked, and its note."""
        self._network, self._traffic, self._on_close = network, traffic, on_close
        self._running = running
        self._lock = threading.RLock()
        self._broken: str | None = None
        self.forget()

    def forget(self) -> None:
        """Start afresh. All ranks must do so at the same meeting."""
        self._forecast = Forecast()
        self._plans: dict[tuple[Trace, bool], Plan] = {}
        self._wary = 0
        self._begin(None)

    def ask(self, op: Op, payload: Any = None) -> Any:
        """Return once `op` has been done, with its result."""
        with self._lock, Unobserved():
            if self._broken:
                raise ShardingError(self._broken)
            try:
                return self._ask(op, payload)
            except RankMismatchError:
                raise
            except BaseException as error:
                if not self._network.simulated:
                    # The others are at another message now, so they must fail rather than wait.
                    self._broken = f"This rank left the others after {error!r} while {self._describe(op)}."
                    self._network.watch.close()
                self._begin(None)
                raise

    def _ask(self, op: Op, payload: Any) -> Any:
        while True:
            inside = passing = False
            if plan := self._plan:
                index, stop = plan.find(op, self._cursor), plan.next_meeting(self._cursor)
                while self._cursor < (stop if index is None else min(index, stop)):
                    self._step(plan, _SERVED)
                if index is not None and index < stop:
                    return self._step(plan, NEEDED, payload)
                inside = stop < len(plan.ops)
                passing = inside and (
                    op[0] not in SERVABLE or (index is not None and not self._ends_own_forward(plan, stop))
                )
            asks = self._meet(MARK if passing else op)
            servable = [ask for ask in asks if ask[0] in SERVABLE]
            opening = servable[0] if servable else asks[0] if len(asks) == 1 else None
            if not inside and opening and self._open_with(opening):
                continue
            if servable:
                results = {ask: self._improvise(ask, ask == op and not passing, payload) for ask in servable}
                if op in results and not passing:
                    return results[op]
            elif MARK in asks:
                if plan and inside:
                    self._step(plan, NEEDED if op == MARK else _SERVED)
                else:
                    self._improvise(MARK, op == MARK, None)
                if op == MARK:
                    return None
            elif REST in asks:
                self._close(hard=False)
                if op == REST:
                    return None
            elif op[0] == STACK:
                return self._improvise(op, True, payload)
            else:
                self._close(hard=True)
                return asks

    # Following a plan

    def _ends_own_forward(self, plan: Plan, meeting: int) -> bool:
        """If so, this rank must ask there for what it needs. Past it, the others may have stopped serving."""
        running, gathered = self._running(), plan.gathered_before(meeting)
        return bool(running and (not gathered or running & gathered))

    def _begin(self, trace: Trace | None) -> None:
        self._log: list[Op] = []
        self._mine, self._anyone = bytearray(), bytearray()
        """For each op of the log: what this rank did about it, and what any rank did."""
        self._opening: Op | None = None
        self._improvised = False
        self._follow(trace)

    def _follow(self, trace: Trace | None) -> None:
        self._plan: Plan | None = None
        self._cursor = self._sent = 0
        self._payloads: dict[int, Any] = {}
        self._results: dict[int, Callable[[], Any]] = {}
        if trace:
            key = trace, self._wary > 0
            plan = self._plans.get(key) or Plan(trace, self._traffic.cost_of, wary=key[1])
            self._plan = remember(self._plans, key, plan)

    def _open_with(self, op: Op) -> bool:
        """Take up the plan that starts with `op`, if no rank has needed anything yet."""
        if op[0] not in (*SERVABLE, STACK) or self._opening or any(flags & NEEDED for flags in self._anyone):
            return False
        self._begin(self._forecast.opening_with(op))
        self._opening = op
        return self._plan is not None

    def _step(self, plan: Plan, role: int, payload: Any = None) -> Any:
        index = self._cursor
        op = plan.ops[index]
        self._cursor += 1
        self._record(op, role)
        if payload is not None:
            self._payloads[index] = payload
        while self._sent < plan.due[index]:
            message = plan.messages[self._sent]
            self._sent += 1
            results = self._traffic.send(
                [plan.ops[i] for i in message], [self._payloads.pop(i, None) for i in message]
            )
            self._results.update(zip(message, results, strict=False))
        result = self._results.pop(index, None)
        return result() if result else None

    def _improvise(self, op: Op, needed: bool, payload: Any) -> Any:
        self._improvised = True
        self._record(op, NEEDED if needed else _SERVED)
        results = [] if op == MARK else self._traffic.send([op], [payload if needed else None])
        return results[0]() if results else None

    def _record(self, op: Op, role: int) -> None:
        self._log.append(op)
        self._mine.append(role if role == NEEDED or self._traffic.can_serve(op) else _FAKED)

    def _close(self, *, hard: bool) -> None:
        trace = tuple(op for op, flags in zip(self._log, self._anyone, strict=True) if flags & NEEDED)
        self._wary -= 1
        if NEEDED | _SERVED in self._anyone:
            self._wary = _WARY_SEGMENTS
            if self._improvised:
                trace = merge(
                    tuple(
                        op for op, role in zip(self._log, bytes.fromhex(roles), strict=True) if role == NEEDED
                    )
                    for roles in self._network.channel.exchange(self._mine.hex())
                )
        self._forecast.record(trace, self._opening)
        self._begin(self._forecast.certain())
        self._on_close(hard)

    # Meetings

    def _meet(self, ask: Op) -> list[Op]:
        """What the ranks ask for, without repeats. Raises on all of them if they can't go on together."""
        channel = self._network.channel
        report = self._traffic.report()
        self._network.watch.doing = self._describe(ask)
        digest = hashlib.blake2b(repr((ask, self.writes)).encode(), digest_size=8).digest()
        head, roles = digest + bytes(byte ^ 0xFF for byte in digest), self._mine[len(self._anyone) :]
        answer = channel.bitwise_or(head + roles + report)
        start = len(self._anyone)
        self._anyone += answer[16 : 16 + len(roles)]
        self._traffic.absorb(answer[16 + len(roles) :])
        if max(self._anyone[start:], default=0) >= _FAKED:
            self._check_faked(start)
        if answer[:16] == head:
            return [ask]
        said = channel.exchange([ask, self.writes, self.last_write, self.note and self.note()])
        asks = [tuple(entry[0]) for entry in said]
        distinct = list(dict.fromkeys(asks))
        if len({entry[1] for entry in said}) > 1:
            raise self._mismatch(
                "The ranks have not made the same changes to the weights",
                [f"{self._describe(ask)}, after {entry[2]}" for ask, entry in zip(asks, said, strict=True)],
                "Every rank must take the same optimizer steps, with the same learning rate, and make the "
                "same edits. If ranks have different numbers of batches, train inside `with join(model):`.",
            )
        active = [ask for ask in distinct if ask != JOINED]
        if JOINED in distinct:
            leader = asks.index(active[0])
            self.followed = leader, active[0], said[leader][3]
        can_go_on = any(ask[0] in SERVABLE or ask in (MARK, REST) for ask in distinct)
        if not can_go_on and (len(active) > 1 or active[0][0] != FOLLOW):
            raise self._mismatch(
                "The ranks are doing different things",
                [self._describe(ask) for ask in asks],
                "Every rank must make the same collective calls, also when only one uses the result. If "
                "ranks have different numbers of batches, run them inside `with join(model):`.",
            )
        return distinct

    def _check_faked(self, start: int) -> None:
        for index in range(start, len(self._log)):
            if self._anyone[index] & NEEDED and self._anyone[index] & _FAKED:
                doing = self._describe(self._log[index])
                raise self._mismatch(
                    "The ranks did different things",
                    self._network.channel.exchange(doing if self._mine[index] == NEEDED else f"not {doing}"),
                    "Every rank must make the same collective calls, and keep the model while others use it.",
                )

    def _mismatch(self, problem: str, doings: list[str], remedy: str) -> RankMismatchError:
        ranks = defaultdict(list)
        for rank, doing in zip(self._network.ranks, doings, strict=True):
            ranks[doing].append(rank)
        self.writes, self.followed = 0, None
        self.mismatches += 1
        self.forget()
        self._traffic.discard()
        found = "; ".join(f"{name_ranks(who)}: {doing}" for doing, who in ranks.items())
        return RankMismatchError(f"{problem} ({found}). {remedy}")

    def _describe(self, op: Op) -> str:
        if op[0] in (MEET, FOLLOW, STACK):
            return str(op[1])
        if op in (MARK, REST):
            return "finishing a forward pass"
        return "waiting at the end of join" if op == JOINED else self._traffic.describe(op)
