"""TRL's trainers on `ShardedTrainer`, held against the plain ones."""

import warnings

import datasets
import peft
import pytest
import tokenizers
import torch
import torch.distributed as dist
import transformers as hf
from integrations.architectures import ARCHITECTURES, VOCABULARY
from integrations.launch import as_under_torchrun
from support.ranks import on_wire

from composable_fsdp import MixedPrecision, ShardingError, fully_shard
from composable_fsdp.integrations.transformers import ShardedTrainer, from_pretrained
from composable_fsdp.testing import whole

pytestmark = pytest.mark.transports("collectives")
COLUMNS = {"SFT": ["text"], "DPO": ["prompt", "chosen", "rejected"], "GRPO": ["prompt"]}


def tokenizer():
    words = ["pad", "bos", "eos", *map(str, range(3, VOCABULARY))]
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(words)}, "pad"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return hf.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="pad", eos_token="eos")


def reward(completion_ids, **_):
    return [float(sum(ids) % 5) for ids in completion_ids]


def make(method, folder, model, *, sharded, init=None, **changes):
    import trl

    as_under_torchrun()
    warnings.filterwarnings("ignore", module=r"trl\.|datasets\.")
    datasets.disable_progress_bars()
    rows = {
        name: [f" {3 + i} {5 + i + k} {20 + k}" for i in range(16)] for k, name in enumerate(COLUMNS[method])
    }
    if dist.get_rank() == 0 and not (folder / "data").exists():
        datasets.Dataset.from_dict(rows).save_to_disk(folder / "data")
    dist.barrier()
    settings = {"use_cpu": True, "bf16": False, "disable_tqdm": True, "logging_steps": 1, "report_to": []}
    settings |= {"max_steps": 3, "save_steps": 2, "per_device_train_batch_size": 2}
    settings |= {"learning_rate": 0.01, "adam_epsilon": 1e-4}
    arguments = getattr(trl, f"{method}Config")(str(folder / f"run-{sharded}"), **settings | changes)
    kind = getattr(trl, f"{method}Trainer")
    kind = type("Sharded", (ShardedTrainer, kind), {}) if sharded else kind
    init = {"reward_funcs": reward, **(init or {})} if method == "GRPO" else init or {}
    torch.manual_seed(0)
    data = datasets.load_from_disk(folder / "data")
    trainer = kind(model=model, args=arguments, train_dataset=data, processing_class=tokenizer(), **init)
    trainer.remove_callback(hf.PrinterCallback)
    return trainer


def outcome(trainer, resume=None):
    trainer.train(resume and str(resume))
    losses = [float(entry["loss"]) for entry in trainer.state.log_history if "loss" in entry]
    return losses, {name: whole(param) for name, param in trainer.model.named_parameters()}


def assert_close(got, want):
    torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-4)


def publish(folder):
    torch.manual_seed(0)
    if dist.get_rank() == 0:
        ARCHITECTURES["llama"].build(initializer_range=0.2).save_pretrained(folder / "base")
    dist.barrier()
    return str(folder / "base")


def is_sharded(model):
    return all(fully_shard.state(block) for block in model.model.layers)


@on_wire
def test_sft_trains_saves_and_resumes_an_adapter(tmp_path):
    base, lora = publish(tmp_path), lambda: {"peft_config": peft.LoraConfig(r=2)}

    def ours():
        return make(
            "SFT", tmp_path, from_pretrained(hf.AutoModelForCausalLM, base), sharded=True, init=lora()
        )

    want = outcome(make("SFT", tmp_path, base, sharded=False, init=lora()))
    assert_close(outcome(ours()), want)
    assert_close(outcome(ours(), tmp_path / "run-True/checkpoint-2"), want)


@on_wire
def test_dpo_shards_its_reference_model_and_keeps_it_in_step(tmp_path):
    base, changes = publish(tmp_path), {"sync_ref_model": True, "ref_model_sync_steps": 1}
    want = outcome(make("DPO", tmp_path, base, sharded=False, **changes))
    trainer = make("DPO", tmp_path, from_pretrained(hf.AutoModelForCausalLM, base), sharded=True, **changes)
    assert is_sharded(trainer.ref_model)
    assert_close(outcome(trainer), want)


