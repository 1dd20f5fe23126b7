"""What all units on one set of ranks share: the schedule, the buffers and the work in flight."""

import contextlib
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._torch.autograd import in_backward
from .._torch.tensors import Unobserved
from .._transport.base import Transport
from .._transport.network import Group, Network
from .._transport.storage import Whole
from .._transport.topology import Topology
from .backward import Backward
from .edits import Edits
from .handle import Handle, Residents
from .lockstep import LockstepSchedule
from .plan import GATHER, MARK, READ, STACK
from .schedule import MEET, REST, Schedule
from .slab import Slab
from .traffic import Traffic

if TYPE_CHECKING:
    from .journal import Journal
    from .slot import Slot
    from .unit import Unit

_EDITED, _ALIASED = 1, 2
_FORWARDS_WITHOUT_BACKWARD = 16
"""After this many the program is taken to be evaluating, and each forward closes its segment."""


class Runtime:
    def __init__(self, network: Network) -> None:
        self.network = network
        self.traffic = Traffic(network.watch, self._flags)
        kind = LockstepSchedule if network.lockstep else Schedule
        self.schedule = kind(network, self.traffic, self._segment_closed, self._running_handles)
        self.backward = Backward(
            self.schedule, self.traffic, self._slab_is_done, self._unsynced_backward_is_done
        )
        self.edits = Edits(network.channel, self.traffic)
        self.residents = Residents(self._gather, self.edits.note)
        self.active: list[Unit] = []
        """The units whose forward is running, outermost first."""
        self.handle_of: weakref.WeakKeyDictionary[Slab, weakref.ref[Handle]] = weakref.WeakKeyDictionary()
        self.journal: Journal | None = None
        self.stepping = self.filling = False
        self.retired = False
        """Whether the default process group has changed since this was made."""
        self.steps = 0
        self.inner_steps = 0
        """How many optimizer steps are running inside the outermost."""
        self._topologies: dict[tuple[Transport, Transport], Topology] = {}
        self._topology_numbers: dict[object, int] = {}
        self._still_read = False
        """Whether some rank held an alias of gathered weights when all last met."""
        self._writable = False
        """Whether nothing has been gathered since the last write."""
        self._outdated: list[Slab] = []
        """Aliased slabs that the running forward has written to."""
        self._forwards = 0
        self._gathers_in_backward = False

    def __deepcopy__(self, memo: dict[int, Any]) -> "Runtime":
        return self

    def topology(self, shards: Transport, replicas: Transport, groups: tuple[Group, Group]) -> Topology:
        topology = self._topologies.setdefault((shards, replicas), Topology(shards, replicas))
        numbers = self._topology_numbers
        self.traffic.topologies[topology] = numbers.setdefault((groups, shards.device), len(numbers))
        return topology

    # What tensors and entry points ask for

    def computing(self) -> bool:
        return bool(self.active) or (in_backward() and not self.backward.delivering)

    def meet(self, doing: str) -> None:
        self.recover()
        self.schedule.ask((MEET, doing))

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
        number, dtype = self.traffic.topologies[topology], str(tensor.dtype).removeprefix("torch.")
        stacked: Tensor = self.schedule.ask(
            (STACK, doing, number, across_replicas, tensor.numel(), dtype), tensor
        )
        return stacked

    def read(self, slab: Slab, index: int) -> Tensor:
        self.recover()
        if slab.topologies[0].shards.size == 1:
            whole = slab.shards.parts[index]
        else:
            self._gathers_in_backward = True
            whole = self.schedule.ask((READ, slab.number, index))
        return slab.edited.tensors[index].to(whole.device, whole.dtype) if slab.edited else whole

    def before_write(self, name: str, digest: int) -> bool:
        """Note [Writes wait for readers]: a rank that wrote while another still gathered would serve it
        a mix of old and new weights. The meeting at the end of backward rules that out for an optimizer
        step. Any other write that follows a gather gets a meeting of its own.
        """
        if self.traffic.gathered or not self._writable:
            self.recover()
            self.residents.note_edits()
            if self.traffic.gathered or self._still_read or (self.edits and self.network.size == 1):
                self.meet("changing parameters in place")
            self.residents.clear(also_in_use=True)
            for transport, _ in self._topologies:
                transport.copier.finish()
            self._still_read, self._writable = False, True
        if not self.filling:
            self.count_write(f"changing {name}", digest)
        return self.residents.has_earlier_aliases()

    def before_gradient_write(self, name: str, digest: int) -> None:
        if not self.journal:  # a joined rank makes these writes one meeting later
            self.count_write(f"changing {name}.grad", digest)

    def after_write(self, owners: Sequence["Slot"]) -> None:
        if self.filling or in_backward():
            return
        slabs = [owner.slab for owner in owners if owner.slab and owner.slab.aliased]
        if self.active:
            self._outdated += slabs
        elif self.weights_are_aliased or (slabs and self.network.size == 1):
            self.refresh_aliases(slabs)

    def refresh_aliases(self, slabs: Iterable[Slab]) -> None:
        """Collective. Let the gathered weights that autograd or user code holds see a write."""
        self._gather_aliased(slabs)
        self.schedule.ask(REST)

    def _gather_aliased(self, slabs: Iterable[Slab]) -> None:
        stale = {slab: handle for slab in slabs if slab.aliased and (handle := self.handle_of[slab]())}
        for handle in dict.fromkeys(stale.values()):
            self.residents.acquire(handle, "an alias of its weights")

    def note_assignment(self, name: str) -> None:
        if self.journal:
            self.journal.observe_assignment(name)

    def count_write(self, what: str, digest: int) -> None:
        self.schedule.writes = (self.schedule.writes + digest) % 2**61
        self.schedule.last_write = f"{self.steps} optimizer steps, last {what}"

    def recover(self, *, alone: bool = False) -> None:
        """Clean up after an interrupted forward or backward."""
        self.backward.recover(alone=alone)
        while self.active and not in_backward() and self.active[-1].is_abandoned():
            self.active[-1].abandon()

    @contextlib.contextmanager
    def while_filling(self) -> Iterator[None]:
        self.filling = True
        try:
            yield
        finally:
            self.filling = False

    # What units report

    def forward_is_done(self, *, recorded: bool) -> None:
        """An outermost forward has returned. `recorded` says whether a backward may follow."""
        if self._outdated:
            outdated, self._outdated = self._outdated, []
            self._gather_aliased(outdated)
        self._forwards += recorded or self._forwards > 0
        self._gathers_in_backward = True
        evaluating = not self._forwards or self._forwards > _FORWARDS_WITHOUT_BACKWARD
        self.schedule.ask(REST if evaluating else MARK)

    def plans_gathers_of(self, handle: Handle) -> bool:
        """A plan prefetches offloaded weights too, but binds all ranks, and a replica must run alone."""
        if not handle.slabs:
            return False
        transport = handle.slabs[0].topologies[0].shards
        return transport.size > 1 or (
            self.network.size == 1 and any(transport.gathers_in_background(s.spec) for s in handle.slabs)
        )

    def _gather(self, handle: Handle, purpose: str) -> list[Whole]:
        transport, self._writable = handle.slabs[0].topologies[0].shards, False
        if not self.plans_gathers_of(handle):
            with Unobserved():
                return transport.gather([slab.shards for slab in handle.slabs]).wait()
        wholes: list[Whole] = self.schedule.ask((GATHER, handle.number, purpose))
        return wholes

    def _slab_is_done(self, slab: Slab) -> None:
        if (handle := self.handle_of[slab]()) and handle.awaits_backward:
            self.residents.backward_is_done(handle)

    def _unsynced_backward_is_done(self) -> None:
        self._forwards = min(self._forwards, 1)
        if self._gathers_in_backward:
            self.schedule.ask(MARK)

    # Meetings

    def _running_handles(self) -> set[int]:
        units = self.active[0].tree() if self.active and not in_backward() else ()
        return {unit.handle.number for unit in units}

    def _flags(self) -> int:
        self.residents.note_edits()
        return _EDITED * bool(self.edits) | _ALIASED * self.residents.any_aliased()

    def _segment_closed(self, hard: bool) -> None:
        self.residents.clear()
        self._writable = False
        if hard:
            self._forwards, self._gathers_in_backward = 0, False
            self._still_read = bool(self.traffic.flags & _ALIASED) and (
                self._still_read or self.traffic.gathered
            )
            if self.journal:
                self.journal.entries = []
        self.traffic.segment_closed(hard=hard)
        if self.traffic.flags & _EDITED:
            self.edits.merge_all()

    @property
    def weights_are_aliased(self) -> bool:
        """Whether any rank held an alias of gathered weights at the last meeting."""
        return bool(self.traffic.flags & _ALIASED)


