"""Kills, a store that fails, and other jobs lose no checkpoint in a bucket."""

import contextlib
import itertools
import json
import os
import re
import signal
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import moto.settings
import pytest
from checkpoint.helpers import filled_with
from safetensors.torch import load
from stores.helpers import access, assert_tidy, save, value_at
from support.s3 import SECRET, Bucket
from torch import nn

from composable_fsdp import CheckpointError, CheckpointManager, fully_shard, load_checkpoint, save_checkpoint
from composable_fsdp._checkpoint import folder, manifest, secrecy, uploads
from composable_fsdp._checkpoint.folder import Draft
from composable_fsdp._checkpoint.locations import location_of
from composable_fsdp._cli import main
from composable_fsdp._transport import watchdog

IMPATIENT = {"read_timeout": 0.5, "retries": {"total_max_attempts": 1}}


def without_pauses():
    """The library tries again as often as ever, and does not wait in between."""
    import asyncio

    sleep = asyncio.sleep
    return mock.patch.object(asyncio, "sleep", lambda _: sleep(0))


@pytest.mark.parametrize("blocking", [True, pytest.param(False, marks=pytest.mark.soak)])
@pytest.mark.parametrize("replaces", [True, pytest.param(False, marks=pytest.mark.soak)])
@pytest.mark.cpu_only("looks at the store")
def test_the_bucket_holds_the_old_or_the_new_checkpoint_at_every_moment(
    wire, server, bucket, replaces, blocking
):
    if replaces:
        wire(save, bucket, 1)
    moments = []
    server.after = lambda _: moments.append(server.objects(bucket))
    wire(save, bucket, 2, blocking)
    server.reset()
    assert_tidy(moments[-1])
    found = []
    for number, objects in enumerate(moments):
        server.put(bucket, {f"{number}/{key}": value for key, value in objects.items()})
        found.append(value_at(bucket, f"{number}/run") if "run/manifest.json" in objects else 0)
        with mock.patch.object(folder, "FLAG_SECONDS", 0):
            save(bucket, 3, key=f"{number}/run")
        assert_tidy(server.objects(bucket), f"{number}/run")
    assert found == sorted(found) and set(found) == {int(replaces), 2}


STAGES = {
    "beginning": (0, "PUT .*pending", 1),
    "uploading on the first rank": (0, "PUT .*rank-00000.*partNumber=2", 1),
    "completing an upload on the second": (1, "POST .*rank-00001.*uploadId", 1),
    "raising the flag": (0, "PUT .*committing", 1),
    "committing": (0, "PUT .*manifest", 2),
    "clearing the old files": (0, "DELETE .*rank-00001", 2),
}


@pytest.mark.transports("collectives")
@pytest.mark.cpu_only("kills ranks")
@pytest.mark.parametrize("blocking", [True, pytest.param(False, marks=pytest.mark.soak)])
@pytest.mark.parametrize("stage", STAGES)
def test_a_killed_rank_leaves_a_whole_checkpoint_and_an_error_on_the_other(
    wire, server, bucket, tmp_path, stage, blocking
):
    rank, pattern, expected = STAGES[stage]

    def save_wide(value):
        uploads._SINGLE_BYTES = 0
        model = fully_shard(nn.Linear(3000, 3000 if "upload" in stage else 1))
        nn.init.constant_(model.weight, value)
        future = save_checkpoint(bucket / "run", model, extra=value, blocking=blocking, **access(bucket))
        return future and future.result()

    def killed():
        watchdog.NOTICE_SECONDS = 0.6
        try:
            save_wide(2)
        except Exception as error:
            (tmp_path / "survivor").write_text(f"{type(error).__module__}: {error}")

    def kill(request):
        if re.match(pattern, f"{request.method} {request.path}?{request.query}"):
            server.reset()
            os.kill(pids[rank], signal.SIGKILL)

    with wire.fresh(2) as run:
        pids = run(lambda: (save_wide(1), os.getpid())[1])
        server.after = kill
        with pytest.raises(AssertionError, match="The process died"):
            run(killed)
    model = nn.Linear(3000, 3000 if "upload" in stage else 1)
    assert load_checkpoint(bucket / "run", model, restore_rng=False, **access(bucket)).extra == expected
    assert model.weight.eq(expected).all()
    if (tmp_path / "survivor").exists():  # The pool may have stopped it first.
        assert (tmp_path / "survivor").read_text().startswith("composable_fsdp")


