import copy
import functools
import gc
import json
from collections import Counter

import pytest
import torch
import torch.distributed as dist
from support.models import Block, Flow, Stack
from torch import nn

from composable_fsdp import (
    MixedPrecision,
    ShardingError,
    ShardingStrategy,
    checkpoint_module,
    fully_shard,
    plan,
)

WIDTH, DEPTH = 64, 4
LAYER = WIDTH * WIDTH * 4
"""The bytes of one layer of `layers`."""


def layers(**options):
    with torch.device("meta"):
        model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(DEPTH)))
    return plan(model, **{"world_size": 4, "policy": {nn.Linear}, **options})


def test_without_a_plan_tensor_parallelism_divides_each_linear_layer():
    divided, sharded = layers(world_size=8, tensor_parallel=2), layers(world_size=4)
    assert divided.memory.parameters == DEPTH * LAYER // 8
    assert divided.traffic.total == sharded.traffic.total // 2
    assert any("no tp_plan" in note for note in divided.notes)
    with pytest.raises(ShardingError, match="it has neither"):
        plan(nn.LayerNorm(4), world_size=4, tensor_parallel=2)


def stack(rows=512, **options):
    with torch.device("meta"):
        model, inputs = Stack(depth=8, width=256, hidden=1024), torch.empty(rows, 256)
    return plan(model, **{"world_size": 4, "example_inputs": inputs, **options})


def test_units_report_the_padding_of_rows_that_do_not_divide():
    (unit,) = plan(nn.Linear(8, 10, bias=False), world_size=4).units
    assert (unit.name, unit.parameters, unit.padding) == ("Linear", 80, 16)
    assert (unit.shard_bytes, unit.gathered_bytes) == (3 * 8 * 4, 12 * 8 * 4)


@pytest.mark.parametrize(
    ("options", "gather", "reduce", "all_reduce"),
    [
        ({}, (2 * DEPTH - 1) * 3 / 4, DEPTH * 3 / 4, 0),
        ({"strategy": ShardingStrategy.SHARD_GRAD_OP}, DEPTH * 3 / 4, DEPTH * 3 / 4, 0),
        ({"strategy": ShardingStrategy.NO_SHARD}, 0, 0, DEPTH * 2 * 3 / 4),
        ({"shard_group_size": 2}, (2 * DEPTH - 1) / 2, DEPTH / 2, DEPTH / 2),
        ({"world_size": 1}, 0, 0, 0),
    ],
)
def test_traffic_follows_the_strategy(options, gather, reduce, all_reduce):
    sent = layers(**options).traffic
    assert (sent.gather, sent.reduce, sent.all_reduce) == (gather * LAYER, reduce * LAYER, all_reduce * LAYER)


@pytest.mark.parametrize(
    ("options", "across"),
    [
        ({"world_size": 8}, 0),
        ({"world_size": 16, "device": "cpu"}, 0),
        ({"world_size": 16}, 1 / 15),
        ({"world_size": 16, "ranks_per_host": 2}, 7 / 15),
        ({"world_size": 32, "ranks_per_host": 2}, 1 / 2),  # a ring
        ({"world_size": 4, "ranks_per_host": 1}, 1),
        ({"world_size": 16, "tensor_parallel": 2}, 1 / 7),
    ],
)
def test_bytes_across_hosts_are_shown_apart(options, across):
    planned = layers(**options)
    sent = planned.traffic
    assert sent.across_hosts == pytest.approx(across * sent.total)
    assert sent.total == layers(**options | {"ranks_per_host": 64}).traffic.total
    assert ("across hosts" in str(planned)) == bool(across)


def test_only_the_replicas_of_hybrid_sharding_talk_across_hosts():
    sent = layers(world_size=32, shard_group_size=8).traffic
    assert sent.across_hosts == sent.all_reduce > 0


