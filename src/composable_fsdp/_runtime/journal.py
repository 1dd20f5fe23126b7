"""Inside `join`: what a rank that still trains does to gradients and weights, in words.

A rank that has joined still owns its shards, so it must clip, scale and step as the others do. They
write down what needs no message, and announce what does. `shadow` repeats both.
"""

import contextlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._errors import ShardingError
from .._tensor import dispatch, reductions
from .._tensor.elementwise import is_model_code
from .._tensor.fallback import on_wholes, targets_of, tensors_in
from .._tensor.sharded import ShardedTensor
from .._tensor.views import view
from .._torch.tensors import Op
from .gradients import stored_gradient
from .schedule import FOLLOW
from .slab import Slab
from .slot import slot_of

if TYPE_CHECKING:
    from .runtime import Runtime

_COLLECTIVE = (reductions.reduction, reductions.foreach_norms, reductions.unscale)


class UntoldError(Exception):
    """The value has no words."""


def cannot_follow(what: str) -> ShardingError:
    return ShardingError(
        f"Inside join, ranks that have finished can't repeat {what}. They can clip, scale and zero gradients "
        "and take optimizer steps without a closure. Do anything else to sharded tensors after the block."
    )


def identity_of(optimizer: Optimizer) -> list[Any]:
    """Equal for the same optimizer on all ranks."""
    slots = (slot_of(param) for group in optimizer.param_groups for param in group["params"])
    return [type(optimizer).__name__, hash(tuple((s.slab.number, s.index) for s in slots if s and s.slab))]


class Journal:
    def __init__(self, runtime: "Runtime") -> None:
        self.runtime = runtime
        self.entries: list[Any] = []
        """Since all ranks last met."""
        self.paused = False
        self._action: Any = None
        self._places: dict[int, tuple[Slab, int]] = {}

    def slabs(self) -> list[Slab]:
        routes = self.runtime.traffic.routes.items()
        return [slab for number, route in routes if (slab := route.slabs[0]()) and slab.number == number]

    def note(self) -> dict[str, Any]:
        absent = [
            [slab.number, index]
            for slab in self.slabs()
            for index, ref in enumerate(slab.params)
            if (param := ref()) is not None and stored_gradient(param) is None
        ]
        return {"entries": self.entries, "action": self._action, "absent": absent}

    # What is announced

    def announce_step(self, optimizer: Optimizer, closure: object) -> None:
        if self._is_followed():
            if closure is not None:
                raise cannot_follow("an optimizer step with a closure")
            scaling = {key: vars(optimizer).get(key) for key in ("grad_scale", "found_inf")}
            step = [identity_of(optimizer), self.settings_of(optimizer), self.tell_all(scaling)]
            self._announce("taking an optimizer step", "step", step)

    def announce_norm(self, grads: Sequence[Tensor], order: float, dtype: torch.dtype) -> None:
        if self._is_followed():
            self._announce("clipping the gradients", "norm", self.tell([list(grads), order, dtype]))

    def announce_own_norm(self, slab: Slab, order: float, dtype: torch.dtype) -> None:
        if self._is_followed():
            self._announce("clipping ignored gradients", "own norm", [slab.number, order, self.tell(dtype)])

    def settings_of(self, optimizer: Optimizer) -> list[dict[str, Any]]:
        return [
            self.tell_all({k: v for k, v in group.items() if k != "params"})
            for group in optimizer.param_groups
        ]

    def _is_followed(self) -> bool:
        return self.runtime.schedule.followed is not None and not self.paused

    def _announce(self, doing: str, kind: str, details: Any) -> None:
        self._action = [kind, details]
        try:
            self.runtime.schedule.ask((FOLLOW, doing))
        finally:
            self._action = None

    def observe(self, func: Op, args: Any, kwargs: Any) -> None:
        runtime, rule, tensors = self.runtime, dispatch.rule_for(func), list(tensors_in(args, kwargs))
        ours = any(isinstance(tensor, ShardedTensor) and tensor._place.ranks is runtime for tensor in tensors)
        if not ours or self.paused or runtime.stepping or runtime.computing() or rule is view:
            return
        writes = any(isinstance(target, ShardedTensor) for target in targets_of(func, args, kwargs))
        if not writes and (rule is on_wholes or is_model_code(tensors)):
            return
        if isinstance(args[0], list) and not any(isinstance(value, list) for value in args[1:]):
            args = [tensor for tensor in args[0] if isinstance(tensor, ShardedTensor)], *args[1:]
        try:
            entry = [
                str(func),
                self.tell(list(args)),
                {key: self.tell(value) for key, value in kwargs.items()},
            ]
        except UntoldError:
            entry = None
        what = f"{func} on a sharded tensor"
        if entry and rule in _COLLECTIVE:
            if self._is_followed():
                self._announce(f"running {func} on gradients", "operation", entry)
        elif self._is_followed() and not (entry and writes):
            raise cannot_follow(what)
        else:
            self.entries.append(entry if entry and writes else [what])

    def observe_assignment(self, name: str) -> None:
        if self.paused or self.runtime.stepping or self.runtime.computing():
            return
        if self._is_followed():
            raise cannot_follow(f"an assignment to {name}")
        self.entries.append([f"an assignment to {name}"])

    # Words

    def tell(self, value: Any) -> Any:
        if isinstance(value, ShardedTensor):
            return {"grad": self._name_gradient(value)}
        if isinstance(value, Tensor) and value.numel() == 1:
            return {"tensor": value.tolist(), "of": str(value.dtype), "on": value.device.type}
        if isinstance(value, torch.dtype):
            return {"dtype": str(value)}
        if isinstance(value, tuple):
            return {"tuple": self.tell(list(value))}
        if isinstance(value, list):
            return [self.tell(item) for item in value]
        if value is None or isinstance(value, bool | int | float | str):
            return value
        raise UntoldError

    def tell_all(self, values: dict[str, Any]) -> dict[str, Any]:
        """Those of `values` that have words."""
        told = {}
        for key, value in values.items():
            with contextlib.suppress(UntoldError):
                told[key] = self.tell(value)
        return told

    def hear(self, words: Any) -> Any:
        if isinstance(words, list):
            return [self.hear(item) for item in words]
        if not isinstance(words, dict):
            return words
        if "grad" in words:
            param = self.parameter(*words["grad"])
            return None if param is None else stored_gradient(param)
        if "tuple" in words:
            return tuple(self.hear(words["tuple"]))
        dtype = getattr(torch, words["of" if "of" in words else "dtype"].removeprefix("torch."))
        return torch.tensor(words["tensor"], dtype=dtype, device=words["on"]) if "tensor" in words else dtype

    def parameter(self, number: int, index: int) -> Tensor | None:
        slab = self.runtime.traffic.routes[number].slabs[0]()
        return slab.params[index]() if slab else None

    def _name_gradient(self, tensor: ShardedTensor) -> list[int]:
        if id(tensor._place) not in self._places:
            self._places = {
                id(getattr(ref(), "_place", None)): (slab, index)
                for slab in self.slabs()
                for index, ref in enumerate(slab.params)
            }
        slab, index = self._places.get(id(tensor._place), (None, 0))
        param = slab.params[index]() if slab else None
        grad = None if param is None else stored_gradient(param)
        if slab is None or type(grad) is not ShardedTensor or grad._part is not vars(tensor).get("_part"):
            raise UntoldError
        return [slab.number, index]
