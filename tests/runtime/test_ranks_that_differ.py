"""Ranks that use different parts of the model, or make different calls."""

import random

import pytest
import torch
import torch.distributed as dist
from support.models import Block, Flow, Stack, backward, batch, by_block, by_name, linear, loss_of
from support.ranks import on_ranks
from support.spy import spy
from torch import nn

from composable_fsdp import (
    RankMismatchError,
    ShardingStrategy,
    clip_grad_norm_,
    no_sync,
    replicate,
)
from composable_fsdp.testing import Twins, whole

WAYS = {
    "zero3": by_block(),
    "zero2": by_block(strategy=ShardingStrategy.SHARD_GRAD_OP, prefetch=2),
    "replicate": replicate,
}
each_way = pytest.mark.parametrize("shard", WAYS.values(), ids=WAYS)


def routed():
    def flow(m, x, route):
        x = m.stem(x)
        for index in route:
            x = m.blocks[index](x)
        return x

    return Flow(flow, stem=linear(), blocks=nn.ModuleList(Block() for _ in range(5)))


@each_way
@on_ranks(world=3)
def test_each_rank_takes_its_own_route_at_each_step(shard):
    twins, draw = Twins(routed, shard), random.Random(0)
    for step in range(12):
        routes = [draw.choices(range(4), k=draw.randrange(4)) for _ in range(3)]
        routes = routes if step % 6 > 3 else [[0, 1, 2]] * 3
        twins.zero_grad()
        twins.run(lambda model, rank, routes=routes: loss_of(model(batch(), routes[rank])).backward())
        twins.step()
        if step % 6 > 3:
            twins.assert_same()


@pytest.mark.tuning("default")
@on_ranks
def test_a_skipped_unit_costs_no_more_messages_once_it_is_known():
    model = by_block(prefetch=1)(routed())
    route = [0, 2] if dist.get_rank() else [0, 1, 2]
    for _ in range(4):
        with spy(model) as sent:
            loss_of(model(batch(), route)).backward()
    assert sent.units("gather")[:4] == ["Flow", "blocks.0", "blocks.1", "blocks.2"]
    assert sorted(sent.units("reduce")) == ["Flow", "blocks.0", "blocks.1", "blocks.2"]
    assert sent.checks == 2


@on_ranks
def test_the_users_own_collective_between_forward_and_backward_meets_no_hang():
    def work(model, rank):
        loss = loss_of(model(batch(), [0, 1, 2][: 3 - 2 * rank]))
        if model is twins.model:
            dist.all_reduce(loss.detach().clone())
        loss.backward()

    twins = Twins(routed, by_block())
    twins.train(work, steps=5)


@on_ranks
def test_a_rank_may_skip_the_first_unit_for_once_before_the_users_own_collective():
    def work(model, rank):
        loss = loss_of(model(batch(), bool(rank and step == 3)))
        if model is twins.model:
            dist.all_reduce(loss.detach().clone())
        loss.backward()

    def build():
        return Flow(lambda m, x, skips: m.b(x if skips else m.a(x)), a=linear(), b=linear())

    twins = Twins(build, by_name("a", "b"))
    for step in range(4):  # noqa: B007
        twins.train(work, steps=1)


@each_way
@on_ranks
def test_ranks_evaluate_different_numbers_of_batches(shard):
    twins = Twins(Stack, shard)
    for _ in range(3):
        evaluate = torch.no_grad()(lambda model, rank: [model(batch()) for _ in range(4 * rank)])
        torch.testing.assert_close(*twins.run(evaluate))
        twins.train(backward, steps=1)


@each_way
@on_ranks
def test_ranks_accumulate_different_numbers_of_micro_batches(shard):
    def work(model, rank):
        with no_sync(model):
            for _ in range(2 * rank):
                backward(model)
        backward(model)

    Twins(Stack, shard).train(work, steps=4)


@pytest.mark.parametrize("warm_up", [0, 5])
@on_ranks
def test_a_collective_call_on_one_rank_is_explained_on_all(warm_up):
    model = by_block()(Stack())
    for _ in range(warm_up):
        backward(model)
    with pytest.raises(RankMismatchError) as caught:
        whole(model.stem.weight) if dist.get_rank() == 0 else backward(model)
    assert "rank 0: gathering stem.weight with full_tensor()" in str(caught.value)
    assert "rank 1: finishing a backward pass" in str(caught.value)


