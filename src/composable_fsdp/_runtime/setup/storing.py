"""Forms a unit's buckets and moves its parameters into them."""

import functools
import math
import weakref
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor, nn

from ..._errors import ShardingError
from ..._facade.whole_mesh import on_whole_mesh
from ..._layout import Layout, Member, form_buckets, is_short_stack
from ..._options import MixedPrecision, ReducedAsStored
from ..._quantized.setup import adapter_for, make_plain, needs_hooks, packing_of, wrapping_of
from ..._tensor.parameter import ShardedParameter, make_parameter, parameter_type, promote
from ..._tensor.sharded import ShardedTensor, wrap
from ..._tensor.spec import ShardSpec
from ..._tensor.writes import local_shard_of
from ..._torch.autograd import accumulator
from ..._torch.dtensor import DTensorSlots, is_dtensor, local_of
from ..._torch.tensors import become, memory_format_of, native_data, tensor_holders
from ..._transport.base import Transport, Tuning
from ..._transport.context import CommContext
from ..._transport.levels import TwoLevelTransport
from ..._transport.solo import VisibleTransport
from ..._transport.storage import BucketSpec, Shards
from ..._transport.topology import Topology
from ..buckets.bucket import Bucket
from ..units.param import managed_of
from ..units.refs import TensorRef
from ..units.settings import Settings
from .meshes import shard_dim_of, split_of
from .scan import UnitScan


def dtypes_of(
    dtype: torch.dtype, keeps_dtype: bool, precision: MixedPrecision
) -> tuple[torch.dtype, torch.dtype]:
    """The dtypes in which a parameter computes and is reduced."""
    if not dtype.is_floating_point:
        return dtype, dtype
    compute_dtype = dtype if keeps_dtype else precision.param_dtype or dtype
    by_default = dtype if isinstance(precision, ReducedAsStored) else compute_dtype
    return compute_dtype, precision.reduce_dtype or by_default


def specs_for(
    tensor_refs: Sequence[TensorRef], settings: Settings, tuning: Tuning, *, pin: bool
) -> list[tuple[list[TensorRef], BucketSpec]]:
    """Divide one unit's parameters into buckets. Needs no ranks, only their number."""
    ranks = len(settings.shard_group.ranks)
    kinds, members, shapes, splits = [], [], [], [split_of(ref.tensor) for ref in tensor_refs]
    for ref, split in zip(tensor_refs, splits, strict=True):
        packing = packing_of(ref.tensor)
        stored = torch.uint8 if packing else ref.tensor.dtype
        kinds.append(kind := (stored, *dtypes_of(stored, ref.keeps_dtype, settings.precision)))
        shape = (packing.nbytes,) if packing else split.largest if split else tuple(ref.tensor.shape)
        own = split.tp_shard.shape if split else shape
        if shard_dim := shard_dim_of(ref.tensor, settings):
            shape, own = shard_dim.stored_shape(shape), shard_dim.stored_shape(own)
        may_cut_flat = not (settings.flatten or settings.facade)
        is_short = may_cut_flat and is_short_stack(shape, stored.itemsize, ranks, of_experts=bool(split))
        flat, alone = is_short or bool(packing), bool(wrapping_of(ref.tensor))
        members.append(Member(shape, kind[1].itemsize, (kind, ref.tensor.requires_grad), flat, alone))
        shapes.append(own)
    alone_bytes = float("inf") if settings.flatten else tuning.alone_bytes
    most_bytes = tuning.message_bytes if settings.plain else float("inf")
    buckets = []
    for indices, large in form_buckets(
        members,
        ranks,
        alone_bytes=alone_bytes,
        bucket_bytes=0 if settings.plain else tuning.bucket_bytes,  # A replica is often the whole model.
        most_bytes=most_bytes,
    ):
        # Small buckets are better packed together, and many tensors are dear to launch.
        size = sum(math.prod(members[i].shape) * members[i].itemsize for i in indices)
        arrange = functools.partial(
            Layout,
            ranks=ranks,
            flatten=(settings.flatten and not members[indices[0]].alone) or members[indices[0]].flat,
            multiple=settings.multiple or tuning.shard_size_multiple,
            large=large,
            apart=len(indices) <= tuning.most_apart and 2 * size > tuning.message_bytes,
        )
        layout = arrange([shapes[i] for i in indices])
        nominal = arrange([members[i].shape for i in indices]).full_numel if any(splits) else 0
        dtype, compute_dtype, reduce_dtype = kinds[indices[0]]
        grad_dtype = compute_dtype if settings.precision.keep_low_precision_grads else dtype
        spec = BucketSpec(
            layout, dtype, compute_dtype, reduce_dtype, grad_dtype, settings.offload, pin, nominal
        )
        buckets.append(([tensor_refs[i] for i in indices], spec))
    return buckets


