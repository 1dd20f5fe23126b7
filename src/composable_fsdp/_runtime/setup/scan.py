"""Looks at the units that are about to be set up, and has the ranks compare notes. Changes nothing."""

import hashlib
import itertools
import json
import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..._errors import RankMismatchError, ShardingError, name_ranks
from ..._facade.tensors import Computed, make_plain_parameter
from ..._facade.whole_mesh import on_whole_mesh
from ..._quantized.setup import check_cut, check_hooks, check_quantized, packing_of, show_weights, wrapping_of
from ..._tensor.parameter import ShardedParameter, check_grad_dtype
from ..._tensor.sharded import ShardedTensor
from ..._torch.dtensor import is_dtensor, local_of
from ..._torch.tensors import is_dense, sum_of_bits
from ..._transport.host import host_identity
from ..._xla.devices import is_lazy
from ..runtime import Runtime
from ..units.lookup import unit_around
from ..units.param import managed_of
from ..units.refs import TensorRef
from ..units.unit import Unit
from . import materialize
from .meshes import check_shard_dim, check_split, shard_dim_of, split_of
from .scope import Scope, join_names


@dataclass
class UnitScan:
    """What a set-up has found out about one unit: its path, its modules, its parameters and its device."""

    unit: Unit
    path: str
    scope: Scope
    own: list[TensorRef] = field(default_factory=list)
    """The first reference to each parameter that this unit will own."""
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    uneven: set[str] = field(default_factory=set)
    """The names of its tensors that are on the meta device on some ranks only. See Note [Uneven loading]."""

    @property
    def is_repeated(self) -> bool:
        """Whether the unit has been set up before."""
        return unit_around(self.scope.modules[0][1]) is not None

    @property
    def syncs(self) -> bool:
        """Whether this unit or an ancestor has `sync_module_states`, which also covers later additions."""
        return any(unit.settings.sync_module_states for unit in (self.unit, *self.unit.ancestors()))

    @property
    def takes_first_rank(self) -> bool:
        return self.syncs or len(self.unit.settings.shard_group.ranks) == 1

    def name_of(self, ref: TensorRef) -> str:
        return join_names(self.path, ref.name)

    def lacks_values(self, ref: TensorRef) -> bool:
        """Whether to materialize it. Units of the DTensor facade or the planner stay on the meta device."""
        return ref.tensor.is_meta and self.device.type != "meta" and not self.unit.settings.facade

    @property
    def waiting(self) -> list[TensorRef]:
        """The unit gets no storage while any of its parameters waits."""
        return list(filter(self.waits, self.own))

    def waits(self, ref: TensorRef) -> bool:
        """Whether it is under the DTensor facade, and on the meta device on any rank."""
        return bool(self.unit.settings.facade) and (ref.tensor.is_meta or self.name_of(ref) in self.uneven)

    def tensor_refs(self) -> list[TensorRef]:
        return [*self.own, *self.scope.buffers, *self.scope.ignored]


def assign_owners(scans: Sequence[UnitScan]) -> None:
    """A tied parameter belongs to the first unit that has it."""
    taken: set[int] = set()
    for scan in scans:
        for ref in scan.scope.parameters:
            managed = managed_of(ref.tensor)
            owner = managed and managed.unit()
            if id(ref.tensor) not in taken and owner in (None, scan.unit):
                taken.add(id(ref.tensor))
                scan.own.append(ref)


def check(scans: Sequence[UnitScan]) -> None:
    """Refuse what can't be sharded, and choose each unit's device."""
    for scan in scans:
        _check_scripted(scan)
        show_weights(scan.scope)
        for ref in scan.own:
            if type(ref.tensor) is Computed:
                make_plain_parameter(ref.tensor)
            name, is_new = scan.name_of(ref), not isinstance(ref.tensor, ShardedTensor)
            if not (is_new and check_quantized(ref.tensor, name, scan.unit.settings)):
                _check_parameter(ref.tensor, name, scan.unit.runtime)
            check_hooks(ref.tensor, name, scan.unit.settings)
            check_cut(
                ref.tensor,
                name,
                is_on_whole_mesh=bool(on_whole_mesh(ref.tensor)),
                has_shard_dim=bool(shard_dim_of(ref.tensor, scan.unit.settings)),
            )
        scan.device = _device_of(scan)
        for ref in scan.own:
            if split := split_of(ref.tensor):
                check_split(split, scan.name_of(ref), scan.unit, scan.device)
            if shard_dim := shard_dim_of(ref.tensor, scan.unit.settings):
                check_shard_dim(shard_dim, ref.tensor, scan.name_of(ref))
        if scan.is_repeated and (waiting := scan.waiting):
            raise ShardingError(
                f"{scan.name_of(waiting[0])} is still on the meta device. Call to_empty and initialize the "
                "model, or load it with load_state_dict(assign=True)."
            )
    _check_overlaps(scans)


