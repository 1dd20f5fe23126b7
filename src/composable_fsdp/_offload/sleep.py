"""`offloaded`: a trainer that leaves its device for a while."""

import contextlib
import functools
import warnings
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn

from .._api.training import units_of
from .._checkpoint.group import CheckpointGroup
from .._checkpoint.optimizer import Optimizers
from .._errors import ShardingError, listing
from .._runtime.buckets.bucket import Bucket
from .._runtime.optim.optimizers import managed_by
from .._runtime.runtime import Runtime
from .._runtime.units.lookup import unit_around
from .._runtime.units.unit import Unit, asleep_error
from .._torch.autograd import version_of
from .._torch.tensors import Unobserved, is_dense
from .._transport.storage import Shards
from .._transport.streams import streams_of
from .._xla.devices import is_lazy
from .bundles import Bundle, bundles_of, follow_local_shards, room_for, tensors_of
from .host import PinnedMemory
from .inventory import Inventory

_Moves = list[tuple[Bundle, UntypedStorage]]

_memory: weakref.WeakKeyDictionary[object, PinnedMemory] = weakref.WeakKeyDictionary()
"""Each model's, from one phase to the next."""


@contextlib.contextmanager
def offloaded(model: nn.Module, optimizer: Optimizers = None) -> Iterator[None]:
    """Move a trainer to pinned host memory for the block, so that something else can have the device.

    All ranks must enter and leave together. Inside, the model can be saved and streamed out, and a forward,
    a backward or an optimizer's step raises.

    Args:
        model: Its shards, gradients, buffers and other tensors move, and its cached weights are dropped.
        optimizer: One, or a mapping of names to several. Their state moves too.

    Raises:
        ShardingError: On all ranks. If that is on entering, nothing has moved.
    """
    for unit in units_of(model, "offloaded"):
        if isinstance(unit.sleep, _Sleep) and not unit.sleep.in_block:
            unit.sleep.end()  # The other ranks may still be leaving the last block.
    settled = _Settled()
    with contextlib.suppress(ShardingError):  # Below, all ranks hear of a wrong argument.
        settled.note(Inventory(model, optimizer).tensors())
    group = CheckpointGroup(model, "offloaded", only_reading=True)
    sleep = group.do(lambda: _Sleep(Inventory(model, optimizer), group))
    group.prepare()
    sleep.begin(settled)
    try:
        yield
    except BaseException:
        sleep.end_alone()
        raise
    sleep.end()


class _Settled:
    """Knows the tensors that nothing has written to since the block was entered.

    At the first sync point the ranks may have to send all messages of the step that they had expected. The
    copies of these tensors need not wait for those.
    """

    def __init__(self) -> None:
        self._seen: dict[int, tuple[Tensor, int, int]] = {}

    def note(self, tensors: list[Tensor]) -> None:
        plain = [t for t in tensors if is_dense(t) and streams_of(t.device).asynchronous]
        self._seen = {id(t): (t, t.data_ptr(), version_of(t)) for t in plain if not t.is_inference()}
        for device in {tensor.device for tensor in plain}:
            torch.accelerator.synchronize(device)  # The program may have written on a stream of its own.

    def take(self) -> set[int]:
        """Their identities. From now on it holds no tensor."""
        seen, self._seen = self._seen, {}
        return {key for key, (t, *before) in seen.items() if before == [t.data_ptr(), version_of(t)]}


