"""Replicas that would drift apart are made equal, or named."""

import functools

import pytest
import torch
import torch.distributed as dist
from support.device import here
from support.models import WIDTH, Stack, backward, batch, by_block
from support.ranks import on_ranks
from support.spy import spy
from torch import nn

from composable_fsdp import (
    MixedPrecision,
    RankMismatchError,
    ShardingError,
    ShardingStrategy,
    fully_shard,
    replicate,
    summon_full_params,
)
from composable_fsdp.testing import Twins


@on_ranks
def test_replicas_with_different_learning_rates_are_named():
    model = replicate(Stack())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1 * (1 + dist.get_rank()))
    with pytest.raises(RankMismatchError):
        for _ in range(3):
            backward(model)
            optimizer.step()


@pytest.mark.parametrize("writeback", [False, True])
@on_ranks
def test_summon_full_params_treats_replicas_like_shards(writeback):
    twins = Twins(Stack, replicate)
    with summon_full_params(twins.model, writeback=writeback, rank0_only=True):
        if dist.get_rank() == 0:
            twins.model.head.weight.data.mul_(0.5)
    twins.reference.head.weight.data.mul_(0.5 if writeback else 1)
    twins.assert_same()


@on_ranks
def test_replicas_that_are_edited_differently_are_named():
    model = replicate(Stack())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def step(seed):
        backward(model)
        torch.manual_seed(seed)
        model.head.reset_parameters()
        optimizer.step()

    for _ in range(3):
        step(0)
    with pytest.raises(RankMismatchError, match="have not made the same changes"):
        for _ in range(2):
            step(dist.get_rank())


@on_ranks
def test_a_whole_tensor_that_is_written_into_unsharded_parameters_must_be_equal():
    model = fully_shard(Stack(), strategy=ShardingStrategy.NO_SHARD)
    with pytest.raises(ShardingError, match=r"changing head\.bias, rank 1 used another tensor"):
        model.head.bias.data.copy_(torch.full((WIDTH,), 3.0 + dist.get_rank()))
        backward(model)


@on_ranks
def test_gradients_that_a_cast_hid_are_refused_whichever_optimizer_steps_first():
    model = replicate(Stack()).double()
    idle = torch.optim.SGD(model.stem.parameters())
    torch.nn.functional.linear(batch().double(), model.head.weight).sum().backward()
    with pytest.raises(ShardingError, match="cast or moved after replicate"):
        idle.step()


@pytest.mark.parametrize(
    "option", [{}, {"cpu_offload": True}, {"mixed_precision": MixedPrecision(torch.half)}]
)
@on_ranks
def test_a_replica_evaluates_without_the_others(option):
    model = by_block(strategy=ShardingStrategy.NO_SHARD, **option)(Stack())
    backward(model)
    with spy(model) as sent, torch.no_grad():
        model(batch())
    assert (sent.messages, sent.checks) == ([], 0)


@on_ranks
def test_a_replica_evaluates_without_the_others_after_a_backward_that_raised():
    twins = Twins(Stack, replicate)
    twins.train(backward, steps=1)
    x = batch().requires_grad_()
    x.register_hook(lambda grad: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        twins.model(x).sum().backward()
    with spy(twins.model) as sent, torch.no_grad():
        twins.model(batch())
    assert (sent.messages, sent.checks) == ([], 0)
    twins.train(backward)


@on_ranks
def test_a_gradient_lies_in_memory_as_its_parameter_does():
    def build():
        model = Stack()
        model.head.weight = torch.nn.Parameter(model.head.weight.detach().t())
        return model

    twins = Twins(build, replicate)
    twins.train(backward)
    assert twins.model.head.weight.grad.stride() == twins.model.head.weight.stride() == (1, WIDTH)


class Keeping(torch.autograd.Function):
    """Gives its weight a gradient in one of several ways that leave the memory shared."""

    @staticmethod
    def forward(ctx, weight, kept, share):
        ctx.kept, ctx.share = kept, share
        return weight.sum()

    @staticmethod
    def backward(ctx, grad):
        ctx.kept.append(torch.full((30, 30), dist.get_rank() + 1.0))
        return ctx.share(ctx.kept[0]), None, None


@on_ranks
def test_a_gradient_is_averaged_in_place_only_if_nothing_else_has_its_memory():
    model, addresses = replicate(nn.Linear(30, 30, bias=False)), []
    hook = model.weight.register_hook(lambda grad: addresses.append(grad.data_ptr()))
    model(torch.ones(1, 30)).sum().backward()
    assert addresses == [model.weight.grad.data_ptr()]
    hook.remove()
    for share in (lambda kept: kept, lambda kept: kept.view(30, 30), torch.Tensor.detach):
        model.zero_grad()
        Keeping.apply(model.weight, kept := [], share).backward()
        assert kept[0].eq(dist.get_rank() + 1).all() and model.weight.grad.eq(1.5).all()
    model.zero_grad()
    x = torch.zeros(30, 30, requires_grad=True)
    ((x * 2 + model.weight) * (dist.get_rank() + 1)).sum().backward()
    assert x.grad.eq(2 * dist.get_rank() + 2).all() and model.weight.grad.eq(1.5).all()


@on_ranks
def test_replicas_with_different_loss_scales_are_named():
    model = replicate(Stack())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    scaler = torch.amp.GradScaler(here().type, 4.0 * (1 + dist.get_rank()))
    with pytest.raises(RankMismatchError, match="GradScaler's scale"):
        for _ in range(5):
            scaler.scale(model(batch()).sum()).backward()
            scaler.step(optimizer)
            scaler.update()


@on_ranks
def test_one_rank_may_load_and_broadcast_in_a_settled_step():
    twins, state = Twins(Stack, replicate), Stack().state_dict()
    twins.train(backward)
    if dist.get_rank() == 0:
        twins.model.load_state_dict(state)
    for mine, reference in zip(twins.model.parameters(), twins.reference.parameters(), strict=True):
        dist.broadcast(values := mine.detach().cpu(), 0)
        mine.data.copy_(values), reference.data.copy_(values)
    twins.train(backward)


@pytest.mark.parametrize("when", ["before forward", "after backward"])
@on_ranks
def test_an_edit_of_one_replica_in_a_settled_step_is_named(when):
    twins = Twins(Stack, replicate)
    twins.train(backward)
    model, optimizer = twins.model, twins.optimizers[1]
    with pytest.raises(RankMismatchError, match=r"head\.weight"):
        for step in range(5):
            for moment in ("before forward", "after backward"):
                if (step, moment, dist.get_rank()) == (0, when, 1):
                    model.head.weight.detach().mul_(0.5)
                backward(model) if moment == "before forward" else optimizer.step()


@on_ranks
def test_an_edit_of_one_replica_in_a_closure_is_named():
    twins = Twins(Stack, replicate)
    twins.train(backward)

    def closure(*, edits):
        backward(twins.model)
        if edits:
            twins.model.head.weight.detach().mul_(0.5)

    with pytest.raises(RankMismatchError, match=r"head\.weight"):
        for step in range(6):
            twins.optimizers[1].step(functools.partial(closure, edits=(step, dist.get_rank()) == (0, 1)))
