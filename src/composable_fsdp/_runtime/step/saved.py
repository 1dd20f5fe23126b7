"""Keeps autograd from holding gathered weights. It saves only where one came from, and gathers it again."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._torch.autograd import (
    CastNode,
    base_of,
    in_functorch,
    is_checkpoints_hook,
    passing_on,
    push_saved_tensor_hooks,
    saved_tensor_hooks,
    saved_tensor_hooks_allowed,
    version_of,
)
from ..._torch.modules import untraced
from ..._torch.tensors import replay_view
from ..buckets.adapter import ASSEMBLED
from .weights import CAST_VERSION, CastWeight, GatheredWeights, Weight

Hooks = tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]]


def _modified(what: str) -> RuntimeError:
    return RuntimeError(
        "one of the variables needed for gradient computation has been modified by an inplace "
        f"operation: {what}"
    )


class SavedWeight:
    """What autograd keeps of a view of a weight, or of a cast of one: enough to make it again in backward."""

    __slots__ = ("dtype", "edits", "filling", "geometry", "index", "owner", "param", "signs", "version")

    def __init__(self, tensor: Tensor, base: Tensor, owner: GatheredWeights, index: int) -> None:
        self.owner, self.index, self.dtype = owner, index, tensor.dtype
        self.geometry: Any = None
        self.signs: tuple[bool, bool] | None = None
        """Whether the view is conjugated, and whether it is negated. Neither shows in its strides."""
        if tensor is not base:
            if owner.is_lazy:
                # It has no true strides. The same view of an unused tensor stands for it, and is no alias.
                self.geometry = replay_view(tensor, torch.empty_like(base))
            else:
                self.geometry = tensor.shape, tensor.stride(), tensor.storage_offset() - base.storage_offset()
                if tensor.is_conj() or tensor.is_neg():
                    self.signs = tensor.is_conj(), tensor.is_neg()
        handle = owner.handle
        param: Any = owner.bucket.params[index]()  # `owner` keeps it alive.
        self.param, self.version, self.filling = param, version_of(param), None
        if handle.unsharded and type(base) is Weight and index not in owner.bucket.reordered:
            self.filling, self.edits = handle.unsharded[owner.position].filling, version_of(base)
        if (loan := handle.loan) and loan.current() not in loan.borrowers:
            loan.extend()
            handle.residents.has_side_streams = True


class SavedAssembly(NamedTuple):
    """As `SavedWeight`, for a view of what an adapter has assembled."""

    plain: SavedWeight
    wrap: Callable[[Tensor], Tensor]


def _as_saved_assembly(tensor: Tensor, weight: Weight) -> SavedAssembly | None:
    owner, index = weight.owner, weight.bucket_index
    if (found := owner.bucket.adapters[index].take_apart(tensor)) is None:
        return None
    plain, wrap = found
    if plain.dtype != weight.dtype or plain.untyped_storage() is not weight.untyped_storage():
        return None
    return SavedAssembly(SavedWeight(plain, weight, owner, index), wrap)


def as_saved_weight(tensor: Tensor) -> SavedWeight | SavedAssembly | None:
    base = base_of(tensor)
    base = tensor if base is None else base
    if isinstance(base, Weight):
        if tensor is not base and base.bucket_index in base.owner.assigned:
            return None  # a view of other memory, which it keeps
        if tensor.dtype == base.dtype and (base.owner.reshards or type(base) is CastWeight):
            return SavedWeight(tensor, base, base.owner, base.bucket_index)
    elif type(base) is not Tensor and isinstance(weight := vars(base).get(ASSEMBLED), Weight):
        return _as_saved_assembly(tensor, weight)
    elif type(node := base.grad_fn) is CastNode and node is not None:
        producer, output = node.next_functions[0]
        owner_and_indices = getattr(producer, "owner_and_indices", None)
        is_unchanged = version_of(base) == getattr(base, CAST_VERSION, 0)
        if owner_and_indices and tensor.dtype == base.dtype and base.is_contiguous() and is_unchanged:
            owner, indices = owner_and_indices[0](), owner_and_indices[1]
            if owner and base.device == owner.handle.buckets[0].topologies[0].device:
                return SavedWeight(tensor, base, owner, indices[output])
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
    if type(base) is Weight and tensor.dtype is base.dtype and not base.owner.assigned:
        if base.owner.reshards:
            return SavedWeight(tensor, base, base.owner, base.bucket_index)
    elif type(base) is Tensor:  # an activation, unless it is a cast of a weight
        node: Any = None if base.dtype is dtype else base.grad_fn
        is_cast = type(node) is CastNode and hasattr(node.next_functions[0][0], "owner_and_indices")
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
        # The wrapper may outlive backward. `detach` adds a holder of the storage, which the bucket sees.
        again: Tensor = saved.wrap(unpack(saved.plain).detach()) if type(saved) is SavedAssembly else saved()
        return again
    owner, index, geometry = saved.owner, saved.index, saved.geometry
    unsharded, loan = owner.handle.unsharded, owner.handle.loan
    if unsharded is None or (loan and loan.current() not in loan.borrowers):
        unsharded = owner.handle.unshard("backward")
    full = unsharded[owner.position]
    weight = full.tensors[index]
    edited = saved.filling is full.filling and version_of(weight) != saved.edits
    if edited or version_of(saved.param) != saved.version:
        raise _modified(f"{owner.bucket.names[index]} was changed between the forward and its backward.")
    if index in owner.bucket.reordered:
        weight = full.reordered(index, owner.bucket.reordered[index]).detach().to(saved.dtype)
    elif weight.dtype is not saved.dtype:
        weight = weight.to(saved.dtype)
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
