"""A unit's shards and buffers, and which units are gathered at the moment."""

import itertools
import weakref
from collections.abc import Callable, Sequence

from .._options import ShardingStrategy
from .._transport.storage import Whole
from .slab import Slab


class Handle:
    """Owns the slabs of one unit. A weight that is tied to an earlier unit's is borrowed from there."""

    def __init__(
        self, name: str, own: Sequence[Slab], borrowed: Sequence[Slab], strategy: ShardingStrategy
    ) -> None:
        self.name, self.strategy = name, strategy
        self.own, self.borrowed, self.slabs = list(own), list(borrowed), [*own, *borrowed]
        self.number = -1
        self.ancestors: frozenset[int] = frozenset()
        self.wholes: list[Whole] | None = None
        self.users = 0
        """How many forwards are using the wholes."""
        self.awaits_backward = False
        """ZeRO-2: the wholes stay until the gradients are there."""

    def __repr__(self) -> str:
        return f"Handle({self.name}, {sum(slab.spec.layout.numel for slab in self.own)} elements)"


class Residents:
    """The handles that are gathered.

    One stays until another has to be gathered, and its ancestors for longer. So the unit that ends a
    forward is still there when backward begins, and the root is gathered once a step.
    """

    def __init__(
        self, gather: Callable[[Handle, str], list[Whole]], on_edit: Callable[[Slab, Whole, set[int]], None]
    ) -> None:
        self._gather, self._on_edit = gather, on_edit
        self._handles: list[weakref.ref[Handle]] = []
        self._waiting: weakref.WeakSet[Handle] = weakref.WeakSet()
        """Those that await their backward, kept apart so that they are not looked at for each gather."""
        self._aliased: weakref.WeakSet[Slab] = weakref.WeakSet()

    def acquire(self, handle: Handle, purpose: str) -> list[Whole]:
        if handle.wholes is None:
            self._evict(lambda other: other.users > 0 or other.number in handle.ancestors)
            wholes = self._gather(handle, purpose)
            for position, slab in enumerate(handle.slabs):
                if slab.aliased:
                    self._look_for_edits(slab)
                if slab.edited:
                    wholes[position] = slab.edited
                if slab.aliased:
                    _refresh(slab, wholes[position])
            handle.wholes = wholes
            self._handles.append(weakref.ref(handle))
        return handle.wholes

    def backward_is_done(self, handle: Handle) -> None:
        handle.awaits_backward = False
        if handle in self._waiting:
            self._waiting.discard(handle)
            self._release(handle)

    def clear(self, *, also_in_use: bool = False) -> None:
        self._handles += map(weakref.ref, self._waiting)
        self._waiting.clear()
        for ref in self._handles:
            if handle := ref():
                handle.awaits_backward = False
        self._evict(lambda handle: handle.users > 0 and not also_in_use)
        for slab in list(self._aliased):
            slab.aliased = [whole for whole in slab.aliased if whole.is_aliased()]
            if not slab.aliased:
                self._aliased.discard(slab)

    def note_edits(self) -> None:
        """Find writes through aliases that have outlived their forward."""
        for slab in self._aliased:
            self._look_for_edits(slab)

    def _look_for_edits(self, slab: Slab) -> None:
        for whole in slab.aliased:
            if indices := whole.take_edits():
                self._on_edit(slab, whole, indices)

    def has_earlier_aliases(self) -> bool:
        return bool(self._aliased)

    def any_aliased(self) -> bool:
        """Whether autograd or user code holds on to gathered weights."""
        handles = [*(ref() for ref in self._handles), *self._waiting]
        current = (whole for handle in handles if handle for whole in handle.wholes or ())
        earlier = (whole for slab in self._aliased for whole in slab.aliased)
        return any(whole.is_aliased() for whole in itertools.chain(current, earlier))

    def _evict(self, keep: Callable[[Handle], bool]) -> None:
        kept = []
        for ref in self._handles:
            if handle := ref():
                if keep(handle):
                    kept.append(ref)
                elif handle.awaits_backward:
                    self._waiting.add(handle)
                else:
                    self._release(handle)
        self._handles = kept

    def _release(self, handle: Handle) -> None:
        wholes, handle.wholes = handle.wholes or [], None
        for slab, whole in zip(handle.slabs, wholes, strict=False):
            if whole not in slab.aliased and whole.is_aliased():
                slab.aliased.append(whole)
                self._aliased.add(slab)


def _refresh(slab: Slab, current: Whole) -> None:
    slab.aliased = [whole for whole in slab.aliased if whole.is_aliased()]
    for whole in slab.aliased:
        if whole is not current:
            whole.flat.copy_(current.flat)
