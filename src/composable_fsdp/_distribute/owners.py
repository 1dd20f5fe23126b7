"""Gives each parameter one rank that steps its full tensor, and moves the local shards there and back."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._layout import Cut
from .._transport.base import Pending, Transport
from .._transport.topology import Topology

_MESSAGES_IN_A_ROUND = 4
"""An owner steps this many times `Tuning.message_bytes` of parameters at once, or else one."""


class Owned(NamedTuple):
    """A parameter, and the rank of its topology that owns it."""

    param: Tensor
    cut: Cut
    owner: int


def cost_of(shape: Sequence[int]) -> int:
    """Orthogonalising or preconditioning a matrix takes products with its smaller side squared."""
    numel = math.prod(shape)
    return numel * min(shape[0], numel // shape[0]) if len(shape) > 1 and numel else numel


def assign(costs: Sequence[int], loads: list[int]) -> list[int]:
    """An owner for each cost: the highest first, each to the least loaded rank. `loads` is updated."""
    owners = [0] * len(costs)
    for index in sorted(range(len(costs)), key=lambda index: -costs[index]):
        owners[index] = loads.index(min(loads))
        loads[owners[index]] += costs[index]
    return owners


def rounds_of(entries: Iterable[Owned], topology: Topology) -> list[list[Owned]]:
    """In each round every owner steps a bounded batch of one dtype.

    Costly parameters share a round, so that few ranks wait.
    """
    limit = _MESSAGES_IN_A_ROUND * topology.shards.tuning.message_bytes
    rounds: dict[tuple[torch.dtype, int], list[Owned]] = {}
    filling: dict[tuple[torch.dtype, int], tuple[int, int]] = {}
    for entry in sorted(entries, key=lambda entry: -cost_of(entry.cut.shape)):
        dtype = entry.param.dtype
        size = entry.cut.numel * dtype.itemsize
        number, filled = filling.get((dtype, entry.owner), (0, 0))
        if filled and filled + size > limit:
            number, filled = number + 1, 0
        filling[dtype, entry.owner] = number, filled + size
        rounds.setdefault((dtype, number), []).append(entry)
    return list(rounds.values())


def _length(cut: Cut, rank: int) -> int:
    start, stop = cut.bounds(rank)
    return stop - start


class Round:
    """One round's exchanges: local shards go to their owners, come back, and are shared with the replicas."""

    def __init__(self, entries: Sequence[Owned], topology: Topology) -> None:
        self._entries, self._topology, self._dtype = entries, topology, entries[0].param.dtype
        first, size = topology.replicas.rank * topology.shards.size, topology.shards.size
        self._by_peer = [[entry for entry in entries if entry.owner == first + peer] for peer in range(size)]
        self.mine = self._by_peer[topology.shards.rank]

    def fetch(self, parts: dict[int, tuple[Tensor, Tensor]]) -> Pending[list[list[Tensor]]]:
        """Start sending to the owners.

        `parts` has the local shards of each parameter and its gradient, by the parameter's `id`.
        """
        shards = self._topology.shards
        outbox = [[part for entry in owned for part in parts[id(entry.param)]] for owned in self._by_peer]
        inbox = [[_length(e.cut, peer) for e in self.mine for _ in range(2)] for peer in range(shards.size)]
        return self._exchange(shards, outbox, inbox)

    def full_tensors(self, fetched: Pending[list[list[Tensor]]]) -> list[tuple[Tensor, Tensor]]:
        """The parameter and the gradient, for each that this rank owns."""
        joined = list(map(torch.cat, zip(*fetched.wait(), strict=True)))
        return [
            (joined[2 * at].view(e.cut.shape), joined[2 * at + 1].view(e.cut.shape))
            for at, e in enumerate(self.mine)
        ]

    def give_back(self, full_tensors: Sequence[Tensor]) -> Pending[list[list[Tensor]]]:
        shards = self._topology.shards
        flats = [(full.reshape(-1), entry.cut) for full, entry in zip(full_tensors, self.mine, strict=True)]
        outbox = [[flat[slice(*cut.bounds(peer))] for flat, cut in flats] for peer in range(shards.size)]
        return self._exchange(
            shards, outbox, [[_length(e.cut, shards.rank) for e in owned] for owned in self._by_peer]
        )

    def parts(self, returned: Pending[list[list[Tensor]]]) -> list[tuple[Owned, Tensor]]:
        """This rank's new local shard of each parameter of the round, flat."""
        shards, replicas = self._topology.shards, self._topology.replicas
        order = sorted(self._entries, key=lambda entry: entry.owner)
        parts = [part for received in returned.wait() for part in received]
        if replicas.size > 1:
            inbox = [
                [_length(entry.cut, shards.rank) for entry in order if entry.owner // shards.size == replica]
                for replica in range(replicas.size)
            ]
            shared = self._exchange(replicas, [parts] * replicas.size, inbox).wait()
            parts = [part for received in shared for part in received]
        return list(zip(order, parts, strict=True))

    def _exchange(
        self, transport: Transport, outbox: Sequence[Sequence[Tensor]], inbox: Sequence[Sequence[int]]
    ) -> Pending[list[list[Tensor]]]:
        """One message to each rank. `inbox` has the lengths of the pieces that come from each."""
        pieces = [piece for to_peer in outbox for piece in to_peer]
        lengths = [piece.numel() for piece in pieces]
        source = transport.scratch.take(sum(lengths), self._dtype)
        for target, piece in zip(source.split_with_sizes(lengths), pieces, strict=True):
            target.view(piece.shape).copy_(piece)
        sent, expected = (
            [sum(piece.numel() for piece in to_peer) for to_peer in outbox],
            list(map(sum, inbox)),
        )
        out = transport.scratch.take(sum(expected), self._dtype)
        wait = transport.all_to_all(out, source, expected, sent)
        rows = zip(out.split_with_sizes(expected), inbox, strict=True)
        return Pending([list(row.split_with_sizes(list(sizes))) for row, sizes in rows], [wait])
