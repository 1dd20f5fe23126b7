"""The meta device, and checkpoints of torch's kind and of ours."""

import contextlib
import functools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from support.adapter import Even, by_blocks, by_columns, on_meta, seeded, sharded
from support.device import here
from support.models import backward, batch
from support.parallel import ParallelTwins, grid, parallelize
from support.ranks import on_ranks, on_wire
from torch import nn
from torch.distributed import fsdp
from torch.distributed.checkpoint import state_dict as states
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.testing import assert_close

import composable_fsdp
from composable_fsdp import ShardingError, full_state_dict, load_checkpoint, save_checkpoint
from composable_fsdp.fsdp2 import CPUOffloadPolicy
from composable_fsdp.testing import Twins, whole

adamw = functools.partial(torch.optim.AdamW, eps=1e-3)
OPTIONS = [{}, {"shard_placement_fn": by_columns}, {"offload_policy": CPUOffloadPolicy()}]
each_way = pytest.mark.parametrize("options", OPTIONS, ids=["rows", "columns", "offload"])


def tied():
    model = Even()
    model.head.weight = model.stem.weight
    model.register_buffer("count", torch.ones(2))
    return model


def put_in(twins, model):
    twins.model, twins.optimizers[1] = model, adamw(model.parameters())


def plain_twins(build=Even):
    return Twins(build, lambda model: None, adamw)


@each_way
@on_ranks
def test_a_model_stays_on_the_meta_device_until_to_empty(options):
    twins, model = plain_twins(tied), sharded(on_meta(tied), **options)
    put_in(twins, model)
    model.apply(lambda module: getattr(module, "reset_parameters", list)())
    model.float()
    for tensor in (*model.parameters(), *model.state_dict().values(), model.head.weight.to_local()):
        assert tensor.is_meta
    with pytest.raises(ShardingError, match=r"norm\.weight is still on the meta device"):
        model(batch())
    model.to_empty(device="cpu" if "offload_policy" in options else here())
    state = model.state_dict()
    assert model.head.weight is model.stem.weight and not model.count.is_meta
    model.load_state_dict(twins.reference.state_dict())
    twins.train(backward, 2)
    assert_close(state["head.bias"].to_local(), model.head.bias.to_local())


@on_ranks
def test_initializers_give_the_weights_of_one_process():
    models = on_meta(Even), sharded(on_meta(Even), shard_placement_fn=by_columns)
    for model in models:
        model.to_empty(device=here())
        torch.manual_seed(3)
        model.apply(lambda module: getattr(module, "reset_parameters", list)())
        nn.init.trunc_normal_(model.head.weight, std=0.5, a=-0.6, b=0.6)
    assert_close(*([whole(param) for param in model.parameters()] for model in models))


@each_way
@on_ranks
def test_tensors_are_assigned_a_few_at_a_time_with_their_dtype(options):
    twins, model = plain_twins(lambda: tied().double()), sharded(on_meta(tied), **options)
    layout = model.state_dict()
    for number, (key, value) in enumerate(twins.reference.state_dict().items()):
        if isinstance(layout[key], DTensor) and number % 3:
            value = distribute_tensor(value, layout[key].device_mesh, layout[key].placements)
        is_offloaded = "offload_policy" in options and key != "count"
        model.load_state_dict(
            {key: value.to("cpu" if is_offloaded else here(), copy=True)}, assign=True, strict=False
        )
    put_in(twins, model)
    twins.train(lambda model, rank: model(batch().double()).square().mean().backward(), 2)
    assert {param.dtype for param in model.parameters()} == {torch.float64}


@pytest.mark.transports("collectives", "simulated")
@pytest.mark.parametrize("options", OPTIONS[:2], ids=["rows", "columns"])
@pytest.mark.parametrize("kind", ["sharded", "background", "full", "broadcast", "flat"])
@on_ranks
def test_the_helpers_of_torchs_checkpoints_resume_a_run(options, kind, tmp_path):
    twins = Twins(Even, by_blocks(**options), adamw)
    twins.train(backward, 1)
    how = states.StateDictOptions(
        full_state_dict=kind in ("full", "broadcast"),
        cpu_offload=kind == "broadcast",
        broadcast_from_rank0=kind == "broadcast",
        flatten_optimizer_state_dict=kind == "flat",
    )
    state = dict(zip("mo", states.get_state_dict(twins.model, twins.optimizers[1], options=how), strict=True))
    put_in(twins, sharded(seeded(Even, 1)))
    if not how.full_state_dict:
        saving = (dcp.async_save if kind == "background" else dcp.save)(state, checkpoint_id=tmp_path)
        getattr(saving, "result", list)()
        state = dict(
            zip("mo", states.get_state_dict(twins.model, twins.optimizers[1], options=how), strict=True)
        )
        dcp.load(state, checkpoint_id=tmp_path)
    states.set_model_state_dict(twins.model, state["m"], options=how)
    states.set_optimizer_state_dict(twins.model, twins.optimizers[1], state["o"], options=how)
    twins.train(backward, 1)