@pytest.mark.transports("collectives")
@pytest.mark.parametrize("fault", ["500", "cut", "lost", pytest.param("silence", marks=pytest.mark.soak)])
def test_a_fault_in_every_request_is_got_over_by_the_library(wire, server, bucket, fault):
    def run():
        with without_pauses():
            for value, blocking in [(1, True), (2, False)]:
                save(bucket, value, blocking, read_timeout=0.5)
                assert value_at(bucket, read_timeout=0.5) == value

    turns = {}
    server.before = lambda r: next(
        turns.setdefault((r.who, r.method, r.path), itertools.cycle([fault, None]))
    )
    wire(run)
    assert_tidy(server.objects(bucket))


OUTAGES = [
    ("500", "PUT .*rank-00001", 1),
    ("silence", "PUT .*rank-00001", 1),
    ("cut", "PUT .*manifest", 1),
    ("lost", "PUT .*manifest", 2),
    ("500", "GET ", 1),
    ("500", "PUT .*committing", 1),
]


@pytest.mark.transports("collectives")
@pytest.mark.parametrize("blocking", [True, False])
@pytest.mark.parametrize(("fault", "pattern", "expected"), OUTAGES)
def test_a_lasting_fault_is_an_error_on_all_ranks(wire, server, bucket, fault, pattern, expected, blocking):
    def run():
        with without_pauses(), pytest.raises(CheckpointError, match=f"rank .*Can't .* {bucket / 'run'}"):
            save(bucket, 2, blocking, **IMPATIENT)

    save(bucket, 1)
    server.before = lambda request: fault if re.match(pattern, f"{request.method} {request.path}") else None
    wire(run)
    server.reset()
    assert value_at(bucket) == expected


def test_a_failed_upload_is_aborted(server, bucket):
    server.before = lambda request: "500" if "partNumber=2" in request.query else None
    with without_pauses(), pytest.raises(CheckpointError, match="Can't write"):
        save_checkpoint(bucket / "run", nn.Linear(4000, 4000), **access(bucket, **IMPATIENT))
    assert (server.objects(bucket), server.open_uploads(bucket)) == ({}, 0)


@pytest.mark.parametrize("fault", ["500", "cut"])
def test_a_store_that_fails_is_not_taken_for_a_damaged_checkpoint(wire, server, bucket, fault):
    def run():
        model = fully_shard(filled_with(5))
        manager = CheckpointManager(bucket / "run", model, **access(bucket, **IMPATIENT))
        with without_pauses(), pytest.raises(CheckpointError, match=r"rank 1: Can't read .*step-2"):
            manager.resume()
        assert model.head.bias.full_tensor().eq(5).all()

    for step in (1, 2):
        wire(save, bucket, step, True, f"run/step-{step}")
    server.before = lambda r: fault if (r.who, r.method) == ("1", "GET") and "step-2/rank" in r.path else None
    wire(run)


def errors_of_each_call(bucket):
    model, errors = fully_shard(filled_with(1)), []
    for call in (
        lambda: save(bucket, 1),
        lambda: load_checkpoint(bucket / "run", model, **access(bucket)),
        CheckpointManager(bucket / "run", model, **access(bucket)).resume,
    ):
        with pytest.raises(CheckpointError) as caught:
            call()
        errors.append("".join(traceback.format_exception(caught.value)))
    return errors


def test_a_missing_bucket_is_an_error_and_is_not_made(wire, server):
    for error in itertools.chain(*wire(errors_of_each_call, Bucket(server.endpoint, "missing"))):
        assert "s3://missing/run" in error and re.search("bucket|does not exist", error)
    assert "missing" not in server.backend.buckets


def test_refused_credentials_are_an_error_that_does_not_show_them(wire, server, bucket):
    save(bucket, 1)
    with mock.patch.object(moto.settings, "INITIAL_NO_AUTH_ACTION_COUNT", 0):
        errors = wire(errors_of_each_call, bucket)
    assert all("PermissionError" in error and SECRET not in error for error in itertools.chain(*errors))
    assert value_at(bucket) == 1


