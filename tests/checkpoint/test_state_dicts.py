"""State dicts have the plain model's names and values, and interchange with FSDP2's."""

import copy
import io
import math
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file
from support.device import here, on_current_device, placed
from support.models import Block, Stack, batch, loss_of
from support.ranks import square_mesh
from support.spy import spy
from torch import nn
from torch.distributed import fsdp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.testing import assert_close

from composable_fsdp import (
    CheckpointError,
    MixedPrecision,
    ShardingStrategy,
    checkpoint_module,
    full_state_dict,
    fully_shard,
    load_full_state_dict,
    load_sharded_state_dict,
    replicate,
    sharded_state_dict,
)
from composable_fsdp._region import boxes


class Everything(nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.stack, self.norm, self.own = Stack(2), nn.BatchNorm1d(6), nn.Linear(6, 1)
        self.stack.head.weight = self.stack.stem.weight
        self.scale, self.row = nn.Parameter(torch.randn(())), nn.Parameter(torch.randn(1, 6))
        self.register_buffer("table", torch.randn(3, 2).t())
        self.register_buffer("cache", torch.ones(2), persistent=False)
        self.notes = {"seed": seed, 1: torch.randn(2)}

    def get_extra_state(self):
        return self.notes

    def set_extra_state(self, state):
        self.notes = state


def grid():
    return square_mesh()


def by_block(model, **options):
    return fully_shard(model, policy={Block}, **options)


WAYS = {
    "rows": (3, lambda model: by_block(model, ignored_modules=[model.own], ignored_params=[model.row])),
    "flat": (3, lambda model: by_block(model, flatten_parameters=True, shard_size_multiple=16)),
    "mixed": (2, lambda model: by_block(model, mixed_precision=MixedPrecision(param_dtype=torch.bfloat16))),
    "offloaded": (2, lambda model: by_block(checkpoint_module(model, policy={Block}), cpu_offload=True)),
    "no shard": (2, lambda model: by_block(model, strategy=ShardingStrategy.NO_SHARD)),
    "replicated": (2, replicate),
    "plain parent": (2, lambda model: by_block(model.stack)),
    "plain": (2, lambda model: None),
    "one rank": (1, by_block),
    "hybrid": (4, lambda model: by_block(model, mesh=grid())),
}


def same(state, plain):
    assert list(state) == list(plain)
    wholes = {
        key: value.full_tensor() if hasattr(value, "full_tensor") else value for key, value in state.items()
    }
    assert_close(wholes, dict(plain), rtol=0, atol=0)


def made(way, seed, device=None):
    with torch.device(device or here()):
        model = Everything(seed)
    WAYS[way][1](model)
    return model


def round_trips(way):
    plain, model = Everything(0).state_dict(), made(way, 0)
    for state in (model.state_dict(), sharded_state_dict(model), full_state_dict(model, rank0_only=False)):
        same(state, plain)
    same(
        model.stack.blocks[1].up.state_dict(prefix="p."),
        Everything(0).stack.blocks[1].up.state_dict(prefix="p."),
    )
    same(full_state_dict(model.stack.blocks, rank0_only=False), Everything(0).stack.blocks.state_dict())
    first = full_state_dict(model)
    assert (first == {}) == (dist.get_rank() > 0)
    for load in (
        lambda target: target.load_state_dict(model.state_dict()),
        lambda target: target.load_state_dict(plain, assign=True),
        lambda target: load_sharded_state_dict(target, sharded_state_dict(made("rows", 0))),
        lambda target: load_full_state_dict(target, first or None),
    ):
        target = made(way, 1)
        params = list(target.stack.parameters())
        assert load(target).missing_keys == []
        same(full_state_dict(target, rank0_only=False), plain)
        assert way == "plain" or all(a is b for a, b in zip(params, target.stack.parameters(), strict=True))


@pytest.mark.transports("collectives", "simulated")
@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS)
def test_every_state_dict_is_the_plain_models_and_loads_back(ranks, way):
    ranks(round_trips, way, world=WAYS[way][0])


def test_state_dict_gives_dtensors_without_a_message(wire):
    def run():
        pair = dist.new_subgroups(2)[0]
        for options, placements in [
            ({}, (Shard(0),)),
            ({"process_group": pair}, (Shard(0),)),
            ({"mesh": grid()}, (Replicate(), Shard(0))),
            ({"strategy": ShardingStrategy.NO_SHARD}, (Replicate(),)),
        ]:
            model = by_block(Stack(1), **options)
            for module in (model, copy.deepcopy(model)) * (dist.get_rank() == 1):
                with spy(model) as sent:
                    value = module.state_dict()["blocks.0.up.weight"]
                assert isinstance(value, DTensor) and value.placements == placements
                assert value.to_local().data_ptr() == module.blocks[0].up.weight.to_local().data_ptr()
                assert module.state_dict(keep_vars=True)["head.bias"] is module.head.bias
                assert (sent.messages, sent.checks) == ([], 0)
        flat = by_block(Everything(0), flatten_parameters=True)
        state = sharded_state_dict(flat)
        assert all(isinstance(state[name], DTensor) for name, _ in flat.named_parameters())

    wire(run, world=4)


def test_without_a_process_group_state_dicts_are_plain(tmp_path):
    save_file(by_block(Stack(1)).state_dict(), tmp_path / "weights.safetensors")
    state = by_block(Everything(0)).state_dict()
    assert type(state["stack.head.bias"]) is torch.Tensor
    same(state, Everything(0).state_dict())


