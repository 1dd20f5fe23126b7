"""Forwards and backwards in any order and of any kind."""

import functools
import warnings

import pytest
import torch
from support.models import Block, Flow, Stack, backward, batch, by_block, by_name, linear, loss_of
from support.ranks import on_ranks
from torch.utils.checkpoint import checkpoint

from composable_fsdp import ShardingError, ShardingStrategy, replicate
from composable_fsdp.testing import Twins, whole

WAYS = {
    "zero3": by_block(),
    "zero2": by_block(strategy=ShardingStrategy.SHARD_GRAD_OP),
    "replicate": replicate,
}
each_way = pytest.mark.parametrize("shard", WAYS.values(), ids=WAYS)


def crossed(model, rank):
    losses = [loss_of(model(batch())) for _ in range(3)]
    for index in (1, 0, 2):
        losses[index].backward()


def summed(model, rank):
    sum(loss_of(model(batch())) for _ in range(2)).backward()


def retained(model, rank):
    output = model(batch())
    loss_of(output).backward(retain_graph=True)
    output.mean().backward()


def forward_without_backward(model, rank):
    model(batch())
    backward(model)
    model(batch())


def evaluation_in_between(model, rank):
    loss = loss_of(model(batch()))
    with torch.inference_mode():
        model(batch())
    with torch.no_grad():
        target = model(batch())
    (loss + loss_of(model(batch()) - target)).backward()


