"""What happens when a plain tensor, of which each rank has its own, goes into a sharded one.

Note [The rule for writes]:

1. Assigned, copied or added to a `.grad`, it is that rank's gradient, and is reduced like any other.
2. Anywhere else it must be equal on all ranks, or all ranks raise. So must a number, wherever it goes.

The ranks compare fingerprints at a later sync point, so that the host never waits for the device.
"""

import functools
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from .._torch.dtensor import is_dtensor
from .._torch.tensors import Operator, Unobserved, mutated_arguments, name_of
from .._tree import map_instances
from .pickled import SavedPart
from .sharded import ShardedTensor
from .spec import ShardSpec

EQUAL_ON_ALL_RANKS = "_fsdp_equal"
"""The attribute that marks a tensor which the library computed alike on all ranks. It is not compared."""

_TAKE_A_TERM = {"copy_", "add_", "sub_"}
_COMPUTE_A_TERM = {
    *("addmm_", "addmv_", "addr_", "addbmm_", "baddbmm_", "addcmul_", "addcdiv_", "lerp_"),
    *("index_add_", "index_copy_", "index_put_", "scatter_add_"),
}


def is_plain(tensor: Tensor) -> bool:
    """Whether `tensor` is a full tensor that this rank computed by itself, so that ranks may differ."""
    if isinstance(tensor, ShardedTensor | SavedPart) or is_dtensor(tensor):
        return False
    return not hasattr(tensor, EQUAL_ON_ALL_RANKS)


def require_equal(target: ShardedTensor, operands: Iterable[Any]) -> None:
    """Have the ranks compare the tensors among `operands`, which are going into `target`."""
    sharding = target._sharding
    if sharding.runtime.state.materializing:
        return
    name = f"{sharding.name}.grad" if target._is_gradient else sharding.name
    if not (is_watched := target._is_watched):
        name = f"a tensor like {name}"
    for value in operands:
        for operand in value if type(value) is list else [value]:
            if isinstance(operand, ShardedTensor):
                if is_watched and operand._owner is None and not operand._is_gradient:
                    operand._announce_history(name)
            elif isinstance(operand, Tensor) and is_plain(operand):
                goes_into_history = not (is_watched or operand.ndim)
                if (sharding.is_divided or sharding.has_copies) and not goes_into_history:
                    sharding.runtime.require_equal(name, operand, sharding.key)


def reduced(own: Tensor, sharding: ShardSpec) -> Tensor:
    """Collective. The mean of the ranks' own gradients, or their sum if the unit sums."""
    if sharding.topology.size > 1:
        sharding.runtime.sync_ranks(f"averaging a tensor that goes into {sharding.name}.grad")
    with Unobserved():
        return sharding.topology.combine(own, mean=sharding.mean)


def _is_gradient_term(tensor: Tensor, target: ShardedTensor) -> bool:
    is_inexact = tensor.is_floating_point() or tensor.is_complex()
    return is_inexact and is_plain(tensor) and (tensor.ndim > 0 or not target.ndim)


def with_reduced_terms(func: Operator, args: Any, target: ShardedTensor) -> Any:
    """`args`, with any plain tensor that `func` copies or adds to a gradient reduced over the ranks.

    It is collective if there is such a tensor.
    """
    if not target._is_gradient or name_of(func).removeprefix("_foreach_") not in _TAKE_A_TERM:
        return args

    def reduce(tensor: Tensor) -> Tensor:
        if not _is_gradient_term(tensor, target):
            return tensor
        term = reduced(tensor, target._sharding).to(tensor.device)
        setattr(term, EQUAL_ON_ALL_RANKS, True)
        return term

    return args[0], *map_instances(Tensor, reduce, args[1:])


@functools.cache
def assigns_result(func: Operator) -> bool:
    """Whether `func` writes its result to another argument than its first, as with `out=`."""
    return bool(name_of(func)) and all(index for index, _ in mutated_arguments(func))


def computes_own_gradient(func: Operator, operands: Iterable[Tensor], target: ShardedTensor) -> bool:
    """Whether `func` makes a term of a gradient from plain tensors, as `grad.addmm_(a, b)` does.

    Then the term must be reduced, and not the operands.
    """
    if not target._is_gradient:
        return False
    is_term = name_of(func).removeprefix("_foreach_") in _COMPUTE_A_TERM or assigns_result(func)
    return is_term and any(_is_gradient_term(operand, target) for operand in operands)
