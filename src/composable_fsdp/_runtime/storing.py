"""Forms a unit's slabs and moves its parameters into them."""

import weakref
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .._errors import ShardingError
from .._layout import Layout, Member, form_slabs
from .._options import MixedPrecision
from .._tensor.parameter import LowPrecisionParameter, ShardedParameter, make_parameter, promote
from .._tensor.place import Place
from .._tensor.sharded import ShardedTensor, wrap
from .._tensor.writes import local_part
from .._torch.autograd import accumulator
from .._torch.tensors import become, native_data, tensor_holders
from .._transport.base import Tuning
from .._transport.storage import Shards, Spec
from .._transport.topology import Topology
from .scope import Spot
from .settings import Settings
from .slab import Accumulators, Slab
from .slot import slot_of
from .survey import Survey


def dtypes_of(
    dtype: torch.dtype, in_norm: bool, precision: MixedPrecision
) -> tuple[torch.dtype, torch.dtype]:
    """The dtypes in which a parameter computes and is reduced."""
    if not dtype.is_floating_point:
        return dtype, dtype
    compute_dtype = dtype if in_norm else precision.param_dtype or dtype
    return compute_dtype, precision.reduce_dtype or compute_dtype


def specs_for(
    spots: Sequence[Spot], settings: Settings, tuning: Tuning, *, pin: bool = False
) -> list[tuple[list[Spot], Spec]]:
    """Divide one unit's parameters into slabs. Needs no ranks, only their number."""
    ranks = len(settings.shard_group.ranks)
    kinds = [(s.tensor.dtype, *dtypes_of(s.tensor.dtype, s.in_norm, settings.precision)) for s in spots]
    members = [
        Member(tuple(spot.tensor.shape), kind[1].itemsize, (kind, spot.tensor.requires_grad))
        for spot, kind in zip(spots, kinds, strict=True)
    ]
    alone_bytes = float("inf") if settings.flatten else tuning.alone_bytes
    most_bytes = tuning.message_bytes if settings.plain else float("inf")
    slabs = []
    for indices in form_slabs(members, ranks, alone_bytes=alone_bytes, most_bytes=most_bytes):
        multiple = settings.multiple or tuning.shard_size_multiple
        layout = Layout(
            [members[i].shape for i in indices], ranks, flatten=settings.flatten, multiple=multiple
        )
        slabs.append(([spots[i] for i in indices], Spec(layout, *kinds[indices[0]], settings.offload, pin)))
    return slabs


@dataclass
class Draft:
    """A slab whose storage is ready, and whose parameters have not been touched yet."""

    survey: Survey
    spots: list[Spot]
    shards: Shards
    topologies: list[Topology]


def allocate(surveys: Sequence[Survey]) -> list[Draft]:
    """Collective. Units with the same ranks and device get their storage in one go."""
    wanted: defaultdict[Any, list[tuple[Survey, list[Spot], Spec]]] = defaultdict(list)
    for survey in surveys:
        if survey.own:
            settings, device = survey.unit.settings, survey.device
            tuning = survey.unit.runtime.network.transport(settings.shard_group, device).tuning
            pin = settings.offload and settings.pin and device.type != "cpu"
            wanted[id(settings), device] += [
                (survey, *slab) for slab in specs_for(survey.own, settings, tuning, pin=pin)
            ]
    drafts = []
    for (_, device), slabs in wanted.items():
        unit, specs = slabs[0][0].unit, [spec for *_, spec in slabs]
        settings, network = unit.settings, unit.runtime.network
        if settings.plain:
            transport, storage = (
                network.transport(settings.shard_group, device),
                [Shards(spec, []) for spec in specs],
            )
        else:
            transport, storage = network.allocate(settings.shard_group, device, specs)
        topologies = [
            unit.runtime.topology(transport, network.transport(group, device), (settings.shard_group, group))
            for group in (settings.replica_group, settings.local_group)
            if group is not None
        ]
        drafts += [
            Draft(survey, spots, shards, topologies)
            for (survey, spots, _), shards in zip(slabs, storage, strict=True)
        ]
    return drafts


