"""Checkpoints in a bucket are the same as on a disk, and cost few requests."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from checkpoint.helpers import everything, filled_with, same, train
from checkpoint.test_format import PLAIN, make, ramp
from safetensors.torch import load, save
from stores import helpers
from stores.helpers import access, assert_tidy, value_at
from support.models import Stack, by_block
from support.s3 import SECRET
from torch import nn

from composable_fsdp import (
    CheckpointError,
    CheckpointManager,
    full_state_dict,
    fully_shard,
    load_checkpoint,
    load_pretrained,
    save_checkpoint,
)
from composable_fsdp._checkpoint import ranges, reader, uploads
from composable_fsdp._cli import main

FORMAT_1 = Path(__file__).parents[1] / "checkpoint" / "format-1"
MIB = 1 << 20


def files_in(folder, key):
    return {f"{key}/{file.name}": file.read_bytes() for file in folder.iterdir()}


def trained(seed, steps=2):
    torch.manual_seed(seed)
    model = by_block()(Stack())
    train(model, optimizer := torch.optim.AdamW(model.parameters()), steps)
    return model, optimizer


@pytest.mark.transports("collectives")
@pytest.mark.parametrize(("world", "blocking"), [(2, True), (3, False), (1, True)])
def test_a_checkpoint_in_a_bucket_loads_at_any_world_size(ranks, server, bucket, world, blocking):
    def write():
        model, optimizer = trained(0)
        future = save_checkpoint(bucket / "a b/é", model, optimizer, blocking=blocking, **access(bucket))
        assert blocking or future.result() is None
        return everything(model, optimizer)

    def read(saved):
        model, optimizer = trained(1, 0)
        load_checkpoint(bucket / "a b/é/", model, optimizer, restore_rng=False, **access(bucket))
        same(torch.utils._pytree.tree_map(torch.Tensor.cpu, everything(model, optimizer)), saved)

    saved = ranks(lambda: torch.utils._pytree.tree_map(torch.Tensor.cpu, write()))[0]
    assert_tidy(server.objects(bucket), "a b/é")
    ranks(read, saved, world=world)


@pytest.mark.cpu_only("has a sparse tensor")
def test_format_1_loads_when_it_is_copied_into_a_bucket(wire, server, bucket):
    def run():
        model, optimizer = make()
        result = load_checkpoint(bucket / "old", model, optimizer, **access(bucket))
        assert (repr(result.extra[0]), result.rank_extra) == (repr(PLAIN), {"position": dist.get_rank() * 10})
        for param in model.parameters():
            same(param.full_tensor().cpu(), ramp(param))
            same(optimizer.state[param]["momentum_buffer"].full_tensor().cpu(), -ramp(param))

    server.put(bucket, files_in(FORMAT_1, "old") | {"old/": b""})  # A console makes the folder an object.
    wire(run)


def test_a_checkpoint_that_is_copied_out_of_a_bucket_loads(server, bucket, tmp_path):
    helpers.save(bucket, 4)
    for key, value in server.objects(bucket).items():
        (tmp_path / Path(key).name).write_bytes(value)
    assert load_checkpoint(f"file://{tmp_path}", filled_with(0)).extra == 4


def wide(value):
    model = nn.Sequential(*(nn.Linear(256, 256) for _ in range(160)))
    for number, param in enumerate(model.parameters()):
        nn.init.constant_(param, value * number)
    return fully_shard(model)


@pytest.mark.cpu_only("counts requests")
def test_ranks_stream_their_own_files_up_and_fetch_only_their_ranges(wire, server, bucket, tmp_path):
    def write():
        no_disk = mock.patch.object(tempfile, "tempdir", str(tmp_path / "no such folder"))
        with no_disk, mock.patch.object(uploads, "_SINGLE_BYTES", 0):
            save_checkpoint(bucket / "run", wide(1), **access(bucket))

    def read():
        load_checkpoint(bucket / "run", model := wide(0), restore_rng=False, **access(bucket))
        same(full_state_dict(model, rank0_only=False), full_state_dict(wide(1), rank0_only=False))

    wire(write)
    parts = [request for request in server.requests if "partNumber" in request.query]
    assert all(f"rank-0000{part.who}" in part.path and part.received < 18 * MIB for part in parts)
    assert len(parts) == 4 and len(server.requests) < 30
    for world in (2, 4):
        server.reset()
        wire(read, world=world)
        for rank in range(world):
            own = [request for request in server.requests if request.who == str(rank)]
            # At 4 ranks a part is smaller than a checksum's block, so the whole file is needed.
            assert len(own) < 12 and 20 * MIB < sum(request.sent for request in own) < 22 * MIB


@pytest.mark.parametrize("planned", [True, False])
def test_a_load_of_more_than_is_fetched_at_once_fetches_little_twice(server, bucket, planned):
    """The optimizer's step counts lie together, and each is read between two large tensors."""
    model = nn.Sequential(*(nn.Linear(512, 512) for _ in range(16)))
    train(model, optimizer := torch.optim.AdamW(model.parameters()), 1, width=512)
    save_checkpoint(bucket / "run", model, optimizer, **access(bucket))
    server.reset()
    plan = ranges.StoreRanges.plan
    shuffled = lambda self, wanted, ahead: plan(self, list(wanted)[:: 1 if planned else -1], ahead)  # noqa: E731
    with (
        mock.patch.object(reader, "AHEAD_BYTES", 8 * MIB),
        mock.patch.object(ranges.StoreRanges, "plan", shuffled),
    ):
        load_checkpoint(bucket / "run", model, optimizer, **access(bucket))
    assert sum(request.sent for request in server.requests) < (1.4 if planned else 12) * 48 * MIB
    assert len(server.requests) < 25 or not planned


