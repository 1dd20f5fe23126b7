"""Looks for what a forward does with its weights where torch has no hook.

Note [Audits]: a forward may write to a weight in a way that torch does not count, as through numpy, and it
may compute on a stream of its own. Detecting the write takes two passes over the weights, and detecting the
stream takes a look at every operation. So a unit's first forwards are audited, and after them one in every
`PERIOD`, for as long as it runs. Once an audit has found either, every forward is watched for it.

Two kinds of write leave a trace, and so are found in any forward: those in shared memory, and NumPy's.
torch's copy-on-write storages would show all others. But under them a kernel that only reads raises if it
takes its pointer inside `parallel_for`, and CUDA's allocator ignores `record_stream`.
"""

import itertools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ..._torch.tensors import Unobserved, checksum, is_dense
from ..._transport.storage import Unsharded, shard_of
from ..._transport.streams import DeviceStreams, Loan
from ..schedule.checks import LateChecks
from .edits import differs
from .handle import Residents
from .weights import GatheredWeights, Weights


class WriteAudit:
    """Owns the checksums of one unsharded bucket, as it was when a forward began.

    Where it expects writes, each weight has its own, so that a counted write hides no other.
    """

    def __init__(self, weights: GatheredWeights, full: Unsharded, *, is_early: bool) -> None:
        self._weights, self._full, self._copies = weights, full, dict(full.copies)
        self._schedule = weights.handle.residents.schedule
        self._writes, self._edits = self._schedule.writes.digest, weights.bucket.times_edited
        self._can_keep = is_early or weights.writes_unseen
        """False if earlier such writes may have been lost, which keeping this one would hide."""
        is_apart = self._can_keep or self._edits
        groups = [(index,) for index in weights.indices] if is_apart else [tuple(weights.indices)]
        self._before = {group: self._checksum(group) for group in groups}

    def _checksum(self, group: tuple[int, ...]) -> Tensor:
        gathered = self._full.tensors[group[0]] if len(group) == 1 else self._full.flat
        copies = (self._copies[index].tensor for index in group if index in self._copies)
        return sum(map(checksum, copies), checksum(gathered))

    def finish(self, counted: set[int]) -> set[int]:
        """Returns the indices of the weights that have changed, beside those whose writes were `counted`."""
        weights, groups = self._weights, list(filter(counted.isdisjoint, self._before))
        if not groups or weights.bucket.times_edited != self._edits:  # noted early, as for a tied unit
            return set()
        with Unobserved():
            differs = torch.stack([self._before[group] != self._checksum(group) for group in groups])
            if not self._can_keep:
                if self._schedule.writes.digest == self._writes:  # Else a write to a parameter explains it.
                    self._schedule.checks.forbid(differs.any(), _lost_writes(weights.bucket.names[0]))
                return set()
            changed = {index for (index,) in itertools.compress(groups, differs.tolist())}
            for index in changed.intersection(self._copies):
                self._copies[index].store_in(self._full.tensors[index].data)
        weights.writes_unseen |= bool(changed)
        return changed


class LateAudit:
    """For a forward that had no audit, and has turned out to use NumPy on its weights.

    A rank has the old values of only its own rows. So it can find a write, but its peers can't keep it.
    """

    def __init__(self, weights: GatheredWeights, full: Unsharded) -> None:
        self._weights, self._full, self._copies = weights, full, dict(full.copies)

    def finish(self, counted: set[int]) -> set[int]:
        bucket, checks = self._weights.bucket, self._weights.handle.residents.schedule.checks
        if not self._full.has_values:
            return set()
        with Unobserved():
            for index in set(self._weights.indices).difference(counted, bucket.edited, bucket.stored_edits):
                copy, stored = self._copies.get(index), bucket.shards.local_shards[index]
                weight = copy.order.as_stored(copy.tensor) if copy else self._full.tensors[index]
                mine = shard_of(weight, bucket.spec.layout.cuts[index], bucket.topologies[0].shards.rank)
                if differs(mine, stored.to(mine)).any():
                    checks.deferred_error = _lost_writes(bucket.names[index])
        return set()


class CastAudit:
    """For `Weights.casts`, to which no write can be kept."""

    def __init__(self, weights: Weights, checks: LateChecks) -> None:
        self._name, self._checks = weights.bucket.names[weights.indices[0]], checks
        with Unobserved():
            casts = filter(is_dense, weights.casts)
            self._before = [(cast, cast.detach(), checksum(cast)) for cast in casts]

    def finish(self, counted: set[int]) -> set[int]:
        changed = []
        with Unobserved():
            for cast, memory, before in self._before:
                changed.append(checksum(memory) != before)
                if cast.shape == memory.shape:  # An assignment to `.data` leaves the old memory alone.
                    changed.append(differs(cast.to(memory), memory).any())
            if changed:
                self._checks.forbid(
                    torch.stack(changed).any(), lost_edit(f"{self._name} or a weight beside it")
                )
        return set()


def lost_edit(name: str) -> str:
    return (
        f"A forward has written to {name}, of which it sees only a cast copy, so the change would be lost. "
        "In place of replicate with mixed precision, use fully_shard with strategy=NO_SHARD. Give units that "
        "share a weight the same precision. If the weight is not meant to change, work on a clone."
    )


def _lost_writes(name: str) -> str:
    return (
        f"A forward has written to {name}, or to a weight beside it, in a way that torch does not count: "
        "through numpy, a kernel or a view's .data. It did not in its first forwards, so such writes "
        "can't be kept. Write to the weight itself under torch.no_grad(), or to its own .data."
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
