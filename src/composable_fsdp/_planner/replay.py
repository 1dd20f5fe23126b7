"""Feeds a trace to the runtime's own residents, plan and traffic, as rank 0 of ranks that don't exist."""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._options import ShardingStrategy
from .._runtime.handle import Handle, Residents
from .._runtime.plan import GATHER, READ, REDUCE, Op, Plan
from .._runtime.slab import Slab
from .._runtime.storing import specs_for
from .._runtime.traffic import Traffic
from .._transport.storage import Whole
from .._transport.topology import Topology
from .._transport.watch import Watch
from .events import Call, Event, Kind, Trace
from .job import Job
from .meter import META, Meter
from .skeleton import Bone, Skeleton
from .wire import Sent, dry_transport


class Ledger(Meter):
    """The runtime's memory, which is counted, on top of the activations, which are told."""

    def __init__(self) -> None:
        super().__init__()
        self.label, self.phase = "in_flight", "forward"
        self.restart()

    def restart(self) -> None:
        self.peak, self.peak_phase, self._beside = -1, self.phase, dict[str, int]()
        self.at_peak, self.most = dict[str, int](), Counter[str]()

    def beside(self, **sizes: int) -> None:
        self._beside = sizes
        self.grew()

    def grew(self) -> None:
        for label, size in (*self.by_label.items(), *self._beside.items()):
            self.most[label] = max(self.most[label], size)
        total = self.live + sum(self._beside.values())
        if total > self.peak:
            self.peak, self.peak_phase, self.at_peak = total, self.phase, {**self.by_label, **self._beside}


class _Slab(Slab):
    def receive(self, shard: Tensor, *, now: bool) -> None:
        if self.spec.offload:
            shard.to(self.grad_dtype)  # cast on the device, and then gone to the host
        else:
            super().receive(shard, now=now)


