"""A plain tensor is written into a sharded one. See Note [The rule for writes]."""

import contextlib
import functools
import gc
import itertools

import pytest
import torch
import torch.distributed as dist
from support.device import here
from support.models import WIDTH, Flow, Stack, backward, by_block, by_name, linear, loss_of
from support.ranks import on_ranks, square_mesh
from torch import nn
from torch.func import functional_call

from composable_fsdp import (
    RankMismatchError,
    ShardingError,
    full_state_dict,
    fully_shard,
    replicate,
    save_checkpoint,
)
from composable_fsdp.testing import Twins, whole


def inputs(rank):
    return torch.linspace(-1, 1 + rank, 4 * WIDTH).view(4, WIDTH).sin()


def by_autograd(model, rank):
    return torch.autograd.grad(loss_of(model(inputs(rank))), model.head.weight)[0]


def by_func(model, rank):
    gradient = torch.func.grad(lambda params: loss_of(functional_call(model, params, inputs(rank))))
    return gradient(dict(model.named_parameters()))["head.weight"].detach()


def drawn(rank):
    torch.manual_seed(rank + 100)
    return torch.randn(WIDTH, WIDTH)


def mask(rank):
    """The ranks' have the same values, in other places."""
    return torch.eye(WIDTH).roll(rank, 0)


SOURCES = {
    "autograd": by_autograd,
    "func": by_func,
    "draw": lambda model, rank: drawn(rank),
    "mask": lambda model, rank: mask(rank),
}
INTO_A_GRADIENT = {
    "added": lambda grad, value: grad.add_(value, alpha=0.5),
    "copied": lambda grad, value: grad.copy_(value),
    "through a view": lambda grad, value: grad.t()[1:].sub_(value[1:]),
    "through .data": lambda grad, value: setattr(grad, "data", value),
    "foreach": lambda grad, value: torch._foreach_add_([grad], [value]),
    "as a product": lambda grad, value: grad.addmm_(value, value),
    "as a square": lambda grad, value: grad.addcmul_(value, value),
    "out": lambda grad, value: torch.add(grad, value * value, out=grad),
}
ELSEWHERE = {
    "subtracted": lambda param, value: param.sub_(0.1 * value),
    "multiplied": lambda param, value: param.mul_(value),
    "through a view": lambda param, value: param.t().sub_(value.t()),
    "foreach": lambda param, value: torch._foreach_add_([param], [value]),
    "copied": lambda param, value: param.copy_(value),
    "assigned": lambda param, value: setattr(param, "data", value),
    "out": lambda param, value: torch.mul(value, 1, out=param),
    "by momentum": lambda param, value: param.sub_(torch.zeros_like(param).add_(value)),
    "masked": lambda param, value: param.masked_fill_(value > 0, 0.5),
    "a gradient's factor": lambda param, value: param.grad.mul_(value),
}


class Calling(torch.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {})

    def step(self, work=None, closure=None):
        (work or closure)()


def after_a_failed_step(optimizer, work):
    with contextlib.suppress(ZeroDivisionError):
        optimizer.step(lambda: 1 / 0)
    work()


PLACES = {
    "between steps": lambda optimizer, work: work(),
    "in a closure": lambda optimizer, work: optimizer.step(closure=work),
    "in a custom step": lambda optimizer, work: optimizer.step(work),
    "after a failed step": after_a_failed_step,
}


@pytest.mark.parametrize("place", PLACES)
@on_ranks
def test_what_goes_into_a_gradient_is_averaged_wherever_it_comes_from(place):
    twins = Twins(lambda: Stack(1), by_block())
    optimizer = Calling(twins.model.parameters())
    for (name, write), source in zip(INTO_A_GRADIENT.items(), itertools.cycle(SOURCES.values())):
        twins.zero_grad()
        twins.run(backward)
        grad = twins.reference.head.weight.grad
        results = [grad.clone(), grad.clone()]
        for rank, result in enumerate(results):
            write(result, source(twins.reference, rank))
        own = source(twins.model, twins.rank)
        PLACES[place](optimizer, functools.partial(write, twins.model.head.weight.grad, own))
        torch.testing.assert_close(whole(twins.model.head.weight.grad), sum(results) / 2, msg=name)


