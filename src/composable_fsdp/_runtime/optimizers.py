"""What must happen around the step of any optimizer that has managed parameters."""

import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from .._tensor.parameter import ShardedParameter
from .._tensor.sharded import ShardedTensor, wrap
from .._tensor.writes import local_part
from .._torch.modules import never_compiled, optimizer_steps_running
from .replicas import Replicas
from .runtime import Runtime
from .slot import Slot, live_roots, slot_of, slots_made


@dataclass
class _Known:
    key: tuple[object, ...]
    groups: list[dict[str, Any]]
    """Loading a state dict replaces this list."""
    slots: dict[Runtime, list[Slot]]
    replicas: Replicas
    last_step: int = 0
    strays: set[int] = field(default_factory=set)
    """The identities of parameters that no unit manages, until the next step has looked for them."""
    common_groups: dict[int, None] = field(default_factory=dict)
    """The groups with a parameter that is the same on all ranks."""
    settled: set[int] = field(default_factory=set)
    """The identities of the parameters whose state has its lasting form."""


_known: weakref.WeakKeyDictionary[Optimizer, _Known] = weakref.WeakKeyDictionary()


def managed_by(optimizer: Optimizer) -> dict[Runtime, list[Slot]]:
    return _look_at(optimizer).slots


def last_step_of(optimizer: Optimizer) -> int:
    """How many steps of any optimizer its runtime had seen by this one's last."""
    return _known[optimizer].last_step if optimizer in _known else 0


def _look_at(optimizer: Optimizer) -> _Known:
    groups, known = optimizer.param_groups, _known.get(optimizer)
    key = id(optimizer.state), slots_made(), [len(group["params"]) for group in groups]
    if known is None or known.key != key or known.groups is not groups:
        settled = known.settled if known and known.groups is groups and known.key[0] == key[0] else set()
        known = _known[optimizer] = _Known(key, groups, {}, Replicas(), settled=settled)
        for number, group in enumerate(groups):
            for param in group["params"]:
                if slot := slot_of(param):
                    known.slots.setdefault(slot.runtime, []).append(slot)
                    if not slot.slab or slot.slab.local_from is None:
                        known.common_groups[number] = None
                    if not isinstance(param, ShardedParameter):
                        known.replicas.add(slot, param)
                    elif id(param) not in settled:
                        settled.add(id(param))
                        _shard_state(optimizer.state.get(param, {}), param)
                else:
                    known.strays.add(id(param))
    return known


def _take_on(strays: set[int]) -> None:
    """What a model gained in its last forward, or past torch's hooks, has this rank's own gradient."""
    for root in live_roots():
        module = root.module()
        if module is not None and not strays.isdisjoint(map(id, module.parameters())):
            root.prepare()


def _shard_state(state: dict[str, Any], param: ShardedParameter) -> None:
    """State that was made before sharding, or loaded, is whole or a saved part.

    Note [State keeps its form]: state that is made later may come from `to_local()`, and on some rank
    have the whole parameter's shape by chance. So each parameter's state is looked at only once.
    """
    for key, value in state.items():
        whole = (
            isinstance(value, Tensor) and not isinstance(value, ShardedTensor) and value.shape == param.shape
        )
        if whole and (param.ndim or type(value) is not Tensor):  # a plain scalar may be a step count
            state[key] = wrap(local_part(value, param._place).to(param.device, copy=True), param._place)


@never_compiled
def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
    known = _look_at(optimizer)
    if known.strays:
        _take_on(known.strays)
        known = _look_at(optimizer)
        known.strays = set()
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    known.replicas.refuse_unseen_casts()
    if closure is None:
        known.replicas.average_assigned_gradients()
    known.replicas.compare_edits()
    for runtime, slots in known.slots.items():
        runtime.recover()
        if closure is None:
            _refuse_unreduced(runtime, slots)
        runtime.inner_steps = optimizer_steps_running() - 1 if runtime.stepping else 0
        if runtime.journal and runtime.inner_steps <= 0:
            runtime.journal.announce_step(optimizer, closure)
        runtime.steps += 1
        known.last_step = runtime.steps
        runtime.count_write(f"a step of {type(optimizer).__name__}", hash((1, *_settings(optimizer, known))))
        runtime.stepping = True
    if closure is None or not known.slots:
        return None
    kwargs = {**kwargs, "closure": functools.partial(_run_closure, optimizer, closure)}
    return (args[0], *args[2:]), kwargs


def _settings(optimizer: Optimizer, known: _Known) -> list[float]:
    """The learning rates that all ranks must share. Reading one from a device would make the host wait."""
    rates = (optimizer.param_groups[index].get("lr", 0) for index in known.common_groups)
    return [float(lr) for lr in rates if isinstance(lr, float) or getattr(lr, "is_cpu", False)]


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
    if known:
        known.replicas.note_versions()
    for runtime, slots in known.slots.items() if known else ():
        if runtime.inner_steps > 0:
            runtime.inner_steps -= 1
            continue
        runtime.stepping = False
        if runtime.weights_are_aliased and not runtime.backward.delivering:
            runtime.refresh_aliases(dict.fromkeys(slot.slab for slot in slots if slot.slab))


def watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)
