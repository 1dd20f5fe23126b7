"""Finds the writes that a program makes to its local shards in the middle of an iteration.

Note [Local writes]: a write through `to_local()` calls no code of ours. Before an iteration's first gather
it is safe. After it, the unit may have been gathered ahead of the write, or a peer in shared memory may still
be reading. So each lent bucket is sealed then, and looked at wherever the write would matter.

A write that torch counts shows on all ranks, which can then sync and gather anew. Any other shows only in the
values, and so perhaps only on some ranks. It is refused, as is one that has come too late to mend.
"""

import weakref
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from ..._torch.tensors import Unobserved, checksum
from ..buckets.bucket import Bucket
from .checks import FIRST_FORWARDS, PERIOD, LateChecks

_UNCOUNTED = (
    "in a way that torch does not count, as through the .data of to_local() or numpy, so its unit may have "
    "computed with the old values. Write to to_local() itself, or to the parameter"
)
_WHILE_RUNNING = "through to_local(), while its own unit's forward ran. Write to the module's weight instead"
_WHILE_READ = (
    "through to_local(), while slower ranks may still have been computing with it in shared memory. Write to "
    "the parameter itself, or after the outermost forward has returned"
)


@dataclass
class _Seal:
    bucket: weakref.ref[Bucket]
    version: int
    checksum: Tensor | None = None
    """Taken if the shard was lent in this iteration, or in an audit. See Note [Audits]."""


def _checksum_of(bucket: Bucket) -> Tensor:
    with Unobserved():
        return torch.stack(list(map(checksum, bucket.shards.local_shards)))


def _problem(bucket: Bucket, how: str) -> str:
    return f"In the middle of a step, {bucket.names[0]} or a weight beside it was changed {how}."


class LocalWrites:
    """Owns the seals of the buckets whose shards the program may hold as plain tensors."""

    def __init__(self, checks: LateChecks, *, has_values: bool) -> None:
        self.seals: dict[int, _Seal] = {}
        """By the bucket's number."""
        self.is_armed = False
        """Whether this iteration has sent a gather."""
        self.called: set[int] = set()
        """The buckets whose units were called since the last barrier. A slower rank may still read them."""
        self._times_kept = weakref.WeakKeyDictionary[Bucket, int]()
        """How many iterations have begun while the program still held a bucket's shard."""
        self._checks, self._has_values = checks, has_values

    def lend(self, bucket: Bucket) -> None:
        if bucket.number not in self.seals:
            self.seal(bucket)
        if self.is_armed:
            self._take_checksum(self.seals[bucket.number], bucket)

    def arm(self) -> None:
        """The iteration's first gather is about to be sent."""
        kept = [b for seal in self.seals.values() if (b := seal.bucket()) and b.shards.is_aliased()]
        self.seals.clear()
        for bucket in kept:
            self.seal(bucket)
            times = self._times_kept[bucket] = self._times_kept.get(bucket, 0) + 1
            if times <= FIRST_FORWARDS or times % PERIOD == 0:
                self._take_checksum(self.seals[bucket.number], bucket)

    def accept_all(self) -> None:
        """The ranks have raised an error, and start over. A write is refused only once."""
        for bucket in [bucket for seal in self.seals.values() if (bucket := seal.bucket())]:
            self.seal(bucket)

    def _take_checksum(self, seal: _Seal, bucket: Bucket) -> None:
        is_gathered = (handle := bucket.handle()) and handle.is_scheduled and not bucket.is_vacant
        if seal.checksum is None and is_gathered and self._has_values:
            seal.checksum = _checksum_of(bucket)

    def was_written(self, bucket: Bucket) -> bool:
        """The bucket is about to be used. Returns whether torch has counted a write since it was sealed."""
        if self.seals[bucket.number].version == bucket.shards.version:
            self._refuse_write(bucket, _UNCOUNTED)
            return False
        return True

    def seal(self, bucket: Bucket) -> None:
        self.seals[bucket.number] = _Seal(weakref.ref(bucket), bucket.shards.version)

    def after_forward(self, buckets: Iterable[Bucket]) -> None:
        for bucket in buckets:
            if bucket.number in self.seals:
                self._refuse_write(bucket, _WHILE_RUNNING)
                if bucket.spec.offload:  # The next write must not overtake the upload.
                    bucket.topologies[0].shards.streams.finish_copies()

    def before_barrier(self) -> None:
        """Look at the buckets that some rank may still compute with."""
        for seal in self.seals.values():
            if not ((bucket := seal.bucket()) and (handle := bucket.handle())):
                continue
            if handle.users:
                self._refuse_write(bucket, _WHILE_RUNNING)
            elif bucket.number in self.called and bucket.shards.visible and handle.transport.size > 1:
                self._refuse_write(bucket, _WHILE_READ)

    def _refuse_write(self, bucket: Bucket, how: str) -> None:
        seal, handle = self.seals[bucket.number], bucket.handle()
        if not (self.is_armed and handle and handle.is_scheduled) or bucket.is_vacant:
            return
        if seal.version != bucket.shards.version:
            self._checks.deferred_error = self._checks.deferred_error or _problem(bucket, how)
        elif seal.checksum is not None:
            with Unobserved():
                self._checks.forbid((seal.checksum != _checksum_of(bucket)).any(), _problem(bucket, how))
