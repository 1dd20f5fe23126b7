"""Finishes a save on a thread, while training goes on.

The thread can't use the runtime's control plane, whose messages must come in one order. So each rank keeps a
note in the shared folder. A note has its full size from the start, and so can tell of a full disk.
"""

import contextlib
import errno
import functools
import importlib
import json
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from typing import Any

from .._errors import CheckpointError
from .folder import Draft, sweep
from .group import CheckpointGroup, Report, attempt, verdict
from .locations import Location, exists, overwrite, remove
from .remote import RemotePath
from .tensorfile import started
from .visibility import appears, exists_now

SILENCE_SECONDS = 120.0
"""A rank whose note has not changed for this long is taken to be dead, even if it is still connected."""
_BEAT_SECONDS = 2.0
SUSPICION_SECONDS = 5.0
"""After so much silence, a broken connection is proof enough. A rank that has merely hung up still beats."""
_NOTE_BYTES = 32768
_SHORTEST_PAUSE = 0.01
"""Between two looks at a note. It doubles up to a beat, since all ranks look at one file system."""

_running: dict[Future[None], tuple[object, Location]] = {}


def wait_for_saves(runtime: object, path: Location) -> None:
    """Wait for this process's background saves by these ranks, or to this path."""
    wait([future for future, (by, to) in _running.copy().items() if by is runtime or to == path])


@functools.cache
def _finish_before_pools_close() -> None:
    """A store's library needs thread pools, which Python closes before it waits for the program's threads."""
    with contextlib.suppress(RuntimeError):  # It is ending already.
        importlib.import_module("concurrent.futures.thread")
        threading._register_atexit(lambda: wait(list(_running)))  # type: ignore[attr-defined]


