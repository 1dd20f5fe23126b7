"""Finds objects that the program has never shown us."""

import gc
from typing import TypeVar

from .._errors import ShardingError

T = TypeVar("T")


class _Probe:
    """The search must find an instance that is as old as the library."""


_PROBE = _Probe()


def live_instances(kind: type[T]) -> list[T]:
    """With those that are garbage already. It is slow, and raises rather than miss any."""
    frozen = gc.get_freeze_count()
    gc.unfreeze()
    everything = gc.get_objects()
    if frozen:
        gc.freeze()
    if not any(found is _PROBE for found in everything):
        raise ShardingError(f"This Python does not list its objects, so no {kind.__name__} can be found.")
    return [found for found in everything if issubclass(type(found), kind)]
