"""Runs operations on the meta device, quickly, and counts the bytes that their results would hold."""

import contextlib
import functools
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from .._tensor.sharded import ShardedTensor
from .._torch.tensors import DispatchMode, Operator, mutated_arguments

META = torch.device("meta")
ON_HOST = "host"
"""The label of memory that is not counted."""
_SEQUENCES = (list, tuple)


def storage_id(tensor: Tensor) -> int:
    return id(tensor.untyped_storage())


def on_free(tensor: Tensor, callback: Callable[[], object]) -> object:
    """Call back once `tensor`'s memory has no user, for as long as the returned object is held."""
    return weakref.ref(tensor.untyped_storage(), lambda _: callback())


def meta_like(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return torch.empty(tensor.shape, dtype=dtype or tensor.dtype, device=META)


def tensors_of(value: Any) -> list[Tensor]:
    """The tensors among an operation's arguments or results."""
    if isinstance(value, Tensor):
        return [value]
    if not isinstance(value, _SEQUENCES):
        return []
    found = []
    for item in value:
        if issubclass(kind := type(item), Tensor):
            found.append(item)
        elif kind in _SEQUENCES:
            found += tensors_of(item)
    return found


class Meter(DispatchMode):
    """Counts memory that is allocated while it is active, under the `label` of that moment."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.label, self.live, self.peak = "", 0, 0
        self.by_label: Counter[str] = Counter()
        self._blocks: dict[int, tuple[int, str, object]] = {}
        self._results: dict[object, Callable[[Any, Any], Any]] = {}

    def __torch_dispatch__(self, func: Operator, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if types and any(issubclass(kind, ShardedTensor) for kind in types):
            return NotImplemented  # Its own rules come first, and what they do comes back here.
        kwargs = kwargs or {}
        if func.is_view:
            self.use(args[0], storage_id(args[0]))
            return func(*args, **kwargs)
        inputs = tensors_of((*args, *kwargs.values()))
        storages = [id(tensor.untyped_storage()) for tensor in inputs]
        for tensor, key in zip(inputs, storages, strict=True):
            self.use(tensor, key)
        result = self.run(func, args, kwargs, inputs, storages)
        for output in tensors_of(result):
            if storage_id(output) not in storages:
                self.count(output)
        return result

    def use(self, tensor: Tensor, key: int) -> None:
        """An operation is about to read `tensor`, whose storage has the identity `key`."""

    def count(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        key, size = id(storage), storage.nbytes()
        if size and self.label != ON_HOST and key not in self._blocks:
            self._blocks[key] = size, self.label, on_free(tensor, functools.partial(self.forget, key))
            self.by_label[self.label] += size
            self.live += size
            self.grew()

    @contextlib.contextmanager
    def labelled(self, label: str) -> Iterator[None]:
        before, self.label = self.label, label
        try:
            yield
        finally:
            self.label = before

    def grew(self) -> None:
        self.peak = max(self.peak, self.live)

    def forget(self, key: int) -> None:
        if block := self._blocks.pop(key, None):
            self.live -= block[0]
            self.by_label[block[1]] -= block[0]

    def run(self, func: Operator, args: Any, kwargs: Any, inputs: list[Tensor], storages: list[int]) -> Any:
        """Most meta kernels are slow Python, and a model repeats its layers. So results are remembered."""
        if not _is_repeatable(func) or not inputs or not all(tensor.is_meta for tensor in inputs):
            return func(*args, **kwargs)
        key = func, *kwargs, _describe((*args, *kwargs.values()))
        if repeat := self._results.get(key):
            return repeat(args, kwargs)
        result = func(*args, **kwargs)
        unchanged = key[-1] == _describe((*args, *kwargs.values()))
        if unchanged and (repeat := _recipe(result, inputs, storages)):
            self._results[key] = repeat
        return result


@functools.cache
def _is_repeatable(func: Operator) -> bool:
    reshapes = torch.Tag.inplace_view in func.tags and mutated_arguments(func)
    return not reshapes and func.namespace == "aten"


def _describe(values: Any) -> tuple[object, ...]:
    described: list[object] = []
    for value in values:
        if (kind := type(value)) is list or kind is tuple:
            described.append(_describe(value))
        elif issubclass(kind, Tensor):
            described.append((value.shape, value.stride(), value.dtype))
        else:
            described.append((kind, value))
    return tuple(described)


def _recipe(result: Any, inputs: list[Tensor], storages: list[int]) -> Callable[[Any, Any], Any] | None:
    """A function that makes `result` again from like arguments, if there is one."""
    if result is None:
        return lambda args, kwargs: None
    if isinstance(result, list | tuple):
        parts, kind = [_recipe(item, inputs, storages) for item in result], type(result)
        recipes = [part for part in parts if part]
        if len(recipes) < len(parts):
            return None
        return lambda args, kwargs: kind([recipe(args, kwargs) for recipe in recipes])
    if not isinstance(result, Tensor) or not result.is_meta:
        return None
    if storage_id(result) in storages:
        places = [index for index, tensor in enumerate(inputs) if tensor is result]
        if len(places) != 1:
            return None
        return lambda args, kwargs: tensors_of((*args, *kwargs.values()))[places[0]]
    shape, strides, dtype = result.shape, result.stride(), result.dtype
    return lambda args, kwargs: torch.empty_strided(shape, strides, dtype=dtype, device=META)
