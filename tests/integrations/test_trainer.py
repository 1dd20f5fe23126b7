"""`ShardedTrainer`, held against the plain `Trainer`."""

import peft
import pytest
import torch
import torch.distributed as dist
import transformers as hf
from integrations.architectures import ARCHITECTURES, tokens
from integrations.engines import TORCHS, accelerate_as_on_gpus, engine
from integrations.launch import as_under_torchrun

from composable_fsdp import CheckpointError, ShardingError, fully_shard
from composable_fsdp.integrations.transformers import ShardedSeq2SeqTrainer, ShardedTrainer, from_pretrained
from composable_fsdp.testing import whole

LLAMA = ARCHITECTURES["llama"]


def dataset(size):
    torch.manual_seed(size)
    return [{"input_ids": ids, "labels": ids} for ids in tokens(size)]


def llama(lora=False):
    torch.manual_seed(0)
    model = LLAMA.build()
    return peft.get_peft_model(model, peft.LoraConfig(r=2, task_type="CAUSAL_LM")) if lora else model


def make(kind, folder, model, *, init=None, **changes):
    as_under_torchrun()
    settings = {
        "use_cpu": True,
        "disable_tqdm": True,
        "max_steps": 4,
        "per_device_train_batch_size": 4 // dist.get_world_size(),
        "gradient_accumulation_steps": 2,
        "learning_rate": 0.02,
        "adam_epsilon": 1e-4,
        "weight_decay": 0.1,
        "max_grad_norm": 0.01,
        "logging_steps": 1,
        "eval_strategy": "steps",
        "eval_steps": 2,
        "save_steps": 2,
    }
    arguments = hf.Seq2SeqTrainingArguments(folder, **settings | changes)
    trainer = kind(model, arguments, train_dataset=dataset(24), eval_dataset=dataset(7), **init or {})
    trainer.remove_callback(hf.PrinterCallback)
    return trainer


def outcome(trainer, resume=None):
    trainer.train(resume and str(resume))
    keys = ("loss", "grad_norm", "learning_rate", "eval_loss")
    log = [{key: float(entry[key]) for key in keys if key in entry} for entry in trainer.state.log_history]
    return {"log": log, "weights": {name: whole(param) for name, param in trainer.model.named_parameters()}}


def assert_close(got, want, tolerance=1e-4):
    torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance / 10)


def train_and_resume(folder, lora):
    want = outcome(make(hf.Trainer, folder / "plain", llama(lora)))
    assert all(entry["grad_norm"] > 0.01 for entry in want["log"] if "grad_norm" in entry)
    trainer = make(ShardedTrainer, folder / "sharded", llama(lora))
    assert_close(outcome(trainer), want)
    assert trainer.model_wrapped is trainer.model and fully_shard.state(trainer.model)
    for source in ("sharded", "plain"):
        dist.barrier()
        resumed = make(ShardedTrainer, folder / "resumed", llama(lora))
        assert_close(outcome(resumed, folder / source / "checkpoint-2"), want)
    return want


@pytest.mark.parametrize("lora", [False, True])
def test_trains_clips_evaluates_saves_and_resumes_as_the_plain_trainer(ranks, tmp_path, lora):
    want = ranks(train_and_resume, tmp_path, lora)[0]
    last = tmp_path / "sharded" / "checkpoint-4"
    saved = (
        peft.PeftModel.from_pretrained(llama(), last) if lora else hf.LlamaForCausalLM.from_pretrained(last)
    )
    assert_close(dict(saved.named_parameters()), want["weights"])


@pytest.mark.soak
def test_resumes_at_another_world_size(wire, tmp_path):
    want = wire(lambda: outcome(make(ShardedTrainer, tmp_path, llama())))[0]
    (got,) = wire(
        lambda: outcome(make(ShardedTrainer, tmp_path / "one", llama()), tmp_path / "checkpoint-2"), world=1
    )
    assert_close(got["weights"], want["weights"])


