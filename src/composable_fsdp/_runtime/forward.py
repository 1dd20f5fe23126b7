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
from .._torch.autograd import (
    gradient_hooks,
    in_autocast,
    in_backward,
    in_functorch,
    outside_functorch,
    pop_saved_tensor_hooks,
    version_of,
)
from .._torch.tensors import Unobserved
from .._transport.kept import Kept
from .._transport.storage import Whole
from .handle import Handle
from .labels import phase
from .runtime import Runtime
from .saved import push_hooks
from .slab import Slab
from .unseen import checksum, edited_indices
from .weights import Source, expose, inputs_of_running_node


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
    checks: int = 2
    """How many more forwards are checked for writes that torch does not count, as through numpy.

    Once there has been one, the count is negative and never runs out.
    """

    def weights(
        self, whole: Whole, *, record: bool, autocast: bool, earlier: dict[int, Tensor] | None
    ) -> Sequence[Tensor]:
        assert self.source is not None
        if not whole.lasting or autocast or not record or earlier:
            return expose(
                self.source,
                whole,
                self.indices,
                self.params,
                record=record,
                autocast=autocast,
                earlier=earlier,
            )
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
        self._mismatches = runtime.schedule.mismatches
        self._runtime, self._handle, self._batches = runtime, handle, batches
        self._swapped: list[tuple[dict[str, Any], str, Tensor, Tensor]] = []
        self._watched: list[tuple[Batch, Whole | None, list[int]]] = []
        self._checksums: dict[Source, Tensor] = {}
        self._pushed = self._using = False
        self._label = phase("forward", [handle])

    def has_failed_on_all_ranks(self) -> bool:
        """If so, the others have left, and nothing more may be asked of them on the way out."""
        return self._runtime.schedule.mismatches != self._mismatches

    def start(self) -> None:
        self._label.__enter__()
        if plain := [batch for batch in self._batches if batch.source is None]:
            self._swap_in_casts(plain)
            self._batches = [batch for batch in self._batches if batch.source is not None]
        if not self._batches:
            return
        if self.recorded and not in_functorch():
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
        earlier = inputs_of_running_node() if purpose == "backward" and self.recorded else {}
        intercept = autocast = self.recorded and in_autocast()
        for batch in self._batches:
            source = batch.source
            assert source is not None
            whole = wholes[source.position]
            intercept |= source.reshards
            weights = batch.weights(whole, record=record, autocast=autocast, earlier=earlier.get(source))
            self._swap(
                batch, weights if whole.flat.dtype == batch.dtype else [w.to(batch.dtype) for w in weights]
            )
            self._watched.append((batch, whole, list(map(version_of, whole.tensors))))
            source.renew = self._renew
            if batch.checks and not self._runtime.network.lockstep:
                batch.checks -= 1
                self._checksums[source] = checksum(whole.flat)
        self._pushed = intercept and self.recorded and push_hooks()

    def _renew(self, source: Source, index: int) -> None:
        """Follow a parameter that this forward has frozen or thawed."""
        batch, whole, _ = next(watched for watched in self._watched if watched[0].source is source)
        assert whole is not None
        param, record = batch.params[batch.indices.index(index)], not torch.is_inference_mode_enabled()
        with torch.set_grad_enabled(record):
            (new,) = expose(source, whole, [index], [param], record=record, autocast=False)
        for holder, key, weight, original in list(self._swapped):
            if original is param and holder.get(key) is weight:
                holder[key] = new
                self._swapped.append((holder, key, new, param))

    def adopt(self, holder: dict[str, Any], key: str, weight: Tensor) -> None:
        """Let a module keep one of this forward's weights, as `self.last = self.layer.weight` does."""
        if param := [original for *_, swapped, original in self._swapped if swapped is weight]:
            self._swapped.append((holder, key, weight, param[0]))

    def _swap_in_casts(self, batches: list[Batch]) -> None:
        for batch in batches:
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
                batch.source.renew = None
                edited = edited_indices(batch.source, whole, versions)
                if self._checksums and not edited and self._was_edited_unseen(batch.source, whole):
                    edited, batch.checks = set(batch.indices), -1
            else:
                now = map(version_of, batch.params)
                edited = {i for i, old, new in zip(batch.indices, versions, now, strict=True) if old != new}
            if edited:
                batch.kept = None
                self._runtime.edits.note(batch.slab, whole, edited)
        self._handle.users -= self._using
        self._swapped, self._watched = [], []
        self._label.__exit__(None, None, None)

    def _was_edited_unseen(self, source: Source, whole: Whole) -> bool:
        with Unobserved():
            return source in self._checksums and not torch.equal(
                self._checksums[source], checksum(whole.flat)
            )
