"""The ranks compare all that an operation on sharded tensors was given: numbers, operands and views."""

import contextlib
import copy

import pytest
import torch
import torch.distributed as dist
from support.models import Stack, backward, by_block
from support.ranks import on_ranks
from torch.nn.utils import clip_grad_norm_ as torch_clip

from composable_fsdp import (
    CPUOffload,
    RankMismatchError,
    ShardingStrategy,
    clip_grad_norm_,
    full_state_dict,
    load_checkpoint,
    replicate,
    save_checkpoint,
    summon_full_params,
)
from composable_fsdp.testing import Twins, whole


def weight(model, number=2):
    return model.blocks[number].up.weight


def moment(optimizer, model, name="exp_avg", number=2):
    return optimizer.state[weight(model, number)][name]


def noise(model, spread):
    """Zeros, so that one process has the same, but with the history of a draw."""
    return torch.empty_like(weight(model)).normal_(0, spread).mul_(0)


def in_either_order(model, _, k):
    writes = [lambda: weight(model).mul_(2), lambda: weight(model).add_(1)]
    for write in reversed(writes) if k else writes:
        write()


WRITES = {
    "a row": lambda m, _, k: weight(m).data[k].zero_(),
    "a row of a gradient": lambda m, _, k: weight(m).grad.__setitem__(k, 0.0),
    "columns": lambda m, _, k: weight(m)[:, : 1 + k].zero_(),
    "from a row": lambda m, _, k: weight(m)[0].copy_(weight(m)[1 + k]),
    "a bool": lambda m, _, k: weight(m).grad.mul_(bool(k)),
    "a bool for a list": lambda m, _, k: torch._foreach_mul_([p.grad for p in m.parameters()], bool(k)),
    "a bool in a temporary": lambda m, _, k: setattr(weight(m), "grad", weight(m).grad * bool(k)),
    "which bound": lambda m, _, k: weight(m).clamp_(**{("min", "max")[k]: 0.0}),
    "which cast": lambda m, _, k: weight(m).copy_(weight(m).to((torch.float64, torch.bfloat16)[k])),
    "a fill": lambda m, _, k: weight(m).add_(torch.full_like(weight(m), 1.0 + k)),
    "ones or zeros": lambda m, _, k: weight(m).mul_((torch.zeros_like, torch.ones_like)[k](weight(m))),
    "the spread of noise": lambda m, _, k: weight(m).add_(noise(m, 1.0 + k)),
    "from a weight": lambda m, _, k: weight(m).copy_(weight(m, k)),
    "from a clone": lambda m, _, k: weight(m).copy_(weight(m, k).clone()),
    "from a list": lambda m, _, k: torch._foreach_lerp_([weight(m)], [weight(m, k)], 0.5),
    "from a gradient": lambda m, _, k: weight(m).grad.add_(weight(m, k).grad),
    "a weight or its gradient": lambda m, _, k: weight(m).add_((weight(m, 0), weight(m, 0).grad)[k]),
    "an assigned weight": lambda m, _, k: setattr(weight(m), "data", weight(m, k).data.clone()),
    "an assigned gradient": lambda m, _, k: setattr(weight(m), "grad", weight(m, k).grad.clone()),
    "from a parameter's state": lambda m, o, k: weight(m).add_(moment(o, m, number=k)),
    "which moment": lambda m, o, k: moment(o, m, ("exp_avg_sq", "exp_avg")[k]).mul_(0.5),
    "their order": in_either_order,
}


@pytest.mark.parametrize("kind", WRITES)
@on_ranks
def test_a_write_is_kept_if_the_ranks_make_it_alike_and_is_refused_if_not(kind):
    twins = Twins(lambda: Stack(3), by_block(), lambda params: torch.optim.AdamW(params, 0.01))
    twins.train(backward, steps=1)
    twins.zero_grad()
    twins.run(backward)
    with torch.no_grad():
        for model, optimizer in zip(twins, twins.optimizers, strict=True):
            WRITES[kind](model, optimizer, 0 if kind == "which cast" else 1)
    twins.step()
    twins.assert_same()
    model, optimizer = twins.model, twins.optimizers[1]
    backward(model)
    with pytest.raises(RankMismatchError, match="not made the same changes"):
        with torch.no_grad():
            WRITES[kind](model, optimizer, dist.get_rank())
        optimizer.step()
        full_state_dict(model)


