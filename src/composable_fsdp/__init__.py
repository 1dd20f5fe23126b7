"""Fully sharded data-parallel training for plain PyTorch programs."""

from ._api.accumulate import accumulate
from ._api.clipping import clip_grad_norm_
from ._api.join import join
from ._api.recompute import checkpoint_module
from ._api.sharding import fully_shard, replicate
from ._api.summon import summon_full_params
from ._api.training import no_sync
from ._checkpoint import (
    CheckpointManager,
    LoadResult,
    full_state_dict,
    iter_full_state,
    load_checkpoint,
    load_full_state_dict,
    load_pretrained,
    load_sharded_state_dict,
    save_checkpoint,
    sharded_state_dict,
)
from ._distribute.api import distribute_optimizer
from ._errors import CheckpointError, RankMismatchError, ShardingError
from ._offload.sleep import offloaded
from ._options import CPUOffload, MixedPrecision, PostLocalSGD, ShardingStrategy
from ._planner import Plan, plan
from ._profile import profile
from ._runtime.units.state import _FSDPState, _get_fsdp_states

__all__ = [
    "CPUOffload",
    "CheckpointError",
    "CheckpointManager",
    "LoadResult",
    "MixedPrecision",
    "Plan",
    "PostLocalSGD",
    "RankMismatchError",
    "ShardingError",
    "ShardingStrategy",
    "_FSDPState",
    "_get_fsdp_states",
    "accumulate",
    "checkpoint_module",
    "clip_grad_norm_",
    "distribute_optimizer",
    "full_state_dict",
    "fully_shard",
    "iter_full_state",
    "join",
    "load_checkpoint",
    "load_full_state_dict",
    "load_pretrained",
    "load_sharded_state_dict",
    "no_sync",
    "offloaded",
    "plan",
    "profile",
    "replicate",
    "save_checkpoint",
    "sharded_state_dict",
    "summon_full_params",
]
