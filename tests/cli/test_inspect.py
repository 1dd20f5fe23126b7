import json
import shutil
from pathlib import Path

import torch

from composable_fsdp import save_checkpoint
from composable_fsdp._cli import main

KEPT = Path(__file__).parents[1] / "checkpoint" / "format-1"


def test_the_listing_has_tensors_sizes_and_the_world_size(capsys):
    assert main(["inspect", str(KEPT), "--verify"]) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert {
        "model/0.weight float32 [3, 2] 24 B",
        "model/1.running_mean float32 [3] 12 B differs by rank",
        "model/2.weight float32 [3, 3] 36 B also 3.weight",
        "world size 2",
        "optimizers optimizer (SGD)",
        "checksums ok",
    } <= set(lines)


def test_verify_finds_a_flipped_bit_and_names_the_file(tmp_path, capsys):
    path = shutil.copytree(KEPT, tmp_path / "run")
    file = max(path.glob("*.safetensors"))
    file.write_bytes(file.read_bytes()[:-1] + b"|")
    assert main(["inspect", str(path), "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["world_size"], report["verified"], report["tensors"][0]["shape"]) == (2, False, [3, 2])
    assert report["bytes"] == sum(file.stat().st_size for file in path.glob("*.safetensors"))
    assert main(["inspect", str(path), "--json", "--verify"]) == 1
    printed = capsys.readouterr()
    (problem,) = json.loads(printed.out)["problems"]
    assert file.name in problem and file.name in printed.err


def test_a_missing_file_is_noticed_without_verify(tmp_path, capsys):
    path = shutil.copytree(KEPT, tmp_path / "run")
    max(path.glob("*.safetensors")).unlink()
    assert main(["inspect", str(path)]) == 1
    assert "is missing" in capsys.readouterr().err


def test_names_stay_text_on_the_terminal(tmp_path, capsys):
    save_checkpoint(tmp_path, torch.nn.ModuleDict({"a\x1b[2J": torch.nn.Linear(1, 1)}))
    assert main(["inspect", str(tmp_path)]) == 0
    assert r"'model/a\x1b[2J.bias'" in capsys.readouterr().out