def _write_in_opposite_orders():
    twins = Twins(Stack, by_block())
    twins.run(backward)
    with torch.no_grad():
        for model in twins:
            params = list(model.parameters())
            for param in reversed(params) if dist.get_rank() else params:
                param.mul_(0.5).add_(param.grad * 2)
    twins.train(backward)


def test_ranks_may_write_to_different_tensors_in_different_orders(ranks):
    """An alias of any model's weights makes the ranks sync at each write, so these must be unused."""
    with ranks.fresh(2) as run:
        run(_write_in_opposite_orders)


@on_ranks
def test_one_rank_may_take_a_gradient_away_and_put_it_back():
    twins = Twins(Stack, by_block())
    twins.run(backward)
    if dist.get_rank():
        param = twins.model.head.weight
        grad, param.grad = param.grad, None
        param.grad = grad
    twins.step()
    twins.train(backward)


@on_ranks
def test_one_rank_may_load_from_a_model_and_another_from_full_tensors():
    source, twins = Twins(Stack, by_block()), Twins(Stack, by_block())
    source.train(backward, steps=1)
    twins.reference.load_state_dict(source.reference.state_dict())
    twins.model.load_state_dict((source.model if dist.get_rank() else source.reference).state_dict())
    twins.train(backward)


@on_ranks
def test_one_rank_may_not_go_back_to_an_earlier_gradient():
    model = by_block()(Stack(1))
    backward(model)
    earlier = model.head.weight.grad
    model.zero_grad()
    backward(model)
    with pytest.raises(RankMismatchError, match="not made the same changes"):
        if dist.get_rank():
            model.head.weight.grad = earlier
        full_state_dict(model)


@on_ranks
def test_ranks_may_load_the_same_values_in_different_dtypes():
    twins = Twins(Stack, by_block())
    narrow = {key: value.bfloat16() for key, value in twins.reference.state_dict().items()}
    twins.reference.load_state_dict(narrow)
    twins.model.load_state_dict(narrow if dist.get_rank() else twins.reference.state_dict())
    twins.train(backward)


@on_ranks
def test_a_source_on_other_ranks_may_have_another_past_on_each():
    own = [dist.new_group([rank]) for rank in range(2)][dist.get_rank()]
    for _ in range(dist.get_rank()):
        other = by_block(process_group=own)(Stack(1))
        backward(other)
        torch.optim.SGD(other.parameters()).step()
    teachers, twins = Twins(Stack, by_block(process_group=own)), Twins(Stack, by_block())
    with torch.no_grad():
        for model, teacher in zip(twins, teachers, strict=True):
            model.head.weight.lerp_(teacher.stem.weight, 0.1)
            model.head.bias.data = teacher.stem.bias.data.clone()
    twins.train(backward)


@pytest.mark.parametrize("reduction", ["sum", "norm", "max"])
@on_ranks
def test_a_reduction_refuses_a_tensor_that_the_ranks_have_computed_differently(reduction):
    model = by_block()(Stack(3))
    with torch.no_grad():
        want = getattr(whole(weight(model)) * 2, reduction)()
        torch.testing.assert_close(getattr(weight(model) * 2, reduction)(), want)
        with pytest.raises(RankMismatchError, match="not made the same changes"):
            getattr(weight(model) * (2 + dist.get_rank()), reduction)()
            full_state_dict(model)


def gradients(model):
    return [param.grad for param in model.parameters()]


def shift_gradient(model, _):
    weight(model).grad.add_(1)


def keep_gradient(model, kept):
    kept.append(weight(model).grad.clone())


def scale_gradients(model, _):
    torch._foreach_mul_(gradients(model), torch.tensor(0.5))


