"""Lets a forward use the weights of a large layer that `policy="auto"` has made a unit of its own.

The program did not ask for that unit, so its parent may well hand `self.head.weight` to a fused loss, or ask
for its dtype. As soon as the parent's forward looks at the layer's parameters, they are gathered and swapped
in until it ends, as the parent's own are.
"""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any, cast

from torch import nn

from ..._tensor.parameter import ShardedParameter
from ..._torch.modules import never_compiled, parameters_of, set_parameters_of
from .forward import Forward
from .lookup import HOOKS


class LendingTable(dict[str, Any]):
    """A module's table of parameters. An attribute reads it by key, and `parameters()` by `items`."""

    def __getitem__(self, key: str) -> Any:
        if isinstance(value := self.get(key), ShardedParameter):
            _lend(value)
        return dict.__getitem__(self, key)

    def items(self) -> Any:
        for value in self.values():
            if isinstance(value, ShardedParameter):
                _lend(value)
        return dict.items(self)


@never_compiled
def _lend(param: ShardedParameter) -> None:
    unit: Any = param._owner and cast(Any, param._owner).unit()
    if unit is None or unit.is_open or unit.summoned or unit.needs_setup:
        return
    runtime, parent = unit.runtime, unit.parent and unit.parent()
    if not (parent and parent.is_open) or unit.handle in runtime.residents.swapped_in:
        return
    runtime.recover()  # The parent's forward may have been interrupted long ago.
    for outer in cast(list[Forward], runtime.active):
        if outer.unit is parent:
            forward = Forward(unit, vars(unit.module())[HOOKS])
            runtime.residents.swapped_in[unit.handle] = forward.swap_back
            outer.borrowed.append(unit.handle)
            forward.swap_in()
            if runtime.observer:
                runtime.observer.observe_loan(forward)


@contextlib.contextmanager
def lending(layers: Iterable[nn.Module]) -> Iterator[None]:
    """Shard the layers in this block. If it raises, they get their own tables back."""
    tables = {layer: parameters_of(layer) for layer in layers}
    for layer, table in tables.items():
        set_parameters_of(layer, LendingTable(table))
    try:
        yield
    except BaseException:
        for layer, table in tables.items():
            set_parameters_of(layer, table)
        raise
