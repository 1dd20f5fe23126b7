"""Keeps autograd from holding gathered weights: it saves where one came from, and gathers it again."""

import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor

from .._torch.autograd import (
    base_of,
    in_functorch,
    push_saved_tensor_hooks,
    saved_tensor_hooks,
    saved_tensor_hooks_allowed,
    version_of,
)
from .._torch.modules import untraced
from .._torch.tensors import replay_view
from .weights import CastWeight, Source, Weight

Hooks = tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]]


def _modified(what: str) -> RuntimeError:
    return RuntimeError(
        "one of the variables needed for gradient computation has been modified by an inplace "
        f"operation: {what}"
    )


class SavedWeight:
    """A view of a weight, or of a cast of one."""

    __slots__ = ("dtype", "edits", "geometry", "index", "source", "version", "whole")

    def __init__(self, tensor: Tensor, base: Tensor, source: Source, index: int) -> None:
        self.source, self.index, self.dtype = source, index, tensor.dtype
        offset = tensor.storage_offset() - base.storage_offset()
        self.geometry: Any = None if tensor is base else (tensor.shape, tensor.stride(), offset)
        if self.geometry and tensor.device.type == "xla":
            self.geometry = tensor  # it has no true strides, and to hold it costs no memory
        param = source.parameter(index)
        self.version = None if param is None else version_of(param)
        wholes = source.handle.wholes
        self.whole = weakref.ref(wholes[source.position]) if wholes and type(base) is Weight else None
        self.edits = version_of(base)

    def unpack(self) -> Tensor:
        slab = self.source.handle.slabs[self.source.position]
        param, whole = slab.params[self.index](), self.source.whole()
        weight = whole.tensors[self.index]
        edited = self.whole is not None and self.whole() is whole and version_of(weight) != self.edits
        if edited or (param is not None and version_of(param) != self.version):
            raise _modified(f"{slab.names[self.index]} was changed between the forward and its backward.")
        if weight.dtype != self.dtype:
            weight = weight.to(self.dtype)
        if self.geometry is None:
            return weight
        if isinstance(self.geometry, Tensor):
            return replay_view(self.geometry, weight)
        shape, strides, offset = self.geometry
        return weight.as_strided(shape, strides, weight.storage_offset() + offset)


def _as_saved_weight(tensor: Tensor) -> SavedWeight | None:
    base = base_of(tensor)
    base = tensor if base is None else base
    if isinstance(base, Weight):
        if tensor is not base and base.slab_index in base.source.assigned:
            return None  # a view of other memory, which it keeps
        if tensor.dtype == base.dtype and (base.source.reshards or type(base) is CastWeight):
            return SavedWeight(tensor, base, base.source, base.slab_index)
    elif type(node := base.grad_fn).__name__ == "ToCopyBackward0" and node is not None:
        producer, output = node.next_functions[0]
        origins = getattr(producer, "origins", None)
        if origins and tensor.dtype == base.dtype and base.is_contiguous() and not version_of(base):
            source, indices = origins
            if base.device == source.handle.slabs[0].topologies[0].device:
                return SavedWeight(tensor, base, source, indices[output])
    return None


class _Packer:
    """Hands everything but weights on to the hooks that were active before."""

    def __init__(self, outer: Hooks | None) -> None:
        self._outer = outer

    @untraced
    def __call__(self, tensor: Tensor) -> Any:
        if saved := _as_saved_weight(tensor):
            return saved
        if self._outer:
            return self._outer[0](tensor), None
        # Hooks turn off autograd's own check of the version. An output that held itself would leak.
        return tensor.detach(), 0 if tensor.is_inference() else version_of(tensor)

    @untraced
    def unpack(self, saved: Any) -> Tensor:
        if type(saved) is SavedWeight:
            return saved.unpack()
        tensor, version = saved
        if self._outer:
            return self._outer[1](tensor)
        if version_of(tensor) != version:
            raise _modified(
                f"[{tensor.dtype} {list(tensor.shape)}] is at version {version_of(tensor)}; "
                f"expected version {version} instead."
            )
        return tensor  # type: ignore[no-any-return]


def push_hooks() -> bool:
    """Start intercepting saved weights. Returns whether there is something to pop afterwards."""
    if not saved_tensor_hooks_allowed() or in_functorch():
        return False
    outer = saved_tensor_hooks()
    # Under `checkpoint` nothing is saved, and its recomputation must see the same calls of its hook.
    if outer and (isinstance(outer[0], _Packer) or getattr(outer[0], "__module__", "") == _CHECKPOINT):
        return False
    packer = _Packer(outer)
    push_saved_tensor_hooks(packer, packer.unpack)
    return True


_CHECKPOINT = "torch.utils.checkpoint"
