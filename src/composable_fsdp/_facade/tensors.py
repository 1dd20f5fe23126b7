"""The DTensor facade: makes sharded tensors look like DTensors to programs that were written for FSDP2.

Note [DTensor facade]: a tensor whose `ShardSpec` has a `FacadeSpec` stays our own type, with our rules, and
has DTensor's attributes besides. It can't be a subclass: Python won't turn a `Parameter` into a class with
more slots, and a new object would lose its ties and its optimizer. So it answers `isinstance` through
`__class__`, as proxies do.

A result that can't stay sharded, such as a norm, is computed at once as a full tensor. But a program may go
on with its `to_local()`, as in a sum of squares that it reduces by hand. So a result remembers the operations
that led to it, without their values. When asked for its placements, it has torch repeat them on DTensors on
the meta device.
"""

import functools
import math
from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor, nn

from .._errors import ShardingError
from .._tensor.sharded import ShardedTensor
from .._tensor.spec import FacadeSpec
from .._tensor.views import ShardedView, replay, source_of
from .._torch.autograd import version_of
from .._torch.dtensor import (
    dispatches_proxies,
    dtensor_from,
    dtensor_spec,
    dtensor_type,
    insist_on_dispatch,
    is_dtensor,
    local_shape,
    sharded_along,
    share_of,
)
from .._torch.modules import never_compiled, untraced
from .._torch.tensors import (
    Operator,
    class_slot,
    is_compiler_looking,
    on_own_storage,
    tensors_in,
    without_torch_function,
)
from . import nf4

_DERIVATION, _LOCAL = "_fsdp_derivation", "_fsdp_local"
_NORMS = torch.ops.aten._foreach_norm.Scalar


_MOST_DEPTH = 64
"""A running sum would otherwise remember every step of the run."""


@dataclass(slots=True)
class Given:
    """An operand whose placements are known. Without a `facade` it is a plain tensor."""

    facade: FacadeSpec | None
    shape: torch.Size
    dtype: torch.dtype

    def on_meta(self) -> Tensor:
        if self.facade is None:
            return torch.empty(self.shape, dtype=self.dtype, device="meta")
        mesh, placements = self.facade.mesh, self.facade.placements if self.shape else self.facade.replicated
        local = torch.empty(local_shape(self.shape, mesh, placements), dtype=self.dtype, device="meta")
        return dtensor_from(local, mesh, placements, self.shape)


class Call:
    """An operation, with a `Given` or a `Derivation` for each tensor among its arguments."""

    __slots__ = ("_args", "_func", "_kwargs", "_results", "depth")

    def __init__(self, func: Callable[..., Any], args: Any, kwargs: Any, depth: int) -> None:
        self._func, self._args, self._kwargs, self.depth = func, args, kwargs, depth
        self._results: list[Any] | None = None
        if depth > _MOST_DEPTH:
            self.results()

    def results(self) -> list[Any]:
        """Repeats the operation on the meta device, once.

        One that torch can't repeat, such as a move to a device, keeps its first operand's placements.
        """
        if self._results is None:
            args, kwargs = mapped(_on_meta, self._args, self._kwargs, {Given, Derivation, Tensor})
            try:
                with torch.no_grad():
                    result = self._func(*args, **kwargs)
            except Exception:
                result = args[0] if args else None
            self._results = list(result) if isinstance(result, list | tuple) else [result]
            self._args, self._kwargs, self.depth = (), {}, 0
        return self._results


@dataclass(slots=True)
class Derivation:
    """Where a computed tensor came from: it is result `number` of `call`.

    If repeating the call gives no DTensor of that shape, the tensor counts as replicated.
    """

    call: Call
    number: int
    facade: FacadeSpec
    shape: torch.Size
    dtype: torch.dtype

    def on_meta(self) -> Tensor:
        found = self.call.results()[self.number : self.number + 1]
        if found and is_dtensor(found[0]) and found[0].shape == self.shape:
            return cast(Tensor, found[0])
        return Given(
            self.facade._replace(placements=self.facade.replicated), self.shape, self.dtype
        ).on_meta()


def _on_meta(value: Any) -> Any:
    return torch.empty_like(value, device="meta") if type(value) is Tensor else value.on_meta()


def mapped(convert: Callable[[Any], Any], args: Any, kwargs: Any, only: Container[type]) -> tuple[Any, Any]:
    """Converts the arguments of these types, also in lists. `map_instances` is slow on long ones."""

    def each(value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)([convert(item) if type(item) in only else item for item in value])
        return convert(value) if type(value) in only else value

    return tuple(map(each, args)), {key: each(value) for key, value in kwargs.items()}


