"""Each library's way to train one workload, with the same units, the same optimizer and default settings."""

import contextlib
import os
import time
from collections import defaultdict
from collections.abc import Iterator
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
        for name, param in model.named_parameters():
            if self.workload.only_norms:
                param.requires_grad = "before_" in name
            elif self.workload.muon:
                param.requires_grad = param.ndim == 2 and name.count(".") == 2
        return model.to(self.device), unit

    @property
    def dtype(self) -> torch.dtype | None:
        return torch.bfloat16 if self.workload.bfloat16 else None

    @property
    def strategy(self) -> str:
        return "SHARD_GRAD_OP" if self.workload.zero2 else "FULL_SHARD"


def ours(job: Job, **options: Any) -> nn.Module:
    model, unit = job.build(may_be_meta=True)
    return composable_fsdp.fully_shard(
        model,
        policy={unit},
        strategy=composable_fsdp.ShardingStrategy[job.strategy],
        mixed_precision=composable_fsdp.MixedPrecision(param_dtype=job.dtype),
        mesh=job.mesh() if job.replicas > 1 else None,
        prefetch=job.prefetch,
        device_id=torch.empty(0, device=job.device).device,
        **options,
    )


def ours_wire(job: Job, **options: Any) -> nn.Module:
    os.environ["COMPOSABLE_FSDP_TRANSPORT"] = "collectives"
    return ours(job, **options)


def ours_cache(job: Job) -> nn.Module:
    return ours_wire(job, weight_cache="4GiB")


def ours_budget(job: Job) -> nn.Module:
    return ours_wire(job, memory="auto")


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
    return deepspeed.initialize(model=model, optimizer=adamw(model), config=config)[0]


CONTENDERS = {
    "ours": ours,
    "ours-wire": ours_wire,
    "ours-cache": ours_cache,
    "ours-budget": ours_budget,
    "replicate": replicate,
    "fsdp2": fsdp2,
    "fsdp1": fsdp1,
    "ddp": ddp,
    "deepspeed": deepspeed,
}
OURS = ("ours", "ours-wire", "ours-cache", "ours-budget", "replicate")


def adamw(model: nn.Module) -> torch.optim.Optimizer:
    """One call of the fused kernel can't take DTensors on several meshes."""
    by_mesh = defaultdict(list)
    for param in model.parameters():
        if param.requires_grad:
            by_mesh[getattr(param, "device_mesh", None)].append(param)
    return torch.optim.AdamW([{"params": params} for params in by_mesh.values()], 1e-4, fused=True)


def _optimizer(contender: str, model: nn.Module, workload: Workload) -> torch.optim.Optimizer | None:
    if not workload.muon:
        return None if contender == "deepspeed" else adamw(model)
    params = [param for param in model.parameters() if param.requires_grad]
    if contender in OURS:
        return composable_fsdp.distribute_optimizer(torch.optim.Muon, params)
    return torch.optim.Muon(params)


@contextlib.contextmanager
def _without_all_reduce(model: Any) -> Iterator[None]:
    """FSDP2's hybrid sharding then crosses hosts only in the last micro-batch."""
    model.set_requires_all_reduce(False)
    yield
    model.set_requires_all_reduce(True)


class Trainer:
    """Lives in a rank."""

    def __init__(self, contender: str, job: Job) -> None:
        self._contender, self._job, self._model = contender, job, CONTENDERS[contender](job)
        self._optimizer = _optimizer(contender, self._model, job.workload)
        self._data = torch.Generator().manual_seed(dist.get_rank())

    def train(self, steps: int) -> tuple[list[float], float]:
        """The milliseconds of each step, and the last loss."""
        workload, times = self._job.workload, []
        for _ in range(steps):
            batches = [self._draw() for _ in range(workload.decodes or workload.micro_batches)]
            start = self._now()
            with torch.set_grad_enabled(not workload.decodes):
                for number, (inputs, labels) in enumerate(batches, 1):
                    with (
                        self._accumulating() if number < workload.micro_batches else contextlib.nullcontext()
                    ):
                        loss = self._pass(inputs, labels)
            if workload.muon:
                start = self._now()
            if self._optimizer and not workload.decodes:
                self._optimizer.step()
                self._optimizer.zero_grad()
            torch.get_device_module(self._job.device).synchronize()
            times.append(1000 * (time.perf_counter() - start))
        return times, loss.item()

    def _draw(self) -> list[torch.Tensor]:
        return [tensor.to(self._job.device) for tensor in self._job.workload.draw(self._data)]

    def _now(self) -> float:
        dist.barrier()
        torch.get_device_module(self._job.device).synchronize()
        return time.perf_counter()

    def _accumulating(self) -> contextlib.AbstractContextManager[Any]:
        """Those that hold whole weights also hold whole gradients until the last micro-batch."""
        if self._contender == "ddp":
            return self._model.no_sync()
        if self._contender == "fsdp2" and self._job.replicas > 1:
            return _without_all_reduce(self._model)
        holds_wholes = self._contender in ("ours-cache", "replicate")
        return composable_fsdp.no_sync(self._model) if holds_wholes else contextlib.nullcontext()

    def _pass(self, inputs: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        loss = self._job.workload.loss(self._model(inputs), labels)
        if loss.requires_grad and self._optimizer is None:  # DeepSpeed's engine owns the loop.
            self._model.backward(loss)
            self._model.step()
        elif loss.requires_grad:
            loss.backward()
        return loss

    def gpu_peak(self) -> int:
        """The bytes that tensors take on the GPU at the peak of one more step."""
        torch.cuda.reset_peak_memory_stats()
        self.train(1)
        return torch.cuda.max_memory_allocated()
