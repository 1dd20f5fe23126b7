"""Looks at the units that are about to be set up, and has the ranks compare notes. Changes nothing."""

import hashlib
import itertools
import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from .._errors import RankMismatchError, ShardingError
from .._tensor.parameter import ShardedParameter
from .._tensor.sharded import ShardedTensor
from . import fill
from .runtime import Runtime
from .scope import Scope, Spot, join_names
from .slot import slot_of

if TYPE_CHECKING:
    from .unit import Unit


@dataclass
class Survey:
    """One unit's part in a set-up."""

    unit: "Unit"
    path: str
    scope: Scope
    own: list[Spot] = field(default_factory=list)
    """The first spot of each parameter that this unit will own."""
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))

    def name_of(self, spot: Spot) -> str:
        return join_names(self.path, spot.name)

    def spots(self) -> list[Spot]:
        return [*self.own, *self.scope.buffers, *self.scope.ignored]


def assign_owners(surveys: Sequence[Survey]) -> None:
    """A tied parameter belongs to the first unit that has it."""
    taken: set[int] = set()
    for survey in surveys:
        for spot in survey.scope.parameters:
            slot = slot_of(spot.tensor)
            owner = slot and slot.unit()
            if id(spot.tensor) not in taken and owner in (None, survey.unit):
                taken.add(id(spot.tensor))
                survey.own.append(spot)


def check(surveys: Sequence[Survey]) -> None:
    """Refuse what can't be sharded, and choose each unit's device."""
    for survey in surveys:
        for spot in survey.own:
            _check_parameter(spot.tensor, survey.name_of(spot), survey.unit.runtime)
        survey.device = _device_of(survey)
    _check_overlaps(surveys)


def _check_parameter(param: Tensor, name: str, runtime: Runtime) -> None:
    if isinstance(param, nn.UninitializedParameter):
        raise ShardingError(f"{name} is lazy and has no shape yet. Run one forward before sharding.")
    if isinstance(param, ShardedParameter) or type(param) is ShardedTensor:
        if param._place.ranks is not runtime:
            raise ShardingError(f"{name} is already sharded over other ranks.")
    elif type(param) is not nn.Parameter or param.is_quantized or param.layout != torch.strided:
        kind = type(param).__name__ if type(param) is not nn.Parameter else "sparse or quantized tensor"
        raise ShardingError(f"{name} is a {kind}, which can't be sharded. Pass it in ignored_params.")
    elif not param.is_leaf or param.is_inference():
        raise ShardingError(f"{name} was made in inference mode or is no leaf, so it can't be trained.")


def _device_of(survey: Survey) -> torch.device:
    settings, rebuilding = survey.unit.settings, bool(survey.unit.owned)
    if settings.device and (settings.offload or not rebuilding):
        return settings.device
    if rebuilding and settings.offload:
        return next(param._place.topology.device for param, _ in survey.unit.owned.values())  # type: ignore[attr-defined,no-any-return]
    devices = {spot.tensor.device: spot for spot in survey.own if not spot.tensor.is_meta}
    if len(devices) > 1:
        found = " and ".join(f"{survey.name_of(spot)} is on {device}" for device, spot in devices.items())
        raise ShardingError(f"A unit computes on one device, but {found}. Move them, or pass device_id.")
    return next(iter(devices), torch.device("cpu"))


def _check_overlaps(surveys: Sequence[Survey]) -> None:
    """Two parameters on the same memory are tied in a way that sharding would undo."""
    spans, params = [], {id(spot.tensor) for survey in surveys for spot in survey.own}
    for survey in surveys:
        for spot in [] if survey.unit.settings.plain else survey.spots():
            tensor = spot.tensor
            owner: Any = tensor._owner if type(tensor) is ShardedTensor else None
            if owner and id(tensor) in params and id(owner.param()) in params:
                raise _shared_memory(owner.name, survey.name_of(spot))
            dense = type(tensor) in (nn.Parameter, Tensor) and tensor.layout == torch.strided
            if dense and tensor.device.type not in ("meta", "xla") and tensor.numel():
                last = sum(
                    (size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True)
                )
                if last + 1 == tensor.numel():  # slices with gaps may interleave without overlapping
                    spans.append((tensor.data_ptr(), tensor.nbytes, id(tensor), survey.name_of(spot)))
    for (start, size, first, name), (other, _, second, other_name) in itertools.pairwise(sorted(spans)):
        if other < start + size and first != second and {first, second} & params:
            raise _shared_memory(name, other_name)


