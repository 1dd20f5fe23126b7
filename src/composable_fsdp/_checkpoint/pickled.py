"""Reads weights that `torch.save` wrote, such as `pytorch_model.bin`, as if they were a safetensors file."""

import bisect
import io
import pickle
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from .._errors import CheckpointError, DamagedError
from .._torch.tensors import is_dense
from .locations import Location, size_of
from .ranges import Range, ranges_of
from .remote import RemotePath
from .tensorfile import Extent, TensorFile, bytes_of

_ZIP, _BEFORE_ZIP = b"PK\x03\x04", b"\x80\x02\x8a\x0a"
"""How torch's two formats begin."""


def _start_of(path: Location) -> bytes:
    if (size := size_of(path) or 0) < len(_ZIP):
        return b""
    ranges = ranges_of(path, size)
    try:
        ranges.fill(0, memoryview(start := bytearray(len(_ZIP))))
    finally:
        ranges.close()
    return bytes(start)


def is_pickled(path: Location) -> bool:
    return path.suffix != ".safetensors" and _start_of(path) in (_ZIP, _BEFORE_ZIP)


def load_pickled(path: Location) -> Any:
    """Runs no code from the file. Tensors on a disk are mapped, so only what is used of them is read."""
    try:
        if isinstance(path, RemotePath):
            return torch.load(io.BytesIO(path.read_bytes()), "cpu", weights_only=True)
        return torch.load(path, "cpu", weights_only=True, mmap=_start_of(path) == _ZIP)
    except pickle.UnpicklingError as error:
        raise CheckpointError(
            f"{path} holds more than tensors and plain values, and reading it could run code. If you trust "
            "it, read it with torch.load(weights_only=False), and use load_full_state_dict."
        ) from error
    except FileNotFoundError as error:
        raise DamagedError(f"{path} is missing.") from error
    except (RuntimeError, EOFError, OSError) as error:
        raise DamagedError(f"{path} is truncated or corrupt: {error}") from error


class PickledFile(TensorFile):
    """Its tensors are counted as if they lay one after the other."""

    def __init__(self, path: Location) -> None:
        self.path, state = path, load_pickled(path)
        entries = state.items() if isinstance(state, Mapping) else [("its content", state)]
        self.tensors, self.data_bytes = {}, 0
        self._values: list[Tensor] = []
        self._starts: list[int] = []
        for name, value in entries:
            if not isinstance(state, Mapping) or not isinstance(value, Tensor) or not is_dense(value):
                raise CheckpointError(
                    f"{path} is not a state dict of plain tensors: {name} is a {type(value).__name__}. Read "
                    "it with torch.load, and give the weights in it to load_full_state_dict."
                )
            if value.is_meta:
                raise CheckpointError(f"{path} has no values for {name}: it was saved from the meta device.")
            start, self.data_bytes = self.data_bytes, self.data_bytes + value.nbytes
            self.tensors[name] = Extent(value.dtype, tuple(value.shape), start, self.data_bytes)
            self._values.append(value.detach())
            self._starts.append(start)

    def read(self, start: int, out: memoryview) -> None:
        index = bisect.bisect_right(self._starts, start) - 1
        offset = start - self._starts[index]
        out[:] = bytes_of(self._values[index].contiguous())[offset : offset + len(out)]

    def check(self, start: int, stop: int) -> None:
        """There are no checksums."""

    def plan(self, ranges: Iterable[Range], ahead: int) -> None:
        """A store's file has been fetched whole."""

    def close(self) -> None:
        """No file is held open."""
