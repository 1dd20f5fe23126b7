"""The modelled cluster runs a tiny job, and so does a real rank on the CPU. No time is judged."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from support.device import require_simulator

RACE = Path(__file__).parents[2] / "benchmarks" / "cluster" / "race.py"
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the benchmarks read /proc")


def test_a_mixture_of_experts_is_modelled_and_held_against_a_real_rank(tmp_path):
    require_simulator()  # It needs the same compiler.
    flags = ["--tiny", "--steps=1", "--device=cpu", "--json", tmp_path / "rows.json"]
    command = [sys.executable, RACE, "moe", "ours", "fsdp2", "limit", *flags]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    ours, fsdp2, limit = json.loads((tmp_path / "rows.json").read_text())["rows"]
    assert limit["collectives"] == 0

    # Each of two blocks is gathered in bfloat16 for forward, at least one again, and all reduced in float32.
    experts_gib = 2 * 3 * 64 * 256 * 64 / 2**30
    assert 7 * experts_gib < fsdp2["sent_gib"] < 9 * experts_gib
    assert 0 < ours["sent_gib"] < 9 * experts_gib
    for row in (ours, fsdp2):
        assert 0 < limit["device_ms"] < row["device_ms"] <= row["ms"]
        assert limit["real_kernels"] < row["real_kernels"]
        assert row["gib"] > 0 and row["real_gib"] > 0 and row["real_queued_ms"] > 0
    assert "on cpu" in done.stdout
