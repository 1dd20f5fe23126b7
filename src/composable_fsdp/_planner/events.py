"""What a model does with its units and weights in one step. No strategy or number of ranks changes it."""

import enum
from collections.abc import Iterator
from dataclasses import dataclass

from torch import nn

from .._runtime.units.lookup import unit_around
from .._runtime.units.unit import Unit
from .activations import Activations, Logits
from .skeleton import Skeleton


class Kind(enum.Enum):
    OPEN = enum.auto()
    """A unit's forward starts, for the first time or as a recomputation."""
    CLOSE = enum.auto()
    LOAN = enum.auto()
    """A forward looks at the weights of a large layer below it, and has them until it ends."""
    MEASURED = enum.auto()
    """A recomputed module tells the budget how many bytes it would otherwise keep."""
    OFFLOADED = enum.auto()
    """It tells the budget that so many bytes of its inputs have left for the host."""
    BACKWARD = enum.auto()
    REACHED = enum.auto()
    """Backward has come to a call's output."""
    NEED = enum.auto()
    """Backward uses a weight that a forward saved."""
    DROP = enum.auto()
    """Nothing refers to one weight of one call any more."""
    READ = enum.auto()
    """A parameter is used outside its unit's forward."""
    GRADIENT = enum.auto()
    """The full gradient of one weight is ready."""
    END = enum.auto()


@dataclass(frozen=True, eq=False)
class Call:
    """One forward of one unit."""

    module: int
    """The number, in the skeleton, of the module whose call opened the unit."""
    recomputing: bool = False
    with_gradients: bool = True


@dataclass(frozen=True, eq=False)
class Event:
    kind: Kind
    call: Call | None = None
    param: int = 0
    """The number of a parameter of the skeleton."""
    strides: tuple[int, ...] | None = None
    """The strides of a gradient. One that is not contiguous is copied before it is sent."""
    task: int = 0
    """Which run of autograd's engine this is in. Reentrant checkpointing starts runs of its own."""
    peak: int = 0
    """The most bytes of activations since the event before."""
    level: int = 0
    """The bytes of activations now."""
    measured: tuple[str, float] = "", 0
    """The budget's name for a recomputed module, and those bytes."""
    casts: bool = False
    """Whether a read takes the parameter in the dtype that its unit computes in."""


@dataclass(frozen=True)
class Recording:
    events: list[Event]
    notes: list[str]
    activations: tuple[Activations, ...] = ()
    logits: Logits | None = None
    logits_bytes: int = 0
    """What the logits, their copies and their gradients take of `activations`."""
    offloaded_bytes: int = 0
    """The most that recomputed modules' inputs take on the host."""


def assumed_recording(skeleton: Skeleton) -> Recording:
    """With no inputs to run: each unit is called once, in the order of definition."""
    calls = {unit: Call(skeleton.number_of(unit.module())) for unit in skeleton.root.tree()}
    # A lookup is the one common layer whose backward does without its weight.
    saving = {
        unit_around(module)
        for module in skeleton.model.modules()
        if list(module.parameters(recurse=False)) and not isinstance(module, nn.Embedding)
    }

    def forward(unit: Unit) -> Iterator[Event]:
        yield Event(Kind.OPEN, calls[unit])
        for child in unit.children:
            yield from forward(child)
        yield Event(Kind.CLOSE, calls[unit])

    def backward(unit: Unit) -> Iterator[Event]:
        call, params = calls[unit], [param for weights in unit.weights for param in weights.params]
        yield Event(Kind.REACHED, call)
        if unit in saving:
            yield Event(Kind.NEED, call, skeleton.number_of(params[0]))
        for child in reversed(unit.children):
            yield from backward(child)
        for param in sorted(params, key=skeleton.number_of, reverse=True):
            yield Event(Kind.DROP, call, skeleton.number_of(param))
            if param.requires_grad:
                yield Event(Kind.GRADIENT, call, skeleton.number_of(param))

    note = "With no example inputs, activations are not counted, and each unit is taken to run once."
    root = skeleton.root
    return Recording([*forward(root), Event(Kind.BACKWARD), *backward(root), Event(Kind.END)], [note])
