"""`composable-fsdp check`."""

import contextlib
import io
import os
import re
import subprocess
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.device import require_simulator

from composable_fsdp._check import facts
from composable_fsdp._cli import main
from composable_fsdp._transport import collectives
from composable_fsdp._transport.gloo import GlooTransport

TRAINING = [
    "FULL_SHARD",
    "SHARD_GRAD_OP",
    "NO_SHARD",
    "replicate",
    "bfloat16",
    "recomputation",
    "cpu_offload",
]
COLLECTIVES = ["all-gather", "reduce-scatter", "all-reduce", "broadcast"]


def verdicts(report):
    return dict(re.findall(r"^  (\S.*?) +(ok|FAILED) ", report, re.MULTILINE))


def check(*args):
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()):
        return main(["check", "--size", "64kB", *map(str, args)]), out.getvalue()


@pytest.mark.slow
def test_a_sound_cluster_passes_and_is_left_as_it_was(ranks, tmp_path):
    (status, report), *others = ranks(check, "--folder", tmp_path, world=4)
    assert (status, others) == (0, [(0, "")] * 3), report
    assert verdicts(report) == dict.fromkeys([*TRAINING, "hybrid, 2 x 2", "checkpoint", *COLLECTIVES], "ok")
    assert torch.__version__ in report and report.count("GB/s") == 4 and not list(tmp_path.iterdir())


ON_SOME_DEVICES = """
import runpy, torch
torch.accelerator.device_count = lambda: {}
runpy.run_module("composable_fsdp", run_name="__main__")
"""


@pytest.mark.slow
@pytest.mark.parametrize("devices", [pytest.param(2, marks=pytest.mark.soak), 1])
def test_under_torchrun_ranks_take_an_accelerator_each_or_share_the_only_one(tmp_path, devices):
    require_simulator()
    (tmp_path / "program.py").write_text(ON_SOME_DEVICES.format(devices))
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    command = [
        sys.executable,
        *torchrun,
        "-m",
        "support.accelerator",
        "program.py",
        "check",
        "--size=1MB",
    ]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stdout + done.stderr
    assert verdicts(done.stdout) == dict.fromkeys([*TRAINING, "checkpoint", *COLLECTIVES], "ok")
    assert re.search(r"communicators +2", done.stdout)
    used = re.findall(r"Simulated devices \[(\d)\]: 0 hazards", done.stdout)
    assert sorted(used) == ["0", str(devices - 1)]
    as_two_hosts = r"NCCL_HOSTID .*-0 \(rank 0\); .*-1 \(rank 1\)\n(.*\n)*  NCCL_SOCKET_IFNAME +lo\n"
    assert bool(re.search(as_two_hosts, done.stdout)) == ("Ranks share" in done.stdout) == (devices == 1)


@pytest.mark.slow
def test_without_a_launcher_it_checks_one_rank(tmp_path):
    status, report = check("--folder", tmp_path)
    assert status == 0 and verdicts(report) == dict.fromkeys([*TRAINING, "checkpoint"], "ok")


def with_a_bad_link(folder):
    reduce_scatter = GlooTransport._prepare_reduce_scatter

    def lossy(self, out, source, scale):
        return reduce_scatter(self, out, source * (0.5 if self.rank else 1), scale)

    with mock.patch.object(GlooTransport, "_prepare_reduce_scatter", lossy):
        return check("--folder", folder)


def test_wrong_sums_fail_the_check_on_all_ranks(wire, tmp_path):
    (status, report), (other, _) = wire(with_a_bad_link, tmp_path)
    failed = {name for name, verdict in verdicts(report).items() if verdict == "FAILED"}
    assert status == other == 1 and "elements arrived wrong" in report
    assert failed == {*TRAINING, "checkpoint", "reduce-scatter"} - {"NO_SHARD", "replicate"}


def with_another_torch(folder):
    with mock.patch.object(facts, "_own_version", lambda: f"0.{dist.get_rank()}\x1b[2J"):
        return check("--folder", folder)


def test_a_missing_folder_and_unlike_versions_are_named(wire, tmp_path):
    (status, report), _ = wire(with_another_torch, tmp_path / "absent")
    assert status == 1 and report.endswith("FAILED: composable-fsdp, checkpoint\n")
    assert "(rank 1)" in report and str(tmp_path / "absent") in report and "\x1b" not in report


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--device", "tpu"], "has only cpu"),
        (["--size", "big"], "is not a size"),
        (["--size", "1TB"], "4GiB"),
    ],
)
def test_a_bad_flag_is_refused_before_anything_starts(capsys, flags, message):
    assert main(["check", *flags]) == 1
    assert message in capsys.readouterr().err


def without_a_connection():
    with mock.patch.object(collectives, "private_group", side_effect=RuntimeError("no route")):
        return check()


def test_the_versions_are_reported_even_if_the_devices_cannot_connect(simulator):
    with simulator.fresh(2) as run:
        (status, report), (other, _) = run(without_a_connection)
    assert status == other == 1 and torch.__version__ in report
