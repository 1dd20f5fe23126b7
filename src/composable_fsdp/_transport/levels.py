"""Gathers and reductions in two levels: within a host, and across the hosts.

A ring over all ranks carries nearly all bytes over the network. Here only the ranks with the same place on
each host talk over it, and a host never receives what it already has. For two hosts that is half the bytes.

Between the levels a rank has its *share* of a bucket: a row for each host, which holds the shard of the rank
in this place there. A host's ranks together have the whole bucket, so a share is what the cache keeps to stay
off the network.
"""

import contextlib
import functools
import itertools
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from .._torch.tensors import foreach_copy
from .base import Gradients, Pending, Reduced, Transport, unpack_weights
from .storage import BucketSpec, Kept, Shards, Unsharded
from .streams import Wait, holding

MOST_HOSTS = 8
"""With more, a ring sends hardly more over the network, and the second level has too many pieces."""

_Terms = tuple[BucketSpec, Gradients, Tensor | None]
"""A bucket's full gradients, and a share from an earlier `reduce_within` that is to be added to their sum."""


def ranks_per_host(hosts: Sequence[object]) -> int:
    """How many neighbouring ranks share each host. It is 1 unless all hosts have equally many, in order."""
    count = hosts.count(hosts[0])
    distinct = list(dict.fromkeys(hosts))
    return count if list(hosts) == [host for host in distinct for _ in range(count)] else 1


