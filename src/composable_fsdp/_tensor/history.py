"""How a sharded tensor that is neither a weight nor a gradient was computed.

Its local shards make one full tensor only if all ranks have computed them alike. A rank may do as it likes
with a temporary, though. So the ranks compare histories only when they gather, reduce or save the tensor, or
write it into a weight or a gradient. An optimizer's state is compared at each step.
"""

import zlib
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._torch.tensors import Operator, name_of

HISTORY = "_fsdp_history"
"""The attribute that holds the history. It is on the local shard, which all aliases share."""


class History(NamedTuple):
    digest: int = 0
    """A hash of the operations, their arguments, and the weights and gradients that they have read."""
    tally: Tensor | None = None
    """The checksum of the numbers that came as tensors, which stays on their device."""
    is_shared: bool = False
    """Whether it is that of many parameters' optimizer state, and so names no parameter and no step."""


NO_HISTORY = History()


def digest_of(arguments: Iterable[Any]) -> int:
    """Of all but the tensors among them. Python's `hash` takes -1 for -2, and strings differ by process."""
    return zlib.crc32(repr(list(map(_as_compared, arguments))).encode())


def _as_compared(value: Any) -> object:
    if type(value) in (bool, int, float):
        return float(value)
    if type(value) in (complex, str, torch.dtype):
        return value
    if type(value) in (list, tuple):
        return list(map(_as_compared, value))
    return name_of(value) if isinstance(value, Operator) else None  # A device is each rank's own.
