"""Tells whether the program has drawn random numbers. See Note [Whose value]."""

import zlib
from collections.abc import Sequence

import torch
from torch import Tensor

from ..._torch.autograd import in_backward
from ..._torch.tensors import Unobserved
from ..._transport.streams import DeviceStreams


class Draws:
    """Owns the state that this rank's default generators had when a forward or a backward last ended."""

    def __init__(self, devices: Sequence[DeviceStreams]) -> None:
        self._devices = devices
        self._marked: list[Tensor] = []

    def _states(self) -> list[Tensor]:
        """All of them live on the host."""
        devices = [streams.device for streams in self._devices]
        with Unobserved():
            return [torch.get_rng_state(), *(torch.get_device_module(d).get_rng_state(d) for d in devices)]

    def mark(self) -> None:
        self._marked = self._states()

    def since_the_model_ran(self) -> bool:
        if in_backward():
            return False
        states = self._states()
        with Unobserved():
            return len(states) != len(self._marked) or not all(map(torch.equal, states, self._marked))

    def digest(self) -> int:
        """Equal for ranks that draw the same numbers."""
        return zlib.crc32(b"".join(bytes(state.tolist()) for state in self._states()))
