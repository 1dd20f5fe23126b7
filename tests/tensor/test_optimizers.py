"""Every optimizer of `torch.optim` that takes dense gradients, in each of its forms."""

import functools
import inspect

import pytest
import torch
from support.models import WIDTH, Flow, Stack, backward, batch, by_block, by_name, linear, loss_of
from support.ranks import on_ranks
from support.spy import spy
from torch import nn

from composable_fsdp import fully_shard, replicate
from composable_fsdp.testing import Twins

ELEMENTWISE = [
    "Adadelta",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "ASGD",
    "NAdam",
    "RAdam",
    "RMSprop",
    "Rprop",
    "SGD",
]
OPTIONS = {
    "lr": 0.01,
    "eps": 1e-3,
    "weight_decay": 0.1,
    "momentum": 0.9,
    "nesterov": True,
    "amsgrad": True,
    "centered": True,
}


def build():
    """One parameter has fewer rows than there are ranks, and one has none at all."""
    members = {
        "a": linear(),
        "b": nn.Linear(WIDTH, 2),
        "c": linear(),
        "scale": nn.Parameter(torch.tensor(0.5)),
    }
    return Flow(lambda m, x: m.b(m.c(m.a(x))) * m.scale, **members)


def forms_of(name):
    kind = getattr(torch.optim, name)
    accepted = inspect.signature(kind).parameters
    options = {key: value for key, value in OPTIONS.items() if key in accepted}
    forms = [{}, {"foreach": False}, {"foreach": True, "maximize": True}, {"fused": True}]
    return [functools.partial(kind, **options, **form) for form in forms if form.keys() <= accepted.keys()]


def test_the_list_of_optimizers_is_complete():
    kinds = {name for name, kind in vars(torch.optim).items() if inspect.isclass(kind)}
    assert kinds == {*ELEMENTWISE, "Adafactor", "LBFGS", "Muon", "Optimizer", "SparseAdam"}


@pytest.mark.transports("collectives")
@pytest.mark.parametrize("name", ELEMENTWISE)
@on_ranks(world=3)
def test_elementwise_optimizers_send_nothing(name):
    def shard(model):
        fully_shard(model.a, flatten_parameters=True)
        replicate(model.c)
        fully_shard(model)

    for optimizer in forms_of(name):
        twins = Twins(build, shard, optimizer)
        for _ in range(3):
            twins.zero_grad()
            twins.run(backward)
            with spy(twins.model) as sent:
                twins.step()
            # Rprop indexes by a mask, which for the scalar parameter is a view, and so a gather.
            assert sent.messages == [] and (sent.checks == 0 or name == "Rprop")
        twins.assert_same()


@pytest.mark.parametrize("flatten", [False, True])
@on_ranks(world=3)
def test_adafactor_and_muon(flatten):
    shard = by_name("a", flatten_parameters=flatten)
    for foreach in (False, True):
        Twins(build, shard, functools.partial(torch.optim.Adafactor, foreach=foreach)).train(
            backward, steps=2
        )
    muon = Twins(build, shard, lambda params: torch.optim.Muon([p for p in params if p.ndim == 2], lr=0.02))
    muon.train(backward, atol=5e-3)


@pytest.mark.parametrize("search", [None, "strong_wolfe"])
@on_ranks
def test_lbfgs_steers_by_the_averaged_loss(search):
    make = functools.partial(torch.optim.LBFGS, lr=0.1, max_iter=3, line_search_fn=search)
    twins = Twins(lambda: build().double(), by_name("a"), make)
    batches = batch(8).double()
    for model, optimizer, x in zip(
        twins, twins.optimizers, (batches, batches.chunk(2)[twins.rank]), strict=True
    ):

        def closure(model=model, x=x):
            model.zero_grad()
            loss = loss_of(model(x) - 1)
            loss.backward()
            return loss

        optimizer.step(closure)
    twins.assert_same()


@on_ranks
def test_complex_parameters():
    def complex_model():
        return Flow(lambda m, x: m.a(x.cfloat()).abs(), a=linear(dtype=torch.cfloat))

    for foreach in (False, True):
        Twins(
            complex_model, fully_shard, functools.partial(torch.optim.Adam, foreach=foreach, eps=1e-3)
        ).train(backward)


@pytest.mark.parametrize("shard", [fully_shard, replicate])
@on_ranks
def test_channels_last_weights_with_a_fused_optimizer(shard):
    twins = Twins(
        lambda: nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last),
        shard,
        functools.partial(torch.optim.SGD, lr=0.1, fused=True),
    )
    twins.optimizers[0] = torch.optim.SGD(twins.reference.parameters(), lr=0.1)
    twins.train(lambda model, rank: loss_of(model(torch.randn(2, 3, 4, 4))).backward())


@on_ranks
def test_gradients_that_are_zeroed_rather_than_dropped():
    twins = Twins(build, by_name("a"))
    for _ in range(3):
        twins.run(backward)
        twins.step()
        twins.zero_grad(set_to_none=False)
        twins.assert_same()


@on_ranks
def test_lbfgs_steers_by_the_sum_of_the_losses_if_gradients_are_summed():
    twins, batches = Twins(Stack, by_block(reduce_op="sum")), [torch.full((2, 6), 0.5), torch.eye(6)]
    losses = []
    for model, own in zip(twins, (batches, [batches[twins.rank]]), strict=True):

        def closure(model=model, own=own):
            model.zero_grad()
            (loss := sum(model(x).square().mean() for x in own)).backward()
            return loss

        losses.append(torch.optim.LBFGS(model.parameters(), max_iter=2).step(closure).item())
    assert losses[1] == pytest.approx(losses[0])
