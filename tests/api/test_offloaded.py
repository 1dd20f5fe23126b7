"""`offloaded`: a trainer that leaves its device for a block."""

import contextlib
import copy
import functools
import gc
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support import accelerator
from support.adapter import by_blocks
from support.device import here, on_accelerator, peak_bytes
from support.models import Block, Stack, backward, batch, by_block, loss_of
from support.ranks import on_accelerators, on_ranks, on_simulator
from torch.distributed.fsdp import MixedPrecisionPolicy

from composable_fsdp import (
    CPUOffload,
    MixedPrecision,
    RankMismatchError,
    ShardingError,
    ShardingStrategy,
    accumulate,
    checkpoint_module,
    clip_grad_norm_,
    distribute_optimizer,
    full_state_dict,
    iter_full_state,
    join,
    load_checkpoint,
    load_full_state_dict,
    no_sync,
    offloaded,
    replicate,
    save_checkpoint,
    summon_full_params,
)
from composable_fsdp._offload import host, sleep
from composable_fsdp.testing import Twins, whole

pytestmark = pytest.mark.transports("simulated")
also_on_cpus = pytest.mark.transports("collectives", "simulated")
ADAM = functools.partial(torch.optim.Adam, lr=0.01, eps=1e-2)


@pytest.fixture(autouse=True)
def _as_the_adapter_needs_it(request):
    if "adapter" in request.node.name:
        request.getfixturevalue("current_device")


class Scaled(Stack):
    """It has a buffer, a view of that, a plain tensor, a tied weight and a frozen one."""

    def __init__(self, **sizes):
        super().__init__(**sizes)
        self.register_buffer("scales", torch.rand(2, 6))
        self.register_buffer("first", self.scales[0], persistent=False)
        self.shift, self.head.weight = torch.rand(6), self.stem.weight
        self.blocks[0].up.weight.requires_grad_(False)

    def forward(self, x):
        return super().forward(x * self.first + self.shift)


def ignoring(model):
    return by_block(ignored_params=[model.blocks[0].up.weight])(model)


WAYS = {
    "sharded": by_block(),
    "cached, zero-2, mixed": by_block(
        weight_cache="1GiB",
        strategy=ShardingStrategy.SHARD_GRAD_OP,
        mixed_precision=MixedPrecision(torch.float64),
    ),
    "recomputed, ignored": lambda model: ignoring(checkpoint_module(model, policy={Block})),
    "no shard": by_block(strategy=ShardingStrategy.NO_SHARD),
    "replicate": replicate,
    "adapter": by_blocks(mp_policy=MixedPrecisionPolicy(torch.float64)),
    "offload": by_block(cpu_offload=True),
    "state offloaded": by_block(cpu_offload=CPUOffload(offload_params=False, offload_optimizer=True)),
}


def held():
    if not on_accelerator():
        return 0
    gc.collect()
    module = torch.get_device_module(here())
    module.synchronize(here())
    return module.memory_allocated(here())


def trained(shard=WAYS["sharded"], steps=2, build=Scaled, optimizer=ADAM):
    twins = Twins(build, shard, optimizer)
    twins.train(backward, steps)
    return twins, twins.model, twins.optimizers[1]


def trained_state(model, optimizer):
    moments = [optimizer.state[param]["exp_avg"] for param in model.parameters() if param.requires_grad]
    return [whole(tensor).clone() for tensor in (*model.parameters(), *moments)]


def assert_exports(twins):
    want = twins.reference.state_dict()
    close = functools.partial(torch.testing.assert_close, rtol=1e-4, atol=1e-5)
    close(dict(iter_full_state(twins.model)), dict(want))
    close(dict(full_state_dict(twins.model, rank0_only=False)), dict(want))


