"""However a result leaves a unit, backward finds its way in again."""

import collections
import dataclasses
import types

import pytest
import torch
from support.models import Block, Flow, Stack, backward, batch, by_block, by_name, linear, loss_of
from support.ranks import on_ranks

from composable_fsdp.testing import Twins, whole

Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass(frozen=True)
class Record:
    value: torch.Tensor


OUTPUTS = {
    "nested": (lambda m, y: {"a": [None, (y, 3)]}, lambda out: out["a"][1][0]),
    "named tuple": (lambda m, y: Pair(y, y * 2), lambda out: out.second),
    "dataclass": (lambda m, y: Record(y), lambda out: out.value),
    "object": (lambda m, y: types.SimpleNamespace(y=y), lambda out: out.y),
    "closure": (lambda m, y: lambda: y, lambda out: out()),
    "distribution": (lambda m, y: torch.distributions.Normal(y, 1.0), lambda out: out.rsample()),
    "view edited in place": (lambda m, y: y.view(2, 2, -1), lambda out: out.mul_(2).flatten(0, 1)),
    "the weight": (lambda m, y: (y, m.b.weight), lambda out: out[0] @ out[1]),
    "a view of the weight": (lambda m, y: (y, m.b.weight[1].expand_as(y)), lambda out: out[0] * out[1]),
    "generator": (lambda m, y: (m.b(y) for _ in range(1)), next),
}


@on_ranks
def test_any_output_carries_the_gradient_back():
    for pack, unpack in OUTPUTS.values():

        def build(pack=pack, unpack=unpack):
            unit = Flow(lambda m, x: pack(m, m.b(m.a(x))), a=linear(), b=linear())
            return Flow(
                lambda m, x: m.last(m.tail(unpack(m.unit(m.stem(x))))),
                stem=linear(),
                unit=unit,
                tail=Block(),
                last=Block(),
            )

        Twins(build, by_name("unit", "tail", "last")).train(backward, steps=2)


@on_ranks
def test_the_loss_comes_from_an_activation_that_a_hook_stashed():
    def work(model, rank):
        stash = []
        hook = model.blocks[1].up.register_forward_hook(lambda module, args, output: stash.append(output))
        model(batch())
        hook.remove()
        loss_of(stash[0]).backward()

    Twins(Stack, by_block()).train(work, steps=5)


@on_ranks
def test_an_alias_of_a_weight_that_escaped_sees_later_steps():
    def build():
        return Flow(lambda m, x: (m.a(x), m.a.weight.detach()[1:]), a=linear())

    twins = Twins(build)
    want, got = twins.run(lambda model, rank: model(batch())[1])
    with pytest.warns(UserWarning, match=r"still refers to a gathered weight of Flow\."):
        for _ in range(4):
            twins.train(lambda model, rank: loss_of(model(batch())[0]).backward(), steps=1)
            torch.testing.assert_close(got, want)


@on_ranks
def test_a_gradient_that_the_user_keeps_is_not_overwritten():
    model = by_block()(Stack())
    backward(model)
    kept = model.stem.weight.grad
    values = whole(kept)
    for _ in range(4):
        model.zero_grad()
        backward(model)
    torch.testing.assert_close(whole(kept), values, rtol=0, atol=0)
