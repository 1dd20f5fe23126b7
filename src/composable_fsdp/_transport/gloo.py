"""The collectives transport for CPU ranks, on gloo."""

import functools
import itertools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from .._torch.tensors import Unobserved
from .base import Transport, add_up
from .collectives import as_bytes, as_real
from .links import Links, PeerTensor, rounds
from .streams import Wait, all_of
from .watchdog import Watchdog

_TAGS = 1 << 28


class GlooTransport(Transport):
    """Gathers and reductions as sends and receives between all pairs of ranks.

    gloo's own `all_gather` and `reduce_scatter` allocate and copy on each call, which makes them
    several times slower on large messages. Here each byte goes straight to where it is needed.
    """

    name = "collectives"
    takes_short_rows = widens = True

    def __init__(self, links: Links, watchdog: Watchdog) -> None:
        super().__init__(links.rank, links.size, torch.device("cpu"))
        self._links, self._watchdog = links, watchdog
        self._calls = itertools.count()

    def _all_gather(self, out: Tensor, local_shard: Tensor) -> Wait:
        rows, peers = out.view(self.size, -1).unbind(), self._links.peers
        wait = self._exchange([(peer, local_shard) for peer in peers], [(peer, rows[peer]) for peer in peers])
        if rows[self.rank].data_ptr() != local_shard.data_ptr():
            rows[self.rank].copy_(local_shard)
        return wait

    def _reduce_scatter(self, out: Tensor, source: Tensor, scale: float) -> Wait:
        return self._prepare_reduce_scatter(out, source, scale)()

    def _reduce_scatter_many(self, outs: Sequence[Tensor], sources: Sequence[Tensor], scale: float) -> Wait:
        starts = list(map(self._prepare_reduce_scatter, outs, sources, itertools.repeat(scale)))
        return all_of([start() for start in starts])

    def _prepare_reduce_scatter(self, out: Tensor, source: Tensor, scale: float) -> Callable[[], Wait]:
        """Takes the memory, and returns what sends. See Note [Out of memory]."""
        width, peers = out.numel(), self._links.peers
        rows = [source[rank * width : (rank + 1) * width] for rank in range(self.size)]
        own = rows[self.rank]
        out = out[: own.numel()]
        inbox = [out] if source.dtype == out.dtype else []
        inbox += [self.scratch.take(own.numel(), source.dtype) for _ in peers[len(inbox) :]]
        outbox = [(peer, rows[peer]) for peer in peers]

        def finish(wait: Wait) -> None:
            wait()
            add_up(out, [own, *inbox], scale)

        return lambda: functools.partial(finish, self._exchange(outbox, list(zip(peers, inbox, strict=True))))

    def all_reduce(self, tensor: Tensor, scale: float = 1.0) -> Wait:
        work = self._links.backend.allreduce([as_real(tensor)])

        def finish() -> None:
            self._watchdog.wait(work)
            if scale != 1:
                tensor.mul_(scale)

        return finish

    def all_to_all(self, out: Tensor, source: Tensor, out_sizes: list[int], source_sizes: list[int]) -> Wait:
        """In a large group this links each rank to all others."""
        inbox, outbox = (
            list(enumerate(out.split_with_sizes(out_sizes))),
            list(enumerate(source.split_with_sizes(source_sizes))),
        )
        (_, target), (_, own) = inbox.pop(self.rank), outbox.pop(self.rank)
        wait = self._exchange(outbox, inbox)
        target.copy_(own)
        return wait

    def broadcast(self, tensor: Tensor, source: int = 0) -> None:
        self._watchdog.wait(self._links.backend.broadcast(as_bytes(tensor), source))

    def _exchange(self, outbox: Sequence[PeerTensor], inbox: Sequence[PeerTensor]) -> Wait:
        with self._watchdog:
            transferred = self._links.exchange(outbox, inbox, 1 + next(self._calls) % _TAGS)

        def wait() -> None:
            with self._watchdog:
                transferred()

        return wait


class RelayedGlooTransport(GlooTransport):
    """For groups in which a rank is linked only to a few others, which pass the rows on.

    It sends as many bytes as the direct way, in a logarithmic number of rounds. A thread takes the
    messages through their rounds, in the order of the calls, while the program computes.
    """

    takes_short_rows = widens = False

    def __init__(self, links: Links, watchdog: Watchdog) -> None:
        super().__init__(links, watchdog)
        self._thread = ThreadPoolExecutor(1, "composable_fsdp relay")

    def _all_gather(self, out: Tensor, local_shard: Tensor) -> Wait:
        rows = out.view(self.size, -1)
        if rows[self.rank].data_ptr() != local_shard.data_ptr():
            rows[self.rank].copy_(local_shard)
        return self._in_background(self._links.all_gather, rows)

    def _prepare_reduce_scatter(self, out: Tensor, source: Tensor, scale: float) -> Callable[[], Wait]:
        # Row `i` of the sums belongs to the rank that is `i` ahead. The source may be the user's gradient.
        sums, inbox = (self.scratch.take(n * out.numel(), out.dtype) for n in (self.size, self.size // 2))
        torch.cat(source.tensor_split([self.rank * out.numel()])[::-1], out=sums)
        return functools.partial(
            self._in_background, self._sum_rows, out, sums.view(self.size, -1), inbox, scale
        )

    def _sum_rows(self, out: Tensor, sums: Tensor, inbox: Tensor, scale: float) -> None:
        """The rounds of `Links.all_gather` backwards: each halves the rows that a rank still holds."""
        for distance, count in reversed(rounds(self.size)):
            ahead, behind = (self.rank + distance) % self.size, (self.rank - distance) % self.size
            received = inbox.view(-1, out.numel())[:count]
            self._links.exchange([(ahead, sums[distance : distance + count])], [(behind, received)])()
            sums[:count] += received
        torch.mul(sums[0], scale, out=out)

    def _in_background(self, work: Callable[..., None], *args: object) -> Wait:
        job = [args]  # The thread lets go of the tensors before the wait ends.

        def run() -> None:
            with Unobserved():
                work(*job.pop())

        future = self._thread.submit(run)

        def wait() -> None:
            with self._watchdog:
                future.result()

        return wait


def gloo_transport(links: Links, watchdog: Watchdog) -> Transport:
    return (GlooTransport if links.direct else RelayedGlooTransport)(links, watchdog)
