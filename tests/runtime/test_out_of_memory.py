"""One rank runs out of memory: a repeated step under `accumulate`, and a named error anywhere else."""

import contextlib
import itertools
import random
import time
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from support import accelerator
from support.device import here, peak_bytes
from support.hosts import hosts_of, needing_nothing
from support.models import Block, Flow, Stack, backward, batch, by_block, linear
from support.parallel import AllToAll
from support.ranks import on_ranks, on_simulator, on_wire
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

from composable_fsdp import (
    MixedPrecision,
    RankMismatchError,
    ShardingError,
    accumulate,
    checkpoint_module,
    replicate,
)
from composable_fsdp._runtime.buckets.bucket import Bucket
from composable_fsdp._transport import watchdog
from composable_fsdp._transport.storage import Pool


def halves(rows):
    return rows.chunk(2)


def run_out_above(module, rows, when="forward", ranks=(1,)):
    """Returns a list with the number of rows of each call of `module`."""
    calls = []

    def fail(tensor):
        if dist.get_rank() in ranks and len(tensor) > rows:
            raise torch.OutOfMemoryError("Tried to allocate 20 GiB.")

    def hook(_, args, output):
        calls.append(len(output))
        if when == "forward":
            fail(output)
        else:
            output.register_hook(fail)

    module.register_forward_hook(hook)
    return calls


@pytest.mark.parametrize("when", ["forward", "backward"])
@pytest.mark.parametrize("shard", [by_block(), replicate], ids=["sharded", "replicated"])
@on_ranks(world=3)
def test_only_the_batch_that_does_not_fit_is_split_and_again_if_need_be(shard, when):
    plain, model = seeded_pair(shard)
    calls = run_out_above(model.blocks[1].up, 2, when)
    for step in range(4):
        assert_exact_step(plain, model, [[2], [1, 2], []], step)
    calls.clear()
    assert_exact_step(plain, model, [[7], [1, 6, 2], []], split=halves)
    attempts = [1, 6], [1, 3], [1, 2, 1, 3], [1, 2, 1, 2, 1, 2]
    assert calls == [[7] * 4, [*itertools.chain(*attempts)], []][dist.get_rank()]


@on_ranks
def test_ranks_that_both_run_out_at_different_points_both_split():
    plain, model = seeded_pair(lambda model: by_block()(checkpoint_module(model, policy={Block})))
    run_out_above(model.head, 2, "forward", ranks=[0])
    run_out_above(model.stem, 2, "backward", ranks=[1])
    assert_exact_steps(plain, model, [[4], [1, 4]], split=halves)


def endless(rows):
    return rows[:0], rows


@pytest.mark.parametrize(
    ("split", "cause"),
    [
        (None, "given no split"),
        (halves, "no longer divides"),
        (endless, "no longer divides"),
        (lambda rows: rows["input_ids"], "split raised IndexError"),
    ],
)
@on_wire
def test_a_batch_that_can_not_be_made_to_fit_is_an_error_that_names_the_rank(split, cause):
    plain, model = seeded_pair(by_block())
    run_out_above(model.head, 0, ranks=(culprits := [1]))
    with pytest.raises(RankMismatchError, match=f"rank 1 ran out of memory, .*{cause}.* 20 GiB"):
        accumulate(model, [rows_of(0, 2)], summed_loss(model), split=split)
    culprits.clear()
    assert_exact_step(plain, model, [[2], [3]])


@on_wire
def test_a_repeat_gets_the_batches_as_they_were_unless_their_tensors_were_written_to():
    plain, model = seeded_pair(by_block())
    run_out_above(model.head, 2)
    everyone = batches_for([[2], [2, 4]])

    def run(take):
        batches = [{"rows": rows.clone()} for rows in everyone[dist.get_rank()]]
        split = lambda batch: [{"rows": half} for half in halves(batch["rows"])]  # noqa: E731
        accumulate(model, batches, lambda batch: summed_loss(model)(take(batch)), split=split)

    run(lambda batch: batch.pop("rows"))
    plain_step(plain, everyone)
    assert_same_gradients(plain, model)
    with pytest.raises(RankMismatchError, match="written to a batch's tensors on ranks 0, 1"):
        run(lambda batch: batch["rows"].div_(2))


@on_wire
def test_a_loss_that_catches_the_error_itself_is_refused():
    model = by_block()(Stack())
    run_out_above(model.head, 2)

    def loss_fn(rows):
        with contextlib.suppress(torch.OutOfMemoryError):
            return summed_loss(model)(rows)
        return summed_loss(model)(rows[:2])

    with pytest.raises(RankMismatchError, match=r"must not catch an OutOfMemoryError.*rank 1"):
        accumulate(model, [batch(4)], loss_fn, split=halves)


@pytest.mark.parametrize("method", ["hold", "deliver"])
@on_wire
def test_a_repeat_keeps_nothing_of_gradients_that_were_halfway_into_place(method):
    plain, model = seeded_pair(
        lambda model: replicate(nn.Sequential(*map(replicate, model.children()))), two_blocks
    )
    original, calls = getattr(Bucket, method), itertools.count()

    def fail_once(bucket):
        if dist.get_rank() == 1 and not next(calls):
            raise torch.OutOfMemoryError
        return original(bucket)

    with mock.patch.object(Bucket, method, fail_once):
        assert_exact_step(plain, model, [[2, 2], [2, 2]], split=halves)


