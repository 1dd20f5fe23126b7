"""`join`."""

import contextlib
from collections.abc import Iterator

from torch import nn

from .._errors import RankMismatchError, ShardingError
from .._runtime.journal import Journal
from .._runtime.runtime import Runtime
from .._runtime.shadow import Shadow
from .._tensor import dispatch
from .training import units_of


@contextlib.contextmanager
def join(model: nn.Module) -> Iterator[None]:
    """Let ranks run different numbers of training batches, evaluation batches or decoding steps.

    A rank that reaches the end of the block serves the others until all have. It repeats their optimizer
    steps on its shards, and adds zeros to their gradients, which are still divided by the number of all
    ranks. At the end, learning rates and schedulers are those of the rank that went furthest.
    """
    units = units_of(model, "join")
    runtimes = [unit.runtime for unit in units if unit.runtime.network.size > 1]
    if len(set(runtimes)) > 1:
        raise ShardingError(f"join needs all units of {type(model).__name__} to span the same ranks.")
    if runtimes and runtimes[0].network.lockstep:
        raise ShardingError(
            "join is not available on XLA. Pad the data so that all ranks have as many batches."
        )
    if not runtimes or runtimes[0].journal:
        yield
        return
    for root in dict.fromkeys(unit.root() for unit in units):
        if root.needs_look:
            root.prepare()
    runtime = runtimes[0]
    runtime.meet("entering join")
    runtime.journal = journal = Journal(runtime)
    runtime.schedule.note = journal.note
    dispatch.observers.append(journal.observe)
    try:
        yield
        runtime.recover()
        Shadow(journal).follow_to_the_end()
    except Exception as error:
        if not isinstance(error, RankMismatchError):
            _release_followers(runtime, error)
        raise
    finally:
        dispatch.observers.remove(journal.observe)
        runtime.journal = runtime.schedule.note = runtime.schedule.followed = None


def _release_followers(runtime: Runtime, error: Exception) -> None:
    if runtime.schedule.followed:
        with contextlib.suppress(ShardingError):
            runtime.meet(f"leaving join after {type(error).__name__}: {error}")
