"""A load never invents or merges trained state."""

import json
from collections import deque

import pytest
import torch
import torch.distributed as dist
from checkpoint.helpers import everything, same, train
from checkpoint.test_resume import OnLocalParts
from safetensors.torch import save_file
from support.models import Stack
from support.parallel import batch_of, grid, tensor_parallel
from support.ranks import on_wire
from torch import nn

from composable_fsdp import (
    CheckpointError,
    CheckpointManager,
    full_state_dict,
    fully_shard,
    iter_full_state,
    load_checkpoint,
    load_full_state_dict,
    load_pretrained,
    load_sharded_state_dict,
    save_checkpoint,
)
from composable_fsdp._checkpoint import manifest, snapshot
from composable_fsdp._cli import main
from composable_fsdp.testing import whole


def with_experts(seed, **sizes):
    """The head is a plain expert, with its own values on each mesh."""
    mesh = grid(**sizes)
    torch.manual_seed(0)
    model = Stack(1)
    nn.init.constant_(model.head.weight, (seed + mesh["ep"].get_local_rank()) / 10)
    fully_shard(model.head, mesh=mesh["dp"])
    return fully_shard(model), torch.optim.Adam(model.parameters())


def write_as_released(patch):
    """Leave out the fields that say which tensors were trained apart, and by whom."""
    fields, dumps = snapshot.Snapshot.fields, json.dumps

    def without(name, table):
        return {key: value for key, value in table.items() if key != name} if type(table) is dict else table

    patch.setattr(
        snapshot.Snapshot, "fields", lambda self: without("replicas", without("trained_apart", fields(self)))
    )
    patch.setattr(json, "dumps", lambda value, **options: dumps(without("trained_with", value), **options))


@pytest.mark.transports("collectives", "simulated")
@pytest.mark.parametrize("released", [False, True])
def test_plain_experts_load_only_on_their_own_meshes(wire, tmp_path, capsys, released):
    def run():
        train(*(saved := with_experts(1, dp=2, ep=2)), steps=1)
        with pytest.MonkeyPatch.context() as patch:
            if released:
                write_as_released(patch)
            save_checkpoint(tmp_path / "run", *saved)
        load_checkpoint(tmp_path / "run", *(loaded := with_experts(5, dp=2, ep=2)))
        same(everything(*loaded), everything(*saved))
        for sizes in ({"dp": 1, "ep": 4}, {"ep": 2, "dp": 2}, {"dp": 4, "ep": 1}):
            before = everything(*(other := with_experts(5, **sizes)))
            with pytest.raises(CheckpointError, match=r"other values of head\.weight"):
                load_checkpoint(tmp_path / "run", *other)
            same(everything(*other), before)
        with pytest.warns(UserWarning, match=r"head\.weight"):
            load_checkpoint(tmp_path / "run", *other, strict=False)
        return whole(saved[0].head.weight).cpu(), whole(other[0].head.weight).cpu()

    found = wire(run, world=4)
    assert all(loaded.equal(found[0][0]) for _, loaded in found) and not found[1][0].equal(found[0][0])
    assert ("trained_apart" in manifest.read(tmp_path / "run")) != released
    with pytest.raises(CheckpointError, match=r"other values of head\.weight"):
        load_checkpoint(tmp_path / "run", Stack(1))
    assert main(["consolidate", str(tmp_path / "run"), str(tmp_path / "whole.pt")]) == 1
    assert "head.weight" in capsys.readouterr().err and not (tmp_path / "whole.pt").exists()


@on_wire
def test_a_full_state_dict_does_not_make_all_experts_the_first():
    model, other = with_experts(1, dp=1, ep=2)[0], with_experts(5, dp=1, ep=2)[0]
    for gather in (full_state_dict, iter_full_state):
        with pytest.raises(CheckpointError, match=r"other values of head\.weight, as"):
            gather(model, rank0_only=True)
    own = full_state_dict(model, rank0_only=False)
    with pytest.raises(CheckpointError, match=r"different values of head\.weight, of"):
        load_full_state_dict(other, own)
    load_sharded_state_dict(other, own)
    same(whole(other.head.weight), whole(model.head.weight))
    load_full_state_dict(other, None if dist.get_rank() else own)  # Experts may start as copies of one.
    assert len(full_state_dict(other)) == len(own) * (not dist.get_rank())


def test_buffers_that_differ_take_the_first_ranks_values(wire, tmp_path):
    def run():
        model = fully_shard(nn.BatchNorm1d(2))
        model.running_mean.fill_(dist.get_rank() + 3)
        save_checkpoint(tmp_path / "run", model)

    wire(run)
    with pytest.warns(UserWarning, match="random state"):
        load_checkpoint(tmp_path / "run", model := nn.BatchNorm1d(2))
    assert model.running_mean.eq(3).all()
    assert main(["consolidate", str(tmp_path / "run"), str(tmp_path / "whole.pt")]) == 0


