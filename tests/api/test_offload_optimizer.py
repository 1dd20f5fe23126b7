"""`offload_optimizer`: the optimizer's state lives on the host, and passes through the device."""

import copy
import functools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support import accelerator
from support.adapter import by_blocks, seeded
from support.device import here, host_waits, on_accelerator, peak_bytes
from support.models import Stack, backward, batch, by_block, by_name, loss_of
from support.ranks import on_accelerators, on_ranks, on_simulator
from torch import optim
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict

from composable_fsdp import (
    CheckpointError,
    CPUOffload,
    MixedPrecision,
    ShardingError,
    ShardingStrategy,
    clip_grad_norm_,
    distribute_optimizer,
    full_state_dict,
    join,
    load_checkpoint,
    replicate,
    save_checkpoint,
)
from composable_fsdp._offload import host, paging
from composable_fsdp._tree import leaves

pytestmark = pytest.mark.transports("simulated")
also_on_cpus = pytest.mark.transports("collectives", "simulated")
STATE_ONLY = CPUOffload(offload_params=False, offload_optimizer=True)
Large = functools.partial(Stack, depth=16, hidden=1024)


@pytest.fixture(autouse=True)
def _as_the_adapter_needs_it(request):
    if "adapter" in request.node.name:
        request.getfixturevalue("current_device")


