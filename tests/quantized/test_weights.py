"""Frozen quantized weights, against one plain process with the same ones."""

import copy
import functools
import operator
import warnings

import peft
import pytest
import torch
import torch.distributed as dist
import transformers as hf
from integrations.architectures import ARCHITECTURES
from quantized.layers import KINDS, WIDTH, Adapted, adapted, bnb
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
    load_checkpoint,
    replicate,
    save_checkpoint,
    sharded_state_dict,
    summon_full_params,
)
from composable_fsdp._runtime.units.lookup import units_in
from composable_fsdp.integrations.peft import save_adapter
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
    "precision": functools.partial(by_layer, mixed_precision=MixedPrecision(reduce_dtype=torch.float64)),
    "recomputed": lambda model: by_layer(checkpoint_module(model, policy={Adapted})),
}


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
    assert not any(bucket.aliased for bucket in buckets)
    loss.backward(retain_graph=True)
    loss.backward()
    for _ in range(3):
        loss = loss_of(model(batch()))
        assert not any(bucket.aliased or bucket.edited for bucket in buckets)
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


@on_ranks
def test_a_checkpoint_takes_the_adapters_and_refuses_the_base(tmp_path):
    plain, model = pair("nf4")
    train(plain, model, steps=1)
    for call in (functools.partial(save_checkpoint, tmp_path / "run"), full_state_dict, sharded_state_dict):
        with pytest.raises(CheckpointError, match=r"1\.base\.weight is quantized"):
            call(model)
    save_checkpoint(tmp_path / "run", model, trainable_only=True)
    _, resumed = pair("nf4")
    load_checkpoint(tmp_path / "run", resumed)
    assert_same_output(plain, resumed)
    with pytest.raises(ShardingError, match="only bytes outside its unit's forward"):
        torch.cat([model[1].base.weight])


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


def fine_tune(folder, dora):
    config = hf.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    )
    lora = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", use_dora=dora)
    models, ids = [], torch.arange(3, 15).view(2, 6)
    for sharded in (False, True):
        torch.manual_seed(0)
        model = hf.AutoModelForCausalLM.from_pretrained(
            folder / "base", quantization_config=config, device_map="cpu"
        )
        model = peft.prepare_model_for_kbit_training(
            model, activation_checkpointing_kwargs={"use_reentrant": False}
        )
        model = peft.get_peft_model(model, lora).train()
        optimizer = torch.optim.SGD(
            trained(fully_shard(model, policy="auto") if sharded else model).values(), 0.5
        )
        params = list(model.parameters())
        mine = ids.chunk(2)[dist.get_rank()] if sharded else ids
        for _ in range(3):
            model(mine, labels=mine, use_cache=False).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        assert not sharded or all(map(operator.is_, params, model.parameters()))
        models.append(model if sharded else unrepacked(model))
    assert_close(*({name: whole(p) for name, p in trained(each).items()} for each in models))
    save_adapter(models[1], folder / "adapter")
    base = hf.AutoModelForCausalLM.from_pretrained(
        folder / "base", quantization_config=config, device_map="cpu"
    )
    fully_shard(base, strategy=ShardingStrategy.NO_SHARD)
    with pytest.raises(ShardingError, match="save_pretrained"):
        base.save_pretrained(folder / f"bytes-{dist.get_rank()}")
    with summon_full_params(models[1]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Merge lora module to 4-bit")
        for each in models:
            each.merge_adapter()
    assert_close(*(each(ids, use_cache=False).logits for each in models), atol=1e-2, rtol=0)
    assert_close(*(each.eval().generate(ids[:1], max_new_tokens=3, do_sample=False) for each in models))


@pytest.mark.cpu_only(reason="transformers chooses among the devices that bitsandbytes knows")
@pytest.mark.parametrize("dora", [False, True])
def test_qlora_with_peft(ranks, tmp_path, dora):
    ARCHITECTURES["llama"].build(hidden_size=64, intermediate_size=128).save_pretrained(tmp_path / "base")
    ranks(fine_tune, tmp_path, dora)
    assert (tmp_path / "adapter" / "adapter_model.safetensors").exists()
