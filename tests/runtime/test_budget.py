"""`memory` buys less traffic and less recomputation, is kept, and changes no result."""

import copy
import logging
import os
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.adapter import by_blocks
from support.device import here
from support.hosts import counting, hosts_of, needing_nothing
from support.models import WIDTH, Block, Stack, backward, batch, by_block, linear, loss_of
from support.ranks import on_accelerators, on_ranks, on_wire, square_mesh
from support.spy import runtime_of
from torch import nn

from composable_fsdp import (
    MixedPrecision,
    RankMismatchError,
    ShardingError,
    checkpoint_module,
    clip_grad_norm_,
    fully_shard,
    join,
    load_checkpoint,
    no_sync,
    save_checkpoint,
)
from composable_fsdp._runtime.memory.choice import Option, Use, choose
from composable_fsdp._runtime.units.lookup import units_in
from composable_fsdp.testing import Twins, whole

PLENTY = "1GiB"


def passes(count, rows=4):
    def work(model, rank=0):
        for _ in range(count):
            loss_of(model(batch(rows))).backward()

    return work


def train(twins, work, steps=1):
    """Unlike `Twins.train`, it does not look at the gradients."""
    for _ in range(steps):
        twins.run(work)
        twins.step()
        twins.zero_grad()
    return twins


def settled(shard=None, count=3, build=Stack):
    return train(Twins(build, shard or by_block(memory=PLENTY)), passes(count), 4)


def cache_of(model):
    return runtime_of(model).executor.cache


def uses(model):
    return set(cache_of(model).choice.by_use())


def bytes_sent(twins, work):
    with runtime_of(twins.model).comm.counting() as traffic:
        train(twins, work)
    return traffic.sent


def recomputing(**options):
    return lambda model: by_block(**options)(checkpoint_module(model, policy={Block}))


def computations(twins, work):
    calls = []
    hooks = [block.up.register_forward_hook(lambda *_: calls.append(1)) for block in twins.model.blocks]
    train(twins, work)
    for hook in hooks:
        hook.remove()
    return len(calls)


# What it buys


@on_wire
def test_micro_batches_cost_one_gather_and_one_reduction():
    with needing_nothing():
        twins = settled(count=4)
        size = sum(bucket.spec.layout.full_numel for bucket in buckets_of(twins.model)) * 4 // 2
        assert bytes_sent(twins, passes(4)) == 2 * size
        twins.assert_same()


def buckets_of(model):
    return [bucket for unit in units_in(model) for bucket in unit.handle.own]


