"""What NCCL must be told before it starts, and whether it lets communicators overlap."""

import os
import socket

import torch
import torch.distributed as dist

from .._errors import ShardingError
from .._torch.groups import is_nccl, nccl_has_started, nccl_version

VARIABLE = "COMPOSABLE_FSDP_COMMUNICATORS"
LAUNCH_ORDER = "NCCL_LAUNCH_ORDER_IMPLICIT"
POSED_HOST = "-shared-by-rank-"
"""Part of the host name that `pose_as_host` gives NCCL."""


def communicator_choice() -> str:
    choice = os.environ.get(VARIABLE, "").strip().lower() or "auto"
    if choice not in ("auto", "1", "2"):
        raise ShardingError(f"{VARIABLE} is {os.environ[VARIABLE]!r}. Set it to one of auto, 1, 2.")
    return choice


def ask_for_launch_order() -> None:
    """NCCL reads the variable only once, so call this as early as possible.

    ROCm's RCCL reports a version that would have it, and some releases crash on it.
    """
    if communicator_choice() != "1" and not torch.version.hip and not nccl_has_started():
        os.environ.setdefault(LAUNCH_ORDER, "1")


def pose_as_host(rank: int, *, loopback: bool) -> None:
    """NCCL refuses two ranks on one GPU of one host. Ranks that seem to be on different hosts use sockets.

    `loopback` says that all ranks are really on this host.
    """
    os.environ["NCCL_HOSTID"] = f"{socket.gethostname()}{POSED_HOST}{rank}"
    if loopback:
        os.environ.update(NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")


def may_overlap(backend: str) -> bool:
    """Whether collectives of different communicators may be in flight together."""
    ask_for_launch_order()
    if (choice := communicator_choice()) != "auto":
        return choice == "2"
    return os.environ.get(LAUNCH_ORDER) == "1" and (not is_nccl(backend) or nccl_version() >= (2, 26))


def backend_for(group: dist.ProcessGroup | None, device: torch.device) -> str | None:
    """The back end for `device` in `group`. The group's own name may be a list, or `undefined`."""
    return dict(pair.split(":") for pair in dist.get_backend_config(group).split(",")).get(device.type)
