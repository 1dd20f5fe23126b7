"""What a load, a move and `to_empty` do on an `FSDPModule`. See Note [Uneven loading]."""

from collections.abc import Callable
from typing import Any, cast

from torch import Tensor, nn

from .._facade.loading import mark_uninitialized
from .._runtime.units.lookup import unit_at
from .._runtime.units.unit import Unit
from .._tensor.parameter import ShardedParameter
from .._tensor.sharded import ShardedTensor


def watch_loads(module: nn.Module) -> None:
    module.register_load_state_dict_pre_hook(_before_load)
    module.register_load_state_dict_post_hook(_after_load)


def _before_load(module: nn.Module, *_: Any) -> None:
    unit = cast(Unit, unit_at(module))
    if unit.loading:
        unit.loading.began_at = unit.runtime.schedule.writes.mark()


def _after_load(module: nn.Module, *_: Any) -> None:
    unit = cast(Unit, unit_at(module))
    if unit.loading:
        # A set-up compares the writes, and the load of a unit around this one may have made some too.
        for above in (unit, *unit.ancestors()):
            if above.loading and above.loading.began_at and above.runtime is unit.runtime:
                unit.runtime.schedule.writes.rewind(above.loading.began_at)
        unit.loading.began_at = None
    _set_up_if_ready(unit)


def convert(module: nn.Module, apply: Callable[[Any], Any], fn: Callable[[Tensor], Tensor]) -> Any:
    """Has `apply`, which is the module's own `_apply`, convert each tensor with `fn`."""
    unit = cast(Unit, unit_at(module))
    is_uneven = _is_uneven(unit)
    mark = unit.runtime.schedule.writes.mark() if is_uneven else None

    def keeping_identity(tensor: Tensor) -> Tensor:
        """torch would make a new `Parameter` on the way to or from the meta device, and so untie it."""
        applied = fn(tensor)
        if not isinstance(tensor, ShardedParameter):
            return applied
        if is_uneven and type(applied) is ShardedTensor and applied._uninitialized:
            mark_uninitialized(applied)
        if tensor.is_meta == applied.is_meta:
            return applied
        tensor.data = applied
        return tensor

    result = apply(keeping_identity)
    if mark:  # One rank moves what another makes with `to_empty`.
        unit.runtime.schedule.writes.rewind(mark)
    _set_up_if_ready(unit)
    return result


def _is_uneven(unit: Unit) -> bool:
    return any(above.loading and above.loading.is_uneven for above in (unit, *unit.ancestors()))


def _set_up_if_ready(unit: Unit) -> None:
    """Collective. Parameters with new memory go into their buckets now, so that state dicts stay on them.

    Where only some ranks had values, the ranks are ready at different times, so that waits for the forward.
    """
    if not unit.needs_setup or _is_uneven(unit):
        return
    if all(_is_in_place(param, below) and not below.sleep for below in unit.tree() for param in below.params):
        unit.prepare(rescan=False)


def _is_in_place(param: Tensor, unit: Unit) -> bool:
    return param.is_cpu if unit.settings.offload else param.device == unit.settings.device
