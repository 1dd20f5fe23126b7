"""Rollbacks, and groups that save apart, in a bucket."""

import pytest
import torch.distributed as dist
from checkpoint.helpers import filled_with
from checkpoint.test_writers import REFUSAL, own_model
from stores.helpers import access, assert_tidy, value_at

from composable_fsdp import CheckpointError, CheckpointManager, load_checkpoint, save_checkpoint


def test_a_run_that_went_back_is_resumed_and_deletes_nothing_of_the_other(server, bucket):
    def manager_of(model):
        return CheckpointManager(bucket / "run", model, keep=3, **access(bucket))

    with manager_of(filled_with(1)) as manager:
        for step in (1, 2, 3):
            manager.save(step, extra=1)
    load_checkpoint(bucket / "run/step-1", model := filled_with(0), **access(bucket))
    with manager_of(model) as manager:
        manager.save(2, extra="again")
    resumed = manager_of(filled_with(0)).resume()
    assert (resumed.step, resumed.extra) == (2, "again")
    (aside,) = {key.rpartition("/")[0] for key in server.objects(bucket) if "abandoned-step-2" in key}
    assert value_at(bucket, aside) == value_at(bucket, "run/step-3") == 1


def test_what_a_killed_first_save_has_left_never_looks_like_a_damaged_checkpoint(server, bucket):
    identity, moments = "0" * 16, []
    names = f".{identity}.pending", f"rank-00000.{identity}.safetensors"
    server.put(bucket, {f"run/step-1/{name}": b"" for name in names})
    server.after = lambda request: request.method == "DELETE" and moments.append(server.objects(bucket))
    with CheckpointManager(bucket / "run", filled_with(1), **access(bucket)) as manager:
        manager.save(1)
    server.reset()
    assert_tidy(server.objects(bucket), "run/step-1")
    for number, objects in enumerate(moments):
        server.put(bucket, {f"{number}/{key}": value for key, value in objects.items()})
        resumed = CheckpointManager(bucket / f"{number}/run", filled_with(0), **access(bucket)).resume()
        assert bool(resumed) == ("run/step-1/manifest.json" in objects)


@pytest.mark.transports("collectives")
def test_a_group_does_not_replace_anothers_save(wire, server, bucket):
    def run():
        model = own_model()
        if dist.get_rank() == 0:
            save_checkpoint(bucket / "run", model, extra=0, **access(bucket))
        dist.barrier()
        if dist.get_rank() == 1:
            with pytest.raises(CheckpointError, match=REFUSAL):
                save_checkpoint(bucket / "run", model, extra=1, **access(bucket))

    wire(run)
    assert value_at(bucket) == 0
    assert_tidy(server.objects(bucket))