@pytest.mark.parametrize("way", WAYS)
@on_ranks
def test_a_sleeping_trainer_is_saved_and_streamed_and_then_trains_on(way, tmp_path):
    twins, model, optimizer = trained(WAYS[way])
    for _ in range(2):
        twins.zero_grad()
        twins.run(backward)
        saved = trained_state(model, optimizer)
        with offloaded(model, optimizer):
            assert all(tensor.is_cpu for tensor in (*model.parameters(), *model.buffers(), model.shift))
            assert_exports(twins)
            save_checkpoint(tmp_path / "asleep", model, optimizer)
            with pytest.raises(ShardingError, match="Scaled is offloaded, so it can't run"):
                model(batch())
        twins.run(backward)
        twins.step()
        twins.assert_same()
    twins.train(backward, 1)
    resumed = Twins(Scaled, WAYS[way], ADAM)
    load_checkpoint(tmp_path / "asleep", resumed.model, resumed.optimizers[1])
    torch.testing.assert_close(trained_state(resumed.model, resumed.optimizers[1]), saved, rtol=0, atol=0)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("world", [1, 2])
def test_nothing_stays_on_the_device(accelerated, way, world):
    accelerated(leaves_nothing, way, world=world)


def leaves_nothing(way):
    before = held()
    optimizer = ADAM((model := WAYS[way](Scaled(hidden=64))).parameters())
    for _ in range(3):
        optimizer.zero_grad()
        backward(model)
        optimizer.step()
    for block in (contextlib.nullcontext(), no_sync(model)):
        with block:
            backward(model)
        with torch.inference_mode():
            model(batch())
            with offloaded(model, optimizer):
                assert held() == before
    backward(model)


@on_ranks
def test_gradients_from_no_sync_and_those_that_a_budget_holds_back_are_kept():
    def unsynced(model, rank):
        with no_sync(model):
            backward(model)
        with offloaded(model):
            pass
        backward(model)

    def accumulated(model, rank, sleeps=False):
        for micro in range(3):
            backward(model)
            if sleeps and micro == 1:
                if model is twins.model:
                    assert model._fsdp_hooks.unit.runtime.executor.held_back.overdue
                with offloaded(model):
                    pass

    Twins(Stack, by_block(), ADAM).train(unsynced, 2)
    twins = Twins(Stack, by_block(memory="4GiB"), ADAM)
    with mock.patch("composable_fsdp._runtime.memory.budget._LEAST_WAIT", 0):
        twins.train(accumulated, 6)
    twins.train(functools.partial(accumulated, sleeps=True), 1)
    twins.train(accumulated, 1)


@on_accelerators
def test_what_others_use_meanwhile_does_not_count_against_a_budget():
    twins, model, optimizer = trained(by_block(memory=held() + (1 << 22)), steps=5)
    cache = model._fsdp_hooks.unit.runtime.executor.cache
    assert (spent := cache.budget.spent)
    with offloaded(model, optimizer):
        torch.empty(1 << 23)
    twins.train(backward, 2)
    assert cache.budget.spent == spent


@also_on_cpus
@pytest.mark.parametrize("way", ["sharded", "replicate", "adapter"])
@on_ranks
def test_what_needs_the_device_is_refused_by_name(way, tmp_path):
    twins, model, optimizer = trained(WAYS[way])
    save_checkpoint(tmp_path / "saved", model, optimizer)
    other = ADAM(model.parameters())
    uses = [
        lambda: model.blocks[1](batch()) if way != "replicate" else model(batch()),
        optimizer.step,
        other.step,
        lambda: optimizer.load_state_dict(optimizer.state_dict()),
        lambda: load_checkpoint(tmp_path / "saved", model, other),
        lambda: summon_full_params(model).__enter__(),
        lambda: join(model).__enter__(),
        lambda: accumulate(model, [], print),
    ]
    if way != "replicate":
        uses.append(lambda: batch() @ model.stem.weight)
    with offloaded(model, optimizer):
        for use in uses:
            with pytest.raises(ShardingError, match="is offloaded, so it can't"):
                use()
    twins.train(backward, 1)
    for block in (summon_full_params, join):
        with block(model), pytest.raises(ShardingError, match="can't be offloaded inside"), offloaded(model):
            pass
    with pytest.raises(ShardingError, match="must be an optimizer"), offloaded(model, [optimizer]):
        pass
    twins.train(backward, 1)


