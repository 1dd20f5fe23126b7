"""`distribute_optimizer`, held against the plain optimizer on one process."""

import functools
import importlib.util
import random
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from support.device import here, host_waits
from support.models import Stack, backward, batch, by_block, loss_of
from support.ranks import on_accelerators, on_ranks, square_mesh
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict

from composable_fsdp import (
    MixedPrecision,
    ShardingError,
    distribute_optimizer,
    fully_shard,
    join,
    load_checkpoint,
    replicate,
    save_checkpoint,
)
from composable_fsdp._distribute import owners
from composable_fsdp.testing import Twins, whole

PUBLIC = pytest.mark.skipif(
    not importlib.util.find_spec("pytorch_optimizer"), reason="needs pytorch-optimizer"
)


def public(name, **options):
    def make(params, **more):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return getattr(importlib.import_module("pytorch_optimizer"), name)(params, **options, **more)

    return make


OPTIMIZERS = {
    "muon": functools.partial(torch.optim.Muon, lr=0.02),
    "adagrad": functools.partial(torch.optim.Adagrad, lr=0.02, eps=1e-3),
    "shampoo": public("Shampoo", lr=0.02, momentum=0.5, matrix_eps=1e-2),
    "soap": public("SOAP", lr=0.02, precondition_frequency=2, eps=1e-3),
}


def matrices(model):
    return [param for param in model.parameters() if param.ndim == 2]


def step_alike(twins, steps=3):
    """Both get the same gradients, since these optimizers blow up any difference in rounding."""
    for _ in range(steps):
        twins.run(backward)
        for want, got in zip(*(model.parameters() for model in twins), strict=True):
            want.grad = None if got.grad is None else whole(got.grad).to(want)
        twins.step()
        twins.zero_grad()
        twins.assert_same()


def make_twins(kind, shard, choose=matrices):
    twins = Twins(lambda: Stack(2), shard)
    twins.optimizers = [kind(choose(twins.reference)), distribute_optimizer(kind, choose(twins.model))]
    return twins


@pytest.mark.transports("collectives", "simulated")
@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [name if name in ("muon", "adagrad") else pytest.param(name, marks=PUBLIC) for name in OPTIMIZERS]
)
@on_ranks(world=3)
def test_it_gives_the_plain_optimizers_weights_and_each_state_is_on_one_rank(name):
    twins = make_twins(OPTIMIZERS[name], by_block())
    step_alike(twins, 5)
    mine = [
        at for at, param in enumerate(matrices(twins.model)) if "whole" in twins.optimizers[1].state[param]
    ]
    dist.all_gather_object(everyone := [None] * 3, mine)
    assert list(map(len, everyone)) == [2, 2, 2] and set().union(*everyone) == set(range(6))


WAYS = {
    "hybrid": lambda model: by_block(mesh=square_mesh())(model),
    "replicated": replicate,
    "flattened": by_block(flatten_parameters=True),
    "cached": by_block(weight_cache="1MiB"),
    "budget": by_block(memory="auto"),
    "low precision gradients": by_block(
        mixed_precision=MixedPrecision(torch.bfloat16, keep_low_precision_grads=True)
    ),
}


@pytest.mark.transports("collectives")
@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS)
@on_ranks(world=4)
def test_with_other_ways_to_shard(way):
    step_alike(make_twins(OPTIMIZERS["muon"], WAYS[way]))


@on_ranks
def test_with_offload_vectors_groups_and_a_scheduler():
    def groups(model):
        return [{"params": matrices(model), "lr": 0.1}, {"params": [model.head.bias]}]

    twins = make_twins(functools.partial(torch.optim.RMSprop, eps=1e-3), by_block(cpu_offload=True), groups)
    for model, optimizer in zip(twins, twins.optimizers, strict=True):
        optimizer.add_param_group({"params": [model.stem.bias], "lr": 0.5})
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5) for optimizer in twins.optimizers]
    for _ in range(3):
        step_alike(twins, 1)
        for scheduler in schedulers:
            scheduler.step()


