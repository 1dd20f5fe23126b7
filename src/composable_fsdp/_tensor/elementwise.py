"""Operations in which each element depends only on the same element of the operands."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from .._torch.tensors import Operator, bump_versions, name_of, tensors_in
from .._tree import map_instances
from .agreement import computes_own_gradient, with_reduced_terms
from .fallback import on_full_tensors, targets_of, writes_first_argument
from .parameter import SHARD_HOLDERS, OffloadedParameter
from .pickled import SavedPart
from .sharded import ShardedTensor, Upcast, wrap
from .spec import ShardSpec
from .views import ShardedView
from .writes import before_write, local_shard_of

_OFFLOADED = {kind for kind in SHARD_HOLDERS if issubclass(kind, OffloadedParameter)}
OVERWRITES = {"copy_", "fill_", "zero_", "_foreach_copy_", "_foreach_zero_"}


def is_model_code(tensors: Iterable[Tensor]) -> bool:
    """Whether an operation is part of a model's computation, whose results must be plain tensors.

    Note [Two kinds of code]: an optimizer's `p * 2` should stay sharded and send nothing. A model's
    `p * 2` must not: autograd would carry shards of gradients, and ranks need not all run it.
    """
    recording = torch.is_grad_enabled()
    for tensor in tensors:
        if recording and (tensor.requires_grad or type(tensor) in _OFFLOADED):
            return True
        source: Any = tensor.source if type(tensor) is ShardedView else tensor
        if getattr(source, "_owner", None) and source._sharding.runtime.computing():
            return True
    return False


def _may_be_a_metric(tensors: list[Any], sharding: ShardSpec) -> bool:
    """Whether the operation may compute a rank's own metric, as `loss * temperature` under `no_grad` does.

    Its plain operand differs between the ranks, so the result can't be sharded.
    """
    if sharding.runtime.state.in_optimizer:
        return False
    has_number, is_scalar = any(map(_is_number, tensors)), math.prod(sharding.shape) == 1
    if any(getattr(tensor, "_owner", None) for tensor in tensors):
        return has_number or is_scalar
    return has_number and (is_scalar or sharding.runtime.computing())


def elementwise(func: Operator, args: Any, kwargs: Any) -> Any:
    """Runs on the local shards, if they line up. An in-place operation cuts a full operand to fit."""
    lead = args[0]
    if type(lead) in SHARD_HOLDERS and (local_shards := _local_arguments(args, kwargs, lead._sharding)):
        if writes_first_argument(func):
            before_write((lead,), (func, *args, *kwargs.values()))
            func(*local_shards, **kwargs)
            return lead
        tensors = [value for value in args if isinstance(value, Tensor)]
        if not is_model_code(tensors) and not _may_be_a_metric(tensors, lead._sharding):
            result = func(*local_shards, **kwargs)
            return (
                wrap(result, lead._sharding)
                if type(result) is Tensor
                else tuple(wrap(r, lead._sharding) for r in result)
            )
    return _mixed(func, args, kwargs)


def _local_arguments(args: Any, kwargs: Any, sharding: ShardSpec) -> list[Any] | None:
    """The local arguments in the common case, an optimizer's: all tensors belong to one parameter."""
    local_shards = []
    for value in args:
        if type(value) in SHARD_HOLDERS:
            if value._sharding is not sharding or (value._owner is not None and not value._owner.is_current):
                return None
            local_shards.append(value._local)
        elif isinstance(value, Tensor):
            return None
        else:
            local_shards.append(value)
    return None if kwargs and any(isinstance(value, Tensor) for value in kwargs.values()) else local_shards


def _mixed(func: Operator, args: Any, kwargs: Any) -> Any:
    tensors, targets = tensors_in(args, kwargs), targets_of(func, args, kwargs)
    lead = targets[0] if targets else next(t for t in tensors if isinstance(t, ShardedTensor))
    if not isinstance(lead, ShardedTensor) or isinstance(lead, ShardedView):
        return on_full_tensors(func, args, kwargs)
    sharding = lead._sharding
    if targets:
        local = all(
            _lines_up(t, sharding) or (not t.ndim and t is not lead and _is_step(func)) for t in targets
        )
        local = local and all(_lines_up(t, sharding) or _is_full_operand(t, lead) for t in tensors)
        local = local and not computes_own_gradient(func, tensors, lead)
    else:
        local = all(_lines_up(t, sharding) or _is_number(t) for t in tensors)
        local = local and not is_model_code(tensors) and not _may_be_a_metric(tensors, sharding)
    if not local:
        return on_full_tensors(func, args, kwargs)
    sharded = [target for target in targets if isinstance(target, ShardedTensor)]
    if targets:
        args = with_reduced_terms(func, args, lead)
    before_write(sharded, (func, *args, *kwargs.values()), overwrites=name_of(func) in OVERWRITES)
    local_shards = {
        id(t): lead._beside(t if _is_number(t) else local_shard_of(t, sharding))
        for t in tensors_in(args, kwargs)
    }
    local_shards.update({id(target): target._local for target in sharded})  # never a copy
    if name_of(func) == "copy_" and _is_number(args[1]):
        local_shards[id(args[1])] = local_shards[id(args[1])].expand(lead._local.shape)
    local_args, local_kwargs = map_instances(Tensor, lambda t: local_shards[id(t)], (args, kwargs))
    result = func(*local_args, **local_kwargs)
    if not targets:
        return map_instances(Tensor, lambda local_shard: wrap(local_shard, sharding), result)
    for target in sharded:
        if isinstance(target, Upcast) and not _is_step(func):
            target.store(local_shards[id(target)])
    originals = {id(local_shards[id(target)]): target for target in targets}
    return map_instances(Tensor, lambda local_shard: originals[id(local_shard)], result)


