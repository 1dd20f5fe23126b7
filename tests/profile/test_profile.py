"""`profile` on real ranks."""

import contextlib
import functools
import gc
import json
import time
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support import adapter
from support.device import here, host_waits, on_accelerator
from support.models import Flow, Stack, backward, batch, by_block, linear, loss_of
from support.parallel import grid, parallelize
from support.ranks import on_accelerators, on_ranks, on_wire, square_mesh
from support.spy import runtime_of, spy

from composable_fsdp import (
    MixedPrecision,
    RankMismatchError,
    ShardingError,
    checkpoint_module,
    clip_grad_norm_,
    fully_shard,
    join,
    no_sync,
    profile,
    replicate,
)
from composable_fsdp._profile import barrier, recorder
from composable_fsdp._runtime.memory.budget import Budget
from composable_fsdp._runtime.units.lookup import units_in
from composable_fsdp._transport.levels import TwoLevelTransport
from composable_fsdp._transport.timing import DeviceStopwatch

DELAY = 0.6
"""Far longer than all the steps of a test. A rank's lateness must account for most of it."""
Even = functools.partial(Stack, depth=3, width=8, hidden=8)
"""Two ranks share it without padding."""
SIZE = 4 * sum(param.numel() for param in Even().parameters())


def trainer(shard=None, *, warm=3):
    torch.manual_seed(0)
    model = (shard or by_block())(Even())
    optimizer = torch.optim.AdamW(model.parameters())

    def step(micro_batches=1):
        for _ in range(micro_batches):
            loss = loss_of(model(batch(width=8)))
            loss.backward()
        clip_grad_norm_(model, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    for _ in range(warm):
        step()
    return model, step


def checked(report):
    """The report's data, once all ranks have shown the same and its parts have added up."""
    everyone = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, (str(report), json.dumps(report.to_dict(), allow_nan=False)))
    assert len(set(everyone)) == 1
    data = report.to_dict()
    for rank in data["by_rank"]:
        total, *parts = rank["seconds"].values()
        assert min(parts) >= 0 and sum(parts) == pytest.approx(total)
    assert sum(filter(None, data["at_peak"].values())) == data["peak_bytes"]
    assert str(report).endswith(data["advice"])
    return data


def be_late(rank):
    if dist.get_rank() == rank:
        time.sleep(DELAY)


def assert_blames(report, rank):
    data = checked(report)
    assert data["late_ranks"][0]["rank"] == rank and data["late_ranks"][0]["seconds"] > DELAY / 2, report
    for seconds in (each["seconds"] for each in data["by_rank"]):
        assert seconds["gathers"] + seconds["reductions"] + seconds["sync_points"] < DELAY / 2, report
    assert all(other["seconds"] < DELAY / 2 for other in data["late_ranks"][1:]), report
    assert f"Find what holds up rank {rank}:" in str(report)


def delay_backward(module, rank):
    def hook(module, inputs, output):
        output.register_hook(lambda grad: be_late(rank))

    module.register_forward_hook(hook)


# Late ranks


@pytest.mark.parametrize("where", ["before the step", "in backward", "after the step"])
@on_ranks
def test_a_late_rank_is_named_and_not_taken_for_a_transfer(where):
    model, step = trainer()
    if where == "in backward":
        delay_backward(model.blocks[1], 1)
    with profile(model) as report:
        be_late(1 if where == "before the step" else None)
        step()
        be_late(1 if where == "after the step" else None)
    assert_blames(report, 1)


@on_ranks
def test_a_late_replica_is_named():
    model, step = trainer(replicate)
    with profile(model) as report:
        be_late(0)
        step()
    assert_blames(report, 0)
    sent = report.to_dict()["sent_bytes"]
    assert sent["gathers"] == 0 and sent["reductions"] == SIZE


@pytest.mark.slow
@pytest.mark.parametrize("where", ["before the step", "in backward"])
@on_ranks(world=4)
def test_on_a_hybrid_mesh_a_rank_that_was_held_up_is_not_blamed(where):
    model, step = trainer(by_block(mesh=square_mesh()))
    if where == "in backward":
        delay_backward(model.stem, 3)
    with profile(model) as report:
        be_late(3 if where == "before the step" else None)
        step()
    assert_blames(report, 3)
    assert report.to_dict()["sent_bytes"]["reductions"] == SIZE // 2 + SIZE // 2


