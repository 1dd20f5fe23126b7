"""Sets units up: when they are made, and again after a cast, a move, a deep copy or a new submodule."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from .._errors import ShardingError
from .._torch.modules import parameters_of
from . import fill, storing
from .handle import Handle
from .scope import Claims, join_names, scan, unit_around
from .slot import slot_of
from .survey import Survey, agree, assign_owners, fill_device
from .weights import Weight
from .wiring import connect, needs_handle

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


@torch.inference_mode(False)
def install(root: "Unit", claims: Claims) -> None:
    """Collective. Set up the new units of `claims`. If it raises, the model is as it was."""
    surveys = survey_tree(root, claims)
    new = set(claims.units.values())
    if stale := next((survey for survey in surveys if survey.unit.runtime.retired), None):
        raise ShardingError(
            f"{stale.path} was sharded before the present process group was started, so its ranks would "
            "train apart. Start the group first."
        )
    _set_up([survey for survey in surveys if survey.unit in new], f"calling {root.settings.api}")
    connect(surveys, new)


@torch.inference_mode(False)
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
    connect(surveys, {survey.unit for survey in surveys if needs_handle(survey) or survey in changed})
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


def _set_up(surveys: Sequence[Survey], doing: str) -> None:
    runtime = surveys[0].unit.runtime
    assign_owners(surveys)
    notes = agree(surveys, runtime, doing)
    runtime.residents.clear()
    drafts = storing.allocate(surveys)
    # Nothing below refuses, so the model may now be changed.
    views = _views_of_parameters(surveys)
    unfilled = set(notes["meta"])
    seed = fill.take_seed(notes["seed"]) if notes.get("seed") else None
    blanks: dict[int, Tensor] = {}
    with torch.no_grad():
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


def _views_of_parameters(surveys: Sequence[Survey]) -> list[tuple[nn.Module, str, Tensor, bool, Any]]:
    """Attributes such as `self.transposed = self.weight.t()`, which must follow their parameter."""
    params = [spot.tensor for survey in surveys if not survey.unit.settings.plain for spot in survey.own]
    by_storage = {
        param.untyped_storage().data_ptr(): param
        for param in params
        if type(param) is nn.Parameter and param.device.type not in ("meta", "xla") and param.is_contiguous()
    }
    views: list[tuple[nn.Module, str, Tensor, bool, Any]] = []
    for module in (module for survey in surveys if by_storage for _, module in survey.scope.modules):
        for key, value in vars(module).items():
            if (
                type(value) is Tensor
                and value.layout == torch.strided
                and value.numel()
                and value.device.type not in ("meta", "xla")
            ):
                param = by_storage.get(value.untyped_storage().data_ptr())
                if param is not None and param.dtype == value.dtype:
                    offset = value.storage_offset() - param.storage_offset()
                    views.append(
                        (module, key, param, not value.requires_grad, (value.shape, value.stride(), offset))
                    )
    return views


def _note_change(module: nn.Module, name: str, value: object) -> None:
    if isinstance(value, Weight):
        holder, slot = parameters_of(module), slot_of(value._parameter())
        if holder.get(name) is value:
            return
        for running in slot.runtime.active if slot else ():
            running.adopt(holder, name, value)
    if (unit := unit_around(module)) and not unit.runtime.filling:
        unit.flag()
        unit.addresses = [], []  # a parametrization gives its parameter a new node at the old address


nn.modules.module.register_module_parameter_registration_hook(_note_change)
nn.modules.module.register_module_module_registration_hook(_note_change)
