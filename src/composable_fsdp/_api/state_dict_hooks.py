"""Makes `state_dict` give DTensors, and `load_state_dict` take them. The first never communicates."""

import contextlib
import functools
import sys
import weakref
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .._layout import Cut
from .._runtime.scope import unit_around
from .._runtime.slot import slot_of
from .._runtime.unit import Unit
from .._tensor.sharded import ShardedTensor, wrap
from .._torch.modules import buffers_of, dcp_wants_wholes, never_compiled, parameters_of
from .._transport.storage import part_of
from .._tree import map_instances

_HOOKED = "_fsdp_state_dict_hooks"
_meshes: weakref.WeakKeyDictionary[object, dict[str, DeviceMesh | None]] = weakref.WeakKeyDictionary()


def add_state_dict_hooks(root: nn.Module) -> None:
    """Each module looks after its own tensors, with plain functions, which a deep copy can share."""
    _hook_optimizers_when_they_step()
    for module in root.modules():
        has_tensors = parameters_of(module) or buffers_of(module)
        if has_tensors and unit_around(module) and _HOOKED not in vars(module):
            vars(module)[_HOOKED] = True
            module.register_state_dict_post_hook(_after_state_dict)
            module.register_load_state_dict_pre_hook(_before_load)


def _after_state_dict(module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    for name, param in parameters_of(module).items():
        value = state.get(prefix + name)
        is_alias = (
            isinstance(param, ShardedTensor) and getattr(value, "__dict__", {}).get("_part") is param._part
        )
        if is_alias and value is not param:  # with keep_vars it is the parameter itself
            state[prefix + name] = as_dtensor(cast(ShardedTensor, value), param)


def _before_load(module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any, *_: Any) -> None:
    # The runtime and the optimizer hold these very tensors, so `assign=True` has to copy as well.
    metadata.pop("assign_to_params_buffers", None)
    for name, tensor in (*parameters_of(module).items(), *buffers_of(module).items()):
        value = state.get(prefix + name)
        if tensor is not None and is_dtensor(value) and cast(Tensor, value).shape == tensor.shape:
            state[prefix + name] = part_in(value, tensor)


@never_compiled
def add_optimizer_hook(optimizer: Optimizer, *_: Any) -> None:
    if _HOOKED not in vars(optimizer):
        vars(optimizer)[_HOOKED] = True
        with contextlib.suppress(AttributeError):  # a wrapper has no hooks of its own
            optimizer.register_state_dict_post_hook(_after_optimizer_state_dict)


@functools.cache
def _hook_optimizers_when_they_step() -> None:
    register_optimizer_step_pre_hook(add_optimizer_hook)


def _after_optimizer_state_dict(optimizer: Optimizer, packed: dict[str, Any]) -> None:
    if not dcp_wants_wholes():
        return
    for group, numbered in zip(optimizer.param_groups, packed["param_groups"], strict=True):
        for param, number in zip(group["params"], numbered["params"], strict=True):
            if number in packed["state"]:
                convert = functools.partial(as_dtensor, param=param)
                packed["state"][number] = map_instances(ShardedTensor, convert, dict(packed["state"][number]))


def is_dtensor(value: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def _unit_of(tensor: Tensor) -> Unit | None:
    slot = slot_of(tensor)
    return slot.unit() if slot else None


def _mesh_of(unit: Unit, device_type: str) -> DeviceMesh | None:
    """Made of the groups that the unit has, since making a group would communicate."""
    shards, replicas = unit.settings.shard_group, unit.settings.replica_group
    if shards.handle is None:
        return None if replicas.handle is None else DeviceMesh.from_group(replicas.handle, device_type)
    if replicas.handle is not None:
        network = unit.runtime.network
        grid = [[first + rank - network.global_rank for rank in shards.ranks] for first in replicas.ranks]
        if sorted(rank for row in grid for rank in row) == list(network.ranks):
            groups, names = [replicas.handle, shards.handle], ("replicate", "shard")
            return DeviceMesh.from_group(groups, device_type, grid, mesh_dim_names=names)
    return DeviceMesh.from_group(shards.handle, device_type)


def _on_own_storage(part: Tensor) -> Tensor:
    """The same memory, cut out of its slab. Otherwise `torch.save` would write the whole slab, or fail on
    a DTensor at an offset, and safetensors would take neighbours for tied weights.
    """
    if not part.numel():
        return part.new_empty(part.shape)
    start = int(part.storage_offset()) * part.element_size()
    storage: torch.UntypedStorage = part.untyped_storage()[start : start + part.nbytes]
    return part.new_empty(0).set_(storage, 0, part.shape, part.stride())


def as_dtensor(tensor: ShardedTensor, param: Tensor, *, recut: bool = False) -> Tensor:
    """A DTensor on the memory of `param`'s alias or state. `recut` is collective, and cuts by rows anew.

    Our own type stays where there can be no DTensor, and where the parameter has no values yet:
    it fills itself when it is read, and not when it is overwritten.
    """
    unit, place, device_type = _unit_of(param), tensor._place, tensor.device.type
    cut = place.cut
    by_rows = cut.ranks == 1 or (not cut.flat and bool(cut.shape))
    unfilled = tensor._owner is not None and tensor._owner.unfilled
    if unit is None or place.topology.device.type == "xla":
        return tensor
    if (unfilled or not (by_rows or recut)) and not dcp_wants_wholes():
        return tensor
    meshes = _meshes.setdefault(unit.state, {})
    if device_type not in meshes:
        meshes[device_type] = _mesh_of(unit, device_type)
    if (mesh := meshes[device_type]) is None:
        return _on_own_storage(tensor.to_local()) if cut.ranks == 1 else tensor
    from torch.distributed.tensor import DTensor, Replicate, Shard

    placements: list[Any] = [Replicate()] * mesh.ndim
    if cut.shape and unit.settings.shard_group.handle is not None:
        placements[-1] = Shard(0)
    part = _on_own_storage(tensor.to_local()) if by_rows else tensor.full_tensor()
    if cut.shape and not by_rows:
        part = part_of(part, Cut.by_rows(cut.shape, cut.ranks), place.topology.shards.rank).clone()
    return DTensor.from_local(part, mesh, placements, shape=torch.Size(cut.shape), stride=cut.strides)


def part_in(value: Any, target: Tensor) -> Tensor:
    """A DTensor as something to copy into `target`. It is gathered only if it is cut in another way."""
    if is_dtensor(target):
        return cast(Tensor, value)
    value, unit = value.detach(), _unit_of(target)
    if isinstance(target, ShardedTensor) and unit and not target._place.cut.flat:
        *outer, inner = value.placements
        if inner.is_shard(0) and all(placement.is_replicate() for placement in outer):
            mesh, ranks = value.device_mesh, list(unit.settings.shard_group.ranks)
            if mesh.mesh[tuple(mesh.get_coordinate()[:-1])].tolist() == ranks:
                return wrap(value.to_local(), target._place)
    return cast(Tensor, value.full_tensor())
