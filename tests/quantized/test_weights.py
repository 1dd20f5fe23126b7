"""Frozen quantized weights, against one plain process with the same ones."""

import copy
import functools
import io
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from quantized.layers import KINDS, WIDTH, Adapted, adapted, ao, bnb, four_bits
from safetensors.torch import save_file
from support.models import backward, batch, loss_of
from support.ranks import on_ranks, on_wire, square_mesh
from torch import nn
from torch.testing import assert_close

from composable_fsdp import (
    CheckpointError,
    MixedPrecision,
    ShardingError,
    ShardingStrategy,
    checkpoint_module,
    full_state_dict,
    fully_shard,
    iter_full_state,
    load_checkpoint,
    load_full_state_dict,
    load_pretrained,
    load_sharded_state_dict,
    replicate,
    save_checkpoint,
    sharded_state_dict,
    summon_full_params,
)
from composable_fsdp._cli import main
from composable_fsdp._runtime.units.lookup import units_in
from composable_fsdp.testing import whole


def by_layer(model, **options):
    return fully_shard(model, **{"policy": {Adapted}, **options})


def unrepacked(model):
    """Some CPUs evaluate in bfloat16, which a sharded model does not."""
    for module in model.modules():
        module.support_avx512bf16_for_cpu = False
    return model


def pair(kind, shard=by_layer):
    models = []
    for _ in range(2):
        torch.manual_seed(0)
        models.append(adapted(kind))
    return unrepacked(models[0]), shard(models[1])


def trained(model):
    return {name: param for name, param in model.named_parameters() if param.requires_grad}


def train(plain, model, steps=3):
    optimizers = [torch.optim.SGD(trained(each).values(), lr=0.5) for each in (plain, model)]
    for step in range(steps):
        torch.manual_seed(step)
        batches = [batch() for _ in range(dist.get_world_size())]
        (sum(loss_of(plain(x)) for x in batches) / len(batches)).backward()
        loss_of(model(batches[dist.get_rank()])).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_close(*({name: whole(p) for name, p in trained(each).items()} for each in (model, plain)))
    assert_same_output(plain, model)


def assert_same_output(plain, model):
    x = batch()
    with torch.no_grad():
        assert_close(model(x), plain(x))


@pytest.mark.parametrize("kind", KINDS)
@on_ranks(world=3)
def test_each_kind_is_sharded_with_its_scales_and_trains_its_adapters(kind):
    plain, model = pair(kind)
    bits = 4 if "4" in kind else 8
    assert model[1].base.weight.to_local().nbytes < 1.2 * WIDTH * WIDTH * bits / 8 / 3
    assert [name for name, _ in model.named_parameters()] == [name for name, _ in plain.named_parameters()]
    train(plain, model)
    assert repr(model) == repr(plain)
    assert_same_output(plain.eval(), model.eval())
    assert_same_output(plain, copy.deepcopy(model))


WAYS = {
    "each layer a unit": lambda model: by_layer(model, policy=lambda m: hasattr(m, "weight")),
    "zero2": functools.partial(by_layer, strategy=ShardingStrategy.SHARD_GRAD_OP),
    "no_shard": functools.partial(by_layer, strategy=ShardingStrategy.NO_SHARD),
    "flat": functools.partial(by_layer, flatten_parameters=True, sync_module_states=True),
    "offload": functools.partial(by_layer, cpu_offload=True),
    "cache": functools.partial(by_layer, weight_cache="1MiB"),
    "budget": functools.partial(by_layer, memory="auto"),
    "precision": functools.partial(by_layer, mixed_precision=MixedPrecision(reduce_dtype=torch.float64)),
    "recomputed": lambda model: by_layer(checkpoint_module(model, policy={Adapted})),
}


@pytest.mark.transports("collectives", "simulated")
@pytest.mark.parametrize("way", WAYS)
@on_ranks
def test_with_other_features(way):
    for kind in ("nf4", "int8", "torchao nf4"):
        train(*pair(kind, WAYS[way]))


@on_wire(world=4)
def test_hybrid_sharding():
    train(*pair("nf4", functools.partial(by_layer, mesh=square_mesh())))