def late_between_prefetch_and_use():
    model, step = trainer(by_block(prefetch=3))
    assert isinstance(next(iter(runtime_of(model).executor.topologies)).shards, TwoLevelTransport)
    model.blocks[0].register_forward_hook(lambda *_: be_late(3))
    with profile(model) as report:
        step()
    assert_blames(report, 3)
    assert report.to_dict()["sent_bytes"]["reductions"] == pytest.approx(SIZE * 3 / 4, rel=0.05)  # padding


@pytest.mark.slow
@pytest.mark.cpu_only("On an accelerator a stream starts the second level.")
def test_a_rank_that_is_late_for_a_gathers_second_level_is_named(wire):
    with wire.fresh(4) as run:
        run(late_between_prefetch_and_use, env={"LOCAL_WORLD_SIZE": "2"})


@on_wire
def test_the_hosts_need_not_agree_on_the_time():
    model, step = trainer()
    clock, offset = time.perf_counter, 1000.0 * dist.get_rank()
    with mock.patch("time.perf_counter", lambda: clock() + offset), profile(model) as report:
        be_late(0)
        step()
    assert_blames(report, 0)


@on_wire
def test_a_slow_transfer_is_not_taken_for_a_late_rank():
    model, step = trainer()
    transport = next(unit.handle.transport for unit in units_in(model) if unit.params)
    gather = transport.gather

    def slowly(buckets):
        pending = gather(buckets)
        pending.waits.append(lambda: time.sleep(DELAY / 4))
        return pending

    with mock.patch.object(transport, "gather", slowly), profile(model) as report:
        step()
    seconds = checked(report)["seconds"]
    assert seconds["gathers"] > max(DELAY / 2, seconds["late_ranks"])
    assert 'memory="auto"' in str(report)


# What it leaves alone


@on_ranks
def test_it_changes_no_message_and_no_result():
    def run(watch):
        model, step = trainer(warm=4)
        with spy(model) as sent:
            with watch(model), spy_on_sync_points(model) as inside:
                losses = [step(), step()]
            with spy_on_sync_points(model) as after:
                losses += [step(), step()]
        return sent.messages, inside, after, torch.stack(losses).tolist()

    assert run(profile) == run(contextlib.nullcontext)


@contextlib.contextmanager
def spy_on_sync_points(model):
    control, counts = runtime_of(model).comm.control, []
    before = control.messages
    yield counts
    counts.append(control.messages - before)


@on_accelerators
def test_the_host_does_not_wait_for_the_device_and_the_programs_peak_stays():
    model, step = trainer()
    module, usual = torch.get_device_module(here()), host_waits(step)
    torch.empty(1 << 20)
    peak = module.max_memory_allocated(here())
    with profile(model) as report:
        assert host_waits(step) == usual
    assert module.max_memory_allocated(here()) == peak
    data = checked(report)
    assert data["peak_bytes"] >= peak and data["at_peak"]["unsampled"] > 1 << 21


@on_ranks
def test_an_error_in_the_block_passes_through_and_leaves_nothing_behind():
    model, step = trainer()
    runtime = runtime_of(model)
    transports = {topology.shards for topology in runtime.executor.topologies}
    before = [set(vars(transport)) for transport in transports]
    with pytest.raises(KeyError), profile(model) as report:
        step()
        assert "still running" in str(report)
        raise KeyError
    with pytest.raises(ShardingError, match="raised an error"):
        report.to_dict()
    assert not runtime.executor.tracers and [set(vars(transport)) for transport in transports] == before
    with profile(model) as report:
        step()
    assert checked(report)["steps"] == 1


# Counts


@on_wire
def test_figures_are_for_one_step_of_several_micro_batches():
    model, step = trainer(warm=0)
    with mock.patch.object(recorder, "_MOST_STAMPS", 5), spy(model) as sent, profile(model) as report:
        step(2), step(2), step(2)
    data = checked(report)
    assert (data["steps"], data["forwards"], data["has_first_steps"]) == (3, 6, True)
    sizes = {name: 4 * 160 if "blocks" in name else 4 * 144 for name in sent.units("gather")}
    assert data["sent_bytes"]["gathers"] == round(sum(map(sizes.get, sent.units("gather"))) / 2 / 3)
    assert data["sent_bytes"]["reductions"] == 2 * SIZE // 2
    assert data["sent_bytes"]["other"] > 0  # the norm


