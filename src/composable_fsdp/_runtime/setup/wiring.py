"""Once units' parameters are in buckets, connects the units to their modules and to each other."""

import weakref
from collections.abc import Sequence

import torch
from torch import nn

from ..._options import MixedPrecision, ShardingStrategy
from ..._torch.modules import mark_managed, never_flatten, parameters_of
from ..._transport.streams import DeviceStreams
from ..._xla.barriers import barriers_for
from ..buckets.bucket import Bucket
from ..memory.size import CacheSize
from ..step.handle import Handle
from ..step.weights import GatheredWeights, Reused, Weights
from ..units.forward import UnitHooks, count_entries
from ..units.lending import LendingTable
from ..units.lookup import HOOKS
from ..units.param import managed_of
from ..units.refs import TensorRef
from ..units.unit import Subtree, Unit
from . import storing
from .measuring import restart_cache
from .scan import UnitScan
from .scope import Scope


def connect(scans: Sequence[UnitScan], new_handles: set[Unit]) -> None:
    """Give units their names, their place in the tree, their hooks, and the list of weights to swap."""
    on_several_meshes = len({scan.unit.runtime for scan in scans}) > 1
    has_peers = on_several_meshes or any(scan.unit.settings.has_dtensors for scan in scans)
    for scan in scans:
        unit, scope = scan.unit, scan.scope
        unit.name = scan.path or type(unit.module()).__name__
        unit.children = [child for _, child in scope.children]
        unit.is_large_layer = type(parameters_of(scope.modules[0][1])) is LendingTable
        unit.large_layers = [child for child in unit.children if child.is_large_layer]
        for child in unit.children:
            child.parent = weakref.ref(unit)
        if unit in new_handles:
            _make_handle(scan)
        _rename(scan)
        _add_hooks(unit, scope)
        _wire(scan, has_peers=has_peers and not unit.runtime.comm.lockstep)
        unit.subtree = _subtree(scan)
        if has_peers:
            unit.runtime.comm.communicators.expect_others()
        if unit.settings.plain:
            unit.params.note_addresses()
        unit.needs_setup = (
            unit.stale or bool(unit.uninitialized.seed) or any(child.needs_setup for child in unit.children)
        )
    for scan in scans:
        scan.unit.handle.ancestors = frozenset(unit.handle.number for unit in scan.unit.ancestors())
        scan.unit.handle.has_children = bool(scan.unit.children)
        _note_in_routes(scan.unit)
    for runtime in dict.fromkeys(unit.runtime for unit in new_handles):
        restart_cache(runtime)


def _note_in_routes(unit: Unit) -> None:
    routes, size = unit.runtime.executor.routes, CacheSize(is_lean=unit.settings.offload_optimizer)
    for above in (unit, *unit.ancestors()):
        size |= above.settings.cache
    for bucket in unit.handle.own:
        route = routes[bucket.number]
        route.keeps_share = bool(route.levels and route.levels.within.size == unit.settings.share_size)
        route.unit, route.cache = unit.handle.number, size | CacheSize(keeps_shares=route.keeps_share)


def _wire(scan: UnitScan, *, has_peers: bool) -> None:
    unit, scope, weights = scan.unit, scan.scope, _weights(scan)
    unit.has_peers = unit.handle.is_fixed = has_peers
    dtypes = {each.dtype for each in weights if each.dtype.is_floating_point}
    dtypes = dtypes or {child.dtype for child in unit.children if child.dtype}
    precision = unit.settings.precision
    dtype = precision.param_dtype or (dtypes.pop() if len(dtypes) == 1 else None)
    transports = [bucket.topologies[0].shards for bucket in unit.handle.buckets]
    inner = scope.with_parameters if _has_inner_hooks(unit) else []
    unit.weights, unit.reused, unit.dtype = weights, Reused(), dtype
    unit.cast_buffers = [
        (ref.holder, ref.key, wanted) for ref in scope.buffers if (wanted := _buffer_dtype(ref, precision))
    ]
    unit.recurrent = [weakref.ref(module) for _, module in scope.modules if isinstance(module, nn.RNNBase)]
    unit.inner_modules = [weakref.ref(module) for module in inner if module is not unit.module()]
    gathered = {b.spec.compute_dtype for each in (unit, *unit.large_layers) for b in each.handle.buckets}
    unit.weights_dtype = gathered.pop() if len(gathered) == 1 else None
    unit.foreign_dtypes = _foreign_dtypes(unit, dtype)
    unit.barriers = barriers_for(transports)
    unit.streams = next(
        (each.streams for each in transports if isinstance(each.streams, DeviceStreams)), None
    )


def _subtree(scan: UnitScan) -> Subtree:
    unit, below = scan.unit, [child.subtree for child in scan.unit.children]
    modules = [weakref.ref(module) for _, module in scan.scope.modules]
    modules += [module for subtree in below for module in subtree.modules]
    plain = [ref for subtree in below for ref in subtree.plain_units]
    return Subtree(
        modules=modules,
        entries=count_entries(modules),
        plain_units=[*plain, weakref.ref(unit)] if unit.settings.plain else plain,
        gathers=unit.handle.is_scheduled or any(subtree.gathers for subtree in below),
    )


