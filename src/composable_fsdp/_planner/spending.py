"""What the runtime spends a `memory` budget on, found by replaying steps until its choice has settled."""

import contextlib
import logging
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from .._runtime.memory.cache import WeightCache
from .._runtime.memory.choice import Key
from .._tensor.parameter import watch_gradients
from .events import Recording
from .replay import ReplayModel

_MOST_STEPS = 24


@dataclass(frozen=True, kw_only=True)
class Spending:
    """The runtime's choice for a budget.

    Attributes:
        memory: The budget.
        need: The peak of a step on which nothing is spent.
        uses: The bytes of each use that was chosen: `"weight_share"`, `"weights"`, `"gradient_share"`,
            `"gradients"`, `"inputs"`, `"activations"` and `"prefetch"`.
        spared: How many modules keep their activations, and so are not recomputed.
        announcement: What rank 0 would say.
    """

    memory: int
    need: int
    uses: dict[str, int]
    spared: int
    announcement: str

    @staticmethod
    def of(cache: WeightCache) -> "Spending":
        assert cache.measurement is not None
        return Spending(
            memory=cache.measurement.limit,
            need=cache.measurement.need,
            uses={use.name.lower(): size for use, size in cache.choice.by_use().items()},
            spared=len(cache.unrecomputed),
            announcement=cache.announcement(),
        )


def spend(
    model: ReplayModel, recording_for: Callable[[frozenset[Key]], Recording], steps: int
) -> Spending | None:
    """Step until the choice has lasted for `steps` steps. None if the runtime keeps giving its memory back.

    `recording_for` takes what the recomputed modules are to keep.
    """
    runtime = model.root.runtime
    cache, lasted = runtime.executor.cache, 0
    try:
        with _unannounced():
            for _ in range(_MOST_STEPS):
                before = dict(cache.choice.sizes) if cache.measurement else None
                model.load(recording_for(cache.choice.for_modules()))
                model.step()
                lasted = lasted + 1 if cache.measurement and cache.choice.sizes == before else 0
                if lasted == steps:
                    return Spending.of(cache)
        return None
    finally:
        watch_gradients(runtime, False)


@contextlib.contextmanager
def _unannounced() -> Iterator[None]:
    """The announcement belongs in the plan, and not in the log of the process that plans."""
    log = logging.getLogger("composable_fsdp")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        log.addFilter(silence := lambda record: False)
        try:
            yield
        finally:
            log.removeFilter(silence)
