"""Writes to the casts that a forward sees under mixed precision."""

import functools
import itertools

import pytest
import torch
import torch.nn.functional as F
from support.models import Flow, backward, batch, linear, loss_of
from support.parity import assert_same_on_equal_batches
from support.ranks import on_ranks, on_wire

from composable_fsdp import (
    MixedPrecision,
    RankMismatchError,
    ShardingStrategy,
    full_state_dict,
    fully_shard,
    replicate,
)
from composable_fsdp._runtime.schedule.checks import PERIOD

WIDE = MixedPrecision(param_dtype=torch.float64)


def editing(edit, first=0):
    count = itertools.count()

    def flow(self, x):
        if next(count) >= first:
            with torch.no_grad():
                edit(self.layer.weight)
        return self.layer(x)

    return Flow(flow, layer=linear())


def infer(model):
    with torch.inference_mode():
        model(batch())


def in_place(weight):
    weight[0].mul_(0.5)


def through_data(weight):
    weight.data.mul_(0.5)


def assigned(weight):
    weight.data = weight.flip(0)


def assert_refused(model, work, steps=1, match=r"written to layer\.weight.* only a cast copy"):
    want = full_state_dict(model, rank0_only=False)
    with pytest.raises(RankMismatchError, match=match):
        for _ in range(steps):
            work(model)
        full_state_dict(model)
    torch.testing.assert_close(full_state_dict(model, rank0_only=False), want, atol=0, rtol=0)


@on_ranks
def test_replicate_refuses_an_edit():
    for edit, work in itertools.product([in_place, through_data, assigned], [backward, infer]):
        assert_refused(replicate(editing(edit), mixed_precision=WIDE), work)


@on_wire
def test_replicate_refuses_edits_that_start_later():
    for work in (backward, infer):
        assert_refused(replicate(editing(in_place, first=3), mixed_precision=WIDE), work, steps=4)
    assert_refused(replicate(editing(through_data, first=5), mixed_precision=WIDE), backward, steps=PERIOD)


@on_ranks
def test_a_unit_refuses_an_edit_of_a_weight_that_it_shares_with_one_of_another_precision():
    for edit in (in_place, through_data):
        first, second = linear(), editing(edit)
        second.layer.weight = first.weight
        model = torch.nn.Sequential(fully_shard(first), fully_shard(second, mixed_precision=WIDE))
        assert_refused(fully_shard(model), backward, match="only a cast copy")


@on_ranks
def test_the_remedy_keeps_the_edits():
    shard = functools.partial(fully_shard, strategy=ShardingStrategy.NO_SHARD, mixed_precision=WIDE)
    for edit in (in_place, through_data, assigned):
        assert_same_on_equal_batches(functools.partial(editing, edit), shard, backward)


@on_wire
def test_replicate_takes_an_assignment_of_the_same_values_and_a_transform():
    def there_and_back(weight):
        dtype = weight.dtype
        weight.data = weight.data.float()
        weight.data = weight.data.to(dtype)

    def differentiate_and_train(model):
        torch.func.grad(lambda x: loss_of(model(x)))(batch())
        backward(model)

    shard = functools.partial(replicate, mixed_precision=WIDE)
    assert_same_on_equal_batches(lambda: editing(there_and_back), shard, backward)
    assert_same_on_equal_batches(lambda: editing(id), shard, differentiate_and_train)


@on_ranks
def test_a_change_that_autograd_records_is_no_edit():
    def flow(self, x):
        weight = self.layer.weight.to(torch.float64)
        weight *= 0.5
        return F.linear(x, weight)

    for options in ({}, {"weight_cache": "1MiB"}, {"strategy": ShardingStrategy.NO_SHARD}):
        model = fully_shard(Flow(flow, layer=linear()), mixed_precision=WIDE, **options)
        assert_refused(model, backward, match=r"changed layer\.weight in place with gradients enabled")
