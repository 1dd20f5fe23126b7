"""A unit while its forward runs."""

import contextlib
import weakref
from typing import Any, Protocol, cast

from torch import nn

from ..._options import ShardingStrategy
from ..._torch.autograd import in_backward
from ..._torch.frames import running_calls
from ..._torch.modules import any_compiled, forget_cached_weights, put_hooks_back, take_hooks_out
from ..._transport.streams import DeviceStreams
from ..runtime import Runtime
from ..step.casting import CastBuffers
from ..step.forward import Forward
from .recomputation import reopening_for_recomputations
from .unit import Unit


class Opener(Protocol):
    """The hooks of the module whose call opens a unit."""

    module: weakref.ref[nn.Module]
    opened: "OpenUnit | None"


class OpenUnit:
    """Owns all that must be undone after one forward: swapped weights and buffers, and contexts.

    It is in `runtime.active` from `start` until `unwind`. The forward hook unwinds it. If an interrupt
    skips that hook, the runtime does so the next time that it is asked for anything.
    """

    def __init__(self, unit: Unit, opener: Opener) -> None:
        self.unit, self.opener = unit, opener
        self.forward = Forward(unit.runtime.step_context, unit.handle, unit.wiring.bindings)
        self._idle_hooks: list[tuple[Any, ...]] = []
        self._buffers: CastBuffers | None = None
        self._contexts: list[contextlib.AbstractContextManager[Any]] = []

    def start(self) -> None:
        unit, wiring = self.unit, self.unit.wiring
        unit.is_open, self.opener.opened = True, self
        unit.runtime.active.append(self)
        if not wiring.foreign_dtypes and self.opener.module() is unit.module():
            self._idle_hooks = take_hooks_out([ref() for ref in wiring.inner_modules])
        self.forward.start()
        if unit.settings.presentation and not self.forward.recorded:
            self._keep_for_next_evaluation()
        self.enter(reopening_for_recomputations(unit))
        if wiring.buffers:
            self._buffers = CastBuffers(wiring.buffers)
        if wiring.streams and unit.runtime.residents.side_streams.is_due(unit.handle.forwards):
            self._watch_streams(wiring.streams)
        if observer := unit.runtime.observer:
            observer.observe_forward(self)

    def _keep_for_next_evaluation(self) -> None:
        """FSDP2's `reshard_after_forward=False`. A write ends it, so none may be able to go unseen."""
        handle = self.unit.handle
        if handle.strategy is ShardingStrategy.SHARD_GRAD_OP and not in_backward():
            handle.held |= not any(bucket.shards.is_aliased() for bucket in handle.buckets)

    def enter(self, context: contextlib.AbstractContextManager[Any]) -> None:
        """Stay in `context` for the rest of this forward."""
        context.__enter__()
        self._contexts.append(context)

    def _watch_streams(self, streams: DeviceStreams) -> None:
        """A compiled graph keeps to one stream, and would be compiled again once the watch has ended."""
        side_streams = self.unit.runtime.residents.side_streams
        if side_streams.seen or not any_compiled(ref() for ref in self.unit.subtree.modules):
            buffers = self._buffers.stand_ins() if self._buffers else []
            if tensors := [*self.forward.stand_ins(), *buffers]:
                self.enter(side_streams.watch(streams, tensors))

    def routes(self) -> set[int]:
        return {unit.handle.number for unit in self.unit.tree()}

    def was_interrupted(self) -> bool:
        return not running_calls(self.opener.module())

    def unwind(self) -> None:
        active = self.unit.runtime.active
        while active[-1] is not self:
            active[-1].unwind()
        active.pop()
        self.unit.is_open, self.opener.opened = False, None
        while self._contexts:
            self._contexts.pop().__exit__(None, None, None)
        put_hooks_back(self._idle_hooks)
        if self._buffers:
            self._buffers.restore()
        self.forward.finish()
        for ref in self.unit.wiring.recurrent:
            if rnn := ref():
                forget_cached_weights(rnn)


def open_units(runtime: Runtime) -> list[OpenUnit]:
    """Outermost first."""
    return cast("list[OpenUnit]", runtime.active)
