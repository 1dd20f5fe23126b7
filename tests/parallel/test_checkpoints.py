"""Checkpoints and state dicts across meshes. `format-2/` was written once, and is never written again."""

import functools
import json
import math
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from support.models import Block, Stack, by_block, loss_of
from support.parallel import ParallelTwins, batch_of, distribute, grid, parallelize, tensor_parallel
from support.ranks import on_ranks
from torch import nn
from torch.distributed import fsdp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.placement_types import _StridedShard
from torch.testing import assert_close

from composable_fsdp import (
    CheckpointError,
    full_state_dict,
    fully_shard,
    iter_full_state,
    load_checkpoint,
    load_full_state_dict,
    load_pretrained,
    load_sharded_state_dict,
    save_checkpoint,
    sharded_state_dict,
)
from composable_fsdp._checkpoint import manifest
from composable_fsdp._cli import main
from composable_fsdp.testing import whole

pytestmark = pytest.mark.filterwarnings("ignore:.*world size")
KEPT = Path(__file__).parents[1] / "checkpoint" / "format-2"

MESHES = {
    "2 x 2": (4, tensor_parallel),
    "2 x 2, flat": (4, functools.partial(tensor_parallel, sequence=True, flatten_parameters=True)),
    "1 x 4": (4, functools.partial(tensor_parallel, dp=1, tp=4)),
    "1 x 2": (2, functools.partial(tensor_parallel, dp=1)),
    "3": (3, by_block()),
}


def adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=0.1)


def step(model, optimizer, number=0):
    loss_of(model(batch_of(0, number))).backward()
    optimizer.step()
    optimizer.zero_grad()


def resumed(source, target, shard):
    """Takes a step from `source`, and saves that."""
    model = shard(Stack(1))
    optimizer = adamw(model)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*world size")
        number = load_checkpoint(source, model, optimizer, restore_rng=False).extra
    step(model, optimizer, number)
    save_checkpoint(target, model, optimizer, extra=number + 1, blocking=False).result()


@pytest.mark.transports("collectives")
def test_a_run_passes_through_every_mesh_and_ends_in_one_plain_process(ranks, tmp_path):
    torch.manual_seed(0)
    reference, model = Stack(1), Stack(1)
    optimizer = adamw(reference)
    save_checkpoint(tmp_path / "0", reference, optimizer, extra=0)
    for number, (world, shard) in enumerate(MESHES.values()):
        step(reference, optimizer, number)
        ranks(resumed, tmp_path / str(number), tmp_path / str(number + 1), shard, world=world)
        loaded = adamw(model)
        load_checkpoint(tmp_path / str(number + 1), model, loaded, restore_rng=False)
        assert_close(model.state_dict(), reference.state_dict(), atol=1e-4, rtol=0)
        assert_close(loaded.state_dict()["state"], optimizer.state_dict()["state"], atol=1e-4, rtol=0)
    assert [manifest.read(tmp_path / name)["version"] for name in "015"] == [1, 2, 1]


@pytest.mark.parametrize("hidden", [7, 8])
@on_ranks(world=4)
def test_every_state_dict_loads_back(hidden):
    twins = ParallelTwins(lambda: Stack(1, hidden=hidden))
    want = twins.reference.state_dict()
    assert_close(dict(full_state_dict(twins.model, rank0_only=False)), dict(want))
    assert_close({name: whole(value) for name, value in twins.model.state_dict().items()}, dict(want))
    streamed = dict(iter_full_state(twins.model, dtype=torch.float64))
    assert_close(streamed, {name: value.double() for name, value in want.items()})
    for load in (
        lambda model: model.load_state_dict(twins.model.state_dict()),
        lambda model: model.load_state_dict(want),
        lambda model: load_sharded_state_dict(model, sharded_state_dict(twins.model)),
        lambda model: load_full_state_dict(model, full_state_dict(twins.model)),
    ):
        model = tensor_parallel(Stack(1, hidden=hidden))
        load(model)
        assert_close(dict(full_state_dict(model, rank0_only=False)), dict(want))
    if hidden == 8:
        up = twins.model.state_dict()["blocks.0.up.weight"]
        assert type(up) is DTensor and up.placements == (_StridedShard(0, split_factor=2), Shard(0))


def with_fsdp2(model):
    mesh = grid(dp=2, tp=2)
    for module in (*parallelize(model, mesh["tp"]).blocks, model):
        fsdp.fully_shard(module, mesh=mesh["dp"])
    return model


