"""What memory could be spent on: what each bucket would take, and how many transfers it would save."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

import torch

from ..._transport.storage import BucketSpec
from .choice import Option, Use

PARTS, LEAN_PARTS = 8, 32
"""Small units share a message of at most 1/PARTS of the model.

Where memory is short the limit is 1/LEAN_PARTS, unless the budget has room for deeper prefetch.
"""
_MESSAGES_ALIVE = 16
"""An upper bound on what such messages take together, with their copies and wider gradients."""


class Known(NamedTuple):
    """What all ranks know of a bucket that has been gathered or reduced lately."""

    spec: BucketSpec
    device: torch.device
    sharers: int
    """How many ranks have a share each. It is 1 where there are no two levels."""
    can_hold_back: bool
    message_bytes: int

    def size(self, dtype: torch.dtype) -> int:
        return (self.spec.nominal_numel or self.spec.layout.full_numel) * dtype.itemsize


def for_weights(number: int, known: Known, saves: int, *, as_share: bool, lasts: bool) -> Iterator[Option]:
    """With `as_share` a bucket that has two levels is offered in two steps: its share, and then the rest."""
    size = known.size(known.spec.compute_dtype)
    share = size // known.sharers if as_share and known.sharers > 1 else 0
    if share:
        yield Option(Use.WEIGHT_SHARE, number, share, saves, lasts)
    yield Option(Use.WEIGHTS, number, size - share, saves, lasts)


def for_gradients(number: int, known: Known, passes: int) -> Iterator[Option]:
    """For a step of several backward `passes`."""
    if not known.can_hold_back:
        return
    spec, size = known.spec, known.size(known.spec.reduce_dtype)
    # A bucket that is held back has no `.grad` meanwhile.
    spared = 0 if spec.offload else known.size(spec.grad_dtype) // spec.layout.ranks
    if known.sharers > 1:
        yield Option(Use.GRADIENT_SHARE, number, max(size // known.sharers - spared, 0), passes - 1)
    elif (saves := passes * known.size(spec.sent_dtype) / max(size, 1) - 1) > 0:
        yield Option(Use.GRADIENTS, number, max(size - spared, 0), saves)


def for_prefetch(gathered: Collection[Known]) -> Iterator[Option]:
    if sizes := [known.size(known.spec.compute_dtype) for known in gathered]:
        message = min(max(known.message_bytes for known in gathered), sum(sizes) // PARTS)
        yield Option(Use.PREFETCH, "", max(sizes) + _MESSAGES_ALIVE * message)
