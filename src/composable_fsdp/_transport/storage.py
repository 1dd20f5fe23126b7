"""The memory of a bucket's weights, sharded and gathered, and the pool that buffers come from."""

import sys
import weakref
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from .._layout import Cut, Layout
from .._torch.autograd import base_of, version_of
from .._torch.tensors import Unobserved, bump_versions, renew_versions, storage_holders, use_count
from .host import prefer_large_pages

_UNSHARED = sum(map(sys.getrefcount, [object()]))


class ReusedTensors(list[Tensor]):
    """Tensor objects that are used again in the next step, because making one for each parameter is slow.

    `references` is how many the keeper has to each tensor, beside this list.
    """

    def __init__(self, tensors: Iterable[Tensor], references: int = 0) -> None:
        super().__init__(tensors)
        self._alone = len(self) * (_UNSHARED + references), len(self)
        self.weak_references = sum(map(weakref.getweakrefcount, self))
        """The library's own. The program must not reach freed memory through one more."""

    def is_shared(self) -> bool:
        """Whether user code or autograd refers to any of the tensors."""
        return (sum(map(sys.getrefcount, self)), sum(map(use_count, self))) != self._alone


@dataclass(frozen=True, eq=False)
class BucketSpec:
    """All that a rank needs to take part in a bucket's messages."""

    layout: Layout
    dtype: torch.dtype
    compute_dtype: torch.dtype
    reduce_dtype: torch.dtype
    grad_dtype: torch.dtype
    offload: bool = False
    pin: bool = False
    nominal_numel: int = 0
    """The unsharded size on the first tensor-parallel rank. Ranks whose sizes differ all decide by this."""
    is_narrow: bool = False
    """Whether gradients travel as they were computed, and become `reduce_dtype` only as they are summed."""

    @cached_property
    def sent_dtype(self) -> torch.dtype:
        return self.compute_dtype if self.is_narrow else self.reduce_dtype

    @cached_property
    def narrow(self) -> "BucketSpec":
        return replace(self, is_narrow=True)

    @cached_property
    def summed(self) -> "BucketSpec":
        """For gradients that are in `reduce_dtype` already."""
        return replace(self, compute_dtype=self.reduce_dtype)


def shard_of(full: Tensor, cut: Cut, rank: int) -> Tensor:
    """What `rank` owns of `full`: a view, if `full` is contiguous."""
    start, stop = cut.bounds(rank)
    return full.reshape(-1)[start:stop].view(cut.shard_shape(rank))


def local_shards_of(shard: Tensor, layout: Layout, rank: int) -> list[Tensor]:
    """Views of each parameter's local shard in `rank`'s shard."""
    base = int(shard.storage_offset())
    return [
        shard.as_strided(shape, strides, base + offset) for shape, strides, offset in layout.geometries(rank)
    ]


Geometry = tuple[Sequence[int], Sequence[int], int]
"""A view's shape, its strides, and its offset from the start of its base."""


class UnshardedRun(NamedTuple):
    """Views of one run of an unsharded bucket, for its gather."""

    layout: Layout
    flat: Tensor
    own_row: Tensor
    columns: list[Tensor]
    """A matrix for each column, with a row for each rank."""


class GatherRecipe(NamedTuple):
    """The tensors with which a bucket is gathered into one `Unsharded`, as often as that is refilled."""

    outs: list[Tensor]
    """The runs that are gathered in place."""
    sent: list[Tensor]
    """What this rank sends for each of `outs`."""
    rows: list[Tensor]
    """Those of `sent` that must first be cast or uploaded from `stored`."""
    stored: list[Tensor]
    packed: list[tuple[UnshardedRun, Tensor]]
    """The other runs, each with this rank's shard. They share a message, and are sorted out of it."""


class Order(Protocol):
    """How a module wants a weight's elements, where that is not how they are stored."""

    def as_computed(self, stored: Tensor) -> Tensor: ...

    def as_stored(self, computed: Tensor) -> Tensor: ...


class ReorderedCopy:
    """A gathered weight in another `Order`. It stands for that weight, so each follows the other's writes."""

    def __init__(self, gathered: Tensor, order: Order) -> None:
        self.order, self.tensor = order, order.as_computed(gathered)
        self.version = renew_versions([self.tensor])
        """That of `tensor` when the two were last equal."""

    def is_aliased(self) -> bool:
        return storage_holders(self.tensor.untyped_storage()) > 1

    def went_to_numpy(self) -> bool:
        return not self.tensor.untyped_storage().resizable()

    def store_in(self, gathered: Tensor) -> None:
        with Unobserved():
            gathered.copy_(self.order.as_stored(self.tensor))
        self.version = version_of(self.tensor)

    def refresh_from(self, gathered: Tensor) -> None:
        with Unobserved():
            self.tensor.data.copy_(self.order.as_computed(gathered))


