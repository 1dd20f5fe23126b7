"""Models that compute on streams of their own, with only the care that plain torch asks for."""

import functools

import pytest
import torch
import torch.nn.functional as F
from support.device import here
from support.models import Block, Flow, Stack, backward, batch, by_block, by_name, linear, loss_of
from support.ranks import on_accelerators, square_mesh
from torch import nn

from composable_fsdp import MixedPrecision, ShardingStrategy, checkpoint_module, fully_shard, replicate
from composable_fsdp.testing import Twins


def fork(x):
    main, side = torch.accelerator.current_stream(here()), torch.Stream(here())
    side.wait_stream(main)
    x.record_stream(side)
    return side


def join(side, y):
    main = torch.accelerator.current_stream(here())
    main.wait_stream(side)
    y.record_stream(main)
    return y


BRANCHES = {
    "module": lambda m, x: m.b(x),
    "function": lambda m, x: F.linear(x, m.b.weight),
    "nothing saved": lambda m, x: x + m.b.bias,
}


def branching(branch):
    """The stream is forked before the unit is entered, and joined only after the next has run."""

    def inner(m, x, side, early):
        with side:
            right = BRANCHES[branch](m, early)
        return m.a(x).tanh(), right

    def outer(m, x):
        for unit in (m.first, m.second):
            early = x.clone()
            left, right = unit(x, side := fork(early), early)
            x = m.between(left) * join(side, right)
        return x

    units = {name: Flow(inner, a=linear(), b=linear()) for name in ("first", "second")}
    return nn.Sequential(linear(), Flow(outer, **units, between=linear()))


WAYS = {
    "zero-3": {"prefetch": 1},
    "zero-2": {"strategy": ShardingStrategy.SHARD_GRAD_OP},
    "offload": {"cpu_offload": True},
    "cast": {"mixed_precision": MixedPrecision(torch.float64)},
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("branch", BRANCHES)
@on_accelerators
def test_a_branch_on_a_side_stream(branch, way):
    twins = Twins(lambda: branching(branch), by_name("1.first", "1.between", "1.second", **WAYS[way]))
    twins.train(backward, steps=5)
    for model in twins:
        model[1].first.requires_grad_(False)
    twins.train(backward, steps=2)
    for _ in range(4):
        want, got = twins.run(torch.no_grad()(lambda model, rank: model(batch())))
        torch.testing.assert_close(got.float(), want)


class Forking(Block):
    """Uses a second stream from its `start`th forward on."""

    def __init__(self, start=0):
        super().__init__()
        self.start, self.b = start, linear()

    def forward(self, x):
        self.start -= 1
        if self.start >= 0:
            return super().forward(x) * self.b(x)
        with (side := fork(x)):
            right = self.b(x)
        return super().forward(x) * join(side, right)


SHARDS = {
    "recomputed": lambda model: checkpoint_module(fully_shard(model, policy={Forking}), policy={Forking}),
    "replicated": functools.partial(replicate, mixed_precision=MixedPrecision(torch.float64)),
}


@pytest.mark.parametrize("shard", SHARDS)
@on_accelerators
def test_a_branch_in_a_unit_that_is(shard):
    Twins(lambda: nn.Sequential(linear(), Forking(), Forking(), Forking()), SHARDS[shard]).train(backward, 5)


def starts_late():
    twins = Twins(lambda: nn.Sequential(linear(), *(Forking(9) for _ in range(3))), by_name("1", "2", "3"))
    twins.train(backward, steps=12)


def test_a_stream_that_is_first_used_after_many_steps(accelerated):
    with accelerated.fresh(2) as run:
        run(starts_late)


@pytest.mark.parametrize("options", [dict, lambda: {"cpu_offload": True}, lambda: {"mesh": square_mesh()}])
@on_accelerators(world=4)
def test_whole_units_run_on_a_side_stream(options):
    def flow(m, x):
        x = m.stack.stem(x)
        with (side := fork(x)):
            right = m.stack.blocks[1](m.stack.blocks[0](x))
        return m.stack.blocks[2](x) * join(side, right)

    Twins(lambda: Flow(flow, stack=Stack()), by_block(**options())).train(backward, steps=5)


@pytest.mark.parametrize("offload", [False, True])
@on_accelerators
def test_the_whole_loop_runs_on_another_stream_than_the_set_up(offload):
    twins, x = Twins(Stack, by_block(cpu_offload=offload)), batch()
    with (side := fork(x)):
        twins.train(lambda model, rank: loss_of(model(x + rank)).backward(), steps=5)
    side.synchronize()


def is_watched():
    model, modes = by_block()(Stack(1)), []
    model.head.register_forward_hook(lambda *_: modes.append(torch._C._len_torch_function_stack()))
    for _ in range(4):
        backward(model)
    assert modes == [1, 1, 0, 0] and not torch._C._len_torch_function_stack()


def test_a_model_on_one_stream_is_watched_only_at_first(accelerated):
    with accelerated.fresh(2) as run:
        run(is_watched)
