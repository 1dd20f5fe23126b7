"""`weight.data = value` in a forward, which points a gathered weight at other memory until that ends."""

import torch
from torch import Tensor

from ..._torch.tensors import Unobserved, native_data
from ..._transport.storage import Unsharded
from ..buckets.bucket import Bucket


class AssignedData(dict[int, tuple[Tensor, Tensor]]):
    """By their indices: a bucket's weights that were assigned to, each with an alias of its own memory."""

    def __init__(self, bucket: Bucket) -> None:
        self._bucket = bucket

    def assign(self, index: int, weight: Tensor, value: Tensor) -> None:
        with Unobserved():
            self[index] = weight, self[index][1] if index in self else native_data.__get__(weight)
        native_data.__set__(weight, value)

    def lasting_cast(self) -> str | None:
        """The name of a trainable weight that the forward has cast to a dtype of its own."""
        spec = self._bucket.spec
        for index, (weight, _) in self.items():
            if weight.requires_grad and weight.dtype not in (spec.dtype, spec.compute_dtype):
                return self._bucket.names[index]
        return None

    def store(self, full: Unsharded) -> None:
        """Copy the values into `full`, where they count as edits, and point the weights back at it."""
        with Unobserved():
            while self:
                index, (weight, target) = self.popitem()
                if not self._same_memory(value := native_data.__get__(weight), target):
                    self._store_value(full, index, value, target)
                native_data.__set__(weight, target)

    def _store_value(self, full: Unsharded, index: int, value: Tensor, target: Tensor) -> None:
        for alias in full.watched(index):
            if self._same_memory(alias, target):
                alias.data = alias.clone()  # As in plain torch, it keeps the old values.
        is_only_cast = value.dtype != target.dtype and torch.equal(value.to(target.dtype), target)
        if not is_only_cast:
            full.watch(index, target)
            target.copy_(value.clone())

    def _same_memory(self, first: Tensor, second: Tensor) -> bool:
        has_memory = not self._bucket.topologies[0].shards.lazy
        return has_memory and first.dtype == second.dtype and first.is_set_to(second)
