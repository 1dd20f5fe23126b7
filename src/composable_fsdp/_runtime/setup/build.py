"""Sets units up: when they are made, and again after a cast, a move, a deep copy or a new submodule."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn

from ..._errors import ShardingError
from ..._facade import loading
from ..._facade.setup import adopt_dtensor
from ..._quantized.setup import is_same_weight, keep_descriptions, watch_layers
from ..._tensor.parameter import ShardedParameter
from ..._tensor.sharded import ShardedTensor
from ..._torch.dtensor import is_dtensor, local_of
from ..._torch.modules import parameters_of
from ..._torch.trainers import trainer_that_wraps
from ..._xla.devices import is_lazy
from ..step.handle import Handle
from ..step.weights import Weight
from ..units.lookup import unit_around
from ..units.param import managed_of
from ..units.unit import Callbacks, Unit
from . import materialize, storing
from .scan import UnitScan, agree, assign_owners, materialize_device, seed_device
from .scope import Claims, find_scope, join_names
from .wiring import connect, needs_handle


def scan_trees(roots: Sequence[Unit], claims: Claims) -> list[UnitScan]:
    """All units at and below `roots`, children first, each once. Several roots are named by their index."""
    scans: dict[Unit, UnitScan] = {}
    for number, root in enumerate(roots):
        root.runtime.residents.swap_back()
        _scan(root, str(number) if len(roots) > 1 else "", claims, scans)
    return list(scans.values())


def _scan(unit: Unit, path: str, claims: Claims, scans: dict[Unit, UnitScan]) -> None:
    module = unit.module()
    if unit in scans or module is None:
        return
    scope = find_scope(unit, module, claims)
    for name, child in scope.children:
        _scan(child, join_names(path, name), claims, scans)
    if any(id(submodule) in claims.modules for _, submodule in scope.modules):
        scope = find_scope(unit, module, claims)  # a child has claimed a module that the two share
    claims.modules.update((id(submodule), unit) for _, submodule in scope.modules)
    scans[unit] = UnitScan(unit, path, scope)


@torch.inference_mode(False)
def install(roots: Sequence[Unit], claims: Claims) -> None:
    """Collective. Set up the new units of `claims`. If it raises, the model is as it was."""
    scans = scan_trees(roots, claims)
    new = set(claims.units.values())
    if stale := next((scan for scan in scans if scan.unit.runtime.retired), None):
        raise ShardingError(
            f"{stale.path} was sharded before the present process group was started, so its ranks would "
            "train apart. Start the group first."
        )
    _set_up([scan for scan in scans if scan.unit in new], f"calling {roots[0].settings.api}")
    pending = [scan.unit for scan in scans if scan.unit not in new and _has_new_parameters(scan)]
    connect(scans, new)
    for scan in scans:
        if scan.unit in new:
            loading.begin(scan.unit, is_uneven=bool(scan.uneven))
    for unit in pending:
        unit.request_setup()


@torch.inference_mode(False)
def prepare(root: Unit, rescan: bool) -> None:
    """Collective if anything has changed. Without `rescan`, parameters that are new are left for later."""
    scans = [scan for scan in scan_trees([root], Claims()) if not scan.unit.summoned]
    if any(scan.unit.is_open for scan in scans):
        return
    changed = [scan for scan in scans if scan.unit.stale or (rescan and _has_new_parameters(scan))]
    for runtime in dict.fromkeys(scan.unit.runtime for scan in changed):
        _set_up(
            [s for s in changed if s.unit.runtime is runtime], "setting up a model that was changed or copied"
        )
    connect(scans, {scan.unit for scan in scans if needs_handle(scan) or scan in changed})
    if seeded := dict.fromkeys(scan.unit.runtime for scan in scans if scan.unit.uninitialized.seed):
        for runtime in seeded:
            runtime.sync_ranks("starting to materialize a model from the meta device")
        root.materialize()
        for runtime in seeded:
            runtime.sync_ranks("materializing a model from the meta device")
    for scan in scans:
        scan.unit.needs_setup = not rescan


CALLBACKS = Callbacks(prepare, materialize.materialize)


def _has_new_parameters(scan: UnitScan) -> bool:
    params = (ref.tensor for ref in scan.scope.parameters if isinstance(ref.tensor, nn.Parameter))
    return any(managed_of(param) is None for param in params)


def _set_up(scans: Sequence[UnitScan], doing: str) -> None:
    runtime = scans[0].unit.runtime
    runtime.look_at_gradients()
    assign_owners(scans)
    notes = agree(scans, runtime, doing)
    runtime.residents.clear()
    allocations = storing.allocate(scans)
    # Nothing below refuses, so the model may now be changed.
    views = _views_of_parameters(scans)
    uninitialized = set(notes["meta"])
    seed = materialize.take_seed(notes["seed"], seed_device(scans)) if notes.get("seed") else None
    placeholders: dict[int, Tensor] = {}
    with torch.no_grad():
        for scan in scans:
            unit = scan.unit
            unit.params.start_over({id(ref.tensor) for ref in scan.own})
            unit.handle = Handle(runtime.residents, unit.name, strategy=unit.settings.strategy)
            _place_unsharded_tensors(scan, uninitialized, placeholders)
            keep_descriptions(scan.scope)
            if (
                any(scan.name_of(ref) in uninitialized for ref in scan.tensor_refs())
                or unit.uninitialized.full
            ):
                unit.uninitialized.seed = unit.uninitialized.seed or seed
        for allocation in allocations:
            allocation.scan.unit.handle.own.append(storing.store(allocation, uninitialized))
    for scan in scans:
        watch_layers(scan.scope)
        scan.unit.params.are_loose = bool(scan.waiting)
        scan.unit.params.stale |= scan.unit.params.are_loose
    for module, key, param, detached, geometry in views:
        with torch.enable_grad():
            vars(module)[key] = (param.detach() if detached else param).as_strided(*geometry)


def _place_unsharded_tensors(
    scan: UnitScan, uninitialized: set[str], placeholders: dict[int, Tensor]
) -> None:
    """Buffers, and parameters that are not sharded: moved, made equal, or left to be materialized."""
    unit, scope, settings = scan.unit, scan.scope, scan.unit.settings
    first_time = not scan.is_repeated
    unit.uninitialized.device = materialize_device(scan.device)
    shared = first_time and (settings.sync_module_states or len(settings.replica_group.ranks) > 1)
    for ref in scope.buffers:
        key = id(ref.tensor)
        if ref.tensor.is_meta and settings.facade:
            continue
        if key in placeholders and not ref.tensor.is_meta:
            ref.holder[ref.key] = placeholders[key]
        elif shared and scan.name_of(ref) not in uninitialized and not scan.waits(ref):
            comm, groups = unit.runtime.comm, (settings.shard_group, settings.replica_group)
            topology = unit.runtime.topology(*(comm.transport(g, scan.device) for g in groups), groups)  # type: ignore[call-arg,arg-type]
            if is_dtensor(ref.tensor):
                local_of(ref.tensor).copy_(storing.from_first_rank(local_of(ref.tensor), topology))
                continue
            value = storing.from_first_rank(ref.tensor, storing.syncing(scan, topology))
            stays = not ref.tensor.is_meta and (settings.device is None or ref.tensor.device == value.device)
            ref.holder[ref.key] = ref.tensor.copy_(value) if stays else value
        elif first_time and settings.device and not ref.tensor.is_meta:
            moved = ref.tensor.to(settings.device)
            placeholders[~key] = ref.tensor  # keeps its identity from being used again
            ref.holder[ref.key] = placeholders[key] = moved
    full = [*scope.buffers, *scope.ignored, *(scan.own if settings.plain else ())]
    for ref in list(filter(scan.lacks_values, full)):
        placeholders[~id(ref.tensor)] = ref.tensor
        materialize.leave_uninitialized(unit.uninitialized, ref, placeholders, scan.device)


def _views_of_parameters(scans: Sequence[UnitScan]) -> list[tuple[nn.Module, str, Tensor, bool, Any]]:
    """Attributes such as `self.transposed = self.weight.t()`, which must follow their parameter."""
    params = [ref.tensor for scan in scans if not scan.unit.settings.plain for ref in scan.own]
    by_storage = {
        param.untyped_storage().data_ptr(): param
        for param in params
        if type(param) is nn.Parameter
        and not (param.is_meta or is_lazy(param.device))
        and param.is_contiguous()
    }
    if not by_storage:
        return []
    views: list[tuple[nn.Module, str, Tensor, bool, Any]] = []
    for module in (module for scan in scans for _, module in scan.scope.modules):
        for key, value in vars(module).items():
            if (
                type(value) is Tensor
                and value.layout == torch.strided
                and value.numel()
                and not (value.is_meta or is_lazy(value.device))
            ):
                param = by_storage.get(value.untyped_storage().data_ptr())
                if param is not None and param.dtype == value.dtype:
                    offset = value.storage_offset() - param.storage_offset()
                    views.append(
                        (module, key, param, not value.requires_grad, (value.shape, value.stride(), offset))
                    )
    return views


def _note_change(module: nn.Module, name: str, value: object) -> Any:
    """The hook for a newly registered parameter or submodule. A result takes the place of `value`."""
    present = parameters_of(module).get(name) if isinstance(value, Tensor) else None
    if present is not None and is_same_weight(present, value):
        return present
    if is_dtensor(value) and isinstance(present, ShardedParameter) and present._sharding.holds(value):
        adopt_dtensor(cast(Tensor, value), present)
    if isinstance(value, nn.Module) and _is_ddp(module):
        _refuse_plain_trainer(value)
    if isinstance(value, nn.Module) and _is_ddp(module) and unit_around(value):
        warnings.warn(
            f"{type(value).__name__} is sharded or replicated already, so DistributedDataParallel adds only "
            "a full copy of the gradients and a second reduction. Leave it out. With accelerate, use the "
            "Accelerator of composable_fsdp.integrations.accelerate.",
            stacklevel=4,
        )
    if isinstance(value, Weight):
        if parameters_of(module).get(name) is value:
            return None
        value.owner.adopt(parameters_of(module), name, value)
    if (unit := unit_around(module)) and not unit.runtime.state.materializing:
        unit.request_setup()
        unit.params.forget_addresses()  # a parametrization makes a new node at the old address
    return None


def _refuse_plain_trainer(model: nn.Module) -> None:
    """It saves on the first rank alone, so the run would end at its first checkpoint."""
    is_sharded = any(isinstance(p, ShardedParameter) and p._sharding.is_divided for p in model.parameters())
    if is_sharded and (trainer := trainer_that_wraps()):
        own = "ShardedTrainer" if trainer == "Trainer" else f"`class T(ShardedTrainer, {trainer})`"
        raise ShardingError(
            f"{type(model).__name__} is sharded, and {trainer} could train it but not save it. Use {own}, "
            "from composable_fsdp.integrations.transformers."
        )


def _is_ddp(module: nn.Module) -> bool:
    return any(kind.__name__ == "DistributedDataParallel" for kind in type(module).__mro__)


def _swap_or_assign(swap: Callable[[Tensor, Tensor], None], t1: Tensor, t2: Tensor) -> None:
    """Replaces `swap_tensors`, which loads and casts call under `set_swap_module_params_on_conversion`.

    Our tensors must keep their type and attributes, so they are assigned to instead.
    """
    if managed_of(t1) or isinstance(t1, ShardedTensor):
        t1.data = t2
    else:
        swap(t1, t2)


def watch_modules() -> None:
    """From now on a unit learns of each parameter or submodule that one of its modules is given."""
    nn.modules.module.register_module_parameter_registration_hook(_note_change)
    nn.modules.module.register_module_module_registration_hook(_note_change)
    torch.utils.swap_tensors = functools.partial(_swap_or_assign, torch.utils.swap_tensors)
