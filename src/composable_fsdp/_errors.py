"""The errors that the library raises."""

from collections.abc import Collection, Iterable


class ShardingError(RuntimeError):
    """Something can't be sharded, or can't be done to a sharded model."""


class RankMismatchError(ShardingError):
    """The ranks are not running the same program, or one of them is gone."""


class PeerOutOfMemoryError(RankMismatchError):
    """Some ranks have left a step because they ran out of memory, and none for another reason."""


class CheckpointError(ShardingError):
    """State can't be saved or loaded."""


class DamagedError(CheckpointError):
    """A checkpoint's own files are missing, truncated or corrupt."""


def listing(names: Collection[str]) -> str:
    return ", ".join(list(names)[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")


def name_ranks(ranks: Iterable[int]) -> str:
    """`rank 3`, or `ranks 0, 1, 2`, cut short for large jobs."""
    numbers = sorted(ranks)
    if len(numbers) == 1:
        return f"rank {numbers[0]}"
    more = f" and {len(numbers) - 8} more" if len(numbers) > 8 else ""
    return f"ranks {', '.join(map(str, numbers[:8]))}{more}"
