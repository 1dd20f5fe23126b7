"""Models that are built on the meta device."""

import pytest
import torch
import torch.distributed as dist
from support.device import here, placed
from support.models import Block, Stack, backward, batch, by_block, by_name, linear
from support.ranks import on_ranks
from torch import nn

from composable_fsdp import ShardingError, fully_shard, load_checkpoint, replicate, save_checkpoint
from composable_fsdp.testing import whole


def ordered():
    """Made in the order in which it is walked, as most models are."""
    model = nn.Sequential(linear(), Block(), nn.BatchNorm1d(6), Block(), linear())
    model[4].weight = model[0].weight
    return model


def on_meta(make, seed=0):
    torch.manual_seed(seed)
    with torch.device("meta"):
        return make()


def values(model):
    return {name: whole(tensor) for name, tensor in (*model.named_parameters(), *model.named_buffers())}


def weights_after_filling():
    def mixed(model):
        replicate(model[1], **placed(model))
        by_name(ignored_modules=[model[3].up], flatten_parameters=True)(model)

    results = []
    for shard in (by_name(), by_block(), by_name("4", "1.up", "2", "0"), mixed):
        model = on_meta(ordered, seed=0 if dist.get_rank() == 0 else 9)
        shard(model)
        torch.manual_seed(123)
        model.eval()(batch())
        assert model[4].weight is model[0].weight and type(model[2].running_mean) is torch.Tensor
        results.append(values(model))
    return results


@pytest.mark.parametrize("world", [1, 2, 3])
def test_one_seed_gives_the_plain_models_weights_for_any_ranks_and_units(ranks, world):
    torch.manual_seed(0)
    want = values(ordered())
    for results in ranks(weights_after_filling, world=world):
        torch.testing.assert_close(results, [want] * 4, rtol=0, atol=0)


@on_ranks
def test_param_init_fn_gets_one_module_at_a_time_with_whole_plain_tensors():
    def init(module):
        assert sum(type(param) is nn.Parameter for param in model.parameters()) == 2
        module.to_empty(device=here(), recurse=False)
        for tensor in module.parameters():
            nn.init.constant_(tensor, len(calls))
        calls.append(module)

    calls, model = [], by_block(param_init_fn=init)(on_meta(lambda: Stack(1)))
    assert not calls
    backward(model)
    assert [whole(module.weight).unique().item() for module in calls] == [0, 1, 2, 3, 4]


@on_ranks
def test_a_parent_that_initialises_its_children():
    def make():
        return nn.TransformerEncoderLayer(6, 2, 8)

    got = values(by_name(policy={nn.Linear})(on_meta(make)))
    torch.manual_seed(0)
    torch.testing.assert_close(got, values(make()))


@pytest.mark.parametrize("to_empty", [False, True])
@pytest.mark.parametrize("kind", ["parameter", "buffer", "mask", "positions"])
@on_ranks
def test_what_nothing_fills_is_named_at_the_first_forward(kind, to_empty):
    def make():
        model = Stack(2)
        if kind == "parameter":
            model.blocks[1].table = nn.Parameter(torch.randn(4))
        else:
            dtype = {"buffer": torch.float32, "mask": torch.bool, "positions": torch.int64}[kind]
            model.blocks[1].register_buffer("table", torch.arange(4).to(dtype), persistent=False)
        return model

    model = by_block()(on_meta(make))
    if to_empty:
        model.to_empty(device=here())
    with pytest.raises(ShardingError, match=r"Nothing initialized blocks\.1\.table"):
        model(batch())
    with torch.no_grad():
        model.blocks[1].table.fill_(1)
    backward(model)


@on_ranks
def test_a_load_takes_the_place_of_filling():
    def refuse(module):
        raise AssertionError("filled")

    torch.manual_seed(3)
    source, model = ordered(), by_block(param_init_fn=refuse)(on_meta(ordered))
    model.double().float().load_state_dict(source.state_dict())
    model.eval()(batch())
    torch.testing.assert_close(values(model), values(source))


@on_ranks
def test_filling_leaves_loaded_weights_and_the_generator_alone():
    model = by_block()(on_meta(Stack))
    nn.init.constant_(model.blocks[0].up.weight, 5)
    x, state = batch(), torch.get_rng_state()
    assert model(x).isfinite().all() and torch.equal(torch.get_rng_state(), state)
    assert (whole(model.blocks[0].up.weight) == 5).all()


@on_ranks
def test_two_models_from_one_seed_differ():
    first, second = (by_name()(model) for model in on_meta(lambda: (linear(), linear())))
    assert not set(whole(first.weight).flatten().tolist()) & set(whole(second.weight).flatten().tolist())


@pytest.mark.parametrize("way", ["state dict", "checkpoint"])
@on_ranks
def test_a_loaded_buffer_may_hold_nan(way, tmp_path):
    saved = fully_shard(nn.BatchNorm1d(3))
    saved.running_mean.copy_(torch.tensor([1, torch.nan, 2]))
    model = by_name()(nn.BatchNorm1d(3, device="meta")).eval()
    if way == "checkpoint":
        save_checkpoint(tmp_path / "saved", saved)
        load_checkpoint(tmp_path / "saved", model)
    else:
        model.load_state_dict(saved.state_dict())
    model(torch.ones(2, 3))
    torch.testing.assert_close(model.running_mean, saved.running_mean, equal_nan=True)
