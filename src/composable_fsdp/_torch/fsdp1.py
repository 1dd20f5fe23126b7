"""Tells a program when it uses FSDP1 and expects this library. FSDP1 is neither imported nor patched."""

import functools
import traceback
import warnings

from torch import nn
from torch.distributed._composable_state import _module_state_mapping, _State

from .._errors import ShardingError

_HOME = "torch.distributed.fsdp.fully_sharded_data_parallel"
_FOR_STATE = (
    "Use composable_fsdp's full_state_dict and load_full_state_dict, sharded_state_dict, or save_checkpoint."
)
_FOR_OPTIMIZERS = (
    "Use composable_fsdp's save_checkpoint and load_checkpoint, or get_optimizer_state_dict and "
    "set_optimizer_state_dict of torch.distributed.checkpoint.state_dict."
)
_ADVICE = {
    "summon_full_params": "Use composable_fsdp.summon_full_params.",
    **dict.fromkeys(("state_dict_type", "set_state_dict_type", "get_state_dict_type"), _FOR_STATE),
    **dict.fromkeys(("optim_state_dict", "optim_state_dict_to_load"), _FOR_OPTIMIZERS),
    **dict.fromkeys(("full_optim_state_dict", "sharded_optim_state_dict"), _FOR_OPTIMIZERS),
    **dict.fromkeys(("shard_full_optim_state_dict", "scatter_full_optim_state_dict"), _FOR_OPTIMIZERS),
    "flatten_sharded_optim_state_dict": _FOR_OPTIMIZERS,
}
"""By the name of FSDP1's static method. `fsdp_modules` is rightly empty, and torch itself asks it."""
_NO_ENGINE = _State()


def refuse_static_methods(modules: list[nn.Module]) -> None:
    """They look for FSDP1's state in torch's registry, and do nothing where they find none.

    The registry holds a weak reference for each module. Ours is a function that sees who calls it.
    """
    for module in modules:
        _module_state_mapping.setdefault(module, functools.partial(_state_of, type(module).__name__))  # type: ignore[arg-type]


def _state_of(name: str) -> _State:
    stack = [
        frame.f_code.co_name
        for frame, _ in traceback.walk_stack(None)
        if frame.f_globals.get("__name__") == _HOME
    ]
    if called := [method for method in stack if method in _ADVICE]:
        raise ShardingError(
            f"FullyShardedDataParallel.{called[-1]} is for FSDP1's models, and would do nothing for this "
            f"{name}, which composable-fsdp has sharded. {_ADVICE[called[-1]]}"
        )
    return _NO_ENGINE


def warn_of_wrapper(module: nn.Module, name: str, value: object) -> None:
    """A hook for new submodules, while the adapter for FSDP2 is installed."""
    if name == "_fsdp_wrapped_module" and any(kind.__module__ == _HOME for kind in type(module).__mro__):
        warnings.warn(
            "This program uses FullyShardedDataParallel (FSDP1), which still runs on torch's engine: "
            "composable-fsdp's adapter replaces only FSDP2's fully_shard. Set your library's FSDP "
            "version to 2, or call composable_fsdp.fully_shard(model, policy=auto_wrap_policy).",
            stacklevel=1,  # Python then shows it once, and not for each unit.
        )