@on_wire
def test_the_reference_model_computes_in_the_trained_ones_precision(tmp_path):
    init = {"sharding": {"mixed_precision": MixedPrecision(param_dtype=torch.bfloat16)}}
    trainer = make("DPO", tmp_path, publish(tmp_path), sharded=True, init=init)
    ids = torch.arange(3, 9)[None]
    assert trainer.model(ids).logits.equal(trainer.ref_model(ids).logits)


@on_wire
def test_dpo_precomputes_log_probabilities_of_the_weights_that_it_has(tmp_path):
    def references(model, sharded=True):
        trainer = make("DPO", tmp_path, model, sharded=sharded, precompute_ref_log_probs=True)
        return trainer, list(trainer.train_dataset["ref_chosen_logps"])

    base = publish(tmp_path)
    trainer, first = references(from_pretrained(hf.AutoModelForCausalLM, base))
    got = outcome(trainer)
    assert references(trainer.model)[1] != first
    for cache in (tmp_path / "data").glob("cache-*") if dist.get_rank() == 0 else ():
        cache.unlink()
    assert_close(references(base)[1], first)
    for cache in (tmp_path / "data").glob("cache-*") if dist.get_rank() == 0 else ():
        cache.unlink()
    assert_close(got, outcome(references(base, sharded=False)[0]))


@on_wire
def test_grpo_generates_and_trains_and_resumes_its_own_state(tmp_path):
    base = publish(tmp_path)
    changes = {"beta": 0.1, "num_generations": 2, "max_completion_length": 4, "use_adaptive_entropy": True}
    changes |= {"entropy_coef": 0.1, "entropy_target": 9.0, "generation_kwargs": {"min_new_tokens": 4}}
    plain = make("GRPO", tmp_path, base, sharded=False, **changes)
    want = outcome(plain)
    trainer = make("GRPO", tmp_path, from_pretrained(hf.AutoModelForCausalLM, base), sharded=True, **changes)
    assert is_sharded(trainer.ref_model)
    assert_close(outcome(trainer), want)
    resumed = make("GRPO", tmp_path, base, sharded=True, **changes)
    outcome(resumed, tmp_path / "run-True/checkpoint-2")
    assert resumed.entropy_coef == plain.entropy_coef != 0.1


@on_wire
def test_a_trainer_that_could_not_save_refuses_before_its_first_step(tmp_path):
    base = publish(tmp_path)
    for init in ({}, {"peft_config": peft.LoraConfig(r=2)}):
        trainer = make(
            "SFT", tmp_path, from_pretrained(hf.AutoModelForCausalLM, base), sharded=False, init=init
        )
        with pytest.raises(ShardingError, match=r"class T\(ShardedTrainer, SFTTrainer\)"):
            trainer.train()
        assert trainer.state.global_step == 0
    with pytest.raises(ShardingError, match="can't have use_vllm"):
        make("GRPO", tmp_path, base, sharded=True, use_vllm=True, num_generations=2)


@pytest.mark.soak
@on_wire
def test_grpo_shards_a_reward_model_and_lets_the_ranks_end_at_different_tokens(tmp_path):
    def first_loss(sharded):
        torch.manual_seed(1)
        judge = hf.LlamaForSequenceClassification(hf.AutoConfig.from_pretrained(base, num_labels=1)).eval()
        init = {"reward_funcs": judge, "reward_processing_classes": tokenizer()}
        changes = {"num_generations": 2, "max_completion_length": 30, "max_steps": 1}
        trainer = make("GRPO", tmp_path, base, sharded=sharded, init=init, **changes)
        assert is_sharded(judge) == sharded
        loss, log = outcome(trainer)[0], trainer.state.log_history[0]
        assert log["completions/min_length"] < log["completions/max_length"]
        return loss, log["reward"]

    base = publish(tmp_path)
    assert_close(first_loss(True), first_loss(False))