def _check_scripted(scan: UnitScan) -> None:
    own = scan.unit.module()
    found = [
        path for path, module in scan.scope.scripted if any(p.requires_grad for p in module.parameters())
    ]
    if isinstance(own, torch.jit.ScriptModule) and scan.own and not scan.unit.settings.plain:
        found.append("")
    if found:
        raise ShardingError(
            f"{join_names(scan.path, found[0]) or 'The module'} is TorchScript, which keeps its own "
            "references to its weights, so they can't be sharded. Use the Python module, freeze it, or pass "
            "it in ignored_modules."
        )


def _check_parameter(param: Tensor, name: str, runtime: Runtime) -> None:
    if isinstance(param, nn.UninitializedParameter):
        raise ShardingError(f"{name} is lazy and has no shape yet. Run one forward before sharding.")
    if isinstance(param, ShardedParameter) or type(param) is ShardedTensor:
        if param._sharding.runtime is not runtime:
            raise ShardingError(f"{name} is already sharded over other ranks.")
    elif not is_dtensor(param) and (
        type(param) is not nn.Parameter or param.is_quantized or param.layout != torch.strided
    ):
        kind = type(param).__name__ if type(param) is not nn.Parameter else "sparse or quantized tensor"
        remedy = "Make it a plain Parameter, or freeze it and pass" if param.requires_grad else "Pass"
        raise ShardingError(f"{name} is a {kind}, which can't be sharded. {remedy} it in ignored_params.")
    elif is_dtensor(param) and not is_dense(local_of(param)):
        raise ShardingError(
            f"{name} is a DTensor of a {type(local_of(param)).__name__}, which can't be sharded."
        )
    elif not param.is_leaf or param.is_inference():
        raise ShardingError(f"{name} was made in inference mode or is no leaf, so it can't be trained.")
    else:
        check_grad_dtype(param, getattr(param, "grad_dtype", None), name)


def _device_of(scan: UnitScan) -> torch.device:
    settings, rebuilding = scan.unit.settings, bool(scan.unit.params)
    if settings.device and (settings.offload or settings.facade or not rebuilding):
        return settings.device
    if rebuilding and settings.offload:
        return next(param._sharding.topology.device for param in scan.unit.params)  # type: ignore[attr-defined,no-any-return]
    devices = {ref.tensor.device: ref for ref in scan.own if not ref.tensor.is_meta}
    if len(devices) > 1:
        found = " and ".join(f"{scan.name_of(ref)} is on {device}" for device, ref in devices.items())
        raise ShardingError(f"A unit computes on one device, but {found}. Move them, or pass device_id.")
    return next(iter(devices), torch.device("cpu"))


def _check_overlaps(scans: Sequence[UnitScan]) -> None:
    """Two parameters on the same memory are tied in a way that sharding would undo."""
    spans, params = [], {id(ref.tensor) for scan in scans for ref in scan.own}
    for scan in scans:
        if scan.unit.settings.plain:
            continue
        for ref in scan.tensor_refs():
            tensor = ref.tensor
            owner: Any = tensor._owner if type(tensor) is ShardedTensor else None
            if owner and id(tensor) in params and id(owner.param()) in params:
                raise _shared_memory(owner.name, scan.name_of(ref))
            dense = type(tensor) in (nn.Parameter, Tensor) and tensor.layout == torch.strided
            if dense and not (tensor.is_meta or is_lazy(tensor.device)) and tensor.numel():
                last = sum(
                    (size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True)
                )
                if last + 1 == tensor.numel():  # slices with gaps may interleave without overlapping
                    spans.append((tensor.data_ptr(), tensor.nbytes, id(tensor), scan.name_of(ref)))
    for (start, size, first, name), (other, _, second, other_name) in itertools.pairwise(sorted(spans)):
        if other < start + size and first != second and {first, second} & params:
            raise _shared_memory(name, other_name)


