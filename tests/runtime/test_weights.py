"""The weights that stand in for parameters: when they are let go of, and those made during a forward."""

import gc
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.models import Flow, Stack, backward, batch, by_block, by_name, linear, loss_of
from support.ranks import on_ranks, on_wire
from torch import nn

from composable_fsdp import MixedPrecision, fully_shard
from composable_fsdp._runtime.step.weights import Weight
from composable_fsdp.testing import Twins


@on_ranks
def test_a_kept_loss_does_not_keep_the_frozen_weights_of_a_dropped_model():
    model = Stack(1)
    model.blocks[0].up.weight.requires_grad_(False)
    loss = loss_of(by_block()(model)(batch()))
    loss.backward()
    frozen = model.blocks[0].up.weight
    refs = weakref.ref(frozen), weakref.ref(frozen._owner.bucket)
    del model, frozen
    gc.collect()
    assert loss.grad_fn and [ref() for ref in refs] == [None, None]


@on_wire
def test_an_error_while_weights_are_swapped_in_does_not_keep_the_model_alive():
    first, second, seen, cast = linear(), linear(), [], torch.Tensor.to
    second.weight, second.bias = first.weight, first.bias
    fully_shard(first)
    fully_shard(second, mixed_precision=MixedPrecision(param_dtype=torch.bfloat16))
    model = fully_shard(nn.Sequential(first, second))

    def failing(tensor, *args, **kwargs):
        if isinstance(tensor, Weight):
            seen.append(weakref.ref(tensor))
            raise torch.OutOfMemoryError
        return cast(tensor, *args, **kwargs)

    with mock.patch.object(torch.Tensor, "to", failing), pytest.raises(torch.OutOfMemoryError):
        model(batch())
    assert seen
    backward(by_block()(Stack(1)))
    seen += map(weakref.ref, model.parameters())
    del model, first, second
    gc.collect()
    assert not any(ref() is not None for ref in seen)


class Together(torch.autograd.Function):
    """A collective of the model's own, in forward and in backward."""

    @staticmethod
    def forward(ctx, x):
        dist.all_reduce(torch.ones(1))
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        dist.all_reduce(torch.ones(1))
        return grad


@on_wire
def test_a_rank_may_use_none_of_the_weights_that_a_forward_has_thawed_between_collectives():
    def experts(m, x, rank):
        for param in list(m.parameters()):
            param.requires_grad_(True)
        for expert in (m.a, m.b):
            x = Together.apply(x)
            x = x if rank else expert(x)
        return Together.apply(x)

    def build():
        def flow(m, x, rank):
            return m.last(m.experts(Together.apply(m.first(x)), rank))

        inner = Flow(experts, a=linear(), b=linear()).requires_grad_(False)
        return Flow(flow, first=linear(), last=linear(), experts=inner)

    def work(model, rank):
        model.experts.requires_grad_(False)
        loss_of(model(batch(), rank)).backward()

    Twins(build, by_name("first", "experts", "last")).train(work, steps=4)
