"""A rank that dies in a background save does not hold the others."""

import contextlib
import threading
from unittest import mock

import pytest
import torch.distributed as dist
from checkpoint.helpers import assert_tidy, filled_with, save, value_at
from support.ranks import on_wire

from composable_fsdp import CheckpointError, fully_shard, save_checkpoint
from composable_fsdp._checkpoint import background, tensorfile, visibility
from composable_fsdp._checkpoint.group import CheckpointGroup


def patient_only_with_the_connected():
    return mock.patch.multiple(background, SILENCE_SECONDS=1e6, SUSPICION_SECONDS=0.3, _BEAT_SECONDS=0.02)


def never_starts_if(is_dead):
    return mock.patch.object(background.Background, "start") if is_dead else contextlib.nullcontext()


def network_of(model):
    return CheckpointGroup(model, "test").runtime.comm


@on_wire
def test_a_save_whose_folder_is_removed_does_not_wait_for_the_notes_to_appear(tmp_path):
    release, batched = threading.Event(), tensorfile._batched
    with (
        mock.patch.object(tensorfile, "_batched", lambda chunks: release.wait(60) and batched(chunks)),
        mock.patch.object(visibility, "time", monotonic=lambda: 0) as clock,
    ):
        clock.sleep.side_effect = AssertionError("it waits")
        future = save_checkpoint(tmp_path / "all" / "run", fully_shard(filled_with(2)), blocking=False)
        if dist.get_rank() == 0:
            (tmp_path / "all").rename(tmp_path / "moved")
        dist.barrier()
        release.set()
        with pytest.raises(CheckpointError, match=r"was removed|No such file"):
            future.result()


@pytest.mark.slow
@pytest.mark.cpu_only("closes the ranks' connections")
@pytest.mark.transports("collectives")
@pytest.mark.parametrize("dead", [0, 1])
def test_silence_and_a_closed_connection_end_the_wait(wire, tmp_path, dead):
    def run():
        network = network_of(model := fully_shard(filled_with(2)))
        save(tmp_path / "run", 1)
        with patient_only_with_the_connected(), never_starts_if(dist.get_rank() == dead):
            future = save_checkpoint(tmp_path / "run", model, blocking=False)
            dist.barrier()
            if dist.get_rank() == dead:
                return network.close()
            with pytest.raises(CheckpointError, match=f"rank {dead}: It has lost its connection"):
                future.result()

    with wire.fresh(2) as fresh:
        fresh(run)
    assert value_at(tmp_path / "run") == 1


@pytest.mark.filterwarnings("ignore:.*world size")
@on_wire(world=4)
def test_the_first_rank_learns_of_a_death_from_another_and_waits_for_no_slow_one(tmp_path):
    """Rank 1 is slow, rank 3 is dead, and only rank 2 is linked to it, as in a large job."""
    rank, release, batched = dist.get_rank(), threading.Event(), tensorfile._batched
    network = network_of(model := fully_shard(filled_with(2)))
    save(tmp_path / "run", 1)
    with (
        patient_only_with_the_connected(),
        never_starts_if(rank == 3),
        mock.patch.object(network.watchdog, "peer_is_gone", lambda: rank == 2),
        mock.patch.object(tensorfile, "_batched", lambda c: (rank != 1 or release.wait()) and batched(c)),
    ):
        future = save_checkpoint(tmp_path / "run", model, blocking=False)
        if rank in (0, 2):
            with pytest.raises(CheckpointError, match="It has lost its connection"):
                future.result()
        dist.barrier()
        release.set()
        assert rank != 1 or isinstance(future.exception(), CheckpointError)
    assert value_at(tmp_path / "run") == 1
    save(tmp_path / "run", 3)
    assert_tidy(tmp_path / "run")
