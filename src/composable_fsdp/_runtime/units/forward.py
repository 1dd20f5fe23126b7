"""One running forward of a unit: its weights swapped in, and all that must be undone afterwards."""

import contextlib
import functools
import operator
import weakref
from collections.abc import Sequence
from typing import Any, Protocol, cast

import torch
from torch import Tensor, nn

from ..._options import ShardingStrategy
from ..._quantized.packing import ASSEMBLED
from ..._torch.autograd import (
    WrappingRecomputations,
    gradient_hooks,
    in_autocast,
    in_backward,
    in_functorch,
    next_priority,
    outside_functorch,
    pop_saved_tensor_hooks,
    set_priority,
    version_of,
)
from ..._torch.frames import running_calls
from ..._torch.modules import HOOK_KEY, any_compiled, forget_cached_weights, hook_tables_of, profiling
from ..._torch.tensors import Unobserved, checksum, native_grad_fn
from ..._transport.storage import EncodedUnsharded, ReusedTensors, Unsharded
from ..._transport.streams import DeviceStreams
from ..schedule.checks import FIRST_FORWARDS, PERIOD
from ..schedule.spans import traced
from ..step.audits import WatchingStreams, lost_writes
from ..step.casting import CastBuffers
from ..step.saved import expose, inputs_of_running_node, push_hooks
from ..step.unseen import lasting_cast, store_indirect_edits
from ..step.weights import WeightBinding, WeightOrigin, assemble
from .recomputation import with_weights
from .unit import Unit

_requires_grad = operator.attrgetter("requires_grad")


class Opener(Protocol):
    """The hooks of the module whose call opens a unit."""

    module: weakref.ref[nn.Module]
    forward: "Forward | None"


