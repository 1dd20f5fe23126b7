"""Lets the workers of a `DataLoader` outlive the signal that asks their rank to save and stop.

torchrun signals a rank's process group, and Slurm all of its processes. A worker that dies makes torch raise
in the rank, wherever that is, so the rank never gets to its save.

Note [Shielding workers]: a worker may be older than the manager, and only its own code can change how it
takes a signal. So every worker starts with a handler for `_LOOK`, a signal that does nothing by default, and
is otherwise as torch makes it. At `_LOOK` it finds out from a pipe whether to ignore the stop signals. torch
ends a stuck worker with SIGTERM, so its handler for that is also put on `_END`, which the rank sends instead.
"""

import contextlib
import ctypes
import functools
import multiprocessing
import multiprocessing.resource_tracker
import os
import signal
import weakref
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any

from torch.utils.data._utils import signal_handling, worker

STOP_SIGNALS = signal.SIGTERM, signal.SIGUSR1
_LOOK = signal.SIGURG
_END = getattr(signal, "SIGRTMAX", signal.SIGUSR2)
_HELD = *STOP_SIGNALS, _LOOK
"""Blocked in a worker until it has its handlers."""
_ACTION_BYTES = 256
"""More than `struct sigaction` has on any system."""
_SERVER_IS_GONE = 255
"""The exit code that multiprocessing gives to all children of a fork server that has died."""


class _Loaders:
    """One process's workers, and who wants them shielded. The pipe is not empty while anybody does."""

    def __init__(self) -> None:
        self.workers = weakref.WeakSet[BaseProcess]()
        self.askers: set[object] = set()
        self.reader, self.writer = multiprocessing.Pipe(duplex=False)

    def tell_workers(self) -> None:
        for process in list(self.workers):
            with contextlib.suppress(ValueError, ProcessLookupError):  # It is closed, or has just ended.
                if process.is_alive() and process.pid:
                    _take_over(process)
                    os.kill(process.pid, _LOOK)


@functools.cache
def _loaders_of(process_id: int) -> _Loaders:
    """A forked process must not take its parent's for its own."""
    return _Loaders()


def shield(asker: object) -> None:
    """Until `unshield`, this process's workers ignore the stop signals, whenever they were started."""
    loaders = _loaders_of(os.getpid())
    if not loaders.askers:
        loaders.writer.send_bytes(b"")
        loaders.tell_workers()
    loaders.askers.add(asker)


def unshield(asker: object) -> None:
    loaders = _loaders_of(os.getpid())
    if loaders.askers == {asker}:
        loaders.reader.recv_bytes()
        loaders.tell_workers()
    loaders.askers.discard(asker)


def install() -> None:
    """Wrap the start of a process. One that is not the worker of a data loader starts as it always does."""
    original = BaseProcess.start

    @functools.wraps(original)
    def start(process: Any) -> None:
        target = getattr(process, "_target", None)
        is_loader = str(getattr(target, "__module__", "")).startswith(("torch.utils.data.", "torchdata."))
        if is_loader and getattr(target, "__name__", "") == "_worker_loop":
            _start_worker(process, original)
        else:
            original(process)

    BaseProcess.start = start  # type: ignore[method-assign, assignment]


def _start_worker(process: Any, start: Callable[[BaseProcess], None]) -> None:
    loaders, method = _loaders_of(os.getpid()), process._start_method or multiprocessing.get_start_method()
    process._target = functools.partial(_run_worker, loaders.reader, method, process._target)
    if method == "spawn":
        multiprocessing.resource_tracker.ensure_running()  # To start it unblocks SIGTERM.
    # The worker inherits the mask. So would a fork server, and then all of the program's later processes.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, () if method == "forkserver" else _HELD)
    try:
        start(process)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    loaders.workers.add(process)
    if loaders.askers:
        _take_over(process)


def _take_over(process: Any) -> None:
    """The loader and the interpreter's exit both end a worker through these methods."""
    handle: Any = weakref.proxy(process._popen)
    handle.terminate = lambda: handle._send_signal(_END)
    if handle.method == "forkserver":
        handle.poll = functools.partial(_poll_without_server, handle, type(process._popen).poll)


def _poll_without_server(handle: Any, poll: Callable[..., int | None], flag: int = os.WNOHANG) -> int | None:
    """The stop signal kills the fork server, and its children live on."""
    if handle.returncode is None and poll(handle, flag) == _SERVER_IS_GONE:
        with contextlib.suppress(OSError):
            os.kill(handle.pid, 0)
            handle.returncode = None
    code: int | None = handle.returncode
    return code


# In the worker


def _run_worker(
    switch: Connection, method: str, loop: Callable[..., None], *args: Any, **kwargs: Any
) -> None:
    set_torchs_handlers = signal_handling._set_worker_signal_handlers

    def set_handlers() -> None:
        set_torchs_handlers()
        _follow(switch)

    signal_handling._set_worker_signal_handlers = set_handlers
    if method == "forkserver" and (rank := multiprocessing.parent_process()):
        watchdog: Any = worker.ManagerWatchdog  # It watches the parent, which here is only the server.
        watchdog.is_alive = lambda _: rank.is_alive()
    loop(*args, **kwargs)


def _follow(switch: Connection) -> None:
    """torch's handler is written in C, so only `sigaction` can copy it and put it back."""
    libc, earlier = ctypes.CDLL(None), dict[int, Any]()

    def action_of(number: int) -> Any:
        libc.sigaction(number, None, action := ctypes.create_string_buffer(_ACTION_BYTES))
        return action

    def look(*_: object) -> None:
        is_shielded = switch.poll()
        for number in STOP_SIGNALS:
            if is_shielded and number not in earlier:
                earlier[number] = action_of(number)
                # A handler that does nothing. The programs that the worker runs would inherit SIG_IGN.
                libc.signal(number, libc.getpid)
            elif not is_shielded and number in earlier:
                libc.sigaction(number, earlier.pop(number), None)

    libc.sigaction(_END, action_of(signal.SIGTERM), None)
    signal.signal(_LOOK, look)
    signal.siginterrupt(_LOOK, False)
    look()
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _HELD)
