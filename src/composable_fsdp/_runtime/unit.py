"""A module whose parameters are gathered together."""

import contextlib
import copy
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .._torch.autograd import Node, in_autocast, in_backward
from .._torch.modules import forget_cached_weights, put_hooks_back, running_calls, take_hooks_out
from .._transport.base import Transport
from .._tree import map_instances
from . import build, fill
from .barriers import anchored, guard_outputs
from .casting import PRODUCTS, CastBuffers, cast_floats, cast_leading
from .door import Door
from .forward import Batch, Forward
from .handle import Handle
from .scope import DOOR, count_entries, unit_around
from .slab import Accumulators
from .slot import Slot, slot_of
from .state import _State


def _kind_of(tensor: Tensor) -> object:
    """What stands in for the address of a lazy tensor."""
    return tensor.dtype, tensor.shape


def _syncs(unit: "Unit | None") -> bool:
    """Whether a backward through this unit's tree may reduce a gradient on some rank."""
    if unit is None:
        return False
    trains = unit.sync and any(param.requires_grad for param, _ in unit.owned.values())
    return trains or any(map(_syncs, unit.children))


class Unit:
    """Held by its module's hooks. It holds no module itself, so a dropped model is freed at once."""

    def __init__(self, module: nn.Module, state: _State) -> None:
        self.module, self.state = weakref.ref(module), state
        self.settings, self.runtime = state._settings, state._runtime
        self.name = type(module).__name__
        self.parent: weakref.ref[Unit] | None = None
        self.children: list[Unit] = []
        self.handle = Handle(self.name, [], [], self.settings.strategy)
        self.owned: dict[Slot, tuple[Tensor, Node | None]] = {}
        """This unit's parameters, each with the autograd node that catches its gradient."""
        self.accumulators: list[Accumulators] = []
        self.batches: list[Batch] = []
        self.buffers: list[tuple[dict[str, Any], str]] = []
        self.recurrent: list[weakref.ref[nn.RNNBase]] = []
        self.unfilled = fill.Unfilled()
        self.stale = False
        """Whether the slabs must be made again, after a cast, a move or a deep copy."""
        self.needs_look = False
        """Whether anything in this unit's tree may have to be set up before the next forward."""
        self.members: list[weakref.ref[nn.Module]] = []
        self.entries = 0
        """The modules in this unit's tree, and how many submodules and parameters they had."""
        self.plain_units: list[weakref.ref[Unit]] = []
        self.addresses: tuple[list[Tensor], list[object]] = [], []
        self._address_of: Callable[[Tensor], object] = (
            _kind_of if self.runtime.network.lockstep else Tensor.data_ptr
        )
        self.gathers = False
        """Whether any unit in this one's tree needs the other ranks in forward."""
        self.dtype: torch.dtype | None = None
        """The dtype in which floating-point parameters compute, if there is only one."""
        self.foreign_dtypes: frozenset[torch.dtype] = frozenset()
        """The other dtypes in which child units compute, and so return."""
        self.lazy: Transport | None = None
        """The transport that gathers this unit, if a compiler is between it and the device."""
        self.summoned = False
        self.sync = True
        self.opener: Door | None = None
        self.thread = 0
        """The one that last opened this unit."""
        self.inner_modules: list[weakref.ref[nn.Module]] = []
        """Those with an inner door, whose hooks have nothing to do while this unit is open."""
        self._idle_hooks: list[tuple[Any, ...]] = []
        self._forward: Forward | None = None
        self._cast_buffers: CastBuffers | None = None
        state._unit_refs.append(weakref.ref(self))

    # The tree

    def ancestors(self) -> Iterator["Unit"]:
        unit = self
        while parent := unit.parent and unit.parent():
            yield (unit := parent)

    def root(self) -> "Unit":
        return [self, *self.ancestors()][-1]

    def tree(self) -> list["Unit"]:
        """This unit and those below it, children first."""
        return list(dict.fromkeys([*(unit for child in self.children for unit in child.tree()), self]))

    def flag(self) -> None:
        for unit in (self, *self.ancestors()):
            unit.needs_look = True

    def set_sync(self, sync: bool) -> None:
        self.sync = sync
        for slab in self.handle.own:
            slab.sync = sync

    def own(self, param: Tensor, name: str) -> Slot:
        slot = Slot(param, self, name)
        self.owned[slot] = param, slot.catch_gradients()
        return slot

    def parameter_changed(self, slot: Slot) -> None:
        # A node remembers its parameter's shape, and gives way to a new one only when nothing holds it.
        param, self.accumulators, self.batches = self.owned[slot][0], [], []
        self.owned[slot] = param, None
        self.owned[slot] = param, slot.catch_gradients()
        self.stale = True
        self.flag()

    def check_plain_parameters(self) -> bool:
        """Catch up with casts and moves, which a plain parameter does not report. True if there was one."""
        if list(map(self._address_of, (param for param, _ in self.owned.values()))) == self.addresses[1]:
            return False
        changed = False
        for slot in list(self.owned):
            param = self.owned[slot][0]
            reshaped = slot.slab is not None and param.shape != slot.slab.spec.layout.cuts[slot.index].shape
            if slot.catch_gradients() is not self.owned[slot][1] or reshaped:
                self.parameter_changed(slot)
                changed = True
        self.note_addresses()
        return changed

    def note_addresses(self) -> None:
        # The aliases keep the memory from being used again, so an equal address means no change.
        params = [param for param, _ in self.owned.values()]
        aliases = [] if self.runtime.network.lockstep else [param.detach() for param in params]
        self.addresses = aliases, list(map(self._address_of, params))

    def fill(self, wanted: Slot | None = None) -> None:
        """Give values to what is still on the meta device in this unit's tree."""
        fill.fill(self, wanted)

    def prepare(self, *, rescan: bool = True) -> None:
        """Set up what has changed in this unit's tree. All ranks must do so together."""
        build.prepare(self, rescan=rescan)

    # Forward

    def open(self, door: Door, args: Any, kwargs: Any) -> tuple[Any, Any]:
        runtime = self.runtime
        outer = runtime.active[-1] if runtime.active else None
        if outer is None and not in_backward():
            runtime.recover(alone=not self.gathers)
            if count_entries(self.members) != self.entries:  # `ModuleList.insert` calls no hook
                self.flag()
            for ref in self.plain_units:
                if unit := ref():
                    unit.check_plain_parameters()
        borrowed = self.handle.borrowed
        if self.needs_look or (borrowed and any(slab.retired for slab in borrowed)):
            self.root().prepare()
        if outer is None and self.settings.device and self.settings.device.type != "cpu":
            args, kwargs = map_instances(
                Tensor, lambda tensor: tensor.to(self.settings.device), (args, kwargs)
            )
        if self.lazy:
            with anchored(self.lazy, (args, kwargs)):
                self._start(door)
        else:
            self._start(door)
        return self._cast_inputs(door, outer, args, kwargs)

    @contextlib.contextmanager
    def reopened(self, module: nn.Module) -> Iterator[None]:
        """Have the weights in place for a recomputation, which calls `forward` past the module's hooks."""
        if self.opener is not None or self.summoned or not in_backward():
            yield
            return
        try:
            self._start(vars(module)[DOOR])
            yield
        finally:
            if self.opener is not None:  # a recursive call of the module closes it
                self.abandon()

    def _start(self, door: Door) -> None:
        self.opener, self._forward = door, Forward(self.runtime, self.handle, self.batches)
        door.is_opener, self.thread = True, threading.get_ident()
        self.runtime.active.append(self)
        if not self.foreign_dtypes and door.module() is self.module():
            self._idle_hooks = take_hooks_out(ref() for ref in self.inner_modules)
        self._forward.start()
        if dtype := self.settings.precision.buffer_dtype:
            self._cast_buffers = CastBuffers(self.buffers, dtype)

    def _cast_inputs(self, door: Door, outer: "Unit | None", args: Any, kwargs: Any) -> tuple[Any, Any]:
        precision = self.settings.precision
        if precision.cast_forward_inputs is False or self.dtype is None:
            return args, kwargs
        if outer or not in_backward():
            changes = precision.param_dtype != (outer.settings.precision.param_dtype if outer else None)
            door.cast_last_time = changes or bool(precision.cast_forward_inputs and precision.param_dtype)
        if door.cast_last_time:
            return cast_floats((args, kwargs), self.dtype)  # type: ignore[no-any-return]
        parent = self.parent() if self.parent and door.module() is self.module() else self
        if parent and parent.foreign_dtypes:
            args = cast_leading(args, parent.foreign_dtypes, self.dtype)
        if precision.param_dtype and isinstance(door.module(), PRODUCTS) and not in_autocast():
            # Outside its unit a weight has its stored dtype, which `x.to(layer.weight.dtype)` hands in.
            args = cast_leading(args, [batch.slab.spec.dtype for batch in self.batches], self.dtype)
        return args, kwargs

    def close(self, output: Any) -> Any:
        runtime, door, forward = self.runtime, self.opener, self._forward
        assert door is not None and forward is not None
        self.abandon()
        if forward.has_failed_on_all_ranks():
            return None
        if self.lazy and not in_backward():
            reshards = any(batch.source and batch.source.reshards for batch in self.batches)
            guard_outputs(output, runtime.residents, self.handle, reshards=reshards)
        if not runtime.active and self.gathers and not in_backward():
            runtime.forward_is_done(recorded=forward.recorded)
        if not runtime.active and forward.recorded and not runtime.network.lockstep and not in_backward():
            ref = weakref.ref(self)
            runtime.backward.watch(output, lambda: _syncs(ref()))
        dtype = self.settings.precision.output_dtype
        return cast_floats(output, dtype) if dtype and door.module() is self.module() else None

    def adopt(self, holder: dict[str, Any], key: str, weight: Tensor) -> None:
        if self._forward:
            self._forward.adopt(holder, key, weight)

    def is_abandoned(self) -> bool:
        """Whether the forward ended without its hook, as it does on `KeyboardInterrupt`."""
        return self.opener is not None and not running_calls(self.opener.module())

    def abandon(self) -> None:
        """Undo `open`, also for the units inside that an interruption left open."""
        active = self.runtime.active
        while active[-1] is not self:
            active[-1].abandon()
        active.pop()
        put_hooks_back(self._idle_hooks)
        self._idle_hooks = []
        forward, buffers = self._forward, self._cast_buffers
        if self.opener is not None:
            self.opener.is_opener = False
        self.opener = self._forward = self._cast_buffers = None
        if buffers:
            buffers.restore()
        if forward:
            forward.finish()
        for ref in self.recurrent:
            if rnn := ref():
                forget_cached_weights(rnn)

    # Deep copies

    def copy_for(self, module: nn.Module, memo: dict[int, Any]) -> "Unit":
        twin = Unit(module, copy.deepcopy(self.state, memo))
        twin.name, twin.stale, twin.needs_look = self.name, True, True
        memo[id(self)] = twin
        if parent := self.parent and memo.get(id(self.parent())):
            twin.parent = weakref.ref(parent)
            parent.children.append(twin)
        return twin

    def adopt_copies(self, original: "Unit", module: nn.Module, memo: dict[int, Any]) -> None:
        for submodule in module.modules():
            if unit_around(submodule) is original:
                for param in submodule.parameters(recurse=False):
                    if (slot := slot_of(param)) and not slot_of(twin := copy.deepcopy(param, memo)):
                        self.own(twin, slot.name)
