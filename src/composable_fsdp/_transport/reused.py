"""Tensor objects that are used again in the next step, because making one for each parameter is slow."""

import sys
from collections.abc import Iterable

from torch import Tensor

from .._torch.tensors import use_count

_UNSHARED = sum(map(sys.getrefcount, [object()]))


class ReusedTensors(list[Tensor]):
    """`references` is how many the keeper has to each tensor, beside this list."""

    def __init__(self, tensors: Iterable[Tensor], references: int = 0) -> None:
        super().__init__(tensors)
        self._alone = len(self) * (_UNSHARED + references), len(self)

    def is_shared(self) -> bool:
        """Whether user code or autograd refers to any of the tensors."""
        return (sum(map(sys.getrefcount, self)), sum(map(use_count, self))) != self._alone
