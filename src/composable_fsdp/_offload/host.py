"""Pinned host memory that is used again, and wastes little."""

import weakref
from collections.abc import Sequence

import torch
from torch import Tensor, UntypedStorage

from .._torch.tensors import storage_holders

_ALIGNMENT = 256
_SMALLEST_BLOCK = 1 << 16


class PinnedMemory:
    """Cuts storages out of blocks. A block is used again once no tensor is left on any of its storages.

    torch rounds each pinned allocation up to a power of two, so one of 33 GiB would pin 64. These blocks are
    powers of two, which many storages share.
    """

    def __init__(self) -> None:
        self._blocks: list[Tensor] = []
        self._used: list[int] = []
        self._lent: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()

    def __contains__(self, storage: UntypedStorage) -> bool:
        return storage in self._lent

    def take(self, sizes: Sequence[int], *, to_come: int = 0) -> list[UntypedStorage]:
        """`to_come` estimates the bytes that later calls will ask for, so that they can share the blocks."""
        used = [
            taken if storage_holders(block.untyped_storage()) > 1 else 0
            for block, taken in zip(self._blocks, self._used, strict=True)
        ]
        capacities = [len(block) for block in self._blocks]
        places = arrange([size + -size % _ALIGNMENT for size in sizes], capacities, used, to_come)
        self._blocks += [pinned_block(size) for size in capacities[len(self._blocks) :]]
        self._used = used
        storages = [
            self._blocks[block].untyped_storage()[start : start + size]
            for (block, start), size in zip(places, sizes, strict=True)
        ]
        self._lent.update(storages)
        return storages


def pinned_block(size: int) -> Tensor:
    return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)


def arrange(
    sizes: Sequence[int], capacities: list[int], used: list[int], to_come: int = 0
) -> list[tuple[int, int]]:
    """A block and an offset for each size, largest first. It adds the blocks that it lacks to both lists."""
    left, places = sum(sizes) + to_come, {}
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        size = sizes[index]
        block = next((at for at, taken in enumerate(used) if taken + size <= capacities[at]), len(used))
        if block == len(used):
            # As large as the rest can fill, but large enough for this one.
            capacities.append(
                max(_power_of_two_from(left + 1) // 2, _power_of_two_from(size), _SMALLEST_BLOCK)
            )
            used.append(0)
        places[index] = block, used[block]
        used[block] += size
        left -= size
    return [places[index] for index in range(len(sizes))]


def _power_of_two_from(size: int) -> int:
    return 1 << (size - 1).bit_length()
