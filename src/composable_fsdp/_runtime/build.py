"""Sets units up: when they are made, and again after a cast, a move, a deep copy or a new submodule."""

import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from .._options import ShardingStrategy
from .._torch import mark_managed
from . import fill, storing
from .door import Door
from .forward import Batch
from .handle import Handle
from .scope import DOOR, Claims, Scope, join_names, scan, unit_around
from .slab import Slab
from .slot import slot_of
from .survey import Survey, agree, assign_owners, fill_device
from .weights import Source

if TYPE_CHECKING:
    from .unit import Unit


def survey_tree(root: "Unit", claims: Claims) -> list[Survey]:
    """All units at and below `root`, children first, each once."""
    surveys: dict[Unit, Survey] = {}
    _survey(root, "", claims, surveys)
    return list(surveys.values())


def _survey(unit: "Unit", path: str, claims: Claims, surveys: dict["Unit", Survey]) -> None:
    module = unit.module()
    if unit in surveys or module is None:
        return
    scope = scan(unit, module, claims)
    for name, child in scope.children:
        _survey(child, join_names(path, name), claims, surveys)
    if any(id(submodule) in claims.modules for _, submodule in scope.modules):
        scope = scan(unit, module, claims)  # a child has claimed a module that the two share
    claims.modules.update((id(submodule), unit) for _, submodule in scope.modules)
    surveys[unit] = Survey(unit, path, scope)


def install(root: "Unit", claims: Claims) -> None:
    """Collective. Set up the new units of `claims`. If it raises, the model is as it was."""
    surveys = survey_tree(root, claims)
    new = set(claims.units.values())
    _set_up([survey for survey in surveys if survey.unit in new], f"calling {root.settings.api}")
    _connect(surveys, new)


def prepare(root: "Unit", *, rescan: bool) -> None:
    """Collective if anything has changed. Without `rescan`, parameters that are new are left for later."""
    surveys = [survey for survey in survey_tree(root, Claims()) if not survey.unit.summoned]
    if any(survey.unit.opener for survey in surveys):
        return
    changed = [survey for survey in surveys if survey.unit.stale or (rescan and _has_new_parameters(survey))]
    for runtime in dict.fromkeys(survey.unit.runtime for survey in changed):
        _set_up(
            [s for s in changed if s.unit.runtime is runtime], "setting up a model that was changed or copied"
        )
    _connect(surveys, {survey.unit for survey in surveys if _needs_handle(survey) or survey in changed})
    if seeded := dict.fromkeys(survey.unit.runtime for survey in surveys if survey.unit.unfilled.seed):
        for runtime in seeded:
            runtime.meet("starting to fill a model from the meta device")
        root.fill()
        for runtime in seeded:
            runtime.meet("filling a model from the meta device")
    for survey in surveys:
        survey.unit.needs_look = not rescan


def _has_new_parameters(survey: Survey) -> bool:
    params = (spot.tensor for spot in survey.scope.parameters if isinstance(spot.tensor, nn.Parameter))
    return any(slot_of(param) is None for param in params)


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


def _needs_handle(survey: Survey) -> bool:
    return _borrowed(survey) != survey.unit.handle.borrowed


def _set_up(surveys: Sequence[Survey], doing: str) -> None:
    runtime = surveys[0].unit.runtime
    assign_owners(surveys)
    notes = agree(surveys, runtime, doing)
    runtime.residents.clear()
    drafts = storing.allocate(surveys)
    # Nothing below refuses, so the model may now be changed.
    views = [view for survey in surveys for view in _views_of_parameters(survey)]
    unfilled = set(notes["meta"])
    seed = fill.take_seed(notes["seed"]) if notes.get("seed") else None
    blanks: dict[int, Tensor] = {}
    with torch.inference_mode(False), torch.no_grad():
        for survey in surveys:
            unit, kept = survey.unit, {id(spot.tensor) for spot in survey.own}
            unit.owned = {slot: entry for slot, entry in unit.owned.items() if id(entry[0]) in kept}
            unit.accumulators, unit.stale = [], False
            unit.handle = Handle(unit.name, [], [], unit.settings.strategy)
            _place_whole_tensors(survey, unfilled, blanks)
            if any(survey.name_of(spot) in unfilled for spot in survey.spots()) or unit.unfilled.whole:
                unit.unfilled.seed = unit.unfilled.seed or seed
        for draft in drafts:
            draft.survey.unit.handle.own.append(storing.store(draft, unfilled))
    for module, key, param, detached, geometry in views:
        with torch.enable_grad():
            vars(module)[key] = (param.detach() if detached else param).as_strided(*geometry)


