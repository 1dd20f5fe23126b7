"""What one call of `fully_shard` or `replicate` leaves on a module, and how to find it."""

import weakref
from typing import Any, cast

from torch import nn

from ..runtime import Runtime
from ..step.handle import Handle
from .lookup import unit_at, units_in
from .settings import Settings
from .unit import Callbacks, Unit


class _State:
    """Makes the units of one call, and gives them its settings and the runtime. They keep it alive."""

    def __init__(self, settings: Settings, runtime: Runtime, callbacks: Callbacks) -> None:
        self._settings, self._runtime, self._callbacks = settings, runtime, callbacks
        self._unit_refs: list[weakref.ref[Unit]] = []

    def _new_unit(self, module: nn.Module) -> Unit:
        unit = Unit(module, self, self._settings, self._runtime, self._callbacks)
        self._unit_refs.append(weakref.ref(unit))
        return unit

    @property
    def _units(self) -> list[Unit]:
        return [unit for ref in self._unit_refs if (unit := ref())]

    @property
    def _handles(self) -> list[Handle]:
        """The handles that this call made, children first."""
        return [unit.handle for unit in self._units if unit.params]

    def __deepcopy__(self, memo: dict[int, Any]) -> "_State":
        return type(self)(self._settings, self._runtime, self._callbacks)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(unit.name for unit in self._units)})"


class _FSDPState(_State):
    """Shared by the module that `fully_shard` was called on and the units that its policy chose."""


class _ReplicateState(_State):
    """The state of a module that `replicate` was called on."""


def state_at(module: nn.Module) -> _State | None:
    unit = unit_at(module)
    return cast(_State, unit.state) if unit else None


def _get_fsdp_states(module: nn.Module) -> list[_FSDPState]:
    """Each FSDP state at or below `module` once, depth first, also below a replicated module."""
    return list(dict.fromkeys(unit.state for unit in units_in(module) if isinstance(unit.state, _FSDPState)))
