"""Finds this rank's optimizers, schedulers and scalers that correspond to the leader's.

`join` is given only the model, and a rank with no batch at all has never used any of them. So they are looked
for on the heap, and paired by what they are and have done, never by the order in which they are found.
"""

import gc
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from .._runtime.optim.optimizers import last_step_of, params_of
from .._runtime.optim.scalers import first_uses
from .._runtime.units.param import managed_of
from .._torch.heap import live_instances
from .._torch.scalers import initial_scale_of
from .recorder import JoinRecorder, cannot_follow, identity_of, positions_without_state

T = TypeVar("T")


def _reachable(kind: type[T]) -> list[T]:
    gc.collect()  # What is left of the garbage differs between the ranks.
    return live_instances(kind)


def schedulers_of(optimizers: Sequence[Optimizer]) -> list[LRScheduler]:
    found = _reachable(LRScheduler) if optimizers else []
    found.sort(key=lambda scheduler: type(scheduler).__name__)
    return [s for optimizer in optimizers for s in found if getattr(s, "optimizer", None) is optimizer]


def describe_scaler(scaler: GradScaler) -> list[Any]:
    factors = scaler.get_growth_factor(), scaler.get_backoff_factor(), scaler.get_growth_interval()
    return [first_uses.get(scaler), [initial_scale_of(scaler), *factors]]


class Counterparts:
    """Owns the optimizers that were found, from the first time that one is needed."""

    def __init__(self, recorder: JoinRecorder) -> None:
        self._recorder, self._rank = recorder, recorder.runtime.comm.global_rank
        self._found: dict[tuple[Any, ...], list[Optimizer]] = {}

    def _like(self, identity: Sequence[Any]) -> list[Optimizer]:
        if (key := tuple(identity)) not in self._found:
            set_up = (o for o in _reachable(Optimizer) if isinstance(vars(o).get("param_groups"), list))
            self._found[key] = [optimizer for optimizer in set_up if tuple(identity_of(optimizer)) == key]
        return self._found[key]

    def last_stepped(self, followed: Iterable[Any]) -> list[Optimizer]:
        """On the leader: its live optimizers that match the identities and last steps in `followed`."""
        found = (o for identity, last in followed for o in self._like(identity) if last_step_of(o) == last)
        return list(dict.fromkeys(found))

    def optimizer(self, identity: list[Any], past: list[Any], settings: list[Any]) -> Optimizer:
        """This rank's optimizer with the same `past`. State that the leader has dropped is dropped too."""
        found, (defaults, last_step, fresh) = self._like(identity), past
        same = [optimizer for optimizer in found if last_step_of(optimizer) == last_step]
        if not last_step:
            same = [optimizer for optimizer in same if self._recorder.past_of(optimizer)[0] == defaults]
            # If none matches, the leader has made a new optimizer. The last one stepped here stands for it.
            same = same or sorted(filter(last_step_of, found), key=last_step_of)[-1:] or found
        if len(same) > 1:
            same = [o for o in same if self._recorder.settings_of(o) == settings][:1] or same
        if len(same) != 1:
            trouble = "can't tell from another like it" if same else "lacks"
            raise cannot_follow(f"a step of a {identity[0]} that rank {self._rank} {trouble}")
        params = params_of(same[0])
        has_state = sum(managed_of(param) is not None for param in params) > len(fresh)
        if not set(positions_without_state(same[0])) <= set(fresh) or (
            has_state and last_step_of(same[0]) != last_step
        ):
            raise cannot_follow(
                f"a step of a {identity[0]} whose state was made or loaded without rank {self._rank}"
            )
        for at in fresh:
            same[0].state.pop(params[at], None)
        return same[0]

    def scaler(self, first_use: list[Any], options: list[Any]) -> GradScaler | None:
        """This rank's counterpart of the leader's scaler, or `None` if it has made none like it."""
        if used := [
            scaler
            for scaler, use in first_uses.items()
            if use == first_use and describe_scaler(scaler)[1] == options
        ]:
            return used[0]
        unused = [
            s for s in _reachable(GradScaler) if s.is_enabled() and describe_scaler(s) == [None, options]
        ]
        if len(unused) > 1:
            raise cannot_follow(
                f"the updates of a GradScaler that rank {self._rank} can't tell from another like it"
            )
        for scaler in unused:
            first_uses[scaler] = first_use
        return next(iter(unused), None)
