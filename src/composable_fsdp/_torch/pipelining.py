"""Gives torch's pipeline stages and `GradScaler` the hooks that they lack."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

SPLIT_BACKWARD_IS_SOUND = torch.__version__ >= "2.13"
"""Earlier, a stage's backward for the weights adds up the gradients of all outputs of an autograd node."""
_REDUCES_IN_LAST_BACKWARD = torch.__version__ < "2.10"
"""Later, a schedule asks for the reduction in a call of its own."""


@functools.cache
def watch_stages(on_stage: Callable[[Any], None], may_split: Callable[[Any], bool]) -> None:
    """Call `on_stage` when a stage is made, or else before its first step with a module.

    A zero-bubble schedule asks for the inputs' gradients first, and later for the weights'. Unless the stage
    `may_split` its backward, the first request computes both and the second does nothing.
    """
    base = importlib.import_module("torch.distributed.pipelining.stage")._PipelineStageBase
    backward, backward_weight = base.backward_one_chunk, base.backward_weight_one_chunk

    def followed_by_hook(method: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(method)
        def wrapper(stage: Any, /, *args: Any, **kwargs: Any) -> None:
            method(stage, *args, **kwargs)
            if vars(stage).get("_fsdp_seen") is not stage.submod:
                vars(stage)["_fsdp_seen"] = stage.submod
                on_stage(stage)

        return wrapper

    def splits(stage: Any) -> bool:
        return bool(stage.dw_builder) or may_split(stage)

    @functools.wraps(backward)
    def backward_one_chunk(
        stage: Any, bwd_chunk_id: int, loss: Any = None, full_backward: bool = True, *args: Any, **kwargs: Any
    ) -> Any:
        return backward(stage, bwd_chunk_id, loss, full_backward or not splits(stage), *args, **kwargs)

    @functools.wraps(backward_weight)
    def backward_weight_one_chunk(stage: Any, bwd_chunk_id: int, last_backward: bool = False) -> None:
        if splits(stage):
            backward_weight(stage, bwd_chunk_id, last_backward)
        elif last_backward and stage.has_backward and _REDUCES_IN_LAST_BACKWARD:
            nothing = {"stage_output": (), "output_grads": (), "input_values": ()}
            stage.backward_maybe_with_nosync("full", nothing, last_backward=True)

    base.__init__ = followed_by_hook(base.__init__)
    base.clear_runtime_states = followed_by_hook(base.clear_runtime_states)
    base.backward_one_chunk, base.backward_weight_one_chunk = backward_one_chunk, backward_weight_one_chunk


@functools.cache
def watch_scalers(on_check: Callable[[torch.amp.GradScaler, Optimizer, list[Tensor]], None]) -> None:
    """Call `on_check` when a scaler has looked for overflows, with the flags that it will decide by."""
    check = torch.amp.GradScaler._unscale_grads_

    @functools.wraps(check)
    def checked(
        scaler: Any, optimizer: Optimizer, scale: Tensor, found: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        flags = check(scaler, optimizer, scale, found, *args, **kwargs)
        on_check(scaler, optimizer, list(flags.values()))
        return flags

    torch.amp.GradScaler._unscale_grads_ = checked  # type: ignore[method-assign,assignment]
