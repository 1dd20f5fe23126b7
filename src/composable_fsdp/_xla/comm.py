"""Finds and connects the ranks of a torch_xla job. They may be threads of one process."""

import datetime
import functools
from collections.abc import Sequence
from typing import Any, cast

import torch
import torch.distributed as dist
import torch_xla
import torch_xla.runtime as xr

from .._errors import ShardingError
from .._runtime.runtime import Runtime
from .._torch.groups import default_store
from .._transport.base import Transport
from .._transport.context import CommContext, Group
from .._transport.gloo import gloo_transport
from .._transport.solo import SoloTransport
from .lockstep import LazyChecks, LockstepSchedule
from .transport import XlaTransport

_TIMEOUT = datetime.timedelta(minutes=30)
_stores: dict[str, dist.Store] = {}
_runtimes: dict[torch.device, Runtime] = {}


def _shared_store() -> dist.Store:
    """The store that all threads use: the first that any of them finds.

    No lock may be held meanwhile. On a TPU of several hosts the rendezvous finds the first host by a
    broadcast among all devices, so each of this process's threads must be in it at the same time.
    """
    return _stores["shared"] if _stores else _stores.setdefault("shared", _find_store())


def _find_store() -> dist.Store:
    if xr.process_count() == 1:
        return dist.HashStore()
    if dist.is_initialized():
        return default_store()
    import torch_xla.distributed.xla_backend  # noqa: F401  registers the scheme

    return cast(dist.Store, next(dist.rendezvous("xla://"))[0])


def groups_of(mesh: Any, process_group: Any, *, shard: bool) -> tuple[Group, Group, Group]:
    """The ranks that share shards with this one, those that hold its replicas, and all of them."""
    if xr.is_spmd():
        raise ShardingError(
            "torch_xla is in SPMD mode, which has one rank. Start the ranks with torch_xla.launch."
        )
    rank, world = xr.global_ordinal(), list(range(xr.world_size()))
    if process_group is not None and process_group.size() != len(world):
        raise ShardingError(
            "On XLA a process_group must hold all devices. Pass a 2-D mesh for hybrid sharding."
        )
    grid = torch.tensor(world, device="cpu") if mesh is None else mesh.mesh
    if sorted(grid.flatten().tolist()) != world:
        raise ShardingError(f"On XLA a mesh must hold each of the {len(world)} devices once.")
    if not shard:
        grid = torch.tensor(world, device="cpu").view(-1, 1)
    elif grid.ndim == 1:
        grid = grid.view(1, -1)
    elif "shard" in mesh.mesh_dim_names[0]:
        grid = grid.t()

    def mine(groups: list[list[int]]) -> Group:
        return Group(tuple(next(g for g in groups if rank in g)), partition=tuple(map(tuple, groups)))

    return mine(grid.tolist()), mine(grid.t().tolist()), mine([world])


class XlaCommContext(CommContext):
    """Owns the host's links between XLA ranks, and the transports whose collectives are traced."""

    lockstep = True
    has_values = False

    def _ranks_are_threads(self) -> bool:
        return True

    def run_traced_work(self) -> None:
        torch_xla.sync()  # Each read would run the collectives behind it, which the others may not.

    def _own_rank(self) -> int:
        return int(xr.global_ordinal())

    def _is_simulated(self) -> bool:
        return self.size == 1

    def _timeout_of(self, group: dist.ProcessGroup | None) -> datetime.timedelta:
        return _TIMEOUT

    def _root_store(self) -> dist.Store:
        return self._own_store

    @functools.cached_property
    def _own_store(self) -> dist.Store:
        """A client is locked while it waits for a key, which the rank on the next thread may have to set."""
        store: dist.Store = cast(Any, _shared_store()).clone()
        return store

    def transport(self, group: Group, device: torch.device, choice: str | None = None) -> Transport:
        if device.type != "xla":
            raise ShardingError(
                f"A model on XLA can't have a unit on {device}. Pass device_id to every call."
            )
        if group not in self._transports:
            alone, cpu = len(group.ranks) == 1, torch.device("cpu")
            host = SoloTransport(cpu) if alone else gloo_transport(self.link(group.ranks), self.watchdog)
            self._transports[group] = XlaTransport(group.partition, device, host)
        return self._transports[group]


def runtime_on(device: torch.device, ranks: Sequence[int], doing: str) -> Runtime:
    """Each device is a rank, with one runtime for all its models. Collective the first time."""
    if device not in _runtimes:
        _runtimes[device] = Runtime(XlaCommContext(ranks, None, doing), LockstepSchedule, LazyChecks)
    return _runtimes[device]
