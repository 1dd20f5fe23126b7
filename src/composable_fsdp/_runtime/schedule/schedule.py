"""Keeps all ranks' messages in one order, whatever each rank's program does.

Note [One order]: no rank ever sends a message that the others will not send. All follow one plan, which is
made from the ops of earlier steps, and talk only when it runs out. These words are used throughout:

    op          one thing that a rank's program needs from the others, such as a unit's all-gather
    take part   send and receive the messages of an op that only other ranks need
    sync point  one small message on the host, in which each rank says what it needs next
    iteration   the stretch between two closing sync points: as a rule, one training step
    trace       the ops of one iteration, in order

A sync point is a bitwise OR on the control plane. It holds a digest of each rank's request and the digest's
complement, which shows whether all agree, and says which ops and parameters any rank has used. Only ranks
that disagree go on to exchange their requests in full.
"""

import functools
import hashlib
import io
import itertools
import threading
from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, Protocol

import torch

from ..._errors import PeerOutOfMemoryError, RankMismatchError, ShardingError, name_ranks
from ..._torch.tensors import Unobserved
from ..._transport.context import CommContext
from ..._transport.streams import at_home
from .checks import WriteLog
from .costs import cost_of
from .executor import Executor
from .ops import FORWARD_END, IDLE, JOINED, ModelOp, Op, SmallGather, SyncPoint, Trace, Transfer, from_json
from .plan import Forecast, MessagePlan, merge, remember

NEEDED, _TOOK_PART, _FAKED = 1, 2, 4
"""A rank's role in an op. It fakes one that it can't take part in: an error if another rank needed the op."""
_WARY_ITERATIONS = 64
_FORWARDS_WITHOUT_BACKWARD = 16
"""After this many the program is taken to be evaluating, and each forward closes its iteration."""
_NOT_YET = object()
OUT_OF_MEMORY = "running out of memory"
_GOING_ON = "going on after "

_DIFFERENT_THINGS = "The ranks are doing different things"
_OTHER_CHANGES = "not made the same changes to the weights"
_USE_JOIN = "If ranks have different numbers of batches, run them inside `with join(model):`."
_SAME_CALLS = (
    f"Every rank must make the same collective calls, also when only one uses the result. {_USE_JOIN}"
)
_SKIP_ON_ALL = "A step that fails on one rank can't go on. `accumulate` repeats one that runs out of memory."
_SAME_CHANGES = (
    "Every rank must take the same optimizer steps, with the same learning rate and other options, zero "
    f"the same gradients, and make the same edits and copies at the same steps. {_USE_JOIN}"
)


def _is_call(op: Op) -> bool:
    """Whether the program has asked for this itself, as for a norm, and not by running the model."""
    return isinstance(op, SmallGather) or (isinstance(op, SyncPoint) and not op.followed)


class Leader(NamedTuple):
    """Inside `join`: the first rank that still trains, as the last sync point showed it."""

    rank: int
    request: Op
    note: Any


class Program(Protocol):
    """What the schedule must know of this rank's program, in the middle of an op."""

    def flags(self) -> int:
        """Eight bits for a sync point. `Schedule.flags` is then their OR over all ranks."""

    def running_handles(self) -> set[int]:
        """The numbers of the handles in and below the outermost forward that this rank is in, if any."""

    def iteration_closed(self, *, hard: bool) -> None:
        """A `hard` sync is one that all ranks asked for, so that none is in a forward or a backward."""


