"""The interface for parameters that wrap a plain tensor, such as DTensors and quantized weights.

Buckets, the schedule and the transports see only plain tensors. An adapter stands between them and the
type that a module expects.
"""

from collections.abc import Callable
from typing import ClassVar, Protocol

from torch import Tensor

ASSEMBLED = "_fsdp_weight"
"""The attribute in which a tensor that an `Adapter` has assembled keeps the plain weight."""


class Adapter(Protocol):
    counts_writes: ClassVar[bool]
    """Whether `assemble`'s result has its own version counter. If not, writes bump the plain tensor's."""

    def take_apart(self, tensor: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]] | None:
        """The plain tensor in the parameter or in a view of it, and a function that wraps another alike."""

    def assemble(self, plain: Tensor) -> Tensor:
        """What the module gets for a gathered tensor. Autograd must lead from it back to `plain`."""


class TrainableAdapter(Adapter, Protocol):
    def plain_gradient(self, full: Tensor) -> Tensor:
        """The stored tensor's gradient, from one with the parameter's own shape."""

    def full_gradient(self, plain: Tensor) -> Tensor:
        """The reverse of `plain_gradient`, for a hook or for `autograd.grad`."""
