"""Runs a plain optimizer on full tensors, for a few of its parameters at a time."""

import math
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .._errors import ShardingError
from .._tensor.parameter import OWN_ATTRIBUTES
from .._tree import leaves
from .._xla.devices import is_lazy

Group = dict[str, Any]
Changes = dict[str, Any]
"""New values of what belongs to no one parameter, by a name that is the same on all ranks."""

_NOT_OPTIONS = "params", "param_names"


def _without_values(param: Tensor) -> Tensor:
    """A placeholder with `param`'s shape and no memory. Its NaNs give away whatever is computed from it."""
    value = math.nan if param.is_floating_point() or param.is_complex() else 0
    return torch.full((), value, dtype=param.dtype, device=param.device).expand(param.shape)


def placeholder_for(param: Tensor) -> nn.Parameter:
    return nn.Parameter(_without_values(param), param.requires_grad)


def options_of(group: Group) -> Group:
    return {key: value for key, value in group.items() if key not in _NOT_OPTIONS}


def by_name(state: dict[Any, Any]) -> dict[Any, Any]:
    """The entries of an optimizer's state that belong to no parameter."""
    return {key: value for key, value in state.items() if isinstance(key, str)}


def _completed(packed: dict[str, Any], other: dict[str, Any]) -> dict[str, Any]:
    """A state dict, with what only `other` has: beside the state, in it, or in a group."""
    added: list[Group] = other.get("param_groups") or [{}] * len(packed["param_groups"])
    return {
        **other,
        **packed,
        "state": by_name(other.get("state", {})) | packed["state"],
        "param_groups": [theirs | group for theirs, group in zip(added, packed["param_groups"], strict=True)],
    }


def is_number(value: object) -> bool:
    return type(value) in (bool, int, float)


def own_attributes(param: Tensor) -> dict[str, Any]:
    """The attributes that the program has set on `param`, which an optimizer may read."""
    return {key: value for key, value in vars(param).items() if key not in OWN_ATTRIBUTES}


def common_of(optimizer: Optimizer) -> Iterator[tuple[str, MutableMapping[Any, Any], str]]:
    """Where optimizers keep what belongs to no one parameter: options, counters and the like."""
    for number, group in enumerate(optimizer.param_groups):
        yield from ((f"{number} {key}", group, key) for key in options_of(group))
    state: MutableMapping[Any, Any] = optimizer.state
    yield from ((f"state {key}", state, key) for key in list(state) if isinstance(key, str))
    attributes = vars(optimizer)
    for key, value in list(attributes.items()):
        if is_number(value) or (type(value) is Tensor and not value.ndim):
            yield f"self {key}", attributes, key


