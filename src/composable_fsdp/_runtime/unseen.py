"""Finds the writes to plain tensors that no dispatch has seen, by their versions or their values."""

import torch
from torch import Tensor

from .._torch.autograd import version_of
from .._torch.tensors import Unobserved, native_data
from .._transport.storage import Whole
from .weights import Source

_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


def edited_indices(source: Source, whole: Whole, versions: list[int]) -> set[int]:
    """The parameters that were written to since the whole's tensors had `versions`."""
    edited = _store_assigned(source, whole) if source.assigned else set()
    whole.versions = versions
    edited |= whole.take_edits()
    if source.aliases:
        edited.update(index for index, alias in source.aliases if version_of(alias))
        source.aliases.clear()
    return edited


def _store_assigned(source: Source, whole: Whole) -> set[int]:
    """Copy what was assigned to `.data` into the whole. Returns the parameters that this changed."""
    assigned, source.assigned, stored = source.assigned, {}, set()
    with Unobserved():
        for index, weight in assigned.items():
            value, target = native_data.__get__(weight), whole.tensors[index].data
            if not _same_memory(value, target):
                for at, alias in source.aliases:
                    if at == index and _same_memory(alias, target):
                        alias.data = alias.clone()  # as in plain torch, it keeps the old values
                is_cast = value.dtype != target.dtype and torch.equal(value.to(target.dtype), target)
                if not is_cast:
                    target.copy_(value.clone())
                    stored.add(index)
            native_data.__set__(weight, target)
    return stored


def _same_memory(first: Tensor, second: Tensor) -> bool:
    return first.device.type != "xla" and first.dtype == second.dtype and first.is_set_to(second)


def checksum(tensor: Tensor) -> Tensor:
    bits = _BITS.get(tensor.dtype.itemsize, torch.int64)
    with Unobserved():
        return tensor.detach().reshape(-1).view(bits).sum(dtype=bits)
