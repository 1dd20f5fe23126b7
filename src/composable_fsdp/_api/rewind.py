"""What a step changes besides gradients, kept so that the step can start again."""

import dataclasses
import random
import sys
from collections.abc import MutableMapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._torch.autograd import version_of
from .._torch.dtensor import is_dtensor, local_of
from .._torch.generators import generator_states, set_generator_states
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
        self._python, self._torch = random.getstate(), generator_states(devices)
        self._numpy: Any = (numpy := sys.modules.get("numpy")) and numpy.random.get_state(legacy=False)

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
        set_generator_states(self._torch)
        if self._numpy:
            sys.modules["numpy"].random.set_state(self._numpy)


class Contents:
    """What is in some batches, which a loss function may change, as with `batch.pop("labels")`."""

    def __init__(self, batches: Sequence[Any]) -> None:
        self._containers: list[tuple[Any, Any]] = []
        self._versions: list[tuple[Tensor, int]] = []
        waiting, seen = list(batches), set[int]()
        while waiting:
            value = waiting.pop()
            if dataclasses.is_dataclass(value) and not isinstance(value, MutableMapping):
                value = getattr(value, "__dict__", None)
            if isinstance(value, Tensor) and not value.is_inference():
                self._versions.append((value, version_of(value)))
            elif isinstance(value, MutableMapping | list | tuple) and id(value) not in seen:
                seen.add(id(value))
                copy = dict(value) if isinstance(value, MutableMapping) else list(value)
                waiting += copy.values() if isinstance(copy, dict) else copy
                if not isinstance(value, tuple):
                    self._containers.append((value, copy))

    def restore(self) -> bool:
        """Returns False if a tensor has been written to, which can't be undone."""
        for container, copy in self._containers:
            if isinstance(container, list):
                container[:] = copy
                continue
            for key in set(container) - set(copy):
                del container[key]
            for key, value in copy.items():
                if container.get(key, self) is not value:
                    container[key] = value
        return all(version_of(tensor) == version for tensor, version in self._versions)
