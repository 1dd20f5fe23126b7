"""What `consolidate` and `save_pretrained` write must compute the same in the plain library."""

import copy
import json
import os

import diffusers
import fsspec
import peft
import peft.helpers
import pytest
import torch
import transformers as hf
from huggingface_hub import PyTorchModelHubMixin
from integrations.architectures import ARCHITECTURES, DECODER
from safetensors.torch import load_file, save_file
from support.ranks import on_wire
from torch import nn
from torch.testing import assert_close

from composable_fsdp import CheckpointError, fully_shard, load_pretrained, save_checkpoint
from composable_fsdp._checkpoint import manifest
from composable_fsdp._cli import main
from composable_fsdp.integrations.transformers import from_pretrained, save_pretrained

# PEFT's advice on tied embeddings and on layers that store their weight transposed.
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
LLAMA, IDS = ARCHITECTURES["llama"], torch.arange(3, 9)[None]


def soak(name):
    return pytest.param(name, marks=pytest.mark.soak)


def consolidate(*args):
    return main(["consolidate", *map(str, args)])


def refused(capsys, message, checkpoint, out, *options):
    before = sorted(os.listdir(out)) if out.exists() else None
    assert consolidate(checkpoint, out, *options) == 1
    assert message in capsys.readouterr().err
    assert (sorted(os.listdir(out)) if out.exists() else None) == before


@torch.no_grad()
def trained(model):
    torch.manual_seed(1)
    for param in model.parameters():
        if param.requires_grad:
            param.add_(torch.randn(param.shape), alpha=0.2)
    return model.eval()


def published(folder, architecture=LLAMA, **changes):
    torch.manual_seed(0)
    model = architecture.build(**changes)
    model.save_pretrained(folder / "base")
    return type(model).from_pretrained(folder / "base")


def assert_same_logits(got, want, **inputs):
    inputs = inputs or {"input_ids": IDS}
    assert_close(got.eval()(**inputs).logits, want(**inputs).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["llama", "mixtral", soak("t5"), "vit"])
def test_a_model_loads_with_all_its_configs(name, tmp_path):
    model = trained(ARCHITECTURES[name].build())
    model.config.dtype = torch.bfloat16  # as it was published, and is not stored
    if model.can_generate():
        model.generation_config.eos_token_id = [2, 7]
    save_checkpoint(tmp_path / "run", torch.compile(model, backend="eager"))
    assert consolidate(tmp_path / "run", tmp_path / "out") == 0
    loaded = type(model).from_pretrained(tmp_path / "out")
    assert_same_logits(loaded, model, **ARCHITECTURES[name].batch())
    assert loaded.config.architectures == [type(model).__name__]
    assert not model.can_generate() or loaded.generation_config.eos_token_id == [2, 7]


def lora(**changes):
    return peft.LoraConfig(**{"r": 2, "task_type": "CAUSAL_LM"} | changes)


TUNERS = {
    "lora": lambda: lora(modules_to_save=["norm"], rank_pattern={"v_proj": 3}, lora_alpha=5),
    "dora": lambda: lora(use_dora=True, task_type=None),
    "pissa": lambda: lora(init_lora_weights="pissa"),
    "tied-embedding": lambda: lora(target_modules=["embed_tokens", "q_proj"]),
    "tied-head": lambda: lora(modules_to_save=["lm_head"]),
    "tokens": lambda: lora(trainable_token_indices=[3, 4]),
    "ia3": lambda: peft.IA3Config(task_type="CAUSAL_LM"),
    "vera": lambda: peft.VeraConfig(r=2, task_type="CAUSAL_LM"),
}


@pytest.mark.parametrize("tuner", [soak(name) if name in ("ia3", "tied-head") else name for name in TUNERS])
def test_an_adapter_loads_by_itself_and_merged(tuner, tmp_path):
    model = trained(peft.get_peft_model(published(tmp_path, tie_word_embeddings=True), TUNERS[tuner]()))
    save_checkpoint(tmp_path / "run", model)
    assert consolidate(tmp_path / "run", tmp_path / "adapter") == 0
    kind = peft.AutoPeftModelForCausalLM if model.peft_config["default"].task_type else peft.AutoPeftModel
    assert_same_logits(kind.from_pretrained(tmp_path / "adapter"), model)
    model.save_pretrained(tmp_path / "own", save_embedding_layers=False)
    assert_close(*(load_file(tmp_path / name / "adapter_model.safetensors") for name in ("adapter", "own")))
    assert consolidate(tmp_path / "run", tmp_path / "merged", "--merge") == 0
    merged, report = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "merged", output_loading_info=True)
    assert not any(report.values())
    assert_same_logits(merged, model)
    assert merged.config.tie_word_embeddings == (tuner not in ("tied-embedding", "tied-head", "tokens"))


