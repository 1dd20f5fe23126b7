"""Lets `torch.distributed.checkpoint` save and load our own tensor type, with no message.

That type stands where a DTensor can't: in optimizer state, in flattened units, in uneven tensor-parallel
ones, and in a model that still waits for its values. The three methods are torch's protocol for subclasses.
"""

from typing import Any

import torch
from torch import Tensor

from .._layout import Shape
from .._region import Region
from .._tensor.sharded import ShardedTensor
from .._tensor.writes import before_write
from .reader import region_of, window_of


def _pieces(tensor: ShardedTensor) -> dict[Shape, Tensor]:
    if not tensor.numel():
        return {(0,) * tensor.ndim: tensor._local.new_empty(tensor.shape)}
    region = region_of(tensor) or Region.all_of(tensor.shape)
    return {box.offsets: view for box, view in region.views(*window_of(tensor))}


def _chunks(tensor: ShardedTensor) -> list[Any]:
    from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

    return [ChunkStorageMetadata(torch.Size(at), piece.shape) for at, piece in _pieces(tensor).items()]


def _write_items(tensor: ShardedTensor, name: str, _: object) -> list[Any]:
    from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
    from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

    properties = TensorProperties.create_from_tensor(tensor._lent())
    return [
        WriteItem(
            MetadataIndex(name, chunk.offsets),
            WriteItemType.SHARD,
            tensor_data=TensorWriteData(chunk, properties, tensor.shape),
        )
        for chunk in _chunks(tensor)
    ]


def _chunks_to_load(tensor: ShardedTensor) -> list[Any]:
    before_write([tensor], overwrites=True)
    return _chunks(tensor)


def _piece_at(tensor: ShardedTensor, index: Any) -> Tensor:
    return _pieces(tensor)[tuple(index.offset)]


def install() -> None:
    methods = {
        "__create_write_items__": _write_items,
        "__create_chunk_list__": _chunks_to_load,
        "__get_tensor_shard__": _piece_at,
    }
    for name, method in methods.items():
        setattr(ShardedTensor, name, method)
