"""`CheckpointManager`: what it keeps, what it resumes from, and how it stops."""

import contextlib
import errno
import os
import shutil
import signal
import threading
import time
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from checkpoint.helpers import everything, filled_with, same, save, train, value_at
from checkpoint.test_failures import at_each_disk_operation
from support.device import host_waits
from support.models import Stack, backward, by_block
from support.ranks import on_accelerators, on_ranks, on_wire

from composable_fsdp import CheckpointError, CheckpointManager, ShardingError, fully_shard, replicate
from composable_fsdp._checkpoint import save as saving
from composable_fsdp._checkpoint import tensorfile
from composable_fsdp._errors import DamagedError


def save_steps(folder, *steps, keep=3, shard=fully_shard):
    for step in steps:
        with CheckpointManager(folder, shard(filled_with(step)), keep=keep) as manager:
            manager.save(step, extra=step)
    return manager


def on_first_rank(work):
    dist.barrier()
    if dist.get_rank() == 0:
        work()
    dist.barrier()


@pytest.mark.transports("collectives")
@pytest.mark.slow
@pytest.mark.parametrize("shard", [by_block(), by_block(cpu_offload=True), replicate])
@on_ranks
def test_a_resumed_run_goes_on_as_an_unbroken_one(shard, tmp_path):
    def run(folder, steps):
        torch.manual_seed(0)
        model = shard(Stack())
        optimizer = torch.optim.AdamW(model.parameters())
        torch.manual_seed(dist.get_rank())
        with CheckpointManager(folder, model, optimizer, keep=2) as manager:
            if resumed := manager.resume():
                assert (resumed.extra, resumed.rank_extra) == (-resumed.step, dist.get_rank())
            for step in range(resumed.step + 1 if resumed else 1, steps + 1):
                train(model, optimizer, 1)
                manager.save(step, extra=-step, rank_extra=dist.get_rank())
        assert manager.steps() == [steps - 1, steps]
        return everything(model, optimizer)

    run(tmp_path / "broken", 9)
    same(run(tmp_path / "broken", 11), run(tmp_path / "whole", 11))
    assert sorted(os.listdir(tmp_path / "broken")) == ["step-10", "step-11"]


@on_ranks
def test_a_save_holds_the_state_of_its_call_while_training_goes_on(tmp_path):
    model, release = fully_shard(filled_with(1)), threading.Event()
    batched = tensorfile._batched
    with CheckpointManager(tmp_path, model) as manager:
        for step in (1, 2):
            release.clear()
            with mock.patch.object(
                tensorfile, "_batched", lambda chunks: release.wait(60) and batched(chunks)
            ):
                manager.save(step, extra=step)
                for param in model.parameters():
                    param.detach().add_(1)
                assert not (tmp_path / f"step-{step}").exists()
                dist.barrier()
                release.set()
                manager.wait()
    assert [value_at(tmp_path / f"step-{step}") for step in (1, 2)] == [1, 2]


def test_there_is_a_whole_checkpoint_at_every_moment_and_what_a_kill_leaves_is_cleared(tmp_path):
    save_steps(live := tmp_path / "live", 1)
    moments, copying = [], threading.Lock()

    def photograph():
        if copying.acquire(blocking=False):
            moments.append(shutil.copytree(live, tmp_path / str(len(moments))))
            copying.release()

    with at_each_disk_operation(photograph):
        save_steps(live, 2, keep=1)
    found = [CheckpointManager(moment, filled_with(0)).resume().extra for moment in moments]
    assert found == sorted(found) and set(found) == {1, 2}
    for moment in moments:
        save_steps(moment, 3, keep=1)
        left = [path for path in moment.iterdir() if path.is_file() or any(path.iterdir())]
        assert left == [moment / "step-3"]


@on_wire
def test_a_failed_save_is_raised_on_all_ranks_and_removes_nothing(tmp_path):
    save_steps(tmp_path, 1)
    full = mock.patch.object(saving, "write_file", side_effect=OSError("No space left"))
    with (
        full if dist.get_rank() else contextlib.nullcontext(),
        pytest.raises(CheckpointError, match=r"rank 1: .*No space left"),
    ):
        save_steps(tmp_path, 2, keep=1)
    dist.barrier()
    assert os.listdir(tmp_path) == ["step-1"]


