"""The benchmark for one GPU runs, on the CPU and on the simulated accelerator. No time is judged."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support.device import require_simulator

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the benchmarks read /proc")


@pytest.mark.parametrize(("device", "world"), [("cpu", 8), ("sim", 1)])
def test_each_result_is_printed_before_the_table(tmp_path, device, world):
    """The simulator can't run the fake group's collectives, so there the rank is alone."""
    if device == "sim":
        require_simulator()
    launcher = ["-m", "support.accelerator"] if device == "sim" else []
    flags = ["--tiny", "--workloads=wide-bf16", f"--world-size={world}", "--json", tmp_path / "rows.json"]
    command = [sys.executable, *launcher, BENCHMARKS / "one_rank.py", *flags]
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(BENCHMARKS), *sys.path])}
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    ours, fsdp2 = json.loads((tmp_path / "rows.json").read_text())["rows"]
    assert [line.partition(":")[0] for line in done.stdout.splitlines()[:3]] == [
        f"One rank of {world}, on {device}.",
        "wide-bf16, ours",
        "wide-bf16, fsdp2",
    ]
    assert all(0 < row["host_ms"] <= row["ms"] and row["mib"] > 0 for row in (ours, fsdp2))
    assert ours["memory_vs_fsdp2"] == ours["mib"] / fsdp2["mib"]
    assert ("reserved_mib" in ours) == (device == "sim")
