"""Each library's way to train one workload, with the same units, the same optimizer and default settings."""

import os
import time
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh

import composable_fsdp

from .workloads import Workload


@dataclass(frozen=True)
class Job:
    workload: Workload
    device: str = "cpu"
    replicas: int = 1
    """More than one is hybrid sharding."""
    prefetch: int | None = None

    def mesh(self) -> Any:
        world = dist.get_world_size()
        if self.replicas == 1:
            return init_device_mesh(self.device, (world,))
        shape = self.replicas, world // self.replicas
        return init_device_mesh(self.device, shape, mesh_dim_names=("replicate", "shard"))

    def build(self, *, may_be_meta: bool = False) -> tuple[nn.Module, type[nn.Module]]:
        torch.manual_seed(0)
        if may_be_meta and self.workload.meta:
            with torch.device("meta"):
                return self.workload.build()
        model, unit = self.workload.build()
        return model.to(self.device), unit

    @property
    def dtype(self) -> torch.dtype | None:
        return torch.bfloat16 if self.workload.bfloat16 else None

    @property
    def strategy(self) -> str:
        return "SHARD_GRAD_OP" if self.workload.zero2 else "FULL_SHARD"


def ours(job: Job) -> nn.Module:
    model, unit = job.build(may_be_meta=True)
    return composable_fsdp.fully_shard(
        model,
        policy={unit},
        strategy=composable_fsdp.ShardingStrategy[job.strategy],
        mixed_precision=composable_fsdp.MixedPrecision(param_dtype=job.dtype),
        mesh=job.mesh() if job.replicas > 1 else None,
        prefetch=job.prefetch,
        device_id=torch.empty(0, device=job.device).device,
    )


def ours_wire(job: Job) -> nn.Module:
    os.environ["COMPOSABLE_FSDP_TRANSPORT"] = "collectives"
    return ours(job)


def replicate(job: Job) -> nn.Module:
    precision = composable_fsdp.MixedPrecision(param_dtype=job.dtype)
    return composable_fsdp.replicate(job.build()[0], mixed_precision=precision)


def fsdp2(job: Job) -> nn.Module:
    model, unit = job.build(may_be_meta=True)
    options = {"mesh": job.mesh(), "mp_policy": fsdp.MixedPrecisionPolicy(param_dtype=job.dtype)}
    if job.workload.zero2:
        options["reshard_after_forward"] = False
    for module in [module for module in model.modules() if isinstance(module, unit)]:
        fsdp.fully_shard(module, **options)
    fsdp.fully_shard(model, **options)
    if job.workload.meta:
        for module in model.to_empty(device=job.device).modules():
            if hasattr(module, "reset_parameters"):
                module.reset_parameters()
    return model


def fsdp1(job: Job) -> nn.Module:
    model, unit = job.build(may_be_meta=True)
    return fsdp.FullyShardedDataParallel(
        model,
        auto_wrap_policy=fsdp.wrap.ModuleWrapPolicy({unit}),
        sharding_strategy=fsdp.ShardingStrategy[job.strategy],
        mixed_precision=fsdp.MixedPrecision(param_dtype=job.dtype) if job.dtype else None,
        # Its faster default can't put frozen and trainable parameters in one unit.
        use_orig_params=not all(param.requires_grad for param in model.parameters()),
        device_id=torch.empty(0, device=job.device).device,
    )


def ddp(job: Job) -> nn.Module:
    model = nn.parallel.DistributedDataParallel(job.build()[0], gradient_as_bucket_view=True)
    if job.dtype:
        model.forward = torch.autocast(job.device, job.dtype)(model.forward)
    return model


def deepspeed(job: Job) -> nn.Module:
    import deepspeed

    model, _ = job.build()
    config = {
        "train_micro_batch_size_per_gpu": job.workload.batch,
        "zero_optimization": {"stage": 2 if job.workload.zero2 else 3},
        "bf16": {"enabled": job.workload.bfloat16},
        "gradient_clipping": 0.0,
    }
    return deepspeed.initialize(model=model, optimizer=_adamw(model), config=config)[0]


CONTENDERS = {
    "ours": ours,
    "ours-wire": ours_wire,
    "replicate": replicate,
    "fsdp2": fsdp2,
    "fsdp1": fsdp1,
    "ddp": ddp,
    "deepspeed": deepspeed,
}
OURS = ("ours", "ours-wire", "replicate")


def _adamw(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW([param for param in model.parameters() if param.requires_grad], 1e-4, fused=True)


class Trainer:
    """Lives in a rank."""

    def __init__(self, contender: str, job: Job) -> None:
        self._job, self._model = job, CONTENDERS[contender](job)
        self._optimizer = None if contender == "deepspeed" else _adamw(self._model)
        self._data = torch.Generator().manual_seed(dist.get_rank())

    def train(self, steps: int) -> tuple[list[float], float]:
        """The milliseconds of each step, and the last loss."""
        job, device, times = self._job, torch.get_device_module(self._job.device), []
        for _ in range(steps):
            inputs, labels = (tensor.to(job.device) for tensor in job.workload.draw(self._data))
            dist.barrier()
            device.synchronize()
            start = time.perf_counter()
            loss = job.workload.loss(self._model(inputs), labels)
            self._update(loss)
            device.synchronize()
            times.append(1000 * (time.perf_counter() - start))
        return times, loss.item()

    def _update(self, loss: torch.Tensor) -> None:
        if self._optimizer is None:  # DeepSpeed's engine owns the loop.
            self._model.backward(loss)
            self._model.step()
        else:
            loss.backward()
            self._optimizer.step()
            self._optimizer.zero_grad()

    def gpu_peak(self) -> int:
        """The bytes that tensors take on the GPU at the peak of one more step."""
        torch.cuda.reset_peak_memory_stats()
        self.train(1)
        return torch.cuda.max_memory_allocated()
