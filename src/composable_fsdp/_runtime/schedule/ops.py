"""The operations that a rank's program can need from the other ranks.

Ops are compared and hashed, and sent to other ranks as JSON, so their fields are plain values. Named tuples
of different types are equal if their values are, so each type ends in a field that holds its kind.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple


class AllGather(NamedTuple):
    """Gather the buckets of one unit."""

    route: int
    purpose: str
    kind: str = "gather"


FIRST_LEVEL = "a later forward or backward"
"""The purpose of a message that only starts the first of a gather's two levels. No program asks for it."""


class Read(NamedTuple):
    """Gather one parameter of a bucket, which the program uses outside its unit."""

    route: int
    param: int
    casts: bool = False
    """Whether it is wanted, and so travels, in the dtype that its unit computes in."""
    kind: str = "read"


class Reduce(NamedTuple):
    """Reduce the gradients of one bucket. Its payload is this rank's full gradients."""

    route: int
    stage: int
    """Which of the route's topologies reduces."""
    narrow: bool = False
    """Whether all gradients are still in the dtype that they were computed in, and so travel in it."""
    kind: str = "reduce"


class SmallGather(NamedTuple):
    """Gather a few numbers, such as norms, from each rank. Its payload is this rank's."""

    doing: str
    topology: int
    across_replicas: bool
    numel: int
    dtype: str
    kind: str = "small gather"


class SyncPoint(NamedTuple):
    """Wait for all ranks, which must ask for the same, and close the iteration."""

    doing: str
    followed: bool = False
    """Whether ranks that have reached the end of `join` take part, by doing what the others do."""
    history: int = 0
    """Stands for the sharded tensor or the model that is about to be used. It must be equal on all ranks."""
    kind: str = "sync point"


class Signal(NamedTuple):
    """Says where a rank's program is, and sends no tensor."""

    name: str
    doing: str
    kind: str = "signal"


FORWARD_END = Signal("forward end", "finishing a forward pass")
"""An outermost forward has returned. Here a rank takes part in the gathers of the units that it skipped."""
IDLE = Signal("idle", "finishing a forward pass")
"""Closes the iteration once no rank needs anything, whatever the others wait for."""
JOINED = Signal("joined", "waiting for the ranks that still have batches")

Op = AllGather | Read | Reduce | SmallGather | SyncPoint | Signal
ModelOp = AllGather | Read | Reduce
"""The ops that a rank can take part in although its own program does not need them."""
Transfer = AllGather | Read | Reduce | SmallGather
"""The ops that send tensors."""
Trace = tuple[Op, ...]

_TYPES: dict[str, Callable[..., Op]] = {
    kind._field_defaults["kind"]: kind for kind in (AllGather, Read, Reduce, SmallGather, SyncPoint, Signal)
}


def from_json(values: Sequence[Any]) -> Op:
    return _TYPES[values[-1]](*values)