@pytest.mark.parametrize("kind", [peft.PromptTuningConfig, soak(peft.PrefixTuningConfig)])
def test_a_stored_prompt_loads_and_is_not_merged(kind, tmp_path, capsys):
    config = kind(task_type="CAUSAL_LM", num_virtual_tokens=3)
    model = trained(peft.get_peft_model(published(tmp_path), config))
    save_checkpoint(tmp_path / "run", model)
    assert consolidate(tmp_path / "run", tmp_path / "adapter") == 0
    assert_same_logits(peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter"), model)
    refused(capsys, "can't be merged", tmp_path / "run", tmp_path / "merged", "--merge")


def test_an_adapter_that_peft_computes_is_refused(tmp_path, capsys):
    config = peft.PromptEncoderConfig(task_type="CAUSAL_LM", num_virtual_tokens=3, encoder_hidden_size=4)
    save_checkpoint(tmp_path / "run", peft.get_peft_model(LLAMA.build(), config))
    refused(capsys, "PEFT computes the file of the adapter", tmp_path / "run", tmp_path / "out")


def test_a_merge_that_needs_an_unsaved_buffer_is_refused(tmp_path, capsys):
    config = peft.VeraConfig(r=2, save_projection=False)
    save_checkpoint(tmp_path / "run", peft.get_peft_model(LLAMA.build(), config))
    refused(
        capsys, "vera_A.default, which no checkpoint holds", tmp_path / "run", tmp_path / "out", "--merge"
    )


def save_sharded_lora(folder, wrapped):
    model = from_pretrained(hf.AutoModelForCausalLM, folder / "base")
    torch.manual_seed(0)
    config = lora(init_lora_weights=False)
    model = peft.get_peft_model(model, config) if wrapped else (model.add_adapter(config), model)[1]
    model.get_submodule("base_model.model.model.norm" if wrapped else "model.norm").requires_grad_()
    model(IDS, labels=IDS).loss.backward()
    torch.optim.SGD(model.parameters(), 1.0).step()
    save_pretrained(model, folder / "saved")
    save_checkpoint(folder / "whole", model)
    save_checkpoint(folder / "small", model, trainable_only=True)
    return model(IDS).logits.detach()


@pytest.mark.parametrize("wrapped", [True, False])
def test_a_sharded_lora_run_loads_with_its_unfrozen_norm(wire, tmp_path, capsys, wrapped):
    published(tmp_path)
    want = wire(save_sharded_lora, tmp_path, wrapped)[0]
    assert consolidate(tmp_path / "small", tmp_path / "adapter") == 0
    assert consolidate(tmp_path / "whole", tmp_path / "merged", "--merge", "--max-shard-size", "9kB") == 0
    for loaded in (
        peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter"),
        hf.AutoModelForCausalLM.from_pretrained(tmp_path / "adapter"),
        hf.AutoModelForCausalLM.from_pretrained(tmp_path / "saved"),
        hf.AutoModelForCausalLM.from_pretrained(tmp_path / "merged"),
    ):
        assert_close(loaded(IDS).logits, want)
    refused(capsys, "saved with trainable_only", tmp_path / "small", tmp_path / "out", "--merge")


def test_resized_embeddings_go_with_the_adapter(tmp_path, capsys):
    def resized():
        base = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
        base.resize_token_embeddings(41, mean_resizing=False)
        return base

    published(tmp_path)
    model = trained(peft.get_peft_model(resized(), lora()))
    save_checkpoint(tmp_path / "run", model)
    assert consolidate(tmp_path / "run", tmp_path / "adapter") == 0
    assert_same_logits(peft.PeftModel.from_pretrained(resized(), tmp_path / "adapter"), model)
    save_checkpoint(tmp_path / "run", model, trainable_only=True)
    refused(capsys, "lacks base_model.model.model.embed_tokens.weight", tmp_path / "run", tmp_path / "out")


def test_an_adapter_on_any_module_has_the_statistics_that_training_changed(tmp_path, capsys):
    base = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    model = peft.get_peft_model(copy.deepcopy(base), peft.LoraConfig(r=2, target_modules=["0"]))
    model(inputs := torch.randn(5, 4))
    save_checkpoint(tmp_path / "run", trained(model))
    assert consolidate(tmp_path / "run", tmp_path / "adapter") == 0
    assert_close(peft.PeftModel.from_pretrained(base, tmp_path / "adapter")(inputs), model(inputs))
    refused(capsys, "Sequential is no class of", tmp_path / "run", tmp_path / "out", "--merge")


def test_one_of_several_adapters_is_chosen(tmp_path, capsys):
    model, run = peft.get_peft_model(published(tmp_path), lora()), tmp_path / "run"
    model.add_adapter("second", lora(target_modules=["up_proj"]))
    model.base_model.set_adapter(["default", "second"])
    save_checkpoint(run, trained(model))
    refused(capsys, "Choose among default, second with --adapter", run, tmp_path / "out")
    refused(capsys, "no adapter 'third'", run, tmp_path / "out", "--adapter", "third")
    assert consolidate(run, tmp_path / "both", "--merge") == 0
    assert_same_logits(hf.AutoModelForCausalLM.from_pretrained(tmp_path / "both"), model)
    model.set_adapter("second")
    for options in (["--merge"], []):
        assert consolidate(run, tmp_path / "out", "--adapter", "second", *options) == 0
        assert_same_logits(hf.AutoModelForCausalLM.from_pretrained(tmp_path / "out"), model)
        os.rename(tmp_path / "out", tmp_path / f"done{len(options)}")
    model.merge_adapter()
    save_checkpoint(run, model)
    refused(capsys, "between merge_adapter and unmerge_adapter", run, tmp_path / "out", "--merge")


def test_a_whole_model_and_an_adapter_do_not_share_a_folder(tmp_path, capsys):
    model = peft.get_peft_model(published(tmp_path), lora())
    save_checkpoint(tmp_path / "run", model)
    assert consolidate(tmp_path / "run", tmp_path / "out") == 0
    refused(capsys, "already exists", tmp_path / "run", tmp_path / "out")
    refused(capsys, "holds an adapter", tmp_path / "run", tmp_path / "out", "--merge", "--force")
    assert consolidate(tmp_path / "run", tmp_path / "merged", "--merge") == 0
    refused(capsys, "holds a whole model", tmp_path / "run", tmp_path / "merged", "--force")
    with pytest.raises(CheckpointError, match="holds an adapter"):
        save_pretrained(model.merge_and_unload(), tmp_path / "out")


def test_a_folder_that_would_lack_frozen_weights_is_refused(tmp_path, capsys):
    model = LLAMA.build()
    model.model.norm.requires_grad_(False)
    save_checkpoint(tmp_path / "run", model, trainable_only=True)
    refused(capsys, "lacks model.norm.weight", tmp_path / "run", tmp_path / "out")
    refused(capsys, "has no PEFT adapters", tmp_path / "run", tmp_path / "out", "--merge")


def test_a_config_that_is_not_the_models_is_named_or_replaced(tmp_path, capsys):
    model = LLAMA.build()
    save_checkpoint(tmp_path / "run", model)
    hf.LlamaConfig(**DECODER, rms_norm_eps=0.5).save_pretrained(tmp_path / "out")
    assert consolidate(tmp_path / "run", tmp_path / "out") == 0
    assert "(--force replaces them): config.json" in capsys.readouterr().err
    assert consolidate(tmp_path / "run", tmp_path / "out", "--force") == 0
    assert_same_logits(hf.AutoModelForCausalLM.from_pretrained(tmp_path / "out"), model)


def test_a_model_is_taken_out_of_its_wrapper(tmp_path, capsys):
    wrapper, run = nn.ModuleDict({"policy": LLAMA.build(), "value": nn.Linear(16, 1)}), tmp_path / "run"
    wrapper.config = wrapper.policy.config
    save_checkpoint(run, wrapper)
    assert consolidate(run, tmp_path / "all") == 0
    assert "pass --module: policy." in capsys.readouterr().err and not (tmp_path / "all/config.json").exists()
    wrapper.config.save_pretrained(tmp_path / "out")
    refused(capsys, "with --module: policy", run, tmp_path / "out")
    refused(capsys, "nothing of a module named 'polcy'", run, tmp_path / "out", "--module", "polcy")
    assert consolidate(run, tmp_path / "out", "--module", "policy") == 0
    assert_same_logits(hf.AutoModelForCausalLM.from_pretrained(tmp_path / "out"), wrapper.policy)


def test_a_config_that_cannot_be_noted_costs_no_checkpoint(tmp_path, capsys):
    model = LLAMA.build()
    model.config.hook = object()
    save_checkpoint(tmp_path / "run", model)
    refused(capsys, "lacks the configs of LlamaForCausalLM: TypeError", tmp_path / "run", tmp_path / "out")
    assert consolidate(tmp_path / "run", tmp_path / "out.safetensors") == 0


def test_an_earlier_releases_checkpoint_gives_its_model_and_refuses_its_adapters(tmp_path, capsys):
    def save_as_before(model):
        save_checkpoint(tmp_path / "run", model)
        fields = manifest.read(tmp_path / "run") | {"config": model.config.to_json_string()}
        del fields["models"]
        (tmp_path / "run" / manifest.NAME).write_text(manifest.to_text(fields))

    save_as_before(model := LLAMA.build())
    assert consolidate(tmp_path / "run", tmp_path / "out") == 0
    assert_same_logits(hf.AutoModelForCausalLM.from_pretrained(tmp_path / "out"), model)
    assert "generates text: generation_config.json" in capsys.readouterr().err
    for config in (peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3), lora()):
        save_as_before(peft.get_peft_model(model, config))
        refused(capsys, "noted none of its adapters", tmp_path / "run", tmp_path / "adapter")
    like_sam = nn.ModuleDict({"prompt_encoder": nn.Linear(2, 2)})
    like_sam.config = model.config
    save_as_before(like_sam)
    assert consolidate(tmp_path / "run", tmp_path / "sam") == 0
    assert_close(load_file(tmp_path / "sam/model-00001-of-00001.safetensors"), like_sam.state_dict())