def test_a_file_of_any_size_has_no_more_parts_than_s3_takes():
    for size in (1, 200 << 30, 5 << 40):
        part = uploads.part_bytes(size)
        assert 5 * MIB <= part <= 5 << 30 and size / part <= 10_000 and not part % (MIB // 4)


@pytest.mark.parametrize("name", ["model/", "model/model.safetensors.index.json", "one.safetensors"])
def test_load_pretrained_reads_from_a_bucket(ranks, server, bucket, name):
    def run():
        with torch.device("meta"):
            model = Stack()
        load_pretrained(by_block()(model), bucket / name, **access(bucket))
        same(dict(full_state_dict(model, rank0_only=False)), weights)

    weights = dict(Stack().state_dict())
    places = {key: f"part-{len(key) % 2}.safetensors" for key in weights}
    files = {
        f"model/{file}": save({key: weights[key] for key in weights if places[key] == file})
        for file in places.values()
    }
    files["model/model.safetensors.index.json"] = json.dumps({"weight_map": places}).encode()
    server.put(bucket, files | {"one.safetensors": save(weights)})
    ranks(run)


def test_inspect_and_consolidate_take_urls(server, bucket, tmp_path, capsys):
    server.put(bucket, files_in(FORMAT_1, "run") | {"folder/tokenizer.json": b"{}"})
    assert main(["inspect", bucket / "run", "--verify"]) == 0
    assert "checksums ok" in " ".join(capsys.readouterr().out.split())
    assert main(["consolidate", str(FORMAT_1), str(tmp_path / "expected.safetensors")]) == 0
    for out in (str(tmp_path / "down.safetensors"), bucket / "up.safetensors", bucket / "folder"):
        assert main(["consolidate", bucket / "run", out]) == 0
    objects, expected = server.objects(bucket), (tmp_path / "expected.safetensors").read_bytes()
    assert (tmp_path / "down.safetensors").read_bytes() == objects["up.safetensors"] == expected
    (shard,) = set(json.loads(objects["folder/model.safetensors.index.json"])["weight_map"].values())
    same(load(objects[f"folder/{shard}"]), load(expected))
    for out, message in [("up.safetensors", "--force"), ("folder", "--force"), ("a.pt", "safetensors")]:
        assert main(["consolidate", bucket / "run", bucket / out]) == 1
        assert message in capsys.readouterr().err
    assert server.objects(bucket) == objects


def test_a_damaged_object_is_named(server, bucket, capsys):
    server.put(bucket, objects := files_in(FORMAT_1, "run"))
    server.put(bucket, {max(objects): objects[max(objects)][:-1] + b"|"})
    assert main(["inspect", bucket / "run", "--verify"]) == 1
    assert f"{bucket / max(objects)} is corrupt" in capsys.readouterr().err


def test_other_objects_are_not_replaced(server, bucket):
    server.put(bucket, objects := {"data/a.txt": b"a", "file": b"b", "run-2/c": b"c"})
    for key, message in [("data", r"holds a\.txt"), ("file", "is a file")]:
        with pytest.raises(CheckpointError, match=message):
            helpers.save(bucket, 1, key=key)
    with pytest.raises(CheckpointError, match="does not exist"):
        value_at(bucket)
    assert server.objects(bucket) == objects
    helpers.save(bucket, 1)
    assert objects.items() <= server.objects(bucket).items()
    assert not any(SECRET.encode() in value for value in server.objects(bucket).values())


@pytest.mark.parametrize("url", ["memory://jobs/run", "memory://jobs/run?x"])
def test_any_file_system_of_fsspec_will_do(url):
    with CheckpointManager(url, filled_with(1), keep=1) as manager:
        for step in (1, 2):
            manager.save(step, extra=step)
    assert manager.steps() == [2]
    model = filled_with(0)
    assert load_checkpoint(f"{url}/step-2", model).extra == 2
    same(model.state_dict(), filled_with(1).state_dict())


def test_a_url_without_its_package_names_the_extra():
    with mock.patch.dict(sys.modules, {"fsspec.core": None}), pytest.raises(CheckpointError, match=r"\[s3\]"):
        save_checkpoint("memory://run", filled_with(1))


def test_a_url_that_went_through_pathlib_is_not_taken_for_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(CheckpointError, match="Give it as a string"):
        save_checkpoint(Path("s3://bucket/run"), filled_with(1))
    assert os.listdir() == []


def test_a_program_that_ends_finishes_its_upload(bucket):
    program = (
        "import sys, torch, composable_fsdp as fsdp\n"
        "fsdp.save_checkpoint(sys.argv[1], torch.nn.Linear(3000, 2000), extra=7, blocking=False)"
    )
    subprocess.run([sys.executable, "-c", program, bucket / "run"], check=True, timeout=100)
    assert load_checkpoint(bucket / "run", nn.Linear(3000, 2000), **access(bucket)).extra == 7
