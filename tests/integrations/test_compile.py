"""`torch.compile` of each block and of the whole model."""

import functools

import pytest
import torch
from integrations.architectures import ARCHITECTURES
from integrations.launch import allow_the_compilers_warnings
from support.models import Stack, backward, by_name, linear
from support.parallel import ParallelTwins, tensor_parallel
from support.ranks import on_ranks
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

from composable_fsdp import MixedPrecision, ShardingError, checkpoint_module, clip_grad_norm_, fully_shard
from composable_fsdp.testing import Twins

DEPTH = torch._dynamo.config.recompile_limit + 1
"""If each block were compiled anew, the last would not be compiled at all."""
QUICK_BUILD = {"cpp.vec_isa_ok": False, "compile_threads": 1}
"""For kernels this small, probing the CPU's vector instructions and starting workers is most of the work."""


def stack():
    def block():
        return nn.Sequential(nn.LayerNorm(6), nn.Linear(6, 9), nn.Tanh(), nn.Linear(9, 6))

    return nn.Sequential(*(Residual(block()) for _ in range(DEPTH)))


class Residual(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return x + self.inner(x)


def work(model, rank):
    model(torch.randn(3, 6)).square().mean().backward()
    clip_grad_norm_(model, 1e6)


def counter(backend="aot_eager"):
    allow_the_compilers_warnings()
    torch.compiler.reset()
    return CompileCounterWithBackend(backend)


def train_warm(twins, work, compiles):
    twins.train(work, steps=1)
    with torch.compiler.set_stance("fail_on_recompile"):
        twins.train(work, steps=2)
    assert compiles.frame_count


def compile_blocks(backend, recompute):
    from torch._inductor import config  # it can't be pickled, so each rank imports it

    compiles = counter(backend)

    def shard(model):
        if recompute:
            checkpoint_module(model, policy={Residual})
        for block in fully_shard(model, policy={Residual}):
            block.compile(backend=compiles, fullgraph=True)

    with config.patch(QUICK_BUILD):
        train_warm(Twins(stack, shard), work, compiles)
    # Only the first block's input needs no gradient.
    assert compiles.frame_count == 2


@pytest.mark.parametrize(("backend", "recompute"), [("aot_eager", True), ("inductor", False)])
def test_like_blocks_share_whole_graphs_and_give_the_eager_results(ranks, backend, recompute):
    ranks(compile_blocks, backend, recompute, timeout=600)


def linears_per_graph(compiles):
    return [sum("linear" in str(node.target) for node in graph.graph.nodes) for graph in compiles.graphs]


def compile_everything(with_backward):
    compiles = counter("eager" if with_backward else "aot_eager")
    twins = Twins(stack, functools.partial(fully_shard, policy={Residual}))
    if with_backward:
        step = torch.compile(work, backend=compiles)
    else:
        twins.model.compile(backend=compiles)
        step = work
    train_warm(twins, lambda model, rank: (step if model is twins.model else work)(model, rank), compiles)
    assert [count for count in linears_per_graph(compiles) if count] == [2, 2]


@pytest.mark.parametrize("with_backward", [False, True])
def test_a_whole_model_breaks_only_between_blocks(ranks, with_backward):
    ranks(compile_everything, with_backward)


def compile_llama():
    llama, compiles = ARCHITECTURES["llama"], counter("eager")
    twins = Twins(lambda: llama.build(use_cache=False), functools.partial(fully_shard, policy="auto"))
    compiled = torch.compile(twins.model, backend=compiles)

    def work(model, rank):
        (compiled if model is twins.model else model)(**llama.batch()).loss.backward()

    train_warm(twins, work, compiles)
    # The block's seven, and the head.
    assert [count for count in linears_per_graph(compiles) if count] == [7, 1]


@pytest.mark.soak
def test_a_compiled_llama_has_one_graph_for_its_blocks(wire):
    wire(compile_llama)


def units_that_autograd_holds(keep):
    compiles, precision = counter(), MixedPrecision(param_dtype=torch.bfloat16)
    model, kept = fully_shard(stack(), policy={Residual}, prefetch=0, mixed_precision=precision), []
    for block in model:
        block.compile(backend=compiles, fullgraph=True)
        if keep:
            block.register_forward_pre_hook(
                torch.compiler.disable(lambda m, _: kept.append(m.inner[1].weight))
            )
    loss = model(torch.randn(3, 6)).sum()
    buckets = [bucket for handle in fully_shard.state(model)._handles for bucket in handle.own]
    held = sum(bucket.is_kept and bucket.full.is_aliased() for bucket in buckets)
    loss.backward()
    return held


def test_compiled_blocks_free_their_weights_after_forward(wire):
    assert wire(units_that_autograd_holds, False) == [0, 0]
    assert wire(units_that_autograd_holds, True) == [DEPTH - 1] * 2


def bounded(param, average):
    average.lerp_(param.grad, 0.1)
    param.copy_(param - 0.1 * average / (average.square() + 1).sqrt())


def normalised(param, average):
    param.sub_(0.1 * average.add_(param.grad) / (average.norm() + 1))


def step_compiled(update, fullgraph):
    compiles = counter()
    compiled = torch.compile(update, backend=compiles, fullgraph=fullgraph)

    class Compiled(torch.optim.SGD):
        @torch.no_grad()
        def step(self):
            for param in self.param_groups[0]["params"]:
                run = compiled if hasattr(param, "full_tensor") else update
                run(param, self.state[param].setdefault("average", torch.zeros_like(param)))

    twins = Twins(lambda: nn.Sequential(linear(), nn.Linear(6, 1)), by_name("0"), Compiled)
    twins.train(backward)
    assert compiles.frame_count > 0


@pytest.mark.transports("collectives")
@pytest.mark.parametrize(("update", "fullgraph"), [(bounded, True), (normalised, False)])
def test_a_step_compiles_as_one_graph_unless_it_needs_the_other_ranks(ranks, update, fullgraph):
    ranks(step_compiled, update, fullgraph)


def compile_torchs_step():
    counter()
    twins = Twins(linear, optimizer=torch.optim.AdamW)
    twins.optimizers[1].step = torch.compile(twins.optimizers[1].step, backend="aot_eager")
    twins.train(backward)


def test_torchs_own_optimizer_compiles(wire):
    wire(compile_torchs_step)


def test_blocks_with_tensor_parallelism_share_one_graph(wire):
    def run():
        compiles = counter()

        def shard(model):
            for block in tensor_parallel(model).blocks:
                block.compile(backend=compiles)

        twins = ParallelTwins(lambda: Stack(3, hidden=8), shard)
        twins.train(steps=1)
        first = compiles.frame_count
        twins.train()
        assert 0 < compiles.frame_count == first <= 2

    wire(run, world=4)


@pytest.mark.transports("collectives")
@on_ranks
def test_compiled_autograd_is_refused():
    allow_the_compilers_warnings()
    model = fully_shard(linear())
    with (
        torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")),
        pytest.raises(ShardingError, match="Compiled autograd"),
    ):
        backward(model)
