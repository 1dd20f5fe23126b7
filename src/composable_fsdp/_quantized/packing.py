"""A frozen quantized weight as one vector of bytes, which is sharded and gathered like any other.

The vector has the codes, the scales and the tables side by side. Blocks need not divide by the ranks, since
no rank computes with less than the full weight.
"""

import copy
import enum
import functools
import itertools
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from .._layout import Shape
from .._runtime.buckets.adapter import ASSEMBLED
from .._torch.dtensor import is_dtensor
from .._torch.tensors import is_dense
from .._tree import leaves

_ALIGNMENT = 64
_SETTINGS = int, str, enum.Enum, torch.dtype
_OF_THE_RESULT = "dtype", "kernel_preference"
"""Settings of torchao that say how to compute with a weight, and not what its bytes stand for."""

Build = Callable[[list[Tensor]], Tensor]


class Piece(NamedTuple):
    """One plain tensor of a quantized weight."""

    dtype: torch.dtype
    shape: Shape
    order: Shape
    """Its dimensions as they lie in memory, which kernels rely on."""

    @staticmethod
    def of(tensor: Tensor) -> "Piece":
        order = sorted(range(tensor.ndim), key=tensor.stride().__getitem__, reverse=True)
        return Piece(tensor.dtype, tuple(tensor.shape), tuple(order))

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def strides(self) -> Shape:
        sizes = [self.shape[dim] for dim in self.order]
        return tuple(math.prod(sizes[self.order.index(dim) + 1 :]) for dim in range(len(sizes)))


