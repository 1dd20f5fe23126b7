"""Parameters that a model gains after it was sharded."""

import copy
import gc

import pytest
import torch
import torch.distributed as dist
from support.models import WIDTH, Block, Flow, Stack, backward, batch, by_block, linear
from support.ranks import on_ranks
from torch import nn

from composable_fsdp import ShardingError, clip_grad_norm_, fully_shard, replicate
from composable_fsdp.testing import Twins, whole


@on_ranks
def test_a_block_that_is_inserted_into_a_list_is_taken_on():
    twins = Twins(Stack, by_block())
    twins.train(backward, 1)
    for model in twins:
        torch.manual_seed(0)
        model.blocks.insert(1, Block())
    twins.run(backward)
    twins.assert_same()


@on_ranks
def test_a_new_parameter_is_made_from_a_sharded_one():
    twins = Twins(Stack, by_block())
    for model in twins:
        model.head.weight = nn.Parameter(model.head.weight.detach().clone())
    twins.run(backward)
    twins.assert_same()


@on_ranks
def test_a_lone_copy_of_a_parameter_refuses_to_show_a_gradient_until_a_model_has_it():
    twins = Twins(Stack, by_block())
    lone = copy.deepcopy(twins.model.head.weight)
    for _ in range(2):
        assert lone.grad is None
        (twins.model(batch()) @ lone).sum().backward()
        with pytest.raises(ShardingError, match=r"copy of head\.weight is in no sharded module"):
            torch.optim.SGD([lone]).step()
        lone.grad = None
    twins.model.head.weight = lone
    twins.zero_grad()
    twins.run(backward)
    twins.assert_same()


@pytest.mark.parametrize("shard", [fully_shard, replicate])
@on_ranks
def test_a_parameter_that_a_forward_makes_has_its_first_gradient_averaged(shard):
    def flow(self, x):
        if not hasattr(self, "gain"):
            self.gain = nn.Parameter(torch.ones(WIDTH))
        return self.layer(x) * self.gain

    twins = Twins(lambda: Flow(flow, layer=linear()), shard)
    twins.reference.gain = nn.Parameter(torch.ones(WIDTH))
    twins.run(backward)
    for model in twins:
        torch.optim.SGD(model.parameters(), lr=0.1).step()
    twins.assert_same()


@on_ranks
def test_a_new_parameter_on_the_memory_of_another_is_refused():
    model = by_block()(Stack())
    model.head.weight = nn.Parameter(model.stem.weight.data)
    with pytest.raises(ShardingError, match="share memory but are different tensors"):
        model(batch())


@on_ranks
def test_a_view_that_was_kept_before_sharding_follows_a_weight_of_another_unit():
    def build():
        model = Flow(lambda self, x: self.block(x) + (x @ self.view)[:, :WIDTH], block=Block())
        model.view = model.block.up.weight.detach().t()
        return model

    Twins(build, by_block()).train(backward)


def sharded_in_two_calls(shard, seed=0, **options):
    child = shard(nn.Sequential(linear().requires_grad_(False)))
    torch.manual_seed(seed)
    return shard(nn.Sequential(child.append(linear())), **options)


@on_ranks
def test_what_a_child_gains_before_its_parent_is_sharded_is_averaged_from_the_first_step():
    shards = iter([lambda module: module, fully_shard])
    twins = Twins(lambda: sharded_in_two_calls(next(shards)), lambda model: None)
    twins.run(backward)
    want = nn.utils.clip_grad_norm_(twins.reference.parameters(), 0.1)
    torch.testing.assert_close(clip_grad_norm_(twins.model, 0.1), want)


@on_ranks
def test_added_parameters_that_differ_are_refused_or_take_the_first_ranks_values():
    model = sharded_in_two_calls(fully_shard, dist.get_rank())
    with pytest.raises(ShardingError, match=r"such as 0\.1\.weight, start with different values"):
        backward(model)
    model = sharded_in_two_calls(fully_shard, dist.get_rank(), sync_module_states=True)
    backward(model)
    torch.manual_seed(0)
    torch.testing.assert_close(whole(model[0][1].weight), linear().weight)


@on_ranks
def test_frozen_weights_stay_where_they_are_and_can_be_thawed_later():
    twins = Twins(lambda: Stack().requires_grad_(False), by_block())
    block = twins.model.blocks[0]
    address = block.up.weight.to_local().data_ptr()
    for model in twins:
        torch.manual_seed(0)
        model.blocks[0].up = nn.Sequential(model.blocks[0].up, nn.PReLU())
    twins.train(backward, 2)
    assert block.up[0].weight.to_local().data_ptr() == address
    for model in twins:
        model.requires_grad_()
    twins.train(backward, 2)
    twins.assert_same()


@on_ranks
def test_a_frozen_layer_of_a_dropped_model_can_be_sharded_in_another():
    def build():
        return nn.Sequential(linear().requires_grad_(False), linear())

    def shard_twice(model):
        fully_shard(nn.Sequential(model[0]))
        gc.collect()
        return fully_shard(model)

    twins = Twins(build, shard_twice)
    twins.train(backward, 2)
    twins.assert_same()
