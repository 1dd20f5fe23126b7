"""The checked arguments of `plan`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._options import MixedPrecision, ShardingStrategy
from .._runtime.memory.size import CacheSize
from .._runtime.units.settings import Settings
from .._transport.base import Tuning
from .._transport.context import Group
from .._tree import leaves, map_instances
from .meter import META
from .optimizers import Factory


@dataclass(frozen=True, kw_only=True)
class Hardware:
    """All that the planner tells kinds of device apart by."""

    name: str
    tuning: Tuning
    keeps_buffers: bool
    """Whether the transport's pools hold on to their blocks."""
    pairwise: bool
    """Whether a reduction receives each peer's share into a buffer of its own, as it does on gloo."""
    fused_kernels: bool
    """Whether dropout and all attention are fused, and optimizers work on all tensors at once."""

    @staticmethod
    def of(device_type: str) -> "Hardware":
        cpu = device_type == "cpu"
        return Hardware(
            name=device_type,
            tuning=Tuning.of(device_type),
            keeps_buffers=cpu,
            pairwise=cpu,
            fused_kernels=not cpu,
        )


@dataclass(frozen=True)
class Batch:
    """One rank's call of the model, and the way from its output to the loss."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    loss_fn: Callable[[Any], Tensor] | None

    @property
    def size(self) -> int:
        """The first dimension of the first tensor, or 0 if there is none."""
        tensors = (
            leaf for leaf in leaves((self.args, self.kwargs)) if isinstance(leaf, Tensor) and leaf.ndim
        )
        return next(map(len, tensors), 0)

    def resized(self, size: int) -> "Batch":
        """Each tensor that has a row for each sample gets `size` rows, by repeating its own."""
        old = self.size

        def resize(tensor: Tensor) -> Tensor:
            if tensor.shape[:1] != (old,):
                return tensor
            rows = torch.arange(size, device=tensor.device) % old
            return tensor.detach()[rows].requires_grad_(tensor.requires_grad)

        args, kwargs = map_instances(Tensor, resize, (self.args, self.kwargs))
        return Batch(args, kwargs, self.loss_fn)


@dataclass(frozen=True, kw_only=True)
class Job:
    """All that a plan's figures depend on, beside the model and the batch."""

    world_size: int
    tensor_parallel: int
    shard_group_size: int | None
    strategy: ShardingStrategy
    precision: MixedPrecision
    optimizer: str | Factory
    recompute: bool
    offload_inputs: bool
    offload: bool
    offload_optimizer: bool
    """Only its state, while the shards stay on the device. It adds nothing to `offload`."""
    flatten: bool
    multiple: int | None
    prefetch: int | None
    cache: int
    budget: int | None
    micro_batches: int
    ranks_per_host: int | None
    """None if all ranks share one."""
    lora_rank: int | None
    quantize: str | None
    hardware: Hardware

    @property
    def data_size(self) -> int:
        """How many ranks get batches of their own."""
        return self.world_size // self.tensor_parallel

    @property
    def shards(self) -> int:
        if self.strategy is ShardingStrategy.NO_SHARD:
            return 1
        return self.shard_group_size or self.data_size

    @property
    def replicas(self) -> int:
        return self.data_size // self.shards

    def host_of(self, data_rank: int) -> int:
        """The ranks that share a batch are neighbours."""
        return data_rank * self.tensor_parallel // self.ranks_per_host if self.ranks_per_host else 0

    def settings(self) -> Settings:
        """What `fully_shard` would make of these arguments on rank 0."""
        return Settings(
            api="fully_shard",
            strategy=self.strategy,
            shard_group=Group(tuple(range(self.shards))),
            replica_group=Group(tuple(range(0, self.data_size, self.shards))),
            data_ranks=tuple(range(self.data_size)),
            precision=self.precision,
            device=META,
            offload=self.offload,
            offload_optimizer=self.offload_optimizer and not self.offload,
            pin=False,
            flatten=self.flatten,
            multiple=self.multiple,
            prefetch=self.prefetch,
            cache=CacheSize(self.cache, memory=self.budget or 0),
        )
