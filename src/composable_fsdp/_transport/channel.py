"""The side channel on which ranks agree. It runs on the host, so it never waits for a device."""

import json
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._torch.tensors import Unobserved
from .watch import Watch

_INLINE = 248
"""Values up to this size are exchanged in one message."""


class Channel:
    """The channel of ranks that can't disagree, or can't be asked: each hears its own words from all."""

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


class GlooChannel(Channel):
    def __init__(self, backend: Any, watch: Watch) -> None:
        super().__init__(backend.size())
        self._backend, self._watch = backend, watch

    def bitwise_or(self, data: bytes) -> bytes:
        buffer = bytearray(data)
        self.messages += 1
        with Unobserved():
            (self.shortcut or self._spread)(torch.frombuffer(buffer, dtype=torch.uint8))
        return bytes(buffer)

    def _spread(self, bits: Tensor) -> None:
        """Each round doubles the ranks that one has heard from. To hear one twice does an OR no harm."""
        backend, rank, heard = self._backend, self._backend.rank(), torch.empty_like(bits)
        with self._watch:
            for distance in (1 << exponent for exponent in range((self.size - 1).bit_length())):
                received = backend.recv([heard], (rank - distance) % self.size, 0)
                backend.send([bits], (rank + distance) % self.size, 0).wait()
                received.wait()
                bits |= heard

    def exchange(self, value: Any) -> list[Any]:
        text = json.dumps(value, separators=(",", ":")).encode()
        heads = self._all_gather(len(text).to_bytes(8, "little") + text[:_INLINE], 8 + _INLINE)
        lengths = [int.from_bytes(head[:8], "little") for head in heads]
        texts = self._all_gather(text, max(lengths)) if max(lengths) > _INLINE else [h[8:] for h in heads]
        return [json.loads(text[:length]) for text, length in zip(texts, lengths, strict=True)]

    def _all_gather(self, data: bytes, width: int) -> list[bytearray]:
        received = bytearray(self.size * width)
        self.messages += 1
        with Unobserved():
            mine = torch.frombuffer(bytearray(data.ljust(width)), dtype=torch.uint8)
            rows = torch.frombuffer(received, dtype=torch.uint8).split(width)
            self._watch.wait(self._backend.allgather([list(rows)], [mine]))
        return [received[rank * width : (rank + 1) * width] for rank in range(self.size)]