def unscale_gradients(model, _):
    torch._amp_foreach_non_finite_check_and_unscale_(gradients(model), torch.zeros(1), torch.tensor(0.5))


PAIRS = {
    "an edit and clipping": (shift_gradient, lambda m, _: clip_grad_norm_(m, 0.1)),
    "an edit and torch's clipping": (shift_gradient, lambda m, _: torch_clip(m.parameters(), 0.1)),
    "an edit and scaling": (shift_gradient, scale_gradients),
    "an edit and unscaling": (shift_gradient, unscale_gradients),
    "an edit and an update": (shift_gradient, lambda m, _: weight(m).sub_(weight(m).grad)),
    "an edit and a copy": (shift_gradient, keep_gradient),
    "a copy and clipping": (keep_gradient, lambda m, _: clip_grad_norm_(m, 0.1)),
    "a copy and scaling": (keep_gradient, scale_gradients),
    "a copy and a backward": (keep_gradient, lambda m, _: torch.enable_grad()(backward)(m)),
    "a weight's edit and its use": (
        lambda m, _: weight(m, 0).mul_(2),
        lambda m, _: weight(m).add_(weight(m, 0)),
    ),
    "an edit and a norm": (shift_gradient, lambda m, _: weight(m).grad.norm()),
}


@pytest.mark.parametrize("strategy", ["FULL_SHARD", "NO_SHARD"])
@pytest.mark.parametrize("pair", PAIRS)
@on_ranks
def test_the_order_of_a_write_and_a_use_counts_in_a_settled_step(pair, strategy):
    model = by_block(strategy=ShardingStrategy[strategy])(Stack(3))

    def step(actions):
        model.zero_grad()
        backward(model)
        kept = []
        with torch.no_grad():
            for action in actions:
                action(model, kept)
            for gradient in kept:
                weight(model).sub_(gradient)

    for _ in range(4):
        step(PAIRS[pair])
    is_own_business = (pair, strategy) == ("an edit and a norm", "NO_SHARD")  # Each rank has all of it.
    with contextlib.nullcontext() if is_own_business else pytest.raises(RankMismatchError):
        step(PAIRS[pair][:: -1 if dist.get_rank() else 1])
        full_state_dict(model)


@torch.no_grad()
def copy_back(model, best):
    for param, kept in zip(model.parameters(), best.parameters(), strict=True):
        param.copy_(kept)
    full_state_dict(model)


USES_OF_A_COPY = {
    "save": lambda _, best: full_state_dict(best),
    "train": lambda _, best: backward(best),
    "copy back": copy_back,
    "norm": lambda model, best: (weight(best).detach().norm(), full_state_dict(model)),
}


@pytest.mark.parametrize("use", USES_OF_A_COPY)
@on_ranks
def test_deep_copies_that_the_ranks_took_at_different_steps_are_refused(use):
    """As early stopping by each rank's own validation loss takes them."""
    twins, copies = Twins(lambda: Stack(3), by_block()), []
    for _ in range(3):
        twins.train(backward, steps=1)
        copies.append(copy.deepcopy(twins.model))
    USES_OF_A_COPY[use](twins.model, copies[2])
    with pytest.raises(RankMismatchError, match="not made the same changes"):
        USES_OF_A_COPY[use](twins.model, copies[dist.get_rank()])


def in_own_order(params):
    return list(params)[:: -1 if dist.get_rank() else 1]


SHARDINGS = {
    "sharded": by_block(),
    "replicated": replicate,
    "offloaded state": by_block(cpu_offload=CPUOffload(offload_params=False, offload_optimizer=True)),
}


def _train_in_own_order(sharding):
    twins = Twins(
        Stack, SHARDINGS[sharding], lambda params: torch.optim.AdamW(in_own_order(params), eps=1e-3)
    )
    for is_trained in (False, True):  # The step counts then differ between the parameters.
        for model in twins:
            model.stem.requires_grad_(is_trained)
        twins.train(backward)
    for model in twins:
        for param in in_own_order(model.parameters()):
            param.detach().mul_(torch.arange(param.numel()).view(param.shape) % 3 > 0)
    twins.train(backward)


