"""What NCCL and torch's groups for it are told. No GPU is needed: those two are stood in for."""

import concurrent.futures
import datetime
import os
import threading
import types
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from composable_fsdp import RankMismatchError, fsdp2
from composable_fsdp._check import sharing
from composable_fsdp._torch import groups
from composable_fsdp._transport import context, nccl, watchdog

ORDER = "NCCL_LAUNCH_ORDER_IMPLICIT"
GPU, MINUTE = torch.device("cuda", 3), datetime.timedelta(minutes=1)


@pytest.fixture(autouse=True)
def _fresh_environment(monkeypatch):
    monkeypatch.setattr(nccl, "nccl_version", lambda: (2, 27, 7))
    with mock.patch.dict(os.environ):
        os.environ.pop(ORDER, None)
        yield


def test_rccl_is_never_given_the_variable_that_crashes_it(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.2")
    assert not nccl.may_overlap("nccl") and ORDER not in os.environ
    os.environ[nccl.VARIABLE] = "2"
    assert nccl.may_overlap("nccl") and ORDER not in os.environ


def test_installing_the_adapter_asks_for_the_order_before_the_program_can_start_nccl():
    fsdp2.install()
    fsdp2.uninstall()
    assert os.environ[ORDER] == "1"


def backend(name, **methods):
    return type(name, (), methods)()


@pytest.mark.parametrize(
    ("found", "is_too_late"),
    [
        (backend("ProcessGroupGloo"), False),
        (backend("ProcessGroupNCCL", _is_initialized=lambda self: False), False),
        (backend("ProcessGroupNCCL", _is_initialized=lambda self: True), True),
        (backend("ProcessGroupNCCL2"), True),
        (backend("ProcessGroupNCCLLazy"), True),
        (backend("_ProcessGroupWrapper", wrapped_pg=backend("ProcessGroupNCCL2")), True),
    ],
)
def test_the_order_is_not_relied_on_once_any_kind_of_nccl_group_has_connected(
    monkeypatch, found, is_too_late
):
    group = types.SimpleNamespace(_device_types=[GPU], _get_backend=lambda device: found)
    monkeypatch.setattr(groups, "table_of_groups", lambda: [group])
    assert nccl.may_overlap("nccl") is not is_too_late
    assert (ORDER in os.environ) is not is_too_late


TORCHES = pytest.mark.parametrize(
    ("version", "bound"), [("2.14.1", None), ("2.15.0a0+git1", GPU), ("2.16.0", GPU)]
)


@TORCHES
def test_the_default_group_starts_with_the_order_and_on_the_models_device(monkeypatch, version, bound):
    started = []

    def start(backend, device_id, **_):
        started.append((backend, device_id, os.environ.get(ORDER)))
        raise InterruptedError

    os.environ.update(RANK="0", WORLD_SIZE="2")
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)(version))
    monkeypatch.setattr(dist, "rendezvous", lambda *_, **__: iter([(dist.HashStore(), 0, 2)]))
    monkeypatch.setattr(dist, "init_process_group", start)
    with pytest.raises(InterruptedError):
        context.default_group(GPU)
    assert started == [("cpu:gloo,cuda:nccl", bound, "1")]


@TORCHES
def test_our_own_groups_have_the_device_and_a_stream_of_high_priority(monkeypatch, version, bound):
    c10d = mock.MagicMock()
    c10d._get_default_group().rank.return_value = 0
    c10d._new_process_group_helper.return_value = object(), None
    monkeypatch.setattr(groups, "_c10d", c10d)
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)(version))
    if not dist.is_nccl_available():
        nccl = types.SimpleNamespace(Options=types.SimpleNamespace)
        monkeypatch.setattr(dist, "ProcessGroupNCCL", nccl, raising=False)
    groups.private_group(dist.HashStore(), [0, 1], "cuda:nccl", GPU, MINUTE)
    given = c10d._new_process_group_helper.call_args.kwargs
    assert given["device_id"] == bound
    assert given["backend_options"].is_high_priority_stream and given["backend_options"]._timeout == MINUTE


def test_a_lost_peer_is_named_in_the_log_before_the_communicators_are_aborted(monkeypatch, capsys):
    monkeypatch.setattr(watchdog, "NOTICE_SECONDS", 0.3)
    watch, logs = watchdog.Watchdog(0, (0, 1), 60, dist.HashStore()), []
    watch.stop()
    watch.device = types.SimpleNamespace(abort=lambda: logs.append(capsys.readouterr().err))
    with pytest.raises(RankMismatchError, match="lost its connection to rank 1") as caught, watch:
        raise ConnectionError
    assert logs == [f"composable_fsdp: {caught.value}\n"]


@pytest.mark.parametrize(
    ("places", "posing"),
    [
        ([("a", "gpu-1"), ("a", "gpu-2")], {}),
        ([("a", "gpu-1"), ("a", "gpu-1")], {0: True, 1: True}),
        ([("a", "gpu-1"), ("a", "gpu-1"), ("b", "gpu-2")], {0: False, 1: False}),
    ],
)
def test_check_poses_as_several_hosts_only_where_ranks_have_the_same_gpu(monkeypatch, places, posing):
    """Each rank sees its GPU as number 0."""
    store, own, posed = dist.HashStore(), threading.local(), {}
    monkeypatch.setattr(sharing, "host_identity", lambda: own.host)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: own)
    monkeypatch.setattr(sharing, "pose_as_host", lambda rank, loopback: posed.update({rank: loopback}))

    def join(rank):
        own.host, own.uuid = places[rank]
        sharing.allow_shared_device(torch.device("cuda", 0), store, rank, len(places))

    with concurrent.futures.ThreadPoolExecutor(len(places)) as threads:
        list(threads.map(join, range(len(places))))
    assert posed == posing
