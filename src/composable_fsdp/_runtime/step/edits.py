"""Brings edits of full weights, made in a forward or under `summon_full_params`, back to the shards."""

import weakref
from collections.abc import Collection, Iterable

import torch
from torch import Tensor

from ..._errors import RankMismatchError
from ..._torch.autograd import version_of
from ..._torch.tensors import Unobserved, checksum
from ..._transport.context import CommContext
from ..._transport.storage import shard_of
from ..._transport.topology import Topology
from ..buckets.bucket import Bucket, Fingerprint
from ..schedule.executor import Executor

_DIFFERENT = (
    "The ranks wrote different values to {} during forward, so there is no one model any more. Make the edit "
    "the same on all ranks, or keep each rank's own values in a buffer."
)
_OVERTAKEN = (
    "A forward has edited {}, and its shard was then changed through to_local() or state_dict() before the "
    "edit had reached it. Write to the parameter itself, or after backward."
)
_OUTDATED = (
    "{} was edited through a weight that was kept from a forward, and did not yet show a change to the "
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
        """The buckets that have `edited` parameters or `stored_edits`."""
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
        if full and (outdated := [i for i in indices if i in full.stale or self._was_written(bucket, i)]):
            checks.deferred_error = _OUTDATED.format(bucket.names[min(outdated)])
            return
        bucket.times_edited += 1
        self.pending.add(bucket)
        if full and not full.is_own and bucket.is_read_alone:
            for index in indices:
                self._store(bucket, index)
        else:
            bucket.edited.update(indices)
            self.watch_lent(bucket, indices)

    def _store(self, bucket: Bucket, index: int) -> None:
        stored = bucket.shards.local_shards[index]
        with Unobserved():
            original, edited = self._original(bucket, index), _with_edits(stored, bucket, index)
            # An edit that is undone must leave no rounding behind.
            dtype = bucket.spec.compute_dtype
            is_undone = differs(edited, stored) & ~differs(edited.to(dtype), original.to(dtype))
            self._write(bucket, index, torch.where(is_undone, original, edited))
        bucket.stored_edits[index] = original, self._fingerprint(bucket, index)

    def _original(self, bucket: Bucket, index: int) -> Tensor:
        """The local shard without the edits that were stored since the last merge or any other write."""
        if index in bucket.stored_edits:
            original, after = bucket.stored_edits[index]
            if after == self._fingerprint(bucket, index):
                return original
        return bucket.shards.local_shards[index].clone()

    def _write(self, bucket: Bucket, index: int, values: Tensor) -> None:
        was_shown = index in bucket.fingerprints and not self._was_written(bucket, index)
        bucket.shards.local_shards[index].copy_(values)
        if was_shown:
            bucket.fingerprints[index] = self._fingerprint(bucket, index)

    # A write through `to_local()` calls no code of ours. One that an edit would undo shows in a fingerprint.

    def after_lending(self, bucket: Bucket, index: int) -> None:
        handle = bucket.handle()
        if not (handle and handle.users and handle.is_scheduled):  # Then any write is refused anyway.
            self._watch(bucket, [index])

    def _watch(self, bucket: Bucket, indices: Iterable[int]) -> None:
        """Take the fingerprints that are missing, if the bucket's copy may yet bring an edit."""
        if (full := bucket.full) and not full.is_own and (bucket.edited or full.is_aliased()):
            for index in set(indices).difference(bucket.fingerprints):
                bucket.fingerprints[index] = self._fingerprint(bucket, index)

    def watch_lent(self, bucket: Bucket, indices: Iterable[int] | None = None) -> None:
        if bucket.number in self._executor.local_writes.seals:
            self._watch(bucket, range(len(bucket.params)) if indices is None else indices)

    def _fingerprint(self, bucket: Bucket, index: int) -> Fingerprint:
        local_shard = bucket.shards.local_shards[index]
        return checksum(local_shard) if self._comm.has_values else version_of(local_shard)

    def _was_written(self, bucket: Bucket, index: int) -> bool:
        before = bucket.fingerprints.get(index)
        return before is not None and bool(before != self._fingerprint(bucket, index))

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
            [bucket.number, index]
            for bucket in self.pending
            for index in (*bucket.edited, *bucket.stored_edits)
        ]
        conflicts = [
            _OVERTAKEN.format(bucket.names[index])
            for bucket in self.pending
            for index in bucket.edited
            if self._was_written(bucket, index)
        ]
        for number, index in sorted(
            {tuple(edit) for edits in self._control.exchange(mine) for edit in edits}
        ):
            bucket = self._executor.routes[number].bucket()
            if bucket is not None:
                bucket.note_change()
                if self._merge_parameter(bucket, index):
                    conflicts.append(_DIFFERENT.format(bucket.names[index]))
        for bucket in self.pending:
            bucket.edited.clear()
            bucket.stored_edits.clear()
            if bucket.full:
                bucket.full.forget_edits()
        self.pending.clear()
        # This also keeps ranks that share memory from reading before all have written.
        if problem := next((problems[0] for problems in self._control.exchange(conflicts) if problems), None):
            raise RankMismatchError(problem)

    def _merge_parameter(self, bucket: Bucket, index: int) -> bool:
        """Returns whether the ranks' edits contradict each other."""
        topology, cut = bucket.topologies[bucket.stage], bucket.spec.layout.cuts[index]
        full, local_shards = bucket.full, bucket.shards.local_shards
        if cut.ranks == 1 and (not local_shards or bucket.computes_in_place):
            # The edit went straight into a replica, and the old values are gone.
            param = bucket.params[index]()
            assert param is not None
            return _replicas_differ(local_shards[index] if local_shards else param.detach(), topology)
        local_shard = local_shards[index]
        if bucket.is_read_alone:
            original = self._original(bucket, index).to(topology.device)
            mine = local_shard.to(topology.device)
            began_apart = _replicas_differ(original, topology)
        else:
            began_apart = False
            original = topology.full(local_shard, cut).to(topology.device, bucket.spec.compute_dtype)
            mine = full.tensors[index] if full and index in bucket.edited else original
        merged, changed, conflict = merge(mine, original, topology)
        if full and not full.lasting and differs(merged, mine).any():
            full.stale.add(index)  # It lacks other ranks' edits, which a further one would undo.
        new, where = (
            shard_of(tensor, cut, topology.shards.rank).to(local_shard.device) for tensor in (merged, changed)
        )
        self._write(bucket, index, torch.where(where, new.to(local_shard.dtype), local_shard))
        return began_apart or bool(conflict)


def _replicas_differ(stored: Tensor, topology: Topology) -> bool:
    return bool(differs(topology.broadcast(stored.clone()), stored).any())


def _with_edits(local_shard: Tensor, bucket: Bucket, index: int) -> Tensor:
    """A copy of `local_shard`. The elements that were not edited keep their precision."""
    assert bucket.full is not None
    cut, rank = bucket.spec.layout.cuts[index], bucket.topologies[0].shards.rank
    with Unobserved():
        mine = shard_of(bucket.full.tensors[index], cut, rank).to(local_shard.device)
        return torch.where(differs(mine, local_shard.to(mine.dtype)), mine.to(local_shard), local_shard)