def _place_whole_tensors(survey: Survey, unfilled: set[str], blanks: dict[int, Tensor]) -> None:
    """Buffers, and parameters that are not sharded: moved, made equal, or readied for filling."""
    unit, scope, settings = survey.unit, survey.scope, survey.unit.settings
    first_time = unit_around(survey.scope.modules[0][1]) is None
    unit.unfilled.device = fill_device(survey.device)
    shared = first_time and (settings.sync_module_states or len(settings.replica_group.ranks) > 1)
    for spot in scope.buffers:
        key = id(spot.tensor)
        if key in blanks and not spot.tensor.is_meta:
            spot.holder[spot.key] = blanks[key]
        elif shared and survey.name_of(spot) not in unfilled:
            network, groups = unit.runtime.network, (settings.shard_group, settings.replica_group)
            topology = unit.runtime.topology(*(network.transport(g, survey.device) for g in groups), groups)  # type: ignore[call-arg,arg-type]
            value = storing.from_first_rank(spot.tensor, topology)
            stays = not spot.tensor.is_meta and (
                settings.device is None or spot.tensor.device == value.device
            )
            spot.holder[spot.key] = spot.tensor.copy_(value) if stays else value
        elif first_time and settings.device and not spot.tensor.is_meta:
            moved = spot.tensor.to(settings.device)
            blanks[~key] = spot.tensor  # keeps its identity from being used again
            spot.holder[spot.key] = blanks[key] = moved
    whole = [*scope.buffers, *scope.ignored, *(survey.own if settings.plain else ())]
    for spot in [spot for spot in whole if spot.tensor.is_meta]:
        blanks[~id(spot.tensor)] = spot.tensor
        unit.unfilled.add_whole(spot, blanks, survey.device)


def _views_of_parameters(survey: Survey) -> list[tuple[nn.Module, str, Tensor, bool, Any]]:
    """Attributes such as `self.transposed = self.weight.t()`, which must follow their parameter."""
    params = [spot.tensor for spot in survey.own if type(spot.tensor) is nn.Parameter]
    if survey.unit.settings.plain or any(param.device.type in ("meta", "xla") for param in params):
        return []
    by_storage = {param.untyped_storage().data_ptr(): param for param in params if param.is_contiguous()}
    views: list[tuple[nn.Module, str, Tensor, bool, Any]] = []
    for _, module in survey.scope.modules:
        for key, value in vars(module).items():
            if (
                type(value) is Tensor
                and value.layout == torch.strided
                and value.numel()
                and not value.is_meta
            ):
                param = by_storage.get(value.untyped_storage().data_ptr())
                if param is not None and param.dtype == value.dtype:
                    offset = value.storage_offset() - param.storage_offset()
                    views.append(
                        (module, key, param, not value.requires_grad, (value.shape, value.stride(), offset))
                    )
    return views


def _connect(surveys: Sequence[Survey], new_handles: set["Unit"]) -> None:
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
        unit.plain_units = [plain for child in unit.children for plain in child.plain_units]
        unit.plain_units += [weakref.ref(unit)] * unit.settings.plain
        unit.gathers = any(child.gathers for child in unit.children) or any(
            slab.topologies[0].shards.size > 1 or slab.spec.offload for slab in unit.handle.slabs
        )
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
        if slot is None or slot.slab is None or slot.slab not in positions:
            continue
        slab, spec = slot.slab, slot.slab.spec
        if slab not in batches:
            in_place = slab.shards.visible and spec.compute_dtype == spec.dtype and not spec.offload
            reshards = not in_place and settings.strategy is not ShardingStrategy.SHARD_GRAD_OP
            source = (
                None if settings.plain else Source(unit.runtime.residents, handle, positions[slab], reshards)
            )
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


def _note_change(module: nn.Module, name: str, value: object) -> None:
    if (unit := unit_around(module)) and not unit.runtime.filling:
        unit.flag()
        unit.addresses = [], []  # a parametrization gives its parameter a new node at the old address


nn.modules.module.register_module_parameter_registration_hook(_note_change)
nn.modules.module.register_module_module_registration_hook(_note_change)
