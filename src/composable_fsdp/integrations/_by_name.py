"""Checks and takes in the state that another tool has saved under the parameters' names."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from .._checkpoint.model import ModelState, plain_name
from .._checkpoint.optimizer import Staged
from .._errors import CheckpointError, listing
from .._quantized.low_bit import library_of
from .._runtime.optim.optimizers import params_of
from .._tensor.sharded import ShardedTensor, wrap


def require_keys(missing: list[str], unexpected: list[str]) -> None:
    if missing or unexpected:
        raise CheckpointError(
            f"The checkpoint is of another model. It lacks: {listing(missing) or 'nothing'}. "
            f"The model lacks: {listing(unexpected) or 'nothing'}."
        )


def stage_optimizer(
    model: ModelState,
    optimizer: Optimizer,
    state: Mapping[str, Mapping[str, Any]],
    groups: Sequence[Mapping[str, Any]] | None,
) -> Callable[[], None]:
    """Check the state, and take this rank's shards of it. The result gives them to the optimizer.

    Args:
        state: For each parameter's name, its state. Tensors are full, or sharded as the parameter is.
        groups: The saved groups, with names as their `params`. With None the optimizer keeps its settings.
    """
    if library_of(optimizer):
        raise CheckpointError(f"The quantized state of {type(optimizer).__name__} can't be brought in.")
    names = {id(param): name for name, param in model.parameters.items()}
    if not all(id(param) in names for param in params_of(optimizer)):
        raise CheckpointError("The optimizer has a parameter that is not the model's.")
    keys = {key: names[id(value)] for key, value in model.values.items() if id(value) in names}

    def name_of(saved: str) -> str:
        """A tied parameter may have been saved under its other name."""
        return keys.get(plain_name(saved), saved)

    found = {name_of(name): entry for name, entry in state.items()}
    packed: dict[str, Any] = {"state": {}, "param_groups": []}
    numbers = itertools.count()
    for group in optimizer.param_groups:
        members = [names[id(param)] for param in group["params"]]
        options = {**group, "params": [next(numbers) for _ in members]}
        if groups is not None and members:
            saved = [each for each in groups if set(members) == set(map(name_of, each["params"]))]
            if not saved:
                raise CheckpointError(
                    f"The optimizer's group of {listing(members)} is none of the saved groups."
                )
            options |= {key: value for key, value in saved[0].items() if key not in ("params", "param_names")}
        packed["param_groups"].append(options)
        for number, name, param in zip(options["params"], members, group["params"], strict=True):
            if entry := found.pop(name, None):
                packed["state"][number] = {key: _own_part(value, param) for key, value in entry.items()}
    if found:
        raise CheckpointError(f"The checkpoint has state for {listing(found)}, which the optimizer lacks.")
    return Staged(optimizer, packed).apply


def _own_part(value: Any, param: Tensor) -> Any:
    """A copy, since `value` may be mapped from a file. A scalar may count steps, so it stays whole."""
    if not isinstance(value, Tensor) or isinstance(value, ShardedTensor):
        return value
    if isinstance(param, ShardedTensor) and param.ndim and value.shape == param.shape:
        return wrap(param._sharding.shard_of(value).clone(), param._sharding)
    return value.clone()