class Forward:
    """Owns the weights that the modules hold in place of one unit's parameters, and the contexts around them.

    It is in `runtime.active` from `open` until `unwind`. The forward hook unwinds it. If an interrupt skips
    that hook, the runtime does so the next time that it is asked for anything.
    """

    def __init__(self, unit: Unit, opener: Opener) -> None:
        self.unit, self.opener = unit, opener
        self.recorded = torch.is_grad_enabled()
        self.lost_cast: str | None = None
        """After `unwind`: a weight that the forward has cast, and whose parameter keeps its dtype."""
        self.mismatches = unit.runtime.schedule.mismatches
        """How many mismatches the ranks had found before this forward."""
        self._handle, self._writes = unit.handle, unit.runtime.schedule.writes
        forwards = unit.handle.forwards
        forwards[self.recorded] += 1
        count = forwards[False] + forwards[True]
        self._is_early, self._is_audited = forwards[self.recorded] <= FIRST_FORWARDS, count % PERIOD == 0
        self._swapped: list[tuple[dict[str, Any], str, Tensor, Tensor]] = []
        self._watched: list[tuple[WeightBinding, Unsharded | None, list[int]]] = []
        self._checksums: dict[WeightOrigin, Tensor] = {}
        self.weights: list[tuple[WeightOrigin, Sequence[Tensor]]] = []
        """Those that were gathered, before any cast or adapter, until they are swapped back."""
        self._idle_hooks: list[tuple[Any, ...]] = []
        self._borrowed: list[Forward] = []
        self._buffers: CastBuffers | None = None
        self._contexts: list[contextlib.AbstractContextManager[Any]] = []
        self._pushed = self._using = False
        self._priority = 0

    # Opening

    def open(self) -> None:
        unit, settings, runtime = self.unit, self.unit.settings, self.unit.runtime
        unit.is_open, self.opener.forward = True, self
        runtime.active.append(self)
        if runtime.executor.tracers or profiling():
            self.enter(traced(runtime.executor.tracers, "forward", [self._handle]))
        if not unit.foreign_dtypes and self.opener.module() is unit.module():
            # The inner hooks have nothing to do now, and a module with no hooks is called faster.
            for ref in unit.inner_modules:
                if (module := ref()) is not None and HOOK_KEY in (tables := hook_tables_of(module))[0]:
                    self._idle_hooks.append((*tables, tables[0].pop(HOOK_KEY), tables[1].pop(HOOK_KEY)))
        if (self.swap_in() or unit.large_layers) and self.recorded:
            self._pushed = push_hooks(unit.weights_dtype)
        self._priority = next_priority() - 1
        if settings.facade and not self.recorded:
            self._keep_for_next_evaluation()
        # A recomputation opens the unit again. A parent is spared that gather, since what it recomputes is
        # most often a child, unless it casts: its weights would then have another dtype outside the unit.
        casts = settings.precision.param_dtype or settings.precision.buffer_dtype
        reopens = casts or not (unit.children or settings.plain)
        self.enter(WrappingRecomputations(functools.partial(with_weights, unit) if reopens else None))
        if unit.cast_buffers:
            self._buffers = CastBuffers(unit.cast_buffers)
        is_due = self._is_audited or self._is_early
        if unit.streams and (is_due or runtime.residents.has_side_streams):
            self._watch_streams(unit.streams)
        if runtime.observer:
            runtime.observer.observe_forward(self)

    def swap_in(self) -> bool:
        """Give the modules their weights. Returns whether autograd must be kept from holding them."""
        sharded = []
        for binding in self.unit.bindings:
            if binding.origin is not None:
                sharded.append(binding)
                continue
            if binding.dtype != binding.bucket.spec.dtype:
                self._swap(binding, [param.to(binding.dtype) for param in binding.params])
            self._watched.append((binding, None, list(map(version_of, binding.params))))
        if not sharded:
            return False
        if self.recorded and not in_functorch():
            return self._swap_in_weights(sharded, record=True)
        # Code under `no_grad` may turn gradients on again, and then expects the weights to have them.
        record = not torch.is_inference_mode_enabled()
        with (
            outside_functorch() if in_functorch() else contextlib.nullcontext(),
            torch.set_grad_enabled(record),
        ):
            return self._swap_in_weights(sharded, record=record)

    def _swap_in_weights(self, bindings: list[WeightBinding], *, record: bool) -> bool:
        handle = self._handle
        purpose = "backward" if in_backward() else "forward" if self.recorded else "evaluation"
        unsharded = handle.unshard(purpose)
        handle.users += 1
        self._using = True
        if purpose == "forward" and handle.strategy is ShardingStrategy.SHARD_GRAD_OP:
            handle.awaits_backward = True
        earlier = inputs_of_running_node() if purpose == "backward" and self.recorded else {}
        autocast, reshards = self.recorded and in_autocast(), False
        for binding in bindings:
            origin = binding.origin
            assert origin is not None
            full = unsharded[origin.position]
            reshards |= origin.reshards
            weights = _weights(binding, origin, full, record, autocast, earlier.get(origin))
            self.weights.append((origin, weights))
            if full.flat.dtype != binding.dtype:
                weights = [weight.to(binding.dtype) for weight in weights]
            self._swap(
                binding, assemble(origin, binding.indices, weights) if binding.bucket.adapters else weights
            )
            self._watched.append((binding, full, list(map(version_of, full.tensors))))
            origin.renew = self._renew
            is_due = self._is_early or self._is_audited or binding.writes_unseen
            if is_due and self.unit.runtime.comm.has_values:
                self._checksums[origin] = checksum(full.flat)
        return reshards or autocast

    def _swap(self, binding: WeightBinding, weights: Sequence[Tensor]) -> None:
        params, swapped = binding.params, self._swapped
        for holder, key, at in binding.tensor_refs:
            if holder.get(key) is params[at]:  # `functional_call` puts its own tensors there
                holder[key] = weights[at]
                swapped.append((holder, key, weights[at], params[at]))

    def _keep_for_next_evaluation(self) -> None:
        """FSDP2's `reshard_after_forward=False`. A write must end it, so no shard may be aliased."""
        handle = self._handle
        if handle.strategy is ShardingStrategy.SHARD_GRAD_OP and not in_backward():
            handle.held |= not any(bucket.shards.is_aliased() for bucket in handle.buckets)

    def enter(self, context: contextlib.AbstractContextManager[Any]) -> None:
        """Stay in `context` for the rest of this forward."""
        context.__enter__()
        self._contexts.append(context)

    def _watch_streams(self, streams: DeviceStreams) -> None:
        """Watch for uses of the weights on other streams.

        Compiled modules are left out until a side stream has been seen: a compiled graph keeps to one stream,
        and would be compiled again once the watch has ended.
        """
        residents = self.unit.runtime.residents
        if residents.has_side_streams or not any_compiled(ref() for ref in self.unit.subtree.modules):
            weights = [vars(weight).get(ASSEMBLED, weight) for _, _, weight, _ in self._swapped]
            if tensors := [*weights, *(self._buffers.casts() if self._buffers else ())]:
                self.enter(WatchingStreams(residents, streams, tensors))

    # While it runs

    def _renew(self, origin: WeightOrigin, index: int) -> None:
        """Follow a parameter that this forward has frozen or thawed."""
        binding, full, _ = next(watched for watched in self._watched if watched[0].origin is origin)
        assert full is not None
        param, record = binding.params[binding.indices.index(index)], not torch.is_inference_mode_enabled()
        with torch.set_grad_enabled(record):
            (new,) = expose(origin, full, [index], [param], record=record, autocast=False)
        self.weights.append((origin, [new]))
        for holder, key, weight, original in list(self._swapped):
            if original is param and holder.get(key) is weight:
                holder[key] = new
                self._swapped.append((holder, key, new, param))

    def borrow(self, forward: "Forward") -> None:
        """Have a child unit's weights in place until this forward ends. See `lending.py`."""
        forward.unit.is_open = True
        self._borrowed.append(forward)
        forward.swap_in()

    def adopt(self, holder: dict[str, Any], key: str, weight: Tensor) -> None:
        """Let a module keep one of this forward's weights, as `self.last = self.layer.weight` does."""
        if param := [original for *_, swapped, original in self._swapped if swapped is weight]:
            self._swapped.append((holder, key, weight, param[0]))

    def fix_places(self) -> None:
        """Put the weights into autograd's order as if the unit had been fixed when it opened."""
        for _, weights in self.weights:
            for node in filter(None, map(native_grad_fn.__get__, weights)):
                set_priority(node, max(self._priority, 0))

    def routes(self) -> set[int]:
        return {unit.handle.number for unit in self.unit.tree()}

    def was_interrupted(self) -> bool:
        return not running_calls(self.opener.module())

    # Closing

    def unwind(self) -> None:
        active = self.unit.runtime.active
        while active[-1] is not self:
            active[-1].unwind()
        active.pop()
        self.unit.is_open, self.opener.forward = False, None
        while self._contexts:
            self._contexts.pop().__exit__(None, None, None)
        for pre_hooks, post_hooks, before, after in self._idle_hooks:
            pre_hooks[HOOK_KEY], post_hooks[HOOK_KEY] = before, after
            pre_hooks.move_to_end(HOOK_KEY, last=False)
        if self._buffers:
            self._buffers.restore()
        if self._pushed:
            pop_saved_tensor_hooks()
        for forward in self._borrowed:
            forward._end_loan()
        self.swap_back()
        for ref in self.unit.recurrent:
            if rnn := ref():
                forget_cached_weights(rnn)

    def _end_loan(self) -> None:
        self.unit.is_open = False
        while self._contexts:
            self._contexts.pop().__exit__(None, None, None)
        self.swap_back()

    def swap_back(self) -> None:
        """Give the modules their parameters again, and report the weights that were written to."""
        for holder, key, weight, param in self._swapped:
            if holder.get(key) is weight:
                holder[key] = param
        for binding, full, versions in self._watched:
            if binding.origin is not None and full is not None:
                edited = self._edits_of(binding, binding.origin, full, versions)
            else:
                now = map(version_of, binding.params)
                edited = {i for i, old, new in zip(binding.indices, versions, now, strict=True) if old != new}
            if edited and type(full) is EncodedUnsharded:
                self.unit.runtime.schedule.checks.deferred_error = (
                    f"A forward has written to {binding.bucket.names[0]}, which was gathered in the form "
                    "that its fsdp_pre_all_gather gives, so the change can't be kept."
                )
            elif edited:
                binding.reused.clear()
                self.unit.runtime.edits.note(binding.bucket, full, edited)
        if self._using:
            self._handle.users -= 1
        self._swapped, self._watched, self.weights = [], [], []

    def _edits_of(
        self, binding: WeightBinding, origin: WeightOrigin, full: Unsharded, versions: list[int]
    ) -> set[int]:
        origin.renew, edited = None, set()
        if origin.assigned and self.recorded:
            self.lost_cast = self.lost_cast or lasting_cast(origin)
        if origin.copies or origin.assigned or origin.aliases:
            edited = store_indirect_edits(origin, full)
        full.versions = versions
        edited |= full.take_edits()
        if origin in self._checksums and not edited:
            with Unobserved():
                differs = self._checksums[origin] != checksum(full.flat)
                schedule = self.unit.runtime.schedule
                if self._is_early or binding.writes_unseen:
                    if differs:
                        edited, binding.writes_unseen = set(binding.indices), True
                elif schedule.writes == self._writes and binding.bucket.edited is None:
                    # Otherwise the parameter itself, or a unit that is tied to it, may have been written to.
                    schedule.checks.forbid(differs, lost_writes(binding.bucket.names[0]))
        return edited


