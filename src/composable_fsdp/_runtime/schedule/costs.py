"""The size of each op, and the limits within which a plan may merge it with others or send it early."""

from collections.abc import Container
from dataclasses import replace

from ..._transport.levels import TwoLevelTransport
from ..memory.cache import WeightCache
from .executor import Executor
from .ops import AllGather, Reduce
from .plan import Cost
from .routes import Route


def cost_of(executor: Executor, op: AllGather | Reduce) -> Cost:
    route, cache = executor.routes[op.route], executor.cache
    is_alone = any(spec.offload for spec in route.specs)  # Offload is there to spare the device's memory.
    grows = not (cache.size.memory or cache.size.is_lean)  # A budget has counted on small messages.
    if isinstance(op, Reduce):
        unit = executor.routes.get(route.unit, route)
        borrowed = [
            number for number in unit.numbers if executor.routes.get(number, route).unit != route.unit
        ]
        weights = _gathered_bytes(unit, without=borrowed)  # A tied weight counts for one unit only.
        return _of_reduction(op, route, weights, is_alone=is_alone, grows=grows)
    return _of_gather(op, route, cache, is_alone=is_alone, grows=grows)


def _gathered_bytes(route: Route, *, without: Container[int] = ()) -> int:
    buckets = zip(route.numbers, route.specs, strict=True)
    specs = [spec for number, spec in buckets if number not in without]
    return sum(spec.layout.full_numel * spec.compute_dtype.itemsize for spec in specs)


def _of_reduction(op: Reduce, route: Route, weights: int, *, is_alone: bool, grows: bool) -> Cost:
    topology = route.topologies[op.stage]
    tuning = topology.shards.tuning
    alone = Cost((topology, route.mean), op.route, route.reduced_bytes, message_size=0)
    if is_alone:
        return alone
    return replace(
        alone,
        message_size=tuning.message_bytes,
        grown_size=tuning.grown_bytes if grows else 0,
        unit=route.unit,
        unit_size=tuning.unit_bytes if topology.shards.size > 1 else 0,
        weights=weights,
    )


def _of_gather(op: AllGather, route: Route, cache: WeightCache, *, is_alone: bool, grows: bool) -> Cost:
    transport, size = route.topologies[0].shards, _gathered_bytes(route, without=cache.constant)
    alone = Cost(transport, op.route, size, message_size=0, unit=op.route, weights=_gathered_bytes(route))
    if not any(map(transport.gathers_in_background, route.specs)):
        return replace(alone, ahead=(route.prefetch or 0) if transport.lazy else 0)
    ahead = cache.ahead if route.prefetch is None else route.prefetch
    alone = replace(alone, ahead=ahead, has_levels=isinstance(transport, TwoLevelTransport) and ahead > 0)
    if is_alone or route.prefetch is not None:
        return alone
    tuning = transport.tuning
    return replace(alone, message_size=tuning.message_bytes, grown_size=tuning.grown_bytes if grows else 0)
