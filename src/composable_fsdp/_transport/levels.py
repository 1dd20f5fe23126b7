"""Gathers and reductions in two levels: within a host, and across the hosts.

A ring over all ranks carries nearly all bytes over the network. Here only the ranks with the same place on
each host talk over it, and a host never receives what it already has. For two hosts that is half the bytes.

Between the levels a rank has its *share* of a bucket: a row for each host, which holds the shard of the rank
in this place there. A host's ranks together have the whole bucket, so a share is what the cache keeps to stay
off the network.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .._torch.tensors import foreach_copy
from .base import Gradients, Pending, Reduced, Transport, unpack_weights
from .storage import BucketSpec, Kept, Shards, Unsharded
from .streams import Side, Wait, done

MOST_HOSTS = 8
"""With more, a ring sends hardly more over the network, and the second level has too many pieces."""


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

    def allocate(self, specs: Sequence[BucketSpec]) -> list[Shards]:
        for level in (self.within, self.across):
            level.allocate([])  # Each opens its second communicator.
        return super().allocate(specs)

    def _then(self, first: Wait, second: Callable[[], Wait], side: Side) -> Wait:
        """Start `second` behind `first`: at once where a stream can wait, or else when the result is due."""
        if not self.streams.asynchronous:
            return functools.partial(_in_turn, first, second)
        with self.streams.aside(side):
            first()
            # See Note [Memory belongs to a stream]: `first` holds what it has sent.
            return functools.partial(_holding, second(), first)

    # Weights

    def gather(self, buckets: Sequence[Shards], kept: Sequence[Kept | None] = ()) -> Pending[list[Unsharded]]:
        """A share in `kept` saves the first level. One that is still empty is filled."""
        unsharded, hosts = list(map(self._empty_unsharded, buckets)), self.across.size
        shares, own_rows, sources, unpacks = [], [], [], []
        outs: list[Tensor] = []
        pieces: list[Tensor] = []
        for shards, full, share in zip(buckets, unsharded, kept or [None] * len(buckets), strict=True):
            layout, share = shards.spec.layout, share or Kept()
            if not layout.shard_numel:
                continue
            if share.is_empty:
                share.flat = self.scratch.take(hosts * layout.shard_numel, shards.spec.compute_dtype)
                shares.append(share.flat[:])
                own_rows.append(share.flat.view(hosts, -1)[self.across.rank])
                sources.append(shards.flat)
            share.fetch()
            rows = share.flat.view(hosts, -1)
            for stretch, run in zip(layout.gathered, full.runs or full.make_runs(self.rank), strict=True):
                if not (width := run.layout.shard_numel):
                    continue
                target = run.flat
                if not run.layout.in_rank_order:
                    target = self.scratch.take(target.numel(), target.dtype)
                    unpacks.append(functools.partial(unpack_weights, target, [run]))
                outs += target.view(hosts, -1).unbind()
                pieces += rows[:, stretch.start : stretch.start + width].unbind()
        if not outs:
            return Pending(unsharded, [])
        within = functools.partial(self.within._all_gather_many, outs, pieces)
        if not shares:
            return Pending(unsharded, [self._then(done, within, "gather"), *unpacks])
        with (
            self.streams.aside("upload")
            if any(each.spec.offload for each in buckets)
            else contextlib.nullcontext()
        ):
            foreach_copy(own_rows, sources, non_blocking=True)
            across = self.across._all_gather_many(shares, own_rows)
            return Pending(unsharded, [self._then(across, within, "gather"), *unpacks])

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
        shards, waits = [], []
        for spec, grads, out, held in zip(specs, gradients, into or nothing, earlier or nothing, strict=True):
            out = pool.take(spec.layout.shard_numel, spec.reduce_dtype) if out is None else out
            shards.append(out)
            if not out.numel():
                continue
            share = self.reduce_within(spec, grads, scale, held)
            source, rest = share.value.shards[0], self._scales(spec, scale)[1]
            across = functools.partial(self.across._reduce_scatter, out, source, rest)
            if self.streams.asynchronous:
                waits.append(self._then(share.waits[0], across, "reduce"))
            else:  # The host waits for its neighbours now, so that the network works while it computes.
                share.wait()
                waits.append(across())
        return Pending(Reduced(shards, list(shards)), waits)

    def travels_apart(self, spec: BucketSpec) -> bool:
        return True

    def reduce_within(
        self, spec: BucketSpec, grads: Gradients, scale: float, earlier: Tensor | None
    ) -> Pending[Reduced]:
        """The first level alone. Its result is this rank's share of the host's sum, plus `earlier`."""
        hosts, scale = self.across.size, self._scales(spec, scale)[0]
        share = self.scratch.take(hosts * spec.layout.shard_numel, spec.reduce_dtype)
        source = self._source([spec.layout], [grads], spec.sent_dtype)
        if share.dtype == torch.float16 and scale != 1:
            source, scale = self._scaled(source, scale), 1.0
        wait = self.within._reduce_scatter_many(
            share.view(hosts, -1).unbind(), source.view(hosts, -1).unbind(), scale
        )
        if earlier is not None:
            wait = functools.partial(_then_add, wait, share, earlier)
        return Pending(Reduced([share], [share]), [wait])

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


def _in_turn(first: Wait, second: Callable[[], Wait]) -> None:
    first()
    second()()


def _holding(wait: Wait, held: object) -> None:
    wait()


def _then_add(wait: Wait, total: Tensor, term: Tensor) -> None:
    wait()
    total.add_(term)
