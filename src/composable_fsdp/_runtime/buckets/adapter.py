"""The seam for parameters that are not plain tensors, but are made of one.

Buckets, the schedule and the transports see only plain tensors. An adapter stands between them and the
type that a module expects.
"""

from collections.abc import Callable
from typing import ClassVar, Protocol

from torch import Tensor


class Adapter(Protocol):
    counts_writes: ClassVar[bool]
    """Whether what it assembles has a version of its own. If not, a write counts for the plain tensor."""

    def take_apart(self, tensor: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]] | None:
        """The plain tensor in the parameter, or in a view of it, and what makes such a thing of another."""

    def assemble(self, plain: Tensor) -> Tensor:
        """What the module gets for a gathered tensor. Autograd must lead from it back to `plain`."""


class TrainableAdapter(Adapter, Protocol):
    def plain_gradient(self, full: Tensor) -> Tensor:
        """The stored tensor's gradient, from one with the parameter's own shape."""

    def full_gradient(self, plain: Tensor) -> Tensor:
        """The reverse, for a hook or for `autograd.grad`."""
