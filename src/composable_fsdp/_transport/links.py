"""gloo connections among one group of ranks.

In a small group each rank is linked to all others. In a large one it is linked only to those that are a
power of two ahead or behind, so that its sockets grow with the logarithm of the group.
"""

import contextlib
import datetime
import threading
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._torch.groups import gloo_backend, programs_backends
from .streams import Wait

MOST_DIRECT = 8
"""Up to this many ranks, all pairs are linked."""

PeerTensor = tuple[int, Tensor]
"""A peer, and what goes to it or comes from it."""

_NEVER_SENT = 2**31 - 1


def rounds(size: int) -> list[tuple[int, int]]:
    """For each round of an all-gather: how far a message goes, and how many ranks' rows it holds."""
    return [(1 << power, min(1 << power, size - (1 << power))) for power in range((size - 1).bit_length())]


class Links:
    """One rank's connections. Making them is collective. Methods raise gloo's error when a peer is gone."""

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: datetime.timedelta) -> None:
        self.rank, self.size, self.direct = rank, size, size <= MOST_DIRECT
        self.backend = gloo_backend(store, rank, size, timeout, lazy=not self.direct)
        self._unwaited: dict[int, list[dist.Work]] = {}
        """If an error drops a receive before its data is read, gloo reads nothing more from that peer."""
        distances = range(1, size) if self.direct else [s * d for d, _ in rounds(size) for s in (1, -1)]
        self.peers = list(dict.fromkeys((rank + distance) % size for distance in distances))
        if not self.direct:  # Connect now: a rank that died before that would be awaited, not missed.
            self.bitwise_or(torch.zeros(1, dtype=torch.uint8, device="cpu"))

    def exchange(self, outbox: Sequence[PeerTensor], inbox: Sequence[PeerTensor], tag: int = 0) -> Wait:
        # A send starts once its receive is posted, so the receives go first.
        works = [self.backend.recv([tensor], peer, tag) for peer, tensor in inbox if tensor.numel()]
        works += [self.backend.send([tensor], peer, tag) for peer, tensor in outbox if tensor.numel()]
        self._unwaited[id(works)] = works

        def wait() -> None:
            while works:
                works.pop().wait()
            self._unwaited.pop(id(works), None)

        return wait

    def bitwise_or(self, bits: Tensor) -> None:
        """OR in place. Each round doubles the ranks heard from, and hearing one twice does no harm."""
        heard = torch.empty_like(bits)
        for distance, _ in rounds(self.size):
            ahead, behind = (self.rank + distance) % self.size, (self.rank - distance) % self.size
            self.exchange([(ahead, bits)], [(behind, heard)])()
            bits |= heard

    def all_gather(self, rows: Tensor) -> None:
        """Fill in the other ranks' rows. Each round doubles the run that a rank holds from its own on."""
        for distance, count in rounds(self.size):
            ahead, behind = (self.rank + distance) % self.size, (self.rank - distance) % self.size
            self.exchange(
                [(behind, piece) for piece in _run(rows, self.rank, count)],
                [(ahead, piece) for piece in _run(rows, ahead, count)],
            )()

    def is_broken(self) -> bool:
        """Whether a peer has died or hung up. gloo remembers each question, so ask only on suspicion."""
        try:
            for peer in self.peers:
                _listen(self.backend, peer)
        except RuntimeError:
            return True
        return False

    def hang_up(self) -> None:
        _hang_up(self.backend, self.peers)


def _listen(gloo: Any, peer: int) -> dist.Work:
    work: dist.Work = gloo.recv([torch.empty(1, device="cpu")], peer, _NEVER_SENT)
    return work


def _hang_up(gloo: Any, peers: Sequence[int]) -> None:
    """gloo has no call that closes its connections, but a receive that times out does."""
    for peer in peers:
        with contextlib.suppress(RuntimeError):
            _listen(gloo, peer).wait(datetime.timedelta(milliseconds=1))


def abort_programs_groups() -> None:
    """End the program's own collectives, which would wait for ever for a rank that has left its step."""
    for group, backend in programs_backends():
        if isinstance(backend, dist.ProcessGroupGloo):
            _hang_up(backend, [peer for peer in range(group.size()) if peer != group.rank()])
        threading.Thread(target=group.abort, daemon=True).start()  # It waits for the device.


def _run(rows: Tensor, first: int, count: int) -> list[Tensor]:
    """`count` rows from `first` on, which may wrap around the end."""
    return [rows[first : first + count], rows[: max(first + count - len(rows), 0)]]
