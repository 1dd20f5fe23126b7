"""How the library uses NCCL: on which communicators, in which order, and when it gives up."""

import os
import re
import signal
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support import accelerator
from support.device import here
from support.models import Stack, backward, batch, by_block, loss_of
from support.ranks import on_simulator, shrunk_tuning, square_mesh
from support.spy import runtime_of

from composable_fsdp import RankMismatchError, ShardingError, clip_grad_norm_, replicate, save_checkpoint
from composable_fsdp._transport import base, collectives, nccl
from composable_fsdp._transport import watchdog as watch
from composable_fsdp._transport.streams import DeviceStreams
from composable_fsdp.testing import RankError, Twins, whole

ORDER = "NCCL_LAUNCH_ORDER_IMPLICIT"


def steady_trace(model):
    for _ in range(5):
        with accelerator.trace() as trace:
            backward(model)
            clip_grad_norm_(model, 1.0)
    return trace


def nccls_name(launch):
    """To NCCL, torch's call for one tensor and its coalesced call are the same collective."""
    return re.search("allgather|reduce_scatter|allreduce|broadcast|alltoall", launch)[0]


def warm_and_private(hybrid):
    mesh = square_mesh() if hybrid else None
    with mock.patch.object(collectives, "Tuning", base.Tuning), accelerator.trace() as set_up:
        model = by_block(mesh=mesh)(Stack())
    step = steady_trace(model)
    assert len(step.groups()) == 2 + hybrid and not step.groups("gather") & step.groups("reduce")
    used, warmed = ({(nccls_name(name), group) for name, group, _ in t.launches} for t in (step, set_up))
    assert used <= warmed
    users = [dist.group.WORLD, *(mesh.get_all_groups() if mesh else ())]
    assert not set_up.groups() & {group.group_name for group in users}
    assert any(gather.overlaps(r) for gather in step.named("gather") for r in step.named("reduce_scatter"))
    assert os.environ[ORDER] == "1"


@pytest.mark.parametrize("hybrid", [False, True])
def test_gathers_and_reductions_overlap_on_warm_communicators_of_our_own(simulator, hybrid):
    with simulator.fresh(2 + 2 * hybrid) as run:
        run(warm_and_private, hybrid)


def in_turn(why):
    if why == "one rank asks" and dist.get_rank() == 1:
        os.environ[nccl.VARIABLE] = "1"
    with mock.patch.object(nccl, "nccl_has_started", lambda: why == "too late"):
        twins = Twins(Stack, by_block(mesh=square_mesh(), cpu_offload=why == "too late"))
    twins.train(backward)
    step = steady_trace(twins.model)
    if why == "one rank asks":
        return step.groups("gather") == step.groups("reduce_scatter")
    collectives = [*step.named("gather"), *step.named("reduce_scatter"), *step.named("allreduce")]
    assert not any(first.overlaps(second) for first in collectives for second in collectives)
    assert any(product.overlaps(work) for product in step.named("mm") for work in step.named("allreduce"))
    return step.groups("gather") == step.groups("reduce_scatter")


@pytest.mark.parametrize(
    ("why", "env", "single"),
    [
        ("switch", {nccl.VARIABLE: "1"}, [True] * 4),
        ("unordered", {ORDER: "0"}, [True] * 4),
        ("too late", {}, [True] * 4),
        ("one rank asks", {}, [True, True, False, False]),
    ],
)
def test_a_group_keeps_to_one_communicator_and_collectives_take_turns(simulator, why, env, single):
    with simulator.fresh(4) as run:
        assert run(in_turn, why, env=env) == single


