"""Turns ops into calls of a transport, and keeps the reductions that are in flight."""

import functools
import itertools
import operator
import weakref
from collections import deque
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from ..._torch.modules import profiling
from ..._transport.base import Gradients, Pending, Reduced, Transport
from ..._transport.context import CommContext
from ..._transport.levels import TwoLevelTransport
from ..._transport.solo import VisibleTransport
from ..._transport.storage import BucketSpec, Kept, Shards, Unsharded
from ..._transport.streams import DeviceStreams, holding
from ..._transport.topology import Topology
from ..buckets.bucket import Bucket
from ..memory.cache import WeightCache
from ..memory.choice import Use
from ..memory.size import CacheSize
from .checks import LateChecks
from .held_back import HeldBack
from .local_writes import LocalWrites
from .ops import FIRST_LEVEL, AllGather, ModelOp, Op, Read, Reduce, SmallGather
from .routes import Route, UnitRoute
from .shortage import Shortage
from .spans import Named, Tracer, traced

T = TypeVar("T")

_IN_FLIGHT = 2
"""How many reductions may be in flight, unless together they are within `Tuning.slack_bytes`."""


def _shards_of(transport: Transport, routes: Iterable[Route]) -> list[Shards]:
    """A rank that has dropped a bucket takes part with zeros."""
    shards = []
    for route in routes:
        bucket = route.bucket()
        if bucket and not bucket.is_vacant:
            shards.append(bucket.shards)
        else:
            shards.append(transport.private_shards(route.spec))
    return shards


class _Reduction:
    """Gradients on their way: summed within the shard group, then across the replicas, then downloaded.

    On an accelerator all stages are queued at once, on side streams, so that the computation waits for
    none of them before `wait`. Elsewhere a wait blocks the host, and so is put off for as long as it can be.
    """

    def __init__(
        self,
        topology: Topology,
        routes: list[Route],
        specs: Sequence[BucketSpec],
        start: Callable[[float], Pending[Reduced]],
        size: int,
        *,
        is_held_back: bool = False,
    ) -> None:
        """`start` takes the scale of the first stage. One that `is_held_back` has no other stage."""
        shards, replicas = topology.shards, topology.replicas
        self.routes, self.size, self.is_held_back = routes, size, is_held_back
        self.message = 0
        has_many = len(specs) > 1 or bool(specs[0].layout.runs)
        self.is_unit = has_many and size > shards.tuning.message_bytes
        """Whether it has a whole unit's large gradients. Such a reduction uses up the in-flight limit."""
        # float16 is divided before either sum, which could overflow. An all-reduce only sums, so a replica
        # divides in the copy that makes its message.
        divides_first = torch.float16 in map(_reduce_dtype, specs) or topology.divisor
        if not routes[0].mean:
            scale = self._scale = 1.0
        elif divides_first or (shards.size == 1 and not shards.lazy):
            scale, self._scale = 1 / (topology.divisor or topology.size), 1.0
        else:
            scale, self._scale = 1 / shards.size, 1 / replicas.size
        first = self._pending = start(scale)
        self.replicas = replicas if replicas.size > 1 and not is_held_back else None
        """Until the second stage has started."""
        self._specs, self._streams = specs, shards.streams
        self._downloads = any(map(_is_offloaded, specs)) and not is_held_back
        # See Note [Memory belongs to a stream]. A wait holds the message that was sent.
        self._held = [*first.waits, first.value] if self._streams.asynchronous else []
        self.releases = first.value.releases
        if self.replicas and (self._streams.asynchronous or shards.size == 1):
            self.sum_replicas(self.replicas)
        if self._downloads and self._streams.asynchronous:
            self._download()

    def sum_replicas(self, replicas: Transport) -> None:
        """Start the second stage. All ranks must do so at the same point among their messages."""
        with self._streams.aside("relay"):
            reduced, self.replicas = self._pending.wait(), None
            if self._held and not self.releases:
                self.releases.append(holding(self._streams.mark(), self._held[:-1]))
                self._held = [reduced]
            waits = [
                replicas.all_reduce(local_shard, self._scale)
                for local_shard in reduced.buffers
                if local_shard.numel()
            ]
        self._pending = Pending(reduced, waits)

    def release(self) -> None:
        """Wait for the first of several stages, which frees the full gradients. The rest is small."""
        while self.releases:
            self.releases.pop()()
            self.is_unit = False

    def _download(self) -> None:
        self._downloads, streams = False, self._streams
        with streams.aside("download"):
            shards = [
                streams.download(shard, spec.grad_dtype, pin=spec.pin) if spec.offload else shard
                for shard, spec in zip(self._pending.wait().shards, self._specs, strict=True)
            ]
            self._pending = Pending(Reduced(shards, []), [streams.mark()])

    def wait(self) -> list[Tensor]:
        """Each bucket's reduced shard. An offloaded one is on the host, and ready after `finish_copies`."""
        if self.replicas:
            self.sum_replicas(self.replicas)
        if self._downloads:
            self._download()
        return self._pending.wait().shards


