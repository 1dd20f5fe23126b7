import json
import os
import sys

import pytest
import torch
import transformers
from PIL import Image

from composable_fsdp import MixedPrecision, ShardingStrategy, plan
from composable_fsdp._cli import main

SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
LLAMA = {"model_type": "llama", "vocab_size": 100, "num_key_value_heads": 4, **SIZES}
LLAMA_PARAMETERS = 2 * 100 * 32 + 32 + 2 * (4 * 32 * 32 + 3 * 32 * 64 + 2 * 32)

SCRIPT = """
import os
import torch

def bare():
    print("building")
    return torch.nn.Linear(100_000, 100_000, bias=False)

def with_inputs(batch=2):
    return torch.nn.Linear(1000, 1), torch.randn(batch, 1000)

def broken():
    raise ValueError("first line\\nsecond line")

def offline():
    assert os.environ["USE_HUB_KERNELS"] == "NO"
    return torch.nn.Linear(2, 2)

def convolution():
    return torch.nn.Conv2d(4, 64, 1, bias=False), torch.randn(1, 4, 2, 2)

def exits():
    raise SystemExit(0)

def number():
    return 3
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "llama").mkdir()
    (tmp_path / "llama/config.json").write_text(json.dumps(LLAMA))
    (tmp_path / "planned_models.py").write_text(SCRIPT)
    (tmp_path / "script.py").write_text("raise SystemExit(2)")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def hub(name, file):
        if name != "someone/llama":
            raise OSError("Repository not found.\nMore words.")
        return tmp_path / "llama" / file

    monkeypatch.setattr(transformers.utils, "cached_file", hub)
    yield tmp_path
    sys.modules.pop("planned_models", None)


@pytest.fixture
def data(capsys):
    def run(line):
        assert main(["plan", "--world-size", "4", "--json", *line.split()]) == 0
        return json.loads(capsys.readouterr().out)

    return run


@pytest.fixture
def refusal(capsys):
    def run(line):
        assert main(["plan", "--world-size", "4", *line.split()]) == 1
        output = capsys.readouterr()
        assert output.out == ""
        (message,) = (text for text in output.err.splitlines() if text != "building")
        return message

    return run


def write_config(folder, **fields):
    (folder / "other.json").write_text(json.dumps(fields))


@pytest.mark.parametrize("model", ["llama", "llama/", "llama/config.json", "someone/llama"])
def test_a_config_is_found_in_a_folder_a_file_or_the_hub(data, model):
    found = data(model)
    assert (found["model"], found["parameters"]) == ("LlamaForCausalLM", LLAMA_PARAMETERS)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_may_be_saved_on_windows(data, folder, encoding):
    (folder / "other.json").write_text(json.dumps(LLAMA, indent=1), encoding=encoding, newline="\r\n")
    assert data("other.json") == data("llama")


@pytest.mark.parametrize("module", ["planned_models", "planned_models.py"])
def test_a_function_builds_on_the_meta_device_and_gets_the_batch(data, module):
    assert data(f"{module}:bare")["memory"]["parameters"] == 10**10
    assert data(f"{module}:with_inputs --batch 1k")["memory"]["activations"] > 1024 * 1000 * 4


def test_tensor_parallelism_divides_the_layers_and_leaves_the_rest_to_sharding(data, refusal):
    divided, plain = data("llama --tensor-parallel 2"), data("llama")
    assert (divided["tensor_parallel"], divided["shard_group_size"]) == (2, 2)
    assert divided["parameters"] == LLAMA_PARAMETERS
    assert divided["traffic"]["total"] < plain["traffic"]["total"] / 2
    assert "a divisor of world_size 4" in refusal("llama --tensor-parallel 3")
    assert "times tensor_parallel 2" in refusal("llama --tensor-parallel 2 --shard-group-size 4")


def test_the_options_are_those_of_the_function(data):
    config = transformers.LlamaConfig(**LLAMA, use_cache=False, attn_implementation="eager")
    model, tokens = transformers.LlamaForCausalLM(config), torch.zeros(2, 16, dtype=torch.long)
    expected = plan(
        model,
        world_size=4,
        shard_group_size=2,
        policy={type(model.model.layers[0].mlp), torch.nn.Embedding},
        strategy=ShardingStrategy.SHARD_GRAD_OP,
        mixed_precision=MixedPrecision(param_dtype=torch.bfloat16, reduce_dtype=torch.float32),
        optimizer="sgd-momentum",
        example_inputs={"input_ids": tokens, "labels": tokens},
        recompute=True,
        cpu_offload=True,
        flatten_parameters=True,
        prefetch=2,
        memory="1MB",
        micro_batches=2,
        ranks_per_host=2,
    )
    assert expected.to_dict("1GiB") == data(
        "llama --shard-group-size 2 --policy LlamaMLP,Embedding --strategy SHARD_GRAD_OP --precision bf16 "
        "--reduce-dtype float32 --optimizer sgd-momentum --batch 2 --seq 16 --recompute --offload --flatten "
        "--prefetch 2 --attention eager --memory 1GiB --budget 1MB --micro-batches 2 --ranks-per-host 2"
    )
    offloaded = data("llama --seq 16 --recompute --offload-inputs --offload-optimizer")
    assert offloaded["offload_inputs"] and offloaded["offload_optimizer"] and not offloaded["cpu_offload"]
    assert offloaded["host"]["optimizer"] == data("llama")["memory"]["optimizer"]
    assert 2 * data("llama --dtype bf16")["memory"]["parameters"] == data("llama")["memory"]["parameters"]


@pytest.mark.parametrize(
    "fields",
    [
        {"model_type": "bert", "vocab_size": 100, **SIZES},
        {"model_type": "vit", "image_size": 32, **SIZES},
        {**LLAMA, "model_type": "mixtral"},
        {**LLAMA, "architectures": ["LlamaForSequenceClassification"]},
        {"model_type": "t5", "vocab_size": 100, "d_model": 32, "d_ff": 64, "num_layers": 2},
    ],
    ids=lambda fields: fields["model_type"],
)
def test_activations_grow_with_the_batch_and_every_parameter_is_trained(data, folder, fields):
    write_config(folder, **fields)
    small, large = (data(f"other.json --seq 32 --batch {batch}")["memory"] for batch in (64, 128))
    assert large["activations"] == pytest.approx(2 * small["activations"], rel=0.1)
    assert small["gradients"] == small["parameters"]


def test_a_composite_model_has_its_head_and_is_stored_in_float32(data, folder):
    published = {"torch_dtype": "bfloat16"}
    vision = {"model_type": "clip_vision_model", **SIZES, **published}
    write_config(folder, model_type="llava", text_config=LLAMA | published, vision_config=vision, **published)
    found = data("other.json --seq 8 --world-size 1")
    assert found["model"] == "LlavaForConditionalGeneration"
    assert found["memory"]["parameters"] == 4 * found["parameters"]
    assert "no gradient" in found["notes"][-1] and "vision_tower" in found["notes"][-1]


GEMMA_4_TEXT = {
    **LLAMA,
    "model_type": "gemma4_text",
    "num_hidden_layers": 4,
    "num_key_value_heads": 2,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "head_dim": 8,
    "global_head_dim": 16,
    "num_kv_shared_layers": 2,
    "sliding_window": 4,
    "vocab_size_per_layer_input": 100,
    "hidden_size_per_layer_input": 8,
    "final_logit_softcapping": 30.0,
}
GEMMA_4 = {
    "model_type": "gemma4",
    "text_config": GEMMA_4_TEXT,
    "vision_config": {**SIZES, "num_key_value_heads": 4, "head_dim": 8, "position_embedding_size": 16},
    "audio_config": None,
}
EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16}


@pytest.mark.parametrize(
    ("fields", "flags"),
    [
        (GEMMA_4, "--recompute"),
        (GEMMA_4_TEXT, "--tensor-parallel 2"),
        (GEMMA_4_TEXT | EXPERTS, ""),
    ],
    ids=["images", "text", "experts"],
)
def test_layers_may_differ_in_their_sizes(data, folder, fields, flags):
    write_config(folder, **fields)
    found = data(f"other.json --seq 8 {flags}")
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**fields))
    assert found["parameters"] == sum(param.numel() for param in model.parameters())
    assert any(".layers.*" in each["module"] for each in found["activations"])


def test_a_config_may_hold_an_infinity_as_transformers_writes_it(data, folder):
    sizes = {"num_heads": 4, "head_dim": 16, "n_groups": 1, "state_size": 8}
    config = transformers.Mamba2Config(vocab_size=100, hidden_size=32, num_hidden_layers=1, **sizes)
    config.save_pretrained(folder / "mamba")
    assert "__float__" in (folder / "mamba/config.json").read_text()
    assert data("mamba")["model"] == "Mamba2ForCausalLM"


def test_a_size_that_a_part_of_a_config_misspells_is_named(folder, capsys):
    text = {**LLAMA, "intermediate_sise": 64}
    del text["intermediate_size"]
    write_config(folder, model_type="llava", text_config=text, vision_config=SIZES)
    assert main(["plan", "other.json", "-n", "4"]) == 0
    expected = "other.json has no text_config.intermediate_size, so it is taken to be 11008.\n"
    assert capsys.readouterr().err == expected


GPT_OSS = {**LLAMA, "model_type": "gpt_oss", "head_dim": 8, "num_local_experts": 4, "num_experts_per_tok": 2}


@pytest.mark.parametrize(
    ("fields", "quantization", "named"),
    [
        (LLAMA, {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}, "'fp8'"),
        (GPT_OSS, {"quantization_config": {"quant_method": "mxfp4"}}, "'mxfp4'"),
        (LLAMA, {"quantization_config": {"bits": 4}}, "it has a quantization_config"),
        (LLAMA, {"compression_config": {"quant_method": "compressed-tensors"}}, "'compressed-tensors'"),
        (GEMMA_4, {"text_config": GEMMA_4_TEXT | {"quantization_config": {"quant_method": "awq"}}}, "'awq'"),
    ],
)
def test_a_model_that_is_published_quantized_is_planned_dequantized(
    data, folder, capsys, fields, quantization, named
):
    write_config(folder, **fields)
    expected = data("other.json --dtype bf16 --seq 8")
    write_config(folder, **fields | quantization)
    assert main(["plan", "other.json", "-n", "4", "--json", "--dtype", "bf16", "--seq", "8"]) == 0
    output = capsys.readouterr()
    assert json.loads(output.out) == expected
    assert f"published quantized ({named})" in output.err


def test_a_long_context_is_told_of_its_logits_and_not_of_its_batch(folder, capsys):
    write_config(folder, **LLAMA | {"vocab_size": 50_000})
    assert main(["plan", "other.json", "-n", "4", "--seq", "64k", "--memory", "10GB"]) == 0
    table = capsys.readouterr().out
    assert "float32 [65536, 50000]" in table and "is that of the logits" in table
    assert "a chunked loss" in table.partition("It would fit with")[2]
    assert "batch" not in table


def test_a_budget_of_auto_is_nine_tenths_of_the_device(data):
    found = data("llama --seq 8 --memory 1GB --budget auto")
    assert found["budget"] == found["spending"]["memory"] == 900_000_000
    assert found["spending"] == data("llama --seq 8 --memory 1GB")["recommended_budget"]["spending"]


def test_a_functions_inputs_follow_the_dtype_of_the_weights(data):
    assert data("planned_models:convolution --dtype bf16")["memory"]["parameters"] == 4 * 64 * 2 // 4


def test_a_size_that_a_config_leaves_to_the_default_is_named(folder, capsys):
    write_config(folder, model_type="gpt2", n_embd=32, n_head=2, n_layers=2)
    assert main(["plan", "other.json", "-n", "4"]) == 0
    assert capsys.readouterr().err == "other.json has no n_layer, so it is taken to be 12.\n"


def test_a_size_that_a_config_misspells_is_named(folder, capsys):
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    write_config(folder, model_type="llama", intermediate_sise=64, transformers_version="5.0.0", **sizes)
    assert main(["plan", "other.json", "-n", "4"]) == 0
    assert capsys.readouterr().err == "other.json has no intermediate_size, so it is taken to be 11008.\n"


def test_a_file_of_weights_is_not_read_as_a_config(refusal, folder):
    with open(folder / "model.safetensors", "wb") as file:
        file.truncate(1 << 26)
    assert "too large for a config" in refusal("model.safetensors")


def test_the_table_says_what_would_fit(data, capsys):
    limit = data("llama --seq 8")["peak_bytes"] - 1
    assert main(["plan", "llama", "-n", "4", "--seq", "8", "--memory", f"{limit} B"]) == 0
    table = capsys.readouterr().out
    for words in ("model.layers.0 to 1", "buffers in flight", "does not fit", "CPU offload", "8 ranks"):
        assert words in table


@pytest.mark.slow
def test_the_plot_has_a_curve_for_each_strategy(data, folder):
    data("planned_models:with_inputs --plot plot.SVG --memory 1MB")
    drawing = (folder / "plot.SVG").read_text()
    assert all(label in drawing for label in ("FULL_SHARD", "SHARD_GRAD_OP", "NO_SHARD", "1.00 MB"))
    data("planned_models:bare --plot plot.png")
    with Image.open(folder / "plot.png") as image:
        assert image.format == "PNG"


def test_transformers_may_not_fetch_kernels_meanwhile(data, monkeypatch):
    monkeypatch.setenv("USE_HUB_KERNELS", "YES")
    assert data("planned_models:offline")["parameters"] == 6
    assert os.environ["USE_HUB_KERNELS"] == "YES"


def test_code_beside_a_config_is_never_run(data, refusal, folder):
    (folder / "llama/custom.py").write_text("open('ran', 'w').close()")
    code = {"auto_map": {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}}
    expected = data("llama --seq 8")
    (folder / "llama/config.json").write_text(
        json.dumps({**LLAMA, **code, "attn_implementation": "./custom"})
    )
    assert data("llama --seq 8") == expected
    (folder / "llama/config.json").write_text(json.dumps({"model_type": "custom", **code}))
    assert "never run" in refusal("llama")
    assert not (folder / "ran").exists()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("missing.json", "no file or folder"),
        ("./missing", "no file or folder"),
        (".", "has no config.json"),
        ("someone/else", "can't be had from the hub: Repository not found."),
        ("planned_models.py", "Name the function"),
        ("absent:build", "can't be imported"),
        ("planned_models:absent", "no function or class named absent"),
        ("planned_models:broken", "ValueError: first line"),
        ("planned_models:exits", "raised SystemExit"),
        ("script.py:build", "exits as it is imported"),
        ("llama --batch 999999999k --seq 999999999k", "no such batch"),
        ("llama --plot plot.pgf", "image format"),
        ("planned_models:number", "must return a module"),
        ("planned_models:bare --batch 2", "must return the model and its inputs"),
        ("planned_models:with_inputs --seq 2", "no argument named seq"),
        ("llama --batch 2", "needs --seq"),
        ("llama --batch 0", "--batch must be"),
        ("llama --world-size many", "--world-size must be"),
        ("llama --budget auto", "Give --memory too"),
        ("llama --budget 70", "not a size"),
        ("llama --budget 1GB --weight-cache 1MB", "not both"),
        ("llama --micro-batches 0", "--micro-batches must be"),
        ("llama --memory 80", "not a size"),
        ("llama --strategy zero9", "--strategy must be"),
        ("llama --policy Block", "has no 'Block'"),
        ("llama --plot plot.txt", "image format"),
        ("llama --plot nowhere/plot.png", "no folder"),
    ],
)
def test_a_bad_argument_gets_one_line(refusal, line, message):
    assert message in refusal(line)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "not valid JSON"),
        ("[]", "must hold a JSON object"),
        ("{}", "no model_type"),
        ('{"model_type": "unheard"}', "is unknown"),
        ('{"model_type": " LLaMA"}', "the nearest is 'llama'"),
        (json.dumps({**LLAMA, "hidden_size": "wide"}), "valid llama model"),
        (json.dumps({**LLAMA, "hidden_size": -32}), "valid llama model"),
        (json.dumps({**LLAMA, "num_hidden_layers": -2}), "num_hidden_layers is -2"),
        (json.dumps({**LLAMA, "vocab_size": 0}), "vocab_size is 0"),
        (json.dumps({**LLAMA, "num_key_value_heads": 3}), "example inputs failed"),
        (json.dumps({"model_type": "llava", "text_config": LLAMA | {"vocab_size": 0}}), "vocab_size is 0"),
    ],
)
def test_a_bad_config_gets_one_line(refusal, folder, text, message):
    (folder / "other.json").write_text(text)
    assert message in refusal("other.json --seq 8")


def test_qlora_is_planned_from_the_config_of_a_quantized_model(tmp_path, capsys):
    (tmp_path / "llama/config.json").write_text(json.dumps({**LLAMA, "quantization_config": {"bits": 4}}))
    flags = ["--lora-rank", "4", "--quantize", "NF4", "--optimizer", "adamw_8bit", "--memory", "10MB"]
    assert main(["plan", "llama", "-n", "2", "--seq", "16", "--json", *flags]) == 0
    data = json.loads(capsys.readouterr().out)
    assert (data["lora_rank"], data["quantize"], data["optimizer"]) == (4, "nf4", "adamw-8bit")
    assert data["largest_batch"] > 1 and any("LoRA is on 14 linear layers" in note for note in data["notes"])
