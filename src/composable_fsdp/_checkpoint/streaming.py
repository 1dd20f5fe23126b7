"""Full tensors, a bucket at a time: `iter_full_state`, and what the full state dicts share with it."""

import copy
import functools
import itertools
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

from .._api import arguments
from .._errors import CheckpointError, RankMismatchError, listing
from .._quantized.checkpoint_weights import entries_of
from .._tensor.sharded import ShardedTensor
from .._tensor.views import ShardedView
from .._torch.dtensor import is_dtensor
from .._torch.tensors import Unobserved, is_dense
from .._transport.base import Pending
from .._transport.topology import Topology, unpadded
from .group import CheckpointGroup
from .manifest import digest
from .model import ModelState
from .reader import window_of
from .tensorfile import chunks_of

T = TypeVar("T")
Wanted = tuple[Any, torch.dtype | None]
"""A value of a state dict, and the dtype that it is to have if it is a floating-point tensor."""
Take = Callable[[], Any]
"""Builds a full tensor from what has arrived. It sends nothing, so a rank need not call it."""

BUCKET_BYTES = 16 << 20
"""The size of the full tensors that are sent together. A larger tensor goes alone."""
_ALIGNMENT = 16


def in_buckets(items: Sequence[T], size_of: Callable[[T], int], limit: int) -> Iterator[list[T]]:
    bucket: list[T] = []
    filled = 0
    for item in items:
        if bucket and filled + size_of(item) > limit:
            yield bucket
            bucket, filled = [], 0
        bucket.append(item)
        filled += size_of(item)
    if bucket:
        yield bucket


class Message:
    """Tensors of any dtypes, side by side in one vector of bytes. One alone keeps its own dtype."""

    def __init__(self, likes: Sequence[Tensor], device: torch.device) -> None:
        self._likes = likes
        sizes = (like.nbytes + -like.nbytes % _ALIGNMENT for like in likes)
        *self._starts, total = itertools.accumulate(sizes, initial=0)
        numel, dtype = (likes[0].numel(), likes[0].dtype) if len(likes) == 1 else (total, torch.uint8)
        self.bytes = torch.empty(numel, dtype=dtype, device=device)

    def columns(self, rows: Tensor) -> list[Tensor]:
        """Each tensor's elements, in rows that are laid out as `bytes` is."""
        if len(self._likes) == 1:
            return [rows]
        places = zip(self._starts, self._likes, strict=True)
        return [rows.narrow(-1, start, like.nbytes).view(like.dtype) for start, like in places]

    def views(self) -> list[Tensor]:
        return [
            flat.view(like.shape) for flat, like in zip(self.columns(self.bytes), self._likes, strict=True)
        ]


def _dtype_of(value: Tensor, dtype: torch.dtype | None) -> torch.dtype:
    return dtype if dtype and value.is_floating_point() else value.dtype


def _topology_of(value: object) -> Topology | None:
    """The ranks that gather it in a bucket. A lazy device gathers one by one, by way of the host."""
    if not isinstance(value, ShardedTensor) or isinstance(value, ShardedView):
        return None
    topology = value._sharding.topology
    return topology if topology.shards.size > 1 and not topology.shards.lazy else None


