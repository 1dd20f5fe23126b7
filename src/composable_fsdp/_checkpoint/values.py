"""Python values as JSON, and back, without running code. Every JSON object is a tag with its content."""

import base64
import functools
import itertools
import json
import math
import operator
import sys
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path, PurePath
from typing import Any

import torch
from torch import Tensor

from .._errors import CheckpointError

Put = Callable[[str, Tensor], Any]
"""Takes a tensor and the place where it was found, and returns the JSON that stands for it."""

MOST_LEVELS = 250
"""A mapping takes three levels of JSON, and Python parses fewer than a thousand."""

_PLAIN = frozenset([type(None), bool, int, str])
_COLLECTIONS: dict[str, Any] = {"size": torch.Size, "tuple": tuple, "set": set, "frozenset": frozenset}
_MAPPINGS: dict[str, Any] = {"counter": Counter, "ordered_dict": OrderedDict, "dict": dict}
_CONTAINERS = list, tuple, set, frozenset, deque, Mapping
_MOMENTS = "OptimState8bit", "OptimState4bit", "OptimStateFp8"
"""The types in which torchao's optimizers keep their state."""


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_named(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise CheckpointError(f"This version of torch has no dtype {name!r}.")
    return dtype


def _too_deep(where: str) -> CheckpointError:
    return CheckpointError(f"{where[:60]}... is nested more than {MOST_LEVELS} levels deep, or holds itself.")


def is_larger(value: Any, where: str, limit: int) -> bool:
    """Whether its JSON is sure to take more than `limit` bytes. It encodes nothing, and stops at the limit.

    JSON repeats a container wherever it occurs. Here each is measured once.
    """
    measured: dict[int, tuple[Any, int]] = {}  # It keeps each value, so that no other gets its identity.

    def size_of(value: Any, depth: int) -> int:
        if depth > MOST_LEVELS:
            raise _too_deep(where)
        if not isinstance(value, _CONTAINERS):
            return _least_size(value, limit)
        if id(value) not in measured:
            size = 1 + len(value) * (4 if isinstance(value, Mapping) else 1)  # brackets and commas
            for item in itertools.chain.from_iterable(value.items()) if isinstance(value, Mapping) else value:
                if size > limit:
                    break
                size += size_of(item, depth + 1)
            measured[id(value)] = value, size
        return measured[id(value)][1]

    return size_of(value, 0) > limit


def _least_size(value: Any, limit: int) -> int:
    if isinstance(value, str):
        return len(value) + 2 if value.isascii() or len(value) > limit else len(json.dumps(value))
    if isinstance(value, bytes | bytearray):
        return len(value) * 4 // 3 + len('{"bytes":""}')
    if type(value) is int:
        return max(value.bit_length() * 3 // 10, 1)
    if type(value) is float:
        return len(repr(value))
    return len("null") if value is None or type(value) is bool else len('{"path":""}')


def encode(value: Any, where: str, put: Put, depth: int = 0) -> Any:
    def each(items: Any) -> list[Any]:
        if depth < MOST_LEVELS and _PLAIN.issuperset(map(type, items)):  # such as a generator's long state
            return list(items)
        return [encode(item, f"{where}/{index}", put, depth + 1) for index, item in enumerate(items)]

    if depth > MOST_LEVELS:
        raise _too_deep(where)
    kind, numpy = type(value), sys.modules.get("numpy")
    if kind in _PLAIN:
        return value
    if kind is float:
        return value if math.isfinite(value) else {"float": repr(value)}
    if isinstance(value, Tensor):
        if value.layout == torch.sparse_coo:
            value = value.detach().coalesce()
            return {"sparse": each([value.indices(), value.values(), list(value.shape)])}
        if kind.__name__ in _MOMENTS and kind.__module__.startswith("torchao."):
            names, context = value.__tensor_flatten__()  # type: ignore[attr-defined]
            return {"torchao": each([kind.__name__, {name: getattr(value, name) for name in names}, context])}
        return put(where, value)
    if isinstance(value, list):
        return each(value)
    if isinstance(value, Mapping):
        tag = next((tag for tag, known in _MAPPINGS.items() if isinstance(value, known)), "dict")
        return {
            tag: [
                [encode(k, where, put, depth + 1), encode(v, f"{where}/{k}", put, depth + 1)]
                for k, v in value.items()
            ]
        }
    for tag, known in _COLLECTIONS.items():
        if isinstance(value, known):
            return {tag: each(sorted(value, key=repr) if isinstance(value, set | frozenset) else value)}
    if numpy and isinstance(value, numpy.ndarray | numpy.generic) and value.dtype.kind in "biufcSUmM":
        data = torch.empty(value.nbytes, dtype=torch.uint8, device="cpu")
        data.numpy()[:] = numpy.frombuffer(value.tobytes(), "u1")[: value.nbytes]
        shape = list(value.shape) if isinstance(value, numpy.ndarray) else None
        return {"numpy": [value.dtype.str, shape, put(where, data)]}
    if kind in (bytes, bytearray):
        return {kind.__name__: base64.b64encode(value).decode()}
    if kind is complex:
        return {"complex": each([value.real, value.imag])}
    if kind is range:
        return {"range": [value.start, value.stop, value.step]}
    if kind is deque:
        return {"deque": [each(value), value.maxlen]}
    if kind is torch.dtype:
        return {"dtype": dtype_name(value)}
    if kind is torch.device or isinstance(value, PurePath):
        return {"device" if kind is torch.device else "path": str(value)}
    hint = "its state_dict()" if hasattr(value, "state_dict") else "numbers, strings, tensors and containers"
    raise CheckpointError(
        f"{where} is a {kind.__name__}, which only pickle could store. Save {hint} instead."
    )


def decode(value: Any, get: Callable[[Any], Tensor]) -> Any:
    """`get` is given the JSON that `put` returned."""
    # Each entry is a list of values that is being decoded, and what to make of it. Recursion would run out.
    stack: list[tuple[list[Any], list[Any], Callable[[list[Any]], Any]]] = [([value], [], _only)]
    while True:
        items, done, finish = stack[-1]
        if len(done) == len(items):
            stack.pop()
            if not stack:
                return finish(done)
            stack[-1][1].append(finish(done))
        elif isinstance(item := items[len(done)], list):
            stack.append((item, [], list))
        elif not isinstance(item, dict):
            done.append(item)
        elif "tensor" in item:
            done.append(get(item))
        else:
            ((tag, content),) = item.items()
            stack.append(([content], [], functools.partial(_tagged, tag)))


_only = operator.itemgetter(0)


def _tagged(tag: str, contents: list[Any]) -> Any:
    if tag not in _DECODERS:
        raise CheckpointError(f"The checkpoint holds a value of the unknown kind {tag!r}.")
    return _DECODERS[tag](_only(contents))


def tensor_names(encoded: Any) -> Iterator[str]:
    """All that an encoded value refers to, in order."""
    if isinstance(name := tensor_name(encoded), str):
        yield name
    elif isinstance(encoded, dict | list):
        for item in encoded.values() if isinstance(encoded, dict) else encoded:
            yield from tensor_names(item)


def tensor_name(value: Any) -> str | None:
    """The name that `value` refers to, if it stands for one tensor."""
    return value.get("tensor") if isinstance(value, dict) else None


def _from_numpy(content: list[Any]) -> Any:
    try:
        import numpy
    except ImportError as error:
        raise CheckpointError("The checkpoint holds NumPy values. Install numpy to load it.") from error
    dtype, shape, data = content
    if math.prod(shape or ()) * numpy.dtype(dtype).itemsize != data.numel():
        raise CheckpointError(
            f"The checkpoint is corrupt: {data.numel()} bytes are no array of shape {shape}."
        )
    # `frombuffer` refuses dtypes that hold objects.
    array = numpy.frombuffer(data.numpy(), dtype) if data.numel() else numpy.zeros(shape or 1, dtype)
    return array[0] if shape is None else array.reshape(shape)


def _from_sparse(parts: list[Any]) -> Tensor:
    """With the keyword `check_invariants`, torch 2.11 would warn that the checks are off."""
    with torch.sparse.check_sparse_tensor_invariants():
        return torch.sparse_coo_tensor(*parts)


def _from_torchao(content: list[Any]) -> Any:
    name, tensors, context = content
    if name not in _MOMENTS:
        raise CheckpointError(f"The checkpoint holds a value of the unknown kind {name!r}.")
    try:
        from torchao.optim import adam
    except ImportError as error:
        raise CheckpointError("The checkpoint holds torchao's state. Install torchao to load it.") from error
    return getattr(adam, name).__tensor_unflatten__(tensors, context)


_DECODERS: dict[str, Callable[[Any], Any]] = {
    **_COLLECTIONS,
    "dict": dict,
    "ordered_dict": OrderedDict,
    "counter": lambda pairs: Counter(dict(pairs)),
    "float": float,
    "bytes": base64.b64decode,
    "bytearray": lambda text: bytearray(base64.b64decode(text)),
    "complex": lambda parts: complex(*parts),
    "range": lambda parts: range(*parts),
    "deque": lambda parts: deque(*parts),
    "dtype": dtype_named,
    "device": torch.device,
    "path": Path,
    "numpy": _from_numpy,
    "torchao": _from_torchao,
    "sparse": _from_sparse,
}