@pytest.mark.parametrize("kind", ["nf4", "int8", "torchao nf4"])
@on_wire
def test_no_gathered_weight_is_kept_for_backward(kind):
    _, model = pair(kind)
    loss = loss_of(model(batch()))
    buckets = [bucket for unit in units_in(model) for bucket in unit.handle.own]
    assert not any(bucket.is_kept for bucket in buckets)
    loss.backward(retain_graph=True)
    loss.backward()
    for _ in range(3):
        loss = loss_of(model(batch()))
        assert not any(bucket.is_kept or bucket.edited for bucket in buckets)
        loss.backward()


@pytest.mark.parametrize("kind", ["nf4", "int8", "torchao int8"])
@on_ranks
def test_summoned_weights_have_their_own_type_and_may_be_replaced(kind):
    plain, model = pair(kind)
    backward(model)
    model.zero_grad()
    with summon_full_params(model):
        assert type(model[1].base.weight) is type(plain[1].base.weight)
        assert model.state_dict().keys() == plain.state_dict().keys()
        for each in (plain, model):
            torch.manual_seed(1)
            each[1].base.weight = KINDS[kind]().weight
        assert_same_output(plain.eval(), model.eval())
    train(plain.train(), model.train())
    with pytest.raises(ShardingError, match="changed its shape or its kind"), summon_full_params(model):
        model[1].base.weight = KINDS["nf4"](quant_type="fp4").weight


def other_values(kind, shard=by_layer):
    torch.manual_seed(5)
    return shard(unrepacked(adapted(kind)))


def save(kind, folder):
    save_checkpoint(folder, pair(kind)[1])


def load(kind, folder):
    plain = pair(kind)[0]
    for model in (other_values(kind), other_values(kind, lambda model: model)):
        with torch.no_grad():
            model(batch())
        load_checkpoint(folder, model, restore_rng=False)
        assert_same_output(plain, model)
    with pytest.raises(CheckpointError, match=r"1\.base\.weight is .*, but Params4bit .*fp4"):
        load_checkpoint(folder, other_values("fp4, plain scales"))


@pytest.mark.parametrize("kind", ["nf4", "int8", "torchao nf4"])
def test_a_checkpoint_loads_at_another_size_and_without_sharding(ranks, tmp_path, kind):
    ranks(save, kind, tmp_path / "run")
    ranks(load, kind, tmp_path / "run", world=3)
    assert main(["inspect", str(tmp_path / "run"), "--verify"]) == 0
    assert main(["consolidate", str(tmp_path / "run"), str(tmp_path / "whole.pt")]) != 0
    assert not (tmp_path / "whole.pt").exists()


@pytest.mark.parametrize("kind", ["nf4 in bfloat16", "int8", "torchao int8"])
@on_ranks
def test_whole_state_dicts_are_those_of_the_plain_model(kind, tmp_path):
    plain, model = pair(kind)
    state, expected = full_state_dict(model, rank0_only=False), plain.state_dict()
    assert {key: (type(v), v.dtype, v.shape) for key, v in state.items()} == {
        key: (type(v), v.dtype, v.shape) for key, v in expected.items()
    }
    loads = [
        lambda other: load_full_state_dict(other, state),
        lambda other: load_full_state_dict(other, dict(iter_full_state(model))),
        lambda other: load_sharded_state_dict(other, expected),
        lambda other: load_sharded_state_dict(other, sharded_state_dict(model)),
    ]
    if "torchao" not in kind:
        save_file(state, file := tmp_path / f"{dist.get_rank()}.safetensors")
        save_checkpoint(tmp_path / "plain", plain)
        loads += [lambda m: load_pretrained(m, file), lambda m: load_checkpoint(tmp_path / "plain", m)]
    for load_into in loads:
        load_into(other := other_values(kind))
        assert_same_output(plain, other)
    with pytest.raises(CheckpointError, match=r"1\.base\.weight is not quantized"):
        load_full_state_dict(model, {"1.base.weight": torch.zeros(WIDTH, WIDTH)})
    with pytest.raises(ShardingError, match="only bytes outside its unit's forward"):
        torch.cat([model[1].base.weight])


