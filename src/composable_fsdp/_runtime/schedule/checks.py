"""What the ranks compare at a later sync point, because to compare it at once would block the host."""

import itertools
import operator
import time
import zlib
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._errors import name_ranks
from ..._torch.tensors import fingerprint
from ..._transport.context import CommContext
from ..._transport.streams import streams_of

FIRST_FORWARDS = 2
PERIOD = 61
"""See Note [Audits]. A prime, so that audits don't keep to one place in a step of several forwards."""
_HAS_ERROR, _ALL_UNDER_WAY, _SEALED_UNDER_WAY = 1, 2, 4
_NO_DIGEST = bytes(8)
_REMEDY = (
    "A plain tensor that goes into a sharded one must be equal on all ranks. If it is a rank's own gradient, "
    "assign it to .grad, which averages it. If it is random, seed the ranks alike, or draw it with "
    "randn_like(param). Make anything else equal with all_reduce, or keep it in a plain tensor."
)


Mark = tuple[int, dict[tuple[int, bool], int]]
"""A `WriteLog` at one moment: its digest and its versions."""


class WriteLog:
    """Owns the digest of this rank's changes to weights and gradients, which must be equal on all ranks.

    The digest is a sum, so ranks may change different tensors in different orders, as they do when they loop
    over a set. Order counts where it changes a value, since each term has the versions that it depends on.
    """

    def __init__(self) -> None:
        self.digest, self.last = 0, "nothing"
        self.steps = 0
        self.clock = 0
        """Counts optimizer steps, and is equal on all ranks also after they have taken different numbers."""
        self.started_at = 0
        """The clock when the ranks last started over."""
        self.forget_versions()

    def start_over(self, mismatches: int) -> None:
        self.digest, self.last = 0, "nothing"
        self.clock = self.started_at = mismatches << 40

    def forget_versions(self) -> None:
        """All ranks must do so at the same sync point."""
        self._versions: dict[tuple[int, bool], int] = {}
        self._of_all_gradients = 0

    def version_of(self, key: int, *, of_gradient: bool) -> int:
        """Stands for the values that a weight or its gradient has now. See `ShardSpec.key`."""
        subject = key, of_gradient
        of_all = self._of_all_gradients if of_gradient else 0
        return hash((subject, self.clock, self._versions.get(subject, 0), of_all))

    def count(self, what: str, digest: int) -> None:
        self.digest = (self.digest + digest) % 2**61
        self.last = f"{self.clock - self.started_at} optimizer steps, last {what}"

    def count_write(self, what: str, key: int, digest: int, *, to_gradient: bool) -> None:
        version = hash((self.version_of(key, of_gradient=to_gradient), digest))
        self._versions[key, to_gradient] = version
        self.count(what, version)

    def renew_gradients(self, digest: int) -> None:
        """Give all gradients a new version, for a backward or a scaling. That spares a loop over them."""
        self._of_all_gradients = (self._of_all_gradients + digest) % 2**61

    def count_reduction(self, key: int) -> None:
        """Partial results belong together only if they are of one parameter, after the same changes."""
        self.digest = hash((self.digest, key)) % 2**61

    def mark(self) -> Mark:
        return self.digest, dict(self._versions)

    def rewind(self, mark: Mark) -> None:
        """Take back all writes that were counted since `mark`."""
        self.digest, self._versions = mark[0], dict(mark[1])


_Entry = tuple[int, str, Tensor]
"""A `_Value` that is still on the device."""


class _Value(NamedTuple):
    key: int
    """That of the parameter which it concerns, if any. Only the values of one key must come in one order."""
    name: str
    fingerprint: int


class _Batch:
    """Fingerprints on their way to the host."""

    def __init__(self, entries: list[_Entry]) -> None:
        self._entries = [(key, name) for key, name, _ in entries]
        by_device: defaultdict[torch.device, dict[int, Tensor]] = defaultdict(dict)
        for index, (*_, value) in enumerate(entries):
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

    def values(self) -> list[_Value]:
        found = {
            i: value
            for indices, copy in self._copies
            for i, value in zip(indices, copy.tolist(), strict=True)
        }
        return [_Value(key, name, found[index]) for index, (key, name) in enumerate(self._entries)]


def _values(batches: list[_Batch]) -> list[_Value]:
    return sorted([value for batch in batches for value in batch.values()], key=operator.attrgetter("key"))


