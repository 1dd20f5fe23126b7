"""The size of each op, and the limits within which a plan may merge it with others or send it early."""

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
        return _of_reduction(op, route, is_alone=is_alone, grows=grows)
    return _of_gather(op, route, cache, is_alone=is_alone, grows=grows)


def _of_reduction(op: Reduce, route: Route, *, is_alone: bool, grows: bool) -> Cost:
    topology = route.topologies[op.stage]
    tuning, lane = topology.shards.tuning, (topology, route.mean)
    if is_alone:
        return Cost(lane, op.route, route.reduced_bytes, message_size=0)
    return Cost(
        lane,
        op.route,
        route.reduced_bytes,
        message_size=tuning.message_bytes,
        grown_size=tuning.grown_bytes if grows else 0,
        unit=route.unit,
        unit_size=tuning.unit_bytes if topology.shards.size > 1 else 0,
    )


def _of_gather(op: AllGather, route: Route, cache: WeightCache, *, is_alone: bool, grows: bool) -> Cost:
    transport = route.topologies[0].shards
    sizes = [spec.layout.full_numel * spec.compute_dtype.itemsize for spec in route.specs]
    size = sum(sizes)
    if not any(map(transport.gathers_in_background, route.specs)):
        return Cost(transport, op.route, size, message_size=0, ahead=(route.prefetch or 0) * transport.lazy)
    ahead = cache.ahead if route.prefetch is None else route.prefetch
    has_levels = isinstance(transport, TwoLevelTransport) and ahead > 0
    if is_alone or route.prefetch is not None:
        return Cost(transport, op.route, size, message_size=0, ahead=ahead, has_levels=has_levels)
    return Cost(
        transport,
        op.route,
        size,
        transport.tuning.message_bytes,
        ahead,
        grown_size=transport.tuning.grown_bytes if grows else 0,
        has_levels=has_levels,
        cached=sum(
            each for number, each in zip(route.numbers, sizes, strict=True) if number in cache.constant
        ),
    )
