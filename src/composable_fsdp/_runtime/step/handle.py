"""A unit's parameters through a step: `unshard`, `reshard`, `reduce`. And which units stay gathered."""

import enum
import functools
import itertools
import operator
import weakref
from collections.abc import Callable, Container, Iterable, Sequence

import torch
from torch import Tensor

from ..._errors import ShardingError
from ..._options import ShardingStrategy
from ..._torch.tensors import Unobserved
from ..._transport.base import Transport
from ..._transport.context import CommContext
from ..._transport.storage import Unsharded
from ..._transport.streams import DeviceStreams, Loan, at_home
from ..buckets.bucket import Bucket
from ..schedule.executor import Executor
from ..schedule.ops import AllGather, Reduce
from ..schedule.schedule import Schedule
from .edits import Edits
from .reads import Reads


class Access(enum.Enum):
    """Whether it is safe to write the stored weights. See Note [Writes wait for readers]."""

    WRITABLE = enum.auto()
    """Nothing has been gathered since the last write."""
    READ = enum.auto()
    """Gathered copies may exist, which a write must first drop."""
    ALIASED = enum.auto()
    """Some rank still held gathered weights when all last synced, so a write must wait for all ranks."""


_WRITABLE, _READ, _ALIASED = Access
_visible, _full, _users = map(operator.attrgetter, ("shards.visible", "full", "users"))


