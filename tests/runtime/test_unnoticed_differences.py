"""Ranks that treat gradients, options or averages differently are named, with no wait for the device."""

import pytest
import torch
import torch.distributed as dist
from support.device import host_waits
from support.models import WIDTH, Stack, backward, by_block
from support.ranks import on_accelerators, on_ranks
from support.spy import spy

from composable_fsdp import RankMismatchError, clip_grad_norm_, replicate, save_checkpoint
from composable_fsdp.testing import Twins, whole


def own():
    return torch.ones(3 + dist.get_rank()).sum()


def on_one_rank(work):
    return lambda model, optimizer: dist.get_rank() and work(model, optimizer)


def set_option(key, value):
    return on_one_rank(lambda _, optimizer: optimizer.param_groups[0].update({key: value}))


def drop_between_micro_batches(model, optimizer):
    if dist.get_rank():
        optimizer.zero_grad()
    backward(model)


OF_SHARDS = {
    "divided by a tensor": lambda model, _: model.head.bias.grad.div_(own()),
    "divided by a vector": lambda model, _: model.head.bias.grad.div_(own().expand(WIDTH)),
    "divided, foreach": lambda model, _: torch._foreach_div_([p.grad for p in model.parameters()], own()),
    "divided and assigned": lambda model, _: setattr(model.head.bias, "grad", model.head.bias.grad / own()),
    "scaled and assigned": lambda m, _: setattr(m.head.bias, "grad", m.head.bias.grad * own().item()),
    "divided through .data": lambda m, _: setattr(m.head.bias.grad, "data", m.head.bias.grad.data / own()),
    "divided by integers": lambda m, _: torch._foreach_div_([m.head.bias.grad], [3 + dist.get_rank()]),
    "scaled after a draw": lambda m, _: [torch.rand(1), m.head.bias.grad.mul_(own().view(1))],
    "weight scaled": lambda model, _: model.head.bias.data.mul_(own()),
}
OF_ANY = {
    "clipped to another norm": lambda model, _: clip_grad_norm_(model, 1 + dist.get_rank()),
    "weight decay": set_option("weight_decay", 0.5),
    "betas": set_option("betas", (0.9, 0.5)),
    "maximize": set_option("maximize", True),
    "zero_grad before the step": on_one_rank(lambda _, optimizer: optimizer.zero_grad()),
    "zero_grad between micro-batches": drop_between_micro_batches,
    "one gradient dropped": on_one_rank(lambda model, _: setattr(model.head.bias, "grad", None)),
}


@pytest.mark.parametrize(
    ("kind", "replicated"), [*((k, False) for k in OF_SHARDS | OF_ANY), *((k, True) for k in OF_ANY)]
)
@on_ranks
def test_a_difference_is_named_by_the_next_backward(kind, replicated):
    model = (replicate if replicated else by_block())(Stack(1))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    backward(model)
    with pytest.raises(RankMismatchError, match="not made the same changes"):
        (OF_SHARDS | OF_ANY)[kind](model, optimizer)
        optimizer.step()
        backward(model)


@on_ranks
def test_a_step_that_divides_by_a_ranks_own_count_is_named():
    class Dividing(torch.optim.SGD):
        def step(self, count):
            self.param_groups[0]["params"][0].grad.div_(count)

    model = by_block()(Stack(1))
    backward(model)
    with pytest.raises(RankMismatchError, match="not made the same changes"):
        Dividing(model.parameters()).step(3 + dist.get_rank())
        backward(model)


@on_ranks
def test_ranks_may_drop_gradients_at_different_times_and_divide_them_alike():
    twins = Twins(lambda: Stack(1), by_block())
    for _ in range(3):
        if twins.rank:
            twins.zero_grad()
        twins.run(backward)
        for param in (p for model in twins for p in model.parameters()):
            param.grad /= torch.ones(3).sum()
        twins.step()
        if not twins.rank:
            twins.zero_grad()
        whole(twins.model.head.bias)
    twins.zero_grad()
    twins.assert_same()


@on_accelerators
def test_comparing_tensors_costs_no_wait_and_no_message():
    model = by_block()(Stack(1))
    optimizer, count = torch.optim.SGD(model.parameters(), 0.1), torch.ones(3).sum()

    def train():
        for _ in range(4):
            backward(model)
            for param in model.parameters():
                param.grad /= count
            optimizer.step()
            optimizer.zero_grad()

    train()
    with spy(model) as sent:
        assert host_waits(train) == 0
    assert sent.checks == 4


AVERAGES = {
    "in place": lambda average, weight: average.lerp_(weight, 0.1),
    "foreach": lambda average, weight: [torch._foreach_lerp_([average], [weight], 0.1), average][1],
    "anew": lambda average, weight: 0.9 * average + 0.1 * weight,
    "the best so far": lambda average, weight: weight.clone(),
}
USES = {
    "gathered": lambda average, model, path: average.full_tensor(),
    "copied to the model": lambda average, model, path: (
        model.head.weight.data.copy_(average),
        backward(model),
    ),
    "saved": lambda average, model, path: save_checkpoint(path, model, extra=average),
}


def update_on_one_rank(update, use, path):
    model = by_block()(Stack(1))
    optimizer, average = torch.optim.SGD(model.parameters(), 0.1), model.head.weight.detach().clone()
    for ranks in ([0, 1], [0]):
        USES[use](average, model, path)
        backward(model)
        optimizer.step()
        if dist.get_rank() in ranks:
            average = AVERAGES[update](average, model.head.weight.detach())
    with pytest.raises(RuntimeError, match="not made the same changes"):
        USES[use](average, model, path)


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("update", AVERAGES)
def test_an_average_that_one_rank_updates_is_named_when_it_is_used(ranks, tmp_path, update, use):
    ranks(update_on_one_rank, update, use, tmp_path / "run")


@on_ranks
def test_one_rank_may_compute_with_its_own_part_of_a_temporary():
    twins = Twins(lambda: Stack(1), by_block())
    for _ in range(2):
        twins.train(backward, steps=1)
        if twins.rank:
            assert (twins.model.head.bias.grad * 2).mul_(0).to_local().sum() == 0


@on_ranks
def test_a_norm_that_one_rank_logs_is_named_as_a_call():
    model = by_block()(Stack(1))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    backward(model)
    with pytest.raises(
        RankMismatchError, match=r"doing different things.*norm of head\.bias.*same collective"
    ):
        if dist.get_rank() == 0:
            model.head.bias.grad.norm()
        optimizer.step()
        backward(model)