class _Sleep:
    """One stay on the host.

    It ends in two parts: each rank copies its tensors back, and then all sync. A rank that is leaving by an
    exception must not wait for the others, so it puts the sync point off until the model's next use. The same
    goes for both parts if the device had no room.
    """

    def __init__(self, inventory: Inventory, group: CheckpointGroup) -> None:
        self._inventory, self._group, model = inventory, group, inventory.model
        self._model, self._name = model, type(model).__name__
        if any(is_lazy(param.device) for param in model.parameters()):
            raise ShardingError("offloaded is not available on XLA.")
        for path, module in model.named_modules():
            if isinstance(module, nn.parallel.DistributedDataParallel):
                raise ShardingError(
                    f"offloaded can't take {path or 'the model'}, a DistributedDataParallel, which stops "
                    "averaging gradients once its parameters have moved. Use replicate(model) instead."
                )
        for unit in group.units:
            if unit.summoned or unit.runtime.observer or unit.runtime.state.stepping:
                raise ShardingError(
                    f"{unit.name} can't be offloaded inside summon_full_params, join or an optimizer's step."
                )
        self._units: list[Unit] = []
        self._numbers: dict[Runtime, set[int]] = {}
        self.in_block = True
        self._homes: dict[UntypedStorage, torch.device] = {}
        """The device of each storage that is on the host now."""
        self._devices: dict[str, torch.device] = {}
        """The same by name, for the parameters, gradients and buffers that the block gives other memory."""
        self._guards, self._marks = contextlib.ExitStack(), contextlib.ExitStack()

    # Going to sleep

    def begin(self, settled: _Settled) -> None:
        """Collective."""
        group = self._group
        self._units = [unit for unit in group.units if not unit.sleep]  # An outer block has the others.
        for runtime in group.runtimes:
            runtime.look_at_gradients()  # What `memory` has held back becomes an ordinary `.grad`.
            runtime.sync_ranks("calling offloaded")
        self._mark()
        try:
            with Unobserved():
                tensors, ready, moves = group.do(lambda: self._make_room(settled))
                self._guard()
                self._download(tensors, ready, moves)
        except BaseException:
            self.end_alone()
            raise

    def _mark(self) -> None:
        """After a sync point. Drop all that can be gathered again, and keep the units from running."""
        for runtime in self._group.runtimes:
            units = [unit for unit in self._units if unit.runtime is runtime]
            self._numbers[runtime] = {bucket.number for unit in units for bucket in unit.handle.own}
            runtime.schedule.set_asleep(runtime.schedule.asleep | self._numbers[runtime])
            runtime.residents.clear(also_in_use=True)
            runtime.executor.cache.drop_all()
            runtime.comm.release_memory()
            if budget := runtime.executor.cache.budget:
                budget.pause()
        for unit in self._units:
            unit.sleep = self
            unit.request_setup()  # which is where a forward finds out, at no cost to any other
            unit.reused.clear()
            for bucket in unit.handle.own:
                if (
                    not bucket.is_vacant
                ):  # A vacant one refuses the gather of a backward, or of a tied weight.
                    self._marks.callback(_reoccupy, bucket, bucket.shards)
                bucket.is_vacant, bucket.gradients = True, None

    def _guard(self) -> None:
        """Refuse what does not pass a unit's set-up."""

        def refusing(doing: str) -> Any:
            return functools.partial(_refuse, self._name, doing)

        if not unit_around(self._model):
            self._marks.enter_context(self._model.register_forward_pre_hook(_Waking(self), prepend=True))
        for unit in self._units:
            for managed, _ in unit.params.items():
                if node := managed.catch_gradients():
                    self._guards.enter_context(node.register_prehook(refusing("take part in a backward")))
        for optimizer in self._inventory.optimizers:
            with contextlib.suppress(AttributeError):  # a wrapper has no hooks of its own
                self._guards.enter_context(optimizer.register_step_pre_hook(refusing("be stepped")))
                loading = refusing("load an optimizer's state")
                self._guards.enter_context(optimizer.register_load_state_dict_pre_hook(loading))

    def _make_room(self, settled: _Settled) -> tuple[list[Tensor], set[int], _Moves]:
        for optimizer in self._inventory.optimizers:
            managed_by(optimizer)  # It shards state that was loaded in full, beside its parameter.
        tensors = self._inventory.tensors()
        ready = settled.take()
        on_device = [b for b in bundles_of(tensors) if streams_of(b.storage.device).asynchronous]
        leaving = [bundle for bundle in on_device if bundle.is_complete]
        self._warn_of([bundle for bundle in on_device if not bundle.is_complete])
        memory = _memory.setdefault(
            self._group.units[0] if self._group.units else self._model, PinnedMemory()
        )
        rooms = memory.take([bundle.storage.nbytes() for bundle in leaving])
        return tensors, ready, list(zip(leaving, rooms, strict=True))

    def _warn_of(self, staying: Sequence[Bundle]) -> None:
        if held := {key for bundle in staying if bundle.storage.nbytes() for key in bundle.tensors}:
            found = self._inventory.named()
            names = dict.fromkeys(name for name, tree in found if held & set(map(id, tensors_of(tree))))
            warnings.warn(
                f"offloaded leaves {listing(names)} on the device, because the program has other tensors on "
                "the same memory, as a state dict or an autograd graph has. Drop those first.",
                stacklevel=1,
            )

    def _download(self, tensors: list[Tensor], ready: set[int], moves: _Moves) -> None:
        devices = {bundle.storage.device for bundle, _ in moves}
        self._homes = {room: bundle.storage.device for bundle, room in moves}
        _queue_downloads(moves, ready)
        before = {name: tensor.device for name, tensor in self._inventory.of_model()}
        _repoint(tensors, moves, devices)
        for name, tensor in self._inventory.of_model():
            if tensor.device != before[name]:
                self._devices[name] = self._devices[f"{name}.grad"] = before[name]
        for device in devices | {s.device for r in self._group.runtimes for s in r.executor.devices}:
            with torch.accelerator.device_index(device.index):
                torch.get_device_module(device).empty_cache()

    # Waking

    def __call__(self, doing: str) -> None:
        """A sleeping unit is about to need its device."""
        if self.in_block:
            raise asleep_error(self._name, doing)
        self.end()

    def end_alone(self) -> None:
        self.in_block = False
        with contextlib.suppress(torch.OutOfMemoryError):  # `end` tries again, and tells all ranks.
            self._upload()
        if all(runtime.comm.size == 1 for runtime in self._group.runtimes) and not self._homes:
            self.end()

    def end(self) -> None:
        """Collective."""
        self.in_block = False
        for runtime in self._group.runtimes:
            runtime.sync_ranks("leaving offloaded")
        self._group.do(self._upload)
        for runtime in self._group.runtimes:
            runtime.schedule.set_asleep(runtime.schedule.asleep - self._numbers[runtime])
            if budget := runtime.executor.cache.budget:
                budget.resume()
        self._marks.close()
        for unit in self._units:
            unit.sleep = None
            unit.request_setup()  # The weights that a forward reuses lead to the old accumulators.

    def _upload(self) -> None:
        """If there is no room, nothing has changed. What the program has dropped is left behind."""
        self._guards.close()
        if not self._homes:
            return
        for device in set(self._homes.values()):
            streams_of(device).finish_copies()  # An interrupt may have left the downloads running.
        with Unobserved():
            for name, tensor in self._inventory.of_model():
                if name in self._devices and tensor.is_cpu:
                    for bundle in bundles_of(tensors_of(tensor)):
                        self._homes.setdefault(bundle.storage, self._devices[name])
            tensors = self._inventory.tensors()
            returning = [bundle for bundle in bundles_of(tensors) if bundle.storage in self._homes]
            moves = [(bundle, room_for(bundle, self._homes[bundle.storage])) for bundle in returning]
            devices, self._homes = set(self._homes.values()), {}
            for bundle, room in moves:
                bundle.copy_to(room)
            _repoint(tensors, moves, devices)
        for unit in self._group.units:
            unit.catch_gradients_anew()