class _Bucket:
    """Consecutive values. Those that are sharded are cast, and gathered in one message for each topology."""

    def __init__(self, wanted: Sequence[Wanted], device: torch.device | None) -> None:
        self._wanted, self._device = wanted, device
        members: dict[Topology, list[int]] = {}
        for index, (value, _) in enumerate(wanted):
            if topology := _topology_of(value):
                members.setdefault(topology, []).append(index)
        self._sent = [(indices, *self._send(topology, indices)) for topology, indices in members.items()]

    def _send(self, topology: Topology, indices: list[int]) -> tuple[Message, Pending[Tensor]]:
        values = [self._wanted[index] for index in indices]
        parts = [value._values() for value, _ in values]
        with Unobserved():
            likes = [_like(value._sharding.cut.longest, _dtype_of(value, dtype)) for value, dtype in values]
            message = Message(likes, topology.device)
            for row, part in zip(message.columns(message.bytes), parts, strict=True):
                (row if len(row) == part.numel() else row[: part.numel()]).copy_(part.view(-1))
            return message, topology.shards.start_stack(message.bytes)

    def wait(self) -> dict[int, Tensor]:
        """For each sharded value, the ranks' local shards as rows."""
        sent, self._sent, rows = self._sent, [], dict[int, Tensor]()
        with Unobserved():
            for indices, message, pending in sent:
                rows.update(zip(indices, message.columns(pending.wait()), strict=True))
        return rows

    def finish(self) -> list[Take]:
        """Collective for what no bucket can gather alone."""
        rows, takes = self.wait(), list[Take]()
        for index, (value, dtype) in enumerate(self._wanted):
            if not isinstance(value, Tensor):
                takes.append(functools.partial(copy.deepcopy, value))
            elif not isinstance(value, ShardedTensor) and not is_dtensor(value):
                takes.append(functools.partial(self._copy, value, _dtype_of(value, dtype)))
            elif index not in rows:
                takes.append(functools.partial(self._placed, *_full(value, _dtype_of(value, dtype))))
            elif value._sharding.region:  # type: ignore[attr-defined]
                full = value._sharding.completed(self._joined(value, rows[index]))  # type: ignore[attr-defined]
                takes.append(functools.partial(self._placed, full, True))
            else:
                takes.append(functools.partial(self._joined_and_placed, value, rows[index]))
        return takes

    def _joined(self, value: Any, rows: Tensor) -> Tensor:
        """It has memory of its own, so that a consumer that keeps it keeps no bucket."""
        cut = value._sharding.cut
        if cut.flat or rows.numel() != cut.numel:
            return unpadded(rows, cut)
        is_alone = rows.untyped_storage().nbytes() == rows.nbytes
        return (rows if is_alone else rows.clone(memory_format=torch.contiguous_format)).view(cut.shape)

    def _joined_and_placed(self, value: Tensor, rows: Tensor) -> Tensor:
        return self._placed(self._joined(value, rows), True)

    def _copy(self, plain: Tensor, dtype: torch.dtype) -> Tensor:
        return plain.detach().to(self._device or plain.device, dtype, copy=True)

    def _placed(self, full: Tensor, is_new: bool) -> Tensor:
        return full.to(self._device or full.device, copy=not is_new)


@functools.lru_cache(1024)
def _like(numel: int, dtype: torch.dtype) -> Tensor:
    return torch.empty(numel, dtype=dtype, device="meta")


def _full(tensor: Any, dtype: torch.dtype) -> tuple[Tensor, bool]:
    """Collective, after a sync point.

    The full tensor, and whether it is new and not the model's own memory.
    """
    if isinstance(tensor, ShardedTensor) and not isinstance(tensor, ShardedView):
        part, sharding = tensor._values().to(dtype), tensor._sharding
        full = sharding.full_of(part) if sharding.is_divided else part
        return full, sharding.is_divided or dtype != tensor.dtype
    return cast(Any, tensor.detach()).full_tensor().to(dtype), False


def full_tensors(
    group: CheckpointGroup, wanted: Sequence[Wanted], device: torch.device | None
) -> Iterator[Take]:
    """Collective. While the consumer has one bucket's tensors, the next bucket is on its way.

    The ranks sync before each, so one that has left the loop gives the others an error, and not a hang.
    """

    def size_of(each: Wanted) -> int:
        value, dtype = each
        return value.numel() * _dtype_of(value, dtype).itemsize if isinstance(value, ShardedTensor) else 0

    steps, coming = [runtime.clock for runtime in group.runtimes], None
    try:
        for members in itertools.chain(in_buckets(wanted, size_of, BUCKET_BYTES), [None]):
            for runtime in group.runtimes:
                runtime.sync_ranks(f"streaming the weights for {group.api}")
            takes: list[Take] = coming.finish()[::-1] if coming else []
            coming = _Bucket(members, device) if members else None
            while takes:
                if steps != [runtime.clock for runtime in group.runtimes]:
                    raise CheckpointError(f"An optimizer has stepped while {group.api} handed out weights.")
                yield takes.pop()
    except (GeneratorExit, CheckpointError, RankMismatchError):
        if coming:
            coming.wait()
        raise


