"""`accumulate`: the exact mean from any numbers of batches."""

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from support.device import here, host_waits
from support.hosts import hosts_of, needing_nothing
from support.models import Block, Flow, Stack, by_block, linear
from support.ranks import on_accelerators, on_ranks, on_wire, square_mesh
from support.spy import runtime_of
from support.uneven import (
    assert_exact_step,
    assert_exact_steps,
    assert_same_gradients,
    batches_for,
    plain_step,
    rows_of,
    seeded_pair,
    summed_loss,
)
from torch import nn
from torch.utils.checkpoint import checkpoint

from composable_fsdp import (
    MixedPrecision,
    RankMismatchError,
    ShardingError,
    ShardingStrategy,
    accumulate,
    checkpoint_module,
    clip_grad_norm_,
    fully_shard,
    join,
    no_sync,
    replicate,
)
from composable_fsdp._runtime.buckets.bucket import stored_gradient
from composable_fsdp._tensor.unreduced import Unreduced
from composable_fsdp.testing import whole

SIZES = [[2, 5, 1], [3], []]
WAYS = {
    "sharded": by_block(),
    "zero-2": by_block(strategy=ShardingStrategy.SHARD_GRAD_OP),
    "replicated": replicate,
    "summed": by_block(reduce_op="sum"),
    "divided": by_block(gradient_divisor=7),
    "offloaded": lambda model: by_block(cpu_offload=True, device_id=here())(model),
    "recomputed": lambda model: by_block()(checkpoint_module(model, policy={Block})),
    "cached": by_block(weight_cache="1MiB"),
    "half replicated": lambda model: (replicate(model.blocks[1]), fully_shard(model))[1],
}


@pytest.mark.parametrize("way", WAYS)
@on_ranks(world=3)
def test_ranks_with_three_one_and_no_batches_get_the_gradient_of_one_process(way):
    assert_exact_steps(*seeded_pair(WAYS[way]), SIZES)


@on_ranks(world=3)
def test_a_settled_order_serves_steps_with_other_numbers_of_batches():
    plain, model = seeded_pair(by_block())
    for step, sizes in enumerate([[[2, 2]] * 3] * 4 + [SIZES, [[], [], [1]], [[2, 2]] * 3]):
        assert_exact_step(plain, model, sizes, step)


