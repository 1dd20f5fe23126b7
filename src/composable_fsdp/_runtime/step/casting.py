"""Moves inputs to the device, and casts inputs, outputs and buffers under mixed precision."""

import operator
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from ..._tree import map_instances

PRODUCTS = nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d
"""Layers whose input must have their weight's dtype."""


def move(tree: Any, device: torch.device) -> Any:
    """A `PackedSequence` moves itself, and leaves its batch sizes on the host."""
    return map_instances((Tensor, PackedSequence), operator.methodcaller("to", device), tree)


def cast_floats(tree: Any, dtype: torch.dtype) -> Any:
    return map_instances(
        Tensor, lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor, tree
    )


def cast_leading(
    args: tuple[Any, ...], foreign: Collection[torch.dtype], dtype: torch.dtype
) -> tuple[Any, ...]:
    """Cast the first argument, the activation, if it comes in the precision of a neighbouring unit."""
    if args and isinstance(args[0], Tensor) and args[0].dtype in foreign and args[0].is_floating_point():
        return (args[0].to(dtype), *args[1:])
    return args


class CastBuffers:
    """Gives a forward cast copies of its buffers. The stored ones keep their dtype, and get its changes."""

    def __init__(self, buffers: Sequence[tuple[dict[str, Any], str, torch.dtype]]) -> None:
        self._swapped: list[tuple[dict[str, Any], str, Tensor, Tensor]] = []
        for holder, key, dtype in buffers:
            stored = holder.get(key)
            if stored is not None and stored.is_floating_point() and stored.dtype != dtype:
                with torch.inference_mode(False):
                    holder[key] = low = stored.to(dtype)
                self._swapped.append((holder, key, stored, low))

    def casts(self) -> list[Tensor]:
        return [low for *_, low in self._swapped]

    def restore(self) -> None:
        for holder, key, stored, low in self._swapped:
            current = holder.get(key)
            if current is low:
                with torch.no_grad():
                    # Edits through `.data` leave the version alone, so compare the values.
                    stored.data.copy_(torch.where(low == stored.to(low.dtype), stored, low))
                holder[key] = stored
            elif current is not None and current.dtype == low.dtype:
                holder[key] = current.to(stored.dtype)