def _foreign_dtypes(unit: Unit, own: torch.dtype | None) -> frozenset[torch.dtype]:
    precision = unit.settings.precision
    if precision.cast_forward_inputs is False:
        return frozenset()
    others = [
        child for child in unit.children if child.settings.precision.param_dtype != precision.param_dtype
    ]
    returned = (child.settings.precision.output_dtype or child.dtype for child in others)
    return frozenset(dtype for dtype in returned if dtype and dtype != own)


def _make_handle(scan: UnitScan) -> None:
    unit = scan.unit
    handle = unit.handle = Handle(
        unit.runtime.residents, unit.name, unit.handle.own, _borrowed(scan), unit.settings.strategy
    )
    if handle.buckets:
        handle.number = unit.runtime.executor.add_unit(unit.name, handle.buckets, unit.settings.prefetch)
    for bucket in handle.own:
        bucket.handle = weakref.ref(handle)


def _rename(scan: UnitScan) -> None:
    unit = scan.unit
    unit.handle.name = unit.name
    for number in (unit.handle.number, *(bucket.number for bucket in unit.handle.own)):
        unit.runtime.executor.rename(number, unit.name)
    for ref in reversed(scan.scope.parameters):
        if (managed := managed_of(ref.tensor)) and managed.unit() is unit:
            managed.rename(scan.name_of(ref))


def _weights(scan: UnitScan) -> list[Weights]:
    unit, precision = scan.unit, scan.unit.settings.precision
    by_bucket: dict[Bucket, Weights] = {}
    positions: dict[int, int] = {}
    for ref in scan.scope.parameters:
        managed = managed_of(ref.tensor)
        if managed is None or (bucket := managed.bucket) is None:
            continue
        is_plain = not bucket.shards.local_shards
        # A weight that is tied to another unit's replica needs no gather, but it does need this one's cast.
        if bucket not in unit.handle.buckets and not (is_plain and precision.param_dtype):
            continue
        if bucket not in by_bucket:
            dtype = storing.dtypes_of(bucket.spec.dtype, ref.keeps_dtype, precision)[0]
            by_bucket[bucket] = Weights(bucket, dtype) if is_plain else _gathered(unit, bucket, dtype)
        weights = by_bucket[bucket]
        if id(ref.tensor) not in positions:
            positions[id(ref.tensor)] = len(weights.params)
            weights.indices.append(managed.index)
            weights.params.append(ref.tensor)
        weights.tensor_refs.append((ref.holder, ref.key, positions[id(ref.tensor)]))
    return list(by_bucket.values())


def _gathered(unit: Unit, bucket: Bucket, dtype: torch.dtype) -> GatheredWeights:
    is_in_place = bucket.shards.visible and bucket.computes_in_place
    reshards = not is_in_place and unit.settings.strategy is not ShardingStrategy.SHARD_GRAD_OP
    reshards |= bool(bucket.adapters)  # Autograd can't tell that a DTensor's memory has changed.
    return GatheredWeights(bucket, dtype, unit.handle, unit.runtime.backward, reshards=reshards)


def _buffer_dtype(ref: TensorRef, precision: MixedPrecision) -> torch.dtype | None:
    """A norm's statistics follow its parameters, also if the program casts them later."""
    if not ref.in_norm:
        return precision.buffer_dtype
    return torch.float32 if ref.stays_float32 and precision.param_dtype else precision.param_dtype


def _has_inner_hooks(unit: Unit) -> bool:
    """A replica that needs no cast works without its unit being open."""
    return not unit.settings.plain or unit.settings.precision.param_dtype is not None


def _add_hooks(unit: Unit, scope: Scope) -> None:
    hooked = set(map(id, scope.with_parameters if _has_inner_hooks(unit) else ()))
    for path, module in scope.modules:
        if HOOKS not in vars(module):
            UnitHooks(unit, module).install(hooks=not path or id(module) in hooked)
            if isinstance(module, nn.RNNBase):
                never_flatten(module)
            if not unit.settings.plain:
                mark_managed(module)


def _borrowed(scan: UnitScan) -> list[Bucket]:
    """The buckets of other units that hold weights tied to this one's, where one gather can fetch both."""
    unit, buckets = scan.unit, dict[Bucket, None]()
    if unit.settings.plain:
        return []
    transport = unit.handle.own[0].topologies[0].shards if unit.handle.own else None
    for ref in scan.scope.parameters:
        managed = managed_of(ref.tensor)
        if (
            managed
            and managed.bucket
            and managed.unit() is not unit
            and managed.runtime is unit.runtime
            and managed.bucket.shards.local_shards
        ):
            transport = transport or managed.bucket.topologies[0].shards
            if managed.bucket.topologies[0].shards is transport:
                buckets[managed.bucket] = None
    return list(buckets)


def needs_handle(scan: UnitScan) -> bool:
    return _borrowed(scan) != scan.unit.handle.borrowed
