"""A run that real DeepSpeed saved goes on here with the losses that it has there."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from integrations import on_deepspeed
from integrations.launch import as_under_torchrun, forget_accelerate
from integrations.on_deepspeed import SAVED_AT, STAGES, STEPS, adam, build, loss_of, train_llama
from support.recipes import follow
from torch import nn

from composable_fsdp import CheckpointError, fully_shard, load_checkpoint, load_pretrained
from composable_fsdp.integrations.deepspeed import load_universal
from composable_fsdp.integrations.transformers import ShardedTrainer

APART = Path(sys.prefix, "deepspeed")


def run_deepspeed(program, ranks, folder):
    if not APART.is_dir() and not os.environ.get("CI"):
        pytest.skip("`make test-integrations` installs DeepSpeed")
    env = os.environ | {"PYTHONPATH": str(APART), "DS_ACCELERATOR": "cpu", "GLOO_SOCKET_IFNAME": "lo"}
    launch = f"-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node {ranks}".split()
    command = [sys.executable, *launch, on_deepspeed.__file__, program, str(folder)]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=300, cwd=folder)
    assert done.returncode == 0, done.stderr
    return folder


@pytest.fixture(scope="session")
def runs(tmp_path_factory):
    return run_deepspeed("loop", 2, tmp_path_factory.mktemp("deepspeed"))


def go_on(run, flatten):
    with torch.device("meta"):
        model = build(1)
    optimizer = adam(fully_shard(model, policy={nn.Linear}, flatten_parameters=flatten))
    assert follow("deepspeed", run.parent, model=model, optimizer=optimizer)["step"] == SAVED_AT
    losses = []
    for step in range(SAVED_AT, STEPS):
        (loss := loss_of(model, model.offset, step)).backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    want = torch.load(run / f"losses-{dist.get_rank()}.pt")[SAVED_AT:]
    torch.testing.assert_close(losses, want, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("stage", STAGES)
def test_weights_and_adams_state_arrive_and_train_on_to_the_same_losses(wire, runs, stage):
    wire(go_on, runs / f"stage-{stage}/old-run", stage == 2)


def test_each_folder_of_deepspeeds_is_told_the_way_in(runs):
    run, model = runs / "stage-3/old-run", build(1)
    for folder, advice in {
        "": "ds_to_universal",
        "global_step3": "ds_to_universal",
        "universal": "Read it",
    }.items():
        with pytest.raises(CheckpointError, match=f"DeepSpeed.*{advice}.*load_universal"):
            load_checkpoint(run / folder, model)
    for load in (lambda: load_universal(run, model), lambda: load_pretrained(model, run / "global_step3")):
        with pytest.raises(CheckpointError, match="ds_to_universal"):
            load()


def test_what_does_not_fit_is_refused_and_changes_nothing(runs):
    folder, model = runs / "stage-2/old-run/universal", build(1)
    with pytest.raises(CheckpointError, match="does not fit this SGD"):
        load_universal(folder, model, torch.optim.SGD(model.parameters()))
    with pytest.raises(CheckpointError, match=r"state for 0\.bias.*which the optimizer lacks"):
        load_universal(folder, model, torch.optim.Adam(model[4].parameters()))
    with pytest.raises(CheckpointError, match=r"of another model\. It lacks: 5\.weight"):
        load_universal(folder, nn.Sequential(*model, nn.Linear(1, 1)))
    torch.testing.assert_close(model.state_dict(), build(1).state_dict())


def resume_the_trainer(folder):
    as_under_torchrun()
    forget_accelerate()
    return train_llama(
        ShardedTrainer, folder / "resumed", str(folder / f"checkpoint-{SAVED_AT}"), use_cpu=True
    )


@pytest.mark.soak
def test_the_trainer_resumes_a_converted_checkpoint(wire, tmp_path):
    run_deepspeed("trainer", 1, tmp_path)
    (losses,) = wire(resume_the_trainer, tmp_path, world=1)
    torch.testing.assert_close(losses, torch.load(tmp_path / "losses.pt"), rtol=1e-5, atol=1e-6)
