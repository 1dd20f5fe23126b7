"""torch's `MixedPrecisionPolicy`, whose `param_dtype_override_fn` exempts parameters from the cast."""

import contextlib
from collections.abc import Collection, Iterator
from typing import Any

from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecisionPolicy

from .._api import arguments
from .._options import MixedPrecision
from .._runtime.setup.scope import EXEMPT_PARAMS
from .._runtime.units.lookup import unit_around
from .._torch.modules import parameters_of
from ._state import ArgumentError


def precision_of(policy: Any) -> MixedPrecision:
    is_torchs = isinstance(policy, MixedPrecisionPolicy)
    return arguments.precision_of_policy(policy) if is_torchs else arguments.precision_of(policy)


@contextlib.contextmanager
def exempting(root: nn.Module, policy: Any, ignored: Collection[int]) -> Iterator[None]:
    """Mark the parameters that the policy exempts on their modules, and take that back if the block raises.

    A mark on the module lasts through a deep copy, and through a load that replaces the parameter.
    """
    if getattr(policy, "param_dtype_override_fn", None) is None:
        yield
        return
    modules = [module for module in root.modules() if not unit_around(module)]
    params = {id(param): param for module in modules for param in module.parameters(recurse=False)}
    exempt = {key for key, param in params.items() if key not in ignored and _is_exempt(param, policy)}
    for module in modules:
        if keys := {key for key, param in parameters_of(module).items() if id(param) in exempt}:
            vars(module)[EXEMPT_PARAMS] = keys
    try:
        yield
    except BaseException:
        for module in modules:
            if not unit_around(module):
                vars(module).pop(EXEMPT_PARAMS, None)
        raise


def _is_exempt(param: Tensor, policy: Any) -> bool:
    chosen = policy.param_dtype_override_fn(param)
    if chosen is None or chosen is policy.param_dtype:
        return False
    if chosen is not param.dtype:
        raise ArgumentError(
            f"param_dtype_override_fn gave {chosen!r} for a parameter of shape {tuple(param.shape)}. It must "
            f"give None, param_dtype ({policy.param_dtype}) or the parameter's own dtype ({param.dtype})."
        )
    return True
