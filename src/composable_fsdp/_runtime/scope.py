"""Finds what belongs to a unit: the modules below its own that no other unit has."""

import weakref
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from .._torch.modules import BatchNorm, buffers_of, parameters_of, submodules_of

if TYPE_CHECKING:
    from .unit import Unit

DOOR, IGNORED, IGNORED_PARAMS = "_fsdp_door", "_fsdp_ignored", "_fsdp_ignored_params"
"""Attributes of modules. A deep copy takes them along."""


def join_names(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix and name else prefix or name


def unit_around(module: nn.Module) -> "Unit | None":
    door = vars(module).get(DOOR)
    return door.unit if door else None


def unit_at(module: nn.Module) -> "Unit | None":
    unit = unit_around(module)
    return unit if unit and unit.module() is module else None


def count_entries(modules: Iterable[weakref.ref[nn.Module]]) -> int:
    alive = [module for ref in modules if (module := ref()) is not None]
    return sum(map(len, map(submodules_of, alive))) + sum(map(len, map(parameters_of, alive)))


@dataclass(frozen=True)
class Spot:
    """One entry of a module's parameters or buffers."""

    holder: dict[str, Any]
    key: str
    name: str
    in_norm: bool

    @property
    def tensor(self) -> Tensor:
        tensor: Tensor = self.holder[self.key]
        return tensor


@dataclass
class Claims:
    """What one call is about to do, which must leave no mark on the model until it can't fail."""

    units: Mapping[int, "Unit"] = field(default_factory=dict)
    """New units, by the identity of their module."""
    modules: dict[int, "Unit"] = field(default_factory=dict)
    ignored: set[int] = field(default_factory=set)
    """The identities of modules and parameters."""


@dataclass
class Scope:
    modules: list[tuple[str, nn.Module]] = field(default_factory=list)
    with_parameters: list[nn.Module] = field(default_factory=list)
    """Those that have a parameter of this unit in or below them."""
    parameters: list[Spot] = field(default_factory=list)
    buffers: list[Spot] = field(default_factory=list)
    ignored: list[Spot] = field(default_factory=list)
    """Ignored parameters, and the buffers of ignored modules."""
    children: list[tuple[str, "Unit"]] = field(default_factory=list)


def scan(unit: "Unit", root: nn.Module, claims: Claims) -> Scope:
    """Names are relative to `root`."""
    scanner = _Scanner(unit, claims, claims.ignored | ignored_parameters(root))
    scanner.visit(root, "", ignored=False)
    return scanner.scope


@dataclass
class _Scanner:
    unit: "Unit"
    claims: Claims
    marked: set[int]
    scope: Scope = field(default_factory=Scope)
    seen: set[int] = field(default_factory=set)

    def visit(self, module: nn.Module, path: str, *, ignored: bool) -> bool:
        """Returns whether the unit has a parameter in or below `module`."""
        scope, claims = self.scope, self.claims
        if id(module) in self.seen:
            return False
        self.seen.add(id(module))
        if path:
            if child := claims.units.get(id(module)) or unit_at(module):
                scope.children.append((path, child))
                return False
            if (unit_around(module) or claims.modules.get(id(module), self.unit)) is not self.unit:
                return False
            ignored = ignored or id(module) in self.marked or IGNORED in vars(module)
        if not ignored:
            scope.modules.append((path, module))
        found = False
        for spot in _spots(module, parameters_of(module), path):
            managed = not ignored and id(spot.tensor) not in self.marked
            (scope.parameters if managed else scope.ignored).append(spot)
            found |= managed
        (scope.ignored if ignored else scope.buffers).extend(_spots(module, buffers_of(module), path))
        for name, submodule in submodules_of(module).items():
            if submodule is not None:
                found |= self.visit(submodule, join_names(path, name), ignored=ignored)
        if found:
            scope.with_parameters.append(module)
        return found


def _spots(module: nn.Module, holder: dict[str, Any], path: str) -> Iterator[Spot]:
    for key, tensor in holder.items():
        if tensor is not None:
            yield Spot(holder, key, join_names(path, key), isinstance(module, BatchNorm))


def ignored_parameters(root: nn.Module) -> set[int]:
    """The identities of the parameters that earlier calls were told to leave alone."""
    return {
        id(parameters_of(module).get(key))
        for module in root.modules()
        for key in vars(module).get(IGNORED_PARAMS, ())
    }
