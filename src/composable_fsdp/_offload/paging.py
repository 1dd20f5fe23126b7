"""Brings an optimizer's state to the device for its step, and takes it back to the host."""

import functools
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn
from torch.optim import Optimizer

from .._runtime.units.lookup import unit_of
from .._runtime.units.param import managed_of
from .._tensor.sharded import ShardedTensor
from .._torch.tensors import Unobserved
from .._transport.streams import Wait, done, holding, streams_of
from .._tree import leaves
from .bundles import Bundle, bundles_of, follow_local_shards, room_for, tensors_of
from .host import PinnedMemory


def offloads_state(param: Tensor) -> bool:
    unit = unit_of(managed_of(param))
    return unit is not None and unit.settings.offload_optimizer


class Pager:
    """One optimizer's state on its way. Uploads and downloads have a stream each, and run beside the step.

    A step is `begin`, then `fetch` and `evict` for each part, and `finish`. The device holds the state of
    three parts at most: one arrives, one is stepped and one leaves.
    """

    def __init__(self) -> None:
        self._memory = PinnedMemory()
        self._shared: set[int] = set()
        self._host_storages: dict[UntypedStorage, UntypedStorage] = {}
        """For each storage that was fetched, its place on the host."""
        self._leaving: Wait = done
        self._devices: set[torch.device] = set()

    def begin(self, optimizer: Optimizer) -> None:
        """Note the tensors that belong to no one parameter, such as a table of codes. They stay put."""
        uses = Counter(key for state in optimizer.state.values() for key in set(map(id, tensors_of(state))))
        self._shared = {key for key, count in uses.items() if count > 1}

    def _tensors(self, optimizer: Optimizer, states: Any) -> list[Tensor]:
        own = [value for key, value in vars(optimizer).items() if key not in ("state", "param_groups")]
        shared = self._shared.union(map(id, tensors_of(own)))
        moving = [leaf for leaf in leaves(states) if isinstance(leaf, Tensor) and is_offloadable(leaf)]
        return [tensor for tensor in tensors_of(moving) if id(tensor) not in shared]

    def fetch(self, optimizer: Optimizer, states: Any, device: torch.device) -> Callable[[], None]:
        """Start the uploads. The result has the current stream wait for them, and moves the tensors."""
        if not (streams := streams_of(device)).asynchronous:
            return done
        self._devices.add(device)
        with Unobserved():
            tensors = self._tensors(optimizer, states)
            on_host = [bundle for bundle in bundles_of(tensors) if bundle.storage.device.type == "cpu"]
            moves = [(bundle, room_for(bundle, device)) for bundle in on_host]
            with streams.aside("upload"):
                for bundle, room in moves:
                    bundle.copy_to(room)
                return functools.partial(self._arrive, streams.mark(), tensors, moves)

    def _arrive(self, wait: Wait, tensors: list[Tensor], moves: list[tuple[Bundle, UntypedStorage]]) -> None:
        wait()
        with Unobserved():
            while moves:
                bundle, room = moves.pop()
                bundle.point_at(room)
                if bundle.storage in self._memory:
                    self._host_storages[room] = bundle.storage
            follow_local_shards(tensors)

    def evict(self, optimizer: Optimizer, states: Any, device: torch.device, *, to_come: float = 0) -> None:
        """Start the downloads. `to_come` is how many times as much new state the step has yet to make."""
        if not (streams := streams_of(device)).asynchronous:
            return
        self._devices.add(device)
        host_storages, self._host_storages = self._host_storages, {}
        with Unobserved():
            tensors = self._tensors(optimizer, states)
            leaving = [b for b in bundles_of(tensors) if b.storage.device == device and b.is_complete]
            new = [bundle.storage for bundle in leaving if not _fits(bundle, host_storages)]
            sizes = [storage.nbytes() for storage in new]
            host_storages.update(
                zip(new, self._memory.take(sizes, to_come=int(to_come * sum(sizes))), strict=True)
            )
            with streams.aside("download"):
                for bundle in leaving:
                    bundle.copy_to(host_storages[bundle.storage])
                wait = holding(streams.mark(), leaving)  # See Note [Memory belongs to a stream].
            for bundle in leaving:
                bundle.point_at(host_storages[bundle.storage])
            follow_local_shards(tensors)
        self._leaving()
        self._leaving = wait

    def finish(self) -> None:
        """Wait on the host, since the program may read the state as soon as the step has returned."""
        self._leaving()
        self._leaving, self._host_storages = done, {}
        while self._devices:
            streams_of(self._devices.pop()).finish_copies()


def is_offloadable(tensor: Tensor) -> bool:
    """Not a count of steps, an alias of a weight or a gradient, or memory that bitsandbytes pages itself."""
    if isinstance(tensor, ShardedTensor):
        return not tensor._is_watched
    return bool(tensor.ndim) and not (isinstance(tensor, nn.Parameter) or getattr(tensor, "is_paged", False))


def _fits(bundle: Bundle, host_storages: dict[UntypedStorage, UntypedStorage]) -> bool:
    return (
        bundle.storage in host_storages and host_storages[bundle.storage].nbytes() == bundle.storage.nbytes()
    )


_pagers: weakref.WeakKeyDictionary[Optimizer, Pager] = weakref.WeakKeyDictionary()


def pager_of(optimizer: Optimizer) -> Pager:
    if optimizer not in _pagers:
        _pagers[optimizer] = Pager()
    return _pagers[optimizer]


def put_away(optimizer: Optimizer, params: Sequence[Tensor]) -> None:
    """Outside a step: move what those of `params` that offload their state have of it on the device."""
    by_device: dict[torch.device, list[Any]] = {}
    for param in params:
        if param in optimizer.state and offloads_state(param):
            by_device.setdefault(param.device, []).append(optimizer.state[param])
    for device, states in by_device.items():
        pager = pager_of(optimizer)
        pager.begin(optimizer)
        pager.evict(optimizer, states, device)
        pager.finish()