@on_ranks
def test_in_bfloat16():
    precision = MixedPrecision(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    plain, model = seeded_pair(by_block(mixed_precision=precision))
    assert_exact_steps(plain, model, [[2, 5], []], tolerances={"atol": 0.05, "rtol": 0.05})


@pytest.mark.cpu_only("The mesh is on the CPU.")
@on_ranks(world=4)
def test_with_hybrid_sharding():
    assert_exact_steps(*seeded_pair(by_block(mesh=square_mesh())), [[2, 1], [], [4], [1, 1, 1]])


@pytest.mark.transports("collectives")
@pytest.mark.parametrize("per_host", [4, 2])
@on_wire(world=4)
def test_a_budget_reduces_once_whatever_the_number_of_batches(per_host):
    with needing_nothing(), hosts_of(per_host):
        plain, model = seeded_pair(by_block(memory="1GiB"))
        assert_exact_steps(plain, model, [[2, 1, 1], [], [4], [1]], steps=4)
        held, ends = runtime_of(model).executor.held_back, []

        def loss_fn(rows):
            ends.append(bool(held.overdue))
            return summed_loss(model)(rows)

        assert_exact_step(plain, model, [[1] * 5] * 4, loss_fn=loss_fn)
        assert ends == [False, True, True, True, True]


def drawn_split(cuts, owners):
    rows, (plain, model) = rows_of(0, 12), seeded_pair(by_block())
    pieces = rows.tensor_split(sorted(cuts))
    mine = [piece for piece, owner in zip(pieces, owners, strict=False) if owner == dist.get_rank()]
    loss = accumulate(model, mine, summed_loss(model))
    torch.testing.assert_close(loss, plain_step(plain, [[rows]]))
    assert_same_gradients(plain, model)


@pytest.mark.transports("collectives")
@pytest.mark.parametrize("world", [1, 2, 3, 4])
@given(data=st.data())
def test_any_split_of_the_same_rows_gives_the_same_gradients(ranks, world, data):
    cuts = data.draw(st.lists(st.integers(0, 12), max_size=5))
    owners = data.draw(st.lists(st.integers(0, world - 1), min_size=6, max_size=6))
    ranks(drawn_split, cuts, owners, world=world)


@on_ranks
def test_no_rank_holds_whole_gradients_of_a_sharded_model():
    plain, model = seeded_pair(by_block())

    def loss_fn(rows):
        assert not any(isinstance(stored_gradient(param), Unreduced) for param in model.parameters())
        return summed_loss(model)(rows)

    assert_exact_step(plain, model, [[2, 2, 2], [1]], loss_fn=loss_fn)


@on_ranks
def test_earlier_gradients_are_dropped_and_an_unused_weight_gets_none():
    def build():
        return Flow(lambda self, x: self.used(x), used=Block(), unused=Block())

    plain, model = seeded_pair(by_block(), build)
    with no_sync(model):
        model.unused(rows_of(0, 2)).sum().backward()
    assert_exact_step(plain, model, [[2], [1, 3]])
    assert model.unused.up.weight.grad is None


@pytest.mark.parametrize("shard", [by_block(), replicate])
@on_ranks
def test_with_no_count_at_all_the_mean_and_the_gradients_are_zero(shard):
    model = shard(Stack())
    losses = [
        (summed_loss(model), []),
        (summed_loss(model), [rows_of(0, 0)] * dist.get_rank()),
        (lambda rows: (model(rows).sum(), torch.tensor(0)), [rows_of(0, 2)]),
        (lambda rows: (torch.zeros(()), 0), [None]),
    ]
    for loss_fn, batches in losses:
        accumulate(model, [rows_of(0, 2)], summed_loss(model))
        assert accumulate(model, batches, loss_fn) == 0
        assert not any(whole(param.grad).any() for param in model.parameters())


@pytest.mark.parametrize("shard", [by_block(), replicate])
@on_ranks
def test_a_last_batch_with_nothing_to_learn_may_skip_the_model(shard):
    plain, model = seeded_pair(shard)

    def loss_fn(rows):
        return summed_loss(model)(rows) if len(rows) else (torch.zeros(()), 0)

    assert_exact_step(plain, model, [[2, 0], [1, 3]], loss_fn=loss_fn)


@on_ranks
def test_an_ignored_parameter_gets_its_own_ranks_part_of_the_mean():
    plain, model = seeded_pair(lambda model: by_block(ignored_modules=[model.head])(model))
    everyone = batches_for([[2], [1, 3]])
    accumulate(model, everyone[dist.get_rank()], summed_loss(model))
    (summed_loss(plain)(torch.cat(everyone[dist.get_rank()]))[0] / 6).backward()
    torch.testing.assert_close(model.head.weight.grad, plain.head.weight.grad)


@on_ranks
def test_a_scaler_steps_and_skips_on_a_rank_that_has_never_had_a_batch():
    plain, model = seeded_pair(by_block())
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.1) for each in (plain, model)]
    scaler = torch.amp.GradScaler(here().type, init_scale=8)
    for step, factor in enumerate([1, float("inf"), 1]):
        everyone = batches_for([[2, 3], []], step)

        def loss_fn(rows, factor=factor):
            return scaler.scale(factor * summed_loss(model)(rows)[0]), len(rows)

        accumulate(model, everyone[dist.get_rank()], loss_fn)
        scaler.unscale_(optimizers[1])
        clip_grad_norm_(model, 0.5)
        scaler.step(optimizers[1])
        scaler.update()
        if factor == 1:
            plain_step(plain, everyone)
            nn.utils.clip_grad_norm_(plain.parameters(), 0.5)
            optimizers[0].step()
    assert scaler.get_scale() == 4
    torch.testing.assert_close(list(map(whole, model.parameters())), list(plain.parameters()))


