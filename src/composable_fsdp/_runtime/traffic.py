"""Turns ops into calls of a transport, and keeps the reductions that are in flight."""

import functools
import itertools
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._transport.base import Pending, Transport
from .._transport.solo import VisibleTransport
from .._transport.storage import Spec, Whole
from .._transport.topology import Reduction, Topology
from .._transport.watch import Watch
from .labels import phase
from .plan import GATHER, READ, REDUCE, STACK, Cost, Op
from .slab import Slab

_IN_FLIGHT = 2
"""How many large reductions may be in flight. Small ones may add up to as many full messages."""


@dataclass(eq=False)
class Route:
    """What a rank needs to serve some slabs, even after its own program has dropped them."""

    name: str
    slabs: list[weakref.ref[Slab]]
    specs: list[Spec]
    topologies: Sequence[Topology]
    mean: bool
    prefetch: int | None = None

    def is_dead(self) -> bool:
        return any(slab() is None for slab in self.slabs)


class Traffic:
    def __init__(self, watch: Watch, flags: Callable[[], int]) -> None:
        self.routes: dict[int, Route] = {}
        self.topologies: dict[Topology, int] = {}
        self.gathered = False
        """Whether some rank may have read the weights since all last met."""
        self.accumulating = False
        """Whether this rank is in a backward of its own, so that results may go straight into `.grad`."""
        self.reduced: dict[int, weakref.ref[Slab]] = {}
        """The slabs whose results wait for the end of backward."""
        self.flags = 0
        """The OR of all ranks' `flags()` at the last meeting."""
        self.offer: Callable[[Slab], list[Tensor | None]] | None = None
        """The gradients that a rank adds to a reduction that it only serves."""
        self._watch, self._flags = watch, flags
        self._numbers = itertools.count()
        self._fenced: set[Transport] = set()
        self._in_flight: deque[tuple[Reduction, list[Route], int]] = deque()
        self._unreported: dict[int, int] = {}

    def add_route(self, name: str, slabs: Sequence[Slab], prefetch: int | None = None) -> int:
        number, first = next(self._numbers), slabs[0]
        specs = [slab.spec for slab in slabs]
        self.routes[number] = Route(
            name, list(map(weakref.ref, slabs)), specs, first.topologies, first.mean, prefetch
        )
        return number

    def describe(self, op: Op) -> str:
        route = self.routes.get(op[1])
        name = route.name if route else "a dropped module"
        if op[0] == GATHER:
            return f"gathering {name} for {op[2]}"
        return f"reading a weight of {name}" if op[0] == READ else f"reducing the gradients of {name}"

    def can_serve(self, op: Op) -> bool:
        return op[0] != STACK and (len(op) == 1 or not self.routes[op[1]].is_dead())

    def cost_of(self, op: Op) -> Cost:
        route = self.routes[op[1]]
        if op[0] == REDUCE:
            topology = route.topologies[op[2]]
            return Cost(
                (topology, route.mean), op[1], _reduced_bytes(route), topology.shards.tuning.message_bytes
            )
        transport = route.topologies[0].shards
        size = sum(spec.layout.whole_numel * spec.compute_dtype.itemsize for spec in route.specs)
        if not any(map(transport.gathers_in_background, route.specs)):
            return Cost(transport, op[1], size, 0, (route.prefetch or 0) * transport.lazy)
        if route.prefetch is not None:
            return Cost(transport, op[1], size, 0, route.prefetch)
        return Cost(transport, op[1], size, transport.tuning.message_bytes, 1)

    def send(self, ops: Sequence[Op], payloads: Sequence[Any]) -> list[Callable[[], Any]]:
        """Start one message. Each op that has a result gets a function that waits for it."""
        op = ops[0]
        if op[0] == STACK:
            return [self._stack(op, payloads[0])]
        routes = [self.routes[each[1]] for each in ops]
        self._watch.doing = self.describe(op)
        with phase(op[0], routes):
            if op[0] == GATHER:
                return self._gather(routes, self._watch.doing)
            if op[0] == READ:
                return [self._read(routes[0], op[2])]
            self._reduce(ops, routes, payloads)
            return []

    # Weights

    def _before_reading(self, transport: Transport) -> None:
        self.gathered = True
        if transport not in self._fenced:
            self._fenced.add(transport)
            transport.fence()

    def segment_closed(self, *, hard: bool) -> None:
        """Each segment fences anew, which also orders the writes that we don't see, through `to_local`."""
        self.gathered &= not hard
        self._fenced.clear()

    def _gather(self, routes: list[Route], doing: str) -> list[Callable[[], Any]]:
        transport = routes[0].topologies[0].shards
        self._before_reading(transport)
        pending = transport.gather(
            [
                slab.shards if (slab := ref()) else transport.private_shards(spec)
                for route in routes
                for ref, spec in zip(route.slabs, route.specs, strict=True)
            ]
        )
        return [functools.partial(self._arrived, pending, route, doing) for route in routes]

    def _arrived(self, pending: Pending[list[Whole]], route: Route, doing: str) -> list[Whole]:
        """Takes a route's wholes off the front of a message, which then no longer keeps them alive."""
        if pending.waits:
            self._watch.doing = doing
            with phase("wait for gather", [route]):
                pending.wait()
        wholes = pending.value[: len(route.specs)]
        del pending.value[: len(route.specs)]
        return wholes

    def _read(self, route: Route, index: int) -> Callable[[], Tensor]:
        topology, slab = route.topologies[0], route.slabs[0]()
        self._before_reading(topology.shards)
        shards = slab.shards if slab else topology.shards.private_shards(route.specs[0])
        if isinstance(topology.shards, VisibleTransport) and not slab:
            return lambda: shards.parts[index]
        if shards.visible:
            whole = shards.visible.tensors[index]
        else:
            whole = topology.whole(shards.parts[index], shards.spec.layout.cuts[index], in_step=True)
        return lambda: whole

    def _stack(self, op: Op, tensor: Tensor | None) -> Callable[[], Tensor]:
        _, self._watch.doing, number, across_replicas, numel, dtype = op
        topology = next(topology for topology, known in self.topologies.items() if known == number)
        if tensor is None:
            tensor = torch.zeros(numel, dtype=getattr(torch, dtype), device=topology.device)
        stacked = topology.shards.stack(tensor)
        if across_replicas:
            stacked = topology.replicas.stack(stacked).flatten(0, 1)
        return lambda: stacked

    # Gradients

    def _reduce(self, ops: Sequence[Op], routes: list[Route], payloads: Sequence[Any]) -> None:
        topology, specs = routes[0].topologies[ops[0][2]], [route.specs[0] for route in routes]
        if offer := self.offer:
            payloads = [offer(slab) if (slab := route.slabs[0]()) else None for route in routes]
        gradients = [
            grads or [None] * len(spec.layout.cuts) for grads, spec in zip(payloads, specs, strict=True)
        ]
        lasting = False
        for op, route, grads in zip(ops, routes, gradients, strict=True):
            used = sum(1 << index for index, grad in enumerate(grads) if grad is not None)
            self._unreported[op[1]] = self._unreported.get(op[1], 0) | used
            self.reduced[op[1]] = route.slabs[0]
            if slab := route.slabs[0]():
                lasting = lasting or slab.keeps_result()
        if self._in_flight:
            self._in_flight[-1][0].advance()
        reduction = topology.reduce(specs, gradients, mean=routes[0].mean, lasting=lasting)
        self._in_flight.append((reduction, routes, sum(map(_reduced_bytes, routes))))
        budget = _IN_FLIGHT * topology.shards.tuning.message_bytes
        while len(self._in_flight) > _IN_FLIGHT and sum(size for *_, size in self._in_flight) > budget:
            self._finish_oldest()

    def _finish_oldest(self) -> None:
        reduction, routes, _ = self._in_flight.popleft()
        self._watch.doing = f"reducing the gradients of {routes[0].name}"
        with phase("wait for reduce", routes):
            for route, shard in zip(routes, reduction.wait(), strict=True):
                if slab := route.slabs[0]():
                    slab.receive(shard, now=self.accumulating)

    def discard(self) -> None:
        """Drop a backward's results. All ranks do so at one meeting, so none owes the others another."""
        self.accumulating = False
        for ref in self.reduced.values():
            if slab := ref():
                slab.discard()
        self.reduced.clear()

    # Meetings

    def report(self) -> bytes:
        """Finish what is in flight, and say which parameters this rank had a gradient for."""
        while self._in_flight:
            self._finish_oldest()
        masks = (
            used.to_bytes(self._mask_bytes(number), "little") for number, used in self._unreported.items()
        )
        return bytes([self._flags()]) + b"".join(masks)

    def absorb(self, report: bytes) -> None:
        """Take in the OR of all ranks' reports."""
        self.flags, start = report[0], 1
        for number in self._unreported:
            stop = start + self._mask_bytes(number)
            if slab := self.routes[number].slabs[0]():
                slab.used |= int.from_bytes(report[start:stop], "little")
                if not slab.used:
                    slab.discard()
            start = stop
        self._unreported.clear()

    def _mask_bytes(self, number: int) -> int:
        return (len(self.routes[number].specs[0].layout.cuts) + 7) // 8


def _reduced_bytes(route: Route) -> int:
    return route.specs[0].layout.whole_numel * route.specs[0].reduce_dtype.itemsize
