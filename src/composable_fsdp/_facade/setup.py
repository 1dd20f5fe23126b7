"""What the DTensor facade adds to setting a unit up."""

import copy
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from .._errors import ShardingError
from .._tensor.parameter import (
    LowPrecisionParameter,
    OffloadedParameter,
    ShardedParameter,
    make_parameter,
    parameter_type,
)
from .._tensor.spec import FacadeSpec
from .._tensor.split import MeshSplit
from .._torch.dtensor import DTensorSlots, cut_placement, joined_mesh, local_of
from .._torch.tensors import become
from .whole_mesh import MARK, on_whole_mesh


@dataclass(frozen=True)
class FacadeSettings:
    """For a call through `fsdp2`. Its parameters get the DTensor facade, and stay on the meta device."""

    mesh: Any
    dims: WeakIdKeyDictionary
    """For each parameter that is not to be cut by rows, the dimension."""

    def check_beside(self, split: MeshSplit, name: str) -> None:
        try:
            joined_mesh(self.mesh, split.mesh)
        except (RuntimeError, KeyError, TypeError, AssertionError) as error:
            raise ShardingError(
                f"{name} is a DTensor, so its mesh and `mesh` must be named slices of one DeviceMesh."
            ) from error

    def spec_for(self, split: MeshSplit | None, dim: int) -> FacadeSpec:
        """It has the data-parallel mesh dimensions, and then any of the parameter's own."""
        from torch.distributed.tensor import Replicate

        mesh, cut = self.mesh, cut_placement(dim, split.blocks_along(dim) if split else 1)
        placements = *[Replicate()] * (mesh.ndim - 1), cut
        if split:
            mesh, placements = joined_mesh(mesh, split.mesh), (*placements, *split.placements)
        return FacadeSpec(mesh, placements, (Replicate(),) * mesh.ndim)


def adopt_dtensor(value: Tensor, like: ShardedParameter) -> None:
    """Makes a sharded parameter of a real DTensor that replaces `like`, and is laid out as it is."""
    kind = parameter_type(
        keeps_low_precision_grads=isinstance(like, LowPrecisionParameter),
        offloaded=isinstance(like, OffloadedParameter),
        was_dtensor=True,
    )
    local_shard = local_of(value).detach().clone(memory_format=torch.contiguous_format)
    become(value, make_parameter(local_shard, copy.copy(like._sharding), value.requires_grad, kind))
    cast(DTensorSlots, value)._drop_dtensor()
    if whole := on_whole_mesh(like):
        vars(value)[MARK] = whole
