"""Has the 8-bit and 4-bit optimizers step this rank's local shards as plain tensors.

Their kernels take no subclass, and their state is not shaped like the parameter. So the step runs on a
shallow copy of the optimizer that shares each parameter's state. See Note [The shadow].

Note [State names its place]: such state is plain, and would fit any local shard of the same size. So it
records which elements of the parameter it is for, its `Place`, under the key `PLACE`. In a state dict the
place is a key around the rest, since `torch.distributed.checkpoint` keeps only one rank's plain tensor under
each key.
"""

import functools
from collections import defaultdict
from typing import Any, cast

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._errors import ShardingError
from .._layout import Shape
from .._runtime.runtime import Runtime
from .._tensor.parameter import ShardedParameter
from .._tensor.pickled import SavedPart
from .._tensor.sharded import ShardedTensor, wrap
from .._tensor.writes import before_write
from .._torch.tensors import bump_versions
from .._tree import map_instances
from .._xla.devices import is_lazy
from .low_bit import Library, State, library_of
from .state_ranges import Place, recut

PLACE = "part"
_AROUND = f"{PLACE} "


def steps_on_local_shard(optimizer: Optimizer, param: Tensor) -> bool:
    library = library_of(optimizer) if isinstance(param, ShardedParameter) else None
    return library is not None and not is_lazy(param.device) and library.is_elementwise(optimizer, param)


def stepped_shape(param: ShardedTensor) -> Shape:
    """The local shard's shape. For an empty one a spare element is stepped, so that all ranks count steps."""
    return tuple(param._local.shape) if param._local.numel() else (1,)


def fill(library: Library, optimizer: Optimizer, shadow: Any) -> None:
    """Each local shard takes its parameter's place, by which bitsandbytes looks up its options."""
    library.adapt(shadow, optimizer)
    shadow.param_groups = [{**group, "params": list(group["params"])} for group in optimizer.param_groups]
    stepped: defaultdict[object, list[ShardedTensor]] = defaultdict(list)
    for group in shadow.param_groups:
        for index, param in enumerate(group["params"]):
            if param.grad is None:
                continue
            state = shadow.state[param] = optimizer.state[param]
            if steps_on_local_shard(optimizer, param):
                local_shard = group["params"][index] = _plain(param)
                local_shard.grad = _plain(param.grad)
                shadow.state[local_shard] = _as_own(library, optimizer, param, state)
                library.introduce(shadow, group, param, local_shard)
                stepped[param._sharding.runtime].append(param)
    for params in stepped.values():
        before_write(params)
        bump_versions(params)


def _plain(tensor: ShardedTensor) -> Tensor:
    return tensor._values() if tensor._local.numel() else tensor._local.new_zeros(1)


def _as_own(library: Library, optimizer: Optimizer, param: ShardedParameter, state: State) -> State:
    """Turn loaded state into this rank's own, in place.

    Both libraries initialize only state that is empty.
    """
    own = Place.of(param)
    if not state or (len(state) > 1 and state.get(PLACE) == str(own)):
        return state
    place, found = unnested(state)
    if problem := foreign_state(optimizer, param, place):
        cast(Runtime, param._sharding.runtime).schedule.checks.deferred_error, found = problem, {}
    found = map_instances(Tensor, functools.partial(_gathered, param), found)
    sources = {own if place else Place.all_of(param): lambda: found}
    state.clear()
    state.update(recut(library, optimizer, param, sources, own, stepped_shape(param)))
    return state


def foreign_state(optimizer: Optimizer, param: Tensor, place: Place | None) -> str | None:
    if place is None or not isinstance(param, ShardedTensor) or place == Place.of(param):
        return None
    return (
        f"{type(optimizer).__name__} was given state for another part of {param._sharding.name} than this "
        "rank's. Its state dict holds one rank's share. Use save_checkpoint and load_checkpoint."
    )


def _gathered(param: ShardedParameter, value: Tensor) -> Tensor:
    """State for the full parameter may come sharded, from a run whose steps gathered it."""
    if isinstance(value, SavedPart):
        value = wrap(value.shard_for(param._sharding).to(param._local.device), param._sharding)
    return value.full_tensor() if hasattr(value, "full_tensor") else value


def name_places(optimizer: Optimizer) -> None:
    """After a step, record each new state's `Place`. See Note [State names its place]."""
    for param, state in optimizer.state.items():
        is_new = isinstance(param, ShardedParameter) and param.grad is not None and PLACE not in state
        if is_new and state and steps_on_local_shard(optimizer, param):
            state[PLACE] = str(Place.of(cast(ShardedParameter, param)))


def nested(state: State, param: Tensor) -> State:
    """One parameter's state, for a state dict."""
    if not (isinstance(param, ShardedTensor) and PLACE in state):
        return state
    rest = {key: value for key, value in state.items() if key != PLACE}
    return {_AROUND + state[PLACE]: rest} if param._sharding.is_divided else rest


def as_full(library: Library, optimizer: Optimizer, param: ShardedParameter, state: State) -> State:
    """Collective. The state that one process would have, within the quantization's error."""
    place, state = unnested(state)
    if place is None or not state or not param._sharding.is_divided:
        return state

    def gather(row: Tensor) -> Tensor:
        local_shard = row[: param._local.numel()].view(param._local.shape)
        return wrap(local_shard, param._sharding).full_tensor().view(-1)

    moments = {key: torch.stack(list(map(gather, rows))) for key, rows in library.moments(state).items()}
    return library.with_moments(optimizer, state, moments, param, tuple(param.shape))


def unnested(state: State) -> tuple[Place | None, State]:
    """Splits live state, or a state dict's, into its `Place` and the rest.

    State without a `Place` is for the full parameter.
    """
    for key, value in state.items():
        if key == PLACE:
            rest = {name: item for name, item in state.items() if name != PLACE}
            if any(isinstance(item, dict) and not item for item in rest.values()):
                # torch looks for the live state's keys, and gives `{}` for each that it does not find.
                raise ShardingError(
                    "The state of an 8-bit or 4-bit optimizer was lost in a load with "
                    "flatten_optimizer_state_dict. Load it without that option, or use load_checkpoint."
                )
            return Place.parse(value) if value else None, rest
        if key.startswith(_AROUND):
            return Place.parse(key.removeprefix(_AROUND)), dict(value)
    return None, dict(state)
