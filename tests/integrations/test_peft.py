"""PEFT's adapters on a sharded base."""

import copy
import functools
from unittest import mock

import peft
import pytest
import torch
import transformers as hf
from integrations.architectures import ARCHITECTURES, tokens
from safetensors.torch import load_file
from support.ranks import on_ranks

from composable_fsdp import ShardingError, fully_shard
from composable_fsdp._tensor.sharded import ShardedTensor
from composable_fsdp.integrations.peft import iter_full_state, save_adapter
from composable_fsdp.integrations.transformers import from_pretrained, save_pretrained
from composable_fsdp.testing import Twins, whole

LLAMA = ARCHITECTURES["llama"]
CONFIGS = {
    "lora": lambda: peft.LoraConfig(r=3, task_type="CAUSAL_LM", lora_dropout=0.1, modules_to_save=["norm"]),
    "dora": lambda: peft.LoraConfig(r=3, task_type="CAUSAL_LM", use_dora=True),
    "prompt": lambda: peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
}


def work(model, rank):
    model(**LLAMA.batch()).loss.backward()


def train_and_save(method, folder):
    twins = Twins(
        lambda: peft.get_peft_model(LLAMA.build(), CONFIGS[method]()),
        functools.partial(fully_shard, policy="auto"),
    )
    twins.train(work)
    with mock.patch.object(
        ShardedTensor, "full_tensor", autospec=True, side_effect=ShardedTensor.full_tensor
    ) as gathers:
        save_adapter(twins.model, folder / "sharded")
    trainable, _ = twins.model.get_nb_trainable_parameters()
    assert sum(call.args[0].numel() for call in gathers.call_args_list) == trainable
    if twins.rank == 0:
        twins.reference.save_pretrained(folder / "plain")


@pytest.mark.transports("collectives")
@pytest.mark.parametrize("method", CONFIGS)
def test_an_adapter_trains_and_saves_as_in_one_process(ranks, method, tmp_path):
    ranks(train_and_save, method, tmp_path)
    got, want = (tmp_path / kind for kind in ("sharded", "plain"))
    assert sorted(file.name for file in got.iterdir()) == sorted(file.name for file in want.iterdir())
    assert peft.PeftConfig.from_pretrained(got) == peft.PeftConfig.from_pretrained(want)
    torch.testing.assert_close(*(load_file(folder / "adapter_model.safetensors") for folder in (got, want)))


def adapt_after_sharding(folder, wrapped):
    config = peft.LoraConfig(r=3, init_lora_weights=False)

    def adapt(model):
        torch.manual_seed(1)
        return peft.get_peft_model(model, config) if wrapped else (model.add_adapter(config), model)[1]

    loaders = iter(
        [hf.AutoModelForCausalLM.from_pretrained, functools.partial(from_pretrained, hf.AutoModelForCausalLM)]
    )
    twins = Twins(lambda: adapt(next(loaders)(folder / "base")), lambda model: None)
    twins.train(work)
    assert all(isinstance(param, ShardedTensor) for param in twins.model.parameters())
    save_pretrained(twins.model, folder / "adapter")
    loaded = peft.PeftModel.from_pretrained(
        from_pretrained(hf.AutoModelForCausalLM, folder / "base"), folder / "adapter"
    )
    ids = tokens()
    torch.testing.assert_close(loaded(ids).logits, twins.reference(ids).logits)
    assert loaded.generate(ids, max_new_tokens=3).equal(twins.reference.generate(ids, max_new_tokens=3))
    merged, want = loaded.merge_and_unload(), twins.reference(ids).logits
    save_pretrained(merged, folder / "merged")
    torch.testing.assert_close(hf.AutoModelForCausalLM.from_pretrained(folder / "merged")(ids).logits, want)


