"""Keeps an optimizer's replicated parameters equal. They are plain tensors, so each step checks them."""

import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field

from torch import Tensor

from ..._errors import ShardingError
from ..units.lookup import unit_of
from ..units.param import ManagedParam
from ..units.unit import Unit


@dataclass
class _Members:
    """One unit's parameters in the optimizer, and how the last step left them."""

    managed_params: list[ManagedParam] = field(default_factory=list)
    params: list[Tensor] = field(default_factory=list)
    deliveries: int = 0
    averaged: dict[ManagedParam, weakref.ref[Tensor]] | None = None
    """The assigned gradients that this step has averaged. None if it takes its gradients as delivered."""


class Replicas:
    """Owns what the last step left of one optimizer's replicated parameters, to tell what has changed."""

    def __init__(self) -> None:
        self._members: weakref.WeakKeyDictionary[Unit, _Members] = weakref.WeakKeyDictionary()

    def add(self, managed: ManagedParam, param: Tensor) -> None:
        if unit := unit_of(managed):
            members = self._members.setdefault(unit, _Members())
            members.managed_params.append(managed)
            members.params.append(param)

    def refuse_unseen_casts(self) -> None:
        """Raise if a unit was cast or moved since its last call, and has gradients.

        A cast is noticed only once, so the unit's parameters in other optimizers count too.
        """
        for unit in list(self._members):
            if unit.check_plain_parameters() and any(p.grad is not None for p in unit.params):
                raise ShardingError(
                    f"{unit.name} was cast or moved after replicate, and has not been called since, so its "
                    "gradients may not have been averaged. Call the module itself, not only its parts or "
                    "methods."
                )

    def average_assigned_gradients(self, *, again: bool = False) -> None:
        """A `.grad` that no backward has delivered was assigned, and may be this rank's own.

        `again` is for those that the step's hooks have assigned since the last call.
        """
        for unit, members in self._shared():
            before = members.deliveries
            members.deliveries = sum(bucket.backward_passes for bucket in unit.handle.own)
            if before != members.deliveries:
                members.averaged = None
            elif not again:  # It may also be left from the last step. That can be averaged again, not summed.
                members.averaged = None if before and not unit.settings.mean else {}
            if (averaged := members.averaged) is None:
                continue
            for managed, param in zip(members.managed_params, members.params, strict=True):
                done = averaged.get(managed)
                is_done = done is not None and (done() is param.grad or not unit.settings.mean)
                if managed.bucket and type(param.grad) is Tensor and not is_done:
                    unit.runtime.sync_ranks(f"averaging the tensor that was assigned to {managed.name}.grad")
                    param.grad = managed.bucket.topologies[0].combine(param.grad, mean=managed.bucket.mean)
                    averaged[managed] = weakref.ref(param.grad)

    def compare_edits(self) -> None:
        """Have the ranks compare the replicas that any of them had written to by the last backward."""
        for unit, members in self._shared():
            if suspects := unit.runtime.edits.suspect_replicas:
                for managed, param in zip(members.managed_params, members.params, strict=True):
                    if managed.key in suspects:
                        suspects.remove(managed.key)
                        unit.runtime.require_equal(managed.name, param, managed.key)
        self.note_edits()

    def note_edits(self) -> None:
        for unit, _ in self._shared():
            unit.note_written_replicas()

    def note_versions(self) -> None:
        """The optimizer's own writes need no comparison."""
        for unit in self._members:
            unit.params.note_versions()

    def _shared(self) -> Iterator[tuple[Unit, _Members]]:
        return ((unit, members) for unit, members in list(self._members.items()) if has_equal_replicas(unit))


def has_equal_replicas(unit: Unit) -> bool:
    """Under post-local SGD replicas differ, and inside `join` they are made equal at the end."""
    settings = unit.settings
    has_replicas = settings.plain and len(settings.replica_group.ranks) > 1
    return has_replicas and settings.local_from is None and not unit.runtime.observer


def compare_replicas(unit: Unit) -> None:
    """Have the ranks compare a unit's plain parameters, whose writes through `.data` nothing has seen."""
    if has_equal_replicas(unit):
        for managed, param in unit.params.items():
            unit.runtime.require_equal(managed.name, param, managed.key)
