"""Workloads in which pairs of ranks divide the layers, the experts or the stages, and shard the rest."""

import os
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import fsdp, pipelining
from torch.distributed._functional_collectives import all_to_all_single_autograd
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import composable_fsdp
from composable_fsdp.integrations.pipelining import PipelineStage

from .contenders import OURS, Job, Trainer, adamw
from .workloads import Block, Transformer

PAIR, EXPERTS, MICRO_BATCHES = 2, 4, 4


class Experts(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.widen = nn.Parameter(torch.randn(EXPERTS, width, 2 * width) / width**0.5)
        self.narrow = nn.Parameter(torch.randn(EXPERTS, 2 * width, width) / width)

    def forward(self, tokens: Tensor) -> Tensor:
        return F.gelu(tokens @ self.widen.to_local()) @ self.narrow.to_local()


class Mixture(nn.Module):
    """Deals the tokens out to the experts in turn, so that each step does the same work."""

    def __init__(self, width: int, mesh: Any) -> None:
        super().__init__()
        self.experts, self.group = Experts(width), mesh.get_group()
        for name, param in list(self.experts.named_parameters()):
            setattr(self.experts, name, nn.Parameter(distribute_tensor(param.detach(), mesh, [Shard(0)])))

    def forward(self, hidden: Tensor) -> Tensor:
        tokens = all_to_all_single_autograd(hidden.flatten(0, 1), None, None, self.group)
        by_expert = tokens.view(PAIR, EXPERTS // PAIR, -1, hidden.shape[-1]).transpose(0, 1)
        results = self.experts(by_expert.flatten(1, 2)).unflatten(1, (PAIR, -1)).transpose(0, 1)
        return all_to_all_single_autograd(results.flatten(0, 2), None, None, self.group).view_as(hidden)


class ParallelTrainer(Trainer):
    """Lives in a rank."""

    def __init__(self, contender: str, job: Job) -> None:
        os.environ["COMPOSABLE_FSDP_TRANSPORT"] = "auto" if contender == "ours" else "collectives"
        shape, names = (dist.get_world_size() // PAIR, PAIR), ("data", "pair")
        self._contender, self._job = contender, job
        self._mesh = init_device_mesh(job.device, shape, mesh_dim_names=names)
        self._model, self._schedule = job.build()[0], None
        batch = getattr(self, f"_divide_{job.workload.divides}")()
        self._optimizer, self._data = adamw(self._model), torch.Generator().manual_seed(batch)

    def _shard(self, mesh: Any) -> None:
        shard = composable_fsdp.fully_shard if self._contender in OURS else fsdp.fully_shard
        for module in (*self._blocks(), self._model):
            shard(module, mesh=mesh)

    def _blocks(self) -> list[Block]:
        return [module for module in self._model if isinstance(module, Block)]

    def _divide_layers(self) -> int:
        """Each of these returns the number of this rank's batches."""
        for block in self._blocks():
            plan = {"project": ColwiseParallel(), "merge": RowwiseParallel()}
            plan |= {"widen": ColwiseParallel(), "narrow": RowwiseParallel()}
            parallelize_module(block, self._mesh["pair"], plan)
            block.heads //= PAIR
        self._shard(self._mesh["data"])
        return self._mesh["data"].get_local_rank()

    def _divide_experts(self) -> int:
        for block in self._blocks():
            block.widen, block.narrow = Mixture(self._job.workload.width, self._mesh["pair"]), nn.Identity()
            experts, world = block.widen.experts, dist.get_world_size()
            if self._contender in OURS:
                composable_fsdp.fully_shard(experts, mesh=self._mesh["data"], gradient_divisor=world)
            else:
                fsdp.fully_shard(experts, mesh=self._mesh["data"])
                experts.set_gradient_divide_factor(world)
                experts.set_force_sum_reduction_for_comms(True)  # gloo can't scale as it sums
        self._shard(self._job.mesh())
        return dist.get_rank()

    def _divide_stages(self) -> int:
        place, half = self._mesh["pair"].get_local_rank(), len(self._model) // PAIR
        self._model = self._model[half:] if place else self._model[:half]
        self._shard(self._mesh["data"])
        kind = PipelineStage if self._contender in OURS else pipelining.PipelineStage
        stage = kind(
            self._model, place, PAIR, torch.device(self._job.device), group=self._mesh["pair"].get_group()
        )
        self._schedule = pipelining.Schedule1F1B(stage, MICRO_BATCHES, loss_fn=self._job.workload.loss)
        return self._mesh["data"].get_local_rank()

    def _pass(self, inputs: Tensor, labels: Tensor) -> Tensor:
        if self._schedule is None:
            return super()._pass(inputs, labels)
        losses: list[Tensor] = []
        if self._mesh["pair"].get_local_rank():
            self._schedule.step(target=labels, losses=losses)
        else:
            self._schedule.step(inputs)
        loss = losses[-1].detach() if losses else torch.zeros(())
        dist.all_reduce(loss, group=self._mesh["pair"].get_group())
        return loss


@dataclass(frozen=True, kw_only=True)
class Parallel(Transformer):
    divides: str
    trainer = ParallelTrainer

    def tiny(self) -> "Parallel":
        return replace(super().tiny(), batch=self.batch)


PARALLEL = {
    "tensor": Parallel(divides="layers", layers=8, width=512, batch=1, tokens=64),
    "experts": Parallel(divides="experts", layers=4, width=512, batch=1, tokens=64),
    "pipeline": Parallel(divides="stages", layers=8, width=512, batch=MICRO_BATCHES, tokens=16),
}
