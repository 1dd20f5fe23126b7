"""What TRL's trainers need beyond `Trainer`. TRL is not imported here."""

import functools
import hashlib
import sys
from collections.abc import Callable
from typing import Any

from torch import nn

from ..._api.training import units_of
from ..._checkpoint import iter_full_state
from ..._checkpoint.tensorfile import chunks_of
from ..._errors import ShardingError


def let_trl_hash_shards(trainer_class: type) -> None:
    """TRL names its cache of reference log-probabilities by a hash of the weights, taken by NumPy."""
    for base in trainer_class.__mro__:
        names = vars(sys.modules[base.__module__]) if base.__module__.startswith("trl.") else {}
        if "hash_module" in names and not isinstance(names["hash_module"], functools.partial):
            names["hash_module"] = functools.partial(_hash, names["hash_module"])


def _hash(of_plain: Callable[[nn.Module], str], model: nn.Module) -> str:
    if not units_of(model, "TRL"):
        return of_plain(model)
    total = hashlib.sha256()
    for _, tensor in iter_full_state(model, device="cpu"):
        total.update(str(tensor.dtype).encode())
        for chunk in chunks_of(tensor):
            total.update(chunk)
    return total.hexdigest()


def refuse_settings(trainer: str, args: Any) -> None:
    if getattr(args, "use_vllm", False):
        raise ShardingError(
            f"{trainer} can't have use_vllm: TRL would hand vLLM one rank's shards as the weights. Let the "
            "model generate, or run TRL's own FSDP settings through composable_fsdp.fsdp2."
        )