@PUBLIC
@on_ranks
def test_many_rounds_count_as_one_step():
    twins = make_twins(OPTIMIZERS["soap"], by_block())
    with mock.patch.object(owners, "_MESSAGES_IN_A_ROUND", 0):
        step_alike(twins, 4)
    assert twins.optimizers[1].param_groups[0]["step"] == 4


class Counting(torch.optim.Optimizer):
    """Keeps a counter in each place where optimizers do, and reads an attribute of the parameters."""

    def __init__(self, params):
        super().__init__(params, {})
        self.calls, self.state["k"] = 0, torch.zeros((), device="cpu")

    @torch.no_grad()
    def step(self):
        self.calls += 1
        self.state["k"] += 1
        for group in self.param_groups:
            if params := [param for param in group["params"] if param.grad is not None]:
                group["step"] = group.get("step", 0) + 1
            for param in params:
                count = self.calls + 2 * self.state["k"].item() + 4 * group["step"]
                param -= param.grad * getattr(param, "factor", 1) / count


@on_ranks
def test_counters_advance_once_a_step_and_attributes_are_seen():
    def groups(model):
        model.head.weight.factor = 0.5
        return [{"params": matrices(model)}, {"params": [model.head.bias]}]

    twins = make_twins(Counting, by_block(), groups)
    with mock.patch.object(owners, "_MESSAGES_IN_A_ROUND", 0):
        step_alike(twins)
    assert [group["step"] for group in twins.optimizers[1].param_groups] == [3, 3]


@on_ranks
def test_ranks_may_list_the_parameters_in_any_order_and_edit_the_list():
    twins = make_twins(OPTIMIZERS["muon"], by_block(), lambda m: matrices(m)[1:][:: 1 - 2 * dist.get_rank()])
    step_alike(twins, 1)
    for model, optimizer in zip(twins, twins.optimizers, strict=True):
        optimizer.param_groups[0]["params"] = matrices(model)[:-1]
    step_alike(twins, 2)


@on_ranks
def test_an_owners_error_is_raised_on_all_ranks_which_can_go_on():
    class Failing(torch.optim.SGD):
        def step(self):
            return 1 / divisor

    model, divisor = by_block()(Stack(1)), 1
    optimizer, divisor = distribute_optimizer(Failing, matrices(model)), 1 - dist.get_rank()
    backward(model)
    with pytest.raises(ShardingError, match=r"Failing.step\(\) failed on rank 1: ZeroDivisionError"):
        optimizer.step()
    backward(model)


@on_ranks
def test_a_parameter_without_a_gradient_is_skipped_only_if_the_optimizer_would_skip_it():
    class Coasting(torch.optim.SGD):
        def step(self):
            for param in self.param_groups[0]["params"]:
                if param.grad is None and "momentum_buffer" in self.state[param]:
                    param.data -= self.state[param]["momentum_buffer"]
            super().step()

    def second_step(kind):
        model = by_block()(Stack(1))
        optimizer = distribute_optimizer(kind, matrices(model), momentum=0.9)
        backward(model)
        optimizer.step()
        model.blocks[0].up.weight.grad, before = None, whole(model.blocks[0].up.weight).clone()
        optimizer.step()
        return whole(model.blocks[0].up.weight) - before

    assert not second_step(torch.optim.SGD).any()
    with pytest.raises(ShardingError, match=r"blocks\.0\.up\.weight has no gradient.* Coasting changes"):
        second_step(Coasting)


@on_ranks
def test_an_optimizer_that_copies_the_weights_as_it_is_made_is_refused():
    def anchored(groups):
        optimizer = torch.optim.SGD(groups)
        optimizer.state.update({param: {"start": param.detach().clone()} for param in groups[0]["params"]})
        return optimizer

    with pytest.raises(ShardingError, match="reads the weights as it is made"):
        distribute_optimizer(anchored, matrices(by_block()(Stack(1))))


