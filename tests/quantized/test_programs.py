"""The example and the benchmark, as a user would run them."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers as hf
from integrations.architectures import ARCHITECTURES
from tokenizers import ByteLevelBPETokenizer

ROOT = Path(__file__).parents[2]
ONE_PROCESS = """
import qlora, torch, transformers
qlora.from_pretrained = lambda cls, name, device_id, **options: cls.from_pretrained(
    name, dtype=torch.float32, device_map="cpu", **options
)
qlora.clip_grad_norm_ = lambda model, most: torch.nn.utils.clip_grad_norm_(model.parameters(), most)
arguments, cpu = qlora.parse_arguments(), torch.device("cpu")
qlora.train(qlora.load_model(arguments.model, cpu), arguments, cpu)
"""


def run(*command, **options):
    env = os.environ | {"OMP_NUM_THREADS": "1"}
    done = subprocess.run(
        [sys.executable, *map(str, command)], env=env, capture_output=True, text=True, timeout=900, **options
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def tiny_llama(folder):
    letters = ByteLevelBPETokenizer()
    letters.train_from_iterator([], show_progress=False)  # With no text to learn from, a token is a byte.
    hf.PreTrainedTokenizerFast(tokenizer_object=letters).save_pretrained(folder)
    torch.manual_seed(0)
    ARCHITECTURES["llama"].build(vocab_size=256, hidden_size=256).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("name", [None, pytest.param("HuggingFaceTB/SmolLM2-135M", marks=pytest.mark.soak)])
def test_the_example_gives_the_losses_of_one_plain_process(tmp_path, monkeypatch, name):
    monkeypatch.setenv("HF_HUB_OFFLINE", "0" if name else "1")
    options = [
        "--model",
        name or tiny_llama(tmp_path / "base"),
        "--steps",
        3,
        "--batch-size",
        2,
        "--length",
        16,
        "--lr",
        1e-3,
        "--out",
        tmp_path,
    ]
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    sharded, plain = (
        [float(loss) for loss in re.findall(r"loss (\S+)", run(*launch, *options, cwd=ROOT / "examples"))]
        for launch in ([*torchrun, "qlora.py"], ["-c", ONE_PROCESS])
    )
    assert len(plain) == 3 and sharded == pytest.approx(plain, abs=2e-3)
    assert (tmp_path / "adapter_model.safetensors").exists()


@pytest.mark.skipif(sys.platform != "linux", reason="the benchmarks read /proc")
def test_the_benchmark_reaches_the_loss_of_fsdp2_and_the_plan_holds(tmp_path):
    options = [
        "--tiny",
        "--rounds",
        1,
        "--contenders",
        "ours-wire",
        "fsdp2",
        "--json",
        tmp_path / "rows.json",
    ]
    run(ROOT / "benchmarks" / "qlora.py", *options)
    result = json.loads((tmp_path / "rows.json").read_text())
    ours, fsdp2 = result["rows"]
    assert ours["loss"] == pytest.approx(fsdp2["loss"], rel=1e-4)
    assert ours["stored_mib"] == pytest.approx(result["plans"][0]["share_mib"], rel=0.1)
    assert ours["loading_mib"] < result["plans"][0]["allowed_mib"]
    assert abs(result["plans"][0]["error"]) < 0.1
