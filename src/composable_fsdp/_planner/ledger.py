"""Adds up a step's memory by kind, and remembers its peak."""

from collections import Counter
from typing import Any

import torch
from torch import Tensor

from .._torch.tensors import Operator
from .meter import Meter

_CPU = torch.device("cpu")


class Ledger(Meter):
    """It counts what the runtime allocates, and is told how large the activations are."""

    sees_library = True

    def __init__(self) -> None:
        super().__init__()
        self.label, self.phase = "in_flight", "forward"
        self.stored = 0
        """What lies on the device throughout, and is in none of the sums by kind."""
        self.high_water_mark = 0
        """The most that was `used`. Only the budget's gauge resets it."""
        self.restart()

    @property
    def used(self) -> int:
        return self.stored + self.live + sum(self._beside.values())

    def restart(self) -> None:
        self.peak, self.peak_phase, self._beside = -1, self.phase, dict[str, int]()
        self.at_peak, self.most = dict[str, int](), Counter[str]()

    def beside(self, **sizes: int) -> None:
        if sizes != self._beside:
            self._beside = sizes
            self.grew()

    def grew(self) -> None:
        for label, size in (*self.by_label.items(), *self._beside.items()):
            self.most[label] = max(self.most[label], size)
        total = self.live + sum(self._beside.values())
        self.high_water_mark = max(self.high_water_mark, self.stored + total)
        if total > self.peak:
            self.peak, self.peak_phase, self.at_peak = total, self.phase, {**self.by_label, **self._beside}

    # A rank that is short of memory parks what the cache keeps on the host, and fetches it when it is needed.

    def run(self, func: Operator, args: Any, kwargs: Any, inputs: list[Tensor], storages: list[int]) -> Any:
        if kwargs.get("device") == _CPU and inputs and inputs[0].is_meta:
            self.forget(storages[0])
            return torch.empty((), dtype=inputs[0].dtype, device=_CPU).expand(inputs[0].shape)
        if func is torch.ops.aten.copy_.default and inputs[0].is_meta and inputs[1].is_cpu:
            self.count(inputs[0])
        return super().run(func, args, kwargs, inputs, storages)

    def count(self, tensor: Tensor) -> None:
        if tensor.is_meta:
            super().count(tensor)
