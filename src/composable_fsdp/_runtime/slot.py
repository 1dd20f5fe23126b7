"""The link from a parameter to its slab and its unit."""

import functools
import weakref
from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor

from .._errors import ShardingError
from .._tensor.parameter import ShardedParameter
from .._torch.autograd import Node, accumulator
from .._torch.modules import untraced
from .._torch.tensors import allow_any_grad_dtype, bump_versions
from .slab import Slab

if TYPE_CHECKING:
    from .unit import Unit

_slots: weakref.WeakValueDictionary[int, "Slot"] = weakref.WeakValueDictionary()
_made = 0


def slots_made() -> int:
    """Changes whenever a parameter comes to be managed."""
    return _made


def live_roots() -> list["Unit"]:
    """The outermost units, in the order in which they were set up."""
    units = dict.fromkeys(slot.unit() for slot in list(_slots.values()))
    return list(dict.fromkeys(unit.root() for unit in units if unit))


def slot_of(param: Tensor) -> "Slot | None":
    slot = _slots.get(id(param))
    return slot if slot is not None and slot.param() is param else None


class Slot:
    """Every managed parameter has one. It has no slab while the unit waits to be set up again."""

    def __init__(self, param: Tensor, unit: "Unit", name: str) -> None:
        self.param, self.unit, self.name = weakref.ref(param), weakref.ref(unit), name
        self.runtime = unit.runtime
        self.slab: Slab | None = None
        self.index = 0
        self.unfilled = self.summoned = False
        self.compute_dtype = param.dtype
        self.mirror: Tensor | None = None
        self._part: Tensor | None = None
        if isinstance(param, ShardedParameter):
            param._owner, self._part = self, param._part
        global _made
        _slots[id(param)], _made = self, _made + 1

    def rename(self, name: str) -> None:
        self.name = name
        if isinstance(param := self.param(), ShardedParameter):
            param._place.name = name
        if self.slab:
            self.slab.names[self.index] = name

    def attach(self, slab: Slab, index: int) -> None:
        self.slab, self.index, self.compute_dtype = slab, index, slab.spec.compute_dtype
        self.mirror = slab.shards.visible.tensors[index] if slab.shards.visible else None
        slab.names[index] = self.name
        param, spec = self.param(), slab.spec
        if isinstance(param, ShardedParameter) and spec.dtype != spec.compute_dtype == spec.reduce_dtype:
            allow_any_grad_dtype(param)

    def catch_gradients(self) -> Node | None:
        """Have the parameter's gradients go to the runtime, for as long as the returned node is held."""
        param = self.param()
        if param is None or not (param.is_floating_point() or param.is_complex()):
            return None
        node = accumulator(param)
        metadata = cast(dict[str, object], node.metadata)
        if metadata.get("composable_fsdp") != weakref.ref(self):
            metadata["composable_fsdp"] = weakref.ref(self)
            node.register_prehook(functools.partial(_catch, weakref.ref(self)))
        return node

    def _live_unit(self) -> "Unit":
        if unit := self.unit():
            return unit
        raise ShardingError(f"{self.name} is sharded, and its module no longer exists. Keep the module.")

    # What the sharded tensor asks of its owner

    def fill(self) -> None:
        if self.runtime.filling:
            self.unfilled = False  # a parent is initialising it, piece by piece
        else:
            self._live_unit().root().fill(self)

    def stores(self, part: Tensor) -> bool:
        return part is self._part

    def read(self) -> Tensor:
        unit, param = self.unit(), self.param()
        if self.unfilled:
            self.fill()
        if unit is None and param is not None and param.requires_grad and torch.is_grad_enabled():
            self._live_unit()
        if unit is not None and unit.stale and not self.runtime.filling:
            unit.root().prepare(rescan=False)
        if self.slab is None:
            assert isinstance(param, ShardedParameter)
            return param._gather(f"reading {self.name}")
        return self.runtime.read(self.slab, self.index)

    def outdate(self) -> None:
        if self.mirror is not None:
            bump_versions([self.mirror])
        for whole in self.slab.aliased if self.slab else ():
            bump_versions([whole.tensors[self.index]])
            whole.take_edits()

    def rebind(self, part: Tensor) -> None:
        old, self._part = self._part, part
        assert old is not None
        if self.slab and (old.dtype, old.device, self.slab.spec.layout.cuts[self.index].shape) == (
            part.dtype,
            part.device,
            getattr(self.param(), "shape", None),
        ):
            self.slab.shards.parts[self.index] = part
            return
        if self.slab:
            self.slab.retired = True
        self.slab = self.mirror = None
        if unit := self.unit():
            unit.parameter_changed(self)


def note_gradients_by_hand(param: Tensor | None) -> None:
    """See Note [Gradients by hand]. It holds for the whole model, of which a rank may use only a part."""
    slot = None if param is None else slot_of(param)
    if slot and (unit := slot.unit()) and isinstance(param, ShardedParameter) and not param._place.by_hand:
        for member in unit.root().tree():
            for other, _ in member.owned.values():
                if isinstance(other, ShardedParameter):
                    other._place.by_hand = True


@untraced
def _catch(ref: weakref.ref[Slot], grads: tuple[Tensor | None]) -> tuple[None] | None:
    slot = ref()
    param = slot.param() if slot else None
    if slot is None or param is None:
        return None
    if slot.slab is None:
        raise ShardingError(
            f"{slot.name} was cast or moved between a forward and its backward. Run the forward again."
        )
    slot.runtime.backward.arrive(slot.slab, slot.index, param, grads[0] if param.requires_grad else None)
    return (None,)
