"""Lets a forward use the weights of a large layer that `policy="auto"` has made a unit of its own.

The program did not ask for that unit, so its parent may well hand `self.head.weight` to a fused loss, or ask
for its dtype. As soon as the parent's forward looks at the layer's parameters, they are gathered and swapped
in until it ends, as the parent's own are.
"""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any, cast

import torch
from torch import nn

from ..._tensor.parameter import ShardedParameter
from ..._torch.modules import never_compiled, parameters_of, set_parameters_of
from .forward import Forward
from .lookup import HOOKS


class LendingTable(dict[str, Any]):
    """A module's table of parameters. An attribute reads it by key, and `parameters()` by `items`."""

    def __getitem__(self, key: str) -> Any:
        if isinstance(value := self.get(key), ShardedParameter):
            _lend(self, value)
        return dict.__getitem__(self, key)

    def items(self) -> Any:
        for value in self.values():
            if isinstance(value, ShardedParameter):
                _lend(self, value)
        return dict.items(self)


@never_compiled
def _lend(table: LendingTable, param: ShardedParameter) -> None:
    runtime: Any = param._sharding.runtime
    if runtime.active:
        runtime.recover()  # The parent's forward may have been interrupted long ago.
    for outer in cast(list[Forward], runtime.active):
        for unit in outer.unit.large_layers:
            module = unit.module()
            if module is not None and parameters_of(module) is table and not (unit.is_open or unit.summoned):
                # The loan outlasts whatever mode this look is made in.
                with (
                    torch.inference_mode(False) if outer.recorded else contextlib.nullcontext(),
                    torch.set_grad_enabled(outer.recorded),
                ):
                    outer.borrow(forward := Forward(vars(module)[HOOKS]))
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
