"""The streams of one accelerator: work that runs beside the computation, and memory that streams share.

Note [Memory belongs to a stream]: the allocator may hand a freed block at once to the next tensor of the
stream that allocated it. So the library holds each buffer until that stream has waited for the side stream
or the collective that used it. `record_stream` would do too, but frees the block only once the device has
got there, and a host that runs ahead would then hold the buffers of the whole model.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable
from typing import Literal, TypeVar

import torch
from torch import Tensor

from .._errors import ShardingError
from .._torch.groups import current_stream
from .._tree import leaves

T = TypeVar("T")

Wait = Callable[[], None]
"""Call it once. Afterwards the result may be read, and the input may be changed."""

Side = Literal["upload", "download", "gather", "reduce", "relay", "order"]
"""Copies to and from the device, the second level of a gather and of a reduction, the sum across replicas,
and serialised launches."""


_HIGH_PRIORITY = -1
"""For the side streams. Their work is short and the computation will wait for it, so it should go first."""


def on_stream(stream: torch.Stream) -> torch.Stream:
    """A new object for a `with` block: up to torch 2.10, one `Stream` can't be entered twice."""
    return torch.Stream(
        stream_id=stream.stream_id, device_index=stream.device_index, device_type=stream.device_type
    )


def done() -> None:
    """The `Wait` of work that is already finished."""


def all_of(waits: list[Wait]) -> Wait:
    """One wait for all `waits`. Like each of them, it holds their tensors for as long as it is held."""

    def wait() -> None:
        for each in waits:
            each()

    return wait


def holding(wait: Wait, held: object) -> Wait:
    """`wait`, which also keeps `held` alive. See Note [Memory belongs to a stream]."""
    return functools.partial(_call, wait, held)


def _call(wait: Wait, held: object) -> None:
    wait()


class Streams:
    """For a device without streams, such as the CPU: all work is done as it is asked for."""

    asynchronous = False
    """Whether the host only queues work, so that it costs the host nothing to wait on a stream."""

    def aside(self, side: Side, *, waits: bool = True) -> contextlib.AbstractContextManager[object]:
        """Queue work on a side stream: if it `waits`, behind all that the current stream holds so far."""
        return contextlib.nullcontext()

    def mark(self) -> Wait:
        """Returns a wait that puts its caller's stream behind all that the current stream holds now."""
        return done

    def download(self, tensor: Tensor, dtype: torch.dtype, *, pin: bool) -> Tensor:
        """A copy on the host, which must not be read before `finish_copies`."""
        host = torch.empty(tensor.shape, dtype=dtype, device="cpu", pin_memory=pin)
        return host.copy_(tensor, non_blocking=True)

    def progress(self) -> Callable[[], bool]:
        """Returns a non-blocking test of whether all that the current stream holds now is done."""
        return lambda: True

    def synchronize(self) -> None:
        """Block until the current stream is done."""

    def finish_copies(self) -> None:
        """Block until the host may read what was downloaded, and write what was uploaded."""


class DeviceStreams(Streams):
    """Owns the side streams, and knows the one on which the library does its own work, `home`."""

    asynchronous = True

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.home = torch.accelerator.current_stream(device.index)
        self.current: Callable[[], torch.Stream] = functools.partial(current_stream, self.home.device_index)
        self._module = torch.get_device_module(device)
        self._sides: dict[Side, torch.Stream] = {}
        self._copying = False

    def is_capturing(self) -> bool:
        """Whether the current stream records a graph. Not every kind of device can."""
        ask = getattr(self._module, "is_current_stream_capturing", None)
        return bool(ask and ask())

    def _side(self, side: Side) -> torch.Stream:
        if side not in self._sides:
            self._sides[side] = torch.Stream(self.device, priority=_HIGH_PRIORITY)
        return self._sides[side]

    def aside(self, side: Side, *, waits: bool = True) -> contextlib.AbstractContextManager[object]:
        self._copying |= side in ("upload", "download")
        if waits:
            self._side(side).wait_stream(self.current())
        return on_stream(self._side(side))

    def mark(self) -> Wait:
        event = self.current().record_event()
        return lambda: self.current().wait_event(event)

    def progress(self) -> Callable[[], bool]:
        return self.current().record_event().query

    def synchronize(self) -> None:
        self.current().synchronize()

    def finish_copies(self) -> None:
        if self._copying:
            self._copying = False
            self._side("download").wait_stream(self._side("upload"))
            self._side("download").synchronize()

    def call_at_home(self, function: Callable[..., T], *args: object) -> T:
        """For a caller on a stream of its own: run `function` on `home`, in the caller's order."""
        caller = self.current()
        self._record(args, self.home)
        self.home.wait_stream(caller)
        try:
            with on_stream(self.home):
                result = function(*args)
        finally:
            caller.wait_stream(self.home)
        self._record(result, caller)
        return result

    def _record(self, tree: object, stream: torch.Stream) -> None:
        for leaf in leaves(tree):
            if type(leaf) is Tensor and leaf.device == self.device:
                leaf.record_stream(stream)


def at_home(devices: Iterable[DeviceStreams], function: Callable[..., T], *args: object) -> T:
    """Call `function` with each device on its home stream, where the buffers that are in flight belong."""
    for streams in devices:
        if streams.current() != streams.home:
            again: Callable[..., T] = functools.partial(at_home, devices, function)
            return streams.call_at_home(again, *args)
    return function(*args)


def refuse_capture(devices: Iterable[DeviceStreams]) -> None:
    for streams in devices:
        if streams.is_capturing():
            raise ShardingError(
                f"A CUDA graph is being captured on {streams.device}. Its replay would leave out the work "
                "that composable-fsdp does on the host in each step, and so train wrongly. Keep the model's "
                "forward, backward, clipping and optimizer step out of the capture. In torchtitan, set "
                "training.disable_cuda_graphs."
            )


@functools.cache
def streams_of(device: torch.device) -> Streams:
    return Streams() if device.type in ("cpu", "meta", "xla") else DeviceStreams(device)


class Loan:
    """Tensors that the library made on one stream, and the user's code may use on others.

    In plain torch a weight is always there, so that code neither waits for it nor keeps it alive.
    """

    __slots__ = ("_home", "_tensors", "borrowers", "current")

    def __init__(self, streams: DeviceStreams, home: torch.Stream, tensors: Iterable[Tensor]) -> None:
        self.current, self._home, self._tensors = streams.current, home, list(tensors)
        self.borrowers = [home]
        """The streams on which it is safe to use the tensors."""

    def extend(self) -> bool:
        """Make it safe to use the tensors on the current stream. Returns whether that is a new one."""
        stream = self.current()
        if stream in self.borrowers:
            return False
        self.borrowers.append(stream)
        stream.wait_stream(self._home)
        for tensor in self._tensors:
            tensor.record_stream(stream)
        return True
