"""Takes a block of an accelerator's memory to the host and back, and never makes the host wait.

See Note [Memory belongs to a stream] in `_transport/streams.py`. The copies have streams of their own, so
that they do not queue behind those of weights, and `finish_copies` does not wait for them.
"""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from .._torch.tensors import Unobserved
from .._transport.streams import on_stream

_PIECE_BYTES = 64 << 20
"""torch rounds pinned memory up to a power of two, and reuses it only for that size. Pieces waste little,
and serve batches of any length."""


@functools.cache
def _side_streams(device: torch.device) -> tuple[torch.Stream, torch.Stream]:
    """To the host, and from it."""
    return torch.Stream(device), torch.Stream(device)


class HostCopy:
    """A tensor's whole storage, which must not be written to once its download has started."""

    def __init__(self, tensor: Tensor) -> None:
        self._copying: torch.Event | None = None
        """The end of a copy that `_home` has yet to wait for."""
        self.storage: torch.UntypedStorage | None = tensor.untyped_storage()
        """None while only the host has the bytes."""
        self.size, self._device = self.storage.nbytes(), tensor.device
        self._home = torch.accelerator.current_stream(self._device.index)
        self._pieces: list[Tensor] = []

    def start_download(self) -> None:
        with Unobserved(), on_stream(self._home):
            parts = self._parts()
            self._pieces = [
                torch.empty(len(part), dtype=torch.uint8, device="cpu", pin_memory=True) for part in parts
            ]
            # Another stream may have allocated it, and would reuse it too early.
            parts[0].record_stream(self._home)
            self._start(_side_streams(self._device)[0], self._pieces, parts)

    def leave_device(self) -> None:
        self._finish()
        self.storage = None

    def start_upload(self) -> None:
        with Unobserved(), on_stream(self._home):
            self.storage = torch.empty(self.size, dtype=torch.uint8, device=self._device).untyped_storage()
            self._start(_side_streams(self._device)[1], self._parts(), self._pieces)

    def wait(self) -> torch.UntypedStorage:
        """The storage, for the current stream to read."""
        assert self.storage is not None
        self._finish()
        if (current := torch.accelerator.current_stream(self._device.index)) != self._home:
            current.wait_stream(self._home)
            self._parts()[0].record_stream(current)
        return self.storage

    def _parts(self) -> tuple[Tensor, ...]:
        assert self.storage is not None
        flat = torch.empty(0, dtype=torch.uint8, device=self._device).set_(self.storage)
        return torch.split(flat, _PIECE_BYTES)

    def _start(self, side: torch.Stream, targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
        side.wait_stream(self._home)
        try:
            with on_stream(side):
                for target, source in zip(targets, sources, strict=True):
                    target.copy_(source, non_blocking=True)
        finally:
            self._copying = side.record_event()

    def _finish(self) -> None:
        if self._copying is not None:
            self._home.wait_event(self._copying)
            self._copying = None

    def __del__(self) -> None:
        """A graph may be dropped in the middle of a copy, and the allocator must not hand that memory on."""
        self._finish()