class Kept:
    """Memory that the cache keeps on the device. A rank that runs short parks it on the host meanwhile."""

    flat: Tensor
    parked: Tensor | None = None

    def __init__(self, flat: Tensor | None = None) -> None:
        """Without `flat` it is empty, until a gather fills it."""
        if flat is not None:
            self.flat = flat

    @property
    def is_empty(self) -> bool:
        return "flat" not in vars(self)

    def is_aliased(self) -> bool:
        """Whether a tensor outside this object still uses its memory, as a message in flight does."""
        return storage_holders(self.flat.untyped_storage()) > 1

    def park(self) -> None:
        if self.parked is None and not (self.is_empty or self.flat.is_cpu or self.is_aliased()):
            self.parked = self.flat.cpu()
            self.flat.untyped_storage().resize_(0)

    def fetch(self) -> None:
        if self.parked is not None:
            self.flat.untyped_storage().resize_(self.flat.nbytes)
            self.flat.copy_(self.parked)
            self.parked = None


class Unsharded(Kept):
    """A bucket's gathered weights, in the dtype and on the device that compute with them.

    Note [Emptied buckets]: making a tensor and an autograd edge for each parameter costs the host more than
    the gather does. So an unsharded bucket that nothing else refers to gives up only its memory, and the
    bucket's next gather fills it again.
    """

    has_values = True
    """False where a weight travels in another form. An edit of it can then not be kept."""
    _writes_to = staticmethod(version_of)

    def __init__(
        self, flat: Tensor, layout: Layout, *, lasting: bool = False, refillable: bool = False
    ) -> None:
        self.flat, self.layout = flat, layout
        self.lasting = lasting
        """Whether this is the stored weights' own memory, which costs nothing to keep."""
        self.refillable = refillable
        """Whether it may be emptied and refilled: it owns its storage, and only its handle keeps it."""
        self.is_own = False
        """Whether this is the memory of this rank's own shard."""
        self._was_resizable = flat.is_cpu and flat.untyped_storage().resizable()
        self.has_arrived = False
        """For the weight cache: whether the gather has been waited for. All ranks set it at the same op."""
        self.filling = object()
        """A token that changes with each refill, to tell one gather from the next."""
        self.reused: list[weakref.ref[ReusedTensors]] = []
        """Aliases that units keep from one forward to the next."""
        self.versions: list[int] = []
        """The versions of `tensors` when they were last looked at."""
        self.runs: list[UnshardedRun] = []
        self.recipe: GatherRecipe | None = None
        self.saved_views: dict[int, tuple[Geometry, Tensor]] = {}
        """For each parameter: the view of it that backward has last needed, such as its transpose."""
        self.copies: dict[int, ReorderedCopy] = {}
        """By index. `take_edits` drops those to which no forward, graph or program refers any more."""
        self.stale: set[int] = set()
        """The parameters that have changed since a forward last used it, or it was last refreshed."""
        self._watched: list[tuple[int, ReusedTensors, int]] = []
        """Each has an index, one alias with a version counter of its own, and that version."""
        self._views = 0

    @property
    def sees_writes(self) -> bool:
        """Whether its aliases show a write to the shard without a refresh."""
        return self.is_own and not self.copies

    def make_runs(self, rank: int) -> list[UnshardedRun]:
        ranks = self.layout.ranks
        for start, _, layout in self.layout.gathered:
            flat, width = self.flat[ranks * start : ranks * start + layout.full_numel], layout.shard_numel
            columns, offset = [], int(flat.storage_offset())
            for column in layout.widths:
                columns.append(flat.as_strided((ranks, column), (column, 1), offset))
                offset += ranks * column
            self.runs.append(UnshardedRun(layout, flat, flat[rank * width : (rank + 1) * width], columns))
            self._views += 2 + len(columns)
        return self.runs

    @cached_property
    def tensors(self) -> ReusedTensors:
        """The parameters. They are no views, so each has a version counter of its own, as plain ones have."""
        sizes, geometries = self.layout.pieces
        with Unobserved():
            pieces = self.flat.unsafe_split_with_sizes(sizes)
            tensors = ReusedTensors(
                pieces[at] if len(shape) == 1 else pieces[at].view(shape).data for at, shape in geometries
            )
        self.versions = [renew_versions(tensors)] * len(tensors)
        return tensors

    def stored(self, index: int) -> Tensor:
        """For a `lasting` bucket: a parameter as its shards have it now."""
        return self.tensors[index]

    def reordered(self, index: int, order: Order) -> Tensor:
        copy = self.copies.get(index)
        if not (copy and copy.order == order):
            copy = self.copies[index] = ReorderedCopy(self.tensors[index], order)
        return copy.tensor

    def save_view(self, index: int, geometry: Geometry) -> Tensor:
        """For autograd, which hands on only aliases of it."""
        base, (shape, strides, offset) = self.tensors[index], geometry
        with Unobserved():
            view = base.as_strided(shape, strides, base.storage_offset() + offset).detach()
        self.saved_views[index] = geometry, view
        return view

    def empty(self) -> bool:
        """Give up the memory of a refillable bucket that is not aliased. Returns whether it could."""
        storage = self.flat.untyped_storage()
        if not storage.resizable() or self.tensors.is_shared() or self._is_weakly_held():
            return False
        storage.resize_(0)
        return True

    def _is_weakly_held(self) -> bool:
        for ref in self.reused:
            if (weights := ref()) and sum(map(weakref.getweakrefcount, weights)) > weights.weak_references:
                return True
        return False

    def refill(self) -> None:
        self.flat.untyped_storage().resize_(self.flat.nbytes)
        self.versions = [renew_versions(self.tensors)] * len(self.tensors)
        self.filling = object()

    def note_versions(self) -> None:
        self.versions = list(map(self._writes_to, self.tensors))

    def watch(self, index: int, alias: Tensor) -> None:
        """Look for edits through `alias` too, such as a weight's `.data`, while anything keeps it."""
        self._watched.append((index, ReusedTensors([alias]), version_of(alias)))

    def watched(self, index: int) -> list[Tensor]:
        return [kept[0] for at, kept, _ in self._watched if at == index]

    def take_edits(self) -> set[int]:
        """The parameters that have been written to since the last call."""
        edited = self._take_indirect_edits() if self.copies or self._watched else set()
        now = list(map(self._writes_to, self.tensors))
        if self.versions != now:
            edited.update(index for index, old in enumerate(self.versions) if old != now[index])
            self.versions = now
        return edited

    def _take_indirect_edits(self) -> set[int]:
        edited = {index for index, kept, version in self._watched if version_of(kept[0]) != version}
        self._watched = [(at, kept, version_of(kept[0])) for at, kept, _ in self._watched if kept.is_shared()]
        for index, copy in list(self.copies.items()):
            if index in edited or version_of(copy.tensor) != copy.version:
                copy.store_in(self.tensors[index])
                edited.add(index)
            if not copy.is_aliased():
                del self.copies[index]
        return edited

    def went_to_numpy(self) -> bool:
        """Whether NumPy may have written to it. torch marks a storage that NumPy gets as not resizable."""
        if self._was_resizable and not (self.is_own or self.flat.untyped_storage().resizable()):
            return True
        return bool(self.copies) and any(map(ReorderedCopy.went_to_numpy, self.copies.values()))

    def outdate(self, index: int) -> None:
        """The stored weight is about to change. Make a backward raise if it needs the old values."""
        bump_versions([self.tensors[index]])
        if not self.lasting or index in self.copies:
            self.stale.add(index)
        self.versions[index] = self._writes_to(self.tensors[index])
        if copy := self.copies.get(index):
            bump_versions([copy.tensor])
            copy.version = version_of(copy.tensor)

    def refresh_from(self, current: "Unsharded", edited: set[int]) -> None:
        """Give its aliases the values of the bucket's latest gather, except those of `edited` parameters."""
        self.stale &= edited
        self._copy_from(current, edited)
        for index in self.copies.keys() - edited:
            self.copies[index].refresh_from(self.tensors[index])

    def _copy_from(self, current: "Unsharded", edited: set[int]) -> None:
        if current is self:
            return
        if edited:
            self._copy_each_from(current, edited)
        else:
            self.flat.copy_(current.flat)

    def _copy_each_from(self, current: "Unsharded", edited: set[int]) -> None:
        for index in sorted(set(range(len(self.tensors))) - edited):
            self.tensors[index].data.copy_(current.tensors[index])

    def is_aliased(self, *, but: int = 0) -> bool:
        """Whether a tensor outside this object still uses its memory, apart from `but` known ones."""
        own = but + 1 + self._views + len(self.saved_views) + len(vars(self).get("tensors", ()))
        for ref in self.reused:
            if weights := ref():
                if weights.is_shared():
                    return True
                own += len(weights)
        if self.copies and any(map(ReorderedCopy.is_aliased, self.copies.values())):
            return True
        return storage_holders(self.flat.untyped_storage()) > own

    def park(self) -> None:
        if self.has_arrived and not self._is_weakly_held():
            super().park()

    def forget_edits(self) -> None:
        """Show the stored weights again, after this rank wrote to a `lasting` bucket."""


