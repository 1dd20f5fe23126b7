"""The default rule for an operation: gather, compute on full tensors, and store what was changed."""

import functools
from collections.abc import Iterable
from typing import Any, cast

import torch
from torch import Tensor

from .._torch.autograd import in_backward
from .._torch.tensors import Operator, Unobserved, mutated_arguments, tensors_in
from .._tree import leaves, map_instances
from .agreement import assigns_result, computes_own_gradient, reduced, require_equal, with_reduced_terms
from .sharded import ShardedTensor, Upcast
from .views import ShardedView, source_of
from .writes import before_write


@functools.cache
def _mutated(func: Operator) -> list[tuple[int, str]]:
    return mutated_arguments(func)


@functools.cache
def writes_first_argument(func: Operator) -> bool:
    return any(index == 0 for index, _ in _mutated(func))


def targets_of(func: Operator, args: Any, kwargs: Any) -> list[Tensor]:
    """The tensors that `func` writes to."""
    found = [args[index] if index < len(args) else kwargs.get(name) for index, name in _mutated(func)]
    return tensors_in(found, {})


def users_collective(func: Operator, args: Any, kwargs: Any) -> Any:
    """The rule for the program's own collectives, such as `dist.all_reduce(param.grad)`.

    They are asynchronous, and don't declare which tensors they write. So this waits for them, and stores
    every sharded operand.
    """

    def run(*args: Any, **kwargs: Any) -> Any:
        result = func(*args, **kwargs)
        for work in leaves(result):
            if isinstance(work, torch.ScriptObject):
                cast(Any, work).wait()
        return result

    result, written = _compute(func, run, args, kwargs, list(leaves((args, kwargs))))
    for source, full in written:
        require_equal(source, [full])
    _store(written, ())
    return result


def on_full_tensors(func: Operator, args: Any, kwargs: Any) -> Any:
    targets = [tensor for tensor in targets_of(func, args, kwargs) if isinstance(tensor, ShardedTensor)]
    if not targets:
        return _compute(func, func, args, kwargs, [])[0]
    lead = source_of(targets[0])
    args = with_reduced_terms(func, args, lead)
    operands = [func, *leaves((args, kwargs))]
    if not computes_own_gradient(func, tensors_in(args, kwargs), lead):
        result, written = _compute(func, func, args, kwargs, targets)
        _store([(source, _as_on_first_replica(full, source)) for source, full in written], operands)
        return result
    before = 0 if assigns_result(func) else lead.full_tensor()
    result, ((_, own), *others) = _compute(func, func, args, kwargs, targets)
    full = before + reduced(own - before, lead._sharding).to(own.device)
    _store([(lead, full), *others], [value for value in operands if not isinstance(value, Tensor)])
    return result


Written = list[tuple[ShardedTensor, Tensor]]
"""The sharded tensors that an operation has changed, each with its new full tensor."""


def _store(written: Written, operands: Iterable[Any]) -> None:
    before_write([source for source, _ in written], operands)
    for source, full in written:
        local_shard = source._sharding.shard_of(full)
        if isinstance(source, Upcast):
            source.store(local_shard)
        else:
            source._local.copy_(local_shard)


def _as_on_first_replica(full: Tensor, target: ShardedTensor) -> Tensor:
    """Collective. The first replica's result.

    Equal operands may give the replicas unequal results, through random numbers or the order of a sum.
    """
    sharding = target._sharding
    if not sharding.has_copies or sharding.runtime.state.materializing:
        return full
    sharding.runtime.sync_ranks(f"changing {sharding.name}")
    with Unobserved():
        return sharding.holders.broadcast(full).to(full.device)


def _compute(func: Operator, run: Any, args: Any, kwargs: Any, targets: list[Any]) -> tuple[Any, Written]:
    targets = [tensor for tensor in targets if isinstance(tensor, ShardedTensor)]
    written = {_identity(source_of(tensor)): source_of(tensor) for tensor in targets}
    dtypes = {t.dtype for t in tensors_in(args, kwargs) if not isinstance(t, ShardedTensor) and t.ndim}
    devices = {
        t._native_device() if isinstance(t, ShardedTensor) else t.device for t in tensors_in(args, kwargs)
    }
    full_tensors: dict[int, Tensor] = {}
    originals: dict[int, Tensor] = {}

    def materialize(tensor: ShardedTensor) -> Tensor:
        source = source_of(tensor)
        key, owner = _identity(source), source._owner
        if key not in full_tensors:
            if owner is None or key in written or not owner.stores(source._local):
                full = source._gather(f"gathering {source._sharding.name} for {func}")
            else:
                full = _read(source, dtypes)
            # An offloaded tensor goes to the device if another operand is there, or a forward reads it.
            compute_device = source._sharding.topology.device
            on_device = compute_device in devices or (
                owner is not None and source._sharding.runtime.computing()
            )
            full_tensors[key] = full.to(compute_device if on_device else source.device)
        result = tensor.replay(full_tensors[key]) if isinstance(tensor, ShardedView) else full_tensors[key]
        originals[id(result)] = tensor
        return result

    full_args, full_kwargs = map_instances(ShardedTensor, materialize, (args, kwargs))
    result = run(*full_args, **full_kwargs)
    if written:
        result = map_instances(Tensor, lambda tensor: originals.get(id(tensor), tensor), result)
    return result, [(source, full_tensors[key]) for key, source in written.items()]


def _identity(tensor: ShardedTensor) -> int:
    """A key that is equal for a tensor and its aliases."""
    return id(vars(tensor).get("_local", tensor))


def _read(param: ShardedTensor, dtypes: set[torch.dtype]) -> Tensor:
    """A weight outside its unit, cast to match the other operands, or the running forward."""
    owner = param._owner
    assert owner is not None
    in_forward = param._sharding.runtime.computing() and (torch.is_grad_enabled() or not in_backward())
    if param.dtype not in dtypes and (owner.compute_dtype in dtypes or in_forward):
        return owner.read(casts=True).to(owner.compute_dtype)
    return owner.read()
