"""Decides what stays on the device, for `memory`, `weight_cache` and FSDP2's `reshard_after_forward=n`.

Note [One cache]: a rank skips the gather of a cached bucket, and the reduction of a held one, so all ranks
must keep the same ones. They do, because all ranks take part in every gather and reduction, and decide only
from those and from one message on the control plane. That message comes before the first of them in each
iteration, and says which buckets any rank has changed. No write that the library sees can follow it in the
same iteration: see Note [Writes wait for readers]. A write through `to_local()` can, so the message is sent
again before each further forward. After the message, a unit whose buckets are all cached takes them without
an op, and the next message says how often it did.

A rank that runs short of memory between two messages parks what it keeps on the host, which changes no
message.
"""

import logging
import math
import warnings
from collections import Counter, deque
from collections.abc import Container, Iterator, Mapping

import torch

from ..._text import format_size
from ..._transport.context import CommContext
from ..._transport.storage import Kept, Unsharded
from ..buckets.bucket import Bucket
from .budget import Budget, FreeMemory, Measurement, pooled
from .choice import Choice, Option, Use, choose
from .options import LEAN_PARTS, PARTS, Known, for_gradients, for_prefetch, for_weights
from .size import CacheSize

_log = logging.getLogger("composable_fsdp")

_PERIOD = 16
"""The choice is made again after this many iterations, and at first after 2, 4 and 8."""
_MOST_HITS = 3
_CHANGED, _MUST_REDUCE, _HITS = 1, 2, 2
_BITS = _HITS + _MOST_HITS
"""Bits per bucket in a message: those two flags, then its hits in unary, so that OR gives the most."""
_NOT_MEASURED, _SHORT, _GRADIENTS_READ = 1, 2, 4
"""The bits of a message's first byte, which has the ranks' general news."""


