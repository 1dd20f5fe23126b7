"""A unit's forward: the hooks that torch calls around it, and what happens in them, in order."""

import contextlib
import functools
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, cast

import torch
from torch import Tensor, nn

from ..._errors import ShardingError
from ..._options import ShardingStrategy
from ..._torch.autograd import (
    WrappingRecomputations,
    in_autocast,
    in_backward,
    in_functorch,
    next_priority,
    outside_functorch,
    pop_saved_tensor_hooks,
    set_priority,
)
from ..._torch.frames import as_module_call, running_calls
from ..._torch.modules import (
    HOOK_KEY,
    any_compiled,
    breaks_graph,
    copy_forward_hooks,
    forget_cached_weights,
    hook_around_forward,
    hook_tables_of,
    parameters_of,
    profiling,
    submodules_of,
)
from ..._torch.tensors import native_grad_fn
from ..._transport.storage import Unsharded
from ..._transport.streams import DeviceStreams
from ..buckets.adapter import ASSEMBLED
from ..buckets.bucket import Bucket
from ..schedule.checks import FIRST_FORWARDS, PERIOD
from ..schedule.schedule import OUT_OF_MEMORY
from ..schedule.spans import traced
from ..step.audits import CastAudit, LateAudit, WatchingStreams, WriteAudit, lost_edit
from ..step.casting import PRODUCTS, CastBuffers, cast_floats, cast_leading, move
from ..step.fixed_order import reaching
from ..step.saved import push_hooks
from ..step.weights import GatheredWeights, Weights, inputs_of_running_node
from .copies import unit_for_copy
from .lookup import HOOKS
from .peers import compare_copies
from .recomputation import with_weights
from .unit import Unit


