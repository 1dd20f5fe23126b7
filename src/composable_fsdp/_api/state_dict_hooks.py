"""Makes `state_dict` give DTensors, and `load_state_dict` take them.

A model's `state_dict` never communicates. An optimizer's has a hook here too.
"""

import contextlib
import functools
import warnings
import weakref
from collections.abc import Iterator
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.optim import Optimizer

from .._errors import ShardingError
from .._facade import nf4
from .._facade.tensors import as_real, facade_of
from .._layout import Cut
from .._offload.paging import offloads_state, put_away
from .._quantized import local_step
from .._quantized.low_bit import library_of
from .._quantized.packing import misfit_text, same_meaning
from .._runtime.optim.optimizers import params_of, takes_parts
from .._runtime.setup.meshes import grid_of
from .._runtime.units.lookup import unit_around, unit_of
from .._runtime.units.param import managed_of
from .._runtime.units.unit import Unit
from .._tensor.parameter import ShardedParameter
from .._tensor.pickled import SavedPart
from .._tensor.sharded import HOW_TO_SAVE, ShardedTensor, sharded_packing, wrap
from .._tensor.split import MeshSplit
from .._tensor.views import ShardedView
from .._torch.dtensor import cut_placement, dtensor_from, is_dtensor, is_own_shard, local_of
from .._torch.frames import dcp_optimizer_load, dcp_wants_full_tensors, transformers_is_saving
from .._torch.modules import buffers_of, parameters_of
from .._torch.tensors import is_dense, on_own_storage
from .._transport.storage import shard_of
from .._tree import leaves, map_instances

_ASSIGN = "assign_to_params_buffers"
_HOOKED = "_fsdp_state_dict_hooks"
_meshes: weakref.WeakKeyDictionary[object, dict[object, DeviceMesh | None]] = weakref.WeakKeyDictionary()
_being_saved: set[Optimizer] = set()


def add_state_dict_hooks(root: nn.Module) -> None:
    """Each module looks after its own tensors, with plain functions, which a deep copy can share."""
    for module in root.modules():
        has_tensors = parameters_of(module) or buffers_of(module)
        if (
            has_tensors
            and unit_around(module)
            and not isinstance(module, torch.jit.ScriptModule)
            and _HOOKED not in vars(module)
        ):
            vars(module)[_HOOKED] = True
            if cast(Unit, unit_around(module)).settings.facade:
                module.register_state_dict_pre_hook(_reshard)
            module.register_state_dict_post_hook(_after_state_dict)
            module.register_load_state_dict_pre_hook(_before_load)


def _reshard(module: nn.Module, *_: Any) -> None:
    if unit := unit_around(module):
        unit.runtime.residents.swap_back([unit.handle])


