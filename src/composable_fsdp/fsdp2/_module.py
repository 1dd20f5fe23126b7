"""`FSDPModule`: torch's methods, on our units."""

import dataclasses
import functools
import math
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.distributed import fsdp
from typing_extensions import deprecated

from .._errors import ShardingError
from .._facade import loading
from .._options import ShardingStrategy
from .._runtime.buckets.bucket import store_gradient
from .._runtime.units.forward import Forward
from .._runtime.units.lookup import HOOKS, unit_at
from .._runtime.units.unit import Unit
from .._torch.autograd import in_backward
from .._torch.fsdp import show_state
from ._loading import convert, watch_loads
from ._state import ArgumentError, CallState, state_of

GradientReductionHandle: Any = getattr(fsdp, "GradientReductionHandle", fsdp.UnshardHandle)
"""torch's class, or `UnshardHandle` in an older torch. Either has a `wait` that does nothing."""


def strategy_for(reshard_after_forward: bool) -> ShardingStrategy:
    return ShardingStrategy.FULL_SHARD if reshard_after_forward else ShardingStrategy.SHARD_GRAD_OP


class FSDPModule(fsdp.FSDPModule):
    """Mixed into the class of each module that `fully_shard` is given. torch documents the methods.

    It derives from torch's only so that other libraries know it. None of torch's methods runs.
    """

    _unsharded_class: type[nn.Module]

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return object.__new__(cls)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """A slice of a container is built by its class, and is not sharded. A copy does not come here."""
        self.__class__ = self._unsharded_class  # type: ignore[assignment]
        type(self).__init__(self, *args, **kwargs)

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        """A deep copy joins torch's registry too."""
        module = cast(nn.Module, self)
        self._unsharded_class.__setstate__(module, attributes)
        if state := state_of(module):
            show_state(module, state)

    # Weights

    def unshard(self, async_op: bool = False) -> fsdp.UnshardHandle | None:
        """Gathers the weights.

        They stay plain tensors until `reshard`, this module's forward, the end of a backward, or a step.
        """
        for unit in _units(self):
            runtime = unit.runtime
            if unit.is_open or unit.summoned or unit.handle in runtime.residents.swapped_in:
                continue
            runtime.recover()
            if unit.needs_setup:
                unit.root().prepare()
            # The root's checks cover all units, and a set-up for a later one would reshard this one.
            # A program may unshard in order to load, so the check of what is loaded waits.
            for checked in (unit.root(), unit):
                if checked.checks:
                    checked.run_checks(apart_from=loading.finish)
            forward = Forward(vars(unit.module())[HOOKS])
            runtime.residents.swapped_in[unit.handle] = forward.swap_back
            forward.swap_in()
        return fsdp.UnshardHandle() if async_op else None

    def reshard(self) -> None:
        for unit in _units(self):
            unit.runtime.residents.swap_back([unit.handle])
            unit.runtime.residents.release(unit.handle)

    def set_reshard_after_forward(self, reshard_after_forward: bool, recurse: bool = True) -> None:
        if not isinstance(reshard_after_forward, bool):
            raise ArgumentError(f"reshard_after_forward must be a bool, not {reshard_after_forward!r}.")
        strategy = strategy_for(reshard_after_forward)
        for unit in _units(self, recurse):
            if unit.settings.strategy is not strategy or unit.settings.share_size:
                unit.settings = dataclasses.replace(unit.settings, strategy=strategy, share_size=None)
                unit.handle.strategy, unit.handle.held = strategy, False
                unit.request_setup()

    def set_reshard_after_backward(self, reshard_after_backward: bool, *, recurse: bool = True) -> None:
        """Weights that stay unsharded are still resharded by an optimizer's step, which changes them."""
        for state in _states(self, recurse):
            state.reshards_after_backward = bool(reshard_after_backward)
        for unit in _units(self, recurse):
            unit.handle.held = not reshard_after_backward

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
        module = cast(nn.Module, self)
        self.reshard()
        return convert(module, lambda each: self._unsharded_class._apply(module, each, *args, **kwargs), fn)

    # Gradients

    def set_requires_gradient_sync(self, requires_gradient_sync: bool, *, recurse: bool = True) -> None:
        for unit in _units(self, recurse):
            unit.set_sync(bool(requires_gradient_sync))

    def finalize_backward(self, *, async_op: bool = False) -> Any:
        """Collective. Reduces what earlier backwards have held, in the units that now sync gradients."""
        root = _root_unit(self, "finalize_backward")
        if in_backward():
            raise ShardingError(
                "finalize_backward can't be called while a backward runs. Call it afterwards."
            )
        _state(self).reduce_held()
        for unit in root.tree():
            if not unit.handle.held:
                unit.runtime.residents.swap_back([unit.handle])
                unit.runtime.residents.release(unit.handle)
        return GradientReductionHandle() if async_op else None

    def set_gradient_divide_factor(self, factor: float) -> None:
        if not 0 < (factor := float(factor)) < math.inf:
            raise ArgumentError(f"The gradient divide factor must be a positive number, not {factor}.")
        state = _state(self)
        state.divide_factor = factor
        state.edit_gradients()
        for unit in state._units:
            unit.runtime.note_change("the gradient divide factor", hash(factor))

    @deprecated("Use set_gradient_divide_factor.")
    def set_reduce_scatter_divide_factor(self, factor: float) -> None:
        self.set_gradient_divide_factor(factor)

    def set_reduce_scatter_unused_params(
        self, reduce_scatter_unused_params: bool, *, recurse: bool = True
    ) -> None:
        """Ranks may always use different parameters. With this, one that no rank has used gets zeros."""
        for state in _states(self, recurse):
            state.zeros_for_unused = bool(reduce_scatter_unused_params)
            state.edit_gradients()
            state._runtime.note_change("the setting for unused parameters", state.zeros_for_unused + 1)

    def set_all_reduce_hook(self, hook: Callable[[Tensor], None], *, stream: Any = None) -> None:
        """The hook gets each bucket's reduced shard, on the stream that computes."""
        state = _state(self)
        if state._settings.offload and cast(torch.device, state._settings.device).type != "cpu":
            raise ShardingError("set_all_reduce_hook can't be used with CPUOffloadPolicy.")
        state.reduce_hook = hook
        state.edit_gradients()

    def set_post_optim_event(self, event: torch.Event | None) -> None:
        """Has the current stream, for which gathers wait, wait for `event`. A CPU's stream gives None."""
        if event is not None:
            event.wait()

    def reset_iter_state(self) -> None:
        for below in _root_unit(self, "reset_iter_state").tree():
            below.runtime.recover()
            below.runtime.residents.swap_back([below.handle])
            for bucket in below.handle.own:
                for _, param, held in bucket.held():
                    store_gradient(param, held.reduced)

    # These could change the result.

    def set_custom_all_gather(self, comm: Any) -> None:
        raise ShardingError("set_custom_all_gather is not supported: the engine sends its own messages.")

    def set_custom_reduce_scatter(self, comm: Any) -> None:
        raise ShardingError("set_custom_reduce_scatter is not supported: the engine sends its own messages.")

    def set_custom_all_reduce(self, comm: Any) -> None:
        if comm is not None:
            raise ShardingError("set_custom_all_reduce is not supported: the engine sends its own messages.")

    def set_reduce_scatter_input_fn(self, fn: Callable[..., Any] | None, /, *, recurse: bool = True) -> None:
        """torch's own faster function fills a message with the same values, so it is a hint."""
        experimental = sys.modules.get("torch.distributed.fsdp.experimental")
        if fn is not None and fn is not getattr(
            experimental, "reduce_scatter_input_fn_with_native_copy", None
        ):
            raise ShardingError(
                "set_reduce_scatter_input_fn is not supported: the engine fills its own messages."
            )

    def set_keep_unsharded_storage(self, keep: bool, *, recurse: bool = True) -> None:
        if keep:
            raise ShardingError(
                "set_keep_unsharded_storage is not supported: gathered weights have no fixed address, so a "
                "CUDA graph can't replay a step."
            )

    # These are hints. The schedule learns what they say, or has no use for it.

    def set_modules_to_forward_prefetch(self, modules: Iterable[Any]) -> None:
        _require_sharded(modules)

    def set_modules_to_backward_prefetch(self, modules: Iterable[Any]) -> None:
        _require_sharded(modules)

    def set_reduce_scatter_max_input_buffers(self, max_input_buffers: int, *, recurse: bool = True) -> None:
        if type(max_input_buffers) is not int or max_input_buffers < 1:
            raise ArgumentError(f"max_input_buffers must be a positive int, not {max_input_buffers!r}.")

    def set_is_last_backward(self, is_last_backward: bool) -> None:
        """Every backward that reduces finishes its reductions."""

    def set_manual_backward_finalization(self, enabled: bool) -> None:
        """Every backward that reduces finishes its reductions, and `finalize_backward` works either way."""
        _root_unit(self, "set_manual_backward_finalization")

    def set_unshard_in_current_stream(self, unshard_in_current_stream: bool, *, recurse: bool = True) -> None:
        """The transport chooses its streams."""

    def get_all_gather_copy_in_stream(self) -> Any:
        """The current stream, which waits for each gather that a forward or a backward has used so far."""
        device = cast(torch.device, _state(self)._settings.device)
        return torch.get_device_module(device).current_stream(device)

    def set_requires_all_reduce(self, requires_all_reduce: bool, *, recurse: bool = True) -> None:
        """Replicas are averaged in every backward that reduces, which adds up to the same."""

    def set_force_sum_reduction_for_comms(self, enable: bool) -> None:
        """The transport chooses how to average."""

    def set_separate_reduce_scatter_group(self, enable: bool = True, *, recurse: bool = True) -> None:
        """COMPOSABLE_FSDP_COMMUNICATORS chooses whether reductions have a communicator of their own."""

    def set_unshard_in_backward(self, unshard_in_backward: bool) -> None:
        """Backward gathers only the weights that it reads."""

    def set_allocate_memory_from_process_group_for_comm(self, enable: bool) -> None:
        """The transport has buffers of its own."""

    def set_symm_mem_for_comm(self, backend: str = "NCCL") -> None:
        """The transport has buffers of its own."""

    def _set_unshard_async_op(self, async_op: bool) -> None:
        """Gathers are always started ahead."""

    def _get_fsdp_state(self) -> Any:
        return _state(self)


