"""Keeps gathered weights valid for a forward that computes on streams of its own.

torch has no hook on a change of stream, and to look at every operation is slow. So a unit is watched in
its first forwards, and all units are from the moment that any is seen on a second stream. A stream that
comes later still is seen when autograd saves a weight on it.
"""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ..._transport.streams import DeviceStreams, Loan

_WATCHED_FORWARDS = 2


class _Watching(torch.overrides.TorchFunctionMode):
    def __init__(self, loan: Loan, owner: "SideStreams") -> None:
        super().__init__()
        self._loan, self._owner = loan, owner

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not torch.compiler.is_compiling():
            self._owner.seen |= self._loan.extend()
        return func(*args, **kwargs or {})


class SideStreams:
    """Decides which forwards of one runtime are watched."""

    def __init__(self) -> None:
        self.seen = False

    def is_due(self, forwards: Counter[bool]) -> bool:
        """`forwards` counts one unit's, with and without gradients."""
        kind = torch.is_grad_enabled()
        forwards[kind] += 1
        return self.seen or forwards[kind] <= _WATCHED_FORWARDS

    def watch(self, streams: DeviceStreams, tensors: Iterable[Tensor]) -> _Watching:
        """A context in which `tensors`, which are ready on the current stream, may be used on any."""
        return _Watching(Loan(streams, streams.current(), tensors), self)
