"""Lets a function that `torch.utils.checkpoint` runs again see the weights that it saw in forward.

When the call is made inside a unit's forward, as transformers makes it, the recomputation passes none of
that unit's hooks. `self.weight` would be the sharded parameter, in its stored dtype.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from ..._torch.autograd import WrappingRecomputations
from ..._torch.modules import untraced
from .lookup import HOOKS
from .unit import Unit


def reopening_for_recomputations(unit: Unit) -> WrappingRecomputations:
    """A context for the unit's forward.

    Without casts the result is right either way, and a parent most often recomputes only a child. So a
    parent or a replica is opened again only if it casts.
    """
    precision = unit.settings.precision
    gains = precision.param_dtype or precision.buffer_dtype or not (unit.children or unit.settings.plain)
    return WrappingRecomputations(functools.partial(_with_weights, unit) if gains else None)


def _with_weights(unit: Unit, run: Callable[..., Any]) -> Callable[..., Any]:
    @untraced
    def run_again(*args: Any) -> Any:
        module = unit.module()
        with contextlib.nullcontext() if module is None else vars(module)[HOOKS].reopened(args):
            return run(*args)

    return run_again
