"""A checkpoint of torch_xla's own FSDP comes in by the way that `load_checkpoint` names."""

import os
import subprocess
import sys

import pytest
import torch
from support.recipes import follow
from support.xla import ENVIRONMENT, run_checks
from torch import nn

from composable_fsdp import (
    CheckpointError,
    full_state_dict,
    fully_shard,
    load_checkpoint,
)


def build(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 5), nn.Linear(5, 3))


def check_xla_fsdp_saves():
    import torch_xla
    import torch_xla.core.xla_model as xm
    import torch_xla.runtime as xr
    from torch_xla.distributed.fsdp import XlaFullyShardedDataParallel

    model = XlaFullyShardedDataParallel(STARTS.pop().to(torch_xla.device()))
    saved = {"model": model.state_dict(), "shard_metadata": model.get_shard_metadata()}
    name = f"run_rank-{xr.global_ordinal():08}-of-{xr.world_size():08}.pth"
    xm.save(saved, os.path.join(os.environ["FOLDER"], name), master_only=False)


STARTS = [build(0), build(0)]
"""Made here, since the devices are threads that share one random generator."""


def test_the_weights_arrive(tmp_path, monkeypatch):
    monkeypatch.setenv("FOLDER", str(tmp_path))
    output = run_checks(__file__, 2, "check_xla_fsdp_saves")
    model = fully_shard(build(1))
    assert len(os.listdir(tmp_path)) == 2, output
    with pytest.raises(CheckpointError, match=r"torch_xla's FSDP wrote it.*consolidate_sharded_ckpts"):
        load_checkpoint(tmp_path, model)
    command = [sys.executable, "-m", "torch_xla.distributed.fsdp.consolidate_sharded_ckpts"]
    options = ["--ckpt_prefix", f"{tmp_path}/run", "--ckpt_suffix", "_rank-*-of-*.pth"]
    subprocess.run([*command, *options], env=os.environ | ENVIRONMENT, check=True, capture_output=True)
    follow("torch_xla", tmp_path, model=model)
    torch.testing.assert_close(full_state_dict(model), build(0).state_dict(), rtol=0, atol=0)
