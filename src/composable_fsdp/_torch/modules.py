"""Modules, their hooks and those of optimizers, and the compiler."""

import copy
import functools
from collections.abc import Callable, Iterable
from operator import attrgetter
from typing import Any, TypeVar, cast

import torch
from torch import nn

from .frames import called_modules

F = TypeVar("F", bound=Callable[..., Any])
BatchNorm = nn.modules.batchnorm._NormBase
_C: Any = torch._C
_torch: Any = torch


def copy_forward_hooks(original: nn.Module, duplicate: nn.Module, memo: dict[int, Any]) -> None:
    """Let hooks be registered on a deep copy that is still being made."""
    tables = {key: value for key, value in vars(original).items() if key.startswith("_forward_")}
    vars(duplicate).update(copy.deepcopy(tables, memo))


submodules_of: Callable[[nn.Module], dict[str, Any]] = attrgetter("_modules")
parameters_of: Callable[[nn.Module], dict[str, Any]] = attrgetter("_parameters")
buffers_of: Callable[[nn.Module], dict[str, Any]] = attrgetter("_buffers")


def set_parameters_of(module: nn.Module, table: dict[str, Any]) -> None:
    vars(module)["_parameters"] = table


WRAPPER_NAMES = frozenset({"_orig_mod", "_checkpoint_wrapped_module"})
"""The attributes under which `torch.compile` and torch's checkpoint wrapper hold a module."""
STATE_DICT_METADATA = "_metadata"
LISTS_TENSORS = "_init_group"
"""The method by which each of torch's optimizers lists a group's tensors for its kernels."""


def persistent_buffers_of(module: nn.Module) -> dict[str, torch.Tensor]:
    transient = module._non_persistent_buffers_set
    return {
        key: each for key, each in buffers_of(module).items() if each is not None and key not in transient
    }


def forget_cached_weights(rnn: nn.RNNBase) -> None:
    rnn._flat_weights = [getattr(rnn, name, None) for name in rnn._flat_weights_names]


def _leave_unflattened() -> None:
    pass


def never_flatten(rnn: nn.RNNBase) -> None:
    """With cuDNN, `flatten_parameters` moves the weights into a buffer of its own, behind our back.

    The module calls it whenever its weights change, as they do in each forward. cuDNN makes a copy instead.
    """
    vars(rnn)["flatten_parameters"] = _leave_unflattened


def any_compiled(modules: Iterable[nn.Module | None]) -> bool:
    """Whether `torch.compile` was applied to one of `modules`, or to one whose call is running."""
    return any(_is_compiled(module) for module in (*modules, *called_modules()) if module is not None)


def _is_compiled(module: nn.Module) -> bool:
    in_place = module._compiled_call_impl or hasattr(module.forward, "_torchdynamo_orig_callable")
    return bool(in_place) or "_orig_mod" in submodules_of(module)


def mark_managed(module: nn.Module) -> None:
    """Hugging Face's `generate` reads this to keep all ranks decoding until the last is done.

    No other module gets the mark, because the speech encoders turn LayerDrop off when they see it.
    """
    if hasattr(type(module), "generate"):
        vars(module).update(_is_fsdp_managed_module=True, _fsdp_use_orig_params=True)


def hook_around_forward(module: nn.Module, before: Callable[..., Any], after: Callable[..., Any]) -> None:
    """Register a first pre-hook with keywords, and a hook that is always called.

    The compiler guards on hooks' keys. torch's own are all different, so each block would be compiled anew.
    """
    module._forward_pre_hooks_with_kwargs[HOOK_KEY] = module._forward_hooks_always_called[HOOK_KEY] = True
    pre_hooks, post_hooks = hook_tables_of(module)
    pre_hooks[HOOK_KEY], post_hooks[HOOK_KEY] = before, after
    pre_hooks.move_to_end(HOOK_KEY, last=False)


HOOK_KEY = -1
hook_tables_of: Callable[[nn.Module], tuple[Any, Any]] = attrgetter("_forward_pre_hooks", "_forward_hooks")


step_hooks_of: Callable[[torch.optim.Optimizer], tuple[dict[int, Any], dict[int, Any]]] = attrgetter(
    "_optimizer_step_pre_hooks", "_optimizer_step_post_hooks"
)


def never_compiled(fn: F) -> F:
    """`torch.compiler.disable`, without importing the compiler before it is needed."""
    return cast(F, _torch._disable_dynamo(fn))


def untraced(fn: F) -> F:
    """For what torch calls back while a compiled function runs. Unlike `never_compiled` it costs nothing."""
    return _skipped(fn, _frames._FrameAction.SKIP)


def breaks_graph(fn: F) -> F:
    """`never_compiled` at no cost to a call. It marks `fn`'s own code, so `fn` must not be a wrapper."""
    vars(fn)["_torchdynamo_disable"] = True
    return untraced(fn)


def not_compiled_itself(fn: F) -> F:
    """As `untraced`, but `compiler_callback` still tells whether the caller is being compiled."""
    return _skipped(fn, _frames._FrameAction.DEFAULT)


def _skipped(fn: F, for_its_calls: object) -> F:
    strategy = _frames._FrameExecStrategy(_frames._FrameAction.SKIP, for_its_calls)
    _frames.set_code_exec_strategy(fn.__code__, strategy)
    return fn


_frames = _C._dynamo.eval_frame
compiler_callback: Callable[[], object] = _frames.get_eval_frame_callback
"""Gives None outside a compiled function."""
profiling: Callable[[], bool] = functools.partial(getattr, torch.autograd.profiler, "_is_profiler_enabled")