def _queue_downloads(moves: _Moves, ready: set[int]) -> None:
    for device in {bundle.storage.device for bundle, _ in moves}:
        for waits in (False, True):
            with streams_of(device).aside("download", waits=waits):
                for bundle, room in moves:
                    if bundle.storage.device == device and waits != (bundle.tensors.keys() <= ready):
                        bundle.copy_to(room)


def _repoint(tensors: list[Tensor], moves: _Moves, devices: set[torch.device]) -> None:
    """The copies are queued, so this runs beside them. It empties `moves`, which frees the old memory."""
    for bundle, room in moves:
        bundle.point_at(room)
    follow_local_shards(tensors)
    for device in devices:
        torch.accelerator.synchronize(device)
    moves.clear()


def _reoccupy(bucket: Bucket, shards: Shards) -> None:
    bucket.is_vacant = bucket.shards is not shards  # A cast inside the block has vacated it for good.


def _refuse(name: str, doing: str, *_: object) -> None:
    raise asleep_error(name, doing)


class _Waking:
    """The forward pre-hook of a model that is no unit. That of a copy of the model does nothing."""

    def __init__(self, sleep: _Sleep | None = None) -> None:
        self._sleep = sleep

    def __call__(self, *_: object) -> None:
        if self._sleep:
            self._sleep("run")

    def __reduce__(self) -> Any:
        return _Waking, ()