def through_dcp(path, shard, saving):
    """Returns the whole state one step after the checkpoint."""
    torch.manual_seed(saving)
    model = shard(Stack(1, hidden=8))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1, foreach=False)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="torch.distributed")
        if saving:
            step(model, optimizer)
        state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
        (dcp.save if saving else dcp.load)(state, checkpoint_id=path)
        if not saving:
            set_state_dict(
                model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
            )
        step(model, optimizer, 1)
        weights, moments = get_state_dict(model, optimizer, options=StateDictOptions(full_state_dict=True))
    return weights, moments["state"]


@pytest.mark.transports("collectives")
@pytest.mark.parametrize("ours", ["2 x 2", "2 x 2, flat", "1 x 4"])
def test_checkpoints_interchange_with_fsdp2s_on_two_dimensions(wire, tmp_path, ours):
    for path, writer, reader in (("a", with_fsdp2, MESHES[ours][1]), ("b", MESHES[ours][1], with_fsdp2)):
        expected = wire(through_dcp, tmp_path / path, writer, True, world=4)[0]
        found = wire(through_dcp, tmp_path / path, reader, False, world=4)[0]
        assert_close(found, expected, atol=1e-4, rtol=0)


def ramp(tensor):
    return torch.arange(float(tensor.numel())).view(tensor.shape)


def write(path):
    """Its cuts are uneven, and the weight of `gated` has two blocks that are each cut."""
    model, mesh = sample(), grid(dp=2, tp=2)
    for param in model.parameters():
        param.detach().copy_(ramp(param))
    parallelize(model, mesh["tp"], sequence=True)
    distribute(model["gated"], "weight", mesh["tp"], [_StridedShard(0, split_factor=2)])
    fully_shard(model, policy={Block}, mesh=mesh["dp"])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.25)
    for param in model.parameters():
        optimizer.state[param]["momentum_buffer"] = -param.detach()
    save_checkpoint(path, model, optimizer)


def sample():
    return nn.ModuleDict({"block": Block(3, 5), "gated": nn.Linear(3, 8)})


def assert_is_the_sample(path, shard=lambda model: model):
    model = shard(sample())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.1)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*world size")
        load_checkpoint(path, model, optimizer, restore_rng=False)
    for param in model.parameters():
        assert_close(whole(param), ramp(param))
        assert_close(whole(optimizer.state[param]["momentum_buffer"]), -ramp(param))


def test_a_checkpoint_of_format_2_loads(wire, tmp_path):
    assert_is_the_sample(KEPT)
    for world, shard in MESHES.values():
        wire(assert_is_the_sample, KEPT, shard, world=world)
    assert main(["consolidate", str(KEPT), str(tmp_path / "model.safetensors")]) == 0
    assert main(["inspect", str(KEPT)]) == 0
    for tensor in load_file(tmp_path / "model.safetensors").values():
        assert_close(tensor, ramp(tensor))

    def from_safetensors():
        model = tensor_parallel(sample())
        load_pretrained(model, tmp_path / "model.safetensors")
        assert all(whole(param).equal(ramp(param).cpu()) for param in model.parameters())

    wire(from_safetensors, world=4)


def test_the_documented_format_is_enough_to_read_tiles(wire, tmp_path):
    wire(write, tmp_path, world=4)
    fields = json.loads((tmp_path / "manifest.json").read_text())
    files = [load_file(tmp_path / file["name"]) for file in fields["files"]]
    for name in ("model/block.down.weight", "model/block.norm.bias", "model/gated.weight"):
        entry = fields["tensors"][name]
        tensor = torch.full(entry["shape"], math.nan)
        for tile in entry["tiles"]:
            indices = [torch.cat([torch.arange(*run) for run in runs]) for runs in tile["runs"]]
            pieces = [
                files[rank][name].flatten() for rank in fields["groups"][tile["group"]] if name in files[rank]
            ]
            tensor[torch.meshgrid(*indices, indexing="ij")] = torch.cat(pieces).view(*map(len, indices))
        assert_close(tensor, ramp(tensor))


@pytest.mark.parametrize(
    "runs", [[[[0, 2]], [[0, 3]]], [[[0, 4]], [[0, 3]]], [[[0, 3]]], [[[3, 0]], [[0, 3]]]]
)
def test_tiles_that_do_not_make_up_the_whole_are_corrupt(tmp_path, runs):
    fields = manifest.read(KEPT)
    fields["tensors"]["model/block.up.weight"]["tiles"][0]["runs"] = runs
    body = {key: value for key, value in fields.items() if key not in ("format", "version")}
    (tmp_path / manifest.NAME).write_text(manifest.to_text(body))
    with pytest.raises(CheckpointError, match=r"wrong model/block\.up\.weight"):
        load_checkpoint(tmp_path, sample())
