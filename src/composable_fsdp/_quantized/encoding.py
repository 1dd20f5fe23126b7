"""A trainable subclass around one plain weight, which says how it wants to be gathered.

It does so with FSDP2's `fsdp_pre_all_gather` and `fsdp_post_all_gather`. The plain weight is what is sharded
and stepped. Where a gather sends a message, the subclass encodes each local shard first, as float8 training
does in one byte an element. Anywhere else the module gets the subclass around the full weight, as in one
process. Under the `fsdp2` adapter the hooks always run, as they do in FSDP2.
"""

import functools
import inspect
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, cast

import torch
from torch import Tensor, nn

from .._errors import ShardingError
from .._layout import Cut, Layout
from .._options import MixedPrecision
from .._runtime.buckets.adapter import ASSEMBLED
from .._torch.dtensor import is_dtensor
from .._torch.tensors import (
    NO_TORCH_FUNCTION,
    Unobserved,
    is_dense,
    make_wrapper,
    on_own_storage,
    renew_versions,
)
from .._transport.storage import BucketSpec, ReusedTensors, Shards, Unsharded
from .._xla.devices import is_lazy

HOOKS = "fsdp_pre_all_gather", "fsdp_post_all_gather"


def speaks_protocol(param: Tensor) -> bool:
    return hasattr(param, "fsdp_pre_all_gather") and not is_dtensor(param)


@dataclass(eq=False)
class Wrapping:
    """The `Adapter` of such a parameter where nothing is encoded. It holds none of the parameter's values."""

    kind: Any
    names: tuple[str, ...]
    """Its inner tensors. Each holds the whole weight, and only the first is stored."""
    context: Any
    """From `__tensor_flatten__`, or the other attributes of a subclass that can't be unflattened."""
    counts_writes: ClassVar[bool] = True

    @staticmethod
    def of(param: Any) -> "Wrapping | None":
        """A trained subclass without hooks has one too, since a program may set them after sharding."""
        may_get_hooks = param.requires_grad and hasattr(param, "__tensor_flatten__") and not is_dtensor(param)
        if not (speaks_protocol(param) or may_get_hooks):
            return None
        if _can_unflatten(cast(type, type(param))):
            names, context = param.__tensor_flatten__()
        else:
            names = [name for name, value in vars(param).items() if isinstance(value, Tensor)]
            context = {key: value for key, value in vars(param).items() if key not in (*names, "_is_param")}
        if not names or (len(names) > 1 and not param.requires_grad):  # A frozen one is packed as it is.
            return None
        for inner in (getattr(param, name) for name in names):
            if not is_dense(inner) or (inner.shape, inner.dtype) != (param.shape, param.dtype):
                return None
        return Wrapping(type(param), tuple(names), context)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Wrapping":
        return self

    def __str__(self) -> str:
        return str(self.kind.__name__)

    @property
    def hooks_are_optional(self) -> bool:
        """torchao's float8 layers cast a weight that arrives without its hooks, with the same result."""
        return bool(self.kind.__module__.startswith("torchao.float8."))

    @torch.no_grad()
    def holds_one_weight(self, param: Tensor) -> bool:
        """Whether its inner tensors are equal, and an update keeps them so. The parts of a sum would not."""
        first, *others = (getattr(param, name) for name in self.names)
        if not others:
            return True
        if not (param.is_meta or all(map(first.equal, others))):
            return False
        probe = self.around(torch.ones(param.shape, dtype=param.dtype, device="cpu"))
        probe.add_(1)
        return all(getattr(probe, name).eq(2).all() for name in self.names)

    def around(self, plain: Tensor, *, is_written: bool = True) -> Any:
        """A write reaches each inner tensor in turn, so then all but the first must be copies."""
        if self.kind is Tensor:
            return plain.detach()
        first, *others = self.names
        if others and is_written and plain.storage_offset():  # A subclass may insist on equal offsets.
            plain = on_own_storage(plain)
        inner = {first: plain} | {name: plain.clone() if is_written else plain.detach() for name in others}
        if _can_unflatten(self.kind):
            return self.kind.__tensor_unflatten__(inner, self.context, plain.shape, plain.stride())
        built = make_wrapper(
            self.kind, plain.shape, strides=plain.stride(), dtype=plain.dtype, device=plain.device
        )
        vars(built).update(self.context | inner)
        return built

    def inside(self, tensor: Tensor) -> Tensor:
        is_wrapped = self.kind is not Tensor and isinstance(tensor, self.kind)
        return getattr(tensor, self.names[0]).detach() if is_wrapped else tensor

    def _build(self, plain: Tensor) -> Tensor:
        built: Tensor = self.around(plain, is_written=False)
        return built

    # The `Adapter` protocol

    def assemble(self, plain: Tensor) -> Tensor:
        built: Tensor = _Assemble.apply(plain, self)
        return built

    def take_apart(self, tensor: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]] | None:
        return _without_memory(tensor, self._build)

    def plain_gradient(self, full: Tensor) -> Tensor:
        return full

    def full_gradient(self, plain: Tensor) -> Tensor:
        return plain


