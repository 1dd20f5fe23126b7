"""After a rollback a manager resumes the run that saved last, and deletes nothing of the other."""

import shutil
import threading
from unittest import mock

import pytest
from checkpoint.helpers import filled_with, save, value_at
from checkpoint.test_manager import DAMAGE, save_steps
from support.ranks import on_ranks

from composable_fsdp import CheckpointError, CheckpointManager, fully_shard, load_checkpoint
from composable_fsdp._checkpoint import manifest, tensorfile


def run(folder, start, steps, value, keep=2):
    """Load step `start` by hand, or resume, or neither, and save these steps with all weights at `value`."""
    model = fully_shard(filled_with(0))
    with CheckpointManager(folder, model, keep=keep) as manager:
        if start == "resume":
            manager.resume()
        elif start is not None:
            load_checkpoint(folder / f"step-{start}", model)
        for param in model.parameters():
            param.detach().fill_(value)
        for step in steps:
            manager.save(step, extra=value)
    return manager.steps()


def resumed(folder):
    result = CheckpointManager(folder, fully_shard(filled_with(0))).resume()
    return result.step, result.extra


def as_released(folder):
    for path in folder.glob("step-*"):
        fields = manifest.read(path)
        del fields["run"]
        (path / manifest.NAME).write_text(manifest.to_text(fields))


@on_ranks
def test_a_run_that_went_back_is_resumed_and_overtakes_the_other_without_deleting_it(tmp_path):
    save_steps(tmp_path, 10, 20, 30)
    assert run(tmp_path, 10, [15], 1) == [10, 15, 20, 30] and resumed(tmp_path) == (15, 1)
    assert run(tmp_path, "resume", [20, 25], 2) == [10, 20, 25, 30] and resumed(tmp_path) == (25, 2)
    assert run(tmp_path, "resume", [35, 40], 3) == [10, 30, 35, 40] and resumed(tmp_path) == (40, 3)
    (aside,) = tmp_path.glob("abandoned-step-20.*")
    assert [value_at(path) for path in (tmp_path / "step-10", aside, tmp_path / "step-30")] == [10, 20, 30]


@pytest.mark.parametrize("released", [False, True])
@pytest.mark.parametrize(("start", "first"), [(10, 15), (10, 25), (10, 40), (None, 5), (None, 25)])
def test_the_run_that_was_left_stays_wherever_the_new_one_first_saves(tmp_path, released, start, first):
    save_steps(tmp_path, 10, 20, 30)
    if released:
        as_released(tmp_path)
    run(tmp_path, start, [first], 1, keep=1)
    assert resumed(tmp_path) == (first, 1)
    assert run(tmp_path, "resume", [50], 2, keep=1) == [10, 20, 30, 50]


def test_a_released_versions_run_goes_on_and_is_pruned(tmp_path):
    save_steps(tmp_path, 10, 20, 30)
    as_released(tmp_path)
    assert resumed(tmp_path) == (30, 30) and run(tmp_path, "resume", [40], 1) == [30, 40]
    save(tmp_path / "step-50", 5)  # It has no `run` either.
    assert resumed(tmp_path) == (50, 5) and run(tmp_path, "resume", [60], 1) == [50, 60]


def test_several_rollbacks_and_a_return_to_the_first_run(tmp_path):
    save_steps(tmp_path, 10, 20, 30)
    for value, (start, step) in enumerate([(20, 25), (10, 12), (30, 31), (12, 13)]):
        run(tmp_path, start, [step], value, keep=1)
        assert resumed(tmp_path) == (step, value)
    assert run(tmp_path, "resume", [99], 9, keep=1) == [10, 12, 20, 25, 30, 31, 99]


def test_a_copy_that_is_loaded_from_elsewhere_counts_as_its_original(tmp_path):
    save_steps(folder := tmp_path / "run", 10, 20, 30)
    load_checkpoint(shutil.copytree(folder / "step-10", tmp_path / "best"), model := filled_with(0))
    with CheckpointManager(folder, model, keep=1) as manager:
        manager.save(40)
    assert manager.steps() == [10, 20, 30, 40]


@pytest.mark.parametrize("start", [10, 20])
def test_a_rollback_counts_although_the_last_save_ends_after_it(tmp_path, start):
    release, batched = threading.Event(), tensorfile._batched
    with CheckpointManager(tmp_path, model := filled_with(0), keep=2) as manager:
        manager.save(10), manager.save(20), manager.wait()
        with mock.patch.object(tensorfile, "_batched", lambda chunks: release.wait(60) and batched(chunks)):
            manager.save(30, extra="left")
            load_checkpoint(tmp_path / f"step-{start}", model)
            release.set()
        for step in (30, 40, 50):
            manager.save(step)
    assert manager.steps() == [10, 20, 40, 50]
    (aside,) = tmp_path.glob("abandoned-step-30.*")
    assert load_checkpoint(aside, model).extra == "left"


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_run_goes_on_saving_when_its_last_checkpoint_is_damaged_behind_its_back(tmp_path, damage):
    with CheckpointManager(tmp_path, filled_with(0), keep=3) as manager:
        manager.save(10), manager.save(20), manager.wait()
        DAMAGE[damage](tmp_path / "step-20")
        for step in (30, 40, 50):
            manager.save(step)
    assert 10 not in manager.steps() and resumed(tmp_path) == (50, None)


def test_a_run_replaces_its_own_last_step(tmp_path):
    run(tmp_path, None, [1, 1], 1)
    run(tmp_path, "resume", [1], 2)
    assert [path.name for path in tmp_path.iterdir()] == ["step-1"] and resumed(tmp_path) == (1, 2)


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_never_leads_back_to_the_run_that_was_left(tmp_path, damage):
    save_steps(tmp_path, 10, 20, 30)
    run(tmp_path, 10, [25], 1)
    DAMAGE[damage](tmp_path / "step-25")
    if "manifest" in damage:
        with pytest.raises(CheckpointError, match=r"step-25 was saved after .*step-30"):
            resumed(tmp_path)
    else:
        with pytest.warns(UserWarning, match="Passing over .*step-25"):
            assert resumed(tmp_path) == (10, 10)
