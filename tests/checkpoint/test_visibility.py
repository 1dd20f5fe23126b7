"""A file system that remembers a missing path, as NFS does, fails no save and no load."""

import contextlib
import os
import types
from unittest import mock

import pytest
from checkpoint.helpers import filled_with, save, value_at

from composable_fsdp import CheckpointError, CheckpointManager
from composable_fsdp._checkpoint import folder, visibility


@contextlib.contextmanager
def remembered_as_missing(missing, *, opening_helps):
    """For 60 seconds of the clock that it gives, or until the parent is opened."""
    clock = types.SimpleNamespace(now=0.0, was_opened=False)
    clock.monotonic, clock.sleep = (
        lambda: clock.now,
        lambda seconds: setattr(clock, "now", clock.now + seconds),
    )

    def through_cache(function, opens):
        def call(path, *args, **kwargs):
            if str(path).startswith(str(missing)) and clock.now < 60 and not clock.was_opened:
                raise FileNotFoundError(path)
            clock.was_opened |= opens and opening_helps and str(path) == str(missing.parent)
            return function(path, *args, **kwargs)

        return call

    cached = {
        name: through_cache(getattr(os, name), name != "stat") for name in ("stat", "listdir", "scandir")
    }
    with mock.patch.multiple(os, **cached), mock.patch.object(visibility, "time", clock):
        yield clock


@pytest.mark.parametrize("opening_helps", [True, False])
def test_a_rank_finds_the_first_ranks_draft(tmp_path, opening_helps):
    draft = folder.Draft.begin(tmp_path / "new" / "run")
    with (
        remembered_as_missing(tmp_path / "new", opening_helps=opening_helps) as clock,
        mock.patch.object(folder, "is_on_a_local_disk", return_value=False),
    ):
        draft.require_visible(str(draft.path), "another host")
    assert clock.now == 0 if opening_helps else 60 <= clock.now < 62


def test_a_load_and_a_resume_find_what_another_host_has_just_saved(tmp_path):
    save(tmp_path / "run" / "step-1", 1)
    with remembered_as_missing(tmp_path / "run", opening_helps=True):
        assert value_at(tmp_path / "run" / "step-1") == 1
    with remembered_as_missing(tmp_path / "run", opening_helps=True):
        assert CheckpointManager(tmp_path / "run", filled_with(0)).resume().step == 1


@pytest.mark.parametrize(
    ("name", "is_local", "waits"), [("other", False, 0), ("run", True, 0), ("run", False, 1)]
)
def test_a_path_that_is_plainly_not_shared_is_refused_without_a_wait(tmp_path, name, is_local, waits):
    with (
        remembered_as_missing(tmp_path / "run", opening_helps=True) as clock,
        mock.patch.object(folder, "is_on_a_local_disk", return_value=is_local),
        pytest.raises(CheckpointError, match="on a file system that they share"),
    ):
        folder.Draft(tmp_path / "run", "0" * 16, True).require_visible(str(tmp_path / name), "another host")
    assert bool(clock.now) == waits


@pytest.mark.parametrize(("kind", "is_local"), [("ext4", True), ("nfs4", False), ("fuse.gcsfuse", False)])
def test_a_disk_is_known_by_its_mount(tmp_path, kind, is_local):
    device = tmp_path.stat().st_dev
    number = f"{os.major(device)}:{os.minor(device)}"
    mounts = f"1 0 999:9 / / rw - xfs /dev/a rw\n2 1 {number} / /x rw shared:1 - {kind} b rw"
    with mock.patch.object(visibility.Path, "read_text", return_value=mounts):
        assert visibility.is_on_a_local_disk(tmp_path / "new" / "run") == is_local
