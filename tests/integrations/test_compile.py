"""`torch.compile` of each block and of the whole model."""

import functools

import pytest
import torch
from integrations.architectures import ARCHITECTURES
from integrations.launch import allow_the_compilers_warnings
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

from composable_fsdp import MixedPrecision, checkpoint_module, clip_grad_norm_, fully_shard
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
    slabs = [slab for handle in fully_shard.state(model)._handles for slab in handle.own]
    held = sum(any(whole.is_aliased() for whole in slab.aliased) for slab in slabs)
    loss.backward()
    return held


def test_compiled_blocks_free_their_weights_after_forward(wire):
    assert wire(units_that_autograd_holds, False) == [0, 0]
    assert wire(units_that_autograd_holds, True) == [DEPTH - 1] * 2
