"""Reads `dp_mesh_dims`: which dimensions of a mesh are data-parallel, and how parameters lie on the rest."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Partial, Replicate

from .._api import arguments
from .._errors import ShardingError
from .._facade.whole_mesh import MARK, OnWholeMesh
from .._tensor.split import MeshSplit
from .._torch.dtensor import flattened_mesh, is_dtensor, joined_mesh, sharded_along
from ._state import ArgumentError


class MeshDims:
    """The arguments `mesh` and `dp_mesh_dims`, checked."""

    def __init__(self, mesh: object, dims: Any) -> None:
        if not hasattr(dims, "shard_names"):
            raise ArgumentError(f"dp_mesh_dims must be a DataParallelMeshDims, not {dims!r}.")
        arguments.refuse_other_fields(dims, "shard", "replicate")
        if not isinstance(mesh, DeviceMesh) or not mesh.mesh_dim_names:
            raise ArgumentError(f"dp_mesh_dims needs a mesh with mesh_dim_names, but mesh is {mesh}.")
        self._mesh, self._names = mesh, tuple(mesh.mesh_dim_names)
        self._shard, self._replicate = tuple(dims.shard_names), tuple(dims.replicate_names)
        named = *self._replicate, *self._shard
        if len(set(named) & set(self._names)) != len(named):
            raise ArgumentError(f"dp_mesh_dims must name different dimensions of {self._names}, not {named}.")
        if not self._shard:
            raise ShardingError(
                "dp_mesh_dims names no dimension to shard over. Use composable_fsdp.replicate."
            )
        self._data_dims = frozenset(map(self._names.index, named))
        self._others = [dim for dim in range(mesh.ndim) if dim not in self._data_dims]

    def data_mesh(self) -> Any:
        """What `mesh` would be without `dp_mesh_dims`. Collective, if several dimensions become one."""
        shard = flattened_mesh(self._mesh, self._shard)
        return joined_mesh(flattened_mesh(self._mesh, self._replicate), shard) if self._replicate else shard

    @contextlib.contextmanager
    def marking(self, params: dict[str, Tensor]) -> Iterator[None]:
        """Gives each parameter its `OnWholeMesh`, which stays unless the block raises."""
        names = tuple(self._names[dim] for dim in self._others)
        peers = self._mesh[names] if names else None
        marks = [(param, self._describe(name, param, peers)) for name, param in params.items()]
        for param, mark in marks:
            if mark.split or mark.grad_placements is None:  # Otherwise it is a plain parameter in every way.
                vars(param)[MARK] = mark
        try:
            yield
        except BaseException:
            for param, _ in marks:
                vars(param).pop(MARK, None)
            raise

    def _describe(self, name: str, param: Any, peers: DeviceMesh | None) -> OnWholeMesh:
        shape, grad_placements = list(param.shape), None
        if is_dtensor(param) and param.device_mesh == self._mesh:
            placements = tuple(param.placements)
        elif annotated := self._annotated(name, param):
            placements, grad_placements = annotated
            for along, count in zip(map(sharded_along, placements), self._mesh.shape, strict=True):
                if along:
                    shape[along[0]] *= count
        else:
            raise ArgumentError(
                f"With dp_mesh_dims, {name} must be a DTensor on the whole mesh, as distribute_module makes "
                "it, or have the annotations of spmd_types."
            )
        for dim in self._data_dims:
            if not placements[dim].is_replicate():
                raise ArgumentError(
                    f"{name} must be replicated along the data-parallel dimension {self._names[dim]}, but it "
                    f"is {placements[dim]!r}."
                )
        own = tuple(placements[dim] for dim in self._others)
        split = None if peers is None else MeshSplit(tuple(shape), peers, own)
        return OnWholeMesh(torch.Size(shape), self._mesh, placements, self._data_dims, split, grad_placements)

    def _annotated(self, name: str, param: Tensor) -> tuple[tuple[Any, ...], tuple[Any, ...]] | None:
        """The placements of a plain parameter and of its gradient, if `spmd_types` has annotated it."""
        spmd: Any = sys.modules.get("spmd_types")
        if spmd is None or is_dtensor(param) or not (kinds := dict(spmd.get_local_type(param))):
            return None
        if (partition := spmd.runtime.get_partition_spec(param)) is not None:
            kinds.update(spmd.types.partition_spec_to_shard_types(partition))
        placements: list[Any] = [Replicate()] * self._mesh.ndim
        grad_placements: list[Any] = [Partial()] * self._mesh.ndim
        for dim in self._others:
            if (kind := kinds.pop(spmd.MeshAxis.of(self._mesh.get_group(dim)), None)) is not None:
                placements[dim] = spmd.spmd_type_to_dtensor_placement(kind)
                grad_placements[dim] = spmd.spmd_type_to_dtensor_placement(kind.backward_type())
            elif self._mesh.size(dim) > 1:
                raise ArgumentError(f"{name} has no annotation for the dimension {self._names[dim]}.")
        if odd := [kind for kind in kinds.values() if kind is not spmd.R]:
            raise ArgumentError(f"{name} must be spmd.R along the data-parallel dimensions, not {odd[0]}.")
        return tuple(placements), tuple(grad_placements)
