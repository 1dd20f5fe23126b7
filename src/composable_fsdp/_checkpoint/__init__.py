"""State dicts and files. docs/checkpoint-format.md describes the files."""

from .._torch import workers
from . import dcp
from .load import load_checkpoint
from .manager import CheckpointManager
from .model import LoadResult
from .pretrained import load_pretrained
from .save import save_checkpoint
from .state_dicts import full_state_dict, load_full_state_dict, load_sharded_state_dict, sharded_state_dict
from .streaming import iter_full_state

__all__ = [
    "CheckpointManager",
    "LoadResult",
    "full_state_dict",
    "iter_full_state",
    "load_checkpoint",
    "load_full_state_dict",
    "load_pretrained",
    "load_sharded_state_dict",
    "save_checkpoint",
    "sharded_state_dict",
]

dcp.install()
workers.install()
