"""Pretrains a small language model on the bytes of a file, in a run that outlives its machines.

    torchrun --standalone --nproc-per-node 2 --max-restarts 100 examples/pretrain.py [--text FILE]

Run it again after a kill or a signal, and it goes on at the next sample, with any number of ranks. With the
same number it ends with the weights of an unbroken run.
"""

import argparse
import itertools
import os
import resource
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import nn
from torch.utils.data import DataLoader
from tqdm import tqdm

from composable_fsdp import CheckpointManager, clip_grad_norm_, fully_shard, iter_full_state

RANK, WORLD = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
LENGTH, BATCH, HELD_OUT = 64, 8, 16


class Model(nn.Module):
    def __init__(self, width, depth):
        super().__init__()
        self.bytes, self.places = nn.Embedding(256, width), nn.Embedding(LENGTH, width)
        options = {"dim_feedforward": 4 * width, "batch_first": True, "norm_first": True}
        self.blocks = nn.ModuleList(nn.TransformerEncoderLayer(width, 4, **options) for _ in range(depth))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 256))

    def forward(self, rows):
        """The loss of predicting each next byte."""
        hidden = self.bytes(rows[:, :-1].long()) + self.places.weight
        mask = nn.Transformer.generate_square_subsequent_mask(LENGTH, hidden.device)
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        return nn.functional.cross_entropy(self.head(hidden).flatten(0, 1), rows[:, 1:].flatten().long())


def indices(count, seen):
    """This rank's share of the samples after the first `seen`. Their order is the same at any world size."""
    epoch = None
    for place in itertools.count(seen + RANK, WORLD):
        if epoch != place // count:
            epoch = place // count
            order = torch.randperm(count, generator=torch.Generator().manual_seed(epoch))
        yield int(order[place % count])


@torch.no_grad()
def evaluate(model, rows):
    loss = model.eval()(rows)
    model.train()
    return loss.item()


def peak_mib(device):
    if hasattr(module := torch.get_device_module(device), "max_memory_allocated"):
        return module.max_memory_allocated(device) >> 20
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> (20 if sys.platform == "darwin" else 10)


def main(args, device):
    text = args.text.read_bytes() if args.text else "\n".join(topics.values()).encode()
    if len(text) < (least := (HELD_OUT + WORLD * BATCH) * (LENGTH + 1)):
        sys.exit(f"The text has {len(text)} bytes, and {WORLD} ranks need {least}.")
    rows = torch.frombuffer(bytearray(text), dtype=torch.uint8).unfold(0, LENGTH + 1, LENGTH + 1)
    held_out, rows = rows[:HELD_OUT].to(device), rows[HELD_OUT:]

    torch.manual_seed(0)
    with torch.device("meta"):
        model = Model(args.width, args.depth)
    fully_shard(model, policy={nn.TransformerEncoderLayer}, device_id=device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    torch.manual_seed(1 + RANK)  # each rank's own dropout

    with CheckpointManager(args.checkpoints or args.out / "checkpoints", model, optimizer) as manager:
        step, seen = 0, 0
        if resumed := manager.resume():
            step, seen = resumed.step, resumed.extra["seen"]
        # With a generator of its own, the loader draws nothing from the one that dropout uses.
        loader = DataLoader(rows, BATCH, sampler=indices(len(rows), seen), generator=torch.Generator())
        bar = tqdm(initial=step, total=args.steps, unit="step", disable=RANK > 0)
        first, start = step, time.perf_counter()
        for batch in itertools.islice(loader, max(args.steps - step, 0)):
            model(batch.to(device)).backward()
            clip_grad_norm_(model, 1.0)
            optimizer.step()
            optimizer.zero_grad()
            step, seen, stopping = step + 1, seen + WORLD * BATCH, manager.stop_requested()
            speed = (step - first) * WORLD * BATCH * LENGTH / (time.perf_counter() - start)
            bar.set_postfix_str(f"{speed:.0f} tokens/s, peak {peak_mib(device)} MiB", refresh=False)
            bar.update()
            if stopping or step % args.save_every == 0 or step == args.steps:
                manager.save(step, extra={"seen": seen})
                bar.set_description(f"held-out loss {evaluate(model, held_out):.3f}")
            if stopping:
                return f"Stopped after step {step}. Run it again to go on."

    if weights := dict(iter_full_state(model, device="cpu", rank0_only=True)):
        args.out.mkdir(parents=True, exist_ok=True)
        save_file(weights, args.out / "model.safetensors")
    return f"Held-out loss {evaluate(model, held_out):.3f}. Wrote {args.out / 'model.safetensors'}."


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--text", type=Path, help="default: the language reference that ships with Python")
    parser.add_argument("--out", type=Path, default=Path("out/pretrain"), help="default: %(default)s")
    parser.add_argument("--checkpoints", help="a folder or a URL (default: OUT/checkpoints)")
    for flag, default in {"--steps": 300, "--save-every": 50, "--width": 128, "--depth": 4}.items():
        parser.add_argument(flag, type=int, default=default, help="default: %(default)s")
    args, device = parser.parse_args(), torch.device("cpu")
    if min(args.steps, args.save_every, args.width, args.depth) < 1 or args.width % 4:
        parser.error("the numbers must be above 0, and --width a multiple of 4")
    if args.text and not args.text.is_file():
        parser.error(f"{args.text} is no file")
    if torch.accelerator.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", 1)):
        device = torch.device(torch.accelerator.current_accelerator().type, int(os.getenv("LOCAL_RANK", 0)))
        torch.accelerator.set_device_index(device.index)
    outcome = main(args, device)
    if RANK == 0:
        print(outcome)
    if dist.is_initialized():
        dist.destroy_process_group()
