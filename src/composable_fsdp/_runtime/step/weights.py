"""The plain tensors that stand in for a unit's parameters while its forward runs."""

import contextlib
import functools
import itertools
import operator
import weakref
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from ..._errors import ShardingError
from ..._torch.autograd import accumulates_all, gradient_hooks, run_when_ready, running_node, version_of
from ..._torch.modules import untraced
from ..._torch.tensors import (
    NO_TORCH_FUNCTION,
    make_subclass,
    native_data,
    native_grad_fn,
    native_requires_grad,
    renew_versions,
    without_torch_function,
    writes_to_storage,
)
from ..._transport.storage import ReusedTensors, Unsharded
from ..buckets.adapter import ASSEMBLED
from ..buckets.bucket import Bucket
from .assigned import AssignedData
from .backward import Backward, refusal_as_input
from .handle import Handle

Reused = weakref.WeakKeyDictionary[Unsharded, tuple[list[int], ReusedTensors]]
"""For each live unsharded bucket: its weights, and the state of the parameters that they were made for.

The unit holds this table. On `GatheredWeights`, which each weight refers to, it would form a cycle.
"""

_is_leaf, _requires_grad = operator.attrgetter("is_leaf"), operator.attrgetter("requires_grad")


CAST_VERSION = "_fsdp_version"
"""The attribute in which our own cast of a weight keeps the version that it was made with."""