class Handle:
    """Owns the buckets of one unit, and their unsharded copies while it is gathered.

    It is sharded (`unsharded` is None), gathered and in use (`users`), or gathered and idle until `Residents`
    has it reshard. A bucket with a weight that is tied to an earlier unit's is borrowed from that unit.
    """

    def __init__(
        self,
        residents: "Residents",
        name: str,
        own: Sequence[Bucket] = (),
        borrowed: Sequence[Bucket] = (),
        strategy: ShardingStrategy = ShardingStrategy.FULL_SHARD,
    ) -> None:
        self.residents, self.name, self.strategy = residents, name, strategy
        self.own, self.borrowed, self.buckets = list(own), list(borrowed), [*own, *borrowed]
        self.number = -1
        self.ancestors: frozenset[int] = frozenset()
        self.has_children = False
        self.is_fixed = False
        """Whether each backward gathers and reduces it, used or not. See Note [Fixed order]."""
        self.is_scheduled = _needs_schedule(self.buckets, residents.comm.size)
        for bucket in self.own:
            bucket.is_read_alone = not self.is_scheduled
        for bucket in self.borrowed:
            bucket.is_read_alone &= not self.is_scheduled
        self._is_in_place = all(bucket.shards.visible and bucket.computes_in_place for bucket in self.buckets)
        """Whether the modules can compute with the shards where they lie."""
        self.unsharded: list[Unsharded] | None = None
        self.loan: Loan | None = None
        """On an accelerator: makes the unsharded buckets safe on streams other than the one that gathered."""
        self.users = 0
        """How many forwards are using the unsharded buckets."""
        self.awaits_backward = False
        """ZeRO-2: the unit stays unsharded until the gradients are there."""
        self.held = False
        """Whether the unit stays unsharded until `let_go` or a write, as for a pipeline's micro-batches."""
        self.forwards = {False: 0, True: 0}
        """How many forwards there have been, with and without gradients. See Note [Audits]."""
        self._gathers: dict[str, AllGather] = {}
        self._reductions: dict[tuple[int, int, bool], Reduce] = {}

    def __repr__(self) -> str:
        return f"Handle({self.name}, {sum(bucket.spec.layout.numel for bucket in self.own)} elements)"

    @functools.cached_property
    def transport(self) -> Transport:
        return self.buckets[0].topologies[0].shards

    def unshard(self, purpose: str) -> list[Unsharded]:
        """Return the unsharded buckets, which are safe to use on the current stream."""
        if self.unsharded is None:
            residents = self.residents
            residents.evict(spare=self.ancestors)
            if residents.executor.cache.is_on:
                unsharded = self._from_cache(purpose) or self._all_gather(purpose)
                residents.keep_to_budget(unsharded)
            else:
                unsharded = self._all_gather(purpose)
            temporary = []
            for position, bucket in enumerate(self.buckets):
                full = unsharded[position]
                if bucket.full and residents.keeps_using(bucket, full):
                    full = unsharded[position] = bucket.full
                elif not full.refillable:  # A refill has noted them.
                    full.note_versions()
                bucket.full = full
                if not full.lasting:
                    temporary.append(full.flat)
            if isinstance(streams := self.transport.streams, DeviceStreams):
                self.loan = Loan(streams, streams.home, temporary)
            self.unsharded = unsharded
            residents.gathered.append(weakref.ref(self))
        if (loan := self.loan) and loan.current() not in loan.borrowers:
            loan.extend()
        return self.unsharded

    def _from_cache(self, purpose: str) -> list[Unsharded]:
        """The cached buckets. Empty if any was dropped, or if the ranks must first agree on changes."""
        cache, unsharded = self.residents.executor.cache, []
        for bucket in self.buckets:
            if bucket.cached is not None and bucket.cached.has_arrived:
                bucket.hits += 1
                unsharded.append(bucket.cached)
        must_ask = cache.must_agree or (cache.forward_has_ended and purpose != "backward")
        return [] if must_ask or len(unsharded) < len(self.buckets) else unsharded

    def _all_gather(self, purpose: str) -> list[Unsharded]:
        residents = self.residents
        for bucket in self.buckets:
            if bucket.is_vacant:
                raise ShardingError(
                    f"{self.name} was cast or moved between a forward and its backward, or is offloaded. "
                    "Run the forward again."
                )
        if residents.access is _WRITABLE:
            residents.access = _READ
        if not self.is_scheduled:
            if self._is_in_place:
                return list(map(_visible, self.buckets))
            for bucket in self.buckets:
                residents.edits.look_at(bucket)  # It stores them, and so must come before the gather.
            shards = [bucket.shards for bucket in self.buckets]
            with Unobserved():
                return at_home(residents.executor.devices, lambda: self.transport.gather(shards).wait())
        if purpose not in self._gathers:
            self._gathers[purpose] = AllGather(self.number, purpose)
        unsharded: list[Unsharded] = residents.schedule.ask(self._gathers[purpose])
        return unsharded

    def reshard(self) -> None:
        """Drop the unsharded buckets. One that is still needed is kept up to date from now on."""
        unsharded, self.unsharded, self.loan = self.unsharded or [], None, None
        for bucket, full in zip(self.buckets, unsharded, strict=False):
            if self.users:
                self.residents.keep(bucket)
            elif full is bucket.full:
                self.residents.keep_or_drop(bucket)

    def reduce(
        self, bucket: Bucket, grads: list[Tensor | None], *, may_be_narrow: bool, is_final: bool
    ) -> None:
        """Start to reduce this rank's full gradients. The result goes to the bucket.

        Sums of gradients and the results of hooks are wider than the computation. To send them narrow would
        round them, so they take an op of their own.
        """
        if self.awaits_backward:
            self.residents.backward_is_done(self)
        dtypes = set(map(getattr, grads, itertools.repeat("dtype"), itertools.repeat(None)))
        # If every weight has its gradient, backward needs none again, and the message can have their memory.
        is_done = is_final and None not in dtypes and len(self.buckets) == 1 and not self.has_children
        if is_done and self.unsharded and not (self.users or self.held or self.is_fixed):
            self.reshard()
        bucket.reads.clear()
        dtypes.discard(None)
        if dtypes or self.is_fixed:
            narrow = may_be_narrow and dtypes == bucket.narrow_dtypes and not self.is_fixed
            key = bucket.number, bucket.stage, narrow
            if key not in self._reductions:
                self._reductions[key] = Reduce(*key)
            self.residents.schedule.ask(self._reductions[key], grads)


