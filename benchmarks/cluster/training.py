"""Each contender's set-up and step, which are the same on the modelled device and on a real one."""

import functools
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

import composable_fsdp

from .decoder import Decoder
from .device import DEVICE
from .jobs import Job
from .timeline import PER_HOST

CONTENDERS = "ours", "ours-budget", "adapter", "fsdp2", "fsdp2-tuned", "limit"


def settling_steps(contender: str) -> int:
    return 2 if contender in ("limit", "fsdp2", "fsdp2-tuned") else 5


class Trainer(NamedTuple):
    model: Decoder
    optimizer: torch.optim.Optimizer
    step: Callable[[Tensor], Tensor]
    """Queues one step on these tokens, and returns its loss."""


def prepare(contender: str, job: Job, options: dict[str, Any], device: str) -> Callable[[], Tensor]:
    """Returns a function that queues one step of the job."""
    return functools.partial(trainer_of(contender, job, options, device).step, tokens_of(job, device))


def tokens_of(job: Job, device: str) -> Tensor:
    return torch.randint(job.shape.vocabulary, (job.tokens,)).to(device)


def trainer_of(contender: str, job: Job, options: dict[str, Any], device: str) -> Trainer:
    # On the fake process group nothing else says which ranks share a host.
    os.environ.update(WORLD_SIZE=str(job.ranks), LOCAL_WORLD_SIZE=str(PER_HOST), LOCAL_RANK="0")
    ours, tuned = contender.startswith("ours"), contender == "fsdp2-tuned"
    job = job._replace(**job.tuned) if tuned else job
    with torch.device("meta"):
        model = Decoder(job, device)
    if contender == "limit":
        model.bfloat16().to_empty(device=device)
    elif ours:
        budget = {"memory": int(job.cluster.gib * 2**30)} if contender == "ours-budget" else {}
        _shard_by_policy(model, job, device, budget | options)
    elif contender == "adapter":
        from composable_fsdp import fsdp2  # Only the adapter's users have it loaded.

        _shard_by_hand(model, job, device, fsdp2.fully_shard)
    else:
        _shard_by_hand(model, job, device, fsdp.fully_shard)
    if device != DEVICE:
        for param in model.parameters():
            nn.init.zeros_(param)
    parameters = [param for param in model.parameters() if param.requires_grad]
    if contender == "limit":
        parameters = [_share_of(param, job) for param in parameters]
    optimizer = torch.optim.AdamW(parameters, fused=True)

    def step(tokens: Tensor) -> Tensor:
        for left in reversed(range(job.micro_batches)):
            if tuned:
                model.set_reshard_after_backward(not (left and job.gathered))
                model.set_requires_gradient_sync(not (left and job.unsynced))
                if job.hybrid and not job.unsynced:
                    model.set_requires_all_reduce(not left)
            loss = model(tokens) if job.loss_chunk else F.cross_entropy(model(tokens).float(), tokens)
            loss.backward()
        if ours:
            composable_fsdp.clip_grad_norm_(model, 1.0)
        else:
            nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        model.zero_grad()
        return loss

    return Trainer(model, optimizer, step)


def _share_of(param: Tensor, job: Job) -> Tensor:
    share = torch.zeros(param.numel() // job.shards, device=param.device)
    share.grad = torch.zeros_like(share)
    return share


def _mesh(job: Job, device: str) -> DeviceMesh:
    if not job.hybrid:
        return init_device_mesh(device, (job.ranks,))
    shape = job.ranks // job.shards, job.shards
    return init_device_mesh(device, shape, mesh_dim_names=("replicate", "shard"))


def _shard_by_policy(model: Decoder, job: Job, device: str, options: dict[str, Any]) -> None:
    for block in model.blocks:
        if block.recompute:
            block.recompute = False
            composable_fsdp.checkpoint_module(block, offload=job.offload_inputs)
    precision = composable_fsdp.MixedPrecision(param_dtype=torch.bfloat16, reduce_dtype=job.reduce_dtype)
    mesh = _mesh(job, device) if job.hybrid else None
    if job.offload_optimizer:
        offload = composable_fsdp.CPUOffload(offload_params=False, offload_optimizer=True)
        options = {"cpu_offload": offload, **options}
    options = {"policy": "auto", "mixed_precision": precision, "mesh": mesh, **options}
    composable_fsdp.fully_shard(model, device_id=device, param_init_fn=lambda module: None, **options)


def _shard_by_hand(model: Decoder, job: Job, device: str, shard: Callable[..., nn.Module]) -> None:
    precision = fsdp.MixedPrecisionPolicy(torch.bfloat16, job.reduce_dtype)
    options = {"mesh": _mesh(job, device), "mp_policy": precision}
    for unit in [model.embedding, *model.blocks]:
        shard(unit, reshard_after_forward=not job.gathered, **options)
    if not job.loss_chunk:  # A chunked loss reads the head's weight, so that stays with the root.
        shard([model.norm, model.head], reshard_after_forward=False, **options)
    shard(model, **options).to_empty(device=device)
