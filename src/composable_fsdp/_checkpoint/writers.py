"""Keeps a save from replacing what other ranks of the same job have written.

Groups of ranks that save apart, such as the members of an ensemble, exchange no messages. So the first rank
of each save enters its identity and its ranks in the job's store, before it makes any file. Whoever finds a
file of that save can then ask who wrote it. A restarted job has no such entries, and may replace anything.
"""

import json
import os
from collections.abc import Iterable, Sequence

import torch.distributed as dist

from .._errors import CheckpointError, name_ranks
from .._torch.groups import default_store
from .locations import Location


class Writers:
    """The ranks of one save. Only the first of them uses this."""

    def __init__(self, ranks: Sequence[int]) -> None:
        self._ranks = set(ranks)
        self._store: dist.Store | None = None
        self._are_all = True
        if dist.is_initialized() and dist.get_world_size() > 1 and dist.get_backend() != "fake":
            attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")  # torchrun's store outlives a restart
            self._store = dist.PrefixStore(f"composable_fsdp/{attempt}/saves", default_store())
            self._are_all = len(ranks) >= dist.get_world_size()

    def sign(self, identity: str) -> None:
        if self._store is not None:
            # Unlike `set`, this returns only once the store has it.
            self._store.compare_set(identity, "", json.dumps(None if self._are_all else sorted(self._ranks)))

    def others_in(self, identities: Iterable[str]) -> set[int]:
        """The ranks of this job, apart from these, that took part in any of those saves."""
        if self._store is None or self._are_all:
            return set()
        found: set[int] = set()
        for identity in identities:
            if self._store.check([identity]):
                found.update(json.loads(self._store.get(identity)) or range(dist.get_world_size()))
        return found - self._ranks

    @property
    def may_meet_others(self) -> bool:
        return not self._are_all

    def refuse_others(self, path: Location, identities: Iterable[str]) -> None:
        if others := self.others_in(identities):
            raise CheckpointError(
                f"{path} has a save by {name_ranks(others)} of this job, which a save by "
                f"{name_ranks(self._ranks)} alone must not replace. Give each group of ranks a folder of "
                "its own. For one checkpoint of a pipeline, make its stages before you save."
            )
