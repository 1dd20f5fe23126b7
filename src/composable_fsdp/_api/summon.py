"""`summon_full_params`."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor, nn

from .._errors import RankMismatchError, ShardingError
from .._runtime.edits import differs, merge
from .._runtime.slot import Slot, slot_of
from .._tensor.parameter import OWN_ATTRIBUTES, ShardedParameter
from .._tensor.sharded import ShardedTensor, wrap
from .._tensor.unreduced import Unreduced
from .._tensor.writes import before_write
from .._torch.modules import forget_cached_weights, parameters_of
from .._transport.topology import Topology
from . import arguments
from .training import units_of

_DOING = "summoning the full parameters"


@dataclass
class _Summoned:
    param: ShardedParameter
    spots: list[tuple[dict[str, Any], str]]
    whole: nn.Parameter | None = None


@dataclass
class _Replica:
    """A replicated parameter is whole already, so it is edited in place, and a copy says what it was."""

    slot: Slot
    param: Tensor
    topology: Topology
    original: Tensor

    def restore(self) -> None:
        if differs(self.param.data, self.original).any():
            self.param.data.copy_(self.original)

    def merge(self) -> None:
        exchange = self.slot.runtime.network.channel.exchange
        if (merged := _merged(self.param.data, self.original, self.topology, exchange)) is not None:
            self.param.data.copy_(merged)


@contextlib.contextmanager
def summon_full_params(
    model: nn.Module, *, writeback: bool = True, rank0_only: bool = False, with_grads: bool = False
) -> Iterator[None]:
    """Give `model` whole, plain parameters in their stored dtype for a while. All ranks must enter.

    Args:
        model: A sharded model or any part of one. It must fit on one device.
        writeback: Keep changes. Where ranks write different values, the first rank's count.
        rank0_only: Only the first rank gets the wholes, and only its changes are kept. The others
            must not use the model inside.
        with_grads: Gather `.grad` too, and with `writeback` keep changes to it.
    """
    units = units_of(model, "summon_full_params")
    for keyword, value in (("writeback", writeback), ("rank0_only", rank0_only), ("with_grads", with_grads)):
        arguments.flag(keyword, value)
    for unit in units:
        unit.runtime.recover()
        if unit.runtime.computing():
            raise ShardingError(
                f"summon_full_params can't be used while {unit.name} runs forward or backward."
            )
    for root in dict.fromkeys(unit.root() for unit in units):
        if root.needs_look:
            root.prepare()
    summoned = _find(model)
    replicas = _copy_replicas(model)
    slots = [slot for entry in summoned if (slot := slot_of(entry.param))]
    runtimes = dict.fromkeys(slot.runtime for slot in (*slots, *(replica.slot for replica in replicas)))
    for runtime in runtimes:
        runtime.meet(f"{_DOING} of {type(model).__name__}")
    for entry in summoned:
        whole = _gather(entry.param, with_grads)
        entry.whole = None if rank0_only and entry.param._place.topology.rank else whole
    inside = set(map(id, model.modules()))
    covered = [unit for unit in units if id(unit.module()) in inside and not unit.summoned]
    _show(model, summoned, whole=True)
    for unit in covered:
        unit.summoned = True
    for slot in slots:
        slot.summoned = writeback
    try:
        yield
    finally:
        for entry in summoned:
            holder, key = entry.spots[0]
            entry.whole = entry.whole if entry.whole is None else holder.get(key)
        _show(model, summoned, whole=False)
        for unit in covered:
            unit.summoned = False
        for slot in slots:
            slot.summoned = False
        for replica in replicas:
            if not writeback or (rank0_only and replica.topology.rank):
                replica.restore()
    if writeback:
        for runtime in runtimes:
            runtime.meet("writing back summoned parameters")
        _write_back(summoned, with_grads)
        for replica in replicas:
            replica.merge()


def _find(model: nn.Module) -> list[_Summoned]:
    found: dict[int, _Summoned] = {}
    for module in model.modules():
        for key, param in parameters_of(module).items():
            if isinstance(param, ShardedParameter):
                found.setdefault(id(param), _Summoned(param, [])).spots.append((parameters_of(module), key))
    return list(found.values())


def _copy_replicas(model: nn.Module) -> list[_Replica]:
    slots = ((slot_of(param), param) for param in model.parameters() if type(param) is nn.Parameter)
    return [
        _Replica(slot, param, slot.slab.topologies[0], param.detach().clone())
        for slot, param in slots
        if slot and slot.slab
    ]


def _whole_of(tensor: ShardedTensor) -> Tensor:
    place = tensor._place
    return place.topology.whole(tensor.to_local(), place.cut).to(place.topology.device)


def _gather(param: ShardedParameter, with_grads: bool) -> nn.Parameter:
    name = param._place.name

    def refuse(_: Tensor) -> None:
        raise ShardingError(f"The gradient of {name} would be lost: run backward outside summon_full_params.")

    with torch.inference_mode(False):
        whole = nn.Parameter(_whole_of(param), param.requires_grad)
        if with_grads and (grad := param.grad) is not None:
            if isinstance(grad, Unreduced):
                raise grad.refusal()
            whole.grad = _whole_of(cast(ShardedTensor, grad)).to(whole.dtype)
    vars(whole).update({key: value for key, value in vars(param).items() if key not in OWN_ATTRIBUTES})
    if whole.requires_grad:
        whole.register_post_accumulate_grad_hook(refuse)
    return whole


def _show(model: nn.Module, summoned: list[_Summoned], *, whole: bool) -> None:
    for entry in summoned:
        for holder, key in entry.spots:
            holder[key] = entry.whole if whole and entry.whole is not None else entry.param
    for module in model.modules():
        if isinstance(module, nn.RNNBase):
            forget_cached_weights(module)


@torch.no_grad()
def _write_back(summoned: list[_Summoned], with_grads: bool) -> None:
    """Only what some rank has changed is sent, so a look costs one more gather and no more."""
    for entry in summoned:
        param, whole = entry.param, entry.whole
        slot = slot_of(param)
        if slot is None:
            continue
        exchange = slot.runtime.network.channel.exchange
        if any(exchange(whole is not None and whole.shape != param.shape)):
            raise RankMismatchError(
                f"{slot.name} changed its shape under summon_full_params, which can't be kept."
            )
        if (part := _merged_part(param, whole, exchange)) is not None:
            before_write([param], whole=True)
            param._part.copy_(part)
            torch.autograd.graph.increment_version(param)
        if with_grads:
            grad = None if whole is None else whole.grad
            has_grad = exchange(None if whole is None else grad is not None)
            if not any(has_grad):
                param.grad = None
                continue
            if param.grad is None:
                param.grad = wrap(torch.zeros_like(param._part), param._place)
            assert isinstance(param.grad, ShardedTensor)
            if (part := _merged_part(param.grad, grad, exchange)) is not None:
                param.grad._part.copy_(part)


def _merged_part(tensor: ShardedTensor, mine: Tensor | None, exchange: Any) -> Tensor | None:
    place, original = tensor._place, _whole_of(tensor)
    mine = original if mine is None else mine.detach().to(original.device, original.dtype)
    merged = _merged(mine, original, place.topology, exchange)
    return None if merged is None else place.part_of(merged)


def _merged(mine: Tensor, original: Tensor, topology: Topology, exchange: Any) -> Tensor | None:
    if not any(exchange(bool(differs(mine, original).any()))):
        return None
    first, changed = topology.broadcast(mine.clone()), topology.broadcast(differs(mine, original))
    return torch.where(changed, first, merge(mine, original, topology)[0])
