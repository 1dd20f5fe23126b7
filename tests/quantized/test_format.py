"""Checkpoints that releases have written. Never write these folders again."""

from pathlib import Path

import bitsandbytes as bnb
import pytest
import torch
import torchao.optim as ao
from safetensors.torch import load_file
from support.ranks import on_wire
from torch import nn
from torch.testing import assert_close

from composable_fsdp import fully_shard, load_checkpoint
from composable_fsdp.testing import whole

HERE = Path(__file__).parent
pytestmark = pytest.mark.cpu_only(reason="the expected weights are a CPU's")


def started(*, quantized):
    """Format 1 has bitsandbytes' state as its steps gathered it. Format 2 has parts, and a 4-bit weight."""
    model = nn.Sequential(nn.Linear(64, 64, bias=False))
    optimizers = {"bnb": bnb.optim.AdamW8bit(model.parameters(), eps=1e-4)}
    if quantized:
        model.append(bnb.nn.Linear4bit(64, 64, bias=False, quant_type="nf4").to("cpu"))
        optimizers["ao"] = ao.AdamW4bit([model[0].weight], eps=1e-4)
    return fully_shard(model), optimizers


def step(model, optimizers, number):
    model(torch.arange(256.0).add(number).sin().view(4, 64)).square().mean().backward()
    for optimizer in optimizers.values():
        optimizer.step()
    model.zero_grad()
    return whole(model[0].weight)


@pytest.mark.parametrize("version", [1, 2])
@on_wire
def test_it_resumes(version):
    run = started(quantized=version > 1)
    load_checkpoint(HERE / f"format-{version}", *run)
    expected = load_file(HERE / f"format-{version}" / "next-step.safetensors")["weight"]
    assert_close(step(*run, 2), expected, atol=1e-5, rtol=0)
