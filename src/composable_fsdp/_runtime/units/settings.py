"""The checked arguments of one call of `fully_shard` or `replicate`."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from ..._facade.setup import FacadeSettings
from ..._options import MixedPrecision, ShardingStrategy
from ..._transport.context import Group
from ..memory.size import CacheSize


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Shared by all units of one call. A unit that is to change one gets a copy."""

    api: str
    strategy: ShardingStrategy
    shard_group: Group
    replica_group: Group
    data_ranks: tuple[int, ...]
    """All ranks of the mesh, in ascending order."""
    pipeline_ranks: tuple[int, ...] = ()
    """If the mesh was cut from one with a dimension `pp`, this rank and its peers along that."""
    has_dtensors: bool = False
    """Whether the module has DTensors. The runtime then has the ranks of their meshes too."""
    precision: MixedPrecision
    device: torch.device | None = None
    offload: bool = False
    offload_optimizer: bool = False
    """Whether the optimizer's state is on the host, although the shards are not."""
    pin: bool = True
    param_init_fn: Callable[[nn.Module], object] | None = None
    sync_module_states: bool = False
    flatten: bool = False
    multiple: int | None = None
    prefetch: int | None = None
    cache: CacheSize = field(default_factory=CacheSize)
    share_size: int | None = None
    """FSDP2's `reshard_after_forward=n`: after forward the weights stay sharded over this many ranks."""
    mean: bool = True
    divisor: float | None = None
    local_group: Group | None = None
    local_from: int | None = None
    """Post-local SGD: after this many backward passes, `local_group` takes the place of `replica_group`."""
    facade: FacadeSettings | None = None

    @functools.cached_property
    def plain(self) -> bool:
        """Whether the parameters stay plain tensors, which can't have a gradient of another dtype."""
        return self.api == "replicate" and not (self.precision.keep_low_precision_grads or self.has_dtensors)

    def signature(self) -> dict[str, str]:
        """What must be equal on all ranks, by the name of its keyword."""
        return {
            "function": self.api,
            "strategy": self.strategy.name,
            "mesh shape": f"{len(self.replica_group.ranks)} by {len(self.shard_group.ranks)}",
            "mixed_precision": repr(self.precision),
            "cpu_offload": repr(self.offload),
            "offload_optimizer": repr(self.offload_optimizer),
            "sync_module_states": repr(self.sync_module_states),
            "flatten_parameters": repr(self.flatten),
            "shard_size_multiple": repr(self.multiple),
            "prefetch": repr(self.prefetch),
            "weight_cache": "auto" if self.cache.auto else f"{self.cache.bytes} bytes",
            "memory": repr(self.cache.memory),
            "reshard_after_forward": repr(self.share_size),
            "reduce_op": "mean" if self.mean else "sum",
            "gradient_divisor": repr(self.divisor),
            "post_local_sgd start_step": repr(self.local_from),
        }

    def __deepcopy__(self, memo: dict[int, Any]) -> "Settings":
        return self
