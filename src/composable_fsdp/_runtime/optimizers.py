"""What must happen around the step of any optimizer that has managed parameters."""

import functools
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from .._errors import ShardingError
from .._tensor.parameter import ShardedParameter
from .._tensor.sharded import ShardedTensor, wrap
from .._tensor.writes import local_part
from .._torch import never_compiled
from .runtime import Runtime
from .slot import Slot, slot_of, slots_made


@dataclass
class _Known:
    key: object
    slots: dict[Runtime, list[Slot]]
    plain_units: list[Any]
    last_step: int = 0


_known: weakref.WeakKeyDictionary[Optimizer, _Known] = weakref.WeakKeyDictionary()


def managed_by(optimizer: Optimizer) -> dict[Runtime, list[Slot]]:
    return _look_at(optimizer).slots


def last_step_of(optimizer: Optimizer) -> int:
    """How many steps of any optimizer its runtime had seen by this one's last."""
    return _known[optimizer].last_step if optimizer in _known else 0


def _look_at(optimizer: Optimizer) -> _Known:
    key = slots_made(), id(optimizer.state), [len(group["params"]) for group in optimizer.param_groups]
    known = _known.get(optimizer)
    if known is None or known.key != key:
        known = _known[optimizer] = _Known(key, {}, [])
        for group in optimizer.param_groups:
            for param in group["params"]:
                if slot := slot_of(param):
                    known.slots.setdefault(slot.runtime, []).append(slot)
                    if not isinstance(param, ShardedParameter):
                        known.plain_units.append(slot.unit)
                    elif param in optimizer.state:
                        _shard_state(optimizer.state[param], param)
        known.plain_units = list(dict.fromkeys(unit for unit in known.plain_units if unit()))
    return known


def _shard_state(state: dict[str, Any], param: ShardedParameter) -> None:
    """State that was made before sharding, or loaded, is whole or a saved part."""
    for key, value in state.items():
        whole = (
            isinstance(value, Tensor) and not isinstance(value, ShardedTensor) and value.shape == param.shape
        )
        if whole and (param.ndim or type(value) is not Tensor):  # a plain scalar may be a step count
            state[key] = wrap(local_part(value, param._place).to(param.device, copy=True), param._place)


@never_compiled
def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
    known = _look_at(optimizer)
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    for ref in known.plain_units:
        if (
            (unit := ref())
            and unit.check_plain_parameters()
            and any(p.grad is not None for p, _ in unit.owned.values())
        ):
            raise ShardingError(
                f"{unit.name} was cast or moved after replicate, and has not been called since, so its "
                "gradients may not have been averaged. Call the module itself, not only its parts or methods."
            )
    for runtime, slots in known.slots.items():
        runtime.recover()
        if closure is None:
            _refuse_unreduced(runtime, slots)
        if runtime.journal:
            runtime.journal.announce_step(optimizer, closure)
        runtime.steps += 1
        known.last_step = runtime.steps
        runtime.count_write(f"a step of {type(optimizer).__name__}", 1)
        runtime.stepping = True
    if closure is None or not known.slots:
        return None
    kwargs = {**kwargs, "closure": functools.partial(_run_closure, optimizer, closure)}
    return (args[0], *args[2:]), kwargs


def _refuse_unreduced(runtime: Runtime, slots: list[Slot]) -> None:
    for slab in runtime.backward.holding:
        for index, _, grad in slab.held():
            if any(slot.slab is slab and slot.index == index for slot in slots):
                raise grad.refusal()


def _run_closure(optimizer: Optimizer, closure: Callable[[], Any]) -> Any:
    loss = closure()
    for runtime, slots in managed_by(optimizer).items():
        _refuse_unreduced(runtime, slots)
    if isinstance(optimizer, torch.optim.LBFGS):
        # It steers by the loss, which must be the one that the averaged gradients belong to.
        runtime, slots = next(iter(managed_by(optimizer).items()))
        if slab := next((slot.slab for slot in slots if slot.slab), None):
            mine = torch.as_tensor(loss).detach()
            losses = runtime.stack(
                slab.topologies[slab.stage], mine, "averaging the loss", across_replicas=True
            )
            return losses.mean(0) if slab.mean else losses.sum(0)
    return loss


@never_compiled
def _after_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    known = _known.get(optimizer)
    for runtime, slots in known.slots.items() if known else ():
        runtime.stepping = False
        if runtime.weights_are_aliased and not runtime.backward.delivering:
            runtime.refresh_aliases(dict.fromkeys(slot.slab for slot in slots if slot.slab))


_first_call = threading.Lock()


def watch_optimizers() -> None:
    if _first_call.acquire(blocking=False):
        register_optimizer_step_pre_hook(_before_step)
        register_optimizer_step_post_hook(_after_step)
