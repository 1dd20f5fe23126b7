"""What mnist.py and imagenet.py share: launching, sharding, training, and the check of the saved model."""

import argparse
import math
import os
import subprocess
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler
from tqdm import tqdm

from composable_fsdp import checkpoint_module, fully_shard, save_checkpoint

PADDING = -1
_building = threading.Lock()


@dataclass
class Task:
    build: Callable[[], nn.Module]
    unit: type[nn.Module]
    optimizer: Callable[..., torch.optim.Optimizer]
    training: Dataset
    held_out: Dataset


class Eager:
    """One rank under torchrun, or a single process. It takes a GPU if there is one for each rank."""

    def __init__(self):
        self.rank, self.world = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
        self.device = torch.device("cpu")
        if torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", 1)):
            self.device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
            torch.cuda.set_device(self.device)

    def end_step(self):
        pass

    def sum(self, tensor):
        if self.world > 1:
            dist.all_reduce(tensor)  # fully_shard has started the process group
        return tensor


class Xla:
    """One rank under `torch_xla.launch`, which may be a thread."""

    def __init__(self):
        import torch_xla

        self.rank, self.world = torch_xla.runtime.global_ordinal(), torch_xla.runtime.world_size()
        self.device, self.end_step = torch_xla.device(), torch_xla.sync

    def sum(self, tensor):
        import torch_xla.core.xla_model as xm

        if xm.xla_device_hw(self.device) != "CPU":
            return xm.all_reduce(xm.REDUCE_SUM, tensor)
        # On XLA's CPU devices all_reduce aborts, and a gather works only with these arguments.
        return xm.all_gather(tensor[None], pin_layout=False, channel_id=1).sum(0)


class Padded(Dataset):
    """One rank's part of a data set, in full batches.

    All ranks so run equally many batches of one shape, and yet each example counts once.
    """

    def __init__(self, dataset, rank, world, batch_size):
        batches = math.ceil(len(dataset) / (world * batch_size))
        self.dataset, self.indices = dataset, range(rank, batches * batch_size * world, world)

    def __len__(self):
        return len(self.indices)

    def __getitem__(self, position):
        index = self.indices[position]
        image, label = self.dataset[index % len(self.dataset)]
        return image, int(label) if index < len(self.dataset) else PADDING


@torch.no_grad()
def score(model, dataset, rank, world, backend, args):
    """The number of right answers and the summed loss, on one rank's part."""
    model.eval()
    totals = torch.zeros(2, device=backend.device)
    part = Padded(dataset, rank, world, args.batch_size)
    for images, labels in DataLoader(part, args.batch_size, num_workers=args.workers):
        logits, labels = model(images.to(backend.device)), labels.to(backend.device)
        loss = F.cross_entropy(logits, labels, ignore_index=PADDING, reduction="sum")
        totals += torch.stack([(logits.argmax(1) == labels).sum().float(), loss])
        backend.end_step()
    return totals


def average_statistics(model, backend):
    """Buffers are each rank's own. With BatchNorm's averaged, all ranks score the model that is saved."""
    if buffers := [buffer for buffer in model.buffers() if buffer.is_floating_point()]:
        means = backend.sum(torch.cat([buffer.flatten() for buffer in buffers])) / backend.world
        for buffer, mean in zip(buffers, means.split([buffer.numel() for buffer in buffers]), strict=True):
            buffer.copy_(mean.view_as(buffer))
        backend.end_step()


def rate_factor(step, warm_up, total):
    """A linear rise, and then half a cosine down to zero."""
    if step < warm_up:
        return min((step + 1) / warm_up, 1)
    return (1 + math.cos(math.pi * (step - warm_up) / max(total - warm_up, 1))) / 2


