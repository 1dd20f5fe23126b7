"""A save never replaces what other ranks of the same job have written."""

import contextlib
import os
import threading
from collections import OrderedDict
from unittest import mock

import pytest
import torch.distributed as dist
from checkpoint.helpers import filled_with, value_at, whole
from support.device import here
from support.parallel import grid
from support.ranks import on_wire
from torch import nn

from composable_fsdp import (
    CheckpointError,
    CheckpointManager,
    fsdp2,
    fully_shard,
    load_checkpoint,
    save_checkpoint,
)
from composable_fsdp._checkpoint import folder, tensorfile

pytestmark = pytest.mark.filterwarnings("ignore:.*world size")
REFUSAL = "has a save by rank 0 of this job"


def own_model():
    return fully_shard(filled_with(dist.get_rank()), mesh=grid(member=2, dp=1)["dp"])


def save_step(path, model, step):
    with CheckpointManager(path, model, keep=1) as manager:
        manager.save(step, extra=dist.get_rank())


@on_wire
def test_the_later_group_is_refused_until_the_job_is_restarted(tmp_path):
    model, rank = own_model(), dist.get_rank()
    if rank == 0:
        save_step(tmp_path, model, 1)
        save_step(tmp_path, model, 2)
    dist.barrier()
    if rank == 1:
        for step in (1, 2, 3):
            with pytest.raises(CheckpointError, match=REFUSAL):
                save_step(tmp_path, model, step)
        with pytest.raises(CheckpointError, match=REFUSAL):
            save_checkpoint(tmp_path / "step-2", model)
        assert os.listdir(tmp_path) == ["step-2"] and value_at(tmp_path / "step-2") == 0
        with mock.patch.dict(os.environ, TORCHELASTIC_RESTART_COUNT="1"):
            save_checkpoint(tmp_path / "step-2", model, extra=1)
        assert value_at(tmp_path / "step-2") == 1


@on_wire
def test_all_ranks_may_replace_what_some_have_saved_but_not_the_other_way_round(tmp_path):
    model = own_model()
    if dist.get_rank():
        save_checkpoint(tmp_path / "run", model)
    save_checkpoint(tmp_path / "run", fully_shard(filled_with(5)), extra=5)
    with pytest.raises(CheckpointError, match=f"has a save by rank {1 - dist.get_rank()}"):
        save_checkpoint(tmp_path / "run", model)
    assert value_at(tmp_path / "run") == 5


@pytest.mark.parametrize("exists", [False, True])
@on_wire
def test_a_save_in_progress_is_not_cancelled(exists, tmp_path):
    model, release, batched = own_model(), threading.Event(), tensorfile._batched
    if exists:
        (tmp_path / "run").mkdir(exist_ok=True)
    with mock.patch.object(tensorfile, "_batched", lambda chunks: release.wait(60) and batched(chunks)):
        future = (
            None if dist.get_rank() else save_checkpoint(tmp_path / "run", model, extra=0, blocking=False)
        )
        dist.barrier()
        if dist.get_rank():
            with pytest.raises(CheckpointError, match=REFUSAL):
                save_checkpoint(tmp_path / "run", model, blocking=False)
        dist.barrier()
        release.set()
        assert not future or (future.result(), value_at(tmp_path / "run")) == (None, 0)


@on_wire
def test_of_two_groups_that_have_both_found_the_folder_free_one_is_refused(tmp_path):
    model, sweep, saved = own_model(), folder.sweep, [None, None]
    (tmp_path / "run").mkdir(exist_ok=True)

    def let_the_other_save(path, only=None):
        """The first rank saves after the second has looked, and before that one has made a file."""
        sweep(path, only)
        if only is None:
            dist.barrier()
            if dist.get_rank():
                dist.barrier()

    done = False
    with mock.patch.object(folder, "sweep", let_the_other_save), contextlib.suppress(CheckpointError):
        save_checkpoint(tmp_path / "run", model, extra=dist.get_rank())
        done = True
    if dist.get_rank() == 0:
        dist.barrier()
    dist.all_gather_object(saved, done)
    assert saved == [True, False] and value_at(tmp_path / "run") == 0


@pytest.mark.usefixtures("current_device")
@pytest.mark.parametrize("shard", [fully_shard, fsdp2.fully_shard])
@on_wire
def test_ranks_along_a_pp_dimension_save_one_checkpoint_before_their_stages_are_made(shard, tmp_path):
    def stage(value):
        layer = nn.Linear(2, 2, device=here())
        nn.init.constant_(layer.weight, value)
        part = nn.Sequential(OrderedDict({str(dist.get_rank()): layer}))
        shard(part, mesh=grid(pp=2, dp=1)["dp"])
        return part

    save_step(tmp_path, stage(dist.get_rank()), 1)
    assert CheckpointManager(tmp_path, part := stage(9)).resume().step == 1
    assert whole(part[0].weight).eq(dist.get_rank()).all()
    load_checkpoint(tmp_path / "step-1", plain := nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)))
    assert [layer.weight.unique().tolist() for layer in plain] == [[0], [1]]
