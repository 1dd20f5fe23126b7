"""How many messages a step sends, in which order, and how many buffers it holds."""

import gc
import weakref

import pytest
import torch
from support.device import here, on_accelerator
from support.models import Block, Stack, backward, batch, by_block, by_name, loss_of
from support.ranks import on_ranks, on_wire, pooling_from, shrunk_tuning
from support.spy import runtime_of, spy
from torch import nn

from composable_fsdp import (
    MixedPrecision,
    ShardingStrategy,
    checkpoint_module,
    clip_grad_norm_,
    fully_shard,
    no_sync,
    replicate,
)
from composable_fsdp._runtime.schedule.ops import FORWARD_END, AllGather
from composable_fsdp._runtime.schedule.plan import Cost, MessagePlan
from composable_fsdp._runtime.units.lookup import units_in
from composable_fsdp._torch.tensors import storage_holders
from composable_fsdp.testing import Twins

BLOCKS = [f"blocks.{index}" for index in range(3)]


def steady(model, step=backward):
    """What one step sends once the order is known."""
    gc.collect()  # An earlier test's graph would count as an alias of its weights, which costs sync points.
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(5):
        with spy(model) as sent:
            step(model)
            optimizer.step()
            optimizer.zero_grad()
    return sent


@on_wire
def test_full_shard_gathers_again_except_for_the_root_and_the_last_unit():
    sent = steady(by_block(prefetch=1)(Stack()))
    assert sent.units("gather") == ["Stack", *BLOCKS, "blocks.1", "blocks.0"]
    assert sent.units("reduce") == [*reversed(BLOCKS), "Stack"]


@on_ranks
def test_shard_grad_op_gathers_once_and_no_shard_never():
    assert steady(by_block(strategy=ShardingStrategy.SHARD_GRAD_OP)(Stack())).units("gather") == [
        "Stack",
        *BLOCKS,
    ]
    assert steady(by_block(strategy=ShardingStrategy.NO_SHARD)(Stack())).units("gather") == []
    assert steady(replicate(Stack())).units("gather") == []


@on_wire
def test_units_of_one_model_have_their_own_strategies():
    model = Stack(4)
    fully_shard(model.blocks[0], strategy=ShardingStrategy.SHARD_GRAD_OP)
    fully_shard(model.blocks[1], strategy=ShardingStrategy.NO_SHARD)
    gathers = steady(by_block()(model)).units("gather")
    assert [gathers.count(f"blocks.{index}") for index in range(3)] == [1, 0, 2]


@pytest.mark.transports("collectives")
@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"prefetch": 2}, {"flatten_parameters": True}], ids=str)
@on_ranks
def test_sharding_by_hand_and_by_policy_send_the_same(options):
    names = [f"blocks.{index}" for index in range(20)]
    by_hand, mixed = Stack(20), Stack(20)
    by_name(*names, **options)(by_hand)
    fully_shard(mixed.blocks[3], **options)
    first, *others = (
        steady(m) for m in (by_block(**options)(Stack(20)), by_hand, by_block(**options)(mixed))
    )
    assert all(sent == first for sent in others)


@pytest.mark.parametrize("prefetch", [0, 1, 2])
@on_wire
def test_prefetch_crosses_states_and_starts_for_backward_only_after_the_loss(prefetch):
    model = Stack(5)
    by_name(*(f"blocks.{index}" for index in range(5)), prefetch=prefetch)(model)
    steady(model)
    with spy(model) as sent:
        issued = []
        for block in model.blocks:
            block.register_forward_pre_hook(lambda *_: issued.append(sent.count("gather")))
        model.blocks[4].up.weight.register_hook(lambda _: issued.append(sent.count("gather")))
        output = model(batch())
        output.register_hook(lambda _: issued.append(sent.count("gather")))
        loss_of(output).backward()
    assert issued == [*(min(index + 2 + prefetch, 6) for index in range(5)), 6, 6 + prefetch]


