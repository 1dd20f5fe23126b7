"""Late, blocked and killed ranks, and what a job leaves behind."""

import contextlib
import gc
import os
import re
import signal
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from support import kills
from support.models import Block, Flow, Stack, backward, batch, by_block, loss_of
from support.ranks import on_ranks

from composable_fsdp import RankMismatchError, clip_grad_norm_, replicate
from composable_fsdp._transport import watchdog as watch
from composable_fsdp.testing import RankError, whole

pytestmark = pytest.mark.slow


def be_impatient():
    watch.NOTICE_SECONDS = 1.5


@pytest.fixture
def fresh(ranks):
    """Ranks of their own, which give notice after 1.5 s in place of 30."""
    with ranks.fresh(3, be_impatient) as run:
        yield run


def wait_for_text(path, text):
    deadline = time.monotonic() + 60
    while not (path.exists() and text in path.read_text()):
        assert time.monotonic() < deadline, f"{path.name} never got {text!r}"
        time.sleep(0.05)


def one_rank_is_late(folder):
    model = by_block()(Stack())
    with open(folder / str(dist.get_rank()), "w") as log, contextlib.redirect_stderr(log):
        if dist.get_rank() == 1:
            for rank, text in enumerate(["has waited", "is awaited", "has waited"]):
                wait_for_text(folder / str(rank), text)
        backward(model)


@pytest.mark.transports("collectives")
def test_a_late_rank_is_no_error_and_both_sides_say_so(fresh, tmp_path):
    fresh(one_rank_is_late, tmp_path)
    assert "for rank 1 while gathering Stack for forward" in (tmp_path / "0").read_text()
    assert "with join(model)" in (tmp_path / "0").read_text()
    assert "rank 1 is busy or blocked at" in (tmp_path / "1").read_text()
    assert "for gathering Stack for forward" in (tmp_path / "1").read_text()


def one_rank_is_in_a_barrier(folder):
    model = by_block()(Stack())
    with open(folder / str(dist.get_rank()), "w") as log, contextlib.redirect_stderr(log):
        if dist.get_rank() == 0:
            whole(model.stem.weight)
        elif dist.get_rank() == 1:
            dist.barrier()
        else:
            wait_for_text(folder / "1", "is awaited")
            wait_for_text(folder / "0", "has waited")
            raise SystemExit("seen enough")


@pytest.mark.transports("collectives")
def test_a_rank_that_is_blocked_outside_our_code_prints_what_it_is_awaited_for(fresh, tmp_path):
    with pytest.raises(RankError, match="seen enough"):
        fresh(one_rank_is_in_a_barrier, tmp_path)
    assert "awaited by rank 0 for gathering stem.weight with full_tensor()" in (tmp_path / "1").read_text()


def ranks_first_differ_around_a_barrier(folder):
    def flow(model, x):
        return model.a(model.b(x) if differs else x)

    model, differs = by_block()(Flow(flow, a=Block(), b=Block())), False
    for _ in range(4):
        backward(model)
    with open(folder / str(dist.get_rank()), "w") as log, contextlib.redirect_stderr(log):
        differs = dist.get_rank() == 0
        model(batch()).sum().item()
        if dist.get_rank() == 2:
            wait_for_text(folder / "0", "has waited")
            wait_for_text(folder / "1", "is awaited")
            raise SystemExit("seen enough")
        dist.barrier()


@pytest.mark.transports("collectives")
def test_the_documented_stall_at_a_collective_before_backward_gives_notice(fresh, tmp_path):
    with pytest.raises(RankError, match="seen enough"):
        fresh(ranks_first_differ_around_a_barrier, tmp_path)
    assert "awaited by rank 0" in (tmp_path / "1").read_text()


