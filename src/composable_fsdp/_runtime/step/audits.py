"""Looks for what a forward does with its weights where torch has no hook.

Note [Audits]: a forward may write to a weight in a way that torch does not count, as through numpy, and it
may compute on a stream of its own. Detecting the write takes two passes over the weights, and detecting the
stream takes a look at every operation. So a unit's first forwards are audited, and after them one in every
`PERIOD`, for as long as it runs. Once an audit has found either, every forward is watched for it.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ..._torch.tensors import Unobserved, checksum
from ..._transport.storage import Unsharded
from ..._transport.streams import DeviceStreams, Loan
from .handle import Residents
from .weights import GatheredWeights


class WriteAudit:
    """Owns the checksum of one unsharded bucket, as it was when a forward began."""

    def __init__(self, weights: GatheredWeights, full: Unsharded, *, is_early: bool) -> None:
        self._weights, self._full, self._copies = weights, full, dict(full.copies)
        self._before = self._checksum()
        self._schedule = weights.handle.residents.schedule
        self._writes, self._edits = self._schedule.writes.digest, weights.bucket.times_edited
        self._can_keep = is_early or weights.writes_unseen
        """False if earlier such writes may have been lost, which keeping this one would hide."""

    def _checksum(self) -> Tensor:
        return sum((checksum(copy.tensor) for copy in self._copies.values()), checksum(self._full.flat))

    def finish(self) -> set[int]:
        """After a forward that has written nothing else. Returns the indices that may have changed."""
        weights = self._weights
        if weights.bucket.times_edited != self._edits:  # noted early, as when a tied unit was called
            return set()
        with Unobserved():
            differs = self._before != self._checksum()
            if self._can_keep and differs:
                for index, copy in self._copies.items():
                    copy.store_in(self._full.tensors[index].data)
                weights.writes_unseen = True
                return set(weights.indices)
            is_explained = self._schedule.writes.digest != self._writes  # by a write to the parameter itself
            if not (self._can_keep or is_explained):
                self._schedule.checks.forbid(differs, _lost_writes(weights.bucket.names[0]))
        return set()


def _lost_writes(name: str) -> str:
    return (
        f"A forward has written to {name}, or to a weight beside it, in a way that torch does not count: "
        "through numpy, a kernel or a view's .data. It did not in its first forwards, so earlier such writes "
        "may have been lost. Write to the weight itself under torch.no_grad(), or to its own .data."
    )


class WatchingStreams(torch.overrides.TorchFunctionMode):
    """A context in which `tensors`, which are ready on the current stream, may be used on any."""

    def __init__(self, residents: Residents, streams: DeviceStreams, tensors: Iterable[Tensor]) -> None:
        super().__init__()
        self._residents, self._loan = residents, Loan(streams, streams.current(), tensors)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not torch.compiler.is_compiling():
            self._residents.has_side_streams |= self._loan.extend()
        return func(*args, **kwargs or {})
