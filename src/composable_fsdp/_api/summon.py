"""`summon_full_params`."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from .._errors import RankMismatchError, ShardingError
from .._quantized import stashes
from .._runtime.runtime import Runtime
from .._runtime.step.edits import differs, merge
from .._runtime.units.lookup import digest_of_model
from .._runtime.units.param import ManagedParam, managed_of
from .._tensor.parameter import OWN_ATTRIBUTES, ShardedParameter
from .._tensor.sharded import ShardedTensor, wrap
from .._tensor.unreduced import Unreduced
from .._tensor.writes import before_write
from .._torch.modules import forget_cached_weights, parameters_of
from .._transport.topology import Topology
from . import arguments
from .install import finish_setup
from .training import units_of

_DOING = "summoning the full parameters"


@dataclass
class _Summoned:
    param: ShardedParameter
    tensor_refs: list[tuple[dict[str, Any], str]]
    full: nn.Parameter | None = None


@dataclass
class _Replica:
    """A replicated parameter, which is full already and so is edited in place. `original` is a copy."""

    managed: ManagedParam
    param: Tensor
    topology: Topology
    original: Tensor

    def restore(self) -> None:
        if differs(self.param.data, self.original).any():
            self.param.data.copy_(self.original)

    def merge(self) -> None:
        exchange = self.managed.runtime.comm.control.exchange
        if (merged := _merged(self.param.data, self.original, self.topology, exchange)) is not None:
            self.param.data.copy_(merged)


@contextlib.contextmanager
def summon_full_params(
    model: nn.Module, *, writeback: bool = True, rank0_only: bool = False, with_grads: bool = False
) -> Iterator[None]:
    """Give `model` full, plain parameters in their stored dtype for a while. All ranks must enter.

    Args:
        model: A sharded model or any part of one. It must fit on one device.
        writeback: Keep changes. Where ranks write different values, the first rank's count.
        rank0_only: Only the first rank gets the full tensors, and only its changes are kept. The others
            must not use the model inside.
        with_grads: Gather `.grad` too, and with `writeback` keep changes to it.
    """
    units = units_of(model, "summon_full_params")
    for keyword, value in (("writeback", writeback), ("rank0_only", rank0_only), ("with_grads", with_grads)):
        arguments.flag(keyword, value)
    for unit in units:
        unit.runtime.recover()
        unit.runtime.residents.swap_back()
        if unit.runtime.computing():
            raise ShardingError(
                f"summon_full_params can't be used while {unit.name} runs forward or backward."
            )
    finish_setup(units)
    summoned = _find(model)
    replicas = _copy_replicas(model)
    managed_params = [managed for entry in summoned if (managed := managed_of(entry.param))]
    runtimes = dict.fromkeys(
        managed.runtime for managed in (*managed_params, *(replica.managed for replica in replicas))
    )
    for runtime in runtimes:
        runtime.sync_ranks(f"{_DOING} of {type(model).__name__}", digest_of_model(units, runtime))
    for entry in summoned:
        full = _gather(entry.param, with_grads)
        entry.full = None if rank0_only and not _is_first(entry.param) else full
    inside = set(map(id, model.modules()))
    covered = [unit for unit in units if id(unit.module()) in inside and not unit.summoned]
    _show(model, summoned, full=True)
    for unit in covered:
        unit.summoned = True
    for managed in managed_params:
        managed.summoned = writeback
    hooks = [hook for module in model.modules() for hook in _as_dtensors_in_forward(module, summoned)]
    try:
        yield
    finally:
        for hook in hooks:
            hook.remove()
        for module in filter(stashes.is_stashing, model.modules()):
            stashes.show_weight(module)
        for entry in summoned:
            holder, key = entry.tensor_refs[0]
            entry.full = entry.full if entry.full is None else holder.get(key)
        _show(model, summoned, full=False)
        for module in filter(stashes.is_stashing, model.modules()):
            stashes.let_go(module)
        for unit in covered:
            unit.summoned = False
        for managed in managed_params:
            managed.summoned = False
        for replica in replicas:
            if not writeback or (rank0_only and replica.topology.rank):
                replica.restore()
    if writeback:
        for runtime in runtimes:
            runtime.sync_ranks("writing back summoned parameters")
        _write_back(summoned, with_grads)
        for replica in replicas:
            replica.merge()


def _is_first(param: ShardedTensor) -> bool:
    sharding = param._sharding
    return not (
        sharding.runtime.everyone(sharding.topology.device) if _has_peers(param) else sharding.topology
    ).rank


def _has_peers(param: ShardedTensor) -> bool:
    """Whether the parameter's runtime has tensor-parallel ranks too."""
    return cast(Runtime, param._sharding.runtime).comm.size > param._sharding.topology.size


def _as_dtensors_in_forward(module: nn.Module, summoned: list[_Summoned]) -> list[RemovableHandle]:
    """Hooks that give a parallelized module its tensor-parallel shard of each full tensor in a forward."""
    holder = parameters_of(module)
    splits = {
        key: split
        for entry in summoned
        if (split := entry.param._sharding.split) and entry.full is not None
        for place, key in entry.tensor_refs
        if place is holder
    }
    full_tensors: list[dict[str, Tensor]] = []

    def before(*_: Any) -> None:
        full_tensors.append({key: holder[key] for key in splits})
        if len(full_tensors) == 1:  # A call within this module's own finds the DTensors in place.
            holder.update({key: split.distribute(holder[key]) for key, split in splits.items()})

    def after(*_: Any) -> None:
        holder.update(full_tensors.pop())

    if not splits:
        return []
    return [
        module.register_forward_pre_hook(before, prepend=True),
        module.register_forward_hook(after, always_call=True),
    ]


