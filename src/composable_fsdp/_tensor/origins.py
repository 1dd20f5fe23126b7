"""Which placements FSDP2 would have given a result, and what a rank would then hold of it.

A result of presented tensors is computed whole, at once. But a program may go on with its `to_local()`, as in
a sum of squares that it reduces by hand. So a result remembers the operations that led to it, without their
values. When asked, it has torch repeat them on DTensors on the meta device.
"""

import functools
from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor

from .._torch.dtensor import dtensor_from, is_dtensor, local_shape, sharded_along, share_of
from .spec import DTensorForm

_MOST_DEPTH = 64
"""A running sum would otherwise remember every step of the run."""


@dataclass(slots=True)
class Given:
    """A tensor with known placements, or without a form a plain one."""

    form: DTensorForm | None
    shape: torch.Size
    dtype: torch.dtype

    def stand_in(self) -> Tensor:
        if self.form is None:
            return torch.empty(self.shape, dtype=self.dtype, device="meta")
        mesh, placements = self.form.mesh, self.form.placements if self.shape else self.form.replicated
        local = torch.empty(local_shape(self.shape, mesh, placements), dtype=self.dtype, device="meta")
        return dtensor_from(local, mesh, placements, self.shape)


class Call:
    """An operation, with a `Given` or an `Origin` for each tensor among its arguments."""

    __slots__ = ("_args", "_func", "_kwargs", "_results", "depth")

    def __init__(self, func: Callable[..., Any], args: Any, kwargs: Any, depth: int) -> None:
        self._func, self._args, self._kwargs, self.depth = func, args, kwargs, depth
        self._results: list[Any] | None = None
        if depth > _MOST_DEPTH:
            self.results()

    def results(self) -> list[Any]:
        """What torch can't repeat, such as a move to a device, keeps its first operand's placements."""
        if self._results is None:
            args, kwargs = mapped(_stand_in, self._args, self._kwargs, {Given, Origin, Tensor})
            try:
                with torch.no_grad():
                    result = self._func(*args, **kwargs)
            except Exception:
                result = args[0] if args else None
            self._results = list(result) if isinstance(result, list | tuple) else [result]
            self._args, self._kwargs, self.depth = (), {}, 0
        return self._results


@dataclass(slots=True)
class Origin:
    """The result with this `number` among those of a call. If torch gives none like it, it is replicated."""

    call: Call
    number: int
    form: DTensorForm
    shape: torch.Size
    dtype: torch.dtype
    local: Tensor | None = None

    def stand_in(self) -> Tensor:
        found = self.call.results()[self.number : self.number + 1]
        if found and is_dtensor(found[0]) and found[0].shape == self.shape:
            return cast(Tensor, found[0])
        return Given(self.form._replace(placements=self.form.replicated), self.shape, self.dtype).stand_in()


def _stand_in(value: Any) -> Any:
    return torch.empty_like(value, device="meta") if type(value) is Tensor else value.stand_in()


def mapped(convert: Callable[[Any], Any], args: Any, kwargs: Any, only: Container[type]) -> tuple[Any, Any]:
    """Converts the arguments of these types, also in lists. `map_instances` is slow on long ones."""

    def each(value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)([convert(item) if type(item) in only else item for item in value])
        return convert(value) if type(value) in only else value

    return tuple(map(each, args)), {key: each(value) for key, value in kwargs.items()}


def local_of_whole(whole: Tensor, mesh: Any, placements: tuple[Any, ...]) -> Tensor:
    """A shard is a view. The ranks' terms of a sum are equal, so they add up to the whole."""
    cuts = [(dim, cut) for dim, at in enumerate(placements) if (cut := sharded_along(at))]
    local = whole
    # A dimension of the mesh that cuts several blocks comes after those that made the blocks.
    for dim, (along, _) in sorted(cuts, key=lambda each: each[1][1]):
        length = -(-local.shape[along] // mesh.size(dim))
        start = min(length * mesh.get_local_rank(dim), local.shape[along])
        local = local.narrow(along, start, min(length, local.shape[along] - start))
        if local.requires_grad:  # The other ranks' zeros are not averaged in.
            local.register_hook(functools.partial(torch.mul, other=mesh.size(dim)))
    for dim, at in enumerate(placements):
        if at.is_partial():
            share = share_of(local.detach(), at, mesh, dim)
            local = share + (local - local.detach()) if local.requires_grad else share
    return local
