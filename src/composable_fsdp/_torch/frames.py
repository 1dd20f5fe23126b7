"""Asks the call stack what torch is doing, where it has no hook to say so.

A frame is known by the identity of its code or its module, never by a name. So if torch drops one of these
functions, the lookup raises, and does not just stop matching.
"""

import contextlib
import gc
import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from torch import nn
from torch.optim import Optimizer

from .._errors import ShardingError

_MODULE_CALL, _MODULE_APPLY = nn.Module._call_impl.__code__, nn.Module._apply.__code__
_OPTIMIZER_STEP = Optimizer.profile_hook_step(print).__code__
_walking = threading.RLock()


@contextlib.contextmanager
def frame_of(thread: int) -> Iterator[FrameType | None]:
    """Another thread's innermost frame, which is safe to walk within this block.

    Python 3.11 can collect garbage while it makes an object for a frame. Freeing a tensor then lets the other
    thread return from that frame, and the process crashes or deadlocks (CPython issue 106883).
    """
    with _walking:
        collecting = gc.isenabled()
        gc.disable()
        try:
            yield sys._current_frames().get(thread)
        finally:
            if collecting:
                gc.enable()


class RunningCall:
    """A call that is running now. Its frame is not kept, since that would keep its arguments alive."""

    __slots__ = ("_code", "_identity", "_thread")

    def __init__(self, frame: FrameType) -> None:
        self._identity, self._code, self._thread = id(frame), frame.f_code, threading.get_ident()

    def is_running(self) -> bool:
        if self._thread == threading.get_ident():
            return self._is_at_or_above(sys._getframe(1))
        with frame_of(self._thread) as frame:
            return self._is_at_or_above(frame)

    def encloses(self, frame: FrameType) -> bool:
        """Whether `frame`, of this thread, was called from within this call."""
        if self._thread != threading.get_ident():  # a hook in the backward of this call's closure
            return self.is_running()
        return self._is_at_or_above(frame.f_back)

    def _is_at_or_above(self, frame: FrameType | None) -> bool:
        identity = self._identity
        while frame is not None and id(frame) != identity:
            frame = frame.f_back
        return frame is not None and frame.f_code is self._code


def _frames() -> Iterator[FrameType]:
    frame = sys._getframe().f_back
    while frame is not None:
        yield frame
        frame = frame.f_back


def as_module_call(self: nn.Module, run: Callable[[nn.Module], Any]) -> Any:
    """While `run` does, the module counts as being called."""
    return run(self)


_OTHER_CALL = as_module_call.__code__


def called_modules() -> list[nn.Module]:
    """The modules whose call is running in this thread, innermost first."""
    return [f.f_locals["self"] for f in _frames() if f.f_code is _MODULE_CALL or f.f_code is _OTHER_CALL]


def running_calls(module: nn.Module | None) -> int:
    return sum(called is module for called in called_modules())


def in_module_cast() -> bool:
    """Whether `module.to`, `module.half` or the like is running."""
    return any(frame.f_code is _MODULE_APPLY for frame in _frames())


def dcp_wants_full_tensors() -> bool:
    """Whether torch's `get_state_dict` is running with `full_state_dict=True`, and so on all ranks.

    It gathers only DTensors, and would pass off a local shard of any other type as the full tensor.
    """
    module: Any = sys.modules.get("torch.distributed.checkpoint.state_dict")
    if module is None:
        return False
    options = module._StateDictInfo
    return any(
        isinstance(value, options) and value.full_state_dict
        for frame in _frames()
        if frame.f_globals is vars(module)
        for value in frame.f_locals.values()
    )


def dcp_optimizer_load() -> Any:
    """The options of torch's `set_state_dict`, while it asks for the present state to load a full one.

    It switches `full_state_dict` off for the call, and fills the keys that it finds with full tensors. It
    asks at no other time, and on all ranks.
    """
    module: Any = sys.modules.get("torch.distributed.checkpoint.state_dict")
    if module is None:
        return None
    code = inspect.unwrap(module._load_optim_state_dict).__code__
    return next((frame.f_locals["info"] for frame in _frames() if frame.f_code is code), None)


def transformers_is_saving() -> bool:
    """Whether a Hugging Face model's own `save_pretrained` is running, to write more than adapters."""
    module: Any = sys.modules.get("transformers.modeling_utils")
    if module is None:
        return False
    code = inspect.unwrap(module.PreTrainedModel.save_pretrained).__code__
    saving = (frame.f_locals["self"] for frame in _frames() if frame.f_code is code)
    return any(not getattr(model, "_hf_peft_config_loaded", False) for model in saving)


def optimizer_step_frame() -> FrameType:
    """For a global hook on optimizers: the call that runs the hooks and, between them, the step."""
    for frame in _frames():
        if frame.f_code is _OPTIMIZER_STEP:
            return frame
    raise ShardingError(
        "An optimizer's hooks were not called by torch.optim.Optimizer's own step, so the library can't see "
        "when the step ends. Upgrade composable-fsdp."
    )


def optimizers_in_mid_step() -> list[Optimizer] | None:
    """Those whose own `step` is running in this thread, and not just a hook around it.

    `None` if no step is running in this thread at all.
    """
    steps = [(f, f.f_back.f_locals) for f in _frames() if f.f_back and f.f_back.f_code is _OPTIMIZER_STEP]
    own = [
        names["self"] for frame, names in steps if frame.f_code is getattr(names["func"], "__code__", None)
    ]
    return own if steps else None


def dcp_is_staging() -> bool:
    """Whether `async_save` is copying. It knows a wrapper by a null pointer, and copies its attributes."""
    module: Any = sys.modules.get("torch.distributed.checkpoint._state_dict_stager")
    return module is not None and any(frame.f_globals is vars(module) for frame in _frames())
