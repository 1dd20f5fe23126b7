"""Reads any range of any tensor of a checkpoint. Needs no ranks and no model."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .._errors import CheckpointError
from .._layout import Shape
from . import manifest, values
from .manifest import Stored
from .tensorfile import CHUNK, TensorFile, bytes_of

_MOST_OPEN_FILES = 64


class Source:
    """Files that hold tensors in pieces. `Stored.ranks` index `paths`."""

    def __init__(self, paths: list[Path], expected: list[tuple[int, str]] | None = None) -> None:
        self.paths, self._expected = paths, expected
        self._files: dict[int, TensorFile] = {}
        self._open: dict[int, TensorFile] = {}

    def file(self, index: int) -> TensorFile:
        if index not in self._files:
            self._files[index] = TensorFile(
                self.paths[index], self._expected[index] if self._expected else None
            )
        self._open[index] = self._open.pop(index, self._files[index])
        if len(self._open) > _MOST_OPEN_FILES:
            self._open.pop(next(iter(self._open))).close()
        return self._files[index]

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1].close()


@dataclass(frozen=True)
class Saved:
    """One tensor of a source. Ranges count elements in row-major order."""

    source: Source
    name: str
    stored: Stored

    @property
    def shape(self) -> Shape:
        return self.stored.shape

    @property
    def dtype(self) -> torch.dtype:
        return self.stored.dtype

    def _spans(self, start: int, stop: int) -> Iterator[tuple[TensorFile, int, int]]:
        size = self.dtype.itemsize
        for rank, low, high in self.stored.pieces(start, stop):
            file = self.source.file(rank)
            extent = file.tensors.get(self.name)
            if extent is None or extent.stop - extent.start != (high - low) * size:
                raise CheckpointError(f"{file.path} is corrupt: it lacks its piece of {self.name}.")
            first = max(start, low)
            yield file, extent.start + (first - low) * size, (min(stop, high) - first) * size

    def check(self, start: int, stop: int) -> None:
        for file, offset, length in self._spans(start, stop):
            file.check(offset, offset + length)

    def read(self, start: int, shape: Shape) -> Tensor:
        """A new CPU tensor, with the elements from `start` on."""
        out = torch.empty(shape, dtype=self.dtype, device="cpu")
        self.read_into(start, out)
        return out

    def whole(self) -> Tensor:
        return self.read(0, self.shape)

    def read_into(self, start: int, out: Tensor) -> None:
        """`out` may have any dtype, device and strides."""
        if out.device.type == "xla" or not out.is_contiguous() or out.is_conj() or out.is_neg():
            out.copy_(self.read(start, tuple(out.shape)))
        elif out.device.type == "cpu" and out.dtype == self.dtype:
            memory = bytes_of(out)
            for file, offset, length in self._spans(start, start + out.numel()):
                file.read(offset, memory[:length])
                memory = memory[length:]
        else:
            for piece in out.view(-1).split(CHUNK // self.dtype.itemsize):
                piece.copy_(self.read(start, (piece.numel(),)))
                start += piece.numel()


@dataclass(frozen=True)
class View:
    """The state as one rank saved it."""

    source: Source
    state: dict[str, Any]
    tensors: dict[str, Stored]

    def tensor(self, name: str) -> Saved:
        if name not in self.tensors:
            raise CheckpointError(f"The checkpoint is corrupt: it refers to {name}, which it lacks.")
        return Saved(self.source, name, self.tensors[name])

    def value(self, encoded: Any) -> Any:
        return values.decode(encoded, lambda reference: self.tensor(reference["tensor"]).whole())

    def model(self, wanted: Callable[[str], bool] = lambda key: True) -> dict[str, Any]:
        """The state dict, with a `Saved` for each value that is a tensor."""
        return {
            key: self.tensor(name) if (name := values.tensor_name(value)) else self.value(value)
            for key, value in self.state["model"]
            if wanted(key)
        }


class Checkpoint(Source):
    def __init__(self, path: object) -> None:
        self.folder = manifest.path_of(path)
        if self.folder.name == manifest.NAME and self.folder.is_file():
            self.folder = self.folder.parent
        self.manifest = manifest.read(self.folder)
        self.world_size: int = self.manifest["world_size"]
        try:
            files = self.manifest["files"]
            expected = [(file["bytes"], file["header_sha256"]) for file in files]
            tensors = manifest.tensors_from_json(self.manifest, self.world_size)
            self.first = View(self, self.manifest["state"], tensors)
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise CheckpointError(f"{self.folder / manifest.NAME} has a missing or wrong {error}.") from error
        super().__init__([self.folder / file["name"] for file in files], expected)

    def view_of(self, rank: int) -> tuple[View, dict[str, Any]]:
        """The first rank's view with `rank`'s differences laid over it, and `rank`'s record."""
        file = self.file(rank)
        extent = file.tensors[manifest.RANK_RECORD]
        text = bytearray(extent.stop - extent.start)
        file.read(extent.start, memoryview(text))
        record = json.loads(text)
        tensors = self.first.tensors | manifest.tensors_from_json(record, self.world_size)
        return View(self, record["state"] or self.first.state, tensors), record