@pytest.mark.transports("collectives", "simulated")
@pytest.mark.parametrize("place", PLACES)
@on_ranks
def test_anywhere_else_it_is_written_if_equal_and_refused_if_not(place):
    for (name, write), source in zip(ELSEWHERE.items(), itertools.cycle(SOURCES.values())):
        twins = Twins(lambda: Stack(1), by_block())
        twins.run(backward)
        optimizer, write = Calling(twins.model.parameters()), torch.no_grad()(write)
        equal, own = source(twins.reference, 0), source(twins.model, twins.rank)
        write(twins.reference.head.weight, equal)
        PLACES[place](optimizer, functools.partial(write, twins.model.head.weight, equal))
        twins.assert_same()
        with pytest.raises(RankMismatchError, match=r"head\.weight.*rank 1 used another tensor.*randn_like"):
            PLACES[place](optimizer, functools.partial(write, twins.model.head.weight, own))
            full_state_dict(twins.model)
            pytest.fail(name)


@on_ranks(world=4)
def test_noise_like_a_weight_needs_no_common_seed_and_leaves_replicas_equal():
    model = by_block(mesh=square_mesh())(Stack(1))
    weight, before = model.head.weight.data, whole(model.head.weight)
    torch.manual_seed(dist.get_rank())
    weight += torch.randn_like(weight)
    weight[1].normal_()
    full_state_dict(model)
    dist.all_gather_object(copies := [None] * 4, whole(weight).tolist())
    assert copies == [copies[0]] * 4
    assert (whole(weight) != before).all()


@on_ranks
def test_a_ranks_own_clones_cannot_be_trained_but_whole_copies_can():
    twins = Twins(lambda: Stack(1), by_block())

    def adapt(model, copy):
        fast = {name: copy(param.detach()).requires_grad_() for name, param in model.named_parameters()}
        loss_of(functional_call(model, fast, inputs(twins.rank))).backward()
        torch.optim.SGD(fast.values(), 0.5).step()
        return fast

    with pytest.raises(ShardingError, match=r"a tensor like .* keep it in a plain tensor"):
        adapt(twins.model, torch.clone)
        full_state_dict(twins.model)
    torch.testing.assert_close(
        adapt(twins.model, lambda p: p.full_tensor()), adapt(twins.reference, torch.clone)
    )


@pytest.mark.parametrize("options", [{}, {"flatten_parameters": True}])
@on_ranks
def test_a_penalty_on_the_local_shard_has_a_gradient(options):
    twins = Twins(lambda: Stack(1), by_block(**options))

    def work(model, rank):
        shards = (p if model is twins.reference else p.to_local() for p in model.parameters())
        (loss_of(model(inputs(rank))) + sum(shard.square().sum() for shard in shards)).backward()

    twins.train(work)


class Accumulating(torch.autograd.Function):
    """A product that gives its weight's gradient to `keep`, and none to autograd."""

    @staticmethod
    def forward(ctx, x, weight, keep):
        ctx.save_for_backward(x)
        ctx.weight, ctx.keep = weight, keep
        return x @ weight.T

    @staticmethod
    def backward(ctx, grad):
        ctx.keep(ctx.weight, grad.T @ ctx.saved_tensors[0])
        return grad @ ctx.weight, None, None


def accumulating(keep):
    last = Flow(lambda m, x: Accumulating.apply(x, m.fc.weight, keep), fc=linear())
    return nn.Sequential(linear(), last)


@on_ranks
def test_a_custom_backward_may_assign_and_add_to_a_gradient():
    def keep(weight, own):
        weight.grad = own if weight.grad is None else weight.grad.add_(own)

    Twins(lambda: accumulating(keep), by_name("0", "1")).train(lambda m, _: [backward(m), backward(m)])


@on_ranks
def test_a_gradient_that_a_custom_backward_keeps_cannot_be_added_to_a_weight():
    kept = []
    model = by_name("1")(accumulating(lambda weight, own: kept.append(own)))
    loss_of(model(inputs(dist.get_rank()))).backward()
    with pytest.raises(RankMismatchError, match=r"changing 1\.fc\.weight, rank 1 used another tensor"):
        model[1].fc.weight.data.sub_(kept[0])
        full_state_dict(model)


@pytest.mark.parametrize("place", PLACES)
@on_ranks
def test_a_metric_uses_the_ranks_own_loss(place):
    model, seen = by_name()(Flow(lambda m, x: m.a(x), a=linear(), scale=nn.Parameter(torch.tensor(2.0)))), []

    def work():
        loss = loss_of(model(inputs(dist.get_rank())))
        with torch.no_grad():
            seen.append((loss * model.scale / loss).item())

    PLACES[place](Calling(model.parameters()), work)
    assert seen == [pytest.approx(2)]


