"""Gives torch's pipeline stages and `GradScaler` the hooks that they lack."""

import functools
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

import torch

SPLIT_BACKWARD_IS_SOUND = torch.__version__ >= "2.13"
"""Earlier, a stage's backward for the weights adds up the gradients of all outputs of an autograd node."""
_REDUCES_IN_LAST_BACKWARD = torch.__version__ < "2.10"
"""Later, a schedule asks for the reduction in a call of its own."""
_STAGES = "torch.distributed.pipelining.stage"


class _AfterImport:
    """An entry for `sys.meta_path`. It has `_STAGES` imported as usual, and then passes it to `callback`."""

    def __init__(self, callback: Callable[[ModuleType], None]) -> None:
        self._callback = callback

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if name != _STAGES or (spec := PathFinder.find_spec(name, path)) is None:
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def exec_module(module: ModuleType) -> None:
            execute(module)
            self._callback(module)

        loader.exec_module = exec_module
        return spec


@functools.cache
def watch_stages(on_stage: Callable[[Any], None], may_split: Callable[[Any], bool]) -> None:
    """Call `on_stage` when a stage is made, or else before its first step with a module.

    A zero-bubble schedule asks for the inputs' gradients first, and later for the weights'. Unless the stage
    `may_split` its backward, the first request computes both and the second does nothing.

    torch's pipelines take time and memory to import, so this waits until the program imports them.
    """
    wrap = functools.partial(_wrap_stages, on_stage, may_split)
    if _STAGES in sys.modules:
        wrap(sys.modules[_STAGES])
    else:
        sys.meta_path.insert(0, _AfterImport(wrap))


def _wrap_stages(on_stage: Callable[[Any], None], may_split: Callable[[Any], bool], module: Any) -> None:
    base = module._PipelineStageBase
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
