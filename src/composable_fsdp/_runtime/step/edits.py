"""Brings edits of full weights, made in a forward or under `summon_full_params`, back to the shards."""

import weakref
from collections.abc import Collection

import torch
from torch import Tensor

from ..._errors import RankMismatchError, ShardingError
from ..._torch.autograd import version_of
from ..._torch.tensors import Unobserved, checksum
from ..._transport.context import CommContext
from ..._transport.storage import Unsharded, shard_of
from ..._transport.topology import Topology
from ..buckets.bucket import Bucket
from ..schedule.executor import Executor

_DIFFERENT = (
    "The ranks wrote different values to {} during forward, so there is no one model any more. Make the edit "
    "the same on all ranks, or keep each rank's own values in a buffer."
)
_OVERTAKEN = (
    "A forward has edited {}, and its shard was then changed through to_local() or state_dict() before the "
    "edit had reached it. Write to the parameter itself, or after backward."
)
_NOT_THERE_YET = (
    "{} has been edited through a forward's weight, and its shard does not show that yet. Call to_local() or "
    "state_dict() after backward or a step, or use full_state_dict(model)."
)
_OUTDATED = (
    "{} was edited through a weight that was kept from a forward, and may not have shown a change to the "
    "parameter, its to_local() or a state_dict(). Edit the parameter itself."
)
_BETWEEN_WRITES = (
    "{} was edited through a forward's weight, between two writes to parameters. Make the edit before the "
    "first write or after the last, or make it to the parameter itself."
)


def differs(first: Tensor, second: Tensor) -> Tensor:
    return (first != second) & ~(first.isnan() & second.isnan())


def merge(mine: Tensor, original: Tensor, topology: Topology) -> tuple[Tensor, Tensor, Tensor]:
    """The merged tensor, where any rank changed it, and whether this rank wrote something else there."""
    changed = differs(mine, original)
    wide = torch.complex128 if mine.is_complex() else torch.float64
    editors = topology.sum(changed.to(torch.float32))
    mean = topology.sum(torch.where(changed, mine.to(wide), 0)) / editors.clamp(min=1)
    merged = torch.where(editors > 0, mean.to(mine.dtype), original)
    conflict = changed & ~torch.isclose(mine.to(wide), merged.to(wide), atol=1e-8, equal_nan=True)
    return merged, editors > 0, conflict.any()