class Replay:
    def __init__(self, skeleton: Skeleton, trace: Trace, job: Job) -> None:
        self.ledger, self.sent = Ledger(), Sent()
        self.handles: dict[Bone, Handle] = {}
        self.places: dict[int, tuple[Slab, int]] = {}
        """Each parameter's slab, and its index there."""
        self._job, self._events = job, trace.events
        self._topology = Topology(
            *(
                dry_transport(size, job.hardware, self.ledger, self.sent)
                for size in (job.shards, job.replicas)
            )
        )
        self._traffic = Traffic(Watch(0, (), 0), lambda: 0)
        self._residents = Residents(self._gather, on_edit=lambda *_: None)
        self._owners: dict[Slab, Handle] = {}
        self._ask: Callable[[Op, Any], Any] = self._list
        self._ops: list[Op] = []
        self._saved: dict[tuple[Call, int], Tensor] = {}
        """Autograd's references to gathered weights."""
        self._store(skeleton)
        self.trained = {event.param for event in trace.events if event.kind is Kind.GRADIENT}
        self._completions = self._find_completions()

    def _store(self, skeleton: Skeleton) -> None:
        job, settings, transport = self._job, self._job.settings(), self._topology.shards
        for bone in skeleton.bones:
            own: list[Slab] = []
            for spots, spec in specs_for(bone.own, settings, transport.tuning):
                shards = transport.private_shards(dataclasses.replace(spec, offload=False))
                shards.spec, params = spec, [spot.tensor for spot in spots]
                grad_dtype = spec.compute_dtype if job.precision.keep_low_precision_grads else spec.dtype
                slab = _Slab(params, shards, [self._topology], grad_dtype, mean=True, local_from=None)
                slab.number = self._traffic.add_route(bone.name, [slab])
                self.places.update({id(param): (slab, index) for index, param in enumerate(params)})
                own.append(slab)
            borrowed = [slab for slab in self._slabs_of(bone) if slab not in own]
            handle = self.handles[bone] = Handle(bone.name, own, borrowed, job.strategy)
            if handle.slabs:
                handle.number = self._traffic.add_route(bone.name, handle.slabs, job.prefetch)
            self._owners.update(dict.fromkeys(own, handle))
        for bone, handle in self.handles.items():
            handle.ancestors = frozenset(self.handles[above].number for above in bone.ancestors())

    def _slabs_of(self, bone: Bone) -> list[Slab]:
        return list(dict.fromkeys(self.places[param][0] for param in bone.params))

    def _find_completions(self) -> dict[int, list[Slab]]:
        """A slab of one parameter is reduced as soon as its gradient is there, and others with their unit."""
        last: dict[Slab, int] = {}
        waiting: defaultdict[Call, set[Slab]] = defaultdict(set)
        for at, event in enumerate(self._events):
            if event.kind is Kind.GRADIENT:
                slab = self.places[event.param][0]
                last[slab] = at
                if event.call and len(slab.params) > 1:
                    waiting[event.call].add(slab)
            elif event.kind is Kind.DONE and event.call:
                slabs = [slab for slab in self._slabs_of(event.call.bone) if slab in waiting[event.call]]
                for slab in reversed(slabs):
                    del last[slab]
                    last[slab] = at
        completions = defaultdict(list)
        for slab, at in last.items():
            completions[at].append(slab)
        return completions

    def run(self, optimizer_temporaries: int) -> None:
        """Leave in `ledger` and `sent` a step that follows the plan, as all but the first do."""
        keeps = self._job.hardware.keeps_buffers
        with torch.no_grad(), self.ledger:
            # Pools that keep their blocks remember the first step, whose messages go one by one.
            self._step(self._improvise if keeps else self._list, optimizer_temporaries)
            plan = Plan(tuple(self._ops), self._traffic.cost_of)
            for _ in range(1 + keeps):
                self.ledger.restart()
                vars(self.sent).update(vars(Sent()))
                self._step(_Follower(plan, self._traffic).ask, optimizer_temporaries)

    def _list(self, op: Op, payload: Any) -> Any:
        self._ops.append(op)
        return []

    def _improvise(self, op: Op, payload: Any) -> Any:
        self._ops.append(op)
        self._traffic.report()
        results = self._traffic.send([op], [payload])
        return results[0]() if results else None

    def _gather(self, handle: Handle, purpose: str) -> list[Whole]:
        transport = self._topology.shards
        if transport.size == 1 and (self._topology.size > 1 or not self._job.offload):
            return transport.gather([slab.shards for slab in handle.slabs]).wait()
        wholes: list[Whole] = self._ask((GATHER, handle.number, purpose), None)
        return wholes

    def _step(self, ask: Callable[[Op, Any], Any], optimizer_temporaries: int) -> None:
        self._ask, ledger = ask, self.ledger
        ledger.phase = "forward"
        for at, event in enumerate(self._events):
            if ask != self._list:
                ledger.beside(activations=event.peak)
                ledger.beside(activations=event.level)
            self._handle(event)
            for slab in self._completions.get(at, ()):
                self._reduce(slab)
        self._traffic.report()
        self._saved.clear()
        self._residents.clear()
        ledger.phase = "optimizer step"
        ledger.beside(activations=self._events[-1].level, optimizer_temporaries=optimizer_temporaries)
        self._traffic.discard()

    def _handle(self, event: Event) -> None:
        kind, call = event.kind, event.call
        if kind is Kind.TURN:
            self.ledger.phase = "backward"
        elif kind is Kind.GRADIENT:
            self._arrive(event)
        elif kind is Kind.READ and self._job.shards > 1:
            slab, index = self.places[event.param]
            self._ask((READ, slab.number, index), None)
        elif call and (handle := self.handles[call.bone]).slabs:
            if kind is Kind.OPEN:
                self._open(call, handle)
            elif kind is Kind.CLOSE:
                handle.users -= 1
            elif kind is Kind.DROP:
                self._saved.pop((call, event.param), None)
            elif kind is Kind.NEED and self._job.strategy is not ShardingStrategy.SHARD_GRAD_OP:
                self._residents.acquire(handle, "backward")

    def _open(self, call: Call, handle: Handle) -> None:
        wholes = self._residents.acquire(handle, "backward" if call.recomputing else "forward")
        handle.users += 1
        stays = handle.strategy is ShardingStrategy.SHARD_GRAD_OP
        handle.awaits_backward |= stays and not call.recomputing
        if wholes and (stays or call.recomputing):
            whole_of = dict(zip(handle.slabs, wholes, strict=True))
            for param in call.bone.params:
                self._saved[call, param] = whole_of[self.places[param][0]].flat.view(-1)

    def _arrive(self, event: Event) -> None:
        slab, index = self.places[event.param]
        if slab.fresh[index] is None:
            cut = slab.spec.layout.cuts[index]
            slab.fresh[index] = torch.empty_strided(
                cut.shape, event.strides or cut.strides, dtype=slab.spec.compute_dtype, device=META
            )

    def _reduce(self, slab: Slab) -> None:
        spec, grads = slab.spec, slab.take_gradients(with_held=False)
        if spec.compute_dtype != spec.reduce_dtype:
            # autograd casts them to the parameters' dtype, unless they are reduced as they are.
            grads = [None if grad is None else grad.to(spec.dtype) for grad in grads]
        if self._owners[slab].awaits_backward:
            self._residents.backward_is_done(self._owners[slab])
        self._ask((REDUCE, slab.number, 0), grads)


class _Follower:
    """The schedule of a rank that needs every op of the plan, in its order."""

    def __init__(self, plan: Plan, traffic: Traffic) -> None:
        self._plan, self._traffic = plan, traffic
        self._cursor = self._sent = 0
        self._payloads: dict[int, Any] = {}
        self._results: dict[int, Callable[[], Any]] = {}

    def ask(self, op: Op, payload: Any) -> Any:
        plan, index = self._plan, self._cursor
        assert plan.ops[index] == op
        self._payloads[index] = payload
        for message in plan.messages[self._sent : plan.due[index]]:
            results = self._traffic.send(
                [plan.ops[i] for i in message], [self._payloads.pop(i, None) for i in message]
            )
            self._results.update(zip(message, results, strict=False))
        self._cursor, self._sent = index + 1, plan.due[index]
        result = self._results.pop(index, None)
        return result() if result else None
