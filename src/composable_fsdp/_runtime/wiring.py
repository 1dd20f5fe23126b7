"""Connects units whose parameters are stored to their modules and to each other."""

import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import nn

from .._options import ShardingStrategy
from .._torch.modules import mark_managed
from . import storing
from .door import Door
from .forward import Batch
from .handle import Handle
from .scope import DOOR, Scope, count_entries
from .slab import Slab
from .slot import slot_of
from .survey import Survey
from .weights import Source

if TYPE_CHECKING:
    from .unit import Unit


def connect(surveys: Sequence[Survey], new_handles: set["Unit"]) -> None:
    """Give units their names, their place in the tree, their hooks, and the list of weights to swap."""
    for survey in surveys:
        unit, scope = survey.unit, survey.scope
        unit.name = survey.path or type(unit.module()).__name__
        unit.children = [child for _, child in scope.children]
        for child in unit.children:
            child.parent = weakref.ref(unit)
        if unit in new_handles:
            _make_handle(survey)
        _rename(survey)
        _make_batches(survey)
        _add_doors(unit, scope)
        unit.buffers = [(spot.holder, spot.key) for spot in scope.buffers if not spot.in_norm]
        unit.recurrent = [
            weakref.ref(module) for _, module in scope.modules if isinstance(module, nn.RNNBase)
        ]
        if unit.settings.plain:
            unit.note_addresses()
        unit.members = [weakref.ref(module) for _, module in scope.modules]
        unit.members += [member for child in unit.children for member in child.members]
        unit.entries = count_entries(unit.members)
        unit.plain_units = [plain for child in unit.children for plain in child.plain_units]
        unit.plain_units += [weakref.ref(unit)] * unit.settings.plain
        unit.gathers = unit.runtime.plans_gathers_of(unit.handle) or any(c.gathers for c in unit.children)
        transports = (slab.topologies[0].shards for slab in unit.handle.slabs)
        unit.lazy = next(
            (transport for transport in transports if transport.lazy and transport.size > 1), None
        )
        unit.needs_look = (
            unit.stale or bool(unit.unfilled.seed) or any(child.needs_look for child in unit.children)
        )
        dtypes = {batch.dtype for batch in unit.batches if batch.dtype.is_floating_point}
        dtypes = dtypes or {child.dtype for child in unit.children if child.dtype}
        unit.dtype = unit.settings.precision.param_dtype or (dtypes.pop() if len(dtypes) == 1 else None)
        unit.foreign_dtypes = _foreign_dtypes(unit)
    for survey in surveys:
        survey.unit.handle.ancestors = frozenset(unit.handle.number for unit in survey.unit.ancestors())


def _foreign_dtypes(unit: "Unit") -> frozenset[torch.dtype]:
    precision = unit.settings.precision
    if precision.cast_forward_inputs is False:
        return frozenset()
    others = [
        child for child in unit.children if child.settings.precision.param_dtype != precision.param_dtype
    ]
    returned = (child.settings.precision.output_dtype or child.dtype for child in others)
    return frozenset(dtype for dtype in returned if dtype and dtype != unit.dtype)


def _make_handle(survey: Survey) -> None:
    unit = survey.unit
    handle = unit.handle = Handle(unit.name, unit.handle.own, _borrowed(survey), unit.settings.strategy)
    if handle.slabs:
        handle.number = unit.runtime.traffic.add_route(unit.name, handle.slabs, unit.settings.prefetch)
    for slab in handle.own:
        unit.runtime.handle_of[slab] = weakref.ref(handle)


def _rename(survey: Survey) -> None:
    unit, routes = survey.unit, survey.unit.runtime.traffic.routes
    unit.handle.name = unit.name
    for number in (unit.handle.number, *(slab.number for slab in unit.handle.own)):
        if number in routes:
            routes[number].name = unit.name
    for spot in reversed(survey.scope.parameters):
        if (slot := slot_of(spot.tensor)) and slot.unit() is unit:
            slot.rename(survey.name_of(spot))


def _make_batches(survey: Survey) -> None:
    unit, settings, handle = survey.unit, survey.unit.settings, survey.unit.handle
    positions = {slab: position for position, slab in enumerate(handle.slabs)}
    batches: dict[Slab, Batch] = {}
    seen: dict[int, int] = {}
    for spot in survey.scope.parameters:
        slot = slot_of(spot.tensor)
        if slot is None or slot.slab is None:
            continue
        slab, spec, plain = slot.slab, slot.slab.spec, not slot.slab.shards.parts
        # A weight that is tied to another unit's replica needs no gather, but it does need this one's cast.
        if slab not in positions and not (plain and settings.precision.param_dtype):
            continue
        if slab not in batches:
            in_place = slab.shards.visible and spec.compute_dtype == spec.dtype and not spec.offload
            reshards = not in_place and settings.strategy is not ShardingStrategy.SHARD_GRAD_OP
            source = None if plain else Source(unit.runtime.residents, handle, positions[slab], reshards)
            batches[slab] = Batch(
                slab, source, storing.dtypes_of(spec.dtype, spot.in_norm, settings.precision)[0]
            )
        batch = batches[slab]
        if id(spot.tensor) not in seen:
            seen[id(spot.tensor)] = len(batch.params)
            batch.indices.append(slot.index)
            batch.params.append(spot.tensor)
        batch.spots.append((spot.holder, spot.key, seen[id(spot.tensor)]))
    unit.batches = list(batches.values())


def _add_doors(unit: "Unit", scope: Scope) -> None:
    inner_hooks = not unit.settings.plain or unit.settings.precision.param_dtype is not None
    with_parameters = set(map(id, scope.with_parameters))
    unit.inner_modules = [
        weakref.ref(module) for module in scope.with_parameters if inner_hooks and module is not unit.module()
    ]
    for path, module in scope.modules:
        if DOOR not in vars(module):
            Door(unit, module).install(hooks=not path or (inner_hooks and id(module) in with_parameters))
            if not unit.settings.plain:
                mark_managed(module)


def _borrowed(survey: Survey) -> list[Slab]:
    """The slabs of other units that hold weights tied to this one's, where one gather can fetch both."""
    unit, slabs = survey.unit, dict[Slab, None]()
    transport = unit.handle.own[0].topologies[0].shards if unit.handle.own else None
    for spot in [] if unit.settings.plain else survey.scope.parameters:
        slot = slot_of(spot.tensor)
        if (
            slot
            and slot.slab
            and slot.unit() is not unit
            and slot.runtime is unit.runtime
            and slot.slab.shards.parts
        ):
            transport = transport or slot.slab.topologies[0].shards
            if slot.slab.topologies[0].shards is transport:
                slabs[slot.slab] = None
    return list(slabs)


def needs_handle(survey: Survey) -> bool:
    return _borrowed(survey) != survey.unit.handle.borrowed
