"""The benchmarks run, and what they count is right. Nothing here depends on how long anything takes."""

import importlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the benchmarks read /proc")


def run(script, *args):
    command = [sys.executable, BENCHMARKS / script, *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300)


@pytest.fixture
def rows_of(tmp_path):
    def rows_of(script, *args):
        done = run(script, "--tiny", "--json", tmp_path / "result.json", *args)
        if "needs root and iproute2" in done.stderr:
            pytest.skip(done.stderr.splitlines()[-1])
        assert done.returncode == 0, done.stderr
        result = json.loads((tmp_path / "result.json").read_text())
        tables = [rows for rows in result.values() if isinstance(rows, list)]
        assert sum(line.startswith("|") for line in done.stdout.splitlines()) == sum(
            2 + len(t) for t in tables
        )
        return result["rows"]

    return rows_of


@pytest.fixture
def load(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    return importlib.import_module


def test_all_contenders_reach_one_loss_and_are_charted(rows_of, load, tmp_path):
    rows = rows_of("compare.py", "--workloads", "wide", "--rounds", 1)
    assert [row["loss"] for row in rows] == pytest.approx([rows[-1]["loss"]] * 7)
    assert all(row["ms"] > 0 and row["mib"] > 0 for row in rows)
    pytest.importorskip("matplotlib")
    chart = load("chart")
    time, memory = chart.draw([chart.read(tmp_path / "result.json")]).axes
    assert [bar.get_width() for bar in time.patches] == [row["ms"] for row in rows]
    assert [bar.get_width() for bar in memory.patches] == [row["mib"] for row in rows]


@pytest.mark.parametrize(
    ("script", "workloads"), [("compare.py", ["accumulate", "frozen", "decode"]), ("muon.py", ["muon"])]
)
def test_the_cache_and_the_owners_reach_the_loss_of_ddp(rows_of, script, workloads):
    rows = rows_of(script, "--workloads", *workloads, "--contenders", "ours-cache", "ddp", "--rounds", 1)
    assert [row["loss"] for row in rows[::2]] == pytest.approx([row["loss"] for row in rows[1::2]], rel=1e-4)
    assert len(rows) == 2 * len(workloads)


@pytest.mark.soak
@pytest.mark.parametrize("script", ["adapter.py", "long_runs.py"])
def test_the_benchmarks_that_check_their_own_results_run(rows_of, script):
    assert rows_of(script)


@pytest.mark.soak
def test_each_kind_of_parallelism_reaches_the_loss_of_fsdp2(rows_of):
    rows = rows_of("parallel.py", "--contenders", "ours-wire", "fsdp2", "--rounds", 1)
    assert [row["loss"] for row in rows[::2]] == pytest.approx([row["loss"] for row in rows[1::2]], rel=1e-4)
    assert len(rows) == 6


@pytest.mark.soak
def test_real_models_reach_the_loss_of_fsdp2(rows_of):
    pytest.importorskip("peft")
    names = ["gpt2-lora", "resnet50"]
    rows = rows_of("real_models.py", "--workloads", *names, "--contenders", "ours", "fsdp2")
    assert [row["loss"] for row in rows[::2]] == pytest.approx([row["loss"] for row in rows[1::2]], rel=1e-4)


def test_another_loss_than_the_peers_is_a_fault(load):
    losses = {"ours": 2.0, "ours-wire": 2.1, "replicate": float("nan"), "fsdp2": 2.0}
    rows = [{"workload": "wide", "contender": name, "loss": loss} for name, loss in losses.items()]
    faults = load("common.comparison").wrong_losses(rows, 1e-3)
    assert [fault.split()[1] for fault in faults] == ["ours-wire", "replicate"]


def test_ours_sends_no_more_across_hosts_than_the_formula(rows_of):
    if os.geteuid() or not shutil.which("ip"):
        pytest.skip("needs root and iproute2")
    rows = [row for row in rows_of("two_hosts.py") if row["contender"].startswith("ours")]
    assert len(rows) == 5
    assert all(0.6 < row["bytes_vs_formula"] < 1.3 for row in rows)  # Headers weigh on a toy model.


def test_the_number_of_collectives_does_not_grow_with_the_world(rows_of, tmp_path):
    rows = [row for row in rows_of("scale.py") if row["contender"] == "ours" and row["units"] == 1]
    assert [row["ranks"] for row in rows] == [8, 256, 4096]
    assert len({row["collectives"] for row in rows}) == 1
    two, many = json.loads((tmp_path / "result.json").read_text())["connections"]
    assert two["sends"] == 3 and two["sockets"] >= 3 and many["store_keys"] < 16


def test_the_peak_of_meta_initialisation_includes_the_ranks_share(rows_of):
    rows = rows_of("meta_init.py", "--world-sizes", 2)
    assert len(rows) == 3
    assert all(row["peak_mib"] > 0.8 * row["model_mib"] / 2 for row in rows)


@pytest.mark.soak
def test_both_checkpoint_formats_bring_the_state_back(rows_of, tmp_path):
    rows = rows_of("checkpoint.py", "--folder", tmp_path)
    assert [row["contender"] for row in rows] == ["ours", "fsdp2"]
    assert all(row["save_s"] > 0 and row["cold_s"] > 0 for row in rows)


def test_no_model_fits_a_budget_of_one_mib(rows_of, load):
    (row,) = rows_of("largest.py", "--contenders", "ours")
    assert row["layers"] == 0
    assert row["next_mib"] > 12 * load("largest").MODEL.parameters() / 2 / 2**20  # weights and moments


@pytest.mark.parametrize(("budget", "layers"), [(100, 0), (130, 1), (640, 18), (5000, 163)])
@pytest.mark.parametrize("guess", [0, 7, 400])
def test_the_search_finds_the_most_layers_that_fit(load, budget, layers, guess):
    found, peaks = load("largest").search(lambda layers: 100 + 30 * layers, budget, guess)
    assert found == layers
    assert layers + 1 in peaks


def test_the_formula_counts_the_parameters_that_are_built(load):
    workload = load("common.workloads").SYNTHETIC["deep"]
    assert workload.parameters() == sum(param.numel() for param in workload.build()[0].parameters())


def test_the_gpu_command_says_that_there_is_no_gpu():
    assert "torch sees no GPU" in run("gpu.py").stderr


@pytest.mark.parametrize("content", ["", "[]", '{"rows": [{"ranks": 8}]}'])
def test_the_chart_names_a_file_that_is_no_comparison(load, tmp_path, content):
    pytest.importorskip("matplotlib")
    (tmp_path / "other.json").write_text(content)
    with pytest.raises(SystemExit, match=r"other\.json"):
        load("chart").read(tmp_path / "other.json")