@on_wire
def test_gradients_count_in_the_dtype_that_they_travel_in():
    precision = MixedPrecision(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    model, step = trainer(by_block(mixed_precision=precision))
    with profile(model) as report:
        step()
    assert checked(report)["sent_bytes"]["reductions"] == SIZE // 4


@on_wire
def test_two_optimizers_make_one_step():
    model = by_block()(Stack())
    optimizers = [torch.optim.SGD(part.parameters(), lr=0.1) for part in (model.stem, model.head)]
    with profile(model) as report:
        for _ in range(2):
            backward(model)
            for optimizer in optimizers:
                optimizer.step()
    assert checked(report)["steps"] == 2


@on_ranks
def test_an_empty_block_and_one_of_forwards_alone():
    model, _ = trainer()
    with profile(model) as report:
        pass
    data = checked(report)
    assert data["sent_bytes"]["total"] == 0 and "nothing to measure" in data["advice"]
    with profile(model) as report, torch.no_grad():
        model(batch(width=8)), model(batch(width=8))
    assert checked(report)["steps"] == 0
    assert "no optimizer step, 2 forward passes" in str(report) and "Time in the block" in str(report)


def memory_by_kind():
    model, step = trainer(by_block(weight_cache="1MB", mixed_precision=MixedPrecision(torch.bfloat16)))
    if on_accelerator():
        torch.get_device_module(here()).reset_peak_memory_stats(here())
    with profile(model) as report:
        with no_sync(model):
            loss_of(model(batch(width=8))).backward()
        step()
    sizes = checked(report)["at_peak"]
    assert sizes["parameters"] == SIZE // 2 and 0 < sizes["kept"] <= SIZE // 2
    counters = 0 if on_accelerator() else 4 * len(list(model.parameters()))
    assert sizes["optimizer"] == SIZE + counters
    assert sizes["gradients"] >= SIZE // 2
    assert sizes["activations"] > 0 if on_accelerator() else sizes["activations"] is None


def offloaded_state_is_not_the_devices():
    gc.collect()
    model, step = trainer(by_block(cpu_offload=True, device_id=here()))
    with profile(model) as report:
        step()
    data = checked(report)
    assert data["at_peak"]["parameters"] == data["at_peak"]["optimizer"] == 0 < data["at_peak"]["in_flight"]
    assert data["sent_bytes"]["reductions"] == SIZE // 2


# With the other features


def test_memory_by_kind(wire):
    with wire.fresh(2) as run:  # A report counts all models on the ranks, also those of earlier tests.
        run(memory_by_kind)
        if wire.transport != "collectives":
            run(offloaded_state_is_not_the_devices)


def test_one_process_needs_no_group():
    model, step = trainer()
    with profile(model) as report:
        step()
    data = report.to_dict()
    assert data["late_ranks"] == [] and data["sent_bytes"]["total"] == 0 < data["seconds"]["total"]
    assert "on 1 cpu rank: 1 step, 1 forward pass\n" in str(report)


@pytest.mark.usefixtures("current_device")
@on_wire
def test_the_adapters_models():
    model, step = trainer(adapter.by_blocks())
    with profile(model) as report:
        be_late(1)
        step()
    assert_blames(report, 1)
    assert report.to_dict()["sent_bytes"]["reductions"] == SIZE // 2


@on_wire
def test_a_budget_shows_as_kept_memory_and_fewer_gathers():
    model, step = trainer(by_block(memory="4GiB"), warm=0)
    with profile(model) as first:
        step(2)
    # Whether the budget spends on weights depends on how long the steps wait.
    with mock.patch.object(Budget, "_has_waited", return_value=True):
        for _ in range(6):
            step(2)
    with profile(model) as report:
        be_late(1)
        step(2)
    assert_blames(report, 1)
    before, after = first.to_dict(), report.to_dict()
    assert before["has_first_steps"] and not after["has_first_steps"]
    assert before["at_peak"]["kept"] == 0 < after["at_peak"]["kept"]
    assert after["sent_bytes"]["gathers"] < before["sent_bytes"]["gathers"]
    assert after["sent_bytes"]["reductions"] < before["sent_bytes"]["reductions"]


@on_wire
def test_a_recomputation_is_no_forward_pass():
    def shard(model):
        for block in model.blocks:
            checkpoint_module(block)
        return by_block(mixed_precision=MixedPrecision(torch.bfloat16))(model)

    model, step = trainer(shard)
    with profile(model) as report:
        step()
    assert checked(report)["forwards"] == 1


@pytest.mark.slow
@on_wire
def test_a_compiled_model_is_not_compiled_again():
    graphs = []

    def shard(model):
        by_block()(model).compile(backend=lambda graph, _: graphs.append(graph) or graph.forward)
        return model

    warnings.filterwarnings("ignore", "The .grad attribute")  # The compiler looks at it.
    torch.compiler.reset()
    model, step = trainer(shard)
    before = len(graphs)
    with profile(model) as report:
        step()
    assert len(graphs) == before > 0 and checked(report)["forwards"] == 1


@pytest.mark.slow
@pytest.mark.usefixtures("current_device")
@on_wire(world=4)
def test_tensor_parallel_ranks_share_the_report():
    mesh = grid(dp=2, tp=2)

    def shard(model):
        parallelize(model, mesh["tp"])
        return by_block(mesh=mesh["dp"])(model)

    model, step = trainer(shard)
    with profile(model) as report:
        step()
    data = checked(report)
    assert data["world_size"] == 4 and 0 < data["sent_bytes"]["reductions"] < SIZE // 2


@on_wire
def test_ranks_may_run_different_numbers_of_batches():
    model, step = trainer()
    with profile(model) as report, join(model):
        for _ in range(1 + dist.get_rank()):
            step()
    assert checked(report)["steps"] == 2

    with mock.patch.object(barrier, "PATIENCE", 0.05), profile(model) as report, torch.no_grad():
        for _ in range(1 + dist.get_rank()):
            model(batch(width=8))
    assert checked(report)["forwards"] == 2


@on_accelerators
def test_a_device_that_cannot_time_reports_no_times(tmp_path):
    model, step = trainer()
    with mock.patch.object(DeviceStopwatch, "seconds", side_effect=RuntimeError), profile(model) as report:
        step()
    data = report.to_dict()
    assert data["seconds"] is None and data["sent_bytes"]["reductions"] == SIZE // 2
    assert "Time" not in str(report) and "events can time" in str(report)
    with pytest.raises(ShardingError, match="no timeline"):
        report.plot(tmp_path / "step.png")


# Refusals


@on_wire
def test_a_profile_on_one_rank_alone_raises_on_all():
    model, step = trainer()
    watch = profile if dist.get_rank() == 0 else contextlib.nullcontext
    with (
        mock.patch.object(barrier, "PATIENCE", 0.05),
        pytest.raises(RankMismatchError, match="rank 0: entering profile"),
        watch(model),
    ):
        step()


@pytest.mark.slow
@on_wire(world=4)
def test_it_refuses_units_on_different_ranks():
    pair = fully_shard(linear(), mesh=square_mesh()["shard"])
    model = torch.nn.Sequential(pair, fully_shard(linear()))
    with pytest.raises(ShardingError, match="span the same ranks"), profile(model):
        pass
    with profile(pair) as report:
        backward(pair)
    assert [rank["rank"] // 2 for rank in report.to_dict()["by_rank"]] == [dist.get_rank() // 2] * 2


def test_it_refuses_what_it_cannot_measure():
    def enter(model):
        with profile(model):
            pass

    with pytest.raises(ShardingError, match="profile takes the model"):
        enter([])
    with pytest.raises(ShardingError, match="Call fully_shard or replicate on Stack first"):
        enter(Stack())
    model = fully_shard(Flow(enter, inner=linear()))
    with pytest.raises(ShardingError, match="inside a forward"):
        model()
    with profile(model), pytest.raises(ShardingError, match="already running"):
        enter(model)
    with (
        mock.patch.object(runtime_of(model).comm, "lockstep", True),
        pytest.raises(ShardingError, match="XLA"),
    ):
        enter(model)
