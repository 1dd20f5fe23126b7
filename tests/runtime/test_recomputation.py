"""A function that torch's `checkpoint` runs again sees its unit as the forward did."""

import functools

import pytest
import torch
from support.models import WIDTH, Block, Flow, backward, batch, by_block, by_name, linear
from support.ranks import on_ranks, on_wire
from support.spy import spy
from torch import nn
from torch.utils.checkpoint import checkpoint

from composable_fsdp import MixedPrecision, ShardingStrategy, replicate
from composable_fsdp.testing import Twins, whole

LOW = MixedPrecision(param_dtype=torch.bfloat16, reduce_dtype=torch.float32, buffer_dtype=torch.bfloat16)
WAYS = {
    "blocks": by_block(mixed_precision=LOW),
    "zero-2": by_block(mixed_precision=LOW, strategy=ShardingStrategy.SHARD_GRAD_OP),
    "one unit": by_name(mixed_precision=LOW),
    "nested": by_name("a.up", "a", "b.down", mixed_precision=LOW),
    "replicate": functools.partial(replicate, mixed_precision=LOW),
}
each_kind = pytest.mark.parametrize("reentrant", [False, True])


class Scaled(Block):
    """Checkpoints inside its forward, and reads a weight, a buffer and a dtype without calling a module."""

    def __init__(self, reentrant):
        super().__init__()
        self.reentrant, self.gain = reentrant, nn.Parameter(torch.rand(WIDTH))
        self.register_buffer("mask", torch.rand(WIDTH))

    def inner(self, x):
        hidden = self.up((self.gain * self.norm(x).float() * self.mask).to(self.up.weight.dtype))
        return self.gain * self.down(hidden.tanh())

    def forward(self, x):
        if self.reentrant is None:
            return self.inner(x)
        return checkpoint(self.inner, x, use_reentrant=self.reentrant)


def build(reentrant):
    torch.manual_seed(0)
    return Flow(lambda m, x: m.b(m.a(m.stem(x))), stem=linear(), a=Scaled(reentrant), b=Scaled(reentrant))


@each_kind
@pytest.mark.parametrize("shard", WAYS.values(), ids=WAYS)
@on_ranks
def test_checkpoint_changes_no_bit_under_mixed_precision(shard, reentrant):
    def gradients(model):
        for seed in range(3):
            torch.manual_seed(2 * seed + torch.distributed.get_rank())
            backward(model)
        return [whole(param.grad) for param in model.parameters()]

    got, want = (gradients(shard(build(kind))) for kind in (reentrant, None))
    torch.testing.assert_close(got, want, rtol=0, atol=0)


@each_kind
@on_wire
def test_weights_that_are_read_again_cost_no_message_of_their_own(reentrant):
    def sent_by(model):
        for _ in range(5):
            with spy(model) as sent:
                backward(model)
        return sent.count("read"), sent.units("gather")

    assert sent_by(by_block()(build(reentrant))) == sent_by(by_block()(build(None)))


@each_kind
@on_ranks
def test_a_unit_checkpoints_a_call_of_itself(reentrant):
    class Recursive(Block):
        def forward(self, x, depth=2):
            x = super().forward(x)
            if not depth:
                return x
            again = functools.partial(self, depth=depth - 1)
            return checkpoint(again, x, use_reentrant=reentrant) if torch.is_grad_enabled() else again(x)

    twins = Twins(lambda: nn.Sequential(linear(), Recursive()), by_block())
    twins.train(lambda model, rank: model(batch()).square().mean().backward())