def _shared_memory(name: str, other_name: str) -> ShardingError:
    return ShardingError(
        f"{name} and {other_name} share memory but are different tensors, and sharding would part "
        "them. Tie them by assigning the same Parameter to both, or clone one."
    )


def _signature(scans: Sequence[UnitScan]) -> dict[str, str]:
    entries = {}
    for scan in scans:
        settings, unit = scan.unit.settings, scan.path or "the root module"
        entries.update({f"{key} of {unit}": value for key, value in settings.signature().items()})
        entries[f"device of {unit}"] = scan.device.type
        shared = settings.sync_module_states or len(settings.replica_group.ranks) > 1
        own = {id(ref) for ref in scan.own}
        for ref in (*scan.scope.parameters, *(scan.scope.buffers if shared else ())):
            tensor = ref.tensor
            traits = [f"{tensor.dtype} {tuple(tensor.shape)} in {unit}"]
            if isinstance(tensor, nn.Parameter):
                layout = split_of(tensor) or packing_of(tensor) or wrapping_of(tensor)
                traits += map(str, filter(None, (layout, shard_dim_of(tensor, settings))))
                may_differ = settings.sync_module_states or (settings.facade and not packing_of(tensor))
                states = {
                    "frozen": not tensor.requires_grad,
                    "tied": id(ref) not in own,
                    "exempt from param_dtype": ref.exempt,
                    "with a gradient": tensor.grad is not None,
                    "on the meta device": tensor.is_meta and not may_differ,
                }
                traits += [state for state, holds in states.items() if holds]
            entries[scan.name_of(ref)] = ", ".join(traits)
    return entries


def agree(scans: Sequence[UnitScan], runtime: Runtime, doing: str) -> dict[str, Any]:
    """Check on every rank, raise on all if any check fails or the ranks differ, and return rank 0's notes."""
    problem, signature = None, {}
    try:
        check(scans)
        signature = _signature(scans)
    except ShardingError as error:
        problem = str(error)
    notes: dict[str, Any] = {
        "problem": problem,
        "digest": hashlib.sha256(json.dumps(signature).encode()).hexdigest()[:16],
        "device": _device_identity(scans),
        "added": _added_values(scans) if not problem else None,
        "dead": [number for number, route in runtime.executor.routes.items() if not route.bucket()],
    }
    if tp_shards := _tp_shards_to_send(scans):
        notes["tp_shards"] = tp_shards
    if waiting := [scan.name_of(ref) for scan in scans for ref in _owned(scan) if scan.waits(ref)]:
        notes["waiting"] = waiting
    uninitialized = [
        scan.name_of(ref) for scan in scans for ref in scan.tensor_refs() if scan.lacks_values(ref)
    ]
    if runtime.comm.rank == 0 and not problem:
        notes["meta"] = uninitialized
    if uninitialized:
        notes["seed"] = materialize.generator_state(seed_device(scans)) if "meta" in notes else None
    everyone = runtime.exchange(doing, notes)
    runtime.schedule.forget()
    if dead := set(notes["dead"]).intersection(*(other["dead"] for other in everyone)):
        runtime.executor.forget_routes(dead)
        runtime.comm.release_memory()
    for rank, other in zip(runtime.comm.ranks, everyone, strict=True):
        if other["problem"]:
            raise ShardingError(problem or f"On rank {rank}: {other['problem']}")
    if odd := [index for index, other in enumerate(everyone) if other["digest"] != everyone[0]["digest"]]:
        raise _difference(runtime, signature, odd[0])
    missing = {name for other in everyone for name in other.get("tp_shards", ())} - set(everyone[0]["meta"])
    if missing:
        raise ShardingError(
            f"{min(missing)} is a DTensor, so the first rank has only its own shard to send. With "
            "sync_module_states, give it values on all ranks of that one's mesh, or load them after sharding."
        )
    if any(other["added"] != notes["added"] for other in everyone):
        raise RankMismatchError(
            f"The parameters that were added to the model, such as {notes['added'][0]}, start with different "
            "values on different ranks. Seed all ranks alike before adding them, or shard with "
            "sync_module_states=True."
        )
    if notes["device"] and not runtime.comm.simulated:
        _warn_if_devices_idle(notes["device"], [other["device"] for other in everyone], runtime)
    on_meta = [set(other.get("waiting", ())) for other in everyone]
    if uneven := set.union(*on_meta) - set.intersection(*on_meta):
        for scan in scans:
            scan.uneven = uneven.intersection(map(scan.name_of, _owned(scan)))
    first: dict[str, Any] = everyone[0]
    return first


