"""Brings edits of whole weights, made in a forward or under `summon_full_params`, back to the shards."""

import weakref
from collections.abc import Iterable

import torch
from torch import Tensor

from .._errors import RankMismatchError
from .._transport.channel import Channel
from .._transport.storage import Whole, part_of
from .._transport.topology import Topology
from .slab import Slab
from .traffic import Traffic


def differs(first: Tensor, second: Tensor) -> Tensor:
    return (first != second) & ~(first.isnan() & second.isnan())


def merge(mine: Tensor, original: Tensor, topology: Topology) -> tuple[Tensor, Tensor, Tensor]:
    """The merged tensor, where any rank changed it, and whether this rank wrote something else there."""
    changed = differs(mine, original)
    wide = torch.complex128 if mine.is_complex() else torch.float64
    editors = topology.sum(changed.to(torch.float32))
    mean = topology.sum(torch.where(changed, mine.to(wide), 0)) / editors.clamp(min=1)
    merged = torch.where(editors > 0, mean.to(mine.dtype), original)
    conflict = changed & ~torch.isclose(mine.to(wide), merged.to(wide), atol=1e-8, equal_nan=True)
    return merged, editors > 0, conflict.any()


class Edits:
    """An edit stays on its rank, which goes on using it, until the segment closes.

    Ranks may then have edited different elements, as `Embedding(max_norm=...)` does, or the same
    elements alike. Anything else has no counterpart in one process, and is an error.
    """

    def __init__(self, channel: Channel, traffic: Traffic) -> None:
        self._channel, self._traffic = channel, traffic
        self._indices: weakref.WeakKeyDictionary[Slab, set[int]] = weakref.WeakKeyDictionary()

    def __bool__(self) -> bool:
        return bool(self._indices)

    def note(self, slab: Slab, whole: Whole | None, indices: Iterable[int]) -> None:
        slab.edited = whole
        self._indices.setdefault(slab, set()).update(indices)

    def merge_all(self) -> None:
        """Collective."""
        mine = [[slab.number, index] for slab, indices in self._indices.items() for index in indices]
        conflicts = []
        for number, index in sorted(
            {tuple(edit) for edits in self._channel.exchange(mine) for edit in edits}
        ):
            slab = self._traffic.routes[number].slabs[0]()
            if slab is not None and _merge_parameter(slab, index):
                conflicts.append(slab.names[index])
        for slab in self._indices:
            if slab.edited:
                slab.edited.forget_edits()
            slab.edited = None
        self._indices.clear()
        # This also keeps ranks that share memory from reading before all have written.
        if name := next((names[0] for names in self._channel.exchange(conflicts) if names), None):
            raise RankMismatchError(
                f"The ranks wrote different values to {name} during forward, so there is no one model any "
                "more. Make the edit the same on all ranks, or keep each rank's own values in a buffer."
            )


def _merge_parameter(slab: Slab, index: int) -> bool:
    """Returns whether the ranks' edits contradict each other."""
    topology, cut, param = slab.topologies[slab.stage], slab.spec.layout.cuts[index], slab.params[index]()
    if cut.ranks == 1 and (not slab.shards.parts or _computes_in_place(slab)):
        # The edit went straight into a replica, and the old values are gone.
        assert param is not None
        stored = slab.shards.parts[index] if slab.shards.parts else param.detach()
        return bool(differs(topology.broadcast(stored.clone()), stored).any())
    part = slab.shards.parts[index]
    original = topology.whole(part, cut).to(topology.device, slab.spec.compute_dtype)
    merged, changed, conflict = merge(
        slab.edited.tensors[index] if slab.edited else original, original, topology
    )
    new, where = (part_of(tensor, cut, topology.shards.rank).to(part.device) for tensor in (merged, changed))
    part.copy_(torch.where(where, new.to(part.dtype), part))
    return bool(conflict)


def _computes_in_place(slab: Slab) -> bool:
    return slab.spec.compute_dtype == slab.spec.dtype and not slab.spec.offload
