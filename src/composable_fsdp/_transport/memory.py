"""How much memory a device has left."""

import os

import torch

_MARGIN = 0.1
"""The share of the device's memory kept for fragmentation and for batches larger than those so far."""


def spare_bytes(device: torch.device, ranks: int) -> int:
    """The memory left at this process's peak, less a margin. Up to `ranks` may share a host's memory."""
    if device.type == "cpu":
        sharing = min(ranks, int(os.environ.get("LOCAL_WORLD_SIZE", ranks)))
        return os.sysconf("SC_AVPHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // (2 * sharing)
    module = torch.get_device_module(device)
    free, total = module.mem_get_info(device)
    unused = module.memory_reserved(device) - module.max_memory_allocated(device)
    return max(int(free + unused - _MARGIN * total), 0)
