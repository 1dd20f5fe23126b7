"""Two forked ranks, of which one is killed just before its nth exchange in one call of the library."""

import itertools
import multiprocessing
import os
import signal
import tempfile
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import save_file

import composable_fsdp as fsdp
from composable_fsdp._transport import context, watchdog
from composable_fsdp._transport.control import GlooControlPlane
from composable_fsdp._transport.topology import Topology

from . import device
from .matrix import ON_CPUS
from .models import Stack, backward, linear


def _summon(model, *_):
    with fsdp.summon_full_params(model):
        model.head.bias.data.zero_()


def _join(model, optimizer, _):
    with fsdp.join(model):
        for _ in range(dist.get_rank()):
            backward(model)
            optimizer.step()


CALLS = {
    "fully_shard": lambda *_: fsdp.fully_shard(linear(), sync_module_states=True),
    "replicate": lambda *_: fsdp.replicate(linear()),
    "save_checkpoint": lambda model, optimizer, path: fsdp.save_checkpoint(path, model, optimizer),
    "save in the background": lambda model, _, path: fsdp.save_checkpoint(
        path, model, blocking=False
    ).result(),
    "load_checkpoint": lambda model, optimizer, path: fsdp.load_checkpoint(path, model, optimizer),
    "load_pretrained": lambda model, _, path: fsdp.load_pretrained(
        model, path.with_name("plain.safetensors")
    ),
    "full_state_dict": lambda model, *_: fsdp.full_state_dict(model),
    "load_full_state_dict": lambda model, *_: fsdp.load_full_state_dict(
        model, {"head.bias": torch.ones(6)}, strict=False
    ),
    "sharded state dicts": lambda model, *_: fsdp.load_sharded_state_dict(
        model, fsdp.sharded_state_dict(model)
    ),
    "summon_full_params": _summon,
    "clip and full_tensor": lambda model, *_: (
        fsdp.clip_grad_norm_(model, 1.0),
        model.head.bias.full_tensor(),
    ),
    "join": _join,
}


def _arm(nth):
    count = itertools.count()

    def dying(method):
        def call(*args, **kwargs):
            if next(count) == nth:
                os.kill(os.getpid(), signal.SIGKILL)
            return method(*args, **kwargs)

        return call

    for owner, names in (
        (GlooControlPlane, ["bitwise_or", "_all_gather"]),
        (Topology, ["full", "broadcast", "sum"]),
    ):
        for name in names:
            setattr(owner, name, dying(getattr(owner, name)))


def _rank(rank, folder, transport, call, nth):
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    watchdog.NOTICE_SECONDS = 0.6
    os.environ[context.VARIABLE] = transport if transport in ON_CPUS else "auto"
    dist.init_process_group("gloo", f"file://{folder}/store", world_size=2, rank=rank)
    if transport not in ON_CPUS:
        device.start_simulated_rank()
    model = fsdp.fully_shard(Stack(0))
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    backward(model)
    optimizer.step()
    fsdp.save_checkpoint(folder / "run", model, optimizer)
    if rank == nth % 2:
        _arm(nth)
    try:
        CALLS[call](model, optimizer, folder / "run")
        model.head.bias.to_local().cpu()  # An accelerator's host finds out only when it waits.
        outcome = "done"
    except Exception as error:
        outcome = f"{isinstance(error, fsdp.ShardingError)}: {error}"
    (folder / str(rank)).write_text(outcome)
    os._exit(0)


def outcomes(transport, call):
    """What the survivor says for each exchange in turn. The last checkpoint must load after each kill."""
    context = multiprocessing.get_context("forkserver")
    for nth in itertools.count():
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            save_file(Stack(0).state_dict(), folder / "plain.safetensors")
            ranks = [context.Process(target=_rank, args=(r, folder, transport, call, nth)) for r in (0, 1)]
            for process in ranks:
                process.start()
            for process in ranks:
                process.join(60)
                process.kill()
            if (folder / str(nth % 2)).exists():
                return
            fsdp.load_checkpoint(folder / "run", Stack(0), restore_rng=False)
            survivor = folder / str(1 - nth % 2)
            yield survivor.read_text() if survivor.exists() else "no answer"