@dataclass(frozen=True, eq=False)
class Packing:
    """The `Adapter` of a quantized parameter. It holds none of the parameter's values."""

    kind: str
    meaning: str
    """What else must be equal for equal bytes to stand for equal values."""
    pieces: tuple[Piece, ...]
    build: Build
    options: dict[str, str]
    """The settings of any other kind than `Params4bit`, by name."""
    mesh: Any = None
    """For an `NF4Tensor` under the `fsdp2` adapter: the mesh that it is sharded over."""
    counts_writes: ClassVar[bool] = False

    @staticmethod
    def of(param: Tensor) -> "Packing | None":
        """None for any tensor that is not a subclass made of plain ones."""
        if (found := _taken_apart(param)) is None:
            return None
        pieces = tuple(map(Piece.of, found[0]))
        return Packing(type(param).__name__, _meaning(param), pieces, found[1], _options(param))

    def __deepcopy__(self, memo: dict[int, Any]) -> "Packing":
        return self

    def __str__(self) -> str:
        pieces = ", ".join(f"{piece.dtype} {piece.shape}" for piece in self.pieces)
        return f"{self.kind} {self.meaning} of {pieces}"

    def description(self) -> dict[str, Any]:
        """For checkpoints. Compare two with `same_meaning`."""
        pieces = [[str(p.dtype).removeprefix("torch."), list(p.shape), list(p.order)] for p in self.pieces]
        settings = self.meaning if self.kind == "Params4bit" else ""
        return {"kind": self.kind, "settings": settings, "pieces": pieces, "options": self.options}

    def has_other_table(self, part: Tensor, start: int) -> bool:
        """Whether these bytes of a vector, from `start` on, are of NF4 where this is FP4, or the reverse.

        That much can be told without a description, since the vector holds its type's 16 values.
        """
        if self.kind != "Params4bit":
            return False
        at = self._starts[2]  # after the codes and `absmax`
        low, high = max(at, start), min(at + self.pieces[2].nbytes, start + part.numel())
        if low >= high or part.is_meta:
            return False
        from bitsandbytes.functional import get_4bit_type

        found = part.reshape(-1)[low - start : high - start].cpu()
        tables = {kind: get_4bit_type(kind, device="cpu").view(torch.uint8) for kind in ("nf4", "fp4")}
        fitting = [kind for kind, table in tables.items() if table[low - at : high - at].equal(found)]
        return bool(fitting) and not any(repr(kind) in self.meaning for kind in fitting)

    @functools.cached_property
    def _starts(self) -> list[int]:
        sizes = (piece.nbytes + -piece.nbytes % _ALIGNMENT for piece in self.pieces)
        return list(itertools.accumulate(sizes, initial=0))

    @property
    def nbytes(self) -> int:
        return self._starts[-1]

    @functools.cached_property
    def _geometry(self) -> list[tuple[torch.dtype, Shape, Shape, int]]:
        pairs = zip(self.pieces, self._starts, strict=False)
        return [(piece.dtype, piece.shape, piece.strides, at // piece.dtype.itemsize) for piece, at in pairs]

    def _views(self, vector: Tensor) -> list[Tensor]:
        """The pieces, as views of `vector`.

        Each forward and backward calls this, so it uses few operations.
        """
        typed = {dtype: vector.view(dtype) for dtype in {piece.dtype for piece in self.pieces}}
        return [
            typed[dtype].as_strided(shape, strides, typed[dtype].storage_offset() + at)
            for dtype, shape, strides, at in self._geometry
        ]

    def pack(self, weight: Tensor) -> Tensor | None:
        """A new vector, or None if `weight` is not quantized in this way."""
        found = _taken_apart(weight)
        if found is None or (offered := Packing.of(weight)) is None or str(offered) != str(self):
            return None
        if not _same_options(offered.options, self.options):
            return None
        vector = torch.zeros(self.nbytes, dtype=torch.uint8, device=weight.device)
        for view, tensor in zip(self._views(vector), found[0], strict=True):
            view.copy_(tensor)
        return vector

    def unpack_into(self, weight: Tensor, vector: Tensor) -> None:
        """Overwrite a weight that is not sharded."""
        found = _taken_apart(weight)
        assert found is not None
        for tensor, view in zip(found[0], self._views(vector), strict=True):
            tensor.copy_(view)

    # The `Adapter` protocol. The weight is frozen, so it has no gradient to convert.

    def assemble(self, plain: Tensor, *, apart: bool = False) -> Tensor:
        """With `apart` each piece gets memory of its own, as it must have to be saved."""
        weight = self.build([view.clone() if apart else view for view in self._views(plain)])
        vars(weight)["_is_param"] = True
        return weight

    def take_apart(self, tensor: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]] | None:
        plain = vars(tensor).get(ASSEMBLED)
        return None if plain is None else (plain, self.assemble)


def same_meaning(first: dict[str, Any], second: dict[str, Any]) -> bool:
    """Whether equal bytes stand for equal values under two descriptions. An older one has no options."""
    same_layout = all(first[field] == second[field] for field in ("kind", "settings", "pieces"))
    return same_layout and _same_options(first.get("options", {}), second.get("options", {}))


def _same_options(first: dict[str, str], second: dict[str, str]) -> bool:
    """torchao adds and drops settings from one release to the next, so only those count that both have."""
    return all(first[name] == second[name] for name in first.keys() & second.keys())


def misfit_text(key: str, offered: dict[str, Any] | None, wanted: dict[str, Any] | None) -> str:
    def named(found: dict[str, Any] | None, other: dict[str, Any] | None) -> str:
        if found is None:
            return "not quantized"
        theirs = (other or {}).get("options", {})
        options = [f"{k}={v}" for k, v in found.get("options", {}).items() if theirs.get(k, v) != v]
        pieces = ", ".join(f"{dtype} {tuple(shape)}" for dtype, shape, _ in found["pieces"])
        return " ".join(filter(None, [found["kind"], found["settings"], *options, f"of {pieces}"]))

    return (
        f"The state does not fit: {key} is {named(offered, wanted)}, but {named(wanted, offered)} in the "
        "model. Quantize the model as the saved one was."
    )


def drop_values(param: Tensor) -> None:
    """Remove the attributes in which a quantized parameter held its tensors, or its module."""
    attributes = vars(param)
    for key in [key for key, value in attributes.items() if isinstance(value, Tensor | nn.Module)]:
        del attributes[key]
    attributes.pop("quant_state", None)


def is_from_bitsandbytes(value: object, *names: str) -> bool:
    module = sys.modules.get("bitsandbytes.nn")
    return module is not None and any(isinstance(value, getattr(module, name)) for name in names)


def _meaning(weight: Any) -> str:
    if is_from_bitsandbytes(weight, "Params4bit"):
        state = weight.quant_state  # Its dtype is only that of the result, which a LoRA merge widens.
        return str([tuple(state.shape), state.quant_type, state.blocksize])
    context = leaves(weight.__tensor_flatten__()[1]) if hasattr(weight, "__tensor_flatten__") else ()
    settings = [leaf for leaf in context if isinstance(leaf, _SETTINGS)]
    return str([tuple(weight.shape), weight.dtype, *settings])


def _options(weight: Any) -> dict[str, str]:
    """The shape and the plain settings of a subclass, and of the subclasses inside it."""
    if not hasattr(weight, "__tensor_flatten__") or is_from_bitsandbytes(weight, "Params4bit", "Int8Params"):
        return {}
    names, context = weight.__tensor_flatten__()
    if not isinstance(context, dict):  # A position means the same only in a list of the same length.
        items = context if isinstance(context, list | tuple) else [context]
        context = {f"setting {index} of {len(items)}": item for index, item in enumerate(items)}
    options = {"shape": str(list(weight.shape))}
    for name, value in context.items():
        found = list(value) if isinstance(value, list | tuple) else [value]
        if name not in _OF_THE_RESULT and found and all(isinstance(leaf, _SETTINGS) for leaf in found):
            options[str(name)] = ",".join(
                leaf.name if isinstance(leaf, enum.Enum) else str(leaf) for leaf in found
            )
    for name in names:
        options |= {f"{name}.{inner}": value for inner, value in _options(getattr(weight, name)).items()}
    return options


def _taken_apart(weight: Any) -> tuple[list[Tensor], Build] | None:
    if type(weight) is nn.Parameter or is_dtensor(weight):
        return None
    if is_from_bitsandbytes(weight, "Params4bit"):
        return _four_bits(weight)
    if is_from_bitsandbytes(weight, "Int8Params"):
        if weight.SCB is None:
            return None
        return [weight.data, weight.SCB], functools.partial(_build_int8, type(weight))
    return _flattened(weight)


def _flattened(weight: Any) -> tuple[list[Tensor], Build] | None:
    """torch's protocol for subclasses that hold other tensors, which torchao's types follow."""
    if not hasattr(weight, "__tensor_flatten__") or hasattr(weight, "full_tensor"):
        return None
    names, context = weight.__tensor_flatten__()
    tensors, builds = list[Tensor](), []
    for name in names:
        inner = getattr(weight, name)
        is_plain = type(inner) in (Tensor, nn.Parameter) and is_dense(inner)
        found = ([inner.detach()], lambda views: views[0]) if is_plain else _flattened(inner)
        if found is None:
            return None
        builds.append((name, slice(len(tensors), len(tensors) + len(found[0])), found[1]))
        tensors += found[0]
    unflatten, shape, strides = type(weight).__tensor_unflatten__, weight.shape, weight.stride()

    def build(views: list[Tensor]) -> Tensor:
        inner = {name: make(views[at]) for name, at, make in builds}
        built: Tensor = unflatten(inner, _on_device(context, views[0].device), shape, strides)
        return built

    return tensors, build


def _on_device(context: Any, device: torch.device) -> Any:
    """An `NF4Tensor` takes its device from its context, which is from before it was sharded or loaded."""
    saved = context.get("tensor_meta") if isinstance(context, dict) else None
    if saved is None or getattr(saved, "device", device) == device:
        return context
    return context | {"tensor_meta": replace(saved, device=device)}


_SCALES = ("absmax", "code", "offset")


def _four_bits(weight: Any) -> tuple[list[Tensor], Build] | None:
    state = weight.quant_state
    if state is None or getattr(state, "packing_format_for_cpu", False):
        return None
    tensors, templates = [weight.data], []
    for level in (state, state.state2) if state.nested else (state,):
        names, emptied = [name for name in _SCALES if getattr(level, name) is not None], copy.copy(level)
        tensors += [getattr(level, name) for name in names]
        vars(emptied).update(dict.fromkeys([*names, "state2"]))
        templates.append((emptied, names))
    keywords = ("blocksize", "compress_statistics", "quant_type", "quant_storage", "bnb_quantized")
    kind: Callable[..., Tensor] = type(weight)
    make = functools.partial(kind, **{key: getattr(weight, key) for key in keywords})

    def build(views: list[Tensor]) -> Tensor:
        rest, levels = iter(views[1:]), [copy.copy(emptied) for emptied, _ in templates]
        for level, (_, names) in zip(levels, templates, strict=True):
            vars(level).update(zip(names, rest, strict=False))
        levels[0].state2 = levels[1] if levels[0].nested else None
        built: Tensor = make(views[0], quant_state=levels[0])
        return built

    return tensors, build


def _build_int8(kind: Callable[..., Tensor], views: list[Tensor]) -> Tensor:
    """DoRA leaves the scales in the layer. A view would keep all the gathered bytes alive."""
    return kind(views[0], requires_grad=False, CB=views[0], SCB=views[1].clone())
