"""From a Hugging Face folder into shards and back, held against transformers' own loading."""

import json
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers as hf
from integrations.architectures import ARCHITECTURES
from safetensors.torch import load_file, save_file
from torch.utils._python_dispatch import TorchDispatchMode

from composable_fsdp import CheckpointError, ShardingError, fully_shard, load_pretrained
from composable_fsdp.integrations.transformers import from_config, from_pretrained, save_pretrained
from composable_fsdp.testing import whole

LLAMA = ARCHITECTURES["llama"]


def tensors_of(model):
    return {name: whole(t) for name, t in (*model.state_dict(keep_vars=True).items(), *model.named_buffers())}


def assert_equal(model, reference):
    torch.testing.assert_close(tensors_of(model), tensors_of(reference), rtol=0, atol=0)


def tensors_in(folder):
    return {key: value for file in folder.glob("*.safetensors") for key, value in load_file(file).items()}


def round_trip(name, source, target):
    kind, batch = getattr(hf, ARCHITECTURES[name].model), ARCHITECTURES[name].batch()
    model, reference = from_pretrained(kind, source), kind.from_pretrained(source)
    assert_equal(model, reference)
    torch.testing.assert_close(model(**batch).logits, reference(**batch).logits)
    save_pretrained(model, target, max_shard_bytes=4000)
    assert_equal(model, kind.from_pretrained(target))


@pytest.mark.transports("collectives")
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_loads_and_saves_as_transformers_does(ranks, name, tmp_path):
    ARCHITECTURES[name].build().save_pretrained(tmp_path / "in", max_shard_size=8000)
    ranks(round_trip, name, tmp_path / "in", tmp_path / "out")
    torch.testing.assert_close(tensors_in(tmp_path / "out"), tensors_in(tmp_path / "in"), rtol=0, atol=0)


def load_by_hand(folder):
    with torch.device("meta"):
        model = hf.AutoModelForCausalLM.from_config(hf.AutoConfig.from_pretrained(folder))
    fully_shard(model, policy="auto", param_init_fn=model._init_weights)
    load_pretrained(model, folder)
    model(**LLAMA.batch())
    assert_equal(model, hf.AutoModelForCausalLM.from_pretrained(folder))


def test_the_core_functions_suffice_for_llama(ranks, tmp_path):
    LLAMA.build().save_pretrained(tmp_path)
    ranks(load_by_hand, tmp_path)


