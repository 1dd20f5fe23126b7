"""Reads the state of 8-bit and 4-bit optimizers, which each rank saves unchanged for its own local shard."""

import functools
from collections.abc import Callable
from typing import Any, cast

from torch import Tensor
from torch.optim import Optimizer

from .._checkpoint.reader import Checkpoint, View
from .._distribute.api import DistributedOptimizer
from .._errors import CheckpointError
from .._tensor.sharded import ShardedTensor
from . import local_step
from .low_bit import State, library_of
from .state_ranges import Place, recut


def read_state(label: str, name: str, param: Tensor, optimizer: Optimizer, view: View) -> State:
    """The state for this rank's local shard if `optimizer` steps that, and else for the full parameter."""
    checkpoint = cast(Checkpoint, view.source)
    stepping = optimizer.inner if isinstance(optimizer, DistributedOptimizer) else optimizer
    if (library := library_of(stepping)) is None:
        raise CheckpointError(
            f"The state of {name} is quantized, which {type(stepping).__name__} can't take."
        )

    def entry_in(view: View) -> Any:
        return view.state["optimizers"][label]["state"].get(name, {})

    def saved_by(rank: int) -> dict[Place, Callable[[], State]]:
        own = checkpoint.view_of(rank)[0]
        if (part := entry_in(own).get("part")) is None or part["rank"] != rank:  # as in another stage
            return {}
        return {Place.parse(part["place"]): functools.partial(own.value, entry_in(own)["values"])}

    is_part = isinstance(param, ShardedTensor) and local_step.steps_on_local_shard(optimizer, param)
    wanted, shape = Place.all_of(param), tuple(param.shape)
    if isinstance(param, ShardedTensor) and is_part:
        wanted, shape = Place.of(param), local_step.stepped_shape(param)
    if "part" not in (entry := entry_in(view)):
        sources: dict[Place, Callable[[], State]] = {Place.all_of(param): lambda: view.value(entry["values"])}
    elif wanted not in (sources := saved_by(entry["part"]["rank"])):
        for rank in range(checkpoint.world_size):
            sources = saved_by(rank) | sources
    state = recut(library, stepping, param, sources, wanted, shape)
    return {**state, local_step.PLACE: str(wanted)} if is_part and state else state