def _needs_schedule(buckets: Sequence[Bucket], world: int) -> bool:
    """Whether the unit's gathers go through the schedule.

    Those in shared memory move nothing, but still do, to keep a rank from running ahead of others' writes.
    Uploads gain from the schedule's prefetch too. But the schedule involves all ranks, and one replica must
    be able to run a forward alone. So uploads use it only in a world of one.
    """
    if not buckets:
        return False
    transport = buckets[0].topologies[0].shards
    uploads = any(transport.gathers_in_background(bucket.spec) for bucket in buckets)
    return transport.size > 1 or (world == 1 and uploads)


class Residents:
    """Decides which handles stay gathered, and which unsharded buckets outlast their handles.

    A handle stays until another has to be gathered, and its ancestors stay longer. So the last unit of a
    forward is still there when backward begins, and the root is gathered once a step.

    Note [One copy]: a weight that the program has kept must show what a later forward writes, and the
    reverse. So must a weight in two tied units. A bucket therefore has one unsharded copy at a time. While
    anything needs that copy, further gathers use it too, and refresh all that has no edits.
    """

    def __init__(self, comm: CommContext, schedule: Schedule, executor: Executor, edits: Edits) -> None:
        self.comm, self.schedule, self.executor, self.edits = comm, schedule, executor, edits
        self.access = _READ
        self.has_side_streams = False
        """Whether any forward has been seen to use its weights on a second stream."""
        self.gathered: list[weakref.ref[Handle]] = []
        self.kept: weakref.WeakSet[Bucket] = weakref.WeakSet()
        self.swapped_in: dict[Handle, Callable[[], object]] = {}
        """The units that the program has unsharded outside any forward, with what puts them back."""
        self.reads = Reads(schedule, executor)
        self._waiting: weakref.WeakSet[Handle] = weakref.WeakSet()
        """The handles that await their backward, kept apart so that each gather need not look at them."""

    def read(self, bucket: Bucket, index: int, dtype: torch.dtype) -> Tensor:
        """One parameter outside its unit. A unit that is still gathered may have it."""
        if self.reads.follows_forward and not (index in bucket.adapters or self.comm.lockstep):
            for ref in self.gathered:
                if (handle := ref()) and handle.unsharded and bucket in handle.buckets:
                    full = handle.unsharded[handle.buckets.index(bucket)]
                    if type(full) is Unsharded and full.flat.dtype == dtype and not full.lasting:
                        return at_home(self.executor.devices, full.tensors[index].detach)
        return self.reads.full(bucket, index, dtype)

    # Which stay

    def _live(self) -> list[Handle]:
        return [*(handle for ref in self.gathered if (handle := ref())), *self._waiting]

    def evict(self, *, spare: Container[int] = (), also_in_use: bool = False) -> None:
        """Reshard the gathered handles, but for those whose numbers are in `spare`."""
        if self.reads.kept:
            self.reads.drop()
        kept = []
        for ref in self.gathered:
            if handle := ref():
                if handle.users and also_in_use:
                    handle.reshard()  # Its forward goes on with the same memory.
                if handle.held or handle.users or handle.number in spare:
                    kept.append(ref)
                elif handle.awaits_backward:
                    self._waiting.add(handle)
                elif handle.unsharded is not None:
                    handle.reshard()
        self.gathered = kept

    def backward_is_done(self, handle: Handle) -> None:
        handle.awaits_backward = False
        if handle in self._waiting:
            self._waiting.discard(handle)
            handle.reshard()

    def let_go(self, handles: Iterable[Handle]) -> None:
        for handle in handles:
            handle.held = False
        self.evict()

    def release(self, handle: Handle) -> None:
        """Reshard `handle` now, unless a forward is using them."""
        handle.held = False
        self.backward_is_done(handle)
        self.evict(spare={other.number for ref in self.gathered if (other := ref()) and other is not handle})

    def reshard_holders(self, bucket: Bucket, *, also_in_use: bool) -> None:
        """After a write to the bucket alone."""
        for handle in self.holders_of(bucket):
            if not handle.users:
                self.release(handle)
            elif also_in_use:
                handle.reshard()

    def swap_back(self, handles: Iterable[Handle] | None = None) -> None:
        """Give the modules of `swapped_in` their parameters again, for some units or for all."""
        for handle in list(self.swapped_in) if handles is None else handles:
            if swap_back := self.swapped_in.pop(handle, None):
                swap_back()

    def clear(self, *, also_in_use: bool = False) -> None:
        self.gathered += map(weakref.ref, self._waiting)
        self._waiting.clear()
        for ref in self.gathered:
            if handle := ref():
                handle.awaits_backward = False
                handle.held &= not also_in_use
        self.evict(also_in_use=also_in_use)
        self.drop_unneeded()

    def keep_to_budget(self, needed: list[Unsharded]) -> None:
        """A rank that is short of memory has on the device only the cached weights that are in use."""
        cache = self.executor.cache
        is_short = cache.budget and cache.budget.is_short
        if not (is_short or any(full.parked is not None for full in needed)):
            return
        with Unobserved():
            if is_short:
                at_home(self.executor.devices, functools.partial(cache.park, needed))
            for full in needed:
                at_home(self.executor.devices, full.fetch)

    # Buckets that outlast their handles. See Note [One copy].

    def keep(self, bucket: Bucket) -> None:
        bucket.is_kept = True
        self.kept.add(bucket)

    def holders_of(self, bucket: Bucket) -> list[Handle]:
        return [each for each in self._live() if (each.unsharded or each.users) and bucket in each.buckets]

    def keep_or_drop(self, bucket: Bucket) -> None:
        """For a bucket that has a copy. If it is not kept, no handle may hold it any more."""
        holders = self.holders_of(bucket) if bucket.is_kept else ()
        if any(map(_users, holders)):
            return  # A running forward may yet undo its edits, so they are noted when it ends.
        full = bucket.full
        if full and (indices := full.take_edits()):
            self.edits.note(bucket, indices)
        if holders or bucket.edited or (full and full.is_aliased()):
            self.keep(bucket)
            if not holders:
                self.edits.watch_lent(bucket)
            return
        if bucket.is_kept:
            self.kept.discard(bucket)
        bucket.full, bucket.is_kept, bucket.fingerprints = None, False, {}
        if full and full.refillable and full.empty():
            bucket.shards.emptied = full

    def keeps_using(self, bucket: Bucket, gathered: Unsharded) -> bool:
        """For a bucket that has a copy and was `gathered` again. Returns whether that copy stays in use."""
        self.edits.look_at(bucket)
        full, holders = bucket.full, self.holders_of(bucket)
        if not (full and (holders or bucket.edited or full.is_aliased())):
            bucket.is_kept, bucket.fingerprints = False, {}
            self.kept.discard(bucket)
            return False
        self.keep(bucket)
        # A write reshards all handles, so one that is still gathered has missed none.
        if not any(holder.unsharded for holder in holders):
            with Unobserved():
                at_home(self.executor.devices, full.refresh_from, gathered, bucket.edited)
            bucket.fingerprints = {
                i: before for i, before in bucket.fingerprints.items() if i in bucket.edited
            }
            self.edits.watch_lent(bucket)
        return True

    def drop_unneeded(self) -> None:
        for bucket in list(self.kept):
            self.keep_or_drop(bucket)

    def note_edits(self) -> None:
        """Find the writes through weights that have outlived their forward."""
        self.drop_unneeded()
        for handle in self._live():
            for bucket in handle.buckets:
                full = None if handle.users or bucket.is_kept else bucket.full
                if full and (indices := full.take_edits()):
                    self.edits.note(bucket, indices)

    def any_aliased(self) -> bool:
        """Whether autograd or user code holds on to gathered weights."""
        gathered = (bucket for handle in self._live() for bucket in handle.buckets)
        copies = filter(None, map(_full, [*self.kept, *gathered]))
        return any(not full.sees_writes and full.is_aliased() for full in copies)

    def note_sync(self, *, aliased: bool, gathered: bool) -> None:
        """All ranks have synced. An alias matters only if it was gathered after the last write."""
        self.access = _ALIASED if aliased and (gathered or self.access is _ALIASED) else _READ