@pytest.mark.parametrize("sharding", SHARDINGS)
def test_ranks_may_list_and_mask_their_parameters_in_different_orders(sharding, ranks):
    with ranks.fresh(2) as run:
        run(_train_in_own_order, sharding)


@on_ranks
def test_masks_that_go_into_different_parameters_are_refused():
    model = by_block()(Stack(3))
    masks = [torch.zeros(weight(model).shape), torch.ones(weight(model).shape)]
    with pytest.raises(RankMismatchError, match="used another tensor"):
        for number, mask in enumerate(in_own_order(masks)):
            weight(model, number).detach().mul_(mask)
        full_state_dict(model)


@on_ranks
def test_one_rank_may_keep_a_gradient_that_is_handed_to_another_model():
    source, target = Twins(Stack, by_block()), Twins(Stack, by_block())
    for step in range(5):
        source.zero_grad(), target.zero_grad()
        source.run(backward)
        for giver, taker in zip(source, target, strict=True):
            for given, param in zip(giver.parameters(), taker.parameters(), strict=True):
                param.grad = given.grad
        if (step, dist.get_rank()) == (2, 0):
            target.logged = target.model.head.weight.grad
        target.step()
    target.assert_same()


@on_ranks
def test_ranks_go_on_from_a_checkpoint_after_one_has_skipped_a_step(tmp_path):
    twins = Twins(Stack, by_block())
    model, optimizer = twins.model, twins.optimizers[1]
    twins.train(backward)
    save_checkpoint(tmp_path, model, optimizer)
    with pytest.raises(RankMismatchError):
        if dist.get_rank():
            optimizer.step()
        backward(model)
    load_checkpoint(tmp_path, model, optimizer)
    twins.train(backward)


def _used_copies():
    twins, copies = Twins(lambda: Stack(3), by_block()), []
    for _ in range(2):
        twins.train(backward, steps=1)
        copies.append(copy.deepcopy(twins.model))
        backward(copies[-1])
    return twins.model, copies


def summon(_, best):
    with summon_full_params(best):
        pass


USES_OF_A_MODEL = {
    **{use: USES_OF_A_COPY[use] for use in ("save", "copy back", "norm")},
    "gather": lambda _, best: weight(best).detach().full_tensor(),
    "summon": summon,
    "clip": lambda model, best: (clip_grad_norm_(best, 0.1), full_state_dict(model)),
}


@pytest.mark.parametrize("use", USES_OF_A_MODEL)
@on_ranks
def test_ranks_that_choose_different_models_with_equal_names_are_refused(use):
    model, copies = _used_copies()
    USES_OF_A_MODEL[use](model, copies[1])
    with pytest.raises(RankMismatchError, match="not made the same changes"):
        USES_OF_A_MODEL[use](model, copies[dist.get_rank()])


def _average_in_own_order():
    twins = Twins(lambda: Stack(3), by_block())
    averages = {decay: copy.deepcopy(twins.model).requires_grad_(False) for decay in (0.5, 0.9)}
    for _ in range(2):
        twins.train(backward, steps=1)
        for decay in in_own_order(averages):
            weight(averages[decay]).lerp_(weight(twins.model).detach(), 1 - decay)
    whole(weight(averages[0.5]))
    with pytest.raises(RankMismatchError, match="not made the same changes"):
        copy_back(twins.model, in_own_order(averages.values())[0])


def test_two_averages_may_be_updated_in_either_order_and_are_told_apart(ranks):
    with ranks.fresh(2) as run:
        run(_average_in_own_order)


@on_ranks
def test_a_copy_that_is_overwritten_may_have_been_taken_at_any_step():
    twins, copies = Twins(Stack, by_block()), []
    for _ in range(2):
        twins.train(backward, steps=1)
        copies.append(copy.deepcopy(twins.model))
    copies[dist.get_rank()].load_state_dict(twins.reference.state_dict())
    state = full_state_dict(copies[dist.get_rank()], rank0_only=False)
    torch.testing.assert_close(state, twins.reference.state_dict(), check_device=False)
