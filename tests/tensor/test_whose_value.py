"""A whole tensor that differs between the ranks is written into a sharded one. See Note [Whose value]."""

import contextlib
import functools

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from support.device import here
from support.models import WIDTH, Flow, Stack, backward, by_block, by_name, linear, loss_of
from support.ranks import on_ranks, square_mesh
from support.spy import runtime_of
from torch import nn
from torch.func import functional_call

from composable_fsdp import RankMismatchError, ShardingError, fully_shard, replicate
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


def add_to_grad(param, value):
    param.grad = torch.zeros_like(param)
    param.grad += value


def copy_to_grad(param, value):
    param.grad = torch.zeros_like(param)
    param.grad.view(-1).copy_(value.reshape(-1))


def by_momentum(param, value):
    param.sub_(torch.zeros_like(param).add_(value))


UPDATES = {
    "subtracted": lambda param, value: param.sub_(0.1 * value),
    "through a view": lambda param, value: param.t().sub_(value.t()),
    "foreach": lambda param, value: torch._foreach_add_([param], [value]),
    "assigned": lambda param, value: setattr(param, "data", param.data - value),
    "by momentum": by_momentum,
    "added to .grad": add_to_grad,
    "copied to .grad": copy_to_grad,
}
REPLACEMENTS = {
    "copied": lambda param, value: param.copy_(value),
    "copied to a view": lambda param, value: param.view(-1).copy_(value.view(-1)),
    "assigned": lambda param, value: setattr(param, "data", value),
    "out": lambda param, value: torch.mul(value, 1, out=param),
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
GRADIENTS = {"autograd": by_autograd, "func": by_func}
places = st.sampled_from(list(PLACES))
programs = st.tuples(
    st.lists(st.tuples(places, st.just("draw"), st.sampled_from(list(REPLACEMENTS))), max_size=3),
    st.lists(st.tuples(places, st.sampled_from(list(GRADIENTS)), st.sampled_from(list(UPDATES))), max_size=4),
)


def run_program(moves, hybrid):
    twins = Twins(lambda: Stack(1), by_block(**({"mesh": square_mesh()} if hybrid else {})))
    optimizer = Calling(twins.model.parameters())

    def work(model, source, how, ranks):
        if source == "draw":
            value, write = drawn(ranks[0]), REPLACEMENTS[how]
        else:
            value, write = sum(GRADIENTS[source](model, rank) for rank in ranks) / len(ranks), UPDATES[how]
        with torch.no_grad():
            write(model.head.weight, value)

    for place, source, how in moves:
        work(twins.reference, source, how, range(twins.world_size))
        PLACES[place](optimizer, functools.partial(work, twins.model, source, how, [twins.rank]))
        twins.assert_same()


@pytest.mark.hypothesis
@given(program=programs, hybrid=st.booleans())
def test_a_draw_is_the_first_ranks_and_gradients_are_averaged_wherever_the_program_is(ranks, program, hybrid):
    ranks(run_program, [*program[0], *program[1]], hybrid, world=4 if hybrid else 2)


@on_ranks
def test_orthogonal_init_with_a_seed_for_each_rank_is_orthogonal():
    weight = fully_shard(linear()).weight
    torch.manual_seed(dist.get_rank())
    found = whole(nn.init.orthogonal_(weight))
    torch.testing.assert_close(found @ found.T, torch.eye(WIDTH))


@pytest.mark.parametrize("into_gradient", [False, True])
@on_ranks
def test_noise_of_a_ranks_own_keeps_its_spread_and_can_be_taken_off_again(into_gradient):
    model = fully_shard(nn.Linear(WIDTH, 500))
    backward(model)
    target = model.weight.grad if into_gradient else model.weight.data
    before = whole(target)
    torch.manual_seed(dist.get_rank())
    target += (noise := torch.randn(target.shape))
    assert (whole(target) - before).std() == pytest.approx(1, abs=0.05)
    if not into_gradient:
        backward(model)
        target -= noise
        torch.testing.assert_close(whole(target), before)


@pytest.mark.parametrize("into_gradient", [False, True])
@on_ranks
def test_noise_from_a_private_generator_keeps_its_spread_and_gets_one_warning(into_gradient):
    model = fully_shard(nn.Sequential(nn.Linear(WIDTH, 500)))
    runtime_of(model).schedule.checks._warned_of.clear()  # The ranks outlive a test.
    generator = torch.Generator().manual_seed(dist.get_rank())
    with pytest.warns(UserWarning, match="right for random noise") as caught:
        for _ in range(3):
            backward(model)
            target = model[0].weight.grad if into_gradient else model[0].weight.data
            before = whole(target)
            target += torch.randn(target.shape, generator=generator, device="cpu").to(here())
            assert (whole(target) - before).std() == pytest.approx(1, abs=0.05)
        backward(model)
    assert len(caught) == 1


@pytest.mark.parametrize("update", UPDATES)
@on_ranks
def test_a_gradient_stays_one_when_the_next_batch_is_drawn_before_it_is_used(update):
    twins = Twins(lambda: Stack(1), by_block())
    mean = (by_autograd(twins.reference, 0) + by_autograd(twins.reference, 1)) / 2
    own = by_autograd(twins.model, twins.rank)
    drawn(twins.rank)
    with torch.no_grad():
        for model, value in zip(twins, (mean, own), strict=True):
            UPDATES[update](model.head.weight, value)
    twins.assert_same()


@on_ranks(world=4)
def test_noise_in_a_step_leaves_replicas_equal():
    model = by_block(mesh=square_mesh())(Stack(1))
    torch.manual_seed(dist.get_rank())
    Calling(model.parameters()).step(lambda: model.head.bias.data.add_(torch.randn(WIDTH)))
    dist.all_gather_object(copies := [None] * 4, whole(model.head.bias).tolist())
    assert copies == [copies[0]] * 4


@on_ranks
def test_what_may_be_a_gradient_or_a_draw_is_refused_unless_the_seeds_are_equal():
    model = by_block()(Stack(1))
    own, before = by_autograd(model, dist.get_rank()), whole(model.head.weight)
    with pytest.raises(ShardingError, match="may be gradients"):
        model.head.weight.data.copy_(drawn(dist.get_rank()))
    model.head.weight.data.add_(own + drawn(0))
    dist.all_reduce(total := own.contiguous().cpu())
    torch.testing.assert_close(whole(model.head.weight), before + total / 2 + drawn(0).cpu())


@on_ranks
def test_a_ranks_own_clones_cannot_be_trained_but_whole_copies_can():
    twins = Twins(lambda: Stack(1), by_block())

    def adapt(model, copy):
        fast = {name: copy(param.detach()).requires_grad_() for name, param in model.named_parameters()}
        loss_of(functional_call(model, fast, inputs(twins.rank))).backward()
        torch.optim.SGD(fast.values(), 0.5).step()
        return fast

    by_autograd(twins.model, twins.rank)
    with pytest.raises(ShardingError, match=r"different values .*full_tensor"):
        adapt(twins.model, torch.clone)
    torch.testing.assert_close(
        adapt(twins.model, lambda p: p.full_tensor()), adapt(twins.reference, torch.clone)
    )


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
        backward(model)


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
