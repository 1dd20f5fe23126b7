"""FSDP2's `dp_mesh_dims`: parameters that are described on the whole mesh, data-parallel dimensions included.

Such a parameter is stored as any other is: split over the other dimensions, and then cut into local shards.
Only its module sees a difference.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from .._quantized.encoding import as_assembled
from .._tensor.split import MeshSplit
from .._torch.dtensor import dtensor_from, is_dtensor, local_of, wrapper_like

MARK = "_fsdp_on_whole_mesh"
"""The attribute in which a parameter keeps its `OnWholeMesh`."""


def on_whole_mesh(param: Tensor) -> "OnWholeMesh | None":
    return vars(param).get(MARK)


@dataclass(frozen=True, eq=False)
class OnWholeMesh:
    """The `Adapter` of such a parameter."""

    shape: torch.Size
    mesh: Any
    placements: tuple[Any, ...]
    data_dims: frozenset[int]
    split: MeshSplit | None
    """How the other dimensions divide it, if there are any."""
    grad_placements: tuple[Any, ...] | None
    """For a plain tensor with the annotations of `spmd_types`. Its module gets a plain tensor too."""
    counts_writes: ClassVar[bool] = True

    def __deepcopy__(self, memo: dict[int, Any]) -> "OnWholeMesh":
        return self

    def local_gradient(self, grad: Any) -> Tensor:
        """Sums it over the other dimensions where it is partial. The engine reduces over the rest."""
        if self.grad_placements is not None:
            grad = dtensor_from(grad.contiguous(), self.mesh, self.grad_placements, self.shape)
        wanted = tuple(
            found if dim in self.data_dims and found.is_partial() else own
            for dim, (found, own) in enumerate(zip(grad.placements, self.placements, strict=True))
        )
        return local_of(grad if wanted == grad.placements else grad.redistribute(placements=wanted))

    # The `Adapter` protocol

    def assemble(self, plain: Tensor) -> Tensor:
        built: Tensor = _Assemble.apply(plain, self)  # type: ignore[no-untyped-call]
        return built

    def take_apart(self, tensor: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        return (local_of(tensor), wrapper_like(tensor)) if is_dtensor(tensor) else (tensor, Tensor.detach)

    def plain_gradient(self, full: Tensor) -> Tensor:
        return self.split.plain_gradient(full) if self.split else full

    def full_gradient(self, plain: Tensor) -> Tensor:
        return self.split.full_gradient(plain) if self.split else plain


class _Assemble(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plain: Tensor, adapter: OnWholeMesh) -> Tensor:
        ctx.adapter = adapter
        if adapter.grad_placements is not None:
            return as_assembled(plain)
        return dtensor_from(plain.detach(), adapter.mesh, adapter.placements, adapter.shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.adapter.local_gradient(grad), None