def two_blocks():
    return nn.Sequential(Block(), Block())


class Noisy(nn.Module):
    def __init__(self):
        super().__init__()
        self.block, self.norm, self.drop = Block(), nn.BatchNorm1d(6), nn.Dropout(0.3)
        self.register_buffer("seen", torch.zeros(0))
        self.register_buffer("constant", torch.ones(1).expand(3))

    def forward(self, x):
        self.seen = torch.cat([self.seen, x.new_full((1,), random.random() + np.random.rand())])
        return self.block(self.drop(self.norm(x)))


@on_ranks
def test_buffers_and_generators_start_the_repeat_as_they_started_the_step():
    results, rows = [], rows_of(dist.get_rank(), 8)
    for batches in [rows[:4], *(halves(rows[4:]) if dist.get_rank() else [rows[4:]])], halves(rows):
        torch.manual_seed(0), random.seed(0), np.random.seed(0)
        model = by_block()(Noisy())

        def loss_fn(piece, model=model):
            result = summed_loss(model)(piece)
            if dist.get_rank() and len(piece) > 2 and len(model.seen) == 2:
                raise torch.OutOfMemoryError
            return result

        loss = accumulate(model, batches, loss_fn, split=halves)
        results.append([loss, dict(model.named_buffers()), torch.rand(2), random.random(), np.random.rand()])
    torch.testing.assert_close(*results, atol=0, rtol=0)


@on_wire
def test_what_a_budget_has_spent_is_given_back_before_a_batch_is_split():
    with needing_nothing():
        plain, model = seeded_pair(by_block(memory="1GiB"))
        cache = runtime_of(model).executor.cache
        assert_exact_steps(plain, model, [[2, 2, 2]] * 2, steps=4)
        assert (spent := sum(cache.choice.sizes.values()))
        calls = []

        def loss_fn(rows):
            calls.append(len(rows))
            if dist.get_rank() and len(calls) == 3:
                assert cache.kept_bytes()
                raise torch.OutOfMemoryError
            assert len(calls) < 4 or not cache.kept_bytes()
            return summed_loss(model)(rows)

        assert_exact_step(plain, model, [[2, 2, 2]] * 2, loss_fn=loss_fn, split=halves)
        assert calls == [2] * 6 and cache.withheld == spent // 2
        by_block(memory="1GiB")(Stack())
        assert cache.withheld == 0


BFLOAT16 = MixedPrecision(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)


@contextlib.contextmanager
def failing_buffer(number):
    """The library's buffer of this number does not fit. Yields a list that says whether there was one."""
    take, taken, failed = Pool.take, itertools.count(), []

    def take_or_fail(*args):
        if next(taken) == number:
            failed.append(True)
            raise torch.OutOfMemoryError
        return take(*args)

    with mock.patch.object(Pool, "take", take_or_fail):
        yield lambda: bool(failed)


@contextlib.contextmanager
def failing_allocation(number):
    first = accelerator.allocations(here())
    with accelerator.failing_allocation(here(), number):
        yield lambda: accelerator.allocations(here()) > first + number


def fail_at_each_point(failing, options, first=0):
    """Each step must be repeated and right, until the ranks get an error. Returns the last point and that."""
    tolerances = {"atol": 0.05, "rtol": 0.05} if "mixed_precision" in options else {}
    plain, model = seeded_pair(by_block(**options), lambda: Stack(depth=1))
    everyone = batches_for([[2, 2], [2, 2], [2], []][: dist.get_world_size()])
    plain_step(plain, everyone)
    runtime = runtime_of(model)

    def step():
        accumulate(model, everyone[dist.get_rank()], summed_loss(model), split=halves)

    for number in itertools.count(first):
        # A repeat forgets the order of messages and the budget's choice. The first step records an order.
        for _ in range(3 if "memory" in options else 1):
            step()
            torch.optim.SGD(model.parameters(), lr=0).step()
        try:
            with failing(number if dist.get_rank() == 1 else 10**9) as has_failed:
                step()
                is_over = not has_failed()
        except ShardingError as error:
            return number, str(error)
        assert_same_gradients(plain, model, **tolerances)
        assert len(set(runtime.exchange("testing", runtime.executor.messages))) == 1
        if runtime.exchange("testing", is_over)[1]:
            return number, None


@pytest.mark.parametrize("options", [{}, {"mixed_precision": BFLOAT16}], ids=["float32", "bfloat16"])
@on_ranks
def test_the_step_is_repeated_whichever_buffer_of_ours_fails(options):
    points, error = fail_at_each_point(failing_buffer, options)
    assert points >= 4 and error is None


