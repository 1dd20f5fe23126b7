"""A trainable subclass around one plain weight, which says how it wants to be gathered.

It does so with FSDP2's `fsdp_pre_all_gather` and `fsdp_post_all_gather`. The plain weight is what is sharded
and stepped. Where a gather sends a message, the subclass encodes each local shard first, as float8 training
does in one byte an element. Anywhere else the module gets the subclass around the full weight, as in one
process.
"""

import inspect
import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from .._errors import ShardingError
from .._layout import Cut, Layout
from .._options import MixedPrecision
from .._torch.dtensor import is_dtensor
from .._torch.tensors import is_dense
from .._transport.storage import BucketSpec, Shards
from .._xla.devices import is_lazy
from .packing import ASSEMBLED


def speaks_protocol(param: Tensor) -> bool:
    return hasattr(param, "fsdp_pre_all_gather") and not is_dtensor(param)


@dataclass(eq=False)
class Wrapping:
    """The `Adapter` of such a parameter where nothing is encoded. It holds none of the parameter's values."""

    kind: Any
    name: str
    context: Any
    counts_writes: ClassVar[bool] = True

    @staticmethod
    def of(param: Any) -> "Wrapping | None":
        if not (speaks_protocol(param) and hasattr(param, "__tensor_flatten__")):
            return None
        names, context = param.__tensor_flatten__()
        inner = getattr(param, names[0])
        if len(names) > 1 or not is_dense(inner) or (inner.shape, inner.dtype) != (param.shape, param.dtype):
            return None
        return Wrapping(type(param), names[0], context)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Wrapping":
        return self

    def __str__(self) -> str:
        return str(self.kind.__name__)

    def around(self, plain: Tensor) -> Any:
        return self.kind.__tensor_unflatten__({self.name: plain}, self.context, plain.shape, plain.stride())

    def inside(self, tensor: Tensor) -> Tensor:
        return getattr(tensor, self.name).detach() if isinstance(tensor, self.kind) else tensor

    def _build(self, plain: Tensor) -> Tensor:
        built: Tensor = self.around(plain)
        return built

    # The `Adapter` protocol

    def assemble(self, plain: Tensor) -> Tensor:
        built: Tensor = _Assemble.apply(plain, self)
        return built

    def take_apart(self, tensor: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]] | None:
        return _without_memory(tensor)

    def plain_gradient(self, full: Tensor) -> Tensor:
        return full

    def full_gradient(self, plain: Tensor) -> Tensor:
        return plain


class _Assemble(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plain: Tensor, adapter: Wrapping) -> Tensor:
        ctx.adapter = adapter
        return adapter._build(plain.detach())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.adapter.inside(grad), None


def _on(memory: Tensor, dtype: torch.dtype, *geometry: Any) -> Tensor:
    """A tensor on the same storage. The geometry is an offset, a shape, and perhaps strides."""
    return torch.empty(0, dtype=dtype, device=memory.device).set_(memory.untyped_storage(), *geometry)


def _byte_offset(tensor: Tensor) -> int:
    return int(tensor.storage_offset()) * tensor.itemsize


def _without_memory(tensor: Any) -> tuple[Tensor, Callable[[Tensor], Tensor]] | None:
    """The plain weight under a view of an assembled subclass, and a function that rebuilds the view.

    The function takes another plain weight, and does not keep this one's memory alive.
    """
    base = tensor if tensor._base is None else tensor._base
    weight = vars(base)[ASSEMBLED]
    if not hasattr(tensor, "__tensor_flatten__") or is_lazy(weight.device):
        return None
    names, context = tensor.__tensor_flatten__()
    inner, places = {name: getattr(tensor, name) for name in names}, {}
    for name, piece in list(inner.items()):
        if is_dense(piece) and piece.untyped_storage() is weight.untyped_storage():
            places[name] = (
                piece.dtype,
                _byte_offset(piece) - _byte_offset(weight),
                piece.shape,
                piece.stride(),
            )
            del inner[name]
    unflatten, outer = type(tensor).__tensor_unflatten__, (tensor.shape, tensor.stride())

    def again(plain: Tensor) -> Tensor:
        moved = {
            name: _on(plain, dtype, (_byte_offset(plain) + at) // dtype.itemsize, shape, strides)
            for name, (dtype, at, shape, strides) in places.items()
        }
        built: Tensor = unflatten(inner | moved, context, *outer)
        return built

    return (weight, again) if places else None


class Encoding(Wrapping):
    """The `Adapter` where local shards are encoded.

    Its plain weight has no values of its own: it only points to the gathered bytes.
    """

    def __init__(
        self, like: Wrapping, cut: Cut, mesh: Any, module: nn.Module, precision: MixedPrecision
    ) -> None:
        super().__init__(like.kind, like.name, like.context)
        self._cut, self._mesh, self._module, self._precision = cut, mesh, weakref.ref(module), precision
        self._outputs: dict[int, tuple[torch.dtype, int, tuple[int, ...]]] = {}
        self._metadata: Any = None
        """From the latest gather. An earlier gather is reused only if the weight has not changed since."""

    def encode(self, shards: Shards, device: torch.device) -> Shards:
        """Collective, if the subclass makes it so. What this rank sends in place of `shards`."""
        cut, dtype = self._cut, shards.spec.compute_dtype
        local = self.around(shards.local_shards[0].to(device, dtype, non_blocking=True))
        arguments = [self._mesh]
        if len(inspect.signature(local.fsdp_pre_all_gather).parameters) > 1:
            precision = replace(self._precision, param_dtype=dtype)
            arguments += [torch.Size(cut.shape), cut.strides, self._module(), precision]
        with torch.no_grad():
            inputs, self._metadata = local.fsdp_pre_all_gather(*arguments)
        if others := [type(each).__name__ for each in inputs if not isinstance(each, Tensor)]:
            raise ShardingError(
                f"{self.kind.__name__}.fsdp_pre_all_gather returned a {others[0]}, and only tensors can be "
                "gathered. Have it return tensors, or keep the weight in a plain Parameter."
            )
        # The widest go first, which keeps each aligned.
        order = sorted(range(len(inputs)), key=lambda at: -inputs[at].itemsize)
        layout = Layout([(cut.ranks * inputs[at].nbytes,) for at in order], cut.ranks, multiple=16)
        flat = torch.empty(layout.shard_numel, dtype=torch.uint8, device=device)
        for at, offset in zip(order, layout.full_offsets, strict=True):
            sent = torch.atleast_1d(inputs[at]).contiguous()
            flat[offset // cut.ranks :][: sent.nbytes].copy_(sent.view(-1).view(torch.uint8))
            self._outputs[at] = sent.dtype, offset, (cut.ranks * len(sent), *sent.shape[1:])
        return Shards(BucketSpec(layout, flat.dtype, flat.dtype, flat.dtype, flat.dtype), [], flat)

    def _build(self, plain: Tensor) -> Tensor:
        outputs = tuple(
            _on(plain, dtype, (_byte_offset(plain) + offset) // dtype.itemsize, shape)
            for _, (dtype, offset, shape) in sorted(self._outputs.items())
        )
        local = self.around(plain.new_empty(()).expand(self._cut.shard_shape(0)))
        built: Tensor = local.fsdp_post_all_gather(outputs, self._metadata, plain.dtype)[0]
        return built
