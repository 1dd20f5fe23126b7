"""Crashes, full disks and other saves lose no checkpoint."""

import contextlib
import errno
import os
import resource
import shutil
import signal
import subprocess
import sys
import threading
import types
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from checkpoint.helpers import assert_tidy, filled_with, save, value_at
from support.models import backward
from torch import nn
from torch.testing import assert_close

from composable_fsdp import (
    CheckpointError,
    full_state_dict,
    fully_shard,
    load_checkpoint,
    save_checkpoint,
)
from composable_fsdp._checkpoint import background, folder, manifest, tensorfile
from composable_fsdp._checkpoint import save as saving
from composable_fsdp.testing import RankPool


@contextlib.contextmanager
def at_each_disk_operation(act):
    """Calls `act` before and after each call that changes the disk, or makes a change last."""

    def around(function):
        def call(*args, **kwargs):
            act()
            result = function(*args, **kwargs)
            act()
            return result

        return call

    with contextlib.ExitStack() as stack:
        for name in ("fsync", "replace", "rename", "unlink", "mkdir"):
            stack.enter_context(mock.patch.object(os, name, around(getattr(os, name))))
        yield


@pytest.mark.parametrize("blocking", [True, False])
@pytest.mark.parametrize("replaces", [True, False])
def test_the_disk_holds_the_old_or_the_new_checkpoint_at_every_moment(tmp_path, replaces, blocking):
    path, moments, copying = tmp_path / "live" / "run", [], threading.Lock()
    path.parent.mkdir()
    if replaces:
        save(path, 1)

    def photograph():
        if copying.acquire(blocking=False):
            moments.append(shutil.copytree(path.parent, tmp_path / str(len(moments))) / "run")
            copying.release()

    with at_each_disk_operation(photograph):
        save(path, 2, blocking)
    found = [value_at(moment) if moment.exists() else 0 for moment in moments]
    assert found == sorted(found) and set(found) == {int(replaces), 2}
    for moment in moments:
        save(moment, 3)
        assert_tidy(moment)


def test_files_reach_the_disk_before_the_manifest_names_them(tmp_path):
    save(tmp_path / "run", 1)
    events = []
    with (
        mock.patch.object(os, "fsync", lambda fd: events.append(os.fstat(fd).st_ino)),
        mock.patch.object(os, "replace", lambda *paths: (events.append("commit"), os.rename(*paths))),
    ):
        save(tmp_path / "run", 2)
    commit, inode = events.index("commit"), (tmp_path / "run").stat().st_ino
    assert set(events[:commit]) == {inode, *(file.stat().st_ino for file in (tmp_path / "run").iterdir())}
    assert events[commit + 1 :] == [inode]


STAGES = {
    "beginning": (0, folder, "sweep", 1),
    "writing on the first rank": (0, tensorfile, "_batched", 1),
    "syncing on the second rank": (1, os, "fsync", 1),
    "committing": (0, os, "replace", 1),
    "clearing the old files": (0, saving, "sweep", 2),
}


