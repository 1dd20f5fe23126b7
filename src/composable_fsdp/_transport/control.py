"""The control plane, on which ranks agree. It runs on the host, so it never waits for a device."""

import json
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._torch.tensors import Unobserved
from .links import Links
from .watchdog import Watchdog

_INLINE = 248
"""Values up to this size are exchanged in one message."""


class ControlPlane:
    """The control plane of one rank, or of simulated ranks: all seem to have sent what this one has."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.messages = 0
        self.shortcut: Callable[[Tensor], None] | None = None
        """A quicker way to OR in place, which ranks that share memory have."""

    def bitwise_or(self, data: bytes) -> bytes:
        """The OR of all ranks' `data`, which must be equally long."""
        return data

    def exchange(self, value: Any) -> list[Any]:
        """All ranks' `value`, in rank order, as JSON gives it back."""
        return [json.loads(json.dumps(value))] * self.size


class GlooControlPlane(ControlPlane):
    """The control plane of real ranks, over their gloo links."""

    def __init__(self, links: Links, watchdog: Watchdog) -> None:
        super().__init__(links.size)
        self._links, self._watchdog = links, watchdog

    def bitwise_or(self, data: bytes) -> bytes:
        buffer = bytearray(data)
        self.messages += 1
        with Unobserved():
            (self.shortcut or self._spread)(torch.frombuffer(buffer, dtype=torch.uint8))
        return bytes(buffer)

    def _spread(self, bits: Tensor) -> None:
        with self._watchdog:
            self._links.bitwise_or(bits)

    def exchange(self, value: Any) -> list[Any]:
        text = json.dumps(value, separators=(",", ":")).encode()
        heads = self._all_gather(len(text).to_bytes(8, "little") + text[:_INLINE], 8 + _INLINE)
        lengths = [int.from_bytes(head[:8], "little") for head in heads]
        texts = self._all_gather(text, max(lengths)) if max(lengths) > _INLINE else [h[8:] for h in heads]
        return [json.loads(text[:length]) for text, length in zip(texts, lengths, strict=True)]

    def _all_gather(self, data: bytes, width: int) -> list[bytearray]:
        received = bytearray(self.size * width)
        start = self._links.rank * width
        received[start : start + len(data)] = data
        self.messages += 1
        with Unobserved(), self._watchdog:
            self._links.all_gather(torch.frombuffer(received, dtype=torch.uint8).view(self.size, width))
        return [received[rank * width : (rank + 1) * width] for rank in range(self.size)]
