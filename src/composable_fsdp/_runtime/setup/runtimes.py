"""Finds the runtime of a set of ranks, or makes it."""

import threading
import weakref
from collections.abc import Sequence

import torch
import torch.distributed as dist

from ..._torch.groups import table_of_groups
from ..._transport.context import CommContext
from ..._xla.devices import is_lazy
from ..runtime import Runtime

_CONNECTING = "connecting to the other ranks, to shard a module"


class _World:
    """One rank's runtimes, from the start of its default process group to the end, or while it has none."""

    def __init__(self) -> None:
        self.runtimes: dict[tuple[int, ...], Runtime] = {}
        self._groups = table_of_groups()
        self._default = weakref.ref(dist.group.WORLD) if dist.group.WORLD is not None else None

    def has_ended(self) -> bool:
        """Any thread may ask."""
        if self._default:
            return self._default() not in list(self._groups)
        return self._groups is table_of_groups() and dist.is_initialized()

    def close(self) -> None:
        for runtime in self.runtimes.values():
            runtime.retired = True
            runtime.comm.close()


_worlds: dict[int, _World] = {}
"""Keyed by torch's table of groups. There are several if ranks are threads, as in torch's own tests."""
_worlds_lock = threading.Lock()


def _present_world() -> _World:
    with _worlds_lock:
        for key in [key for key, world in _worlds.items() if world.has_ended()]:
            _worlds.pop(key).close()
        if (key := id(table_of_groups())) not in _worlds:
            _worlds[key] = _World()
        return _worlds[key]


def runtime_for(ranks: Sequence[int], device: torch.device, group: dist.ProcessGroup | None) -> Runtime:
    """The runtime of these ranks. All models share it, and it lasts as long as the default process group."""
    if is_lazy(device):
        from ..._xla.comm import runtime_on

        return runtime_on(device, ranks, _CONNECTING)
    runtimes, key = _present_world().runtimes, tuple(sorted(ranks))
    if key not in runtimes:
        runtimes[key] = Runtime(CommContext(key, group, _CONNECTING))
    return runtimes[key]
