"""Lets `torch.distributed.checkpoint` save and load our own tensor type, with no message.

That type stands where a DTensor can't: in optimizer state, in flattened units, and in a model that
still waits for its values. The three methods here are torch's protocol for tensor subclasses.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .._layout import Shape
from .._tensor.sharded import ShardedTensor
from .._tensor.writes import before_write
from .model import window_of


def boxes(shape: Shape, start: int, stop: int) -> Iterator[tuple[Shape, Shape]]:
    """The offsets and sizes of the boxes that make up a range of a tensor's elements, in their order."""
    if start < stop and not shape:
        yield (), ()
    while start < stop and shape:
        width = math.prod(shape[1:])
        row, column = divmod(start, width)
        if column or stop - start < width:
            end = min(stop, (row + 1) * width)
            for offsets, sizes in boxes(shape[1:], column, end - row * width):
                yield (row, *offsets), (1, *sizes)
        else:
            end = stop - stop % width
            yield (row, *[0] * len(shape[1:])), ((end - start) // width, *shape[1:])
        start = end


def _pieces(tensor: ShardedTensor) -> dict[Shape, Tensor]:
    if not tensor.numel():
        return {(0,) * tensor.ndim: tensor._part.new_empty(tensor.shape)}
    start, part = window_of(tensor)
    found = list(boxes(tuple(tensor.shape), start, start + part.numel()))
    runs = part.view(-1).split_with_sizes([math.prod(sizes) for _, sizes in found])
    return {offsets: run.view(sizes) for (offsets, sizes), run in zip(found, runs, strict=True)}


def _chunks(tensor: ShardedTensor) -> list[Any]:
    from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

    return [ChunkStorageMetadata(torch.Size(at), piece.shape) for at, piece in _pieces(tensor).items()]


def _write_items(tensor: ShardedTensor, name: str, _: object) -> list[Any]:
    from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
    from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

    properties = TensorProperties.create_from_tensor(tensor.to_local())
    return [
        WriteItem(
            MetadataIndex(name, chunk.offsets),
            WriteItemType.SHARD,
            tensor_data=TensorWriteData(chunk, properties, tensor.shape),
        )
        for chunk in _chunks(tensor)
    ]


def _chunks_to_load(tensor: ShardedTensor) -> list[Any]:
    before_write([tensor], whole=True)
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
