"""Inside `join`, ranks run different numbers of batches."""

import copy
import functools
import gc

import pytest
import torch
import torch.distributed as dist
from support.device import here
from support.models import Stack, backward, batch, by_block, loss_of
from support.ranks import on_ranks, on_wire
from torch import nn

from composable_fsdp import (
    ShardingError,
    clip_grad_norm_,
    join,
    no_sync,
    replicate,
)
from composable_fsdp.testing import Twins, whole


def mixed(model):
    replicate(model.blocks[0])
    by_block()(model)


CLIPS = {
    "ours": lambda model: clip_grad_norm_(model, 0.3),
    "torch": lambda model: nn.utils.clip_grad_norm_(model.parameters(), 0.3),
    "by value": lambda model: nn.utils.clip_grad_value_(model.parameters(), 0.01),
}


def inputs(step, rank):
    return torch.randn(4, 6, generator=torch.Generator().manual_seed(10 * step + rank))


@pytest.mark.transports("collectives")
@pytest.mark.slow
@pytest.mark.parametrize(
    ("counts", "clip", "set_to_none"),
    [((6, 8, 5), "ours", True), ((0, 1, 3), "torch", False), ((2, 2, 1), "by value", True)],
    ids=str,
)
@pytest.mark.parametrize("shard", [by_block(), mixed, replicate], ids=["sharded", "mixed", "replicated"])
@on_ranks(world=3)
def test_finished_ranks_add_zeros_and_keep_their_shards_up_to_date(shard, counts, clip, set_to_none):
    twins = Twins(lambda: Stack(2), shard, functools.partial(torch.optim.AdamW, lr=0.05, eps=1e-3))
    schedulers = [torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5) for optimizer in twins.optimizers]

    def step(index, losses):
        model = list(twins)[index]
        model.zero_grad(set_to_none)
        losses(model).backward()
        CLIPS[clip](model)
        twins.optimizers[index].step()
        schedulers[index].step()

    for at in range(max(counts)):
        step(0, lambda m, at=at: sum(loss_of(m(inputs(at, r))) for r in range(3) if at < counts[r]) / 3)
    with join(twins.model):
        for at in range(counts[twins.rank]):
            step(1, lambda model, at=at: loss_of(model(inputs(at, twins.rank))))
    twins.assert_same()
    assert schedulers[1].state_dict() == schedulers[0].state_dict()
    twins.train(backward, steps=2)


@on_ranks
def test_evaluation_and_decoding_of_different_lengths_end_before_the_users_collective():
    twins = Twins(Stack, by_block())
    for _ in range(2):
        with join(twins.model), torch.no_grad():
            want = got = batch()
            for _ in range(1 + 5 * twins.rank):
                want, got = twins.reference(want), twins.model(got)
        dist.barrier()
        torch.testing.assert_close(got, want)
        twins.train(backward, steps=1)


@on_ranks
def test_accumulation_and_loss_scaling():
    twins = Twins(Stack, by_block())
    scaler = torch.amp.GradScaler(here().type, 4.0, growth_interval=1)
    for at in range(4):
        twins.reference.zero_grad()
        sum(loss_of(twins.reference(inputs(at, rank))) for rank in range(2) if at < 1 + 3 * rank).backward()
        twins.optimizers[0].step()
    with join(twins.model):
        for at in range(1 + 3 * twins.rank):
            twins.model.zero_grad()
            with no_sync(twins.model):
                scaler.scale(loss_of(twins.model(inputs(at, twins.rank)))).backward()
            scaler.scale(loss_of(twins.model(inputs(at, twins.rank)))).backward()
            scaler.step(twins.optimizers[1])
            scaler.update()
    twins.assert_same()
    assert scaler.get_scale() == 64


@pytest.mark.parametrize("what", ["average", "edit", "gather"])
@on_ranks
def test_what_a_finished_rank_cannot_repeat_is_an_error_on_all(what):
    model = by_block()(Stack())
    average = torch.zeros_like(model.stem.weight)
    actions = {
        "average": lambda: average.lerp_(model.stem.weight, 0.1),
        "edit": lambda: model.stem.weight.mul_(0.5),
        "gather": model.stem.weight.full_tensor,
    }
    with pytest.raises(ShardingError, match="join"), join(model):
        for _ in range(1 + dist.get_rank()):
            backward(model)
            with torch.no_grad():
                actions[what]()


def leftover_micro_batch(model, step, sharded):
    last = step % 2
    if step < 3 + 3 * dist.get_rank():
        with no_sync(model) if sharded and not last else torch.enable_grad():
            backward(model)
    return last


def hook_that_halves(model, step, sharded):
    if not step:
        for param in model.parameters():
            param.register_post_accumulate_grad_hook(lambda param: (param.grad.mul_(0.5), None)[1])
    if step < 3 + 3 * dist.get_rank():
        backward(model)
    return True