class Ruled(torch.optim.Optimizer):
    """SGD, with the factor that `rule(optimizer, param, all that have a gradient)` gives."""

    def __init__(self, params, rule, lr=0.1):
        super().__init__(params, {"lr": lr})
        self.rule, self.steps, self.total, self.calls = rule, 0, 0.0, []
        self.large = {param: param.abs() > 1 for group in self.param_groups for param in group["params"]}
        self.own_random, self.next_step, self.visits = random.Random(), 1, {"first": 0}

    def step(self):
        self.steps += 1
        self.next_step += 1
        self.calls.append(None)
        params = [param for group in self.param_groups for param in group["params"] if param.grad is not None]
        for param in params:
            param.data -= self.param_groups[0]["lr"] * param.grad * self.rule(self, param, params)


def norm_of(params):
    return nn.utils.get_total_norm([param.grad for param in params]).item()


def keeps_a_total(self, param, params):
    self.total += norm_of([param])
    return 1


def counts_in_a_dict(self, param, params):
    self.visits["first"] += param is params[0]
    return 1 if self.visits["first"] < 1000 else 0.1


COUPLED = "does not treat each parameter on its own"
UNSOUND = {
    "a sum": (lambda self, param, params: 1 / norm_of(params), COUPLED),
    "a count": (lambda self, param, params: 1 / len(params), COUPLED),
    "clipping at a high norm": (lambda self, param, params: min(1, 1000 / norm_of(params)), COUPLED),
    "after a warm-up": (lambda self, param, params: 1 / norm_of(params) if self.steps > 5000 else 1, COUPLED),
    "after a warm-up that counts from one": (
        lambda self, param, params: 1 / norm_of(params) if self.next_step > 5000 else 1,
        COUPLED,
    ),
    "a sum and noise": (lambda self, param, params: torch.rand_like(param) / norm_of(params), COUPLED),
    "a count of calls in a list": (lambda self, param, params: 1 / len(self.calls), COUPLED),
    "a total for later": (keeps_a_total, "sums total over all"),
    "a count of calls for later": (counts_in_a_dict, "counts in visits.first"),
    "a mask from the start": (
        lambda self, param, params: self.large[param],
        "reads the weights as it is made",
    ),
    "a mask and noise": (lambda self, param, _: self.large[param] * random.random(), "reads the weights"),
    "a step that raises": (lambda self, param, params: 1 / 0, "raises ZeroDivisionError"),
}
SOUND = {
    "its own norm": lambda self, param, params: 1 / norm_of([param]),
    "torch's noise": lambda self, param, params: torch.rand_like(param),
    "Python's noise": lambda self, param, params: random.random(),
    "its own generator": lambda self, param, params: self.own_random.random(),
    "noise without a seed": lambda self, param, params: random.SystemRandom().random(),
    "only the real shapes": lambda self, param, params: {(5, 3): 1, (5,): 2}[tuple(param.shape)],
}


@pytest.mark.parametrize("name", UNSOUND)
def test_an_optimizer_that_owners_would_get_wrong_is_refused(name):
    rule, message = UNSOUND[name]
    with pytest.raises(ShardingError, match=f"can't take Ruled, which {message}"):
        distribute_optimizer(Ruled, nn.RNNCell(3, 5).parameters(), rule=rule, lr=0.0)


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_optimizer_is_taken_and_its_trial_leaves_no_trace(name):
    layer, lr = nn.Linear(3, 5), torch.tensor(0.0)
    before = torch.get_rng_state(), random.getstate()
    optimizer = distribute_optimizer(Ruled, layer.parameters(), rule=SOUND[name], lr=lr)
    assert torch.equal(torch.get_rng_state(), before[0]) and random.getstate() == before[1]
    assert lr == 0 and optimizer.inner.steps == 0


def test_the_trial_takes_no_option_for_a_counter():
    """It would run a loop of that many rounds, such as Muon's, a hundred thousand times."""
    options, seen = {f"option {number}": number for number in range(20)}, set()

    def rule(self, param, params):
        seen.update(self.param_groups[0][key] for key in options)
        return 1

    distribute_optimizer(Ruled, [{"params": nn.Linear(3, 5).parameters(), **options}], rule=rule)
    assert seen == set(options.values())