def compare(folder, changes, tolerance):
    plain = make(hf.Trainer, folder / "plain", llama(), **changes)
    want = outcome(plain)  # before the next trainer is made, which is what seeds the generators
    sharded = make(ShardedTrainer, folder / "sharded", llama(), **changes)
    assert_close(outcome(sharded), want, tolerance)
    assert sharded.state.best_global_step == plain.state.best_global_step
    return sharded.state.best_global_step


def test_loads_the_best_model_at_the_end(wire, tmp_path):
    changes = {"load_best_model_at_end": True, "greater_is_better": False, "save_only_model": True}
    assert wire(compare, tmp_path, changes | {"save_total_limit": 1}, 1e-4) == [2, 2]


def test_autocasts_recomputes_and_draws_noise_as_the_plain_trainer(wire, tmp_path):
    changes = {"bf16": True, "activation_checkpointing": True, "neftune_noise_alpha": 5, "optim": "sgd"}
    wire(compare, tmp_path, changes | {"max_steps": 2}, 1e-2)


def predict(folder):
    def build():
        torch.manual_seed(0)
        return ARCHITECTURES["t5"].build()

    options = {"predict_with_generate": True, "generation_max_length": 5}
    plain = make(hf.Seq2SeqTrainer, folder, build(), **options)
    want = plain.predict(dataset(5)).predictions
    sharded = make(ShardedSeq2SeqTrainer, folder, build(), **options)
    assert want[:, 1:5].any()
    assert sharded.predict(dataset(5)).predictions.tolist() == want.tolist()


def test_evaluates_with_generate(wire, tmp_path):
    wire(predict, tmp_path)


def start_from_meta(folder):
    def model_init():
        with torch.device("meta"):
            return LLAMA.build()

    init = {"model_init": model_init, "sharding": {"policy": "auto"}}
    trainer = make(ShardedTrainer, folder, None, init=init, save_strategy="no")
    assert fully_shard.state(trainer.accelerator.prepare_model(llama(), evaluation_mode=True))
    assert outcome(trainer)["log"][0]["loss"] == pytest.approx(torch.tensor(37.0).log().item(), rel=0.02)
    assert trainer.model.model.rotary_emb.inv_freq.equal(llama().model.rotary_emb.inv_freq)


def test_a_model_init_may_build_on_the_meta_device(wire, tmp_path):
    wire(start_from_meta, tmp_path)


def refusals(folder):
    with pytest.raises(ShardingError, match="Leave fsdp unset"):
        make(ShardedTrainer, folder, llama(), fsdp=True)
    with pytest.raises(ShardingError, match="no keyword 'polcy'"):
        make(ShardedTrainer, folder, llama(), init={"sharding": {"polcy": "auto"}})
    with pytest.raises(ShardingError, match="already sharded"):
        make(ShardedTrainer, folder, fully_shard(llama()), init={"sharding": {"prefetch": 1}})
    with pytest.raises(ShardingError, match="world size 1, but the trainer's is 2"):
        make(ShardedTrainer, folder, fully_shard(llama(), process_group=dist.new_subgroups(1)[0]))


def test_settings_that_would_be_ignored_are_refused(wire, tmp_path):
    wire(refusals, tmp_path)


def adapt_a_sharded_model(folder):
    def adapted(load):
        model = load(hf.LlamaForCausalLM, folder / "base")
        torch.manual_seed(0 if load is not from_pretrained else dist.get_rank())
        return peft.get_peft_model(model, peft.LoraConfig(r=2, task_type="CAUSAL_LM"))

    want = outcome(make(hf.Trainer, folder / "plain", adapted(lambda kind, path: kind.from_pretrained(path))))
    assert_close(outcome(make(ShardedTrainer, folder / "sharded", adapted(from_pretrained))), want)
    resumed = make(ShardedTrainer, folder / "resumed", adapted(from_pretrained))
    assert_close(outcome(resumed, folder / "sharded" / "checkpoint-2"), want)


