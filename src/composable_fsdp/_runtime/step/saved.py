"""Gathered weights in the autograd graph: tied to their parameters, and never held by it.

Autograd saves only where a weight came from, and backward gathers it again.
"""

import contextlib
import functools
import operator
import weakref
from collections.abc import Callable, Sequence
from types import NoneType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._quantized.packing import ASSEMBLED
from ..._torch.autograd import (
    CastNode,
    accumulates_all,
    base_of,
    gradient_hooks,
    in_functorch,
    is_checkpoints_hook,
    passing_on,
    push_saved_tensor_hooks,
    run_when_ready,
    running_node,
    saved_tensor_hooks,
    saved_tensor_hooks_allowed,
    version_of,
)
from ..._torch.modules import untraced
from ..._torch.tensors import make_subclass, native_grad_fn, replay_view
from ..._transport.storage import Unsharded
from .weights import CastWeight, FrozenWeight, Weight, WeightOrigin, as_computed

Hooks = tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]]


class Gather(torch.autograd.Function):
    """Ties weights to their parameters. Full gradients pass through; see Note [No hooks on outputs].

    Autograd would cast each gradient to its parameter's dtype. So one that only our hook on the accumulator
    would see goes straight to its bucket, in the dtype that it was computed in.
    """

    @staticmethod
    def forward(ctx: Any, weights: list[Weight], *params: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.origins = weights[0].origin, [weight.bucket_index for weight in weights]
        ctx.weights = list(map(weakref.ref, weights))
        spares_casts = weights[0].dtype != params[0].dtype and all(map(_is_leaf, params))
        ctx.params = list(map(weakref.ref, params)) if spares_casts else None
        return tuple(weights)

    @staticmethod
    @untraced
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        origin, indices = ctx.origins
        if origin.bucket.adapters:
            grads = tuple(map(origin.for_autograd, indices, grads))
        elif ctx.params and accumulates_all() and not origin.bucket.retired:
            params: list[Any] = list(map(weakref.ref.__call__, ctx.params))
            # A parameter may have been dropped, frozen or given a hook since the forward.
            are_trained = NoneType not in map(type, params) and all(map(_requires_grad, params))
            if are_trained and not any(map(gradient_hooks, params)):
                origin.on_plain_gradients(origin.bucket, indices, grads)
                return (None,) * (1 + len(grads))
        return None, *grads


_is_leaf, _requires_grad = operator.attrgetter("is_leaf"), operator.attrgetter("requires_grad")


def expose(
    origin: WeightOrigin,
    full: Unsharded,
    indices: Sequence[int],
    params: Sequence[Tensor],
    *,
    record: bool,
    autocast: bool,
    earlier: dict[int, Tensor] | None = None,
) -> list[Weight]:
    """Weights for some parameters of one bucket.

    `record` ties them to the parameters in autograd, by way of any `earlier` weights.
    """
    tensors, weights = full.tensors, []
    trainable, inputs = [], []
    for index, param in zip(indices, params, strict=True):
        needs_grad = param.requires_grad
        frozen = autocast and not needs_grad and param.is_floating_point()
        copied = index in origin.bucket.reordered
        tensor = as_computed(tensors[index], param) if copied else tensors[index]
        weight: Weight = make_subclass(FrozenWeight if frozen else Weight, tensor)
        weight.origin, weight.bucket_index, weight.__dict__ = origin, index, param.__dict__
        weights.append(weight)
        if copied:
            origin.copies.append(weight)
        if needs_grad and record:
            tied_to = earlier.get(index, param) if earlier else param
            if gradient_hooks(param):
                # Beside others it would get a call with no gradient when it is not used.
                _tie([weight], [tied_to])
            else:
                trainable.append(weight)
                inputs.append(tied_to)
    if trainable:
        _tie(trainable, inputs)
    return weights


def _tie(weights: list[Weight], params: Sequence[Tensor]) -> None:
    first = Gather.apply(weights, *params)[0]
    if not weights[0].origin.handle.is_fixed:
        run_when_ready(native_grad_fn.__get__(first))


def inputs_of_running_node() -> dict[WeightOrigin, dict[int, Tensor]]:
    """The weights that were given to the custom `Function` whose backward is running.

    Adjoint methods and hand-written checkpointing call a module again, and ask `autograd.grad` for these.
    """
    node: Any = running_node()
    found: dict[WeightOrigin, dict[int, Tensor]] = {}
    if not isinstance(node, torch.autograd.function.BackwardCFunction):
        return found
    edges = [(gather, output) for gather, output in node.next_functions if hasattr(gather, "origins")]
    saved = {}
    with contextlib.suppress(RuntimeError):  # under torch's own checkpoint they can be had only once
        tensors = [tensor for tensor in node.saved_tensors if tensor is not None] if edges else []
        saved = {(native_grad_fn.__get__(tensor), tensor.output_nr): tensor for tensor in tensors}
    for gather, output in edges:
        weight = saved.get((gather, output), gather.weights[output]())
        if weight is not None:
            origin, indices = gather.origins
            found.setdefault(origin, {})[indices[output]] = weight
    return found


def _modified(what: str) -> RuntimeError:
    return RuntimeError(
        "one of the variables needed for gradient computation has been modified by an inplace "
        f"operation: {what}"
    )


class SavedWeight:
    """What autograd keeps of a view of a weight, or of a cast of one: enough to make it again in backward."""

    __slots__ = ("dtype", "edits", "filling", "geometry", "index", "origin", "signs", "version")

    def __init__(self, tensor: Tensor, base: Tensor, origin: WeightOrigin, index: int) -> None:
        self.origin, self.index, self.dtype = origin, index, tensor.dtype
        self.geometry: Any = None
        self.signs: tuple[bool, bool] | None = None
        """Whether the view is conjugated, and whether it is negated. Neither shows in its strides."""
        if tensor is not base:
            if origin.is_lazy:
                self.geometry = tensor  # It has no true strides, and to hold it costs no memory.
            else:
                self.geometry = tensor.shape, tensor.stride(), tensor.storage_offset() - base.storage_offset()
                if tensor.is_conj() or tensor.is_neg():
                    self.signs = tensor.is_conj(), tensor.is_neg()
        handle, param = origin.handle, origin.bucket.params[index]()
        self.version, self.filling = None if param is None else version_of(param), None
        if handle.unsharded and type(base) is Weight and index not in origin.bucket.reordered:
            self.filling, self.edits = handle.unsharded[origin.position].filling, version_of(base)
        if (loan := handle.loan) and loan.current() not in loan.borrowers:
            loan.extend()
            handle.residents.has_side_streams = True


class SavedAssembly(NamedTuple):
    """As `SavedWeight`, for a view of what an adapter has assembled."""

    plain: SavedWeight
    wrap: Callable[[Tensor], Tensor]


def _as_saved_assembly(tensor: Tensor, weight: Weight) -> SavedAssembly | None:
    origin, index = weight.origin, weight.bucket_index
    if (found := origin.bucket.adapters[index].take_apart(tensor)) is None:
        return None
    plain, wrap = found
    if plain.dtype != weight.dtype or plain.untyped_storage() is not weight.untyped_storage():
        return None
    return SavedAssembly(SavedWeight(plain, weight, origin, index), wrap)


def as_saved_weight(tensor: Tensor) -> SavedWeight | SavedAssembly | None:
    base = base_of(tensor)
    base = tensor if base is None else base
    if isinstance(base, Weight):
        if tensor is not base and base.bucket_index in base.origin.assigned:
            return None  # a view of other memory, which it keeps
        if tensor.dtype == base.dtype and (base.origin.reshards or type(base) is CastWeight):
            return SavedWeight(tensor, base, base.origin, base.bucket_index)
    elif type(base) is not Tensor and isinstance(weight := vars(base).get(ASSEMBLED), Weight):
        return _as_saved_assembly(tensor, weight)
    elif type(node := base.grad_fn) is CastNode and node is not None:
        producer, output = node.next_functions[0]
        origins = getattr(producer, "origins", None)
        if origins and tensor.dtype == base.dtype and base.is_contiguous() and not version_of(base):
            origin, indices = origins
            if base.device == origin.handle.buckets[0].topologies[0].device:
                return SavedWeight(tensor, base, origin, indices[output])
    return None


@untraced
def _pack(dtype: torch.dtype | None, outer: Hooks | None, tensor: Tensor) -> Any:
    """Turns a saved tensor into what `unpack` takes. All but weights go to the `outer` hooks.

    It runs for each activation, so it asks little. If all weights have one `dtype`, an activation of that
    dtype is not a cast of one.
    """
    base: Any = base_of(tensor)
    if base is None:
        base = tensor
    if type(base) is Weight and tensor.dtype is base.dtype and not base.origin.assigned:
        if base.origin.reshards:
            return SavedWeight(tensor, base, base.origin, base.bucket_index)
    elif type(base) is Tensor:  # an activation, unless it is a cast of a weight
        node: Any = None if base.dtype is dtype else base.grad_fn
        is_cast = type(node) is CastNode and hasattr(node.next_functions[0][0], "origins")
        if is_cast and (saved := as_saved_weight(tensor)):
            return saved
    elif saved := as_saved_weight(tensor):
        return saved
    if outer:
        return functools.partial(outer[1], outer[0](tensor))
    # An output that held itself would leak. Autograd refuses an inference tensor before it calls this.
    return tensor.detach(), version_of(tensor)


@untraced
def unpack(saved: Any) -> Tensor:
    """The tensor for what `_pack` has returned."""
    if type(saved) is tuple:
        tensor, version = saved
        if version_of(tensor) != version:  # Hooks turn off autograd's own check.
            raise _modified(
                f"[{tensor.dtype} {list(tensor.shape)}] is at version {version_of(tensor)}; "
                f"expected version {version} instead."
            )
        return tensor  # type: ignore[no-any-return]
    if type(saved) is not SavedWeight:
        # What is wrapped may be kept. Only a new alias tells the bucket so.
        again: Tensor = saved.wrap(unpack(saved.plain).detach()) if type(saved) is SavedAssembly else saved()
        return again
    origin, index, geometry = saved.origin, saved.index, saved.geometry
    unsharded, loan = origin.handle.unsharded, origin.handle.loan
    if unsharded is None or (loan and loan.current() not in loan.borrowers):
        unsharded = origin.handle.unshard("backward")
    full, param = unsharded[origin.position], origin.bucket.params[index]()
    weight = full.tensors[index]
    edited = saved.filling is full.filling and version_of(weight) != saved.edits
    if edited or (param is not None and version_of(param) != saved.version):
        raise _modified(f"{origin.bucket.names[index]} was changed between the forward and its backward.")
    if index in origin.bucket.reordered or weight.dtype is not saved.dtype:
        weight = as_computed(weight, param).to(saved.dtype)
    elif type(geometry) is tuple and full.refillable and not saved.signs:
        known = full.saved_views.get(index)
        return known[1] if known and known[0] == geometry else full.save_view(index, geometry)
    if geometry is None:
        return weight
    if type(geometry) is not tuple:
        return replay_view(geometry, weight)
    shape, strides, offset = geometry
    view = weight.as_strided(shape, strides, weight.storage_offset() + offset)
    is_conjugated, is_negated = saved.signs or (False, False)
    view = view.conj() if is_conjugated else view
    return -view if is_negated else view


def push_hooks(dtype: torch.dtype | None = None) -> bool:
    """Start intercepting saved weights, of `dtype` or of any. Returns whether there is something to pop."""
    outer = saved_tensor_hooks()
    if outer and getattr(outer[0], "func", None) is _pack:
        known, outer = outer[0].args
        if known in (None, dtype):
            return False
        dtype = None
    # Under `checkpoint` nothing is saved, and its recomputation must see the same calls of its hook.
    elif outer and is_checkpoints_hook(outer[0]):
        return False
    if not saved_tensor_hooks_allowed() or in_functorch():
        return False
    push_saved_tensor_hooks(passing_on(functools.partial(_pack, dtype, outer), outer), unpack)
    return True
