"""Timestamps in the order of a device's work."""

import time

import torch

from .streams import DeviceStreams, Streams

Stamp = float | torch.Event


class Stopwatch:
    """For a device that does its work as it is asked for, so that the host's clock tells its time."""

    def stamp(self) -> Stamp:
        """The moment at which the current stream has done all that it holds now. It does not block."""
        return time.perf_counter()

    def has_passed(self, stamp: Stamp) -> bool:
        """Whether `seconds` can be asked about `stamp` without blocking."""
        return True

    def seconds(self, start: Stamp, end: Stamp) -> float:
        """Blocks until the device has got to both."""
        assert isinstance(start, float) and isinstance(end, float)
        return end - start


class DeviceStopwatch(Stopwatch):
    def __init__(self, streams: DeviceStreams) -> None:
        self._streams = streams

    def stamp(self) -> Stamp:
        event = torch.Event(self._streams.device, enable_timing=True)
        event.record(self._streams.current())
        return event

    def has_passed(self, stamp: Stamp) -> bool:
        assert isinstance(stamp, torch.Event)
        return stamp.query()

    def seconds(self, start: Stamp, end: Stamp) -> float:
        assert isinstance(start, torch.Event) and isinstance(end, torch.Event)
        start.synchronize()
        end.synchronize()
        return start.elapsed_time(end) / 1000


def stopwatch_of(streams: Streams) -> Stopwatch | None:
    """None for an accelerator whose events can't time. To find out, it waits for the current stream.

    A lazy device has no streams, and the host's clock says nothing about it: check `Transport.lazy` first.
    """
    if not isinstance(streams, DeviceStreams):
        return Stopwatch()
    stopwatch = DeviceStopwatch(streams)
    start, end = stopwatch.stamp(), stopwatch.stamp()
    streams.synchronize()  # An error of the program's own kernels must not pass for a lack of timing.
    try:
        stopwatch.seconds(start, end)
    except RuntimeError:
        return None
    return stopwatch
