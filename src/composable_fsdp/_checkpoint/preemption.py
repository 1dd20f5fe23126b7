"""The signals with which a scheduler says that a machine is about to be taken back."""

import os
import signal
import threading
import warnings
from types import FrameType
from typing import Any, cast

from .._torch import workers


class StopSignals:
    """Owns this process's handlers from `catch` to `release`. They only set a flag.

    Meanwhile the workers of the process's data loaders ignore the signals.
    """

    def __init__(self) -> None:
        self.were_caught = self.arrived = False
        self._earlier: dict[int, Any] = {}
        self._process = os.getpid()

    def catch(self) -> None:
        self.were_caught = True
        if threading.current_thread() is not threading.main_thread():
            warnings.warn("Only the main thread can catch signals, so this rank will see none.", stacklevel=3)
            return
        self._process = os.getpid()
        for number in workers.STOP_SIGNALS:
            self._earlier.setdefault(number, signal.signal(number, self._note))
        workers.shield(self)

    def release(self) -> None:
        workers.unshield(self)
        while self._earlier:
            number, handler = self._earlier.popitem()
            signal.signal(number, signal.SIG_DFL if handler is None else handler)  # None: set from C

    def _note(self, number: int, frame: FrameType | None) -> None:
        self.arrived = True
        if number == signal.SIGTERM and os.getpid() != self._process:  # A forked child must still terminate.
            self.release()
            signal.raise_signal(number)
        elif isinstance(getattr(outer := self._earlier.get(number), "__self__", None), StopSignals):
            cast(Any, outer)(number, frame)  # another manager's
