"""The interface that the runtime sees, built on four primitives that each back end supplies."""

import functools
import itertools
import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from .._errors import ShardingError
from .._layout import Layout
from .._torch.tensors import chunk_cat, foreach_copy
from .storage import BucketSpec, GatherRecipe, Pool, Shards, Unsharded, UnshardedRun, local_shards_of
from .streams import Wait, all_of, done, streams_of

T = TypeVar("T")

MIB = 1 << 20

Gradients = Sequence[Tensor | None]
"""A bucket's full gradients on one rank. `None` counts as zeros."""

ReduceMessage = tuple[Tensor, Sequence[Layout], Sequence[Gradients]]
"""Where the reduced shards go, and the runs and full gradients that make them."""

_Dtypes = tuple[torch.dtype, torch.dtype]
"""The one in which gradients are sent, and the one in which they are summed."""


@dataclass
class Pending(Generic[T]):
    """Work in flight. `value` is valid after `wait`."""

    value: T
    waits: list[Wait]

    def wait(self) -> T:
        while self.waits:
            self.waits.pop(0)()
        return self.value


@dataclass
class Reduced:
    shards: list[Tensor]
    """This rank's flat shard of each bucket's gradient."""
    buffers: list[Tensor]
    """The same memory, as few tensors as possible."""
    releases: list[Wait] = field(default_factory=list)
    """Where a second stage follows on a side stream: waits for the first, which hold the full gradients."""