def _cast(weights: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    if torch.is_inference_mode_enabled():
        with torch.inference_mode(False), torch.no_grad():  # An inference tensor counts no writes.
            return _cast(weights, dtype)
    casts = [weight.to(dtype) for weight in weights]
    new = [each for each, weight in zip(casts, weights, strict=True) if each is not weight]
    version = renew_versions(new)
    for each in new:
        setattr(each, CAST_VERSION, version)
    return casts


class Weights:
    """A unit's parameters from one bucket, and what its modules hold in their place during a forward.

    This class serves plain parameters, which need at most a cast.
    """

    def __init__(self, bucket: Bucket, dtype: torch.dtype) -> None:
        self.bucket, self.dtype = bucket, dtype
        self.is_lazy = bucket.topologies[0].shards.lazy
        self.indices: list[int] = []
        self.params: list[Tensor] = []
        self.tensor_refs: list[tuple[dict[str, Any], str, int]] = []
        """Each module's table and key, with the position in `params`."""
        self.swapped: Sequence[Tensor] = ()
        """What stands in for each parameter, from `swap_in` until `swap_back`."""
        self._later: list[tuple[dict[str, Any], str, Tensor, Tensor]] = []
        """The weights that a module got in the middle of the forward, each with its parameter."""
        self._versions: list[int] = []
        self.casts: list[Tensor] = []
        """Any copies in another dtype that the modules hold. An edit of one would be lost."""
        self._cast_versions: list[object] = []

    def swap_in_casts(self, backward: Backward) -> None:
        if self.dtype != self.bucket.spec.dtype:
            self._swap_in(casts := self._make_casts(self.params))
            backward.casts[self.bucket] = dict(zip(self.indices, map(weakref.ref, casts), strict=True))
        self._versions = list(map(version_of, self.params))

    def _make_casts(self, weights: Sequence[Tensor]) -> list[Tensor]:
        self.casts = _cast(weights, self.dtype)
        self._cast_versions = self._writes_to_casts()
        return self.casts

    def _writes_to_casts(self) -> list[object]:
        if self.is_lazy:  # It has no audits. An assignment to `.data` gives it another storage.
            return [(writes_to_storage(each), each.untyped_storage()) for each in self.casts]
        return list(map(version_of, self.casts))

    def edited_cast(self) -> str | None:
        """As a forward ends. The name of a parameter whose cast has had a write that torch counts."""
        before, now = self._cast_versions, self._writes_to_casts()
        self.casts, self._cast_versions = [], []
        changed = itertools.compress(self.indices, map(operator.ne, before, now))
        return next(map(self.bucket.names.__getitem__, changed), None)

    def _swap_in(self, weights: Sequence[Tensor]) -> None:
        params, self.swapped = self.params, weights
        for holder, key, at in self.tensor_refs:
            if holder.get(key) is params[at]:  # `functional_call` puts its own tensors there
                holder[key] = weights[at]

    def swap_back(self) -> None:
        """Give the modules their parameters again."""
        params, weights, self.swapped = self.params, self.swapped, ()
        if weights:
            for holder, key, at in self.tensor_refs:
                if holder.get(key) is weights[at]:
                    holder[key] = params[at]
        while self._later:
            holder, key, weight, param = self._later.pop()
            if holder.get(key) is weight:
                holder[key] = param

    def take_edits(self) -> set[int]:
        """After `swap_back`. Returns the indices of the parameters that were written to."""
        versions = zip(self.indices, self._versions, map(version_of, self.params), strict=True)
        return {index for index, before, now in versions if before != now}


class GatheredWeights(Weights):
    """Those of a sharded bucket. Autograd saves this object in their place, and can gather them again."""

    def __init__(
        self, bucket: Bucket, dtype: torch.dtype, handle: Handle, backward: Backward, *, reshards: bool
    ) -> None:
        super().__init__(bucket, dtype)
        self.handle, self.position, self.backward = handle, handle.buckets.index(bucket), backward
        self.reshards = reshards
        """Whether the unsharded bucket is dropped after forward, so that autograd must not hold it."""
        self.full: Unsharded | None = None
        """The unsharded bucket, from `swap_in` until `swap_back`."""
        self.gathered: Sequence[Any] = ()
        """The weights before any cast or adapter, from `swap_in` until `swap_back`."""
        self.assigned = AssignedData(bucket)
        self.writes_unseen = False
        """Whether every forward is audited, as one has made an uncounted write or used NumPy on a weight."""
        self.refusals = 0
        """How often `backward(inputs=...)` was refused. After each time the weights are made anew."""

    def parameter(self, index: int) -> Tensor:
        return cast(Tensor, self.bucket.params[index]())  # `params` keeps it alive.

    def swap_in(self, full: Unsharded, reused: Reused, *, autocast: bool, earlier: "Earlier") -> None:
        """Reuses the last forward's weights if they were made for `full`, with parameters in the same state.

        They have a gradient if gradients are enabled now. `earlier` is for a forward inside a backward.
        """
        params = self.params
        gathered: Sequence[Tensor]
        if not torch.is_grad_enabled() or earlier or self.handle.is_fixed or self.bucket.reordered:
            gathered = self._make(full, self.indices, autocast, earlier.get(self, {}))
        else:
            state = [autocast, self.refusals, *map(_requires_grad, params)]
            state += map(bool, map(gradient_hooks, params))
            known = reused.get(full)
            if not known or known[0] != state:
                known = reused[full] = state, ReusedTensors(self._make(full, self.indices, autocast, {}))
                full.reused = [*(ref for ref in full.reused if ref()), weakref.ref(known[1])]
            gathered = known[1]
        weights: Sequence[Tensor] = gathered
        if full.flat.dtype != self.dtype:
            weights = self._make_casts(weights)  # as for a weight that is tied to another unit's
        if self.bucket.adapters:
            weights = list(map(functools.partial(self._assembled, full), self.indices, weights))
        self._swap_in(weights)
        self.full, self.gathered = full, gathered
        full.stale.clear()

    def _make(
        self, full: Unsharded, indices: Sequence[int], autocast: bool, earlier: dict[int, Tensor]
    ) -> list["Weight"]:
        """New weights. Autograd leads from them to the parameters, by way of any `earlier` weights."""
        bucket, record = self.bucket, torch.is_grad_enabled()
        params = dict(zip(self.indices, self.params, strict=True))
        weights, trainable, inputs = [], [], []
        for index in indices:
            param, order = params[index], bucket.reordered.get(index)
            tensor = full.reordered(index, order) if order else full.tensors[index]
            is_frozen = autocast and not param.requires_grad and param.is_floating_point()
            weight: Weight = make_subclass(FrozenWeight if is_frozen else Weight, tensor)
            weight.owner, weight.bucket_index, weight.__dict__ = self, index, param.__dict__
            weights.append(weight)
            if not (record and param.requires_grad):
                continue
            if gradient_hooks(param):  # Beside others it would get a call with no gradient when it is unused.
                self._tie([weight], [earlier.get(index, param)])
            else:
                trainable.append(weight)
                inputs.append(earlier.get(index, param))
        if trainable:
            self._tie(trainable, inputs)
        return weights

    def _tie(self, weights: list["Weight"], inputs: Sequence[Tensor]) -> None:
        first = Gather.apply(weights, *inputs)[0]
        if not self.handle.is_fixed:
            run_when_ready(native_grad_fn.__get__(first))

    def _assembled(self, full: Unsharded, index: int, weight: Tensor) -> Tensor:
        """The weight as its module expects it."""
        if (adapter := self.bucket.adapters.get(index)) is None:
            return weight
        assembled = adapter.assemble(weight)
        vars(assembled).update({ASSEMBLED: weight, "_is_param": True})
        if adapter.counts_writes and not assembled.is_inference():
            renew_versions([assembled])
            full.watch(index, assembled)
        return assembled

    # While the forward runs

    def adopt(self, holder: dict[str, Any], key: str, weight: "Weight") -> None:
        """Let a module keep a weight until the forward ends, as `self.last = self.layer.weight` does."""
        if self.full is not None:
            self._later.append((holder, key, weight, self.parameter(weight.bucket_index)))

    def renew(self, index: int) -> None:
        """Follow a parameter that has been frozen or thawed, if that was in this unit's forward."""
        if self.full is None:
            return
        with torch.set_grad_enabled(not torch.is_inference_mode_enabled()):
            (new,) = self._make(self.full, [index], False, {})
        self.gathered, param = [*self.gathered, new], self.parameter(index)
        held = [(holder, key, self.swapped[at], self.params[at]) for holder, key, at in self.tensor_refs]
        for holder, key, weight, original in [*held, *self._later]:
            if original is param and holder.get(key) is weight:
                holder[key] = new
                self._later.append((holder, key, new, param))

    def take_edits(self) -> set[int]:
        full, gathered, self.full, self.gathered = self.full, self.gathered, None, ()
        assert full is not None
        if self.assigned:
            self.assigned.store(full)
        edited = full.take_edits()
        if edited and (recorded := next(filter(_has_recorded_write, gathered), None)) is not None:
            self.handle.residents.schedule.checks.deferred_error = (
                f"A forward has changed {self.bucket.names[recorded.bucket_index]} in place with gradients "
                "enabled. Under mixed precision, weight.to(dtype) may be the weight itself. Work on a clone, "
                "or edit the weight under torch.no_grad()."
            )
            full.forget_edits()
            self.bucket.times_edited += 1  # so that no audit keeps the change
            return set()
        return edited


def _has_recorded_write(weight: "Weight") -> bool:
    """It would leave a parameter no leaf, so the program has taken this weight for a copy of its own."""
    node = native_grad_fn.__get__(weight)
    return node is not None and not hasattr(node, "owner_and_indices")


class Gather(torch.autograd.Function):
    """Ties weights to their parameters. Full gradients pass through; see Note [No hooks on outputs].

    Autograd would cast each gradient to its parameter's dtype. So one that only our hook on the accumulator
    would see goes straight to its bucket, in the dtype that it was computed in.
    """

    @staticmethod
    def forward(ctx: Any, weights: list["Weight"], *params: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        owner, indices = weights[0].owner, [weight.bucket_index for weight in weights]
        # A loss keeps this node after backward, and must not keep the unit's other buckets or its modules.
        ctx.owner_and_indices, ctx.target = (weakref.ref(owner), indices), (owner.bucket, owner.backward)
        # Python reuses a weak reference that has no callback. `id` is a dummy callback, so that one which the
        # program makes raises the count that `Unsharded` checks.
        ctx.weights = [weakref.ref(weight, id) for weight in weights]
        spares_casts = weights[0].dtype != params[0].dtype and all(map(_is_leaf, params))
        ctx.params = params if spares_casts else ()
        return tuple(weights)

    @staticmethod
    @untraced
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        (bucket, backward), indices, params = ctx.target, ctx.owner_and_indices[1], ctx.params
        if not accumulates_all():
            _refuse_as_inputs(ctx.weights)
        if bucket.adapters:
            return None, *map(functools.partial(_for_autograd, bucket, backward), indices, grads)
        if not (params and accumulates_all()) or bucket.retired:
            return None, *grads
        if not all(map(_requires_grad, params)) or any(map(gradient_hooks, params)):  # since the forward
            return None, *grads
        backward.arrive_early(bucket, indices, grads)
        return (None,) * (1 + len(grads))


def _refuse_as_inputs(weights: Sequence[weakref.ref["Weight"]]) -> None:
    for ref in weights:
        if (weight := ref()) is not None and weight.retains_grad:
            weight.owner.refusals += 1
            raise refusal_as_input(weight.owner.bucket.names[weight.bucket_index])


def _for_autograd(bucket: Bucket, backward: Backward, index: int, grad: Tensor | None) -> Tensor | None:
    """A weight's gradient as its parameter's. An adapter makes it full only for the program to see."""
    if index not in bucket.adapters or grad is None:
        return grad
    param = bucket.params[index]()
    if param is None or not param.requires_grad:
        return None
    if gradient_hooks(param) or not accumulates_all():
        return bucket.trainable_adapter(index).full_gradient(grad)
    backward.arrive_early(bucket, [index], [grad])
    return None


Earlier = dict[GatheredWeights, dict[int, Tensor]]


def inputs_of_running_node() -> Earlier:
    """The weights that were given to the custom `Function` whose backward is running.

    Adjoint methods and hand-written checkpointing call a module again, and ask `autograd.grad` for these.
    """
    node: Any = running_node()
    found: Earlier = {}
    if not isinstance(node, torch.autograd.function.BackwardCFunction):
        return found
    edges = [
        (gather, output) for gather, output in node.next_functions if hasattr(gather, "owner_and_indices")
    ]
    saved = {}
    with contextlib.suppress(RuntimeError):  # under torch's own checkpoint they can be had only once
        tensors = [tensor for tensor in node.saved_tensors if tensor is not None] if edges else []
        saved = {(native_grad_fn.__get__(tensor), tensor.output_nr): tensor for tensor in tensors}
    for gather, output in edges:
        weight = saved.get((gather, output), gather.weights[output]())
        ref, indices = gather.owner_and_indices
        if weight is not None and (owner := ref()):
            found.setdefault(owner, {})[indices[output]] = weight
    return found


class Weight(Tensor):
    """A view of gathered memory, whose gradient goes to the parameter. The two share their attributes."""

    __slots__ = ("bucket_index", "owner")
    owner: "GatheredWeights"
    bucket_index: int

    __torch_function__ = NO_TORCH_FUNCTION
    _is_param = True
    """Makes it an instance of `nn.Parameter`, the only kind of subclass that a compiled graph accepts."""

    @property
    def data(self) -> Tensor:
        with torch.inference_mode(False):
            if (full := self.owner.bucket.full) is None:
                return self.detach()
            alias: Tensor = native_data.__get__(self)
        full.watch(self.bucket_index, alias)  # It has a version counter of its own.
        return alias

    @data.setter
    def data(self, value: Tensor) -> None:
        if value is self:
            return
        if self.owner.full is None:
            param: Any = self._parameter()
            param.data = value
            if param._owner.bucket is self.owner.bucket:
                param._sharding.runtime.after_write([param._owner])  # so that this weight shows it
        elif value.shape != self.shape:
            name = self.owner.bucket.names[self.bucket_index]
            raise ShardingError(f"{name} is sharded, so its shape can't change in its unit's forward.")
        else:
            self.owner.assigned.assign(self.bucket_index, self, value)

    def set_(self, source: Any = None, *args: Any, **kwargs: Any) -> Tensor:
        if args or kwargs or not isinstance(source, Tensor):
            name = self.owner.bucket.names[self.bucket_index]
            raise ShardingError(f"{name} is sharded, so set_ takes only a tensor, and no storage or strides.")
        self.data = source
        return self

    @property
    def grad(self) -> Tensor | None:
        return self._parameter().grad

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        self._parameter().grad = value

    @property
    def grad_fn(self) -> None:  # type: ignore[override]
        """Hidden, since a module refuses a parameter that has one."""

    def requires_grad_(self, mode: bool = True) -> Tensor:
        param = self._parameter()
        if param.requires_grad != mode:
            param.requires_grad_(mode)
            self.owner.renew(self.bucket_index)
        return self

    requires_grad: Any = property(native_requires_grad.__get__, requires_grad_)  # type: ignore[arg-type]

    def detach_(self) -> Tensor:
        return self.requires_grad_(False)

    def retain_grad(self) -> None:
        """The parameter keeps its gradient anyway."""

    def register_hook(self, hook: Any) -> Any:
        return self._parameter().register_hook(hook)

    def register_post_accumulate_grad_hook(self, hook: Any) -> Any:
        return self._parameter().register_post_accumulate_grad_hook(hook)

    def _parameter(self) -> Tensor:
        return self.owner.parameter(self.bucket_index)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self.as_subclass(Tensor))

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.detach().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().clone().__reduce_ex__(protocol)


class CastWeight(Weight):
    """The copy that autocast would have made of a frozen weight."""

    __slots__ = ()


_AUTOCAST = {"linear", "conv1d", "conv2d", "conv3d", "matmul", "__matmul__", "__rmatmul__", "mm", "addmm"}


class FrozenWeight(Weight):
    """A frozen weight under autocast. It casts itself, as autocast's copy can't be traced back to it."""

    __slots__ = ()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with without_torch_function():
            if getattr(func, "__name__", "") in _AUTOCAST:
                args = [value._precast() if isinstance(value, FrozenWeight) else value for value in args]
            return func(*args, **kwargs or {})

    def _precast(self) -> Tensor:
        kind = self.device.type
        if not torch.is_autocast_enabled(kind) or self.dtype in (
            torch.float64,
            torch.get_autocast_dtype(kind),
        ):
            return self
        cast: Weight = make_subclass(CastWeight, self.to(torch.get_autocast_dtype(kind)))
        cast.owner, cast.bucket_index = self.owner, self.bucket_index
        return cast
