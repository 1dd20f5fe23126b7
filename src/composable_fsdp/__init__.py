"""Fully sharded data-parallel training for plain PyTorch programs."""

from ._api.join import join
from ._api.recompute import checkpoint_module
from ._api.sharding import fully_shard, replicate
from ._api.summon import summon_full_params
from ._api.training import clip_grad_norm_, no_sync
from ._errors import CheckpointError, RankMismatchError, ShardingError
from ._options import CPUOffload, MixedPrecision, PostLocalSGD, ShardingStrategy
from ._runtime.state import _FSDPState, _get_fsdp_states

__all__ = [
    "CPUOffload",
    "CheckpointError",
    "MixedPrecision",
    "PostLocalSGD",
    "RankMismatchError",
    "ShardingError",
    "ShardingStrategy",
    "_FSDPState",
    "_get_fsdp_states",
    "checkpoint_module",
    "clip_grad_norm_",
    "fully_shard",
    "join",
    "no_sync",
    "replicate",
    "summon_full_params",
]
