"""Modules, their callers, and the compiler."""

import copy
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import attrgetter
from typing import Any, TypeVar, cast

import torch
from torch import nn

F = TypeVar("F", bound=Callable[..., Any])
BatchNorm = nn.modules.batchnorm._NormBase
_C: Any = torch._C
_torch: Any = torch


def _callers_of(method: str) -> Iterator[object]:
    """The modules that are running `nn.Module`'s `method` in this thread."""
    code, frame = getattr(nn.Module, method).__code__, sys._getframe().f_back
    while frame is not None:
        if frame.f_code is code:
            yield frame.f_locals["self"]
        frame = frame.f_back


def grad_scaler_would_refuse_float16() -> bool:
    """Whether the caller was called by `GradScaler`, on its way to unscale gradients in place."""
    frame = sys._getframe(2)
    return frame.f_code.co_name == "_unscale_grads_" and not frame.f_locals.get("allow_fp16")


def optimizer_steps_running() -> int:
    """More than one if a `step` has called that of its base class, or of an optimizer that it wraps."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return sum(
        frame.f_code.co_name == "wrapper" and frame.f_globals.get("__name__") == "torch.optim.optimizer"
        for frame in frames
    )


def dcp_wants_wholes() -> bool:
    """Whether torch's `get_state_dict` is running with `full_state_dict=True`, and so on all ranks.

    It gathers only DTensors, and would pass off one rank's part of any other type as the whole.
    """
    frame = sys._getframe().f_back
    while frame is not None and frame.f_globals.get("__name__") != "torch.distributed.checkpoint.state_dict":
        frame = frame.f_back
    return frame is not None and bool(getattr(frame.f_locals.get("info"), "full_state_dict", False))


def in_module_cast() -> bool:
    """Whether `module.to`, `module.half` or the like is running."""
    return any(True for _ in _callers_of("_apply"))


def running_calls(module: nn.Module | None) -> int:
    return sum(caller is module for caller in _callers_of("_call_impl"))


def copy_forward_hooks(original: nn.Module, twin: nn.Module, memo: dict[int, Any]) -> None:
    """Let hooks be registered on a deep copy that is still being made."""
    tables = {key: value for key, value in vars(original).items() if key.startswith("_forward_")}
    vars(twin).update(copy.deepcopy(tables, memo))


submodules_of: Callable[[nn.Module], dict[str, Any]] = attrgetter("_modules")
parameters_of: Callable[[nn.Module], dict[str, Any]] = attrgetter("_parameters")
buffers_of: Callable[[nn.Module], dict[str, Any]] = attrgetter("_buffers")

WRAPPER_NAMES = frozenset({"_orig_mod", "_checkpoint_wrapped_module"})
"""The attributes under which `torch.compile` and torch's checkpoint wrapper hold a module."""
STATE_DICT_METADATA = "_metadata"


def forget_cached_weights(rnn: nn.RNNBase) -> None:
    rnn._flat_weights = [getattr(rnn, name, None) for name in rnn._flat_weights_names]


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
    module._forward_pre_hooks_with_kwargs[_HOOK_KEY] = module._forward_hooks_always_called[_HOOK_KEY] = True
    put_hooks_back([(module._forward_pre_hooks, module._forward_hooks, before, after)])


_HOOK_KEY = -1


def take_hooks_out(modules: Iterable[nn.Module | None]) -> list[tuple[Any, ...]]:
    """Remove the hooks of `hook_around_forward` for a while. A module with no hooks is called faster."""
    taken = []
    for module in modules:
        if module is not None and _HOOK_KEY in (pre := module._forward_pre_hooks):
            post = module._forward_hooks
            taken.append((pre, post, pre.pop(_HOOK_KEY), post.pop(_HOOK_KEY)))
    return taken


def put_hooks_back(taken: Sequence[tuple[Any, ...]]) -> None:
    for pre, post, before, after in taken:
        pre[_HOOK_KEY], post[_HOOK_KEY] = before, after
        pre.move_to_end(_HOOK_KEY, last=False)


def never_compiled(fn: F) -> F:
    """`torch.compiler.disable`, without importing the compiler before it is needed."""
    return cast(F, _torch._disable_dynamo(fn))


def untraced(fn: F) -> F:
    """For what torch calls back while a compiled function runs. Unlike `never_compiled` it costs nothing."""
    frames = _C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(fn.__code__, frames._FrameExecStrategy(skip, skip))
    return fn


def profiling() -> bool:
    return bool(_torch.autograd.profiler._is_profiler_enabled)
