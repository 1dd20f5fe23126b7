"""Runs a plain optimizer on whole tensors that stand for some of its parameters at a time."""

import math
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..._errors import ShardingError
from ..._tensor.parameter import OWN_ATTRIBUTES
from ..._tree import leaves

Group = dict[str, Any]
Changes = dict[str, Any]
"""New values of what belongs to no one parameter, by a name that is the same on all ranks."""

_NOT_OPTIONS = "params", "param_names"


def _blank(param: Tensor) -> Tensor:
    """It has the shape, and takes no memory. NaN gives away whatever is computed from it."""
    value = math.nan if param.is_floating_point() or param.is_complex() else 0
    return torch.full((), value, dtype=param.dtype, device=param.device).expand(param.shape)


def _options(group: Group) -> Group:
    return {key: value for key, value in group.items() if key not in _NOT_OPTIONS}


def is_number(value: object) -> bool:
    return type(value) in (bool, int, float)


class StandIns:
    """Owns the plain optimizer, `inner`, and a stand-in for each parameter, with values only in a call.

    One step of `outer` is `begin`, any number of `call`s, and `finish`. Each call starts from the counters
    and options as they were at `begin`, so the step counts once however many calls it takes.
    """

    def __init__(self, outer: Optimizer, kind: Callable[..., Optimizer], defaults: dict[str, Any]) -> None:
        self._stand_ins: dict[Tensor, nn.Parameter] = {}
        self._before: Changes = {}
        self.changes: Changes = {}
        self.was_called = False
        self.inner = kind(list(map(self._inner_group, outer.param_groups)), **defaults)
        if not isinstance(self.inner, Optimizer) or len(self.inner.param_groups) != len(outer.param_groups):
            raise ShardingError(
                "optimizer_class must make a torch.optim.Optimizer that keeps the groups it is given."
            )
        self._refuse_copies_of_weights()
        for group, inner in zip(outer.param_groups, self.inner.param_groups, strict=True):
            group.update(_options(inner))
        outer.state.update({key: value for key, value in self.inner.state.items() if isinstance(key, str)})

    def _stand_in(self, param: Tensor) -> nn.Parameter:
        if param not in self._stand_ins:
            if param.device.type == "xla":
                raise ShardingError("distribute_optimizer is not available on XLA. Use the plain optimizer.")
            self._stand_ins[param] = nn.Parameter(_blank(param), param.requires_grad)
        stand_in = self._stand_ins[param]
        vars(stand_in).update(item for item in vars(param).items() if item[0] not in OWN_ATTRIBUTES)
        return stand_in

    def _inner_group(self, group: Group) -> Group:
        return {**group, "params": list(map(self._stand_in, group["params"]))}

    def add_group(self, group: Group) -> None:
        self.inner.add_param_group(self._inner_group(group))
        self._refuse_copies_of_weights()
        group.update(_options(self.inner.param_groups[-1]))

    def _refuse_copies_of_weights(self) -> None:
        for value in leaves(list(self.inner.state.values())):
            if isinstance(value, Tensor) and not value.is_meta and value.isnan().any():
                raise ShardingError(
                    f"{type(self.inner).__name__} reads the weights as it is made, and distribute_optimizer "
                    "gives it their values only in a step. Make that state in the first step."
                )

    def forget(self, param: Tensor) -> None:
        """Another rank owns it. Some optimizers make their state at once."""
        self.inner.state.pop(self._stand_ins[param], None)

    # One step

    def _common(self) -> Iterator[tuple[str, MutableMapping[Any, Any], str]]:
        """Where optimizers keep what belongs to no one parameter: options, counters and the like."""
        for number, group in enumerate(self.inner.param_groups):
            yield from ((f"{number} {key}", group, key) for key in _options(group))
        state: MutableMapping[Any, Any] = self.inner.state
        yield from ((f"state {key}", state, key) for key in list(state) if isinstance(key, str))
        attributes = vars(self.inner)
        yield from (
            (f"self {key}", attributes, key) for key in list(attributes) if is_number(attributes[key])
        )

    def begin(self, outer: Optimizer) -> None:
        if len(outer.param_groups) != len(self.inner.param_groups):
            raise ShardingError("A distributed optimizer's groups can only be added with add_param_group.")
        for group, inner in zip(outer.param_groups, self.inner.param_groups, strict=True):
            inner.clear()
            inner.update(self._inner_group(group))
        self.inner.state.update({key: value for key, value in outer.state.items() if isinstance(key, str)})
        self._before = {name: holder[key] for name, holder, key in self._common()}
        self.changes, self.was_called = {}, False

    def call(
        self, params: Sequence[Tensor], wholes: Sequence[tuple[Tensor, Tensor]], states: Sequence[Any]
    ) -> list[tuple[Tensor, Any]]:
        """Step `wholes`, each a weight and its gradient. Returns the new weights and their states."""
        for name, holder, key in self._common():
            if name not in self._before:
                del holder[key]
            else:
                value = self._before[name]
                holder[key] = value.clone() if isinstance(value, Tensor) else value
        stand_ins, self.was_called = [self._stand_ins[param] for param in params], True
        try:
            for stand_in, (whole, grad), state in zip(stand_ins, wholes, states, strict=True):
                stand_in.data, stand_in.grad = whole, grad
                if state is not None:
                    self.inner.state[stand_in] = state
            self.inner.step()
            for name, holder, key in self._common():
                value, old = holder[key], self._before.get(name)
                if value is not old and not (is_number(value) and is_number(old) and value == old):
                    self.changes.setdefault(name, value)
            return [(stand_in.detach(), self.inner.state.pop(stand_in, {})) for stand_in in stand_ins]
        finally:
            for param, stand_in in zip(params, stand_ins, strict=True):
                stand_in.grad, stand_in.data = None, _blank(param)

    def finish(self, outer: Optimizer, changes: Changes) -> None:
        holders: dict[str, Any] = {str(number): group for number, group in enumerate(outer.param_groups)}
        holders.update(state=outer.state, self=vars(self.inner))
        for name, value in changes.items():
            where, key = name.split(" ", 1)
            old = self._before.get(name)
            if isinstance(old, Tensor) and isinstance(value, Tensor) and old.shape == value.shape:
                value = old.copy_(value)  # A scheduler may hold a learning rate that is a tensor.
            holders[where][key] = value
