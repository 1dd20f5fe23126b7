"""`install` and `uninstall`: torch's functions lead to ours, in every module that has imported them."""

import contextlib
import functools
import logging
import os
from collections.abc import Callable
from typing import Any

from torch.distributed import fsdp
from torch.nn.modules.module import register_module_module_registration_hook

from .._torch.fsdp import DEFINITIONS
from .._torch.fsdp1 import warn_of_wrapper
from .._torch.heap import globals_with, holders_of
from .._transport.nccl import ask_for_launch_order
from . import _module, _sharding

_log = logging.getLogger("composable_fsdp.fsdp2")


def _replacement(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps `function` in a new object, so that `uninstall` leaves alone what a program imported from us."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    return call


class _Names:
    """torch's functions and their replacements. As globals of this module they would be replaced too."""

    def __init__(self) -> None:
        ours = _sharding.fully_shard, _module.register_fsdp_forward_method, _module.share_comm_ctx
        named = {function.__name__: function for function in ours if hasattr(fsdp, function.__name__)}
        self.torchs = [getattr(fsdp, name) for name in named]
        self.ours = list(map(_replacement, named.values()))
        self.is_installed = False
        self.watching = contextlib.ExitStack()


_names = _Names()


def _replace(old: list[Any], new: list[Any]) -> None:
    """The module that defines torch's functions keeps them, since they refer to themselves by name."""
    replacements = dict(zip(map(id, old), new, strict=True))
    for names in globals_with(old):
        if names is not DEFINITIONS:
            names.update(
                {name: replacements[id(value)] for name, value in names.items() if id(value) in replacements}
            )


def install() -> list[str]:
    """Make `torch.distributed.fsdp.fully_shard` and its companions ours, also where already imported.

    Returns:
        What still holds torch's `fully_shard` and can't be changed, such as a `functools.partial` or a
        default argument. It is logged too.
    """
    ask_for_launch_order()  # The program's first barrier would make it too late.
    _replace(_names.torchs, _names.ours)
    if not _names.is_installed:
        _names.is_installed = True
        _names.watching.enter_context(register_module_module_registration_hook(warn_of_wrapper))
        level = logging.WARNING if os.environ.get("RANK", "0") == "0" else logging.INFO
        _log.log(level, "composable-fsdp is installed: torch's fully_shard now runs on its engine.")
    missed = holders_of(_names.torchs[0], apart_from=[_names.torchs, DEFINITIONS])
    if missed:
        _log.warning(
            "composable-fsdp missed these, which still lead to torch's FSDP2: %s.", "; ".join(missed)
        )
    return missed


def uninstall() -> None:
    """Undo `install`, also in modules that were imported since. Models that are sharded stay ours."""
    _replace(_names.ours, _names.torchs)
    _names.watching.close()
    _names.is_installed = False
