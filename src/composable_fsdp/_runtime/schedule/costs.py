"""The size of each op, and the limits within which a plan may merge it with others or send it early."""

from collections.abc import Iterable
from dataclasses import replace

from ..._transport.levels import TwoLevelTransport
from ..memory.cache import WeightCache
from .executor import Executor
from .ops import AllGather, Reduce
from .plan import Cost
from .routes import Route, UnitRoute


def cost_of(executor: Executor, op: AllGather | Reduce) -> Cost:
    cache = executor.cache
    grows = not (cache.size.memory or cache.size.is_lean)  # A budget has counted on small messages.
    if isinstance(op, AllGather):
        return _of_gather(op, executor.unit_routes[op.route], cache, grows=grows)
    route = executor.routes[op.route]
    unit = executor.unit_routes.get(route.unit)
    own = [each for each in unit.routes if each.unit == route.unit] if unit else [route]  # no tied ones
    return _of_reduction(op, route, _gathered_bytes(own), grows=grows)


def _gathered_bytes(routes: Iterable[Route]) -> int:
    return sum(route.spec.layout.full_numel * route.spec.compute_dtype.itemsize for route in routes)


def _of_reduction(op: Reduce, route: Route, weights: int, *, grows: bool) -> Cost:
    topology = route.topologies[op.stage]
    tuning = topology.shards.tuning
    alone = Cost((topology, route.mean), op.route, route.reduced_bytes, message_size=0)
    if route.spec.offload:  # Offload is there to spare the device's memory.
        return alone
    return replace(
        alone,
        message_size=tuning.message_bytes,
        grown_size=tuning.grown_bytes if grows else 0,
        unit=route.unit,
        unit_size=tuning.unit_bytes if topology.shards.size > 1 else 0,
        weights=weights,
    )


def _of_gather(op: AllGather, unit: UnitRoute, cache: WeightCache, *, grows: bool) -> Cost:
    transport, specs = unit.routes[0].topologies[0].shards, [route.spec for route in unit.routes]
    size = _gathered_bytes(route for route in unit.routes if route.number not in cache.constant)
    alone = Cost(
        transport, op.route, size, message_size=0, unit=op.route, weights=_gathered_bytes(unit.routes)
    )
    if not any(map(transport.gathers_in_background, specs)):
        return replace(alone, ahead=(unit.prefetch or 0) if transport.lazy else 0)
    ahead = cache.ahead if unit.prefetch is None else unit.prefetch
    alone = replace(alone, ahead=ahead, has_levels=isinstance(transport, TwoLevelTransport) and ahead > 0)
    if unit.prefetch is not None or any(spec.offload for spec in specs):
        return alone
    tuning = transport.tuning
    return replace(alone, message_size=tuning.message_bytes, grown_size=tuning.grown_bytes if grows else 0)
