"""Operations that take only a shape from a sharded tensor: `zeros_like`, `new_empty`, random fills."""

from typing import Any

import torch
from torch import Tensor

from .._torch.frames import dcp_is_staging
from .._torch.tensors import Operator, make_wrapper, name_of, tensors_in
from .elementwise import is_model_code
from .fallback import on_full_tensors
from .sharded import ShardedTensor, wrap
from .views import ShardedView
from .writes import before_write


def _empty_full(tensor: ShardedTensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor._native_device())


def new(func: Operator, args: Any, kwargs: Any) -> Any:
    """`new_zeros` and its kin give a plain tensor, but for an optimizer's state in its parameter's shape."""
    if kwargs.get("device") == torch.device("cpu") and dcp_is_staging():  # It will fill in the attributes.
        return make_wrapper(ShardedTensor, args[0].shape, dtype=args[0].dtype, device="cpu")
    tensor, size, *rest = args
    is_state = tensor._sharding.runtime.state.in_optimizer and type(tensor) is not ShardedView
    if (
        is_state
        and tuple(size) == tensor.shape
        and tensor.numel() > 1
        and name_of(func) != "new_empty_strided"
    ):
        return wrap(func(tensor._local, tensor._local.shape, *rest, **kwargs), tensor._sharding)
    return func(torch.empty(0, dtype=tensor.dtype, device=tensor._native_device()), size, *rest, **kwargs)


def like(func: Operator, args: Any, kwargs: Any) -> Any:
    tensor, *rest = args
    kwargs = {key: value for key, value in kwargs.items() if key != "memory_format"}
    on_meta = kwargs.get("device") == torch.device("meta") and not tensor._sharding.facade
    is_random = name_of(func).startswith("rand")
    own_draw = is_random and is_model_code([tensor])
    if isinstance(tensor, ShardedView) or on_meta or own_draw or tensor._sharding.runtime.computing():
        return func(_empty_full(tensor), *rest, **kwargs)
    if is_random:
        return wrap(_draw(func, tensor, rest, kwargs).clone(), tensor._sharding)
    result = wrap(func(tensor._local, *rest, **kwargs), tensor._sharding)
    result._uninitialized = name_of(func) == "empty_like"
    return result


def random_fill(func: Operator, args: Any, kwargs: Any) -> Any:
    tensor, *rest = args
    if isinstance(tensor, ShardedView) or len(tensors_in(args, kwargs)) > 1:
        return on_full_tensors(func, args, kwargs)
    local_shard = _draw(func, tensor, rest, kwargs)
    before_write([tensor], rest, overwrites=True)
    tensor._local.copy_(local_shard)
    return tensor


def _draw(func: Operator, tensor: ShardedTensor, rest: Any, kwargs: Any) -> Tensor:
    """Draws the full tensor, so that the numbers and the generator's state are those of one process."""
    sharding = tensor._sharding
    full = func(_empty_full(tensor), *rest, **kwargs)
    if not sharding.has_copies or sharding.runtime.state.materializing:
        return sharding.shard_of(full)
    sharding.runtime.sync_ranks(f"filling {sharding.name} with random numbers")
    if sharding.split:
        return sharding.shard_of(sharding.holders.broadcast(full)).to(full.device)
    shared = sharding.shard_of(full).to(sharding.topology.device).contiguous()
    if shared.numel():
        sharding.topology.replicas.broadcast(shared)
    return shared.to(full.device)
