"""torch's own engines train and save. By the recipes of docs/moving.md, we go on to the same losses."""

from unittest import mock

import accelerate
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from integrations.engines import OURS, TORCHS, engine
from integrations.launch import forget_accelerate
from support.models import Block, Stack
from support.ranks import on_wire
from support.recipes import follow
from torch.distributed import fsdp
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

from composable_fsdp import CheckpointError, fully_shard, load_checkpoint


def train(model, optimizer, steps):
    losses = []
    for step in steps:
        torch.manual_seed(10 * step + dist.get_rank())
        (loss := model(torch.randn(4, 6)).square().mean()).backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def under_fsdp2(model):
    for module in (*model.blocks, model):
        fsdp.fully_shard(module, mesh=dist.device_mesh.init_device_mesh("cpu", (dist.get_world_size(),)))
    return model


def under_fsdp1(model):
    return FSDP(model, auto_wrap_policy=ModuleWrapPolicy([Block]), device_id=torch.device("cpu"))


def save_sharded(model, optimizer, folder):
    weights, moments = get_state_dict(model, optimizer)
    dcp.save({"model": weights, "optimizer": moments}, checkpoint_id=folder / "old-run")


def save_files(weights, moments, folder):
    if dist.get_rank() == 0:
        torch.save(weights, folder / "model.pt")
        torch.save(moments, folder / "optimizer.pt")


def save_fsdp1_in_full(model, optimizer, folder):
    # Its copy to the CPU needs the weights to be elsewhere.
    on_device = fsdp.FullStateDictConfig(offload_to_cpu=False), fsdp.FullOptimStateDictConfig(False)
    with FSDP.state_dict_type(model, fsdp.StateDictType.FULL_STATE_DICT, *on_device):
        save_files(model.state_dict(), FSDP.optim_state_dict(model, optimizer), folder)


def save_ddp(model, optimizer, folder):
    save_files(model.state_dict(), optimizer.state_dict(), folder)


OLD_RUNS = {
    "fsdp2": (under_fsdp2, save_sharded, "dcp"),
    "fsdp1-sharded": (under_fsdp1, save_sharded, "dcp"),
    "fsdp1-full": (under_fsdp1, save_fsdp1_in_full, "fsdp1"),
    "ddp": (torch.nn.parallel.DistributedDataParallel, save_ddp, "ddp"),
}


@pytest.mark.parametrize(
    "name", ["fsdp2", "fsdp1-full", "ddp", pytest.param("fsdp1-sharded", marks=pytest.mark.soak)]
)
@on_wire
def test_a_run_goes_on_from_its_old_checkpoint(name, tmp_path):
    wrap, save, recipe = OLD_RUNS[name]
    with engine(TORCHS):
        torch.manual_seed(0)
        old = wrap(Stack())
        optimizer = torch.optim.AdamW(old.parameters(), 0.05, eps=1e-4)
        train(old, optimizer, range(2))
        save(old, optimizer, tmp_path)
        want = train(old, optimizer, range(2, 5))
        del old, optimizer
    dist.barrier()
    model = fully_shard(Stack(), policy={Block})
    optimizer = torch.optim.AdamW(model.parameters())
    if recipe == "dcp":
        with pytest.raises(CheckpointError, match=r"torch\.distributed\.checkpoint wrote it"):
            load_checkpoint(tmp_path / "old-run", model, optimizer)
    follow(recipe, tmp_path, model=model, optimizer=optimizer)
    torch.testing.assert_close(train(model, optimizer, range(2, 5)), want, rtol=1e-4, atol=1e-6)


@on_wire
def test_accelerate_takes_its_fsdp_path_on_cpus_only_after_the_recipe():
    def is_sharded():
        forget_accelerate()
        plugin = accelerate.FullyShardedDataParallelPlugin(fsdp_version=2)
        accelerator, model = accelerate.Accelerator(cpu=True, fsdp_plugin=plugin), Stack()
        model, _ = accelerator.prepare(model, torch.optim.SGD(model.parameters()))
        accelerator.wait_for_everyone()
        forget_accelerate()
        return fully_shard.state(model) is not None

    kept = mock.patch.object(accelerate.PartialState, "__init__", accelerate.PartialState.__init__)
    with engine(OURS), kept, mock.patch.object(dist, "barrier", dist.barrier):
        assert not is_sharded()
        follow("accelerate")
        assert is_sharded()
