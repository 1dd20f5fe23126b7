"""`offload_optimizer`: an optimizer's step in parts, between which its state comes and goes.

Note [A step in parts]: torch lets a hook run before a step, but not in its place. So the last hook takes the
whole step, by calling the optimizer's own method once for each part, and gives torch's call a copy of the
optimizer that has nothing to do. In a part, the other parameters are placeholders without a gradient.
"""

import contextlib
import copy
import functools
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .._distribute.stepper import Counters, by_name, placeholder_for
from .._distribute.trial import fault_of
from .._errors import ShardingError
from .._quantized.low_bit import library_of
from .._runtime.optim import optimizers
from .._runtime.optim.optimizers import params_of, shallow_copy
from .._runtime.optim.survey import ELEMENTWISE
from .._runtime.units.param import managed_of
from .._tensor.sharded import ShardedTensor
from .._torch.modules import never_compiled
from .._tree import leaves
from .paging import offloads_state, pager_of, put_away

_PARTS = 16
_PART_BYTES = 64 << 20
"""A part has at most this share of the local shards, and this many bytes, or else one parameter."""

_tried: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
"""For each optimizer that has passed the trial, how many groups it had."""


@functools.cache
def watch_steps() -> None:
    """Call it once a model is set up, so that this hook follows the one in `optimizers.py`."""
    register_optimizer_step_pre_hook(_before_step)


@never_compiled
def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    """The program's own hooks may change the options or the gradients, so ours goes behind them."""
    if optimizers.takes_parts(optimizer) and optimizer not in optimizers.in_parts:
        optimizers.add_last_hook(optimizer, _step)