@dataclass
class Allocation:
    """A bucket whose storage is ready, and whose parameters have not been touched yet."""

    scan: UnitScan
    tensor_refs: list[TensorRef]
    shards: Shards
    topologies: list[Topology]
    kept: Bucket | None = None
    """The bucket that has these very parameters already. They stay there, and no second copy is made."""


def _unchanged(scan: UnitScan, tensor_refs: list[TensorRef], spec: BucketSpec) -> Bucket | None:
    """The bucket that already holds exactly these parameters, if it can be kept.

    Only frozen weights count: they are most of a model that gains LoRA layers, and no backward has them.
    """
    if scan.unit.params.are_loose:
        return None
    params = [ref.tensor for ref in tensor_refs]
    managed = managed_of(params[0])
    bucket = managed.bucket if managed and managed.unit() is scan.unit else None
    if bucket is None or bucket.retired or scan.unit.settings.plain or len(bucket.params) != len(params):
        return None
    is_same = all(
        ref() is param and not param.requires_grad for ref, param in zip(bucket.params, params, strict=True)
    )
    return bucket if is_same and bucket.spec.compute_dtype == spec.compute_dtype else None


def allocate(scans: Sequence[UnitScan]) -> list[Allocation]:
    """Collective. Units with the same ranks and device get their storage in one go."""
    wanted: defaultdict[Any, list[tuple[UnitScan, list[TensorRef], BucketSpec]]] = defaultdict(list)
    allocations = []
    for scan in scans:
        if scan.own:
            settings, device = scan.unit.settings, scan.device
            # Gather hooks need a message, and in shared memory there is none.
            choice = "collectives" if any(needs_hooks(ref.tensor, settings) for ref in scan.own) else None
            tuning = scan.unit.runtime.comm.transport(settings.shard_group, device, choice).tuning
            pin = settings.offload and settings.pin and device.type != "cpu"
            for refs, spec in specs_for(scan.own, settings, tuning, pin=pin):
                if kept := _unchanged(scan, refs, spec):
                    allocations.append(Allocation(scan, refs, kept.shards, list(kept.topologies), kept))
                else:
                    wanted[id(settings), device, bool(scan.waiting), choice].append((scan, refs, spec))
    for (_, device, waits, choice), buckets in wanted.items():
        unit, specs = buckets[0][0].unit, [spec for *_, spec in buckets]
        settings, comm = unit.settings, unit.runtime.comm
        if settings.plain or waits:
            transport = comm.transport(settings.shard_group, device, choice)
            storage = [
                Shards(spec, _loose_shards(refs, spec, transport) if waits else [])
                for _, refs, spec in buckets
            ]
        else:
            transport, storage = comm.allocate(settings.shard_group, device, specs, choice)
        topologies = [
            unit.runtime.topology(
                transport, comm.transport(group, device), (settings.shard_group, group), settings.divisor
            )
            for group in (settings.replica_group, settings.local_group)
            if group is not None
        ]
        if settings.offload and device.type != "cpu":
            unit.runtime.connect_hosts(topologies[0], (settings.shard_group, settings.replica_group))
        allocations += [
            Allocation(scan, tensor_refs, shards, topologies)
            for (scan, tensor_refs, _), shards in zip(buckets, storage, strict=True)
        ]
    return allocations