def gradient_penalty(model, rank):
    x = batch().requires_grad_()
    (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    loss_of(slope).backward()


def second_order_in_the_weights(model, rank):
    params = list(model.parameters())
    grads = torch.autograd.grad(loss_of(model(batch())), params, create_graph=True)
    sum(grad.square().sum() for grad in grads).backward()


def gradients_assigned_by_hand(model, rank):
    params = list(model.parameters())
    grads = torch.autograd.grad(loss_of(model(batch())), params)
    for param, grad in zip(params, grads, strict=True):
        param.grad = grad


def only_some_inputs(model, rank):
    loss_of(model(batch())).backward(inputs=[model.blocks[1].up.weight, model.head.bias])


def gradients_turned_on_inside_no_grad(model, rank):
    with torch.no_grad():
        model(batch())
        with torch.enable_grad():
            backward(model)


def input_gradient_after_the_backward(model, rank):
    x = batch().requires_grad_()
    output = model(x)
    loss_of(output).backward(retain_graph=True)
    torch.autograd.grad(output.sum(), x)


def saved_on_the_cpu(model, rank):
    with torch.autograd.graph.save_on_cpu():
        loss = loss_of(model(batch()))
    loss.backward()


PROGRAMS = [
    crossed,
    summed,
    retained,
    forward_without_backward,
    evaluation_in_between,
    gradient_penalty,
    second_order_in_the_weights,
    only_some_inputs,
    gradients_turned_on_inside_no_grad,
    input_gradient_after_the_backward,
    saved_on_the_cpu,
]


@each_way
@on_ranks
def test_programs_in_turn_train_as_in_one_process(shard):
    twins = Twins(lambda: Stack(2), shard, functools.partial(torch.optim.SGD, lr=0.01))
    for program in PROGRAMS:
        twins.train(program, steps=1)


@on_ranks
def test_gradients_that_are_assigned_by_hand_are_averaged():
    Twins(Stack, by_block()).train(gradients_assigned_by_hand)


@pytest.mark.parametrize("reentrant", [False, True])
@each_way
@on_ranks
def test_checkpoint_around_inside_and_across_units(shard, reentrant):
    def run(function, x):
        return checkpoint(function, x, use_reentrant=reentrant) if torch.is_grad_enabled() else function(x)

    class Inside(Block):
        def forward(self, x):
            hidden = run(self.up, self.norm(x))
            return x + run(lambda h: torch.nn.functional.linear(h.tanh(), self.down.weight), hidden)

    def flow(m, x):
        x = run(m.a, m.stem(x))
        x = run(lambda h: run(m.b, m.a(h)), x)
        return m.c(x) + run(m.c, x)

    Twins(lambda: Flow(flow, stem=linear(), a=Block(), b=Block(), c=Inside()), shard).train(backward, steps=4)


@each_way
@on_ranks
def test_gradient_hooks_change_the_gradient(shard):
    def build():
        model = Stack()
        model.stem.weight.register_hook(lambda grad: grad.clamp(-0.01, 0.01))
        model.blocks[0].spare = torch.nn.Parameter(torch.ones(3))
        model.blocks[0].spare.register_hook(lambda grad: grad * 2)
        return model

    twins = Twins(build, shard)
    for model in twins:
        model.blocks[1].up.weight.register_hook(lambda grad: grad.tril())
    twins.train(backward)


@each_way
@on_ranks
def test_an_optimizer_steps_in_post_accumulate_hooks(shard):
    twins = Twins(Stack, shard, functools.partial(torch.optim.SGD, lr=0.1))
    for param in twins.model.parameters():
        optimizer = torch.optim.SGD([param], lr=0.1)
        param.register_post_accumulate_grad_hook(lambda _, o=optimizer: (o.step(), o.zero_grad())[1])
    for _ in range(4):
        twins.run(backward)
        twins.optimizers[0].step()
        twins.reference.zero_grad()
        twins.assert_same()


@pytest.mark.slow
@pytest.mark.parametrize("where", ["forward", "backward", "interrupt"])
@each_way
@on_ranks
def test_training_goes_on_after_an_exception(shard, where):
    kind = KeyboardInterrupt if where == "interrupt" else ValueError

    def fail(*_):
        raise kind("on purpose")

    def on_forward(module, args, output):
        if where != "backward":
            fail()
        output.register_hook(fail)

    twins = Twins(Stack, shard)
    params = list(twins.model.parameters())
    for _ in range(2):
        twins.train(backward, steps=3)
        hook = twins.model.blocks[1].up.register_forward_hook(on_forward)
        with pytest.raises(kind, match="on purpose"):
            backward(twins.model)
        hook.remove()
        if where == "interrupt":
            twins.model(batch())
    twins.train(backward)
    assert all(a is b for a, b in zip(params, twins.model.parameters(), strict=True))


@each_way
@on_ranks
def test_a_step_between_forward_and_backward_raises_as_in_plain_torch(shard):
    model = shard(Stack())
    backward(model)
    loss = loss_of(model(batch()))
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@on_ranks
def test_an_activation_that_was_changed_in_place_raises_as_in_plain_torch():
    model = by_name("a")(Flow(lambda m, x: m.a(x).exp().add_(1), a=linear(), b=linear()))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        backward(model)


@pytest.mark.filterwarnings("ignore")
@on_ranks
def test_an_averaged_gradient_refuses_to_be_differentiated():
    model = by_block()(Stack())
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*create_graph")
        loss_of(model(batch())).backward(create_graph=True)
    assert whole(model.stem.weight.grad).any()
    with pytest.raises(ShardingError, match=r"stem\.weight\.grad is an average"):
        model.stem.weight.grad.square().sum().backward()


@on_ranks
def test_two_models_take_turns_as_in_a_gan():
    def build():
        return torch.nn.ModuleDict({"maker": Stack(2), "judge": Stack(2)})

    twins = Twins(build, lambda model: [by_block()(part) for part in model.values()])
    optimizers = [
        {k: torch.optim.Adam(m.parameters(), 0.01, eps=1e-3) for k, m in model.items()} for model in twins
    ]
    made = {}

    def judge(model, rank):
        made[model, rank] = model["maker"](batch())
        loss_of(model["judge"](made[model, rank].detach()) - model["judge"](batch())).backward()

    def make(model, rank):
        loss_of(model["judge"](made.pop((model, rank)))).backward()

    for _ in range(5):
        for name, work in (("judge", judge), ("maker", make)):
            twins.zero_grad()
            twins.run(work)
            for by_part in optimizers:
                by_part[name].step()
    twins.assert_same()


@pytest.mark.tuning("default")
@on_ranks
def test_a_backward_that_raises_halfway_through_a_bucket_leaves_nothing_of_it():
    def flow(m, x, fail=False):
        hidden = m.a(x)
        if fail:
            hidden.register_hook(lambda grad: 1 / 0)
        return m.b(hidden)

    def build():
        model = Flow(flow, a=linear(), b=linear())
        model.b.weight.register_hook(lambda grad: None)  # It then arrives by itself, ahead of the others.
        return model

    twins = Twins(build, by_name())
    with pytest.raises(ZeroDivisionError):
        twins.model(batch(), fail=True).sum().backward()
    twins.train(backward)


@on_ranks
def test_backward_gets_the_same_slice_of_a_weight_that_forward_used():
    def build():
        def flow(m, x):
            return torch.nn.functional.linear(x[:, 1:], m.a.weight[2:, 1:])

        return torch.nn.Sequential(linear(), Flow(flow, a=linear()), torch.nn.Linear(4, 4))

    Twins(build, by_name("1", "2")).train(backward)


@pytest.mark.cpu_only
@on_ranks
def test_backward_gets_a_conjugated_or_negated_view_as_such():
    def flow(m, x):
        weight = torch.view_as_complex(m.a.weight.view(6, 6, 2))
        return (x.cfloat() @ m.b.weight.mH).abs() @ weight.conj().imag

    def build():
        inner = Flow(flow, a=torch.nn.Linear(12, 6), b=torch.nn.Linear(6, 6, dtype=torch.cfloat))
        return torch.nn.Sequential(linear(), inner, linear())

    Twins(build, by_name("1", "2")).train(backward)