def two_sets_of_ranks():
    pair = [dist.new_group([0, 1]), dist.new_group([2, 3])][dist.get_rank() // 2]
    step = steady_trace(torch.nn.Sequential(by_block(process_group=pair)(Stack()), by_block()(Stack())))
    collectives = [*step.named("gather"), *step.named("reduce_scatter")]
    assert len(step.groups()) == 2
    assert not any(first.overlaps(second) for first in collectives for second in collectives)


def test_models_on_different_sets_of_ranks_take_turns_too(simulator):
    with simulator.fresh(4) as run:
        run(two_sets_of_ranks, env={nccl.VARIABLE: "1"})


def group_across_models():
    pair, alone = dist.new_group([0, 1]), dist.new_group([2])
    by_block(process_group=pair if dist.get_rank() < 2 else alone)(Stack())
    return dist.get_rank() and dist.distributed_c10d._process_group_name([1, 2], use_hashed_name=True)


def test_ranks_with_unequally_many_communicators_still_name_a_new_group_alike(simulator):
    with simulator.fresh(3) as run:
        _, first, second = run(group_across_models)
    assert first == second


@on_simulator()
def test_an_idle_device_is_asked_once_and_only_after_a_while():
    model = by_block()(Stack())
    backward(model)
    torch.accelerator.synchronize(here())
    watched = runtime_of(model).comm.communicators
    with mock.patch.object(collectives.Communicator, "is_busy", return_value=False) as asked:
        assert [watched.stalled_since(60) for _ in range(3)] == [None] * 3 and not asked.called
        assert watched.stalled_since(0) is None and asked.called
        asked.reset_mock()
        assert watched.stalled_since(0) is None and not asked.called


@pytest.mark.parametrize(("version", "overlaps"), [((2, 25, 1), False), ((2, 26, 2), True)])
def test_only_an_nccl_that_orders_its_launches_gets_two(version, overlaps):
    with mock.patch.dict(os.environ), mock.patch.object(nccl, "nccl_version", lambda: version):
        assert nccl.may_overlap("nccl") is overlaps
        os.environ[nccl.VARIABLE] = " 2 "
        assert nccl.may_overlap("nccl")
        os.environ[nccl.VARIABLE] = "three"
        with pytest.raises(ShardingError, match=r"'three'\. Set it to one of auto, 1, 2"):
            by_block()(Stack())


@on_simulator(world=4)
def test_hybrid_sharding_relays_each_reduction_beside_the_computation():
    step = steady_trace(by_block(mesh=square_mesh())(Stack(6)))
    scatters, sums = step.named("reduce_scatter"), step.named("allreduce")
    assert len(scatters) == len(sums) == 7
    for scatter, total, later in zip(scatters, sums, scatters[2:], strict=False):
        assert total.follows(scatter)
        # The next unit, with its four products, and the one after it compute without waiting for either.
        products = [work for work in step.work[: step.work.index(later)] if "mm" in work.name]
        assert sum(work.overlaps(scatter) and work.overlaps(total) for work in products) > 4


def start_again(backend, store):
    rank = dist.get_rank()
    dist.destroy_process_group()
    dist.init_process_group(backend, f"file://{store}", rank=rank, world_size=2)


def averages(backend, store):
    start_again(backend, store)
    assert dist.get_backend() == (backend or "undefined")
    for shard, name in ((by_block(), "reduce_scatter_tensor_coalesced_ AVG"), (replicate, "allreduce_")):
        twins = Twins(Stack, shard)
        with accelerator.trace() as trace:
            twins.train(backward, steps=1)
        assert {found for found, *_ in trace.launches if "reduce" in found} == {name}


def test_a_reduce_scatter_averages_and_an_all_reduce_sums_whatever_the_groups_name(simulator, tmp_path):
    with simulator.fresh(2) as run:
        for number, backend in enumerate([None, accelerator.BACKEND, f"cpu:gloo,sim:{accelerator.BACKEND}"]):
            run(averages, backend, tmp_path / str(number))


def gathers_with(backend, store):
    start_again(f"cpu:gloo,sim:{backend}", store)
    with shrunk_tuning(), accelerator.trace() as trace:
        Twins(Stack, by_block()).train(backward, steps=2)
    return {name for name, *_ in trace.launches if "gather" in name}


def gathers_in_detail(store):
    dist.set_debug_level(dist.DebugLevel.DETAIL)
    return gathers_with(accelerator.BACKEND, store)


def test_neither_gloo_nor_torchs_debugging_wrapper_is_given_a_coalesced_gather(simulator, tmp_path):
    with simulator.fresh(2) as run:
        assert "allgather_into_tensor_coalesced_" in run(gathers_with, accelerator.BACKEND, tmp_path / "a")[0]
        assert run(gathers_with, "gloo", tmp_path / "b")[0] == {"_allgather_base_"}
        assert run(gathers_in_detail, tmp_path / "c")[0] == {"_allgather_base_"}


@on_simulator
def test_side_streams_have_a_high_priority_and_any_stream_can_be_entered_twice():
    device = DeviceStreams(here())
    with mock.patch.object(torch, "Stream", wraps=torch.Stream) as made:
        outer, inner = device.aside("relay"), device.aside("relay")
    assert [call.kwargs["priority"] for call in made.call_args_list if call.args] == [-1]
    assert outer is not inner, "Up to torch 2.10 one object can't be entered twice."

    def twice_at_home():
        with device.aside("upload"):
            return device.call_at_home(device.current)

    with outer, inner:
        assert device.call_at_home(twice_at_home) == device.home != device.current()
    assert device.current() == device.home


def be_impatient():
    watch.NOTICE_SECONDS = 3


def a_rank_leaves(how, folder):
    """The others follow the recorded order, so they are at no sync point when they block on the device."""
    model, values = by_block()(Stack()), []
    for _ in range(5):
        backward(model)
    if dist.get_rank() == 1:
        if how == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        os._exit(0)
    model.blocks[1].register_forward_hook(lambda m, a, output: values.append(output.sum().item()))
    with pytest.raises(RankMismatchError, match="lost its connection to rank 1 while") as caught:
        loss_of(model(batch())).backward()
    assert not values, "What an aborted collective left was read."
    torch.accelerator.synchronize(here())
    for again in (lambda: whole(model.stem.weight), lambda: save_checkpoint(folder / "lost", model)):
        with pytest.raises(ShardingError):
            again()
    (folder / str(dist.get_rank())).write_text(str(caught.value))


@pytest.mark.slow
@pytest.mark.parametrize("how", ["killed", "exits"])
def test_ranks_that_are_stuck_in_a_kernel_abort_it_and_raise(accelerated, tmp_path, monkeypatch, how):
    monkeypatch.setattr("composable_fsdp.testing._pool._GRACE_SECONDS", 60)
    with accelerated.fresh(3, be_impatient) as run, pytest.raises(RankError) as caught:
        run(a_rank_leaves, how, tmp_path)
    assert caught.value.failures == {1: "The process died."}, caught.value
    assert sorted(path.name for path in tmp_path.iterdir()) == ["0", "2"]


def goes_on_alone(folder):
    model = by_block()(Stack())
    backward(model)
    weight = model.stem.weight.full_tensor()
    torch.accelerator.synchronize(here())
    if dist.get_rank() == 1:
        os._exit(0)
    time.sleep(1)
    assert weight.isfinite().all() and not runtime_of(model).comm.watchdog.failure
    (folder / "done").touch()


def test_a_rank_that_ends_when_all_is_sent_disturbs_nobody(accelerated, tmp_path, monkeypatch):
    monkeypatch.setattr("composable_fsdp.testing._pool._GRACE_SECONDS", 60)
    with accelerated.fresh(2, be_impatient) as run, pytest.raises(RankError, match="died"):
        run(goes_on_alone, tmp_path)
    assert (tmp_path / "done").exists()


@on_simulator
def test_a_unit_of_large_matrices_is_one_launch_each_way():
    with shrunk_tuning(unit_bytes=10_000):
        twins = Twins(lambda: Stack(3), by_block())
        twins.train(backward, steps=4)
        with accelerator.trace() as found:
            twins.run(backward)
    names = [name for name, *_ in found.launches]
    assert sum("allgather" in name for name in names) == 4 + 2
    assert sum("reduce_scatter" in name for name in names) == 3 + 1
