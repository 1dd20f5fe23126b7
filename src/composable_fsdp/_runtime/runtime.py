"""What all units on one set of ranks share: the schedule, the buffers and the work in flight."""

import contextlib
import enum
import weakref
from collections.abc import Iterable, Iterator, Sequence
from types import FrameType
from typing import Any, cast

import torch
from torch import Tensor

from .._errors import ShardingError
from .._torch.autograd import in_backward
from .._torch.frames import RunningCall
from .._torch.tensors import Unobserved
from .._transport.base import Transport
from .._transport.memory import spare_bytes
from .._transport.network import Group, Network
from .._transport.storage import Whole
from .._transport.streams import DeviceStreams, at_home
from .._transport.topology import Topology
from .buckets.aliases import warn_of_aliases
from .buckets.bucket import Bucket
from .schedule.executor import Executor
from .schedule.lockstep import LockstepSchedule
from .schedule.ops import FORWARD_END, IDLE, AllGather, Meet, Read, SmallGather
from .schedule.schedule import Schedule
from .step.backward import Backward
from .step.edits import Edits
from .step.forward import Forward, StepContext
from .step.handle import Handle, Residents
from .step.peer_draws import PeerDraws
from .step.protocols import Observer, RunningForward, StoredParam

_EDITED, _ALIASED, _DREW = 1, 2, 4
_FORWARDS_WITHOUT_BACKWARD = 16
"""After this many the program is taken to be evaluating, and each forward closes its segment."""


class Activity(enum.Enum):
    TRAINING = enum.auto()
    """Anything but the other two: forward, backward, and the program's own code between them."""
    STEPPING = enum.auto()
    """An optimizer's `step` is running."""
    FILLING = enum.auto()
    """A model from the meta device is being filled, from random numbers that all ranks share."""


class Access(enum.Enum):
    WRITABLE = enum.auto()
    """Nothing has been gathered since the last write."""
    READ = enum.auto()
    """Gathered copies may exist, which a write must first drop."""
    ALIASED = enum.auto()
    """Some rank held on to gathered weights when all last met, so a write must wait for all ranks."""


_TRAINING, _STEPPING, _FILLING = Activity
_WRITABLE, _READ, _ALIASED = Access


class RuntimeState:
    """An activity and an access, which change only through these methods.

        TRAINING --start_step--> STEPPING --finish_step, or the step raises--> TRAINING
        STEPPING --closure-----> TRAINING --the block ends or raises---------> STEPPING
        any      --fill--------> FILLING  --the block ends or raises---------> as before

        WRITABLE --note_gather, note_meeting--> READ <--note_meeting--> ALIASED
        any      --allow_writes--> WRITABLE

    torch calls no hook when a step raises. So STEPPING lasts only while that call is on the stack.
    """

    def __init__(self) -> None:
        self._activity, self.access = _TRAINING, _READ
        self._step: RunningCall | None = None
        self._ran_model = False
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
    def half_stepped(self) -> object | None:
        """The parameter that was last written to, if that was by a step which then raised."""
        return self._written() if self._written and self._step and not self.stepping else None

    @property
    def filling(self) -> bool:
        return self._activity is _FILLING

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

    def note_write(self, param: object) -> bool:
        """Returns whether a step is making it."""
        self._written = weakref.ref(param) if self.stepping else None
        return self._written is not None

    @contextlib.contextmanager
    def fill(self) -> Iterator[None]:
        before, self._activity = self._activity, _FILLING
        try:
            yield
        finally:
            self._activity = before

    def note_gather(self) -> None:
        if self.access is _WRITABLE:
            self.access = _READ

    def note_meeting(self, *, aliased: bool, gathered: bool) -> None:
        """An alias matters only if it was gathered after the last write."""
        self.access = _ALIASED if aliased and (gathered or self.access is _ALIASED) else _READ

    def allow_writes(self) -> None:
        self.access = _WRITABLE


