"""Labels for `torch.profiler`."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

import torch

from ..._torch.modules import profiling

T = TypeVar("T")


class Named(Protocol):
    name: str


def phase(what: str, subjects: Sequence[Named]) -> contextlib.AbstractContextManager[Any]:
    names = ", ".join(dict.fromkeys(subject.name for subject in subjects))
    return torch.profiler.record_function(f"fsdp::{what} ({names})" if names else f"fsdp::{what}")


def labelled(what: str, subjects: Sequence[Named], function: Callable[..., T], *args: Any) -> T:
    """Call `function`, under a label if the profiler is on."""
    if not profiling():
        return function(*args)
    with phase(what, subjects):
        return function(*args)
