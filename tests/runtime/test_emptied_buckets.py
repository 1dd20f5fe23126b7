"""A unit's weights keep their objects from step to step, and not their memory. See Note [Emptied buckets]."""

import pytest
import torch
from support.models import WIDTH, Flow, backward, batch, by_name, linear
from support.ranks import on_wire, pooling_from
from torch import nn

from composable_fsdp._runtime.units.lookup import units_in
from composable_fsdp.testing import Twins, whole


def chain(see):
    def flow(m, x):
        see(m.fc.weight)
        return m.fc(x)

    return nn.Sequential(Flow(flow, fc=linear()), linear(), linear(), linear())


SHARD = by_name("0", "1", "2", "3", prefetch=0)


@on_wire
def test_a_weight_is_the_same_object_with_a_new_version_and_holds_no_memory_between_steps():
    seen = []
    with pooling_from(float("inf")):
        twins = Twins(lambda: chain(lambda weight: seen.append((id(weight), weight._version))), SHARD)
        twins.train(lambda model, _: backward(model))
        seen.clear()
        for _ in range(3):
            backward(twins.model)
    identities, versions = map(set, zip(*seen, strict=True))
    assert (len(identities), len(versions)) == (1, 3)
    buckets = [bucket for unit in units_in(twins.model) for bucket in unit.handle.own]
    assert {bucket.shards.emptied.flat.untyped_storage().nbytes() for bucket in buckets} == {0}


KEEP = {
    "itself": lambda weight: weight,
    "a view": lambda weight: weight.t().t(),
    "detached": torch.Tensor.detach,
    "data": lambda weight: weight.data,
}


@pytest.mark.parametrize("how", KEEP)
@on_wire
def test_a_weight_that_the_program_keeps_is_not_emptied(how):
    kept, keeps = [], []
    with pooling_from(float("inf")):
        model = SHARD(chain(lambda weight: keeps and kept.append(KEEP[how](weight))))
        backward(model)
        keeps.append(True)
        backward(model)
    assert kept[0].untyped_storage().nbytes()
    torch.testing.assert_close(whole(kept[0].detach().clone()), whole(model[0].fc.weight))


@on_wire
def test_backward_gets_the_view_that_each_use_has_saved():
    def flow(m, x):
        for view in m.views:
            x = torch.tanh(x @ view(m.fc.weight))
        return x

    def step(model, index):
        model[1].views = [torch.t, lambda weight: weight[:], lambda weight: weight[1].expand_as(weight)][
            index:
        ]
        backward(model)

    with pooling_from(float("inf")):
        Twins(lambda: nn.Sequential(linear(), Flow(flow, fc=linear()), linear(), linear()), SHARD).train(step)


@on_wire
def test_one_node_may_take_saved_weights_of_units_that_evict_each_other():
    class Both(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, first, second):
            ctx.save_for_backward(first, second)
            return x @ first @ second

        @staticmethod
        def backward(ctx, grad):
            first, second = ctx.saved_tensors
            return grad @ second.T @ first.T, None, None

    def flow(m, x):
        return m.last(m.b(x, m.a(x)))

    def build():
        lends = Flow(lambda m, x: m.fc.weight, fc=linear())
        uses = Flow(lambda m, x, first: Both.apply(x, first, m.fc.weight), fc=linear())
        return Flow(flow, a=lends, b=uses, last=linear())

    def input_gradient(model, _):
        x = batch(width=WIDTH).requires_grad_()
        model(x).sum().backward()
        return x.grad

    with pooling_from(float("inf")):
        twins = Twins(build, by_name("a", "b", "last", prefetch=0))
        for _ in range(3):
            torch.testing.assert_close(*twins.run(input_gradient))
