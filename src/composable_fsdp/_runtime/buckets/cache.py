"""`weight_cache`: gathered buckets that stay until their weights change.

Note [One cache]: a rank skips the gather of a cached bucket, so all ranks must hold the same ones. They do,
because all ranks take part in every gather, and decide only from those gathers and from one message on the
control plane. That message comes before the first gather of each iteration, and says which buckets any rank
has changed. No write that the library sees can follow it in the same iteration: see
Note [Writes wait for readers]. A write through `to_local()` can, so the message is sent again before each
further forward. After the message, a unit whose buckets are all cached takes them without an op, and the next
message says how often it did.
"""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from ..._transport.control import ControlPlane
from ..._transport.storage import BucketSpec, Unsharded
from .bucket import Bucket

_PERIOD = 16
"""The choice of buckets is made again after this many iterations, and at first after 2, 4 and 8."""
_MOST_HITS = 3
_BITS = 1 + _MOST_HITS
"""Bits per bucket in a message: whether it has changed, then its hits in unary, so that OR gives the most."""


@dataclass(frozen=True)
class CacheSize:
    """The `weight_cache` that a call of `fully_shard` asked for."""

    bytes: int = 0
    auto: bool = False

    def __bool__(self) -> bool:
        return bool(self.bytes or self.auto)

    def __or__(self, other: "CacheSize") -> "CacheSize":
        return CacheSize(max(self.bytes, other.bytes), self.auto or other.auto)


def gathered_bytes(spec: BucketSpec) -> int:
    return (spec.nominal_numel or spec.layout.full_numel) * spec.compute_dtype.itemsize


class WeightCache:
    """Chooses the buckets to cache, by number. The unsharded bucket itself is kept in `Bucket.cached`.

    The cache could save any gather of a bucket that has not changed since its previous gather. The traffic
    saved per cached byte is the number of such gathers, so the buckets with the most are chosen. Until the
    next choice, a bucket that has not been seen before is taken if there is room.
    """

    def __init__(
        self, control: ControlPlane, find: Callable[[int], Bucket | None], spare: Callable[[], int | None]
    ) -> None:
        """`spare` gives the bytes that this rank's device has left, or `None` if it is too early to tell."""
        self.size, self.is_on = CacheSize(), False
        self.must_agree, self.forward_has_ended = True, False
        """Whether the ranks have yet to agree in this iteration, and before a further forward."""
        self._control, self._find, self._spare = control, find, spare
        self._measured: int | None = None
        self._forget()

    def _forget(self) -> None:
        self._sizes: dict[int, int] = {}
        """The unsharded size in bytes of each bucket that has been gathered lately."""
        self._current: set[int] = set()
        """The buckets that have not changed since their last gather."""
        self._chosen: set[int] = set()
        self._held: set[int] = set()
        self._gathers, self._savings = Counter[int](), Counter[int]()
        self._iterations = self._used = 0

    def resize(self, size: CacheSize) -> None:
        """Start afresh. All ranks must do so at the same sync point."""
        self._drop(set(self._held))
        self._forget()
        self.size, self._measured = size, self._measured if size.auto else None
        self.is_on = bool(size)

    def forget_measurement(self) -> None:
        self._measured = None

    @property
    def _budget(self) -> int:
        return max(self.size.bytes, self._measured or 0)

    # Gathers

    def holds(self, number: int) -> bool:
        """Whether the bucket is cached. It also counts the gather, so call it exactly once for each."""
        self._gathers[number] += 1
        self._savings[number] += number in self._current
        return number in self._held

    def offer(self, number: int, spec: BucketSpec, full: Unsharded) -> None:
        """The bucket is being gathered into `full`."""
        if full.lasting:
            return
        self._current.add(number)
        if number not in self._sizes:
            self._sizes[number] = gathered_bytes(spec)
            self._choose_if_room(number)
        if number in self._chosen:
            self._held.add(number)
            if bucket := self._find(number):
                bucket.cached, full.refillable, full.has_arrived = full, False, False

    def _choose_if_room(self, number: int) -> None:
        if self._used + self._sizes[number] <= self._budget:
            self._chosen.add(number)
            self._used += self._sizes[number]

    def _drop(self, numbers: set[int]) -> None:
        for number in numbers & self._held:
            if bucket := self._find(number):
                bucket.cached = None
        self._held -= numbers

    # Before the first gather of an iteration or a forward

    def agree(self, purpose: str) -> None:
        """Collective if it is due. Drop what any rank has changed, and now and then choose anew."""
        opens_iteration = self.must_agree
        if not opens_iteration and not (self.forward_has_ended and purpose != "backward"):
            return
        self.must_agree = self.forward_has_ended = False
        numbers = list(self._sizes)
        news = sum([self._news_of(number) << _BITS * place for place, number in enumerate(numbers)])
        spare = self._spare() if opens_iteration and self.size.auto and self._measured is None else None
        said = (news << 1 | (spare is None)).to_bytes(_BITS * len(numbers) // 8 + 1, "little")
        heard, stale = int.from_bytes(self._control.bitwise_or(said), "little"), set()
        for place, number in enumerate(numbers):
            news = heard >> 1 + _BITS * place & (1 << _BITS) - 1
            self._gathers[number] += (news >> 1).bit_count()
            self._savings[number] += (news >> 1).bit_count()
            if news & 1:
                stale.add(number)
        self._current -= stale
        self._drop(stale)
        self._iterations += opens_iteration
        if not heard & 1:
            self._measured = min(self._control.exchange(spare))
            self._choose(self._savings)
        elif opens_iteration and (self._iterations in (2, 4, 8) or self._iterations % _PERIOD == 0):
            self._choose(self._savings)

    def _news_of(self, number: int) -> int:
        if (bucket := self._find(number)) is None:
            return 1
        hits, bucket.hits = min(bucket.hits, _MOST_HITS), 0
        return ((1 << hits) - 1) << 1 | bucket.take_change()

    def _choose(self, savings: Mapping[int, int]) -> None:
        """Choose by savings; cached buckets win ties. One that changes before each gather is left out."""
        before, self._chosen, self._used = self._chosen, set(), 0
        useful = (number for number in self._sizes if savings[number] or number in self._current)
        for number in sorted(useful, key=lambda number: (-savings[number], number not in before, number)):
            self._choose_if_room(number)
        self._drop(before - self._chosen)
        # A bucket that was neither gathered nor kept may be gone. If it comes back, it is new.
        self._sizes = {n: size for n, size in self._sizes.items() if self._gathers[n] or n in self._chosen}
        self._current &= self._sizes.keys()
        self._gathers, self._savings = Counter(), Counter()
