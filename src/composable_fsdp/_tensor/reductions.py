"""Reductions over all elements: each rank reduces its local shard, and all combine the results alike."""

from typing import Any

import torch
from torch import Tensor

from .._errors import ShardingError
from .._torch.tensors import Operator, argument, name_of
from .clipping import before_reducing, norms, precise, stack_partials, stacking_of
from .elementwise import is_model_code
from .fallback import on_full_tensors
from .sharded import ShardedTensor, Upcast
from .views import ShardedView

NAMES = {"sum", "mean", "max", "min", "amax", "amin", "any", "all", "linalg_vector_norm", "norm"}


def _stack(tensor: ShardedTensor, partial: Tensor, what: str) -> Tensor:
    return stack_partials(tensor._sharding, partial, f"computing the {what} of {tensor._sharding.name}")


def reduction(func: Operator, args: Any, kwargs: Any) -> Any:
    tensor, name = args[0], name_of(func)
    dims = argument(func, args, kwargs, "dim")
    # An empty list of dimensions means all of them, except to `any` and `all`.
    counts = (tensor.ndim,) if name in ("any", "all") else (0, tensor.ndim)
    everything = dims is None or (isinstance(dims, list) and len(dims) in counts)
    simple = everything and not argument(func, args, kwargs, "keepdim") and tensor.numel()
    if not simple or isinstance(tensor, ShardedView) or is_model_code([tensor]):
        return on_full_tensors(func, args, kwargs)
    local_shard, dtype = tensor._current().detach(), argument(func, args, kwargs, "dtype")
    if name.endswith("norm"):
        order = argument(func, args, kwargs, "p" if name == "norm" else "ord")
        return norms([tensor], 2 if order is None else order, dtype)[0]
    before_reducing(tensor)
    if name in ("sum", "mean"):
        total = _stack(
            tensor,
            local_shard.sum(
                dtype=precise(dtype or local_shard.dtype) if local_shard.is_floating_point() else dtype
            ),
            name,
        ).sum()
        total = total / tensor.numel() if name == "mean" else total
        return total.to(dtype or local_shard.dtype) if dtype or local_shard.is_floating_point() else total
    if tensor._sharding.split:  # A rank does not know which of its peers' local shards are empty.
        return on_full_tensors(func, args, kwargs)
    combine = getattr(torch, name)
    cut = tensor._sharding.cut
    partials = _stack(tensor, combine(local_shard if local_shard.numel() else local_shard.new_zeros(1)), name)
    return combine(torch.stack([partials[r] for r in range(cut.ranks) if len(range(*cut.bounds(r)))]))


def unscale(func: Operator, args: Any, kwargs: Any) -> None:
    """`GradScaler`'s check. All ranks must learn of an overflow, or only some would step."""
    grads, found_inf, inverse_scale = args
    sharded = [grad for grad in grads if isinstance(grad, ShardedTensor)]
    if any(isinstance(grad, ShardedView | Upcast) for grad in sharded):
        raise ShardingError("GradScaler can unscale a parameter's .grad, but not a view or a cast of it.")
    if sharded:
        sharded[0]._await_scaling()
    for runtime in dict.fromkeys(grad._sharding.runtime for grad in sharded):
        runtime.require_equal("the gradients by GradScaler's scale", inverse_scale)
        keys = (grad._sharding.key for grad in sharded if grad._sharding.runtime is runtime)
        runtime.note_scaling("the gradients by GradScaler", sum(keys))
    func(
        [grad._local if isinstance(grad, ShardedTensor) else grad for grad in grads], found_inf, inverse_scale
    )
    # Experts first: an overflow on one mesh of them reaches the others through the rest of the model.
    by_ranks = {stacking_of(grad._sharding): grad for grad in sharded}.values()
    for grad in sorted(by_ranks, key=lambda grad: grad._sharding.cut.ranks):
        found_inf.copy_(_stack(grad, found_inf, "overflow check").amax(0))
