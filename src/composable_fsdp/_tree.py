"""Walks nested containers. torch's pytree would keep every leaf alive until the garbage collector runs."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any, TypeVar

T = TypeVar("T")


def _entries(tree: Any) -> list[tuple[Any, Any]] | None:
    if isinstance(tree, list | tuple):
        return list(enumerate(tree))
    if isinstance(tree, MutableMapping):
        return list(tree.items())
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        return [(field.name, _stored(tree, field.name)) for field in dataclasses.fields(tree)]
    return None


def _stored(instance: object, name: str) -> Any:
    """Passes by the class's own lookup, which in some of transformers' configs raises for a field."""
    try:
        return object.__getattribute__(instance, name)
    except AttributeError:
        return None


def leaves(tree: Any) -> Iterator[Any]:
    if (entries := _entries(tree)) is None:
        yield tree
    for _, value in entries or ():
        yield from leaves(value)


def map_instances(kind: type[T] | tuple[type[T], ...], fn: Callable[[T], Any], tree: Any) -> Any:
    """Map over sequences, mappings and dataclasses. One in which nothing changes is returned itself."""
    if isinstance(tree, kind):
        return fn(tree)
    changes = {
        key: new for key, old in _entries(tree) or () if (new := map_instances(kind, fn, old)) is not old
    }
    if not changes:
        return tree
    if isinstance(tree, tuple):
        values = [changes.get(index, value) for index, value in enumerate(tree)]
        return type(tree)(*values) if hasattr(tree, "_fields") else type(tree)(values)
    result = copy.copy(tree)
    for key, value in changes.items():
        if isinstance(result, list | MutableMapping):
            result[key] = value
        else:
            object.__setattr__(result, key, value)
    return result