_runtimes: dict[object, Runtime] = {}
_xla_runtimes: dict[torch.device, Runtime] = {}
_world: weakref.ref[dist.ProcessGroup] | None = None
_CONNECTING = "connecting to the other ranks, to shard a module"


def live_runtimes() -> list[Runtime]:
    return [*_runtimes.values(), *_xla_runtimes.values()]


def runtime_for(ranks: Sequence[int], device: torch.device, group: dist.ProcessGroup | None) -> Runtime:
    """The runtime of these ranks. It lasts as long as the default process group, and serves all models."""
    global _world
    if device.type == "xla":
        from .._transport.xla_network import XlaNetwork

        if device not in _xla_runtimes:
            _xla_runtimes[device] = Runtime(XlaNetwork(ranks, None, _CONNECTING))
        return _xla_runtimes[device]
    world = dist.group.WORLD if dist.is_initialized() else None
    if (_world is not None and _world() is None) or (_world and _world()) is not world:
        while _runtimes:
            runtime = _runtimes.popitem()[1]
            runtime.retired = True
            runtime.network.close()
        _world = None if world is None else weakref.ref(world)
    key = tuple(sorted(ranks))
    if key not in _runtimes:
        _runtimes[key] = Runtime(Network(key, group, _CONNECTING))
    return _runtimes[key]