class PeakOfNewTensors(TorchDispatchMode):
    """The most elements that were alive at once in tensors made under this mode."""

    def __init__(self):
        super().__init__()
        self.peak, self._alive = 0, {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if type(result) is torch.Tensor and not result.is_meta:
            storage = torch.multiprocessing.reductions.StorageWeakRef(result.untyped_storage())
            self._alive[storage] = result.untyped_storage().nbytes() // result.element_size()
            self._alive = {key: size for key, size in self._alive.items() if not key.expired()}
            self.peak = max(self.peak, sum(self._alive.values()))
        return result


def peak_share(source, target):
    with PeakOfNewTensors() as mode:
        model = from_pretrained(hf.AutoModelForCausalLM, source)
        save_pretrained(model, target, max_shard_bytes=1)
    return mode.peak / model.num_parameters()


def test_no_rank_holds_the_whole_model(wire, tmp_path):
    ARCHITECTURES["mixtral"].build(num_hidden_layers=12, intermediate_size=96).save_pretrained(
        tmp_path / "in"
    )
    assert all(0.5 <= share < 0.8 for share in wire(peak_share, tmp_path / "in", tmp_path / "out"))


def spreads(name):
    architecture = ARCHITECTURES[name]
    reference = architecture.build(**{"gpt2": {"n_embd": 64}, "t5": {"d_model": 64, "d_ff": 64}}[name])
    torch.manual_seed(0)
    model = from_config(type(reference), reference.config)
    got, want = (
        {key: t.square().mean().sqrt() for key, t in tensors_of(m).items()} for m in (model, reference)
    )
    torch.testing.assert_close(got, want, rtol=0.35, atol=0)


@pytest.mark.parametrize("name", ["gpt2", "t5"])
def test_a_new_model_is_initialised_as_transformers_does(wire, name):
    wire(spreads, name)


def add_a_head(folder):
    kind = hf.AutoModelForSequenceClassification
    with pytest.raises(CheckpointError, match=r"Missing keys: score\.weight.*strict=False"):
        from_pretrained(kind, folder)
    config = hf.AutoConfig.from_pretrained(folder, num_labels=5)
    model = from_pretrained(kind, folder, config=config, strict=False, dtype=torch.bfloat16)
    assert_equal(model.model, kind.from_pretrained(folder, dtype=torch.bfloat16).model)
    assert model.score.weight.shape == (5, 16) and 0.01 < whole(model.score.weight).std() < 0.04


def test_a_new_head_is_initialised_and_the_rest_loaded(wire, tmp_path):
    LLAMA.build().model.save_pretrained(tmp_path)
    wire(add_a_head, tmp_path)


def is_tied(folder):
    model = from_pretrained(hf.AutoModelForCausalLM, folder)
    assert_equal(model, hf.AutoModelForCausalLM.from_pretrained(folder))
    return model.lm_head.weight is model.model.embed_tokens.weight


@pytest.mark.parametrize("factor", [1, 2])
def test_weights_stay_tied_only_if_the_files_agree(wire, tmp_path, factor):
    LLAMA.build(tie_word_embeddings=True).save_pretrained(tmp_path)
    state = {key: value.clone() for key, value in tensors_in(tmp_path).items()}
    state["lm_head.weight"] = state["model.embed_tokens.weight"] * factor
    save_file(state, tmp_path / "model.safetensors", metadata={"format": "pt"})
    assert wire(is_tied, tmp_path) == [factor == 1] * 2


def save_again(folder):
    model = fully_shard(LLAMA.build(), policy="auto")
    save_pretrained(model, folder)
    before = {file.name: file.read_bytes() for file in folder.iterdir()}
    full = mock.Mock(side_effect=[None, OSError("No space left on device")])
    with (
        mock.patch("composable_fsdp.integrations.transformers._saving.save_file", full),
        pytest.raises(CheckpointError, match="rank 0: OSError: No space"),
    ):
        save_pretrained(model, folder, max_shard_bytes=1)
    dist.barrier()
    assert {file.name: file.read_bytes() for file in folder.iterdir()} == before
    save_pretrained(model, folder, max_shard_bytes=1)
    files = set(json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"].values())
    assert len(files) == 3 and {name for name in os.listdir(folder) if name.endswith("tensors")} == files


def test_a_save_replaces_the_last_unless_it_fails(wire, tmp_path):
    wire(save_again, tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"name_or_path": "/no/such/folder"}, "is not a folder"),
        ({"name_or_path": "nobody/nothing"}, "could not be had from the Hub"),
        ({"name_or_path": ""}, "name_or_path must be"),
        ({"model_class": "llama"}, "model_class must be"),
        ({"dtype": "bf16"}, "dtype must be"),
        ({"polcy": "auto"}, "no keyword 'polcy'"),
        ({"config": hf.LlamaConfig(**LLAMA.config | {"vocab_size": 5})}, r"has shape \(37, 16\)"),
    ],
)
def test_bad_arguments_are_named(wire, tmp_path, change, message):
    LLAMA.build().save_pretrained(tmp_path)

    def load():
        with pytest.raises(ShardingError, match=message):
            from_pretrained(**{"model_class": hf.AutoModelForCausalLM, "name_or_path": tmp_path} | change)

    wire(load)


def test_nobody_is_asked_whether_to_run_the_code_that_a_config_names():
    config = hf.LlamaConfig(**LLAMA.config, auto_map={"AutoModelForMaskedLM": "custom.Model"})
    with mock.patch("builtins.input", return_value="n") as question, pytest.raises(ValueError):
        from_config(hf.AutoModelForMaskedLM, config)
    question.assert_not_called()


def change_the_labels(folder):
    kind = hf.BertForSequenceClassification
    config = hf.AutoConfig.from_pretrained(folder, num_labels=5)
    with pytest.raises(CheckpointError, match=r"classifier\.weight has shape \(3, 16\)"):
        from_pretrained(kind, folder, config=config)
    model = from_pretrained(kind, folder, config=config, strict=False)
    assert_equal(model.bert, kind.from_pretrained(folder).bert)
    head = whole(model.classifier.weight)
    assert head.shape == (5, 16) and 0.01 < head.std() < 0.04 and not whole(model.classifier.bias).any()
    config.vocab_size += 1
    with pytest.raises(CheckpointError, match=r"word_embeddings\.weight has shape"):
        from_pretrained(kind, folder, config=config, strict=False)


def test_a_head_of_another_size_starts_anew_and_the_base_must_fit(wire, tmp_path):
    config = hf.BertConfig(**ARCHITECTURES["bert"].config, num_labels=3)
    hf.BertForSequenceClassification(config).save_pretrained(tmp_path)
    wire(change_the_labels, tmp_path)


def test_a_folder_with_pickled_weights_loads_and_keeps_its_ties(wire, tmp_path):
    model = LLAMA.build(tie_word_embeddings=True)
    model.config.save_pretrained(tmp_path)
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    assert wire(is_tied, tmp_path) == [True, True]