def train(backend, task, args):
    with _building:  # Ranks that are threads draw from one generator, so they take turns.
        torch.manual_seed(0)
        model = task.build()
    if args.recompute:
        checkpoint_module(model, policy={task.unit})
    policy = {task.unit} if args.nested else None
    fully_shard(model, policy=policy, flatten_parameters=args.flatten, device_id=backend.device)

    sampler = DistributedSampler(task.training, backend.world, backend.rank)
    seeds = torch.Generator().manual_seed(backend.rank)
    loader = DataLoader(
        task.training,
        args.batch_size,
        sampler=sampler,
        drop_last=True,
        num_workers=args.workers,
        generator=seeds,
    )
    if not len(loader):
        sys.exit(f"Each rank has {len(sampler)} training images, too few for --batch-size {args.batch_size}.")
    optimizer = task.optimizer(model.parameters(), backend.world * args.batch_size)
    steps = args.epochs * len(loader)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: rate_factor(step, args.warm_up * steps, steps)
    )

    for epoch in range(1, args.epochs + 1):
        model.train()
        sampler.set_epoch(epoch)
        for images, labels in tqdm(loader, f"epoch {epoch}", leave=False, disable=backend.rank > 0 or None):
            F.cross_entropy(model(images.to(backend.device)), labels.to(backend.device)).backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            backend.end_step()
        average_statistics(model, backend)
        totals = backend.sum(score(model, task.held_out, backend.rank, backend.world, backend, args))
        backend.end_step()
        accuracy, loss = (totals.cpu() / len(task.held_out)).tolist()
        if backend.rank == 0:
            print(f"Epoch {epoch}: held-out top-1 accuracy {accuracy:.2%}, loss {loss:.4f}", flush=True)
        save_checkpoint(args.out / "checkpoint", model, optimizer, extra={"epoch": epoch})
    if backend.rank == 0:
        check_plain_model(backend, task, args, accuracy, loss)


def check_plain_model(backend, task, args, sharded_accuracy, sharded_loss):
    weights = args.out.resolve() / "model.pt"
    command = ["consolidate", weights.with_name("checkpoint"), weights]
    subprocess.run([sys.executable, "-m", "composable_fsdp", *command], check=True)
    plain = task.build()
    plain.load_state_dict(torch.load(weights))
    totals = score(plain.to(backend.device), task.held_out, 0, 1, backend, args)
    accuracy, loss = (totals.cpu() / len(task.held_out)).tolist()
    print(f"Plain model from {weights}: top-1 accuracy {accuracy:.2%}, loss {loss:.4f}", flush=True)
    # Rounding may tip a near tie.
    if abs(accuracy - sharded_accuracy) > 5e-4 or not math.isclose(loss, sharded_loss, rel_tol=1e-3):
        sys.exit("The plain model does not score the same as the sharded one.")
    print("It scores the same as the sharded one.", flush=True)


def _train_on_xla(_index, task, args):
    train(Xla(), task, args)


def run(task, args):
    if args.xla:
        try:
            import torch_xla
        except ImportError as error:
            sys.exit(f"--xla needs torch_xla: {error}")
        torch_xla.launch(_train_on_xla, args=(task, args))
    else:
        train(Eager(), task, args)
        if dist.is_initialized():
            dist.destroy_process_group()


def at_least(least):
    def whole_number(text):
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"must be {least} or more")
        return int(text)

    return whole_number


def parser_for(description, **defaults):
    """`defaults` are those of the options, and `warm_up` as a share of all steps."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--xla", action="store_true", help="run on all of torch_xla's devices, without torchrun")
    add(
        "--nested",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="a unit for each block (default), or one for the model",
    )
    add("--flatten", action="store_true", help="cut each unit as one flat vector")
    add("--recompute", action="store_true", help="recompute each block's activations in backward")
    add("--epochs", type=at_least(1), help="passes over the training set")
    add("--batch-size", type=at_least(1), help="for each rank (default: %(default)s)")
    add("--workers", type=at_least(0), help="loader processes for each rank (default: %(default)s)")
    add("--out", type=Path, help="for the checkpoint and model.pt (default: %(default)s)")
    parser.set_defaults(**defaults)
    return parser
