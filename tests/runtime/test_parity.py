"""Drawn models and options, held against one plain process."""

import functools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.models import batch, loss_of

from composable_fsdp import fully_shard
from composable_fsdp.testing import Twins
from composable_fsdp.testing.strategies import Tree, module_trees, sharding_options


def train_tree(tree, options, by_hand):
    def shard(model):
        units = [model.get_submodule(name) for name in tree.units()]
        for unit in units if by_hand else ():
            fully_shard(unit, **options)
        fully_shard(
            model, policy=(lambda module: module in units) if units and not by_hand else None, **options
        )

    twins = Twins(tree.build, shard, functools.partial(torch.optim.Adam, lr=0.01, eps=1e-4))
    twins.train(lambda model, rank: loss_of(model(batch(width=Tree.WIDTH))).backward(), steps=3)


@pytest.mark.parametrize("world", [1, 2, 3, 4])
@settings(max_examples=settings().max_examples // 3)
@given(tree=module_trees(), options=sharding_options(), by_hand=st.booleans())
def test_any_tree_trains_as_in_one_process(ranks, world, tree, options, by_hand):
    ranks(train_tree, tree, options, by_hand, world=world)
