import argparse
import contextlib
import importlib.util
import math
import os
import random
import re
import signal
import subprocess
import sys
import time
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

SCRIPT = Path(__file__).parents[2] / "examples" / "pretrain.py"
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def arguments(out, steps):
    """An epoch has about six steps."""
    text = out.with_name("text")
    text.write_bytes(random.Random(0).randbytes(200) * 36)
    return ["--out", out, "--text", text, "--width", 16, "--depth", 2, "--steps", steps, "--save-every", 4]


@contextlib.contextmanager
def launched(out, steps, transport):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [
        *torchrun,
        "--nproc-per-node=2",
        "--max-restarts=100",
        SCRIPT,
        *map(str, arguments(out, steps)),
    ]
    env = os.environ | {"OMP_NUM_THREADS": "1", "COMPOSABLE_FSDP_TRANSPORT": transport}
    with (
        open(out.with_name("log"), "a") as log,
        subprocess.Popen(command, env=env, stdout=log, stderr=log) as job,
    ):
        try:
            yield job
            job.wait(200)
        finally:
            job.terminate()


def ranks_of(job):
    return [
        int(pid)
        for file in Path(f"/proc/{job.pid}/task").glob("*/children")
        for pid in file.read_text().split()
    ]


def newest_step(out):
    return max((int(path.name[5:]) for path in out.glob("checkpoints/step-*")), default=0)


def wait_until(job, condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert job.poll() is None and time.monotonic() < deadline
        time.sleep(0.005)


def wait_for_a_new_checkpoint(job, out, most_seconds=math.inf):
    before, start = newest_step(out), time.monotonic()
    wait_until(job, lambda: newest_step(out) > before or time.monotonic() - start > most_seconds)


@pytest.mark.parametrize(
    ("kills", "transport"),
    [
        (1, "shared-memory"),
        *(pytest.param(20, name, marks=pytest.mark.soak) for name in ("shared-memory", "collectives")),
    ],
)
def test_a_run_that_is_killed_and_preempted_ends_with_the_bytes_of_an_unbroken_one(
    tmp_path, kills, transport
):
    out, steps, chance = tmp_path / "broken", 60 + 36 * kills, random.Random(kills)
    with launched(tmp_path / "whole", steps, transport) as job:
        pass
    assert job.returncode == 0, (tmp_path / "log").read_text()

    with launched(out, steps, transport) as job:
        old = []
        for number in range(kills):
            wait_until(job, lambda old=old: len(set(ranks_of(job)) - set(old)) == 2)
            # Every fourth kill comes early, while the ranks import, connect or load.
            wait_for_a_new_checkpoint(job, out, chance.uniform(0, 5) if number % 4 == 3 else math.inf)
            time.sleep(chance.uniform(0, 0.1))
            os.kill(chance.choice(old := ranks_of(job)), signal.SIGKILL)
        wait_until(job, lambda: len(set(ranks_of(job)) - set(old)) == 2)
        wait_for_a_new_checkpoint(job, out)
        job.terminate()  # as a scheduler does
    log = (tmp_path / "log").read_text()
    assert re.findall(r"Stopped after step (\d+)", log) == [str(newest_step(out))], log

    with launched(out, steps, transport) as job:
        pass
    files = [folder / "model.safetensors" for folder in (out, tmp_path / "whole")]
    assert job.returncode == 0 and files[0].read_bytes() == files[1].read_bytes()
    assert sorted(os.listdir(out / "checkpoints")) == sorted(os.listdir(tmp_path / "whole" / "checkpoints"))
    assert float(re.search(r"Held-out loss (\S+)\. Wrote", log)[1]) < 5 and "tokens/s, peak" in log


def rows_trained_on(out, steps):
    spec = importlib.util.spec_from_file_location("pretrain", SCRIPT)
    spec.loader.exec_module(pretrain := importlib.util.module_from_spec(spec))
    pretrain.RANK, pretrain.WORLD = dist.get_rank(), dist.get_world_size()
    rows, forward = [], pretrain.Model.forward

    def noting(model, batch):
        rows.extend(batch[:, 0].tolist() if model.training else [])
        return forward(model, batch)

    pretrain.Model.forward = noting
    options = {"checkpoints": None, "steps": steps, "save_every": 9, "width": 4, "depth": 1}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*world size")
        pretrain.main(argparse.Namespace(text=out / "text", out=out, **options), torch.device("cpu"))
    return rows


def test_at_another_world_size_it_goes_on_at_the_next_sample(wire, tmp_path):
    """An epoch has 64 rows, each of one repeated byte, and the first 16 are held out."""
    (tmp_path / "text").write_bytes(b"".join(bytes([row]) * 65 for row in range(80)))
    runs = [wire(rows_trained_on, tmp_path, steps, world=world) for steps, world in [(1, 2), (3, 3)]]
    assert sorted(row for run in runs for rows in run for row in rows) == list(range(16, 80))


@pytest.mark.soak
def test_it_goes_on_at_another_world_size_and_on_the_simulated_accelerator(
    run_example, import_example, tmp_path
):
    run_example("pretrain.py", *arguments(out := tmp_path / "out", 4), ranks=2, simulated=True)
    run_example("pretrain.py", *arguments(out, 16))
    import_example("pretrain").Model(16, 2).load_state_dict(load_file(out / "model.safetensors"))
    assert newest_step(out) == 16
