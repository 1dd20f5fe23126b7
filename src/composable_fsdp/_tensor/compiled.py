"""Lets `torch.compile` trace an optimizer's arithmetic on local shards, through `__tensor_flatten__`.

A compiled graph writes to the local shards and calls none of our rules. That is safe only inside an
optimizer's step, whose hooks check and announce all its writes at once. Anywhere else the compiler is shown
an opaque object, and breaks the graph. It also breaks the graph at an operation that would need the other
ranks.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from .._layout import Cut
from .._torch.frames import in_module_cast
from .._torch.tensors import Operator, is_traced, make_wrapper, name_of, tensors_in, untraceable
from .._tree import map_instances
from .fallback import targets_of
from .parameter import ShardedParameter
from .sharded import ShardedTensor
from .spec import ShardSpec
from .writes import before_write

KINDS = ShardedTensor, ShardedParameter


@dataclasses.dataclass(frozen=True)
class _Context:
    """The compiler reuses a graph for tensors whose contexts are equal.

    A cut by rows is left out, since it follows from the shape.
    """

    kind: type[ShardedTensor]
    ranks: tuple[int, ...]
    flat_cut: Cut | None
    updating: bool
    example: ShardSpec = dataclasses.field(compare=False, repr=False)


def _context_of(tensor: ShardedTensor, kind: type[ShardedTensor] | None = None) -> _Context:
    sharding = tensor._sharding
    flat_cut = sharding.cut if sharding.cut.flat else None
    return _Context(
        kind or type(tensor),
        sharding.topology.shard_ranks,
        flat_cut,
        sharding.runtime.state.updating,
        sharding,
    )


def _flatten(tensor: ShardedTensor) -> tuple[list[str], _Context]:
    context = _context_of(tensor)
    if type(tensor) is ShardedParameter and context.updating and not is_traced(tensor._local):
        tensor._sharding.is_compiled = ShardSpec.any_is_compiled = True
        tensor._show_native_grad(True)
    return ["_traced_shard"], context


def _compiled_shard(tensor: ShardedTensor) -> Tensor:
    """The local shard, for a compiled graph that may write to it. In a step, that write is announced."""
    if tensor._owner is not None and tensor._sharding.runtime.state.updating:
        before_write([tensor.data], counted=False)  # type: ignore[list-item]
    return tensor._local


def _unflatten(inner: dict[str, Tensor], context: _Context, shape: Any, strides: Any) -> ShardedTensor:
    local_shard, sharding = inner["_traced_shard"], context.example
    tensor: ShardedTensor = make_wrapper(
        context.kind,
        shape,
        strides=strides,
        dtype=local_shard.dtype,
        device=local_shard.device,
        guarded=not is_traced(local_shard),
    )
    if not is_traced(local_shard) and tuple(shape) != sharding.cut.shape:
        sharding = dataclasses.replace(sharding, cut=Cut.by_rows(tuple(shape), sharding.cut.ranks))
    tensor._local, tensor._sharding = local_shard, sharding
    return tensor


class _OnlyInAStep:
    """A descriptor that gives a tensor `__tensor_unflatten__` only while it may be traced.

    The compiler asks the tensor whether it has that method, and then calls the one on the class.
    """

    def __get__(self, tensor: ShardedTensor | None, kind: type) -> Callable[..., Any]:
        if tensor is None or (type(tensor) in KINDS and _is_traceable(tensor)):
            return _unflatten
        raise AttributeError("__tensor_unflatten__")


def _is_traceable(tensor: ShardedTensor) -> bool:
    sharding = tensor._sharding
    return is_traced(tensor._local) or (
        sharding.runtime.state.updating and not sharding.region and not in_module_cast()
    )


def _lead_of(tensors: list[Tensor]) -> ShardedTensor | None:
    """The first sharded tensor, if all the others are cut like it or are scalars."""
    sharded = [tensor for tensor in tensors if isinstance(tensor, ShardedTensor)]
    if not sharded or any(tensor.ndim for tensor in tensors if not isinstance(tensor, ShardedTensor)):
        return None
    lead, context = sharded[0], _context_of(sharded[0], ShardedTensor)
    lines_up = all(t.shape == lead.shape and _context_of(t, ShardedTensor) == context for t in sharded)
    return lead if lines_up else None


def _like(lead: Any, local_shard: Tensor) -> Tensor:
    return _unflatten(
        {"_traced_shard": local_shard}, _context_of(lead, ShardedTensor), lead.shape, lead.stride()
    )


def trace(func: Operator, args: Any, kwargs: Any, *, is_elementwise: bool) -> Any:
    """Runs an operation on the fake tensors with which the compiler traces local shards.

    Each result is sharded like its first sharded operand. A `foreach` has one such operand for each item.
    """
    lists = [value for value in args if isinstance(value, list | tuple)]
    is_foreach = name_of(func).startswith("_foreach_")
    shared = [value for value in args if not isinstance(value, list | tuple)]
    calls = [(*items, *shared) for items in zip(*lists, strict=True)] if is_foreach else [args]
    leads = [_lead_of(tensors_in(call, kwargs)) for call in calls]
    targets = targets_of(func, args, kwargs)
    is_local = is_elementwise and all(lead is not None for lead in leads)
    if not is_local or not all(isinstance(target, ShardedTensor) for target in targets):
        raise untraceable(func)
    local_args, local_kwargs = map_instances(ShardedTensor, lambda tensor: tensor._local, (args, kwargs))
    result = func(*local_args, **local_kwargs)
    if targets:
        return None if result is None else targets[0]
    if is_foreach:
        return list(map(_like, leads, result))
    return map_instances(Tensor, functools.partial(_like, leads[0]), result)


def install() -> None:
    members = {
        "__tensor_flatten__": _flatten,
        "__tensor_unflatten__": _OnlyInAStep(),
        "_traced_shard": property(_compiled_shard),
    }
    for name, member in members.items():
        setattr(ShardedTensor, name, member)