@dataclass(eq=False)
class Shards:
    """What one rank stores of a bucket. The optimizer writes `local_shards`, which is what a gather reads."""

    spec: BucketSpec
    local_shards: list[Tensor]
    flat: Tensor | None = None
    """The shard as one vector, where the local shards lie side by side."""
    visible: Unsharded | None = None
    """The unsharded bucket, where this rank can read all ranks' shards without a message."""
    emptied: Unsharded | None = None
    """See Note [Emptied buckets]."""

    @cached_property
    def runs(self) -> list[Tensor]:
        """`flat`, by the runs of a gather."""
        assert self.flat is not None
        return [self.flat[start : start + run.shard_numel] for start, _, run in self.spec.layout.gathered]

    @property
    def version(self) -> int:
        return sum(map(version_of, self.local_shards))

    def is_aliased(self) -> bool:
        """Whether a tensor outside this object uses the memory of a local shard."""
        if self.flat is not None:
            views = len(self.runs) + len(self.local_shards)
            if self.visible and self.visible.is_own:
                return self.visible.is_aliased(but=views)
            return storage_holders(self.flat.untyped_storage()) > 1 + views
        return any(
            storage_holders(local_shard.untyped_storage()) > 1 + _shares_with_base(local_shard)
            for local_shard in self.local_shards
        )


