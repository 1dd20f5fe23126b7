"""The collectives transport for CPU ranks, on gloo."""

import itertools
from typing import Any

import torch
from torch import Tensor

from .base import Transport, Wait, add_up
from .collectives import as_bytes, as_real
from .watch import Watch

_TAGS = 1 << 30


class GlooTransport(Transport):
    """Gathers and reductions as sends and receives between pairs of ranks.

    gloo's own `all_gather` and `reduce_scatter` allocate and copy on each call, which makes them
    several times slower on large messages. Here each byte goes straight to where it is needed.
    """

    name = "collectives"
    takes_short_rows = True

    def __init__(self, backend: Any, watch: Watch) -> None:
        super().__init__(backend.rank(), backend.size(), torch.device("cpu"))
        self._backend, self._watch = backend, watch
        self._peers = [(self.rank + step) % self.size for step in range(1, self.size)]
        self._calls = itertools.count()

    def _all_gather(self, out: Tensor, part: Tensor) -> Wait:
        rows = out.view(self.size, -1).unbind()
        wait = self._exchange([part] * len(self._peers), [rows[peer] for peer in self._peers])
        if rows[self.rank].data_ptr() != part.data_ptr():
            rows[self.rank].copy_(part)
        return wait

    def _reduce_scatter(self, out: Tensor, source: Tensor, scale: float) -> Wait:
        width = out.numel()
        rows = [source[rank * width : (rank + 1) * width] for rank in range(self.size)]
        own = rows[self.rank]
        out = out[: own.numel()]
        inbox = [out, *(self.scratch.take(own.numel(), out.dtype) for _ in self._peers[1:])]
        wait = self._exchange([rows[peer] for peer in self._peers], inbox)

        def finish() -> None:
            wait()
            add_up(out, [own, *inbox], scale)

        return finish

    def all_reduce(self, tensor: Tensor, scale: float = 1.0) -> Wait:
        work = self._backend.allreduce([as_real(tensor)])

        def finish() -> None:
            self._watch.wait(work)
            if scale != 1:
                tensor.mul_(scale)

        return finish

    def broadcast(self, tensor: Tensor, source: int = 0) -> None:
        self._watch.wait(self._backend.broadcast(as_bytes(tensor), source))

    def _exchange(self, outbox: list[Tensor], inbox: list[Tensor]) -> Wait:
        tag, backend = next(self._calls) % _TAGS, self._backend
        with self._watch:
            # A send starts once its receive is posted, so the receives go first.
            works = [backend.recv([t], p, tag) for p, t in zip(self._peers, inbox, strict=True) if t.numel()]
            works += [
                backend.send([t], p, tag) for p, t in zip(self._peers, outbox, strict=True) if t.numel()
            ]

        def wait() -> None:
            with self._watch:
                while works:
                    works.pop().wait()

        return wait
