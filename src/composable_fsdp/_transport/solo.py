"""A group of one rank, and what it has in common with shared memory: weights that are simply there."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .base import Pending, Transport, Wait, done
from .packing import Gradients, pack_gradients
from .storage import Shards, Spec, Whole


class VisibleTransport(Transport):
    """Every rank can read all shards, so a gather is at most a cast or a copy to the device."""

    takes_short_rows = True

    def gathers_in_background(self, spec: Spec) -> bool:
        return spec.offload and self.device.type != "cpu"

    def gather(self, slabs: Sequence[Shards]) -> Pending[list[Whole]]:
        wholes: list[Whole] = []
        waits: list[Wait] = []
        for shards in slabs:
            spec = shards.spec
            whole = shards.visible or Whole(
                self.scratch.take(spec.layout.whole_numel, spec.dtype), spec.layout
            )
            if spec.offload or spec.compute_dtype != spec.dtype:
                stored, flat = whole.flat, self.scratch.take(spec.layout.whole_numel, spec.compute_dtype)
                whole = Whole(flat, spec.layout)
                if spec.offload:
                    with self.copier.aside():
                        flat.copy_(stored, non_blocking=True)
                    if event := self.copier.mark():
                        waits.append(event.wait)
                else:
                    flat.copy_(stored)
            wholes.append(whole)
        return Pending(wholes, waits)


class SoloTransport(VisibleTransport):
    name = "solo"

    def __init__(self, device: torch.device) -> None:
        super().__init__(0, 1, device)

    def private_shards(self, spec: Spec) -> Shards:
        shards = super().private_shards(spec)
        assert shards.flat is not None
        shards.visible = Whole(shards.flat, spec.layout, lasting=True)
        return shards

    def _reduce_message(
        self, out: Tensor, specs: Sequence[Spec], gradients: Sequence[Gradients], scale: float
    ) -> Wait:
        pack_gradients(out, [spec.layout for spec in specs], gradients)
        return self.all_reduce(out, scale)

    def _all_gather(self, out: Tensor, part: Tensor) -> Wait:
        out.copy_(part)
        return done

    def _reduce_scatter(self, out: Tensor, source: Tensor, scale: float) -> Wait:
        return self.all_reduce(out.copy_(source), scale)

    def all_reduce(self, tensor: Tensor, scale: float = 1.0) -> Wait:
        if scale != 1:
            tensor.mul_(scale)
        return done

    def broadcast(self, tensor: Tensor, source: int = 0) -> None:
        pass
