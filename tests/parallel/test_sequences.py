"""Attention over a sequence that is split between ranks, with collectives of its own on plain weights."""

import functools

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from support.models import WIDTH, Flow, Stack, backward, by_block, by_name, linear
from support.parallel import AllToAll, batch_of, grid
from support.ranks import on_ranks
from support.spy import runtime_of
from support.uneven import assert_same_gradients, seeded_pair
from torch import nn

from composable_fsdp import RankMismatchError, ShardingError, accumulate, checkpoint_module, fully_shard

pytestmark = pytest.mark.usefixtures("current_device")
LENGTH, HEADS = 4, 2


def all_to_all(rows, group):
    return AllToAll.apply(rows, *[[len(rows) // 2] * 2] * 2, group)


def functional_all_to_all(rows, group):
    return functional.all_to_all_single_autograd(rows.contiguous(), None, None, group) * 1


class Swap(torch.autograd.Function):
    """What a ring of two does."""

    @staticmethod
    def forward(ctx, rows, group):
        ctx.group, peer, received = group, 1 - group.rank(), torch.empty(rows.shape, device="cpu")
        works = [dist.isend(rows.cpu().contiguous(), group=group, group_dst=peer)]
        for work in [*works, dist.irecv(received, group=group, group_src=peer)]:
            work.wait()
        return received.to(rows.device)

    @staticmethod
    def backward(ctx, grad):
        return Swap.apply(grad, ctx.group), None


def round_a_ring(rows, group):
    halves = list(rows.chunk(2))
    halves[1 - group.rank()] = Swap.apply(halves[1 - group.rank()], group)
    return torch.cat(halves)


class Attention(nn.Module):
    """Each rank has half of the tokens, and attends with one head. Only the first token gets `first`."""

    def __init__(self):
        super().__init__()
        self.first, self.mix, self.out, self.exchange, self.has_start = (
            linear(),
            linear(),
            linear(),
            None,
            True,
        )

    def forward(self, x):
        x = torch.cat([self.first(x[:1]), x[1:]]) if self.has_start else x
        heads = x.unflatten(1, (HEADS, -1)).transpose(0, 1)
        if self.exchange:
            heads = self.exchange(heads.flatten(0, 1))[None]
        heads = (heads @ heads.mT).softmax(-1) @ heads
        if self.exchange:
            heads = self.exchange(heads[0]).unflatten(0, (HEADS, -1))
        return self.out(self.mix(heads.transpose(0, 1).flatten(1)).tanh())


def attentions():
    return nn.Sequential(linear(), Attention(), Attention(), linear())


def split_sequences(model, exchange, group):
    for layer in model[1:3]:
        layer.exchange, layer.has_start = functools.partial(exchange, group=group), group.rank() == 0


def summed(model):
    return lambda rows: (model(rows).square().sum(), len(rows))


def assert_exact(plain, model, counts, step, *, is_split=True):
    sequences = [[batch_of(10 * at + i, step, LENGTH) for i in range(n)] for at, n in enumerate(counts)]
    plain.zero_grad()
    (sum(summed(plain)(rows)[0] for own in sequences for rows in own) / sum(counts) / LENGTH).backward()
    pair, half = divmod(dist.get_rank(), 2)
    mine = [rows.chunk(2)[half] for rows in sequences[pair]] if is_split else sequences[pair][half::2]
    accumulate(model, mine, summed(model))
    assert_same_gradients(plain, model)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("recomputes", [False, True])
@pytest.mark.parametrize("exchange", [all_to_all, functional_all_to_all, round_a_ring])
@on_ranks
def test_ranks_may_use_different_weights_around_the_models_own_collectives(exchange, recomputes):
    plain, model = seeded_pair(lambda model: fully_shard(model, policy={Attention}), attentions)
    if recomputes:
        checkpoint_module(model, policy={Attention})
    split_sequences(model, exchange, dist.group.WORLD)
    for step in range(4):
        assert_exact(plain, model, [1], step)


@on_ranks
def test_sequences_may_begin_to_be_split_in_a_settled_run():
    plain, model = seeded_pair(lambda model: fully_shard(model, policy={Attention}), attentions)
    for step in range(5):
        assert_exact(plain, model, [2], step, is_split=False)
    split_sequences(model, all_to_all, dist.group.WORLD)
    for step in range(2):
        assert_exact(plain, model, [1], step)


@on_ranks
def test_the_blocks_need_no_root():
    def shard(model):
        return nn.Sequential(*map(fully_shard, model))

    plain, model = seeded_pair(shard, attentions)
    split_sequences(model, all_to_all, dist.group.WORLD)
    for step in range(2):
        assert_exact(plain, model, [1], step)


@on_ranks
def test_a_rank_whose_tokens_have_no_labels_may_skip_the_head():
    def build():
        return nn.ModuleDict({"body": attentions(), "head": linear(bias=False)})

    def shard(model):
        fully_shard(model.body, policy={Attention}), fully_shard(model.head)
        return model

    def loss(model, hidden):
        return sum((row @ model.head.weight).square().sum() for row in hidden)

    (plain, model), rows = seeded_pair(shard, build), batch_of(0, 0, LENGTH)
    split_sequences(model.body, all_to_all, dist.group.WORLD)
    (loss(plain, plain.body(rows)[:2]) / 2).backward()
    hidden = model.body(rows.chunk(2)[dist.get_rank()])
    (hidden.sum() * 0 if dist.get_rank() else loss(model, hidden)).backward()
    assert_same_gradients(plain, model)


@pytest.mark.parametrize("uses_weights", [True, False])
@on_ranks
def test_a_collective_in_forward_leaves_shared_outputs_as_they_are(uses_weights):
    def block(self, state):
        dist.all_reduce(torch.ones(1))
        self.kept = state["x"] = self.layer(state["x"]) if uses_weights else state["x"] * 2
        return state

    def flow(self, x):
        state = {"x": self.stem(x)}
        self.block(state)["x"].relu_() if uses_weights else self.block(state).update(x=state["x"].relu())
        return state["x"] + self.block.kept

    def build():
        return Flow(flow, stem=linear(), block=Flow(block, layer=linear()))

    plain, model = seeded_pair(by_name("block"), build)
    for each in (plain, model):
        each(batch_of(0)).square().sum().backward()
    assert_same_gradients(plain, model)


@on_ranks(world=4)
def test_pairs_of_ranks_may_have_different_numbers_of_sequences_but_a_pair_may_not():
    plain, model = seeded_pair(lambda model: fully_shard(model, policy={Attention}), attentions)
    split_sequences(model, all_to_all, grid(dp=2, tp=2)["tp"].get_group())
    for step, counts in enumerate([(2, 0), (1, 3), (0, 1)]):
        assert_exact(plain, model, counts, step)
    with pytest.raises(ShardingError, match="must give accumulate equally many batches") as caught:
        accumulate(model, [torch.ones(2, WIDTH)] * (1 + (dist.get_rank() == 3)), summed(model))
    assert isinstance(caught.value, RankMismatchError) == (dist.get_rank() < 2)


@on_ranks
def test_a_collective_between_forwards_changes_nothing():
    model = by_block()(Stack())
    for _ in range(2):
        backward(model)
        dist.all_reduce(torch.ones(1))
    buckets = [route.bucket() for route in runtime_of(model).executor.routes.values()]
    assert not any(
        bucket and bucket.names[0].startswith("blocks") and bucket.handle().is_fixed for bucket in buckets
    )