def _after_state_dict(module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    for name, param in parameters_of(module).items():
        value = state.get(prefix + name)
        is_alias = (
            isinstance(param, ShardedTensor) and getattr(value, "__dict__", {}).get("_local") is param._local
        )
        if not is_alias or value is param:  # with keep_vars it is the parameter itself
            continue
        alias = cast(ShardedTensor, value)
        if alias.is_meta and nf4.mesh_of(alias) is not None:
            state[prefix + name] = nf4.without_values(alias)
        elif alias._sharding.facade or not transformers_is_saving():
            state[prefix + name], alias._is_state = as_dtensor(alias, param), True
            if alias._owner and is_dtensor(entry := state[prefix + name]):
                alias._owner.lend(local_of(entry))
        elif not (alias._sharding.is_divided or alias._sharding.packing):
            state[prefix + name] = on_own_storage(alias.to_local())
        else:  # It writes on the first rank only, and the others would go on as if it had.
            raise ShardingError(
                f"save_pretrained needs {prefix + name} whole, and it is sharded. {HOW_TO_SAVE}"
            )


def _before_load(module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any, *_: Any) -> None:
    _reshard(module)
    # The runtime and the optimizer hold these very tensors, so `assign=True` can't replace them. It copies,
    # and a parameter with the DTensor facade also takes the value's dtype and leaves the meta device.
    unit, assigns = unit_around(module), metadata.get(_ASSIGN)
    if not (unit and unit.settings.facade):
        metadata[_ASSIGN] = assigns = False
    for name, tensor in (*parameters_of(module).items(), *buffers_of(module).items()):
        value = state.get(prefix + name)
        if nf4.is_rows_for(value, tensor):
            value = state[prefix + name] = nf4.as_bytes(prefix + name, value, tensor)
        if tensor is None or not isinstance(value, Tensor) or value.shape != tensor.shape:
            continue
        if problem := other_settings(prefix + name, value, tensor):
            raise ShardingError(problem)
        if unit and (problem := other_table(prefix + name, value, tensor)):
            _defer_error(unit, problem)
            value = state[prefix + name] = tensor.detach()
        elif is_dtensor(value):
            value = state[prefix + name] = _shard_or_deferred_error(module, prefix + name, value, tensor)
        elif isinstance(tensor, ShardedTensor) and is_dense(value) and not value.is_meta:
            value = state[prefix + name] = own_shard(value, tensor)
        if type(value) is ShardedTensor and value._is_watched:  # Each rank may load from where it likes.
            value = state[prefix + name] = wrap(value._values(), value._sharding)
        if unit and unit.loading and isinstance(tensor, ShardedParameter):
            unit.loading.loaded[tensor._sharding.name] += 1
        if assigns and isinstance(tensor, ShardedParameter):
            _assign(tensor, value)
            state[prefix + name] = tensor


@torch.no_grad()
def _assign(param: Tensor, value: Tensor) -> None:
    if param.is_meta or param.dtype != value.dtype:
        param.data = value
    else:
        param.copy_(value)


def own_shard(full: Tensor, target: ShardedTensor) -> Tensor:
    """This rank's local shard of `full`, or `full` itself if there are replicas.

    A state dict is taken to be the same on all ranks, so that they may take turns to load it.
    """
    sharding = target._sharding
    return full if sharding.topology.replicas.size > 1 else wrap(sharding.shard_of(full.detach()), sharding)


def _shard_or_deferred_error(module: nn.Module, key: str, value: Tensor, target: Tensor) -> Tensor:
    unit = unit_around(module)
    if unit is None or not (problem := foreign_shard(key, value)):
        return shard_in(value, target)
    _defer_error(unit, problem)
    return target.detach()


def _defer_error(unit: Unit, problem: str) -> None:
    """Has all ranks raise at the next sync point.

    Others may see nothing wrong, and would wait for a rank that raised here.
    """
    if not unit.runtime.schedule.checks.deferred_error:
        unit.runtime.schedule.checks.deferred_error = problem
        warnings.warn(f"{problem} All ranks will raise this at their next collective call.", stacklevel=3)


def other_settings(key: str, value: Tensor, target: object) -> str | None:
    """Why `value`, the bytes of a quantized weight with their description, does not fit `target`, or None."""
    own, wanted = sharded_packing(value), sharded_packing(target)
    offered = value.quantized if isinstance(value, SavedPart) else own and own.description()
    if offered and wanted and not same_meaning(offered, wanted.description()):
        return misfit_text(key, offered, wanted.description())
    return None


def other_table(key: str, value: Tensor, target: object) -> str | None:
    """Why `value` does not fit `target`, if one is NF4 and the other FP4.

    This is for bytes without a description, as `torch.distributed.checkpoint` reads them. Only a rank that
    holds some of the table of values can tell.
    """
    if (packing := sharded_packing(target)) is None or value.shape != (packing.nbytes,):
        return None
    local_shard, start = value, 0
    if isinstance(value, ShardedTensor):
        local_shard, start = value._local, value._sharding.bounds[0]
    elif isinstance(value, SavedPart):
        local_shard, start = value.local_shard, value.bounds[0]
    if not is_dense(local_shard) or not packing.has_other_table(local_shard, start):
        return None
    return (
        f"The state does not fit: {key} was saved in the other of NF4 and FP4, and is {packing.meaning} in "
        "the model. Quantize the model as the saved one was."
    )


def foreign_shard(key: str, value: Any) -> str | None:
    if is_own_shard(value):
        return None
    saver = int(value.device_mesh.mesh[tuple(value.device_mesh.get_coordinate())])
    return (
        f"The state dict holds the part of {key} that rank {saver} saved, "
        "and not this rank's. torch.save(model.state_dict()) writes one rank's shards. To save on one rank "
        "and load on all, use full_state_dict or save_checkpoint."
    )


def add_optimizer_hook(optimizer: Optimizer) -> None:
    if _HOOKED not in vars(optimizer):
        vars(optimizer)[_HOOKED] = True
        with contextlib.suppress(AttributeError):  # a wrapper has no hooks of its own
            optimizer.register_state_dict_post_hook(_after_optimizer_state_dict)
            optimizer.register_load_state_dict_post_hook(_after_optimizer_load)


@contextlib.contextmanager
def without_dtensors(optimizer: Optimizer) -> Iterator[None]:
    """In this block the optimizer's state dict has our own tensors, also under the DTensor facade."""
    _being_saved.add(optimizer)
    try:
        yield
    finally:
        _being_saved.discard(optimizer)


def _after_optimizer_load(optimizer: Optimizer) -> None:
    """torch has put the state beside its parameters, where `offload_optimizer` does not want it."""
    if any(map(offloads_state, params := params_of(optimizer))) and takes_parts(optimizer):
        put_away(optimizer, params)


def _after_optimizer_state_dict(optimizer: Optimizer, packed: dict[str, Any]) -> None:
    library, wants_full_tensors, states = library_of(optimizer), dcp_wants_full_tensors(), packed["state"]
    loading = dcp_optimizer_load()  # It cuts the full tensors only for those that are DTensors here.
    for group, numbered in zip(optimizer.param_groups, packed["param_groups"], strict=True):
        for param, number in zip(group["params"], numbered["params"], strict=True):
            if number not in states:
                continue
            if library and local_step.steps_on_local_shard(optimizer, param):
                if wants_full_tensors or loading:
                    states[number] = local_step.as_full(library, optimizer, param, states[number])
                if loading and loading.broadcast_from_rank0:
                    _refuse_broadcast(optimizer, states[number])
                states[number] = local_step.nested(states[number], param)
            elif wants_full_tensors or loading or (facade_of(param) and optimizer not in _being_saved):
                convert = functools.partial(as_dtensor, param=param)
                states[number] = map_instances(ShardedTensor, convert, dict(states[number]))
            else:
                for value in leaves(states[number]):
                    if isinstance(value, ShardedTensor):
                        value._is_state = True


def _refuse_broadcast(optimizer: Optimizer, state: dict[str, Any]) -> None:
    """torch would raise on the first rank only, and leave the others waiting."""
    if any(isinstance(value, Tensor) and not is_dense(value) for value in state.values()):
        raise ShardingError(
            f"torch can't broadcast the quantized state of {type(optimizer).__name__}. Give every rank the "
            "full state dict, without broadcast_from_rank0, or use save_checkpoint and load_checkpoint."
        )


def _mesh_of(unit: Unit, device_type: str) -> DeviceMesh | None:
    """A mesh made of the groups that the unit already has, since making a group would communicate."""
    shards, replicas = unit.settings.shard_group, unit.settings.replica_group
    if shards.handle is None:
        return None if replicas.handle is None else DeviceMesh.from_group(replicas.handle, device_type)
    if replicas.handle is not None:
        comm = unit.runtime.comm
        grid = [[first + rank - comm.global_rank for rank in shards.ranks] for first in replicas.ranks]
        if sorted(rank for row in grid for rank in row) == list(comm.ranks):
            groups, names = [replicas.handle, shards.handle], ("replicate", "shard")
            return DeviceMesh.from_group(groups, device_type, grid, mesh_dim_names=names)
    return DeviceMesh.from_group(shards.handle, device_type)


def _mesh_with(data: DeviceMesh | None, split: MeshSplit) -> DeviceMesh:
    """The data-parallel dimensions, and then the DTensor's own, as FSDP2 has them."""
    if data is None:
        return cast(DeviceMesh, split.mesh)
    grid = torch.tensor(grid_of(data.mesh.flatten().tolist(), split), device="cpu")
    names = *(data.mesh_dim_names or ["shard"]), *(f"parallel_{dim}" for dim in range(split.mesh.ndim))
    groups = [*data.get_all_groups(), *split.mesh.get_all_groups()]
    shape = *data.shape, *split.mesh.shape
    return DeviceMesh.from_group(groups, data.device_type, grid.view(shape), mesh_dim_names=names)


def _arrangement(unit: Unit, tensor: ShardedTensor) -> tuple[DeviceMesh | None, list[Any]]:
    """The mesh and the placements of a cut by rows."""
    from torch.distributed.tensor import Replicate

    meshes, split, device_type = (
        _meshes.setdefault(unit.state, {}),
        tensor._sharding.split,
        tensor.device.type,
    )
    if device_type not in meshes:
        meshes[device_type] = _mesh_of(unit, device_type)
    mesh = meshes[device_type]
    placements: list[Any] = [Replicate()] * (mesh.ndim if mesh else 0)
    if tensor.ndim and unit.settings.shard_group.handle is not None:
        placements[-1] = cut_placement(0, split.blocks_along(0) if split else 1)
    if split is None:
        return mesh, placements
    if (key := (device_type, split.mesh)) not in meshes:
        meshes[key] = _mesh_with(mesh, split)
    return meshes[key], [*placements, *split.placements]


def as_dtensor(tensor: ShardedTensor, param: Tensor, *, recut: bool = False) -> Tensor:
    """A DTensor on the memory of `param`'s alias or state. `recut` is collective, and cuts by rows anew.

    Our own type stays where there can be no DTensor, and where the parameter has no values yet:
    it is materialized when it is read, and not when it is overwritten.
    """
    unit, sharding, device_type = unit_of(managed_of(param)), tensor._sharding, tensor.device.type
    cut = sharding.cut
    by_rows = cut.ranks == 1 or (not cut.flat and bool(cut.shape))
    uninitialized = tensor._owner is not None and tensor._owner.uninitialized
    if unit is None or sharding.topology.shards.lazy or sharding.packing:
        return tensor
    if sharding.facade:
        is_cut_so = tensor.ndim and sharding.fits_placements and not isinstance(tensor, ShardedView)
        return as_real(tensor) if is_cut_so else tensor
    if sharding.split and not (
        by_rows and sharding.fits_placements and device_type == sharding.split.mesh.device_type
    ):
        if not dcp_wants_full_tensors():
            return tensor
        return sharding.split.distribute(tensor.full_tensor())
    if (uninitialized or not (by_rows or recut)) and not dcp_wants_full_tensors():
        return tensor
    mesh, placements = _arrangement(unit, tensor)
    if mesh is None:
        return on_own_storage(tensor.to_local()) if cut.ranks == 1 else tensor
    local_shard = on_own_storage(tensor.to_local()) if by_rows else tensor.full_tensor()
    if cut.shape and not by_rows:
        local_shard = shard_of(
            local_shard, Cut.by_rows(cut.shape, cut.ranks), sharding.topology.shards.rank
        ).clone()
    dtensor = dtensor_from(local_shard, mesh, tuple(placements), tensor.shape)
    vars(dtensor.untyped_storage())["data_ptr"] = functools.partial(_refuse_pointer, sharding.name)
    return dtensor


def _refuse_pointer(name: str) -> int:
    """safetensors asks the storage, and torch's own error names no cause."""
    raise ShardingError(f"The state dict has only this rank's shard of {name}. {HOW_TO_SAVE}")


def shard_in(value: Any, target: Tensor) -> Tensor:
    """A DTensor as something to copy into `target`. It is gathered only if it is cut in another way."""
    if is_dtensor(target):
        return cast(Tensor, value)
    value, unit = value.detach(), unit_of(managed_of(target))
    if isinstance(target, ShardedTensor) and target._sharding.facade:
        if target._sharding.holds(value):
            return wrap(value.to_local(), target._sharding)
    elif isinstance(target, ShardedTensor) and unit and target._sharding.split:
        if not target._sharding.cut.flat and target.ndim and target._sharding.fits_placements:
            mesh, placements = _arrangement(unit, target)
            same_ranks = mesh is not None and mesh.mesh.tolist() == value.device_mesh.mesh.tolist()
            if same_ranks and list(value.placements) == placements:
                return wrap(value.to_local(), target._sharding)
    elif isinstance(target, ShardedTensor) and unit and not target._sharding.cut.flat:
        *outer, inner = value.placements
        if inner.is_shard(0) and all(placement.is_replicate() for placement in outer):
            mesh, ranks = value.device_mesh, list(unit.settings.shard_group.ranks)
            if mesh.mesh[tuple(mesh.get_coordinate()[:-1])].tolist() == ranks:
                return wrap(value.to_local(), target._sharding)
    return cast(Tensor, value.full_tensor())
