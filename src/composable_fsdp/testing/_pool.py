"""Rank processes that stay alive between tests: starting them costs far more than a small test does."""

import contextlib
import datetime
import faulthandler
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, TypeVar

import cloudpickle
import torch
import torch.distributed as dist

from .._transport.nccl import ask_for_launch_order, pose_as_host

T = TypeVar("T")

_GRACE_SECONDS = 1.0
"""How long the other ranks get to answer after one has failed."""


class RankError(AssertionError):
    """Some ranks raised, died or did not answer. `failures` holds what is known of each, by rank."""

    def __init__(self, failures: Mapping[int, str]) -> None:
        super().__init__("\n".join(f"--- rank {rank} ---\n{text}" for rank, text in failures.items()))
        self.failures = dict(failures)


class RankPool:
    """`world_size` processes with a default process group, on the CPU or on GPUs.

    They start on first use, and again after a failure.

    Args:
        world_size: The number of ranks.
        device_type: `"cpu"` or `"cuda"`. If there are more ranks than GPUs, they share them.
        initializer: Called once in each new rank.
    """

    def __init__(
        self, world_size: int, *, device_type: str = "cpu", initializer: Callable[[], object] | None = None
    ) -> None:
        if type(world_size) is not int or world_size < 1:
            raise ValueError(f"world_size must be a positive integer, not {world_size!r}.")
        self.world_size, self._device_type, self._initializer = world_size, device_type, initializer
        self._ranks: list[tuple[Any, Connection]] = []
        self._cleanup = contextlib.ExitStack()

    def run(
        self,
        function: Callable[..., T],
        *args: Any,
        env: Mapping[str, str] | None = None,
        timeout: float = 120,
    ) -> list[T]:
        """Call `function(*args)` on every rank, with `env` set, and return the results in rank order."""
        job = _dumps((function, args, dict(env or {})))
        try:
            if not self._ranks:
                self._start()
                # A job that closes the group would otherwise break a rank that is still connecting.
                self._collect(timeout)
            for _, pipe in self._ranks:
                pipe.send_bytes(job)
            return self._collect(timeout)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        while self._ranks:
            process, pipe = self._ranks.pop()
            process.kill()
            process.join()
            process.close()
            pipe.close()
        self._cleanup.close()

    def __enter__(self) -> "RankPool":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _start(self) -> None:
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["torch._dynamo", "torch.distributed.tensor", __name__])
        self._folder = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="ranks-")))
        initializer = _dumps(self._initializer)
        for rank in range(self.world_size):
            ours, theirs = context.Pipe()
            args = rank, self.world_size, self._device_type, self._folder, initializer, theirs
            process = context.Process(target=_serve, args=args, daemon=True)
            process.start()
            theirs.close()
            self._ranks.append((process, ours))

    def _collect(self, timeout: float) -> list[Any]:
        waiting = {pipe: rank for rank, (_, pipe) in enumerate(self._ranks)}
        results, failures, deadline = {}, {}, time.monotonic() + timeout
        while waiting and (ready := wait(list(waiting), max(deadline - time.monotonic(), 0))):
            for pipe in [pipe for pipe in waiting if pipe in ready]:
                rank = waiting.pop(pipe)
                try:
                    failure, results[rank] = cloudpickle.loads(pipe.recv_bytes())
                except (EOFError, ConnectionError):
                    failure = self._death_of(rank)
                if failure:
                    failures[rank] = failure
                    deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
        silence = "No answer." if failures else f"No answer in {timeout} s."
        if failures := failures | dict.fromkeys(waiting.values(), silence):
            raise RankError(failures)
        return [results[rank] for rank in range(self.world_size)]

    def _death_of(self, rank: int) -> str:
        """If it crashed, with the signal and the stack of each of its threads."""
        crash = self._folder / f"crash-{rank}"
        return f"The process died.\n{crash.read_text() if crash.exists() else ''}".strip()


def _dumps(value: object) -> bytes:
    """A rank can't always import a test module by its name, so what such a module defines goes by value."""
    for name, module in list(sys.modules.items()):
        last = name.rpartition(".")[2]
        is_test = last.startswith(("test_", "conftest")) or last.endswith("_test")
        if is_test and getattr(module, "__name__", None) == name:
            cloudpickle.register_pickle_by_value(module)
    return bytes(cloudpickle.dumps(value))


def take_gpu(rank: int, size: int) -> None:
    if size > torch.cuda.device_count():
        pose_as_host(rank, loopback=True)
    torch.cuda.set_device(rank % torch.cuda.device_count())


def _serve(
    rank: int, size: int, device_type: str, folder: Path, initializer: bytes, pipe: Connection
) -> None:
    faulthandler.enable(os.open(folder / f"crash-{rank}", os.O_WRONLY | os.O_CREAT))
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size))
    if sys.platform == "linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        # Where ranks outnumber cores, gloo's thread otherwise preempts the holder of a lock and spins on it.
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    torch.set_num_threads(1)
    if device_type == "cuda":
        take_gpu(rank, size)
        ask_for_launch_order()
    dist.init_process_group(
        "cpu:gloo,cuda:nccl" if device_type == "cuda" else "gloo",
        init_method=f"file://{folder}/store",
        rank=rank,
        world_size=size,
        timeout=datetime.timedelta(minutes=10),
    )
    if initialize := cloudpickle.loads(initializer):
        initialize()
    with contextlib.suppress(EOFError):
        pipe.send_bytes(cloudpickle.dumps((None, None)))
        while True:
            pipe.send_bytes(_answer(pipe.recv_bytes()))


def _answer(job: bytes) -> bytes:
    environment = dict(os.environ)
    try:
        function, args, env = cloudpickle.loads(job)
        os.environ.update(env)
        return bytes(cloudpickle.dumps((None, function(*args))))
    except BaseException:
        return bytes(cloudpickle.dumps((traceback.format_exc(), None)))
    finally:
        os.environ.clear()
        os.environ.update(environment)