def local_of_full(full: Tensor, mesh: Any, placements: tuple[Any, ...]) -> Tensor:
    """This rank's local tensor, if `full` had these placements.

    For a `Shard` it is a view. For a partial sum the ranks get equal terms, which add up to `full`.
    """
    cuts = [(dim, cut) for dim, at in enumerate(placements) if (cut := sharded_along(at))]
    local = full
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


def facade_of(tensor: object) -> FacadeSpec | None:
    attributes = getattr(tensor, "__dict__", {})
    place = attributes.get("_sharding") or attributes.get(_DERIVATION)
    facade: FacadeSpec | None = place and place.facade
    return facade


def has_local_shard(tensor: Tensor) -> bool:
    """Whether `tensor` has a local shard of its own that a placement can describe: no view, and no scalar."""
    return isinstance(tensor, ShardedTensor) and type(tensor) is not ShardedView and tensor.ndim > 0


def _facade_property(
    getter: Callable[[Any, FacadeSpec], Any], of_nf4: Callable[[Tensor], Any] | None = None
) -> property:
    def get(tensor: Tensor) -> Any:
        if (facade := facade_of(tensor)) is None:
            if of_nf4 and nf4.mesh_of(tensor) is not None:
                return of_nf4(tensor)
            raise AttributeError(f"A {type(tensor).__name__} is no DTensor.")
        return getter(tensor, facade)

    return property(get)


def _derivation_of(value: Any) -> Any:
    if type(value) is Computed:
        return vars(value)[_DERIVATION]
    if type(value) is ShardedView:
        call = Call(functools.partial(replay, value.steps), [_derivation_of(value.source)], {}, 1)
        return Derivation(call, 0, cast(FacadeSpec, facade_of(value)), value.shape, value.dtype)
    return Given(facade_of(value), value.shape, value.dtype) if isinstance(value, Tensor) else value


def _placements(tensor: Any, facade: FacadeSpec) -> tuple[Any, ...]:
    return (
        facade.placements if has_local_shard(tensor) else tuple(_derivation_of(tensor).on_meta().placements)
    )


def _local(tensor: Any, facade: FacadeSpec) -> Tensor:
    """The facade's `to_local()`. It shares the tensor's memory wherever FSDP2's would."""
    if has_local_shard(tensor):
        return _TO_LOCAL(tensor)
    if isinstance(tensor, Computed):
        return _local_of_computed(tensor, facade)
    if (placements := _placements(tensor, facade)) == facade.replicated or not source_of(tensor).ndim:
        return cast(Tensor, tensor.full_tensor())
    local_shard = _local(tensor.source, facade)
    real = dtensor_from(
        local_shard if local_shard.requires_grad else on_own_storage(local_shard),
        *facade[:2],
        tensor.source.shape,
    )
    return cast(Tensor, tensor.replay(real).redistribute(placements=placements).to_local())


def _local_of_computed(tensor: Tensor, facade: FacadeSpec) -> Tensor:
    """The local tensor is kept until `tensor` changes, so a program can reduce it in place and ask again."""
    if tensor.requires_grad:
        return local_of_full(_plain(tensor), facade.mesh, _placements(tensor, facade))
    full = _plain(tensor).detach()
    version = None if full.is_inference() else version_of(full)
    if _LOCAL not in vars(tensor) or vars(tensor)[_LOCAL][0] != version:
        vars(tensor)[_LOCAL] = version, local_of_full(full, facade.mesh, _placements(tensor, facade))
    return cast(Tensor, vars(tensor)[_LOCAL][1])


@torch.no_grad()
def _local_tensor(tensor: Any, facade: FacadeSpec) -> Tensor:
    if isinstance(tensor, nn.Parameter) and has_local_shard(tensor) and (owner := vars(tensor).get("_owner")):
        return cast(Tensor, owner.show())
    return _local(tensor, facade)


def _set_local(tensor: Tensor, local: Tensor) -> None:
    if not (facade := facade_of(tensor)) or not has_local_shard(tensor):
        raise AttributeError("Only a parameter's or a gradient's _local_tensor can be assigned.")
    tensor.data = dtensor_from(local.detach(), facade.mesh, facade.placements, tensor.shape)


def as_real(tensor: Tensor) -> Tensor:
    """A real DTensor with the values of a tensor that has the facade, and no gradient."""
    facade = facade_of(tensor)
    assert facade is not None
    with torch.no_grad():
        local = _local(tensor, facade)
    local = on_own_storage(local) if has_local_shard(tensor) and not local.is_meta else local.detach()
    return dtensor_from(local, facade.mesh, _placements(tensor, facade), tensor.shape)