@PUBLIC
def test_public_optimizers_are_told_apart_also_by_the_options_of_an_added_group():
    layer = nn.Linear(3, 5)
    for name in ("Prodigy", "DAdaptAdam", "SaRA"):
        with pytest.raises(ShardingError, match=f"can't take {name}"):
            distribute_optimizer(public(name), layer.parameters())
    for name in ("Kron", "Gravity"):  # They draw random numbers.
        distribute_optimizer(public(name), layer.parameters())
    optimizer = distribute_optimizer(
        public("Ranger21", num_iterations=100, weight_decay=0), layer.parameters()
    )
    with pytest.raises(ShardingError, match=COUPLED):
        optimizer.add_param_group({"params": [nn.Linear(3, 5).bias], "weight_decay": 0.1})
    assert len(optimizer.param_groups) == len(optimizer.inner.param_groups) == 1


class Saving(Ruled):
    """Adds its counter to the state dict."""

    def __init__(self, params):
        super().__init__(params, lambda self, *_: 1 / self.steps)

    def state_dict(self):
        return {**super().state_dict(), "steps": self.steps}

    def load_state_dict(self, packed):
        super().load_state_dict(packed)
        self.steps = packed["steps"]


@on_ranks
def test_what_the_class_adds_to_a_state_dict_is_resumed(tmp_path):
    twins = make_twins(Saving, by_block())
    step_alike(twins, 2)
    save_checkpoint(tmp_path / "run", twins.model, twins.optimizers[1])
    twins.optimizers[1] = distribute_optimizer(Saving, matrices(twins.model))
    without = twins.optimizers[1].state_dict()
    assert without.pop("steps") == 0
    twins.optimizers[1].load_state_dict(without)  # as earlier releases saved it
    load_checkpoint(tmp_path / "run", twins.model, twins.optimizers[1])
    step_alike(twins, 1)


def test_additions_that_only_an_owner_would_have_are_refused():
    class Aside(Ruled):
        def __init__(self, params):
            super().__init__(params, Aside.shrinking)
            self.sums = {}

        def shrinking(self, param, params):
            self.sums[param.ndim] = self.sums.get(param.ndim, 0) + norm_of([param])
            return 1 / self.sums[param.ndim]

        def state_dict(self):
            return {**super().state_dict(), "sums": self.sums}

        def load_state_dict(self, packed):
            self.sums = packed["sums"]

    with pytest.raises(ShardingError, match="a checkpoint would lose it"):
        distribute_optimizer(Aside, nn.Linear(3, 5).parameters())


@pytest.mark.parametrize("replicated", [False, True])
@on_ranks
def test_inside_join_with_a_scaler(replicated):
    model, scaler = (replicate if replicated else by_block())(Stack(1)), torch.amp.GradScaler(here().type)
    optimizer = distribute_optimizer(
        torch.optim.SGD, [model.head.weight, model.head.bias], lr=1.0, momentum=0.5
    )
    before = whole(model.head.bias).clone()
    with join(model):
        for _ in range(1 + 2 * dist.get_rank()):
            scaler.scale(model(batch()).sum()).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    torch.testing.assert_close(whole(model.head.bias), before - (4 + 4 + 4))


@on_accelerators
def test_a_step_does_not_wait_for_the_device():
    model = by_block()(Stack(2))
    optimizer = distribute_optimizer(torch.optim.Muon, matrices(model))
    backward(model)
    optimizer.step()
    assert host_waits(optimizer.step) == 0


def resume(path, name, *, distributed=True, save=False):
    torch.manual_seed(0)
    model = by_block()(Stack(2))
    make = functools.partial(distribute_optimizer, OPTIMIZERS[name]) if distributed else OPTIMIZERS[name]
    optimizer = make(matrices(model))

    def step(seed):
        for param in matrices(model):
            param.grad = torch.zeros_like(param)
            param.grad.copy_(torch.arange(param.numel()).view(param.shape).add(seed).square().sin())
        optimizer.step()

    if save:
        step(1), step(2)
        save_checkpoint(path, model, optimizer)
    else:
        load_checkpoint(path, model, optimizer, restore_rng=False)
    step(3), step(4)
    return list(map(whole, matrices(model)))


