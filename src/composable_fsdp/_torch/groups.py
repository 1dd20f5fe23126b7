"""Process groups and their back ends."""

import datetime
from collections.abc import Callable
from typing import Any, cast

import torch.distributed as dist

all_gather_single: Callable[..., Any] = (
    getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
)
reduce_scatter_single: Callable[..., Any] = (
    getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
)


def default_store() -> dist.Store:
    return dist.distributed_c10d._get_default_store()


def timeout_of(group: dist.ProcessGroup) -> datetime.timedelta:
    backend: Any = group._get_backend(group._device_types[0])
    options = getattr(backend, "options", None)
    return getattr(options, "_timeout", dist.constants.default_pg_timeout)


def gloo_backend(store: dist.Store, rank: int, size: int, timeout: datetime.timedelta) -> Any:
    """Connections of our own, which only the members have to ask for and torch does not register."""
    return cast(Any, dist).ProcessGroupGloo(store, rank, size, timeout)
