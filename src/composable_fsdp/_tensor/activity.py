"""Whether the program is training, in an optimizer's step, or materializing a model. Some rules differ."""

import contextlib
import enum
import weakref
from collections.abc import Iterator
from types import FrameType

from .._torch.frames import RunningCall


class Activity(enum.Enum):
    TRAINING = enum.auto()
    """Anything but the other two: forward, backward, and the program's own code between them."""
    STEPPING = enum.auto()
    """An optimizer's `step` is running."""
    MATERIALIZING = enum.auto()
    """A model from the meta device is being materialized, from random numbers that all ranks share."""


_TRAINING, _STEPPING, _MATERIALIZING = Activity


class RuntimeState:
    """What the program is doing to the stored weights. It changes only through these methods.

        TRAINING --start_step---> STEPPING      --finish_step, or the step raises--> TRAINING
        STEPPING --closure------> TRAINING      --the block ends or raises---------> STEPPING
        any      --materialize--> MATERIALIZING --the block ends or raises---------> as before

    torch calls no hook when a step raises. So STEPPING lasts only while that call is on the stack.
    """

    def __init__(self) -> None:
        self._activity = _TRAINING
        self._step: RunningCall | None = None
        self._ran_model = False
        self.in_hooks = False
        """Whether the step is running the program's hooks, before or after the optimizer's own code."""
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
    def in_optimizer(self) -> bool:
        """Whether it is `updating`, and in the optimizer's own code, not in one of the program's hooks."""
        return not self.in_hooks and self.updating

    @property
    def half_stepped(self) -> object | None:
        """The parameter that was last written to, if that was by a step which then raised."""
        return self._written() if self._written and self._step and not self.stepping else None

    @property
    def materializing(self) -> bool:
        return self._activity is _MATERIALIZING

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

    def note_write(self, param: object) -> None:
        self._written = weakref.ref(param) if self.stepping else None

    @contextlib.contextmanager
    def materialize(self) -> Iterator[None]:
        before, self._activity = self._activity, _MATERIALIZING
        try:
            yield
        finally:
            self._activity = before
