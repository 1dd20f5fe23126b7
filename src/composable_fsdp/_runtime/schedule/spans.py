"""Named stretches of a step, for `torch.profiler` and for the tracers in `Executor.tracers`.

    forward           a unit's forward, with its gather, or its recomputation
    gather, reduce    the launch of a message. On a CPU it may block, and a reduce may hold waits for others
    wait for gather   the current stream waits for the message that `Span.message` names
    wait for reduce   likewise
    read              a gather of one parameter, with its wait
    small gather      a gather of a few numbers, with its wait
    sync point        the hosts exchange their requests
    finish backward   from the end of autograd's work until `.grad` is set

Spans nest. They are opened on the thread that runs the forward or the backward, one thread at a time.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

import torch

from ..._torch.modules import profiling


class Named(Protocol):
    name: str


class Span(NamedTuple):
    what: str
    names: str
    """The units that it concerns."""
    message: int
    """The number of the message or sync point, or 0. All ranks count them in the same order."""


class Tracer(Protocol):
    def span(self, span: Span) -> contextlib.AbstractContextManager[object]:
        """The runtime does the span's work in this context. It must not talk to other ranks."""


@contextlib.contextmanager
def traced(
    tracers: Sequence[Tracer], what: str, subjects: Sequence[Named] = (), message: int = 0
) -> Iterator[None]:
    """It is slow, so call it only if `tracers or profiling()`, as `Executor.in_span` does."""
    names = ", ".join(dict.fromkeys(subject.name for subject in subjects))
    with contextlib.ExitStack() as stack:
        if profiling():
            label = f"fsdp::{what} ({names})" if names else f"fsdp::{what}"
            stack.enter_context(torch.profiler.record_function(label))
        for tracer in tracers:
            stack.enter_context(tracer.span(Span(what, names, message)))
        yield
