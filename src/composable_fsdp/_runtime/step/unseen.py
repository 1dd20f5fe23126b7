"""Finds the writes to plain tensors that no dispatch has seen, by their versions or their values."""

import torch
from torch import Tensor

from ..._torch.autograd import version_of
from ..._torch.tensors import Unobserved, native_data
from ..._transport.storage import Unsharded
from ..._xla.devices import is_lazy
from .weights import WeightOrigin, as_computed


def store_indirect_edits(origin: WeightOrigin, full: Unsharded) -> set[int]:
    """Bring what a forward wrote to copies, or assigned to `.data`, into the unsharded bucket.

    Returns the parameters that have changed in ways that the bucket's version counters don't show.
    """
    if origin.copies:
        _store_copies(origin, full)
    edited = _store_assigned(origin, full) if origin.assigned else set()
    if origin.aliases:
        edited.update(index for index, alias in origin.aliases if version_of(alias))
        origin.aliases.clear()
    return edited


def _store_copies(origin: WeightOrigin, full: Unsharded) -> None:
    copies, origin.copies = origin.copies, []
    through_data = {index for index, alias in origin.aliases if version_of(alias)}
    with Unobserved():
        for weight in copies:
            if version_of(weight) or weight.bucket_index in through_data:
                full.tensors[weight.bucket_index].copy_(origin.bucket.as_stored(weight.bucket_index, weight))


def lasting_cast(origin: WeightOrigin) -> str | None:
    """The name of a trainable weight that the running forward has cast to a dtype of its own."""
    bucket = origin.bucket
    for index, weight in origin.assigned.items():
        if weight.requires_grad and weight.dtype not in (bucket.spec.dtype, bucket.spec.compute_dtype):
            return bucket.names[index]
    return None


def _store_assigned(origin: WeightOrigin, full: Unsharded) -> set[int]:
    """Copy what was assigned to `.data` into the unsharded bucket. Returns the changed parameters."""
    assigned, origin.assigned, stored = origin.assigned, {}, set()
    with Unobserved():
        for index, weight in assigned.items():
            value, target = native_data.__get__(weight), full.tensors[index].data
            if not _same_memory(value, target):
                value = origin.bucket.as_stored(index, value)
                for at, alias in origin.aliases:
                    if at == index and _same_memory(alias, target):
                        alias.data = alias.clone()  # as in plain torch, it keeps the old values
                is_cast = value.dtype != target.dtype and torch.equal(value.to(target.dtype), target)
                if not is_cast:
                    target.copy_(value.clone())
                    stored.add(index)
            native_data.__set__(weight, as_computed(target, origin.parameter(index)))
    return stored


def _same_memory(first: Tensor, second: Tensor) -> bool:
    return not is_lazy(first.device) and first.dtype == second.dtype and first.is_set_to(second)
