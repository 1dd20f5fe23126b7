"""`join`."""

import contextlib
from collections.abc import Iterator

from torch import nn

from .._errors import RankMismatchError, ShardingError
from .._join.follower import JoinFollower
from .._join.recorder import JoinRecorder
from .._runtime.runtime import Runtime
from .._tensor import dispatch
from .install import finish_setup
from .stages import stages_in
from .training import units_of


@contextlib.contextmanager
def join(model: nn.Module) -> Iterator[None]:
    """Let ranks run different numbers of training batches, evaluation batches or decoding steps.

    A rank that reaches the end of the block takes part in the others' collectives until all have reached it.
    It repeats their optimizer steps on its shards, and adds zeros to their gradients, which are still divided
    by the number of all ranks. At the end, learning rates and schedulers are those of the rank that went
    furthest.
    """
    units = units_of(model, "join")
    if parallel := next((u for u in units if u.runtime.comm.size > len(u.settings.data_ranks)), None):
        raise ShardingError(
            f"join can't follow the collectives of tensor or expert parallelism, which {parallel.name} has. "
            "Pad the data so that all ranks have as many batches."
        )
    if stages_in(model):
        raise ShardingError(
            "join can't follow a pipeline. Pad the data so that all ranks have as many batches."
        )
    runtimes = [unit.runtime for unit in units if unit.runtime.comm.size > 1]
    if len(set(runtimes)) > 1:
        raise ShardingError(f"join needs all units of {type(model).__name__} to span the same ranks.")
    if runtimes and runtimes[0].comm.lockstep:
        raise ShardingError(
            "join is not available on XLA. Pad the data so that all ranks have as many batches."
        )
    if not runtimes or runtimes[0].observer:
        yield
        return
    finish_setup(units)
    runtime = runtimes[0]
    runtime.look_at_gradients()
    runtime.sync_ranks("entering join")
    runtime.observer = recorder = JoinRecorder(runtime)
    runtime.schedule.note, runtime.executor.in_join = recorder.note, True
    dispatch.observers.append(recorder.observe)
    try:
        yield
        runtime.recover()
        JoinFollower(recorder).follow_to_the_end()
    except Exception as error:
        if not isinstance(error, RankMismatchError):
            _release_followers(runtime, error)
        raise
    finally:
        dispatch.observers.remove(recorder.observe)
        runtime.observer = runtime.schedule.note = runtime.schedule.leader = None
        runtime.executor.in_join = False


def _release_followers(runtime: Runtime, error: Exception) -> None:
    if runtime.schedule.leader:
        with contextlib.suppress(ShardingError):
            runtime.sync_ranks(f"leaving join after {type(error).__name__}: {error}")
