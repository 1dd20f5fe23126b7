"""A weight that is used outside its unit, many times over, is gathered once and reduced once."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support.device import here
from support.models import WIDTH, Block, Flow, Stack, batch, by_block, by_name, linear
from support.ranks import on_ranks, on_wire
from support.spy import runtime_of, spy
from torch import nn
from torch.utils.checkpoint import checkpoint

from composable_fsdp import MixedPrecision, no_sync
from composable_fsdp.testing import Twins, whole

VOCABULARY = 11


def by_hand(hidden, weight, labels):
    pairs = zip(hidden.chunk(4), labels.chunk(4), strict=True)
    return sum(F.cross_entropy((rows @ weight.T).float(), some, reduction="sum") for rows, some in pairs)


def recomputed(hidden, weight, labels):
    def loss(rows, some):
        return F.cross_entropy(F.linear(rows, weight).float(), some, reduction="sum")

    pairs = zip(hidden.chunk(4), labels.chunk(4), strict=True)
    return sum(checkpoint(loss, *pair, use_reentrant=False) for pair in pairs)


def by_vocabulary(hidden, weight, labels):
    logits = torch.cat([hidden @ some.T for some in weight.split(4)], dim=1)
    return F.cross_entropy(logits.float(), labels, reduction="sum")


def torchs(hidden, weight, labels):
    options = nn.LinearCrossEntropyOptions(batch_chunk_size=2, chunking_method=None)
    return F.linear_cross_entropy(hidden, weight, labels, reduction="sum", options=options)


LOSSES = [
    by_hand,
    recomputed,
    by_vocabulary,
    pytest.param(
        torchs, marks=pytest.mark.skipif(not hasattr(F, "linear_cross_entropy"), reason="torch < 2.13")
    ),
]


class Decoder(nn.Module):
    def __init__(self, loss, *, tied):
        super().__init__()
        self.embedding, self.block, self.loss = nn.Embedding(VOCABULARY, WIDTH), Block(), loss
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        if tied:
            self.head.weight = self.embedding.weight

    def forward(self, tokens, *, inside):
        hidden = self.block(self.embedding(tokens))
        return self.loss(hidden, self.head.weight, tokens) if inside else hidden


def train(model, inside):
    tokens = torch.randint(VOCABULARY, (8,))
    output = model(tokens, inside=inside)
    ((output if inside else model.loss(output, model.head.weight, tokens)) / 8).backward()


@pytest.mark.parametrize("tied", [False, True], ids=["own", "tied"])
@pytest.mark.parametrize("loss", LOSSES)
@on_wire
def test_the_head_is_gathered_once_and_reduced_once(loss, tied):
    for inside in (True, False):
        twins = Twins(lambda: Decoder(loss, tied=tied), by_name("embedding", "block", *["head"] * (not tied)))
        twins.train(lambda model, rank, inside=inside: train(model, inside))
        with spy(twins.model) as sent:
            train(twins.model, inside)
        owner = "embedding" if tied else "head"
        assert sent.count("read") <= 1 and sent.units("reduce").count(owner) == 1
        assert sent.count("read") + sent.units("gather").count("Decoder" if tied else "head") <= 1


@on_wire
def test_it_travels_in_the_dtype_that_it_is_used_in():
    precision = MixedPrecision(param_dtype=torch.bfloat16)
    model = by_name("embedding", "block", "head", mixed_precision=precision)(Decoder(by_hand, tied=False))
    hidden, want = model(torch.arange(8), inside=False), whole(model.head.weight).to(here())
    sizes = []
    for dtype in (torch.bfloat16, torch.float32):
        with runtime_of(model).comm.counting() as traffic:
            found = [F.linear(hidden.to(dtype), model.head.weight) for _ in range(2)]
            sizes.append(traffic.sent)
        torch.testing.assert_close(found[1], F.linear(hidden.to(dtype), want.to(dtype)))
    assert 0 < 2 * sizes[0] == sizes[1]


@on_wire
def test_a_unit_that_is_still_gathered_is_not_read_again():
    model = by_block()(Decoder(by_hand, tied=True))
    with spy(model) as sent:
        train(model, inside=False)
    assert sent.count("read") == 0


@on_wire
def test_two_heads_may_take_turns_but_a_penalty_does_not_keep_the_model():
    model = by_name("a", "b", "c", "d")(
        Flow(lambda self, x: self.a(x), **{name: linear() for name in "abcd"})
    )
    hidden, reads = model(batch()), runtime_of(model).residents.reads
    with spy(model) as sent:
        loss = sum((rows @ head.weight).sum() for rows in hidden for head in (model.b, model.c))
    assert sent.units("read") == ["b", "c"]
    loss = loss + (hidden @ model.d.weight).sum()
    assert len(reads.kept) == 2
    loss.backward()
    assert not reads.kept


@on_wire
def test_a_backward_for_each_chunk_reduces_once_under_no_sync():
    def work(model, rank):
        tokens = torch.randint(VOCABULARY, (8,))
        hidden = model(tokens, inside=False)
        detached = hidden.detach().requires_grad_()
        with no_sync(model):
            for rows, labels in zip(detached.chunk(4), tokens.chunk(4), strict=True):
                F.cross_entropy(rows @ model.head.weight.T, labels).backward()
        hidden.backward(detached.grad)

    twins = Twins(lambda: Decoder(None, tied=False), by_name("embedding", "block", "head"))
    twins.train(work)
    with spy(twins.model) as sent:
        work(twins.model, 0)
    assert sent.count("read") == sent.units("reduce").count("head") == 1


WRITES = {
    "in place": lambda weight: weight.mul_(2),
    "through data": lambda weight: weight.data.mul_(2),
    "by assignment": lambda weight: setattr(weight, "data", weight.data * 2),
    "through to_local": lambda weight: weight.to_local().mul_(2),
}


@pytest.mark.parametrize("write", WRITES)
@on_ranks
def test_a_write_between_two_uses_is_seen(write):
    model = by_block()(Stack())
    for weight in (model.blocks[0].up.weight, model.head.weight):  # The root is still gathered.
        hidden = model(batch())
        with torch.no_grad():
            before = F.linear(hidden, weight)
            dist.barrier()  # Ranks that share memory may still be reading.
            WRITES[write](weight)
            dist.barrier()
            torch.testing.assert_close(F.linear(hidden, weight), 2 * before)


@on_wire
def test_a_state_dict_that_one_rank_holds_does_not_make_it_gather_alone():
    model = by_name("embedding", "block", "head")(Decoder(by_hand, tied=False))
    held = model.state_dict() if dist.get_rank() else {}
    with spy(model) as sent:
        loss = model(torch.arange(8), inside=True)
    assert sent.count("read") == 1 and bool(held) == bool(dist.get_rank())
    loss.backward()
