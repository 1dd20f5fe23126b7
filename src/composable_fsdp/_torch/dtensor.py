"""DTensors and their meshes. Their package is slow to import, so it is not imported for a mere question."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.distributed import device_mesh


def is_dtensor(value: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


class DTensorSlots(Tensor):
    """Python lets an object change its class only to one with the same slots."""

    __slots__ = ("_local_tensor", "_spec")

    def _drop_dtensor(self) -> None:
        for slot in DTensorSlots.__slots__:
            delattr(self, slot)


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


def row_placement(blocks: int) -> Any:
    """For rows that later dimensions of the mesh have cut into `blocks` first."""
    from torch.distributed.tensor.placement_types import Shard, _StridedShard

    return Shard(0) if blocks == 1 else _StridedShard(0, split_factor=blocks)


def ranks_of_root(mesh: Any) -> list[int]:
    """Those of the mesh that `mesh` is a slice of, in their order there."""
    knows_root = hasattr(mesh, "_get_root_mesh")  # from torch 2.10 on
    root = mesh._get_root_mesh() if knows_root else device_mesh._mesh_resources.get_root_mesh(mesh)
    ranks: list[int] = root.mesh.flatten().tolist()
    return ranks