PLAIN = Wrapping(Tensor, (), None)
"""For a plain parameter on whose `_local_tensor` a program has set gather hooks."""


@functools.cache
def _can_unflatten(kind: Any) -> bool:
    """FSDP2 never unflattens, so it also takes a subclass whose method lacks some of the four arguments."""
    try:
        inspect.signature(kind.__tensor_unflatten__).bind("inner tensors", "context", "size", "stride")
    except (AttributeError, TypeError):
        return False
    return True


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
    tensor = torch.empty(0, dtype=dtype, device=memory.device).set_(memory.untyped_storage(), *geometry)
    return tensor.data  # `set_` has counted as a write, and this has a version counter of its own.


class _Assembled(Tensor):
    """Computes as a plain tensor does. Its type shows a weight among all that autograd saves."""

    __torch_function__ = NO_TORCH_FUNCTION


def as_assembled(plain: Tensor) -> Tensor:
    """For an `Adapter` whose module gets a plain tensor."""
    return Tensor._make_subclass(_Assembled, plain.data)


def _byte_offset(tensor: Tensor) -> int:
    return int(tensor.storage_offset()) * tensor.itemsize


def _without_memory(
    tensor: Any, build: Callable[[Tensor], Tensor]
) -> tuple[Tensor, Callable[[Tensor], Tensor]] | None:
    """The plain weight under a view of what `build` has made of it, and a function that rebuilds the view.

    The function takes another plain weight. It keeps neither this one alive, nor what a hook has decoded.
    """
    base = tensor if tensor._base is None else tensor._base
    weight = vars(base)[ASSEMBLED]
    is_plain = type(base) is _Assembled
    if not (is_plain or _can_unflatten(cast(type, type(tensor)))) or is_lazy(weight.device):
        return None
    names, context = (["data"], None) if is_plain else tensor.__tensor_flatten__()
    inner, places = {name: getattr(tensor, name) for name in names}, {}
    for name, piece in list(inner.items()):
        full = getattr(base, name, None)
        if full is not None and is_dense(piece) and piece.untyped_storage() is full.untyped_storage():
            places[name] = piece.dtype, _byte_offset(piece) - _byte_offset(full), piece.shape, piece.stride()
            del inner[name]
    kind, outer = type(tensor), (tensor.shape, tensor.stride())

    def again(plain: Tensor) -> Tensor:
        with torch.no_grad():
            rebuilt, moved = build(plain.detach()), {}
        for name, (dtype, at, shape, strides) in places.items():
            full = getattr(rebuilt, name)
            moved[name] = _on(full, dtype, (_byte_offset(full) + at) // dtype.itemsize, shape, strides)
        view: Tensor = (
            moved["data"] if is_plain else kind.__tensor_unflatten__(inner | moved, context, *outer)
        )
        return view

    return (weight, again) if places else None


def takes_padding(hook: Callable[..., Any]) -> bool:
    """Only the longer form of `fsdp_pre_all_gather` learns the full size, and so can pad a short shard."""
    return len(inspect.signature(hook).parameters) > 2


class _EncodedUnsharded(Unsharded):
    """One parameter, gathered in another form. Its tensor has the shape and the memory, but no values."""

    has_values = False

    @functools.cached_property
    def tensors(self) -> ReusedTensors:
        with Unobserved():
            tensors = ReusedTensors([self.flat[0].expand(self.layout.cuts[0].shape).data])
        renew_versions(tensors)
        return tensors


class Encoding(Wrapping):
    """The `Adapter` where local shards are encoded.

    Its plain weight has no values of its own: it only points to the gathered bytes.
    """

    def __init__(
        self,
        like: Wrapping,
        cut: Cut,
        mesh: Any,
        module: nn.Module,
        precision: MixedPrecision,
        attributes: dict[str, Any],
        refresh: Callable[[Tensor], None] | None,
    ) -> None:
        """`attributes` is what the program sets on `_local_tensor`, such as a precomputed scale.

        With `refresh` the hooks get what FSDP2 gives them, and it is told of each shard first. Without, the
        shard is cast to the dtype that the module computes in, which is what a subclass would encode if it
        had no hooks.
        """
        super().__init__(like.kind, like.names, like.context)
        self._cut, self._mesh, self._module, self._precision = cut, mesh, weakref.ref(module), precision
        self._attributes, self._refresh = attributes, refresh
        self._outputs: dict[int, tuple[torch.dtype, int, tuple[int, ...]]] = {}
        self._metadata: Any = None
        """From the latest gather. An earlier gather is reused only if the weight has not changed since."""

    def _as_subclass(self, local_shard: Tensor) -> Any:
        local = self.around(local_shard, is_written=False)
        vars(local).update({key: value for key, value in self._attributes.items() if key not in self.names})
        return local

    def _before_gather(self, shard: Tensor, device: torch.device, dtype: torch.dtype) -> Sequence[Tensor]:
        if self._refresh:
            self._refresh(shard)
        local_shard = shard.to(device, shard.dtype if self._refresh else dtype, non_blocking=True)
        cut, local, arguments = self._cut, self._as_subclass(local_shard), [self._mesh]
        if takes_padding(local.fsdp_pre_all_gather):
            precision = replace(self._precision, param_dtype=dtype)
            arguments += [torch.Size(cut.shape), cut.strides, self._module(), precision]

        with torch.no_grad():
            inputs, self._metadata = local.fsdp_pre_all_gather(*arguments)
        if others := [type(each).__name__ for each in inputs if not isinstance(each, Tensor)]:
            raise ShardingError(
                f"{self}.fsdp_pre_all_gather returned a {others[0]}, and only tensors can be "
                "gathered. Have it return tensors, or keep the weight in a plain Parameter."
            )
        padded = tuple(cut.shard_shape(0))
        if local_shard.shape != padded and any(each.shape != padded for each in inputs):
            raise ShardingError(
                f"{self}.fsdp_pre_all_gather got a shard of shape {tuple(local_shard.shape)}, and must pad "
                f"what it returns to {padded}, so that all ranks send as much."
            )
        return [self.inside(each).to(device) for each in inputs]

    def _after_gather(self, outputs: Sequence[Tensor], plain: Tensor) -> Tensor:
        cut = self._cut
        local = self._as_subclass(plain.new_empty(()).expand(cut.shard_shape(0)))
        built: Tensor = local.fsdp_post_all_gather(tuple(outputs), self._metadata, plain.dtype)[0]
        if built.shape != cut.shape:  # It is flat, or has the padding.
            built = built.as_strided(cut.shape, cut.strides)
        return as_assembled(built) if type(built) is Tensor else built

    def encode(self, shards: Shards, device: torch.device) -> Shards:
        """Collective, if the subclass makes it so. What this rank sends in place of `shards`."""
        cut, inputs = (
            self._cut,
            self._before_gather(shards.local_shards[0], device, shards.spec.compute_dtype),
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

    def as_unsharded(self, gathered: Unsharded, spec: BucketSpec) -> Unsharded:
        return _EncodedUnsharded(gathered.flat.view(spec.compute_dtype), spec.layout)

    def _build(self, plain: Tensor) -> Tensor:
        outputs = [
            _on(plain, dtype, (_byte_offset(plain) + offset) // dtype.itemsize, shape)
            for _, (dtype, offset, shape) in sorted(self._outputs.items())
        ]
        if self._refresh:  # FSDP2's outputs start their storage, and hooks rely on that.
            outputs = [output.clone() if output.storage_offset() else output for output in outputs]
        return self._after_gather(outputs, plain)


class LoneEncoding(Encoding):
    """For a rank that shares its shards with no other. Nothing is sent between the two hooks."""

    def __init__(self, shard: Callable[[], Tensor], *arguments: Any) -> None:
        super().__init__(*arguments)
        self._shard = shard

    def _build(self, plain: Tensor) -> Tensor:
        inputs = self._before_gather(self._shard(), plain.device, plain.dtype)
        return self._after_gather(inputs, plain)
