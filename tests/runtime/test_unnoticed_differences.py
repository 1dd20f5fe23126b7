"""Ranks that treat gradients, options or averages differently are named, with no wait for the device."""

import copy

import pytest
import torch
import torch.distributed as dist
from support.device import here, host_waits
from support.models import WIDTH, Stack, backward, batch, by_block, loss_of
from support.ranks import on_accelerators, on_ranks
from support.spy import spy

from composable_fsdp import RankMismatchError, clip_grad_norm_, fully_shard, replicate, save_checkpoint
from composable_fsdp.testing import Twins, whole


def own():
    return torch.ones(3 + dist.get_rank()).sum()


def own_layer(model):
    return (model.stem, model.head)[dist.get_rank()]


def on_one_rank(work):
    return lambda model, optimizer: dist.get_rank() and work(model, optimizer)


def set_option(key, value):
    return on_one_rank(lambda _, optimizer: optimizer.param_groups[0].update({key: value}))


def drop_between_micro_batches(model, optimizer):
    if dist.get_rank():
        optimizer.zero_grad()
    backward(model)


OF_SHARDS = {
    "divided by a tensor": lambda model, _: model.head.bias.grad.div_(own()),
    "divided by a vector": lambda model, _: model.head.bias.grad.div_(own().expand(WIDTH)),
    "divided, foreach": lambda model, _: torch._foreach_div_([p.grad for p in model.parameters()], own()),
    "divided and assigned": lambda model, _: setattr(model.head.bias, "grad", model.head.bias.grad / own()),
    "scaled and assigned": lambda m, _: setattr(m.head.bias, "grad", m.head.bias.grad * own().item()),
    "divided through .data": lambda m, _: setattr(m.head.bias.grad, "data", m.head.bias.grad.data / own()),
    "divided by integers": lambda m, _: torch._foreach_div_([m.head.bias.grad], [3 + dist.get_rank()]),
    "scaled after a draw": lambda m, _: [torch.rand(1), m.head.bias.grad.mul_(own().view(1))],
    "scaled by -1 and by -2": lambda model, _: model.head.bias.data.mul_(-1.0 - dist.get_rank()),
    "another operation": lambda m, _: (torch.Tensor.mul_, torch.Tensor.add_)[dist.get_rank()](
        m.head.bias.data, 2
    ),
    "another weight scaled": lambda model, _: own_layer(model).weight.data.mul_(2),
    "another gradient scaled": lambda model, _: own_layer(model).weight.grad.mul_(2),
    "weight scaled": lambda model, _: model.head.bias.data.mul_(own()),
}
OF_ANY = {
    "clipped to another norm": lambda model, _: clip_grad_norm_(model, 1 + dist.get_rank()),
    "weight decay": set_option("weight_decay", 0.5),
    "betas": set_option("betas", (0.9, 0.5)),
    "maximize": set_option("maximize", True),
    "zero_grad before the step": on_one_rank(lambda _, optimizer: optimizer.zero_grad()),
    "zero_grad between micro-batches": drop_between_micro_batches,
    "one gradient dropped": on_one_rank(lambda model, _: setattr(model.head.bias, "grad", None)),
}


@pytest.mark.parametrize(
    ("kind", "replicated"), [*((k, False) for k in OF_SHARDS | OF_ANY), *((k, True) for k in OF_ANY)]
)
@on_ranks
def test_a_difference_is_named_by_the_next_backward(kind, replicated):
    model = (replicate if replicated else by_block())(Stack(1))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    backward(model)
    with pytest.raises(RankMismatchError, match="not made the same changes"):
        (OF_SHARDS | OF_ANY)[kind](model, optimizer)
        optimizer.step()
        backward(model)