def one_layer(seed, shard=fully_shard, **options):
    torch.manual_seed(seed)
    return shard(unrepacked(nn.Sequential(nn.Linear(6, WIDTH), four_bits(**options))))


def reloaded(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize("shard", [fully_shard, lambda model: model], ids=["sharded", "plain"])
@on_wire
def test_every_load_takes_the_scales_too_and_refuses_nf4_as_fp4(tmp_path, shard):
    plain, saved = one_layer(0, lambda model: model), one_layer(0, shard)
    save_checkpoint(tmp_path / "run", saved)
    save_file(plain.state_dict(), file := tmp_path / f"{dist.get_rank()}.safetensors")
    for load_into in (
        lambda model: load_checkpoint(tmp_path / "run", model, strict=False),
        lambda model: load_pretrained(model, file, strict=False),
        lambda model: load_full_state_dict(model, plain.state_dict(), strict=False),
        lambda model: load_sharded_state_dict(model, sharded_state_dict(saved), strict=False),
        lambda model: load_sharded_state_dict(model, reloaded(saved.state_dict()), strict=False),
    ):
        result = load_into(other := one_layer(1, shard))
        assert result.missing_keys == result.unexpected_keys == []
        assert_same_output(plain, other)
        with pytest.raises(CheckpointError, match=r"1\.weight is .*nf4.*, but .*fp4"):
            load_into(other := one_layer(1, shard, quant_type="fp4"))
        assert_same_output(one_layer(1, lambda model: model, quant_type="fp4"), other)


@pytest.mark.cpu_only(reason="torch's checkpoints need the rank's device to be the current one")
@on_wire
def test_torchs_own_loads_refuse_nf4_as_fp4(tmp_path):
    saved, model = one_layer(0), one_layer(1, quant_type="fp4")
    with pytest.raises(ShardingError, match=r"1\.weight is .*nf4.*, but .*fp4"):
        model.load_state_dict(reloaded(saved.state_dict()))
    dcp.save(saved.state_dict(), checkpoint_id=tmp_path)
    dcp.load(state := model.state_dict(), checkpoint_id=tmp_path)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*the other of NF4")
        model.load_state_dict(state)
    with pytest.raises(ShardingError, match="the other of NF4 and FP4"):
        backward(model)


@on_wire
def test_torchaos_bytes_are_not_loaded_under_other_settings(tmp_path):
    def holding(*shape):
        model = nn.Module()
        model.weight = nn.Parameter(ao.to_nf4(torch.randn(shape)), requires_grad=False)
        return fully_shard(model)

    save_checkpoint(tmp_path / "run", holding(64, 256))
    with pytest.raises(CheckpointError, match=r"shape=\[64, 256\].*, but .*shape=\[256, 64\]"):
        load_checkpoint(tmp_path / "run", holding(256, 64))

    def in_bits(dtype):
        ao.quantize_(layer := nn.Linear(8, 8), ao.IntxWeightOnlyConfig(dtype))
        return fully_shard(layer)

    save_checkpoint(tmp_path / "run", in_bits(torch.int8))
    with pytest.raises(CheckpointError, match=r"target_dtype=torch\.int8.*, but .*target_dtype=torch\.int4"):
        load_checkpoint(tmp_path / "run", in_bits(torch.int4))


@on_wire
def test_what_cannot_be_sharded_is_refused_and_left_as_it_was():
    thawed = KINDS["torchao nf4"]().requires_grad_()
    for layer, api, message in (
        (bnb.nn.Linear4bit(64, 64), fully_shard, "not quantized yet"),
        (thawed, fully_shard, "only if it is frozen"),
        (KINDS["nf4"](), replicate, "can't be replicated"),
        (KINDS["nf4" if dist.get_rank() else "fp4, plain scales"](), fully_shard, "models differ"),
    ):
        kind = type(layer.weight)
        with pytest.raises(ShardingError, match=message):
            api(nn.Sequential(layer))
        assert type(layer.weight) is kind
