"""How much the calls of `fully_shard` have asked to keep on the device."""

from dataclasses import dataclass


@dataclass(frozen=True)
class CacheSize:
    """The `weight_cache` and the `memory` that a call of `fully_shard` asked for."""

    bytes: int = 0
    auto: bool = False
    memory: float = 0
    """Infinite for `"auto"`. Any `memory` takes the place of the other two."""
    keeps_shares: bool = False
    """For `reshard_after_forward=n`: shares stay from forward to backward, whatever they cost."""
    is_lean: bool = False
    """Whether messages are to be small, since the job is so short of memory that it offloads."""

    def __bool__(self) -> bool:
        return bool(self.bytes or self.auto or self.memory or self.keeps_shares)

    def __or__(self, other: "CacheSize") -> "CacheSize":
        memory = min(filter(None, (self.memory, other.memory)), default=0)
        keeps_shares = self.keeps_shares or other.keeps_shares
        size, auto = max(self.bytes, other.bytes), self.auto or other.auto
        return CacheSize(size, auto, memory, keeps_shares, self.is_lean or other.is_lean)
