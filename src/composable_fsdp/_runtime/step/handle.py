"""A unit's shards and buffers, and which units are gathered at the moment."""

import itertools
import weakref
from collections import Counter
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._options import ShardingStrategy
from ..._transport.storage import Whole
from ..._transport.streams import DeviceStreams, Loan
from ..buckets.bucket import Bucket


class Handle:
    """Owns the buckets of one unit, and their gathered wholes while it has them.

    It is sharded (`wholes` is None), gathered and in use (`users`), or gathered and idle until `Residents`
    releases it. A bucket with a weight that is tied to an earlier unit's is borrowed from that unit.
    """

    def __init__(
        self, name: str, own: Sequence[Bucket], borrowed: Sequence[Bucket], strategy: ShardingStrategy
    ) -> None:
        self.name, self.strategy = name, strategy
        self.own, self.borrowed, self.buckets = list(own), list(borrowed), [*own, *borrowed]
        self.number = -1
        self.ancestors: frozenset[int] = frozenset()
        self.wholes: list[Whole] | None = None
        self.loan: Loan | None = None
        """On an accelerator: the wholes, for a stream other than the one that gathered them."""
        self.users = 0
        """How many forwards are using the wholes."""
        self.awaits_backward = False
        """ZeRO-2: the wholes stay until the gradients are there."""
        self.held = False
        """Whether the wholes stay until they are let go or written to, as for a pipeline's micro-batches."""
        self.forwards = Counter[bool]()
        """On an accelerator: how many there have been, with and without gradients."""

    def __repr__(self) -> str:
        return f"Handle({self.name}, {sum(bucket.spec.layout.numel for bucket in self.own)} elements)"


class Residents:
    """Decides which handles stay gathered, and keeps track of wholes that user code still refers to.

    A handle stays until another has to be gathered, and its ancestors stay longer. So the last unit of a
    forward is still there when backward begins, and the root is gathered once a step.
    """

    def __init__(
        self, gather: Callable[[Handle, str], list[Whole]], on_edit: Callable[[Bucket, Whole, set[int]], None]
    ) -> None:
        self._gather, self._on_edit = gather, on_edit
        self.side_streams = SideStreams()
        self._handles: list[weakref.ref[Handle]] = []
        self._waiting: weakref.WeakSet[Handle] = weakref.WeakSet()
        """Those that await their backward, kept apart so that they are not looked at for each gather."""
        self._aliased: weakref.WeakSet[Bucket] = weakref.WeakSet()

    def acquire(self, handle: Handle, purpose: str) -> list[Whole]:
        if handle.wholes is None:
            self._evict(spare=handle.ancestors)
            wholes = self._gather(handle, purpose)
            streams = handle.buckets[0].topologies[0].shards.streams
            if isinstance(streams, DeviceStreams):
                handle.loan = Loan(streams, streams.home, [w.flat for w in wholes if not w.lasting])
            for position, bucket in enumerate(handle.buckets):
                if bucket.aliased:
                    self._look_for_edits(bucket)
                if bucket.edited:
                    wholes[position] = bucket.edited
                if bucket.aliased:
                    _refresh(bucket, wholes[position])
            handle.wholes = wholes
            self._handles.append(weakref.ref(handle))
        if (loan := handle.loan) and loan.current() not in loan.borrowers:
            loan.extend()
        return handle.wholes

    def backward_is_done(self, handle: Handle) -> None:
        handle.awaits_backward = False
        if handle in self._waiting:
            self._waiting.discard(handle)
            self._release(handle)

    def let_go(self, handles: Iterable[Handle]) -> None:
        for handle in handles:
            handle.held = False
        self._evict()

    def release(self, handle: Handle) -> None:
        """Drop its wholes now, unless a forward is using them."""
        handle.held = False
        self.backward_is_done(handle)
        self._evict(spare={other.number for ref in self._handles if (other := ref()) and other is not handle})

    def clear(self, *, also_in_use: bool = False) -> None:
        self._handles += map(weakref.ref, self._waiting)
        self._waiting.clear()
        for ref in self._handles:
            if handle := ref():
                handle.awaits_backward = False
                handle.held &= not also_in_use
        self._evict(also_in_use=also_in_use)
        for bucket in list(self._aliased):
            bucket.aliased = [whole for whole in bucket.aliased if whole.is_aliased()]
            if not bucket.aliased:
                self._aliased.discard(bucket)

    def note_edits(self) -> None:
        """Find writes through aliases that have outlived their forward."""
        for bucket in self._aliased:
            self._look_for_edits(bucket)

    def _look_for_edits(self, bucket: Bucket) -> None:
        for whole in bucket.aliased:
            if indices := whole.take_edits():
                self._on_edit(bucket, whole, indices)

    def has_earlier_aliases(self) -> bool:
        return bool(self._aliased)

    def any_aliased(self) -> bool:
        """Whether autograd or user code holds on to gathered weights."""
        handles = [*(ref() for ref in self._handles), *self._waiting]
        current = (whole for handle in handles if handle for whole in handle.wholes or ())
        earlier = (whole for bucket in self._aliased for whole in bucket.aliased)
        return any(whole.is_aliased() for whole in itertools.chain(current, earlier))

    def _evict(self, *, spare: Container[int] = (), also_in_use: bool = False) -> None:
        """Release the gathered handles, but for those whose numbers are in `spare`."""
        kept = []
        for ref in self._handles:
            if handle := ref():
                if handle.held or handle.number in spare or (handle.users and not also_in_use):
                    kept.append(ref)
                elif handle.awaits_backward:
                    self._waiting.add(handle)
                else:
                    self._release(handle)
        self._handles = kept

    def _release(self, handle: Handle) -> None:
        wholes, handle.wholes, handle.loan = handle.wholes or [], None, None
        for bucket, whole in zip(handle.buckets, wholes, strict=False):
            if whole in bucket.aliased:
                continue
            if whole.is_aliased():
                bucket.aliased.append(whole)
                self._aliased.add(bucket)
            elif whole.refillable and not handle.users and whole.empty():
                bucket.shards.emptied = whole


def _refresh(bucket: Bucket, current: Whole) -> None:
    bucket.aliased = [whole for whole in bucket.aliased if whole.is_aliased()]
    for whole in bucket.aliased:
        if whole is not current:
            whole.flat.copy_(current.flat)


_WATCHED_FORWARDS = 2


class _Watching(torch.overrides.TorchFunctionMode):
    def __init__(self, loan: Loan, owner: "SideStreams") -> None:
        super().__init__()
        self._loan, self._owner = loan, owner

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not torch.compiler.is_compiling():
            self._owner.seen |= self._loan.extend()
        return func(*args, **kwargs or {})


class SideStreams:
    """Decides which forwards of one runtime are watched."""

    def __init__(self) -> None:
        self.seen = False

    def is_due(self, forwards: Counter[bool]) -> bool:
        """`forwards` counts one unit's, with and without gradients."""
        kind = torch.is_grad_enabled()
        forwards[kind] += 1
        return self.seen or forwards[kind] <= _WATCHED_FORWARDS

    def watch(self, streams: DeviceStreams, tensors: Iterable[Tensor]) -> _Watching:
        """A context in which `tensors`, which are ready on the current stream, may be used on any."""
        return _Watching(Loan(streams, streams.current(), tensors), self)
