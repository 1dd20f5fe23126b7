"""How a sharded tensor that is neither a weight nor a gradient was computed.

Its local shards make one full tensor only if all ranks have computed them alike. A rank may do as it likes
with a temporary, though. So the ranks compare histories only when they gather the tensor, save it, or write
it into a weight or a gradient. An optimizer's state is compared at each step.
"""

import zlib
from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import Tensor

from .._torch.tensors import Operator, name_of

HISTORY = "_fsdp_history"
"""The attribute that holds the history. It is on the local shard, which all aliases share."""


class History(NamedTuple):
    digest: int = 0
    """A hash of the operations, their scalars, and the steps at which they read weights and gradients."""
    tally: Tensor | None = None
    """The checksum of the numbers that came as tensors, which stays on their device."""


NO_HISTORY = History()


def digest_of(arguments: Iterable[Any]) -> int:
    """Of the numbers and the operators among them. Python's `hash` takes -1 for -2, and NaN by address."""
    found: list[object] = []
    for value in arguments:
        if type(value) in _NUMBERS:
            found.append(float(value))
        elif type(value) is list and value and type(value[0]) in _NUMBERS:
            found += map(float, value)
        elif isinstance(value, Operator):
            found.append(name_of(value))
    return zlib.crc32(repr(found).encode())


_NUMBERS = float, int
