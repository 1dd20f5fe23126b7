"""All options at once: most faults lie where two of them meet."""

import functools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.device import placed
from support.models import batch, loss_of
from support.ranks import square_mesh
from torch import nn

from composable_fsdp import (
    MixedPrecision,
    checkpoint_module,
    clip_grad_norm_,
    fully_shard,
    no_sync,
    replicate,
    summon_full_params,
)
from composable_fsdp.testing import Twins, whole
from composable_fsdp.testing.strategies import Tree, module_trees, sharding_options

# Computing in a higher precision takes every path that a lower one does, and can be compared closely.
precisions = st.none() | st.builds(
    MixedPrecision,
    param_dtype=st.just(torch.float64),
    reduce_dtype=st.sampled_from([None, torch.float32]),
    keep_low_precision_grads=st.booleans(),
    cast_forward_inputs=st.sampled_from([None, True]),
)
loops = st.fixed_dictionaries(
    dict.fromkeys(["hybrid", "meta", "sum", "clip", "no_sync", "summon", "ignore"], st.booleans())
)
unit_ways = st.tuples(st.none() | sharding_options(), st.booleans())
"""The options of `fully_shard` or None for `replicate`, and whether the unit is recomputed."""


def train(tree, ways, precision, loop, world):
    mesh = None
    if loop["hybrid"] and world == 4:
        mesh = square_mesh()
    common = {"mesh": mesh, "mixed_precision": precision, "reduce_op": "sum" if loop["sum"] else "mean"}

    def shard(model):
        state = {name: param.detach() for name, param in model.named_parameters(remove_duplicate=False)}
        for param in model.parameters() if loop["meta"] else ():
            torch.utils.swap_tensors(param, nn.Parameter(param.to("meta"), param.requires_grad))
        common.update(placed(model))
        for index, name in enumerate([*tree.units(), ""]):
            unit, (options, recompute) = model.get_submodule(name), ways[index % len(ways)]
            ignored = [unit.spare] if loop["ignore"] and unit.spare is not None else []
            call = replicate if options is None else functools.partial(fully_shard, **options)
            call(checkpoint_module(unit) if recompute else unit, ignored_params=ignored, **common)
        if loop["meta"]:
            model.load_state_dict(state)

    def work(model, rank):
        if loop["no_sync"]:
            with no_sync(model):
                loss_of(model(batch(width=Tree.WIDTH))).backward()
        loss_of(model(batch(width=Tree.WIDTH))).backward()

    optimizer = functools.partial(torch.optim.AdamW, lr=0.01, eps=1e-3)
    twins = Twins(tree.build, shard, optimizer, mean=not loop["sum"])
    for _ in range(4):
        twins.zero_grad()
        twins.run(work)
        if loop["clip"]:
            want = nn.utils.clip_grad_norm_(twins.reference.parameters(), 0.1)
            torch.testing.assert_close(
                whole(clip_grad_norm_(twins.model, 0.1)), want, check_dtype=False, rtol=1e-4, atol=0
            )
        twins.step()
    for model in twins if loop["summon"] else ():
        with summon_full_params(model, with_grads=True), torch.no_grad():
            model.last.bias[1] = 0.5
    twins.assert_same()


@pytest.mark.transports("collectives", "simulated")
@pytest.mark.slow
@given(
    module_trees(3),
    st.lists(unit_ways, min_size=1, max_size=3),
    precisions,
    loops,
    st.sampled_from([4, 3, 2, 1]),
)
def test_options_together_train_as_in_one_process(ranks, tree, ways, precision, loop, world):
    ranks(train, tree, ways, precision, loop, world, world=world)