class Counters:
    """Lets one step of an optimizer take several calls of its `step`, and count once.

    Each call comes between `rewind` and `note`. So it starts from the counters and options as they were when
    this was made.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer, self._attributes = optimizer, dict(vars(optimizer))
        self._before: Changes = {name: holder[key] for name, holder, key in common_of(optimizer)}
        self.changes: Changes = {}

    def rewind(self) -> None:
        for name, holder, key in common_of(self._optimizer):
            if name in self._before:
                value = self._before[name]
                holder[key] = value.clone() if isinstance(value, Tensor) else value
            elif holder is vars(self._optimizer) and key in self._attributes:
                holder[key] = self._attributes[key]  # It was no number yet, but None or the like.
            else:
                del holder[key]

    def note(self) -> None:
        for name, holder, key in common_of(self._optimizer):
            value, old = holder[key], self._before.get(name)
            if value is not old and not (is_number(value) and is_number(old) and value == old):
                self.changes.setdefault(name, value)

    def apply(self, outer: Optimizer, changes: Changes) -> None:
        """`outer` has the groups and the state that count."""
        holders: dict[str, Any] = {str(number): group for number, group in enumerate(outer.param_groups)}
        holders.update(state=outer.state, self=vars(self._optimizer))
        for name, value in changes.items():
            where, key = name.split(" ", 1)
            old = self._before.get(name)
            if isinstance(old, Tensor) and isinstance(value, Tensor) and old.shape == value.shape:
                value = old.copy_(value)  # A scheduler may hold a learning rate that is a tensor.
            holders[where][key] = value


class Stepper:
    """Owns the plain optimizer, `inner`, and the placeholder parameters that it was built with.

    A placeholder has its real parameter's values only during a `call`. One step of `outer` is `begin`, any
    number of `call`s, and `finish`.
    """

    def __init__(self, outer: Optimizer, kind: Callable[..., Optimizer], defaults: dict[str, Any]) -> None:
        self._placeholders: dict[Tensor, nn.Parameter] = {}
        self.was_called = False
        self.inner = kind(list(map(self._inner_group, outer.param_groups)), **defaults)
        if not isinstance(self.inner, Optimizer) or len(self.inner.param_groups) != len(outer.param_groups):
            raise ShardingError(
                "optimizer_class must make a torch.optim.Optimizer that keeps the groups it is given."
            )
        self._refuse_copies_of_weights()
        self._lead(outer)
        self._counters = Counters(self.inner)

    def _lead(self, outer: Optimizer) -> None:
        for group, inner in zip(outer.param_groups, self.inner.param_groups, strict=True):
            group.update(options_of(inner))
        outer.state.update(by_name(self.inner.state))

    def _placeholder_of(self, param: Tensor) -> nn.Parameter:
        if param not in self._placeholders:
            if is_lazy(param.device):
                raise ShardingError("distribute_optimizer is not available on XLA. Use the plain optimizer.")
            self._placeholders[param] = placeholder_for(param)
        placeholder = self._placeholders[param]
        vars(placeholder).update(own_attributes(param))
        return placeholder

    def _inner_group(self, group: Group) -> Group:
        return {**group, "params": list(map(self._placeholder_of, group["params"]))}

    def add_group(self, group: Group) -> None:
        self.inner.add_param_group(self._inner_group(group))
        try:
            self._refuse_copies_of_weights()
        except ShardingError:
            for placeholder in self.inner.param_groups.pop()["params"]:
                self.inner.state.pop(placeholder, None)
            raise
        group.update(options_of(self.inner.param_groups[-1]))

    def _refuse_copies_of_weights(self) -> None:
        """Raises if `inner` has copied a placeholder. A trial misses a copy that is used only much later."""
        kept = (value for value in leaves(vars(self.inner)) if type(value) is Tensor and value.ndim)
        for value in (*leaves(self.inner.state), *kept):
            if isinstance(value, Tensor) and not value.is_meta and value.isnan().any():
                raise ShardingError(
                    f"{type(self.inner).__name__} reads the weights as it is made, and distribute_optimizer "
                    "gives it their values only in a step. Make that state in the first step."
                )

    def forget(self, param: Tensor) -> None:
        """Drop the state of `param`, which another rank owns.

        Some optimizers make state as they are built.
        """
        self.inner.state.pop(self._placeholders[param], None)

    def _follow(self, outer: Optimizer) -> None:
        if len(outer.param_groups) != len(self.inner.param_groups):
            raise ShardingError("A distributed optimizer's groups can only be added with add_param_group.")
        for group, inner in zip(outer.param_groups, self.inner.param_groups, strict=True):
            inner.clear()
            inner.update(self._inner_group(group))
        self.inner.state.update(by_name(outer.state))

    # What the optimizer's class adds to a state dict

    def _inner_state_dict(self, outer: Optimizer) -> dict[str, Any]:
        self._follow(outer)
        return self.inner.state_dict()

    def with_additions(self, outer: Optimizer, packed: dict[str, Any]) -> dict[str, Any]:
        """`packed` is the state dict of `outer`."""
        return _completed(packed, self._inner_state_dict(outer))

    def load_additions(self, outer: Optimizer, packed: dict[str, Any]) -> None:
        """`outer` has loaded `packed`. An addition that it lacks keeps its value."""
        full = _completed(packed, self._inner_state_dict(outer))
        early = {key: value for key, value in self.inner.state.items() if not isinstance(key, str)}
        self.inner.load_state_dict({**full, "state": by_name(full["state"])})
        self._lead(outer)
        self.inner.state.update(early)

    # One step

    def begin(self, outer: Optimizer) -> None:
        self._follow(outer)
        self._counters, self.was_called = Counters(self.inner), False

    def call(
        self, params: Sequence[Tensor], full_tensors: Sequence[tuple[Tensor, Tensor]], states: Sequence[Any]
    ) -> list[tuple[Tensor, Any]]:
        """Step `full_tensors`, each a weight and its gradient. Returns the new weights and their states."""
        self._counters.rewind()
        placeholders, self.was_called = [self._placeholders[param] for param in params], True
        try:
            for placeholder, (full, grad), state in zip(placeholders, full_tensors, states, strict=True):
                placeholder.data, placeholder.grad = full, grad
                if state is not None:
                    self.inner.state[placeholder] = state
            self.inner.step()
            self._counters.note()
            return [
                (placeholder.detach(), self.inner.state.pop(placeholder, {})) for placeholder in placeholders
            ]
        finally:
            for param, placeholder in zip(params, placeholders, strict=True):
                placeholder.grad, placeholder.data = None, _without_values(param)

    def changed_numbers(self) -> Changes:
        """The numbers that this step changed.

        The other ranks need them, since a counter may advance only where its group was stepped.
        """
        return {name: value for name, value in self._counters.changes.items() if is_number(value)}

    def finish(self, outer: Optimizer, told: Sequence[Changes]) -> None:
        """`told` has the ranks' `changed_numbers`."""
        changes = dict(self._counters.changes)
        for theirs in reversed(told):
            changes.update(theirs)
        self._counters.apply(outer, changes)
