"""One message of gradients, through its stages."""

import operator
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..._transport.base import Pending, Reduced, Transport
from ..._transport.storage import BucketSpec
from ..._transport.streams import holding
from ..._transport.topology import Topology
from .routes import Route

_is_offloaded, _reduce_dtype = operator.attrgetter("offload"), operator.attrgetter("reduce_dtype")


class Reduction:
    """Gradients on their way: summed within the shard group, then across the replicas, then downloaded.

    On an accelerator all stages are queued at once, on side streams, so that the computation waits for
    none of them before `wait`. Elsewhere a wait blocks the host, and so is put off for as long as it can be.
    """

    def __init__(
        self,
        topology: Topology,
        routes: list[Route],
        specs: Sequence[BucketSpec],
        start: Callable[[float], Pending[Reduced]],
        size: int,
        *,
        is_held_back: bool = False,
    ) -> None:
        """`start` takes the scale of the first stage. One that `is_held_back` has no other stage."""
        shards, replicas = topology.shards, topology.replicas
        self.routes, self.size, self.is_held_back = routes, size, is_held_back
        self.message = 0
        has_many = len(specs) > 1 or bool(specs[0].layout.runs)
        self.is_unit = has_many and size > shards.tuning.message_bytes
        """Whether it has a whole unit's large gradients. Such a reduction uses up the in-flight limit."""
        # float16 is divided before either sum, which could overflow. An all-reduce only sums, so a replica
        # divides in the copy that makes its message.
        divides_first = torch.float16 in map(_reduce_dtype, specs) or topology.divisor
        if not routes[0].mean:
            scale = self._scale = 1.0
        elif divides_first or (shards.size == 1 and not shards.lazy):
            scale, self._scale = 1 / (topology.divisor or topology.size), 1.0
        else:
            scale, self._scale = 1 / shards.size, 1 / replicas.size
        first = self._pending = start(scale)
        self.replicas = replicas if replicas.size > 1 and not is_held_back else None
        """Until the second stage has started."""
        self._specs, self._streams = specs, shards.streams
        self._downloads = any(map(_is_offloaded, specs)) and not is_held_back
        # See Note [Memory belongs to a stream]. A wait holds the message that was sent.
        self._held = [*first.waits, first.value] if self._streams.asynchronous else []
        self.releases = first.value.releases
        if self.replicas and (self._streams.asynchronous or shards.size == 1):
            self.sum_replicas(self.replicas)
        if self._downloads and self._streams.asynchronous:
            self._download()

    def sum_replicas(self, replicas: Transport) -> None:
        """Start the second stage. All ranks must do so at the same point among their messages."""
        with self._streams.aside("relay"):
            reduced, self.replicas = self._pending.wait(), None
            if self._held and not self.releases:
                self.releases.append(holding(self._streams.mark(), self._held[:-1]))
                self._held = [reduced]
            waits = [
                replicas.all_reduce(local_shard, self._scale)
                for local_shard in reduced.buffers
                if local_shard.numel()
            ]
        self._pending = Pending(reduced, waits)

    def release(self) -> None:
        """Wait for the first of several stages, which frees the full gradients. The rest is small."""
        while self.releases:
            self.releases.pop()()
            self.is_unit = False

    def _download(self) -> None:
        self._downloads, streams = False, self._streams
        with streams.aside("download"):
            shards = [
                streams.download(shard, spec.grad_dtype, pin=spec.pin) if spec.offload else shard
                for shard, spec in zip(self._pending.wait().shards, self._specs, strict=True)
            ]
            self._pending = Pending(Reduced(shards, []), [streams.mark()])

    def wait(self) -> list[Tensor]:
        """Each bucket's reduced shard. An offloaded one is on the host, and ready after `finish_copies`."""
        if self.replicas:
            self.sum_replicas(self.replicas)
        if self._downloads:
            self._download()
        return self._pending.wait().shards