@on_wire
def test_reductions_start_while_backward_is_still_running():
    model = by_block()(Stack())
    steady(model)
    with spy(model) as sent:
        seen = []
        model.stem.register_forward_hook(
            lambda m, a, out: out.register_hook(lambda _: seen.append(sent.count("reduce"))) and None
        )
        backward(model)
    assert seen == [3]


@on_wire
def test_small_units_travel_together_but_never_as_the_whole_model():
    sent = steady(by_block()(Stack(48)))
    sizes = [len(names) for _, names in sent.messages]
    assert max(sizes) == 6 and len(sizes) <= 3 * 9


@pytest.mark.cpu_only("An accelerator has no pool. Its memory is measured in tests/accelerator.")
@pytest.mark.parametrize("prefetch", [0, 1, 3])
@on_wire
def test_live_buffers_are_bounded_whatever_the_depth(prefetch):
    """The root, the running unit, and for each unit ahead its whole and its message."""
    model = by_block(prefetch=prefetch)(Stack(24))
    scratch, peaks = next(units_in(model)).handle.own[0].topologies[0].shards.scratch, []

    def count(*_):
        blocks = [block for of_one_size in scratch._blocks.values() for block in of_one_size]
        peaks.append(sum(storage_holders(block) > 0 for block in blocks))

    for block in model.blocks:
        block.up.register_forward_pre_hook(count)
    with pooling_from(0):
        steady(model)
        peaks.clear()
        backward(model)
    assert max(peaks) == 2 + 2 * prefetch
    count()
    assert peaks[-1] == 0


@on_wire
def test_few_units_are_gathered_at_any_point_of_backward():
    model = by_block()(Stack(12))
    handles, counts = fully_shard.state(model)._handles, []

    def count(_):
        counts.append(sum(handle.unsharded is not None for handle in handles))

    for block in model.blocks:
        block.up.register_forward_hook(lambda module, args, output: output.register_hook(count) and None)
    backward(model)
    assert counts == [2] * 12
    assert all(handle.unsharded is None for handle in handles)


@pytest.mark.transports("collectives")
@pytest.mark.slow
@pytest.mark.tuning("default")
@on_ranks(world=4)  # On two ranks, libraries keep models of their tests alive, and aliases of their weights.
def test_the_checks_cost_one_message_a_step():
    def clipped(model):
        backward(model)
        clip_grad_norm_(model, 0.1)

    def accumulated(model):
        with no_sync(model):
            backward(model)
            backward(model)
        backward(model)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)

    for step in (backward, clipped, accumulated):
        for shard in (by_block(), replicate):
            assert steady(shard(Stack()), step).checks == 1
    assert steady(by_block()(Stack()), accumulated).count("reduce") == 4


@pytest.mark.parametrize("first", ["checkpoint_module", "fully_shard"])
@on_wire
def test_recomputation_causes_no_extra_gather(first):
    model = Stack()
    calls = [lambda: checkpoint_module(model, policy={Block}), lambda: by_block()(model)]
    for call in calls if first == "checkpoint_module" else reversed(calls):
        call()
    assert steady(model).units("gather") == steady(by_block()(Stack())).units("gather")