def test_adapters_on_a_model_that_was_loaded_sharded_are_clipped_from_the_first_step(wire, tmp_path):
    llama().save_pretrained(tmp_path / "base")
    wire(adapt_a_sharded_model, tmp_path)


def save_in_a_format_of_its_own(folder):
    class Own(ShardedTrainer):
        def _save(self, output_dir=None, state_dict=None):
            self.model.save_pretrained(f"{output_dir}/own")

    want = outcome(make(Own, folder, llama()))
    saved = hf.LlamaForCausalLM.from_pretrained(folder / "checkpoint-4" / "own")
    assert_close(dict(saved.named_parameters()), want["weights"])
    best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    plain = outcome(make(hf.Trainer, folder / "plain", llama(), **best))
    assert_close(outcome(make(Own, folder / "best", llama(), **best)), plain)
    with pytest.raises(ShardingError, match=r"integrations\.transformers\.save_pretrained on all ranks"):
        fully_shard(llama()).save_pretrained(folder / "refused")


def test_a_subclass_saves_the_whole_model_in_its_own_way(wire, tmp_path):
    wire(save_in_a_format_of_its_own, tmp_path)


def reuse_a_folder(folder):
    short = {"max_steps": 2, "save_steps": 1, "eval_strategy": "no"}
    make(hf.Trainer, folder, llama(lora=True), **short).train()
    with pytest.warns(UserWarning, match="holds an earlier run's adapter"):
        want = outcome(make(ShardedTrainer, folder, llama(), **short))
    resumed = make(ShardedTrainer, folder / "resumed", llama(), **short)
    assert_close(outcome(resumed, folder / "checkpoint-1"), want)


def test_an_earlier_runs_files_in_a_checkpoint_stop_no_save_and_are_not_resumed(wire, tmp_path):
    wire(reuse_a_folder, tmp_path, world=1)


def resume_from_fsdp(folder, lora, files):
    with engine(TORCHS), accelerate_as_on_gpus():
        config = {"version": 2, "state_dict_type": files}
        want = outcome(make(hf.Trainer, folder / "fsdp", llama(lora), fsdp=True, fsdp_config=config))
    dist.barrier()
    resumed = make(ShardedTrainer, folder / "resumed", llama(lora))
    assert_close(outcome(resumed, folder / "fsdp/checkpoint-2"), want)
    assert {int(state["step"]) for state in resumed.optimizer.state.values()} == {4}


@pytest.mark.parametrize(
    ("lora", "files"),
    [
        (False, "SHARDED_STATE_DICT"),
        (True, "FULL_STATE_DICT"),
        pytest.param(False, "FULL_STATE_DICT", marks=pytest.mark.soak),
        pytest.param(True, "SHARDED_STATE_DICT", marks=pytest.mark.soak),
    ],
)
def test_resumes_a_trainer_with_fsdp_and_its_optimizer(wire, tmp_path, lora, files):
    wire(resume_from_fsdp, tmp_path, lora, files)


def resume_without_the_optimizer(folder, advice):
    with pytest.raises(CheckpointError, match=advice):
        make(ShardedTrainer, folder / "resumed", llama()).train(str(folder))


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("global_step2", "ds_to_universal"),
        ("optimizer_0_rank0.bin", "one file for each rank"),
        ("rank0-of-8-optimizer.pt", "torch_xla's FSDP"),
    ],
)
def test_an_optimizer_that_it_cannot_read_is_not_left_behind(wire, tmp_path, name, advice):
    llama().save_pretrained(tmp_path)
    hf.TrainerState(global_step=2, train_batch_size=2).save_to_json(tmp_path / "trainer_state.json")
    (tmp_path / name).touch()
    wire(resume_without_the_optimizer, tmp_path, "has no scheduler.pt")
    (tmp_path / "scheduler.pt").touch()
    wire(resume_without_the_optimizer, tmp_path, f"can't be resumed as it is.*{advice}")
