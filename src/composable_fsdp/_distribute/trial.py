"""Finds out whether owners would give the plain optimizer's result, by trying both."""

import contextlib
import math
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._errors import ShardingError
from .stepper import Group, options_of
from .trial_runs import INSIDE, Sample, Trace, Trial

_OF_A_KIND = 3
"""How many groups with the same options, and parameters of a group with the same dimensions, are enough."""
_TOLERANCE = 1e-4
"""As a share of how far the weights have moved."""
_OTHER_SEED = 1000

_READS_EARLY = "reads the weights as it is made, or keeps views of them, but an owner has them only in a step"
_COUPLES = "does not treat each parameter on its own"
_SAVES_ELSEWHERE = (
    "saves state of its parameters that is not in optimizer.state, so a checkpoint would lose it"
)


class Fault(NamedTuple):
    reason: str
    cause: Exception | None = None


def require_separable(
    name: str, kind: Callable[..., Optimizer], groups: Sequence[Group], defaults: dict[str, Any]
) -> None:
    """Raises unless owners would give the plain optimizer's weights. It communicates with no other rank."""
    if fault := fault_of(kind, groups, defaults):
        raise ShardingError(
            f"distribute_optimizer can't take {name}, which {fault.reason}. Give the sharded parameters to "
            "the optimizer itself."
        ) from fault.cause


@torch.inference_mode(False)
def fault_of(
    kind: Callable[..., Optimizer],
    groups: Sequence[Group],
    defaults: dict[str, Any],
    *,
    without_gradients: bool = False,
) -> Fault | None:
    """Why it would change the result to step only some of the parameters at a time.

    Or else, with `without_gradients`, why it would do so to leave out those that have no gradient.
    """
    devices = {param.device for group in groups for param in group["params"]}
    if not devices or torch.device("meta") in devices:
        return None
    with contextlib.ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        for device in devices - {torch.device("cpu")}:
            stack.enter_context(torch.random.fork_rng([device], device_type=device.type))
        errors = []
        for sampled in _ways_to_sample(groups):
            trial = Trial(kind, sampled, defaults)
            try:
                plain = trial.run()
            except Exception as error:
                errors.append(error)
                continue
            reason = _fault_without_gradients(trial) if without_gradients else _fault_of(trial, plain)
            return Fault(reason) if reason else None
    return Fault(f"raises {errors[-1]!r} in a trial of step() on made-up gradients", errors[-1])


# What to try it on


def _ways_to_sample(groups: Sequence[Group]) -> Iterator[list[Group]]:
    """Sets of made-up groups, the cheapest first.

    The later ones are for an optimizer that needs all parameters, or the real shapes.
    """
    few = [_few_of(group) for group in _few_alike(groups, _kind_of_group)]
    for chosen, make in ((few, _shrunk), (groups, _shrunk), (few, _as_it_is)):
        yield [{**group, "params": [make(*each) for each in enumerate(group["params"])]} for group in chosen]


def _few_alike(items: Iterable[Any], kind_of: Callable[[Any], object]) -> list[Any]:
    counts, chosen = Counter[object](), []
    for item in items:
        counts[kind := kind_of(item)] += 1
        if counts[kind] <= _OF_A_KIND:
            chosen.append(item)
    return chosen


def _kind_of_group(group: Group) -> object:
    """Groups that differ only in a rate, as the layers' learning rates do, are alike."""
    options = options_of(group)
    dimensions = sorted({param.ndim for param in group["params"]})
    return repr((dimensions, {key: v > 0 if type(v) is float else v for key, v in options.items()}))


def _few_of(group: Group) -> Group:
    params = group["params"]
    smallest_first = sorted(range(len(params)), key=lambda at: params[at].numel())
    chosen = sorted(_few_alike(smallest_first, lambda at: params[at].ndim))
    lists = {key: [group[key][at] for at in chosen] for key in ("params", "param_names") if key in group}
    return group | lists