@pytest.mark.parametrize("way", ["sharded", "replicate"])
@on_ranks
def test_a_backward_may_come_after_the_block_and_not_inside(way):
    def around(model, rank):
        loss = loss_of(model(batch()))
        with offloaded(model):
            pass
        loss.backward()

    twins, model, _ = trained(WAYS[way])
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "offloaded leaves")  # A graph holds views of plain weights.
        twins.train(around, 2)
        loss = loss_of(model(batch()))
        with offloaded(model), pytest.raises(ShardingError, match="is offloaded"):
            loss.backward()
    del loss
    twins.train(backward, 1)


@also_on_cpus
@pytest.mark.parametrize("raising", [(0, 1), (1,)])
@on_ranks
def test_an_exception_in_the_block_wakes_the_trainer(raising):
    twins, model, optimizer = trained()
    for _ in range(2):
        with contextlib.suppress(KeyError), offloaded(model, optimizer):
            if dist.get_rank() in raising:
                raise KeyError
        assert {param.device for param in model.parameters()} == {here()}
    twins.train(backward, 2)


@on_accelerators
def test_a_plain_model_without_room_wakes_in_its_next_forward():
    model, x = Scaled(), batch()
    expected = model(x).detach()
    no_room = mock.patch.object(sleep, "room_for", side_effect=torch.OutOfMemoryError("no room"))
    with no_room, pytest.raises(ShardingError, match="no room"), offloaded(model):
        pass
    torch.testing.assert_close(model(x), expected, rtol=0, atol=0)
    assert not model._forward_pre_hooks


@also_on_cpus
@on_ranks
def test_torchs_ddp_is_refused_since_it_would_stop_averaging():
    model = torch.nn.parallel.DistributedDataParallel(Stack())
    with pytest.raises(ShardingError, match="the model, a DistributedDataParallel"), offloaded(model):
        pass


@on_accelerators
def test_a_rank_without_room_is_named_on_all_and_the_trainer_can_be_saved_and_woken_later(tmp_path):
    twins, model, optimizer = trained()

    def failing_on_rank_one(owner, name):
        effect = torch.OutOfMemoryError("no room") if dist.get_rank() == 1 else getattr(owner, name)
        return mock.patch.object(owner, name, side_effect=effect)

    named = functools.partial(pytest.raises, ShardingError, match="offloaded failed on rank 1: .*no room")
    with failing_on_rank_one(host, "pinned_block"), named(), offloaded(model, optimizer):
        pass
    twins.train(backward, 1)
    with failing_on_rank_one(sleep, "room_for"):
        with named(), offloaded(model, optimizer):
            pass
        with named():
            backward(model)
        save_checkpoint(tmp_path / "saved", model, optimizer)
        assert_exports(twins)
    twins.train(backward, 2)


@on_ranks
def test_a_rank_that_sleeps_alone_is_an_error_on_all():
    _, model, optimizer = trained()
    block = offloaded(model, optimizer) if dist.get_rank() else contextlib.nullcontext()
    with pytest.raises(RankMismatchError, match="calling offloaded"), block:
        backward(model)


@pytest.mark.parametrize("way", ["cached, zero-2, mixed", "replicate", "adapter"])
@on_ranks
def test_writes_inside_the_block_are_kept(way):
    twins, model, optimizer = trained(WAYS[way], build=Stack)
    halved = {key: value / 2 for key, value in twins.reference.state_dict().items()}
    for each in twins:
        with offloaded(each, optimizer if each is model else None), torch.no_grad():
            if each is model:
                load_full_state_dict(each, halved)
            else:
                each.load_state_dict(halved)
            each.stem.bias.data = each.stem.bias.data * 3
            each.head.bias.add_(1)
            each.head.bias.grad = None
            each.stem.bias.grad = torch.ones_like(each.stem.bias)
            clip_grad_norm_(each, 0.1)
    twins.run(backward)
    twins.step()
    twins.assert_same()
    for each in twins:
        with offloaded(each):
            each.zero_grad()
            each.double().float().to(here())
    twins.train(backward, 2)


@also_on_cpus
@on_ranks
def test_blocks_nest_and_a_part_or_a_plain_model_can_sleep():
    twins, model, optimizer = trained()
    with offloaded(model.blocks[1]):
        with offloaded(model, {"main": optimizer}):
            assert_exports(twins)
        with pytest.raises(ShardingError, match="Block is offloaded"):
            model(batch())
    with offloaded(twins.reference, twins.optimizers[0]):
        with pytest.raises(ShardingError, match="Scaled is offloaded"):
            twins.reference(batch())
        copy.deepcopy(twins.reference)(batch().cpu())
    twins.train(backward, 2)


