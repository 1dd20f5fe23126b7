"""Routes, by whose numbers ops name buckets and units."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Protocol

import torch
from torch import Tensor

from ..._transport.levels import TwoLevelTransport
from ..._transport.storage import BucketSpec, Shards, Unsharded
from ..._transport.topology import Topology
from ..buckets.bucket import Bucket
from ..memory.options import Known
from ..memory.size import CacheSize


class Encoder(Protocol):
    """For a bucket with one parameter that travels in another form than it is stored in."""

    def encode(self, shards: Shards, device: torch.device) -> Shards:
        """What this rank sends in place of `shards`."""

    def as_unsharded(self, gathered: Unsharded, spec: BucketSpec) -> Unsharded:
        """All ranks' encoded shards, as the unsharded bucket of `spec`."""


@dataclass(eq=False)
class Route:
    """What a rank needs to take part in a bucket's messages, even after it has dropped the bucket."""

    name: str
    number: int
    bucket: weakref.ref[Bucket]
    spec: BucketSpec
    topologies: Sequence[Topology]
    mean: bool
    unit: int = -1
    """The number of the handle that owns the bucket."""
    cache: CacheSize = field(default_factory=CacheSize)
    """The `weight_cache` or `memory` that the unit or one above it was given."""
    completions: dict[int, Callable[[Tensor], Tensor]] = field(default_factory=dict)
    """For each parameter of which the bucket has only a tensor-parallel shard: gathers the full tensor."""
    encoder: Encoder | None = None
    levels: TwoLevelTransport | None = None
    """For a bucket that can be kept, and its gradients held, as a share."""
    keeps_share: bool = False
    """FSDP2's `reshard_after_forward=n`."""
    can_hold_back: bool = False

    def spec_for(self, *, narrow: bool) -> BucketSpec:
        return self.spec.narrow if narrow else self.spec

    def known(self, *, narrow: bool = False) -> Known:
        spec, sharers = self.spec_for(narrow=narrow), 1
        if self.levels and not self.encoder:
            sharers = self.levels.within.size
        transport = self.topologies[0].shards
        return Known(spec, transport.device, sharers, self.can_hold_back, transport.tuning.message_bytes)

    @cached_property
    def reduced_bytes(self) -> int:
        """Of the bucket's full gradients."""
        return self.spec.layout.full_numel * self.spec.reduce_dtype.itemsize

    def stored_shards(self) -> Shards | None:
        """None if this rank has dropped the bucket's parameters, or moved them away."""
        return bucket.shards if (bucket := self.bucket()) and not bucket.is_vacant else None


@dataclass(eq=False)
class UnitRoute:
    """The buckets that one handle gathers."""

    name: str
    routes: list[Route]
    prefetch: int | None
