"""State dicts of full tensors, and of tensors cut by rows."""

from collections import Counter, OrderedDict
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .._api import arguments
from .._api.state_dict_hooks import as_dtensor, foreign_shard, own_shard, shard_in
from .._errors import CheckpointError, listing
from .._quantized.checkpoint_weights import entries_of
from .._tensor.pickled import SavedPart
from .._tensor.sharded import ShardedTensor
from .._tensor.views import ShardedView
from .._torch.dtensor import is_dtensor
from .._torch.modules import STATE_DICT_METADATA
from .._torch.tensors import is_dense
from .._transport.context import Group
from .._transport.solo import SoloTransport
from .._transport.topology import Topology
from . import values
from .group import CheckpointGroup
from .model import LoadResult, ModelState, plain_name, refuse_keys
from .streaming import (
    BUCKET_BYTES,
    Message,
    agree_on,
    differing,
    digest_of,
    entries_to_gather,
    full_tensors,
    in_buckets,
)

_CPU = torch.device("cpu")


def _like(state: ModelState, entries: Mapping[str, Any]) -> dict[str, Any]:
    result = OrderedDict(entries)
    if state.metadata is not None:
        metadata = OrderedDict((plain_name(key), value) for key, value in state.metadata.items())
        setattr(result, STATE_DICT_METADATA, metadata)
    return result


def full_state_dict(
    model: nn.Module, *, rank0_only: bool = True, trainable_only: bool = False
) -> dict[str, Any]:
    """The plain model's state dict, as copies on the CPU. All the model's ranks must call this.

    Tensors are gathered a few at a time. Buffers and ignored parameters are the receiving rank's own.

    Args:
        model: A sharded model, or any part of one.
        rank0_only: Only the first rank gets the state, and the others `{}`.
        trainable_only: Only the parameters that require a gradient.
    """
    group = CheckpointGroup(model, "full_state_dict", only_reading=True)
    state, entries = entries_to_gather(group, model, rank0_only=rank0_only, trainable_only=trainable_only)
    keeps, copies, failures = group.rank == 0 or not rank0_only, dict[int, Any](), list[Exception]()
    distinct = list({id(value): value for value in entries.values()}.values())
    for value, take in zip(
        distinct, full_tensors(group, [(value, None) for value in distinct], _CPU), strict=True
    ):
        if keeps and not failures:
            try:
                copies[id(value)] = take()
            except Exception as error:  # the other ranks are still gathering, so this one must take part
                failures.append(error)
                copies.clear()

    def report() -> None:
        if failures:
            raise failures[0]

    group.do(report)
    if not keeps:
        return {}
    result, uses = dict[str, Any](), Counter(map(id, entries.values()))
    for key, value in entries.items():
        result |= entries_of(key, value, copies[id(value)])
        uses[id(value)] -= 1
        if not uses[id(value)]:
            del copies[id(value)]  # A quantized weight's entries are a second copy.
    return _like(state, result)


def _by_plain_name(state: object) -> dict[str, Any]:
    if not isinstance(state, Mapping) or not all(isinstance(key, str) for key in state):
        raise CheckpointError(f"state must map names to values, and is a {type(state).__name__}.")
    return {plain_name(key): value for key, value in state.items()}


def _spanning(group: CheckpointGroup) -> Topology:
    """A topology of all the group's ranks, whose first is the group's."""
    assert group.runtime is not None
    buckets = (bucket for unit in group.units if unit.runtime is group.runtime for bucket in unit.handle.own)
    found = next((bucket.topologies[0] for bucket in buckets), None)
    if all(group.ask(lambda: found is not None and (found.rank == 0) == (group.rank == 0))) and found:
        return found
    if found and found.size < group.size:
        return group.runtime.everyone(found.device)
    members = Group(group.ranks, dist.group.WORLD if dist.is_initialized() and not group.units else None)
    return Topology(group.runtime.comm.transport(members, _CPU, "collectives"), SoloTransport(_CPU))


