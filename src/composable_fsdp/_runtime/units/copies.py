"""Gives a deep copy of a module a unit of its own, which sets itself up when it is first used."""

import copy
import weakref
from typing import Any, cast

from torch import nn

from .lookup import unit_around
from .param import managed_of
from .state import _State
from .unit import Unit


def unit_for_copy(unit: Unit, original: nn.Module, memo: dict[int, Any]) -> tuple[Unit, bool]:
    """The unit of the copy of `original`, a module of `unit`, and whether only part of `unit` is copied.

    The outermost module that is copied makes the unit, and leaves it in `memo` for those below.
    """
    key = ~id(unit)  # No object has this identity, and `memo[id(unit)]` must be the copy alone.
    new, covered, partial = memo.get(key, (None, (), False))
    if id(original) not in covered or original is unit.module():
        new, partial = _new_unit(unit, memo[id(original)], memo), original is not unit.module()
        memo[key] = new, set(map(id, original.modules())), partial
        _own_copies(new, unit, original, memo)
    return new, partial


def _new_unit(unit: Unit, module: nn.Module, memo: dict[int, Any]) -> Unit:
    new = memo[id(unit)] = copy.deepcopy(cast(_State, unit.state), memo)._new_unit(module)
    new.name, new.params.stale, new.needs_setup = unit.name, True, True
    if parent := unit.parent and memo.get(id(unit.parent())):
        new.parent = weakref.ref(parent)
        parent.children.append(new)
    return new


def _own_copies(new: Unit, unit: Unit, original: nn.Module, memo: dict[int, Any]) -> None:
    for module in original.modules():
        if unit_around(module) is not unit:
            continue
        for param in module.parameters(recurse=False):
            if (managed := managed_of(param)) and not managed_of(copied := copy.deepcopy(param, memo)):
                new.own(copied, managed.name)
