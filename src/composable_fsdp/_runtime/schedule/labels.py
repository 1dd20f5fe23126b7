"""Labels for `torch.profiler`, which cost nothing while it is off."""

import contextlib
from collections.abc import Sequence
from typing import Any, Protocol

import torch

from ..._torch.modules import profiling

_UNLABELLED = contextlib.nullcontext()


class Named(Protocol):
    name: str


def phase(what: str, subjects: Sequence[Named] = ()) -> contextlib.AbstractContextManager[Any]:
    if not profiling():
        return _UNLABELLED
    names = ", ".join(dict.fromkeys(subject.name for subject in subjects))
    return torch.profiler.record_function(f"fsdp::{what} ({names})" if names else f"fsdp::{what}")
