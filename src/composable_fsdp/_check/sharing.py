"""Lets ranks that share a GPU talk, so that a host with one GPU can be checked."""

import torch
import torch.distributed as dist

from .._transport.host import host_identity
from .._transport.nccl import pose_as_host


def _identity(device: torch.device) -> str:
    """An index does not tell: a scheduler may show each rank only its own GPU, as number 0."""
    describe = getattr(torch.get_device_module(device), "get_device_properties", None)
    uuid = getattr(describe(device), "uuid", None) if describe else None
    return str(uuid or device)


def allow_shared_device(device: torch.device, store: dist.Store, rank: int, size: int) -> None:
    """Collective, before NCCL starts. Ranks that have a device to themselves are left as they are."""
    store = dist.PrefixStore("composable_fsdp/sharing", store)
    on_host = f"host/{host_identity()}"
    on_device = f"{on_host}/{_identity(device)}"
    store.add(on_host, 1)
    store.add(on_device, 1)
    if store.add("counted", 1) == size:
        store.set("complete", "")
    store.wait(["complete"])
    if store.add(on_device, 0) > 1:
        pose_as_host(rank, loopback=store.add(on_host, 0) == size)
