"""What to spend free memory on. Pure arithmetic: ranks with the same options make the same choice."""

import enum
import math
from collections.abc import Container, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from ..._text import format_size


class Use(enum.Enum):
    """What memory can be spent on, in the words of the announcement."""

    WEIGHT_SHARE = "weights sharded only within the host"
    WEIGHTS = "weights kept gathered"
    GRADIENT_SHARE = "gradients held within the host across micro-batches"
    GRADIENTS = "full gradients held across micro-batches"
    INPUTS = "inputs kept on the device in place of offload"
    ACTIVATIONS = "activations kept in place of recomputation"
    PREFETCH = "deeper prefetch"


Key = tuple[Use, int | str]
"""A use, and the bucket's number or the recomputed module's name."""

_SHARES = Use.WEIGHT_SHARE, Use.GRADIENT_SHARE
_TIERS = {Use.INPUTS: 1, Use.ACTIVATIONS: 3, Use.PREFETCH: 5}
_GOLDEN = 0.618034


class Option(NamedTuple):
    use: Use
    subject: int | str
    size: int
    """What it adds to the peak. For weights that could be kept as a share, what it adds to that."""
    saves: float = 0
    """How often in a step it saves a transfer of what it keeps."""
    lasts: bool = False
    """Whether it is still there while the optimizer steps, as frozen weights are."""


@dataclass(frozen=True)
class Choice:
    sizes: dict[Key, int]

    def subjects(self, use: Use) -> set[int | str]:
        return {subject for kind, subject in self.sizes if kind is use}

    def for_modules(self) -> frozenset[Key]:
        """What the modules of `checkpoint_module` keep."""
        return frozenset(key for key in self.sizes if key[0] in (Use.INPUTS, Use.ACTIVATIONS))

    def by_use(self) -> dict[Use, int]:
        """The bytes of each use that was chosen."""
        uses = [use for use in Use if self.subjects(use)]
        return {use: sum(size for (kind, _), size in self.sizes.items() if kind is use) for use in uses}

    def __str__(self) -> str:
        return ", ".join(
            f"{format_size(size)} of {use.value}" if size else f"{use.value} at no cost"
            for use, size in self.by_use().items()
        )


def choose(
    options: Iterable[Option],
    room: int,
    *,
    waits: bool,
    before: Container[Key] = (),
    lasting_room: float = math.inf,
) -> Choice:
    """Fill `room`, of which at most `lasting_room` goes to what `lasts`. The order is:

    1. Inputs, so that only those are offloaded that do not fit.
    2. If the step `waits` for its messages: all that saves at least two transfers a step.
    3. Activations, since recomputation never hides behind anything. They need their module's inputs.
    4. What saves one transfer, and then prefetch.

    Shares go before whole buckets: they save the network's time, for a fraction of the memory. What was
    chosen `before` wins a tie. Other ties are spread over the model, so that the messages that remain can
    hide behind the units that need none.
    """

    def rank(numbered: tuple[int, Option]) -> tuple[object, ...]:
        place, (use, subject, _, saves, _) = numbered
        tier = _TIERS.get(use, 2 if waits and saves >= 2 else 4)
        return tier, use not in _SHARES, -saves, (use, subject) not in before, place * _GOLDEN % 1

    sizes: dict[Key, int] = {}
    offloaded: set[int | str] = set()
    for _, (use, subject, size, _, lasts) in sorted(enumerate(options), key=rank):
        if use is Use.ACTIVATIONS and subject in offloaded:
            continue
        lasting_size = size if lasts else 0
        if size <= room and lasting_size <= lasting_room:
            room, lasting_room = room - size, lasting_room - lasting_size
            replaced = sizes.pop((Use.WEIGHT_SHARE, subject), 0) if use is Use.WEIGHTS else 0
            sizes[use, subject] = size + replaced
        elif use is Use.INPUTS:
            offloaded.add(subject)
    return Choice(sizes)
