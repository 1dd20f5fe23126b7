"""What the ranks compare at a later meeting, because to do so at once would make the host wait."""

import hashlib
import time
import warnings
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..._errors import name_ranks
from ..._torch.tensors import checksum
from ..._transport.network import Network
from ..._transport.streams import streams_of

REPORT_BYTES = 9
"""Flags, a digest of the checksums, and its complement."""
_UNDER_WAY, _OBJECTS = 1, 2
_NOTHING = bytes(REPORT_BYTES)
_REMEDY = (
    "Make it equal on all, for instance with all_reduce. To have a rank's own gradient averaged, "
    "assign it to .grad."
)


class _Write(NamedTuple):
    name: str
    may_be_noise: bool


class _Batch:
    """Checksums on their way to the host."""

    def __init__(self, entries: list[tuple[_Write, Tensor | None]]) -> None:
        self.writes = [write for write, _ in entries]
        by_device: defaultdict[torch.device, dict[int, Tensor]] = defaultdict(dict)
        for index, (_, value) in enumerate(entries):
            if value is not None:
                by_device[value.device][index] = value
        self._copies: list[tuple[list[int], Tensor]] = []
        self._arrivals: list[Callable[[], bool]] = []
        for device, values in by_device.items():
            streams, stacked = streams_of(device), torch.stack(list(values.values()))
            self._copies.append(
                (list(values), streams.download(stacked, torch.int64, pin=streams.asynchronous))
            )
            self._arrivals.append(streams.progress())

    def has_arrived(self) -> bool:
        return all(arrived() for arrived in self._arrivals)

    def values(self) -> list[int | None]:
        found = {
            i: value
            for indices, copy in self._copies
            for i, value in zip(indices, copy.tolist(), strict=True)
        }
        return list(map(found.get, range(len(self.writes))))


class LateChecks:
    """Owns the checksums of tensors that must be equal on all ranks, and this rank's objection, if any.

    A checksum is noted, leaves for the host with the next meeting, and is compared at the first meeting by
    which it has arrived on all ranks. Only one batch is under way at a time.
    """

    def __init__(self, network: Network) -> None:
        self.objection: str | None = None
        """An error that only this rank knows of, and that all raise at the next meeting."""
        self._network = network
        self._noted: list[tuple[_Write, Tensor | None]] = []
        self._batches: list[_Batch] = []
        self._warned_of: set[str] = set()

    def note(self, name: str, tensor: Tensor | None, *, may_be_noise: bool) -> None:
        """`tensor` is being written into `name`. A rank that gives `None` exempts the write on all."""
        value = None if tensor is None else checksum(tensor).to(torch.int64)
        self._noted.append((_Write(name, may_be_noise), value))

    def hurry(self) -> None:
        """Have the next meeting compare all that is noted. It waits for the devices."""
        if self._noted:
            self._batches.append(_Batch(self._noted))
            self._noted = []
        for batch in self._batches:
            while not batch.has_arrived():
                time.sleep(0.001)

    def forget(self) -> None:
        self.objection, self._noted, self._batches = None, [], []

    def report(self) -> bytes:
        if self._noted and not self._batches:
            self._batches, self._noted = [_Batch(self._noted)], []
        if not self._batches and not self.objection:
            return _NOTHING
        if self.objection or not all(batch.has_arrived() for batch in self._batches):
            return bytes([_OBJECTS if self.objection else _UNDER_WAY]) + _NOTHING[1:]
        digest = hashlib.blake2b(repr(self._values()).encode(), digest_size=4).digest()
        return b"\0" + digest + bytes(byte ^ 0xFF for byte in digest)

    def _values(self) -> list[int | None]:
        return [value for batch in self._batches for value in batch.values()]

    def verdict(self, answer: bytes) -> str | None:
        """From the OR of all ranks' reports: what is wrong. Collective if that may be anything."""
        if answer == _NOTHING or answer[0] == _UNDER_WAY:
            return None
        exchange, ranks = self._network.channel.exchange, self._network.ranks
        if answer[0]:
            return next(
                f"On rank {r}: {said}"
                for r, said in zip(ranks, exchange(self.objection), strict=True)
                if said
            )
        writes, values = [write for batch in self._batches for write in batch.writes], self._values()
        self._batches = []
        if not any(bits & complement for bits, complement in zip(answer[1:5], answer[5:], strict=True)):
            return None
        return self._first_difference(writes, exchange(values))

    def _first_difference(self, writes: list[_Write], everyone: list[list[int | None]]) -> str | None:
        ranks, noisy = self._network.ranks, {}
        for write, found in zip(writes, zip(*everyone, strict=False), strict=False):
            odd = [rank for rank, value in zip(ranks, found, strict=True) if value != found[0]]
            if odd and None not in found:
                what = f"changing {write.name}, {name_ranks(odd)} used another tensor than rank {ranks[0]}"
                if not write.may_be_noise:
                    return f"The ranks have not made the same changes to the weights: in {what}. {_REMEDY}"
                noisy[write.name] = what
        if new := [what for name, what in noisy.items() if name not in self._warned_of]:
            self._warned_of.update(noisy)
            warnings.warn(
                f"In {new[0]}, and each rank has used its own rows of it. That is right for random noise "
                f"or a random mask, and wrong for anything from a rank's batch. {_REMEDY}",
                stacklevel=2,
            )
        return None
