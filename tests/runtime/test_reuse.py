"""What a settled step uses again, weights and gradients, passes for new ones."""

import gc
import weakref

import pytest
import torch
from support.models import WIDTH, Flow, Stack, backward, batch, by_block, by_name, linear, loss_of
from support.ranks import on_ranks, on_wire, pooling_from
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from composable_fsdp import MixedPrecision, ShardingError, replicate
from composable_fsdp._tensor import ShardedTensor
from composable_fsdp.testing import Twins, whole

SHARD = by_name("0", "1", "2", "3", prefetch=0)
BFLOAT16 = MixedPrecision(param_dtype=torch.bfloat16)


def chain(first):
    return nn.Sequential(first, linear(), linear(), linear())


MARKS = {
    "an attribute": (lambda grad, _: setattr(grad, "seen", True), lambda grad, _: hasattr(grad, "seen")),
    "a weak key": (lambda grad, keys: keys.__setitem__(grad, True), lambda grad, keys: grad in keys),
    "requires_grad": (lambda grad, _: grad.requires_grad_(), lambda grad, _: grad.requires_grad),
}


@pytest.mark.parametrize("shard", [by_block(), replicate], ids=["sharded", "replicated"])
@pytest.mark.parametrize("mark", MARKS)
@on_ranks
def test_a_mark_on_a_gradient_is_gone_in_the_next_step(mark, shard):
    model, keys, (make, is_on) = shard(Stack()), WeakIdKeyDictionary(), MARKS[mark]
    for _ in range(4):
        model.zero_grad()
        backward(model)
        assert not is_on(model.head.weight.grad, keys)
        make(model.head.weight.grad, keys)


@on_ranks
def test_weight_decay_by_hand_leaves_no_graph_on_the_next_gradient():
    model = by_block()(Stack())
    for _ in range(4):
        model.zero_grad()
        backward(model)
        for param in model.parameters():
            assert param.grad.grad_fn is None
            param.grad.add_(param, alpha=0.01)


def has_memory(ref):
    tensor = ref()
    tensor = tensor.to_local() if isinstance(tensor, ShardedTensor) else tensor
    return tensor is None or tensor.untyped_storage().nbytes()


@on_ranks
def test_a_weak_reference_reaches_no_freed_memory():
    refs = []

    def flow(m, x):
        refs.append(weakref.ref(m.fc.weight))
        return m.fc(x)

    with pooling_from(float("inf")):
        model = SHARD(chain(Flow(flow, fc=linear())))
        for _ in range(4):
            backward(model)
            refs.append(weakref.ref(model[1].weight.grad))
            model.zero_grad()
            assert all(map(has_memory, refs))


def channels_last():
    return nn.Conv2d(WIDTH, WIDTH, 2).to(memory_format=torch.channels_last)


VERSIONED = {
    "pooled": (linear, SHARD),
    "cast": (linear, by_name("0", "1", "2", "3", mixed_precision=BFLOAT16)),
    "replicated and cast": (linear, lambda model: replicate(model, mixed_precision=BFLOAT16)),
    "channels last": (channels_last, SHARD),
}


@pytest.mark.parametrize("kind", VERSIONED)
@on_ranks
def test_a_weight_has_another_version_after_each_step(kind):
    (make, shard), versions = VERSIONED[kind], []

    def flow(m, x):
        versions.append(m.layer.weight._version)
        return x * m.layer.weight.sum()

    with pooling_from(0):
        model = shard(chain(Flow(flow, layer=make())))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(4):
            backward(model)
            optimizer.step()
    assert len(set(versions)) == 4


@pytest.mark.parametrize("then", ["another unit", "the same unit", "nothing"])
@pytest.mark.parametrize(
    ("layer", "through"), [(linear, "itself"), (linear, "data"), (channels_last, "itself")]
)
@on_ranks
def test_an_edit_of_a_returned_weight_is_kept_although_the_weight_is_not(layer, through, then):
    def flow(m, x):
        x = m.b(x)
        with torch.no_grad():
            (m.a(x).data if through == "data" else m.a(x)).mul_(0.5)
        if then == "the same unit":
            x = x * m.a(x).sum()
        return m.c(x) if then == "another unit" else x

    def build():
        return Flow(flow, a=Flow(lambda m, x: m.fc.weight, fc=layer()), b=linear(), c=linear())

    twins = Twins(build, by_name("a", "b", "c"))
    for _ in range(4):
        want = whole(twins.model.a.fc.weight) * 0.5
        backward(twins.model)
        torch.testing.assert_close(whole(twins.model.a.fc.weight), want)


@on_ranks
def test_a_weight_that_was_detached_in_place_can_be_thawed():
    def flow(m, x):
        if m.detaches:
            m.fc.weight.detach_()
        return m.fc(x)

    twins = Twins(lambda: chain(Flow(flow, fc=linear())), SHARD)
    with pooling_from(float("inf")):
        for step in range(5):
            for model in twins:
                model.requires_grad_()[0].detaches = step == 3
            twins.train(backward, steps=1)


@on_ranks
def test_a_forward_may_set_a_weight_to_another_tensor():
    def flow(m, x):
        with torch.no_grad():
            m.fc.weight.set_(m.fc.weight.clamp(-0.1, 0.1))
        return m.fc(x)

    Twins(lambda: chain(Flow(flow, fc=linear())), SHARD).train(backward)


@on_wire
def test_a_weight_from_a_forward_is_refused_as_an_input_of_backward_and_training_goes_on():
    seen, collects = [], True

    def flow(m, x):
        m.fc.weight.retain_grad()
        assert not m.fc.weight.retains_grad
        seen.extend([m.fc.weight] * collects)
        return m.fc(x)

    twins = Twins(lambda: chain(Flow(flow, fc=linear())), SHARD)
    with pytest.raises(ShardingError, match=r"backward\(inputs=...\) was given 0.fc.weight"):
        loss_of(twins.model(batch())).backward(inputs=seen)
    seen, collects = [], False
    gc.collect()  # The error's frames hold the weight.
    twins.train(lambda model, _: loss_of(model(batch())).backward(inputs=list(model.parameters())))


@on_ranks
def test_a_forward_may_have_a_replicas_cast_retain_its_gradient():
    def flow(m, x):
        m.seen = [m.fc.weight]
        m.fc.weight.retain_grad()
        return m.fc(x)

    model, x = replicate(Flow(flow, fc=linear()), mixed_precision=BFLOAT16), batch().requires_grad_()
    for wanted in (x, model.fc.weight):
        assert torch.autograd.grad(loss_of(model(x)), wanted)[0].shape == wanted.shape
    loss_of(model(x)).backward(inputs=[model.fc.weight])
    assert model.fc.weight.grad is not None


@on_ranks
def test_a_replicas_cast_is_refused_as_an_input_of_backward():
    seen = []

    def flow(m, x):
        seen.append(m.fc.weight)
        return m.fc(x)

    model = replicate(Flow(flow, fc=linear()), mixed_precision=BFLOAT16)
    with pytest.raises(ShardingError, match=r"was given fc\.weight"):
        loss_of(model(batch())).backward(inputs=seen)
    loss_of(model(batch())).backward(inputs=[model.fc.weight])
    assert model.fc.weight.grad is not None