def load_full_state_dict(
    model: nn.Module, state: Mapping[str, Any] | None, *, strict: bool = True
) -> LoadResult:
    """Load the first rank's full tensors, sending a few at a time. All the model's ranks must call this.

    Args:
        model: Sharded or plain. If it came from the meta device, it need not be materialized.
        state: Only the first rank's is read, so the others may pass None.
        strict: Refuse missing and unexpected keys. A wrong shape is always refused.
    """
    group = CheckpointGroup(model, "load_full_state_dict")
    tensors: list[Tensor] = []
    numbers: dict[int, int] = {}
    unpacked: list[str] = []

    def put(where: str, tensor: Tensor) -> Any:
        if not is_dense(tensor) or tensor.is_meta:
            kind = "on the meta device" if tensor.is_meta else f"a {type(tensor).__name__}"
            raise CheckpointError(
                f"{where} is {kind}, not a full tensor. Shards go to load_sharded_state_dict."
            )
        if numbers.setdefault(id(tensor), len(tensors)) == len(tensors):
            tensors.append(tensor)
        return {
            "tensor": numbers[id(tensor)],
            "dtype": values.dtype_name(tensor.dtype),
            "shape": tensor.shape,
        }

    def meta_tensor(reference: Any) -> Tensor:
        return torch.empty(reference["shape"], dtype=values.dtype_named(reference["dtype"]), device="meta")

    def describe() -> list[Any]:
        offered = target.packed(_by_plain_name(state), full=True)
        if arguments.flag("strict", strict):
            target.refuse_untied(offered)
        return [[key, values.encode(value, key, put)] for key, value in offered.items()]

    target = group.do(lambda: ModelState(model, group))
    outline = dict(group.from_first(describe))

    def check() -> LoadResult:
        offered = {
            k: meta_tensor(v) if isinstance(v, dict) and "tensor" in v else v for k, v in outline.items()
        }
        unpacked.extend(target.take_vectors(offered))
        missing, unexpected = target.match(offered)
        if arguments.flag("strict", strict):
            refuse_keys(missing, unexpected)
        return LoadResult(missing_keys=missing, unexpected_keys=unexpected)

    def own_experts() -> dict[str, str]:
        given = _by_plain_name(state) if strict and isinstance(state, Mapping) else {}
        found = {key: given.get(key) for key in target.experts()}
        return {key: digest_of(value) for key, value in found.items() if isinstance(value, Tensor)}

    result = group.do(check)
    if apart := differing(group.ask(own_experts)):
        raise CheckpointError(
            f"The ranks have given different values of {listing(apart)}, of which each mesh has its own, and "
            "load_full_state_dict would give all the first rank's. Use load_sharded_state_dict, which takes "
            "each rank's own, or pass strict=False."
        )
    agree_on(group, target.values, target)
    topology = _spanning(group)

    def received(references: list[Any]) -> list[Tensor]:
        def message() -> Message:
            room = Message(list(map(meta_tensor, references)), topology.device)
            if group.rank == 0:
                for view, reference in zip(room.views(), references, strict=True):
                    view.copy_(tensors[reference["tensor"]].detach())
            return room

        sent = group.do(message)  # a rank that is out of memory must not be awaited
        topology.broadcast(sent.bytes)
        return sent.views()

    def keep(reference: Any) -> Tensor:
        (tensor,) = received([reference])
        return group.do(lambda: tensor.to(_CPU, copy=True))

    written = [key for key in target.direct if key in outline and key not in unpacked]
    said = group.ask(lambda: [result.unexpected_keys, written])
    unwanted, plain = (
        set.intersection(*(set(keys) for keys, _ in said)),
        {key for _, keys in said for key in keys},
    )
    target.open_for_writing(written)
    keys = [key for key in outline if key in plain]
    limit = 0 if topology.shards.lazy else BUCKET_BYTES
    for bucket in in_buckets(keys, lambda key: meta_tensor(outline[key]).nbytes, limit):
        for key, full in zip(bucket, received([outline[key] for key in bucket]), strict=True):
            if isinstance(tensor := target.direct.get(key), ShardedTensor):
                tensor._local.copy_(tensor._sharding.shard_of(full))
            elif tensor is not None:
                tensor.detach().copy_(full)
    others = {
        key: values.decode(outline[key], keep) for key in outline if key not in unwanted and key not in plain
    }
    group.do(lambda: target.finish(written, others))
    return result


def sharded_state_dict(model: nn.Module) -> dict[str, Any]:
    """The state dict with each sharded parameter as a DTensor cut by rows, as FSDP2 has it.

    Parameters of flattened units, and scalars, are cut anew, so all the model's ranks must call this.
    """
    group = CheckpointGroup(model, "sharded_state_dict", only_reading=True)
    state = group.do(lambda: ModelState(model, group))
    agree_on(group, state.values, state)
    entries: dict[int, Any] = {}
    for value in state.values.values():
        if id(value) in entries:
            continue
        entry = value.detach() if isinstance(value, Tensor) else value
        if isinstance(entry, ShardedTensor) and not isinstance(entry, ShardedView):
            entry = as_dtensor(entry, value, recut=True)
        entries[id(value)] = entry
    return _like(state, {key: entries[id(value)] for key, value in state.values.items()})


def load_sharded_state_dict(model: nn.Module, state: Mapping[str, Any], *, strict: bool = True) -> LoadResult:
    """Load DTensors, shards or full tensors. All the model's ranks must call this, each with its state.

    What is not cut as the model is, is gathered and cut anew, one tensor at a time.
    """
    group = CheckpointGroup(model, "load_sharded_state_dict", only_reading=True)

    def check() -> tuple[ModelState, dict[str, Any], LoadResult]:
        target = ModelState(model, group)
        offered = target.packed(_by_plain_name(state))
        missing, unexpected = target.match(offered)
        if arguments.flag("strict", strict):
            refuse_keys(missing, unexpected)
            target.refuse_untied(offered)
        for key, tensor in target.direct.items():
            if key in offered and offered[key].is_meta:
                raise CheckpointError(f"{key} is on the meta device, and has no values to load.")
            if is_dtensor(offered.get(key)) and (problem := foreign_shard(key, offered[key])):
                raise CheckpointError(problem)
            if isinstance(saved := offered.get(key), SavedPart) and isinstance(tensor, ShardedTensor):
                saved.shard_for(tensor._sharding)  # refuses another rank's
        return target, offered, LoadResult(missing_keys=missing, unexpected_keys=unexpected)

    target, offered, result = group.do(check)
    written = {key: tensor for key, tensor in target.direct.items() if key in offered}
    agree_on(group, written, target)

    @torch.no_grad()
    def write() -> None:
        for key, tensor in written.items():
            value = offered[key]
            if is_dtensor(value):
                value = shard_in(value, tensor)
            elif isinstance(tensor, ShardedTensor) and is_dense(value):
                value = own_shard(value, tensor)
            tensor.copy_(value)
        target.finish(written, {key: value for key, value in offered.items() if key not in written})

    group.do(write)
    return result