@also_on_cpus
@on_ranks
def test_another_model_trains_meanwhile_on_an_order_of_messages_that_had_both():
    cached = by_block(weight_cache="1GiB")
    actor, critic = Twins(Stack, cached), Twins(functools.partial(Stack, depth=2), cached)

    def both():
        value = loss_of(critic.model(x := batch()))
        torch.testing.assert_close(output := actor.model(x), actor.reference(x))
        (value + loss_of(output)).backward()

    for _ in range(4):
        both()
    with offloaded(actor.model):
        loss_of(critic.model(batch()))
    torch.testing.assert_close(actor.model(x := batch()), actor.reference(x))
    with offloaded(actor.model):
        critic.train(backward, 2)
    both()
    actor.train(backward, 2)


@on_accelerators
def test_memory_that_the_program_also_holds_stays_and_is_named():
    twins, model, optimizer = trained()
    alias = model.blocks[1].up.weight.detach().to_local()
    warns = pytest.warns(UserWarning, match=r"offloaded leaves .*blocks\.1\.up\.weight")
    with warns, offloaded(model, optimizer):
        assert model.stem.weight.is_cpu
        kept = model.stem.weight.detach().to_local()
        before = kept.clone()
    twins.train(backward, 1)
    torch.testing.assert_close(alias, model.blocks[1].up.weight.detach().to_local(), rtol=0, atol=0)
    del alias
    with offloaded(model, optimizer):  # It must not be given the memory of `kept`.
        assert torch.equal(kept, before)


@on_simulator
def test_a_phase_copies_each_storage_once_pins_nothing_new_and_keeps_the_order_of_messages():
    optimizer = ADAM((model := by_block()(Stack(depth=8, hidden=512))).parameters())

    def step():
        with accelerator.trace() as found:
            backward(model)
            optimizer.step()
            optimizer.zero_grad()
        return [(name, size) for name, _, size in found.launches]

    def phase():
        with accelerator.trace() as found, offloaded(model, optimizer):
            assert all(param.is_pinned() for param in model.parameters())
        return found

    usual = [step() for _ in range(3)][-1]
    buckets = sum(len(unit.handle.own) for unit in model._fsdp_hooks.unit.tree())
    with mock.patch.object(host, "pinned_block", wraps=host.pinned_block) as pin:
        found = phase()  # It comes as a surprise, so the ranks send the messages of one more step.
        assert found.launches and any(map(found.named("download")[-1].overlaps, found.named("gather")))
        stored = 3 * sum(param.nbytes for param in model.parameters()) / dist.get_world_size()
        assert sum(call.args[0] for call in pin.call_args_list) < 1.3 * stored
        pin.reset_mock()
        assert step() == usual
        accelerator.host_syncs()
        found = phase()
        assert accelerator.host_syncs() <= 4
        assert not (pin.called or found.launches)
    assert len(found.named("upload")) == len(found.named("download")) == buckets + 2 * len(optimizer.state)
    assert step() == usual


@on_accelerators
def test_streaming_inside_the_block_takes_a_few_buckets_of_the_device():
    model = by_block()(Stack(depth=16, hidden=1024))
    for _ in range(8):
        for _ in range(2):
            backward(model)
        with offloaded(model), mock.patch("composable_fsdp._checkpoint.streaming.BUCKET_BYTES", 1 << 15):
            peak = peak_bytes(lambda: [None for _ in iter_full_state(model, device="cpu")])
            assert peak <= 4 << 15


@on_ranks
def test_the_state_of_a_distributed_optimizer_sleeps_too():
    def optimizer(params):
        return distribute_optimizer(torch.optim.Adam, params, lr=0.01, eps=1e-2)

    twins, model, stepped = trained(optimizer=optimizer)
    with offloaded(model, stepped):
        states = [state["whole"]["exp_avg"] for state in stepped.state.values() if "whole" in state]
        assert states and all(state.is_cpu for state in states)
    twins.train(backward, 2)
