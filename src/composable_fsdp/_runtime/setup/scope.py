"""Finds what belongs to a unit: the modules below its own that no other unit has."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from ..._torch.modules import BatchNorm, buffers_of, parameters_of, submodules_of
from ..units.lookup import unit_around, unit_at
from ..units.refs import TensorRef
from ..units.unit import Unit

IGNORED, IGNORED_PARAMS, EXEMPT_PARAMS = "_fsdp_ignored", "_fsdp_ignored_params", "_fsdp_exempt_params"
"""Attributes of modules. A deep copy takes them along."""


def join_names(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix and name else prefix or name


@dataclass
class Claims:
    """What one call is about to do, which must leave no mark on the model until it can't fail."""

    units: Mapping[int, Unit] = field(default_factory=dict)
    """New units, by the identity of their module."""
    modules: dict[int, Unit] = field(default_factory=dict)
    ignored: set[int] = field(default_factory=set)
    """The identities of the ignored modules and parameters."""


@dataclass
class Scope:
    modules: list[tuple[str, nn.Module]] = field(default_factory=list)
    with_parameters: list[nn.Module] = field(default_factory=list)
    """The modules that have a parameter of this unit in or below them."""
    parameters: list[TensorRef] = field(default_factory=list)
    buffers: list[TensorRef] = field(default_factory=list)
    ignored: list[TensorRef] = field(default_factory=list)
    """Ignored parameters, and the buffers of ignored modules."""
    scripted: list[tuple[str, nn.Module]] = field(default_factory=list)
    """TorchScript keeps its own references to weights, so these stay unsharded and must be frozen."""
    children: list[tuple[str, Unit]] = field(default_factory=list)


def find_scope(unit: Unit, root: nn.Module, claims: Claims) -> Scope:
    """Names are relative to `root`."""
    scanner = _Scanner(unit, claims, claims.ignored | ignored_parameters(root))
    scanner.visit(root, "", ignored=False)
    return scanner.scope


@dataclass
class _Scanner:
    """Walks one unit's modules and fills its `Scope`. It stops at child units."""

    unit: Unit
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
            if isinstance(module, torch.jit.ScriptModule) and not (ignored or self.unit.settings.plain):
                scope.scripted.append((path, module))
                ignored = True
        if not ignored:
            scope.modules.append((path, module))
        found = False
        for ref in _tensor_refs(module, parameters_of(module), path):
            managed = not ignored and id(ref.tensor) not in self.marked
            (scope.parameters if managed else scope.ignored).append(ref)
            found |= managed
        (scope.ignored if ignored else scope.buffers).extend(_tensor_refs(module, buffers_of(module), path))
        for name, submodule in submodules_of(module).items():
            if submodule is not None:
                found |= self.visit(submodule, join_names(path, name), ignored=ignored)
        if found:
            scope.with_parameters.append(module)
        return found


def _tensor_refs(module: nn.Module, holder: dict[str, Any], path: str) -> Iterator[TensorRef]:
    in_norm = isinstance(module, BatchNorm)
    own = (*module.parameters(recurse=False), *module.buffers(recurse=False)) if in_norm else ()
    stays = in_norm and all(tensor.dtype == torch.float32 for tensor in own if tensor.is_floating_point())
    exempt = vars(module).get(EXEMPT_PARAMS, ())
    for key, tensor in holder.items():
        if tensor is not None:
            yield TensorRef(holder, key, join_names(path, key), in_norm, stays, key in exempt)


def ignored_parameters(root: nn.Module) -> set[int]:
    """The identities of the parameters that earlier calls were told to leave alone."""
    return {
        id(parameters_of(module).get(key))
        for module in root.modules()
        for key in vars(module).get(IGNORED_PARAMS, ())
    }
