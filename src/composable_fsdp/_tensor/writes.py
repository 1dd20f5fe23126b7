"""What must happen around any write to a sharded tensor, and `tensor.data = value`."""

import dataclasses
import operator
import threading
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._errors import ShardingError
from .._layout import Cut
from .._torch.dtensor import is_dtensor, local_of
from .._torch.tensors import Unobserved, become, bump_versions, memory_format_of, native_data
from .._transport.streams import streams_of
from .agreement import is_plain, reduced, require_equal
from .pickled import SavedPart
from .sharded import ShardedTensor, Upcast, wrap
from .spec import Owner, ShardSpec
from .views import ShardedView


class _Written(threading.local):
    """The parameters that the running operation writes to. XLA's devices may be threads of one process."""

    owners: Sequence[Owner] = ()


written = _Written()
_key = operator.attrgetter("_sharding.key")


def before_write(
    targets: Sequence[ShardedTensor],
    arguments: Iterable[Any] | None = None,
    *,
    overwrites: bool = False,
    counted: bool = True,
) -> None:
    """Announce a write to `targets`.

    `overwrites` says that it sets every element, so the old values don't matter. With `counted=False`, the
    ranks need not announce it equally often.

    `arguments` are those of the operation that writes, if one does. The ranks compare the plain tensors among
    them, and `record` the rest. See Note [The rule for writes].
    """
    owners: list[Owner] = []
    versioned = []
    for target in targets:
        owner = target._owner
        if owner is None:
            target._uninitialized = False
            continue
        if owner.summoned:
            raise ShardingError(
                f"{target._sharding.name} is summoned, and writing it back would undo this change. Take "
                "optimizer steps outside summon_full_params, or pass writeback=False."
            )
        if owner.uninitialized:
            if overwrites:
                owner.uninitialized = False
            else:
                owner.materialize()
        owners.append(owner)
        if target._versioned:
            versioned.append(owner)
    if not targets:
        return
    require_equal(min(targets, key=_key), arguments or ())  # the same one, in whatever order they are listed
    if not owners:
        return
    sharding = next(target for target in targets if target._owner is not None)._sharding
    sharding.runtime.before_write(sharding.name, owners, versioned, counted=counted)
    if arguments is not None and not sharding.runtime.state.stepping:
        written.owners = [*written.owners, *owners]


def after_writes() -> None:
    owners, written.owners = written.owners, ()
    for runtime in dict.fromkeys(owner.runtime for owner in owners):
        runtime.after_write([owner for owner in owners if owner.runtime is runtime])


def local_shard_of(value: Tensor, sharding: ShardSpec) -> Tensor:
    """What this rank owns of `value`, if it is cut as `sharding` says."""
    if isinstance(value, SavedPart):
        return value.shard_for(sharding)
    if (
        isinstance(value, ShardedTensor)
        and not isinstance(value, ShardedView)
        and value._sharding == sharding
    ):
        return value._current()
    if is_dtensor(value) and sharding.holds(value):
        return local_of(value).detach()
    if hasattr(value, "full_tensor"):
        value = value.detach().full_tensor()  # type: ignore[attr-defined]
    return sharding.shard_of(value.detach())


def _is_pinned(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, torch.nn.Parameter) and tensor.is_cpu and tensor.is_pinned()


def _await_download(value: Tensor, devices: set[torch.device]) -> None:
    """`to("cpu", non_blocking=True)` returns pinned memory that the device has yet to write.

    torch's own `.data = value` reads nothing, so a program has no reason to wait before it.
    """
    if _is_pinned(local_of(value) if is_dtensor(value) else vars(value).get("_local", value)):
        for device in devices:
            streams_of(device).synchronize()


def _copy_of(local_shard: Tensor) -> Tensor:
    """Pinned memory stays pinned, so that the way back to the device need not block."""
    if _is_pinned(local_shard):
        return torch.empty(local_shard.shape, dtype=local_shard.dtype, device="cpu", pin_memory=True).copy_(
            local_shard
        )
    return local_shard.clone(memory_format=torch.contiguous_format)


def assign_data(tensor: ShardedTensor, value: Tensor) -> None:
    """`tensor.data = value`, by a copy.

    As in plain torch, earlier aliases of `tensor` keep the old values.
    """
    if not isinstance(value, Tensor):
        raise TypeError(f"Variable data has to be a tensor, but got {type(value).__name__}")
    if isinstance(tensor, ShardedView | Upcast):
        tensor.data.copy_(value)
        return
    if value is tensor or vars(value).get("_local") is tensor._local:
        return
    sharding, owner, old = tensor._sharding, tensor._owner, tensor._local
    if value.is_meta and not tensor.is_meta and not sharding.facade:
        raise ShardingError(f"{sharding.name} is sharded, and can't go back to the meta device.")
    if value.shape != tensor.shape:
        if sharding.region:
            why = "was a DTensor" if sharding.split else "is not sharded by rows"
            raise ShardingError(f"{sharding.name} {why}, so its shape can't change once it is sharded.")
        sharding = dataclasses.replace(sharding, cut=Cut.by_rows(tuple(value.shape), sharding.cut.ranks))
    sharding.runtime.note_assignment(f"the .data of {sharding.name}")
    _await_download(value, {old.device, sharding.topology.device})
    is_parameter = isinstance(tensor, torch.nn.Parameter)
    if owner is not None and is_parameter:
        kept = sharding.memory_format if value.ndim == tensor.ndim else None
        is_sharded = isinstance(value, ShardedTensor) or is_dtensor(value)
        sharding.memory_format = (
            (getattr(value, "_memory_format", None) or kept) if is_sharded else memory_format_of(value)
        )
    if is_plain(value) and not hasattr(value, "full_tensor") and not value.is_meta:
        if tensor._is_gradient:
            value = reduced(value, sharding).to(value.device)
        else:
            require_equal(tensor, [value])
    local_shard = local_shard_of(value, sharding)
    metadata = value.shape, local_shard.dtype, local_shard.device
    if not is_parameter:
        tensor._owner = owner = None
        if tensor._is_gradient and isinstance(value, ShardedTensor):
            value._announce_assignment(sharding, to_gradient=True)
    elif owner is not None and not getattr(value, "_uninitialized", False):
        owner.uninitialized = False
        sharding.runtime.before_write(sharding.name, [owner])
        if isinstance(value, ShardedTensor):
            value._announce_assignment(sharding, to_gradient=False)
        owner.outdate()
        bump_versions([tensor])
    with Unobserved():
        if owner is not None and metadata == (tensor.shape, old.dtype, old.device):
            tensor._local = old.detach()
            old.data = old.clone()
            tensor._local.copy_(local_shard)
        else:
            tensor._local, tensor._sharding = _copy_of(local_shard), sharding
    if metadata != (tensor.shape, tensor.dtype, tensor.device) or old.is_meta:
        with torch.inference_mode(False):
            if old.is_meta != local_shard.is_meta:  # torch assigns no `.data` between these devices
                become(
                    tensor, wrap(tensor._local, sharding, type(tensor)).requires_grad_(tensor.requires_grad)
                )
            else:
                native_data.__set__(tensor, wrap(tensor._local, sharding))
    if owner is not None:
        owner.rebind(tensor._local)
        if sharding.runtime.computing():  # The rest of a running forward must see it.
            sharding.runtime.after_write([owner])
    if isinstance(value, ShardedTensor) and tensor._has_history:
        tensor._history = value._history_of_copy()
