"""Explains waits that last, and turns a lost connection into an error that names the rank.

A gloo wait that times out closes its connection, so the notices come from a thread.

Note [Stuck on the device]: a collective whose peer has died never ends, and nothing raises. The host
finds out only by blocking, most often in the program's own `loss.item()`. So the thread looks for
collectives that make no progress, and if a peer is gone it aborts them. What they leave in their
buffers is garbage, and the program must not read it: the thread first raises the error in the program.

Note [Leaving a step]: a rank that runs out of memory, or whose backward raises, says so in the store. As a
rule its program comes back to the library, and all ranks then learn of it at a sync point. If it stays away,
or the others are held in a collective of the model's own, they can't get there. They then fail, and name it.
"""

import atexit
import concurrent.futures.thread
import ctypes
import os
import sys
import sysconfig
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from types import TracebackType
from typing import Any, Protocol

import torch.distributed as dist

from .._errors import RankMismatchError, name_ranks
from .._torch.frames import frame_of
from .health import HealthFlags
from .links import abort_programs_groups

NOTICE_SECONDS = 30.0
_IDLE_WORKER = concurrent.futures.thread._worker.__code__


class Device(Protocol):
    """The collectives that a rank has queued on its accelerator."""

    def stalled_since(self, patience: float) -> float | None:
        """When the last one was launched, if that is `patience` seconds ago and some are still unfinished.

        It asks the device as seldom as it can, since a query ends another thread's capture of a CUDA graph.
        """

    def abort(self) -> None: ...


class Step(Protocol):
    """This rank's forward and backward. Any thread may ask."""

    def why_left(self) -> str | None:
        """What has ended the step halfway on this rank, until the ranks have synced again."""

    def is_in_own_collectives(self) -> bool:
        """Whether a forward or a backward is running, of a model with collectives of its own."""

    def waits_in_vain(self) -> str | None:
        """If the running forward has begun a collective with a rank that is known not to come."""


def _notice(text: str) -> None:
    print(f"composable_fsdp: {text}", file=sys.stderr, flush=True)


def _has_returned(thread: int) -> bool:
    """Whether a rank that is a thread is done, or has raised. Its pool reports that only once all have."""
    with frame_of(thread) as frame:
        return frame is None or frame.f_code is _IDLE_WORKER


def _position_of(thread: int) -> str:
    with frame_of(thread) as innermost:
        stack = traceback.extract_stack(innermost)
    library = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"), os.path.dirname(__file__))
    frame = next((frame for frame in reversed(stack) if not frame.filename.startswith(library)), stack[-1])
    return f"{frame.filename}:{frame.lineno} ({frame.line})"


def _interrupt(thread: int, message: str | None) -> None:
    """Raise an error in `thread` as soon as it runs Python again. `None` takes that back."""

    class Interruption(RankMismatchError):
        def __init__(self) -> None:
            super().__init__(message)

    Interruption.__qualname__ = RankMismatchError.__name__
    kind = None if message is None else ctypes.py_object(Interruption)
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), kind)