@pytest.mark.parametrize("warm_up", [0, 5])
@on_ranks
def test_a_rank_that_leaves_out_the_clipping_is_named(warm_up):
    model = by_block()(Stack())
    with pytest.raises(RankMismatchError, match="rank 0: clipping the gradients"):
        for step in range(warm_up + 2):
            backward(model)
            if step < warm_up or dist.get_rank() == 0:
                clip_grad_norm_(model, 1.0)


@each_way
@on_ranks
def test_a_rank_that_skips_an_optimizer_step_is_named(shard):
    model = shard(Stack())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with pytest.raises(RankMismatchError, match="not made the same changes"):
        for step in range(7):
            backward(model)
            if step != 5 or dist.get_rank():
                optimizer.step()


@on_ranks
def test_learning_rates_that_differ_are_named():
    model = by_block()(Stack())
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1 + dist.get_rank(), fused=True)
    with pytest.raises(RankMismatchError, match="same learning rate"):
        for _ in range(2):
            backward(model)
            optimizer.step()


@on_ranks
def test_a_backward_that_fails_on_one_rank_is_named():
    def fail(grad):
        raise ValueError("on purpose")

    model = by_block()(Stack())
    x = batch().requires_grad_()
    if dist.get_rank():
        x.register_hook(fail)
    with pytest.raises(RankMismatchError, match="rank 1: going on after a backward pass that raised"):
        try:
            loss_of(model(x)).backward()
        except ValueError:
            backward(model)


@on_ranks
def test_a_rank_may_use_no_trainable_unit():
    def build():
        return Flow(lambda self, x, rank: self.expert(x) if rank else x * 2, expert=Block())

    twins = Twins(build, by_block())
    twins.train(lambda model, rank: loss_of(model(batch().requires_grad_(), rank)).backward())


def test_a_mismatch_that_is_found_inside_a_forward_reaches_the_caller(ranks):
    def program():
        model = by_block()(Stack())
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        with pytest.raises(RankMismatchError):
            for step in range(8):
                loss = loss_of(model(batch()))
                if step != 5 or dist.get_rank() == 0:
                    loss.backward()
                optimizer.step()
                optimizer.zero_grad()
        dist.barrier()

    ranks(program, timeout=20)


def test_ranks_that_differ_may_have_a_collective_of_their_own_after_autograd_grad(ranks):
    def program():
        experts = nn.ModuleList(Block() for _ in range(3))
        used = [0, 1, 2] if dist.get_rank() else [2]
        model = by_block()(Flow(lambda self, x: sum(self.experts[i](x) for i in used), experts=experts))
        for _ in range(3):
            x = batch().requires_grad_()
            (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
            dist.all_reduce(count := torch.ones(()))
            (slope.square().sum() / count).backward()
        return whole(experts[0].up.weight.grad).any()

    assert all(ranks(program, timeout=30))


@pytest.mark.parametrize("found_in", ["forward", "backward"])
@on_ranks
def test_ranks_go_on_together_wherever_a_mismatch_found_them(found_in):
    """With no plan for `model` yet, rank 0 meets the other halfway through its pass."""
    other, model = by_block()(Stack()), by_block()(Stack())
    backward(other)
    loss = loss_of(model(batch()))
    with pytest.raises(RankMismatchError):
        if dist.get_rank():
            other.stem.weight.grad.mul_(2)
            clip_grad_norm_(other, 1.0)
        elif found_in == "forward":
            model(batch())
        else:
            loss.backward()
    Twins(Stack, by_block()).train(backward, steps=2)


def test_a_rank_with_a_longer_route_is_served_before_the_others_leave_their_forward(ranks):
    """What it needs is in the plan too, but as a part of the next forward."""

    def program():
        experts = nn.ModuleList(Block() for _ in range(2))
        model = by_block()(Flow(lambda m, x, route: sum(m.experts[i](x) for i in route), experts=experts))
        for routes in ([[0, 1], [0]], [[0], [0, 1, 0]]):
            losses = []
            for _ in range(2):
                losses.append(loss_of(model(batch(), routes[dist.get_rank()])))
                dist.barrier()
            sum(losses).backward()
        return whole(experts[1].up.weight.grad).any()

    assert all(ranks(program, timeout=30))
