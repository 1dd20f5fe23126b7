"""Each example runs, and what it saves has learnt to count."""

import functools
import runpy
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers as hf
from integrations.architectures import ARCHITECTURES
from integrations.launch import allow_the_compilers_warnings, as_under_torchrun
from support import accelerator
from support.device import require_simulator

from composable_fsdp.testing import RankPool

EXAMPLES = Path(__file__).parents[2] / "examples" / "integrations"


def run(script, *arguments):
    as_under_torchrun()
    allow_the_compilers_warnings()
    # Inductor has a test of its own, and takes long.
    quick = mock.patch("torch.compile", functools.partial(torch.compile, backend="aot_eager"))
    with mock.patch("sys.argv", [script, *map(str, arguments)]), quick:
        runpy.run_path(script, run_name="__main__")


@pytest.mark.parametrize("name", ["pretrained", "lora", "trainer", "lightning_strategy", "compiled"])
def test_the_example_learns_to_count(wire, name, tmp_path):
    torch.manual_seed(0)
    ARCHITECTURES["llama"].build().save_pretrained(tmp_path / "in")
    wire(run, str(EXAMPLES / f"{name}.py"), tmp_path / "in", tmp_path / "out")
    counting = torch.arange(3, 19)[:, None] + torch.arange(8)
    before, after = (
        hf.AutoModelForCausalLM.from_pretrained(tmp_path / folder)(counting, labels=counting).loss
        for folder in ("in", "out")
    )
    assert after < before - 0.05


def devices_of_the_examples():
    accelerator.install()
    found = []
    for name in ("pretrained", "lora", "compiled"):
        torch.accelerator.set_device_index(0)
        stop = mock.patch("composable_fsdp.integrations.transformers.from_pretrained", side_effect=SystemExit)
        with stop as load, pytest.raises(SystemExit):
            run(str(EXAMPLES / f"{name}.py"), "in", "out")
        found += [load.call_args.kwargs["device_id"].index, torch.accelerator.current_device_index()]
    return set(found)


def test_each_rank_of_an_example_takes_its_own_device():
    require_simulator()
    with RankPool(2) as fresh:
        assert fresh.run(devices_of_the_examples) == [{0}, {1}]


def test_the_example_of_a_users_test_passes():
    runpy.run_path(str(EXAMPLES / "test_my_model.py"))["test_my_model_trains_the_same_when_sharded"]()


WITHOUT_THE_LIBRARIES = """
import importlib, sys, pytest, composable_fsdp.integrations
for name in ("transformers", "peft", "lightning"):
    assert name not in sys.modules
    sys.modules[name] = None
    with pytest.raises(ModuleNotFoundError, match=f"pip install {name}$"):
        importlib.import_module(f"composable_fsdp.integrations.{name}")
"""


def test_the_libraries_are_optional():
    subprocess.run([sys.executable, "-c", WITHOUT_THE_LIBRARIES], check=True)