def _shared_memory(name: str, other_name: str) -> ShardingError:
    return ShardingError(
        f"{name} and {other_name} share memory but are different tensors, and sharding would part "
        "them. Tie them by assigning the same Parameter to both, or clone one."
    )


def _signature(surveys: Sequence[Survey]) -> dict[str, str]:
    entries = {}
    for survey in surveys:
        settings, unit = survey.unit.settings, survey.path or "the root module"
        entries.update({f"{key} of {unit}": value for key, value in settings.signature().items()})
        entries[f"device of {unit}"] = survey.device.type
        shared = settings.sync_module_states or len(settings.replica_group.ranks) > 1
        own = {id(spot) for spot in survey.own}
        for spot in (*survey.scope.parameters, *(survey.scope.buffers if shared else ())):
            tensor = spot.tensor
            traits = [f"{tensor.dtype} {tuple(tensor.shape)} in {unit}"]
            if isinstance(tensor, nn.Parameter):
                traits += ["frozen"] * (not tensor.requires_grad) + ["tied"] * (id(spot) not in own)
                traits += ["with a gradient"] * (tensor.grad is not None)
                traits += ["on the meta device"] * (tensor.is_meta and not settings.sync_module_states)
            entries[survey.name_of(spot)] = ", ".join(traits)
    return entries


def agree(surveys: Sequence[Survey], runtime: Runtime, doing: str) -> dict[str, Any]:
    """Check on every rank, raise on all if any objects or they differ, and return rank 0's notes."""
    problem, signature = None, {}
    try:
        check(surveys)
        signature = _signature(surveys)
    except ShardingError as error:
        problem = str(error)
    notes: dict[str, Any] = {
        "problem": problem,
        "digest": hashlib.sha256(json.dumps(signature).encode()).hexdigest()[:16],
        "dead": [number for number, route in runtime.traffic.routes.items() if route.is_dead()],
    }
    if runtime.network.rank == 0 and not problem:
        notes["meta"] = [s.name_of(spot) for s in surveys for spot in s.spots() if spot.tensor.is_meta]
    if any(spot.tensor.is_meta for survey in surveys for spot in survey.spots()):
        notes["seed"] = fill.generator_state(fill_device(surveys[0].device)) if "meta" in notes else None
    everyone = runtime.exchange(doing, notes)
    runtime.schedule.forget()
    if dead := set(notes["dead"]).intersection(*(other["dead"] for other in everyone[1:] if notes["dead"])):
        for number in dead:
            del runtime.traffic.routes[number]
        runtime.network.release_memory()
    for rank, other in zip(runtime.network.ranks, everyone, strict=True):
        if other["problem"]:
            raise ShardingError(problem or f"On rank {rank}: {other['problem']}")
    if odd := [index for index, other in enumerate(everyone) if other["digest"] != everyone[0]["digest"]]:
        raise _difference(runtime, signature, odd[0])
    first: dict[str, Any] = everyone[0]
    return first


def fill_device(device: torch.device) -> torch.device:
    """Where whole tensors are initialised. On XLA each would be a program to compile."""
    return torch.device("cpu") if device.type == "xla" else device


def _difference(runtime: Runtime, signature: dict[str, str], odd: int) -> RankMismatchError:
    network = runtime.network
    signatures = network.channel.exchange(signature if network.rank in (0, odd) else None)
    first, second = signatures[0], signatures[odd]
    ranks = network.ranks[0], network.ranks[odd]
    key = next((key for key in (*first, *second) if first.get(key) != second.get(key)), None)
    if key is None:
        key = next(a for a, b in zip(first, second, strict=True) if a != b)
        found = f"{key} comes at another place on rank {ranks[1]} than on rank {ranks[0]}"
    else:
        here, there = first.get(key, "absent"), second.get(key, "absent")
        found = f"{key} is {here} on rank {ranks[0]}, but {there} on rank {ranks[1]}"
    return RankMismatchError(
        f"The ranks' models differ: {found}. Build and shard the same model on every rank."
    )
