"""What one runtime's program is doing to the stored weights, and whether it is safe to write them."""

import contextlib
import enum
import weakref
from collections.abc import Iterator
from types import FrameType

from ..._torch.frames import RunningCall


class Activity(enum.Enum):
    TRAINING = enum.auto()
    """Anything but the other two: forward, backward, and the program's own code between them."""
    STEPPING = enum.auto()
    """An optimizer's `step` is running."""
    FILLING = enum.auto()
    """A model from the meta device is being filled, from random numbers that all ranks share."""


class Access(enum.Enum):
    WRITABLE = enum.auto()
    """Nothing has been gathered since the last write."""
    READ = enum.auto()
    """Gathered copies may exist, which a write must first drop."""
    ALIASED = enum.auto()
    """Some rank held on to gathered weights when all last met, so a write must wait for all ranks."""


_TRAINING, _STEPPING, _FILLING = Activity
_WRITABLE, _READ, _ALIASED = Access


class RuntimeState:
    """An activity and an access, which change only through these methods.

        TRAINING --start_step--> STEPPING --finish_step, or the step raises--> TRAINING
        STEPPING --closure-----> TRAINING --the block ends or raises---------> STEPPING
        any      --fill--------> FILLING  --the block ends or raises---------> as before

        WRITABLE --note_gather, note_meeting--> READ <--note_meeting--> ALIASED
        any      --allow_writes--> WRITABLE

    torch calls no hook when a step raises. So STEPPING lasts only while that call is on the stack.
    """

    def __init__(self) -> None:
        self._activity, self.access = _TRAINING, _READ
        self._step: RunningCall | None = None
        self._ran_model = False
        self._written: weakref.ref[object] | None = None

    @property
    def activity(self) -> Activity:
        if self._activity is _STEPPING and not (self._step and self._step.is_running()):
            self._activity = _TRAINING
        return self._activity

    @property
    def stepping(self) -> bool:
        return self._activity is _STEPPING and self.activity is _STEPPING

    @property
    def updating(self) -> bool:
        """Whether a step is running that has not run the model, and so has seen no rank's own batch."""
        return self._activity is _STEPPING and not self._ran_model and self.activity is _STEPPING

    @property
    def half_stepped(self) -> object | None:
        """The parameter that was last written to, if that was by a step which then raised."""
        return self._written() if self._written and self._step and not self.stepping else None

    @property
    def filling(self) -> bool:
        return self._activity is _FILLING

    def start_step(self, frame: FrameType) -> bool:
        """Returns False if `frame` runs inside another step, as that of a base class or a wrapper."""
        if self._activity is _STEPPING and self._step and self._step.encloses(frame):
            return False
        self._activity, self._step = _STEPPING, RunningCall(frame)
        self._ran_model, self._written = False, None
        return True

    def finish_step(self, frame: FrameType) -> bool:
        """Returns whether this was the outermost step."""
        if self._step and self._step.encloses(frame):
            return False
        self._activity, self._step = _TRAINING, None
        return True

    @contextlib.contextmanager
    def closure(self) -> Iterator[None]:
        """A step calls the program back, which then does what it would do outside the step."""
        before = self._activity, self._step, self._ran_model, self._written
        self._activity, self._step = _TRAINING, None
        try:
            yield
        finally:
            self._activity, self._step, self._ran_model, self._written = before

    def note_forward(self) -> None:
        self._ran_model = True

    def note_write(self, param: object) -> bool:
        """Returns whether a step is making it."""
        self._written = weakref.ref(param) if self.stepping else None
        return self._written is not None

    @contextlib.contextmanager
    def fill(self) -> Iterator[None]:
        before, self._activity = self._activity, _FILLING
        try:
            yield
        finally:
            self._activity = before

    def note_gather(self) -> None:
        if self.access is _WRITABLE:
            self.access = _READ

    def note_meeting(self, *, aliased: bool, gathered: bool) -> None:
        """An alias matters only if it was gathered after the last write."""
        self.access = _ALIASED if aliased and (gathered or self.access is _ALIASED) else _READ

    def allow_writes(self) -> None:
        self.access = _WRITABLE