class Edits:
    """Owns the edits that forwards have made to gathered weights, until they are merged into the shards.

    An edit stays on its rank, which goes on using it, until the iteration closes. Ranks may have edited
    different elements, as `Embedding(max_norm=...)` does, or the same elements alike. Anything else has no
    counterpart in one process, and is an error.

    A rank that stores the whole bucket has no readers to wait for, and so stores its edits at once.
    """

    def __init__(self, comm: CommContext, executor: Executor) -> None:
        self._comm, self._control, self._executor = comm, comm.control, executor
        self.pending: weakref.WeakSet[Bucket] = weakref.WeakSet()
        """The buckets that have `edited` parameters or `originals`."""
        self.written_replicas: set[int] = set()
        """The keys of the plain parameters that this rank's program has written to."""
        self.suspect_replicas: set[int] = set()
        """Those that any rank has written to. All ranks compare them at their next optimizer step."""

    def share_written_replicas(self) -> None:
        """Collective. One rank alone may have written, as it does to load before a broadcast."""
        written, self.written_replicas = sorted(self.written_replicas), set()
        self.suspect_replicas.update(*self._control.exchange(written))

    def look_at(self, bucket: Bucket) -> None:
        """Note the writes to the bucket's unsharded copy since the last look."""
        if bucket.full and (indices := bucket.full.take_edits()):
            self.note(bucket, indices)

    def note(self, bucket: Bucket, indices: Collection[int]) -> None:
        full, checks = bucket.full, self._executor.checks
        if full and not full.has_values:
            checks.deferred_error = (
                f"A forward has written to {bucket.names[0]}, which was gathered in the form that its "
                "fsdp_pre_all_gather gives, so the change can't be kept."
            )
            return
        if full and (outdated := [index for index in indices if self._is_outdated(bucket, full, index)]):
            checks.deferred_error = _OUTDATED.format(bucket.names[min(outdated)])
            return
        bucket.times_edited += 1
        self.pending.add(bucket)
        is_copy = full is not None and not full.is_own
        for index in set(indices).difference(bucket.edited):
            if is_copy and bucket.is_read_alone:
                self._store(bucket, index)
            else:
                is_watched = is_copy and self._is_lent(bucket)
                bucket.edited[index] = self._fingerprint(bucket, index) if is_watched else None

    def _store(self, bucket: Bucket, index: int) -> None:
        stored = bucket.shards.local_shards[index]
        with Unobserved():
            if index not in bucket.originals:
                bucket.originals[index] = stored.clone()
            stored.copy_(_with_edits(stored, bucket, index))
        if bucket.full and bucket.full.stale.get(index) is not None:
            bucket.full.stale[index] = self._fingerprint(bucket, index)

    # The program may also write to a shard unseen, through `to_local()`. Then the order is unknown.

    def before_lending(self, bucket: Bucket, index: int) -> None:
        full = bucket.full
        if not full or full.is_own:
            return
        if not full.users:
            self.look_at(bucket)
        if index in bucket.edited:
            raise ShardingError(_NOT_THERE_YET.format(bucket.names[index]))
        if not self._is_lent(bucket) and (bucket.edited or full.is_aliased()):
            for each in set(range(len(bucket.params))).difference(full.stale):
                full.stale[each] = self._fingerprint(bucket, each)

    def _is_lent(self, bucket: Bucket) -> bool:
        return bucket.number in self._executor.local_writes.seals

    def _fingerprint(self, bucket: Bucket, index: int) -> Tensor | int:
        local_shard = bucket.shards.local_shards[index]
        return checksum(local_shard) if self._comm.has_values else version_of(local_shard)

    def _has_changed(self, bucket: Bucket, index: int, before: Tensor | int) -> bool:
        return bool(before != self._fingerprint(bucket, index))

    def _is_outdated(self, bucket: Bucket, full: Unsharded, index: int) -> bool:
        """Whether the shard may have changed since the copy last showed it."""
        if index not in full.stale:
            return not (full.users or full.is_own) and self._is_lent(bucket)
        return (before := full.stale[index]) is None or self._has_changed(bucket, index, before)

    # Reads and writes of the shards, and the merge

    def applied_to(self, local_shard: Tensor, bucket: Bucket, index: int) -> Tensor:
        """`local_shard`, or a copy of it with this rank's edits. It sends nothing, so one rank may ask."""
        self.look_at(bucket)
        is_edited = bucket.full and index in bucket.edited
        return _with_edits(local_shard, bucket, index) if is_edited else local_shard

    def before_write(self, bucket: Bucket) -> None:
        """No sync point has come since the last edits, and one rank alone can't ask for one."""
        if bucket.edited and bucket.full and not bucket.full.is_own:
            self._executor.checks.deferred_error = _BETWEEN_WRITES.format(bucket.names[min(bucket.edited)])

    def merge_all(self) -> None:
        """Collective."""
        mine = [
            [bucket.number, index] for bucket in self.pending for index in (*bucket.edited, *bucket.originals)
        ]
        conflicts = [
            _OVERTAKEN.format(bucket.names[index])
            for bucket in self.pending
            for index, before in bucket.edited.items()
            if before is not None and self._has_changed(bucket, index, before)
        ]
        for number, index in sorted(
            {tuple(edit) for edits in self._control.exchange(mine) for edit in edits}
        ):
            bucket = self._executor.routes[number].bucket()
            if bucket is not None:
                bucket.note_change()
                if _merge_parameter(bucket, index):
                    conflicts.append(_DIFFERENT.format(bucket.names[index]))
        for bucket in self.pending:
            bucket.edited.clear()
            bucket.originals.clear()
            if bucket.full:
                bucket.full.forget_edits()
        self.pending.clear()
        # This also keeps ranks that share memory from reading before all have written.
        if problem := next((problems[0] for problems in self._control.exchange(conflicts) if problems), None):
            raise RankMismatchError(problem)


def _with_edits(local_shard: Tensor, bucket: Bucket, index: int) -> Tensor:
    """A copy of `local_shard`. The elements that were not edited keep their precision."""
    assert bucket.full is not None
    cut, rank = bucket.spec.layout.cuts[index], bucket.topologies[0].shards.rank
    with Unobserved():
        mine = shard_of(bucket.full.tensors[index], cut, rank).to(local_shard.device)
        return torch.where(differs(mine, local_shard.to(mine.dtype)), mine.to(local_shard), local_shard)


def _merge_parameter(bucket: Bucket, index: int) -> bool:
    """Returns whether the ranks' edits contradict each other."""
    topology, cut, param = (
        bucket.topologies[bucket.stage],
        bucket.spec.layout.cuts[index],
        bucket.params[index](),
    )
    if cut.ranks == 1 and (not bucket.shards.local_shards or bucket.computes_in_place):
        # The edit went straight into a replica, and the old values are gone.
        assert param is not None
        stored = bucket.shards.local_shards[index] if bucket.shards.local_shards else param.detach()
        return bool(differs(topology.broadcast(stored.clone()), stored).any())
    local_shard = bucket.shards.local_shards[index]
    if bucket.is_read_alone:
        mine = local_shard.to(topology.device)
        original = bucket.originals.get(index, mine).to(topology.device)
    else:
        original = topology.full(local_shard, cut).to(topology.device, bucket.spec.compute_dtype)
        mine = bucket.full.tensors[index] if bucket.full and index in bucket.edited else original
    merged, changed, conflict = merge(mine, original, topology)
    if bucket.full and not bucket.full.lasting and differs(merged, mine).any():
        bucket.full.stale[index] = None  # It lacks other ranks' edits, which a further one would undo.
    new, where = (
        shard_of(tensor, cut, topology.shards.rank).to(local_shard.device) for tensor in (merged, changed)
    )
    local_shard.copy_(torch.where(where, new.to(local_shard.dtype), local_shard))
    return bool(conflict)
