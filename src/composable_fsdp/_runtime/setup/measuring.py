"""Starts the cache afresh after a set-up, with the measurements that its size needs."""

import functools

import torch

from ..._tensor.parameter import watch_gradients
from ..._transport.memory import Gauge, spare_bytes
from ..._transport.timing import Stopwatch
from ..memory.budget import Budget, FreeMemory, Progress
from ..runtime import Runtime


def restart_cache(runtime: Runtime) -> None:
    """Collective."""
    executor, cache = runtime.executor, runtime.executor.cache
    cache.start_measuring(None)
    executor.reset_cache()
    memory, progress = cache.size.memory, functools.partial(_progress, runtime)
    cache.free_memory = None
    if memory:
        cache.start_measuring(Budget(memory, lambda: _instruments(runtime), progress, executor.tracers))
    elif cache.size.auto:
        cache.free_memory = FreeMemory(lambda: _spare_bytes(runtime), progress)
    watch_gradients(runtime, bool(memory or executor.held_back.overdue))


def _progress(runtime: Runtime) -> Progress:
    return Progress(runtime.schedule.writes.steps, runtime.executor.cache.updates, runtime.backward.passes)


def _devices(runtime: Runtime) -> list[torch.device]:
    return [streams.device for streams in runtime.executor.devices] or [torch.device("cpu")]


def _spare_bytes(runtime: Runtime) -> int:
    return min(spare_bytes(device, runtime.comm.size) for device in _devices(runtime))


def _instruments(runtime: Runtime) -> tuple[Gauge, Stopwatch | None]:
    specs = [route.spec for route in runtime.executor.routes.values()]
    stored = sum(spec.layout.shard_numel * spec.dtype.itemsize for spec in specs)
    return runtime.comm.instruments(_devices(runtime)[0], stored)
