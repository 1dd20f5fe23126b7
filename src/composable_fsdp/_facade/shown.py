"""A parameter's `_local_tensor`. In FSDP2 it is one object, so programs set attributes and hooks on it."""

import weakref
from typing import Any, cast

from torch import Tensor

from .._quantized.encoding import HOOKS, Wrapping


class ShownShard:
    """Keeps those attributes for one parameter."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        """The parameter was cast or moved. FSDP2 would have a new object too."""
        self.attributes: dict[str, Any] = {}
        self.hooks_are_called = False
        """Whether a set-up has found the gather hooks among the attributes."""
        self._plain: list[weakref.ref[Tensor]] = []

    @property
    def has_hooks(self) -> bool:
        return not self.attributes.keys().isdisjoint(HOOKS)

    def show(self, local_shard: Tensor, wrapping: Wrapping | None) -> Tensor:
        """A tensor of the type that the parameter had, which shares its attributes with all before it."""
        names = wrapping.names if wrapping else ()
        shown = wrapping.around(local_shard) if wrapping else local_shard.detach()
        for key, value in vars(shown).items():
            if key not in self.attributes or key in names:
                self.attributes[key] = value
        shown.__dict__ = self.attributes
        if not names:
            self._plain = [*(ref for ref in self._plain if ref() is not None), weakref.ref(shown)]
        return cast(Tensor, shown)

    def refresh(self, local_shard: Tensor, wrapping: Wrapping | None) -> None:
        """A hook reads the tensor that it was set on, and a set-up may have moved the shard since."""
        if self.has_hooks:
            self.show(local_shard, wrapping)
            for ref in self._plain:
                if (shown := ref()) is not None:
                    shown.data = local_shard