@on_ranks
def test_a_frozen_teacher_may_run_in_the_loss():
    (plain, model), (_, teacher) = seeded_pair(by_block()), seeded_pair(by_block())

    def loss_fn(rows):
        with torch.no_grad():
            teacher(rows)
        return summed_loss(model)(rows)

    assert_exact_steps(plain, model, [[2, 1], []], loss_fn=loss_fn)


@on_accelerators
def test_the_host_never_waits_for_the_device_also_with_counts_on_it():
    model, batches = by_block()(Stack()), [rows_of(0, 2)] * (1 + dist.get_rank())

    def step():
        accumulate(model, batches, lambda rows: (model(rows).sum(), (rows > 0).sum()), split=list)

    model.register_buffer("steps", torch.zeros(()))
    for _ in range(4):
        step()
    assert host_waits(step) == 0


@pytest.mark.parametrize("where", ["loss_fn", "batches", "backward"])
@on_ranks
def test_an_error_on_one_rank_is_named_on_the_other_and_the_next_step_is_right(where):
    plain, model = seeded_pair(by_block())

    def fail(at):
        if at == where and dist.get_rank() == 1:
            raise KeyError("labels")

    def batches():
        yield rows_of(0, 2)
        fail("batches")

    def loss_fn(rows):
        rows = rows.clone().requires_grad_()
        rows.register_hook(lambda _: fail("backward"))
        result = summed_loss(model)(rows)
        fail("loss_fn")
        return result

    with pytest.raises(KeyError if dist.get_rank() else RankMismatchError, match="labels") as caught:
        accumulate(model, batches(), loss_fn)
    assert dist.get_rank() or "rank 1: going on after KeyError" in str(caught.value)
    assert_exact_step(plain, model, [[2], [1, 3]])


@on_ranks
def test_a_trained_module_outside_the_model_is_refused_and_works_in_a_list():
    model, head = by_block()(Stack()), fully_shard(linear(bias=False))

    def loss_fn(rows):
        return head(model(rows)).sum(), len(rows)

    def hidden(rows):
        return checkpoint(head, model(rows), use_reentrant=True).sum(), len(rows)

    temperature = nn.Parameter(torch.ones(1))
    strangers = [
        ("weight", loss_fn),
        ("weight", hidden),
        (r"a parameter of shape \(1,\)", lambda rows: (model(rows).sum() * temperature, 1)),
    ]
    for name, function in strangers:
        with pytest.raises(ShardingError, match=f"also trains {name}.*ModuleList"):
            accumulate(model, [rows_of(0, 2)] * dist.get_rank(), function)
    accumulate(nn.ModuleList([model, head]), [rows_of(0, 2)] * dist.get_rank(), loss_fn)
    torch.testing.assert_close(whole(head.weight.grad)[0], model(rows_of(0, 2)).mean(0).detach())


@on_ranks
def test_wrong_calls_are_refused_by_name():
    model, batches = by_block()(Stack()), [rows_of(0, 2)]
    loss_fn = summed_loss(model)
    calls = {
        "takes the model": (loss_fn, batches, loss_fn),
        "sharded or replicated": (Stack(), batches, loss_fn),
        "batches must be an iterable": (model, 3, loss_fn),
        "loss_fn must be a function": (model, batches, None),
        "sum of the losses and their count, not a Tensor": (model, batches, lambda x: model(x).sum()),
        r"one element, not one of shape \(2, 6\)": (model, batches, lambda x: (model(x), 2)),
        "at least 0, not -1": (model, batches, lambda x: (model(x).sum(), -1)),
    }
    for message, args in calls.items():
        with pytest.raises(ShardingError, match=message):
            accumulate(*args)
    for message, context in {
        "no_grad": torch.no_grad(),
        "no_sync": no_sync(model),
        "join": join(model),
    }.items():
        with context, pytest.raises(ShardingError, match=message):
            accumulate(model, batches, loss_fn)
    model.head.bias.register_post_accumulate_grad_hook(print)
    with pytest.raises(ShardingError, match=r"post-accumulate hook of head\.bias"):
        accumulate(model, batches, loss_fn)
