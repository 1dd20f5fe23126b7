"""The plain tensors that stand in for a unit's parameters while its forward runs."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .._torch import (
    NO_TORCH_FUNCTION,
    gradient_hooks,
    make_subclass,
    native_data,
    run_when_ready,
    untraced,
    version_of,
    without_torch_function,
)
from .._transport.storage import Whole
from .handle import Handle, Residents


@dataclass(eq=False)
class Source:
    """Where a slab's weights can be had again."""

    residents: Residents
    handle: Handle
    position: int
    reshards: bool
    """Whether the whole is dropped after forward, so that autograd must not hold it."""
    aliases: list[tuple[int, Tensor]] = field(default_factory=list)
    """Handed out through `.data`. Each has a version counter of its own, and may be written to."""
    assigned: set[int] = field(default_factory=set)

    def whole(self) -> Whole:
        return self.residents.acquire(self.handle, "backward")[self.position]


class Weight(Tensor):
    """A view of gathered memory, whose gradient goes to the parameter. It shares that one's attributes."""

    __slots__ = ("slab_index", "source")
    source: Source
    slab_index: int

    __torch_function__ = NO_TORCH_FUNCTION
    _is_param = True
    """Makes it an instance of `nn.Parameter`, the only kind of subclass that a compiled graph accepts."""

    @property
    def data(self) -> Tensor:
        with torch.inference_mode(False):
            alias: Tensor = native_data.__get__(self)
        if self.source.handle.users:
            self.source.aliases.append((self.slab_index, alias))
        return alias

    @data.setter
    def data(self, value: Tensor) -> None:
        native_data.__get__(self).copy_(value.detach())
        self.source.assigned.add(self.slab_index)

    @property
    def grad(self) -> Tensor | None:  # type: ignore[override]
        param = self.source.handle.slabs[self.source.position].params[self.slab_index]()
        return None if param is None else param.grad

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self.as_subclass(Tensor))

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.detach().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().clone().__reduce_ex__(protocol)


class CastWeight(Weight):
    """The copy that autocast would have made of a frozen weight."""

    __slots__ = ()


_AUTOCAST = {"linear", "conv1d", "conv2d", "conv3d", "matmul", "__matmul__", "__rmatmul__", "mm", "addmm"}


class FrozenWeight(Weight):
    """autocast's copy of a frozen weight leaves no trace of where it came from, so this makes it first."""

    __slots__ = ()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with without_torch_function():
            if getattr(func, "__name__", "") in _AUTOCAST:
                args = [value._precast() if isinstance(value, FrozenWeight) else value for value in args]
            return func(*args, **kwargs or {})

    def _precast(self) -> Tensor:
        kind = self.device.type
        if not torch.is_autocast_enabled(kind) or self.dtype in (
            torch.float64,
            torch.get_autocast_dtype(kind),
        ):
            return self
        cast: Weight = make_subclass(CastWeight, self.to(torch.get_autocast_dtype(kind)))
        cast.source, cast.slab_index = self.source, self.slab_index
        return cast


class Gather(torch.autograd.Function):
    """Ties weights to their parameters. Gradients pass through whole; see Note [No hooks on outputs]."""

    @staticmethod
    def forward(ctx: Any, weights: list[Weight], *params: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.origins = weights[0].source, [weight.slab_index for weight in weights]
        return tuple(weights)

    @staticmethod
    @untraced
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *grads


def expose(
    source: Source,
    whole: Whole,
    indices: Sequence[int],
    params: Sequence[Tensor],
    *,
    record: bool,
    autocast: bool,
) -> list[Weight]:
    """Weights for some parameters of one slab. `record` ties them to the parameters in autograd."""
    tensors, weights = whole.tensors, []
    trainable, inputs = [], []
    for index, param in zip(indices, params, strict=True):
        needs_grad = param.requires_grad
        frozen = autocast and not needs_grad and param.is_floating_point()
        weight: Weight = make_subclass(FrozenWeight if frozen else Weight, tensors[index])
        weight.source, weight.slab_index, weight.__dict__ = source, index, param.__dict__
        weights.append(weight)
        if needs_grad and record:
            if gradient_hooks(param):
                # Beside others it would get a call with no gradient when it is not used.
                run_when_ready(Gather.apply([weight], param)[0].grad_fn)
            else:
                trainable.append(weight)
                inputs.append(param)
    if trainable:
        run_when_ready(Gather.apply(trainable, *inputs)[0].grad_fn)
    return weights


def edited_indices(source: Source, whole: Whole, versions: list[int]) -> set[int]:
    """The parameters that were written to since the whole's tensors had `versions`."""
    edited, source.assigned = source.assigned, set()
    if (now := list(map(version_of, whole.tensors))) != versions:
        edited.update(
            index for index, pair in enumerate(zip(versions, now, strict=True)) if pair[0] != pair[1]
        )
    if source.aliases:
        edited.update(index for index, alias in source.aliases if version_of(alias))
        source.aliases.clear()
    return edited
