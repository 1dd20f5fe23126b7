"""The planner's figures against real steps, measured as the benchmark measures them."""

import dataclasses
import runpy
import types
from pathlib import Path

import pytest
import torch
import torch.utils.checkpoint
from support.models import Block, Flow, Stack, backward
from torch import nn

from composable_fsdp import MixedPrecision, ShardingStrategy, plan, replicate
from composable_fsdp._planner.job import Hardware
from composable_fsdp.testing import Twins

BENCHMARK = types.SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/planner.py")))
BF16 = torch.bfloat16


def wide():
    """Its matrices travel alone, and no size divides evenly."""
    return Stack(depth=4, width=257, hidden=1543), {"x": torch.randn(64, 257)}


def deep():
    """Its blocks travel together, and activations are most of its memory."""
    return Stack(depth=9, width=33, hidden=65), {"x": torch.randn(512, 33)}


def tied():
    def flow(self, x):
        return self.head(self.second(self.first(self.embed(x))))

    blocks = {"first": Block(64, 128), "second": Block(64, 128)}
    model = Flow(flow, embed=nn.Embedding(1001, 64), **blocks, head=nn.Linear(64, 1001))
    model.head.weight = model.embed.weight
    return model, {"x": torch.randint(1001, (128,))}


def partly_frozen():
    model, inputs = wide()
    for module in (model.stem, model.blocks[0], model.blocks[2].up):
        module.requires_grad_(False)
    return model, inputs


def looped():
    """One block runs twice, and one never."""

    def flow(self, x):
        return self.twice(self.once(self.twice(x)))

    model = Flow(flow, twice=Block(128, 256), never=Block(128, 256), once=Block(128, 256))
    return model, {"x": torch.randn(64, 128)}


def checkpointed_across_units():
    def flow(self, x):
        return self.last(torch.utils.checkpoint.checkpoint(self.pair, x, use_reentrant=False))

    pair = nn.Sequential(Block(128, 256), Block(128, 256))
    return Flow(flow, pair=pair, last=Block(128, 256)), {"x": torch.randn(64, 128)}


def reentrant():
    def flow(self, x):
        x = self.first(x)
        for block in self.blocks:
            x = torch.utils.checkpoint.checkpoint(block, x, use_reentrant=True)
        return x

    blocks = nn.ModuleList(Block(128, 256) for _ in range(3))
    return Flow(flow, first=Block(128, 256), blocks=blocks), {"x": torch.randn(64, 128)}


def read_outside():
    def flow(self, x):
        return self.second(self.first(x)) @ self.first.up.weight.T

    return Flow(flow, first=Block(128, 256), second=Block(128, 256)), {"x": torch.randn(64, 128)}


def penalised():
    def flow(self, x):
        x = x.detach().requires_grad_()
        output = self.blocks(x)
        return output + torch.autograd.grad(output.sum(), x, create_graph=True)[0]

    blocks = nn.Sequential(*(nn.Sequential(nn.Linear(128, 128), nn.Tanh()) for _ in range(3)))
    return Flow(flow, blocks=blocks), {"x": torch.randn(64, 128)}


def is_layer(module):
    return isinstance(module, nn.Sequential) and len(module) == 2


def attention():
    layer = nn.TransformerEncoderLayer(32, 4, 64, dropout=0.0, batch_first=True)
    return nn.TransformerEncoder(layer, 2, enable_nested_tensor=False), {"src": torch.randn(2, 384, 32)}


CASES = {
    "full shard": (wide, 2, {}),
    "three ranks": (wide, 3, {}),
    "one rank": (wide, 1, {}),
    "shard grad op": (wide, 2, {"strategy": ShardingStrategy.SHARD_GRAD_OP}),
    "no shard": (wide, 2, {"strategy": ShardingStrategy.NO_SHARD}),
    "hybrid": (wide, 4, {"shard_group_size": 2}),
    "flattened": (wide, 3, {"flatten_parameters": True, "shard_size_multiple": 128}),
    "prefetch": (wide, 2, {"prefetch": 3}),
    "half a cache": (wide, 2, {"weight_cache": "7MB"}),
    "a cache of frozen weights": (partly_frozen, 2, {"weight_cache": "4MB"}),
    "one unit": (wide, 2, {"policy": None}),
    "small units": (deep, 2, {}),
    "recomputed": (deep, 2, {"recompute": True}),
    "recomputed inside a unit": (deep, 2, {"policy": None, "recompute": {Block}}),
    "bfloat16": (deep, 2, {"mixed_precision": MixedPrecision(param_dtype=BF16)}),
    "reduced in float32": (
        deep,
        2,
        {"mixed_precision": MixedPrecision(param_dtype=BF16, reduce_dtype=torch.float32)},
    ),
    "tied in one unit": (tied, 2, {"policy": {Block}}),
    "tied across units": (tied, 2, {"policy": {Block, nn.Embedding}}),
    "partly frozen": (partly_frozen, 2, {}),
    "looped": (looped, 2, {"policy": {Block}}),
    "checkpointed across units": (checkpointed_across_units, 2, {"policy": {Block}}),
    "reentrant": (reentrant, 2, {"policy": {Block}}),
    "read outside its unit": (read_outside, 2, {"policy": {Block}}),
    "gradient penalty, recomputed": (penalised, 2, {"policy": is_layer, "recompute": True}),
    "attention": (attention, 2, {}),
}


def run(measure, build, options, keep_buffers):
    return measure(*build(), options, keep_buffers)


def compare(wire, case, *, keep_buffers=True):
    build, world, options = CASES[case]
    model, inputs = build()
    planned = plan(model, world_size=world, example_inputs=inputs, device="cpu", **options)
    predicted = BENCHMARK.figures_of(planned)
    first, *others = wire(run, BENCHMARK.measure, build, options, keep_buffers, world=world)
    assert predicted == {**first, "peak": pytest.approx(first["peak"], rel=0.1)}
    assert all(other["peak"] < 1.1 * predicted["peak"] for other in others)


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_state_and_traffic_are_exact_and_the_peak_is_within_a_tenth(wire, case):
    compare(wire, case)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["full shard", "shard grad op", "prefetch", "recomputed"])
def test_so_they_are_when_buffers_are_freed_at_once_as_on_an_accelerator(wire, monkeypatch, case):
    hardware = dataclasses.replace(Hardware.of("cpu"), keeps_buffers=False)
    monkeypatch.setattr(Hardware, "of", lambda kind: hardware)
    compare(wire, case, keep_buffers=False)


@pytest.mark.slow
def test_so_they_are_on_two_hosts(wire):
    options = {"mixed_precision": MixedPrecision(param_dtype=BF16, reduce_dtype=torch.float32)}
    model, inputs = wide()
    planned = plan(model, world_size=4, ranks_per_host=2, example_inputs=inputs, device="cpu", **options)
    with wire.fresh(4) as fresh:
        first, *_ = fresh(run, BENCHMARK.measure, wide, options, True, env={"LOCAL_WORLD_SIZE": "2"})
    assert BENCHMARK.figures_of(planned) == {**first, "peak": pytest.approx(first["peak"], rel=0.1)}


def plan_on_one_rank():
    twins = Twins(Stack, replicate)
    twins.train(backward, steps=2)
    if twins.rank == 0:
        plan(Stack(), world_size=8, example_inputs=torch.randn(4, 6))
    twins.train(backward, steps=2)


def test_one_rank_may_plan_in_the_middle_of_training(wire):
    wire(plan_on_one_rank)
