"""Reads ranges of one file: from a disk as they are asked for, and from a store in few requests."""

import bisect
import itertools
import os
from collections.abc import Iterable
from pathlib import Path

from .._errors import CheckpointError
from .locations import Location
from .remote import RemotePath

Range = tuple[int, int]

_MIB = 1 << 20
AHEAD_BYTES = 32 * _MIB
"""What a rank fetches from a store at once, and so holds, for all the files of one load together."""
_LEAST_AHEAD_BYTES = 4 * _MIB
_REQUEST_BYTES = 8 * _MIB
_GAP_BYTES = _MIB // 4
"""To read over a gap of this size is quicker than another request."""
_LEAST_BYTES = _MIB // 16
"""A header is read with this much in one request."""


class DiskRanges:
    """An open file. It opens again if it is read after `close`."""

    def __init__(self, path: Path) -> None:
        self._path, self._fd = path, -1

    def plan(self, ranges: Iterable[Range], ahead: int) -> None:
        pass

    def fill(self, start: int, out: memoryview, within: Range | None = None) -> None:
        if self._fd < 0:
            self._fd = os.open(self._path, os.O_RDONLY)
        while out:
            count = os.preadv(self._fd, [out[: 8 * _MIB]], start)
            if not count:
                raise CheckpointError(f"{self._path} was truncated while it was read.")
            start, out = start + count, out[count:]

    def close(self) -> None:
        if self._fd >= 0:
            os.close(self._fd)
            self._fd = -1


class StoreRanges:
    """Is told which ranges will be read, in order. A read that it does not hold fetches the next ones too.

    It fetches less ahead if little of the last fetch was used, so that a wrong plan costs little.
    """

    def __init__(self, path: RemotePath, size: int) -> None:
        self._path, self._size = path, size
        self._held: list[tuple[int, bytes]] = []
        """By where they start."""
        self.plan([], _LEAST_AHEAD_BYTES)

    def plan(self, ranges: Iterable[Range], ahead: int) -> None:
        self._plan = [piece for each in ranges for piece in _pieces_of(each)]
        self._reached, self._ahead, self._used = 0, max(ahead, _LEAST_AHEAD_BYTES), ahead

    def fill(self, start: int, out: memoryview, within: Range | None = None) -> None:
        """`within` is the whole read that this is a piece of."""
        while out:
            if not (piece := self._held_from(start)[: len(out)]):
                self._fetch(start, within or (start, min(start + max(len(out), _LEAST_BYTES), self._size)))
                continue
            out[: len(piece)] = piece
            start, out, self._used = start + len(piece), out[len(piece) :], self._used + len(piece)
            del piece

    def _held_from(self, start: int) -> memoryview:
        at = bisect.bisect_right(self._held, start, key=lambda piece: piece[0]) - 1
        return memoryview(self._held[at][1])[start - self._held[at][0] :] if at >= 0 else memoryview(b"")

    def _coming(self, start: int, within: Range) -> Iterable[Range]:
        """A second pass finds its place from the plan's beginning."""
        for at in itertools.chain(range(self._reached, len(self._plan)), range(self._reached)):
            if self._plan[at][0] <= start < self._plan[at][1]:
                self._reached = at
                return itertools.islice(self._plan, at, None)
        return (piece for piece in _pieces_of(within) if piece[1] > start)

    def _fetch(self, start: int, within: Range) -> None:
        if start >= self._size:
            raise CheckpointError(f"{self._path} was truncated while it was read.")
        wanted, room = set[Range](), min(self._ahead, max(4 * self._used, _LEAST_AHEAD_BYTES))
        for piece in self._coming(start, within):
            room -= 0 if piece in wanted else piece[1] - piece[0]
            wanted.add(piece)
            if room <= 0:
                break
        requests = _joined(wanted)
        self._held, self._used = [], 0
        self._held = list(zip((low for low, _ in requests), self._path.read_ranges(requests), strict=True))

    def close(self) -> None:
        self._held = []


def _pieces_of(full: Range) -> Iterable[Range]:
    return itertools.pairwise([*range(*full, _MIB), full[1]])


def _joined(ranges: Iterable[Range]) -> list[Range]:
    joined: list[Range] = []
    for start, stop in sorted(ranges):
        if joined and start - joined[-1][1] <= _GAP_BYTES and stop - joined[-1][0] <= _REQUEST_BYTES:
            start, stop = joined[-1][0], max(stop, joined.pop()[1])
        joined.append((start, stop))
    return joined


def ranges_of(path: Location, size: int) -> DiskRanges | StoreRanges:
    return StoreRanges(path, size) if isinstance(path, RemotePath) else DiskRanges(path)