def as_operand(tensor: Any) -> Any:
    """A real DTensor for torch to compute with: on the local shard if possible, or else gathered."""
    facade = cast(FacadeSpec, facade_of(tensor))
    is_recorded = tensor.requires_grad and torch.is_grad_enabled()
    if has_local_shard(tensor) and tensor._sharding.fits_placements and not is_recorded:
        return as_real(tensor)
    return dtensor_from(tensor.full_tensor(), facade.mesh, facade.replicated, tensor.shape)


def _redistribute(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    return as_operand(tensor).redistribute(*args, **kwargs)


def _to_local(tensor: Any, *, grad_placements: object = None) -> Tensor:
    return _local(tensor, facade) if (facade := facade_of(tensor)) else _TO_LOCAL(tensor)


def _full_tensor(tensor: ShardedTensor, *, grad_placements: Any = None) -> Tensor:
    """The facade's `full_tensor()`.

    The ranks' gradients are averaged, or summed where `grad_placements` says that they are partial.
    """
    full, facade = _GATHER(tensor), facade_of(tensor)
    if facade and grad_placements and full.requires_grad:
        summed = (
            size for size, at in zip(facade.mesh.shape, grad_placements, strict=True) if at.is_partial("sum")
        )
        full.register_hook(functools.partial(torch.mul, other=math.prod(summed)))
    return full


def _shown_class(tensor: ShardedTensor) -> type:
    sharding = None if torch.compiler.is_dynamo_compiling() else tensor.__dict__.get("_sharding")
    is_shown = sharding is not None and sharding.facade and not is_compiler_looking()
    return dtensor_type() if is_shown else type(tensor)


def _reduce_ex(tensor: ShardedTensor, protocol: Any) -> Any:
    if facade_of(tensor) and has_local_shard(tensor) and tensor._sharding.fits_placements:
        return as_real(tensor).__reduce_ex__(protocol)
    return _PICKLE(tensor, protocol)


_TO_LOCAL, _GATHER, _PICKLE = ShardedTensor.to_local, ShardedTensor.full_tensor, ShardedTensor.__reduce_ex__
_MEMBERS: dict[str, Any] = {
    "device_mesh": _facade_property(lambda _, facade: facade.mesh, nf4.mesh_of),
    "placements": _facade_property(_placements),
    "redistribute": _facade_property(lambda tensor, _: functools.partial(_redistribute, tensor)),
    "to_local": _to_local,
    "_local_tensor": _facade_property(_local_tensor, nf4.own_rows).setter(_set_local),
    "_spec": _facade_property(
        lambda tensor, facade: dtensor_spec(facade.mesh, _placements(tensor, facade), tensor)
    ),
}


class Computed(Tensor):
    """A full tensor, such as a norm, that was computed only from tensors with the facade.

    FSDP2 would give a DTensor. This is a plain tensor but for DTensor's attributes, so it also mixes with
    plain ones.
    """

    __class__ = property(lambda tensor: type(tensor) if is_compiler_looking() else dtensor_type())

    @classmethod
    @untraced
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _compute(func, args, kwargs or {})

    @untraced
    def to(self, *args: Any, **kwargs: Any) -> Tensor:
        """torch's clipping moves each parameter's norm to the device that it is on already."""
        if not kwargs and len(args) == 1 and type(args[0]) is torch.device:
            with without_torch_function():
                if args[0] == self.device:
                    return self
        return Tensor.to(self, *args, **kwargs)

    def full_tensor(self, *, grad_placements: Any = None) -> Tensor:
        """A copy, since programs go on to change it in place, as when they reduce a norm over a pipeline."""
        return _plain(self).clone()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(_plain(self))

    def __format__(self, spec: str) -> str:
        return format(_plain(self), spec)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.detach().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _plain(self).detach().__reduce_ex__(protocol)


_NOT_COMPUTED = {*torch.overrides.get_default_nowrap_functions(), torch.autograd.grad}


@never_compiled
def _compute(func: Any, args: Any, kwargs: Any) -> Any:
    with without_torch_function():
        operands = tensors_in(args, kwargs)
        kinds = set(map(type, operands))
        if any(issubclass(kind, ShardedTensor) for kind in kinds):
            args, kwargs = _with_computed(_plain, args, kwargs)
            return func(*args, **kwargs)
        if dtensor_type() in kinds:
            args, kwargs = _with_computed(_real_replica, args, kwargs)
        result = func(*args, **kwargs)
        if func not in _NOT_COMPUTED and (facade := _common_facade(operands)):
            _mark(result, facade, operands, func, args, kwargs)
        return result


def _with_computed(convert: Callable[[Any], Tensor], args: Any, kwargs: Any) -> tuple[Any, Any]:
    return mapped(convert, args, kwargs, only={Computed})


def _plain(tensor: Tensor) -> Tensor:
    return tensor.as_subclass(Tensor)


def _real_replica(tensor: Computed) -> Tensor:
    """`tensor` as a replicated DTensor. A scalar stays plain, since DTensor takes that beside any mesh."""
    facade = cast(FacadeSpec, facade_of(tensor))
    plain = _plain(tensor)
    return dtensor_from(plain, facade.mesh, facade.replicated, plain.shape) if plain.ndim else plain


def _common_facade(operands: list[Tensor]) -> FacadeSpec | None:
    """The first facade among the operands, or None if one of them is plain and not a scalar."""
    found = None
    for operand in operands:
        if type(operand) is Computed:
            found = found or vars(operand)[_DERIVATION].facade
            continue
        facade = None if type(operand) is Tensor else facade_of(operand)
        if facade is None and operand.ndim:
            return None
        found = found or facade
    return found


def _mark(result: Any, facade: FacadeSpec, operands: list[Tensor], func: Any, args: Any, kwargs: Any) -> None:
    """Each plain result becomes `Computed`, and an operand that was changed in place is marked anew."""
    given, call = set(map(id, operands)), None
    in_place = getattr(func, "__name__", "").endswith("_")
    for number, tensor in enumerate(result if isinstance(result, list | tuple) else [result]):
        if (type(tensor) is Computed and in_place) if id(tensor) in given else type(tensor) is Tensor:
            if call is None:
                depth = max(
                    [vars(t)[_DERIVATION].call.depth for t in operands if type(t) is Computed], default=0
                )
                kinds = set(map(type, operands))
                if not [t for t in operands if type(t) is Tensor and (t.ndim or t.requires_grad)]:
                    kinds.discard(Tensor)  # Numbers cost nothing to keep, and clipping stacks many.
                call = Call(func, *mapped(_derivation_of, args, kwargs, kinds), depth + 1)
            derivation = Derivation(call, number, facade, tensor.shape, tensor.dtype)
            class_slot.__set__(tensor, Computed)
            vars(tensor)[_DERIVATION] = derivation
            vars(tensor).pop(_LOCAL, None)


def give_facade_to_result(result: Any, func: Operator, args: Any, kwargs: Any) -> None:
    """Outside the model's own computation, a plain result of tensors with the facade becomes `Computed`."""
    if func is _NORMS and set(map(type, args[0])) == {ShardedTensor}:
        _mark_norms(result, args, kwargs)
        return
    operands = tensors_in(args, kwargs)
    sharded = next((operand for operand in operands if isinstance(operand, ShardedTensor)), None)
    if (
        sharded is not None
        and not sharded._sharding.runtime.computing()
        and (facade := _common_facade(operands))
    ):
        _mark(result, facade, operands, func, args, kwargs)


def _mark_norms(norms: list[Tensor], args: Any, kwargs: Any) -> None:
    """A norm's placements follow from its tensor's, so neighbours with one facade share one `Derivation`."""
    tensors, *options = args
    last = derivation = None
    if tensors[0]._sharding.runtime.computing():
        return
    for tensor, norm in zip(tensors, norms, strict=True):
        facade = tensor._sharding.facade
        if facade is None:
            continue
        if (kind := (facade, tensor.ndim > 0, norm.dtype)) != last:
            call = Call(_NORMS, ([Given(facade, tensor.shape, tensor.dtype)], *options), kwargs, 1)
            last, derivation = kind, Derivation(call, 0, facade, norm.shape, norm.dtype)
        class_slot.__set__(norm, Computed)
        vars(norm)[_DERIVATION] = derivation


def make_plain_parameter(tensor: Computed) -> None:
    """Turns `nn.Parameter(computed)`, which keeps the subclass, into a plain `Parameter`.

    It stays the same object, and so keeps its ties.
    """
    class_slot.__set__(tensor, nn.Parameter)
    del vars(tensor)[_DERIVATION]
    vars(tensor).pop(_LOCAL, None)


def install() -> None:
    if not dispatches_proxies():
        insist_on_dispatch(ShardedTensor)
        if not dispatches_proxies():
            raise ShardingError(
                f"torch {torch.__version__} would compute with our parameters as if they were real DTensors, "
                "which gives wrong results. Use composable_fsdp.fully_shard, or upgrade composable-fsdp."
            )
    own = {"full_tensor": _full_tensor, "__reduce_ex__": _reduce_ex, "_shown_class": property(_shown_class)}
    for kind, members in ((ShardedTensor, _MEMBERS | own), (Computed, _MEMBERS)):
        for name, member in members.items():
            setattr(kind, name, member)