def test_a_model_with_an_adapter_in_a_part_gives_only_that_adapter(tmp_path, capsys):
    model, run = LLAMA.build(), tmp_path / "run"
    body = copy.deepcopy(model.model)
    model.model = trained(peft.get_peft_model(model.model, lora(task_type=None)))
    save_checkpoint(run, model)
    refused(capsys, "choose a part with --module: model.", run, tmp_path / "out")
    assert consolidate(run, tmp_path / "out", "--module", "model") == 0
    assert_close(peft.PeftModel.from_pretrained(body, tmp_path / "out")(IDS)[0], model.model(IDS)[0])
    with pytest.warns(UserWarning, match="PEFT has wrapped model, so from_pretrained will not"):
        save_pretrained(model, tmp_path / "saved")


def test_layers_that_a_deleted_adapter_leaves_are_refused(tmp_path, capsys):
    model = LLAMA.build()
    model.add_adapter(lora())
    model.delete_adapter("default")
    save_checkpoint(tmp_path / "run", model)
    refused(capsys, "PEFT has wrapped model.layers.0.self_attn.q_proj", tmp_path / "run", tmp_path / "out")


def test_a_bare_tuner_is_a_wrapper_of_its_model(tmp_path, capsys):
    model = trained(peft.LoraModel(published(tmp_path), lora(target_modules=["q_proj"]), "default"))
    save_checkpoint(tmp_path / "run", model)
    assert consolidate(tmp_path / "run", tmp_path / "all") == 0
    assert "pass --module: model." in capsys.readouterr().err
    assert consolidate(tmp_path / "run", tmp_path / "out", "--module", "model") == 0
    assert_same_logits(hf.AutoModelForCausalLM.from_pretrained(tmp_path / "out"), model)


