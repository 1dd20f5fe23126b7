"""The checks of `checks.py`, on real torch_xla. One process runs them all, since each start compiles anew."""

import os
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from support.models import Stack, loss_of
from support.xla import ENVIRONMENT, run_checks

from composable_fsdp import fully_shard, load_checkpoint, save_checkpoint
from composable_fsdp._cli import main

FILE = Path(__file__).with_name("checks.py")
CHECKS = re.findall(r"^def (check_\w+)", FILE.read_text(), re.MULTILINE)
ON_FOUR = [name for name in CHECKS if re.search("zero3|hybrid|by_hand|graph_holds|checkpoints", name)]


def trained(steps):
    torch.manual_seed(1)
    model = Stack(1)
    model.head.weight = model.stem.weight
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3)
    for step in range(steps):
        optimizer.zero_grad()
        loss_of(model(torch.randn(4, 6, generator=torch.Generator().manual_seed(100 * step)))).backward()
        optimizer.step()
    return model, optimizer


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    done = {}

    def run(devices):
        if devices not in done:
            folder = tmp_path_factory.mktemp("checkpoints")
            save_checkpoint(folder / "eager", *trained(2), extra={"step": 2})
            with mock.patch.dict(os.environ, CHECKPOINTS=str(folder)):
                done[devices] = run_checks(FILE, devices, *(CHECKS if devices == 2 else ON_FOUR)), folder
        return done[devices]

    return run


@pytest.mark.parametrize(
    ("devices", "check"), [*((2, name) for name in CHECKS), *((4, name) for name in ON_FOUR)]
)
def test_on_every_device(runs, devices, check):
    output, _ = runs(devices)
    assert all(f"PASSED {check} on device {index}" in output for index in range(devices)), output


def load_on_eager_ranks(path):
    model, _ = trained(0)
    optimizer = torch.optim.AdamW(fully_shard(model).parameters())
    load_checkpoint(path, model, optimizer, restore_rng=False)
    return [
        (p.full_tensor().detach(), optimizer.state[p]["exp_avg"].full_tensor()) for p in model.parameters()
    ]


@pytest.mark.parametrize("devices", [2, 4])
def test_a_checkpoint_from_xla_loads_on_eager_ranks_and_consolidates(runs, wire, devices):
    _, folder = runs(devices)
    model, optimizer = trained(3)
    want = [(param.detach(), optimizer.state[param]["exp_avg"]) for param in model.parameters()]
    torch.testing.assert_close(wire(load_on_eager_ranks, folder / "xla", world=3), [want] * 3)
    assert main(["consolidate", str(folder / "xla"), str(folder / "model.pt")]) == 0
    torch.testing.assert_close(dict(torch.load(folder / "model.pt")), dict(model.state_dict()))


def test_a_device_that_raises_does_not_leave_the_others_waiting(tmp_path):
    script = tmp_path / "failing.py"
    script.write_text(
        "import torch, torch_xla\n"
        "from composable_fsdp import fully_shard\n"
        "def main(index):\n"
        "    model = fully_shard(torch.nn.Linear(2, 2), device_id=torch_xla.device())\n"
        "    assert index == 0, 'on purpose'\n"
        "    model.weight.full_tensor()\n"
        "if __name__ == '__main__':\n"
        "    torch_xla.launch(main)\n"
    )
    env = {**os.environ, **ENVIRONMENT, "CPU_NUM_DEVICES": "2"}
    done = subprocess.run([sys.executable, script], env=env, capture_output=True, text=True, timeout=120)
    assert "Rank 0 lost its connection to rank 1 while gathering weight" in done.stderr
