"""What one call of `fsdp2.fully_shard` leaves on its modules."""

from collections.abc import Callable
from typing import Any, cast

from torch import Tensor, nn

from .._errors import ShardingError
from .._runtime.buckets.bucket import Bucket, GradientEdit
from .._runtime.units.lookup import unit_of
from .._runtime.units.param import managed_of
from .._runtime.units.state import _FSDPState, state_at
from .._runtime.units.unit import Unit
from .._torch.fsdp import ParamGroup, ShownState


class ArgumentError(ShardingError, ValueError):
    """For what FSDP2 refuses too, so that a program's `except ValueError` still works."""


class CallState(_FSDPState, ShownState):
    """FSDP2 has one group of parameters for each call. Here it is several units if the call had a list of
    modules or several meshes, and whatever is set on one of the modules holds for them all.
    """

    divide_factor: float | None = None
    reduce_hook: Callable[[Tensor], None] | None = None
    zeros_for_unused = False
    reshards_after_backward = True

    def _new_unit(self, module: nn.Module) -> Unit:
        unit = super()._new_unit(module)
        self.edit_gradients()
        return unit

    def __deepcopy__(self, memo: dict[int, Any]) -> "CallState":
        duplicate = cast(CallState, super().__deepcopy__(memo))
        duplicate.divide_factor, duplicate.reduce_hook = self.divide_factor, self.reduce_hook
        duplicate.zeros_for_unused, duplicate.mp_policy = self.zeros_for_unused, self.mp_policy
        return duplicate

    def param_group(self) -> ParamGroup | None:
        if not any(unit.params for unit in self._units):
            return None
        return ParamGroup(self.reshards_after_backward)

    def take_over(self, other: "CallState") -> None:
        self._unit_refs += other._unit_refs

    def edit_gradients(self) -> None:
        """The engine takes a mean. A factor or a hook is applied to each rank's shard of that."""
        for unit in self._units:
            gain = len(unit.settings.data_ranks) / self.divide_factor if self.divide_factor else 1
            edit = GradientEdit(gain, self.reduce_hook)
            unit.set_after_reduce(edit if gain != 1 or self.reduce_hook else None)
            if self.zeros_for_unused:
                unit.runtime.backward.listeners.add(self)

    def delivered(self, buckets: list[Bucket]) -> None:
        """Gives zeros to unused parameters after a backward, unless that was another model's on these ranks.

        FSDP2 passes over a unit that has never run. Here the test is whether it has ever had a gradient,
        since all ranks know that.
        """
        if not self.zeros_for_unused:
            return
        for unit in self._units:
            is_reduced = unit.sync and unit.root() in map(_root_of, buckets)
            if is_reduced and any(b.backward_passes for below in unit.tree() for b in below.handle.own):
                for bucket in unit.handle.own:
                    bucket.give_zeros()

    def reduce_held(self) -> None:
        """Collective."""
        for runtime in dict.fromkeys(below.runtime for unit in self._units for below in unit.tree()):
            runtime.backward.reduce_held()


def _root_of(bucket: Bucket) -> Unit | None:
    param = bucket.params[0]()
    unit = None if param is None else unit_of(managed_of(param))
    return unit and unit.root()


def state_of(module: nn.Module) -> CallState | None:
    """The state of the call that was given `module`, or None."""
    state = state_at(module)
    return state if isinstance(state, CallState) else None
