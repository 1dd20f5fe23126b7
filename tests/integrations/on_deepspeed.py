"""Trains with real DeepSpeed, saves halfway, and runs its converter. It is started with torchrun.

DeepSpeed changes how other libraries behave by being importable, so only this program has it on its path.
"""

import runpy
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

STAGES, SAVED_AT, STEPS = (2, 3), 3, 6


def build(seed):
    """With a frozen weight, a tied one, buffers, and sizes that the ranks don't divide."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 5), nn.Linear(5, 5), nn.Linear(5, 1))
    model[0].weight.requires_grad_(False)
    model[3].weight = model[2].weight
    model.register_buffer("offset", torch.randn(1))
    return model


def adam(model):
    trained = [param for param in model.parameters() if param.requires_grad]
    return torch.optim.AdamW([{"params": trained[:2]}, {"params": trained[2:], "weight_decay": 0.3}], 0.05)


def loss_of(model, offset, step):
    torch.manual_seed(10 * step + dist.get_rank())
    return (model(torch.randn(4, 4)) - offset).square().mean()


def train_llama(kind, folder, resume=None, **changes):
    """The losses of a Trainer's run."""
    import transformers as hf

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=40, tie_word_embeddings=True, **sizes))
    rows = [{"input_ids": row, "labels": row} for row in torch.arange(3, 19)[:, None] + torch.arange(8)]
    steps = {"max_steps": STEPS, "save_steps": SAVED_AT, "logging_steps": 1, "per_device_train_batch_size": 2}
    adam = {"optim": "adamw_torch", "learning_rate": 0.02, "adam_epsilon": 1e-4, "max_grad_norm": 0}
    trainer = kind(model, hf.TrainingArguments(folder, **steps, **adam, **changes), train_dataset=rows)
    trainer.train(resume)
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def import_deepspeed():
    import deepspeed

    # This would compile for a minute, and gloo does as well.
    vars(sys.modules["deepspeed.comm.torch"])["build_shm_op"] = lambda: None
    return deepspeed


def convert(run):
    sys.argv[1:] = ["--input_folder", f"{run}/global_step{SAVED_AT}", "--output_folder", f"{run}/universal"]
    sys.argv += ["--num_extract_workers", "1", "--num_merge_workers", "1"]
    runpy.run_module("deepspeed.checkpoint.ds_to_universal", run_name="__main__")


def with_the_trainer(folder):
    """On one rank, since on CPUs accelerate gives DeepSpeed no more."""
    from transformers import Trainer

    import_deepspeed()
    zero = {"stage": 3, "reduce_bucket_size": 1000}
    config = {"train_micro_batch_size_per_gpu": 2, "gradient_clipping": 0, "zero_optimization": zero}
    torch.save(train_llama(Trainer, folder, deepspeed=config, ddp_backend="gloo"), folder / "losses.pt")
    convert(folder / f"checkpoint-{SAVED_AT}")


def in_a_loop(folder):
    deepspeed = import_deepspeed()
    deepspeed.init_distributed("gloo")
    for stage in STAGES:
        zero = {"stage": stage, "reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
        config = {"train_micro_batch_size_per_gpu": 4, "gradient_clipping": 0, "zero_optimization": zero}
        model, run, losses = build(0), folder / f"stage-{stage}/old-run", []
        engine, *_ = deepspeed.initialize(model=model, optimizer=adam(model), config=config)
        for step in range(STEPS):
            if step == SAVED_AT:
                engine.save_checkpoint(run)
            engine.backward(loss := loss_of(engine, model.offset, step))
            engine.step()
            losses.append(loss.item())
        torch.save(losses, run / f"losses-{dist.get_rank()}.pt")
    run = folder / f"stage-{STAGES[dist.get_rank()]}/old-run"
    dist.destroy_process_group()
    convert(run)


if __name__ == "__main__":
    {"loop": in_a_loop, "trainer": with_the_trainer}[sys.argv[1]](Path(sys.argv[2]))