def _is_step(func: Operator) -> bool:
    """Whether `func` is a fused optimizer's step, which counts gradients and step numbers as outputs."""
    return name_of(func).startswith("_fused_")


def _lines_up(tensor: Tensor, sharding: ShardSpec) -> bool:
    return (
        isinstance(tensor, ShardedTensor) and type(tensor) is not ShardedView and tensor._sharding == sharding
    )


def _is_number(tensor: Tensor) -> bool:
    return not tensor.ndim and not isinstance(tensor, ShardedTensor | SavedPart)


def _is_full_operand(tensor: Tensor, lead: Tensor) -> bool:
    fits = tensor.ndim <= lead.ndim and all(
        size in (1, wanted)
        for size, wanted in zip(reversed(tensor.shape), reversed(lead.shape), strict=False)
    )
    return fits and not isinstance(tensor, ShardedTensor) and tensor.layout == torch.strided


def foreach(func: Operator, args: Any, kwargs: Any) -> Any:
    """Lists of tensors, as optimizers pass them. All entries that line up go through one call."""
    count = len(next(value for value in args if type(value) is list))
    if kwargs.get("found_inf") is not None:
        first = next(tensor for tensor in tensors_in(args, kwargs) if isinstance(tensor, ShardedTensor))
        first._await_scaling()
    if writes_first_argument(func) and not _is_step(func):
        # These kernels count their writes themselves, which they can't from below autograd.
        bump_versions(args[0])
    lists = [index for index, value in enumerate(args) if type(value) is list and len(value) == count]
    numbers = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
    if not all(map(_is_number, numbers)) or "out" in kwargs:
        return on_full_tensors(func, args, kwargs)
    columns = [index for index in lists if isinstance(args[index][0], Tensor)]
    if _is_step(func) and name_of(func) != "_fused_sgd_":
        columns.pop()  # the step numbers
    in_place = name_of(func).endswith("_")
    if not in_place and is_model_code(tensors_in(args, kwargs)):
        return on_full_tensors(func, args, kwargs)
    if (shardings := _common_shardings([args[index] for index in columns])) is not None:
        return _on_local_shards(func, args, kwargs, columns, shardings)

    def entries(rows: list[int]) -> list[Any]:
        return [[value[row] for row in rows] if i in lists else value for i, value in enumerate(args)]

    lined_up, plain, results = [], [], {}
    for row in range(count):
        cells = [[args[index][row]] for index in columns]
        if _common_shardings(cells) is not None:
            lined_up.append(row)
        elif not any(isinstance(cell, ShardedTensor) for (cell,) in cells):
            plain.append(row)
        elif result := elementwise(func, entries([row]), kwargs):
            results[row] = result[0]
    for rows, run in ((lined_up, foreach), (plain, _as_it_is)):
        if rows and (result := run(func, entries(rows), kwargs)):
            results.update(zip(rows, result, strict=True))
    return None if in_place else [results[row] for row in range(count)]


def _as_it_is(func: Operator, args: Any, kwargs: Any) -> Any:
    return func(*args, **kwargs)


def _common_shardings(columns: list[list[Any]]) -> list[ShardSpec] | None:
    if not all(SHARD_HOLDERS.issuperset(map(type, column)) for column in columns):
        return None
    first, *others = ([tensor._sharding for tensor in column] for column in columns)
    return first if all(shardings == first for shardings in others) else None


def _on_local_shards(
    func: Operator, args: Any, kwargs: Any, columns: list[int], shardings: list[ShardSpec]
) -> Any:
    name, local = name_of(func), list(args)
    if in_place := name.endswith("_"):
        operands = [args[index] for index in columns] if _is_step(func) else args  # without the step counts
        before_write(args[0], (func, *operands, *kwargs.values()), overwrites=name in OVERWRITES)
    for index in columns:
        is_written = in_place and (index == 0 or _is_step(func))
        local[index] = [
            tensor._local if is_written or tensor._owner is None else tensor._current()
            for tensor in args[index]
        ]
    local = [args[columns[0]][0]._beside(value) if type(value) is Tensor else value for value in local]
    result = func(*local, **kwargs)
    return None if in_place else list(map(wrap, result, shardings))
