"""Fresh rank processes that a benchmark drives call by call, and watches from outside. Linux only."""

import ctypes
import gc
import multiprocessing
import os
import signal
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable
from multiprocessing import connection
from pathlib import Path
from typing import Any

import torch
import torch._dynamo  # Optimizers import it on first use, which would count as their time and memory.
import torch.distributed as dist

MIB = 2**20
PATIENCE = 600
"""Seconds that one call may take."""
_PR_SET_PDEATHSIG = 1


class RankError(Exception):
    """A rank raised, died or hung."""


def kernel_mib(file: str, *fields: str) -> float:
    """The sum of some `Name: 123 kB` lines of a file under /proc."""
    lines = dict(line.split(":", 1) for line in Path(file).read_text().splitlines())
    return sum(int(lines[field].split()[0]) for field in fields) / 1024


def _serve(pipe: Any, rank: int, world: int, backend: str, store: str, enter: Any) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # No rank outlives a killed benchmark.
    gc.freeze()  # A full collection would copy the pages of all libraries, which count as its memory.
    warnings.simplefilter("ignore")
    os.dup2(2, 1)  # Libraries chatter, and the standard output is for the table.
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world), GLOO_SOCKET_IFNAME="lo")
    os.environ.pop("COMPOSABLE_FSDP_TRANSPORT", None)
    torch.set_num_threads(1)  # as torchrun does
    try:
        if enter:
            enter(rank)
        if backend == "nccl":
            from composable_fsdp.testing._pool import take_gpu

            take_gpu(rank, world)
        if backend != "none":
            dist.init_process_group(backend, init_method=f"file://{store}", rank=rank, world_size=world)
        kept = result = None
        while True:
            pipe.send((None, result))
            what, args = pipe.recv()
            if isinstance(what, str):
                result = getattr(kept, what)(*args)
            elif isinstance(what, type):
                kept, result = what(*args), None
            else:
                result = what(*args)
    except Exception:
        pipe.send((traceback.format_exc(), None))
        pipe.poll(PATIENCE)  # To exit now would fail the peers too, and hide the cause.


class Ranks:
    """`with Ranks(2) as ranks: ranks.call(Trainer, ...); ranks.call("step")`

    A call takes a function, a class, or the name of a method of the object that the last class made.
    `enter(rank)` runs in each process before it connects.
    """

    def __init__(self, world: int, backend: str = "gloo", enter: Callable[[int], None] | None = None) -> None:
        self.world, self._backend, self._enter = world, backend, enter
        self.processes: list[Any] = []
        self._pipes: list[Any] = []
        self.peak_mib = 0.0
        """The most that memory has grown during watched calls since the ranks connected, per rank."""

    def __enter__(self) -> "Ranks":
        # Forking saves importing torch again for each trial, but CUDA does not survive it.
        context = multiprocessing.get_context("spawn" if self._backend == "nccl" else "fork")
        self._folder = tempfile.TemporaryDirectory()
        try:
            for rank in range(self.world):
                mine, theirs = context.Pipe()
                args = (theirs, rank, self.world, self._backend, f"{self._folder.name}/store", self._enter)
                process = context.Process(target=_serve, args=args, daemon=True)
                process.start()
                theirs.close()
                self.processes.append(process)
                self._pipes.append(mine)
            self._collect(watch=False)
            self._idle_mib = self._memory()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        for process in self.processes:
            process.kill()
        for process, pipe in zip(self.processes, self._pipes, strict=True):
            process.join()
            pipe.close()
        self._folder.cleanup()

    def call(self, what: Any, *args: Any, watch: bool = False) -> list[Any]:
        """Each rank's result. Watching memory takes CPU time, so a watched call must not be timed."""
        for pipe in self._pipes:
            pipe.send((what, args))
        return self._collect(watch)

    def _collect(self, watch: bool) -> list[Any]:
        results: dict[int, Any] = {}
        deadline = time.monotonic() + PATIENCE
        while waiting := [pipe for rank, pipe in enumerate(self._pipes) if rank not in results]:
            if time.monotonic() > deadline:
                raise RankError(f"no answer in {PATIENCE} s")
            for pipe in connection.wait(waiting, 0.002 if watch else 1):
                rank = self._pipes.index(pipe)
                try:
                    error, results[rank] = pipe.recv()
                except EOFError:
                    self.processes[rank].join()
                    error = f"rank {rank} died with exit code {self.processes[rank].exitcode}"
                if error:
                    raise RankError(error)
            if watch:
                self.peak_mib = max(self.peak_mib, self._memory() - self._idle_mib)
        return [results[rank] for rank in range(self.world)]

    def _memory(self) -> float:
        """Proportional set size, so that a shared page counts once.

        This process counts too, as its share grows when a rank copies a page that it inherited. Pages of
        files don't: they are library code, whose share depends on what else runs on the machine.
        """
        pids = [os.getpid(), *(process.pid for process in self.processes)]
        try:
            total = sum(kernel_mib(f"/proc/{pid}/smaps_rollup", "Pss_Anon", "Pss_Shmem") for pid in pids)
        except (ProcessLookupError, FileNotFoundError):
            return 0.0  # A rank has died, which its pipe is about to tell.
        return total / self.world
