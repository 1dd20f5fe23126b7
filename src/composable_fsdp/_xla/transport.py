"""The transport for torch_xla. Its collectives are traced into the step's one graph, and nothing is a view.

Importing this module imports torch_xla, so only code that has seen an XLA device does.
"""

import contextlib
import math
import os
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.runtime as xr
from torch import Tensor

from .._errors import ShardingError
from .._layout import Layout
from .._torch.tensors import storage_holders, writes_to_storage
from .._transport.base import Gradients, Pending, Reduced, Transport, Tuning
from .._transport.storage import BucketSpec, ReusedTensors, Shards, Unsharded
from .._transport.streams import Wait, done

PIN_VARIABLE = "COMPOSABLE_FSDP_XLA_PIN_LAYOUT"

_LANE = 128
"""TPU collectives are efficient on multiples of this many elements."""

TUNING = Tuning(alone_bytes=1 << 16, message_bytes=0, shard_size_multiple=_LANE)
"""Matrices travel alone: the compiler reads a bias again in backward, which keeps all its message alive."""


def pins_layouts() -> bool:
    choice = os.environ.get(PIN_VARIABLE, "").strip() or "1"
    if choice not in ("0", "1"):
        raise ShardingError(f"{PIN_VARIABLE} is {choice!r}. Set it to 0 or 1.")
    return choice == "1"


def barrier(tensors: Sequence[Tensor]) -> None:
    """In place. The compiler may neither merge what follows with what came before, nor start it earlier."""
    if tensors := [tensor for tensor in tensors if tensor.device.type == "xla"]:
        xm.optimization_barrier_(tensors)


def random_state(device: torch.device) -> int:
    return int(xm.get_rng_state(str(device)))


@contextlib.contextmanager
def at_random_state(device: torch.device, state: int) -> Iterator[None]:
    before = random_state(device)
    xm.set_rng_state(state, str(device))
    try:
        yield
    finally:
        xm.set_rng_state(before, str(device))


def _padded(tensor: Tensor, numel: int) -> Tensor:
    flat = tensor.reshape(-1)
    return flat if flat.numel() == numel else F.pad(flat, (0, numel - flat.numel()))


class _TracedUnsharded(Unsharded):
    """Each weight has a storage of its own. `flat` has no values, so that a kept bucket holds no message."""

    _writes_to = staticmethod(writes_to_storage)  # So XLA needs no audits.

    def __init__(self, layout: Layout, tensors: list[Tensor]) -> None:
        super().__init__(torch.empty(layout.full_numel, dtype=tensors[0].dtype, device="meta"), layout)
        self.tensors = ReusedTensors(tensors)

    def is_aliased(self, *, but: int = 0) -> bool:
        holders = sum(storage_holders(tensor.untyped_storage()) for tensor in self.tensors)
        return super().is_aliased(but=but - holders)  # They count as holders of `flat` would.

    def _copy_from(self, current: Unsharded, edited: set[int]) -> None:
        self._copy_each_from(current, edited)
        self.note_versions()


