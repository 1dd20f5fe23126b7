"""How much memory a device has, and how much of it tensors take."""

import math
import mmap
from pathlib import Path

import torch

from .host import launched_here

_MARGIN = 0.1
"""The share of the device's memory kept for fragmentation and for batches larger than those so far."""


def spare_bytes(device: torch.device, ranks: int) -> int:
    """The memory left at this process's peak, less a margin. Up to `ranks` may share a host's memory."""
    if device.type == "cpu":
        sharing = min(ranks, launched_here() or ranks)
        # Not the free memory, of which a host that has read its data set has none.
        fields = Path("/proc/meminfo").read_text().split()
        return 1024 * int(fields[fields.index("MemAvailable:") + 1]) // (2 * sharing)
    module = torch.get_device_module(device)
    free, total = module.mem_get_info(device)
    unused = module.memory_reserved(device) - module.max_memory_allocated(device)
    return max(int(free + unused - _MARGIN * total), 0)


class Gauge:
    """The bytes of the tensors on an accelerator, as its allocator counts them."""

    def __init__(self, device: torch.device) -> None:
        self.device, self._module = device, torch.get_device_module(device)

    def used(self) -> int:
        return int(self._module.memory_allocated(self.device))

    def peak(self) -> int:
        """The most that was used since `restart`, unless the program has reset that figure itself."""
        return int(self._module.max_memory_allocated(self.device))

    def restart(self) -> None:
        self._module.reset_peak_memory_stats(self.device)

    def limit(self, memory: float) -> int:
        """What tensors may take. Infinity means nine tenths of the device, or less if others use it too."""
        free, total = self._module.mem_get_info(self.device)
        within_reach = free + self._module.memory_reserved(self.device) - _MARGIN / 2 * total
        return int(min((1 - _MARGIN) * total if math.isinf(memory) else memory, within_reach))


class HostGauge(Gauge):
    """torch does not count tensors on a CPU. So this counts the shards, and what the process gains later."""

    def __init__(self, ranks: int, stored: int) -> None:
        self.device, self._ranks = torch.device("cpu"), ranks
        self._before = _resident()[1] - stored
        self._mark = _high_water_mark()

    def used(self) -> int:
        return _resident()[1] - self._before

    def peak(self) -> int:
        """The kernel's high-water mark can't be reset, so it tells something only when it rises."""
        total, private = _resident()
        mark, self._mark = self._mark, _high_water_mark()
        return private - self._before + (max(self._mark - total, 0) if self._mark > mark else 0)

    def restart(self) -> None:
        self._mark = _high_water_mark()

    def limit(self, memory: float) -> int:
        return self.used() + spare_bytes(self.device, self._ranks) if math.isinf(memory) else int(memory)


def _resident() -> tuple[int, int]:
    """The process's resident bytes: all, and those that no file backs."""
    _, pages, shared, *_ = map(int, Path("/proc/self/statm").read_text().split())
    return pages * mmap.PAGESIZE, (pages - shared) * mmap.PAGESIZE


def _high_water_mark() -> int:
    import resource  # Windows has none.

    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