def _find(model: nn.Module) -> list[_Summoned]:
    found: dict[int, _Summoned] = {}
    for module in model.modules():
        for key, param in parameters_of(module).items():
            if isinstance(param, ShardedParameter):
                found.setdefault(id(param), _Summoned(param, [])).tensor_refs.append(
                    (parameters_of(module), key)
                )
    return list(found.values())


def _copy_replicas(model: nn.Module) -> list[_Replica]:
    managed_params = (
        (managed_of(param), param) for param in model.parameters() if type(param) is nn.Parameter
    )
    return [
        _Replica(managed, param, managed.bucket.topologies[0], param.detach().clone())
        for managed, param in managed_params
        if managed and managed.bucket
    ]


def _full_of(tensor: ShardedTensor) -> Tensor:
    sharding = tensor._sharding
    return sharding.full_of(tensor._values()).to(sharding.topology.device)


def _gather(param: ShardedParameter, with_grads: bool) -> nn.Parameter:
    name = param._sharding.name

    def refuse(_: Tensor) -> None:
        raise ShardingError(f"The gradient of {name} would be lost: run backward outside summon_full_params.")

    with torch.inference_mode(False):
        if packing := param._sharding.packing:
            return cast(nn.Parameter, packing.assemble(_full_of(param)))
        values, wrapping = _full_of(param), param._sharding.wrapping
        full = nn.Parameter(wrapping.around(values) if wrapping else values, param.requires_grad)
        if with_grads and (grad := param.grad) is not None:
            if isinstance(grad, Unreduced):
                raise grad.refusal()
            full.grad = _full_of(cast(ShardedTensor, grad)).to(full.dtype)
    vars(full).update({key: value for key, value in vars(param).items() if key not in OWN_ATTRIBUTES})
    if full.requires_grad:
        full.register_post_accumulate_grad_hook(refuse)
    return full


def _show(model: nn.Module, summoned: list[_Summoned], *, full: bool) -> None:
    for entry in summoned:
        for holder, key in entry.tensor_refs:
            holder[key] = entry.full if full and entry.full is not None else entry.param
    for module in model.modules():
        if isinstance(module, nn.RNNBase):
            forget_cached_weights(module)


@torch.no_grad()
def _write_back(summoned: list[_Summoned], with_grads: bool) -> None:
    """Only what some rank has changed is sent, so a parameter that was just read costs one more gather."""
    written = defaultdict(list)
    for entry in summoned:
        param, full = entry.param, cast(Tensor | None, entry.full)
        managed = managed_of(param)
        if managed is None:
            continue
        exchange = managed.runtime.comm.control.exchange
        if full is not None and (packing := param._sharding.packing):
            full = packing.pack(full)
        values = (
            wrapping.inside(full) if full is not None and (wrapping := param._sharding.wrapping) else full
        )
        if any(exchange(entry.full is not None and (full is None or full.shape != param.shape))):
            raise RankMismatchError(
                f"{managed.name} changed its shape or its kind under summon_full_params, which can't be kept."
            )
        if (local_shard := _merged_local_shard(param, values, exchange)) is not None:
            before_write([param], overwrites=True)
            param._local.copy_(local_shard)
            torch.autograd.graph.increment_version(param)
            written[managed.runtime].append(managed)
        if with_grads:
            grad = None if full is None else full.grad
            has_grad = exchange(None if full is None else grad is not None)
            if not any(has_grad):
                param.grad = None
                continue
            if param.grad is None:
                param.grad = wrap(torch.zeros_like(param._local), param._sharding)
            assert isinstance(param.grad, ShardedTensor)
            if (local_shard := _merged_local_shard(param.grad, grad, exchange)) is not None:
                param.grad._local.copy_(local_shard)
    for runtime, members in written.items():
        runtime.after_write(members)


def _merged_local_shard(tensor: ShardedTensor, mine: Tensor | None, exchange: Any) -> Tensor | None:
    sharding, original = tensor._sharding, _full_of(tensor)
    mine = original if mine is None else mine.detach().to(original.device, original.dtype)
    topology = sharding.topology
    if _has_peers(tensor):  # A plain parameter may be one for all of them, or each one's own.
        everyone = sharding.runtime.everyone(topology.device)
        if not any(exchange(bool(differs(everyone.broadcast(original.clone()), original).any()))):
            topology = everyone
    merged = _merged(mine, original, topology, exchange)
    return None if merged is None else sharding.shard_of(merged)


def _merged(mine: Tensor, original: Tensor, topology: Topology, exchange: Any) -> Tensor | None:
    if not any(exchange(bool(differs(mine, original).any()))):
        return None
    first, changed = topology.broadcast(mine.clone()), topology.broadcast(differs(mine, original))
    return torch.where(changed, first, merge(mine, original, topology)[0])
