"""Weights that the program uses outside their unit, as a loss in chunks uses the head's.

Each is gathered once, and then stays as a unit does: until another unit is gathered, its gradient is reduced,
anything is written, or the iteration closes.
"""

import weakref

import torch
from torch import Tensor

from ..._transport.streams import at_home
from ..buckets.bucket import Bucket
from ..schedule.executor import Executor
from ..schedule.ops import Read
from ..schedule.schedule import Schedule

_UNITS = 2
"""Of how many units the weights stay. A loss may use two models' heads in turn; a penalty reads them all."""


class Reads:
    """Tracks the buckets with weights that were read outside their unit. `Bucket.reads` has the tensors."""

    def __init__(self, schedule: Schedule, executor: Executor) -> None:
        self.kept: dict[int, weakref.WeakSet[Bucket]] = {}
        """By the number of their unit, the latest last."""
        self.follows_forward = False
        """Whether a forward has begun since all ranks synced, and since the program took a `to_local()`.

        Until then it may write unseen. Ranks must decide alike here, or one would wait alone for a gather.
        """
        self._schedule, self._executor = schedule, executor

    def full(self, bucket: Bucket, index: int, dtype: torch.dtype) -> Tensor:
        """One parameter, as it is stored or in its bucket's `compute_dtype`. It must not be written to."""
        if (kept := bucket.reads.get((index, dtype))) is not None:
            return at_home(self._executor.devices, kept.detach)
        transport = bucket.topologies[0].shards
        if transport.size == 1 and index not in bucket.adapters:
            return bucket.shards.local_shards[index].to(dtype)
        self._schedule.has_read = True
        full: Tensor = self._schedule.ask(Read(bucket.number, index, dtype != bucket.spec.dtype))
        if self.follows_forward and not transport.lazy:
            self._keep(bucket)
            bucket.reads[index, dtype] = full
        return full

    def _keep(self, bucket: Bucket) -> None:
        unit = self._executor.routes[bucket.number].unit
        self.kept[unit] = self.kept.pop(unit, weakref.WeakSet())
        self.kept[unit].add(bucket)
        self.drop(but=_UNITS)

    def drop(self, *, but: int = 0) -> None:
        while len(self.kept) > but:
            for bucket in self.kept.pop(next(iter(self.kept))):
                bucket.reads.clear()