@pytest.mark.parametrize("case", ["trained", "frozen", "in a bfloat16 root"])
@on_ranks
def test_autocast_keeps_no_cast_copy_of_a_weight(case):
    casts = []

    class Casts(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            if func is torch.ops.aten._to_copy.default and result.shape in ((7, 6), (6, 7)):
                casts.append(torch.multiprocessing.reductions.StorageWeakRef(result.untyped_storage()))
            return result

    model = Stack()
    model.blocks.requires_grad_(case != "frozen")
    if case == "in a bfloat16 root":  # Its hooks take any bfloat16 tensor for an activation.
        for block in model.blocks:
            fully_shard(block)
        fully_shard(model, mixed_precision=MixedPrecision(param_dtype=torch.bfloat16))
    else:
        by_block()(model)
    with torch.autocast(here().type, torch.bfloat16), Casts():
        loss = loss_of(model(batch()))
        assert len(casts) == 6 and all(cast.expired() for cast in casts)
    loss.backward()


@on_ranks
def test_a_dropped_model_is_freed_without_the_garbage_collector():
    gc.disable()
    try:
        model = by_block(mixed_precision=MixedPrecision(param_dtype=torch.bfloat16))(Stack())
        steady(model)
        runtime = runtime_of(model)
        refs = [weakref.ref(part) for unit in units_in(model) for part in (unit, *unit.handle.own)]
        refs += map(weakref.ref, model.parameters())
        del model
        assert [ref() for ref in refs if ref() is not None] == []
        assert not runtime.active
    finally:
        gc.enable()


@on_ranks
def test_the_profiler_sees_each_phase_with_its_unit():
    model = by_block(prefetch=1)(Stack())
    with torch.autograd.profiler.profile() as profile:
        backward(model)
    names = {event.name for event in profile.function_events}
    assert {f"fsdp::{phase} (blocks.1)" for phase in ("gather", "forward", "reduce")} <= names


@on_ranks
def test_shard_grad_op_frees_each_unit_once_its_gradients_are_there():
    model, gathered = by_block(strategy=ShardingStrategy.SHARD_GRAD_OP)(Stack(4)), []
    handles = [unit.handle for unit in units_in(model)][1:4]

    def look(*_):
        gathered.append([handle.unsharded is not None for handle in handles])

    model.blocks[0].register_forward_hook(lambda m, a, output: output.register_hook(look) and None)
    backward(model)
    assert gathered == [[True, False, False]]


@on_wire
def test_at_most_two_large_reductions_are_in_flight():
    with shrunk_tuning():
        model, counts = by_block()(Stack(6)), []
        in_flight = runtime_of(model).executor._in_flight
        for block in model.blocks:
            block.register_full_backward_hook(lambda *_: counts.append(len(in_flight)))
        steady(model)
    assert max(counts) == (1 if on_accelerator() else 2)  # There a unit's take the room of two.


def with_frozen_matrices():
    model = nn.Sequential(*(nn.Sequential(nn.LayerNorm(1100), nn.Linear(1100, 1100)) for _ in range(4)))
    for block in model:
        block[1].requires_grad_(False)
    return model


def messages_with_frozen_matrices(weight_cache):
    twins = Twins(with_frozen_matrices, by_name("0", "1", "2", "3", weight_cache=weight_cache))

    def step(model, _=None):
        loss_of(model(batch(width=1100))).backward()

    twins.train(step, steps=2)
    sent = steady(twins.model, step)
    return sent.count("gather"), sent.count("reduce")


@pytest.mark.cpu_only
def test_the_small_trained_part_of_a_frozen_model_travels_together(wire):
    """A frozen matrix is too large to share a message, until the cache has room for all weights."""
    with wire.fresh(2) as run:  # Models on the same ranks share the largest cache.
        found = [run(messages_with_frozen_matrices, size)[0] for size in (0, "16MiB", "1GiB")]
    assert found == [(7, 1), (4, 1), (1, 1)]


def test_a_message_never_holds_one_unit_twice():
    ops = tuple(AllGather(route, "forward") for route in (0, 1, 0, *range(2, 100)))
    plan = MessagePlan(ops, lambda op: Cost("lane", op.route, size=1, message_size=4), parts=8)
    assert plan.messages[:2] == [[0, 1], [2, 3, 4, 5]]


def test_messages_grow_only_in_the_middle_of_each_pass():
    forward = [AllGather(route, "forward") for route in range(24)]
    ops = (*forward, FORWARD_END, *(AllGather(route, "backward") for route in reversed(range(24))))
    plan = MessagePlan(ops, lambda op: Cost("lane", op.route, size=1, message_size=1, grown_size=4), parts=2)
    assert list(map(len, plan.messages)) == [1, 1, 2, 4, 4, 4, 4, 2, 1, 1] * 2
