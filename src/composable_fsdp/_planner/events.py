"""What a step asks of the runtime, in order. It is the same for every strategy and number of ranks."""

import enum
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import nn

from .skeleton import Bone, Skeleton


class Kind(enum.Enum):
    OPEN = enum.auto()
    """A unit's forward starts, for the first time or as a recomputation."""
    CLOSE = enum.auto()
    TURN = enum.auto()
    """Backward starts."""
    NEED = enum.auto()
    """Backward uses a weight that a forward saved."""
    DROP = enum.auto()
    """Nothing refers to one weight of one call any more."""
    READ = enum.auto()
    """A parameter is used outside its unit's forward."""
    GRADIENT = enum.auto()
    """A whole gradient of one parameter is there."""
    DONE = enum.auto()
    """Backward has passed all that one call computed."""
    END = enum.auto()


@dataclass(frozen=True, eq=False)
class Call:
    """One forward of one unit."""

    bone: Bone
    recomputing: bool = False


@dataclass(frozen=True)
class Event:
    kind: Kind
    call: Call | None = None
    param: int = 0
    """The identity of a parameter of the skeleton."""
    strides: tuple[int, ...] | None = None
    """Of a gradient. One that is not contiguous is copied before it is sent."""
    peak: int = 0
    """The most bytes of activations since the event before."""
    level: int = 0
    """The bytes of activations now."""


@dataclass(frozen=True)
class Trace:
    events: list[Event]
    notes: list[str]


def assumed_trace(skeleton: Skeleton) -> Trace:
    """With no inputs to run: each unit is called once, in the order of definition."""
    calls = {bone: Call(bone) for bone in skeleton.bones}

    def forward(bone: Bone) -> Iterator[Event]:
        yield Event(Kind.OPEN, calls[bone])
        for child in bone.children():
            yield from forward(child)
        yield Event(Kind.CLOSE, calls[bone])

    def backward(bone: Bone) -> Iterator[Event]:
        call = calls[bone]
        if _has_saved_weights(bone):
            yield Event(Kind.NEED, call)
        for child in reversed(bone.children()):
            yield from backward(child)
        for param, spot in reversed(bone.params.items()):
            yield Event(Kind.DROP, call, param)
            if spot.tensor.requires_grad:
                yield Event(Kind.GRADIENT, call, param)
        yield Event(Kind.DONE, call)

    root = skeleton.bones[-1]
    note = "With no example inputs, activations are not counted, and each unit is taken to run once."
    return Trace([*forward(root), Event(Kind.TURN), *backward(root), Event(Kind.END)], [note])


def _has_saved_weights(bone: Bone) -> bool:
    """A lookup is the one common layer whose backward does without its weight."""
    holders: list[Any] = [m for _, m in bone.scope.modules if list(m.parameters(recurse=False))]
    return not all(isinstance(module, nn.Embedding) for module in holders)
