"""What all units on one set of ranks share: the schedule, the buffers and the work in flight."""

import contextlib
import enum
import operator
import warnings
import weakref
from collections.abc import Iterable, Iterator, Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from .._errors import ShardingError, name_ranks
from .._torch.autograd import after_backward, in_backward
from .._torch.frames import RunningCall
from .._torch.modules import untraced
from .._torch.tensors import bump_versions
from .._transport.base import Transport
from .._transport.context import CommContext, Group
from .._transport.streams import DeviceStreams, refuse_capture
from .._transport.topology import Topology
from .buckets.bucket import Bucket
from .schedule.checks import LateChecks
from .schedule.executor import Executor
from .schedule.ops import IDLE, SmallGather, SyncPoint
from .schedule.schedule import Schedule
from .step.backward import Backward
from .step.edits import Edits
from .step.handle import Access, Handle, Residents
from .step.own_collectives import OwnCollectives
from .step.peer_draws import PeerDraws
from .step.protocols import Observer, RunningForward, StoredParam

_EDITED, _HAS_ALIASES, _DREW, _WROTE_REPLICAS = 1, 2, 4, 8
_key, _bucket = operator.attrgetter("key"), operator.attrgetter("bucket")


class Activity(enum.Enum):
    TRAINING = enum.auto()
    """Anything but the other two: forward, backward, and the program's own code between them."""
    STEPPING = enum.auto()
    """An optimizer's `step` is running."""
    MATERIALIZING = enum.auto()
    """A model from the meta device is being materialized, from random numbers that all ranks share."""


_TRAINING, _STEPPING, _MATERIALIZING = Activity


class RuntimeState:
    """What the program is doing to the stored weights. It changes only through these methods.

        TRAINING --start_step---> STEPPING      --finish_step, or the step raises--> TRAINING
        STEPPING --closure------> TRAINING      --the block ends or raises---------> STEPPING
        any      --materialize--> MATERIALIZING --the block ends or raises---------> as before

    torch calls no hook when a step raises. So STEPPING lasts only while that call is on the stack.
    """

    def __init__(self) -> None:
        self._activity = _TRAINING
        self._step: RunningCall | None = None
        self._ran_model = False
        self.in_hooks = False
        """Whether the step is running the program's hooks, before or after the optimizer's own code."""
        self._written: weakref.ref[object] | None = None

    @property
    def activity(self) -> Activity:
        if self._activity is _STEPPING and not (self._step and self._step.is_running()):
            self._activity = _TRAINING
        return self._activity

    @property
    def stepping(self) -> bool:
        return self._activity is _STEPPING and self.activity is _STEPPING

    @property
    def updating(self) -> bool:
        """Whether a step is running that has not run the model, and so has seen no rank's own batch."""
        return self._activity is _STEPPING and not self._ran_model and self.activity is _STEPPING

    @property
    def in_optimizer(self) -> bool:
        return not self.in_hooks and self.updating

    @property
    def half_stepped(self) -> object | None:
        """The parameter that was last written to, if that was by a step which then raised."""
        return self._written() if self._written and self._step and not self.stepping else None

    @property
    def materializing(self) -> bool:
        return self._activity is _MATERIALIZING

    def start_step(self, frame: FrameType) -> bool:
        """Returns False if `frame` runs inside another step, as that of a base class or a wrapper."""
        if self._activity is _STEPPING and self._step and self._step.encloses(frame):
            return False
        self._activity, self._step = _STEPPING, RunningCall(frame)
        self._ran_model, self._written = False, None
        return True

    def finish_step(self, frame: FrameType) -> bool:
        """Returns whether this was the outermost step."""
        if self._step and self._step.encloses(frame):
            return False
        self._activity, self._step = _TRAINING, None
        return True

    @contextlib.contextmanager
    def closure(self) -> Iterator[None]:
        """A step calls the program back, which then does what it would do outside the step."""
        before = self._activity, self._step, self._ran_model, self._written
        self._activity, self._step = _TRAINING, None
        try:
            yield
        finally:
            self._activity, self._step, self._ran_model, self._written = before

    def note_forward(self) -> None:
        self._ran_model = True

    def note_write(self, param: object) -> None:
        self._written = weakref.ref(param) if self.stepping else None

    @contextlib.contextmanager
    def materialize(self) -> Iterator[None]:
        before, self._activity = self._activity, _MATERIALIZING
        try:
            yield
        finally:
            self._activity = before