@pytest.mark.parametrize(
    "url",
    [
        "nostore://me:hunter22@host/run",
        "nostore://me:a/hunter22@host/run",
        "nostore://host/run?signature=hunter22",
        "nostore::https://hunter22@host/run",
        "nostore::http://hunter22:x-oauth-basic@host/run",
        "nostore::HTTPS://hunter22@host/run",
        "nostore::https://me@example.org:hunter22@host/run",
        "nostore::https://host:8080?user=me@example.org&signature=hunter22",
        "nostore::https://me:hunter22@host:8080/run",
    ],
)
def test_a_secret_in_a_url_is_not_shown(url):
    with pytest.raises(CheckpointError, match=r"\*\*\*") as caught:
        save_checkpoint(url, filled_with(1))
    assert "hunter22" not in "".join(traceback.format_exception(caught.value))


def test_a_short_user_name_garbles_nothing():
    url = "https://a@host/a/data"
    assert secrecy.printable_url(url) == "https://***@host/a/data" and "a" not in secrecy.secrets_in(url, {})


def test_a_secret_that_the_library_repeats_is_not_shown(bucket):
    failing = mock.patch("s3fs.S3FileSystem._call_s3", side_effect=ValueError(f"no good: {SECRET}"))
    with failing, pytest.raises(CheckpointError, match=r"no good: \*\*\*") as caught:
        save(bucket, 1)
    assert SECRET not in "".join(traceback.format_exception(caught.value))


def every_text_of(error):
    """Also of the errors that a traceback leaves out."""
    chained = filter(None, (error.__cause__, error.__context__))
    return " ".join([str(error), repr(error), *map(every_text_of, chained)])


@pytest.mark.parametrize("where", ["endpoint_url", "client_kwargs", "AWS_ENDPOINT_URL", "AWS_CONFIG_FILE"])
def test_a_password_in_the_endpoint_is_not_shown(server, bucket, tmp_path, monkeypatch, where):
    endpoint = bucket.endpoint.replace("://", "://me:hunter22@")
    options = {"anon": True, "skip_instance_cache": True, "config_kwargs": IMPATIENT}
    if where == "AWS_CONFIG_FILE":
        (tmp_path / "config").write_text(f"[default]\nendpoint_url = {endpoint}\n")
        monkeypatch.setenv(where, str(tmp_path / "config"))
        monkeypatch.delenv("AWS_ENDPOINT_URL")
    elif where == "AWS_ENDPOINT_URL":
        monkeypatch.setenv(where, endpoint)
    else:
        options[where] = endpoint if where == "endpoint_url" else {"endpoint_url": endpoint}
    if where.startswith("AWS"):
        options["endpoint_url"] = None  # or fsspec would fill it in from its own variable
    server.before = lambda _: "lost"
    with without_pauses(), pytest.raises(CheckpointError, match=r"\*\*\*@127") as caught:
        load_checkpoint(bucket / "run", filled_with(1), storage_options=options)
    assert "hunter22" not in every_text_of(caught.value)


@pytest.mark.parametrize(
    "options",
    [
        {"endpoint_url": "me:hunter22@host:9000"},
        {"endpoint_url": "http://me:a::b/hunter22#c@host"},
        {"config_kwargs": {"proxies": {"https": "http://me:hunter%322@proxy"}}},
        {"auth": ("me", "hunter22")},
        {"headers": {"Authorization": "Bearer hunter22"}},
        {"connection_string": "AccountName=me;AccountKey=hunter22;EndpointSuffix=x"},
        {"sas_token": "sv=2025&sig=hunter22"},
        {"s3_additional_kwargs": {"SSECustomerKey": b"hunter22"}},
    ],
)
def test_a_secret_in_any_option_is_hidden(options):
    assert secrecy.hidden("no good: 'hunter22'", secrecy.secrets_in("s3://a/b", options)) == "no good: '***'"


def exported(objects):
    """The numbers that a reader of the folder gets."""
    if "out/model.safetensors" in objects:
        names = ["model.safetensors"]
    else:
        names = json.loads(objects["out/model.safetensors.index.json"])["weight_map"].values()
    tensors = [tensor for name in names for tensor in load(objects[f"out/{name}"]).values()]
    return {number for tensor in tensors for number in tensor.unique().tolist()}