def test_files_that_it_did_not_write_stay(tmp_path):
    save_steps(tmp_path, 1, 2, keep=None)
    save(tmp_path / "step-3", 3)
    shutil.copytree(tmp_path / "step-1", tmp_path / "step-4")
    (tmp_path / "step-5").symlink_to(save_steps(tmp_path / "elsewhere", 5)._at(5))
    (tmp_path / "step-0").mkdir()
    for name in ("log.txt", "step-2/tokenizer.json", "step-0/notes.txt", "step-6"):
        (tmp_path / name).write_text("mine")
    ours = {
        tmp_path / "step-1",
        *tmp_path.glob("step-[12]/manifest.json"),
        *tmp_path.glob("step-[12]/rank-*"),
    }
    before = set(tmp_path.rglob("*"))
    for step in (3, 4, 5):
        with pytest.raises(CheckpointError, match="not replaced"):
            save_steps(tmp_path, step)
    save_steps(tmp_path, 9, keep=1)
    assert before - set(tmp_path.rglob("*")) == ours


DAMAGE = {
    "a flipped bit": lambda path: (file := max(path.glob("rank*"))).write_bytes(
        (data := file.read_bytes())[:-9] + bytes([data[-9] ^ 1]) + data[-8:]
    ),
    "a lost file": lambda path: max(path.glob("rank*")).unlink(),
    "a short file": lambda path: os.truncate(min(path.glob("rank*")), 100),
    "half a manifest": lambda path: os.truncate(path / "manifest.json", 100),
    "no manifest": lambda path: (path / "manifest.json").unlink(),
}


@pytest.mark.parametrize("damage", DAMAGE)
@on_ranks
def test_a_damaged_checkpoint_is_passed_over_with_a_warning_on_the_first_rank(damage, tmp_path):
    save_steps(tmp_path, 1, 2)
    on_first_rank(lambda: DAMAGE[damage](tmp_path / "step-2"))
    model = fully_shard(filled_with(0))
    with CheckpointManager(tmp_path, model, keep=2) as manager:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            assert manager.resume().step == 1 and model.head.bias.full_tensor().eq(1).all()
        assert ["step-2" in str(warning.message) for warning in caught] == [True] * (dist.get_rank() == 0)
        manager.save(3, extra=1)
        assert manager.steps() == [1, 3]
        manager.save(2, extra=1)
    assert value_at(tmp_path / "step-2") == 1


@on_wire
def test_a_folder_with_only_damaged_checkpoints_is_an_error_and_a_new_run_removes_none(tmp_path):
    save_steps(tmp_path, 1, 2, 3)
    kinds = "a flipped bit", "a lost file", "no manifest"
    on_first_rank(lambda: [DAMAGE[kind](tmp_path / f"step-{n}") for n, kind in enumerate(kinds, 1)])
    before = {file.name: file.read_bytes() for file in tmp_path.glob("*/rank*")}
    with CheckpointManager(tmp_path, fully_shard(filled_with(0)), keep=1) as manager:
        with pytest.raises(CheckpointError, match=r"Every checkpoint .* damaged.*step-3"):
            manager.resume()
        for step in (1, 3, 4):
            manager.save(step)
    assert before.items() <= {file.name: file.read_bytes() for file in tmp_path.glob("*/rank*")}.items()
    assert len(list(tmp_path.glob("abandoned-step-1.*/manifest.json"))) == 1


@pytest.mark.parametrize("name", ["run", "step-2", "manifest.json", "rank-00000"])
def test_an_io_error_is_taken_neither_for_damage_nor_for_absence(name, tmp_path):
    """`Path` swallows the error here, as it does from Python 3.14 on."""

    def failing(function):
        def call(path, *args, **kwargs):
            if os.path.basename(str(path)).startswith(name):
                raise OSError(errno.EIO, "Input/output error")
            return function(path, *args, **kwargs)

        return call

    save_steps(tmp_path / "run", 1, 2)
    manager, before = CheckpointManager(tmp_path / "run", filled_with(0)), set(tmp_path.rglob("*"))
    with (
        mock.patch.multiple(
            os, **{f: failing(getattr(os, f)) for f in ("stat", "listdir", "scandir", "open")}
        ),
        mock.patch.object(Path, "is_file", lambda path: os.path.isfile(path)),
        mock.patch.object(Path, "exists", lambda path: os.path.exists(path)),
    ):
        with pytest.raises(CheckpointError, match="Input/output error") as caught:
            manager.resume()
        assert not isinstance(caught.value, DamagedError)
        if name != "rank-00000":
            with pytest.raises(CheckpointError, match="Input/output error"):
                manager.save(2)
    assert set(tmp_path.rglob("*")) == before


@pytest.mark.parametrize(("other", "message"), [((2, 6, 7), "Missing keys"), ((1, 6, 9), "shape")])
@on_wire
def test_another_models_checkpoint_is_an_error_and_no_older_one_is_tried(other, message, tmp_path):
    model = by_block()(Stack(*other))
    with CheckpointManager(tmp_path, model) as manager:
        manager.save(1)
    save_steps(tmp_path, 2)
    with pytest.raises(CheckpointError, match=message):
        manager.resume()


