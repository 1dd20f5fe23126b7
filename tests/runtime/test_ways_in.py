"""However a program reaches a weight, it gets the right one and the right gradient."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from support.device import is_simulated
from support.models import WIDTH, Block, Flow, Stack, backward, batch, by_block, by_name, linear, loss_of
from support.ranks import on_ranks
from torch import nn
from torch.nn.utils import parametrizations, prune

from composable_fsdp import RankMismatchError, ShardingStrategy, fully_shard, replicate
from composable_fsdp.testing import Twins

READS = {
    "linear": lambda m, x: F.linear(x, m.b.weight, m.b.bias),
    "transposed": lambda m, x: x @ m.b.weight.T,
    "rows": lambda m, x: x * m.b.weight[1] + m.b.weight[2:4].sum(0),
    "elementwise": lambda m, x: x @ (m.b.weight * 2).exp() + m.b.bias.square(),
    "norm": lambda m, x: x * m.b.weight.norm(),
    "lookup": lambda m, x: F.embedding(x.argmax(-1), m.b.weight),
    "detached": lambda m, x: x @ m.b.weight.detach().square() + m.b.bias.data,
    "concatenated": lambda m, x: x @ torch.cat([m.a.weight, m.b.weight]).view(2, WIDTH, WIDTH).sum(0),
    "like": lambda m, x: x + torch.ones_like(m.b.bias) + m.b.bias.new_ones(WIDTH),
    "layer_norm": lambda m, x: F.layer_norm(x, [WIDTH], m.a.bias, m.b.bias),
    "past the hooks": lambda m, x: m.b.forward(x),
}


@on_ranks
def test_a_parent_reads_a_childs_weight():
    for read in READS.values():
        twins = Twins(
            lambda r=read: Flow(lambda m, x: r(m, m.a(x)), a=linear(), b=linear()), by_name("a", "b")
        )
        twins.train(backward, steps=2)


@on_ranks
def test_the_training_loop_reads_a_weight():
    for read in READS.values():
        twins = Twins(lambda: Flow(lambda m, x: m.a(x), a=linear(), b=linear()), by_name("a"))
        twins.train(lambda model, rank, read=read: loss_of(read(model, model(batch()))).backward(), steps=2)


@pytest.mark.transports("collectives")
@on_ranks(world=3)
def test_a_penalty_on_all_weights():
    def work(model, rank):
        penalty = sum(p.square().sum() for p in model.parameters()) + model.stem.weight.abs().max()
        (loss_of(model(batch())) + 0.1 * penalty).backward()

    Twins(Stack, by_block()).train(work, steps=5)


@on_ranks
def test_only_one_rank_reads_a_weight():
    def work(model, rank):
        output = model(batch())
        loss_of(output @ model.blocks[1].up.weight.t() if rank else output).backward()

    Twins(Stack, by_block()).train(work, steps=5)


@on_ranks
def test_a_method_other_than_forward_trains_and_evaluates():
    class Model(Stack):
        def encode(self, x):
            return self.blocks[0].up(self.blocks[1](self.stem(x))) @ self.blocks[2].up.weight

    twins = Twins(Model, by_block())
    twins.train(lambda model, rank: loss_of(model.encode(batch())).backward())
    for mode in (torch.no_grad, torch.inference_mode):
        torch.testing.assert_close(*twins.run(mode()(lambda model, rank: model.encode(batch()))))


@on_ranks
def test_a_unit_is_called_twice_alone_and_recursively():
    def recursive(m, x, depth=2):
        return m(m.inner(x), depth - 1) if depth else x

    def build():
        return Flow(
            lambda m, x: m.a(m.b(m.a(m.c(x)))), a=Block(), b=Block(), c=Flow(recursive, inner=linear())
        )

    def work(model, rank):
        backward(model)
        backward(model.b)

    Twins(build, by_name("a", "b", "c")).train(work, steps=5)


@pytest.mark.parametrize("units", [("a.shared", "a", "b"), ("a", "b"), ("b",)])
@on_ranks
def test_a_module_has_two_parents(units):
    def build():
        shared = Block()
        a, b = (Flow(lambda m, x: m.shared(m.own(x)), own=linear(), shared=shared) for _ in range(2))
        return Flow(lambda m, x: m.b(m.a(x)), a=a, b=b)

    Twins(build, by_name(*units)).train(backward)


def _old_weight_norm(module):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        return nn.utils.weight_norm(module)


DERIVED = {
    "weight_norm": lambda: parametrizations.weight_norm(linear()),
    "old weight_norm": lambda: _old_weight_norm(linear()),
    "spectral_norm": lambda: parametrizations.spectral_norm(linear()),
    "old spectral_norm": lambda: nn.utils.spectral_norm(linear()),
    "orthogonal": lambda: parametrizations.orthogonal(linear()),
    "pruned": lambda: prune.l1_unstructured(linear(), "weight", 0.5),
    "lstm": lambda: Flow(lambda m, x: m.rnn(x)[0], rnn=nn.LSTM(WIDTH, WIDTH, 2)),
    "attention": lambda: Flow(lambda m, x: m.mha(x, x, x)[0], mha=nn.MultiheadAttention(WIDTH, 2)),
    "encoder": lambda: nn.TransformerEncoderLayer(WIDTH, 2, 8),
    "list": lambda: Flow(
        lambda m, x: x @ m.ws[0] @ m.ws[1],
        ws=nn.ParameterList([torch.eye(WIDTH)] * 1 + [torch.randn(WIDTH, WIDTH)]),
    ),
    "sparse gradient": lambda: Flow(
        lambda m, x: m.table(x.argmax(-1)), table=nn.Embedding(WIDTH, WIDTH, sparse=True)
    ),
}


@pytest.mark.parametrize("policy", [None, lambda module: True], ids=["one unit", "every module"])
@on_ranks
def test_modules_that_derive_or_cache_their_weights(policy):
    for name, make in DERIVED.items():
        if name == "sparse gradient" and is_simulated():  # It has no sparse tensors.
            continue
        twins = Twins(
            lambda make=make: nn.Sequential(make(), linear()), lambda m: fully_shard(m, policy=policy)
        )
        twins.train(backward, steps=2)


@pytest.mark.parametrize("shard", [by_block(), replicate], ids=["sharded", "replicated"])
@on_ranks
def test_a_parametrization_is_added_after_sharding(shard):
    class Doubled(nn.Module):
        def forward(self, weight):
            return 2 * weight

    twins = Twins(Stack, shard)
    for model in twins:
        nn.utils.parametrize.register_parametrization(model.blocks[0].up, "weight", Doubled())
    twins.train(backward)


@pytest.mark.parametrize("strategy", list(ShardingStrategy))
@on_ranks
def test_cached_aliases_follow_their_weight(strategy):
    class Caching(nn.Linear):
        def __init__(self):
            super().__init__(WIDTH, WIDTH)
            self.made_early, self.listed, self.kept = self.weight.t(), [self.bias], None

        def forward(self, x):
            if self.kept is None:
                self.kept = self.weight.detach()[0]
            return x @ self.made_early + self.listed[0] + self.kept.clone()

    twins = Twins(lambda: nn.Sequential(Caching(), linear()), by_name("0", "1", strategy=strategy))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        twins.train(backward, steps=5)
    told = [str(warning.message).partition(". So")[0] for warning in caught]
    costs = strategy is not ShardingStrategy.NO_SHARD
    assert told == ["A tensor or an autograd graph still refers to a gathered weight of 0"] * costs


@on_ranks
def test_a_holder_that_python_cannot_see_is_told_too():
    def flow(m, x):
        graphs.append((x.requires_grad_() * m.a.bias).sum())
        return m.a(x)

    graphs, model = (
        [],
        by_name(strategy=ShardingStrategy.SHARD_GRAD_OP)(Flow(flow, a=nn.Linear(WIDTH, WIDTH))),
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with pytest.warns(UserWarning, match=r"still refers to a gathered weight of Flow\.") as caught:
        for _ in range(5):
            backward(model)
            optimizer.step()
    assert len(caught) == 1


@on_ranks
def test_functional_call_and_vmap():
    def work(model, rank):
        x = batch()
        swapped = torch.func.functional_call(model, {"blocks.0.up.bias": model.blocks[1].up.bias * 2}, x)
        per_row = torch.func.vmap(torch.func.grad(lambda row: model(row).sum()))(x)
        (loss_of(swapped) + loss_of(per_row)).backward()

    Twins(Stack, by_block()).train(work)


EDITS = {
    "data.clamp_": lambda m: m.weight.data.clamp_(-0.2, 0.2),
    "no_grad": lambda m: torch.no_grad()(lambda: m.weight[0].zero_())(),
    "data =": lambda m: setattr(m.weight, "data", m.weight.data.tril()),
}


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize(
    "options", [{}, {"strategy": ShardingStrategy.NO_SHARD}, {"cpu_offload": True}], ids=str
)
@on_ranks
def test_a_forward_edits_its_own_weight(edit, options):
    class Editing(nn.Linear):
        def forward(self, x):
            EDITS[edit](self)
            return super().forward(x)

    def build():
        return nn.Sequential(linear(), Editing(WIDTH, WIDTH), linear())

    Twins(build, by_name("1", "2", **options)).train(backward, steps=5)


@on_ranks(world=3)
def test_an_embedding_renormalises_the_rows_that_each_rank_looks_up():
    def build():
        return nn.Sequential(nn.Embedding(11, WIDTH, max_norm=1.0), linear())

    Twins(build, by_name("0", "1")).train(
        lambda m, rank: loss_of(m(torch.randint(11, (4,)))).backward(), steps=5
    )


@pytest.mark.parametrize("shard", [fully_shard, replicate])
@on_ranks
def test_ranks_that_write_different_values_in_forward_are_refused(shard):
    def flow(m, x):
        with torch.no_grad():
            m.inner.bias.copy_(x[0])
        return m.inner(x)

    model = shard(Flow(flow, inner=linear()))
    torch.manual_seed(torch.distributed.get_rank())
    with pytest.raises(RankMismatchError, match=r"different values to inner\.bias"):
        backward(model)


@on_ranks
def test_inference_mode_is_left_as_it_was_found():
    model = by_block()(Stack())
    with torch.inference_mode():
        model(batch())
        model.stem.weight.full_tensor()
        assert torch.is_inference_mode_enabled() and not torch.is_grad_enabled()
