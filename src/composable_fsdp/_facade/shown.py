"""A parameter's `_local_tensor`. In FSDP2 it is one object, so programs set attributes on it."""

from typing import Any, cast

from torch import Tensor

from .._errors import ShardingError
from .._quantized.encoding import Wrapping


class ShownShard:
    """Keeps those attributes for one parameter."""

    def __init__(self) -> None:
        self._attributes: dict[str, Any] = {}

    def attributes(self) -> dict[str, Any]:
        return self._attributes

    def forget(self) -> None:
        """The parameter was cast or moved. FSDP2 would have a new object too."""
        self._attributes = {}

    def show(self, local_shard: Tensor, wrapping: Wrapping | None) -> Tensor:
        """A new tensor, of the type that the parameter had, that shares its attributes with all before it."""
        shown = wrapping.around(local_shard) if wrapping else local_shard.detach()
        for key, value in vars(shown).items():
            if key not in self._attributes or (wrapping and key in wrapping.names):
                self._attributes[key] = value
        shown.__dict__ = self._attributes
        return cast(Tensor, shown)

    def refuse_hooks(self, name: str) -> None:
        if {"fsdp_pre_all_gather", "fsdp_post_all_gather"} & self._attributes.keys():
            raise ShardingError(
                f"Gather hooks were set on the _local_tensor of {name}, where they would not be called. "
                "Define them in a tensor subclass, and wrap the weight in it before fully_shard."
            )