@pytest.mark.parametrize("work", [leftover_micro_batch, hook_that_halves])
@on_ranks
def test_a_finished_rank_ends_with_the_weights_of_one_process(work):
    torch.manual_seed(0)
    plain = Stack()
    model = by_block()(copy.deepcopy(plain))
    torch.manual_seed(dist.get_rank())
    optimizer = torch.optim.SGD(plain.parameters(), lr=0.1)
    for step in range(6):
        if work(plain, step, False):
            for param in plain.parameters():
                param.grad = torch.zeros_like(param) if param.grad is None else param.grad / 2
                dist.all_reduce(param.grad)
            optimizer.step()
            optimizer.zero_grad()
    torch.manual_seed(dist.get_rank())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with join(model):
        for step in range(3 + 3 * dist.get_rank()):
            if work(model, step, True):
                optimizer.step()
                optimizer.zero_grad()
    torch.testing.assert_close([whole(param) for param in model.parameters()], list(plain.parameters()))


class Derived(torch.optim.SGD):
    def step(self, closure=None):
        return super().step(closure)


@on_ranks
def test_a_step_that_calls_another_is_repeated_once_and_a_freeze_reaches_all_ranks():
    results = []
    for kind in (torch.optim.SGD, Derived):
        torch.manual_seed(0)
        model = by_block()(Stack())
        optimizer = kind(model.parameters(), lr=0.1)
        with join(model):
            for step in range(1 + 2 * dist.get_rank()):
                model.head.requires_grad_(step < 2)
                backward(model)
                optimizer.step()
                optimizer.zero_grad()
        assert not model.head.weight.requires_grad
        results.append([whole(param) for param in model.parameters()])
    torch.testing.assert_close(*results)


@on_ranks
def test_a_gradient_that_is_replaced_after_a_rank_has_finished_is_refused():
    model = by_block()(Stack())
    with pytest.raises(ShardingError, match=r"can't repeat an assignment to head\.bias\.grad"), join(model):
        for _ in range(1 + dist.get_rank()):
            model.zero_grad()
            backward(model)
            model.head.bias.grad = model.stem.bias.grad


@on_wire
def test_join_does_not_depend_on_the_garbage_collector():
    other = replicate(Stack())
    if dist.get_rank():
        del other
    twins = Twins(Stack, by_block())
    gc.freeze()
    (loss_of(twins.reference(inputs(0, 1))) / 2).backward()
    twins.optimizers[0].step()
    with join(twins.model):
        if twins.rank:
            loss_of(twins.model(inputs(0, 1))).backward()
            twins.optimizers[1].step()
    twins.assert_same()


def momentum(model, lr=0.1):
    return torch.optim.SGD(model.parameters(), lr=lr, momentum=0.9)


def made_anew(model):
    current = [momentum(model)]
    return lambda step: (step == 3 and current.insert(0, momentum(model))) or current[0]


def cleared(model):
    optimizer = momentum(model)
    return lambda step: (step == 3 and optimizer.state.clear()) or optimizer


def twins_in_turn(model):
    optimizers = [momentum(model), momentum(model)]
    return lambda step: optimizers[step % 2]


def unused_twins(model):
    optimizers = [momentum(model), momentum(model, 0.2), momentum(model, 0.3)]
    return lambda step: optimizers[step > 2]


@pytest.mark.transports("collectives")
@pytest.mark.slow
@pytest.mark.parametrize("choose", [made_anew, cleared, twins_in_turn, unused_twins])
@on_ranks
def test_a_finished_rank_steps_with_the_state_that_the_others_have(choose):
    twins, counts = Twins(lambda: Stack(1), by_block()), (2, 6)
    choices = dict(zip(twins, map(choose, twins), strict=True))

    def step(model, at, ranks):
        model.zero_grad()
        (
            sum(loss_of(model(inputs(at, rank))) for rank in ranks) / (1 + (model is twins.reference))
        ).backward()
        choices[model](at).step()

    for at in range(6):
        step(twins.reference, at, [rank for rank in (0, 1) if at < counts[rank]])
    with join(twins.model):
        for at in range(counts[twins.rank]):
            step(twins.model, at, [twins.rank])
    step(twins.reference, 6, [0, 1])
    step(twins.model, 6, [twins.rank])
    twins.assert_same()


@on_ranks
def test_state_that_is_loaded_after_a_rank_has_finished_is_refused():
    model = by_block()(Stack(1))
    optimizer = momentum(model)
    with pytest.raises(ShardingError, match="state was made or loaded without rank 0"), join(model):
        for step in range(1 + 3 * dist.get_rank()):
            backward(model)
            if step == 2:
                optimizer.load_state_dict({**optimizer.state_dict()})
            optimizer.step()


@pytest.mark.parametrize("shard", [by_block(), replicate], ids=["sharded", "replicated"])
@on_ranks
def test_scalers_are_paired_by_their_use_and_not_by_their_order(shard):
    models = [shard(Stack(1)) for _ in range(2)]
    make = functools.partial(torch.amp.GradScaler, here().type, init_scale=4.0, growth_interval=1)
    scalers = [make(), make(), make(enabled=False)][:: 1 - 2 * dist.get_rank()]
    scalers.sort(key=lambda scaler: not scaler.is_enabled())
    optimizers = list(map(momentum, models))
    with join(models[0]):
        for which in [0, 1, 0, 0, 1][: 2 + 3 * dist.get_rank()]:
            scalers[which].scale(loss_of(models[which](batch()))).backward()
            scalers[which].step(optimizers[which])
            scalers[which].update()
            optimizers[which].zero_grad()
    assert [scaler.get_scale() for scaler in scalers] == [32, 16, 1]