class Schedule:
    """Owns the current plan, the log of the running iteration, and the forecast of the next.

    An iteration starts with a forecast plan or with none. Once the plan has run out, the ranks agree on each
    further op at a sync point, until one closes the iteration. A `RankMismatchError` is raised on all ranks
    at one sync point, and all start afresh. A rank that has `left` its step, as by running out of memory, can
    `rejoin` the others. Any other error leaves this rank out of step, and breaks the schedule for good.
    """

    def __init__(self, comm: CommContext, executor: Executor, program: Program) -> None:
        self.flags = 0
        self.writes, self.checks = WriteLog(), executor.checks
        self.mismatches = 0
        self.is_busy = False
        """Whether an op is being done. Only a signal handler or another thread can find it true."""
        self.note: Callable[[], Any] | None = None
        """What this rank tells joined ranks."""
        self.leader: Leader | None = None
        """Set once some rank has joined."""
        self.defers_gathers = False
        """Whether the forward has all its gathers, and the plan has some for `backward_has_begun`."""
        self.has_read = False
        """Whether a forward or a read since the last hard sync may have left gathers for a backward to do."""
        self.left: str | None = None
        """What has ended the step halfway on this rank. See Note [Leaving a step]."""
        self.asleep: frozenset[int] = frozenset()
        """The numbers of the buckets that are offloaded."""
        self._forwards = 0
        """Counts forwards, starting with the first that a backward may follow."""
        self._comm, self._executor, self._program = comm, executor, program
        self._lock = threading.RLock()
        self._broken: str | None = None
        self.forget()

    def forget(self) -> None:
        """Start afresh. All ranks must do so at the same sync point."""
        self.writes.forget_versions()
        self._forecast = Forecast()
        self._resting: dict[frozenset[int], Forecast] = {}
        self._plans: dict[Hashable, MessagePlan] = {}
        self._wary = 0
        self._begin(None)

    def set_asleep(self, numbers: frozenset[int]) -> None:
        """Right after a sync point. Each set has a forecast of its own, so no plan has a sleeping bucket."""
        remember(self._resting, self.asleep, self._forecast)
        self.asleep, self._forecast = numbers, self._resting.pop(numbers, Forecast())
        self._begin(None)

    def ask(self, op: Op, payload: Any = None, *, work: Callable[[Op, Any], Any] | None = None) -> Any:
        """Return once `op` has been done, with its result. `work` is other sending, to be guarded alike."""
        with self._lock, Unobserved():
            if self._broken:
                raise ShardingError(self._broken)
            if self.left and work != self._catch_up:
                raise ShardingError(f"Rank {self._comm.global_rank} can't finish its step after {self.left}.")
            self.is_busy = True
            try:
                result = at_home(self._executor.devices, work or self._ask, op, payload)
                if self._executor.shortage.error:
                    raise self._executor.shortage.error
                return result
            except RankMismatchError:
                raise
            except BaseException as error:
                if error is self._executor.shortage.take_error():
                    self.leave(OUT_OF_MEMORY)
                else:
                    self._break(op, error)
                raise
            finally:
                self.is_busy = False

    def _break(self, op: Op, error: BaseException) -> None:
        """The others are at another message now, so they must fail rather than wait."""
        if not self._comm.simulated:
            self.leave(OUT_OF_MEMORY if isinstance(error, torch.OutOfMemoryError) else repr(error))
            doing = self._executor.describe(op)
            self._broken = f"The job has lost rank {self._comm.global_rank}, after {error!r} while {doing}."
            self._comm.watchdog.close()
        self._begin(None)

    def leave(self, reason: str) -> None:
        """An error has ended this rank's step. It can do no further op before `rejoin`."""
        self.left = self.left or reason
        self._comm.watchdog.show_if_left()

    def rejoin(self) -> None:
        """Take part in the others' step up to a sync point, where all raise unless all have left alike."""
        watchdog, shortage = self._comm.watchdog, self._executor.shortage
        watchdog.is_rejoining = shortage.is_fatal = True
        try:
            watchdog.show_if_left()
            self.ask(SyncPoint(f"{_GOING_ON}{self.left}"), work=self._catch_up)
            self._executor.discard()
        finally:
            watchdog.is_rejoining = shortage.is_fatal = False
            if not (self._broken or watchdog.failure):
                self.left = None
            watchdog.show_if_left()

    def _catch_up(self, op: Op, payload: Any) -> None:
        self._executor.shortage.send_what_is_owed()
        self._ask(op, payload)

    def may_gather(self, needs: list[tuple[int, ...]]) -> list[tuple[int, ...]]:
        """Collective. Each need has the numbers of some buckets of a unit. Returns those that it can meet."""
        return needs

    def end_forward(self, *, recorded: bool) -> None:
        """An outermost forward has returned. `recorded` says whether a backward may follow."""
        if recorded or self._forwards:
            self._forwards += 1
        self.has_read = True
        evaluating = not self._forwards or self._forwards > _FORWARDS_WITHOUT_BACKWARD
        self.ask(IDLE if evaluating else FORWARD_END)

    def backward_has_begun(self) -> None:
        """Send the gathers that waited for this. Otherwise they go at the next op, in the same order."""
        cursor = self._cursor
        if cursor and (due := cursor.plan.deferred.get(cursor.position - 1)):
            self.ask(FORWARD_END, work=lambda *_: cursor.send_up_to(due))

    def end_unsynced_backward(self) -> None:
        self._forwards = min(self._forwards, 1)
        if self.has_read:
            self.ask(FORWARD_END)

    # The protocol. To get an op done, a rank repeats these steps:
    #
    # 1. It takes part in the plan up to the op. If the op comes next, it does it, with no sync point.
    # 2. Otherwise it has reached a sync point: one that the plan has, or the one at the plan's end. There all
    #    ranks learn each other's requests, or raise if these can't go together.
    # 3. If the iteration has had no op yet, and an earlier one began with this request, all adopt its plan.
    # 4. Otherwise all carry out the most urgent requests. A rank whose own is still open starts over.

    def _ask(self, op: Op, payload: Any) -> Any:
        while True:
            if (
                self._cursor and self._cursor.plan.direct[self._cursor.position] == op
            ) or self._take_part_up_to(op):
                return self._step(NEEDED, payload)
            request = FORWARD_END if self._only_passes_sync_point(op) else op
            requests = self._sync_ranks(request)
            if not self._take_up_plan(requests):
                result = self._carry_out(requests, op if request == op else None, payload)
                if result is not _NOT_YET:
                    return result

    def _take_part_up_to(self, op: Op) -> bool:
        """Returns whether `op` comes next. If not, this rank is at a sync point."""
        if (cursor := self._cursor) is None:
            return False
        index, sync_point = (
            cursor.plan.find(op, cursor.position),
            cursor.plan.next_sync_point(cursor.position),
        )
        stop = sync_point if index is None else min(index, sync_point)
        while cursor.position < stop:
            self._step(_TOOK_PART)
        return stop < sync_point

    def _only_passes_sync_point(self, op: Op) -> bool:
        """Whether this rank is at a sync point inside the plan, and can leave `op` until after it."""
        if self._cursor is None or not self._is_inside_plan():
            return False
        plan, sync_point = self._cursor.plan, self._cursor.position
        if not isinstance(op, ModelOp):
            return True
        return plan.find(op, sync_point) is not None and not self._ends_own_forward(plan, sync_point)

    def _take_up_plan(self, requests: list[Op]) -> bool:
        model_ops = [request for request in requests if isinstance(request, ModelOp)]
        if self._is_inside_plan() or not (model_ops or len(requests) == 1):
            return False
        return self._open_with(model_ops[0] if model_ops else requests[0])

    def _carry_out(self, requests: list[Op], mine: Op | None, payload: Any) -> Any:
        """Returns the result of `mine`, or `_NOT_YET`. Requests that close the iteration go last."""
        if model_ops := [request for request in requests if isinstance(request, ModelOp)]:
            results: dict[Op | None, Any] = {op: self._improvise(op, op == mine, payload) for op in model_ops}
            return results.get(mine, _NOT_YET)
        if FORWARD_END in requests:
            if self._is_inside_plan():
                self._step(NEEDED if mine == FORWARD_END else _TOOK_PART)
            else:
                self._improvise(FORWARD_END, mine == FORWARD_END, None)
            return None if mine == FORWARD_END else _NOT_YET
        if IDLE in requests:
            self._close(hard=False)
            return None if mine == IDLE else _NOT_YET
        if isinstance(mine, SmallGather):
            return self._improvise(mine, True, payload)
        self._close(hard=True)
        return requests

    # Following a plan

    def _is_inside_plan(self) -> bool:
        return self._cursor is not None and self._cursor.next_op() is not None

    def _ends_own_forward(self, plan: MessagePlan, sync_point: int) -> bool:
        """Whether `sync_point` ends this rank's forward. After it, the others may have left the plan."""
        running, gathered = self._program.running_handles(), plan.gathered_before(sync_point)
        return bool(running and (not gathered or running & gathered))

    def _begin(self, trace: Trace | None) -> None:
        self._log: list[Op] = []
        self._mine, self._anyone = bytearray(), bytearray()
        """For each op of the log: this rank's role in it, and the OR of all ranks' roles."""
        self._opening: Op | None = None
        self._improvised = self.defers_gathers = False
        self._cursor: Cursor | None = None
        if trace:
            cache, wary = self._executor.cache, self._wary > 0
            key = trace, wary, cache.ahead, cache.parts, cache.constant
            if (plan := self._plans.get(key)) is None:
                costs = functools.partial(cost_of, self._executor)
                plan = MessagePlan(trace, costs, wary=wary, parts=cache.parts)
            self._cursor = Cursor(remember(self._plans, key, plan), self._executor)

    def _open_with(self, op: Op) -> bool:
        """Take up the plan that starts with `op`, if no rank has needed anything yet."""
        if not isinstance(op, Transfer) or self._opening or any(flags & NEEDED for flags in self._anyone):
            return False
        self._begin(self._forecast.opening_with(op))
        self._opening = op
        return self._cursor is not None

    def _step(self, role: int, payload: Any = None) -> Any:
        """Do the plan's next op."""
        cursor = self._cursor
        assert cursor is not None
        self._record(op := cursor.plan.ops[cursor.position], role)
        self.defers_gathers = cursor.position + 1 in cursor.plan.deferred
        result = cursor.advance(payload)
        if op == FORWARD_END:  # Outside a plan it has been a sync point, which does the same.
            self._executor.wait_for_readers()
        return result

    def _improvise(self, op: Op, needed: bool, payload: Any) -> Any:
        """Do an op that the plan lacks, in a message of its own."""
        self._improvised = True
        self._record(op, NEEDED if needed else _TOOK_PART)
        results = [] if op == FORWARD_END else self._executor.send((op,), [payload if needed else None])
        return results[0]() if results else None

    def _record(self, op: Op, role: int) -> None:
        self._log.append(op)
        if op == FORWARD_END:
            self._executor.cache.forward_has_ended = True
        self._mine.append(role if role == NEEDED or self._executor.can_take_part(op) else _FAKED)

    def _close(self, *, hard: bool) -> None:
        trace = tuple([op for op, flags in zip(self._log, self._anyone, strict=True) if flags & NEEDED])
        self._wary -= 1
        if NEEDED | _TOOK_PART in self._anyone:
            self._wary = _WARY_ITERATIONS
            if self._improvised:
                trace = merge(
                    tuple(
                        op for op, role in zip(self._log, bytes.fromhex(roles), strict=True) if role == NEEDED
                    )
                    for roles in self._comm.control.exchange(self._mine.hex())
                )
        self._forecast.record(trace, self._opening, ends_step=self._executor.cache.ends_step)
        self._begin(self._forecast.certain())
        if hard:
            self._forwards, self.has_read = 0, False
        self._program.iteration_closed(hard=hard)

    # Sync points

    def _sync_ranks(self, request: Op) -> list[Op]:
        """The ranks' requests, without repeats. Raises on all of them if they can't go on together."""
        masks = self._executor.report()
        if self._executor.shortage.error:
            raise self._executor.shortage.error
        flags, executor, start = bytes([self._program.flags()]), self._executor, len(self._anyone)
        self._comm.watchdog.doing = executor.describe(request)
        digest = hashlib.blake2b(repr((*request, self.writes.digest)).encode(), digest_size=8).digest()
        head, is_asked_for = digest + bytes(byte ^ 0xFF for byte in digest), isinstance(request, SyncPoint)
        fields = head, self._mine[start:], flags, masks, self.checks.report(may_compare=is_asked_for)
        executor.messages += 1
        bitwise_or = self._comm.control.bitwise_or
        answer = io.BytesIO(
            executor.in_span("sync point", (), executor.messages, bitwise_or, b"".join(fields))
        )
        heads, roles, flags, masks, checks = map(answer.read, map(len, fields))
        self._anyone += roles
        self.flags = flags[0]
        executor.absorb(masks)
        if max(roles, default=0) >= _FAKED:
            self._check_faked(start)
        requests = [request] if heads == head else self._compare_requests(request)
        if problem := self.checks.verdict(checks, compare=is_asked_for and heads == head):
            raise self._start_over(problem)
        return requests

    def _compare_requests(self, mine: Op) -> list[Op]:
        note = self.note and self.note()
        said = self._comm.control.exchange([mine, self.writes.digest, self.writes.last, note])
        encoded, writes, last_writes, notes = zip(*said, strict=True)
        requests = list(map(from_json, encoded))
        distinct, doings = list(dict.fromkeys(requests)), list(map(self._executor.describe, requests))
        is_in_step = any(isinstance(op, ModelOp) or op == FORWARD_END for op in distinct)
        reasons = {doing.removeprefix(_GOING_ON) for doing in doings if doing.startswith(_GOING_ON)}
        if reasons and not is_in_step:
            error = self._mismatch(_DIFFERENT_THINGS, doings, _SKIP_ON_ALL)
            raise PeerOutOfMemoryError(*error.args) if reasons == {OUT_OF_MEMORY} else error
        if len(set(writes)) > 1:
            doings = [f"{doing}, after {last}" for doing, last in zip(doings, last_writes, strict=True)]
            # A rank that is held up in a call of its own may just not have got to the others' changes.
            if len(distinct) > 1 and any(map(_is_call, distinct)):
                raise self._mismatch(f"{_DIFFERENT_THINGS}, and have {_OTHER_CHANGES}", doings, _SAME_CALLS)
            raise self._mismatch(f"The ranks have {_OTHER_CHANGES}", doings, _SAME_CHANGES)
        if all(isinstance(op, SyncPoint) for op in distinct) and len(set(doings)) == 1:
            raise self._mismatch(
                "The ranks have not made the same changes to a sharded tensor",
                [f"{doings[0]}, history {distinct.index(request) + 1}" for request in requests],
                "Each rank has only its shard of a model, an average or a copy of the weights. So all ranks "
                "must choose the same one, and update it at the same steps and with the same numbers.",
            )
        first, *others = [request for request in distinct if request != JOINED]
        if JOINED in distinct:
            self.leader = Leader(requests.index(first), first, notes[requests.index(first)])
        is_followed = not others and isinstance(first, SyncPoint) and first.followed  # by joined ranks
        if not (is_in_step or IDLE in distinct or is_followed):
            raise self._mismatch(_DIFFERENT_THINGS, doings, _SAME_CALLS)
        return distinct

    def _check_faked(self, start: int) -> None:
        for index in range(start, len(self._log)):
            if self._anyone[index] & NEEDED and self._anyone[index] & _FAKED:
                doing = self._executor.describe(self._log[index])
                raise self._mismatch(
                    "The ranks did different things",
                    self._comm.control.exchange(doing if self._mine[index] == NEEDED else f"not {doing}"),
                    "Every rank must make the same collective calls, and keep the model while others use it.",
                )

    def _mismatch(self, problem: str, doings: list[str], remedy: str) -> RankMismatchError:
        ranks = defaultdict(list)
        for rank, doing in zip(self._comm.ranks, doings, strict=True):
            ranks[doing].append(rank)
        found = "; ".join(f"{name_ranks(who)}: {doing}" for doing, who in ranks.items())
        return self._start_over(f"{problem} ({found}). {remedy}")

    def _start_over(self, message: str) -> RankMismatchError:
        self.leader = None
        self.mismatches += 1
        self.writes.start_over(self.mismatches)
        self.forget()
        self.checks.forget()
        self._executor.local_writes.accept_all()
        self._executor.discard()
        return RankMismatchError(message)


class Cursor:
    """Owns the payloads that wait for their message to be sent, and the results that wait for their op."""

    def __init__(self, plan: MessagePlan, executor: Executor) -> None:
        self.plan, self._executor = plan, executor
        self.position = self._sent = 0
        self._payloads: dict[int, Any] = {}
        self._results: dict[int, Callable[[], Any]] = {}

    def next_op(self) -> Op | None:
        return self.plan.ops[self.position] if self.position < len(self.plan.ops) else None

    def advance(self, payload: Any) -> Any:
        """Send the messages that are due at the next op, and wait for that op's result."""
        plan, index = self.plan, self.position
        self.position += 1
        if payload is not None:
            self._payloads[index] = payload
        if self._sent < plan.due[index]:
            self.send_up_to(plan.due[index])
        result = self._results.pop(index, None)
        return result() if result else None

    def send_up_to(self, count: int) -> None:
        while self._sent < count:
            message, ops = self.plan.messages[self._sent], self.plan.message_ops[self._sent]
            self._sent += 1
            results = self._executor.send(ops, list(map(self._payloads.pop, message, itertools.repeat(None))))
            self._results.update(zip(message, results, strict=False))