def _shares_with_base(view: Tensor) -> bool:
    """A shard that a set-up has moved is still a view, but its base has stayed behind."""
    return (base := base_of(view)) is not None and base.untyped_storage() is view.untyped_storage()


_SMALL_BYTES = 1 << 19
"""Up to this size `malloc` recycles memory itself, and sooner than we would."""
_MAPPED_BYTES, _HEAP_END = 1 << 25, 3 << 45
"""glibc maps some blocks apart from its heap: all from this size on. They lie above this address."""


class Pool:
    """Lends out memory, which comes back by itself once no tensor uses it.

    Note [Nothing is handed back]: a block is free exactly when its storage has no holder. A gradient
    that the user kept, an alias of a weight and a message in flight all hold theirs, so none of them
    can be overwritten, and no caller can get the bookkeeping wrong.

    An accelerator's own allocator already caches, and shares with the activations, so there the pool
    keeps nothing.
    """

    def __init__(self, device: torch.device, *, exact: bool = False) -> None:
        self.device = device
        self.keeps = device.type == "cpu"
        self._exact = exact
        self._blocks: defaultdict[int, deque[torch.UntypedStorage]] = defaultdict(deque)
        self._highest: Tensor | None = None

    def lends(self, size: int) -> bool:
        """Whether a tensor of `size` bytes gets a block of the pool's, and not a storage of its own."""
        return self.keeps and size > _SMALL_BYTES

    def take(self, numel: int, dtype: torch.dtype) -> Tensor:
        size = numel * dtype.itemsize
        if not (self.keeps and self.lends(size)):
            return torch.empty(numel, dtype=dtype, device=self.device)
        if not self._exact:
            # Units of unequal sizes then share blocks. Pages that are never touched cost nothing.
            size = 1 << (size - 1).bit_length()
        blocks = self._blocks[size]
        for _ in range(len(blocks)):
            blocks.rotate(-1)
            if not storage_holders(blocks[-1]):
                break
        else:
            blocks.append(self._new_block(size))
        if not blocks[-1].resizable():  # See `Unsharded.went_to_numpy`.
            blocks[-1] = self._new_block(size)
        return torch.empty(0, dtype=dtype, device=self.device).set_(blocks[-1], 0, (numel,), (1,))

    def _new_block(self, size: int) -> torch.UntypedStorage:
        prefer_large_pages(block := torch.UntypedStorage(size, device=self.device))
        return block

    def hold_heap(self, tensor: Tensor) -> None:
        """For memory that each step takes from `malloc` and frees together, as adopted gradients are.

        `malloc` would give the top of its heap back, and each page would fault again. So the highest stays.
        """
        lowest = 0 if self._highest is None else self._highest.data_ptr()
        if self.keeps and tensor.nbytes < _MAPPED_BYTES and lowest < tensor.data_ptr() < _HEAP_END:
            self._highest = tensor

    def copy_of(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        """A contiguous copy."""
        if self.lends(tensor.numel() * dtype.itemsize):
            return self.take(tensor.numel(), dtype).view(tensor.shape).copy_(tensor)
        return tensor.to(dtype, memory_format=torch.contiguous_format, copy=True)

    def clear(self) -> None:
        self._blocks, self._highest = defaultdict(deque), None
