"""The workers of a data loader outlive the signal that stops a run, and still end with their loader."""

import multiprocessing
import os
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

import composable_fsdp  # noqa: F401

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")]
PROGRAM = Path(__file__).with_name("preempted.py")


@pytest.mark.parametrize(
    ("method", "loader"),
    [
        ("fork", "torch"),
        ("forkserver", "torch"),
        pytest.param("spawn", "torch", marks=pytest.mark.soak),
        pytest.param("fork", "torchdata", marks=pytest.mark.soak),
    ],
)
def test_workers_give_batches_after_a_signal_to_the_whole_process_group(tmp_path, method, loader):
    if loader == "torchdata":
        pytest.importorskip("torchdata")
    command = [sys.executable, PROGRAM, method, loader, tmp_path]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(command, text=True, start_new_session=True, **pipes) as rank:
        try:
            assert rank.stdout.readline() == "training\n", rank.stderr.read()
            for number in (signal.SIGTERM, signal.SIGUSR1):
                os.killpg(rank.pid, number)
            # The pipes close only once the workers have ended too.
            output, errors = rank.communicate("go on\n", timeout=200)
        except BaseException:
            os.killpg(rank.pid, signal.SIGKILL)
            raise
    assert (rank.returncode, output) == (0, "saved [1]\n") and "RuntimeError" not in errors, errors


def test_another_worker_loop_of_torchs_starts_as_it_always_does():
    """It would never set a loader's handlers, and so keep the stop signals blocked for good."""

    def _worker_loop():
        pass

    _worker_loop.__module__ = "torch.testing._internal.common_distributed"
    process, targets = multiprocessing.get_context("fork").Process(target=_worker_loop), []
    process._Popen = lambda process: targets.append(process._target) or mock.Mock()
    process.start()
    assert targets == [_worker_loop]
