"""What a rank's device holds, by kind, at the fullest moment that is sampled.

The allocator's statistics are only read. The program may be measuring its own peak, so none is reset.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .._runtime.buckets.bucket import Bucket
from .._runtime.optim.optimizers import _known as stepped_optimizers
from .._runtime.runtime import Runtime
from .._runtime.schedule.spans import Span
from .._runtime.units.unit import Unit
from .._tensor.sharded import ShardedTensor
from .._tensor.unreduced import Unreduced
from .._transport.memory import Gauge, spare_bytes
from .._tree import leaves

_SAMPLED = {"forward", "gather", "reduce", "finish backward"}
"""Memory is sampled where these spans end."""


def gathered_bytes(bucket: Bucket) -> int:
    return bucket.spec.layout.full_numel * bucket.spec.compute_dtype.itemsize


class MemoryWatch:
    """A CPU has no allocator to ask, so there only the kinds that the library can count are known."""

    def __init__(self, runtime: Runtime, units: Sequence[Unit], device: torch.device) -> None:
        self._runtime, self._device = runtime, device
        self._allocator = None if device.type == "cpu" else Gauge(device)
        self._handles = {unit.handle.name: unit.handle for unit in units}
        self._arriving: dict[int, list[Bucket]] = {}
        """For each gather in flight, its buckets."""
        self._optimizer: tuple[int, int] | None = None
        """A number of steps, and the bytes of the optimizers' state after them."""
        self._fullest, self._kinds = -1, dict[str, int]()

    def after(self, span: Span, *, has_sent: bool) -> None:
        if span.what == "gather" and has_sent:
            handles = filter(None, map(self._handles.get, span.names.split(", ")))
            self._arriving[span.message] = [bucket for handle in handles for bucket in handle.buckets]
        elif span.what == "wait for gather":
            self._arriving.pop(span.message, None)
        if span.what in _SAMPLED:
            self.sample()

    def sample(self) -> None:
        if self._allocator is None:
            kinds = self._count()
            if sum(kinds.values()) > self._fullest:
                self._fullest, self._kinds = sum(kinds.values()), kinds
        elif (total := self._allocator.used()) > self._fullest:
            self._fullest, self._kinds = total, self._count()

    def result(self) -> dict[str, Any]:
        spare = spare_bytes(self._device, self._runtime.comm.size)
        if self._allocator is None:
            unknown = {"activations": None, "unsampled": None}
            return {"peak": self._fullest, "spare": spare, "kinds": self._kinds | unknown}
        counted = sum(self._kinds.values())
        sampled = max(self._fullest, counted)
        peak = max(self._allocator.peak(), sampled)
        rest = {"activations": sampled - counted, "unsampled": peak - sampled}
        return {"peak": peak, "spare": spare, "kinds": self._kinds | rest}

    def _count(self) -> dict[str, int]:
        routes = self._runtime.executor.routes.values()
        buckets = {bucket for route in routes if (bucket := route.bucket())}
        buckets = {b for b in buckets if not b.is_vacant and b.topologies[0].device == self._device}
        stored = [bucket for bucket in buckets if self._allocator is None or not bucket.spec.offload]
        return {
            "parameters": sum(b.spec.layout.shard_numel * b.spec.dtype.itemsize for b in stored),
            "gradients": sum(map(self._reduced_gradients, stored)) + sum(map(self._own_gradients, buckets)),
            "optimizer": self._optimizer_state(),
            "kept": self._runtime.executor.cache.kept_bytes(),
            "in_flight": self._gathered() + sum(each.size for each in self._runtime.executor._in_flight),
        }

    def _reduced_gradients(self, bucket: Bucket) -> int:
        """A buffer for `.grad` may be there before the gradients are, and on a CPU also after them."""
        has_buffer = bucket.gradients and bucket.gradients.flat.untyped_storage().nbytes()
        reduced = (
            grad.reduced if isinstance(grad, Unreduced) else grad for grad in bucket.stored_gradients()
        )
        if has_buffer or bucket._incoming or any(grad is not None for grad in reduced):
            return bucket.spec.layout.shard_numel * bucket.spec.grad_dtype.itemsize
        return 0

    def _own_gradients(self, bucket: Bucket) -> int:
        """This rank's full gradients, which wait for the rest of their bucket or for the end of `no_sync`."""
        grads = [grad for grad in bucket.fresh if grad is not None]
        if bucket in self._runtime.executor.unsynced:
            grads += [held.own for _, _, held in bucket.held()]
        return sum(grad.nbytes for grad in grads if grad.device == self._device)

    def _gathered(self) -> int:
        """The weights that are gathered or on their way, other than those that are kept."""
        arriving = (bucket for buckets in self._arriving.values() for bucket in buckets)
        copies = {
            full
            for handle in self._handles.values()
            for bucket, full in zip(handle.buckets, handle.unsharded or (), strict=False)
            if not full.lasting and full is not bucket.cached
        }
        on_their_way = sum(gathered_bytes(bucket) for bucket in arriving if bucket.cached is None)
        return on_their_way + sum(full.flat.nbytes for full in copies)

    def _optimizer_state(self) -> int:
        steps = self._runtime.schedule.writes.steps
        if self._optimizer is None or self._optimizer[0] != steps:
            states = [state for optimizer in list(stepped_optimizers) for state in optimizer.state.values()]
            tensors = {id(plain): plain for leaf in leaves(states) for plain in _plain_tensors(leaf)}
            size = sum(tensor.nbytes for tensor in tensors.values() if tensor.device == self._device)
            if self._runtime.state.stepping:  # The step may not have made its state yet.
                return size
            self._optimizer = steps, size
        return self._optimizer[1]


def _plain_tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, ShardedTensor):
        yield from _plain_tensors(value._local)
    elif hasattr(value, "__tensor_flatten__"):
        for name in value.__tensor_flatten__()[0]:
            yield from _plain_tensors(getattr(value, name))
    elif isinstance(value, Tensor) and not value.is_sparse:
        yield value
