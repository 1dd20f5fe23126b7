"""One running forward of a unit: its weights swapped in, and all that must be undone afterwards."""

import contextlib
import operator
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from ..._options import ShardingStrategy
from ..._tensor.packing import ASSEMBLED
from ..._torch.autograd import (
    gradient_hooks,
    in_autocast,
    in_backward,
    in_functorch,
    outside_functorch,
    pop_saved_tensor_hooks,
    version_of,
)
from ..._torch.modules import profiling
from ..._torch.tensors import Unobserved, checksum
from ..._transport.network import Network
from ..._transport.storage import EncodedWhole, ReusedTensors, Whole
from ..buckets.bucket import Bucket
from ..schedule.executor import phase
from ..schedule.schedule import Schedule
from .edits import Edits
from .graph import expose, inputs_of_running_node, push_hooks
from .handle import Handle, Residents
from .places import reaching
from .unseen import edited_indices, lasting_cast
from .weights import STORED_ORDER, Weight, WeightOrigin, assemble, order_of


class StepContext(NamedTuple):
    """The parts of the runtime that a forward uses."""

    network: Network
    schedule: Schedule
    residents: Residents
    edits: Edits


@dataclass
class WeightBinding:
    """The parameters that a unit has from one bucket, and where its modules hold them."""

    bucket: Bucket
    origin: WeightOrigin | None
    """None for plain parameters, which need no gather."""
    dtype: torch.dtype
    indices: list[int] = field(default_factory=list)
    params: list[Tensor] = field(default_factory=list)
    tensor_refs: list[tuple[dict[str, Any], str, int]] = field(default_factory=list)
    reused: weakref.WeakKeyDictionary[Whole, tuple[list[bool], ReusedTensors]] = field(
        default_factory=weakref.WeakKeyDictionary
    )
    """Weights last as long as their whole, and the state of the parameters that they were made for."""
    checks: int = 2
    """How many more forwards are checked for writes that torch does not count, as through numpy.

    Once there has been one, the count is negative and never runs out.
    """

    def weights(
        self, whole: Whole, *, record: bool, autocast: bool, earlier: dict[int, Tensor] | None
    ) -> Sequence[Tensor]:
        assert self.origin is not None
        origin, indices, params = self.origin, self.indices, self.params
        orders = list(map(order_of, params))
        if origin.reordered or orders.count(STORED_ORDER) < len(orders):
            origin.reordered = {i for i, order in zip(indices, orders, strict=True) if order != STORED_ORDER}
        if not record or earlier or origin.fixed or origin.reordered:
            return expose(origin, whole, indices, params, record=record, autocast=autocast, earlier=earlier)
        state = [autocast, *map(_requires_grad, params), *map(bool, map(gradient_hooks, params))]
        known = self.reused.get(whole)
        if known and known[0] == state:
            return known[1]
        weights = ReusedTensors(expose(origin, whole, indices, params, record=True, autocast=autocast))
        self.reused[whole] = state, weights
        whole.reused = [*(ref for ref in whole.reused if ref()), weakref.ref(weights)]
        return weights


_requires_grad = operator.attrgetter("requires_grad")


