"""Trains with real DeepSpeed, saves halfway, and runs its converter. Start it with torchrun and a folder.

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


def main(folder):
    import deepspeed

    # This would compile for a minute, and gloo does as well.
    vars(sys.modules["deepspeed.comm.torch"])["build_shm_op"] = lambda: None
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
    sys.argv[1:] = ["--input_folder", f"{run}/global_step{SAVED_AT}", "--output_folder", f"{run}/universal"]
    sys.argv += ["--num_extract_workers", "1", "--num_merge_workers", "1"]
    runpy.run_module("deepspeed.checkpoint.ds_to_universal", run_name="__main__")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
