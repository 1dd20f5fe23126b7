"""Gradients that a memory budget keeps from the network until a step's last backward.

Note [Held back]: a bucket's gradients are held full on this rank, or summed within the host as a share. The
ops stay the same, and the cache says on all ranks alike which of them only hold back. The next one that does
not reduces it all. If the program uses a `.grad` before that, the ranks sync and reduce what they hold.
"""

import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple, cast

import torch

from ..._torch.tensors import foreach_add
from ..._transport.base import Gradients, Pending, Reduced
from ..._transport.storage import BucketSpec, Kept, Unsharded
from ..buckets.bucket import Bucket
from ..memory.cache import WeightCache
from ..memory.choice import Use
from .ops import Reduce
from .routes import Route
from .shortage import Shortage


class Launch(NamedTuple):
    """A reduction for the executor to start."""

    spec: BucketSpec
    grads: Gradients
    reduce: Callable[..., Pending[Reduced]] | None = None
    """Takes the place of the transport's `reduce`."""
    is_held_back: bool = False
    """Whether it ends within the host, and its result is for `keep`."""


class HeldBack:
    """Knows by the buckets' numbers what all ranks hold. The sums themselves are in `Bucket.held_back`."""

    def __init__(self, routes: Mapping[int, Route], cache: WeightCache, shortage: Shortage) -> None:
        self.held_as: dict[int, tuple[Reduce, Use]] = {}
        """The op that each bucket was last held back from, and in which form."""
        self.overdue: dict[int, int] = {}
        """The buckets whose `.grad` lacks gradients of backward passes that have ended.

        Each has a bit for each parameter of which some rank holds back a gradient.
        """
        self._routes, self._cache, self._shortage = routes, cache, shortage

    def hold_or_reduce(self, op: Reduce, grads: Gradients, use: Use | None) -> Launch | None:
        """Add `grads` to what is held, if `use` is its form. Otherwise both are to be reduced."""
        route = self._routes[op.route]
        form = self.held_as[op.route][1] if op.route in self.held_as else use  # What is held keeps its form.
        bucket, holds = route.bucket(), use is not None and use is form
        earlier = bucket.held_back if bucket else None
        try:
            if earlier:
                earlier.fetch()
            if form is Use.GRADIENTS and (bucket or not holds):
                earlier = _added_to(cast(Unsharded | None, earlier), grads, route)
        except torch.OutOfMemoryError as error:
            self._shortage.note(error)
            earlier, grads = None, [None] * len(grads)
        if use and holds:
            self.held_as[op.route] = op, use
        elif self.held_as.pop(op.route, None) and bucket:
            bucket.held_back = None
            if op.route in self.overdue:
                bucket.used, self.overdue[op.route] = bucket.used | self.overdue[op.route], 0
        if form is Use.GRADIENT_SHARE:
            return _with_share(op, route, grads, earlier, holds=holds)
        if form is None:
            return Launch(route.spec_for(narrow=op.narrow), grads)
        if not holds:
            return Launch(route.spec.summed, cast(Unsharded, earlier).tensors if earlier else grads)
        if bucket:
            self.keep(bucket, earlier)
        return None

    def keep(self, bucket: Bucket, gradients: Kept | None) -> None:
        bucket.held_back = gradients
        if gradients and self._cache.budget and self._cache.budget.is_short:
            gradients.park()

    def absorb(self, number: int, used: int) -> None:
        """At a sync point: `used` has a bit for each parameter that some rank had a gradient for."""
        if used:
            self.overdue[number] = self.overdue.get(number, 0) | used
        elif number not in self.overdue:  # All ranks only took part.
            del self.held_as[number]
            if bucket := self._routes[number].bucket():
                bucket.held_back = None

    def note_delivery(self) -> None:
        self.overdue = {number: used for number, used in self.overdue.items() if number in self.held_as}

    def drop(self) -> None:
        """All ranks must do so at the same sync point."""
        for number in self.held_as:
            if bucket := self._routes[number].bucket():
                bucket.held_back = None
        self.held_as, self.overdue = {}, {}

    def forget_dead_routes(self) -> None:
        self.held_as = {number: form for number, form in self.held_as.items() if number in self._routes}
        self.overdue = {number: used for number, used in self.overdue.items() if number in self._routes}


def _with_share(op: Reduce, route: Route, grads: Gradients, earlier: Kept | None, *, holds: bool) -> Launch:
    levels, share = route.levels, earlier.flat[:] if earlier else None
    assert levels is not None
    spec = route.spec_for(narrow=op.narrow and levels.widens)
    if holds:
        return Launch(spec, grads, functools.partial(levels.reduce_within, [(spec, grads, share)]), True)
    return Launch(spec, grads, functools.partial(levels.reduce, earlier=[share]))


def _added_to(total: Unsharded | None, grads: Gradients, route: Route) -> Unsharded | None:
    """Full gradients, added to a sum in `reduce_dtype`. It is None until there is any."""
    spec, found = route.spec, [index for index, grad in enumerate(grads) if grad is not None]
    if found and total is None:
        flat = torch.zeros(spec.layout.full_numel, dtype=spec.reduce_dtype, device=route.topologies[0].device)
        total = Unsharded(flat, spec.layout)
        total.has_arrived = True
    if found and total:
        foreach_add([total.tensors[index] for index in found], [grads[index] for index in found])
    return total
