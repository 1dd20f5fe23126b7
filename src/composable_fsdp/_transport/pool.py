"""Buffers that are used again, because freshly mapped memory is slow."""

from collections import defaultdict, deque
from collections.abc import Iterator

import torch
from torch import Tensor

from .._torch.tensors import storage_holders

_SMALL_BYTES = 1 << 19
"""Up to this size `malloc` recycles memory itself, and sooner than we would."""


class Pool:
    """Lends out memory, which comes back by itself once no tensor uses it.

    Note [Nothing is handed back]: a block is free exactly when its storage has no holder. A gradient
    that the user kept, an alias of a weight and a message in flight all hold theirs, so none of them
    can be overwritten, and no caller can get the bookkeeping wrong.

    An accelerator's own allocator already caches, and shares with the activations, so there the pool
    keeps nothing.
    """

    def __init__(self, device: torch.device, *, exact: bool = False, pinned: bool = False) -> None:
        self.device = device
        self.keeps = device.type == "cpu" and not pinned
        self._exact, self._pinned = exact, pinned
        self._blocks: defaultdict[int, deque[torch.UntypedStorage]] = defaultdict(deque)

    def lends(self, size: int) -> bool:
        """Whether a tensor of `size` bytes gets a block of the pool's, and not a storage of its own."""
        return self.keeps and size > _SMALL_BYTES

    def take(self, numel: int, dtype: torch.dtype) -> Tensor:
        size = numel * dtype.itemsize
        if not (self.keeps and self.lends(size)):
            return torch.empty(numel, dtype=dtype, device=self.device, pin_memory=self._pinned)
        if not self._exact:
            # Units of unequal sizes then share blocks. Pages that are never touched cost nothing.
            size = 1 << (size - 1).bit_length()
        blocks = self._blocks[size]
        for _ in range(len(blocks)):
            blocks.rotate(-1)
            if not storage_holders(blocks[-1]):
                break
        else:
            blocks.append(torch.UntypedStorage(size, device=self.device))
        return torch.empty(0, dtype=dtype, device=self.device).set_(blocks[-1], 0, (numel,), (1,))

    def copy_of(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        """A contiguous copy."""
        if self.lends(tensor.numel() * dtype.itemsize):
            return self.take(tensor.numel(), dtype).view(tensor.shape).copy_(tensor)
        return tensor.to(dtype, memory_format=torch.contiguous_format, copy=True)

    def blocks(self) -> Iterator[torch.UntypedStorage]:
        for blocks in self._blocks.values():
            yield from blocks

    def clear(self) -> None:
        self._blocks = defaultdict(deque)
