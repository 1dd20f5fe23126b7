"""A frozen quantized weight as one vector of bytes, which is sharded and gathered like any other.

The vector has the codes, the scales and the tables side by side. Blocks need not divide by the ranks, since
no rank computes with less than the whole.
"""

import copy
import enum
import functools
import itertools
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from .._layout import Shape
from .._torch.dtensor import is_dtensor
from .._torch.tensors import is_dense
from .._tree import leaves

ASSEMBLED = "_fsdp_weight"
"""The attribute in which what an adapter has assembled keeps the plain weight."""
_ALIGNMENT = 64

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
    """The adapter of a quantized parameter. It holds none of its values."""

    kind: str
    meaning: str
    """What else must be equal for equal bytes to stand for equal values."""
    pieces: tuple[Piece, ...]
    build: Build
    counts_writes: ClassVar[bool] = False

    @staticmethod
    def of(param: Tensor) -> "Packing | None":
        """None for any tensor that is not a subclass made of plain ones."""
        if (found := _taken_apart(param)) is None:
            return None
        return Packing(type(param).__name__, _meaning(param), tuple(map(Piece.of, found[0])), found[1])

    def __deepcopy__(self, memo: dict[int, Any]) -> "Packing":
        return self

    def __str__(self) -> str:
        pieces = ", ".join(f"{piece.dtype} {piece.shape}" for piece in self.pieces)
        return f"{self.kind} {self.meaning} of {pieces}"

    def description(self) -> dict[str, Any]:
        """For checkpoints. It leaves out torchao's settings, which change from one release to the next."""
        pieces = [[str(p.dtype).removeprefix("torch."), list(p.shape), list(p.order)] for p in self.pieces]
        settings = self.meaning if self.kind == "Params4bit" else ""
        return {"kind": self.kind, "settings": settings, "pieces": pieces}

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
        """Each forward and backward makes them anew, so it takes few operations."""
        typed = {dtype: vector.view(dtype) for dtype in {piece.dtype for piece in self.pieces}}
        return [
            typed[dtype].as_strided(shape, strides, typed[dtype].storage_offset() + at)
            for dtype, shape, strides, at in self._geometry
        ]

    def pack(self, weight: Tensor) -> Tensor | None:
        """A new vector, or None if `weight` is not quantized in this way."""
        found = _taken_apart(weight)
        if found is None or str(Packing.of(weight)) != str(self):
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

    # The adapter. The weight is frozen, so it has no gradient to convert.

    def assemble(self, plain: Tensor, *, apart: bool = False) -> Tensor:
        """With `apart` each piece gets memory of its own, as it must have to be saved."""
        weight = self.build([view.clone() if apart else view for view in self._views(plain)])
        vars(weight)["_is_param"] = True
        return weight

    def take_apart(self, tensor: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]] | None:
        plain = vars(tensor).get(ASSEMBLED)
        return None if plain is None else (plain, self.assemble)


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
        state = weight.quant_state  # Its dtype is only that of the result, which a merge of adapters widens.
        return str([tuple(state.shape), state.quant_type, state.blocksize])
    context = leaves(weight.__tensor_flatten__()[1]) if hasattr(weight, "__tensor_flatten__") else ()
    settings = [leaf for leaf in context if isinstance(leaf, int | str | enum.Enum | torch.dtype)]
    return str([tuple(weight.shape), weight.dtype, *settings])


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
        built: Tensor = unflatten(
            {name: make(views[at]) for name, at, make in builds}, context, shape, strides
        )
        return built

    return tensors, build


_SCALES = ("absmax", "code", "offset")


def _four_bits(weight: Any) -> tuple[list[Tensor], Build] | None:
    state = weight.quant_state
    if state is None or getattr(state, "packing_format_for_cpu", False):
        return None
    tensors, blanks = [weight.data], []
    for level in (state, state.state2) if state.nested else (state,):
        names, blank = [name for name in _SCALES if getattr(level, name) is not None], copy.copy(level)
        tensors += [getattr(level, name) for name in names]
        vars(blank).update(dict.fromkeys([*names, "state2"]))
        blanks.append((blank, names))
    keywords = ("blocksize", "compress_statistics", "quant_type", "quant_storage", "bnb_quantized")
    kind: Callable[..., Tensor] = type(weight)
    make = functools.partial(kind, **{key: getattr(weight, key) for key in keywords})

    def build(views: list[Tensor]) -> Tensor:
        rest, levels = iter(views[1:]), [copy.copy(blank) for blank, _ in blanks]
        for level, (_, names) in zip(levels, blanks, strict=True):
            vars(level).update(zip(names, rest, strict=False))
        levels[0].state2 = levels[1] if levels[0].nested else None
        built: Tensor = make(views[0], quant_state=levels[0])
        return built

    return tensors, build


def _build_int8(kind: Callable[..., Tensor], views: list[Tensor]) -> Tensor:
    """DoRA leaves the scales in the layer. A view would keep all the gathered bytes alive."""
    return kind(views[0], requires_grad=False, CB=views[0], SCB=views[1].clone())