def test_a_lora_whose_scale_was_set_by_hand_is_refused(tmp_path, capsys):
    model = peft.get_peft_model(LLAMA.build(), lora(use_rslora=True, alpha_pattern={"v_proj": 3}))
    save_checkpoint(tmp_path / "run", model)
    assert consolidate(tmp_path / "run", tmp_path / "adapter") == 0
    with peft.helpers.rescale_adapter_scale(model, 0.5):
        save_checkpoint(tmp_path / "run", model)
    for options in ([], ["--merge"]):
        refused(capsys, "had another scale than its config", tmp_path / "run", tmp_path / "out", *options)


def test_a_merge_that_unties_an_encoder_decoder_is_refused(tmp_path, capsys):
    config = lora(target_modules=["lm_head"], task_type=None)
    save_checkpoint(tmp_path / "run", peft.get_peft_model(ARCHITECTURES["t5"].build(), config))
    refused(capsys, "Merging would untie lm_head", tmp_path / "run", tmp_path / "out", "--merge")


def denoiser():
    torch.manual_seed(0)
    blocks = {"down_block_types": ["CrossAttnDownBlock2D"], "up_block_types": ["UpBlock2D"]}
    sizes = {"block_out_channels": [4], "layers_per_block": 1, "norm_num_groups": 2, "attention_head_dim": 2}
    return diffusers.UNet2DConditionModel(4, 3, 3, cross_attention_dim=4, **blocks, **sizes).eval()