class Forward:
    """Owns the weights that stand in for one unit's parameters, and the hooks on what autograd saves.

    `start` gathers the weights and swaps them into the modules. `finish` swaps the parameters back, and
    reports the weights that the forward has written to.
    """

    def __init__(self, context: StepContext, handle: Handle, bindings: list[WeightBinding]) -> None:
        self.recorded = torch.is_grad_enabled()
        self.lost_cast: str | None = None
        """After `finish`: a weight that the forward has cast, and whose parameter keeps its dtype."""
        self._mismatches = context.schedule.mismatches
        self._context, self._handle, self._bindings = context, handle, bindings
        self._swapped: list[tuple[dict[str, Any], str, Tensor, Tensor]] = []
        self._watched: list[tuple[WeightBinding, Whole | None, list[int]]] = []
        self._checksums: dict[WeightOrigin, Tensor] = {}
        self._fixed: list[tuple[WeightOrigin, Sequence[Tensor]]] = []
        self._pushed = self._using = False
        self._label = phase("forward", [handle]) if profiling() else None

    def has_failed_on_all_ranks(self) -> bool:
        """If so, the others have left, and nothing more may be asked of them on the way out."""
        return (
            self._context.schedule.mismatches != self._mismatches or self._context.network.watchdog.has_failed
        )

    def start(self) -> None:
        if self._label:
            self._label.__enter__()
        if plain := [binding for binding in self._bindings if binding.origin is None]:
            self._swap_in_casts(plain)
            self._bindings = [binding for binding in self._bindings if binding.origin is not None]
        if not self._bindings:
            return
        if self.recorded and not in_functorch():
            self._swap_in_weights(True)
        else:
            # Code under `no_grad` may turn gradients on again, and then expects the weights to have them.
            record = not torch.is_inference_mode_enabled()
            untransformed = outside_functorch() if in_functorch() else contextlib.nullcontext()
            with untransformed, torch.set_grad_enabled(record):
                self._swap_in_weights(record)

    def outlast_call(self) -> None:
        """Leave the weights in the modules, and nothing on this thread's stacks."""
        if self._pushed:
            pop_saved_tensor_hooks()
        if self._label:
            self._label.__exit__(None, None, None)
        self._pushed, self._label = False, None

    def _swap_in_weights(self, record: bool) -> None:
        handle = self._handle
        purpose = "backward" if in_backward() else "forward" if self.recorded else "evaluation"
        wholes = self._context.residents.acquire(handle, purpose)
        handle.users += 1
        self._using = True
        if purpose == "forward" and handle.strategy is ShardingStrategy.SHARD_GRAD_OP:
            handle.awaits_backward = True
        earlier = inputs_of_running_node() if purpose == "backward" and self.recorded else {}
        intercept = autocast = self.recorded and in_autocast()
        for binding in self._bindings:
            origin = binding.origin
            assert origin is not None
            whole = wholes[origin.position]
            intercept |= origin.reshards
            weights = binding.weights(whole, record=record, autocast=autocast, earlier=earlier.get(origin))
            if origin.fixed:
                self._fixed.append((origin, weights))
            if whole.flat.dtype != binding.dtype:
                weights = [weight.to(binding.dtype) for weight in weights]
            self._swap(
                binding, assemble(origin, binding.indices, weights) if binding.bucket.adapters else weights
            )
            self._watched.append((binding, whole, list(map(version_of, whole.tensors))))
            origin.renew = self._renew
            if binding.checks and self._context.network.has_values:
                binding.checks -= 1
                self._checksums[origin] = checksum(whole.flat)
        self._pushed = intercept and self.recorded and push_hooks()

    def _renew(self, origin: WeightOrigin, index: int) -> None:
        """Follow a parameter that this forward has frozen or thawed."""
        binding, whole, _ = next(watched for watched in self._watched if watched[0].origin is origin)
        assert whole is not None
        param, record = binding.params[binding.indices.index(index)], not torch.is_inference_mode_enabled()
        with torch.set_grad_enabled(record):
            (new,) = expose(origin, whole, [index], [param], record=record, autocast=False)
        for holder, key, weight, original in list(self._swapped):
            if original is param and holder.get(key) is weight:
                holder[key] = new
                self._swapped.append((holder, key, new, param))

    def adopt(self, holder: dict[str, Any], key: str, weight: Tensor) -> None:
        """Let a module keep one of this forward's weights, as `self.last = self.layer.weight` does."""
        if param := [original for *_, swapped, original in self._swapped if swapped is weight]:
            self._swapped.append((holder, key, weight, param[0]))

    def _swap_in_casts(self, bindings: list[WeightBinding]) -> None:
        for binding in bindings:
            if binding.dtype != binding.bucket.spec.dtype:
                self._swap(binding, [param.to(binding.dtype) for param in binding.params])
            self._watched.append((binding, None, list(map(version_of, binding.params))))

    def _swap(self, binding: WeightBinding, weights: Sequence[Tensor]) -> None:
        params, swapped = binding.params, self._swapped
        for holder, key, at in binding.tensor_refs:
            if holder.get(key) is params[at]:  # `functional_call` puts its own tensors there
                holder[key] = weights[at]
                swapped.append((holder, key, weights[at], params[at]))

    def stand_ins(self) -> list[Tensor]:
        """The plain tensors that the modules hold in place of their parameters."""
        return [vars(weight).get(ASSEMBLED, weight) for _, _, weight, _ in self._swapped]

    def with_fixed_places(self, output: Any) -> Any:
        """Call it once, after `finish`. See Note [Fixed places]."""
        fixed, self._fixed = self._fixed, []
        if not fixed or not self.recorded or in_functorch():
            return output
        tied = (
            [w for w in weights if w.requires_grad and not gradient_hooks(cast(Weight, w)._parameter())][:1]
            for _, weights in fixed
        )
        return reaching(output, [origin for origin, _ in fixed], [w for first in tied for w in first])

    def finish(self) -> None:
        if self._pushed:
            pop_saved_tensor_hooks()
        for holder, key, weight, param in self._swapped:
            if holder.get(key) is weight:
                holder[key] = param
        for binding, whole, versions in self._watched:
            if binding.origin is not None and whole is not None:
                binding.origin.renew = None
                if binding.origin.assigned and self.recorded:
                    self.lost_cast = self.lost_cast or lasting_cast(binding.origin)
                edited = edited_indices(binding.origin, whole, versions)
                if self._checksums and not edited and self._was_edited_unseen(binding.origin, whole):
                    edited, binding.checks = set(binding.indices), -1
            else:
                now = map(version_of, binding.params)
                edited = {i for i, old, new in zip(binding.indices, versions, now, strict=True) if old != new}
            if edited and type(whole) is EncodedWhole:
                self._context.schedule.checks.objection = (
                    f"A forward has written to {binding.bucket.names[0]}, which was gathered in the form "
                    "that its fsdp_pre_all_gather gives, so the change can't be kept."
                )
            elif edited:
                binding.reused.clear()
                self._context.edits.note(binding.bucket, whole, edited)
        self._handle.users -= self._using
        self._swapped, self._watched = [], []
        if self._label:
            self._label.__exit__(None, None, None)

    def _was_edited_unseen(self, origin: WeightOrigin, whole: Whole) -> bool:
        with Unobserved():
            return origin in self._checksums and not torch.equal(
                self._checksums[origin], checksum(whole.flat)
            )
