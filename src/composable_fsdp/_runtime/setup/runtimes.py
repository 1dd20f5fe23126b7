"""Finds the runtime of a set of ranks, or makes it."""

import weakref
from collections.abc import Sequence

import torch
import torch.distributed as dist

from ..._transport.network import Network
from ..runtime import Runtime

_runtimes: dict[object, Runtime] = {}
_xla_runtimes: dict[torch.device, Runtime] = {}
_world: weakref.ref[dist.ProcessGroup] | None = None
_CONNECTING = "connecting to the other ranks, to shard a module"


def runtime_for(ranks: Sequence[int], device: torch.device, group: dist.ProcessGroup | None) -> Runtime:
    """The runtime of these ranks. It lasts as long as the default process group, and serves all models."""
    global _world
    if device.type == "xla":
        from ..._transport.xla_network import XlaNetwork

        if device not in _xla_runtimes:
            _xla_runtimes[device] = Runtime(XlaNetwork(ranks, None, _CONNECTING))
        return _xla_runtimes[device]
    world = dist.group.WORLD if dist.is_initialized() else None
    if (_world is not None and _world() is None) or (_world and _world()) is not world:
        while _runtimes:
            runtime = _runtimes.popitem()[1]
            runtime.retired = True
            runtime.network.close()
        _world = None if world is None else weakref.ref(world)
    key = tuple(sorted(ranks))
    if key not in _runtimes:
        _runtimes[key] = Runtime(Network(key, group, _CONNECTING))
    return _runtimes[key]
