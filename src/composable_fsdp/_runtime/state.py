"""What one call of `fully_shard` or `replicate` leaves on a module, and how to find it."""

import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from torch import nn

from .handle import Handle
from .runtime import Runtime
from .scope import unit_at
from .settings import Settings

if TYPE_CHECKING:
    from .unit import Unit


class _State:
    def __init__(self, settings: Settings, runtime: Runtime) -> None:
        self._settings, self._runtime = settings, runtime
        self._unit_refs: list[weakref.ref[Unit]] = []

    @property
    def _units(self) -> list["Unit"]:
        return [unit for ref in self._unit_refs if (unit := ref())]

    @property
    def _handles(self) -> list[Handle]:
        """The handles that this call made, children first."""
        return [unit.handle for unit in self._units if unit.owned]

    def __deepcopy__(self, memo: dict[int, Any]) -> "_State":
        return type(self)(self._settings, self._runtime)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(unit.name for unit in self._units)})"


class _FSDPState(_State):
    """Shared by the module that `fully_shard` was called on and the units that its policy chose."""


class _ReplicateState(_State):
    """Of a module that `replicate` was called on."""


def state_at(module: nn.Module) -> _State | None:
    unit = unit_at(module)
    return unit.state if unit else None


def units_in(module: nn.Module) -> Iterator["Unit"]:
    """The units at and below `module`, depth first."""
    return (unit for submodule in module.modules() if (unit := unit_at(submodule)))


def _get_fsdp_states(module: nn.Module) -> list[_FSDPState]:
    """Each FSDP state at or below `module` once, depth first, also below a replicated module."""
    return list(dict.fromkeys(unit.state for unit in units_in(module) if isinstance(unit.state, _FSDPState)))
