"""Plans for accelerators and for a budget, against real steps on the simulated accelerator."""

import gc
import logging
from unittest import mock

import pytest
import torch
from support.device import here
from support.models import Block, Flow, Stack
from support.ranks import shrunk_tuning
from torch import nn

from composable_fsdp import CPUOffload, MixedPrecision, ShardingError, checkpoint_module, fully_shard, plan
from composable_fsdp._api import policy
from composable_fsdp._runtime.memory import cache
from composable_fsdp._runtime.memory.choice import choose
from composable_fsdp._runtime.units.lookup import unit_around
from composable_fsdp._tensor.parameter import ShardedParameter
from composable_fsdp._transport.traffic import Traffic

NARROW = MixedPrecision(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
LARGE_LAYER = 30_000
ONLY_OPTIMIZER = CPUOffload(offload_params=False, offload_optimizer=True)
OFFLOADED_INPUTS = {"recompute": True, "offload_inputs": True}


def stack():
    return Stack(depth=6, width=64, hidden=256), torch.randn(48, 64)


def long_stack():
    return Stack(depth=6, width=64, hidden=64), torch.randn(512, 64)


def few_tokens():
    """Three of its layers' state take more than their gathered weights and gradients do."""
    return nn.Sequential(*(nn.Linear(256, 256, bias=False) for _ in range(5))), torch.randn(2, 256)


def through_head(self, tokens):
    return self.head(self.blocks(self.embed(tokens)))


def past_head(self, tokens):
    """As a fused loss does."""
    return nn.functional.linear(self.blocks(self.embed(tokens)), self.head.weight)


def language_model(flow=through_head):
    blocks = nn.Sequential(*(Block(64, 128) for _ in range(3)))
    model = Flow(flow, embed=nn.Embedding(1000, 64), blocks=blocks, head=nn.Linear(64, 1000, bias=False))
    return model, torch.randint(1000, (96,))


def lending_model():
    return language_model(past_head)


def train(build, options):
    """The figures of a settled step. Tensors that earlier tests have left count for nothing."""
    options, device = dict(options), torch.get_device_module(here())
    recompute, micro_batches = options.pop("recompute", False), options.pop("micro_batches", 1)
    offload_inputs = options.pop("offload_inputs", False)
    gc.collect()
    left = device.memory_allocated(here())
    if "memory" in options:
        options["memory"] += left
    model, batch = build()
    if recompute:
        checkpoint_module(model, policy="auto", offload=offload_inputs)
    # With no stopwatch the step is taken to wait for its messages, as it is in a plan.
    with (
        mock.patch.object(policy, "LARGE_LAYER", LARGE_LAYER),
        mock.patch("composable_fsdp._transport.context.stopwatch_of", lambda streams: None),
    ):
        fully_shard(model, policy="auto", **options)
        unit, optimizer = unit_around(model), torch.optim.AdamW(model.parameters(), foreach=True)

        def step():
            for _ in range(micro_batches):
                model(batch).mean().backward()
            optimizer.step()
            optimizer.zero_grad()

        for _ in range(4):
            step()
    device.reset_peak_memory_stats(here())
    with unit.runtime.comm.counting() as traffic:
        step()
    kept, peak = unit.runtime.executor.cache, device.max_memory_allocated(here()) - left
    figures = {
        "uses": {use.name.lower(): size for use, size in kept.choice.by_use().items()},
        "spared": len(kept.unrecomputed),
        "need": kept.measurement.need - left if kept.measurement else None,
        "peak": peak,
        "sent": traffic.sent,
    }
    across = Traffic()
    if levels := getattr(unit.children[0].handle.own[0].topologies[0].shards, "across", None):
        across.watch(levels)
    step()
    across.stop()
    return figures | {"across": across.sent}


def planned(build, **options):
    model, batch = build()
    with shrunk_tuning(), mock.patch.object(policy, "LARGE_LAYER", LARGE_LAYER):
        return plan(model, example_inputs=batch, **options)


def compare(run, build, options, room, *, world=2, ranks_per_host=None):
    """Returns the uses that both have chosen."""
    ranks = {"world_size": world, "ranks_per_host": ranks_per_host}
    if room is not None:
        options = {**options, "memory": planned(build, **ranks, **options).peak_bytes + room}
    expected = planned(build, **ranks, **options)
    spending = expected.spending
    assert run(train, build, options, world=world)[0] == {
        # The simulator's kernels are the CPU's, which keep a norm's statistics in another dtype.
        "uses": pytest.approx(spending.uses, rel=0.01) if spending else {},
        "spared": spending.spared if spending else 0,
        "need": pytest.approx(spending.need, rel=0.01) if spending else None,
        "peak": pytest.approx(expected.peak_bytes, rel=0.01),
        "sent": expected.traffic.total,
        "across": expected.traffic.across_hosts,
    }
    return set(spending.uses) if spending else set()


CASES = {
    "narrow gradients": (stack, {"mixed_precision": NARROW}, None, set()),
    "micro-batches": (stack, {"micro_batches": 3}, None, set()),
    "large layers": (language_model, {"recompute": True}, None, set()),
    "a lent head": (lending_model, {"mixed_precision": NARROW}, None, set()),
    "some weights": (stack, {}, 300_000, {"weights"}),
    "some activations": (stack, {"recompute": True}, 200_000, {"activations"}),
    "weights before activations": (stack, {"recompute": True, "micro_batches": 2}, 550_000, {"weights"}),
    "offloaded inputs": (long_stack, OFFLOADED_INPUTS, None, set()),
    "some inputs": (long_stack, OFFLOADED_INPUTS, 300_000, {"inputs"}),
    "inputs and activations": (long_stack, OFFLOADED_INPUTS, 1_300_000, {"inputs", "activations"}),
    "offloaded state": (stack, {"cpu_offload": ONLY_OPTIMIZER}, None, set()),
    "offloaded state, with the peak in its step": (few_tokens, {"cpu_offload": ONLY_OPTIMIZER}, None, set()),
    "both offloads": (long_stack, {**OFFLOADED_INPUTS, "cpu_offload": ONLY_OPTIMIZER}, 300_000, {"inputs"}),
    "everything": (
        stack,
        {"recompute": True, "micro_batches": 3, "mixed_precision": NARROW},
        3_000_000,
        {"weights", "gradients", "activations", "prefetch"},
    ),
}


@pytest.mark.tuning("shrunk")
@pytest.mark.parametrize("case", CASES)
def test_the_choice_the_traffic_and_the_peak_are_those_of_a_run(simulator, case):
    *job, uses = CASES[case]
    assert uses <= compare(simulator, *job)


def many_small_units():
    return Stack(depth=24, width=32, hidden=32), torch.randn(2, 32)


@pytest.mark.tuning("default")
def test_offloaded_state_is_planned_with_its_smaller_messages(simulator):
    model, batch = many_small_units()
    expected = plan(model, world_size=2, example_inputs=batch, offload_optimizer=True)
    found, _ = simulator(train, many_small_units, {"cpu_offload": ONLY_OPTIMIZER})
    assert found["peak"] == pytest.approx(expected.peak_bytes, rel=0.01)


@pytest.mark.soak
@pytest.mark.tuning("shrunk")
def test_they_are_those_of_a_run_on_two_hosts(simulator):
    with simulator.fresh(4) as fresh:

        def on_two_hosts(options, room):
            def run(*args, world):
                return fresh(*args, env={"LOCAL_WORLD_SIZE": "2"})

            return compare(run, stack, options, room, world=4, ranks_per_host=2)

        on_two_hosts({"mixed_precision": NARROW}, None)
        assert on_two_hosts({"micro_batches": 3}, 700_000) >= {"weight_share", "gradient_share"}


def test_a_plan_with_a_budget_says_nothing_and_leaves_gradients_unwatched(caplog):
    gc.collect()
    getter = vars(ShardedParameter)["grad"].fget
    with caplog.at_level(logging.INFO):
        roomy, small = (planned(stack, world_size=2, memory=size) for size in ("1GB", "1kB"))
    assert not caplog.records and vars(ShardedParameter)["grad"].fget is getter
    assert roomy.spending.announcement.split(",")[0] in str(roomy)
    assert "It runs as without a budget" in small.spending.announcement
    plain = planned(stack, world_size=2)
    assert (small.peak_bytes, small.traffic, small.spending.uses) == (plain.peak_bytes, plain.traffic, {})


def test_a_choice_that_is_given_back_again_and_again_is_not_shown_as_settled(monkeypatch):
    memory = planned(stack, world_size=2).peak_bytes + 1000
    monkeypatch.setattr(cache, "choose", lambda options, room, **more: choose(options, 1 << 30, **more))
    result = planned(stack, world_size=2, memory=memory)
    assert result.spending is None and "does not settle" in result.notes[-1]


def test_a_model_that_recomputes_already_is_spared_too():
    def recomputed():
        model, batch = stack()
        return checkpoint_module(model, policy={Block}), batch

    spent, plain = planned(recomputed, world_size=2, memory="1GB"), planned(stack, world_size=2)
    assert spent.spending.spared == 6
    assert (spent.memory.activations, spent.activations) == (plain.memory.activations, plain.activations)


def test_the_advice_for_a_budget_fits_when_it_is_planned():
    model, batch = stack()
    options = {"world_size": 2, "example_inputs": batch, "prefetch": 0}
    plain, spent = plan(model, **options), plan(model, **options, memory="1GB")
    assert spent.peak_bytes > plain.peak_bytes
    assert [way.changes for way in spent.alternatives(plain.peak_bytes)] == [{"memory": None}]
    assert "no budget" in spent.table(plain.peak_bytes)
    assert spent.largest_batch(plain.peak_bytes) == plain.largest_batch(plain.peak_bytes)
    limit = int(0.9 * plain.peak_bytes)
    way, *_ = plan(model, **options, memory=limit).alternatives(limit)
    assert plan(model, **{**options, **way.changes}, memory=limit).peak_bytes == way.peak_bytes <= limit


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"memory": "auto"}, "needs the device"),
        ({"memory": "much"}, "memory must be"),
        ({"memory": "1GB", "weight_cache": "1MB"}, "not both"),
        ({"micro_batches": 0}, "micro_batches must be"),
        ({"ranks_per_host": 0}, "ranks_per_host must be"),
    ],
)
def test_a_bad_argument_is_named(options, message):
    with pytest.raises(ShardingError, match=message):
        plan(Stack(), world_size=2, **options)
