"""Keeps autograd from holding gathered weights: it saves where one came from, and gathers it again."""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from ..._tensor.packing import ASSEMBLED
from ..._torch.autograd import (
    CastNode,
    base_of,
    in_functorch,
    push_saved_tensor_hooks,
    saved_tensor_hooks,
    saved_tensor_hooks_allowed,
    version_of,
)
from ..._torch.checkpoint import is_checkpoints_hook
from ..._torch.modules import untraced
from ..._torch.tensors import replay_view
from .weights import CastWeight, Weight, WeightOrigin, as_computed

Hooks = tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]]


def _modified(what: str) -> RuntimeError:
    return RuntimeError(
        "one of the variables needed for gradient computation has been modified by an inplace "
        f"operation: {what}"
    )


class SavedWeight:
    """What autograd keeps of a view of a weight, or of a cast of one: enough to make it again in backward."""

    __slots__ = ("dtype", "edits", "filling", "geometry", "index", "origin", "param", "version")

    def __init__(self, tensor: Tensor, base: Tensor, origin: WeightOrigin, index: int) -> None:
        self.origin, self.index, self.dtype = origin, index, tensor.dtype
        self.geometry: Any = None
        if tensor is not base and tensor.device.type == "xla":
            self.geometry = tensor  # It has no true strides, and to hold it costs no memory.
        elif tensor is not base:
            self.geometry = tensor.shape, tensor.stride(), tensor.storage_offset() - base.storage_offset()
        handle = origin.handle
        self.param = origin.bucket.params[index]
        self.version = self.filling = None
        if (param := self.param()) is not None:
            self.version = version_of(param)
            if handle.wholes and type(base) is Weight and index not in origin.reordered:
                self.filling, self.edits = handle.wholes[origin.position].filling, version_of(base)
        if (loan := handle.loan) and loan.current() not in loan.borrowers:
            loan.extend()
            origin.residents.side_streams.seen = True

    @untraced
    def unpack(self) -> Tensor:
        origin, param = self.origin, self.param()
        wholes, loan = origin.handle.wholes, origin.handle.loan
        if wholes is None or (loan and loan.current() not in loan.borrowers):
            wholes = origin.residents.acquire(origin.handle, "backward")
        whole = wholes[origin.position]
        weight = whole.tensors[self.index]
        edited = self.filling is whole.filling and version_of(weight) != self.edits
        if edited or (param is not None and version_of(param) != self.version):
            name = origin.bucket.names[self.index]
            raise _modified(f"{name} was changed between the forward and its backward.")
        if self.index in origin.reordered:
            weight = as_computed(weight, param)
        if weight.dtype != self.dtype:
            weight = weight.to(self.dtype)
        if self.geometry is None:
            return weight
        if type(self.geometry) is not tuple:
            return replay_view(self.geometry, weight)
        shape, strides, offset = self.geometry
        return weight.as_strided(shape, strides, weight.storage_offset() + offset)


class SavedAssembly(NamedTuple):
    """The same for a view of what an adapter has assembled."""

    plain: SavedWeight
    wrap: Callable[[Tensor], Tensor]

    @untraced
    def unpack(self) -> Tensor:
        return self.wrap(self.plain.unpack())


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


class _Packer:
    """Turns each saved tensor into a function that gives it back. All but weights go to the `outer` hooks."""

    def __init__(self, outer: Hooks | None) -> None:
        self._outer = outer

    @untraced
    def __call__(self, tensor: Tensor) -> Callable[[], Tensor]:
        base: Any = base_of(tensor)
        base = tensor if base is None else base
        if type(base) is Tensor:  # an activation, unless it is a cast of a weight
            node: Any = base.grad_fn
            may_be_weight = type(node) is CastNode and hasattr(node.next_functions[0][0], "origins")
        elif type(base) is Weight and tensor.dtype == base.dtype and not base.origin.assigned:
            if base.origin.reshards:
                return SavedWeight(tensor, base, base.origin, base.bucket_index).unpack
            may_be_weight = False
        else:
            may_be_weight = True
        if may_be_weight and (saved := as_saved_weight(tensor)):
            return saved.unpack
        if self._outer:
            return functools.partial(self._outer[1], self._outer[0](tensor))
        # An output that held itself would leak.
        version = 0 if tensor.is_inference() else version_of(tensor)
        return functools.partial(_unchanged, tensor.detach(), version)


@untraced
def _unchanged(tensor: Tensor, version: int) -> Tensor:
    """Hooks turn off autograd's own check of the version."""
    if version_of(tensor) != version:
        raise _modified(
            f"[{tensor.dtype} {list(tensor.shape)}] is at version {version_of(tensor)}; "
            f"expected version {version} instead."
        )
    return tensor


_unpack = operator.methodcaller("__call__")


def push_hooks() -> bool:
    """Start intercepting saved weights. Returns whether there is something to pop afterwards."""
    if not saved_tensor_hooks_allowed() or in_functorch():
        return False
    outer = saved_tensor_hooks()
    # Under `checkpoint` nothing is saved, and its recomputation must see the same calls of its hook.
    if outer and (isinstance(outer[0], _Packer) or is_checkpoints_hook(outer[0])):
        return False
    push_saved_tensor_hooks(_Packer(outer), _unpack)
    return True
