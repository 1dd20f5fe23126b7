"""The copy in host memory from which a background save writes."""

import contextlib
import mmap
from collections.abc import Sequence

import torch
from torch import Tensor

from .._xla.devices import is_lazy

_ALIGNMENT = 64
_SMALLEST_BLOCK = 1 << 16


class Staging:
    """Blocks of memory that are reused. New memory is most of the cost of a copy.

    To pin them is slower still, so that pays only for a `lasting` one. torch rounds each pinned block up to
    a power of two, so one block of 33 GiB would pin 64. Ours are powers of two, which the shards share.
    """

    def __init__(self, *, lasting: bool = False) -> None:
        self._lasting = lasting
        self._blocks: list[Tensor] = []

    @torch.inference_mode(False)
    def copy(self, parts: dict[str, Tensor]) -> dict[str, Tensor]:
        """The last save from this must have ended."""
        copies = {name: part.cpu() for name, part in parts.items() if is_lazy(part.device)}
        parts = {name: part for name, part in parts.items() if name not in copies}
        pin = self._lasting and not all(part.is_cpu for part in parts.values())
        sizes = [part.nbytes + -part.nbytes % _ALIGNMENT for part in parts.values()]
        capacities = [len(block) for block in self._blocks]
        places = arrange(sizes, capacities)
        self._blocks += [_block_of(size, pin) for size in capacities[len(self._blocks) :]]
        for (name, part), (block, start) in zip(parts.items(), places, strict=True):
            room = self._blocks[block][start : start + part.nbytes]
            copies[name] = room.view(part.dtype).view(part.shape).copy_(part)
        return copies


def arrange(sizes: Sequence[int], capacities: list[int]) -> list[tuple[int, int]]:
    """A block and an offset for each size, largest first. The blocks that it lacks join `capacities`."""
    used, left, places = [0] * len(capacities), sum(sizes), {}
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


def _block_of(size: int, pin: bool) -> Tensor:
    if pin:
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):  # Where there are large pages, they are mapped sooner.
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.uint8)
