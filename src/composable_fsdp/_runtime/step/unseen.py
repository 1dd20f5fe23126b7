"""Writes to gathered weights that the unsharded bucket's version counters don't show."""

import torch
from torch import Tensor

from ..._torch.autograd import version_of
from ..._torch.tensors import Unobserved, native_data
from ..._transport.storage import Unsharded
from ..buckets.bucket import Bucket

Watched = tuple[int, Tensor, int]
"""A parameter's index, a tensor with its values, and that tensor's version when it was handed out."""


class IndirectEdits:
    """Owns the other tensors through which a running forward can write to one bucket, by their indices."""

    def __init__(self, bucket: Bucket) -> None:
        self._bucket = bucket
        self.aliases: list[Watched] = []
        """Those handed out through `.data`. Each has a version counter of its own."""
        self.assigned: dict[int, Tensor] = {}
        """The weights that `.data = ...` has pointed at other memory."""

    def assign(self, index: int, weight: Tensor, value: Tensor) -> None:
        """Do `weight.data = value`, until `store` points the weight back at gathered memory."""
        if index in self._bucket.reordered:  # Its copy must last until then.
            self.aliases.append((index, native_data.__get__(weight), 0))
        native_data.__set__(weight, value)
        self.assigned[index] = weight

    def lasting_cast(self) -> str | None:
        """The name of a trainable weight that the forward has cast to a dtype of its own."""
        spec = self._bucket.spec
        for index, weight in self.assigned.items():
            if weight.requires_grad and weight.dtype not in (spec.dtype, spec.compute_dtype):
                return self._bucket.names[index]
        return None

    def store(self, full: Unsharded) -> set[int]:
        """Bring the writes into `full`, and return those that `full` can't tell of."""
        aliases, assigned = self.aliases, self.assigned
        self.aliases, self.assigned = [], {}
        edited = {index for index, alias, version in aliases if version_of(alias) != version}
        with Unobserved():
            for index, weight in assigned.items():
                copy = full.copies.get(index)
                target = (copy.tensor if copy else full.tensors[index]).data
                if self._store_value(index, native_data.__get__(weight), target, aliases):
                    edited.add(index)
                native_data.__set__(weight, target)
        for index in edited & full.copies.keys():
            full.copies[index].store_in(full.tensors[index])
        return edited

    def _store_value(self, index: int, value: Tensor, target: Tensor, aliases: list[Watched]) -> bool:
        """Returns whether `value` has changed `target`."""
        if self._same_memory(value, target):
            return False
        for at, alias, _ in aliases:
            if at == index and self._same_memory(alias, target):
                alias.data = alias.clone()  # As in plain torch, it keeps the old values.
        if value.dtype != target.dtype and torch.equal(value.to(target.dtype), target):
            return False  # only a cast
        target.copy_(value.clone())
        return True

    def _same_memory(self, first: Tensor, second: Tensor) -> bool:
        has_memory = not self._bucket.topologies[0].shards.lazy
        return has_memory and first.dtype == second.dtype and first.is_set_to(second)