@never_compiled
def _step(optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
    if optimizer in optimizers.in_parts or not optimizers.takes_parts(optimizer):
        return None
    given = [value for value in (*args[1:], *kwargs.values()) if value is not None]
    if type(optimizer) in ELEMENTWISE or library_of(optimizer):
        with torch.enable_grad():
            loss = given[0]() if given else None
        trained = [param for param in params_of(optimizer) if param.requires_grad or param.grad is not None]
        parts = [[param for param in part if param.grad is not None] for part in parts_of(trained)]
        _step_in_parts(optimizer, list(filter(None, parts)), lambda part: optimizers.step_unhooked(optimizer))
        put_away(optimizer, [param for param in params_of(optimizer) if param.grad is None])
        idle = shallow_copy(optimizer)
        idle.param_groups = []
        return (idle, lambda: loss), {}
    _require_separable(optimizer, has_arguments=bool(given))
    counters = Counters(optimizer)

    def step(part: list[Tensor]) -> None:
        counters.rewind()
        with _only_state_of(optimizer, part):
            optimizers.step_unhooked(optimizer, *args[1:], **kwargs)
        counters.note()

    idle = _idle_copy(optimizer)
    # It may also change a parameter that has no gradient, as Lookahead does every few steps.
    _step_in_parts(optimizer, parts_of(params_of(optimizer)), step)
    counters.apply(optimizer, counters.changes)
    return (idle, *args[1:]), kwargs


def _step_in_parts(
    optimizer: Optimizer, parts: list[list[Tensor]], step: Callable[[list[Tensor]], None]
) -> None:
    pager = pager_of(optimizer)
    optimizers.compare_step(optimizer)
    if library := library_of(optimizer):
        library.adapt(shallow_copy(optimizer), optimizer)  # It finds its options by the real parameters.

    def states_of(part: list[Tensor]) -> list[Any]:
        return [optimizer.state.get(param) for param in part if offloads_state(param)]

    def fetch(part: list[Tensor]) -> Callable[[], None]:
        return pager.fetch(optimizer, states_of(part), part[0].device)

    sizes = [sum(map(_bytes_of, part)) for part in parts]
    pager.begin(optimizer)
    with _choosing(optimizer) as choose, contextlib.ExitStack() as stack:
        stack.callback(pager.finish)
        arrivals = list(map(fetch, parts[:1]))
        for at, part in enumerate(parts):
            arrivals += map(fetch, parts[at + 1 : at + 2])
            arrivals.pop(0)()
            choose(part)
            try:
                step(part)
            finally:
                to_come = sum(sizes[at + 1 :]) / max(sizes[at], 1)
                pager.evict(optimizer, states_of(part), part[0].device, to_come=to_come)
        if not parts:  # An optimizer may count a step without gradients too.
            step([])


def _bytes_of(param: Tensor) -> int:
    """About those of the local shard, and the same on all ranks."""
    ranks = param._sharding.cut.ranks if isinstance(param, ShardedTensor) else 1
    return param.numel() * param.element_size() // ranks


def parts_of(params: Sequence[Tensor]) -> list[list[Tensor]]:
    """In the optimizer's own order, so that one which draws random numbers draws the same.

    The ranks that share a parameter compare each part's writes. So its part must not depend on parameters
    that they don't share, such as ignored ones or the experts of another mesh.
    """
    places = [(managed.runtime if (managed := managed_of(p)) else None, p.device) for p in params]
    totals, room = Counter[object](), 0
    for param, place in zip(params, places, strict=True):
        totals[place] += _bytes_of(param)
    parts: list[list[Tensor]] = []
    for at, param in enumerate(params):
        if not parts or _bytes_of(param) > room or places[at] != places[at - 1]:
            parts.append([])
            room = min(totals[places[at]] // _PARTS, _PART_BYTES)
        parts[-1].append(param)
        room -= _bytes_of(param)
    return parts


def _bare_optimizer() -> Optimizer:
    """It has the attributes that torch gives every optimizer."""
    return Optimizer([{"params": []}], {})


def _placeholders_for(params: Sequence[Tensor]) -> list[Tensor]:
    """Each keeps its parameter's position, by which an optimizer may look up options."""
    return [placeholder_for(params[0])] * len(params) if params else []


@contextlib.contextmanager
def _choosing(optimizer: Optimizer) -> Iterator[Callable[[list[Tensor]], None]]:
    """Gives a function that leaves only these parameters in the optimizer's groups, until the block ends."""
    groups = [
        (group, group["params"], _placeholders_for(group["params"])) for group in optimizer.param_groups
    ]

    def choose(part: list[Tensor]) -> None:
        chosen = set(map(id, part))
        for group, params, placeholders in groups:
            pairs = zip(params, placeholders, strict=True)
            group["params"] = [param if id(param) in chosen else other for param, other in pairs]

    # A subclass that calls its base class's step would run the program's hooks for each part.
    hooks = {key: vars(optimizer)[key] for key in vars(_bare_optimizer()) if key.endswith("_hooks")}
    vars(optimizer).update({key: {} for key in hooks})
    optimizers.in_parts.add(optimizer)
    try:
        yield choose
    finally:
        optimizers.in_parts.discard(optimizer)
        vars(optimizer).update(hooks)
        for group, params, _ in groups:
            group["params"] = params


# An optimizer that we don't know


@contextlib.contextmanager
def _only_state_of(optimizer: Optimizer, part: list[Tensor]) -> Iterator[None]:
    """As in the trial. The state that it makes for a placeholder is dropped."""
    everything, shown = optimizer.state, copy.copy(optimizer.state)
    shown.clear()
    shown.update(by_name(everything) | {param: everything[param] for param in part if param in everything})
    optimizer.state = shown
    try:
        yield
    finally:
        shown, optimizer.state = optimizer.state, everything
        everything.update(by_name(shown) | {param: shown[param] for param in part if param in shown})


def _bare_copy(optimizer: Optimizer, groups: list[dict[str, Any]]) -> Optimizer:
    """One for other parameters, without hooks or their state. It shares nothing that a step could change."""
    bare = object.__new__(type(optimizer))
    vars(bare).update(vars(_bare_optimizer()))
    vars(bare).update(copy.deepcopy(_own_attributes(optimizer)))
    bare.defaults, bare.param_groups = copy.deepcopy(optimizer.defaults), groups
    bare.state = defaultdict(dict, copy.deepcopy(by_name(optimizer.state)))
    return bare


def _own_attributes(optimizer: Optimizer) -> dict[str, Any]:
    """Without the `step` that a scheduler has put on it, which leads to the real optimizer."""
    usual = {*vars(_bare_optimizer()), "step"}
    return {key: value for key, value in vars(optimizer).items() if key not in usual}


def _idle_copy(optimizer: Optimizer) -> Optimizer:
    groups = [
        {**copy.deepcopy({**group, "params": None}), "params": _placeholders_for(group["params"])}
        for group in optimizer.param_groups
    ]
    return _bare_copy(optimizer, groups)


def _require_separable(optimizer: Optimizer, *, has_arguments: bool) -> None:
    """Raises, alike on all ranks and before anything has changed, unless parts give the same weights."""
    if has_arguments:
        raise _refusal(optimizer, "is given a closure or other arguments, which each part would use again")
    if _tried.get(optimizer) == len(optimizer.param_groups):
        return
    own = _own_attributes(optimizer)
    if any(isinstance(leaf, nn.Module | nn.Parameter | ShardedTensor) for leaf in leaves(own)):
        raise _refusal(optimizer, "keeps parameters or their state outside of param_groups and state")
    kind = cast(Callable[..., Optimizer], functools.partial(_bare_copy, optimizer))
    if fault := fault_of(kind, optimizer.param_groups, {}):
        raise _refusal(optimizer, fault.reason) from fault.cause
    _tried[optimizer] = len(optimizer.param_groups)


def _refusal(optimizer: Optimizer, reason: str) -> ShardingError:
    return ShardingError(
        f"offload_optimizer steps a few parameters at a time, and can't take {type(optimizer).__name__}, "
        f"which {reason}. Use cpu_offload=True, which steps all of them on the host."
    )