@pytest.mark.transports("collectives")
@pytest.mark.slow
@pytest.mark.parametrize("name", ["muon", pytest.param("soap", marks=PUBLIC)])
def test_its_state_resumes_at_any_world_size(ranks, tmp_path, name):
    want = ranks(functools.partial(resume, tmp_path, name, save=True), world=3)[0]
    tolerance = 1e-4 * (name == "soap")  # Its eigenvectors come back contiguous, and so round otherwise.
    for world in (3, 2):
        torch.testing.assert_close(
            ranks(resume, tmp_path, name, world=world)[0], want, rtol=0, atol=tolerance
        )


@pytest.mark.parametrize("first", [True, False])
def test_its_checkpoints_interchange_with_the_plain_optimizers(ranks, tmp_path, first):
    want = ranks(functools.partial(resume, tmp_path, "adagrad", distributed=first, save=True))[0]
    torch.testing.assert_close(
        ranks(functools.partial(resume, tmp_path, "adagrad", distributed=not first))[0], want
    )


def through_torchs_checkpoint(path, *, save):
    def started():
        torch.manual_seed(0)
        model = by_block()(Stack(2))
        return model, distribute_optimizer(torch.optim.SGD, matrices(model), momentum=0.5)

    model, optimizer = started()
    if save:
        backward(model)
        optimizer.step()
        dcp.save(get_optimizer_state_dict(model, optimizer), checkpoint_id=path / "torch")
    else:
        dcp.load(state := get_optimizer_state_dict(model, optimizer), checkpoint_id=path / "torch")
        set_optimizer_state_dict(model, optimizer, state)
        save_checkpoint(path / "ours", model, optimizer)
        model, optimizer = started()
        load_checkpoint(path / "ours", model, optimizer)
    states = enumerate(map(optimizer.state.get, matrices(model)))
    return {at: state["whole"] for at, state in states if "whole" in state}


@pytest.mark.cpu_only(reason="torch's checkpoints need the rank's device to be the current one")
def test_owners_that_torch_has_loaded_from_another_world_size_are_not_trusted(ranks, tmp_path):
    first, second = (
        ranks(functools.partial(through_torchs_checkpoint, tmp_path, save=world == 2), world=world)
        for world in (2, 3)
    )
    torch.testing.assert_close(second[0] | second[1] | second[2], first[0] | first[1])


@on_ranks
def test_what_is_wrong_is_named_on_all_ranks():
    model = fully_shard(nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 6)))
    with pytest.raises(ValueError, match="2D"):
        distribute_optimizer(torch.optim.Muon, model.parameters())
    with pytest.raises(ShardingError, match="optimizer_class"):
        distribute_optimizer("Muon", model.parameters())
    optimizer = distribute_optimizer(torch.optim.Muon, matrices(model))
    loss_of(model(batch())).backward()
    optimizer.step()
    packed = optimizer.state_dict()
    packed["state"] = {0: packed["state"][1], 1: packed["state"][0]} if dist.get_rank() else packed["state"]
    with pytest.raises(ShardingError, match="another rank's"):
        optimizer.load_state_dict(packed)
    optimizer.step()
    optimizer.state[model[0].weight], optimizer.state[model[1].weight] = list(
        map(optimizer.state.get, matrices(model))
    )[::-1]
    with pytest.raises(ShardingError, match="another rank's"):
        optimizer.step()


@on_ranks
def test_an_optimizer_that_needs_whole_matrices_is_told_of_it():
    class Turning(torch.optim.SGD):
        def step(self):
            self.param_groups[0]["params"][0].grad.t_()

    model = by_block()(Stack(1))
    backward(model)
    with pytest.raises(ShardingError, match="distribute_optimizer"):
        Turning(model.parameters()).step()


def test_owners_are_balanced_by_cost():
    costs = list(map(owners.cost_of, [(8, 8), (8, 8), (16, 8), (4, 64), (1000,), (8, 2, 2, 2)]))
    assert costs == [512, 512, 1024, 1024, 1000, 512]
    loads = [0, 0]
    assert owners.assign(costs, loads) == [1, 1, 0, 1, 0, 0] and loads == [2536, 2048]
