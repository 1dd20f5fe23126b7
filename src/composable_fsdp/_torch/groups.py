"""Process groups and their back ends."""

import datetime
import functools
import operator
import os
import secrets
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import Any, cast

import torch
import torch.distributed as dist

_c10d: Any = dist.distributed_c10d

all_gather_single: Callable[..., Any] = (
    getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
)
reduce_scatter_single: Callable[..., Any] = (
    getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
)
current_stream: Callable[[int], torch.Stream] = torch._C._accelerator_getStream
"""As `torch.accelerator.current_stream`, at a third of its cost."""


def coalesced_methods(group: Any) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """Its all-gather and its reduce-scatter of several tensors. Each takes outputs, inputs and options."""
    return (
        getattr(group, "all_gather_single_coalesced", None) or group.allgather_into_tensor_coalesced,
        getattr(group, "reduce_scatter_single_coalesced", None) or group.reduce_scatter_tensor_coalesced,
    )


def asynchronous_options(reduce_op: Any = None) -> Any:
    """For `coalesced_methods`: of an all-gather, or with `reduce_op` of a reduce-scatter."""
    options = _c10d.AllgatherOptions() if reduce_op is None else _c10d.ReduceScatterOptions()
    options.asyncOp = True
    if reduce_op is not None:
        options.reduceOp = reduce_op
    return options


def direct_all_to_all(group: Any) -> tuple[Callable[..., Any], Any]:
    """Its `all_to_all_single`, which takes an output, an input, their splits and options. And the options."""
    options = _c10d.AllToAllOptions()
    options.asyncOp = True
    return getattr(group, "all_to_all_single", None) or group.alltoall_base, options


def default_store() -> dist.Store:
    return dist.distributed_c10d._get_default_store()


def table_of_groups() -> Collection[dist.ProcessGroup]:
    """This rank's process groups. It stays the same object as they come and go."""
    return cast(Collection[dist.ProcessGroup], _c10d._world.pg_map)


def _backends_of(group: dist.ProcessGroup, device_type: str | None = None) -> list[Any]:
    """A group that is written in Python has none. `TORCH_DISTRIBUTED_DEBUG=DETAIL` wraps each."""
    backends = [group._get_backend(each) for each in group._device_types if device_type in (None, each.type)]
    return [getattr(backend, "wrapped_pg", backend) for backend in backends]


def programs_backends(device_type: str | None = None) -> list[tuple[dist.ProcessGroup, Any]]:
    """Those of the groups that the program has made, and that have other ranks: all, or for one device."""
    groups = [group for group, name in list(_c10d._world.pg_names.items()) if not name.startswith(_PREFIX)]
    return [
        (group, backend)
        for group in groups
        if group.size() > 1
        for backend in _backends_of(group, device_type)
    ]


collectives_of: Callable[[Any], int] = operator.methodcaller("_get_sequence_number_for_group")
"""How many a back end has launched. One that does not count them raises a `RuntimeError`."""
transfers = Counter[str]()
"""By a group's name: its sends and receives, which NCCL does not count among its collectives."""


@functools.cache
def count_transfers() -> None:
    def counting(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def transfer(group: dist.ProcessGroup, *args: Any, **kwargs: Any) -> Any:
            transfers[_c10d._world.pg_names.get(group, "")] += 1
            return method(group, *args, **kwargs)

        return transfer

    for name in ("send", "recv"):
        setattr(dist.ProcessGroup, name, counting(getattr(dist.ProcessGroup, name)))


def checks_each_collective() -> bool:
    """Whether torch wraps new groups for debugging. Up to 2.11 the wrapper has no coalesced calls."""
    return dist.get_debug_level() == dist.DebugLevel.DETAIL


def timeout_of(group: dist.ProcessGroup) -> datetime.timedelta:
    options = getattr(next(iter(_backends_of(group)), None), "options", None)
    return getattr(options, "_timeout", dist.constants.default_pg_timeout)


def gloo_backend(store: dist.Store, rank: int, size: int, timeout: datetime.timedelta, *, lazy: bool) -> Any:
    """Connections of our own, which only the members have to ask for and torch does not register.

    With `lazy`, two ranks connect when they first talk.
    """
    gloo: Any = cast(Any, dist).ProcessGroupGloo
    if not lazy:
        return gloo(store, rank, size, timeout)
    options, interface = gloo._Options(), os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]
    options._timeout = timeout
    options._devices = [
        gloo.create_device(interface=interface, lazy_init=True)
        if interface
        else gloo.create_default_device(lazy_init=True)
    ]
    return gloo(store, rank, size, options)


_PREFIX = "composable_fsdp-"


class _GroupNames(dict[dist.ProcessGroup, str]):
    """torch's table of names, which does not count ours.

    `new_group` and `split_group` hash its length into a name, which must be equal on all members, and the
    ranks need not have equally many of our groups.
    """

    def __len__(self) -> int:
        return sum(not name.startswith(_PREFIX) for name in self.values())


def private_group(
    store: dist.Store, ranks: Sequence[int], backend: str, device: torch.device, timeout: datetime.timedelta
) -> dist.ProcessGroup:
    """A process group that only its members have to ask for, and that ends with the default group.

    `new_group` would need all ranks of the job: it names a group by how many each has made, and splits it
    from the default group's communicator if that is bound to a device.
    """
    is_for_nccl = is_nccl(backend.rpartition(":")[2]) and "," not in backend
    name = store.compare_set("name", "", _PREFIX + secrets.token_hex(8)).decode()
    _c10d._pg_names = _GroupNames(_c10d._pg_names.items())
    default = _c10d._get_default_group()
    bound, default.bound_device_id = default.bound_device_id, None
    try:
        group, _ = _c10d._new_process_group_helper(
            len(ranks),
            ranks.index(default.rank()),
            list(ranks),
            backend,
            store,
            name,
            backend_options=_high_priority(timeout) if is_for_nccl else None,
            timeout=timeout,
            pg_tag=name,
            device_id=device_to_bind(device) if is_for_nccl else None,
        )
    finally:
        default.bound_device_id = bound
    _c10d._world.pg_group_ranks[group] = {rank: index for index, rank in enumerate(ranks)}
    return cast(dist.ProcessGroup, group)


def _high_priority(timeout: datetime.timedelta) -> Any:
    """An asynchronous collective runs on the group's own stream, and should not queue behind computation."""
    options = cast(Any, dist).ProcessGroupNCCL.Options(is_high_priority_stream=True)
    options._timeout = timeout  # torch warns if they differ.
    return options


def is_nccl(backend: str | None) -> bool:
    """torch also has `nccl2`, `nccl-lazy` and `nccl-legacy`."""
    return (backend or "").startswith("nccl")


def device_to_bind(device: torch.device) -> torch.device | None:
    """The `device_id` of a new NCCL group.

    From torch 2.15 a group connects as it is made, and without one it guesses the device from `LOCAL_RANK`.
    Before, it takes the device of its first collective.
    """
    return device if device.index is not None and torch.__version__ >= "2.15.dev0" else None


def nccl_version() -> tuple[int, ...]:
    return tuple(cast(Any, torch.cuda).nccl.version())


def nccl_has_started() -> bool:
    """Whether this process has an NCCL communicator. `ProcessGroupNCCL2` can't be asked, and may have one."""
    for group in table_of_groups():
        for backend in _backends_of(group):
            is_connected = getattr(backend, "_is_initialized", lambda: True)
            if type(backend).__name__.startswith("ProcessGroupNCCL") and is_connected():
                return True
    return False