_is_offloaded, _reduce_dtype = operator.attrgetter("offload"), operator.attrgetter("reduce_dtype")
_route, _routes, _encoder = map(operator.attrgetter, ("route", "routes", "encoder"))
_size, _is_unit = operator.attrgetter("size"), operator.attrgetter("is_unit")


class Executor:
    """Owns the routes, by which ops name buckets, and the reductions that are in flight.

    A reduction is started, stays in flight while backward goes on, and is then handed to its bucket. The next
    sync point tells each bucket which of its parameters any rank had a gradient for.
    """

    def __init__(self, comm: CommContext, checks: LateChecks) -> None:
        self._buckets = weakref.WeakValueDictionary[int, Bucket]()
        """The bucket of each route, for as long as this rank has it."""
        self.cache = WeightCache(comm, self._buckets)
        self.routes: dict[int, Route] = {}
        self.unit_routes: dict[int, UnitRoute] = {}
        self.topologies: dict[Topology, int] = {}
        self.devices: list[DeviceStreams] = []
        """The streams of the accelerators that the topologies are on."""
        self.gathered = False
        """Whether some rank may have read the weights since the last sync point that all asked for."""
        self.checks = checks
        self.local_writes = LocalWrites(self.checks, has_values=comm.has_values)
        self.accumulating = False
        """Whether this rank is in a backward of its own, so that results may go straight into `.grad`."""
        self.reduced: dict[int, weakref.ref[Bucket]] = {}
        """The buckets whose results wait for the end of backward."""
        self.in_join = False
        """Inside `join`, where a rank without data repeats the others' work on `.grad` a sync point later."""
        self.has_joined = False
        """Whether this rank has no more data. It adds what it holds from `no_sync` to others' reductions."""
        self.unsynced: weakref.WeakSet[Bucket] = weakref.WeakSet()
        """The buckets that may hold gradients from under `no_sync`."""
        self.shortage = Shortage(comm.watchdog)
        self.held_back = HeldBack(self.routes, self.cache, self.shortage)
        self.tracers: list[Tracer] = []
        self.messages = 0
        """Counts messages and sync points, so that a span can name one."""
        self._watchdog = comm.watchdog
        self._entries = 0
        """`Watchdog.entries` before the current message. If it has grown, some of the message was sent."""
        self._descriptions: dict[Op, str] = {}
        self._numbers = itertools.count()
        self._fenced: dict[Transport, None] = {}
        """In the same order on all ranks."""
        self._in_flight: deque[_Reduction] = deque()
        self._unreported: dict[int, int] = {}
        self._mask_sizes: list[int] = []

    def add_bucket(self, name: str, bucket: Bucket) -> Route:
        number = bucket.number = next(self._numbers)
        self._buckets[number] = bucket
        self.routes[number] = Route(
            name, number, weakref.ref(bucket), bucket.spec, bucket.topologies, bucket.mean
        )
        return self.routes[number]

    def add_unit(self, name: str, buckets: Sequence[Bucket], prefetch: int | None) -> int:
        number = next(self._numbers)
        self.unit_routes[number] = UnitRoute(name, [self.routes[each.number] for each in buckets], prefetch)
        return number

    def forget_routes(self, numbers: Collection[int]) -> None:
        """For the buckets that all ranks have dropped."""
        for number in numbers:
            del self.routes[number]
        for number, unit in list(self.unit_routes.items()):
            if any(route.number in numbers for route in unit.routes):
                del self.unit_routes[number]

    def route_of(self, number: int) -> Route | UnitRoute | None:
        return self.routes.get(number) or self.unit_routes.get(number)

    def rename(self, number: int, name: str) -> None:
        if route := self.route_of(number):
            route.name = name
            self._descriptions.clear()

    def reset_cache(self) -> None:
        """Collective. Empty the weight cache, and size it for the routes that there are now."""
        self.held_back.forget_dead_routes()
        self.cache.resize(
            functools.reduce(operator.or_, (r.cache for r in self.routes.values()), CacheSize())
        )

    def describe(self, op: Op) -> str:
        if not isinstance(op, ModelOp):
            return op.doing
        route = self.route_of(op.route)
        name = route.name if route else "a dropped module"
        if isinstance(op, AllGather):
            return f"gathering {name} for {op.purpose}"
        return f"reading a weight of {name}" if isinstance(op, Read) else f"reducing the gradients of {name}"

    def can_take_part(self, op: Op) -> bool:
        if isinstance(op, AllGather):
            return all(map(Route.stored_shards, self.unit_routes[op.route].routes))
        if isinstance(op, Read | Reduce):
            return self.routes[op.route].stored_shards() is not None
        return not isinstance(op, SmallGather)

    def send(self, ops: Sequence[Any], payloads: list[Any]) -> list[Callable[[], Any]]:
        """Start one message, of ops of one type. Returns a wait function for each op that has a result."""
        op = ops[0]
        if self.shortage.owed:
            self.shortage.owed.append(functools.partial(self._take_part, ops))
            return []
        self.messages += 1
        if isinstance(op, SmallGather):
            self._watchdog.doing = op.doing
            return [self.in_span(op.kind, (), self.messages, self._small_gather, op, payloads[0])]
        if op not in self._descriptions:
            self._descriptions[op] = self.describe(op)
        self._watchdog.doing = self._descriptions[op]
        table: Mapping[int, Any]
        start: Callable[..., list[Callable[[], Any]]]
        if isinstance(op, AllGather):
            table, start = self.unit_routes, self._gather
        else:
            table, start = self.routes, self._read if isinstance(op, Read) else self._reduce
        routes: list[Any] = list(map(table.__getitem__, map(_route, ops)))
        try:
            return self.in_span(op.kind, routes, self.messages, start, ops, routes, payloads)
        except torch.OutOfMemoryError as error:
            if isinstance(op, Reduce):  # `_launch` has already caught the errors that allow a retry.
                raise
            self.shortage.owe(functools.partial(self._take_part, ops), error, self._entries)
            self.messages -= 1  # It is counted when it is sent, so that all ranks have the same count.
            return []

    def in_span(
        self, what: str, routes: Sequence[Named], message: int, work: Callable[..., T], *args: Any
    ) -> T:
        """Call `work`, and show it to the tracers and to `torch.profiler`. See `spans.py`."""
        if not (self.tracers or profiling()):
            return work(*args)
        with traced(self.tracers, what, routes, message):
            return work(*args)

    def _take_part(self, ops: Sequence[Any]) -> None:
        for wait in self.send(ops, [None] * len(ops)):
            wait()

    # Weights

    def _before_reading(self, transport: Transport) -> None:
        self.gathered = True
        if not self._fenced and self.local_writes.seals:
            self.local_writes.arm()
        self.local_writes.is_armed = True
        if transport not in self._fenced:
            self._fenced[transport] = None
            transport.fence()

    def wait_for_readers(self) -> None:
        if self.shortage.owed:
            self.shortage.owed.append(self.wait_for_readers)
            return
        for transport in self._fenced:
            transport.barrier()

    def iteration_closed(self, *, hard: bool) -> None:
        """Each iteration fences anew, which also orders the unseen writes made through `to_local`."""
        self.gathered &= not hard
        self._fenced.clear()
        self.local_writes.is_armed = False
        self.local_writes.called.clear()
        self.cache.must_agree = True

    def _gather(self, ops: Sequence[Any], units: list[UnitRoute], _: object) -> list[Callable[[], Any]]:
        routes = list(itertools.chain.from_iterable(map(_routes, units)))
        transport, purpose, doing = routes[0].topologies[0].shards, ops[0].purpose, self._watchdog.doing
        if self.cache.is_on and purpose != FIRST_LEVEL:
            self.cache.agree(purpose, may_hold_back=not self.in_join)
        if not (self.gathered and transport in self._fenced):
            self._before_reading(transport)
        self._entries = self._watchdog.entries
        if purpose == FIRST_LEVEL:
            lacking = [route for route in routes if not (self.cache.has(route.number) or route.encoder)]
            transport.begin_gather(_shards_of(transport, [r for r in lacking if r.levels is transport]))
            return []
        if self.cache.is_on:
            pending = self._gather_uncached(transport, routes, purpose)
        else:
            pending = self._start(transport, routes)
        return [functools.partial(self._arrived, pending, unit, doing, self.messages) for unit in units]

    def _start(
        self, transport: Transport, routes: Sequence[Route], shares: Sequence[Kept] = ()
    ) -> Pending[list[Unsharded]]:
        shards = _shards_of(transport, routes)
        if shares:
            return cast(TwoLevelTransport, transport).gather(shards, shares)
        if not any(map(_encoder, routes)):
            return transport.gather(shards)
        with self._watchdog:
            for at, route in enumerate(routes):
                if route.encoder:
                    shards[at] = route.encoder.encode(shards[at], transport.device)
        pending = transport.gather(shards)
        for at, route in enumerate(routes):
            if route.encoder:
                pending.value[at] = route.encoder.as_unsharded(pending.value[at], route.spec)
        return pending

    def _gather_uncached(
        self, transport: Transport, routes: list[Route], purpose: str
    ) -> Pending[list[Unsharded]]:
        """Gather what the cache lacks. If a cached bucket is still arriving, an earlier op waits for it."""
        ways: dict[TwoLevelTransport | None, dict[Route, Any]] = {}
        for route in dict.fromkeys(route for route in routes if not self.cache.holds(route.number)):
            share = None
            if route.levels and not route.encoder:
                is_wanted = route.keeps_share and purpose == "forward"
                share = self.cache.share_for(route.number, route.known(), is_wanted=is_wanted)
            ways.setdefault(route.levels if share else None, {})[route] = share
        fresh, waits = dict[Route, Unsharded](), []
        for levels, shares in ways.items():
            pending = self._start(levels or transport, list(shares), list(shares.values()) if levels else ())
            fresh.update(zip(shares, pending.value, strict=True))
            waits += pending.waits
        for route, full in fresh.items():
            self.cache.offer(route.number, route.known(), full, is_last_use=purpose == "backward")
        # A rank that has dropped the model only takes part, and never looks at the result.
        found = [fresh.get(route) or ((bucket := route.bucket()) and bucket.cached) for route in routes]
        return Pending(cast("list[Unsharded]", found), waits)

    def _arrived(
        self, pending: Pending[list[Unsharded]], unit: UnitRoute, doing: str, message: int
    ) -> list[Unsharded]:
        """Take a unit's unsharded buckets off the front of a message, so that it no longer holds them."""
        while pending.waits:
            self._watchdog.doing = doing
            try:
                self.in_span("wait for gather", [unit], message, pending.wait)
            except torch.OutOfMemoryError as error:
                self.shortage.note(error)
        unsharded = pending.value[: len(unit.routes)]
        del pending.value[: len(unit.routes)]
        if self.cache.is_on:
            for full in filter(None, unsharded):
                full.has_arrived = True
        return unsharded

    def _read(self, ops: Sequence[Any], routes: list[Route], _: object) -> list[Callable[[], Any]]:
        route, index = routes[0], ops[0].param
        topology, stored = route.topologies[0], route.stored_shards()
        self.gathered = True
        self._entries = self._watchdog.entries
        shards = stored or topology.shards.private_shards(route.spec)
        cut = shards.spec.layout.cuts[index]
        dtype = shards.spec.compute_dtype if ops[0].casts else shards.spec.dtype
        if isinstance(topology.shards, VisibleTransport) and (not stored or stored.visible):
            # A copy between two barriers, since a write through `to_local()` may come just before or after.
            full = shards.local_shards[index].new_zeros(cut.shape, dtype=dtype)
            topology.shards.barrier()
            if stored and stored.visible:
                full.copy_(stored.visible.stored(index))
            topology.shards.barrier()
        else:
            full = topology.full(shards.local_shards[index].to(dtype), cut, in_step=True)
        if complete := route.completions.get(index):
            full = complete(full)
        return [lambda: full]

    def _small_gather(self, op: SmallGather, tensor: Tensor | None) -> Callable[[], Tensor]:
        topology = next(topology for topology, number in self.topologies.items() if number == op.topology)
        if tensor is None:
            tensor = torch.zeros(op.numel, dtype=getattr(torch, op.dtype), device=topology.device)
        stacked = topology.shards.stack(tensor)
        if op.across_replicas:
            stacked = topology.replicas.stack(stacked).flatten(0, 1)
        return lambda: stacked

    # Gradients

    def _reduce(
        self, ops: Sequence[Any], routes: list[Route], payloads: list[Any]
    ) -> list[Callable[[], Any]]:
        for at, (op, route) in enumerate(zip(ops, routes, strict=True)):
            grads = payloads[at]
            if self.has_joined:
                grads = self.take_held(bucket) if (bucket := route.bucket()) and not op.narrow else None
            grads = payloads[at] = grads or [None] * len(route.spec.layout.cuts)
            used = 0
            for index, grad in enumerate(grads):
                if grad is not None:
                    used |= 1 << index
            self._unreported[op.route] = self._unreported.get(op.route, 0) | used
        if self.cache.budget:
            self.gathered = True  # No write may follow the cache's message without a sync point.
            self.cache.agree("backward", may_hold_back=not self.in_join)
            for op, route in zip(ops, routes, strict=True):
                self.cache.note_reduction(op.route, route.known(narrow=op.narrow))
        held, holding = self.held_back.held_as, self.cache.holding
        if (held or holding) and any(op.route in held or op.route in holding for op in ops):
            for op, grads in zip(ops, payloads, strict=True):
                self._hold_or_reduce(op, grads, holding.get(op.route))
        else:
            topology = routes[0].topologies[ops[0].stage]
            specs = [  # `Route.spec_for`, without a call for each bucket
                route.spec.narrow if op.narrow else route.spec for op, route in zip(ops, routes, strict=True)
            ]
            start = functools.partial(
                self._reduction, topology, routes, specs, payloads, topology.shards.reduce
            )
            self._launch(topology.shards, start)
        return []

    def take_held(self, bucket: Bucket) -> list[Tensor | None]:
        self.unsynced.discard(bucket)
        return bucket.take_gradients()

    def _hold_or_reduce(self, op: Reduce, grads: Gradients, use: Use | None) -> None:
        route = self.routes[op.route]
        while any(reduction.is_held_back and route in reduction.routes for reduction in self._in_flight):
            self._finish_oldest()
        if (launch := self.held_back.hold_or_reduce(op, grads, use)) is None:
            return
        topology = route.topologies[0 if launch.is_held_back else op.stage]
        reduce: Callable[..., Pending[Reduced]] = launch.reduce or topology.shards.reduce
        specs = [launch.spec]
        if launch.is_held_back:
            start = functools.partial(
                _Reduction, topology, [route], specs, reduce, route.reduced_bytes, is_held_back=True
            )
        else:
            start = functools.partial(self._reduction, topology, [route], specs, [launch.grads], reduce)
        self._launch(topology.shards, start)

    def _reduction(
        self,
        topology: Topology,
        routes: list[Route],
        specs: list[BucketSpec],
        gradients: Sequence[Gradients],
        reduce: Callable[..., Pending[Reduced]],
    ) -> _Reduction:
        transport, into, size, lasting = topology.shards, [], 0, False
        for route, grads in zip(routes, gradients, strict=True):
            spec, bucket, out = route.spec, route.bucket(), None
            self.reduced[route.number] = route.bucket
            if bucket and bucket.keeps_result():
                lasting |= not bucket.reuses_gradients
                if len(routes) == 1 or transport.travels_apart(spec):
                    out = bucket.claim_gradients() if bucket.reuses_gradients else bucket.adopt(grads)
            into.append(out)
            # A replica's message that becomes `.grad` takes no memory of its own.
            becomes_grad = transport.size == 1 and (lasting or out is not None)
            if not becomes_grad:
                size += route.reduced_bytes
        start = functools.partial(reduce, specs, gradients, lasting=lasting, into=into)
        return _Reduction(topology, routes, specs, start, size)

    def _launch(self, transport: Transport, start: Callable[[], _Reduction]) -> None:
        """Make room, then start a reduction. Where a wait would block the host, it is put off."""
        in_flight, shortage = self._in_flight, self.shortage
        if shortage.owed:
            shortage.owed.append(functools.partial(self._launch, transport, start))
            return
        if in_flight and (replicas := in_flight[-1].replicas):
            in_flight[-1].sum_replicas(replicas)
        if transport.streams.asynchronous:
            if in_flight and (last := in_flight[-1]).is_unit and last.releases:
                self.in_span("wait for reduce", last.routes, last.message, last.release)
            while len(in_flight) >= _IN_FLIGHT or any(map(_is_unit, in_flight)):
                self._finish_oldest()
        entries = self._watchdog.entries
        try:
            in_flight.append(reduction := start())
        except torch.OutOfMemoryError as error:
            shortage.owe(functools.partial(self._launch, transport, start), error, entries)
            return
        reduction.message = self.messages
        slack = 0 if reduction.is_held_back else transport.tuning.slack_bytes
        while len(in_flight) > _IN_FLIGHT and sum(map(_size, in_flight)) > slack:
            self._finish_oldest()

    def reduce_held_back(self) -> None:
        """Collective, right after a sync point. Afterwards the buckets in `reduced` have all gradients."""
        for op, _ in list(self.held_back.held_as.values()):
            route, self._watchdog.doing = self.routes[op.route], self.describe(op)
            self.messages += 1
            nothing = [None] * len(route.spec.layout.cuts)
            self.in_span(op.kind, [route], self.messages, self._hold_or_reduce, op, nothing, None)
        while self._in_flight:
            self._finish_oldest()

    def _finish_oldest(self) -> None:
        reduction = self._in_flight.popleft()
        self._watchdog.doing = f"reducing the gradients of {reduction.routes[0].name}"
        shards = self.in_span("wait for reduce", reduction.routes, reduction.message, reduction.wait)
        try:
            for route, shard in zip(reduction.routes, shards, strict=True):
                if (bucket := route.bucket()) and reduction.is_held_back:
                    self.held_back.keep(bucket, Kept(shard))
                elif bucket:
                    bucket.receive(shard, now=self.accumulating)
        except torch.OutOfMemoryError as error:
            self.shortage.note(error)

    def discard(self) -> None:
        """Drop a backward's results. All ranks do so at one sync point, so none owes the others another."""
        self.accumulating = False
        self.reset_cache()  # A gather may have been left unfinished.
        # The results for an overdue bucket include those of earlier backward passes.
        for number in self.reduced.keys() - self.held_back.overdue.keys():
            if bucket := self.reduced.pop(number)():
                bucket.discard()

    def drop_gradients(self) -> None:
        """As `discard`, with those of earlier backward passes that are held back."""
        self.held_back.drop()
        self.discard()
        for bucket in list(self._buckets.values()):  # A delivery may have failed halfway.
            bucket.discard()

    # Sync points

    def take_reduced(self) -> list[Bucket]:
        """The buckets whose results can go into `.grad`, after the sync point that ends a backward."""
        reduced, self.reduced = self.reduced, {}
        if self.held_back.overdue:
            self.held_back.note_delivery()
        return [bucket for _, ref in sorted(reduced.items()) if (bucket := ref()) and bucket.used]

    def report(self) -> bytes:
        """Finish what is in flight, and say which parameters this rank had a gradient for."""
        while self._in_flight:
            self._finish_oldest()
        masks = [
            used.to_bytes((len(self.routes[number].spec.layout.cuts) + 7) // 8, "little")
            for number, used in self._unreported.items()
        ]
        self._mask_sizes = list(map(len, masks))
        return b"".join(masks)

    def absorb(self, report: bytes) -> None:
        """Take in the OR of all ranks' reports."""
        start = 0
        for number, size in zip(self._unreported, self._mask_sizes, strict=True):
            used = int.from_bytes(report[start : start + size], "little")
            if number in self.held_back.held_as:
                self.held_back.absorb(number, used)
            bucket = self.routes[number].bucket()
            if bucket and number in self.reduced:
                bucket.used |= used
                if not bucket.used:
                    bucket.discard()
                    del self.reduced[number]
            start += size
        if self.cache.is_on and any(report):
            self.cache.count_pass()
        self._unreported.clear()