@on_ranks
def test_replicate_averages_gradients_that_a_closure_assigns():
    twins = Twins(lambda: Stack(1), replicate)
    for model, optimizer, ranks in zip(twins, twins.optimizers, ([0, 1], [twins.rank]), strict=True):

        def closure(model=model, ranks=ranks):
            model.head.weight.grad = sum(by_autograd(model, rank) for rank in ranks) / len(ranks)

        optimizer.step(closure)
    twins.assert_same()


def load_in_turn():
    twins = Twins(lambda: Stack(1), by_block())
    nn.init.ones_(twins.reference.head.weight)
    for rank in range(2):
        if rank == twins.rank:
            twins.model.load_state_dict(twins.reference.state_dict())
        dist.barrier()
    twins.assert_same()


def test_ranks_may_take_turns_to_load_a_whole_state_dict(ranks):
    with ranks.fresh(2) as run:  # An alias that another test's model has left would make writes collective.
        run(load_in_turn)


@on_ranks(world=4)
def test_weights_on_transposed_meshes_can_be_mixed():
    grids, names = ([[0, 1], [2, 3]], [[0, 2], [1, 3]]), ("replicate", "shard")
    meshes = (dist.device_mesh.DeviceMesh("cpu", grid, mesh_dim_names=names) for grid in grids)
    layers = [fully_shard(linear(), mesh=mesh, device_id=here()) for mesh in meshes]
    first, second = (layer.weight for layer in layers)
    want = whole(first).lerp(whole(second), 0.5)
    first.data.lerp_(second.data, 0.5)
    torch.testing.assert_close(whole(first), want)


def reset_momentum(model, optimizer):
    optimizer.state[model.head.weight]["exp_avg"].zero_()


def replace_momentum(model, optimizer):
    optimizer.state[model.head.weight]["exp_avg"] = torch.zeros_like(model.head.weight)


def reset_count(model, optimizer):
    optimizer.state[model.head.weight]["step"].zero_()


def edit_data(model, optimizer):
    model.head.weight.data.mul_(0.5)


@pytest.mark.parametrize(
    ("shard", "edit", "more_steps"),
    [
        (by_block(), reset_momentum, 0),
        (by_block(), reset_momentum, 1),
        (by_block(), replace_momentum, 1),
        (by_block(), reset_count, 1),
        (replicate, reset_momentum, 0),
        (replicate, edit_data, 0),
    ],
)
@on_ranks
def test_one_ranks_edit_of_a_replica_or_of_optimizer_state_is_never_saved(tmp_path, shard, edit, more_steps):
    model = shard(Stack(1))
    optimizer = torch.optim.Adam(model.parameters())

    def train(steps):
        for _ in range(steps):
            backward(model)
            optimizer.step()
            optimizer.zero_grad()

    train(2)
    if dist.get_rank() == 0:
        edit(model, optimizer)
    with pytest.raises(ShardingError, match="not made the same changes"):
        train(more_steps)
        save_checkpoint(tmp_path / "run", model, optimizer)
    assert not (tmp_path / "run").exists()


@on_ranks
def test_an_average_that_one_rank_updates_in_a_step_hook_is_refused():
    model = by_block()(Stack(1))
    average, optimizer = model.head.weight.detach().clone(), torch.optim.SGD(model.parameters(), 0.1)
    if dist.get_rank() == 0:
        optimizer.register_step_post_hook(lambda *_: average.lerp_(model.head.weight.detach(), 0.5))
    backward(model)
    optimizer.step()
    with pytest.raises(RankMismatchError, match="not made the same changes to a sharded tensor"):
        average.full_tensor()


@pytest.mark.parametrize("options", [{}, {"reduce_op": "sum"}, {"gradient_divisor": 8}], ids=str)
@on_ranks
def test_the_gradient_of_a_local_shard_is_not_divided_among_the_ranks(options):
    model = fully_shard(linear(), **options)
    model.weight.to_local().sum().backward()
    torch.testing.assert_close(whole(model.weight.grad), torch.ones(WIDTH, WIDTH))


READS = {
    "to_local": lambda param: param.to_local(),
    "full_tensor": lambda param: param.full_tensor(),
    "a view": lambda param: param.view(-1).full_tensor(),
}


@pytest.mark.parametrize("read", READS)
@on_ranks
def test_parameters_get_gradients_after_their_model_was_dropped(read):
    params = list(fully_shard(linear()).parameters())
    gc.collect()
    for passes in (1, 2):
        sum(READS[read](param).sum() for param in params).backward()
        assert [whole(param.grad).unique().tolist() for param in params] == [[passes], [passes]]