class Signum(optim.Optimizer):
    """It counts steps in its groups and in itself, and makes new tensors for its state in each."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.01})
        self.calls = 0

    @torch.no_grad()
    def step(self, closure=None):
        self.calls += 1
        for group in self.param_groups:
            group["step"] = group.get("step", 0) + 1
            for param in group["params"]:
                state = self.state[param]
                if param.grad is not None:
                    state["mean"] = 0.9 * state.get("mean", 0) + param.grad
                    param.sub_(state["mean"].sign(), alpha=group["lr"] / (group["step"] + self.calls))


class Clamping(optim.AdamW):
    def step(self, closure=None):
        for group in self.param_groups:
            for param in group["params"]:
                if param.grad is not None:
                    param.grad.clamp_(-0.01, 0.01)
        return super().step(closure)


class Lookahead(optim.SGD):
    """In every second step it pulls all weights back, also those without a gradient."""

    steps = 0

    @torch.no_grad()
    def step(self, closure=None):
        self.steps += 1
        for param in (param for group in self.param_groups for param in group["params"]):
            if param.grad is not None:
                self.state[param].setdefault("slow", param.detach().clone())
                param.sub_(param.grad, alpha=0.1)
            if self.steps % 2 == 0 and "slow" in self.state[param]:
                param.copy_(self.state[param]["slow"].lerp_(param, 0.5))


class Normalized(optim.SGD):
    @torch.no_grad()
    def step(self, closure=None):
        grads = [p.grad for group in self.param_groups for p in group["params"] if p.grad is not None]
        total = sum(grad.square().sum() for grad in grads) ** 0.5
        for grad in grads:
            grad.div_(total)
        super().step()


OPTIMIZERS = {
    "adamw": optim.AdamW,
    "foreach": functools.partial(optim.Adam, foreach=True, amsgrad=True),
    "sgd": functools.partial(optim.SGD, lr=0.1, momentum=0.9),
    "adagrad": optim.Adagrad,
    "adafactor": optim.Adafactor,
    "own": Signum,
    "subclass": Clamping,
    "lookahead": Lookahead,
    "distributed": functools.partial(distribute_optimizer, optim.Adam),
}


def with_replica(**options):
    def shard(model):
        replicate(model.head)
        return by_name("blocks.0", **options)(model)

    return shard


WAYS = {
    "no shard": functools.partial(by_block, strategy=ShardingStrategy.NO_SHARD),
    "low-precision gradients": functools.partial(
        by_block, mixed_precision=MixedPrecision(torch.bfloat16, keep_low_precision_grads=True)
    ),
    "budget, flat": functools.partial(by_block, memory="4GiB", flatten_parameters=True),
    "beside a replica": with_replica,
    "adapter": lambda cpu_offload: by_blocks(offload_policy=cpu_offload),
}


def pair(kind=optim.AdamW, way=by_block, build=Stack):
    """A trainer without the offload, and one with it."""
    for offload in (CPUOffload(offload_params=False), STATE_ONLY):
        model = way(cpu_offload=offload)(seeded(build))
        groups = [{"params": [p for p in model.parameters() if (p.ndim > 1) == wide]} for wide in (1, 0)]
        yield model, kind(groups)


def train(model, optimizer, steps=range(3)):
    for step in steps:
        torch.manual_seed(10 * step + dist.get_rank())
        optimizer.zero_grad()
        backward(model)
        if step == 1:
            model.stem.bias.grad = None
        clip_grad_norm_(model, 0.5)
        optimizer.step()


def assert_same_bits(first, second):
    states = (full_state_dict(model, rank0_only=False) for model in (first, second))
    torch.testing.assert_close(*states, rtol=0, atol=0)


def assert_on_host(model, optimizer, *, pinned=True):
    states = [optimizer.state[param] for param in model.blocks.parameters()]
    found = [leaf for leaf in leaves(states) if isinstance(leaf, torch.Tensor) and leaf.ndim]
    assert found and all(tensor.is_cpu for tensor in found)
    assert all(param.device == here() for param in model.parameters())
    if pinned and on_accelerator():
        assert all(tensor.is_pinned() for tensor in found if getattr(tensor, "_local", tensor).numel())


def run_both(work, *args, **kwargs):
    (plain, usual), (model, optimizer) = pair(*args, **kwargs)
    assert work(plain, usual) == work(model, optimizer)
    assert_same_bits(plain, model)
    assert_on_host(model, optimizer)


def scheduled(model, optimizer):
    scheduler, seen = optim.lr_scheduler.ExponentialLR(optimizer, 0.5), []
    for step in range(3):
        train(model, optimizer, [step])
        scheduler.step()
        if not step:  # behind the library's own hook
            optimizer.register_step_pre_hook(lambda *_: optimizer.param_groups[0].update(lr=0.02))
            optimizer.register_step_post_hook(lambda *_: seen.append(len(optimizer.state)))
    assert 2 <= len(seen) <= 4  # torch runs them twice for a subclass that calls its base class's step.
    return set(seen), [{**group, "params": len(group["params"])} for group in optimizer.param_groups]


@pytest.mark.parametrize("name", OPTIMIZERS)
@on_ranks
def test_each_optimizer_gives_the_same_bits(name):
    run_both(scheduled, OPTIMIZERS[name])


@pytest.mark.parametrize("way", WAYS)
@on_ranks
def test_each_way_to_shard_gives_the_same_bits(way):
    run_both(train, way=WAYS[way])


def ignoring(name, **options):
    return lambda model: by_block(ignored_params=[model.get_parameter(name)], **options)(model)


@on_ranks
def test_a_step_whose_last_part_is_an_ignored_parameter_ends_and_can_be_saved(tmp_path):
    way = functools.partial(ignoring, "head.bias")
    (_, saved), (_, loaded) = pair(Clamping, way), pair(Clamping, way)
    train(*saved, [0])
    save_checkpoint(tmp_path / "saved", *saved)
    load_checkpoint(tmp_path / "saved", *loaded)
    assert_same_bits(saved[0].blocks, loaded[0].blocks)


@pytest.mark.parametrize("name", ["foreach", "subclass"])
@on_ranks
def test_an_ignored_parameter_may_have_a_gradient_on_one_rank_only(name):
    def unlike(model, optimizer):
        for step in range(3):
            torch.manual_seed(10 * step + dist.get_rank())
            optimizer.zero_grad()
            backward(model)
            if dist.get_rank():
                model.stem.weight.grad = None
            optimizer.step()

    kind = functools.partial(OPTIMIZERS[name], foreach=True)
    run_both(unlike, kind, way=functools.partial(ignoring, "stem.weight"))


@pytest.mark.parametrize("fused", [False, True])
@on_ranks
def test_a_scaler_skips_the_same_steps(fused):
    def scaled(model, optimizer):
        scaler = torch.amp.GradScaler(here().type)
        for step in range(4):
            torch.manual_seed(10 * step + dist.get_rank())
            optimizer.zero_grad()
            overflows = step == 2 and dist.get_rank() == 1
            scaler.scale(loss_of(model(batch())) * (torch.inf if overflows else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
        return scaler.get_scale()

    run_both(scaled, functools.partial(optim.AdamW, fused=fused))


@also_on_cpus
@on_ranks
def test_a_closure_runs_once_and_a_joined_rank_follows():
    def with_closure(model, optimizer):
        def closure():
            optimizer.zero_grad()
            losses.append(loss_of(model(batch())))
            losses[-1].backward()
            return losses[-1]

        torch.manual_seed(dist.get_rank())
        losses = []
        assert optimizer.step(closure) is losses[0] and optimizer.step(closure=closure) is losses[1]
        return [loss.item() for loss in losses]

    def uneven(model, optimizer):
        with join(model):
            train(model, optimizer, range(2, 3 + 2 * dist.get_rank()))

    run_both(with_closure)
    run_both(uneven)
    run_both(uneven, Signum)


@pytest.mark.parametrize("name", ["adamw", "own", "distributed"])
@on_ranks
def test_checkpoints_go_both_ways_between_trainers_with_and_without_it(name, tmp_path):
    saving, loading = list(pair(OPTIMIZERS[name])), list(pair(OPTIMIZERS[name]))[::-1]
    for number, (saved, loaded) in enumerate(zip(saving, loading, strict=True)):
        train(*saved)
        save_checkpoint(tmp_path / str(number), *saved, blocking=False).result()
        load_checkpoint(tmp_path / str(number), *loaded)
        vars(loaded[1]).update(calls=3)
        assert_on_host(*(saved if number else loaded), pinned=False)
        for trainer in (saved, loaded):
            train(*trainer, range(3, 5))
        assert_same_bits(saved[0], loaded[0])


@pytest.mark.parametrize("way", ["no shard", "adapter"])
@on_ranks
def test_torchs_own_state_dicts_load(way):
    def reloaded(model, optimizer):
        train(model, optimizer)
        own, by_name = map(
            copy.deepcopy, (optimizer.state_dict(), get_optimizer_state_dict(model, optimizer))
        )
        train(model, optimizer, [3])
        optimizer.load_state_dict(own)
        train(model, optimizer, [4])
        set_optimizer_state_dict(model, optimizer, by_name)
        train(model, optimizer, [5])
        optimizer.load_state_dict(optimizer.state_dict())

    run_both(reloaded, way=WAYS[way])


@also_on_cpus
@on_ranks
def test_what_parts_would_get_wrong_is_refused_before_anything_changes():
    class Holding(Signum):
        def __init__(self, groups):
            super().__init__(groups)
            self.first = self.param_groups[0]["params"][0]

    (plain, _), (model, _) = pair()
    backward(model)
    for kind, closure, reason in [
        (Normalized, None, "does not treat each parameter on its own"),
        (optim.LBFGS, lambda: 0, "is given a closure"),
        (Holding, None, "keeps parameters"),
    ]:
        with pytest.raises(ShardingError, match=f"offload_optimizer .* {kind.__name__}, which {reason}"):
            kind(model.parameters()).step(closure)
    assert_same_bits(plain, model)
    with pytest.raises(ShardingError, match=r"CPUOffload\.offload_optimizer must be True or False"):
        CPUOffload(offload_optimizer=1)


@on_ranks
def test_a_step_that_raises_between_its_parts_is_never_saved(tmp_path):
    _, (model, optimizer) = pair()
    train(model, optimizer)
    groups, calls = [list(group["params"]) for group in optimizer.param_groups], []

    def interrupted(*args, **kwargs):
        if calls.append(None) or len(calls) == 3:
            with pytest.raises(CheckpointError, match="in the middle of its step"):
                save_checkpoint(tmp_path / "torn", model, optimizer)
            raise KeyboardInterrupt

    with mock.patch.object(paging.Pager, "evict", interrupted), pytest.raises(KeyboardInterrupt):
        optimizer.step()
    assert [list(map(id, each)) for each in groups] == [
        list(map(id, group["params"])) for group in optimizer.param_groups
    ]
    with pytest.raises(CheckpointError, match="raised halfway"):
        save_checkpoint(tmp_path / "torn", model, optimizer)


@on_accelerators
def test_no_step_and_no_load_has_much_of_the_state_on_the_device(tmp_path):
    _, (model, optimizer) = pair(build=Large)
    state = 2 * sum(param.nbytes for param in model.parameters()) / dist.get_world_size()
    with mock.patch.object(host, "pinned_block", wraps=host.pinned_block) as pin:
        for step in range(3):
            backward(model)
            assert peak_bytes(optimizer.step) < state / 3
            assert pin.called == (step == 0)
            assert sum(call.args[0] for call in pin.call_args_list) < 1.2 * state
            pin.reset_mock()
    assert host_waits(optimizer.step) == 1
    save_checkpoint(tmp_path / "saved", model, optimizer)
    fresh = optim.AdamW([{"params": group["params"]} for group in optimizer.param_groups])
    assert peak_bytes(lambda: load_checkpoint(tmp_path / "saved", model, fresh)) < state / 10


@on_simulator
def test_state_arrives_and_leaves_beside_the_step_of_another_part():
    _, (model, optimizer) = pair(build=Large)
    train(model, optimizer, [0])
    backward(model)
    with accelerator.trace() as found:
        optimizer.step()
    uploads, downloads, kernels = found.named("upload"), found.named("download"), found.named("addcdiv")
    both = [k for k in kernels if any(map(k.overlaps, uploads)) and any(map(k.overlaps, downloads))]
    assert len(uploads) == 2 * len(optimizer.state) and len(both) > len(kernels) / 4


@pytest.mark.parametrize("shard", [by_block(cpu_offload=STATE_ONLY), replicate], ids=["offloaded", "plain"])
@on_ranks
def test_a_steps_hook_may_remove_itself(shard):
    model, calls = shard(Stack()), []
    optimizer = optim.AdamW(model.parameters())
    once = optimizer.register_step_pre_hook(lambda *_: calls.append(once.remove()))
    for _ in range(3):
        backward(model)
        optimizer.step()
    assert len(calls) == 1
    assert {int(state["step"]) for state in optimizer.state.values()} == {3}


@pytest.mark.parametrize("kind", [optim.AdamW, Signum])
@on_ranks
def test_the_ranks_compare_a_step_as_its_hooks_leave_it(kind):
    model = by_block(cpu_offload=STATE_ONLY)(Stack())
    optimizer, rates = kind(model.parameters()), [0.02]
    optimizer.register_step_pre_hook(lambda *_: optimizer.param_groups[0].update(lr=rates[0]))

    def train():
        for _ in range(2):
            optimizer.param_groups[0]["lr"] = 0.1 * (1 + dist.get_rank())
            backward(model)
            optimizer.step()
        backward(model)

    train()
    rates[0] += 0.01 * dist.get_rank()
    with pytest.raises(ShardingError, match="not made the same changes to the weights"):
        train()