def agree_on(
    group: CheckpointGroup, entries: Mapping[str, Any], state: ModelState, options: str = ""
) -> None:
    keys = [key for key, value in entries.items() if isinstance(value, Tensor) and state.is_common(value)]
    if len(set(group.ask(lambda: digest([keys, options])))) > 1:
        raise CheckpointError(f"{group.api} was given different modules, keys or options on different ranks.")


def digest_of(tensor: Tensor) -> str:
    """Of a plain tensor's values. Any other kind has the same as all of its shape."""
    total = 0
    if is_dense(tensor) and not tensor.is_meta:
        for chunk in chunks_of(tensor):
            total = zlib.crc32(chunk, total)
    return f"{tuple(tensor.shape)} {total}"


def differing(said: Sequence[Mapping[str, str]]) -> list[str]:
    """The names for which the ranks have given different digests."""
    first: dict[str, str] = {}
    odd = (name for each in said for name, value in each.items() if first.setdefault(name, value) != value)
    return list(dict.fromkeys(odd))


def _refuse_experts(group: CheckpointGroup, state: ModelState, entries: Mapping[str, Any]) -> None:
    """Collective. A state dict with only the first rank's plain experts would pass for the whole model's."""

    def digests() -> dict[str, str]:
        parts = {key: window_of(entries[key]) for key in state.experts() if key in entries}
        return {f"{start} {key}": digest_of(part) for key, (start, part) in parts.items() if part.numel()}

    if apart := dict.fromkeys(name.partition(" ")[2] for name in differing(group.ask(digests))):
        raise CheckpointError(
            f"Each mesh has other values of {listing(apart)}, as plain experts have, and {group.api} would "
            "give only the first rank's. Pass rank0_only=False, which gives each rank its own."
        )


def entries_to_gather(
    group: CheckpointGroup,
    model: nn.Module,
    *,
    rank0_only: bool,
    trainable_only: bool,
    dtype: torch.dtype | None = None,
    device: Any = None,
) -> tuple[ModelState, dict[str, Any]]:
    """Collective. Checks a call's arguments, and returns the state dict that it asks for."""
    group.prepare_to_save()

    def look() -> ModelState:
        arguments.flag("rank0_only", rank0_only)
        arguments.flag("trainable_only", trainable_only)
        if not (dtype is None or (isinstance(dtype, torch.dtype) and dtype.is_floating_point)):
            raise arguments.wrong("dtype", dtype, "a floating-point torch.dtype or None")
        arguments.device_of(device, "device")
        return ModelState(model, group)

    state = group.do(look)
    entries = {
        key: value
        for key, value in state.values.items()
        if not trainable_only or (isinstance(value, Tensor) and value.requires_grad)
    }
    agree_on(group, entries, state, str(dtype))
    if any(group.ask(lambda: rank0_only and bool(state.experts()))):
        _refuse_experts(group, state, entries)
    return state, entries


def iter_full_state(
    model: nn.Module,
    *,
    dtype: torch.dtype | None = None,
    device: torch.device | str | int | None = None,
    trainable_only: bool = False,
    rank0_only: bool = False,
) -> Iterator[tuple[str, Tensor]]:
    """Yield the names and the full tensors of the plain model's state dict. All ranks must run the loop.

    Each tensor is a copy that the consumer may keep. Besides those, a rank holds two buckets of 16 MiB, or of
    one larger tensor each. Extra state that is no tensor is left out.

    Args:
        model: A sharded model, or any part of one.
        dtype: Floating-point tensors are cast to it before they are gathered.
        device: Where the tensors are put. By default where the model computes.
        trainable_only: Only the parameters that require a gradient.
        rank0_only: Only the first rank gets tensors. On the others the loop ends when all are sent.
    """
    group = CheckpointGroup(model, "iter_full_state", only_reading=True)
    _, entries = entries_to_gather(
        group, model, rank0_only=rank0_only, trainable_only=trainable_only, dtype=dtype, device=device
    )
    tensors = {key: value for key, value in entries.items() if isinstance(value, Tensor)}
    takes = full_tensors(group, [(value, dtype) for value in tensors.values()], arguments.device_of(device))
    return (
        entry
        for (key, value), take in zip(tensors.items(), takes, strict=True)
        if group.rank == 0 or not rank0_only
        for entry in entries_of(key, value, take()).items()
    )
