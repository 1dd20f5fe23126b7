"""The transport for a group of one rank, and the base class that it shares with shared memory."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .base import Pending, ReduceMessage, Transport, pack_gradients
from .storage import BucketSpec, Shards, Unsharded
from .streams import Wait, done


class VisibleTransport(Transport):
    """Every rank can read all shards, so a gather is at most a cast or a copy to the device."""

    takes_short_rows = True

    def gathers_in_background(self, spec: BucketSpec) -> bool:
        return spec.offload and self.device.type != "cpu"

    def gather(self, buckets: Sequence[Shards]) -> Pending[list[Unsharded]]:
        unsharded: list[Unsharded] = []
        waits: list[Wait] = []
        for shards in buckets:
            spec = shards.spec
            full = shards.visible or Unsharded(
                self.scratch.take(spec.layout.full_numel, spec.dtype), spec.layout
            )
            if spec.offload or spec.compute_dtype != spec.dtype:
                stored, full = full.flat, self._empty_unsharded(shards)
                if spec.offload:
                    with self.streams.aside("upload"):
                        full.flat.copy_(stored, non_blocking=True)
                        waits.append(self.streams.mark())
                else:
                    full.flat.copy_(stored)
            unsharded.append(full)
        return Pending(unsharded, waits)


class SoloTransport(VisibleTransport):
    """A group of one rank. Its shard is the unsharded bucket, so it sends nothing."""

    name = "solo"

    def __init__(self, device: torch.device) -> None:
        super().__init__(0, 1, device)

    def private_shards(self, spec: BucketSpec) -> Shards:
        shards = super().private_shards(spec)
        assert shards.flat is not None
        shards.visible = Unsharded(shards.flat, spec.layout, lasting=True)
        shards.visible.is_own = True
        return shards

    def _reduce_messages(self, messages: Sequence[ReduceMessage], dtype: torch.dtype, scale: float) -> Wait:
        for out, layouts, gradients in messages:
            first = gradients[0][0]
            if first is not None and first.dtype == out.dtype and first.numel() == out.numel():
                torch.mul(first, scale, out=out.view(first.shape))
            else:
                pack_gradients(out, layouts, gradients)
                self.all_reduce(out, scale)
        return done

    def all_to_all(self, out: Tensor, source: Tensor, out_sizes: list[int], source_sizes: list[int]) -> Wait:
        return self._all_gather(out, source)

    def _all_gather(self, out: Tensor, local_shard: Tensor) -> Wait:
        out.copy_(local_shard)
        return done

    def _reduce_scatter(self, out: Tensor, source: Tensor, scale: float) -> Wait:
        return self.all_reduce(out.copy_(source), scale)

    def all_reduce(self, tensor: Tensor, scale: float = 1.0) -> Wait:
        if scale != 1:
            tensor.mul_(scale)
        return done

    def broadcast(self, tensor: Tensor, source: int = 0) -> None:
        pass
