"""`load_pretrained` reads what the safetensors library and transformers write."""

import json
import os
from unittest import mock

import pytest
import torch
from safetensors.torch import save_file
from support.models import Block, Stack
from torch.testing import assert_close

from composable_fsdp import CheckpointError, full_state_dict, fully_shard, load_pretrained, save_checkpoint


def on_meta(make, **options):
    with torch.device("meta"):
        model = make()
    return fully_shard(model, **options)


@pytest.mark.parametrize("flatten", [False, True])
def test_each_rank_reads_only_its_part(ranks, tmp_path, flatten):
    state = {key: value.bfloat16() for key, value in Stack(2).state_dict().items()}
    save_file(state, file := tmp_path / "weights.safetensors")
    header = file.stat().st_size - sum(value.nbytes for value in state.values())

    def run():
        model = on_meta(lambda: Stack(2), policy={Block}, flatten_parameters=flatten)
        with mock.patch.object(os, "preadv", wraps=os.preadv) as reads:
            load_pretrained(model, tmp_path)
        read = sum(len(call.args[1][0]) for call in reads.call_args_list)
        assert read - header == 2 * sum(param.to_local().numel() for param in model.parameters())
        return full_state_dict(model)

    assert_close(ranks(run, world=3)[0], {key: value.float() for key, value in state.items()}, rtol=0, atol=0)


def test_names_can_be_mapped_and_dropped(tmp_path):
    state, path = Stack(0).state_dict(), tmp_path / "weights.safetensors"
    save_file({f"old.{key}": value for key, value in state.items()} | {"junk": torch.ones(1)}, path)
    model = on_meta(lambda: Stack(0))
    with pytest.raises(CheckpointError, match=r"Missing keys: stem\.weight.*Unexpected keys: .*rename"):
        load_pretrained(model, path)
    with pytest.raises(CheckpointError, match=r"Both .* into head\.bias"):
        load_pretrained(model, path, rename=lambda name: "head.bias")
    result = load_pretrained(model, path, strict=False, rename={"old.head.bias": "head.bias", "junk": None})
    assert (len(result.missing_keys), len(result.unexpected_keys)) == (3, 3)
    load_pretrained(model, path, rename=lambda name: name.partition("old.")[2] or None)
    assert_close(full_state_dict(model), state)


def test_bad_files_are_refused_by_name(tmp_path):
    model = fully_shard(Stack(0))
    before = full_state_dict(model)
    save_file(Stack(0).state_dict(), tmp_path / "good.safetensors")
    save_checkpoint(tmp_path / "ours", model)
    good = (tmp_path / "good.safetensors").read_bytes()

    def index(file):
        return json.dumps({"weight_map": {"absent": file}}).encode()

    for number, (name, content, message) in enumerate(
        [
            ("model.safetensors", good[:-4], "model.safetensors is truncated"),
            ("model.safetensors", b"", "not a safetensors file"),
            ("model.safetensors", good.replace(b"[6,6]", b"[6,7]"), "corrupt"),
            ("model.safetensors", b"version https://git-lfs.github.com/spec/v1", "Git LFS"),
            ("weights.h5", b"", "has no safetensors file"),
            ("model.safetensors.index.json", index("../good.safetensors"), "outside its folder"),
            ("model.safetensors.index.json", index("lost.safetensors"), "lost.safetensors is missing"),
            ("model.safetensors.index.json", b"[]", "not an index"),
        ]
    ):
        (folder := tmp_path / str(number)).mkdir()
        (folder / name).write_bytes(content)
        with pytest.raises(CheckpointError, match=message):
            load_pretrained(model, folder)
    for name, message in (("ours", "load_checkpoint"), ("org/model", "no hub is asked")):
        with pytest.raises(CheckpointError, match=message):
            load_pretrained(model, tmp_path / name)
    assert_close(full_state_dict(model), before)


@pytest.mark.transports("collectives")
@pytest.mark.slow
def test_a_hugging_face_model_on_meta_gets_its_ties_and_rotary_buffers(wire, tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 20, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=33, tie_word_embeddings=True, **sizes)
    source, tokens = transformers.LlamaForCausalLM(config).eval(), torch.arange(12).view(2, 6)
    source.save_pretrained(tmp_path / "indexed", max_shard_size="4KB")
    source.model.save_pretrained(tmp_path / "bare")

    def run(name):
        from transformers import LlamaForCausalLM

        model = on_meta(lambda: LlamaForCausalLM(config).eval(), policy="auto")
        assert load_pretrained(model, tmp_path / name).missing_keys == []
        with torch.no_grad():
            return model(tokens).logits, model.model.rotary_emb.inv_freq

    expected = source(tokens).logits, source.model.rotary_emb.inv_freq
    assert_close(wire(run, "indexed")[1], expected)
    assert_close(run("bare"), expected)


@pytest.mark.parametrize("zipped", [True, False])
def test_weights_from_torch_save_load_into_shards(wire, tmp_path, zipped):
    state = {key: value.bfloat16() for key, value in Stack(2).state_dict().items()}
    state["stem.weight"] = state["stem.weight"].t().contiguous().t()
    places = {key: f"pytorch_model-0000{1 + number % 2}-of-00002.bin" for number, key in enumerate(state)}
    for file in set(places.values()):
        part = {key: state[key] for key in state if places[key] == file}
        torch.save(part, tmp_path / file, _use_new_zipfile_serialization=zipped)
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": places}))

    def run():
        model = on_meta(lambda: Stack(2), policy={Block})
        load_pretrained(model, tmp_path)
        return full_state_dict(model)

    assert_close(wire(run)[0], {key: value.float() for key, value in state.items()}, rtol=0, atol=0)


class Marks:
    """Unpickling it makes a folder."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_a_pickle_that_is_not_plain_weights_is_refused_and_not_run(tmp_path):
    model, file = fully_shard(Stack(0)), tmp_path / "pytorch_model.bin"
    state = Stack(0).state_dict()
    for content, message in [
        ({**state, "hook": Marks(tmp_path / "ran")}, "could run code"),
        ({"model": state, "epoch": 3}, "model is a OrderedDict"),
        (torch.ones(2), "not a state dict"),
        (Stack(0).to("meta").state_dict(), "was saved from the meta device"),
    ]:
        torch.save(content, file)
        with pytest.raises(CheckpointError, match=message):
            load_pretrained(model, tmp_path)
    torch.save(state, file)
    file.write_bytes(file.read_bytes()[:-40])
    with pytest.raises(CheckpointError, match="truncated or corrupt"):
        load_pretrained(model, file)
    assert not (tmp_path / "ran").exists()
