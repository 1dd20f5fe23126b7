"""The transport for CPU ranks on one host: the weights lie once, in memory that all ranks map.

Note [Writing beside readers]: a rank writes its local shards only while no peer reads. Peers read only after
`fence`, which needs every rank, and the schedule has all ranks sync between a fence and the next write.
For the writes that the schedule can't see, see Note [Local writes].

A forward sees the shared memory segment through an unshared mapping. If it edits a weight, the kernel gives
it a private page, just as a gathered copy would be private, and the runtime merges the edit later. Until
then that page shows no step of the optimizer. So we ask the kernel for such pages, which also finds the
writes that torch does not count, and drop those whose values have not changed.
"""

import functools
import itertools
import mmap
import os
from collections import deque
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from .._layout import Layout
from .._torch.tensors import Unobserved
from . import host
from .base import MIB, Transport, add_up
from .control import ControlPlane
from .solo import VisibleTransport
from .storage import BucketSpec, Shards, Unsharded
from .streams import Wait, done
from .watchdog import Watchdog

T = TypeVar("T")

_ALIGN = 128
_SLOT_BYTES = 2 * MIB
_LEAD = 3
"""How many slots a rank may fill before it must read the first from its peers."""


class UnavailableError(Exception):
    """These ranks can't share memory. Raised on all of them."""


def _tensor(storage: torch.UntypedStorage, dtype: torch.dtype, start: int, numel: int) -> Tensor:
    """A tensor with a storage of its own, so that saving it writes no more than itself."""
    piece = (
        storage[start : start + numel * dtype.itemsize] if numel else torch.UntypedStorage(0, device="cpu")
    )
    return torch.empty(0, dtype=dtype, device="cpu").set_(piece, 0, (numel,), (1,))