def _shrunk(number: int, param: Tensor) -> Sample:
    """Neighbours get different shapes, since a batch of equal ones may be rounded otherwise."""
    sizes = 8 * (1 + number % _OF_A_KIND), 8, *[2] * param.ndim
    return Sample(param, sizes[: param.ndim], torch.float32, torch.device("cpu"))


def _as_it_is(number: int, param: Tensor) -> Sample:
    dtype = param.dtype if param.is_floating_point() or param.is_complex() else torch.float32
    return Sample(param, tuple(param.shape), dtype, param.device)


# The verdict


def _fault_of(trial: Trial, plain: Trace) -> str | None:
    again, reseeded = trial.run(), trial.run(seed=_OTHER_SEED)
    everyone = range(len(trial.samples))
    slack = 10 * _distance(plain, again)  # for a source of randomness that can't be seeded

    def differs(expected: Trace, numbers: Iterable[int] = everyone, **how: Any) -> bool:
        try:
            return not _agree(expected, trial.run(**how), numbers, slack)
        except Exception:
            return True

    if differs(plain, owners=1):
        return _READS_EARLY
    try:
        owned = trial.run(owners=2)
    except Exception as error:
        return f"raises {error!r} when only some of its parameters have a gradient"
    if slack or _distance(plain, reseeded):
        # Owners would draw other random numbers. So keep the draws, and change the other parameters' data.
        even, odd = everyone[::2], everyone[1::2]
        if differs(plain, even, altered=odd) or differs(plain, odd, altered=even):
            return _COUPLES
    elif not _agree(plain, owned, everyone, slack):
        return _COUPLES
    elif total := _total_in(plain, [again, reseeded], owned):
        where, _, name = total.partition(" ")
        if where == INSIDE:
            return f"counts in {name}, and only a counter in a group or in a plain attribute can be followed"
        return f"sums {name} over all its parameters"
    if differs(owned, owners=2, resume=True) and not differs(plain, resume=True):
        return _SAVES_ELSEWHERE
    return None


def _fault_without_gradients(trial: Trial) -> str | None:
    idle = range(0, len(trial.samples), 2)
    try:
        _, first, *later = trial.run(idle=idle).weights
    except Exception as error:
        return f"raises {error!r} when only some of its parameters have a gradient"
    if any(_largest(weights[number] - first[number]) for weights in later for number in idle):
        return "changes a parameter even then"
    return None


def _largest(tensor: Tensor) -> float:
    return float(tensor.abs().nan_to_num(0, 0).max()) if tensor.numel() else 0.0


def _distance(first: Trace, second: Trace) -> float:
    steps = zip(first.weights, second.weights, strict=False)
    return max((_largest(a - b) for step in steps for a, b in zip(*step, strict=True)), default=0.0)


def _agree(expected: Trace, found: Trace, numbers: Iterable[int], slack: float) -> bool:
    for number in numbers:
        start, moved = expected.weights[0][number], 0.0
        rounding = 4 * torch.finfo(start.dtype).eps
        for wanted, got in zip(expected.weights, found.weights, strict=False):
            moved = max(moved, _largest(wanted[number] - start))
            allowed = _TOLERANCE * moved + slack
            if not torch.allclose(got[number], wanted[number], rounding, allowed, equal_nan=True):
                return False
    return True


def _total_in(plain: Trace, repeats: Sequence[Trace], owned: Trace) -> str | None:
    """The name of a number that is summed over all parameters, which no single call of an owner arrives at.

    It may affect the weights only much later, so comparing those is not enough.
    """
    for wanted, got, *repeated in zip(plain.common, owned.common, *(r.common for r in repeats), strict=False):
        for name, (value,) in wanted.items():
            is_reproducible = all(each.get(name) == [value] for each in repeated)
            if is_reproducible and not any(math.isclose(value, v, rel_tol=_TOLERANCE) for v in got[name]):
                return str(name)
    return None
