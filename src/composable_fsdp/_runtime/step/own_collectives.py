"""Notices that a model's forward runs collectives of its own, as ring and all-to-all attention do.

Such a model needs Note [Fixed order]. Its parameters may all be plain, so only torch's counts of each
group's launches can tell. They are read as each unit's forward ends.
"""

import contextlib
import weakref
from typing import Any

import torch.distributed as dist

from ..._torch.groups import collectives_of, count_transfers, programs_backends, transfers


class OwnCollectives:
    """Owns the counts as they were when the outermost forward began."""

    def __init__(self) -> None:
        self.peers = weakref.WeakKeyDictionary[object, set[int]]()
        """For each outermost unit: the ranks of the groups that its last training forward has used."""
        self.had_run = False
        """In the last forward that has ended."""
        self.ran_since_sync = False
        """Later outermost units then lie between collectives in backward, even if they have none."""
        self.without_batch: set[int] = set()
        """In `accumulate`: the ranks that are known to run no forward beside this one."""
        self._watched: list[tuple[dist.ProcessGroup, int]] = []
        self.backends: list[Any] = []
        """Those that are watched. There are none between outermost forwards."""
        self._counts: list[int] = []
        self._transfers: dict[str, int] = {}

    def forward_starts(self, device_type: str) -> None:
        """Only that device's collectives count. Other threads use the host's, as for a checkpoint."""
        count_transfers()
        self._watched, self.backends, self._counts = [], [], []
        for group, backend in programs_backends(device_type):
            with contextlib.suppress(RuntimeError):
                self._counts.append(collectives_of(backend))
                self._watched.append((group, transfers[group.group_name]))
                self.backends.append(backend)
        self._transfers = dict(transfers)

    def have_run(self) -> bool:
        """In the running forward. Any thread may ask."""
        counts = list(map(collectives_of, self.backends))
        return bool(counts) and (counts != self._counts or self._transfers != transfers)

    def running_peers(self) -> set[int]:
        """The ranks of the groups that the running forward has used. Any thread may ask."""
        peers: set[int] = set()
        for (group, sent), backend, count in zip(self._watched, self.backends, self._counts, strict=False):
            if (collectives_of(backend), transfers[group.group_name]) != (count, sent):
                peers.update(dist.get_process_group_ranks(group))
        return peers

    def forward_ends(self, unit: object, *, recorded: bool) -> None:
        """Lets go of the groups, which the program may destroy."""
        peers = self.running_peers()
        self._watched, self.backends, self.had_run = [], [], bool(peers)
        if recorded and (peers or self.peers):
            self.peers[unit] = peers
            self.ran_since_sync |= bool(peers)
