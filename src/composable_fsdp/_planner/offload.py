"""Stands in for the host while the runtime's own code offloads the inputs of recomputed modules."""

import weakref

import torch
from torch import Tensor

from .meter import META
from .values import Values


class Host:
    """Counts the bytes that have left the device."""

    def __init__(self, values: Values) -> None:
        self.values, self.live, self.peak = values, 0, 0

    def add(self, size: int) -> None:
        self.live += size
        self.peak = max(self.peak, self.live)


class DryCopy:
    """Frees and allocates on the meta device when a `HostCopy` would on a real one."""

    def __init__(self, host: Host, tensor: Tensor) -> None:
        self.storage: torch.UntypedStorage | None = tensor.untyped_storage()
        self.size, self._host, self._dtype = self.storage.nbytes(), host, tensor.dtype
        # The table of activations shows this shape.
        self._shape = tensor.shape if tensor.nbytes == self.size else (self.size // tensor.itemsize,)
        self._values: torch.UntypedStorage | None = None

    def start_download(self) -> None:
        self._values = self._host.values.of_storage(self.wait())
        self._host.add(self.size)
        weakref.finalize(self, self._host.add, -self.size)

    def leave_device(self) -> None:
        self.storage = None

    def start_upload(self) -> None:
        fetched = torch.empty(self._shape, dtype=self._dtype, device=META)
        self.storage = fetched.untyped_storage()
        if self._values is not None:
            self._host.values.attach(fetched, self._values)

    def wait(self) -> torch.UntypedStorage:
        assert self.storage is not None
        return self.storage
