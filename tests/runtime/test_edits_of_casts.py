"""Under `replicate` with mixed precision a forward sees casts. Its edits reach the parameters."""

import functools
import itertools

import pytest
import torch
import torch.distributed as dist
from support.models import Flow, batch, linear, loss_of
from support.parity import assert_same_on_equal_batches
from support.ranks import on_ranks, on_wire

from composable_fsdp import MixedPrecision, RankMismatchError, full_state_dict, replicate
from composable_fsdp._runtime.schedule.checks import PERIOD

replicate_with_casts = functools.partial(replicate, mixed_precision=MixedPrecision(param_dtype=torch.float64))


def editing(edit, first=0):
    count = itertools.count()

    def flow(self, x):
        if next(count) >= first:
            with torch.no_grad():
                edit(self.layer.weight)
        return self.layer(x)

    return Flow(flow, layer=linear())


def train(model):
    loss_of(model(batch())).backward()


def infer_and_train(model):
    with torch.inference_mode():
        model(batch())
    train(model)


def in_place(weight):
    weight[0].mul_(0.5)


def through_data(weight):
    weight.data.mul_(0.5)


def assigned(weight):
    weight.data = weight * 0.5


@on_ranks
def test_edits_are_kept():
    for edit, work in itertools.product([in_place, through_data, assigned], [train, infer_and_train]):
        assert_same_on_equal_batches(functools.partial(editing, edit), replicate_with_casts, work)
    assert_same_on_equal_batches(lambda: editing(in_place, first=3), replicate_with_casts, infer_and_train)


@on_wire
def test_other_elements_keep_their_precision():
    model = replicate(editing(in_place), mixed_precision=MixedPrecision(param_dtype=torch.bfloat16))
    want = model.layer.weight.detach().clone()
    want[0] = want[0].bfloat16() * 0.5
    train(model)
    assert torch.equal(model.layer.weight, want)


@on_wire
def test_different_edits_are_refused():
    model = replicate_with_casts(editing(lambda weight: weight.add_(dist.get_rank() + 1)))
    with pytest.raises(RankMismatchError, match=r"different values to layer\.weight"):
        train(model)


@on_wire
def test_uncounted_edits_that_start_later_are_refused():
    model = replicate_with_casts(editing(through_data, first=5))
    with pytest.raises(RankMismatchError, match=r"written to layer\.weight, .* does not count"):
        for _ in range(PERIOD):
            train(model)
        full_state_dict(model)


@on_wire
def test_an_edit_beside_a_write_to_the_parameter_is_refused():
    model = editing(lambda weight: (weight.mul_(2), parameter.add_(1)))
    parameter = replicate_with_casts(model).layer.weight
    with pytest.raises(RankMismatchError, match=r"cast copy of layer\.weight"):
        train(model)


@on_wire
def test_a_forward_under_a_transform_may_edit():
    def differentiate_and_train(model):
        torch.func.grad(lambda x: loss_of(model(x)))(batch())
        train(model)

    for edit in (lambda weight: None, in_place):
        model = replicate_with_casts(editing(edit))
        want = model.layer.weight.detach().clone()
        differentiate_and_train(model)
        edit(want), edit(want)
        torch.testing.assert_close(model.layer.weight.detach(), want)
