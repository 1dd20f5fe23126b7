"""Lets a function that `torch.utils.checkpoint` runs again see the weights that it saw in forward.

When the call is made inside a unit's forward, as transformers makes it, the recomputation passes none of
that unit's hooks. `self.weight` would be the sharded parameter, in its stored dtype.
"""

import contextlib
from collections.abc import Callable
from typing import Any

from ..._torch.modules import untraced
from .lookup import HOOKS
from .unit import Unit


def with_weights(unit: Unit, run: Callable[..., Any]) -> Callable[..., Any]:
    @untraced
    def run_again(*args: Any) -> Any:
        module = unit.module()
        with contextlib.nullcontext() if module is None else vars(module)[HOOKS].reopened(args):
            return run(*args)

    return run_again