def _owned(scan: UnitScan) -> list[TensorRef]:
    return [*scan.own, *scan.scope.buffers]


def _tp_shards_to_send(scans: Sequence[UnitScan]) -> list[str]:
    """The DTensors whose tensor-parallel shard this rank should broadcast, but has no values for."""
    return [
        scan.name_of(ref)
        for scan in scans
        if scan.syncs
        and scan.unit.settings.has_dtensors
        and dist.get_rank() == scan.unit.settings.data_ranks[0]
        for ref in scan.tensor_refs()
        if is_dtensor(ref.tensor) and scan.lacks_values(ref)
    ]


def _added_values(scans: Sequence[UnitScan]) -> list[Any] | None:
    """A name and a checksum for what a sharded model has gained, such as adapters, unless it is sent."""
    added = [
        (scan.name_of(ref), ref.tensor)
        for scan in scans
        if scan.is_repeated and not scan.takes_first_rank and scan.unit.runtime.comm.has_values
        for ref in scan.own
        if type(ref.tensor) is nn.Parameter and not ref.tensor.is_meta and not managed_of(ref.tensor)
    ]
    return [added[0][0], hash(tuple(int(sum_of_bits(tensor)) for _, tensor in added))] if added else None


def _device_identity(scans: Sequence[UnitScan]) -> list[str] | None:
    """Equal for ranks that compute on the same accelerator, if they had a choice of several."""
    device = seed_device(scans)
    if device.type == "cpu" or torch.accelerator.device_count() < 2:
        return None
    visible = sorted((name, value) for name, value in os.environ.items() if name.endswith("_VISIBLE_DEVICES"))
    return [hashlib.sha256(f"{host_identity()}{visible}".encode()).hexdigest()[:16], str(device)]


def _warn_if_devices_idle(mine: list[str], everyone: list[Any], runtime: Runtime) -> None:
    """NCCL would refuse this with an error that names no cause, and gloo would only be slow."""
    sharing = [rank for rank, theirs in zip(runtime.comm.ranks, everyone, strict=True) if theirs == mine]
    used = {theirs[1] for theirs in everyone if theirs and theirs[0] == mine[0]}
    if len(sharing) > 1 and len(used) < torch.accelerator.device_count():
        warnings.warn(
            f"{mine[1]} is the device of {name_ranks(sharing)}, while others on their host are idle. "
            'Give each rank its own, as in device_id=int(os.environ["LOCAL_RANK"]).',
            stacklevel=2,
        )


def materialize_device(device: torch.device) -> torch.device:
    """Where full tensors are initialised. On XLA each would be a program to compile."""
    return torch.device("cpu") if is_lazy(device) else device


def seed_device(scans: Sequence[UnitScan]) -> torch.device:
    """The device whose generator materializes these units, beside the host's."""
    devices = (materialize_device(scan.device) for scan in scans)
    return next((device for device in devices if device.type != "cpu"), torch.device("cpu"))


def _difference(runtime: Runtime, signature: dict[str, str], odd: int) -> RankMismatchError:
    comm = runtime.comm
    signatures = comm.control.exchange(signature if comm.rank in (0, odd) else None)
    first, second = signatures[0], signatures[odd]
    ranks = comm.ranks[0], comm.ranks[odd]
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