@on_wire
def test_the_ranks_of_a_plain_model_pass_over_what_only_one_finds_damaged(tmp_path):
    with CheckpointManager(tmp_path, model := filled_with(1)) as manager:
        for step in (1, 2):
            manager.save(step, rank_extra=step)
    on_first_rank(lambda: DAMAGE["a flipped bit"](tmp_path / "step-2"))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assert CheckpointManager(tmp_path, model).resume().rank_extra == 1


def test_a_step_may_be_a_tensor_that_goes_on_counting(tmp_path):
    step = torch.tensor(0)
    with CheckpointManager(tmp_path, filled_with(1), keep=1) as manager:
        for _ in range(3):
            manager.save(step)
            step += 1
    assert manager.steps() == [2]


def test_notes_that_a_failed_save_has_left_alone_are_debris(tmp_path):
    save_steps(tmp_path, 1)
    (tmp_path / "step-2" / f".{'a' * 16}.notes").mkdir(parents=True)
    assert CheckpointManager(tmp_path, filled_with(0)).resume().step == 1
    save_steps(tmp_path, 3, keep=1)
    assert os.listdir(tmp_path) == ["step-3"]


def test_a_manager_that_keeps_all_comes_back_to_a_save_that_may_yet_commit(tmp_path):
    (killed := tmp_path / "step-1").mkdir()
    for kind in ("pending", f"committing-{int(time.time())}"):
        (killed / f".{'0' * 16}.{kind}").touch()
    with CheckpointManager(tmp_path, filled_with(1), keep=None) as manager:
        for step in (2, 3):
            manager.save(step)
        assert manager.steps() == [2, 3] and killed.exists()
        with mock.patch("composable_fsdp._checkpoint.folder.FLAG_SECONDS", 0):
            manager.save(4)
            manager.wait()
    assert not killed.exists()


def test_a_signal_reaches_every_manager(tmp_path):
    first, second = (CheckpointManager(tmp_path / name, filled_with(1)) for name in "ab")
    with first, second:
        signal.raise_signal(signal.SIGUSR1)
        assert first.stop_requested() and second.stop_requested()


def test_bad_arguments_are_named(tmp_path):
    model = filled_with(1)
    save(tmp_path / "one", 1)
    for keep in (0, -1, 1.5, True):
        with pytest.raises(ShardingError, match="keep"):
            CheckpointManager(tmp_path, model, keep=keep)
    for step in (-1, 1.5, "1", True, None, torch.tensor(2.5)):
        with pytest.raises(CheckpointError, match="step must be"):
            CheckpointManager(tmp_path, model).save(step)
    for name, message in [("one", "a checkpoint itself"), ("one/manifest.json", "is a file")]:
        with pytest.raises(CheckpointError, match=message):
            CheckpointManager(tmp_path / name, model).resume()
    with pytest.raises(CheckpointError, match="with block"):
        CheckpointManager(tmp_path, model).stop_requested()
    assert CheckpointManager(tmp_path / "new", model).resume() is None and os.listdir(tmp_path) == ["one"]


@pytest.mark.parametrize(("number", "rank"), [(signal.SIGTERM, 2), (signal.SIGUSR1, 0)])
@on_ranks(world=3)
def test_a_signal_to_one_rank_stops_all_at_the_same_step(number, rank, tmp_path):
    model, answers, before = by_block()(Stack()), [], signal.getsignal(number)
    with CheckpointManager(tmp_path, model) as manager:
        for step in range(6):
            backward(model)
            if (step, dist.get_rank()) == (3, rank):
                signal.raise_signal(number)
            answers.append(manager.stop_requested())
    assert answers == [False] * 3 + [True] * 3 and signal.getsignal(number) is before


@on_accelerators
def test_asking_whether_to_stop_does_not_wait_for_the_device(tmp_path):
    model = by_block()(Stack())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with CheckpointManager(tmp_path, model) as manager:
        for step in range(4):
            backward(model)
            optimizer.step()
            assert host_waits(manager.stop_requested) == 0 or step == 0


@on_wire
def test_a_rank_that_asks_alone_whether_to_stop_gets_an_error(tmp_path):
    model = by_block()(Stack())
    with CheckpointManager(tmp_path, model) as manager, pytest.raises(ShardingError, match="whether to stop"):
        manager.stop_requested()
        manager.save(1) if dist.get_rank() else manager.stop_requested()


def test_a_forked_worker_still_ends_at_sigterm(tmp_path):
    with CheckpointManager(tmp_path, filled_with(1)), warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        if not (child := os.fork()):
            signal.raise_signal(signal.SIGTERM)
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGTERM
