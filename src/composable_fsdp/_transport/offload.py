"""Copies between the host and an accelerator, beside the computation. On a CPU they are plain copies."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor


class Copier:
    """One side stream for the copies of `CPUOffload`."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream: torch.Stream | None = None

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        """Queue work on the side stream, behind what the compute stream holds so far."""
        if self._device.type == "cpu":
            yield
            return
        self._stream = self._stream or torch.Stream(self._device)
        self._stream.wait_stream(torch.accelerator.current_stream(self._device))
        with self._stream:
            yield

    def mark(self) -> torch.Event | None:
        """An event whose `wait` puts the compute stream behind the copies queued so far."""
        return self._stream.record_event() if self._stream else None

    def download(self, host: Tensor, source: Tensor) -> None:
        """Start filling `host`, which must not be read before `finish`."""
        with self.aside():
            host.copy_(source, non_blocking=self._stream is not None)
        if self._stream:
            source.record_stream(self._stream)

    def finish(self) -> None:
        """Block until the host may read what was downloaded and write what was uploaded."""
        if self._stream:
            self._stream.synchronize()