class Background:
    """One save that goes on beside training. It owns the thread, and this rank's progress note on disk.

    All ranks make it together. After `start` they write, report and learn the result without any collective.
    """

    def __init__(self, group: CheckpointGroup, draft: Draft) -> None:
        self._group, self._draft = group, draft
        self._said: dict[str, Any] = {"beat": 0}
        self._lock = threading.Lock()
        draft.notes.mkdir(exist_ok=True)
        self._note(group.rank).write_bytes(b" " * _NOTE_BYTES)
        self._has_left = False
        self._found: set[int] = set()

    def start(self, write: Callable[[], Any], commit: Callable[[list[Any]], None]) -> Future[None]:
        future: Future[None] = Future()
        future.set_running_or_notify_cancel()
        _running[future] = self._group.runtime, self._draft.path
        future.add_done_callback(_running.pop)
        heart = contextlib.ExitStack()
        heart.enter_context(self._beating())  # now, since the program may end before the thread runs

        def run() -> None:
            try:
                with heart:
                    self._run(write, commit)
            except BaseException as error:
                if self._group.rank == 0 or not isinstance(error, CheckpointError):
                    print(f"composable_fsdp: in the background, {error}", file=sys.stderr, flush=True)
                future.set_exception(error)
            else:
                future.set_result(None)

        # Not a daemon: a program that ends waits for its last checkpoint.
        if isinstance(self._draft.path, RemotePath):
            _finish_before_pools_close()
        if not started(threading.Thread(target=run, name="composable_fsdp save", daemon=False)):
            run()
        return future

    def _run(self, write: Callable[[], Any], commit: Callable[[list[Any]], None]) -> None:
        group = self._group
        report, error = attempt(write)
        if group.rank:
            self._say(report=report)
            (outcome,) = self._hear([0], "outcome")
            self._say(leaving={})
            problem = outcome.get("value") or verdict(group.api, group.ranks[:1], [outcome])
            if "gone" not in outcome:
                self._hear([0], "nothing")  # until the first rank has tidied up, and its note is gone
        else:
            reports = [report, *self._hear(list(range(1, group.size)), "report")]
            if not (problem := verdict(group.api, group.ranks, reports)):
                report, error = attempt(lambda: commit([said["value"] for said in reports]))
                problem = verdict(group.api, group.ranks[:1], [report])
            self._say(outcome={"value": problem})
            if all(reports):  # Else some still write. Their files stay marked, and a later save clears them.
                self._tidy([rank for rank in range(1, group.size) if "gone" not in reports[rank]], problem)
        if problem:
            raise CheckpointError(problem) from error

    def _tidy(self, living: list[int], problem: str | None) -> None:
        self._hear(living, "leaving")
        with self._lock:
            self._has_left = True
        sweep(self._draft.path, self._draft.identity if problem else None)
        with contextlib.suppress(OSError):
            remove(self._draft.notes)

    def _note(self, rank: int) -> Location:
        return self._draft.notes / str(rank)

    def _say(self, **news: Any) -> None:
        """A rank that can't even do this falls silent, which the others notice."""
        with self._lock, contextlib.suppress(OSError):
            if self._has_left:  # In a store, a note that is written again is there again.
                return
            self._said.update(news, beat=self._said["beat"] + 1)
            overwrite(self._note(self._group.rank), json.dumps(self._said).encode(), _NOTE_BYTES)
            self._has_left = "leaving" in self._said

    @contextlib.contextmanager
    def _beating(self) -> Iterator[None]:
        stop = threading.Event()

        def beat() -> None:
            while not stop.wait(_BEAT_SECONDS):
                self._say()

        thread = threading.Thread(target=beat, name="composable_fsdp heartbeat", daemon=True)
        beats = started(thread)
        try:
            yield
        finally:
            stop.set()
            if beats:
                thread.join()

    def _hear(self, ranks: list[int], key: str) -> list[Report]:
        """What each says. Once one is gone the save is lost, so those that are still at work get `{}`."""
        heard: dict[int, Report] = {}
        beats: dict[int, tuple[int | None, float]] = dict.fromkeys(ranks, (None, time.monotonic()))
        pause = _SHORTEST_PAUSE
        while True:
            silences = {}
            for rank in [rank for rank in ranks if rank not in heard]:
                now, said = time.monotonic(), self._read(rank)
                if said is None:
                    heard[rank] = _gone(f"{self._draft.notes} was removed, as another save there would.")
                elif key in said:
                    heard[rank] = dict(said[key])
                elif "beat" in said and said["beat"] != beats[rank][0]:
                    beats[rank], silences[rank] = (said["beat"], time.monotonic()), 0.0
                else:
                    silences[rank] = now - beats[rank][1]
                if said and said.get("suspects"):
                    self._a_connection_is_broken()
            heard |= self._dead_among(silences)
            is_lost = key == "report" and any("gone" in report for report in heard.values())
            if is_lost or len(heard) == len(ranks):
                return [heard.get(rank, {}) for rank in ranks]
            time.sleep(pause)
            pause = min(2 * pause, _BEAT_SECONDS)

    def _read(self, rank: int) -> dict[str, Any] | None:
        """None if the note has been removed, and empty if it can't be read just now."""
        try:
            # Where this rank's own note is gone, the folder was removed, and no other is worth a wait.
            own, note = self._note(self._group.rank), self._note(rank)
            if rank not in self._found and not (exists_now(note) or (exists(own) and appears(note))):
                return None
            self._found.add(rank)
            return dict(json.loads(note.read_bytes()))
        except OSError as error:
            return None if isinstance(error, FileNotFoundError) or error.errno == errno.ESTALE else {}
        except ValueError:
            return {}  # caught half written

    def _dead_among(self, silences: dict[int, float]) -> dict[int, Report]:
        """It is given the seconds for which each rank's note has not changed."""
        if (runtime := self._group.runtime) and runtime.comm.watchdog.failure:
            return dict.fromkeys(silences, _gone("The job has lost a rank."))
        suspects = [rank for rank, seconds in silences.items() if seconds >= SUSPICION_SECONDS]
        if self._group.rank == 0 and bool(suspects) != self._said.get("suspects", False):
            self._say(suspects=bool(suspects))
        if suspects and self._a_connection_is_broken():
            problem = "It has lost its connection, and has stopped writing: look for an error in its log."
            return dict.fromkeys(suspects, _gone(problem))
        problem = f"It has given no sign of life for {SILENCE_SECONDS:.0f} s."
        return {rank: _gone(problem) for rank, seconds in silences.items() if seconds >= SILENCE_SECONDS}

    def _a_connection_is_broken(self) -> bool:
        """In a large job only some ranks are linked to the dead one. They leave word for the others."""
        word, runtime = self._draft.notes / "broken", self._group.runtime
        is_broken = runtime is not None and runtime.comm.watchdog.peer_is_gone()
        with contextlib.suppress(OSError):
            if exists_now(word):
                return True
            if is_broken:
                word.touch()
        return is_broken


def _gone(problem: str) -> Report:
    return {"problem": problem, "gone": 1}