@pytest.mark.parametrize(("world_size", "itemsize"), [(8, 2), (128, 4)])
def test_gradients_travel_narrow_within_a_host_and_wide_in_a_ring(world_size, itemsize):
    precision = MixedPrecision(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    planned = stack(world_size=world_size, mixed_precision=precision)
    assert planned.traffic.reduce == planned.memory.parameters // 4 * itemsize * (world_size - 1)


def test_each_micro_batch_sends_as_much_as_a_step_of_one():
    one, many = layers().traffic, layers(micro_batches=1000).traffic
    assert (many.total, many.collectives) == (1000 * one.total, 1000 * one.collectives)


def test_large_layers_are_units_of_auto_and_are_not_recomputed():
    calls = []
    with torch.device("meta"):
        model = nn.Sequential(nn.Embedding(1 << 17, 64), Block(64), Block(64), nn.Linear(64, 1 << 17))
    for module in model:
        module.forward = functools.partial(counted_forward, module, calls.append)
    tokens = torch.zeros(2, dtype=torch.long)
    planned = plan(model, world_size=2, example_inputs=tokens, recompute=True)
    assert [unit.name for unit in planned.units] == ["0", "1", "2", "3"]
    assert Counter(calls) == {nn.Embedding: 1, Block: 4, nn.Linear: 1}


def counted_forward(module, count, x):
    count(type(module))
    return type(module).forward(module, x)


def test_a_plan_with_room_recommends_the_budget_that_it_has_planned():
    plain = stack(rows=8, micro_batches=2)
    limit = 2 * plain.peak_bytes
    advice, spent = (
        plain.to_dict(limit)["recommended_budget"],
        stack(rows=8, micro_batches=2, memory=int(0.9 * limit)),
    )
    assert (advice["peak_bytes"], advice["spending"]["uses"]) == (spent.peak_bytes, spent.spending.uses)
    assert advice["traffic"]["total"] == spent.traffic.total < plain.traffic.total
    assert 'memory="auto"' in plain.table(limit)
    assert 'memory="auto"' not in plain.table(plain.peak_bytes) + spent.table(limit)


@pytest.mark.parametrize(
    ("optimizer", "copies", "temporaries"),
    [
        ("adamw", 2, 1),
        ("AdamW_fused", 2, 0),
        ("sgd", 0, 0),
        ("sgd-momentum", 1, 0),
        (lambda params: torch.optim.Adam(params, amsgrad=True), 3, 1),
    ],
)
def test_optimizers_keep_and_allocate_copies_of_the_shards(optimizer, copies, temporaries):
    memory = layers(optimizer=optimizer).memory
    assert memory.parameters == memory.gradients == DEPTH * LAYER // 4
    assert memory.optimizer == copies * memory.parameters
    assert memory.optimizer_temporaries == temporaries * memory.parameters


def test_offload_moves_the_state_to_the_host_and_sends_the_same():
    plain, offloaded = layers(), layers(cpu_offload=True)
    for kind in ("parameters", "gradients", "optimizer"):
        assert getattr(offloaded.host, kind) == getattr(plain.memory, kind) > 0
        assert getattr(offloaded.memory, kind) == getattr(plain.host, kind) == 0
    assert offloaded.traffic == plain.traffic


def test_low_precision_halves_the_messages_and_not_the_stored_weights():
    plain = layers()
    low = layers(mixed_precision=MixedPrecision(param_dtype=torch.bfloat16, keep_low_precision_grads=True))
    assert (2 * low.traffic.total, 2 * low.memory.gradients) == (plain.traffic.total, plain.memory.gradients)
    assert low.memory.parameters == plain.memory.parameters


def test_without_inputs_only_the_activations_are_missing():
    run, assumed = stack(), stack(example_inputs=None)
    assert (assumed.traffic, assumed.units) == (run.traffic, run.units)
    assert assumed.memory.optimizer == run.memory.optimizer
    assert assumed.to_dict()["memory"]["activations"] is None
    assert "before activations" in assumed.table("1TB")


@pytest.mark.parametrize("recompute", [False, True])
def test_the_model_and_the_process_are_left_as_they_were(recompute):
    model = nn.Sequential(Block(), nn.BatchNorm1d(6), nn.Dropout(), Block()).eval()
    inputs, state = torch.randn(4, 6), copy.deepcopy(model.state_dict())
    attributes = [{key: repr(value) for key, value in vars(module).items()} for module in model.modules()]
    random = torch.get_rng_state()
    plan(model, world_size=3, example_inputs=inputs, recompute=recompute).to_dict(100)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert attributes == [{key: repr(value) for key, value in vars(m).items()} for m in model.modules()]
    assert all(param.grad is None for param in model.parameters())
    assert torch.equal(torch.get_rng_state(), random)
    assert gc.isenabled() and not dist.is_initialized()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, lambda: torch.device("meta")])
def test_the_callers_mode_changes_nothing(mode):
    model, inputs = Stack(), torch.randn(4, 6)
    expected = plan(model, world_size=2, example_inputs=inputs).to_dict()
    with mode():
        assert plan(model, world_size=2, example_inputs=inputs).to_dict() == expected


def test_a_policy_may_tell_modules_by_identity():
    model = Stack()
    units = plan(model, world_size=2, policy=lambda module: module is model.blocks[1]).units
    assert [unit.name for unit in units] == ["Stack", "blocks.1"]


