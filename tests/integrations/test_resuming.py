"""The files of a Trainer with FSDP go into any layout, on any device, and bad ones change nothing."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from support.models import Block, Stack
from torch.distributed.checkpoint.state_dict import get_state_dict

from composable_fsdp import CheckpointError, full_state_dict, fully_shard
from composable_fsdp.integrations.transformers._resuming import load_foreign

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def step(model, optimizer):
    inputs = torch.arange(24.0).view(4, 6).sin()
    model(inputs).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


def old_run(folder, sharded):
    """Returns the weights one step after the save."""
    torch.manual_seed(0)
    model = Stack()
    step(model, optimizer := torch.optim.AdamW(model.parameters(), 0.05, eps=1e-3))
    weights, moments = get_state_dict(model, optimizer)
    if sharded:
        dcp.save({"model": weights}, checkpoint_id=folder / "pytorch_model_fsdp_0", no_dist=True)
        dcp.save({"optimizer": moments}, checkpoint_id=folder / "optimizer_0", no_dist=True)
    else:
        count = moments["state"]["stem.weight"]["step"]  # FSDP1 saves one for a whole unit.
        state = {name: entry | {"step": count} for name, entry in moments["state"].items()}
        torch.save(weights, folder / "pytorch_model_fsdp.bin")
        torch.save(moments | {"state": state}, folder / "optimizer.bin")
    step(model, optimizer)
    return model.state_dict()


def go_on(folder):
    results = []
    for flatten in (False, True):
        model = fully_shard(Stack(), policy={Block}, flatten_parameters=flatten)
        load_foreign(folder, model, optimizer := torch.optim.AdamW(model.parameters()))
        step(model, optimizer)
        results.append(full_state_dict(model))
    return results


@pytest.mark.transports("collectives")
@pytest.mark.parametrize("sharded", [False, True])
def test_the_next_step_is_the_old_runs(ranks, tmp_path, sharded):
    want = old_run(tmp_path, sharded)
    torch.testing.assert_close(ranks(go_on, tmp_path)[0], [want, want], rtol=1e-4, atol=1e-5)


def refusals(folder):
    model = fully_shard(Stack())
    before, params = full_state_dict(model), list(model.parameters())
    with pytest.raises(CheckpointError, match="none of the saved groups"):
        load_foreign(folder, model, torch.optim.AdamW([{"params": params[:1]}, {"params": params[1:]}]))
    with pytest.raises(CheckpointError, match=r"of another model.*The model lacks: blocks\.2"):
        load_foreign(folder, fully_shard(Stack(2)), None)
    if torch.distributed.get_rank() == 0:
        next((folder / "optimizer_0").glob("*.distcp")).unlink()
    with pytest.raises(CheckpointError, match="optimizer_0 can't be read: FileNotFoundError"):
        load_foreign(folder, model, torch.optim.AdamW(params))
    torch.testing.assert_close(full_state_dict(model), before, rtol=0, atol=0)


def test_what_does_not_fit_or_is_lost_is_refused_on_all_ranks(wire, tmp_path):
    old_run(tmp_path, sharded=True)
    wire(refusals, tmp_path)
