"""Health flags that the ranks raise in the job's store, which works however their collectives are stuck.

A flag is a count and a bitmap. So the flags have a fixed size, and one small request shows whether any rank
has raised one, whatever the world size. The bitmap is read only to name ranks in a message.
"""

import threading
from collections.abc import Sequence
from typing import Any, Literal

import torch.distributed as dist

Flag = Literal["waiting", "present", "left", "away"]
"""`waiting`: a rank has waited long. `present`: it has lost a connection, or answers one that has. `left`: an
error has ended its step halfway. `away`: it has left, and does not take part in the others' messages."""

_FLAGS: tuple[Flag, ...] = ("waiting", "present", "left", "away")
_BITS = 62


class HealthFlags:
    """One rank's access to the flags. The store may die with a rank, and then no flag shows as raised."""

    def __init__(self, store: dist.Store, rank: int, ranks: Sequence[int]) -> None:
        self.is_gone = False
        self._store, self._ranks = store, ranks
        self._word, self._bit = divmod(ranks.index(rank), _BITS)
        self._raised: set[Flag] = set()
        self._lock = threading.Lock()
        for flag in _FLAGS:
            store.add(flag, 0)  # A store waits for a key that does not exist.

    def _ask(self, method: str, *args: Any) -> Any:
        try:
            return None if self.is_gone else getattr(self._store, method)(*args)
        except RuntimeError:
            self.is_gone = True
            return None

    def show(self, flag: Flag, raised: bool = True, *, note: str | None = None) -> None:
        with self._lock:
            if raised != (flag in self._raised):
                change = 1 if raised else -1
                self._raised ^= {flag}
                if raised and note:
                    self._ask("set", f"{flag}/note", note)
                self._ask("add", f"{flag}/{self._word}", change << self._bit)
                self._ask("add", flag, change)

    def note_of(self, flag: Flag) -> str:
        """That of the rank that last raised the flag. Ask only if one has, with a note."""
        return str((self._ask("get", f"{flag}/note") or b"").decode())

    def counts(self) -> dict[Flag, int]:
        values = self._ask("multi_get", list(_FLAGS)) or [0] * len(_FLAGS)
        return dict(zip(_FLAGS, map(int, values), strict=True))

    def ranks_with(self, flag: Flag) -> set[int]:
        words = [self._ask("add", f"{flag}/{word}", 0) or 0 for word in range(len(self._ranks) // _BITS + 1)]
        return {rank for at, rank in enumerate(self._ranks) if words[at // _BITS] >> at % _BITS & 1}