@pytest.mark.cpu_only("FSDP2 is the peer")
@on_wire
def test_a_checkpoint_of_fsdp2_loads_into_a_model_on_the_meta_device(tmp_path):
    dcp.save(sharded(seeded(Even), fsdp.fully_shard).state_dict(), checkpoint_id=tmp_path)
    twins, model = plain_twins(), sharded(on_meta(Even), shard_placement_fn=by_columns)
    dcp.load(model.to_empty(device="cpu").state_dict(), checkpoint_id=tmp_path)
    put_in(twins, model)
    twins.train(backward, 1)


@on_ranks
def test_our_own_checkpoints_go_between_columns_rows_and_our_own_api(tmp_path):
    twins = Twins(Even, by_blocks(shard_placement_fn=by_columns), adamw)
    for shard in (composable_fsdp.fully_shard, by_blocks(shard_placement_fn=by_columns), sharded):
        twins.train(backward, 1)
        save_checkpoint(tmp_path / "saved", twins.model, twins.optimizers[1])
        assert_close(full_state_dict(twins.model, rank0_only=False), twins.reference.state_dict())
        put_in(twins, shard(seeded(Even, 1)))
        load_checkpoint(tmp_path / "saved", twins.model, twins.optimizers[1])
        assert_state_is_sharded(twins.optimizers[1])
    twins.train(backward, 1)


def assert_state_is_sharded(optimizer):
    assert optimizer.state
    for param, state in optimizer.state.items():
        assert state["exp_avg"].to_local().shape == param.to_local().shape


@on_ranks
def test_a_save_gathers_no_optimizer_state(tmp_path):
    twins = Twins(Even, sharded, adamw)
    twins.train(backward, 1)
    with mock.patch.object(DTensor, "full_tensor", side_effect=AssertionError):
        save_checkpoint(tmp_path, twins.model, twins.optimizers[1])


@on_ranks
def test_state_that_was_saved_as_full_tensors_is_loaded_sharded(tmp_path):
    """As in a checkpoint that a released adapter has written."""
    twins = Twins(Even, sharded, adamw)
    twins.train(backward, 1)
    with mock.patch("composable_fsdp._checkpoint.optimizer.without_dtensors", contextlib.nullcontext):
        save_checkpoint(tmp_path, twins.model, twins.optimizers[1])
    put_in(twins, sharded(seeded(Even, 1)))
    load_checkpoint(tmp_path, twins.model, twins.optimizers[1])
    assert_state_is_sharded(twins.optimizers[1])
    twins.train(backward, 1)


@on_ranks
def test_a_save_refuses_state_that_one_rank_has_edited(tmp_path):
    twins = Twins(Even, sharded, adamw)
    twins.train(backward, 1)
    if dist.get_rank():
        twins.optimizers[1].state[twins.model.head.weight]["exp_avg"].zero_()
    with pytest.raises(ShardingError, match="not made the same changes"):
        save_checkpoint(tmp_path, twins.model, twins.optimizers[1])


@pytest.mark.parametrize("hidden", [8, 7])
@on_wire(world=4)
def test_a_tensor_parallel_model_from_the_meta_device_loads_and_saves(hidden, tmp_path):
    mesh, build = grid(dp=2, tp=2), functools.partial(Even, depth=1, hidden=hidden)
    columns = by_columns if hidden == 8 else None

    def fresh():
        model = sharded(parallelize(on_meta(build), mesh["tp"]), mesh=mesh["dp"], shard_placement_fn=columns)
        return model.to_empty(device=here())

    twins = ParallelTwins(build, lambda model: None, torch.optim.SGD)
    twins.model = fresh()
    how = states.StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    states.set_model_state_dict(
        twins.model, {} if dist.get_rank() else twins.reference.state_dict(), options=how
    )
    twins.assert_same()
    dcp.save(twins.model.state_dict(), checkpoint_id=tmp_path / "theirs")
    save_checkpoint(tmp_path / "ours", twins.model)
    twins.model = fresh()
    dcp.load(twins.model.state_dict(), checkpoint_id=tmp_path / "theirs")
    twins.assert_same()
    twins.model = fresh()
    load_checkpoint(tmp_path / "ours", twins.model)
    twins.optimizers[1] = torch.optim.SGD(twins.model.parameters())
    twins.train(steps=1)
