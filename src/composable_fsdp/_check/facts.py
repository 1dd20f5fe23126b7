"""What a bug report needs to know about the ranks."""

import importlib.metadata
import os
import platform
import socket
from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
import torch.distributed as dist

from .._errors import name_ranks
from .._torch.groups import is_nccl, nccl_version
from .._transport.base import Transport
from .._transport.collectives import CollectivesTransport
from .._transport.nccl import backend_for

_SETTINGS = (
    "COMPOSABLE_FSDP_",
    "NCCL_",
    "TORCH_NCCL_",
    "GLOO_",
    "TORCH_GLOO_",
    "PYTORCH_CUDA_",
    "CUDA_VISIBLE",
)
MUST_AGREE = ("composable-fsdp", "torch", "NCCL")


def _own_version() -> str:
    try:
        return importlib.metadata.version("composable-fsdp")
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def facts_of(device: torch.device) -> dict[str, str]:
    """This rank's. They need no connection on the device, so a report has them even if that fails."""
    module = torch.get_device_module(device)
    facts = {
        "composable-fsdp": _own_version(),
        "torch": torch.__version__,
        "Python": f"{platform.python_version()} on {platform.platform()}",
        "host": socket.gethostname(),
        "device": module.get_device_name(device) if hasattr(module, "get_device_name") else device.type,
        "default group": dist.get_backend_config() if dist.is_initialized() else "none",
    }
    if dist.is_initialized() and is_nccl(backend_for(None, device)):
        facts["NCCL"] = ".".join(map(str, nccl_version()))
    return facts | {name: value for name, value in sorted(os.environ.items()) if name.startswith(_SETTINGS)}


def facts_of_transport(transport: Transport) -> dict[str, str]:
    """`transport` is the one that holds the shards."""
    facts = {"transport": transport.name}
    if isinstance(transport, CollectivesTransport):
        facts["communicators"] = "1" if transport.gathers is transport.reductions else "2"
    return facts


def summarize(everyone: Sequence[dict[str, str]]) -> Iterator[tuple[str, str, bool]]:
    """Each fact's name, its values with the ranks that have them, and whether all ranks agree."""
    for name in dict.fromkeys(name for facts in everyone for name in facts):
        ranks = defaultdict(list)
        for rank, facts in enumerate(everyone):
            ranks[facts.get(name, "unset")].append(rank)
        values = [
            value if len(ranks) == 1 else f"{value} ({name_ranks(who)})" for value, who in ranks.items()
        ]
        yield (
            name,
            "; ".join(values[:8]) + (f"; and {len(values) - 8} more" if len(values) > 8 else ""),
            len(ranks) == 1,
        )
