import json
import os
import sys

import pytest
import torch
from safetensors.torch import load_file
from support.models import Block, Stack
from torch.testing import assert_close

from composable_fsdp import fully_shard, load_pretrained, save_checkpoint
from composable_fsdp._cli import main


def make():
    torch.manual_seed(0)
    model = Stack(1, hidden=50_001)
    model.head.weight = model.stem.weight
    model.register_buffer("count", torch.tensor(3))
    model.register_buffer("nothing", torch.ones(0, 2))
    return model


@pytest.fixture(scope="module")
def checkpoint(wire, tmp_path_factory):
    path = tmp_path_factory.mktemp("consolidate") / "run"
    wire(lambda: save_checkpoint(path, fully_shard(make(), policy={Block}, flatten_parameters=True)), world=3)
    return path


def consolidate(*args):
    return main(["consolidate", *map(str, args)])


@pytest.mark.parametrize(("name", "load"), [("out.safetensors", load_file), ("out.pt", torch.load)])
@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_one_file_holds_the_plain_state_dict(checkpoint, tmp_path, name, load, dtype):
    assert consolidate(checkpoint, tmp_path / "new" / name, *(["--dtype", " BF16"] if dtype else [])) == 0
    assert_close(load(tmp_path / "new" / name), make().to(dtype).state_dict(), rtol=0, atol=0)
    assert os.listdir(tmp_path / "new") == [name]


def test_a_folder_is_indexed_and_keeps_its_other_files(checkpoint, tmp_path, capsys):
    for name in ("config.json", "model.safetensors"):
        (tmp_path / name).write_text("old")
    assert consolidate(checkpoint, tmp_path) == 1
    assert "model.safetensors already exists. Pass --force" in capsys.readouterr().err
    assert consolidate(checkpoint, tmp_path, "--force", "--max-shard-size", "1.5 MB") == 0
    files = set(json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"].values())
    assert files == {f"model-0000{number}-of-00002.safetensors" for number in (1, 2)}
    assert set(os.listdir(tmp_path)) == {*files, "model.safetensors.index.json", "config.json"}
    assert (tmp_path / "config.json").read_text() == "old"
    model = make().to_empty(device="cpu")
    load_pretrained(model, tmp_path)
    assert_close(model.state_dict(), make().state_dict())


def test_from_pretrained_reads_the_folder(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=20, n_embd=8, n_layer=1, n_head=2, n_positions=8)
    model = transformers.GPT2LMHeadModel(config)
    expected = {key: value.bfloat16() for key, value in model.state_dict().items()}
    save_checkpoint(tmp_path / "run", fully_shard(model))
    assert consolidate(tmp_path / "run", tmp_path / "gpt2-0.1", "--dtype", "bfloat16") == 0
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "gpt2-0.1", dtype="auto")
    assert_close(loaded.state_dict(), expected, rtol=0, atol=0)
    assert loaded.lm_head.weight is loaded.transformer.wte.weight


class Noted(torch.nn.Linear):
    def get_extra_state(self):
        return {"epoch": 2}


def test_extra_state_goes_into_a_pt_file_and_is_named_otherwise(tmp_path, capsys):
    save_checkpoint(tmp_path / "run", Noted(2, 2))
    assert consolidate(tmp_path / "run", tmp_path / "out.pt") == 0
    assert torch.load(tmp_path / "out.pt")["_extra_state"] == {"epoch": 2}
    assert consolidate(tmp_path / "run", tmp_path / "out.safetensors") == 0
    assert "only a .pt file can hold them: _extra_state" in capsys.readouterr().err


def test_a_terminal_gets_a_progress_bar(checkpoint, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert consolidate(checkpoint, tmp_path / "out.safetensors") == 0
    assert f"[{'#' * 30}] 100% of 2.6 MB" in capsys.readouterr().err


def test_a_failure_is_named_and_leaves_the_output_as_it_was(tmp_path, capsys):
    model, run, out = torch.nn.Linear(2, 2), tmp_path / "run", tmp_path / "out.safetensors"
    torch.nn.init.constant_(model.bias, 1e6)
    save_checkpoint(run, model)
    out.write_text("old")
    (data,) = run.glob("*.safetensors")

    def refused(message, *args):
        assert consolidate(*args) == 1
        assert message in capsys.readouterr().err
        assert sorted(os.listdir(tmp_path)) == ["out.safetensors", "run"] and out.read_text() == "old"

    refused("already exists", run, out)
    refused("bias has values that are too large for float16", run, out, "--force", "--dtype", "fp16")
    refused("part of the checkpoint", run, data, "--force")
    refused("the checkpoint itself", run, run)
    refused("Can't write a .gguf file", run, tmp_path / "out.gguf")
    refused(f"Did you mean {run}?", tmp_path, out)
    data.write_bytes(data.read_bytes()[:-1] + b"!")
    refused("is corrupt", run, out, "--force")
    refused("is corrupt", run, tmp_path / "folder")


@pytest.mark.parametrize(
    "option", [("--dtype", "int8"), ("--max-shard-size", "1,5GB"), ("--max-shard-size", "0")]
)
def test_a_bad_option_is_named(option, capsys):
    with pytest.raises(SystemExit):
        consolidate("run", "out", *option)
    assert f"{option[1]!r} is not" in capsys.readouterr().err


def test_other_ranks_buffers_are_named_and_their_parameters_refused(wire, tmp_path, capsys):
    def run():
        rank, model = torch.distributed.get_rank(), torch.nn.ModuleDict()
        model.register_buffer("count", torch.tensor(rank))
        model.register_buffer(f"load{rank}", torch.ones(2))
        save_checkpoint(tmp_path / "buffers", model)
        model[f"expert{rank}"] = torch.nn.Linear(2, 2, bias=False)
        save_checkpoint(tmp_path / "experts", model)

    wire(run)
    assert consolidate(tmp_path / "experts", tmp_path / "out.safetensors") == 1
    assert "expert1.weight" in capsys.readouterr().err
    assert consolidate(tmp_path / "buffers", tmp_path / "out.safetensors") == 0
    notes = capsys.readouterr().err
    assert "rank 0 does not have them: load1." in notes and "values differ: count" in notes
