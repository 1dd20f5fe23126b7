"""Checks that tensor-parallel ranks which share a batch draw the same random numbers in a forward.

Dropout on a replicated activation would otherwise give their copies of a weight different gradients. The
copies themselves can't be compared: on a GPU they also differ by rounding.
"""

import zlib
from collections.abc import Sequence

import torch

from ..._errors import RankMismatchError
from ..._torch.generators import generator_states
from ..._torch.tensors import Unobserved
from ..._transport.context import CommContext
from ..._transport.streams import DeviceStreams


class PeerDraws:
    """Owns a digest of the generators that this rank's forwards have drawn from since the last comparison."""

    def __init__(self, comm: CommContext, devices: Sequence[DeviceStreams]) -> None:
        self._comm, self._devices = comm, devices
        self._started: tuple[int, list[int]] | None = None
        self.drawn: tuple[int, int] | None = None
        """This rank's batch and the digest, if it has drawn."""

    def _states(self) -> list[int]:
        with Unobserved():
            states = generator_states(streams.device for streams in self._devices)
            return [zlib.crc32(bytes(state.tolist())) for state in states.values()]

    def forward_starts(self, data_ranks: Sequence[int]) -> None:
        """Ranks with the same position among their `data_ranks` share a batch."""
        if len(data_ranks) < self._comm.size and torch.is_grad_enabled() and self._comm.has_values:
            self._started = data_ranks.index(self._comm.global_rank), self._states()

    def forward_ends(self) -> None:
        if self._started:
            (batch, before), self._started = self._started, None
            if used := [old for old, new in zip(before, self._states(), strict=False) if old != new]:
                self.drawn = batch, hash((self.drawn or 0, *used))

    def compare(self) -> None:
        """Collective."""
        mine, self.drawn = self.drawn, None
        first: dict[int, tuple[int, int]] = {}
        for rank, drawn in zip(self._comm.ranks, self._comm.control.exchange(mine), strict=True):
            if drawn is None:
                continue
            batch, digest = drawn
            peer, peers_digest = first.setdefault(batch, (rank, digest))
            if digest != peers_digest:
                raise RankMismatchError(
                    f"Ranks {peer} and {rank} share a batch, and have drawn different random numbers in "
                    "forward, as dropout does, so they would train different models. Give tensor-parallel "
                    "ranks one seed, as with torch.manual_seed(seed + mesh['dp'].get_local_rank())."
                )
