"""Parameters that a model gains after it was sharded."""

import pytest
import torch
from support.models import WIDTH, Block, Flow, Stack, backward, batch, by_block, linear
from support.ranks import on_ranks
from torch import nn

from composable_fsdp import ShardingError, fully_shard, replicate
from composable_fsdp.testing import Twins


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