def from_first_rank(tensor: Tensor, topology: Topology) -> Tensor:
    if tensor.is_meta:
        return topology.broadcast(torch.empty(tensor.shape, dtype=tensor.dtype, device=topology.device))
    return topology.broadcast(tensor.detach().clone())


def store(draft: Draft, unfilled: set[str]) -> Slab:
    """Collective. Each parameter stays the same object, and its whole is freed before the next is cut."""
    unit, spec, topology = draft.survey.unit, draft.shards.spec, draft.topologies[0]
    settings, params = unit.settings, [spot.tensor for spot in draft.spots]
    keep_low = settings.precision.keep_low_precision_grads
    for index, (spot, param) in enumerate(zip(draft.spots, params, strict=True)):
        name, slot, grad = draft.survey.name_of(spot), slot_of(param), param.grad
        kind = LowPrecisionParameter if keep_low else ShardedParameter
        if type(param) is ShardedTensor:
            promote(param, kind)
        if not settings.plain:
            place = Place(spec.layout.cuts[index], topology, unit.runtime, name, settings.mean)
            if isinstance(param, ShardedParameter):
                draft.shards.parts[index] = _move(param, draft.shards.parts[index], place)
            else:
                if name not in unfilled:
                    _cut(param, draft.shards.parts[index], place, settings.sync_module_states)
                _convert(param, draft.shards.parts[index], place, kind)
            param.grad = grad
        elif slot is None and name not in unfilled:
            _replicate(param, topology, settings.mean)
        if slot is None or slot.unit() is not unit:
            slot = unit.own(param, name)
            slot.unfilled = name in unfilled and not settings.plain
    slab = Slab(
        params,
        draft.shards,
        draft.topologies,
        spec.compute_dtype if keep_low else spec.dtype,
        mean=settings.mean,
        local_from=settings.local_from,
    )
    nodes = Accumulators()
    for index, param in enumerate(params):
        slot = slot_of(param)
        assert slot is not None
        if slot.slab:
            slot.slab.retired, slab.backward_passes = True, slot.slab.backward_passes
        slot.attach(slab, index)
        nodes.append(unit.owned[slot][1])
    unit.accumulators.append(nodes)
    slab.accumulators, slab.sync = weakref.ref(nodes), unit.sync
    slab.number = unit.runtime.traffic.add_route(unit.name, [slab])
    return slab


def _cut(param: Tensor, part: Tensor, place: Place, sync: bool) -> None:
    topology = place.topology
    if sync:
        part.copy_(place.part_of(from_first_rank(param, topology)))
    elif topology.replicas.size > 1 and part.numel():
        shared = place.part_of(param.detach()).to(topology.device, copy=True).contiguous()
        topology.replicas.broadcast(shared)
        part.copy_(shared)
    else:
        part.copy_(place.part_of(param.detach()))


def _convert(param: Tensor, part: Tensor, place: Place, kind: type[ShardedParameter]) -> None:
    param.grad = None
    if param.requires_grad and tensor_holders(param):
        name = place.name

        def refuse(grads: Any) -> None:
            raise ShardingError(
                f"{name} was sharded between a forward and its backward. Run the forward again."
            )

        accumulator(param).register_prehook(refuse)
    become(param, make_parameter(part, place, param.requires_grad, kind))


def _move(param: ShardedParameter, part: Tensor, place: Place) -> Tensor:
    """Put a sharded parameter into new storage. Its aliases share the returned object, and so follow."""
    old, owner = param._part, param._owner
    part.copy_(old if param._place == place else local_part(param, place))
    if old.shape == part.shape and param._place == place:
        old.data = part
        part = old
    param._part, param._place = part, place
    if part.device != param.device:
        native_data.__set__(param, wrap(part, place))
    if owner is not None and part is not old:
        owner.rebind(part)
    return part


def _replicate(param: Tensor, topology: Topology, mean: bool) -> None:
    if param.device != topology.device:
        moved = nn.Parameter(param.detach().to(topology.device), param.requires_grad)
        moved.grad = None if param.grad is None else param.grad.to(topology.device)
        become(param, moved)
    if topology.size > 1:
        param.detach().copy_(from_first_rank(param, topology))
        if param.grad is not None:
            param.grad = topology.combine(param.grad, mean=mean)
