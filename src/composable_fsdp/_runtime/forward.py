"""One running forward of a unit: its weights swapped in, and all that must be undone afterwards."""

import contextlib
import operator
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .._options import ShardingStrategy
from .._torch import (
    gradient_hooks,
    in_autocast,
    in_backward,
    in_functorch,
    outside_functorch,
    pop_saved_tensor_hooks,
    version_of,
)
from .._transport.kept import Kept
from .._transport.storage import Whole
from .handle import Handle
from .labels import phase
from .runtime import Runtime
from .saved import push_hooks
from .slab import Slab
from .weights import Source, edited_indices, expose


@dataclass
class Batch:
    """The parameters that a unit has from one slab, and where its modules hold them."""

    slab: Slab
    source: Source | None
    """None for plain parameters, which need no gather."""
    dtype: torch.dtype
    indices: list[int] = field(default_factory=list)
    params: list[Tensor] = field(default_factory=list)
    spots: list[tuple[dict[str, Any], str, int]] = field(default_factory=list)
    kept: tuple[list[Any], Kept] | None = None
    """The weights of a lasting whole, and the state of the parameters that they were made for."""

    def weights(self, whole: Whole, *, record: bool, autocast: bool) -> Sequence[Tensor]:
        assert self.source is not None
        if not whole.lasting or autocast or not record:
            return expose(self.source, whole, self.indices, self.params, record=record, autocast=autocast)
        state = [*map(_requires_grad, self.params), *map(bool, map(gradient_hooks, self.params))]
        if self.kept is None or self.kept[0] != state:
            weights = Kept(expose(self.source, whole, self.indices, self.params, record=True, autocast=False))
            self.kept, whole.kept = (
                (state, weights),
                [*(ref for ref in whole.kept if ref()), weakref.ref(weights)],
            )
        return self.kept[1]


_requires_grad = operator.attrgetter("requires_grad")


class Forward:
    def __init__(self, runtime: Runtime, handle: Handle, batches: list[Batch]) -> None:
        self.recorded = torch.is_grad_enabled()
        self._runtime, self._handle, self._batches = runtime, handle, batches
        self._swapped: list[tuple[dict[str, Any], str, Tensor, Tensor]] = []
        self._watched: list[tuple[Batch, Whole | None, list[int]]] = []
        self._pushed = self._using = False
        self._label = phase("forward", [handle])

    def start(self) -> None:
        self._label.__enter__()
        if not self._batches:
            return
        if self._batches[0].source is None:
            self._swap_in_casts()
        elif self.recorded and not in_functorch():
            self._swap_in_weights(True)
        else:
            # Code under `no_grad` may turn gradients on again, and then expects the weights to have them.
            record = not torch.is_inference_mode_enabled()
            untransformed = outside_functorch() if in_functorch() else contextlib.nullcontext()
            with untransformed, torch.set_grad_enabled(record):
                self._swap_in_weights(record)

    def _swap_in_weights(self, record: bool) -> None:
        handle = self._handle
        purpose = "backward" if in_backward() else "forward" if self.recorded else "evaluation"
        wholes = self._runtime.residents.acquire(handle, purpose)
        handle.users += 1
        self._using = True
        if purpose == "forward" and handle.strategy is ShardingStrategy.SHARD_GRAD_OP:
            handle.awaits_backward = True
        intercept = autocast = self.recorded and in_autocast()
        for batch in self._batches:
            source = batch.source
            assert source is not None
            whole = wholes[source.position]
            intercept |= source.reshards
            weights = batch.weights(whole, record=record, autocast=autocast)
            self._swap(
                batch, weights if whole.flat.dtype == batch.dtype else [w.to(batch.dtype) for w in weights]
            )
            self._watched.append((batch, whole, list(map(version_of, whole.tensors))))
        self._pushed = intercept and self.recorded and push_hooks()

    def _swap_in_casts(self) -> None:
        for batch in self._batches:
            if batch.dtype != batch.slab.spec.dtype:
                self._swap(batch, [param.to(batch.dtype) for param in batch.params])
            self._watched.append((batch, None, list(map(version_of, batch.params))))

    def _swap(self, batch: Batch, weights: Sequence[Tensor]) -> None:
        params, swapped = batch.params, self._swapped
        for holder, key, at in batch.spots:
            if holder.get(key) is params[at]:  # `functional_call` puts its own tensors there
                holder[key] = weights[at]
                swapped.append((holder, key, weights[at], params[at]))

    def finish(self) -> None:
        if self._pushed:
            pop_saved_tensor_hooks()
        for holder, key, weight, param in self._swapped:
            if holder.get(key) is weight:
                holder[key] = param
        for batch, whole, versions in self._watched:
            if batch.source is not None and whole is not None:
                edited = edited_indices(batch.source, whole, versions)
            else:
                now = map(version_of, batch.params)
                edited = {i for i, old, new in zip(batch.indices, versions, now, strict=True) if old != new}
            if edited:
                batch.kept = None
                self._runtime.edits.note(batch.slab, whole, edited)
        self._handle.users -= self._using
        self._swapped, self._watched = [], []
        self._label.__exit__(None, None, None)