@pytest.mark.slow
@pytest.mark.transports("collectives")
@pytest.mark.parametrize(
    ("per_host", "options"),
    [
        (2, {"memory": "1GiB"}),
        pytest.param(2, {}, marks=pytest.mark.soak),
        pytest.param(4, {"memory": "1GiB"}, marks=pytest.mark.soak),
    ],
)
@on_wire(world=4)
def test_also_in_two_levels_and_with_a_budget(per_host, options):
    with needing_nothing(), hosts_of(per_host):
        points, error = fail_at_each_point(failing_buffer, options)
    assert points >= 4 and error is None


def test_whichever_allocation_on_the_device_fails_the_step_is_right_or_all_name_the_rank(simulator):
    """Only the two small gathers of the losses and counts can't be made up for."""
    options, first = {"mixed_precision": BFLOAT16}, 0
    for ends_in_error in (True, True, False):
        with simulator.fresh(2, be_impatient) as run:
            results = run(fail_at_each_point, failing_allocation, options, first)
        assert [error is not None and "rank 1" in error for _, error in results] == [ends_in_error] * 2
        first = results[1][0] + 1
        assert first > 80


@on_simulator
def test_a_device_that_holds_a_quarter_of_the_batch():
    plain, model = seeded_pair(by_block())
    everyone = [[rows_of(0, 64)], [rows_of(1, 1024)]]
    room = peak_bytes(lambda: accumulate(model, [everyone[1][0][:256]], summed_loss(model)))
    calls = run_out_above(model.stem, 0, ranks=())
    with accelerator.capacity(here(), torch.sim.memory_allocated(here()) + room):
        accumulate(model, everyone[dist.get_rank()], summed_loss(model), split=halves)
    assert calls[-4:] == [[64] * 4, [256] * 4][dist.get_rank()]
    plain_step(plain, everyone)
    assert_same_gradients(plain, model)


# Outside `accumulate`


@pytest.mark.parametrize("when", ["forward", "backward", "evaluation"])
@on_ranks
def test_a_rank_that_skips_its_batch_alone_makes_all_raise(when):
    model = by_block()(Stack())
    run_out_above(model.blocks[1], 4, when.replace("evaluation", "forward"))
    with pytest.raises(RankMismatchError, match="rank 1: going on after"):
        for rows in [4, 4, 4, 4, 5, 4]:
            with contextlib.suppress(torch.OutOfMemoryError), torch.set_grad_enabled(when != "evaluation"):
                output = model(batch(rows))
                if output.requires_grad:
                    output.sum().backward()
        runtime_of(model).sync_ranks("testing")
    backward(model)


@on_ranks
def test_ranks_that_all_run_out_may_try_a_smaller_batch_even_in_the_handler():
    plain, model = seeded_pair(by_block())
    run_out_above(model.blocks[dist.get_rank()], 4, ranks=(0, 1))
    try:
        model(batch(5))
    except torch.OutOfMemoryError:
        assert_exact_step(plain, model, [[2], [4]])
    else:
        raise AssertionError("The hook has not raised.")


@on_wire
def test_a_replica_that_evaluates_alone_may_try_a_smaller_batch():
    plain, model = seeded_pair(replicate)
    run_out_above(model.head, 4)
    with torch.no_grad(), contextlib.suppress(torch.OutOfMemoryError):
        model(batch(5))
    assert_exact_step(plain, model, [[2], [4]])


def be_impatient():
    watchdog.NOTICE_SECONDS = 1.5


def one_rank_stays_away(folder, when):
    model = by_block()(Stack())
    run_out_above(model.blocks[1], 0, when)
    with pytest.raises(torch.OutOfMemoryError if dist.get_rank() else RankMismatchError) as caught:
        backward(model)
        model.stem.weight.grad.to_local().cpu()
    (folder / str(dist.get_rank())).write_text(str(caught.value))
    deadline = time.monotonic() + 60
    while not (folder / "0").exists() and time.monotonic() < deadline:
        time.sleep(0.05)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("when", "cause"), [("forward", "running out of memory"), ("backward", "a backward")]
)
def test_the_others_do_not_wait_for_a_rank_that_catches_the_error_and_stays_away(
    ranks, tmp_path, when, cause
):
    with ranks.fresh(2, be_impatient) as run:
        run(one_rank_stays_away, tmp_path, when)
    assert f"rank 1 left the step after {cause}" in (tmp_path / "0").read_text()


def one_rank_never_gets_to_the_all_to_all(has_batch):
    def flow(self, x):
        return AllToAll.apply(self.block(x), [2, 2], [2, 2], dist.group.WORLD)

    model = by_block()(Flow(flow, block=Block(), head=linear()))
    run_out_above(model.block, 0)
    cause = (
        "rank 1 left the step after running out" if has_batch else "model's own for rank 1. .* equally many"
    )
    with pytest.raises(ShardingError, match=cause):
        accumulate(model, [batch(4)] * (has_batch or not dist.get_rank()), summed_loss(model), split=halves)


@pytest.mark.slow
@pytest.mark.cpu_only("A device does not hold the host in a collective.")
@pytest.mark.parametrize("has_batch", [True, False])
def test_a_peer_that_is_held_in_the_models_own_collective_gets_a_named_error(ranks, has_batch):
    with ranks.fresh(2, be_impatient) as run:
        run(one_rank_never_gets_to_the_all_to_all, has_batch)