@on_wire(world=4)
def test_across_hosts_a_small_budget_keeps_micro_batches_off_the_network():
    with needing_nothing(), hosts_of(2):
        plain = settled(by_block(), 4)
        size = sum(bucket.spec.layout.full_numel for bucket in buckets_of(plain.model)) * 4
        across = buckets_of(plain.model)[0].topologies[0].shards.across
        del plain
        twins = settled(by_block(memory=size * 3 // 4), 4)
        assert uses(twins.model) == {Use.WEIGHT_SHARE, Use.GRADIENT_SHARE}
        with counting(across) as traffic:
            train(twins, passes(4))
        assert traffic.sent == 2 * size // 4
        twins.assert_same()


@on_ranks
def test_what_fits_is_not_recomputed():
    with needing_nothing():
        twins = settled(recomputing(memory=PLENTY), 1)
        assert computations(twins, passes(1)) == 3
        twins.assert_same()
        (size,) = set(cache_of(twins.model).measurement.activations.values())
        del twins
        twins = train(Twins(Stack, recomputing(memory=2 * size)), lambda model, rank: unsynced(model), 4)
        assert set(cache_of(twins.model).measurement.activations.values()) == {size}
        del twins
        twins = settled(recomputing(memory=2 * size), 1)
        assert computations(twins, passes(1)) == 4
        twins.assert_same()


@on_wire
def test_a_module_that_updates_its_buffers_is_still_recomputed():
    model = nn.Sequential(nn.Sequential(linear(), nn.BatchNorm1d(WIDTH)), nn.Sequential(linear(), nn.Tanh()))
    with needing_nothing():
        fully_shard(checkpoint_module(model, policy=lambda sub: type(sub) is nn.Sequential), memory=PLENTY)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(5):
            backward(model), optimizer.step(), optimizer.zero_grad()
    assert len(cache_of(model).unrecomputed) == 1 and model[0][1].num_batches_tracked == 10


def test_what_saves_most_goes_first_and_activations_lead_where_messages_are_hidden():
    options = [
        Option(Use.WEIGHTS, 0, 10, 1),
        Option(Use.ACTIVATIONS, "a", 10),
        Option(Use.WEIGHTS, 1, 8, 7),
        Option(Use.WEIGHT_SHARE, 1, 2, 7),
        Option(Use.GRADIENTS, 1, 10, 3),
        Option(Use.PREFETCH, "", 1),
    ]
    chosen = {room: choose(options, room, waits=True).by_use() for room in (2, 10, 20, 30)}
    assert chosen[2] == {Use.WEIGHT_SHARE: 2} and chosen[10] == {Use.WEIGHTS: 10}
    assert chosen[20] == {Use.WEIGHTS: 10, Use.GRADIENTS: 10}
    assert chosen[30] == {**chosen[20], Use.ACTIVATIONS: 10}
    frozen = [Option(Use.WEIGHTS, number, 10, 2, lasts=number < 2) for number in range(3)]
    assert len(choose(frozen, 30, waits=True, lasting_room=10).sizes) == 2
    assert choose(options, 10, waits=False).by_use() == {Use.ACTIVATIONS: 10}


# Gradients that are held back


def read(model):
    return [param.grad for param in model.parameters()]


def halve(model):
    for param in model.parameters():
        param.grad.mul_(0.5)


def unsynced(model):
    with no_sync(model):
        backward(model)
    backward(model)


def evaluate(model):
    with torch.no_grad():
        model(batch())


def cast(model):
    model.double().float()


def fail(model):
    output = model(batch())
    output.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        output.sum().backward()


@pytest.mark.parametrize("size", [2, pytest.param(4, marks=pytest.mark.soak)], ids=["two hosts", "one host"])
@pytest.mark.slow
@pytest.mark.transports("collectives")
@on_wire(world=4)
def test_whatever_comes_between_micro_batches_sees_all_gradients_so_far(size):
    with needing_nothing(), hosts_of(size):
        for surprise in (read, halve, nn.Module.zero_grad, unsynced, evaluate, cast, fail, None):
            twins = settled()
            twins.run(passes(2))
            assert runtime_of(twins.model).executor.held_back.overdue
            if surprise in (unsynced, evaluate, fail):
                twins.run(lambda model, rank, surprise=surprise: surprise(model))
            elif surprise:
                for model in twins:
                    surprise(model)
            train(twins, passes(1 if surprise else 0)).assert_same()
            train(twins, passes(4)).assert_same()


@on_wire
def test_a_step_after_an_evaluation_has_the_gradients_of_its_first_micro_batch():
    with needing_nothing():
        twins = Twins(Stack, by_block(memory=PLENTY))
        for _ in range(8):
            twins.zero_grad(), twins.run(passes(3)), twins.step()
        evaluate(twins.model)
        twins.zero_grad(), twins.run(passes(1)), twins.step()
        twins.assert_same()


@on_wire
def test_zero_grad_drops_what_a_backward_that_raised_has_held_back():
    def fail_half_way(model, rank):
        hidden = model.stem(batch())
        hidden.register_hook(lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            loss_of(model(hidden)).backward()

    with needing_nothing():
        twins = settled()
        twins.run(fail_half_way)
        twins.zero_grad()
        train(twins, passes(3)).assert_same()


@on_wire
def test_a_short_step_is_clipped_and_stepped_in_a_closure_with_all_its_gradients():
    with needing_nothing():
        twins = settled()
        twins.run(passes(2))
        want = nn.utils.clip_grad_norm_(twins.reference.parameters(), 0.1)
        torch.testing.assert_close(clip_grad_norm_(twins.model, 0.1), want)
        train(twins, passes(3), 5)
        twins.optimizers[1].step(lambda: twins.run(passes(2)) and None)
        twins.optimizers[0].step()
        twins.assert_same()


@pytest.mark.parametrize("habit", ["reads", "keeps gradients", "hook"])
@on_wire
def test_nothing_is_held_back_from_a_program_that_would_notice(habit):
    with needing_nothing():
        model = by_block(memory=PLENTY)(Stack())
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for param in model.parameters() if habit == "hook" else ():
            param.register_post_accumulate_grad_hook(lambda _: None)
        for count in range(3 * 5):
            backward(model)
            assert not runtime_of(model).executor.held_back.overdue
            if habit == "reads" and dist.get_rank() == 0:
                model.head.weight.grad.to_local().sum()
            if count % 3 == 2:
                optimizer.step(), optimizer.zero_grad(set_to_none=habit != "keeps gradients")


@on_wire
def test_a_surprising_read_on_one_rank_or_inside_backward_is_refused_by_name():
    with needing_nothing():
        model = settled().model
        backward(model)
        with pytest.raises(RankMismatchError, match="reading gradients that memory= has held back"):
            read(model) if dist.get_rank() == 0 else backward(model)
        model = settled().model
        backward(model)
        output = model(batch())
        output.register_hook(lambda _: read(model) and None)
        with pytest.raises(ShardingError, match="read in the middle of backward"):
            output.sum().backward()
        model.zero_grad()


@on_wire
def test_a_rank_that_has_run_out_in_join_follows_the_others():
    with needing_nothing():
        twins = settled()
        twins.run(passes(1))
        with join(twins.model):
            twins.run(lambda model, rank: passes(2 * (rank == 0))(model))
            if dist.get_rank() == 0:
                twins.optimizers[1].step()
        twins.optimizers[0].step()
        twins.assert_same()


# With the other features

BFLOAT16 = MixedPrecision(torch.bfloat16, torch.float32)
OTHERS = {
    "offload": lambda: by_block(memory=PLENTY, cpu_offload=True),
    "hybrid": lambda: by_block(memory=PLENTY, mesh=square_mesh()),
    "flattened": lambda: by_block(memory=PLENTY, flatten_parameters=True),
    "sum": lambda: by_block(memory=PLENTY, gradient_divisor=4),
}


@pytest.mark.parametrize("other", OTHERS)
@on_wire(world=4)
def test_it_works_with(other):
    with needing_nothing(), hosts_of(2):
        twins = settled(OTHERS[other]())
        assert {Use.GRADIENTS, Use.GRADIENT_SHARE} & uses(twins.model)
        twins.assert_same()


@pytest.mark.parametrize("size", [2, 4], ids=["two hosts", "one host"])
@on_wire(world=4)
def test_with_mixed_precision_only_float32_sums_change_their_order(size):
    def gradients(**options):
        torch.manual_seed(0)
        model = recomputing(mixed_precision=BFLOAT16, **options)(Stack())
        optimizer = torch.optim.SGD(model.parameters(), 0)
        torch.manual_seed(dist.get_rank())
        for _ in range(4):
            optimizer.zero_grad(), passes(3)(model), optimizer.step()
        assert bool(cache_of(model).unrecomputed) == bool(options)
        return [whole(param.grad) for param in model.parameters()]

    with needing_nothing(), hosts_of(size):
        torch.testing.assert_close(gradients(memory=PLENTY), gradients(), rtol=1e-5, atol=1e-7)


def _with_checkpoint(folder):
    with needing_nothing():
        twins = settled()
        before = copy.deepcopy([twins.reference.state_dict(), twins.optimizers[0].state_dict()])
        save_checkpoint(folder, twins.model, twins.optimizers[1])
        train(twins, passes(3), 2)
        load_checkpoint(folder, twins.model, twins.optimizers[1])
        twins.reference.load_state_dict(before[0]), twins.optimizers[0].load_state_dict(before[1])
        train(twins, passes(3), 2).assert_same()


def test_it_works_with_checkpoints(wire, tmp_path):
    wire(_with_checkpoint, tmp_path / "step")


@pytest.mark.usefixtures("current_device")
@on_wire
def test_the_environment_gives_a_program_for_fsdp2_a_budget():
    with needing_nothing(), mock.patch.dict(os.environ, COMPOSABLE_FSDP_MEMORY=" 1 GiB\n"):
        twins = settled(by_blocks())
        assert uses(twins.model) >= {Use.WEIGHTS, Use.GRADIENTS}
        twins.assert_same()


# Keeping to it


@pytest.mark.parametrize("size", [2, 4], ids=["two hosts", "one host"])
@on_wire(world=4)
def test_one_rank_that_runs_short_in_a_forward_gives_back_and_all_measure_again(size):
    with needing_nothing() as gauge, hosts_of(size):
        twins = settled(recomputing(memory=PLENTY))
        cache, kept, calls = cache_of(twins.model), [], []
        spent = cache.budget.spent
        twins.run(passes(1))

        def run_short(*_):
            kept.append(cache.kept_bytes())
            gauge.level = (2**30 + 1) * (dist.get_rank() == 1)

        hooks = [block.register_forward_hook(run_short) for block in twins.model.blocks]
        twins.model.blocks[2].up.register_forward_hook(lambda *_: calls.append(1))
        twins.run(passes(1))
        assert len(calls) == 1  # To recompute alone would repeat any collective of the block's own.
        parks = dist.get_rank() == 1 and here().type != "cpu"
        assert kept[2] < kept[0] / 2 if parks else kept[2] == kept[0]
        gauge.level = 0
        for hook in hooks:
            hook.remove()
        train(twins, passes(1))
        assert not uses(twins.model)
        train(twins, passes(3), 3).assert_same()
        assert Use.ACTIVATIONS in uses(twins.model) and cache.budget.spent < spent


@on_accelerators
def test_a_rank_that_is_short_keeps_a_forwards_edit_of_a_cached_weight():
    def edit(module, args):
        module.weight.data.clamp_(-0.1, 0.1)
        gauge.level = 2**31

    with needing_nothing() as gauge:
        twins = settled()
        for model in twins:
            model.blocks[0].up.register_forward_pre_hook(edit)
        train(twins, passes(3)).assert_same()


@on_wire
def test_evaluation_does_not_end_the_measuring_before_the_optimizer_has_its_state():
    with needing_nothing():
        twins = train(Twins(Stack, by_block(memory=PLENTY)), passes(1))
        for _ in range(12):
            evaluate(twins.model)
        assert not uses(twins.model)
        assert uses(train(twins, passes(1), 2).model)


@pytest.mark.parametrize("where", ["first", "second"])
@on_accelerators
def test_the_peak_stays_within_the_budget_also_when_a_batch_is_longer(where):
    module = torch.get_device_module(here())
    peaks = []

    def step(model, optimizer, rows):
        for count in rows:
            loss_of(model(batch(count, 64))).backward()
            peaks.append(module.max_memory_allocated(here()))
        optimizer.step(), optimizer.zero_grad()
        peaks.append(module.max_memory_allocated(here()))

    def run(**options):
        model = recomputing(**options)(Stack(8, 64, 128))
        optimizer, spent = torch.optim.Adam(model.parameters()), set()
        module.reset_peak_memory_stats(here()), peaks.clear()
        longer = [64 + 192 * (dist.get_rank() == 1 and at == where) for at in ("first", "second", "third")]
        for rows in [[64] * 3] * 4 + [longer] * 4:
            step(model, optimizer, rows)
            spent |= uses(model)
        return max(peaks), spent

    with mock.patch("composable_fsdp._runtime.memory.budget._LEAST_WAIT", 0):
        needs = [None] * dist.get_world_size()
        dist.all_gather_object(needs, run()[0], group=dist.new_group(backend="gloo"))
        peak, spent = run(memory=max(needs) + 20_000)
    assert Use.WEIGHTS in spent and peak <= max(needs) + 20_000


@on_accelerators
def test_what_the_optimizers_temporaries_need_is_spent_during_the_passes():
    module = torch.get_device_module(here())

    def run(**options):
        model = fully_shard(
            nn.Sequential(*(nn.Linear(64, 64) for _ in range(16))), policy={nn.Linear}, **options
        )
        optimizer, peak = torch.optim.Adam(model.parameters(), foreach=True), 0
        module.reset_peak_memory_stats(here())
        for _ in range(6):
            for _ in range(3):
                model(batch(2, 64)).sum().backward()
            peak = max(peak, module.max_memory_allocated(here()))
            optimizer.step(), optimizer.zero_grad()
            peak = max(peak, module.max_memory_allocated(here()))
        return peak, sum(cache_of(model).choice.sizes.values())

    budget = run()[0] + 2000
    peak, spent = run(memory=budget)
    assert peak <= budget and spent >= 4 * 64 * 64


@on_wire
def test_the_choice_is_announced_once_on_rank_0():
    with needing_nothing(), mock.patch.object(logging.getLogger("composable_fsdp"), "warning") as say:
        train(settled(), passes(3, rows=9), 20)
    assert say.call_count == (dist.get_rank() == 0)
    for (text,), _ in say.call_args_list:
        assert "memory=1.07 GB" in text and "weights kept gathered" in text


@on_ranks
def test_a_job_that_needs_more_runs_as_without_and_gets_one_warning():
    with warnings.catch_warnings(record=True) as caught, needing_nothing() as gauge:
        warnings.simplefilter("always")
        gauge.peak = lambda: 101
        twins = train(settled(recomputing(memory=100)), passes(3, rows=9), 6)
    assert [str(warning.message)[:44] for warning in caught] == [
        "A step needs 101 B, more than memory=100 B. "
    ]
    assert not uses(twins.model)
    twins.assert_same()


@on_ranks
def test_auto_measures_the_real_memory():
    twins = settled(recomputing(memory="auto"))
    measurement = cache_of(twins.model).measurement
    assert measurement.need < measurement.limit and Use.ACTIVATIONS in uses(twins.model)
    twins.assert_same()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"memory": "lots"}, "memory must be a number of bytes"),
        ({"memory": 0}, "memory must be a number of bytes"),
        ({"memory": True}, "memory must be a number of bytes"),
        ({"memory": "auto", "weight_cache": "auto"}, "memory or weight_cache, not both"),
    ],
)
def test_a_wrong_budget_is_refused(options, message):
    with pytest.raises(ShardingError, match=message):
        fully_shard(linear(), **options)


def test_a_wrong_variable_is_named(monkeypatch):
    monkeypatch.setenv("COMPOSABLE_FSDP_MEMORY", "70 percent")
    with pytest.raises(ShardingError, match="COMPOSABLE_FSDP_MEMORY must be"):
        fully_shard(linear())