def denoised(model):
    return model(
        torch.arange(48.0).view(1, 3, 4, 4).sin(), 1, torch.arange(8.0).view(1, 2, 4)
    ).sample.detach()


def with_lora(model):
    model.add_adapter(peft.LoraConfig(r=2, lora_alpha=7, target_modules=["to_q", "conv1"]))
    return trained(model)


def save_denoisers(folder):
    for name, model in {"model": trained(denoiser()), "lora": with_lora(denoiser())}.items():
        fully_shard(model, policy="auto")
        save_pretrained(model, folder / name / "parts", max_shard_bytes=2000)
        save_pretrained(model, folder / name / "one")
        save_checkpoint(folder / name / "run", model)


def test_diffusers_loads_a_model_and_its_lora(wire, tmp_path):
    wire(save_denoisers, tmp_path)
    for name in ("model", "lora"):
        assert consolidate(tmp_path / name / "run", tmp_path / name / "out") == 0
    assert consolidate(tmp_path / "lora/run", tmp_path / "merged", "--merge") == 0
    assert len(os.listdir(tmp_path / "model/parts")) > 3
    tuned = denoised(with_lora(denoiser()))
    assert_close(
        denoised(diffusers.UNet2DConditionModel.from_pretrained(tmp_path / "merged")),
        tuned,
        atol=1e-4,
        rtol=0,
    )
    for folder in ("parts", "one", "out"):
        loaded = diffusers.UNet2DConditionModel.from_pretrained(tmp_path / "model" / folder)
        assert_close(denoised(loaded), denoised(trained(denoiser())))
        base = denoiser()
        base.load_lora_adapter(
            tmp_path / "lora" / folder, weight_name="pytorch_lora_weights.safetensors", prefix=None
        )
        assert_close(denoised(base), tuned)


def test_a_model_of_diffusers_replaces_an_earlier_releases_export(tmp_path):
    save_file(denoiser().state_dict(), tmp_path / "model.safetensors")
    save_pretrained(model := trained(denoiser()), tmp_path)
    load_pretrained(loaded := denoiser(), tmp_path)
    assert_close(loaded.state_dict(), model.state_dict())


class OnTheHub(nn.Module, PyTorchModelHubMixin):
    def __init__(self, width: int):
        super().__init__()
        self.layer = nn.Linear(width, 3)


@on_wire
def test_another_librarys_model_is_saved_by_its_own_method(tmp_path):
    torch.manual_seed(0)
    model = OnTheHub(width=5)
    want = copy.deepcopy(model.state_dict())
    save_pretrained(fully_shard(model), tmp_path)
    assert json.loads((tmp_path / "config.json").read_text()) == {"width": 5}
    assert_close(OnTheHub.from_pretrained(tmp_path).state_dict(), want)


def test_another_librarys_folder_is_not_guessed(tmp_path, capsys):
    save_checkpoint(tmp_path / "run", OnTheHub(width=5))
    refused(capsys, "OnTheHub has a save_pretrained of its own", tmp_path / "run", tmp_path / "out")


def test_an_adapter_on_fused_experts_is_merged(tmp_path):
    config = lora(
        target_modules=["q_proj"], target_parameters=["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    )
    model = trained(peft.get_peft_model(ARCHITECTURES["mixtral"].build(), config))
    save_checkpoint(tmp_path / "run", model)
    assert consolidate(tmp_path / "run", tmp_path / "merged", "--merge") == 0
    assert_same_logits(hf.AutoModelForCausalLM.from_pretrained(tmp_path / "merged"), model)


def test_an_adapter_replaces_an_older_one_in_a_store(tmp_path):
    model, out = peft.get_peft_model(LLAMA.build(), lora()), f"memory://{tmp_path.name}/adapter"
    for options in ([], ["--force"]):
        save_checkpoint(tmp_path / "run", trained(model))
        assert consolidate(tmp_path / "run", out, *options) == 0
    fsspec.filesystem("memory").get(out, str(tmp_path / "fetched"), recursive=True)
    saved = load_file(tmp_path / "fetched/adapter_model.safetensors")
    assert_close(saved, peft.get_peft_model_state_dict(model, save_embedding_layers=False))