class Watchdog:
    """Enter it around anything that blocks on other ranks. `doing` says what for.

    Once a connection is lost it has failed for good, and entering it raises the same error again.
    """

    def __init__(
        self, rank: int, ranks: Sequence[int], timeout: float, store: dist.Store | None = None
    ) -> None:
        self.timeout = timeout
        self.doing = "starting"
        self.device: Device | None = None
        self.peer_is_gone: Callable[[], bool] = lambda: False
        self.step: Step | None = None
        self.is_rejoining = False
        """Whether this rank has left its step, and takes part in the others' up to a sync point."""
        self.entries = 0
        """How often it has been entered. Every launch of a message enters it."""
        self._rank, self._ranks = rank, ranks
        self._since: float | None = None
        self.failure: str | None = None
        self._failing = threading.Lock()
        self._interrupted = False
        self._closers: list[Callable[[], None]] = []
        self._owner = threading.main_thread().ident or 0
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, name="composable_fsdp watchdog", daemon=True)
        self._connected = store is not None
        if store is not None:
            self._health = HealthFlags(store, rank, ranks)
            self._thread.start()
            atexit.register(self.stop)

    def __enter__(self) -> None:
        if self.failure:
            raise self._error()
        self._since = time.monotonic()
        self.entries += 1

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        since, self._since = self._since, None
        if isinstance(error, RuntimeError | OSError) and self._connected:
            self._fail(late=since is not None and time.monotonic() - since > 0.95 * self.timeout, cause=error)
        if self.failure:
            raise self._error() from error

    def wait(self, work: Any) -> None:
        with self:
            work.wait()

    def follow_this_thread(self) -> None:
        """For a rank that is a thread: hang up when it ends, as a process would."""
        self._owner = threading.get_ident()

    def on_close(self, closer: Callable[[], None]) -> None:
        self._closers.append(closer)

    def show_if_left(self) -> str | None:
        """See Note [Leaving a step]."""
        reason = self.step.why_left() if self.step else None
        if self._connected:
            self._health.show("left", bool(reason), note=reason)
            self._health.show("away", bool(reason) and not self.is_rejoining)
        return reason

    def stop(self) -> None:
        atexit.unregister(self.stop)
        self.show_if_left()
        self._stop.set()
        if self._thread.is_alive():
            self._thread.join(5)

    def close(self) -> None:
        """Hang up, so that the ranks that wait for this one fail too, and name it."""
        self._stop.set()
        while self._closers:
            self._closers.pop()()

    @property
    def _period(self) -> float:
        return NOTICE_SECONDS / 15

    def _without(self, ranks: set[int]) -> str:
        peers = set(self._ranks) - {self._rank}
        return name_ranks(peers - ranks or peers)

    # Failing

    def _error(self) -> RankMismatchError:
        if self._interrupted:
            self._interrupted = False
            _interrupt(self._owner, None)  # The program is about to get the error anyway.
        return RankMismatchError(self.failure)

    def _fail(self, *, late: bool = False, cause: BaseException | None = None) -> None:
        """No `cause` means that the watchdog's thread has noticed, and the program knows nothing yet."""
        with self._failing:
            if self.failure:
                return
            self.failure = self._give_up() if late else self._call_the_roll(cause)
            if self.device:  # torch's own watchdog may end the process before the program gets the error.
                _notice(self.failure)
            if cause is None and self._since is None:
                self._interrupted = True
                _interrupt(self._owner, self.failure)
            self.close()
            if self.device:
                self.device.abort()
            if self.step and self.step.is_in_own_collectives():
                abort_programs_groups()

    def _give_up(self) -> str:
        who = self._without(self._health.ranks_with("waiting"))
        self._health.show("waiting", note=self.doing)
        return f"Rank {self._rank} waited {self.timeout:.0f} s for {who} while {self.doing}, and gives up."

    def _call_the_roll(self, cause: BaseException | None) -> str:
        """The threads of all living ranks answer within a period."""
        health, deadline = self._health, time.monotonic() + 2 * self._period
        health.show("present")
        while health.counts()["present"] < len(self._ranks) - 1 and not health.is_gone:
            if time.monotonic() > deadline:
                break
            time.sleep(self._period / 10)
        time.sleep(self._period / 4)  # The last rank may be failing just as this one is.
        if left := health.ranks_with("left"):
            return (
                f"Rank {self._rank} can't go on while {self.doing}, since {name_ranks(left)} left the step "
                f"after {health.note_of('left')}."
            )
        present = health.ranks_with("present")
        if len(present) == len(self._ranks) and cause is not None:
            return f"Rank {self._rank} failed while {self.doing}, and all ranks are alive: {cause}"
        return (
            f"Rank {self._rank} lost its connection to {self._without(present)} while {self.doing}. "
            "That rank has exited or was killed: look for the first error in its log."
        )

    # The thread

    def _run(self) -> None:
        told = awaited_since = None
        held_since = -1, 0.0
        while not self._stop.wait(self._period):
            if self._owner != threading.main_thread().ident and _has_returned(self._owner):
                return self.close()
            has_left = self.show_if_left()
            counts, now = self._health.counts(), time.monotonic()
            if counts["present"]:
                self._health.show("present")
                if has_left:
                    return self.close()  # A wait for shared memory ends only when its peer hangs up.
            suspects = bool(self.device and (counts["present"] or self.peer_is_gone()))
            patience = 0 if suspects else NOTICE_SECONDS / 2
            stalled_since = self.device.stalled_since(patience) if self.device else None
            if stalled_since and suspects:
                return self._fail()
            since = self._since or stalled_since
            is_held = (counts["away"] and since) or (
                counts["left"] and self.step and self.step.is_in_own_collectives()
            )
            in_vain = self.step.waits_in_vain() if self.step else None
            if has_left or not (is_held or in_vain) or self.entries != held_since[0]:
                held_since = self.entries, now
            elif now - held_since[1] > NOTICE_SECONDS / 3:
                self._health.show("left", bool(in_vain), note=in_vain)
                return self._fail()
            self._health.show("waiting", bool(since and now - since > NOTICE_SECONDS / 2), note=self.doing)
            if since is None and counts["waiting"]:
                awaited_since = awaited_since or now
                if told != awaited_since and now - awaited_since > NOTICE_SECONDS / 4:
                    told = awaited_since
                    self._tell_awaited()
            else:
                awaited_since = None
                if since is not None and told != since and now - since > NOTICE_SECONDS - self._period:
                    told = since
                    self._tell_waiting()

    def _tell_waiting(self) -> None:
        who = self._without(self._health.ranks_with("waiting"))
        _notice(
            f"rank {self._rank} has waited {NOTICE_SECONDS:.0f} s for {who} while {self.doing}. Every rank "
            "must take part in this: if ranks run different numbers of batches before a collective of your "
            f"own, run them inside `with join(model):`. It keeps waiting, for {self.timeout:.0f} s in all."
        )

    def _tell_awaited(self) -> None:
        if waiting := self._health.ranks_with("waiting"):
            _notice(
                f"rank {self._rank} is busy or blocked at {_position_of(self._owner)}, and is awaited by "
                f"{name_ranks(waiting)} for {self._health.note_of('waiting')}."
            )
