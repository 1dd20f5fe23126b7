"""Runs an optimizer on made-up weights and gradients: plainly, or as owners would, within this process."""

import contextlib
import copy
import functools
import random
import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, MutableMapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .._runtime.optim.optimizers import params_of
from .._tree import leaves
from .stepper import Group, Stepper, common_of, is_number, own_attributes

_EARLY_SCALES = 1e-3, 1, 1, 1, 1, 1, 1, 1e-2, 30, 1e3, 1
_LATE_SCALES = 1e3, 1, 1e3, 30
"""The scale of each step's gradients. They cross any usual threshold for clipping."""
_LATE = 99_998
"""Before the late steps, counters jump to this: past a warm-up, and near a round number."""
_RESUME_AT = 3
_LEAST_LR = 1e-3
INSIDE = "inside"
"""Starts the name of a counter that is in a dict or an object among the optimizer's attributes."""


class Sample(NamedTuple):
    """A made-up parameter, which has the attributes of a real one."""

    real: Tensor
    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


@dataclass
class Trace:
    weights: list[list[Tensor]] = field(default_factory=list)
    """At the start, and after each step."""
    common: list[dict[str, list[float]]] = field(default_factory=list)
    """For each step, the optimizer-wide numbers, with their values after each call of `step`."""


@dataclass
class Trial:
    """An optimizer's class and arguments. Its groups hold `Sample`s."""

    kind: Callable[..., Optimizer]
    groups: list[Group]
    defaults: dict[str, Any]

    @property
    def samples(self) -> list[Sample]:
        return [sample for group in self.groups for sample in group["params"]]

    def run(
        self,
        owners: int = 0,
        *,
        seed: int = 0,
        resume: bool = False,
        altered: Collection[int] = (),
        idle: Collection[int] = (),
    ) -> Trace:
        """Without `owners` it is the plain optimizer.

        The samples numbered in `altered` get other data. Those in `idle` have only one gradient, the first.
        """
        sources = [
            torch.Generator().manual_seed(2 * number + (number in altered))
            for number in range(len(self.samples))
        ]
        params = list(map(_parameter, self.samples, sources))
        directions = [_noise(param, source) for param, source in zip(params, sources, strict=True)]
        trace = Trace([[param.detach().clone() for param in params]])
        with _seeding() as reseed, torch.no_grad():
            reseed(seed, self.defaults)
            stepper = self._stepper(params, owners)
            for step, scale in enumerate((*_EARLY_SCALES, *_LATE_SCALES)):
                if resume and step == _RESUME_AT:
                    earlier, stepper = stepper, self._stepper(params, owners)
                    stepper.resume(earlier)
                if step == len(_EARLY_SCALES) - 1:
                    before = _scalars_in(stepper.holders())
                if step == len(_EARLY_SCALES):
                    _jump(stepper.holders(), before, step)
                for number, param in enumerate(params):
                    size = scale * (1 + number % 3) * (5 if number in altered else 1)
                    param.grad = size * (directions[number] + _noise(param, sources[number]) / 2)
                    if step and number in idle:
                        param.grad = None
                reseed(seed + step, stepper.holders())
                try:
                    trace.common.append(stepper.step())
                except Exception:
                    if step < len(_EARLY_SCALES):
                        raise
                    break  # It may look its counter up in a table.
                trace.weights.append([param.detach().clone() for param in params])
        return trace

    def _stepper(self, params: list[nn.Parameter], owners: int) -> "_Plain | _Owners":
        def groups() -> list[Group]:
            left = iter(params)
            return [
                {**_copied(group), "params": [next(left) for _ in group["params"]]} for group in self.groups
            ]

        stepper: _Plain | _Owners
        if owners:
            outers = [Optimizer(groups(), {}) for _ in range(owners)]
            stepper = _Owners({outer: Stepper(outer, self.kind, _copied(self.defaults)) for outer in outers})
        else:
            stepper = _Plain(self.kind(groups(), **_copied(self.defaults)))
        for group in stepper.groups():  # A schedule may start at zero.
            if isinstance(group.get("lr"), int | float | Tensor) and group["lr"] < _LEAST_LR:
                group["lr"] = group["lr"] * 0 + _LEAST_LR
        return stepper


def _copied(options: dict[str, Any]) -> dict[str, Any]:
    """A trial must not write to an option that the real optimizer has, such as a tensor for `lr`."""
    return {
        key: copy.deepcopy(v) if type(v) is Tensor else copy.copy(v) if type(v) in (list, dict) else v
        for key, v in options.items()
    }


def _noise(like: Tensor | Sample, source: torch.Generator) -> Tensor:
    return torch.randn(like.shape, generator=source, device="cpu").to(like.device, like.dtype)


def _parameter(sample: Sample, source: torch.Generator) -> nn.Parameter:
    """It has weights of all sizes, since an optimizer may choose among them by size."""
    param = nn.Parameter(_noise(sample, source) * (2 * _noise(sample, source) - 4).exp())
    vars(param).update(own_attributes(sample.real))
    return param


def _scalars_in(holders: Iterable[MutableMapping[Any, Any]]) -> dict[tuple[int, Any], float]:
    """By the holder's position and the key."""
    return {
        (at, key): float(value)
        for at, holder in enumerate(holders)
        for key, value in holder.items()
        if _is_scalar(value)
    }


