"""Meshes, and small models with tensor and expert parallelism on them."""

import functools
import itertools

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInputOutput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

from composable_fsdp import fully_shard
from composable_fsdp.testing import Twins

from .device import here, placed
from .models import WIDTH, Block, Stack, loss_of


@functools.cache
def grid(**sizes):
    """Made once: each group has a thread that polls for as long as the rank lives."""
    return init_device_mesh(here().type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def distribute(module, name, mesh, placements):
    param = getattr(module, name)
    dtensor = distribute_tensor(param.detach(), mesh, placements, src_data_rank=None)
    setattr(module, name, nn.Parameter(dtensor, param.requires_grad))


def parallelize(model, mesh, *, sequence=False):
    """The stem, the head and, without `sequence`, the norms stay plain."""
    for block in [module for module in model.modules() if isinstance(module, Block)]:
        plan = {"up": ColwiseParallel(use_local_output=False), "down": RowwiseParallel()}
        if sequence:
            plan = {
                "norm": SequenceParallel(sequence_dim=0),
                "up": ColwiseParallel(input_layouts=Shard(0), use_local_output=False),
                "down": RowwiseParallel(output_layouts=Shard(0)),
            }
            by_rows = PrepareModuleInputOutput(
                input_layouts=Replicate(),
                desired_input_layouts=Shard(0),
                use_local_input=True,
                output_layouts=Shard(0),
                desired_output_layouts=Replicate(),
            )
            parallelize_module(block, mesh, by_rows)
        parallelize_module(block, mesh, plan)
    return model


def tensor_parallel(model, *, dp=2, tp=2, sequence=False, **options):
    mesh = grid(dp=dp, tp=tp)
    parallelize(model, mesh["tp"], sequence=sequence)
    return fully_shard(model, **{"policy": {Block}, "mesh": mesh["dp"], **placed(model), **options})


def batch_of(index, step=0, rows=4, width=WIDTH):
    return torch.randn(rows, width, generator=torch.Generator().manual_seed(100 * step + index))


class ParallelTwins(Twins):
    """Twins in which `peers` neighbouring ranks share each batch."""

    def __init__(self, build=Stack, shard=tensor_parallel, *args, peers=2, **options):
        super().__init__(build, shard, *args, **options)
        self.peers = peers

    def batch(self, rank, **shape):
        return batch_of(rank // self.peers, self._rounds, **shape)

    def backward(self, model, rank):
        loss_of(model(self.batch(rank))).backward()

    def train(self, work=None, *args, **options):
        super().train(work or self.backward, *args, **options)


class Experts(nn.Module):
    """A stack of matrices. An expert that gets no token is not run."""

    def __init__(self, count, width=WIDTH):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(count, width, width) / 3)

    def forward(self, tokens, chosen):
        weight = self.weight.to_local() if hasattr(self.weight, "device_mesh") else self.weight
        result = tokens * 1
        for expert in chosen.unique().tolist():
            result = torch.where((chosen == expert)[:, None], (tokens @ weight[expert]).tanh(), result)
        return result


class AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx, rows, incoming, outgoing, group):
        ctx.way_back, received = (outgoing, incoming, group), rows.new_empty(sum(incoming), rows.shape[1])
        dist.all_to_all_single(received, rows.contiguous(), incoming, outgoing, group)
        return received

    @staticmethod
    def backward(ctx, grad):
        return AllToAll.apply(grad, *ctx.way_back), None, None, None


class Mixture(nn.Module):
    """Sends each token to the rank that has its expert, and back."""

    def __init__(self, count=4):
        super().__init__()
        self.gate, self.experts, self.mesh = nn.Linear(WIDTH, 1), Experts(count), None

    def forward(self, x, chosen):
        routed = self._dispatched(x, chosen) if self.mesh else self.experts(x, chosen.to(x.device))
        return x + routed * self.gate(x).sigmoid()

    def _dispatched(self, x, chosen):
        group, size = self.mesh.get_group(), self.mesh.size()
        each, order = len(self.experts.weight) // size, chosen.argsort(stable=True)
        sent = torch.bincount(chosen, minlength=each * size).to(x.device)
        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent, group=group)
        outgoing, incoming = (counts.view(size, each).sum(1).tolist() for counts in (sent, received))
        local = [itertools.repeat(at % each, count) for at, count in enumerate(received.tolist())]
        local = torch.tensor([*itertools.chain(*local)], dtype=torch.long)
        results = self.experts(AllToAll.apply(x[order], incoming, outgoing, group), local)
        return AllToAll.apply(results, outgoing, incoming, group)[order.argsort()]


class Mixtures(nn.Module):
    def __init__(self, count=4, depth=2):
        super().__init__()
        self.stem, self.layers = nn.Linear(WIDTH, WIDTH), nn.ModuleList(Mixture(count) for _ in range(depth))

    def forward(self, x, chosen):
        x = self.stem(x)
        for layer in self.layers:
            x = layer(x, chosen)
        return x


def expert_parallel(model, *, dp=2, ep=2, **options):
    """Every rank has a batch of its own."""
    mesh = grid(dp=dp, ep=ep)
    for layer in model.layers:
        layer.mesh = mesh["ep"]
        distribute(layer.experts, "weight", mesh["ep"], [Shard(0)])
        fully_shard(layer.experts, mesh=mesh["dp"], gradient_divisor=dp * ep, **options)
    return fully_shard(model, policy={Mixture}, **options)
