"""The rule for everything that has no other: gather, compute on wholes, and store what was changed."""

import functools
from collections.abc import Iterable, Iterator
from typing import Any, cast

import torch
from torch import Tensor

from .._torch.autograd import in_backward
from .._torch.tensors import Op, mutated_arguments
from .._tree import leaves, map_instances
from .agreement import agreed
from .sharded import ShardedTensor
from .views import ShardedView, source_of
from .writes import before_write, store


def tensors_in(args: Any, kwargs: Any) -> Iterator[Tensor]:
    for value in (*args, *kwargs.values()):
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from (item for item in value if isinstance(item, Tensor))


@functools.cache
def _mutated(func: Op) -> list[tuple[int, str]]:
    return mutated_arguments(func)


@functools.cache
def writes_first_argument(func: Op) -> bool:
    return any(index == 0 for index, _ in _mutated(func))


def targets_of(func: Op, args: Any, kwargs: Any) -> list[Tensor]:
    """The tensors that `func` writes to."""
    found = [args[index] if index < len(args) else kwargs.get(name) for index, name in _mutated(func)]
    return list(tensors_in(found, {}))


def users_collective(func: Op, args: Any, kwargs: Any) -> Any:
    """`dist.all_reduce(param.grad)` and its kin. They end later, and don't say which tensors they write."""

    def run(*args: Any, **kwargs: Any) -> Any:
        result = func(*args, **kwargs)
        for work in leaves(result):
            if isinstance(work, torch.ScriptObject):
                cast(Any, work).wait()
        return result

    return _on_wholes(func, run, args, kwargs, list(leaves((args, kwargs))), ())


def on_wholes(func: Op, args: Any, kwargs: Any) -> Any:
    return _on_wholes(func, func, args, kwargs, targets_of(func, args, kwargs), leaves((args, kwargs)))


def _on_wholes(func: Op, run: Any, args: Any, kwargs: Any, targets: list[Any], numbers: Iterable[Any]) -> Any:
    targets = [tensor for tensor in targets if isinstance(tensor, ShardedTensor)]
    written = {_identity(source_of(tensor)): source_of(tensor) for tensor in targets}
    dtypes = {t.dtype for t in tensors_in(args, kwargs) if not isinstance(t, ShardedTensor) and t.ndim}
    devices = {t.device for t in tensors_in(args, kwargs) if not isinstance(t, ShardedTensor) and t.ndim}
    wholes: dict[int, Tensor] = {}
    originals: dict[int, Tensor] = {}

    def materialize(tensor: ShardedTensor) -> Tensor:
        source = source_of(tensor)
        key, owner = _identity(source), source._owner
        if key not in wholes:
            if owner is None or key in written or not owner.stores(source._part):
                whole = source._gather(f"gathering {source._place.name} for {func}")
            else:
                whole = _as_operand(owner.read(), source, dtypes, devices)
            wholes[key] = whole
        result = tensor.replay(wholes[key]) if isinstance(tensor, ShardedView) else wholes[key]
        originals[id(result)] = tensor
        operands.append(result)
        return result

    operands: list[Tensor] = []
    whole_args, whole_kwargs = map_instances(ShardedTensor, materialize, (args, kwargs))
    result = run(*whole_args, **whole_kwargs)
    if not written:
        return result
    parts = [source._place.part_of(agreed(wholes[key], source)) for key, source in written.items()]
    before_write(list(written.values()), numbers)
    for source, part in zip(written.values(), parts, strict=True):
        store(source, part)
    return map_instances(Tensor, lambda tensor: originals.get(id(tensor), tensor), result)


def _identity(tensor: ShardedTensor) -> int:
    """Equal for aliases."""
    return id(vars(tensor).get("_part", tensor))


def _as_operand(
    whole: Tensor, param: ShardedTensor, dtypes: set[torch.dtype], devices: set[torch.device]
) -> Tensor:
    """A weight that is read outside its unit, in the precision and on the device of what it meets."""
    assert param._owner is not None
    compute_dtype, place = param._owner.compute_dtype, param._place
    in_forward = place.ranks.computing() and (torch.is_grad_enabled() or not in_backward())
    if whole.dtype not in dtypes and (compute_dtype in dtypes or in_forward):
        whole = whole.to(compute_dtype)
    on_device = place.topology.device in devices or (not devices and in_forward)
    return whole.to(place.topology.device if on_device else param.device)