def test_a_model_that_recomputes_already_is_planned_so():
    with torch.device("meta"):
        model = checkpoint_module(Stack(depth=8, width=256, hidden=1024), policy={Block})
    planned = plan(model, world_size=4, example_inputs=torch.empty(512, 256))
    assert planned.memory == stack(recompute=True).memory
    assert planned.memory.activations < stack().memory.activations / 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rows", "options", "share", "expected"),
    [
        (8192, {}, 0.6, {"recompute": True}),
        (8, {"strategy": ShardingStrategy.NO_SHARD}, 0.5, {"strategy": ShardingStrategy.SHARD_GRAD_OP}),
        (8, {"world_size": 2}, 0.7, {"cpu_offload": True}),
        (8, {"world_size": 2}, 0.7, {"world_size": 4}),
        (8, {"world_size": 8, "shard_group_size": 2}, 0.8, {"shard_group_size": None}),
    ],
)
def test_each_alternative_fits_when_it_is_planned(rows, options, share, expected):
    planned = stack(rows, **options)
    limit = int(share * planned.peak_bytes)
    found = planned.alternatives(limit)
    assert not planned.fits(limit)
    assert expected in [alternative.changes for alternative in found]
    for alternative in found:
        assert not any(other.changes.items() < alternative.changes.items() for other in found)
        assert stack(rows, **{**options, **alternative.changes}).peak_bytes == alternative.peak_bytes <= limit


def test_there_is_no_alternative_when_it_fits_or_nothing_would():
    planned = layers()
    assert planned.fits(planned.peak_bytes) and not planned.fits(planned.peak_bytes - 1)
    assert planned.alternatives(planned.peak_bytes) == planned.alternatives("1kB") == []
    assert "tight" in planned.table(planned.peak_bytes)
    assert "No strategy" in planned.table("1kB")


def test_the_table_joins_like_units_and_the_data_lists_each():
    planned = stack(strategy=ShardingStrategy.NO_SHARD)
    data = json.loads(json.dumps(planned.to_dict(planned.peak_bytes // 2)))
    assert [unit["name"] for unit in data["units"]] == ["Stack", *(f"blocks.{i}" for i in range(8))]
    assert data == planned.to_dict(planned.peak_bytes // 2)
    assert sum(data["at_peak"].values()) == data["peak_bytes"] == planned.peak_bytes
    assert "blocks.0 to 7" in str(planned)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"world_size": 0}, "world_size must be"),
        ({"world_size": 2.0}, "world_size must be"),
        ({"shard_group_size": 3}, "must divide world_size"),
        ({"optimizer": "lion"}, "optimizer must be one of"),
        ({"optimizer": lambda: None}, "optimizer does not run"),
        ({"device": "tpu"}, "device must be"),
        ({"device": "cpu", "cpu_offload": True}, "this plan is for the CPU"),
        ({"policy": {nn.Conv2d}}, "matches no submodule"),
        ({"example_inputs": "text"}, "example_inputs must be"),
        ({"example_inputs": torch.empty(2, 3)}, "example inputs failed"),
        ({"example_inputs": torch.empty(2, WIDTH), "loss_fn": lambda output: output}, "must be one number"),
        ({"loss_fn": torch.sum}, "loss_fn must be"),
    ],
)
def test_a_bad_argument_is_named(options, message):
    with pytest.raises(ShardingError, match=message):
        layers(**options)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Flow(None), "no parameters"),
        (lambda: nn.LazyLinear(3), "weight is lazy"),
        (lambda: fully_shard(Stack(), device_id="cpu"), "already sharded"),
        (lambda: "gpt2", "takes an nn.Module"),
    ],
)
def test_a_model_that_can_not_be_planned_is_refused(build, message):
    with pytest.raises(ShardingError, match=message):
        plan(build(), world_size=2)


@pytest.mark.slow
def test_the_recommended_cache_fits_and_saves_gathers():
    options = {"world_size": 4, "example_inputs": torch.randn(4, 256)}
    model = Stack(depth=8, width=256, hidden=512)
    plain = plan(model, **options)
    memory = int((plain.peak_bytes + 4e6) / 0.9)
    size = plain.recommended_cache(memory)
    cached = plan(model, **options, weight_cache=size)
    assert size == pytest.approx(4e6, abs=2)
    assert (
        plain.peak_bytes < cached.peak_bytes <= 0.9 * memory and cached.traffic.gather < plain.traffic.gather
    )
    assert plain.recommended_cache("1TB") == sum(unit.gathered_bytes for unit in plain.units)
    assert cached.alternatives(plain.peak_bytes)[0].changes == {"weight_cache": 0}