def _loose_shards(tensor_refs: list[TensorRef], spec: BucketSpec, transport: Transport) -> list[Tensor]:
    """Separate local shards for a unit that waits on the meta device. It is set up again before it runs."""
    device = torch.device("cpu") if spec.offload else transport.device
    return [
        torch.empty(
            cut.shard_shape(transport.rank), dtype=spec.dtype, device="meta" if ref.tensor.is_meta else device
        )
        for ref, cut in zip(tensor_refs, spec.layout.cuts, strict=True)
    ]


def from_first_rank(tensor: Tensor, topology: Topology) -> Tensor:
    if tensor.is_meta:
        return topology.broadcast(torch.empty(tensor.shape, dtype=tensor.dtype, device=topology.device))
    return topology.broadcast(tensor.detach().clone())


def syncing(scan: UnitScan, topology: Topology) -> Topology:
    """The ranks among which a plain tensor becomes the first one's. With `sync_module_states` that is all."""
    has_peers = scan.syncs and scan.unit.runtime.comm.size > topology.size
    return scan.unit.runtime.everyone(topology.device) if has_peers else topology


def store(allocation: Allocation, uninitialized: set[str]) -> Bucket:
    """Collective. Each parameter stays the same object. Its full tensor is freed before the next is cut."""
    unit, spec, topology = allocation.scan.unit, allocation.shards.spec, allocation.topologies[0]
    settings, params = unit.settings, [ref.tensor for ref in allocation.tensor_refs]
    if bucket := allocation.kept:
        members = [managed for param in params if (managed := managed_of(param))]
        bucket.accumulators = weakref.ref(unit.params.hold_accumulators(members))
        return bucket
    for index, (ref, param) in enumerate(zip(allocation.tensor_refs, params, strict=True)):
        name, managed, grad = allocation.scan.name_of(ref), managed_of(param), param.grad
        split = split_of(param)
        packing, wrapping = make_plain(param, settings)
        kind = parameter_type(
            keeps_low_precision_grads=settings.precision.keep_low_precision_grads,
            offloaded=spec.offload and topology.device.type != "cpu",
            was_dtensor=is_dtensor(param),
        )
        if type(param) is ShardedTensor:
            promote(param, kind)
        if not settings.plain:
            sharding = ShardSpec(spec.layout.cuts[index], topology, unit.runtime, name, settings.mean)
            sharding.packing, sharding.wrapping = packing, wrapping
            sharding.shard_dim = shard_dim = shard_dim_of(param, settings)
            if settings.facade and not packing:
                sharding.facade = settings.facade.spec_for(split, shard_dim.dim if shard_dim else 0)
            if split:
                sharding.split = split
                sharding.with_peers = unit.runtime.connect(
                    (settings.shard_group, split.peers), topology.device
                )
            if isinstance(param, ShardedParameter):
                sharding.memory_format = param._sharding.memory_format
                sharding.copies_accepted = param._sharding.copies_accepted
                allocation.shards.local_shards[index] = _move(
                    param, allocation.shards.local_shards[index], sharding
                )
            else:
                sharding.memory_format = None if split else memory_format_of(param)
                if name not in uninitialized and not (param.is_meta and settings.facade):
                    _cut(param, allocation.shards.local_shards[index], sharding, allocation.scan)
                _convert(param, allocation.shards.local_shards[index], sharding, kind)
            param.grad = grad
        elif managed is None and name not in uninitialized:
            _replicate(param, topology, settings.mean)
        if managed is None or managed.unit() is not unit:
            managed = unit.own(param, name)
            managed.uninitialized = name in uninitialized and not settings.plain
    bucket = Bucket(
        params, allocation.shards, allocation.topologies, mean=settings.mean, local_from=settings.local_from
    )
    route = unit.runtime.executor.add_bucket(unit.name, bucket)
    members = [managed for param in params if (managed := managed_of(param))]
    for index, managed in enumerate(members):
        if managed.bucket:
            managed.bucket.retired, bucket.backward_passes = True, managed.bucket.backward_passes
        managed.attach(bucket, index)
    bucket.accumulators, bucket.sync = weakref.ref(unit.params.hold_accumulators(members)), unit.sync
    bucket.after_reduce = unit.after_reduce
    route.levels = _levels(unit.runtime.comm, settings, topology.shards)
    # A sum of micro-batches could overflow in float16.
    route.can_hold_back = topology.size > 1 and not settings.plain and spec.reduce_dtype != torch.float16
    for index, param in enumerate(params):
        if adapter := adapter_for(members[index], bucket, unit, allocation.scan.scope):
            bucket.adapters[index] = adapter
        elif on_mesh := on_whole_mesh(param) or split_of(param):
            bucket.adapters[index] = on_mesh
            route.completions[index] = cast(ShardedTensor, param)._sharding.completed
    return bucket


