"""`GradScaler`, which has no hooks."""

import functools
from collections.abc import Callable
from operator import attrgetter
from typing import Any

from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

initial_scale_of: Callable[[GradScaler], float] = attrgetter("_init_scale")


def watch_scalers(
    before: Callable[[GradScaler, Optimizer, Tensor, bool], None],
    after: Callable[[GradScaler, Optimizer, list[Tensor]], None],
) -> None:
    """Call these around each look for overflows, which also unscales the gradients.

    `before` gets the factor, and whether float16 gradients are allowed. `after` gets the flags that the
    scaler will decide by.
    """
    unscale = GradScaler._unscale_grads_

    @functools.wraps(unscale)
    def watched(
        scaler: GradScaler, optimizer: Optimizer, inv_scale: Tensor, found_inf: Tensor, allow_fp16: bool
    ) -> Any:
        before(scaler, optimizer, inv_scale, allow_fp16)
        flags = unscale(scaler, optimizer, inv_scale, found_inf, allow_fp16)
        after(scaler, optimizer, list(flags.values()))
        return flags

    GradScaler._unscale_grads_ = watched  # type: ignore[method-assign,assignment]