@pytest.mark.transports("collectives")
@pytest.mark.parametrize("wrapped", [True, False])
def test_adapters_are_added_loaded_and_merged_after_sharding(ranks, tmp_path, wrapped):
    LLAMA.build().save_pretrained(tmp_path / "base")
    ranks(adapt_after_sharding, tmp_path, wrapped)


def gradient_memory():
    model = fully_shard(peft.get_peft_model(LLAMA.build(), peft.LoraConfig(r=2)), policy="auto")
    work(model, 0)
    grads = [param.grad for param in model.parameters() if param.grad is not None]
    storages = {grad.to_local().untyped_storage() for grad in grads}
    assert all(whole(grad).isfinite().all() for grad in grads)
    return (
        sum(grad.numel() for grad in grads),
        sum(s.nbytes() for s in storages),
        model.get_nb_trainable_parameters(),
    )


def test_the_frozen_base_gets_no_gradient_memory(ranks):
    for elements, held, (trainable, total) in ranks(gradient_memory):
        assert elements == trainable < total / 15
        # Half of them in float32, in buffers that may be rounded up to a power of two.
        assert held <= 2 * 4 * trainable


def test_a_model_without_adapters_is_refused(tmp_path):
    with pytest.raises(ShardingError, match="LlamaForCausalLM is not one"):
        save_adapter(LLAMA.build(), tmp_path / "adapter")
    assert not (tmp_path / "adapter").exists()


def save_injected(folder):
    torch.manual_seed(0)
    model = peft.inject_adapter_in_model(peft.LoraConfig(r=2), LLAMA.build())
    want = {key: value.clone() for key, value in model.state_dict().items()}
    with pytest.warns(UserWarning, match="PEFT has wrapped"):
        save_pretrained(fully_shard(model, policy="auto"), folder)
    torch.testing.assert_close(load_file(folder / "model.safetensors"), want, rtol=0, atol=0)


def test_a_model_with_injected_layers_is_saved_whole_as_by_its_own_method(wire, tmp_path):
    wire(save_injected, tmp_path)


MERGED = {
    "lora": {"modules_to_save": ["norm"], "target_modules": ["q_proj", "down_proj", "embed_tokens"]},
    "dora": {"use_dora": True},
    "biases": {"bias": "all", "use_rslora": True, "target_modules": "all-linear"},
}


@pytest.mark.transports("collectives")
@pytest.mark.parametrize("method", MERGED)
@on_ranks
def test_weights_stream_out_merged_and_the_model_stays_as_it_is(method):
    def build():
        config = peft.LoraConfig(r=3, task_type="CAUSAL_LM", **MERGED[method])
        return peft.get_peft_model(LLAMA.build(tie_word_embeddings=False), config)

    twins = Twins(build, functools.partial(fully_shard, policy="auto"))
    start = {key: value.clone() for key, value in iter_full_state(twins.model)}
    for dtype in (None, torch.float64):
        twins.train(work, 1)
        expected = copy.deepcopy(twins.reference).merge_and_unload().to(dtype).state_dict()
        torch.testing.assert_close(
            dict(iter_full_state(twins.model, dtype=dtype)), dict(expected), atol=1e-5, rtol=0
        )
    changed = {key for key in start if not torch.equal(start[key].double(), expected[key])}
    found = dict(iter_full_state(twins.model, trainable_only=True, rank0_only=True))
    assert changed <= set(found) < set(start) if twins.rank == 0 else not found
    with mock.patch("warnings.warn"), twins.model.disable_adapter():  # PEFT warns of the trained biases.
        key = "model.layers.0.self_attn.q_proj.weight"
        assert key in changed and torch.equal(dict(iter_full_state(twins.model))[key], start[key])
    twins.train(work, 1)
    twins.assert_same()


def test_what_cannot_be_merged_is_refused():
    with pytest.raises(ShardingError, match="has none"):
        iter_full_state(LLAMA.build())
    with pytest.raises(ShardingError, match="learned prompt"):
        iter_full_state(peft.get_peft_model(LLAMA.build(), CONFIGS["prompt"]()))