def _levels(comm: CommContext, settings: Settings, transport: Transport) -> TwoLevelTransport | None:
    """Collective at first. The transport for a bucket's shares, if it can have any."""
    usual = transport if isinstance(transport, TwoLevelTransport) else None
    size = settings.share_size or (comm.ranks_per_host(settings.shard_group) if settings.cache.memory else 0)
    if not 1 < size < transport.size or isinstance(transport, VisibleTransport):
        return usual
    levels = comm.two_levels(settings.shard_group, transport.device, size)
    levels.allocate([])
    return levels


def _cut(param: Tensor, local_shard: Tensor, sharding: ShardSpec, scan: UnitScan) -> None:
    topology, sync = sharding.topology, scan.syncs
    local = (local_of(param) if is_dtensor(param) else param).detach()
    if sync:
        local = from_first_rank(local, topology if sharding.split else syncing(scan, topology))
    own = sharding.local_of_tp_shard(local)
    if not sync and topology.replicas.size > 1 and local_shard.numel() and sharding.name not in scan.uneven:
        own = own.to(topology.device, copy=True).contiguous()
        topology.replicas.broadcast(own)
    local_shard.copy_(own)


def _convert(param: Tensor, local_shard: Tensor, sharding: ShardSpec, kind: type[ShardedParameter]) -> None:
    param.grad = None
    if param.requires_grad and tensor_holders(param):
        name = sharding.name

        def refuse(grads: Any) -> None:
            raise ShardingError(
                f"{name} was sharded between a forward and its backward. Run the forward again."
            )

        accumulator(param).register_prehook(refuse)
    become(param, make_parameter(local_shard, sharding, param.requires_grad, kind))
    if isinstance(param, DTensorSlots):
        param._drop_dtensor()


def _move(param: ShardedParameter, local_shard: Tensor, sharding: ShardSpec) -> Tensor:
    """Put a sharded parameter into new storage. Its aliases share the returned object, and so follow."""
    old, owner = param._local, param._owner
    local_shard.copy_(old if param._sharding == sharding else local_shard_of(param, sharding))
    if old.shape == local_shard.shape and param._sharding == sharding:
        if owner is not None:
            owner.move_lent(old, local_shard)
        old.data = local_shard
        local_shard = old
    param._local, param._sharding = local_shard, sharding
    if local_shard.device != param.device:
        native_data.__set__(param, wrap(local_shard, sharding))
    if owner is not None and local_shard is not old:
        owner.rebind(local_shard)
    return local_shard


def _replicate(param: Tensor, topology: Topology, mean: bool) -> None:
    if param.device != topology.device:
        moved = nn.Parameter(param.detach().to(topology.device), param.requires_grad)
        moved.grad = None if param.grad is None else param.grad.to(topology.device)
        become(param, moved)
    if topology.size > 1:
        param.detach().copy_(topology.broadcast(param.detach()))
        if param.grad is not None:
            param.grad = topology.combine(param.grad, mean=mean)