class _MappedUnsharded(Unsharded):
    """`flat` is the bucket in the unshared mapping, and `shared` in the other."""

    def __init__(self, flat: Tensor, shared: Tensor, layout: Layout) -> None:
        super().__init__(flat, layout, lasting=True)
        self._shared = shared
        self._edited_pages: set[int] = set()
        """Each is compared only once, since a later write to a shard would look like an edit."""
        self._faults = -1
        """The process's page faults at the last look. No page becomes private without one."""

    def take_edits(self) -> set[int]:
        edited = super().take_edits()
        faults, self._faults = self._faults, host.page_faults()
        if faults == self._faults or not (pages := host.written_pages(self.flat.untyped_storage())):
            return edited
        # A counted edit explains its pages. It may have been made while a peer wrote its shard beside it.
        unexplained = set(pages).difference(self._edited_pages, *map(self._pages_of, edited))
        edited.update(index for index in range(len(self.layout.cuts)) if self._differs(index, unexplained))
        if edited or self._edited_pages:
            self._edited_pages.update(pages)
        else:
            self.forget_edits()
        return edited

    def _bytes_of(self, index: int) -> tuple[int, int]:
        start = self.layout.full_offsets[index] * self.flat.itemsize
        return start, start + self.layout.cuts[index].numel * self.flat.itemsize

    def _pages_of(self, index: int) -> range:
        start, stop = self._bytes_of(index)
        return range(start // mmap.PAGESIZE, -(-stop // mmap.PAGESIZE))

    def _on_pages(self, index: int, first: int, last: int) -> tuple[Tensor, Tensor]:
        """A parameter's bytes on these pages, as this rank sees them and as they are stored."""
        start, stop = self._bytes_of(index)
        part = slice(max(start, first * mmap.PAGESIZE), min(stop, (last + 1) * mmap.PAGESIZE))
        return self.flat.view(torch.uint8)[part], self._shared.view(torch.uint8)[part]

    def _differs(self, index: int, pages: set[int]) -> bool:
        if not (pages and (own := pages.intersection(self._pages_of(index)))):
            return False
        with Unobserved():
            return not torch.equal(*self._on_pages(index, min(own), max(own)))

    def _copy_from(self, current: Unsharded, edited: set[int]) -> None:
        """Only an edit's private pages can be out of date, where they hold other parameters too."""
        if edited:
            self._edited_pages.update(*map(self._pages_of, edited))
            for index in set(range(len(self.layout.cuts))) - edited:
                for page in self._edited_pages.intersection(self._pages_of(index)):
                    seen, stored = self._on_pages(index, page, page)
                    seen.copy_(stored)

    def stored(self, index: int) -> Tensor:
        start, cut = self.layout.full_offsets[index], self.layout.cuts[index]
        return self._shared[start : start + cut.numel].view(cut.shape)

    def forget_edits(self) -> None:
        self._edited_pages.clear()
        if self.flat.numel():
            host.forget_writes(self.flat.untyped_storage())


class SharedMemoryTransport(VisibleTransport):
    """Gathers are free. To reduce, each rank sums its own rows from what its peers have staged.

    Each rank stages through a ring of `2 * _LEAD` slots. It fills slot `k` only after reading the
    peers' slot `k - _LEAD`, which they filled only after reading its slot `k - 2 * _LEAD`. So one
    signal a slot is enough, and nothing has to be acknowledged.
    """

    name = "shared-memory"

    def __init__(self, wire: Transport, control: ControlPlane, watchdog: Watchdog) -> None:
        super().__init__(wire.rank, wire.size, wire.device)
        self._wire, self._control, self._watchdog = wire, control, watchdog
        if len(set(control.exchange(host.host_identity()))) > 1:
            raise UnavailableError("the ranks are on different hosts")
        (ring,) = self._share(self.size * 2 * _LEAD * _SLOT_BYTES, [True])
        self._ring = _tensor(ring, torch.uint8, 0, ring.nbytes()).view(2 * _LEAD, self.size, _SLOT_BYTES)
        self._signals = signals = host.Signals(self.rank, self.size, watchdog.timeout)
        try:
            addresses = control.exchange(signals.addresses())
            self._on_all_ranks(lambda: signals.connect(addresses))
        except UnavailableError:
            signals.close()
            raise
        signals.listen()
        watchdog.on_close(signals.close)
        self._unread: deque[Wait] = deque()
        self._filled = 0

    # Weights

    def allocate(self, specs: Sequence[BucketSpec]) -> list[Shards]:
        page = mmap.PAGESIZE  # A private page must not hide the writes to another bucket.
        sizes = [-(-spec.layout.full_numel * spec.dtype.itemsize // page) * page for spec in specs]
        *starts, total = itertools.accumulate(sizes, initial=0)
        writable, readable = self._share(max(total, page), [True, False])
        buckets = []
        for spec, start in zip(specs, starts, strict=True):
            layout, local_shards = spec.layout, []
            for cut, offset in zip(layout.cuts, layout.full_offsets, strict=True):
                low, high = cut.bounds(self.rank)
                local_shard = _tensor(
                    writable, spec.dtype, start + (offset + low) * spec.dtype.itemsize, high - low
                )
                local_shards.append(local_shard.view(cut.shard_shape(self.rank)))
            flat, shared = (
                _tensor(each, spec.dtype, start, layout.full_numel) for each in (readable, writable)
            )
            buckets.append(Shards(spec, local_shards, visible=_MappedUnsharded(flat, shared, layout)))
        return buckets

    def fence(self) -> None:
        self._claim_slot()
        self._publish(done)()

    barrier = fence

    def _share(self, size: int, kinds: Sequence[bool]) -> list[torch.UntypedStorage]:
        fd = self._on_all_ranks(lambda: host.create_segment(size) if self.rank == 0 else None)
        try:
            address = self._control.exchange(None if fd is None else host.address_of(fd))[0]
            return self._on_all_ranks(
                lambda: [host.map_segment(address, size, shared=kind) for kind in kinds]
            )
        finally:
            if fd is not None:
                os.close(fd)

    def _on_all_ranks(self, attempt: Callable[[], T]) -> T:
        try:
            result, problem = attempt(), None
        except (OSError, RuntimeError) as error:
            problem = str(error)
        if problem := next(filter(None, self._control.exchange(problem)), None):
            raise UnavailableError(problem)
        return result

    # Reductions

    def _reduce_scatter(self, out: Tensor, source: Tensor, scale: float) -> Wait:
        width, wait = out.numel(), done
        peers = [rank for rank in range(self.size) if rank != self.rank]
        most = _SLOT_BYTES // len(peers) // _ALIGN * _ALIGN // out.dtype.itemsize
        for start in range(0, width, most):
            slots, stop = self._claim_slot().view(out.dtype), min(start + most, width)
            for place, peer in enumerate(peers):
                row = source[peer * width + start : peer * width + stop]
                slots[self.rank, place * most : place * most + row.numel()].copy_(row)
            own = source[self.rank * width + start : self.rank * width + stop]
            staged = []
            for peer in peers:
                position = self.rank - 1 if self.rank > peer else self.rank  # A peer skips its own row.
                staged.append(slots[peer, position * most :][: own.numel()])
            wait = self._publish(functools.partial(add_up, out[start:][: own.numel()], [own, *staged], scale))
        return wait

    def all_reduce(self, tensor: Tensor, scale: float = 1.0) -> Wait:
        wait = done
        for piece in tensor.split(_SLOT_BYTES // tensor.dtype.itemsize):
            staged = self._claim_slot().view(tensor.dtype)[:, : piece.numel()].unbind()
            staged[self.rank].copy_(piece)
            wait = self._publish(functools.partial(add_up, piece, staged, scale))
        return wait

    def bitwise_or(self, bits: Tensor) -> None:
        for piece in bits.split(_SLOT_BYTES):
            staged = self._claim_slot()[:, : piece.numel()].unbind()
            staged[self.rank].copy_(piece)
            self._publish(done)()
            for theirs in staged:
                piece |= theirs

    def _claim_slot(self) -> Tensor:
        """All ranks' next slot, of which this rank may now fill its own."""
        self._read_up_to(self._filled - _LEAD + 1)
        return self._ring[self._filled % (2 * _LEAD)]

    def _publish(self, read: Wait) -> Wait:
        with self._watchdog:
            self._signals.signal()
        self._unread.append(read)
        self._filled += 1
        return functools.partial(self._read_up_to, self._filled)

    def _read_up_to(self, count: int) -> None:
        while self._filled - len(self._unread) < count:
            with self._watchdog:
                self._signals.wait()
            self._unread.popleft()()

    # What is rare goes over the wire.

    def _all_gather(self, out: Tensor, local_shard: Tensor) -> Wait:
        return self._wire._all_gather(out, local_shard)

    def all_to_all(self, out: Tensor, source: Tensor, out_sizes: list[int], source_sizes: list[int]) -> Wait:
        return self._wire.all_to_all(out, source, out_sizes, source_sizes)

    def broadcast(self, tensor: Tensor, source: int = 0) -> None:
        self._wire.broadcast(tensor, source)