class Runtime:
    """Owns the schedule, the gathered weights and the backward of all models on one set of ranks.

    It is made by the first `fully_shard` or `replicate` on those ranks, and is retired when the default
    process group changes. `state` says what the program is doing in between.
    """

    def __init__(self, network: Network) -> None:
        self.network = network
        self.executor = Executor(network, self._flags, self._spare_bytes)
        kind = LockstepSchedule if network.lockstep else Schedule
        self.schedule = kind(network, self.executor, self._segment_closed, self._running_handles)
        self.backward = Backward(
            self.schedule,
            self.executor,
            self._bucket_is_done,
            self._unsynced_backward_is_done,
            self._delivering,
        )
        self.edits = Edits(network.channel, self.executor)
        self.residents = Residents(self._gather, self.edits.note)
        self.step_context = StepContext(network, self.schedule, self.residents, self.edits)
        self.state = RuntimeState()
        self.peer_draws = PeerDraws(network, self.executor.devices)
        self.active: list[RunningForward] = []
        """Outermost first."""
        self.handle_of: weakref.WeakKeyDictionary[Bucket, weakref.ref[Handle]] = weakref.WeakKeyDictionary()
        self.unsharded: dict[Handle, Forward] = {}
        """The units whose weights the program has had swapped in, outside any forward."""
        self.observer: Observer | None = None
        self.retired = False
        self.steps = self.backward_passes = 0
        self._topologies: dict[tuple[Transport, Transport, float | None], Topology] = {}
        self._on_hosts: dict[Topology, Topology] = {}
        self._topology_numbers: dict[object, int] = {}
        self._warned_of_aliases: weakref.WeakSet[object] = weakref.WeakSet()
        self._outdated: list[Bucket] = []
        """Aliased buckets that the running forward has written to."""
        self._at_set_up = 0, 0, 0
        """The steps and backward passes until then, and the segments with a gather since."""
        self._forwards = 0
        self._gathers_in_backward = False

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
        """Collective the first time. For messages beside the buckets', which need no shared storage."""
        shards, replicas = (self.network.transport(group, device, "collectives") for group in groups)
        return self.topology(shards, replicas, groups)

    def everyone(self, device: torch.device) -> Topology:
        return self.connect((Group(self.network.ranks), Group.alone()), device)

    def connect_hosts(self, topology: Topology, groups: tuple[Group, Group]) -> None:
        """Collective. Let numbers from offloaded tensors, such as norms, travel without the device."""
        self._on_hosts[topology] = self.connect(groups, torch.device("cpu"))

    # What tensors and entry points ask for

    @property
    def clock(self) -> int:
        return self.schedule.clock

    def computing(self) -> bool:
        return bool(self.active) or (in_backward() and not self.backward.delivering)

    def meet(self, doing: str, history: int = 0) -> None:
        self.recover()
        self.schedule.ask(Meet(doing, history=history))

    def exchange(self, doing: str, value: Any) -> list[Any]:
        """Meet, and return all ranks' `value`, which must be JSON."""
        self.meet(doing)
        return self.network.channel.exchange(value)

    def stack(
        self, topology: Topology, tensor: Tensor, doing: str, *, across_replicas: bool = False
    ) -> Tensor:
        if (topology.size if across_replicas else topology.shards.size) == 1:
            return tensor.unsqueeze(0)
        self.recover()
        topology = self._on_hosts.get(topology, topology) if tensor.is_cpu else topology
        number, dtype = self.executor.topologies[topology], str(tensor.dtype).removeprefix("torch.")
        stacked: Tensor = self.schedule.ask(
            SmallGather(doing, number, across_replicas, tensor.numel(), dtype), tensor
        )
        return stacked

    def read(self, bucket: Bucket, index: int) -> Tensor:
        self.recover()
        if self.observer:
            self.observer.observe_read(bucket, index)
        if index in bucket.adapters:
            self._gathers_in_backward = True
            return cast(Tensor, self.schedule.ask(Read(bucket.number, index)))
        if bucket.topologies[0].shards.size == 1:
            whole = bucket.shards.parts[index]
        else:
            self._gathers_in_backward = True
            whole = self.schedule.ask(Read(bucket.number, index))
        return bucket.edited.tensors[index].to(whole.device, whole.dtype) if bucket.edited else whole

    def before_write(self, name: str, digest: int, owners: Sequence[StoredParam]) -> bool:
        """Note [Writes wait for readers]: a rank that wrote while another still gathered would serve it
        a mix of old and new weights. The meeting at the end of backward rules that out for an optimizer
        step. Any other write that follows a gather gets a meeting of its own.
        """
        if self.executor.gathered or self.state.access is not Access.WRITABLE:
            self.recover()
            self.reshard()
            self.residents.note_edits()
            has_readers = self.executor.gathered or self.state.access is Access.ALIASED
            if has_readers or (self.edits and self.network.size == 1):
                self.meet("changing parameters in place")
            self.residents.clear(also_in_use=True)
            for streams in self.executor.devices:
                streams.finish_copies()
            self.state.allow_writes()
        if self.executor.cache.is_on:
            for bucket in {owner.bucket for owner in owners if owner.bucket}:
                bucket.note_change()
        if not self.state.filling:
            self.count_write(f"changing {name}", digest)
        return self.residents.has_earlier_aliases()

    def reshard(self, handles: Iterable[Handle] | None = None) -> None:
        """Put the parameters back where `unsharded` has swapped them out, for some units or for all."""
        for handle in list(self.unsharded) if handles is None else handles:
            if forward := self.unsharded.pop(handle, None):
                forward.finish()

    def let_go_of(self, bucket: Bucket) -> None:
        """Its weights may be written unseen, so they must not stay gathered for a later forward."""
        handle = ref() if (ref := self.handle_of.get(bucket)) else None
        if handle and handle.held and not self.computing():
            self.residents.let_go([handle])

    def note_change(self, name: str, digest: int) -> None:
        if not self.observer:  # a joined rank makes these writes one meeting later
            self.count_write(f"changing {name}", digest)

    def require_equal(self, name: str, tensor: Tensor) -> None:
        """Inside `join` there is nothing to compare with: a joined rank is sent the leader's values."""
        if self.network.size > 1 and self.network.has_values and not self.observer:
            self.schedule.checks.note(name, tensor)

    def after_write(self, owners: Sequence[StoredParam]) -> None:
        if self.state.filling or in_backward():
            return
        buckets = [owner.bucket for owner in owners if owner.bucket and owner.bucket.aliased]
        if self.active:
            self._outdated += buckets
        elif self.weights_are_aliased or (buckets and self.network.size == 1):
            self.refresh_aliases(owners)

    def refresh_aliases(self, changed: Sequence[StoredParam]) -> None:
        """Collective. Let the gathered weights that autograd or user code holds see a write."""
        aliased = {
            managed.bucket: managed for managed in changed if managed.bucket and managed.bucket.aliased
        }
        self._gather_aliased(aliased)
        self.schedule.ask(IDLE)
        for bucket, managed in aliased.items():
            if bucket.topologies[0].shards.size == 1 and bucket.computes_in_place:
                continue  # nothing was sent or copied
            # A graph that is about to be dropped costs only one step, which is not worth a warning.
            bucket.first_refresh = min(bucket.first_refresh, bucket.backward_passes)
            lasts = bucket.backward_passes > bucket.first_refresh and bucket.aliased
            if lasts and (model := managed.model()) and model not in self._warned_of_aliases:
                self._warned_of_aliases.add(model)
                warn_of_aliases([bucket for bucket in aliased if bucket.aliased])

    def _gather_aliased(self, buckets: Iterable[Bucket]) -> None:
        stale = {
            bucket: handle for bucket in buckets if bucket.aliased and (handle := self.handle_of[bucket]())
        }
        for handle in dict.fromkeys(stale.values()):
            self.residents.acquire(handle, "an alias of its weights")

    def note_assignment(self, name: str) -> None:
        if self.observer:
            self.observer.observe_assignment(name)

    def count_step(self) -> None:
        self.steps += 1
        self.schedule.clock += 1

    def count_write(self, what: str, digest: int) -> None:
        self.schedule.writes = (self.schedule.writes + digest) % 2**61
        self.schedule.last_write = f"{self.steps} optimizer steps, last {what}"

    def recover(self, *, alone: bool = False) -> None:
        """Clean up after an interrupted forward or backward."""
        self.backward.recover(alone=alone)
        while self.active and not in_backward() and self.active[-1].was_interrupted():
            self.active[-1].unwind()

    # What units report

    def forward_is_done(self, *, recorded: bool) -> None:
        """An outermost forward has returned. `recorded` says whether a backward may follow."""
        if self._outdated:
            outdated, self._outdated = self._outdated, []
            self._gather_aliased(outdated)
        self._forwards += recorded or self._forwards > 0
        self._gathers_in_backward = True
        evaluating = not self._forwards or self._forwards > _FORWARDS_WITHOUT_BACKWARD
        self.schedule.ask(IDLE if evaluating else FORWARD_END)

    def plans_gathers_of(self, handle: Handle) -> bool:
        """Whether this handle's gathers go through the schedule.

        An upload gains from the schedule's prefetch too. But the schedule involves all ranks, and one replica
        must be able to run a forward alone. So uploads use it only in a world of one.
        """
        if not handle.buckets:
            return False
        transport = handle.buckets[0].topologies[0].shards
        return transport.size > 1 or (
            self.network.size == 1 and any(transport.gathers_in_background(s.spec) for s in handle.buckets)
        )

    def _gather(self, handle: Handle, purpose: str) -> list[Whole]:
        transport = handle.buckets[0].topologies[0].shards
        for bucket in handle.buckets:
            if bucket.is_vacant:
                raise ShardingError(
                    f"{handle.name} was cast or moved between a forward and its backward. "
                    "Run the forward again."
                )
        self.state.note_gather()
        if not self.plans_gathers_of(handle):
            with Unobserved():
                shards = [bucket.shards for bucket in handle.buckets]
                return at_home(self.executor.devices, lambda: transport.gather(shards).wait())
        wholes: list[Whole] = self.schedule.ask(AllGather(handle.number, purpose))
        return wholes

    def _spare_bytes(self) -> int | None:
        """For `weight_cache="auto"`, once two steps have run, or eight forwards without one."""
        steps, passes, forwards = self._at_set_up
        self._at_set_up = steps, passes, forwards + 1
        has_trained = min(self.steps - steps, self.backward_passes - passes) >= 2
        if not has_trained and (self.backward_passes > passes or forwards < 8):
            return None
        devices = [streams.device for streams in self.executor.devices] or [torch.device("cpu")]
        return min(spare_bytes(device, self.network.size) for device in devices)

    def units_were_set_up(self) -> None:
        self._at_set_up = self.steps, self.backward_passes, 0
        self.executor.cache.forget_measurement()
        self.executor.reset_cache()

    def _bucket_is_done(self, bucket: Bucket) -> None:
        if (handle := self.handle_of[bucket]()) and handle.awaits_backward:
            self.residents.backward_is_done(handle)

    def _delivering(self, buckets: Sequence[Bucket]) -> None:
        """Ranks that add to different old gradients, as after a `zero_grad` on one, have no one average."""
        self.reshard()
        self.backward_passes += 1
        if not self.observer and (kept := [(b.number, mask) for b in buckets if (mask := b.accumulating())]):
            self.count_write("adding to earlier gradients", hash(tuple(kept)))

    def _unsynced_backward_is_done(self) -> None:
        self._forwards = min(self._forwards, 1)
        if self._gathers_in_backward:
            self.schedule.ask(FORWARD_END)

    # Meetings

    def _running_handles(self) -> set[int]:
        return self.active[0].routes() if self.active and not in_backward() else set()

    def _flags(self) -> int:
        self.residents.note_edits()
        flags = _EDITED * bool(self.edits) | _ALIASED * self.residents.any_aliased()
        return flags | _DREW * bool(self.peer_draws.drawn)

    def _segment_closed(self, hard: bool) -> None:
        self.residents.clear()
        self.state.note_gather()  # other ranks may have, and this one has served them
        if hard:
            self._forwards, self._gathers_in_backward = 0, False
            self.state.note_meeting(aliased=self.weights_are_aliased, gathered=self.executor.gathered)
            if self.observer:
                self.observer.observe_meeting()
        self.executor.segment_closed(hard=hard)
        if self.executor.flags & _EDITED:
            self.edits.merge_all()
        if self.executor.flags & _DREW:
            self.peer_draws.compare()

    @property
    def weights_are_aliased(self) -> bool:
        """Whether any rank held an alias of gathered weights at the last meeting."""
        return bool(self.executor.flags & _ALIASED)