@pytest.mark.parametrize("first", ["out", "out/model.safetensors"])
def test_an_export_holds_the_old_or_the_new_weights_at_every_moment(server, bucket, tmp_path, first):
    def export(value, out):
        save_checkpoint(tmp_path / "run", filled_with(value))
        split = ["--max-shard-size", "1"] * (out == "out")
        assert main(["consolidate", str(tmp_path / "run"), bucket / out, "--force", *split]) == 0

    export(1, first)
    for value in (2, 3, 4):
        seen = []
        server.after = lambda _, seen=seen: seen.append(server.objects(bucket))
        export(value, "out")
        assert [found for found, _ in itertools.groupby(map(exported, seen))] == [{value - 1}, {value}]
        assert len(seen[-1]) == 1 + len(filled_with(0).state_dict())
    assert all(name.count(".new") <= 1 for name in seen[-1])


def save_alone(bucket, value):
    with contextlib.suppress(CheckpointError):
        save_checkpoint(bucket / "run", filled_with(value), extra=value, **access(bucket, value))
        return value


@pytest.mark.parametrize("stride", [3, pytest.param(1, marks=pytest.mark.soak)])
def test_a_second_job_that_saves_at_any_moment_of_the_first_leaves_one_whole(server, bucket, stride):
    save_alone(bucket, 1)
    for nth in itertools.count(0, stride):
        count, second = itertools.count(), []

        def interrupt(request, count=count, nth=nth, second=second):
            if request.who == "2" and next(count) == nth:
                second.append(save_alone(bucket, 3))

        server.before = interrupt
        first = save_alone(bucket, 2)
        server.reset()
        assert value_at(bucket) in {first, *second} - {None}
        if not second:
            break
        assert second == [3]
    assert nth > 10


def test_a_sweep_that_read_the_manifest_before_a_commit_leaves_that_commit_whole(server, bucket):
    """The second job begins while the first one's manifest is on its way, and never finishes."""

    def begin_another(request):
        if (request.who, request.method) == ("2", "PUT") and request.path.endswith(manifest.NAME):
            Draft.begin(location_of(bucket / "run", bucket.options(3)))

    save_alone(bucket, 1)
    server.before = begin_another
    assert save_alone(bucket, 2) == value_at(bucket) == 2


@pytest.mark.parametrize("rounds", [2, pytest.param(100, marks=pytest.mark.soak)])
def test_jobs_that_save_at_once_leave_one_whole(bucket, rounds):
    save_alone(bucket, 1)
    start = threading.Barrier(3)
    for _ in range(rounds):
        with ThreadPoolExecutor(3) as jobs:
            list(jobs.map(lambda value: (start.wait(), save_alone(bucket, value)), (2, 3, 4)))
        assert value_at(bucket) in (1, 2, 3, 4)


def test_a_manager_that_keeps_all_does_not_list_them_at_each_save(server, bucket):
    counts = []
    with CheckpointManager(bucket / "runs", filled_with(1), keep=None, **access(bucket)) as manager:
        for step in range(5):
            server.reset()
            manager.save(step)
            manager.wait()
            counts.append(len(server.requests))
        assert manager.steps() == [*range(5)] and counts[2] == counts[4]


def test_the_manager_has_a_checkpoint_at_every_moment_of_saving_and_pruning(server, bucket):
    def manager_at(key, value):
        return CheckpointManager(bucket / key, filled_with(value), keep=1, **access(bucket))

    server.put(bucket, foreign := {"run/notes.txt": b"a", "run/step-1x/b": b"b"})
    with manager_at("run", 1) as manager:
        manager.save(1, extra=1)
    moments = []
    server.after = lambda _: moments.append(server.objects(bucket))
    with manager_at("run", 2) as manager:
        manager.save(2, extra=2)
    server.reset()
    for number, objects in enumerate(moments):
        server.put(bucket, {f"{number}/{key}": value for key, value in objects.items()})
        with mock.patch.object(folder, "FLAG_SECONDS", 0), manager_at(f"{number}/run", 0) as manager:
            assert manager.resume().step == (2 if "run/step-2/manifest.json" in objects else 1)
            manager.save(3)
        left = [key.partition("/")[2] for key in server.objects(bucket) if key.startswith(f"{number}/")]
        assert [key for key in left if not key.startswith("run/step-3/")] == list(foreign)