def _jump(holders: list[MutableMapping[Any, Any]], before: dict[tuple[int, Any], float], steps: int) -> None:
    """Sets the step counters to about `_LATE`.

    A counter is a number within one of `steps` that the last step has raised by one.
    """
    for (at, key), value in _scalars_in(holders).items():
        if abs(value - steps) <= 1 and before.get((at, key)) == value - 1:
            holders[at][key] = holders[at][key] + (_LATE - steps)


def _is_scalar(value: object) -> bool:
    return is_number(value) or (type(value) is Tensor and not value.ndim and not value.is_complex())


def _note_common(optimizer: Optimizer, seen: defaultdict[str, list[float]]) -> None:
    for name, holder, key in common_of(optimizer):
        if _is_scalar(holder[key]):
            seen[name].append(float(holder[key]))
    # `Counters` can't rewind these, so each call would count as a step.
    for name, attribute in vars(optimizer).items():
        inside = attribute if isinstance(attribute, dict) else getattr(attribute, "__dict__", {})
        for key, value in inside.items():
            if name != "state" and isinstance(key, str) and type(value) is int:
                seen[f"{INSIDE} {name}.{key}"].append(value)


class _Plain:
    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer

    def groups(self) -> list[Group]:
        return self._optimizer.param_groups

    def holders(self) -> list[Any]:
        state = self._optimizer.state
        return [*self.groups(), vars(self._optimizer), state, *_mappings(state.values())]

    def resume(self, earlier: Any) -> None:
        self._optimizer.load_state_dict(earlier._optimizer.state_dict())

    def step(self) -> dict[str, list[float]]:
        self._optimizer.step()
        _note_common(self._optimizer, seen := defaultdict[str, list[float]](list))
        return seen


class _Owners:
    """One owner steps all parameters in one call. Several take turns, and each makes up to two calls."""

    def __init__(self, ranks: dict[Optimizer, Stepper]) -> None:
        self._ranks, self._states = ranks, dict[Tensor, Any]()

    def groups(self) -> list[Group]:
        return [group for outer in self._ranks for group in outer.param_groups]

    def holders(self) -> list[Any]:
        own = (holder for outer, each in self._ranks.items() for holder in (outer.state, vars(each.inner)))
        return [*self.groups(), *own, *_mappings(self._states.values())]

    def resume(self, earlier: Any) -> None:
        """As on other ranks, where all get the first one's additions."""
        first, stepper = next(iter(earlier._ranks.items()))
        packed, self._states = stepper.with_additions(first, first.state_dict()), earlier._states
        for outer, stepper in self._ranks.items():
            outer.load_state_dict(own := copy.deepcopy(packed))
            stepper.load_additions(outer, own)

    def step(self) -> dict[str, list[float]]:
        count, seen = len(self._ranks), defaultdict[str, list[float]](list)
        for rank, (outer, stepper) in enumerate(self._ranks.items()):
            mine = params_of(outer)[rank::count]
            stepper.begin(outer)
            for batch in [mine[::2], mine[1::2]] if count > 1 and len(mine) > 1 else [mine]:
                full_tensors: list[Any] = [(param.detach().clone(), param.grad) for param in batch]
                stepped = stepper.call(batch, full_tensors, list(map(self._states.get, batch)))
                _note_common(stepper.inner, seen)
                for param, (full, state) in zip(batch, stepped, strict=True):
                    param.copy_(full)
                    self._states[param] = state
        told = [stepper.changed_numbers() for stepper in self._ranks.values()]
        for outer, stepper in self._ranks.items():
            stepper.finish(outer, told)
        return seen


def _mappings(values: Iterable[Any]) -> list[Any]:
    return [value for value in values if isinstance(value, dict)]


@contextlib.contextmanager
def _seeding() -> Iterator[Callable[[int, Any], None]]:
    """Gives a function that seeds the global generators, and those in a container. They are all put back."""
    numpy = sys.modules.get("numpy.random")
    seeders: dict[int, Callable[[int], object]] = {}

    def seeder_of(source: Any) -> Callable[[int], object] | None:
        if isinstance(source, torch.Generator):
            stack.callback(source.set_state, source.get_state())
            return source.manual_seed
        if source is random or type(source) is random.Random:
            stack.callback(source.setstate, source.getstate())
            return source.seed
        if numpy and (source is numpy or isinstance(source, numpy.RandomState)):
            stack.callback(source.set_state, source.get_state())
            return source.seed  # type: ignore[no-any-return]
        if numpy and isinstance(source, numpy.Generator):
            bits = source.bit_generator
            stack.callback(set_state := functools.partial(setattr, bits, "state"), bits.state)
            return lambda seed: set_state(type(bits)(seed).state)
        return None

    def reseed(seed: int, container: Any) -> None:
        for source in (torch.default_generator, random, numpy, *leaves(container)):
            if id(source) not in seeders and (seeder := seeder_of(source)):
                seeders[id(source)] = seeder
        for seeder in seeders.values():
            seeder(seed)

    with contextlib.ExitStack() as stack:
        yield reseed
