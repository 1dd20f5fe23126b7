"""The entry point, and what it refuses."""

import contextlib
from collections.abc import Iterator

import torch
from torch import nn

from .._api.training import units_of
from .._errors import ShardingError
from .._runtime.runtime import Runtime
from .._runtime.units.unit import Unit
from .._transport.streams import streams_of
from .._transport.timing import Stopwatch, stopwatch_of
from .advice import setup_of
from .barrier import common_moment, wait_for_ranks
from .recorder import Recorder
from .report import Profile
from .summary import summarize


@contextlib.contextmanager
def profile(model: nn.Module) -> Iterator[Profile]:
    """Measure the steps in the block: their time, what they waited for, the bytes sent and the memory.

        with profile(model) as report:
            for batch in batches:
                train_step(batch)
        print(report)

    All ranks must enter and leave the block together, and all get the same report. It covers every model
    that is sharded over the same ranks as `model`.
    """
    units = units_of(model, "profile")
    runtime = _runtime_of(units, type(model).__name__)
    for root in dict.fromkeys(unit.root() for unit in units):
        if root.needs_setup:
            root.prepare()
    units = [unit for unit in units_of(model, "profile") if unit.runtime is runtime]
    devices = [bucket.topologies[0].device for unit in units for bucket in unit.handle.buckets]
    device = max(devices, key=lambda device: device.type != "cpu", default=torch.device("cpu"))
    report, setup = Profile(), setup_of(type(model).__name__, units, device)

    device_watch = stopwatch_of(streams_of(device))
    stopwatch = device_watch or Stopwatch()  # The host's times keep the order, and are never reported.
    wait_for_ranks(runtime, "entering profile")
    opening = common_moment(runtime.comm.control, stopwatch)
    with runtime.comm.counting() as traffic:
        recorder = Recorder(runtime, units, device, stopwatch, opening.stamp, traffic)
        runtime.executor.tracers.append(recorder)
        try:
            yield report
        finally:
            runtime.executor.tracers.remove(recorder)
    # After an error nothing below runs, since the other ranks may not come.
    log = recorder.finish()
    wait_for_ranks(runtime, "leaving profile")
    closing = common_moment(runtime.comm.control, stopwatch)
    report.fill(
        *summarize(
            runtime.comm,
            log,
            setup,
            length=stopwatch.seconds(opening.stamp, closing.stamp),
            error=max(opening.error, closing.error),
            is_timed=device_watch is not None,
        )
    )


def _runtime_of(units: list[Unit], name: str) -> Runtime:
    if not units:
        raise ShardingError(f"profile needs a sharded model. Call fully_shard or replicate on {name} first.")
    runtimes = {unit.runtime for unit in units if unit.runtime.comm.size > 1}
    if len(runtimes) > 1:
        raise ShardingError(
            f"profile needs all units of {name} to span the same ranks. Give it a submodule whose units do."
        )
    runtime = runtimes.pop() if runtimes else units[0].runtime
    if runtime.comm.lockstep:
        raise ShardingError(
            "profile is not available on XLA, where a step runs as one compiled program. "
            "Use torch_xla.debug.profiler."
        )
    if any(isinstance(tracer, Recorder) for tracer in runtime.executor.tracers):
        raise ShardingError(
            f"profile is already running on the ranks of {name}. One block covers all their models."
        )
    runtime.recover(alone=True)
    if runtime.computing():
        raise ShardingError(f"profile can't start inside a forward or a backward of {name}.")
    return runtime
