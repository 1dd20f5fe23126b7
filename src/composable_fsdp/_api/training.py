"""`no_sync`, and the check of a model argument that other entry points share."""

import contextlib
from collections.abc import Iterator

from torch import nn

from .._errors import ShardingError
from .._runtime.units.lookup import units_around
from .._runtime.units.unit import Unit


def not_a_model(model: object, api: str) -> ShardingError:
    return ShardingError(f"{api} takes the model, an nn.Module, not a {type(model).__name__}.")


def units_of(model: object, api: str) -> list[Unit]:
    """The units that have a module in `model`, outermost first."""
    if not isinstance(model, nn.Module):
        raise not_a_model(model, api)
    return units_around(model.modules())


@contextlib.contextmanager
def no_sync(model: nn.Module) -> Iterator[None]:
    """Keep the gradients of backward passes on this rank. The next backward outside reduces them too.

    Each rank then holds full gradients, in `reduce_dtype`, and `.grad` can't be read until then.
    """
    units = [unit for unit in units_of(model, "no_sync") if unit.sync]
    for unit in units:
        unit.set_sync(False)
    try:
        yield
    finally:
        for unit in units:
            unit.set_sync(True)
