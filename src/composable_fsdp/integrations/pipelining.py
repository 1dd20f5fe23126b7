"""A stage for the schedules of `torch.distributed.pipelining` that gathers and reduces once a step."""

import contextlib
import weakref
from typing import Any

from torch.distributed import pipelining

from .._api.global_hooks import hook_into_torch
from .._api.install import finish_setup
from .._api.training import no_sync, units_of

__all__ = ["PipelineStage"]

_accumulating: "weakref.WeakSet[PipelineStage]" = weakref.WeakSet()
"""This rank's stages whose last backward is still to come. Another's must not reduce their gradients."""


class PipelineStage(pipelining.PipelineStage):
    """torch's stage, with torch's arguments, for a module that is sharded or replicated.

    Its weights stay gathered from the first micro-batch of a step to the last, and its gradients stay on this
    rank until the last backward.

    A zero-bubble schedule gives the right result, but gains nothing: the weights' gradients are computed
    together with the input's, and the later step for them has nothing to do.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        hook_into_torch()
        super().__init__(*args, **kwargs)
        self._pending = 0
        """How many more forwards, or with a loss backwards, this step has."""
        self._microbatches = 0

    def _prepare_forward_infra(self, num_microbatches: int, *args: Any, **kwargs: Any) -> Any:
        self._microbatches = num_microbatches
        return super()._prepare_forward_infra(num_microbatches, *args, **kwargs)

    def clear_runtime_states(self) -> None:
        """A schedule calls this before each step, and so also after one that has raised."""
        super().clear_runtime_states()
        self._finish_step()

    def forward_one_chunk(self, *args: Any, **kwargs: Any) -> Any:
        if not self._pending:
            self._start_step()
        output = super().forward_one_chunk(*args, **kwargs)  # type: ignore[no-untyped-call,unused-ignore]
        if not self.has_backward:
            self._count_chunk()
        return output

    def backward_one_chunk(
        self, bwd_chunk_id: int, loss: Any = None, full_backward: bool = True, last_backward: bool = False
    ) -> None:
        if not self.has_backward:
            return
        if self._pending == 1:
            _accumulating.discard(self)
            last_backward = True  # A zero-bubble schedule would say so only in the step for the weights.
        with contextlib.ExitStack() as stack:
            for stage in _accumulating:
                stack.enter_context(no_sync(stage.submod))
            super().backward_one_chunk(
                bwd_chunk_id, loss, full_backward or not self.dw_builder, last_backward
            )
        self._count_chunk()

    def backward_weight_one_chunk(self, bwd_chunk_id: int, last_backward: bool = False) -> None:
        if self.dw_builder:
            super().backward_weight_one_chunk(bwd_chunk_id, last_backward)

    def _start_step(self) -> None:
        self._pending, units = self._microbatches, units_of(self.submod, "PipelineStage")
        finish_setup(units)
        for unit in units:
            unit.handle.held = True
            unit.runtime.comm.communicators.expect_others()
        if self.has_backward:
            _accumulating.add(self)

    def _count_chunk(self) -> None:
        self._pending -= 1
        if not self._pending:
            self._finish_step()

    def _finish_step(self) -> None:
        self._pending, units = 0, units_of(self.submod, "PipelineStage")
        _accumulating.discard(self)
        for runtime in dict.fromkeys(unit.runtime for unit in units):
            runtime.residents.let_go(unit.handle for unit in units)
