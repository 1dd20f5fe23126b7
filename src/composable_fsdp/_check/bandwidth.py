"""Times each collective on the library's own groups, and checks every element of its result."""

import functools
import statistics
import time
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from .._errors import ShardingError
from .._layout import Layout
from .._transport.base import Transport
from .._transport.storage import BucketSpec

_REPEATS = 5


class Collectives:
    """Messages of about `size` bytes, in whole numbers, so that every sum is exact."""

    def __init__(self, transport: Transport, size: int) -> None:
        self._transport, ranks = transport, transport.size
        single, width = torch.float32, max(size // (4 * ranks), 1)
        self.nbytes = 4 * ranks * width
        self._spec = BucketSpec(Layout([(ranks, width)], ranks), single, single, single, single)
        (self._shards,) = transport.allocate([self._spec])
        self._pattern = (
            torch.arange(ranks * width, device=transport.device).remainder(61).float().view(ranks, -1)
        )
        self._mine = self._pattern + transport.rank % 7
        self._sum = ranks * self._pattern + sum(rank % 7 for rank in range(ranks))
        self._shards.local_shards[0].copy_(self._pattern[transport.rank])

    def all(self) -> Iterator[tuple[str, float, Callable[[], float]]]:
        """For each: its name, the share of a message that crosses a rank's link, and what times it."""
        transport, buffer = self._transport, self._mine.clone().view(-1)
        share = (transport.size - 1) / transport.size

        def gather() -> Tensor:
            return transport.gather([self._shards]).wait()[0].flat

        def reduce_scatter() -> Tensor:
            return transport.reduce([self._spec], [[buffer]], 1.0, lasting=False).wait().shards[0]

        def all_reduce() -> Tensor:
            transport.all_reduce(buffer)()
            return buffer

        def broadcast() -> Tensor:
            transport.broadcast(buffer)
            return buffer

        measure = functools.partial(functools.partial, self._measure, buffer)
        yield "all-gather", share, measure(gather, self._pattern)
        yield "reduce-scatter", share, measure(reduce_scatter, self._sum[transport.rank])
        yield "all-reduce", 2 * share, measure(all_reduce, self._sum)
        yield "broadcast", 1.0, measure(broadcast, self._pattern)

    def _measure(self, buffer: Tensor, collective: Callable[[], Tensor], wanted: Tensor) -> float:
        device, seconds, wrong = self._transport.device, [], 0
        for _ in range(1 + _REPEATS):
            buffer.copy_(self._mine.view(-1))
            self._transport.stack(torch.zeros(1, device=device)).cpu()  # All ranks start together.
            start = time.perf_counter()
            result = collective()
            torch.get_device_module(device).synchronize(device)
            seconds.append(time.perf_counter() - start)
            wrong = max(wrong, int((result != wanted.view(-1)).sum()))
        if wrong:
            raise ShardingError(f"{wrong} of {wanted.numel()} elements arrived wrong.")
        return statistics.median(seconds[1:])
