"""What a step changes besides gradients, kept so that the step can start again."""

import random
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._torch.dtensor import is_dtensor, local_of
from .._torch.modules import buffers_of
from .._torch.tensors import is_dense


def _values(buffer: Tensor) -> Tensor:
    return local_of(buffer) if is_dtensor(buffer) else buffer.detach()


class Rewind:
    """A model's buffers and the global random generators, as they are when it is made.

    The buffers' copies go to the host, which takes no memory on the device and does not wait for it.
    """

    def __init__(self, model: nn.Module, devices: Sequence[torch.device]) -> None:
        self._tables = [(table, dict(table)) for table in map(buffers_of, model.modules()) if table]
        self._copies = [
            (buffer, values.to("cpu", non_blocking=True, copy=True))
            for buffer in model.buffers()
            if is_dense(values := _values(buffer)) and not values.is_meta
        ]
        self._python, self._cpu = random.getstate(), torch.get_rng_state()
        self._numpy: Any = (numpy := sys.modules.get("numpy")) and numpy.random.get_state(legacy=False)
        self._devices = {device: torch.get_device_module(device).get_rng_state(device) for device in devices}

    def __call__(self) -> None:
        for table, entries in self._tables:
            table.clear()
            table.update(entries)
        for buffer, copy in self._copies:
            before = copy.to(buffer.device)
            if (values := _values(buffer)).shape != before.shape or values.dtype != before.dtype:
                buffer.data = before.clone()
            elif not torch.equal(values, before):  # A constant may be a tensor that can't be written to.
                values.copy_(before)
        random.setstate(self._python)
        torch.set_rng_state(self._cpu)
        if self._numpy:
            sys.modules["numpy"].random.set_state(self._numpy)
        for device, state in self._devices.items():
            torch.get_device_module(device).set_rng_state(state, device)