class WeightCache:
    """Chooses by the buckets' numbers. What is kept is in `Bucket.cached`, `.share` and `.held_back`.

    The cache could save any gather of a bucket that has not changed since its previous gather, and any
    reduction but the last of a step. It counts both, and `choose` ranks them. For `weight_cache`, a bucket
    that has not been seen before is taken if there is room.
    """

    def __init__(self, comm: CommContext, buckets: Mapping[int, Bucket]) -> None:
        self.size, self.is_on = CacheSize(), False
        self.budget: Budget | None = None
        self.free_memory: FreeMemory | None = None
        """In place of a budget, for `weight_cache="auto"`."""
        self.must_agree, self.forward_has_ended = True, False
        """Whether the ranks have yet to agree in this iteration, and before a further forward."""
        self.measurement: Measurement | None = None
        """That of the rank with the least room."""
        self.announced_passes: int | None = None
        """How many backward passes the running step has, if the program has said so."""
        self.spent_when_reset = 0
        """The bytes that the budget had spent at the last reset of a cache that was not empty."""
        self.withheld = 0
        """What a budget leaves unspent, since the device has run out of memory with it."""
        self.updates = 0
        """How often the weights have changed after a backward."""
        self._comm, self._find = comm, buckets.get
        self._has_announced = False
        self._forget()

    def _forget(self) -> None:
        self._gathered: dict[int, Known] = {}
        self._reduced: dict[int, Known] = {}
        self._current: set[int] = set()
        """The buckets that have not changed since their last gather."""
        self._changing: set[int] = set()
        """The buckets that have changed at all."""
        self._cached: set[int] = set()
        self._shared: set[int] = set()
        self._seen, self._savings = Counter[int](), Counter[int]()
        self._iterations = self._chosen_at = self._steps = 0
        self._runs: deque[int] = deque(maxlen=3)
        """How many backward passes each of the last steps had before anything looked at its gradients."""
        self.passes, self._has_counted, self.gradients_were_read = 0, False, False
        self.ends_step = False
        """Whether the last backward was, by `_runs`, the last of its step."""
        self.holding: dict[int, Use] = {}
        """The buckets whose gradients this backward is to hold back, and in which form."""
        self._adopt(Choice({}))

    def resize(self, size: CacheSize) -> None:
        """Start afresh. All ranks must do so at the same sync point."""
        if self.budget and self.choice.sizes:
            self.spent_when_reset = max(sum(self.choice.sizes.values()), 1)
        self.drop_all()
        self.size, self.is_on = size, bool(size)
        self._forget()
        if self.budget:
            self.budget.measure_again()
        self.measurement = self.measurement if size.auto and not size.memory else None

    def start_measuring(self, budget: Budget | None) -> None:
        """Units have been set up, so what was measured says nothing any more."""
        if self.budget:
            self.budget.stop()
        self.budget, self.measurement, self._has_announced, self.withheld = budget, None, False, 0
        self._adopt(self.choice)

    @property
    def _room(self) -> int:
        measured = self.measurement.room if self.measurement else 0
        return measured - self.withheld if self.budget else max(self.size.bytes, measured)

    @property
    def _passes_in_a_step(self) -> int:
        return self.announced_passes or min(self._runs, default=1)

    # Gathers

    def holds(self, number: int) -> bool:
        """Whether the bucket is cached. If not, this counts the gather, so call it exactly once for each."""
        if number in self._cached:
            return True  # A unit counts its own hits, since it need not ask.
        self._seen[number] += 1
        if number in self._current:
            self._savings[number] += 1
        return False

    def has(self, number: int) -> bool:
        """Whether the bucket's gather would stay off the network."""
        return number in self._cached or number in self._shared

    def share_for(self, number: int, known: Known, *, is_wanted: bool) -> Kept | None:
        """The share from which to gather the bucket, an empty one to fill, or None.

        A share that `is_wanted` is kept until its last use, even if it was not chosen.
        """
        bucket, is_chosen = self._find(number), (Use.WEIGHT_SHARE, number) in self.choice.sizes
        if number in self._shared:
            share = bucket.share if bucket else None
            if share is None:  # This rank has dropped the model, and only takes part.
                numel = known.spec.layout.full_numel // known.sharers
                return Kept(torch.zeros(numel, dtype=known.spec.compute_dtype, device=known.device))
            return share
        if not (is_wanted or is_chosen):
            return None
        self._shared.add(number)
        share = Kept()
        if bucket:
            bucket.share = share
        return share

    def offer(self, number: int, known: Known, full: Unsharded, *, is_last_use: bool) -> None:
        """The bucket is being gathered into `full`."""
        if is_last_use and number in self._shared and (Use.WEIGHT_SHARE, number) not in self.choice.sizes:
            self._drop({number})
        if full.lasting:
            return
        self._current.add(number)
        if number not in self._gathered:
            self._see_first(number)
            self._gathered[number], size = known, known.size(known.spec.compute_dtype)
            if not self.budget and sum(self.choice.sizes.values()) + size <= self._room:
                self.choice.sizes[Use.WEIGHTS, number] = size
        if (Use.WEIGHTS, number) in self.choice.sizes:
            self._cached.add(number)
            if bucket := self._find(number):
                bucket.cache(full)

    def _see_first(self, number: int) -> None:
        """Clear a new bucket's change flag: writes from before its first message make nothing stale."""
        if number not in self._gathered and number not in self._reduced and (bucket := self._find(number)):
            bucket.take_change()

    def drop_all(self) -> None:
        """All ranks must do so at the same point. The choice stays, so the next gathers fill the cache."""
        self._drop({*self._cached, *self._shared})

    def _drop(self, numbers: set[int]) -> None:
        for number in numbers & (self._cached | self._shared):
            if bucket := self._find(number):
                bucket.cached = bucket.share = None
        self._cached -= numbers
        self._shared -= numbers

    # Reductions

    def note_reduction(self, number: int, known: Known) -> None:
        self._seen[number] += 1
        self._see_first(number)
        self._reduced[number] = known

    def count_pass(self) -> None:
        """Some rank has had a gradient in this iteration."""
        if not self._has_counted:
            self.passes, self._has_counted = self.passes + 1, True
            self.ends_step = self.passes >= self._passes_in_a_step

    # Memory

    def _kept(self) -> Iterator[tuple[Bucket, Kept]]:
        for number in {*self._cached, *self._shared, *self._reduced}:
            if bucket := self._find(number):
                yield from (
                    (bucket, each) for each in (bucket.cached, bucket.share, bucket.held_back) if each
                )

    def kept_bytes(self) -> int:
        """What weights and gradients take on the device now."""
        return sum(each.flat.nbytes for _, each in self._kept() if not each.is_empty and each.parked is None)

    def drop_what_changes(self) -> None:
        """Before an optimizer's step, with no gather since the last sync point. The ranks agree later."""
        for number in self._changing & (self._cached | self._shared):
            if bucket := self._find(number):
                bucket.note_change()

    def park(self, needed: Container[Kept]) -> None:
        for bucket, each in self._kept():
            if not (each in needed or each is bucket.full):
                each.park()

    # Before the first message of an iteration or a forward

    def agree(self, purpose: str, *, may_hold_back: bool) -> None:
        """Collective if it is due. Drop what any rank has changed, and now and then choose anew."""
        opens_iteration = self.must_agree
        if not opens_iteration and not (self.forward_has_ended and purpose != "backward"):
            return
        self.must_agree = self.forward_has_ended = False
        awaits_spare = opens_iteration and self.size.auto and self.measurement is None
        spare = self.free_memory.measure() if self.free_memory and awaits_spare else None
        news, of_buckets = self._exchange(self._own_news(spare), may_hold_back)
        stale = {number for number, flags in of_buckets.items() if flags & _CHANGED}
        self._current -= stale
        self._changing |= stale
        self._drop(stale)
        if self.passes and (stale or news & _GRADIENTS_READ):
            self._runs.append(self.passes)
            self.passes = 0
            self._steps += 1
            if stale:
                self.updates += 1
        if opens_iteration:
            self._iterations, self._has_counted = self._iterations + 1, False
        if news & _SHORT:
            self._give_back()
        elif opens_iteration and not self.passes and not news & _NOT_MEASURED:
            self._pool(self.budget.finish() if self.budget else Measurement(spare or 0, 0, True, {}))
        elif opens_iteration and self._is_due():
            self._choose()
        if opens_iteration:
            self.holding = {}
            if self.passes + 1 < self._passes_in_a_step:
                for use, number in self.choice.sizes:
                    is_gradient = use in (Use.GRADIENTS, Use.GRADIENT_SHARE)
                    if is_gradient and isinstance(number, int) and not of_buckets[number] & _MUST_REDUCE:
                        self.holding[number] = use

    def _own_news(self, spare: int | None) -> int:
        budget, was_read, self.gradients_were_read = self.budget, self.gradients_were_read, False
        is_measured = budget.is_measuring and budget.is_ready() if budget else spare is not None
        is_short = bool(budget and budget.is_short)
        news = 0 if is_measured else _NOT_MEASURED
        if is_short:
            news |= _SHORT
        if was_read:
            news |= _GRADIENTS_READ
        return news

    def _exchange(self, news: int, may_hold_back: bool) -> tuple[int, dict[int, int]]:
        """The OR of all ranks' news, in general and of each bucket."""
        numbers = list({**self._gathered, **self._reduced})
        said = 0
        for position, number in enumerate(numbers):
            said |= self._news_of(number, may_hold_back) << (_BITS * position)
        message = bytes([news]) + said.to_bytes(_BITS * len(numbers) // 8 + 1, "little")
        message = self._comm.control.bitwise_or(message)
        heard, of_buckets = int.from_bytes(message[1:], "little"), {}
        for position, number in enumerate(numbers):
            of_buckets[number] = flags = (heard >> (_BITS * position)) % (1 << _BITS)
            self._seen[number] += (flags >> _HITS).bit_count()
            self._savings[number] += (flags >> _HITS).bit_count()
        return message[0], of_buckets

    def _news_of(self, number: int, may_hold_back: bool) -> int:
        if (bucket := self._find(number)) is None:
            return (_CHANGED | _MUST_REDUCE) if number in self._current else _MUST_REDUCE
        hits, bucket.hits = min(bucket.hits, _MOST_HITS), 0
        must_reduce = number in self._reduced and not (may_hold_back and bucket.may_hold_back())
        ones = (1 << hits) - 1  # As many as there were hits, so that the ranks' OR gives the most.
        flags = ones << _HITS
        if must_reduce:
            flags |= _MUST_REDUCE
        if bucket.take_change():
            flags |= _CHANGED
        return flags

    def _give_back(self) -> None:
        assert self.budget is not None
        self.measurement, self.holding = None, {}
        self._adopt(Choice({}))
        self.drop_all()
        self.park(())  # The gradients that are held already.
        self._comm.release_memory()
        self.budget.measure_again()

    # Choosing

    def _is_due(self) -> bool:
        if self.budget:  # Within a step the counts would be those of a part of it.
            return (
                not self.passes and self._iterations >= self._chosen_at + _PERIOD and bool(self.measurement)
            )
        return self._iterations in (2, 4, 8) or self._iterations % _PERIOD == 0

    def _pool(self, own: Measurement) -> None:
        """Collective."""
        self.measurement = pooled([Measurement(*each) for each in self._comm.control.exchange(own)])
        self._choose()
        if self.budget and not self._has_announced:
            self._has_announced = True
            if self.measurement.room < 0:
                warnings.warn(self.announcement(), stacklevel=1)
            elif self._comm.rank == 0:
                _log.warning(self.announcement())

    def announcement(self) -> str:
        assert self.measurement is not None
        limit, need = map(format_size, self.measurement[:2])
        if self.measurement.room < 0:
            return f"A step needs {need}, more than memory={limit}. It runs as without a budget."
        spent = f"it also gets {self.choice}" if self.choice.sizes else "nothing that would shorten it fits"
        return f"A step needs {need} of memory={limit}, so {spent}."

    def _choose(self) -> None:
        waits = self.measurement.waits if self.measurement else True
        options = list(self._options(waits))
        before, self._chosen_at = self.choice, self._iterations
        found = self.measurement if self.budget else None
        lasting_room = found.limit - found.between_steps if found else math.inf
        self._adopt(choose(options, self._room, waits=waits, before=before.sizes, lasting_room=lasting_room))
        for use in (Use.WEIGHTS, Use.WEIGHT_SHARE):
            self._drop(set(map(int, before.subjects(use) - self.choice.subjects(use))))
        # A bucket that was neither used nor kept may be gone. If it comes back, it is new.
        kept = {subject for _, subject in self.choice.sizes}
        self._gathered = {n: known for n, known in self._gathered.items() if self._seen[n] or n in kept}
        self._reduced = {n: known for n, known in self._reduced.items() if self._seen[n] or n in kept}
        self._current &= self._gathered.keys()
        self._drop((self._cached | self._shared) - self._gathered.keys())
        self._seen, self._savings, self._steps = Counter(), Counter(), 0

    def _adopt(self, choice: Choice) -> None:
        self.choice = choice
        self.unrecomputed = choice.subjects(Use.ACTIVATIONS)
        self.ahead = 2 if choice.subjects(Use.PREFETCH) else 1
        """How many messages are gathered ahead."""
        has_room = not self.measurement or self.measurement.room >= 0
        is_lean = self.size.is_lean or (self.budget and has_room)
        self.parts = LEAN_PARTS if is_lean and self.ahead == 1 else PARTS
        self.constant: frozenset[int] = frozenset()
        """The cached buckets that have never changed, if all weights fit. A plan takes them to be free."""
        if self.budget:
            self.budget.spent = sum(choice.sizes.values()) if choice.sizes else None
        # If one does change, its message is larger than planned. So there must be room for all at once.
        elif sum(known.size(known.spec.compute_dtype) for known in self._gathered.values()) <= self._room:
            self.constant = frozenset(self._cached - self._changing)

    def _options(self, waits: bool) -> Iterator[Option]:
        """Weights that change before each gather are left out."""
        for number, known in self._gathered.items():
            if (saves := self._savings[number]) or number in self._current:
                saves = round(saves / max(self._steps, 1)) if self.budget else saves
                lasts = number not in self._changing
                yield from for_weights(number, known, saves, as_share=bool(self.budget), lasts=lasts)
        if not self.budget:
            return
        assert self.measurement is not None
        # To hold gradients costs an addition, so it is no use where their messages hide.
        if waits and (passes := self._passes_in_a_step) > 1:
            for number, known in self._reduced.items():
                yield from for_gradients(number, known, passes)
        yield from self.measurement.options()
        yield from for_prefetch(self._gathered.values())