@on_ranks
def test_a_step_that_divides_by_a_ranks_own_count_is_named():
    class Dividing(torch.optim.SGD):
        def step(self, count):
            self.param_groups[0]["params"][0].grad.div_(count)

    model = by_block()(Stack(1))
    backward(model)
    with pytest.raises(RankMismatchError, match="not made the same changes"):
        Dividing(model.parameters()).step(3 + dist.get_rank())
        backward(model)


@on_ranks
def test_ranks_may_drop_gradients_at_different_times_and_divide_them_alike():
    twins = Twins(lambda: Stack(1), by_block())
    for _ in range(3):
        if twins.rank:
            twins.zero_grad()
        twins.run(backward)
        for param in (p for model in twins for p in model.parameters()):
            param.grad /= torch.ones(3).sum()
        twins.step()
        if not twins.rank:
            twins.zero_grad()
        whole(twins.model.head.bias)
    twins.zero_grad()
    twins.assert_same()


@on_accelerators
def test_comparing_tensors_costs_no_wait_and_no_message():
    model = by_block()(Stack(1))
    optimizer, count = torch.optim.SGD(model.parameters(), 0.1), torch.ones(3).sum()

    def train():
        for _ in range(4):
            backward(model)
            for param in model.parameters():
                param.grad /= count
            optimizer.step()
            optimizer.zero_grad()

    train()
    with spy(model) as sent:
        assert host_waits(train) == 0
    assert sent.checks == 4


AVERAGES = {
    "in place": lambda average, weight: average.lerp_(weight, 0.1),
    "foreach": lambda average, weight: [torch._foreach_lerp_([average], [weight], 0.1), average][1],
    "anew": lambda average, weight: 0.9 * average + 0.1 * weight,
    "the best so far": lambda average, weight: weight.clone(),
}
USES = {
    "gathered": lambda average, model, path: average.full_tensor(),
    "copied to the model": lambda average, model, path: (
        model.head.weight.data.copy_(average),
        backward(model),
    ),
    "saved": lambda average, model, path: save_checkpoint(path, model, extra=average),
}


def update_on_one_rank(update, use, path):
    model = by_block()(Stack(1))
    optimizer, average = torch.optim.SGD(model.parameters(), 0.1), model.head.weight.detach().clone()
    for ranks in ([0, 1], [0]):
        USES[use](average, model, path)
        backward(model)
        optimizer.step()
        if dist.get_rank() in ranks:
            average = AVERAGES[update](average, model.head.weight.detach())
    with pytest.raises(RuntimeError, match="not made the same changes"):
        USES[use](average, model, path)


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("update", AVERAGES)
def test_an_average_that_one_rank_updates_is_named_when_it_is_used(ranks, tmp_path, update, use):
    ranks(update_on_one_rank, update, use, tmp_path / "run")


@on_ranks
def test_one_rank_may_compute_with_its_own_part_of_a_temporary():
    twins = Twins(lambda: Stack(1), by_block())
    for _ in range(2):
        twins.train(backward, steps=1)
        if twins.rank:
            assert (twins.model.head.bias.grad * 2).mul_(0).to_local().sum() == 0


@on_ranks
def test_a_norm_that_one_rank_logs_is_named_as_a_call():
    model = by_block()(Stack(1))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    backward(model)
    with pytest.raises(
        RankMismatchError, match=r"doing different things.*norm of head\.bias.*same collective"
    ):
        if dist.get_rank() == 0:
            model.head.bias.grad.norm()
        optimizer.step()
        backward(model)


def settled(optimizer=torch.optim.AdamW, **options):
    model = by_block()(Stack(1))
    optimizer = optimizer(model.parameters(), lr=0.01, **options)
    backward(model)
    optimizer.step()
    return model, optimizer


@on_ranks
def test_an_option_that_a_closure_sets_is_compared_even_if_it_is_set_back():
    model, optimizer = settled()
    with pytest.raises(RankMismatchError, match="not made the same changes"):
        optimizer.step(lambda: optimizer.param_groups[0].update(lr=0.1 + dist.get_rank()))
        optimizer.param_groups[0]["lr"] = 0.01
        backward(model)


