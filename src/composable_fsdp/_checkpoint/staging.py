"""The copy in host memory from which a background save writes."""

import contextlib
import mmap

import torch
from torch import Tensor

from .._offload.host import arrange, pinned_block
from .._xla.devices import is_lazy

_ALIGNMENT = 64


class Staging:
    """Blocks of memory that are reused. New memory is most of the cost of a copy.

    To pin them is slower still, so that pays only for a `lasting` one.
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
        places = arrange(sizes, capacities, [0] * len(capacities))
        self._blocks += [_block_of(size, pin) for size in capacities[len(self._blocks) :]]
        for (name, part), (block, start) in zip(parts.items(), places, strict=True):
            room = self._blocks[block][start : start + part.nbytes]
            copies[name] = room.view(part.dtype).view(part.shape).copy_(part)
        return copies


def _block_of(size: int, pin: bool) -> Tensor:
    if pin:
        return pinned_block(size)
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):  # Where there are large pages, they are mapped sooner.
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.uint8)