@dataclass(frozen=True)
class Tuning:
    """The sizes at which a kind of device is efficient."""

    alone_bytes: float
    """A parameter whose local shard is this large travels alone, and is never packed."""
    message_bytes: int
    """Small neighbours travel together, up to this many unsharded bytes."""
    shard_size_multiple: int | None = None
    bucket_bytes: int = 0
    """A unit's parameters of one kind share a bucket up to this size, so that the host has less to do."""
    unit_bytes: int = 0
    """A unit's gradients are reduced in one launch up to this many bytes, however large each is."""
    slack_bytes: int = 0
    """Small reductions may be in flight up to this many bytes, so that the host need not wait for each."""
    grown_bytes: int = 0
    """In the middle of a forward or a backward, small neighbours travel together up to this many bytes."""
    most_apart: int = 0
    """Up to this many parameters of a large bucket are each gathered in place, in one launch."""

    @staticmethod
    def of(device_type: str) -> "Tuning":
        if device_type == "cpu":
            return Tuning(MIB // 2, 4 * MIB, bucket_bytes=32 * MIB, slack_bytes=8 * MIB)
        return Tuning(
            4 * MIB,
            32 * MIB,
            bucket_bytes=512 * MIB,
            unit_bytes=512 * MIB,
            grown_bytes=128 * MIB,
            most_apart=16,
        )


class Transport(ABC):
    """Moves tensors among one group of ranks. All of them make the same calls in the same order."""

    name: str
    lazy = False
    """Whether work is traced and compiled, not run as it is called."""
    takes_short_rows = False
    """Whether `_reduce_scatter` accepts a source that lacks its trailing padding."""
    widens = False
    """Whether `_reduce_scatter` accepts a source of a narrower dtype, and sums it in that of `out`."""
    host = torch.device("cpu")
    """Where offloaded shards are."""

    def __init__(self, rank: int, size: int, device: torch.device) -> None:
        self.rank, self.size, self.device = rank, size, device
        self.tuning = Tuning.of(device.type)
        self.streams = streams_of(device)
        self.scratch = Pool(device)
        """Memory for gathered weights and messages."""
        self.results = Pool(device, exact=True)
        """Memory for gradients that stay in `.grad`."""

    # What a back end supplies. Tensors are flat and contiguous.

    @abstractmethod
    def _all_gather(self, out: Tensor, local_shard: Tensor) -> Wait:
        """Fill `out` with all ranks' `local_shard`. `local_shard` may be this rank's own row of `out`."""

    @abstractmethod
    def _reduce_scatter(self, out: Tensor, source: Tensor, scale: float) -> Wait:
        """Fill `out` with `scale` times the sum of this rank's row of every `source`."""

    @abstractmethod
    def all_reduce(self, tensor: Tensor, scale: float = 1.0) -> Wait:
        """Replace `tensor` by `scale` times its sum over the ranks, with the same bits on each."""

    @abstractmethod
    def broadcast(self, tensor: Tensor, source: int = 0) -> None:
        """Replace `tensor` by that of the group's rank `source`."""

    # What a back end may supply

    def _all_gather_many(self, outs: Sequence[Tensor], local_shards: Sequence[Tensor]) -> Wait:
        """Several all-gathers, in one launch if launches are dear."""
        return all_of(list(map(self._all_gather, outs, local_shards)))

    def _reduce_scatter_many(self, outs: Sequence[Tensor], sources: Sequence[Tensor], scale: float) -> Wait:
        """Several reduce-scatters of one dtype, likewise."""
        return all_of([self._reduce_scatter(*pair, scale) for pair in zip(outs, sources, strict=True)])

    def all_to_all(self, out: Tensor, source: Tensor, out_sizes: list[int], source_sizes: list[int]) -> Wait:
        """Send each rank its run of `source`, and fill `out` with a run from each."""
        raise ShardingError(
            f"distribute_optimizer needs an all-to-all, which the {self.name} transport lacks."
        )

    # What the runtime calls

    def allocate(self, specs: Sequence[BucketSpec]) -> list[Shards]:
        """Lasting storage for this rank's shards."""
        return [self.private_shards(spec) for spec in specs]

    def private_shards(self, spec: BucketSpec) -> Shards:
        device = self.host if spec.offload else self.device
        flat = torch.zeros(spec.layout.shard_numel, dtype=spec.dtype, device=device, pin_memory=spec.pin)
        return Shards(spec, local_shards_of(flat, spec.layout, self.rank), flat)

    def gathers_in_background(self, spec: BucketSpec) -> bool:
        """Whether it pays to start a gather early."""
        return True

    def begin_gather(self, buckets: Sequence[Shards]) -> None:  # noqa: B027
        """If a gather has two levels, start the first. `gather` will be called for the buckets."""

    def fence(self) -> None:  # noqa: B027  a message needs none
        """Called before the first gather that may follow a write to the shards."""

    def barrier(self) -> None:  # noqa: B027  a message reads only what this rank sends
        """Wait for the ranks that read this one's shards in place."""

    def gather(self, buckets: Sequence[Shards]) -> Pending[list[Unsharded]]:
        """Start gathering buckets. They must not be written to before the wait."""
        unsharded, uploads = list(map(self._empty_unsharded, buckets)), False
        message = GatherRecipe([], [], [], [], [])
        for shards, full in zip(buckets, unsharded, strict=True):
            recipe = full.recipe = full.recipe or self._recipe(shards, full)
            message.outs.extend(recipe.outs)
            message.sent.extend(recipe.sent)
            message.rows.extend(recipe.rows)
            message.stored.extend(recipe.stored)
            message.packed.extend(recipe.packed)
            uploads |= shards.spec.offload
        unpacks = self._pack_small_runs(message) if message.packed else []
        if not message.outs:
            return Pending(unsharded, [])
        if not uploads:
            return Pending(unsharded, [self._start_gather(message), *unpacks])
        with self.streams.aside("upload"):
            return Pending(unsharded, [self._start_gather(message), *unpacks])

    def _recipe(self, shards: Shards, full: Unsharded) -> GatherRecipe:
        recipe, spec = GatherRecipe([], [], [], [], []), shards.spec
        least = 1 if spec.layout.apart else self.tuning.alone_bytes / spec.compute_dtype.itemsize
        for run, shard in zip(full.runs or full.make_runs(self.rank), shards.runs, strict=True):
            if run.layout.in_rank_order and run.layout.shard_numel >= least:
                self._add_in_place(recipe, run.flat, run.own_row, shard)
            elif run.layout.shard_numel:
                recipe.packed.append((run, shard))
        return recipe

    def _add_in_place(self, recipe: GatherRecipe, out: Tensor, own_row: Tensor, shard: Tensor) -> None:
        recipe.outs.append(out)
        if (shard.dtype, shard.device) == (out.dtype, out.device):
            recipe.sent.append(shard)
        else:
            recipe.sent.append(own_row)
            recipe.rows.append(own_row)
            recipe.stored.append(shard)

    def _pack_small_runs(self, message: GatherRecipe) -> list[Wait]:
        """Add one tensor for the packed runs of each dtype. Returns what sorts them into their buckets."""
        by_dtype: dict[torch.dtype, list[tuple[UnshardedRun, Tensor]]] = {}
        for run, shard in message.packed:
            by_dtype.setdefault(run.flat.dtype, []).append((run, shard))
        unpacks: list[Wait] = []
        for dtype, together in by_dtype.items():
            runs, shards = zip(*together, strict=True)
            if len(runs) == 1 and runs[0].layout.in_rank_order:
                self._add_in_place(message, runs[0].flat, runs[0].own_row, shards[0])
                continue
            sizes = list(map(Tensor.numel, shards))
            out = self.scratch.take(self.size * sum(sizes), dtype)
            own_row = out.view(self.size, -1)[self.rank]
            if len(runs) == 1:
                self._add_in_place(message, out, own_row, shards[0])
            else:
                message.outs.append(out)
                message.sent.append(own_row)
                message.rows.extend(own_row.split_with_sizes(sizes))
                message.stored.extend(shards)
            unpacks.append(functools.partial(unpack_weights, out, runs))
        return unpacks

    def _start_gather(self, message: GatherRecipe) -> Wait:
        if message.rows:
            foreach_copy(message.rows, message.stored, non_blocking=True)
        return self._all_gather_many(message.outs, message.sent)

    def _empty_unsharded(self, shards: Shards) -> Unsharded:
        if full := shards.emptied:
            full.refill()
            shards.emptied = None
            return full
        flat = self.scratch.take(shards.spec.layout.full_numel, shards.spec.compute_dtype)
        return Unsharded(
            flat, shards.spec.layout, refillable=not (flat.is_meta or self.scratch.lends(flat.nbytes))
        )

    def reduce(
        self,
        specs: Sequence[BucketSpec],
        gradients: Sequence[Gradients],
        scale: float,
        *,
        lasting: bool,
        into: Sequence[Tensor | None] = (),
    ) -> Pending[Reduced]:
        """Start summing full gradients into shards. `lasting` says that they will become `.grad`.

        `into` may have a place for the shard of each bucket that `travels_apart`.
        """
        pool = self.results if lasting else self.scratch
        shards: list[Any] = list(into) or [None] * len(specs)
        buffers: list[Tensor] = []
        by_dtypes: dict[_Dtypes, list[ReduceMessage]] = {}
        small: dict[_Dtypes, list[int]] = {}
        for index, spec in enumerate(specs):
            layout, grads, dtypes = spec.layout, gradients[index], (spec.sent_dtype, spec.reduce_dtype)
            if len(specs) > 1 and not self.travels_apart(spec):
                small.setdefault(dtypes, []).append(index)
                continue
            if shards[index] is None:
                shards[index] = pool.take(layout.shard_numel, spec.reduce_dtype)
            buffers.append(out := shards[index])
            messages = by_dtypes.setdefault(dtypes, [])
            # Gradients that need a cast are copied anyway, and one kernel can copy them all.
            if not layout.runs or (self.streams.asynchronous and spec.compute_dtype != spec.sent_dtype):
                messages.append((out, [layout], [grads]))
                continue
            for start, members, run in layout.runs:
                messages.append((out[start : start + run.shard_numel], [run], [grads[members]]))
        for dtypes, indices in small.items():
            layouts = [specs[index].layout for index in indices]
            sizes = [layout.shard_numel for layout in layouts]
            buffers.append(out := pool.take(sum(sizes), dtypes[1]))
            by_dtypes.setdefault(dtypes, []).append((out, layouts, [gradients[index] for index in indices]))
            for index, shard in zip(indices, out.split_with_sizes(sizes), strict=True):
                shards[index] = shard
        waits = []
        for (sent_dtype, _), messages in by_dtypes.items():
            waits.append(self._reduce_messages(messages, sent_dtype, scale))
        return Pending(Reduced(shards, buffers), waits)

    def travels_apart(self, spec: BucketSpec) -> bool:
        """Whether a bucket has large gradients, which are never packed with another bucket's."""
        layout = spec.layout
        is_large = layout.shard_numel * spec.reduce_dtype.itemsize >= self.tuning.alone_bytes
        return bool(layout.runs) or (is_large and layout.in_rank_order)

    def stack(self, tensor: Tensor) -> Tensor:
        """All ranks' `tensor`, stacked, on the device it came from."""
        out = torch.empty(self.size * tensor.numel(), dtype=tensor.dtype, device=self.device)
        if tensor.numel():
            self._all_gather(out, tensor.to(self.device).contiguous().view(-1))()
        return out.view(self.size, *tensor.shape).to(tensor.device)

    def start_stack(self, row: Tensor) -> Pending[Tensor]:
        """As `stack`, for a vector on the device that must not be written to before the wait."""
        out = torch.empty(self.size * row.numel(), dtype=row.dtype, device=self.device)
        return Pending(out.view(self.size, row.numel()), [self._all_gather(out, row)] if row.numel() else [])

    def stack_now(self, tensor: Tensor) -> Tensor:
        """As `stack`, and carried out even if a rank never looks at the result, which may be on the host."""
        return self.stack(tensor)

    def split(self, shard: Tensor, layout: Layout) -> list[Tensor]:
        """Each parameter's local shard in this rank's flat shard."""
        return local_shards_of(shard, layout, self.rank)

    def release_memory(self) -> None:
        self.scratch.clear()
        self.results.clear()

    # Messages

    def _reduce_messages(self, messages: Sequence[ReduceMessage], dtype: torch.dtype, scale: float) -> Wait:
        """Pack `messages` in `dtype`, and reduce-scatter them."""
        messages = [message for message in messages if message[0].numel()]
        outs, sources = list(map(_first, messages)), self._sources(messages, dtype)
        if not outs:
            return done
        return self._reduce_scatter_many(outs, *self._safe_to_sum(sources, outs[0].dtype, scale))

    def _sources(self, messages: Sequence[ReduceMessage], dtype: torch.dtype) -> list[Tensor]:
        """For each message its full gradients as one tensor, with a row for each rank."""
        sources = []
        for _, layouts, gradients in messages:
            layout, grad = layouts[0], gradients[0][0]
            numel = layout.numel if self.takes_short_rows else layout.full_numel
            if len(layouts) > 1 or len(layout.cuts) > 1 or not layout.in_rank_order:
                source = self.scratch.take(sum(map(_full_numel, layouts)), dtype)
                pack_gradients(source, layouts, gradients)
            elif grad is not None and grad.dtype == dtype and numel == layout.numel and grad.is_contiguous():
                source = grad.resolve_conj().resolve_neg().view(-1)  # It is in rank order as it lies.
            else:
                source = _padded_copy(grad, self.scratch.take(numel, dtype))
            sources.append(source)
        return sources

    def _safe_to_sum(
        self, terms: list[Tensor], dtype: torch.dtype, scale: float
    ) -> tuple[list[Tensor], float]:
        """The terms, and the scale of their sum. In float16 a sum could overflow where the mean does not."""
        if dtype != torch.float16 or scale == 1:
            return terms, scale
        return [
            torch.mul(term, scale, out=self.scratch.take(term.numel(), term.dtype)) for term in terms
        ], 1.0


_first, _full_numel = operator.itemgetter(0), operator.attrgetter("full_numel")
_is_gapless = operator.attrgetter("is_gapless")


def _padded_copy(grad: Tensor | None, message: Tensor) -> Tensor:
    if grad is None:
        return message.zero_()
    message[: grad.numel()].view(grad.shape).copy_(grad)
    if message.numel() > grad.numel():
        message[grad.numel() :].zero_()
    return message


def add_up(out: Tensor, terms: Sequence[Tensor], scale: float) -> None:
    """`out = scale * sum(terms)`, in their order and in `out`'s dtype. `out` may be one of the first two."""
    torch.add(terms[0] if terms[0].dtype == out.dtype else out.copy_(terms[0]), terms[1], out=out)
    for term in terms[2:]:
        out.add_(term)
    if scale != 1:
        out.mul_(scale)


# Copies between parameters and messages. A message is a matrix with one row for each rank.

_FEW, _SHORTEST_BLOCK = 1 << 20, 16
"""Up to this many elements, in blocks at least this long, a table sorts faster than views of columns."""


@functools.lru_cache(maxsize=32)
def _orders(ranks: int, widths: tuple[tuple[int, ...], ...]) -> tuple[int, list[Tensor]]:
    """A block size, and for each bucket the blocks of the message that make up its unsharded form."""
    columns = [width for bucket in widths for width in bucket]
    block = math.gcd(*columns)
    if block < _SHORTEST_BLOCK or not all(widths):
        return block, []
    numbers = torch.arange(ranks * sum(columns) // block, dtype=torch.int32, device="cpu").view(ranks, -1)
    pieces = iter(numbers.split([width // block for width in columns], dim=1))
    return block, [torch.cat([next(pieces).reshape(-1) for _ in bucket]) for bucket in widths]


def unpack_weights(message: Tensor, runs: Sequence[UnshardedRun]) -> None:
    """Sort gathered shards into their unsharded buckets."""
    ranks = runs[0].layout.ranks
    if message.is_cpu and message.numel() <= _FEW:
        block, orders = _orders(ranks, tuple([tuple(run.layout.widths) for run in runs]))
        if orders:
            blocks = message.view(-1, block)
            for order, run in zip(orders, runs, strict=True):
                torch.index_select(blocks, 0, order, out=run.flat.view(-1, block))
            return
    widths, columns = [], []
    for run in runs:
        widths += run.layout.widths
        columns += run.columns
    torch.split_with_sizes_copy(message.view(ranks, sum(widths)), widths, dim=1, out=columns)


def pack_gradients(message: Tensor, layouts: Sequence[Layout], gradients: Sequence[Gradients]) -> None:
    """Fill `message` so that row `r` holds what belongs to rank `r`'s shards."""
    ranks, pieces = layouts[0].ranks, list[Any](itertools.chain(*gradients))
    dtypes = set(map(getattr, pieces, itertools.repeat("dtype"), itertools.repeat(None)))
    if len(dtypes) > 1 or None in dtypes or not all(map(_is_gapless, layouts)):
        dtypes.discard(None)
        # The copy casts, but only from one dtype.
        dtype = dtypes.pop() if len(dtypes) == 1 else message.dtype
        zero, pieces = message.new_zeros((), dtype=dtype), []
        for layout, grads in zip(layouts, gradients, strict=True):
            filled = [
                zero.expand(cut.shape) if grad is None else grad.to(dtype)
                for cut, grad in zip(layout.cuts, grads, strict=True)
            ]
            if not layout.flat:
                pieces += _with_gaps(filled, layout, zero)
                continue
            vectors = [*(grad.reshape(-1) for grad in filled), zero.expand(layout.full_numel - layout.numel)]
            if len(layouts) == 1:
                torch.cat(vectors, out=message)
                return
            pieces += [torch.cat(vectors)] if layout.full_numel else []
    if not (message.is_cpu or message.is_meta):  # CUDA's fused kernel needs all inputs contiguous.
        pieces = list(map(Tensor.contiguous, pieces))
    if pieces:
        chunk_cat(pieces, 0, ranks, out=message.view(ranks, -1))


def _with_gaps(grads: Sequence[Tensor], layout: Layout, zero: Tensor) -> Iterator[Tensor]:
    for grad, gap in zip(grads, layout.gaps, strict=True):
        if grad.numel():
            yield grad if grad.ndim else grad.view(1)
        if gap:
            yield zero.expand(layout.ranks, gap)
