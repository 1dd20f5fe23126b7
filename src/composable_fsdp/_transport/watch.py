"""Explains waits that last, and turns a lost connection into an error that names the rank.

A gloo wait that times out closes its connection, so the notices come from a thread. Ranks tell each
other their state through a log in the job's store, which works however the collectives are stuck.
"""

import atexit
import contextlib
import os
import sys
import sysconfig
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from types import TracebackType
from typing import Any, cast

import torch.distributed as dist

from .._errors import RankMismatchError, name_ranks

NOTICE_SECONDS = 30.0
_LOG = "log"
_IDLE_WORKER = "_worker", "concurrent.futures.thread"


def _notice(text: str) -> None:
    print(f"composable_fsdp: {text}", file=sys.stderr, flush=True)


def _has_returned(thread: int) -> bool:
    """Whether a rank that is a thread is done, or has raised. Its pool reports that only once all have."""
    frame = sys._current_frames().get(thread)
    return frame is None or (frame.f_code.co_name, frame.f_globals["__name__"]) == _IDLE_WORKER


def _position_of(thread: int) -> str:
    stack = traceback.extract_stack(sys._current_frames().get(thread))
    library = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"), os.path.dirname(__file__))
    frame = next((frame for frame in reversed(stack) if not frame.filename.startswith(library)), stack[-1])
    return f"{frame.filename}:{frame.lineno} ({frame.line})"


class Watch:
    """Enter it around anything that blocks on other ranks. `doing` says what for."""

    def __init__(
        self, rank: int, ranks: Sequence[int], timeout: float, store: dist.Store | None = None
    ) -> None:
        self.timeout = timeout
        self.doing = "starting"
        self._rank, self._peers = rank, set(ranks) - {rank}
        self._since: float | None = None
        self._failure: str | None = None
        self._closers: list[Callable[[], None]] = []
        self._store = store
        self._owner = threading.main_thread().ident or 0
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, name="composable_fsdp watch", daemon=True)
        if store is not None:
            self._thread.start()
            atexit.register(self.stop)

    def __enter__(self) -> None:
        if self._failure:
            raise RankMismatchError(self._failure)
        self._since = time.monotonic()

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        since, self._since = self._since, None
        if isinstance(error, RuntimeError | OSError) and self._store is not None:
            late = since is not None and time.monotonic() - since > 0.95 * self.timeout
            self._failure = self._explain(late)
            raise RankMismatchError(self._failure) from error

    def wait(self, work: Any) -> None:
        with self:
            work.wait()

    def follow_this_thread(self) -> None:
        """For a rank that is a thread: hang up when it ends, as a process would."""
        self._owner = threading.get_ident()

    def on_close(self, closer: Callable[[], None]) -> None:
        self._closers.append(closer)

    def stop(self) -> None:
        atexit.unregister(self.stop)
        self._stop.set()
        if self._thread.is_alive():
            self._thread.join(5)

    def close(self) -> None:
        """Hang up, so that the ranks that wait for this one fail too."""
        while self._closers:
            self._closers.pop()()

    @property
    def _period(self) -> float:
        return NOTICE_SECONDS / (15 if len(self._peers) < 256 else 4)

    def _explain(self, late: bool) -> str:
        absent = self._peers - set(self._in_state("waiting", "lost"))
        self._post("lost")
        self.close()
        if late:
            who = name_ranks(absent or self._peers)
            return (
                f"Rank {self._rank} waited {self.timeout:.0f} s for {who} while {self.doing}, and gives up."
            )
        deadline = time.monotonic() + 2 * self._period
        while len(absent := self._peers - set(self._in_state("lost", "alive"))) > 1:
            if time.monotonic() > deadline:
                break
            time.sleep(0.1)
        who = name_ranks(absent or self._peers)
        return (
            f"Rank {self._rank} lost its connection to {who} while {self.doing}. That rank has exited or "
            "was killed: look for the first error in its log."
        )

    # The log

    def _post(self, state: str, detail: str = "") -> None:
        with contextlib.suppress(RuntimeError):  # the store may have died with its rank
            assert self._store is not None
            cast(Any, self._store).append(_LOG, f"{self._rank}\t{state}\t{' '.join(detail.split())}\n")

    def _in_state(self, *states: str) -> dict[int, str]:
        """The peers whose latest state is one of `states`, with what they said."""
        assert self._store is not None
        try:
            lines = self._store.get(_LOG).decode().splitlines() if self._store.check([_LOG]) else []
        except RuntimeError:
            self._stop.set()
            return {}
        latest = {int(rank): (state, detail) for rank, state, detail in (line.split("\t") for line in lines)}
        return {
            rank: said for rank, (state, said) in latest.items() if state in states and rank != self._rank
        }

    # The thread

    def _run(self) -> None:
        posted = told = awaited_since = None
        answered = False
        while not self._stop.wait(self._period) and not self._failure:
            if _has_returned(self._owner):
                return self.close()
            since, now = self._since, time.monotonic()
            if posted is not None and posted != since:
                posted = None
                self._post("running")
            if not answered and self._in_state("lost"):
                answered = True
                self._post("alive")
            if since is not None:
                awaited_since = None
                if posted is None and now - since > NOTICE_SECONDS / 2:
                    posted = since
                    self._post("waiting", self.doing)
                if told != since and now - since > NOTICE_SECONDS - self._period:
                    told = since
                    self._tell_waiting()
            elif waiting := self._in_state("waiting"):
                awaited_since = awaited_since or now
                if told != awaited_since and now - awaited_since > NOTICE_SECONDS / 4:
                    told = awaited_since
                    self._tell_awaited(waiting)
            else:
                awaited_since = None

    def _tell_waiting(self) -> None:
        who = name_ranks(self._peers - set(self._in_state("waiting")) or self._peers)
        _notice(
            f"rank {self._rank} has waited {NOTICE_SECONDS:.0f} s for {who} while {self.doing}. Every rank "
            f"must take part in this. It keeps waiting, for {self.timeout:.0f} s in all."
        )

    def _tell_awaited(self, waiting: dict[int, str]) -> None:
        _notice(
            f"rank {self._rank} is busy or blocked at {_position_of(self._owner)}, and is awaited by "
            f"{name_ranks(waiting)} for {next(iter(waiting.values()))}."
        )