class Runtime:
    """Owns the schedule, the gathered weights and the backward of all models on one set of ranks.

    It is made by the first `fully_shard` or `replicate` on those ranks, and is retired when the default
    process group changes. `state` says what the program is doing in between.
    """

    def __init__(
        self, comm: CommContext, schedule: type[Schedule] = Schedule, checks: type[LateChecks] = LateChecks
    ) -> None:
        self.comm = comm
        self.executor = Executor(comm, checks(comm))
        self.schedule = schedule(comm, self.executor, self)
        self.edits = Edits(comm, self.executor)
        self.residents = Residents(comm, self.schedule, self.executor, self.edits)
        self.backward = Backward(self.residents)
        self.state = RuntimeState()
        self.peer_draws = PeerDraws(comm, self.executor.devices)
        self.own_collectives = OwnCollectives()
        self.active: list[RunningForward] = []
        """Outermost first."""
        self.observer: Observer | None = None
        self.retired = False
        self._topologies: dict[tuple[Transport, Transport, float | None], Topology] = {}
        self._on_hosts: dict[Topology, Topology] = {}
        self._topology_numbers: dict[object, int] = {}
        self._warned_of_aliases: weakref.WeakSet[object] = weakref.WeakSet()
        self._has_merged = False
        """Whether `merge_late_edits` has synced in this iteration."""
        self._changed_in_hooks: list[StoredParam] = []
        """The parameters that gradients' hooks have written to, until their aliases are refreshed."""
        comm.watchdog.step = self

    def __deepcopy__(self, memo: dict[int, Any]) -> "Runtime":
        return self

    def topology(
        self,
        shards: Transport,
        replicas: Transport,
        groups: tuple[Group, Group],
        divisor: float | None = None,
    ) -> Topology:
        topology = self._topologies.setdefault(
            (shards, replicas, divisor), Topology(shards, replicas, groups[0].ranks, divisor)
        )
        numbers = self._topology_numbers
        self.executor.topologies[topology] = numbers.setdefault((groups, shards.device), len(numbers))
        if isinstance(shards.streams, DeviceStreams) and shards.streams not in self.executor.devices:
            self.executor.devices.append(shards.streams)
        return topology

    def connect(self, groups: tuple[Group, Group], device: torch.device) -> Topology:
        """A topology for messages other than buckets, which need no shared memory. Collective at first."""
        shards, replicas = (self.comm.transport(group, device, "collectives") for group in groups)
        return self.topology(shards, replicas, groups)

    def everyone(self, device: torch.device) -> Topology:
        return self.connect((Group(self.comm.ranks), Group.alone()), device)

    def connect_hosts(self, topology: Topology, groups: tuple[Group, Group]) -> None:
        """Collective. Let numbers from offloaded tensors, such as norms, travel without the device."""
        self._on_hosts[topology] = self.connect(groups, torch.device("cpu"))

    # What tensors and entry points ask for

    @property
    def clock(self) -> int:
        return self.schedule.writes.clock

    def computing(self) -> bool:
        return bool(self.active) or (in_backward() and not self.backward.delivering)

    def sync_ranks(self, doing: str, history: int = 0) -> None:
        self.recover()
        self._note_barrier()
        self.schedule.ask(SyncPoint(doing, history=history))

    def exchange(self, doing: str, value: Any) -> list[Any]:
        """Sync the ranks, and return all ranks' `value`, which must be JSON."""
        self.sync_ranks(doing)
        return self.comm.control.exchange(value)

    def stack(
        self, topology: Topology, tensor: Tensor, doing: str, *, across_replicas: bool = False, key: int = 0
    ) -> Tensor:
        if (topology.size if across_replicas else topology.shards.size) == 1:
            return tensor.unsqueeze(0)
        self.recover()
        topology = self._on_hosts.get(topology, topology) if tensor.is_cpu else topology
        number, dtype = self.executor.topologies[topology], str(tensor.dtype).removeprefix("torch.")
        stacked: Tensor = self.schedule.ask(
            SmallGather(doing, number, across_replicas, tensor.numel(), dtype), tensor
        )
        if not self.observer:  # See `note_change`.
            self.schedule.writes.count_reduction(key)
        return stacked

    def read(self, bucket: Bucket, index: int, *, casts: bool = False) -> Tensor:
        """A parameter outside its unit. If it `casts`, in the dtype that the unit computes in."""
        self.recover()
        if self.observer:
            self.observer.observe_read(bucket, index, casts=casts)
        is_sealed = bucket.number in self.executor.local_writes.seals
        reads, is_current = self.residents.reads, True
        if is_sealed and reads.follows_forward and (handle := bucket.handle()) and not in_backward():
            is_current = self.take_local_write(handle, bucket, may_sync=False)  # One rank alone may read.
        is_plain = index not in bucket.adapters
        dtype = bucket.spec.compute_dtype if casts and is_plain else bucket.spec.dtype
        full = self.residents.read(bucket, index, dtype) if is_current else reads.full(bucket, index, dtype)
        self.edits.look_at(bucket)
        if bucket.full and index in bucket.edited and is_plain:
            return bucket.full.tensors[index].to(full.device, dtype)
        return full

    def before_write(
        self,
        name: str,
        owners: Sequence[StoredParam],
        versioned: Sequence[StoredParam] = (),
        *,
        counted: bool = True,
    ) -> None:
        """Make it safe to write the local shards of `owners`, and record the write.

        Note [Writes wait for readers]: a rank that wrote while another still gathered would give it a mix of
        old and new weights. The sync point at the end of backward rules that out for an optimizer step. Any
        other write that follows a gather gets a sync point of its own.
        """
        residents = self.residents
        self.state.note_write(owners[0])
        buckets: set[Bucket] = set(filter(None, map(_bucket, owners)))
        if self.active or residents.kept:  # What has been edited so far comes before this write.
            for bucket in buckets:
                self.edits.look_at(bucket)
        self._wait_for_readers()
        if self.edits.pending:
            for bucket in buckets:
                self.edits.before_write(bucket)
        if self.executor.cache.is_on:
            for bucket in buckets:
                bucket.note_change()
        if counted and not self.state.materializing:
            self.schedule.writes.count(f"changing {name}", sum(map(_key, owners)))
        if residents.kept:
            for owner in versioned:
                owner.outdate()
        else:
            bump_versions([owner.mirror for owner in versioned if owner.mirror is not None])

    def _wait_for_readers(self, *, must_sync: bool = False) -> None:
        """Collective if any rank may still read the weights. See Note [Writes wait for readers]."""
        residents = self.residents
        if must_sync or self.executor.gathered or residents.access is not Access.WRITABLE:
            self.recover()
            residents.swap_back()
            residents.note_edits()
            has_readers = self.executor.gathered or residents.access is Access.ALIASED
            if must_sync or has_readers or (self.edits.pending and self.comm.size == 1):
                self.sync_ranks("changing parameters in place")
            residents.clear(also_in_use=True)
            for streams in self.executor.devices:
                streams.finish_copies()
            residents.access = Access.WRITABLE

    def merge_late_edits(self) -> None:
        """Before a step, which may read a weight before it writes any. Collective if any rank has aliases."""
        if self.weights_are_aliased and not self._has_merged:
            self._wait_for_readers(must_sync=not self.observer)  # A joined rank follows only usual syncs.
            self._has_merged = True

    def let_go_of(self, bucket: Bucket) -> None:
        """The bucket may now be written unseen, so its unit must not stay gathered for a later forward."""
        if not self.computing():
            self.edits.look_at(bucket)  # An edit that came before such a write must not undo it.
        self.residents.reads.follows_forward = False
        self.residents.reads.drop()
        if (handle := bucket.handle()) and handle.held and not self.computing():
            self.residents.let_go([handle])
        if not self.comm.lockstep:
            self.executor.local_writes.lend(bucket)
        if bucket.spec.offload and self.executor.gathered:
            for streams in self.executor.devices:
                streams.finish_copies()

    def take_local_write(self, handle: Handle, bucket: Bucket, *, may_sync: bool = True) -> bool:
        """A sealed bucket is needed: drop what was gathered ahead of a write. See Note [Local writes].

        Returns False if its unit may still have old weights, since only a sync point could drop them.
        """
        local_writes = self.executor.local_writes
        if is_written := local_writes.was_written(bucket):
            bucket.reads.clear()
        if is_written and handle.is_scheduled and local_writes.is_armed:
            if not may_sync:
                return False
            self.sync_ranks(f"changing {handle.name} through to_local()")
        if bucket.full and (is_written or not handle.is_scheduled):
            self.residents.reshard_holders(bucket, also_in_use=is_written)
        if not (handle.is_scheduled or bucket.shards.is_aliased()):
            del local_writes.seals[bucket.number]
        elif is_written:
            local_writes.seal(bucket)
        return True

    def _note_barrier(self) -> None:
        """An outermost forward ends, or the program has the ranks sync."""
        local_writes = self.executor.local_writes
        if local_writes.seals:
            local_writes.before_barrier()
        local_writes.called.clear()

    def note_change(self, name: str, digest: int) -> None:
        if not self.observer:  # a joined rank makes these writes one sync point later
            self.schedule.writes.count(f"changing {name}", digest)

    def note_write(self, name: str, key: int, digest: int, *, to_gradient: bool) -> None:
        if not (self.state.materializing or (to_gradient and self.observer)):
            what = f"changing {name}.grad" if to_gradient else f"changing {name}"
            self.schedule.writes.count_write(what, key, digest, to_gradient=to_gradient)

    def note_scaling(self, name: str, digest: int) -> None:
        if not self.observer:
            self.schedule.writes.count(f"changing {name}", digest)
            self.schedule.writes.renew_gradients(digest)

    def version_of(self, key: int, *, of_gradient: bool) -> int:
        return self.schedule.writes.version_of(key, of_gradient=of_gradient)

    def require_equal(self, name: str, tensor: Tensor, key: int = 0) -> None:
        """Have the ranks compare `tensor` later, except in `join`, where joined ranks get the leader's."""
        if self.comm.size > 1 and (self.comm.has_values or self.comm.lockstep) and not self.observer:
            self.schedule.checks.note(name, tensor, key)

    def after_write(self, owners: Sequence[StoredParam]) -> None:
        if self.state.materializing or (in_backward() and not self.backward.delivering):
            return
        written = (owner.bucket for owner in owners if owner.bucket)
        buckets = [
            bucket for bucket in written if bucket.is_kept and bucket.full and not bucket.full.sees_writes
        ]
        if self.active:
            self._gather_aliased(buckets)
        elif self.weights_are_aliased or (buckets and self.comm.size == 1):
            self.refresh_aliases(owners)
        else:  # These need no message, so the other ranks need not know of the alias.
            for handle in {bucket.handle() for bucket in buckets if bucket.is_read_alone} - {None}:
                handle.unshard("an alias of its weights")

    def refresh_aliases(self, changed: Sequence[StoredParam]) -> None:
        """Collective. Let the gathered weights that autograd or user code holds see a write."""
        if in_backward():  # Each parameter may have a hook that steps it. One refresh after all is enough.
            self._changed_in_hooks += changed
            after_backward(self._refresh_after_hooks)
        else:
            self._refresh(changed)

    @untraced
    def _refresh_after_hooks(self) -> None:
        changed, self._changed_in_hooks = self._changed_in_hooks, []
        if changed:
            self._refresh(changed)

    def _refresh(self, changed: Sequence[StoredParam]) -> None:
        aliased = {
            managed.bucket: managed for managed in changed if managed.bucket and managed.bucket.is_kept
        }
        self._gather_aliased(aliased)
        self.schedule.ask(IDLE)
        for bucket, managed in aliased.items():
            if bucket.topologies[0].shards.size == 1 and bucket.computes_in_place:
                continue  # nothing was sent or copied
            # A graph that is about to be dropped costs only one step, which is not worth a warning.
            bucket.first_refresh = min(bucket.first_refresh, bucket.backward_passes)
            lasts = bucket.backward_passes > bucket.first_refresh and bucket.is_kept
            if lasts and (model := managed.model()) and model not in self._warned_of_aliases:
                self._warned_of_aliases.add(model)
                name = self.executor.routes[bucket.number].name
                warnings.warn(
                    f"A tensor or an autograd graph still refers to a gathered weight of {name}. So that "
                    "unit is gathered once more after each change to the weights, which costs time and "
                    "memory. Keep the parameter itself or a clone of the weight, and drop old graphs.",
                    stacklevel=2,
                )

    def _gather_aliased(self, buckets: Iterable[Bucket]) -> None:
        handles = dict.fromkeys(filter(None, (bucket.handle() for bucket in buckets if bucket.is_kept)))
        needs = {tuple(each.number for each in handle.buckets if each.is_kept): handle for handle in handles}
        for numbers in self.schedule.may_gather(list(needs)):
            needs[numbers].unshard("an alias of its weights")

    def note_assignment(self, name: str) -> None:
        if self.observer:
            self.observer.observe_assignment(name)

    def look_at_gradients(self) -> None:
        """The program is about to read or set a `.grad`, which must have all backward passes so far."""
        executor, is_in_backward = self.executor, in_backward() and not self.backward.delivering
        executor.cache.gradients_were_read |= bool(executor.cache.passes) or is_in_backward
        if (executor.held_back.held_as or executor.cache.holding) and not in_backward():
            self.backward.recover()  # Part of a backward that raised may be held back.
        if not executor.held_back.overdue:
            return
        if is_in_backward:
            raise ShardingError(
                "A .grad is read in the middle of backward, and memory= has held back earlier micro-batches' "
                "gradients. Read it after backward, or in every step, so that none are held back."
            )
        self.backward.complete_gradients()

    def count_step(self) -> None:
        self.look_at_gradients()
        if (cache := self.executor.cache).budget:
            cache.budget.step_starts()
            if not (self.executor.gathered or any(ref() for ref in self.residents.gathered)):
                cache.drop_what_changes()
        self.schedule.writes.steps += 1
        self.schedule.writes.clock += 1

    def recover(self, *, alone: bool = False) -> None:
        """Clean up after an interrupted forward or backward. Each entry point begins with this."""
        refuse_capture(self.executor.devices)
        self.backward.recover(alone=alone)
        while self.active and not in_backward() and self.active[-1].was_interrupted():
            self.active[-1].unwind()

    # What units report

    def forward_is_done(self, *, recorded: bool) -> None:
        self._note_barrier()
        self.schedule.checks.download()  # before the loss, which often takes the most memory
        self.schedule.end_forward(recorded=recorded)

    # What the watchdog asks

    def why_left(self) -> str | None:
        return self.schedule.left or self.backward.why_left()

    def is_in_own_collectives(self) -> bool:
        own = self.own_collectives
        return own.have_run() or bool(own.had_run and (self.active or self.backward.is_running))

    def waits_in_vain(self) -> str | None:
        own = self.own_collectives
        if missing := own.without_batch and own.without_batch & own.running_peers():
            return (
                f"waiting in a collective of the model's own for {name_ranks(missing)}. Ranks that share "
                "collectives in forward must give accumulate equally many batches"
            )
        return None

    # What the schedule asks

    def running_handles(self) -> set[int]:
        return self.active[0].routes() if self.active and not in_backward() else set()

    def flags(self) -> int:
        self.residents.note_edits()
        flags = _EDITED if self.edits.pending else 0
        if self.residents.any_aliased():
            flags |= _HAS_ALIASES
        if self.peer_draws.drawn:
            flags |= _DREW
        if self.edits.written_replicas:
            flags |= _WROTE_REPLICAS
        return flags

    def iteration_closed(self, *, hard: bool) -> None:
        residents = self.residents
        residents.clear()
        self._has_merged = False
        if residents.access is Access.WRITABLE:
            residents.access = Access.READ  # Other ranks may have gathered, with this one taking part.
        if hard:
            residents.reads.follows_forward = self.own_collectives.ran_since_sync = False
            residents.note_sync(aliased=self.weights_are_aliased, gathered=self.executor.gathered)
            if self.observer:
                self.observer.observe_sync()
        self.executor.iteration_closed(hard=hard)
        if self.schedule.flags & _EDITED:
            self.edits.merge_all()
            residents.drop_unneeded()
        if self.schedule.flags & _DREW:
            self.peer_draws.compare()
        if hard and self.schedule.flags & _WROTE_REPLICAS:
            self.edits.share_written_replicas()

    @property
    def weights_are_aliased(self) -> bool:
        """Whether any rank held an alias of gathered weights at the last sync point."""
        return bool(self.schedule.flags & _HAS_ALIASES)