def _digest(batches: list[_Batch]) -> bytes | None:
    """Four bytes and their complement, whose OR over ranks shows a difference. None if any is under way."""
    if not all(map(_Batch.has_arrived, batches)):
        return None
    digest = zlib.crc32(repr([value.fingerprint for value in _values(batches)]).encode())
    return (digest | (digest ^ 0xFFFFFFFF) << 32).to_bytes(8, "little")


class LateChecks:
    """Owns the fingerprints of tensors that must be equal on all ranks, and this rank's deferred error.

    Fingerprints are compared only at a sync point that all ranks have asked for, since only then have all
    made the same writes. They leave for the host when a forward ends, or at such a point. If they have not
    arrived on all ranks, they are sealed, and compared at a later one.
    """

    def __init__(self, comm: CommContext) -> None:
        self.deferred_error: str | None = None
        """An error that only this rank knows of, and that all raise at the next sync point."""
        self._comm = comm
        self._noted: list[_Entry] = []
        self._batches: list[_Batch] = []
        self._sealed = 0
        """How many of the batches are sealed."""
        self._forbidden: list[_Batch] = []

    def forbid(self, flag: Tensor, problem: str) -> None:
        """If this rank's `flag` is set, have all ranks raise `problem` once the flag has reached the host."""
        self._forbidden.append(_Batch([(0, problem, flag.long())]))

    def note(self, name: str, tensor: Tensor, key: int = 0) -> None:
        """`tensor` is being written into `name`."""
        self._noted.append((key, name, fingerprint(tensor)))

    def read_traced(self) -> None:
        """Note what a lazy device has only traced. That may run collectives, so the ranks must sync first."""

    def download(self) -> None:
        """Start to copy what is noted to the host, which frees it on the device."""
        if self._noted:
            self._batches.append(_Batch(self._noted))
            self._noted = []

    def hurry(self) -> None:
        """Have the next sync point compare all that is noted. This call waits for the devices."""
        self.download()
        for batch in (*self._batches, *self._forbidden):
            while not batch.has_arrived():
                time.sleep(0.001)

    def forget(self) -> None:
        self.deferred_error, self._noted, self._batches = None, [], []
        self._sealed, self._forbidden = 0, []

    def report(self, *, may_compare: bool) -> bytes:
        """A byte of flags, and two digests: of all fingerprints, and of the sealed ones."""
        while self._forbidden and self._forbidden[0].has_arrived():
            _, problem, is_set = self._forbidden.pop(0).values()[0]
            if is_set:
                self.deferred_error = self.deferred_error or problem
        if self.deferred_error or not may_compare:
            return bytes([_HAS_ERROR if self.deferred_error else 0]) + 2 * _NO_DIGEST
        self.download()
        of_all = _digest(self._batches)
        of_sealed = _digest(self._batches[: self._sealed])
        flags = _ALL_UNDER_WAY if of_all is None else 0
        if of_sealed is None:
            flags |= _SEALED_UNDER_WAY
        return bytes([flags]) + (of_all or _NO_DIGEST) + (of_sealed or _NO_DIGEST)

    def verdict(self, answer: bytes, *, compare: bool) -> str | None:
        """The error, if any, that the OR of all ranks' reports shows. Collective if it shows one."""
        exchange, flags = self._comm.control.exchange, answer[0]
        if flags & _HAS_ERROR:
            said = zip(self._comm.ranks, exchange(self.deferred_error), strict=True)
            return next(f"On rank {rank}: {error}" for rank, error in said if error)
        if not compare or flags & _SEALED_UNDER_WAY:
            return None
        count, heard = (
            (self._sealed, answer[9:]) if flags & _ALL_UNDER_WAY else (len(self._batches), answer[1:9])
        )
        compared, self._batches = self._batches[:count], self._batches[count:]
        self._sealed = len(self._batches)
        if not int.from_bytes(heard[:4], "little") & int.from_bytes(heard[4:], "little"):
            return None
        return self._first_difference(exchange([[each.name, each.fingerprint] for each in _values(compared)]))

    def _first_difference(self, everyone: list[Any]) -> str:
        ranks = self._comm.ranks
        for writes in itertools.zip_longest(*everyone):
            values = [write and write[1] for write in writes]
            if odd := [rank for rank, value in zip(ranks, values, strict=True) if value != values[0]]:
                name = next(write[0] for write in writes if write)
                break
        return (
            f"The ranks have not made the same changes to the weights: in changing {name}, "
            f"{name_ranks(odd)} used another tensor than rank {ranks[0]}. {_REMEDY}"
        )
