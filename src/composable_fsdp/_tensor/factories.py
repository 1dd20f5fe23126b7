"""Operations that take only a shape from a sharded tensor: `zeros_like`, `new_empty`, random fills."""

from typing import Any

import torch
from torch import Tensor

from .._torch.tensors import Op, name_of
from .elementwise import is_model_code
from .fallback import on_wholes, tensors_in
from .sharded import ShardedTensor, wrap
from .views import ShardedView
from .writes import before_write


def _stand_in(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)


def new(func: Op, args: Any, kwargs: Any) -> Any:
    return func(torch.empty(0, dtype=args[0].dtype, device=args[0].device), *args[1:], **kwargs)


def like(func: Op, args: Any, kwargs: Any) -> Any:
    tensor, *rest = args
    kwargs = {key: value for key, value in kwargs.items() if key != "memory_format"}
    on_meta = kwargs.get("device") == torch.device("meta")
    is_random = name_of(func).startswith("rand")
    own_draw = is_random and is_model_code([tensor])
    if isinstance(tensor, ShardedView) or on_meta or own_draw or tensor._place.ranks.computing():
        return func(_stand_in(tensor), *rest, **kwargs)
    if is_random:
        return wrap(_draw(func, tensor, rest, kwargs).clone(), tensor._place)
    result = wrap(func(tensor._part, *rest, **kwargs), tensor._place)
    result._uninitialized = name_of(func) == "empty_like"
    result._improvised = True
    return result


def random_fill(func: Op, args: Any, kwargs: Any) -> Any:
    tensor, *rest = args
    if isinstance(tensor, ShardedView) or len(list(tensors_in(args, kwargs))) > 1:
        return on_wholes(func, args, kwargs)
    part = _draw(func, tensor, rest, kwargs)
    before_write([tensor], rest, whole=True)
    tensor._part.copy_(part)
    return tensor


def _draw(func: Op, tensor: ShardedTensor, rest: Any, kwargs: Any) -> Tensor:
    """Draws the whole, so that the numbers and the generator's state are those of one process."""
    place = tensor._place
    part = place.part_of(func(_stand_in(tensor), *rest, **kwargs))
    replicas = place.topology.replicas
    if replicas.size > 1 and not place.ranks.filling:
        place.ranks.meet(f"filling {place.name} with random numbers")
        shared = part.to(replicas.device).contiguous()
        if shared.numel():
            replicas.broadcast(shared)
        part = shared.to(part.device)
    return part
