"""What happens when a `GradScaler` is about to unscale an optimizer's gradients."""

import weakref
from typing import Any

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from ..._errors import ShardingError
from ..._tensor.parameter import LowPrecisionParameter
from ..._torch.modules import never_compiled
from ..runtime import Runtime
from ..units.lookup import unit_of
from ..units.param import ManagedParam, managed_of
from .optimizers import params_of
from .replicas import has_equal_replicas

first_uses: weakref.WeakKeyDictionary[GradScaler, list[Any]] = weakref.WeakKeyDictionary()
"""When and for which parameters each scaler was first used. `join` pairs the ranks' scalers by it."""


@never_compiled
def before_unscaling(scaler: GradScaler, optimizer: Optimizer, factor: Tensor, allows_float16: bool) -> None:
    by_runtime: dict[Runtime, list[ManagedParam]] = {}
    for param in params_of(optimizer):
        if isinstance(param, LowPrecisionParameter) and not allows_float16:
            _refuse_float16(param)
        if managed := managed_of(param):
            by_runtime.setdefault(managed.runtime, []).append(managed)
    for runtime, members in by_runtime.items():
        if scaler not in first_uses:
            first_uses[scaler] = [runtime.clock, sum(managed.key for managed in members)]
        if runtime.observer:
            runtime.observer.observe_scaler(scaler)
        # The rule for sharded gradients compares the factor itself.
        if any(unit and has_equal_replicas(unit) for unit in set(map(unit_of, members))):
            runtime.require_equal("the gradients by GradScaler's scale", factor)


def _refuse_float16(param: LowPrecisionParameter) -> None:
    if param.grad is not None and param.grad.dtype == torch.float16:
        raise ShardingError(
            f"GradScaler can't unscale the float16 gradient of {param._sharding.name}. "
            "Set keep_low_precision_grads=False, or train in bfloat16, which needs no scaler."
        )