class UnitHooks:
    """The forward hooks of one module of a unit. They keep the unit alive.

    The unit's own module has hooks, and so does each submodule with some of its parameters. These inner
    hooks do nothing while the unit is open. They open it when a method other than `forward`, or a
    recomputation, calls the submodule directly.
    """

    def __init__(self, unit: Unit, module: nn.Module) -> None:
        self.unit, self.module = unit, weakref.ref(module)
        self.forward: Forward | None = None
        """Set while the unit is open by a call of this module."""
        self._recursion, self._hooked = 0, False
        # A recomputation has no outer unit to go by, so it treats the inputs as the last forward did.
        self.moves_inputs, self.casts_inputs = True, False

    def install(self, *, hooks: bool) -> None:
        module = self.module()
        assert module is not None
        vars(module)[HOOKS] = self
        if hooks:
            self._hooked = True
            outer = module is self.unit.module()
            before, after = (self._enter, self._leave) if outer else (self._enter_inner, self._leave_inner)
            hook_around_forward(module, before, after)

    # What torch calls. `torch.compile` traces the inner hooks, so they compare no objects by identity:
    # a guard on one would hold for one block only.

    def _enter_inner(self, module: nn.Module, args: Any, kwargs: Any = None) -> Any:
        if kwargs is None:  # See `_enter`.
            return None
        if not self.unit.is_open or self.forward is not None:
            return self._enter(module, args, kwargs)
        foreign, dtype = self.unit.foreign_dtypes, self.unit.dtype
        if foreign and dtype and next(module.parameters(recurse=False), None) is not None:
            return cast_leading(args, foreign, dtype), kwargs
        return None

    def _leave_inner(self, module: nn.Module, args: Any, output: Any) -> Any:
        if self.forward is not None:
            return self._leave(module, args, output)
        return None

    @breaks_graph
    def _enter(self, module: nn.Module, args: Any, kwargs: Any = None) -> Any:
        if kwargs is None:  # Code that swaps layers, as `prepare_qat` does, has given our hook to a new one.
            return None
        if self.forward and running_calls(module) > 1:
            self._recursion += 1
            return None
        if self.forward:
            self.forward.unwind()
        if self.unit.is_open or self.unit.summoned:
            return None
        self._recursion = 0
        return Forward(self).begin(args, kwargs)

    @breaks_graph
    def _leave(self, module: nn.Module, args: Any, output: Any) -> Any:
        if self.forward is None:
            return None
        if self._recursion:
            self._recursion -= 1
            return None
        return self.forward.end(output)

    def call(self, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Run another method of the module as its forward is run."""

        def run(module: nn.Module) -> Any:
            (given, named), output = self._enter(module, args, kwargs) or (args, kwargs), None
            try:
                output = method(*given, **named)
            finally:
                changed = self._leave(module, given, output)
            return output if changed is None else changed

        return as_module_call(cast(nn.Module, self.module()), run)

    @contextlib.contextmanager
    def reopened(self, inputs: Any = None) -> Iterator[None]:
        """Have the weights in place for a recomputation, which calls `forward` past the module's hooks."""
        if self.unit.is_open or self.unit.summoned or not in_backward():
            yield
            return
        try:
            Forward(self).open(inputs)
            yield
        finally:
            if self.forward:  # a recursive call of the module has closed it already
                self.forward.unwind()

    # Copies

    def __deepcopy__(self, memo: dict[int, Any]) -> "UnitHooks":
        original = self.module()
        assert original is not None
        unit, partial = unit_for_copy(self.unit, original, memo)
        duplicate = UnitHooks(unit, memo[id(original)])
        duplicate._hooked = self._hooked
        if partial and not self._hooked:
            copy_forward_hooks(original, memo[id(original)], memo)
            duplicate.install(hooks=True)
        return duplicate

    def __reduce__(self) -> Any:
        raise ShardingError(
            f"{self.unit.name} is sharded or replicated, so the module itself can't be pickled. "
            "Save it with save_checkpoint, or save full_state_dict(model)."
        )


class Forward:
    """One running forward of a unit: `begin`, the module's own code, and `end`.

    From `open` until `unwind` it is in `runtime.active`, and owns the weights that the modules hold in place
    of their parameters. If an interrupt skips the forward hook, the runtime unwinds it at its next use.
    """

    def __init__(self, hooks: UnitHooks) -> None:
        self.hooks, self.unit, runtime = hooks, hooks.unit, hooks.unit.runtime
        if runtime.residents.swapped_in:  # by the program itself, through FSDP2's `unshard`
            runtime.residents.swap_back([self.unit.handle])
        self.recorded = torch.is_grad_enabled()
        self._mismatches = runtime.schedule.mismatches
        self._handled = id(sys.exc_info()[1])
        """Identifies the error, if any, in whose handler this forward was called."""
        self._swapped: list[Weights] = []
        self._gathered: list[GatheredWeights] = []
        self._audits: dict[Weights, WriteAudit | LateAudit | CastAudit] = {}
        self._idle_hooks: list[tuple[Any, ...]] = []
        self._borrowed: list[Forward] = []
        self._buffers: CastBuffers | None = None
        self._contexts: list[contextlib.AbstractContextManager[Any]] = []
        self._is_audited = self._has_pushed = False
        self._priority = 0

    # Before the module's own code

    def begin(self, args: Any, kwargs: Any) -> tuple[Any, Any]:
        """Open the unit for a call of the module, and return the inputs that the module is to get."""
        unit, hooks, runtime = self.unit, self.hooks, self.unit.runtime
        outer = cast(Forward, runtime.active[-1]).unit if runtime.active else None
        is_in_backward = in_backward()
        is_recomputed = is_in_backward and outer is None
        is_outermost = outer is None and not is_in_backward
        if is_outermost:
            self._look_for_changes()
        borrowed = unit.handle.borrowed
        if unit.needs_setup or (borrowed and any(bucket.retired for bucket in borrowed)):
            unit.root().prepare()
        if unit.checks and not is_recomputed:
            unit.run_checks()
        if not is_in_backward:
            local_writes = runtime.executor.local_writes
            for bucket in unit.handle.buckets:
                if bucket.number in local_writes.seals:
                    runtime.take_local_write(unit.handle, bucket)
                local_writes.called.add(bucket.number)
        if is_outermost:
            self._begin_outermost(args, kwargs)
        if (budget := runtime.executor.cache.budget) and not is_in_backward:
            budget.unit_starts(unit.name)
        if not is_recomputed:
            precision = unit.settings.precision
            changes = precision.param_dtype != (outer.settings.precision.param_dtype if outer else None)
            hooks.casts_inputs = changes or bool(precision.cast_forward_inputs and precision.param_dtype)
            hooks.moves_inputs = is_outermost
        device = unit.settings.device if hooks.moves_inputs else None
        if device and device.type != "cpu" and not _all_fit(args, kwargs, device=device):
            args, kwargs = move((args, kwargs), device)
        self.open((args, kwargs))
        return self._cast_inputs(args, kwargs)

    def _look_for_changes(self) -> None:
        """Before an outermost forward: find the changes to the model that called none of our hooks."""
        unit, subtree = self.unit, self.unit.subtree
        unit.runtime.recover(alone=not subtree.gathers)
        if count_entries(subtree.modules) != subtree.entries:  # as after `ModuleList.insert`
            unit.request_setup()
        for ref in subtree.plain_units:
            if plain := ref():
                plain.check_plain_parameters()
                plain.note_written_replicas()

    def _begin_outermost(self, args: Any, kwargs: Any) -> None:
        unit, runtime = self.unit, self.unit.runtime
        if budget := runtime.executor.cache.budget:
            budget.forward_starts(unit.name, (args, kwargs), recorded=self.recorded)
        runtime.residents.reads.follows_forward = True
        if unit.has_peers:
            compare_copies(unit.root())
            runtime.peer_draws.forward_starts(unit.settings.data_ranks)
        if not (runtime.comm.simulated or runtime.comm.lockstep):
            devices = runtime.executor.devices
            runtime.own_collectives.forward_starts(devices[0].device.type if devices else "cpu")

    def open(self, inputs: Any) -> None:
        unit, settings, runtime = self.unit, self.unit.settings, self.unit.runtime
        unit.is_open, self.hooks.forward = True, self
        runtime.active.append(self)
        if runtime.executor.tracers or profiling():
            self.enter(traced(runtime.executor.tracers, "forward", [unit.handle]))
        if not unit.foreign_dtypes and self.hooks.module() is unit.module():
            # The inner hooks have nothing to do now, and a module with no hooks is called faster.
            for ref in unit.inner_modules:
                if (module := ref()) is not None and HOOK_KEY in (tables := hook_tables_of(module))[0]:
                    self._idle_hooks.append((*tables, tables[0].pop(HOOK_KEY), tables[1].pop(HOOK_KEY)))
        if unit.barriers and inputs is not None:
            with unit.barriers.gathering_after(inputs):
                must_not_be_held = self.swap_in()
        else:
            must_not_be_held = self.swap_in()
        if (must_not_be_held or unit.large_layers) and self.recorded:
            self._has_pushed = push_hooks(unit.weights_dtype)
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
        if unit.streams and (self._is_audited or runtime.residents.has_side_streams):
            self._watch_streams(unit.streams)
        if runtime.observer:
            runtime.observer.observe_forward(self)

    def swap_in(self) -> bool:
        """Give the modules their weights. Returns whether autograd must be kept from holding them."""
        forwards = self.unit.handle.forwards
        forwards[self.recorded] += 1
        is_early = forwards[self.recorded] <= FIRST_FORWARDS
        self._is_audited = is_early or (forwards[False] + forwards[True]) % PERIOD == 0
        sharded = []
        for weights in self.unit.weights:
            if isinstance(weights, GatheredWeights):
                sharded.append(weights)
            else:
                weights.swap_in_casts(self.unit.runtime.backward)
                self._swapped.append(weights)
                if self._is_audited:
                    self._start_audit(weights, is_early=is_early)
        if not sharded:
            return False
        if self.recorded and not in_functorch():
            return self._swap_in_gathered(sharded, is_early=is_early)
        # Code under `no_grad` may turn gradients on again, and then expects the weights to have them.
        with (
            outside_functorch() if in_functorch() else contextlib.nullcontext(),
            torch.set_grad_enabled(not torch.is_inference_mode_enabled()),
        ):
            return self._swap_in_gathered(sharded, is_early=is_early)

    def _swap_in_gathered(self, sharded: list[GatheredWeights], *, is_early: bool) -> bool:
        unit, handle = self.unit, self.unit.handle
        purpose = "backward" if in_backward() else "forward" if self.recorded else "evaluation"
        unsharded = handle.unshard(purpose)
        handle.users += 1
        self._gathered = sharded
        if purpose == "forward" and handle.strategy is ShardingStrategy.SHARD_GRAD_OP:
            handle.awaits_backward = True
        earlier = inputs_of_running_node() if purpose == "backward" and self.recorded else {}
        must_not_be_held = autocast = self.recorded and in_autocast()
        for weights in sharded:
            full = unsharded[weights.position]
            if weights.bucket.is_kept:
                self._take_assignments(weights.bucket, full)
            weights.swap_in(full, unit.reused, autocast=autocast, earlier=earlier)
            self._swapped.append(weights)
            must_not_be_held |= weights.reshards
            if self._is_audited or weights.writes_unseen:
                self._start_audit(weights, is_early=is_early)
        return must_not_be_held

    def _start_audit(self, weights: Weights, *, is_early: bool) -> None:
        """Plain parameters with no cast need none, since a write goes straight to them."""
        runtime = self.unit.runtime
        if not runtime.comm.has_values:
            return
        if weights.casts:
            self._audits[weights] = CastAudit(weights, runtime.schedule.checks)
        elif isinstance(weights, GatheredWeights) and weights.full:
            self._audits[weights] = WriteAudit(weights, weights.full, is_early=is_early)

    def _take_assignments(self, bucket: Bucket, full: Unsharded) -> None:
        """A running unit that is tied to this one may have assigned to the weight's `.data`."""
        for outer in cast(list[Forward], self.unit.runtime.active):
            for weights in outer._gathered:
                if weights.bucket is bucket and not weights.assigned.lasting_cast():
                    weights.assigned.store(full)

    def _keep_for_next_evaluation(self) -> None:
        """FSDP2's `reshard_after_forward=False`. A write must end it, so no shard may be aliased."""
        handle = self.unit.handle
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
            weights = [
                vars(weight).get(ASSEMBLED, weight) for each in self._swapped for weight in each.swapped
            ]
            if tensors := [*weights, *(self._buffers.casts() if self._buffers else ())]:
                self.enter(WatchingStreams(residents, streams, tensors))

    def _cast_inputs(self, args: Any, kwargs: Any) -> tuple[Any, Any]:
        unit, precision, dtype = self.unit, self.unit.settings.precision, self.unit.dtype
        if precision.cast_forward_inputs is False or dtype is None:
            return args, kwargs
        if self.hooks.casts_inputs:
            if not _all_fit(args, kwargs, dtype=dtype):
                args, kwargs = cast_floats((args, kwargs), dtype)
            return args, kwargs
        caller = unit.parent() if unit.parent and self.hooks.module() is unit.module() else unit
        if caller and caller.foreign_dtypes:
            args = cast_leading(args, caller.foreign_dtypes, dtype)
        if precision.param_dtype and isinstance(self.hooks.module(), PRODUCTS) and not in_autocast():
            if _all_fit(args[:1], {}, dtype=dtype):
                return args, kwargs
            # Outside its unit a weight has its stored dtype, which `x.to(layer.weight.dtype)` hands in.
            args = cast_leading(args, [weights.bucket.spec.dtype for weights in unit.weights], dtype)
        return args, kwargs

    # While it runs

    def borrow(self, forward: "Forward") -> None:
        """Have a child unit's weights in place until this forward ends. See `lending.py`."""
        forward.unit.is_open = True
        self._borrowed.append(forward)
        forward.swap_in()

    def routes(self) -> set[int]:
        return {unit.handle.number for unit in self.unit.tree()}

    def was_interrupted(self) -> bool:
        return not running_calls(self.hooks.module())

    # After it

    def end(self, output: Any) -> Any:
        """Close the unit. Returns what the module is to return, or None to leave that as it is."""
        unit, runtime, recorded = self.unit, self.unit.runtime, self.recorded
        own, handle = runtime.own_collectives, unit.handle
        # After another model's collectives, this one's backward comes between them and the sync point.
        if own.backends and not handle.is_fixed and ((own.ran_since_sync and recorded) or own.have_run()):
            self._fix_order()
        if handle.is_fixed and recorded and not in_functorch():
            output = reaching(output, self._gathered)
        lost_cast = self.unwind()
        if (local_writes := runtime.executor.local_writes).seals and not in_backward():
            local_writes.after_forward(handle.buckets)
        if own.backends and not (runtime.active or in_backward()):
            own.forward_ends(unit, recorded=recorded)
        if runtime.schedule.mismatches != self._mismatches or runtime.comm.watchdog.failure:
            return None  # The other ranks have left, and nothing more may be asked of them.
        if output is None and not runtime.active and (recorded or unit.subtree.gathers):
            # torch also calls the hook as it passes an error on. One that was being handled before the
            # forward began, as in a retry inside `except`, is not this forward's.
            error = sys.exc_info()[1]
            if isinstance(error, torch.OutOfMemoryError) and id(error) != self._handled:
                runtime.schedule.leave(OUT_OF_MEMORY)
        if output is None and runtime.schedule.left:
            return None
        if lost_cast:
            raise ShardingError(
                f"{lost_cast} is sharded, so it can't be cast while its unit's forward runs. Cast the module "
                "before the forward, or use a cast copy of the weight, as in self.weight.double()."
            )
        if not in_backward():
            self._prepare_backward(output)
        dtype = unit.settings.precision.output_dtype
        casts = dtype and self.hooks.module() is unit.module() and not unit.is_large_layer
        return cast_floats(output, dtype) if dtype and casts else output

    def _fix_order(self) -> None:
        """This forward has shown that its model has collectives of its own. See Note [Fixed order].

        The units that have ended come after those collectives in backward, and so can stay as they are. The
        weights of those that are running get the place in autograd's order that they would have had.
        """
        running = cast(list[Forward], self.unit.runtime.active)
        for forward in running:
            if not forward.unit.handle.is_fixed:
                gathered = [weight for weights in forward._gathered for weight in weights.gathered]
                for node in filter(None, map(native_grad_fn.__get__, gathered)):
                    set_priority(node, max(forward._priority, 0))
        for unit in {*self.unit.root().tree(), *(forward.unit for forward in running)}:
            unit.handle.is_fixed = True
            unit.reused.clear()
        self.unit.runtime.comm.communicators.expect_others()

    def unwind(self) -> str | None:
        """Undo `open`, also for the units inside that an interrupt has left open. Returns as `swap_back`."""
        active = self.unit.runtime.active
        while active[-1] is not self:
            active[-1].unwind()
        active.pop()
        self.hooks.forward = None
        self._leave_contexts()
        for pre_hooks, post_hooks, before, after in self._idle_hooks:
            pre_hooks[HOOK_KEY], post_hooks[HOOK_KEY] = before, after
            pre_hooks.move_to_end(HOOK_KEY, last=False)
        if self._buffers:
            self._buffers.restore()
        if self._has_pushed:
            pop_saved_tensor_hooks()
        for forward in self._borrowed:
            forward._leave_contexts()
            forward.swap_back()
        lost_cast = self.swap_back()
        for ref in self.unit.recurrent:
            if rnn := ref():
                forget_cached_weights(rnn)
        return lost_cast

    def _leave_contexts(self) -> None:
        self.unit.is_open = False
        while self._contexts:
            self._contexts.pop().__exit__(None, None, None)

    def swap_back(self) -> str | None:
        """Give the modules their parameters again, and report the weights that were written to.

        Returns the name of any weight that the forward has cast, since its parameter keeps its dtype.
        """
        runtime, lost_cast = self.unit.runtime, None
        for weights in self._swapped:
            if isinstance(weights, GatheredWeights) and (full := weights.full):
                if weights.assigned and self.recorded:
                    lost_cast = lost_cast or weights.assigned.lasting_cast()
                if full.flat.is_cpu and not weights.writes_unseen and full.went_to_numpy():
                    weights.writes_unseen = True
                    self._audits.setdefault(weights, LateAudit(weights, full))
            if weights.casts and (name := weights.edited_cast()):
                runtime.schedule.checks.deferred_error = lost_edit(name)
            weights.swap_back()
            edited = weights.take_edits()
            if weights in self._audits:
                edited |= self._audits[weights].finish(edited)
            if edited:
                runtime.edits.note(weights.bucket, edited)
            if weights.bucket.edited or weights.bucket.stored_edits:
                self.unit.reused.clear()
        if self._gathered:
            self._gathered[0].handle.users -= 1
        self._swapped, self._gathered, self._audits = [], [], {}
        return lost_cast

    def _prepare_backward(self, output: Any) -> None:
        unit, runtime = self.unit, self.unit.runtime
        if unit.barriers:
            reshards = any(isinstance(each, GatheredWeights) and each.reshards for each in unit.weights)
            unit.barriers.guard_outputs(output, unit.handle, reshards=reshards)
        if runtime.schedule.defers_gathers and not unit.children:
            runtime.backward.gather_ahead_from(output)
        if runtime.active:
            return
        if unit.has_peers:
            runtime.peer_draws.forward_ends()
        runtime.state.note_forward()
        if unit.subtree.gathers:
            runtime.forward_is_done(recorded=self.recorded)
        if self.recorded and not runtime.comm.lockstep:
            runtime.backward.watch(output, functools.partial(_may_reduce, weakref.ref(unit)))
        if unit.handle.is_fixed and not unit.has_peers:
            runtime.backward.sync_after_loss(output)


def _may_reduce(ref: weakref.ref[Unit]) -> bool:
    """Whether a backward through a unit's tree may reduce a gradient on some rank."""
    if (unit := ref()) is None:
        return False
    params = (param for bucket in unit.handle.own for ref in bucket.params if (param := ref()) is not None)
    trains = unit.sync and any(param.requires_grad for param in params)
    return trains or any(map(_may_reduce, map(weakref.ref, unit.children)))


_CONSTANTS = {type(None), bool, int, float, str}


def _all_fit(
    args: Any, kwargs: Any, dtype: torch.dtype | None = None, device: torch.device | None = None
) -> bool:
    """Whether the inputs are flat, and need no cast or move. That spares most units the walk through them."""
    for value in (*args, *kwargs.values()):
        if not isinstance(value, Tensor):
            if type(value) not in _CONSTANTS:
                return False
        elif (device and value.device != device) or (
            dtype and value.dtype != dtype and value.is_floating_point()
        ):
            return False
    return True


def count_entries(modules: Iterable[weakref.ref[nn.Module]]) -> int:
    alive = [module for ref in modules if (module := ref()) is not None]
    return sum(map(len, map(submodules_of, alive))) + sum(map(len, map(parameters_of, alive)))
