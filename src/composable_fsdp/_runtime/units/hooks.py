"""The hooks through which a forward opens and closes a unit."""

import contextlib
import functools
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, cast

import torch
from torch import Tensor, nn

from ..._errors import ShardingError
from ..._torch.autograd import in_autocast, in_backward, in_functorch
from ..._torch.frames import as_module_call, running_calls
from ..._torch.modules import (
    breaks_graph,
    copy_forward_hooks,
    hook_around_forward,
    parameters_of,
    submodules_of,
)
from ..._xla.barriers import anchored, guard_outputs
from ..schedule.schedule import OUT_OF_MEMORY
from ..step.casting import PRODUCTS, cast_floats, cast_leading, move
from ..step.fixed_order import reaching
from .copies import unit_for_copy
from .forward import Forward, fix_places
from .lookup import HOOKS
from .peers import compare_copies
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
        self._handled = 0
        """Identifies the error, if any, in whose handler the last outermost forward was called."""
        # A recomputation has no outer unit to go by, so it treats the inputs as the last forward did.
        self._was_outermost, self._did_cast = True, False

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
        return self._open(args, kwargs)

    @breaks_graph
    def _leave(self, module: nn.Module, args: Any, output: Any) -> Any:
        if self.forward is None:
            return None
        if self._recursion:
            self._recursion -= 1
            return None
        return self._close(self.forward, output)

    # Opening

    def _open(self, args: Any, kwargs: Any) -> tuple[Any, Any]:
        unit, runtime = self.unit, self.unit.runtime
        running: list[Any] = runtime.active
        outer: Unit | None = running[-1].unit if running else None
        is_in_backward = in_backward()
        is_recomputed = is_in_backward and outer is None
        is_outermost = outer is None and not is_in_backward
        if runtime.residents.swapped_in:
            runtime.residents.swap_back([unit.handle])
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
            self._did_cast = changes or bool(precision.cast_forward_inputs and precision.param_dtype)
            self._was_outermost = is_outermost
        device = unit.settings.device if self._was_outermost else None
        if device and device.type != "cpu" and not _all_fit(args, kwargs, device=device):
            args, kwargs = move((args, kwargs), device)
        self._start((args, kwargs))
        return self._cast_inputs(args, kwargs)

    def _begin_outermost(self, args: Any, kwargs: Any) -> None:
        unit, runtime = self.unit, self.unit.runtime
        if budget := runtime.executor.cache.budget:
            budget.forward_starts(unit.name, (args, kwargs), recorded=torch.is_grad_enabled())
        self._handled = id(sys.exc_info()[1])
        runtime.residents.reads.follows_forward = True
        if unit.has_peers:
            compare_copies(unit.root())
            runtime.peer_draws.forward_starts(unit.settings.data_ranks)
        if not (runtime.comm.simulated or runtime.comm.lockstep):
            devices = runtime.executor.devices
            runtime.own_collectives.forward_starts(devices[0].device.type if devices else "cpu")

    def _look_for_changes(self) -> None:
        """Before an outermost forward: find the changes to the model that called none of our hooks."""
        unit, subtree = self.unit, self.unit.subtree
        unit.runtime.recover(alone=not subtree.gathers)
        if count_entries(subtree.modules) != subtree.entries:  # as after `ModuleList.insert`
            unit.request_setup()
        for ref in subtree.plain_units:
            if plain := ref():
                plain.check_plain_parameters()

    def _start(self, inputs: Any) -> None:
        forward, lazy = Forward(self.unit, self), self.unit.lazy
        if lazy and inputs is not None:
            with anchored(lazy, inputs):
                forward.open()
        else:
            forward.open()

    def _cast_inputs(self, args: Any, kwargs: Any) -> tuple[Any, Any]:
        unit, precision, dtype = self.unit, self.unit.settings.precision, self.unit.dtype
        if precision.cast_forward_inputs is False or dtype is None:
            return args, kwargs
        if self._did_cast:
            if not _all_fit(args, kwargs, dtype=dtype):
                args, kwargs = cast_floats((args, kwargs), dtype)
            return args, kwargs
        caller = unit.parent() if unit.parent and self.module() is unit.module() else unit
        if caller and caller.foreign_dtypes:
            args = cast_leading(args, caller.foreign_dtypes, dtype)
        if precision.param_dtype and isinstance(self.module(), PRODUCTS) and not in_autocast():
            if _all_fit(args[:1], {}, dtype=dtype):
                return args, kwargs
            # Outside its unit a weight has its stored dtype, which `x.to(layer.weight.dtype)` hands in.
            args = cast_leading(args, [binding.bucket.spec.dtype for binding in unit.bindings], dtype)
        return args, kwargs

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
            self._start(inputs)
            yield
        finally:
            if self.forward:  # a recursive call of the module has closed it already
                self.forward.unwind()

    # Closing

    def _close(self, forward: Forward, output: Any) -> Any:
        runtime = self.unit.runtime
        own, handle = runtime.own_collectives, self.unit.handle
        if own.backends and not handle.is_fixed:
            # After another model's collectives, this one's backward comes between them and the sync point.
            follows_collectives = own.ran_since_sync and forward.recorded
            if follows_collectives or own.have_run():
                fix_places(self.unit)
        if handle.is_fixed and forward.recorded and not in_functorch():
            output = reaching(output, forward.weights)
        forward.unwind()
        if (local_writes := runtime.executor.local_writes).seals and not in_backward():
            local_writes.after_forward(self.unit.handle.buckets)
        if own.backends and not (runtime.active or in_backward()):
            own.forward_ends(self.unit, recorded=forward.recorded)
        if runtime.schedule.mismatches != forward.mismatches or runtime.comm.watchdog.failure:
            return None  # The other ranks have left, and nothing more may be asked of them.
        if output is None and not runtime.active and (forward.recorded or self.unit.subtree.gathers):
            # torch also calls the hook as it passes an error on. One that was being handled before the
            # forward began, as in a retry inside `except`, is not this forward's.
            error = sys.exc_info()[1]
            if isinstance(error, torch.OutOfMemoryError) and id(error) != self._handled:
                runtime.schedule.leave(OUT_OF_MEMORY)
        if output is None and runtime.schedule.left:
            return None
        if name := forward.lost_cast:
            raise ShardingError(
                f"{name} is sharded, so it can't be cast while its unit's forward runs. Cast the module "
                "before the forward, or use a cast copy of the weight, as in self.weight.double()."
            )
        if not in_backward():
            self._prepare_backward(output, recorded=forward.recorded)
            if handle.is_fixed and not (self.unit.has_peers or runtime.active):
                runtime.backward.sync_after_loss(output)
        dtype = self.unit.settings.precision.output_dtype
        casts = dtype and self.module() is self.unit.module() and not self.unit.is_large_layer
        return cast_floats(output, dtype) if dtype and casts else output

    def _prepare_backward(self, output: Any, *, recorded: bool) -> None:
        unit, runtime = self.unit, self.unit.runtime
        if unit.lazy:
            reshards = any(binding.origin and binding.origin.reshards for binding in unit.bindings)
            guard_outputs(output, unit.handle, reshards=reshards)
        if runtime.schedule.defers_gathers and not unit.children:
            runtime.backward.gather_ahead_from(output)
        if runtime.active:
            return
        if unit.has_peers:
            runtime.peer_draws.forward_ends()
        runtime.state.note_forward()
        if unit.subtree.gathers:
            runtime.forward_is_done(recorded=recorded)
        if recorded and not runtime.comm.lockstep:
            runtime.backward.watch(output, functools.partial(_may_reduce, weakref.ref(unit)))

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
