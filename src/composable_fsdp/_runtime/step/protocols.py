"""All that the runtime knows of units, parameters, `join` and the planner, which are built on it."""

import weakref
from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..buckets.bucket import Bucket


class RunningForward(Protocol):
    """A unit whose forward is running, as the runtime sees it."""

    def routes(self) -> set[int]:
        """The route numbers of this unit and of all below it."""

    def was_interrupted(self) -> bool:
        """Whether the forward has ended without its hook, as it does on `KeyboardInterrupt`."""

    def unwind(self) -> object:
        """Put the parameters back, also in the units inside that an interruption has left open."""


class StoredParam(Protocol):
    """A parameter, as the runtime sees it."""

    name: str
    param: weakref.ref[Tensor]
    bucket: Bucket | None
    index: int
    key: int
    mirror: Tensor | None

    def outdate(self) -> None:
        """Make a pending backward raise if it needs the values that the parameter had."""

    def model(self) -> object | None:
        """Equal for all parameters of one model."""


class Observer:
    """Is told of events that no operation on a tensor would show. `join` and the planner have one."""

    def observe_forward(self, forward: RunningForward) -> None:
        """A unit has been opened."""

    def observe_loan(self, forward: RunningForward) -> None:
        """A unit's weights have been swapped in for its parent's forward. See `lending.py`."""

    def observe_read(self, bucket: Bucket, index: int, *, casts: bool = False) -> None:
        """A parameter is about to be read outside its unit."""

    def observe_assignment(self, name: str) -> None:
        """Something is being assigned to a sharded tensor's `.data` or `.grad`."""

    def observe_step(self, optimizer: Optimizer, closure: object) -> None:
        """An outermost optimizer step starts."""

    def observe_norm(self, grads: Sequence[Tensor], order: float, dtype: torch.dtype) -> None:
        """`clip_grad_norm_` is about to take the norm of sharded gradients."""

    def observe_own_norm(self, bucket: Bucket, order: float, dtype: torch.dtype) -> None:
        """As `observe_norm`, for gradients that differ between the ranks of `bucket`."""

    def observe_scaler(self, scaler: torch.amp.GradScaler) -> None:
        """It is about to look for overflows in the gradients of managed parameters."""

    def observe_sync(self) -> None:
        """All ranks have synced, and closed the iteration."""