@on_ranks
def test_one_rank_that_goes_back_to_earlier_momentum_is_named():
    model, optimizer = settled(torch.optim.SGD, momentum=0.9)
    state = optimizer.state[model.head.bias]
    earlier = copy.deepcopy(state)
    optimizer.step()
    with pytest.raises(RankMismatchError, match="not made the same changes"):
        if dist.get_rank():
            state.update(earlier)
        optimizer.step()
        backward(model)


@pytest.mark.parametrize("fused", [False, True])
@on_ranks
def test_scalers_with_different_scales_are_named(fused, tmp_path):
    model, optimizer = settled(fused=fused)
    scaler = torch.amp.GradScaler(here().type, 2.0 + 2 * dist.get_rank())
    scaler.scale(loss_of(model(batch()))).backward()
    with pytest.raises(RankMismatchError, match="scale"):
        scaler.step(optimizer)
        save_checkpoint(tmp_path / "run", model)


@on_ranks
def test_a_write_is_compared_also_after_different_numbers_of_forwards(tmp_path):
    model = by_block()(Stack(1))
    with torch.no_grad(), pytest.raises(RankMismatchError, match="rank 1 used another tensor"):
        for _ in range(1 + dist.get_rank()):
            model(batch())
        model.head.bias.add_(own().expand(WIDTH))
        save_checkpoint(tmp_path / "run", model)


EDITS_OF_A_COPY = {
    "a view by a number": lambda copied: copied.view(-1).mul_(1.0 + dist.get_rank()),
    "a view by a tensor": lambda copied: copied[:3].mul_(own()),
    "other rows": lambda copied: copied[dist.get_rank()].zero_(),
    "a product": lambda copied: copied.addmm_(*[torch.ones(WIDTH, WIDTH)] * 2, alpha=1 + dist.get_rank()),
}


@pytest.mark.parametrize("edit", EDITS_OF_A_COPY)
@on_ranks
def test_a_copy_that_the_ranks_edit_differently_cannot_go_into_a_weight(edit, tmp_path):
    model = by_block()(Stack(1))
    with torch.no_grad(), pytest.raises(RankMismatchError, match="not made the same changes"):
        EDITS_OF_A_COPY[edit](copied := model.head.weight.clone())
        model.head.weight.copy_(copied)
        save_checkpoint(tmp_path / "run", model)


def scale_momentum(factor):
    return lambda model, optimizer: optimizer.state[model.head.weight]["exp_avg"].mul_(factor())


def give_own_rate(_, optimizer):
    optimizer.param_groups[0]["lr"] = torch.nn.Parameter(own().cpu() / 100, requires_grad=False)


def exchange_groups_on_one_rank(_, optimizer):
    first, second = (group["params"] for group in optimizer.param_groups)
    if dist.get_rank():
        first[0], second[0] = second[0], first[0]


def exchange_momentum_on_one_rank(model, optimizer):
    first, second = optimizer.state[model.stem.weight], optimizer.state[model.head.weight]
    if dist.get_rank():
        first["exp_avg"], second["exp_avg"] = second["exp_avg"], first["exp_avg"]


def exchange_moments_on_one_rank(model, optimizer):
    state = optimizer.state[model.head.weight]
    if dist.get_rank():
        state["exp_avg"], state["exp_avg_sq"] = state["exp_avg_sq"], state["exp_avg"]


IN_A_STEP = {
    "moments exchanged": exchange_moments_on_one_rank,
    "another parameter's momentum": exchange_momentum_on_one_rank,
    "state by a number": scale_momentum(lambda: 1.0 + dist.get_rank()),
    "state by a tensor": scale_momentum(own),
    "a parameter as the rate": give_own_rate,
    "another gradient dropped": lambda model, _: setattr(own_layer(model).weight, "grad", None),
    "another momentum reset": lambda m, optimizer: optimizer.state[own_layer(m).weight]["exp_avg"].zero_(),
    "other groups": exchange_groups_on_one_rank,
}


