"""The values of small meta tensors, for models whose control flow reads them.

Masks and positions follow from the inputs alone, and are computed on the CPU beside the meta tensors.
What follows from the weights can't be known: choices such as a router's are drawn at random, and a
number that is read is zero.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._torch.tensors import Operator, mutated_arguments, name_of
from .._tree import map_instances
from .meter import META, on_free, storage_id, tensors_of

_MOST_ELEMENTS = 1 << 22
_CHOICES = {"argmax", "argmin", "max", "min", "multinomial", "sort", "topk"}
_CPU = torch.device("cpu")

GUESSED_NUMBER = "The forward reads a number that depends on the weights. It was taken to be zero."
GUESSED_SHAPE = "The forward has shapes that depend on values. Choices such as a router's were drawn evenly."
OUT_OF_RANGE = "An index lies outside an embedding, so a real step would fail. Is the sequence too long?"


class Values:
    """Owns a CPU copy of each small meta tensor whose values are known, for as long as that tensor lives."""

    def __init__(self) -> None:
        self.notes: dict[str, None] = {}
        self._known: dict[int, tuple[torch.UntypedStorage, object]] = {}
        self._drawn = False

    def to_meta(self, tensor: Tensor) -> Tensor:
        """A meta tensor like `tensor`, with its values if it has any."""
        placeholder = torch.empty_like(tensor, device=META, requires_grad=False)
        if not tensor.is_meta:
            self._keep(placeholder, tensor)
        return placeholder

    def of_storage(self, storage: torch.UntypedStorage) -> torch.UntypedStorage | None:
        return self._known[id(storage)][0] if id(storage) in self._known else None

    def attach(self, tensor: Tensor, values: torch.UntypedStorage) -> None:
        key = storage_id(tensor)
        self._known[key] = values, on_free(tensor, lambda: self._known.pop(key, None))

    def run(
        self, func: Operator, args: Any, kwargs: Any, storages: list[int], on_meta: Callable[[], Any]
    ) -> Any:
        known, (reads_number, shapes_by_values) = all(map(self._known.__contains__, storages)), _traits(func)
        if reads_number or (storages and kwargs.get("device") == _CPU):
            if not known:
                self.notes[GUESSED_NUMBER] = None
            return self._on_cpu(func, args, kwargs, torch.zeros)
        if shapes_by_values:
            try:
                result = on_meta()
            except (RuntimeError, NotImplementedError):
                return self._with_shape_from_values(func, args, kwargs, known)
        else:
            result = on_meta()
        self._follow(func, args, kwargs, result, known)
        return result

    def _with_shape_from_values(self, func: Operator, args: Any, kwargs: Any, known: bool) -> Any:
        if self._drawn or not known:
            self.notes[GUESSED_SHAPE] = None
        if name_of(func) == "index":
            # Only the mask has to be real. An unknown one selects everything, which costs the most.
            masks = [
                self._real(index, torch.ones) if index is not None and index.dtype == torch.bool else index
                for index in args[1]
            ]
            places = [i for mask in masks for i in self._positions(mask)]
            return func(args[0], places)
        return map_instances(Tensor, self.to_meta, self._on_cpu(func, args, kwargs, torch.ones))

    def _positions(self, index: Tensor | None) -> list[Tensor | None]:
        if index is None or index.dtype != torch.bool:
            return [index]
        return [self.to_meta(column) for column in index.nonzero().unbind(1)]

    def _follow(self, func: Operator, args: Any, kwargs: Any, result: Any, known: bool) -> None:
        name = _name(func)
        if name == "embedding" and storage_id(args[1]) in self._known:
            indices = self._real(args[1], torch.zeros)
            if ((indices < 0) | (indices >= len(args[0]))).any():
                self.notes[OUT_OF_RANGE] = None
        if known and "empty" not in name:
            outputs = tensors_of(result)
            if all(output.is_meta and output.numel() <= _MOST_ELEMENTS for output in outputs):
                with contextlib.suppress(NotImplementedError):  # the CPU lacks some of a GPU's kernels
                    real = self._on_cpu(func, args, kwargs, torch.zeros)
                    for output, value in zip(outputs, tensors_of(real), strict=True):
                        if storage_id(output) not in self._known:
                            self._keep(output, value)
                    return
        elif name in _CHOICES and args[0].is_floating_point() and args[0].numel() <= _MOST_ELEMENTS:
            outputs = tensors_of(result)
            if not outputs[-1].is_floating_point():
                self._drawn = True
                self._keep(outputs[-1], tensors_of(self._on_cpu(func, args, kwargs, torch.rand))[-1])
        for index, keyword in _written(func):
            for tensor in tensors_of(args[index] if index < len(args) else kwargs.get(keyword)):
                self._known.pop(storage_id(tensor), None)

    def _on_cpu(self, func: Operator, args: Any, kwargs: Any, fill: Callable[..., Tensor]) -> Any:
        args, kwargs = map_instances(Tensor, lambda tensor: self._real(tensor, fill), (args, kwargs))
        return func(*args, **({**kwargs, "device": _CPU} if "device" in kwargs else kwargs))

    def _real(self, tensor: Tensor, fill: Callable[..., Tensor]) -> Tensor:
        if not tensor.is_meta:
            return tensor
        if entry := self._known.get(storage_id(tensor)):
            return _view(entry[0], tensor)
        if tensor.numel() > 16 * _MOST_ELEMENTS:
            raise RuntimeError(f"it needs the values of a tensor of shape {tuple(tensor.shape)}")
        return fill(tensor.shape, dtype=tensor.dtype, device=_CPU)

    def _keep(self, tensor: Tensor, value: Tensor) -> None:
        if tensor.numel() <= _MOST_ELEMENTS and tensor.shape == value.shape:
            storage = torch.UntypedStorage(tensor.untyped_storage().nbytes())
            _view(storage, tensor).copy_(value.detach())
            self.attach(tensor, storage)


_name, _written = functools.cache(name_of), functools.cache(mutated_arguments)


@functools.cache
def _traits(func: Operator) -> tuple[bool, bool]:
    return torch.Tag.data_dependent_output in func.tags, torch.Tag.dynamic_output_shape in func.tags


def _view(storage: torch.UntypedStorage, like: Tensor) -> Tensor:
    empty = torch.empty(0, dtype=like.dtype, device=_CPU)
    return empty.set_(storage, like.storage_offset(), like.shape, like.stride())