def test_each_rank_can_pickle_its_shards_and_load_them_without_a_gather(wire):
    def run():
        for way in ("rows", "flat"):
            torch.save(made(way, 0).state_dict(), file := io.BytesIO())
            for load in (nn.Module.load_state_dict, load_sharded_state_dict):
                target = made(way, 1)
                with mock.patch.object(DTensor, "full_tensor", side_effect=AssertionError):
                    load(target, torch.load(io.BytesIO(file.getvalue())))
                same(target.state_dict(), Everything(0).state_dict())

    wire(run)


def test_another_ranks_pickled_shards_are_refused_on_all_ranks(wire, tmp_path):
    def run():
        model = made("flat", 1)
        if dist.get_rank() == 0:
            torch.save(model.state_dict(), tmp_path / "first.pt")
        dist.barrier()
        with pytest.raises(CheckpointError, match=r"on rank 1: .* not the one that rank 1 owns"):
            load_sharded_state_dict(model, torch.load(tmp_path / "first.pt", map_location="cpu"))

    wire(run)


def test_a_full_state_dict_is_a_copy_that_keeps_ties():
    model = by_block(Everything(0))
    state = full_state_dict(model)
    model.load_state_dict(Everything(1).state_dict())
    same(state, Everything(0).state_dict())
    assert state["stack.head.weight"] is state["stack.stem.weight"]


def test_a_full_state_that_does_not_fit_is_refused_on_all_ranks(wire):
    def run():
        model, good = made("rows", 0), Everything(1).state_dict()
        without = {key: value for key, value in good.items() if key != "scale"}
        for state, message in [
            (good | {"row": torch.ones(6)}, r"row has shape \(6,\)"),
            (good | {"row": 3}, "row is a int"),
            (good | {"norm.num_batches_tracked": torch.tensor(0.5)}, "is torch.float32, but torch.int64"),
            (without | {"other": torch.ones(1)}, "Missing keys: scale. Unexpected keys: other"),
            (model.state_dict(), "not a full tensor"),
            (None, "rank 0: state must map"),
        ]:
            with pytest.raises(CheckpointError, match=message):
                load_full_state_dict(model, None if dist.get_rank() else state)
        same(model.state_dict(), Everything(0).state_dict())
        result = load_full_state_dict(model, without | {"other": torch.ones(1)}, strict=False)
        assert (result.missing_keys, result.unexpected_keys) == (["scale"], ["other"])
        same(model.state_dict(), good | {"scale": Everything(0).scale.detach()})

    wire(run)


def dcp_save(state, checkpoint_id):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "TypedStorage is deprecated")  # torch 2.9's own writer
        dcp.save(state, checkpoint_id=checkpoint_id)


def test_a_model_from_the_meta_device_loads_without_being_filled(ranks, tmp_path):
    def run():
        def refuse(module):
            raise AssertionError("A load takes the place of this.")

        torch.manual_seed(0)
        plain, x = Stack(1), batch()
        dcp_save(by_block(copy.deepcopy(plain)).state_dict(), checkpoint_id=tmp_path)
        for load in (
            lambda model: model.load_state_dict(plain.state_dict()),
            lambda model: load_full_state_dict(model, plain.state_dict()),
            lambda model: load_sharded_state_dict(model, by_block(copy.deepcopy(plain)).state_dict()),
            lambda model: dcp.load(model.state_dict(), checkpoint_id=tmp_path),
            lambda model: dcp.load(sharded_state_dict(model), checkpoint_id=tmp_path),
        ):
            with torch.device("meta"):
                model = Stack(1)
                by_block(model, param_init_fn=refuse, **placed(model))
            load(model)
            with torch.no_grad():
                assert_close(model(x), plain(x))

    ranks(on_current_device, run)


@given(st.lists(st.integers(1, 4), max_size=4), st.data())
def test_boxes_cover_a_range_in_order(shape, data):
    elements = torch.arange(math.prod(shape)).view(shape)
    start, stop = sorted(data.draw(st.integers(0, elements.numel())) for _ in range(2))
    found = [
        number
        for offsets, sizes in boxes(tuple(shape), start, stop)
        for number in elements[tuple(slice(o, o + s) for o, s in zip(offsets, sizes, strict=True))].flatten()
    ]
    assert found == list(range(start, stop))


def with_fsdp2(model):
    for module in (*model.blocks, model):
        fsdp.fully_shard(module, mesh=init_device_mesh(here().type, (dist.get_world_size(),)))
    return model


SHARDERS = {"fsdp2": with_fsdp2, "rows": by_block, "flat": lambda m: by_block(m, flatten_parameters=True)}


def through_dcp(path, sharder, saving):
    """Returns the whole state one step after the checkpoint."""

    def step():
        torch.manual_seed(5)
        loss_of(model(batch())).backward()
        optimizer.step()
        optimizer.zero_grad()

    torch.manual_seed(saving)
    model = SHARDERS[sharder](Stack(2))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1 if saving else 0.5)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="torch.distributed.fsdp")
        if saving:
            step()
        state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
        (dcp_save if saving else dcp.load)(state, checkpoint_id=path)
        if not saving:
            set_state_dict(
                model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
            )
        step()
    weights, moments = get_state_dict(model, optimizer, options=StateDictOptions(full_state_dict=True))
    return weights, moments["state"]


@pytest.mark.transports("collectives")
@pytest.mark.slow
@pytest.mark.parametrize("ours", ["rows", "flat"])
def test_checkpoints_interchange_with_fsdp2_optimizer_included(wire, tmp_path, ours):
    for writer, reader in (("fsdp2", ours), (ours, "fsdp2")):
        expected = wire(on_current_device, through_dcp, tmp_path / writer, writer, True, world=2)[0]
        assert_close(
            wire(on_current_device, through_dcp, tmp_path / writer, reader, False, world=3)[0],
            expected,
            atol=1e-4,
            rtol=0,
        )