def _refusal(name: str) -> Callable[..., None]:
    def refuse(*args: Any, **kwargs: Any) -> None:
        raise ShardingError(
            f"composable-fsdp does not know FSDPModule.{name} of torch {torch.__version__}. Leave out the "
            "call, or upgrade composable-fsdp."
        )

    return refuse


def _root_unit(module: Any, method: str) -> Unit:
    unit = cast(Unit, unit_at(module))
    if unit.root() is not unit:
        raise ShardingError(f"{method} is for the root module, and {unit.name} lies in one.")
    return unit


def _state(module: Any) -> CallState:
    return cast(CallState, state_of(module))


def _states(module: Any, recurse: bool) -> Iterable[CallState]:
    modules = module.modules() if recurse else [module]
    return dict.fromkeys(_state(each) for each in modules if isinstance(each, FSDPModule))


def _units(module: Any, recurse: bool = False) -> list[Unit]:
    return [unit for state in _states(module, recurse) for unit in state._units]


def _require_sharded(modules: Iterable[Any]) -> None:
    for module in modules:
        if not isinstance(module, FSDPModule):
            raise ArgumentError(f"This takes FSDPModules, and was given a {type(module).__name__}.")


@functools.cache
def _sharded_class(kind: type) -> type:
    """What a newer torch has added to its class would act on state that is not there, so it is refused."""
    unknown = [name for name in dir(fsdp.FSDPModule) if name not in vars(FSDPModule) and name[:2] != "__"]
    members: dict[str, Any] = {}
    for name in unknown:
        is_method = callable(getattr(fsdp.FSDPModule, name))
        members[name] = _refusal(name) if is_method else property(_refusal(name), _refusal(name))
    return type(f"FSDP{kind.__name__}", (FSDPModule, kind), {"_unsharded_class": kind, **members})


def adopt(module: nn.Module, state: CallState) -> None:
    module.__class__ = _sharded_class(cast(type, type(module)))
    watch_loads(module)
    show_state(module, state)


def register_fsdp_forward_method(module: nn.Module, method_name: str) -> None:
    """Have the weights gathered for a method other than `forward`. An unsharded module is left alone."""
    if not isinstance(module, FSDPModule):
        return
    if not hasattr(module, method_name):
        raise ArgumentError(f"{type(module).__name__} does not have a method {method_name}.")
    method = getattr(module, method_name)
    is_bound = getattr(method, "__self__", None) is module

    @functools.wraps(method.__func__ if is_bound else method)
    def call(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        inner = call.__wrapped__  # bound anew, since a deep copy has this function too
        return vars(self)[HOOKS].call(types.MethodType(inner, self) if is_bound else inner, args, kwargs)

    setattr(module, method_name, types.MethodType(call, module))


def share_comm_ctx(modules: Iterable[Any]) -> None:
    """All models on the same ranks share their streams already."""
    _require_sharded(modules)
