"""What must happen around any write to a sharded tensor, and `tensor.data = value`."""

import dataclasses
import threading
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._errors import ShardingError
from .._layout import Cut
from .._torch.tensors import Unobserved, bump_versions, native_data
from .agreement import agreed
from .pickled import SavedPart
from .place import Owner, Place
from .sharded import ShardedTensor, Upcast, wrap
from .views import ShardedView


class _Written(threading.local):
    """The parameters that the running operation writes to. XLA's devices may be threads of one process."""

    owners: Sequence[Owner] = ()


written = _Written()


def before_write(
    targets: Sequence[ShardedTensor], arguments: Iterable[Any] | None = None, *, whole: bool = False
) -> None:
    """Announce a write. `whole` says that the old values don't matter.

    `arguments` are those of the operation that writes, if one does. Their numbers go into a digest that
    the ranks compare, so that a learning rate that differs between them is noticed.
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
                f"{target._place.name} is summoned, and writing it back would undo this change. Take "
                "optimizer steps outside summon_full_params, or pass writeback=False."
            )
        if owner.unfilled:
            if whole:
                owner.unfilled = False
            else:
                owner.fill()
        if not owners:
            place = target._place
        owners.append(owner)
        if target._versioned:
            versioned.append(owner)
    if not owners:
        if targets and targets[0]._is_gradient and not targets[0]._place.ranks.stepping:
            place = targets[0]._place
            place.ranks.before_gradient_write(place.name, hash((len(targets), *_numbers(arguments or ()))))
        return
    if place.ranks.before_write(place.name, hash((len(targets), *_numbers(arguments or ())))):
        for owner in versioned:
            owner.outdate()
    else:
        bump_versions([owner.mirror for owner in versioned if owner.mirror is not None])
    if arguments is not None and not place.ranks.stepping:
        written.owners = [*written.owners, *owners]


def after_writes() -> None:
    owners, written.owners = written.owners, ()
    for ranks in dict.fromkeys(owner.runtime for owner in owners):
        ranks.after_write([owner for owner in owners if owner.runtime is ranks])


def _numbers(arguments: Iterable[Any]) -> list[float]:
    found: list[float] = []
    for value in arguments:
        if type(value) is float or type(value) is int:
            found.append(value)
        elif type(value) is list and value and type(value[0]) is float:
            found += value
        elif type(value) is Tensor and not value.ndim and value.is_cpu and value.dtype == torch.int64:
            found.append(value.item())  # a count
    return [number for number in found if number == number]  # NaN hashes by its address


def store(target: ShardedTensor, part: Tensor) -> None:
    if isinstance(target, Upcast):
        target.store(part)
    elif part is not target._part:
        target._part.copy_(part)


def local_part(value: Tensor, place: Place) -> Tensor:
    """What this rank owns of `value`, if it is cut as `place` says."""
    if isinstance(value, SavedPart):
        return value.part_for(place)
    if isinstance(value, ShardedTensor) and not isinstance(value, ShardedView) and value._place == place:
        value._require_values()
        return value._part
    if hasattr(value, "full_tensor"):
        value = value.detach().full_tensor()  # type: ignore[attr-defined]
    return place.part_of(value.detach())


def assign_data(tensor: ShardedTensor, value: Tensor) -> None:
    """The values are copied. As in plain torch, earlier aliases of `tensor` keep the old ones."""
    if not isinstance(value, Tensor):
        raise TypeError(f"Variable data has to be a tensor, but got {type(value).__name__}")
    if isinstance(tensor, ShardedView | Upcast):
        tensor.data.copy_(value)
        return
    if value is tensor or vars(value).get("_part") is tensor._part:
        return
    place, owner, old = tensor._place, tensor._owner, tensor._part
    if value.is_meta:
        raise ShardingError(f"{place.name} is sharded, and can't go back to the meta device.")
    if value.shape != tensor.shape:
        place = dataclasses.replace(place, cut=Cut.by_rows(tuple(value.shape), place.cut.ranks))
    place.ranks.note_assignment(f"the .data of {place.name}")
    is_whole = not isinstance(value, SavedPart) and not hasattr(value, "full_tensor")
    part = local_part(agreed(value, tensor) if is_whole else value, place)
    is_parameter = isinstance(tensor, torch.nn.Parameter)
    if not is_parameter:
        tensor._owner = owner = None
    elif owner is not None and not getattr(value, "_uninitialized", False):
        owner.unfilled = False
        place.ranks.before_write(place.name, 1)
        owner.outdate()
        bump_versions([tensor])
    with Unobserved():
        if owner is not None and (value.shape, part.dtype, part.device) == (
            tensor.shape,
            old.dtype,
            old.device,
        ):
            tensor._part = old.detach()
            old.data = old.clone()
            tensor._part.copy_(part)
        else:
            tensor._part, tensor._place = part.clone(memory_format=torch.contiguous_format), place
    if (value.shape, part.dtype, part.device) != (tensor.shape, tensor.dtype, tensor.device):
        with torch.inference_mode(False):
            native_data.__set__(tensor, wrap(tensor._part, place))
    if owner is not None:
        owner.rebind(tensor._part)
