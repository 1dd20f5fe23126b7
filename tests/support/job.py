"""A training job for torchrun: FOLDER [--crash]. Rank 0 writes the weights, and which transport it used."""

import os
import signal
import sys
from pathlib import Path

import torch

import composable_fsdp as fsdp
from support.models import Stack, batch, by_block, loss_of

STEPS = 6


def train(model, optimizer, ranks, steps, after_step=lambda step: None):
    for step in steps:
        for rank in ranks:
            torch.manual_seed(100 * step + rank)
            (loss_of(model(batch())) / len(ranks)).backward()
        optimizer.step()
        optimizer.zero_grad()
        after_step(step)


def build(shard=lambda model: model):
    torch.manual_seed(0)
    model = shard(Stack())
    return model, torch.optim.Adam(model.parameters(), lr=0.01, eps=1e-3)


def main(folder, *flags):
    model, optimizer = build(by_block())
    rank, saved = int(os.environ["RANK"]), folder / "checkpoint"
    start = fsdp.load_checkpoint(saved, model, optimizer).extra["step"] if saved.exists() else 0

    def after_step(step):
        if step == 2:
            fsdp.save_checkpoint(saved, model, optimizer, extra={"step": step + 1})
        if step == 4 and rank == 1 and "--crash" in flags and not start:
            os.kill(os.getpid(), signal.SIGKILL)

    train(model, optimizer, [rank], range(start, STEPS), after_step)
    transport = fsdp.fully_shard.state(model)._handles[0].own[0].topologies[0].shards.name
    if weights := fsdp.full_state_dict(model):
        torch.save({"weights": dict(weights), "start": start, "transport": transport}, folder / "result.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