def one_rank_is_killed(folder, when):
    def die(*_):
        if step == 4 and dist.get_rank() == 2:
            os.kill(os.getpid(), signal.SIGKILL)

    model = by_block()(Stack())
    model.blocks[1].register_forward_hook(
        lambda m, a, out: (out.register_hook(die) if when == "backward" else die()) and None
    )
    with pytest.raises(RankMismatchError) as caught:
        for step in range(7):  # noqa: B007  `die` reads it
            backward(model)
            model.stem.weight.grad.to_local().cpu()  # On an accelerator this is where the host blocks.
    (folder / str(dist.get_rank())).write_text(str(caught.value))


@pytest.mark.parametrize("when", ["forward", "backward"])
def test_when_a_rank_is_killed_the_others_name_it_and_nothing_is_left(fresh, tmp_path, monkeypatch, when):
    monkeypatch.setattr("composable_fsdp.testing._pool._GRACE_SECONDS", 30)
    before = set(Path("/dev/shm").iterdir())
    with pytest.raises(RankError) as caught:
        fresh(one_rank_is_killed, tmp_path, when)
    assert caught.value.failures == {2: "The process died."}
    for rank in (0, 1):
        assert f"Rank {rank} lost its connection to rank 2" in (tmp_path / str(rank)).read_text()
    # OpenMP and multiprocessing put files there too, in test runs beside this one.
    new = set(Path("/dev/shm").iterdir()) - before
    assert [path for path in new if not path.name.startswith(("__KMP", "sem."))] == []


MANY_EXCHANGES = "join", "summon_full_params", "load_full_state_dict"


def assert_each_kill_is_named(transport, call):
    said = list(kills.outcomes(transport, call))
    assert len(said) > 1
    assert [text for text in said if not re.match(r"True: .*lost its connection to rank", text)] == []


@pytest.mark.cpu_only(reason="simulated ranks are slow to start, and have the next test")
@pytest.mark.parametrize(
    "call",
    [pytest.param(call, marks=[pytest.mark.soak] * (call in MANY_EXCHANGES)) for call in kills.CALLS],
)
def test_a_kill_at_any_exchange_of_any_call_is_named_by_the_survivor(ranks, call):
    assert_each_kill_is_named(ranks.transport, call)


@pytest.mark.parametrize(
    "call", [pytest.param(call, marks=[pytest.mark.soak] * ("clip" not in call)) for call in kills.CALLS]
)
def test_a_kill_is_named_on_the_simulated_accelerator(simulator, call):
    assert_each_kill_is_named(simulator.transport, call)


def resources():
    gc.collect()
    return {
        "descriptors": len(os.listdir("/proc/self/fd")),
        "threads": (len(os.listdir("/proc/self/task")), threading.active_count()),
        "segments": Path("/proc/self/maps").read_text().count("composable-fsdp"),
        "groups": dist.get_pg_count(),
        "tensors": sum(issubclass(type(found), torch.Tensor) for found in gc.get_objects()),
    }


@on_ranks
def test_a_hundred_models_leave_nothing_behind():
    def build_and_drop(count):
        for index in range(count):
            model = (replicate if index % 4 == 1 else by_block())(Stack(1))
            backward(model)
        del model
        return resources(), len(gc.get_objects())

    (before, objects), (after, more_objects) = build_and_drop(4), build_and_drop(100)
    assert after == before
    assert more_objects - objects < 100


@pytest.mark.transports("collectives", "shared-memory")
@on_ranks
def test_memory_is_flat_over_many_steps():
    model = by_block()(Stack(1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, foreach=True)

    def train(steps):
        for step in range(steps):
            loss_of(model(batch())).backward()
            clip_grad_norm_(model, 1.0)
            optimizer.step()
            optimizer.zero_grad()
            if step % 50 == 25:
                with torch.no_grad():
                    model(batch())
        # The interpreter's cache of attribute lookups keeps thousands of names alive, and fills slowly.
        (getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache)()
        gc.collect()
        return sys.getallocatedblocks(), resources()

    steps = 2000 if os.environ.get("HYPOTHESIS_PROFILE") == "soak" else 400
    (blocks, before), (more_blocks, after) = train(100), train(steps)
    assert after == before
    assert more_blocks - blocks < 0.9 * steps  # A leak takes a block a step.
