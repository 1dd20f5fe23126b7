"""Code in an optimizer's hooks does what it would do in the training loop."""

import pytest
import torch
import torch.distributed as dist
from support.models import WIDTH, Flow, Stack, backward, by_block, linear
from support.ranks import on_ranks
from torch import nn

from composable_fsdp import RankMismatchError, clip_grad_norm_, full_state_dict, fully_shard, join, replicate
from composable_fsdp.testing import whole

both_ways = pytest.mark.parametrize("shard", [by_block(), replicate], ids=["sharded", "replicated"])
before_and_after = pytest.mark.parametrize("when", ["pre", "post"])


def register(optimizer, when, hook):
    return getattr(optimizer, f"register_step_{when}_hook")(hook)


@before_and_after
@on_ranks
def test_a_metric_uses_the_ranks_own_number(when):
    scale = nn.Parameter(torch.ones(WIDTH))
    model = fully_shard(Flow(lambda m, x: m.a(x) * m.scale, a=linear(), scale=scale))
    optimizer, seen = torch.optim.SGD(model.parameters(), 0.0), []
    own = torch.tensor(2.0 + dist.get_rank())

    @torch.no_grad()
    def log(*_):
        seen.append((own * model.scale).mean().item())

    inner = torch.optim.SGD(fully_shard(linear()).parameters())
    register(optimizer, when, lambda *_: inner.step())
    register(optimizer, when, log)
    for _ in range(2):
        backward(model)
        optimizer.step()
    full_state_dict(model)
    assert seen == [own.item()] * 2


@both_ways
@on_ranks
def test_an_assigned_gradient_is_averaged(shard):
    model = shard(Stack(1))
    optimizer, bias = torch.optim.SGD(model.parameters(), 1.0), model.head.bias
    before = whole(bias).clone()
    register(optimizer, "pre", lambda *_: setattr(bias, "grad", torch.full((WIDTH,), 1.0 + dist.get_rank())))
    optimizer.step()
    torch.testing.assert_close(before - whole(bias), torch.full((WIDTH,), 1.5))


@pytest.mark.parametrize("work", ["rescale", "backward"])
@on_ranks
def test_a_summed_gradient_is_not_summed_again(work):
    model = replicate(linear(), reduce_op="sum")
    optimizer, before = torch.optim.SGD(model.parameters(), 1.0), model.bias.detach().clone()
    if work == "rescale":
        model.bias.grad = torch.full((WIDTH,), 2.0)
        register(optimizer, "pre", lambda *_: setattr(model.bias, "grad", model.bias.grad * 0.5))
    else:
        register(optimizer, "pre", lambda *_: model(torch.zeros(WIDTH)).sum().backward())
    optimizer.step()
    torch.testing.assert_close(before - model.bias.detach(), torch.full((WIDTH,), 2.0))


@before_and_after
@on_ranks
def test_replicas_that_are_edited_differently_are_named_without_a_save(when):
    model = replicate(Stack(1))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    backward(model)
    optimizer.step()

    @torch.no_grad()
    def differ(*_):
        model.head.bias.add_(dist.get_rank())

    register(optimizer, when, differ)
    with pytest.raises(RankMismatchError, match=r"head\.bias"):
        for _ in range(5):
            backward(model)
            optimizer.step()
            model.head.bias.grad.sum().item()  # The fingerprints have then reached the host.


@both_ways
@on_ranks
def test_a_hook_before_the_step_sees_the_programs_own_arguments(shard):
    model, seen = shard(Stack(1)), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    register(optimizer, "pre", lambda _, args, kwargs: seen.append((args, kwargs)))
    backward(model)
    optimizer.step()
    assert seen == [((optimizer,), {})]


@on_ranks
def test_ranks_that_have_joined_clip_as_the_others_hook_does():
    def train(in_hook):
        torch.manual_seed(0)
        model = by_block()(Stack(1))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        def clip(*_):
            clip_grad_norm_(model, 0.01)

        if in_hook:
            register(optimizer, "pre", clip)
        torch.manual_seed(dist.get_rank())
        with join(model):
            for _ in range(1 + 2 * dist.get_rank()):
                backward(model)
                if not in_hook:
                    clip()
                optimizer.step()
                optimizer.zero_grad()
        return full_state_dict(model, rank0_only=False)

    torch.testing.assert_close(train(in_hook=True), train(in_hook=False))
