"""Moves tensors between a device and the host in place, a whole storage at a time.

Note [Moved in place]: each tensor stays the same object, and only points at other memory. So buckets,
optimizers and the program keep what they hold, and a tensor that is on the host can be read as any other.
A storage leaves the device only if all tensors on it are known. One that was left behind would hold the
memory anyway, and would no longer see the others' writes.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, cast

import torch
from torch import Tensor, UntypedStorage

from .._tensor.parameter import SHARD_HOLDERS
from .._tensor.sharded import ShardedTensor, wrap
from .._tensor.unreduced import Unreduced
from .._torch.autograd import base_of
from .._torch.tensors import is_dense, native_data, storage_holders
from .._tree import leaves


@dataclass
class Bundle:
    """The known tensors on one storage."""

    storage: UntypedStorage
    tensors: dict[int, Tensor] = field(default_factory=dict)
    """By identity."""

    @property
    def is_complete(self) -> bool:
        return storage_holders(self.storage) == len(self.tensors)

    def copy_to(self, storage: UntypedStorage) -> None:
        """Queue the copy on the current stream."""
        if storage.nbytes():
            _bytes_of(storage).copy_(_bytes_of(self.storage), non_blocking=True)

    def point_at(self, storage: UntypedStorage) -> None:
        """The bundle itself keeps the old storage, which a copy may still be reading."""
        for tensor in self.tensors.values():
            with torch.inference_mode(tensor.is_inference()):
                moved = torch.empty(0, dtype=tensor.dtype, device=storage.device)
                moved.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
                native_data.__set__(tensor, moved)


def _bytes_of(storage: UntypedStorage) -> Tensor:
    empty = torch.empty(0, dtype=torch.uint8, device=storage.device)
    return empty.set_(storage, 0, (storage.nbytes(),), (1,))


def room_for(bundle: Bundle, device: torch.device) -> UntypedStorage:
    return torch.empty(bundle.storage.nbytes(), dtype=torch.uint8, device=device).untyped_storage()


def tensors_of(tree: Any) -> Iterator[Tensor]:
    """The tensors in nested containers, each followed by those inside it."""
    for leaf in leaves(tree):
        if not isinstance(leaf, Tensor):
            continue
        yield leaf
        if type(leaf) in SHARD_HOLDERS:
            yield cast(ShardedTensor, leaf)._local
        elif type(leaf) is Unreduced:
            yield from tensors_of([leaf.own, leaf.reduced])
        elif not isinstance(leaf, ShardedTensor) and hasattr(leaf, "__tensor_flatten__"):
            yield from tensors_of([getattr(leaf, name) for name in leaf.__tensor_flatten__()[0]])


def bundles_of(tensors: Iterable[Tensor]) -> list[Bundle]:
    """Of the plain ones among `tensors`, and of the bases that views keep alive."""
    found: dict[UntypedStorage, Bundle] = {}
    for each in tensors:
        for tensor in (each, base_of(each)):
            if tensor is None or not is_dense(tensor) or tensor.is_conj() or tensor.is_neg():
                continue
            if (storage := tensor.untyped_storage()) not in found:
                found[storage] = Bundle(storage)
            found[storage].tensors[id(tensor)] = tensor
    return list(found.values())


def follow_local_shards(tensors: Iterable[Tensor]) -> None:
    """Have the sharded ones among `tensors` report the device that their local shards have moved to."""
    for tensor in cast(Iterable[ShardedTensor], tensors):
        if type(tensor) in SHARD_HOLDERS and tensor.device != tensor._local.device:
            with torch.inference_mode(tensor.is_inference()):
                native_data.__set__(tensor, wrap(tensor._local, tensor._sharding))
