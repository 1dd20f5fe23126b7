"""accelerate, `Trainer` and TRL, unchanged, on FSDP2 and after `fsdp2.install()`."""

import functools

import accelerate
import datasets
import pytest
import safetensors.torch
import tokenizers
import torch
import torch.distributed as dist
import transformers as hf
import trl
from integrations.architectures import ARCHITECTURES, VOCABULARY, tokens
from integrations.engines import OURS, accelerate_as_on_gpus, assert_same_runs, engine, weights_of
from support.ranks import on_ranks


def llama(**changes):
    torch.manual_seed(0)
    return ARCHITECTURES["llama"].build(**changes)


def loop(plugin, name, folder, resume):
    with accelerate_as_on_gpus():
        plugin = accelerate.FullyShardedDataParallelPlugin(
            fsdp_version=2, auto_wrap_policy="transformer_based_wrap", **plugin
        )
        accelerator = accelerate.Accelerator(cpu=True, fsdp_plugin=plugin, gradient_accumulation_steps=2)
        model = llama(tie_word_embeddings=True)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.02, eps=1e-4)
        (model, optimizer), log = accelerator.prepare(model, optimizer), []
        if resume:
            accelerator.load_state(resume)
        for step in range(4 if resume else 0, 8):
            torch.manual_seed(10 * step + dist.get_rank())
            with accelerator.accumulate(model):
                accelerator.backward(model(ids := tokens(), labels=ids).loss)
                if accelerator.sync_gradients:
                    log.append(accelerator.clip_grad_norm_(model.parameters(), 0.1).item())
                optimizer.step()
                optimizer.zero_grad()
            if step == 3:
                accelerator.save_state(folder)
        accelerator.save_model(model, folder / "final")
        dist.barrier()
        weights, saved = (
            weights_of(model, name),
            safetensors.torch.load_file(folder / "final/model.safetensors"),
        )
        torch.testing.assert_close(
            {key: saved[key.replace("._checkpoint_wrapped_module", "")] for key in weights}, weights
        )
        return log, weights


PLUGINS = {
    "sharded files": {"state_dict_type": "SHARDED_STATE_DICT", "activation_checkpointing": True},
    "whole files": {"state_dict_type": "FULL_STATE_DICT", "cpu_ram_efficient_loading": True},
}


@pytest.mark.transports("collectives")
@pytest.mark.parametrize("plugin", PLUGINS)
@on_ranks
def test_a_loop_with_accelerates_fsdp2_plugin(plugin, tmp_path):
    assert_same_runs(functools.partial(loop, PLUGINS[plugin]), tmp_path)


@pytest.mark.transports("collectives")
@pytest.mark.parametrize("tied", [True, False])
@on_ranks
def test_transformers_own_sharded_loading_trains_as_one_process(tied, tmp_path):
    plain = llama(tie_word_embeddings=tied)
    plain.save_pretrained(tmp_path)
    dist.barrier()
    with engine(OURS):
        config = hf.distributed.DistributedConfig(fsdp_size=2)
        model = hf.AutoModelForCausalLM.from_pretrained(tmp_path, distributed_config=config)
    for each in (plain, model):
        optimizer = torch.optim.SGD(each.parameters(), lr=0.5)
        for step in range(2):
            torch.manual_seed(step)
            ids = torch.stack([tokens(), tokens()])
            ids = ids.flatten(0, 1) if each is plain else ids[dist.get_rank()]
            each(ids, labels=ids).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(weights_of(model, OURS), dict(plain.named_parameters()))


def tokenizer():
    words = {
        word: number for number, word in enumerate(["pad", "bos", "eos", *map(str, range(3, VOCABULARY))])
    }
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "pad"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="pad", bos_token="bos", eos_token="eos"
    )


def texts(*columns):
    torch.manual_seed(1)
    rows = {column: [" " + " ".join(map(str, ids.tolist())) for ids in tokens(16, 4)] for column in columns}
    return datasets.Dataset.from_dict(rows)


def plain(settings):
    torch.manual_seed(1)
    rows = [{"input_ids": ids, "labels": ids} for ids in tokens(32)]
    arguments = hf.TrainingArguments(
        **settings, gradient_accumulation_steps=2, eval_strategy="steps", eval_steps=2
    )
    return hf.Trainer(llama(), arguments, train_dataset=rows, eval_dataset=rows[:4])


def sft(settings):
    return trl.SFTTrainer(
        llama(), trl.SFTConfig(**settings), train_dataset=texts("text"), processing_class=tokenizer()
    )


def dpo(settings):
    rows = texts("prompt", "chosen", "rejected")
    return trl.DPOTrainer(
        llama(), llama(), trl.DPOConfig(**settings), train_dataset=rows, processing_class=tokenizer()
    )


def grpo(settings):
    def long_words(completions, **_):
        return [float(len(completion)) for completion in completions]

    arguments = trl.GRPOConfig(**settings, num_generations=2, max_completion_length=4)
    return trl.GRPOTrainer(
        llama(), long_words, arguments, train_dataset=texts("prompt"), processing_class=tokenizer()
    )


def train(make, name, folder, resume):
    settings = {
        "output_dir": str(folder),
        "use_cpu": True,
        "bf16": False,
        "fsdp": True,
        "fsdp_config": {"version": 2, "reshard_after_forward": True},
        "disable_tqdm": True,
        "max_steps": 4,
        "per_device_train_batch_size": 2,
        "learning_rate": 0.02,
        "adam_epsilon": 1e-4,
        "max_grad_norm": 0.1,
        "logging_steps": 1,
        "save_steps": 2,
    }
    with accelerate_as_on_gpus():
        trainer = make(settings)
        trainer.remove_callback(hf.PrinterCallback)
        trainer.train(resume and str(resume / "checkpoint-2"))
        if make is dpo:
            weights_of(trainer.ref_model, name)
        keys = "loss", "grad_norm", "eval_loss"
        log = [float(entry[key]) for entry in trainer.state.log_history for key in keys if key in entry]
        assert any(entry.get("grad_norm") for entry in trainer.state.log_history)
        return log, weights_of(trainer.model, name)


@pytest.mark.transports("collectives")
@pytest.mark.parametrize("make", [plain, sft, dpo, grpo])
@on_ranks
def test_a_trainer_with_an_fsdp_configuration(make, tmp_path):
    assert_same_runs(functools.partial(train, make), tmp_path)