@pytest.mark.usefixtures("current_device")
@pytest.mark.parametrize("found_equal", [True, False])
def test_copies_on_tensor_parallel_ranks_may_drift_once_they_were_equal(wire, tmp_path, found_equal):
    def run():
        torch.manual_seed(0)
        model = tensor_parallel(Stack(1), dp=1)
        if found_equal:
            with torch.no_grad():
                model(batch_of(0))
        model.stem.bias.detach().to_local().add_(1e-6 * dist.get_rank())
        save_checkpoint(tmp_path / "run", model)

    wire(run)
    outcome = pytest.warns if found_equal else pytest.raises
    with outcome(UserWarning if found_equal else CheckpointError, match=r"values of stem\.bias"):
        load_checkpoint(tmp_path / "run", Stack(1))


def test_optimizer_state_of_a_ranks_own_part_fits_only_that_part(wire, tmp_path):
    def started(**options):
        model = fully_shard(Stack(1), **options)
        return model, OnLocalParts(model.parameters())

    def run():
        train(*(saved := started(flatten_parameters=True)), steps=1)
        save_checkpoint(tmp_path / "run", *saved)
        with pytest.raises(CheckpointError, match=r"other values of optimizers/optimizer/.*/sum"):
            load_checkpoint(tmp_path / "run", *started())

    wire(run)
    model = Stack(1)
    with pytest.raises(CheckpointError, match=r"other values of optimizers/optimizer/.*/sum"):
        load_checkpoint(tmp_path / "run", model, OnLocalParts(model.parameters()))
    load_checkpoint(tmp_path / "run", model, restore_rng=False)


def test_a_window_in_an_optimizers_state_keeps_its_length(tmp_path):
    optimizer = torch.optim.SGD((model := nn.Linear(1, 1)).parameters())
    optimizer.state[model.bias]["recent"] = deque([torch.ones(1)], maxlen=2)
    save_checkpoint(tmp_path, model, optimizer)
    load_checkpoint(tmp_path, model, optimizer)
    assert optimizer.state[model.bias]["recent"].maxlen == 2


@pytest.mark.parametrize("ignored", [False, True])
@on_wire
def test_an_adapter_needs_its_base_loaded_first(tmp_path, ignored):
    def frozen(model):
        model.stem.requires_grad_(False)
        return fully_shard(model, ignored_modules=[model.stem] * ignored)

    def from_meta():
        with torch.device("meta"):
            model = Stack(1)
        return frozen(model)

    torch.manual_seed(0)
    saved, model = frozen(Stack(1)), from_meta()
    with CheckpointManager(tmp_path, saved) as manager:
        manager.save(1, trainable_only=True)
    with pytest.raises(CheckpointError, match=r"trainable_only, and lacks stem\.weight, stem\.bias"):
        CheckpointManager(tmp_path, model).resume()
    loaded = load_checkpoint(tmp_path / "step-1", from_meta(), strict=False)
    assert loaded.missing_keys == ["stem.weight", "stem.bias"]
    expected = full_state_dict(saved, rank0_only=False)
    load_full_state_dict(model, {k: v for k, v in expected.items() if "stem" in k}, strict=False)
    assert CheckpointManager(tmp_path, model).resume().missing_keys == []
    same(full_state_dict(model, rank0_only=False), expected)


@on_wire
def test_two_weights_are_not_loaded_into_a_tied_one(tmp_path):
    def pair(tied):
        torch.manual_seed(tied)
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
        if tied:
            model[1].weight = model[0].weight
        return fully_shard(model)

    untied, model, file = pair(False), pair(True), tmp_path / f"{dist.get_rank()}.safetensors"
    loads = [
        lambda: load_checkpoint(tmp_path / "run", model),
        lambda: load_pretrained(model, file),
        lambda: load_full_state_dict(model, full_state_dict(untied)),
        lambda: load_sharded_state_dict(model, untied.state_dict()),
    ]

    def write():
        save_checkpoint(tmp_path / "run", untied)
        save_file(full_state_dict(untied, rank0_only=False), file)

    write()
    before = full_state_dict(model)
    for load in loads:
        with pytest.raises(CheckpointError, match=r"0\.weight and 1\.weight are tied"):
            load()
    same(full_state_dict(model), before)
    untied[1].weight.detach().copy_(untied[0].weight.detach())
    write()
    for load in loads:
        load()
    same(full_state_dict(model), full_state_dict(untied))
