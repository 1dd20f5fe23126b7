"""Keeps a rank in step with the others when a buffer of ours does not fit.

Note [Out of memory]: the error can't be raised where it happens, since the others are about to send the same
message. So the message is owed, and so is each later one of the same op. Then the error goes to the program,
which frees its activations, and the rank sends what it owes as it rejoins the others. Only a message that is
half sent can't be made up for, and ends the job.
"""

from collections import deque
from collections.abc import Callable

import torch

from ..._transport.watchdog import Watchdog


class Shortage:
    """Owns the error until the running op is done, and the messages that this rank owes."""

    def __init__(self, watchdog: Watchdog) -> None:
        self.error: torch.OutOfMemoryError | None = None
        self.owed: deque[Callable[[], object]] = deque()
        """Each sends one message."""
        self.is_fatal = False
        """While the rank rejoins the others. It has freed all that it can by then."""
        self._watchdog = watchdog

    def note(self, error: torch.OutOfMemoryError) -> None:
        """Only this rank's own result is lost."""
        if self.is_fatal:
            raise error
        self.error = self.error or error

    def owe(self, send: Callable[[], object], error: torch.OutOfMemoryError, entries: int) -> None:
        """`entries` were the watchdog's before the message was begun, and show if any of it has been sent."""
        if entries != self._watchdog.entries:
            self.error = None
            raise error
        self.note(error)
        self.owed.append(send)

    def take_error(self) -> torch.OutOfMemoryError | None:
        error, self.error = self.error, None
        return error

    def send_what_is_owed(self) -> None:
        owed, self.owed = self.owed, deque()
        while owed:
            owed.popleft()()
