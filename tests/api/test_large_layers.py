"""`policy="auto"` takes large embeddings and heads out of the root, and the root may still use them."""

import copy
import gc
import warnings
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from support.models import WIDTH, Block, Flow, loss_of
from support.ranks import on_ranks, on_wire
from support.spy import spy
from torch import nn
from torch.func import functional_call
from torch.utils.checkpoint import checkpoint

from composable_fsdp import MixedPrecision, ShardingError, checkpoint_module, fully_shard
from composable_fsdp._api import policy
from composable_fsdp._runtime.units.lookup import units_in
from composable_fsdp.testing import Twins

WORDS = 50


def all_large():
    return mock.patch.object(policy, "LARGE_LAYER", WORDS * WIDTH)


def decoder(finish=lambda model, x: model.head(x), *, tied=False):
    def flow(model, tokens):
        return finish(model, model.norm(model.blocks(model.table(tokens))))

    blocks, head = nn.Sequential(Block(), Block()), nn.Linear(WIDTH, WORDS)
    model = Flow(flow, table=nn.Embedding(WORDS, WIDTH), blocks=blocks, norm=nn.LayerNorm(WIDTH), head=head)
    if tied:
        model.head.weight = model.table.weight
    return model


def auto(model, **options):
    with all_large():
        return fully_shard(model, policy="auto", **options)


def work(model, rank=0):
    loss_of(model(torch.randint(WORDS, (4,)))).backward()


def names(model):
    return [unit.name for unit in units_in(model)][1:]


def test_large_layers_are_units_unless_they_are_tied_or_ignored_and_are_not_recomputed():
    assert names(auto(decoder())) == ["table", "blocks.0", "blocks.1", "head"]
    assert (
        names(auto(decoder(tied=True)))
        == names(fully_shard(decoder(), policy="auto"))
        == ["blocks.0", "blocks.1"]
    )
    model = decoder()
    assert names(auto(model, ignored_modules=[model.head])) == ["table", "blocks.0", "blocks.1"]
    with all_large():
        assert "forward" not in vars(checkpoint_module(decoder(), policy="auto").head)


def test_a_refused_call_leaves_the_layers_as_they_were():
    model = decoder()
    model.norm = nn.LazyLinear(WIDTH)
    with pytest.raises(ShardingError):
        auto(model)
    assert type(model.head._parameters) is dict


class Fused(torch.autograd.Function):
    """As a fused loss does, it needs the weight's memory, and makes the gradient itself."""

    @staticmethod
    def forward(ctx, x, weight):
        assert weight.data_ptr()
        ctx.save_for_backward(x, weight)
        return x @ weight.t()

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad @ weight, torch.zeros_like(weight).addmm_(grad.t(), x)


def after_inference(model, x):
    with torch.inference_mode():
        model.head.weight.argmax()
    return F.linear(x, model.head.weight)


USES = {
    "after a look in inference mode": after_inference,
    "replaced": lambda model, x: functional_call(model.head, {"weight": 2 * model.head.weight}, x),
    "called": lambda model, x: model.head(x),
    "fused": lambda model, x: Fused.apply(x, model.head.weight),
    "in chunks": lambda model, x: torch.cat([F.linear(part, model.head.weight) for part in x.chunk(4)]),
    "read, then called": lambda model, x: model.head(x + model.head.weight[0]) + x @ model.table.weight.T,
    "recomputed": lambda model, x: checkpoint(
        lambda x: (x @ model.head.weight.T).tanh(), x, use_reentrant=False
    ),
    "all": lambda model, x: model.head(x) * sum(param.square().mean() for param in model.table.parameters()),
}


@on_ranks
def test_the_root_may_use_their_weights_in_any_way():
    for finish in USES.values():
        twins = Twins(lambda finish=finish: decoder(finish), auto)
        twins.train(work, 2)
        assert type(twins.model.head.weight) is type(twins.model.norm.weight)


@on_wire
def test_a_root_without_weights_may_use_a_head_that_was_tied_after_sharding():
    def build():
        model = decoder(USES["fused"])
        model.norm = nn.Identity()
        return model

    twins = Twins(build, auto)
    for model in twins:
        model.head.weight = model.table.weight
    twins.train(work)


@on_wire
def test_a_head_that_is_read_in_chunks_is_gathered_once_also_in_a_copy():
    model = copy.deepcopy(auto(decoder(USES["in chunks"])))
    for _ in range(4):
        with spy(model) as sent:
            work(model)
    assert sent.units("gather").count("head") == sent.units("reduce").count("head") == 1
    assert not sent.count("read")


@on_wire
def test_the_root_sees_them_in_the_dtype_that_computes():
    seen = []

    def finish(model, x):
        seen.extend([next(model.parameters()).dtype, model.head.weight.dtype])
        return model.head(x)

    model = decoder(finish)
    model.blocks.register_forward_pre_hook(lambda _, args: seen.append(args[0].dtype))
    model.norm.register_forward_pre_hook(lambda _, args: args[0].bfloat16())
    precision = MixedPrecision(torch.bfloat16, output_dtype=torch.float32, cast_forward_inputs=True)
    work(auto(model, mixed_precision=precision))
    assert seen == [torch.bfloat16] * 3 and model.head.weight.dtype == torch.float32


@pytest.mark.slow
@pytest.mark.transports("collectives")
@on_wire
def test_a_compiled_root_may_use_them_too():
    warnings.filterwarnings("ignore", "The .grad attribute of a Tensor that is not a leaf")  # the compiler's

    def shard(model):
        auto(model).compile(backend="aot_eager")

    def work_and_collect(model, rank):
        work(model)
        gc.collect()  # The compiler leaves cycles that hold what it has looked at.

    Twins(lambda: decoder(USES["read, then called"]), shard).train(work_and_collect)
