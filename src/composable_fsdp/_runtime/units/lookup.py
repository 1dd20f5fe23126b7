"""Finds the unit of a module or of a parameter."""

from collections.abc import Iterable, Iterator
from typing import cast

from torch import nn

from ..runtime import Runtime
from .param import ManagedParam, all_managed
from .unit import Unit

HOOKS = "_fsdp_hooks"
"""The attribute in which each module of a unit keeps its `UnitHooks`. A deep copy takes it along."""


def unit_around(module: nn.Module) -> Unit | None:
    hooks = vars(module).get(HOOKS)
    return hooks.unit if hooks else None


def units_around(modules: Iterable[nn.Module]) -> list[Unit]:
    """The units that `modules` belong to, each once and in the order of `modules`."""
    return list(dict.fromkeys([hooks.unit for module in modules if (hooks := vars(module).get(HOOKS))]))


def unit_at(module: nn.Module) -> Unit | None:
    unit = unit_around(module)
    return unit if unit and unit.module() is module else None


def units_in(module: nn.Module) -> Iterator[Unit]:
    """The units at and below `module`, depth first."""
    return (unit for submodule in module.modules() if (unit := unit_at(submodule)))


def unit_of(managed: ManagedParam | None) -> Unit | None:
    return cast(Unit | None, managed and managed.unit())


def digest_of_model(units: Iterable[Unit], runtime: Runtime) -> int:
    """Equal on the runtime's ranks if they mean the same model. Names can't tell a model from its copy."""
    return hash(
        tuple(
            sorted([unit.handle.number for unit in units if unit.runtime is runtime and unit.handle.buckets])
        )
    )


def live_roots() -> list[Unit]:
    """The outermost units, in the order in which they were set up."""
    return list(dict.fromkeys(unit.root() for unit in dict.fromkeys(map(unit_of, all_managed())) if unit))
