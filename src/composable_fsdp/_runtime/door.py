"""The hooks through which a forward enters and leaves a unit."""

import weakref
from typing import TYPE_CHECKING, Any

from torch import nn

from .._errors import ShardingError
from .._torch.modules import copy_forward_hooks, hook_around_forward, never_compiled, running_calls
from .casting import cast_leading
from .scope import DOOR

if TYPE_CHECKING:
    from .unit import Unit


class Door:
    """On a unit's module, and on each submodule that has some of its parameters.

    The inner doors do nothing while the unit is open. They let a method other than `forward`, or a
    recomputation, call a submodule directly.
    """

    def __init__(self, unit: "Unit", module: nn.Module) -> None:
        self.unit, self.module = unit, weakref.ref(module)
        self._recursion, self._hooked = 0, False
        self.is_opener = False
        """`unit.opener is self`, as a flag: the compiler's guard on a flag holds for all like blocks."""
        self.cast_last_time = False
        """Whether inputs were cast. A recomputation, which has no outer unit to go by, does the same."""

    def install(self, *, hooks: bool) -> None:
        module = self.module()
        assert module is not None
        vars(module)[DOOR] = self
        if hooks:
            self._hooked = True
            outer = module is self.unit.module()
            before, after = (self._enter, self._leave) if outer else (self._enter_inner, self._leave_inner)
            hook_around_forward(module, before, after)

    def _enter_inner(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        unit = self.unit
        if unit.opener is None or self.is_opener:
            return self._enter(module, args, kwargs)
        if unit.foreign_dtypes and unit.dtype and next(module.parameters(recurse=False), None) is not None:
            return cast_leading(args, unit.foreign_dtypes, unit.dtype), kwargs
        return None

    def _leave_inner(self, module: nn.Module, args: Any, output: Any) -> Any:
        if self.is_opener:
            return self._leave(module, args, output)
        return None

    @never_compiled
    def _enter(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        unit = self.unit
        if unit.opener is self and running_calls(module) > 1:
            self._recursion += 1
            return None
        if unit.opener is self:
            unit.abandon()
        if unit.opener is not None or unit.summoned:
            return None
        self._recursion = 0
        return unit.open(self, args, kwargs)

    @never_compiled
    def _leave(self, module: nn.Module, args: Any, output: Any) -> Any:
        if self.unit.opener is not self:
            return None
        if self._recursion:
            self._recursion -= 1
            return None
        return self.unit.close(output)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Door":
        """The outermost door of a copy gets a new unit, which sets itself up when it is first used."""
        original = self.module()
        assert original is not None
        module = memo[id(original)]
        unit, covered, partial = memo.get(~id(self.unit), (None, (), False))
        if id(original) not in covered or original is self.unit.module():
            unit, partial = self.unit.copy_for(module, memo), original is not self.unit.module()
            memo[~id(self.unit)] = unit, set(map(id, original.modules())), partial
            unit.adopt_copies(self.unit, original, memo)
        twin = Door(unit, module)
        twin._hooked = self._hooked
        if partial and not self._hooked:
            copy_forward_hooks(original, module, memo)
            twin.install(hooks=True)
        return twin

    def __reduce__(self) -> Any:
        raise ShardingError(
            f"{self.unit.name} is sharded or replicated, so the module itself can't be pickled. "
            "Save it with save_checkpoint, or save full_state_dict(model)."
        )