@pytest.mark.parametrize("where", ["hook", "closure"])
@pytest.mark.parametrize("kind", IN_A_STEP)
@on_ranks
def test_a_difference_that_a_steps_hook_or_closure_makes_is_named(kind, where):
    model = by_block()(Stack(1))
    first, *rest = model.parameters()
    optimizer = torch.optim.AdamW([{"params": [first], "lr": 0.5}, {"params": rest}], foreach=False)
    backward(model)
    optimizer.step()
    backward(model)

    def differ(*_):
        IN_A_STEP[kind](model, optimizer)

    if where == "hook":
        optimizer.register_step_pre_hook(differ)
    with pytest.raises(RankMismatchError, match="not made the same changes"):
        optimizer.step(differ if where == "closure" else None)
        backward(model)
        backward(model)


class OwnAdamW(torch.optim.AdamW):
    """A subclass steps the real tensors."""


@pytest.mark.parametrize("where", ["hook", "closure"])
@pytest.mark.parametrize("change", ["rate", "gradient"])
@pytest.mark.parametrize("shard", [by_block(), replicate], ids=["sharded", "replicated"])
@on_ranks
def test_every_optimizer_is_compared_behind_its_hooks_and_its_closure(shard, change, where):
    model = shard(Stack(1))
    optimizer = OwnAdamW(model.parameters())
    backward(model)

    def differ(*_):
        if change == "rate":
            optimizer.param_groups[0]["lr"] = 0.1 * (1 + dist.get_rank())
        else:
            own_layer(model).weight.grad = None

    if where == "hook":
        optimizer.register_step_pre_hook(differ)
    with pytest.raises(RankMismatchError, match="not made the same changes"):
        optimizer.step(differ if where == "closure" else None)
        backward(model)


def in_two_groups(model, rate):
    first, second, *rest = model.parameters()
    if dist.get_rank():
        first, second, rest = second, first, rest[::-1]
    return torch.optim.AdamW([{"params": [first, *rest]}, {"params": [second], "lr": rate}], lr=0.01)


@pytest.mark.parametrize("shard", [by_block(), replicate], ids=["sharded", "replicated"])
@on_ranks
def test_ranks_that_give_a_parameter_different_options_are_named(shard):
    model = shard(Stack(1))
    optimizer = in_two_groups(model, rate=0.5)
    backward(model)
    with pytest.raises(RankMismatchError, match="not made the same changes"):
        optimizer.step()
        backward(model)


@on_ranks
def test_ranks_may_list_parameters_in_another_order_and_in_other_groups_with_equal_options():
    twins = Twins(Stack, by_block())
    twins.optimizers = [in_two_groups(model, rate=0.01) for model in twins]
    twins.train(backward)
    with torch.no_grad():
        twins.model(batch())  # The next step begins with a sync point.
    twins.step()
    twins.train(backward)


@on_ranks
def test_two_models_with_equal_names_are_told_apart():
    models = [by_block()(Stack(1)) for _ in range(2)]
    fast, slow = models[::-1] if dist.get_rank() else models
    optimizer = torch.optim.AdamW([{"params": fast.parameters(), "lr": 0.5}, {"params": slow.parameters()}])
    loss_of(models[1](models[0](batch()))).backward()
    with pytest.raises(RankMismatchError, match="not made the same changes"):
        optimizer.step()
        backward(models[0])


@on_ranks
def test_a_parameter_may_have_another_name_on_each_rank():
    def build():
        probes = [torch.nn.Identity()] if dist.get_rank() else []
        return torch.nn.Sequential(Stack(1), *probes, Stack(1))

    def shard(model):
        for module in (model[0], model[-1], model):
            fully_shard(module)

    Twins(build, shard).train(backward)
