"""DTensors and their meshes. Their package is slow to import, so it is not imported for a mere question."""

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import device_mesh

from .tensors import NO_TORCH_FUNCTION, Unobserved, make_wrapper


def is_dtensor(value: object) -> bool:
    """Whether it is a real DTensor, and not one of our tensors with the DTensor facade."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and issubclass(type(value), module.DTensor)


@functools.cache
def dtensor_type() -> type[Tensor]:
    from torch.distributed.tensor import DTensor

    return DTensor


def dispatches_proxies() -> bool:
    """Whether torch calls the `__torch_dispatch__` of a tensor for which `isinstance(tensor, DTensor)` holds.

    torch 2.10 and 2.11 hand it to DTensor's C++ instead (pytorch 167051, mended by 177878). Builds between
    releases may have either, so this tries it.
    """
    probe = make_wrapper(_Proxy, (), dtype=torch.float32, device="cpu")
    with Unobserved(), contextlib.suppress(AttributeError):  # DTensor's code finds none of its attributes.
        probe.neg()
    return bool(probe.is_reached)


class _Proxy(Tensor):
    __class__ = property(lambda _: dtensor_type())
    __torch_function__ = NO_TORCH_FUNCTION
    is_reached = False

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args[0].is_reached = True
        return torch.empty((), device="cpu")


def insist_on_dispatch(proxy: type[Tensor]) -> None:
    """Have torch call the `__torch_dispatch__` of `proxy` and its subclasses, which pass for DTensors.

    Before torch looks for a DTensor, it asks for a rule that `torch.library.register_torch_dispatch` has
    given the operator and the type. Here our types get one for every operator, also those defined later.
    """
    from torch._library.simple_registry import GenericTorchDispatchRuleHolder as Rules

    registered = Rules.find

    def find(rules: Any, kind: type) -> Any:
        return registered(rules, kind) or (_own_dispatch if issubclass(kind, (proxy, _Proxy)) else None)

    cast(Any, Rules).find = find


def _own_dispatch(kind: Any, func: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
    """If a rule declines, torch goes on to DTensor's code. So this asks the other operands' types itself."""
    result = kind.__torch_dispatch__(func, types, args, kwargs)
    if result is NotImplemented:
        for other in types:
            if result is NotImplemented and other is not dtensor_type():
                result = other.__torch_dispatch__(func, types, args, kwargs)
    return result


def dtensor_spec(mesh: Any, placements: tuple[Any, ...], like: Tensor) -> Any:
    return _spec_for(mesh, placements, like.shape, like.dtype)


def _spec_for(mesh: Any, placements: tuple[Any, ...], shape: torch.Size, dtype: torch.dtype) -> Any:
    from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

    return DTensorSpec(mesh, placements, TensorMeta(shape, _strides(shape), dtype))


@functools.lru_cache(1024)
def _strides(shape: torch.Size) -> tuple[int, ...]:
    return torch.empty(shape, device="meta").stride()


def dtensor_from(local: Tensor, mesh: Any, placements: tuple[Any, ...], shape: torch.Size) -> Tensor:
    """Unlike `from_local`, this leaves an offloaded tensor on the host, unless autograd has to record it."""
    kind: Any = dtensor_type()
    if local.requires_grad:
        return cast(Tensor, kind.from_local(local, mesh, placements, shape=shape, stride=_strides(shape)))
    return _wrapped(kind, _spec_for(mesh, placements, shape, local.dtype), local)


def local_shape(shape: torch.Size, mesh: Any, placements: tuple[Any, ...]) -> tuple[int, ...]:
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    return tuple(compute_local_shape_and_global_offset(shape, mesh, placements)[0])


def share_of(full: Tensor, partial: Any, mesh: Any, dim: int) -> Tensor:
    """What each rank of one dimension of the mesh holds, for them to reduce to `full` as `partial` says."""
    if partial.reduce_op in ("avg", "max", "min"):
        return full
    if not full.is_floating_point():
        return full * bool(mesh.get_local_rank(dim) == 0)
    share: Tensor = partial._partition_value(full, mesh, dim)
    return share


def is_own_shard(dtensor: Any) -> bool:
    """An unpickled DTensor still has the place in the mesh of the rank that saved it."""
    mesh = dtensor.device_mesh
    here, there = (mesh.mesh == dist.get_rank()).nonzero().tolist(), list(mesh.get_coordinate() or ())
    sharded = [dim for dim, placement in enumerate(dtensor.placements) if not placement.is_replicate()]
    return not there or (bool(here) and all(here[0][dim] == there[dim] for dim in sharded))


def joined_mesh(first: Any, second: Any) -> Any:
    """The dimensions of two slices of one mesh, side by side."""
    if hasattr(type(first), "_concatenate"):  # from torch 2.10 on
        return type(first)._concatenate([first, second])
    return _root_of(first)[(*first.mesh_dim_names, *second.mesh_dim_names)]


def flattened_mesh(mesh: Any, names: tuple[str, ...]) -> Any:
    """These dimensions of `mesh` as one, under the name that FSDP2 gives it."""
    return mesh[names[0]] if len(names) == 1 else mesh[names]._flatten("_".join(names))


class DTensorSlots(Tensor):
    """Python lets an object change its class only to one with the same slots."""

    __slots__ = ("_local_tensor", "_spec")

    def _drop_dtensor(self) -> None:
        for slot in DTensorSlots.__slots__:
            vars(DTensorSlots)[slot].__delete__(self)


def local_of(dtensor: Any) -> Tensor:
    """The very tensor that it holds, with no node in autograd."""
    local: Tensor = dtensor._local_tensor
    return local


def wrapper_like(dtensor: Any) -> Callable[[Tensor], Tensor]:
    """Makes a DTensor with the same mesh, placements and strides from a local tensor."""
    return functools.partial(_wrapped, type(dtensor), dtensor._spec)


def _wrapped(kind: Callable[..., Tensor], spec: object, local: Tensor) -> Tensor:
    return kind(local, spec, requires_grad=False)


def sharded_along(placement: Any) -> tuple[int, int] | None:
    """The dimension that a placement cuts, and how many blocks it has that are each cut on their own."""
    return (placement.dim, getattr(placement, "split_factor", 1)) if hasattr(placement, "dim") else None


def cut_placement(dim: int, blocks: int) -> Any:
    """For a dimension that later dimensions of the mesh have cut into `blocks` first."""
    from torch.distributed.tensor.placement_types import Shard, _StridedShard

    return Shard(dim) if blocks == 1 else _StridedShard(dim, split_factor=blocks)


def _root_of(mesh: Any) -> Any:
    knows_root = hasattr(mesh, "_get_root_mesh")  # from torch 2.10 on
    return mesh._get_root_mesh() if knows_root else device_mesh._mesh_resources.get_root_mesh(mesh)


def ranks_of_root(mesh: Any) -> list[int]:
    """Those of the mesh that `mesh` is a slice of, in their order there."""
    ranks: list[int] = _root_of(mesh).mesh.flatten().tolist()
    return ranks


def pipeline_ranks(mesh: Any) -> tuple[int, ...]:
    """This rank's line along the dimension `pp` of the mesh that `mesh` is a slice of, if it has one."""
    root = None if mesh is None else _root_of(mesh)
    if root is None or "pp" not in (root.mesh_dim_names or ()) or "pp" in (mesh.mesh_dim_names or ()):
        return ()
    line: list[Any] = list(root.get_coordinate())
    line[root.mesh_dim_names.index("pp")] = slice(None)
    return tuple(sorted(root.mesh[tuple(line)].tolist()))
