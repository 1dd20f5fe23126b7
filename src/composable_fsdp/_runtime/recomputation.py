"""Lets a function that `torch.utils.checkpoint` runs again see the weights that it saw in forward.

When the call is made inside a unit's forward, as transformers makes it, the recomputation passes none of
that unit's hooks. `self.weight` would be the sharded parameter, in its stored dtype.
"""

import contextlib
import threading
from collections.abc import Callable
from typing import Any

from .._torch.autograd import wrap_recomputations
from .._torch.modules import untraced
from .barriers import anchored
from .runtime import live_runtimes
from .unit import Unit


def _gains(unit: Unit) -> bool:
    """Without casts the result is right either way, and a parent most often recomputes only a child."""
    precision = unit.settings.precision
    return bool(precision.param_dtype or precision.buffer_dtype) or not (unit.children or unit.settings.plain)


def _with_weights(run: Callable[..., Any]) -> Callable[..., Any]:
    innermost = (unit for runtime in live_runtimes() for unit in runtime.active[-1:])
    units = [unit for unit in innermost if unit.thread == threading.get_ident() and _gains(unit)]
    if not units:
        return run

    @untraced
    def run_again(*args: Any) -> Any:
        with contextlib.ExitStack() as stack:
            for unit in units:
                if (module := unit.module()) is not None:
                    with anchored(unit.lazy, args) if unit.lazy else contextlib.nullcontext():
                        stack.enter_context(unit.reopened(module))
            return run(*args)

    return run_again


def watch_recomputations() -> None:
    wrap_recomputations(_with_weights)