class XlaTransport(Transport):
    """`groups` divides all devices into groups like this one. `host` connects the same ranks on the CPU.

    Note [Element 0]: torch_xla orders collectives by adding zero times the first element of one result
    to the next input. An infinity there would spread, so every row of a message starts with zeros.

    Note [Pinned layouts]: each rank compiles its own graph, and the graphs differ where rows don't divide
    evenly. The compiler may then lay out a collective's operand differently on two ranks, which corrupts
    it (pytorch/xla 3511). So layouts are pinned, as torch_xla's own functions pin them by default. One
    graph can't hold both pinned and unpinned all-reduces. A pinned all-gather is made of an all-reduce.
    """

    name = "xla"
    lazy = True

    def __init__(self, groups: Sequence[Sequence[int]], device: torch.device, host: Transport) -> None:
        super().__init__(host.rank, host.size, device)
        self.tuning, self._host = TUNING, host
        self._options: dict[str, Any] = {
            "groups": [list(group) for group in groups],
            "pin_layout": pins_layouts(),
        }
        self.anchors: list[Tensor] = []
        """The tensors that a compiler must not move a lazy gather ahead of."""
        self._gather_options = self._options
        self._on_cpu_devices = xr.device_type() == "CPU"
        if self._on_cpu_devices:
            self._options["channel_id"] = 1  # without one the CPU runtime aborts
            self._gather_options = {**self._options, "pin_layout": False}  # and it has no all-reduce

    def allocate(self, specs: Sequence[BucketSpec]) -> list[Shards]:
        cuts = (cut for spec in specs for cut in spec.layout.cuts)
        uneven = any(cut.shard_shape(0) != cut.shard_shape(self.size - 1) for cut in cuts)
        if uneven and not self._options["pin_layout"]:
            raise ShardingError(
                f"{PIN_VARIABLE}=0 is safe only if all ranks compile the same graph, but some parameters "
                f"don't divide evenly among {self.size} ranks. Unset it, or replicate those."
            )
        return super().allocate(specs)

    def gathers_in_background(self, spec: BucketSpec) -> bool:
        return False  # the compiler overlaps what it can

    # Weights

    def private_shards(self, spec: BucketSpec) -> Shards:
        shapes = (cut.shard_shape(self.rank) for cut in spec.layout.cuts)
        return Shards(spec, [torch.zeros(s, dtype=spec.dtype, device="cpu").to(self.device) for s in shapes])

    def gather(self, buckets: Sequence[Shards]) -> Pending[list[Unsharded]]:
        rows = [self._row(shards) for shards in buckets]
        if self.size > 1:
            barrier([*rows, *self.anchors])
        unsharded: list[Unsharded] = []
        for shards, row in zip(buckets, rows, strict=True):
            layout, matrix = shards.spec.layout, self._gather_message_rows(row)
            tensors = [
                piece.reshape(-1)[: cut.numel].reshape(cut.shape).clone()
                for cut, piece in zip(layout.cuts, _columns(matrix, layout), strict=True)
            ]
            unsharded.append(_TracedUnsharded(layout, tensors))
        return Pending(unsharded, [])

    def _row(self, shards: Shards) -> Tensor:
        layout = shards.spec.layout
        local_shards = [local_shard.to(shards.spec.compute_dtype) for local_shard in shards.local_shards]
        if layout.flat:
            pieces = [local_shard.reshape(-1) for local_shard in local_shards]
        else:
            pieces = [
                _padded(local_shard, cut.step)
                for local_shard, cut in zip(local_shards, layout.cuts, strict=True)
            ]
        padding = layout.shard_numel - sum(piece.numel() for piece in pieces)
        tail = [pieces[0].new_zeros(padding)] if padding else []
        return torch.cat([self._lane(shards.spec.compute_dtype), *pieces, *tail])

    def _lane(self, dtype: torch.dtype) -> Tensor:
        """The zeros that start a row.

        The CPU's compiler drops barriers before it orders the work, and would start all gathers at once.
        So there the zeros are computed from an anchor, in a way that a NaN can't spoil.
        """
        anchors = [anchor for anchor in self.anchors if anchor.is_floating_point() and anchor.numel()]
        if not (self._on_cpu_devices and anchors):
            return torch.zeros(_LANE, dtype=dtype, device=self.device)
        first = anchors[0].reshape(-1)[:1]
        return ((first > 1) & (first * first < 1)).to(dtype).expand(_LANE)

    # Gradients

    def reduce(
        self, specs: Sequence[BucketSpec], gradients: Sequence[Gradients], scale: float, **unused: object
    ) -> Pending[Reduced]:
        shards = [
            self._sum_rows(self._matrix(*bucket), scale) for bucket in zip(specs, gradients, strict=True)
        ]
        return Pending(Reduced(shards, shards), [])

    def _matrix(self, spec: BucketSpec, grads: Gradients) -> Tensor:
        layout, dtype = spec.layout, spec.reduce_dtype
        filled = [
            torch.zeros(cut.numel, dtype=dtype, device=self.device) if grad is None else grad.to(dtype)
            for cut, grad in zip(layout.cuts, grads, strict=True)
        ]
        if layout.flat:
            vector = torch.cat([grad.reshape(-1) for grad in filled])
            return _padded(vector, layout.full_numel).view(self.size, layout.shard_numel)
        columns = [
            _padded(grad, self.size * cut.step).view(self.size, cut.step)
            for cut, grad in zip(layout.cuts, filled, strict=True)
        ]
        return F.pad(torch.cat(columns, 1), (0, layout.shard_numel - sum(c.step for c in layout.cuts)))

    def split(self, shard: Tensor, layout: Layout) -> list[Tensor]:
        geometries = layout.geometries(self.rank)
        return [shard[at : at + math.prod(shape)].reshape(shape).clone() for shape, _, at in geometries]

    # Collectives

    def _gather_rows(self, row: Tensor) -> Tensor:
        return self._gather_message_rows(F.pad(row, (_LANE, 0)))

    def _gather_message_rows(self, row: Tensor) -> Tensor:
        """`row` starts with a lane of zeros, and the result does not."""
        if self.size == 1:
            return row[_LANE:].unsqueeze(0)
        wire = row.to(torch.int32) if row.dtype == torch.bool else row
        message: Tensor = xm.all_gather(wire.unsqueeze(0), 0, **self._gather_options)
        return message[:, _LANE:].to(row.dtype)

    def _sum_rows(self, matrix: Tensor, scale: float) -> Tensor:
        if matrix.dtype == torch.float16 and scale != 1:
            matrix, scale = matrix * scale, 1.0  # the sum could overflow where the mean does not
        if self.size == 1:
            return (matrix[0] * scale).clone() if scale != 1 else matrix[0].clone()
        row: Tensor = xm.reduce_scatter(
            xm.REDUCE_SUM, F.pad(matrix, (_LANE, 0)), scale, 0, self.size, **self._options
        )
        return row[0, _LANE:].clone()

    def _all_gather(self, out: Tensor, local_shard: Tensor) -> Wait:
        out.copy_(self._gather_rows(local_shard).reshape(-1))
        return done

    def _reduce_scatter(self, out: Tensor, source: Tensor, scale: float) -> Wait:
        out.copy_(self._sum_rows(source.view(self.size, -1), scale))
        return done

    def all_reduce(self, tensor: Tensor, scale: float = 1.0) -> Wait:
        if self._on_cpu_devices or self.size == 1:  # they have no all-reduce
            width = -(-tensor.numel() // self.size)
            mine = self._sum_rows(_padded(tensor, self.size * width).view(self.size, width), scale)
            tensor.copy_(self._gather_rows(mine).reshape(-1)[: tensor.numel()])
        else:
            tensor.copy_(
                xm.all_reduce(xm.REDUCE_SUM, F.pad(tensor, (_LANE, 0)), scale, **self._options)[_LANE:]
            )
        return done

    # What is not part of a step goes through the host. If it were traced, a rank that alone looked at
    # the result would run the collective alone.

    def _to_host(self, tensor: Tensor) -> Tensor:
        torch_xla.sync()
        return tensor.cpu()

    def stack_now(self, tensor: Tensor) -> Tensor:
        return self._host.stack(self._to_host(tensor))

    def broadcast(self, tensor: Tensor, source: int = 0) -> None:
        if self.size > 1:
            self._host.broadcast(shared := self._to_host(tensor), source)
            tensor.copy_(shared)


def _columns(matrix: Tensor, layout: Layout) -> Iterator[Tensor]:
    """For each parameter, a piece of the gathered rows that starts with its elements."""
    vector = matrix.reshape(-1) if layout.flat else matrix
    for cut, offset in zip(layout.cuts, layout.full_offsets, strict=True):
        start = offset // layout.ranks
        yield vector[offset : offset + cut.numel] if layout.flat else matrix[:, start : start + cut.step]
