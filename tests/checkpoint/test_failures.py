"""Crashes, full disks, damaged files and wrong arguments lose nothing and are named on every rank."""

import contextlib
import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.models import Stack, backward
from torch import nn
from torch.testing import assert_close

from composable_fsdp import (
    CheckpointError,
    RankMismatchError,
    full_state_dict,
    fully_shard,
    load_checkpoint,
    save_checkpoint,
)
from composable_fsdp._checkpoint import background, folder, manifest, tensorfile
from composable_fsdp._checkpoint import save as saving
from composable_fsdp.testing import RankPool


def filled_with(value, **options):
    model = Stack(1, **options)
    for param in model.parameters():
        nn.init.constant_(param, value)
    return model


def save(path, value, blocking=True):
    future = save_checkpoint(path, fully_shard(filled_with(value)), extra=value, blocking=blocking)
    return future and future.result()


def value_at(path):
    """The one number that the whole checkpoint holds."""
    model = filled_with(-1)
    extra = load_checkpoint(path, model, restore_rng=False).extra
    assert_close(model.state_dict(), filled_with(extra).state_dict())
    return extra


def assert_tidy(path):
    assert os.listdir(path.parent) == [path.name]
    names = [file["name"] for file in manifest.read(path)["files"]]
    assert sorted(os.listdir(path)) == [manifest.NAME, *names]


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


def edit_manifest(change):
    def edit(path):
        fields = json.loads((path / manifest.NAME).read_text())
        change(fields)
        (path / manifest.NAME).write_text(json.dumps(fields))

    return edit


def edit_last_file(change):
    def edit(path):
        file = max(path.glob("*.safetensors"))
        file.write_bytes(change(file.read_bytes()))

    return edit


def flip(where):
    def change(data):
        at = int(where * len(data)) if where < 1 else where
        return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]

    return edit_last_file(change)


DAMAGE = [
    (edit_last_file(lambda data: data[:-1]), r"rank-00001\S+ is truncated"),
    (flip(20), r"rank-00001\S+ is corrupt: its header"),
    (flip(0.2), r"rank-00001\S+ is corrupt: the block with model/"),
    (flip(0.7), r"rank-00001\S+ is corrupt: the block with optimizers/"),
    (lambda path: max(path.glob("*.safetensors")).unlink(), r"rank-00001\S+ is missing"),
    (lambda path: (path / manifest.NAME).unlink(), "manifest.json is missing"),
    (lambda path: os.truncate(path / manifest.NAME, 99), "manifest.json is truncated"),
    (edit_manifest(lambda fields: fields.update(version=2)), "newer format version 2"),
    (edit_manifest(lambda fields: fields.update(extra=2)), "does not match its checksum"),
    (edit_manifest(lambda fields: fields.pop("files")), "a field is missing"),
    (edit_manifest(lambda fields: fields["files"][0].update(name="../x.safetensors")), "outside"),
    (shutil.rmtree, "does not exist"),
]


def test_a_damaged_checkpoint_is_refused_before_anything_changes(wire, tmp_path):
    def write():
        model = fully_shard(filled_with(1, hidden=60_001))
        optimizer = torch.optim.Adam(model.parameters())
        backward(model)
        optimizer.step()
        save_checkpoint(tmp_path / "run", model, optimizer)

    def read(expected):
        model = fully_shard(filled_with(7, hidden=60_001))
        optimizer = torch.optim.Adam(model.parameters())
        for index, message in enumerate(expected):
            with pytest.raises(CheckpointError, match=message):
                load_checkpoint(tmp_path / str(index), model, optimizer)
        assert all((param.to_local() == 7).all() for param in model.parameters()) and not optimizer.state

    wire(write)
    for index, (damage, _) in enumerate(DAMAGE):
        damage(shutil.copytree(tmp_path / "run", tmp_path / str(index)))
    for world in (2, 3):
        wire(read, [message for _, message in DAMAGE], world=world)


def test_state_that_does_not_fit_is_refused_by_name(tmp_path):
    def adam(model):
        return torch.optim.Adam([{"params": model.stem.parameters()}, {"params": model.head.parameters()}])

    path, model, deeper = tmp_path / "run", fully_shard(filled_with(1)), fully_shard(Stack(2))
    save_checkpoint(path, model, adam(model))
    model = fully_shard(filled_with(7))
    both = [*model.stem.parameters(), *model.head.parameters()]
    for args, message in [
        ((Stack(1, hidden=8),), r"blocks.0.up.weight has shape \(7, 6\), but \(8, 6\)"),
        ((deeper,), "Missing keys: blocks.1.norm.weight"),
        ((Stack(0),), "Unexpected keys: blocks.0.norm.weight"),
        ((Stack(1).to("meta"),), "stem.weight has no memory"),
        ((model, {"muon": adam(model)}), "no optimizer named 'muon'. It has: optimizer"),
        ((model, torch.optim.SGD(both)), "saved from Adam, but is SGD"),
        ((model, torch.optim.Adam(both)), "saved as several groups"),
        ((model, torch.optim.Adam(model.stem.parameters())), "Unexpected keys: optimizers/optimizer/head"),
        ((model, adam(deeper)), "not the model's"),
        ((model, [adam(model)]), "mapping of names"),
    ]:
        with pytest.raises(CheckpointError, match=message):
            load_checkpoint(path, *args)
    assert_close(full_state_dict(model), filled_with(7).state_dict())
    result = load_checkpoint(path, model, torch.optim.Adam(model.parameters()), strict=False)
    assert result.missing_keys[0] == "optimizers/optimizer/blocks.0.norm.weight"
    assert_close(full_state_dict(model), filled_with(1).state_dict())


def test_bad_arguments_on_one_rank_are_raised_on_all(wire, tmp_path):
    def run():
        model, rank = fully_shard(Stack(1)), dist.get_rank()
        optimizer = torch.optim.Adam(model.parameters())
        backward(model)
        optimizer.step()
        for path, options, message in [
            (
                "run",
                {"rank_extra": {"loader": object() if rank else 0}},
                "rank 1: rank_extra/loader is a object",
            ),
            ("run", {"extra": model.state_dict()}, "rank 0: extra/stem.weight is sharded"),
            ("run", {"optimizer": optimizer if rank else None}, "differ in optimizers/optimizer/stem.weight"),
            ("run", {"blocking": not rank}, "rank 1: blocking"),
            (f"run{rank}", {}, "rank 1: .*file system that they share"),
        ]:
            with pytest.raises(CheckpointError, match=message):
                save_checkpoint(tmp_path / path, model, **options)
        for path, message in [("s3://bucket/run", "URL"), ("", "empty"), (None, "NoneType")]:
            with pytest.raises(CheckpointError, match=message):
                save_checkpoint(path, model)
        with pytest.raises(RankMismatchError, match=r"rank 0: calling save_checkpoint.*load_checkpoint"):
            (load_checkpoint if rank else save_checkpoint)(tmp_path / "run", model)

    wire(run)
    assert os.listdir(tmp_path) == []
