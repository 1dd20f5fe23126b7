"""Two rules that only the DTensor facade needs: for operations with real DTensors, and on the meta device."""

import functools
from typing import Any

import torch
from torch import Tensor

from .._tensor.fallback import targets_of
from .._tensor.sharded import ShardedTensor, wrap
from .._tensor.spec import ShardSpec
from .._torch.dtensor import is_dtensor, local_of
from .._torch.tensors import Operator, tensors_in
from .._tree import map_instances
from .tensors import as_operand, facade_of, has_local_shard


def is_beside_dtensors(args: Any, kwargs: Any) -> bool:
    operands = tensors_in(args, kwargs)
    return any(map(is_dtensor, operands)) and all(
        facade_of(t) for t in operands if isinstance(t, ShardedTensor)
    )


def on_dtensors(func: Operator, args: Any, kwargs: Any) -> Any:
    """The rule for an operation that mixes our tensors with real DTensors.

    torch's DTensor computes it, unless it writes to one of ours or autograd records it. Then the real
    DTensors are converted, and our rules apply.
    """
    operands = tensors_in(args, kwargs)
    is_recorded = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in operands)
    if is_recorded or any(isinstance(target, ShardedTensor) for target in targets_of(func, args, kwargs)):
        shardings = {
            t.shape: t._sharding for t in operands if isinstance(t, ShardedTensor) and has_local_shard(t)
        }
        args, kwargs = map_instances(Tensor, functools.partial(_as_ours, shardings), (args, kwargs))
    else:
        args, kwargs = map_instances(ShardedTensor, as_operand, (args, kwargs))
    return func(*args, **kwargs)


def _as_ours(shardings: dict[torch.Size, ShardSpec], tensor: Any) -> Any:
    if not is_dtensor(tensor):
        return tensor
    sharding, tensor = shardings.get(tensor.shape), tensor.detach()
    return wrap(local_of(tensor), sharding) if sharding and sharding.holds(tensor) else tensor.full_tensor()


def without_values(func: Operator, args: Any, kwargs: Any) -> Any:
    """The rule for tensors that are still on the meta device. Nothing is sent, and nothing is written."""
    targets = [target for target in targets_of(func, args, kwargs) if isinstance(target, ShardedTensor)]
    args, kwargs = map_instances(Tensor, _on_meta, (args, kwargs))
    result = func(*args, **kwargs)
    return targets[0] if targets and result is not None else result


def _on_meta(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
