"""Counts the bytes that a rank sends.

A back end does not say what it puts on the wire. So each primitive counts as what a rank sends in a ring,
which is also the least that it can send without help from the switch.
"""

import functools
from collections.abc import Callable
from typing import Any

from .base import Transport

_SENT: dict[str, Callable[..., int]] = {
    "_all_gather": lambda t, out, local_shard: local_shard.nbytes * (t.size - 1),
    "_all_gather_many": lambda t, outs, local_shards: sum(s.nbytes for s in local_shards) * (t.size - 1),
    "_reduce_scatter": lambda t, out, source, scale: out.numel() * source.itemsize * (t.size - 1),
    "_reduce_scatter_many": lambda t, outs, sources, scale: (
        sum(out.numel() for out in outs) * sources[0].itemsize * (t.size - 1)
    ),
    "all_reduce": lambda t, tensor, scale=1.0: 2 * tensor.nbytes * (t.size - 1) // t.size,
    "all_to_all": lambda t, out, source, out_sizes, source_sizes: (
        (sum(source_sizes) - source_sizes[t.rank]) * source.itemsize
    ),
    # The last rank of the ring passes nothing on.
    "broadcast": lambda t, tensor, source=0: 0 if (t.rank + 1) % t.size == source else tensor.nbytes,
}


class Traffic:
    """Shadows the primitives of the transports that it watches, so that no other transport pays for it.

    Where one primitive calls others, of the same transport or of another, only the innermost count.
    """

    def __init__(self) -> None:
        self.sent = 0
        self._calls = 0
        self._watched: list[Transport] = []

    def watch(self, transport: Transport) -> None:
        if transport not in self._watched:
            self._watched.append(transport)
            for name in _SENT:
                setattr(transport, name, functools.partial(self._count, transport, name))

    def stop(self) -> None:
        while self._watched:
            transport = self._watched.pop()
            for name in _SENT:
                delattr(transport, name)

    def _count(self, transport: Transport, name: str, *args: Any, **kwargs: Any) -> Any:
        calls = self._calls = self._calls + 1
        result = getattr(type(transport), name)(transport, *args, **kwargs)
        if self._calls == calls:
            self.sent += _SENT[name](transport, *args, **kwargs)
        return result
