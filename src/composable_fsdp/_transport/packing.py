"""Copies between parameters and messages. A message is a matrix with one row for each rank."""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .._layout import Layout
from .._torch.tensors import chunk_cat
from .storage import WholeRun

Gradients = Sequence[Tensor | None]
"""A bucket's whole gradients on one rank. `None` counts as zeros."""

_FEW, _SHORTEST_BLOCK = 1 << 20, 16
"""Up to this many elements, in blocks at least this long, a table sorts faster than views of columns."""


@functools.lru_cache(maxsize=32)
def _orders(ranks: int, widths: tuple[tuple[int, ...], ...]) -> tuple[int, list[Tensor]]:
    """A block size, and for each bucket the blocks of the message that make up its whole."""
    columns = [width for bucket in widths for width in bucket]
    block = math.gcd(*columns)
    if block < _SHORTEST_BLOCK or not all(widths):
        return block, []
    numbers = torch.arange(ranks * sum(columns) // block, dtype=torch.int32, device="cpu").view(ranks, -1)
    pieces = iter(numbers.split([width // block for width in columns], dim=1))
    return block, [torch.cat([next(pieces).reshape(-1) for _ in bucket]) for bucket in widths]


def unpack_weights(message: Tensor, runs: Sequence[WholeRun]) -> None:
    """Sort gathered shards into their wholes."""
    ranks = runs[0].layout.ranks
    if message.is_cpu and message.numel() <= _FEW:
        block, orders = _orders(ranks, tuple([tuple(run.layout.widths) for run in runs]))
        if orders:
            blocks = message.view(-1, block)
            for order, run in zip(orders, runs, strict=True):
                torch.index_select(blocks, 0, order, out=run.flat.view(-1, block))
            return
    widths, columns = [], []
    for run in runs:
        widths += run.layout.widths
        columns += run.columns
    torch.split_with_sizes_copy(message.view(ranks, sum(widths)), widths, dim=1, out=columns)


def pack_gradients(message: Tensor, layouts: Sequence[Layout], gradients: Sequence[Gradients]) -> None:
    """Fill `message` so that row `r` holds what belongs to rank `r`'s shards."""
    ranks, zero = layouts[0].ranks, message.new_zeros(())
    pieces = []
    for layout, grads in zip(layouts, gradients, strict=True):
        filled = [
            zero.expand(cut.shape)
            if grad is None
            else grad
            if grad.dtype == zero.dtype
            else grad.to(zero.dtype)
            for cut, grad in zip(layout.cuts, grads, strict=True)
        ]
        if layout.flat:
            vectors = [*(grad.reshape(-1) for grad in filled), zero.expand(layout.whole_numel - layout.numel)]
            if len(layouts) == 1:
                torch.cat(vectors, out=message)
                return
            filled = [torch.cat(vectors)]
        elif len(layout.widths) > len(layout.cuts):
            filled.append(zero.expand(ranks, layout.widths[-1]))
        pieces += [piece if piece.ndim else piece.view(1) for piece in filled if piece.numel()]
    if message.device.type not in ("cpu", "meta"):  # One input that is not would cost CUDA's fused kernel.
        pieces = [piece.contiguous() for piece in pieces]
    if pieces:
        chunk_cat(pieces, 0, ranks, out=message.view(ranks, -1))
