"""Chooses the rule for each operation on a sharded tensor."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._errors import ShardingError
from .._facade import rules as facade_rules
from .._facade import tensors as facade
from .._torch.dtensor import dtensor_type
from .._torch.frames import in_module_cast
from .._torch.modules import never_compiled, untraced
from .._torch.tensors import CHANNELS_LAST, COMPOSITE, Operator, is_traced, mutated_arguments, name_of
from .._xla.devices import is_lazy
from . import clipping, compiled, factories, reductions
from .elementwise import elementwise, foreach, is_model_code
from .fallback import on_full_tensors, users_collective
from .recording import record
from .sharded import ShardedTensor, wrap
from .unreduced import Unreduced
from .views import ShardedView, view
from .writes import after_writes, assign_data, written

Rule = Callable[[Operator, Any, Any], Any]

observers: list[Callable[[Operator, Any, Any], None]] = []
"""Each observer is told of every operation before it runs."""

_DEVICE = torch.ops.prim.device.default
_UNTAGGED_ELEMENTWISE = {
    "copy_",
    "fill_",
    "zero_",
    "masked_fill",
    "masked_fill_",
    "floor_divide",
    "floor_divide_",
}
_FOREACH_REDUCTIONS = {"_foreach_max", "_foreach_powsum", "_foreach_mm"}
_FUSED = {"_fused_adam_", "_fused_adamw_", "_fused_adagrad_", "_fused_sgd_"}
_LIKE = {f"{kind}_like" for kind in ("empty", "zeros", "ones", "full", "rand", "randn", "randint")}
_NEW = {"new_empty", "new_zeros", "new_ones", "new_full", "new_empty_strided"}
_RANDOM = {
    f"{kind}_"
    for kind in [
        "uniform",
        "normal",
        "bernoulli",
        "random",
        "exponential",
        "cauchy",
        "log_normal",
        "geometric",
    ]
}


def _convert(func: Operator, args: Any, kwargs: Any) -> Any:
    """`clone` and `to`. Local shards are always contiguous, whatever memory format is asked for."""
    (tensor,) = args
    if kwargs.get("device") == torch.device("meta") and not tensor._sharding.facade:
        return torch.empty(tensor.shape, dtype=kwargs.get("dtype") or tensor.dtype, device="meta")
    if isinstance(tensor, ShardedView) or is_model_code([tensor]):
        return on_full_tensors(func, args, kwargs)
    kwargs = dict(kwargs)
    memory_format = kwargs.pop("memory_format", None)
    # A cast need not materialize a model that is about to be loaded.
    uninitialized = tensor._owner is not None and tensor._owner.uninitialized and in_module_cast()
    result = wrap(
        func(tensor._local if uninitialized else tensor._current().detach(), **kwargs), tensor._sharding
    )
    result._uninitialized = uninitialized
    if memory_format in CHANNELS_LAST.values() and not is_lazy(tensor.device):
        result._memory_format = memory_format
    return result


def _put(func: Operator, args: Any, kwargs: Any) -> Any:
    """`tensor[mask] = number`, which Rprop uses, is elementwise."""
    tensor, (mask, *more), value, *accumulate = args
    is_mask = isinstance(mask, ShardedTensor) and mask.dtype == torch.bool and mask.shape == tensor.shape
    if not is_mask or more or value.ndim or any(accumulate) or kwargs:
        return on_full_tensors(func, args, kwargs)
    return elementwise(torch.ops.aten.masked_fill_.Tensor, (tensor, mask, value), {})


def _same_size(func: Operator, args: Any, kwargs: Any) -> bool:
    return bool(args[0].shape == args[1].shape)


def _always(func: Operator, args: Any, kwargs: Any) -> bool:
    return True


def _in_place_view(func: Operator, args: Any, kwargs: Any) -> Any:
    if not isinstance(args[0], ShardedTensor):
        return on_full_tensors(func, args, kwargs)
    raise ShardingError(
        f"{func} would change the shape or the storage of {args[0]._sharding.name} in place, "
        "and it is sharded. "
        f"Assign to its .data instead.{args[0]._hint_for_optimizers()}"
    )


_BY_NAME: dict[str, Rule] = {
    "clone": _convert,
    "_to_copy": _convert,
    "index_put_": _put,
    "is_same_size": _same_size,
    "_has_compatible_shallow_copy_type": _always,
    "_foreach_norm": clipping.foreach_norms,
    "_amp_foreach_non_finite_check_and_unscale_": reductions.unscale,
    **dict.fromkeys(_LIKE, factories.like),
    **dict.fromkeys(_NEW, factories.new),
    **dict.fromkeys(_RANDOM, factories.random_fill),
    **dict.fromkeys(_UNTAGGED_ELEMENTWISE, elementwise),
    **dict.fromkeys(_FOREACH_REDUCTIONS, on_full_tensors),
    **dict.fromkeys(_FUSED, foreach),
}


_TRACEABLE = {"detach", "alias", "empty_like", "zeros_like", "ones_like", "full_like"}
_ON_LOCAL_SHARDS = frozenset({elementwise, foreach, _convert})
_FILLS = frozenset({factories.like, factories.new, factories.random_fill})
_RECORDED = _ON_LOCAL_SHARDS | _FILLS | {on_full_tensors, _put}


@functools.cache
def rule_for(func: Operator) -> Rule:
    name = name_of(func)
    if func.namespace == "c10d":
        return users_collective
    if func is torch.ops.aten._foreach_mul_.Tensor:
        return clipping.foreach_scale
    if name in _BY_NAME:
        return _BY_NAME[name]
    if torch.Tag.inplace_view in func.tags:
        return _in_place_view
    if func.has_kernel_for_dispatch_key(COMPOSITE):
        return _decompose
    if func.is_view:
        return view
    if name.startswith("_foreach_"):
        return foreach
    if (
        torch.Tag.pointwise in func.tags
        and torch.Tag.nondeterministic_seeded not in func.tags
        and name != "equal"
    ):
        return elementwise
    return (
        reductions.reduction if name in reductions.NAMES and not mutated_arguments(func) else on_full_tensors
    )


def _decompose(func: Operator, args: Any, kwargs: Any) -> Any:
    """Inference mode hands over `to`, `reshape` and their kin before torch has broken them down."""
    return func.decompose(*args, **kwargs)


def _is_being_traced(args: Any) -> bool:
    for value in args:
        first = value[0] if type(value) is list and value else value
        if type(first) in compiled.KINDS:
            return is_traced(first._local)
    return False


_dtensor_type: type | None = None
"""`DTensor`, once any tensor has the facade. See Note [DTensor facade]."""
_SEQUENCES = list, tuple
_NEED_NO_VALUES = frozenset({_convert, _always, _same_size, _decompose, view, factories.like})


def expect_facades() -> None:
    global _dtensor_type
    if not _dtensor_type:
        facade.install()
        _dtensor_type = dtensor_type()


def _rule_for_facades(func: Operator, types: Any, args: Any, kwargs: Any) -> Rule:
    rule, lead = rule_for(func), args[0]
    if type(lead) is list:
        lead = lead[0]
    if getattr(lead, "is_meta", False) and rule not in _NEED_NO_VALUES and facade.facade_of(lead):
        return facade_rules.without_values
    if _dtensor_type in types and rule is not _always and facade_rules.is_beside_dtensors(args, kwargs):
        return facade_rules.on_dtensors
    return rule


@never_compiled
@untraced
def _dispatch(cls: type, func: Operator, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    if func is _DEVICE:
        return args[0]._native_device()
    kwargs = kwargs or {}
    if Unreduced in types:
        return NotImplemented
    if _is_being_traced(args):
        is_local = (
            rule_for(func) in (*_ON_LOCAL_SHARDS, clipping.foreach_scale) or name_of(func) in _TRACEABLE
        )
        return compiled.trace(func, args, kwargs, is_elementwise=is_local)
    for observer in observers:
        observer(func, args, kwargs)
    try:
        rule = _rule_for_facades(func, types, args, kwargs) if _dtensor_type else rule_for(func)
        result = rule(func, args, kwargs)
        if rule in _RECORDED:
            record(func, args, kwargs, result, reads_first=rule not in _FILLS)
        if _dtensor_type and type(result[0] if type(result) in _SEQUENCES and result else result) is Tensor:
            facade.give_facade_to_result(result, func, args, kwargs)
        return result
    finally:
        if written.owners:
            after_writes()


ShardedTensor.__torch_dispatch__ = classmethod(_dispatch)  # type: ignore[assignment]
ShardedTensor._assign_data = assign_data
compiled.install()