def fix_places(unit: Unit) -> None:
    """The running forward has shown that `unit`'s model has collectives of its own.

    The units that have already ended come after those collectives in backward, and so can stay as they are.
    """
    running = cast(list[Forward], unit.runtime.active)
    for forward in running:
        if not forward.unit.handle.is_fixed:
            forward.fix_places()
    for each in {*unit.root().tree(), *(forward.unit for forward in running)}:
        each.handle.is_fixed = True
        for binding in each.bindings:
            binding.reused.clear()
    unit.runtime.comm.communicators.expect_others()


def _weights(
    binding: WeightBinding,
    origin: WeightOrigin,
    full: Unsharded,
    record: bool,
    autocast: bool,
    earlier: dict[int, Tensor] | None,
) -> Sequence[Tensor]:
    """Reuses the last forward's weights if they were made for `full`, with parameters in the same state."""
    indices, params = binding.indices, binding.params
    if not record or earlier or origin.handle.is_fixed or origin.bucket.reordered:
        return expose(origin, full, indices, params, record=record, autocast=autocast, earlier=earlier)
    state = [autocast, *map(_requires_grad, params), *map(bool, map(gradient_hooks, params))]
    known = binding.reused.get(full)
    if known and known[0] == state:
        return known[1]
    weights = ReusedTensors(expose(origin, full, indices, params, record=True, autocast=autocast))
    binding.reused[full] = state, weights
    full.reused = [*(ref for ref in full.reused if ref()), weakref.ref(weights)]
    return weights