class TwoLevelTransport(Transport):
    """Sends buckets over `within` and `across`. All else is small or rare, and goes over `flat`."""

    name = "collectives in two levels"

    def __init__(self, flat: Transport, within: Transport, across: Transport) -> None:
        super().__init__(flat.rank, flat.size, flat.device)
        self.flat, self.within, self.across = flat, within, across
        self.tuning, self.streams, self.host = flat.tuning, flat.streams, flat.host
        self.scratch, self.results = flat.scratch, flat.results
        self.widens = within.widens
        self._begun: dict[BucketSpec, tuple[Tensor, Pending[None]]] = {}
        """The shares that `begin_gather` has started to fill."""

    def allocate(self, specs: Sequence[BucketSpec]) -> list[Shards]:
        for level in (self.within, self.across):
            level.allocate([])  # Each opens its second communicator.
        return super().allocate(specs)

    # Weights

    def fence(self) -> None:
        while self._begun:  # left by a plan that the ranks gave up
            _, (_, arrival) = self._begun.popitem()
            arrival.wait()

    def begin_gather(self, buckets: Sequence[Shards]) -> None:
        """Start the gather across hosts one unit early, so that it overlaps the one within the host."""
        by_spec = {each.spec: each for each in buckets}  # Neighbours with tied weights name a bucket twice.
        buckets = [
            each for spec, each in by_spec.items() if spec.layout.shard_numel and spec not in self._begun
        ]
        if not buckets:
            return
        hosts, specs = self.across.size, [shards.spec for shards in buckets]
        shares = [self.scratch.take(hosts * spec.layout.shard_numel, spec.compute_dtype) for spec in specs]
        own_rows = [share.view(hosts, -1)[self.across.rank] for share in shares]
        with (
            self.streams.aside("upload") if any(spec.offload for spec in specs) else contextlib.nullcontext()
        ):
            foreach_copy(own_rows, [shards.flat for shards in buckets], non_blocking=True)
            arrival = Pending(None, [self.across._all_gather_many([share[:] for share in shares], own_rows)])
        self._begun.update((spec, (share, arrival)) for spec, share in zip(specs, shares, strict=True))

    def gather(self, buckets: Sequence[Shards], kept: Sequence[Kept] = ()) -> Pending[list[Unsharded]]:
        """A share in `kept` saves the first level. One that is still empty is filled."""
        new, hosts = defaultdict[BucketSpec, Kept](Kept), self.across.size
        kept = kept or [new[shards.spec] for shards in buckets]
        # All memory is taken before anything is sent. See Note [Out of memory].
        unsharded, arrivals, unpacks = list(map(self._empty_unsharded, buckets)), [], []
        outs: list[Tensor] = []
        for full, share in zip(unsharded, kept, strict=True):
            share.fetch()
            for run in full.runs or full.make_runs(self.rank):
                target = run.flat
                if run.layout.shard_numel and not run.layout.in_rank_order:
                    target = self.scratch.take(target.numel(), target.dtype)
                    unpacks.append(functools.partial(unpack_weights, target, [run]))
                if run.layout.shard_numel:
                    outs += target.view(hosts, -1).unbind()
        self.begin_gather([shards for shards, share in zip(buckets, kept, strict=True) if share.is_empty])
        pieces: list[Tensor] = []
        for shards, share in zip(buckets, kept, strict=True):
            if share.is_empty and shards.spec.layout.shard_numel:
                share.flat, arrival = self._begun.pop(shards.spec)
                arrivals.append(arrival)
            for start, _, run_layout in shards.spec.layout.gathered:
                if width := run_layout.shard_numel:
                    pieces += share.flat.view(hosts, -1)[:, start : start + width].unbind()
        if not outs:
            return Pending(unsharded, [])
        if not self.streams.asynchronous:  # To wait would block the host, so it is put off.
            return Pending(unsharded, [lambda: self._gather_within(arrivals, outs, pieces)(), *unpacks])
        with self.streams.aside("gather"):
            return Pending(unsharded, [self._gather_within(arrivals, outs, pieces), *unpacks])

    def _gather_within(self, arrivals: list[Pending[None]], outs: list[Tensor], pieces: list[Tensor]) -> Wait:
        first = [wait for arrival in arrivals for wait in arrival.waits]
        for arrival in arrivals:
            arrival.wait()
        return holding(self.within._all_gather_many(outs, pieces), first)

    # Gradients

    def reduce(
        self,
        specs: Sequence[BucketSpec],
        gradients: Sequence[Gradients],
        scale: float,
        *,
        lasting: bool,
        into: Sequence[Tensor | None] = (),
        earlier: Sequence[Tensor | None] = (),
    ) -> Pending[Reduced]:
        """`earlier` may have a share from `reduce_within` for each bucket, which is reduced too."""
        pool, nothing = self.results if lasting else self.scratch, [None] * len(specs)
        shards, waits, releases = [], list[Wait](), []
        by_dtypes: defaultdict[object, list[tuple[Tensor, _Terms]]] = defaultdict(list)
        for spec, grads, out, held in zip(specs, gradients, into or nothing, earlier or nothing, strict=True):
            shards.append(
                out := pool.take(spec.layout.shard_numel, spec.reduce_dtype) if out is None else out
            )
            if out.numel():
                by_dtypes[spec.sent_dtype, spec.reduce_dtype].append((out, (spec, grads, held)))
        for group in by_dtypes.values():
            outs, terms = zip(*group, strict=True)
            shares = self.reduce_within(terms, scale)
            first, rest = list(shares.waits), self._scales(terms[0][0], scale)[1]
            # A CPU waits for its neighbours now, so that the network works while it computes.
            with self.streams.aside("reduce"):
                sources = shares.wait().shards
                releases.append(holding(self.streams.mark(), first))
                waits += map(self.across._reduce_scatter, outs, sources, itertools.repeat(rest))
        return Pending(Reduced(shards, list(shards), releases if self.streams.asynchronous else []), waits)

    def travels_apart(self, spec: BucketSpec) -> bool:
        return True

    def reduce_within(self, buckets: Sequence[_Terms], scale: float) -> Pending[Reduced]:
        """The first level alone, for buckets of one kind. Each gets this rank's share of the host's sum."""
        hosts, first = self.across.size, buckets[0][0]
        shares = [
            self.scratch.take(hosts * spec.layout.shard_numel, spec.reduce_dtype) for spec, *_ in buckets
        ]
        messages = [
            (share, [spec.layout], [grads]) for share, (spec, grads, _) in zip(shares, buckets, strict=True)
        ]
        sources, scale = self._safe_to_sum(
            self._sources(messages, first.sent_dtype), first.reduce_dtype, self._scales(first, scale)[0]
        )
        outs, rows = ([row for each in flats for row in each.view(hosts, -1)] for flats in (shares, sources))
        wait = self.within._reduce_scatter_many(outs, rows, scale)
        for share, (*_, earlier) in zip(shares, buckets, strict=True):
            if earlier is not None:
                wait = functools.partial(_then_add, wait, share, earlier)
        return Pending(Reduced(shares, list(shares)), [wait])

    def _scales(self, spec: BucketSpec, scale: float) -> tuple[float, float]:
        """For each level. A mean is two means, which NCCL takes for nothing. float16 is divided first."""
        if scale == 1 / self.size and spec.reduce_dtype != torch.float16:
            return 1 / self.within.size, 1 / self.across.size
        return scale, 1.0

    # The rest

    def _all_gather(self, out: Tensor, local_shard: Tensor) -> Wait:
        return self.flat._all_gather(out, local_shard)

    def _reduce_scatter(self, out: Tensor, source: Tensor, scale: float) -> Wait:
        return self.flat._reduce_scatter(out, source, scale)

    def all_reduce(self, tensor: Tensor, scale: float = 1.0) -> Wait:
        return self.flat.all_reduce(tensor, scale)

    def all_to_all(self, out: Tensor, source: Tensor, out_sizes: list[int], source_sizes: list[int]) -> Wait:
        return self.flat.all_to_all(out, source, out_sizes, source_sizes)

    def broadcast(self, tensor: Tensor, source: int = 0) -> None:
        self.flat.broadcast(tensor, source)


def _then_add(wait: Wait, total: Tensor, term: Tensor) -> None:
    wait()
    total.add_(term)