@pytest.mark.slow
@pytest.mark.parametrize("stage", STAGES)
def test_a_killed_rank_leaves_a_whole_checkpoint(tmp_path, stage):
    def killed():
        rank, owner, name, _ = STAGES[stage]
        save(tmp_path / "run", 1)
        if dist.get_rank() == rank:
            setattr(owner, name, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
        save(tmp_path / "run", 2)

    with RankPool(2) as pool, pytest.raises(AssertionError, match="The process died"):
        pool.run(killed)
    assert value_at(tmp_path / "run") == STAGES[stage][3]
    save(tmp_path / "run", 3)
    assert_tidy(tmp_path / "run")


@pytest.mark.parametrize("blocking", [True, False])
@pytest.mark.parametrize(("rank", "call"), [(1, "fsync"), (0, "replace")])
def test_a_full_disk_on_one_rank_is_raised_on_all(wire, tmp_path, rank, call, blocking):
    def run():
        save(tmp_path / "run", 1)
        full = mock.patch.object(os, call, side_effect=OSError(errno.ENOSPC, "No space left on device"))
        with full if dist.get_rank() == rank else contextlib.nullcontext():
            for name in ("run", "new"):
                with pytest.raises(CheckpointError, match=f"rank {rank}: .*No space left"):
                    save(tmp_path / name, 2, blocking)

    wire(run)
    assert value_at(tmp_path / "run") == 1
    assert_tidy(tmp_path / "run")


def test_training_goes_on_during_a_background_save(ranks, tmp_path):
    def run():
        model, release = fully_shard(filled_with(1)), threading.Event()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        batched = tensorfile._batched
        with mock.patch.object(tensorfile, "_batched", lambda chunks: release.wait(60) and batched(chunks)):
            future = save_checkpoint(tmp_path / "run", model, extra=1, blocking=False)
            backward(model)
            optimizer.step()
            assert not future.done() and not (tmp_path / "run").exists()
            dist.barrier()
            release.set()
            assert load_checkpoint(tmp_path / "run", model).extra == 1
        assert_close(full_state_dict(model, rank0_only=False), filled_with(1).state_dict())
        futures = [save_checkpoint(tmp_path / "run", model, extra=n, blocking=False) for n in (5, 1)]
        assert [future.result() for future in futures] == [None, None]

    ranks(run)
    assert value_at(tmp_path / "run") == 1
    assert_tidy(tmp_path / "run")


def test_a_rank_that_waits_for_a_background_save_looks_ever_more_rarely(tmp_path):
    clock = types.SimpleNamespace(now=0.0, looks=0)

    def sleep(seconds):
        clock.now, clock.looks = clock.now + seconds, clock.looks + 1
        if clock.now > 100:
            save._say(outcome={"value": None})

    save = background.Background(
        types.SimpleNamespace(rank=0, runtime=None), types.SimpleNamespace(notes=tmp_path)
    )
    with mock.patch.object(
        background, "time", types.SimpleNamespace(monotonic=lambda: clock.now, sleep=sleep)
    ):
        assert save._hear([0], "outcome") == [{"value": None}]
    assert clock.looks < 60 and clock.now < 103


def test_a_background_save_notices_a_silent_rank(wire, tmp_path):
    def run():
        save(tmp_path / "run", 1)
        if dist.get_rank() == 1:
            with mock.patch.object(background.Background, "start", return_value=None):
                return save(tmp_path / "run", 2, blocking=False)
        with (
            mock.patch.object(background, "SILENCE_SECONDS", 0.3),
            pytest.raises(CheckpointError, match=r"rank 1: .*no sign of life"),
        ):
            save(tmp_path / "run", 2, blocking=False)

    wire(run)
    assert value_at(tmp_path / "run") == 1
    assert_tidy(tmp_path / "run")


@pytest.mark.slow
def test_a_program_that_ends_finishes_its_background_save(tmp_path):
    program = (
        "import os, sys, time, torch, composable_fsdp\n"
        "os.fsync = lambda fd: time.sleep(0.1)\n"
        "composable_fsdp.save_checkpoint(sys.argv[1], torch.nn.Linear(2, 2), extra=4, blocking=False)"
    )
    subprocess.run([sys.executable, "-c", program, tmp_path / "run"], check=True, timeout=120)
    assert load_checkpoint(tmp_path / "run", nn.Linear(2, 2)).extra == 4


def test_of_two_jobs_that_save_to_one_path_the_overtaken_one_fails(tmp_path):
    save(tmp_path / "run", 1)
    slow = folder.Draft.begin(tmp_path / "run")
    save(tmp_path / "run", 2)
    with pytest.raises(CheckpointError, match="Another save"):
        slow.commit("{}")
    slow.abandon()
    assert value_at(tmp_path / "run") == 2


def test_only_a_checkpoint_is_replaced_and_its_neighbours_stay(tmp_path):
    for name in ("notes.txt", manifest.NAME):
        (other := tmp_path / f"with {name}").mkdir()
        (other / name).write_text("{}")
        for path in (other, other / name):
            with pytest.raises(CheckpointError, match="not a checkpoint"):
                save(path, 1)
        assert [file.read_text() for file in other.iterdir()] == ["{}"]
    (path := tmp_path / "run é.1").mkdir()
    save(path, 1)
    (path / "tokenizer.json").write_text("{}")
    (path / manifest.NAME).write_text("damaged")
    (tmp_path / "latest").symlink_to(path)
    save(f"{tmp_path}/latest/", 2)
    assert value_at(path) == 2 and len(os.listdir(path)) == 3 and (path / "tokenizer.json").exists()


def test_a_write_that_stops_halfway_leaves_the_old_checkpoint(tmp_path):
    save(tmp_path / "run", 1)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**21, limits[1]))
    try:
        with pytest.raises(CheckpointError, match="File too large"):
            save_checkpoint(tmp_path / "run", nn.Linear(1024, 1024))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert value_at(tmp_path / "run") == 1
    assert_tidy(tmp_path / "run")


@pytest.mark.parametrize("name", ["tokenizer.json", manifest.NAME])
def test_files_put_into_a_new_folder_during_a_background_save_stay(tmp_path, name):
    path, release, batched = tmp_path / "run", threading.Event(), tensorfile._batched
    with mock.patch.object(tensorfile, "_batched", lambda chunks: release.wait(60) and batched(chunks)):
        future = save_checkpoint(path, filled_with(1), extra=1, blocking=False)
        path.mkdir()
        (path / name).write_text("{}")
        release.set()
        failure = future.exception()
    if name == manifest.NAME:
        assert isinstance(failure, CheckpointError) and os.listdir(path) == [name]
    else:
        assert failure is None and value_at(path) == 1 and len(os.listdir(path)) == 3
    assert (path / name).read_text() == "{}" and os.listdir(tmp_path) == ["run"]


@pytest.mark.parametrize("blocking", [True, False])
def test_a_save_needs_no_new_thread(tmp_path, blocking):
    model, other = nn.Linear(1024, 600), nn.Linear(1024, 600)
    ending = RuntimeError("can't create new thread at interpreter shutdown")
    with mock.patch.object(threading.Thread, "start", side_effect=ending):
        future = save_checkpoint(tmp_path / "run", model, blocking=blocking)
    assert blocking or future.result(0) is None
    load_checkpoint(tmp_path / "run", other)
    assert_close(other.state_dict(), model.state_dict())
