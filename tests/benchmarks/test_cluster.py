"""The modelled cluster runs a tiny job, and so does a real rank on the CPU. No time is judged."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from support.device import require_simulator

RACE = Path(__file__).parents[2] / "benchmarks" / "cluster" / "race.py"
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the benchmarks read /proc")


@pytest.mark.soak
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


def test_offload_fits_more_tokens_and_its_copies_are_modelled_and_counted(tmp_path):
    require_simulator()
    flags = ["--tiny", "--contenders", "fsdp2", "ours-both", "--json", tmp_path / "rows.json"]
    command = [sys.executable, RACE.with_name("offload.py"), *flags]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    result = json.loads((tmp_path / "rows.json").read_text())
    fsdp2, ours = result["rows"]
    assert ours["most_tokens"] > fsdp2["most_tokens"] > 0 and ours["most_gib"] <= 0.125
    assert fsdp2["pinned_gib"] == fsdp2["copied_gib"] == 0

    # Seven of eight blocks' inputs and both moments of an eighth of the model go to the host, and come back.
    inputs, state = 7 * 2048 * 256 * 2, 2 * 4 * (8 * 6 * 256**2 + 2 * 512 * 256) // 8
    assert ours["copied_gib"] * 2**30 == pytest.approx(2 * (inputs + state), rel=0.01)
    assert ours["pinned_gib"] * 2**30 >= inputs + state
    for phase in result["sleep"]:
        assert phase["copied_gib"] == pytest.approx(phase["gib"], rel=0.01) and phase["ratio"] > 1
