"""A bucket of parameters, and its gradients on their way into `.grad`."""

import math
import operator
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import NoneType
from typing import Any, cast

import torch
from torch import Tensor

from ..._errors import ShardingError
from ..._layout import Layout
from ..._tensor.parameter import ShardedParameter
from ..._tensor.shard_dim import Reordering
from ..._tensor.sharded import Lease, ShardedTensor, wrap_gradient
from ..._tensor.unreduced import Unreduced
from ..._torch.autograd import Node, base_of, post_accumulate_hooks
from ..._torch.dtensor import is_dtensor
from ..._torch.tensors import foreach_add, storage_holders
from ..._transport.storage import Kept, ReusedTensors, Shards, Unsharded, local_shards_of
from ..._transport.streams import DeviceStreams
from ..._transport.topology import Topology
from .adapter import Adapter, TrainableAdapter
from .adoption import of_sole_owner


class Accumulators(list[Node | None]):
    """The gradient accumulators of a bucket's parameters, which are autograd nodes.

    A node holds its parameter in C++, where the garbage collector can't follow. So only the unit holds these.
    Nothing that a parameter refers to may hold them.
    """


@dataclass(frozen=True)
class GradientEdit:
    """What is done to each reduced shard, in place."""

    gain: float
    hook: Callable[[Tensor], None] | None

    def __call__(self, shard: Tensor) -> None:
        if self.gain != 1:
            shard.mul_(self.gain)
        if self.hook:
            self.hook(shard)


Fingerprint = Tensor | int
"""A local shard's checksum, or its version where the values can't be looked at."""


class Bucket:
    """Parameters of one unit and dtype that are stored and sent together. It owns this rank's shard.

    In a backward its gradients are first `fresh`: this rank's own full gradients. Under `no_sync` they are
    held like that. Otherwise they are taken for a reduction, `receive`d as a reduced shard, and `deliver`ed
    into `.grad` after the sync point that ends the backward. A bucket is retired when a cast or a move gives
    its parameters a new one.
    """

    def __init__(
        self,
        params: Sequence[Tensor],
        shards: Shards,
        topologies: Sequence[Topology],
        *,
        mean: bool,
        local_from: int | None,
    ) -> None:
        self.params = list(map(weakref.ref, params))
        self.names = [""] * len(params)
        self.adapters: dict[int, Adapter] = {}
        """By index, for the parameters that a module expects to be more than plain tensors."""
        self.reordered: dict[int, Reordering] = {}
        """By index, for the parameters that a forward sees as copies, in another order than stored."""
        self.after_reduce: GradientEdit | None = None
        """Edits each reduced shard in place, before it goes into `.grad`."""
        self.shards, self.spec, self.mean = shards, shards.spec, mean
        self.topologies = topologies
        """The ranks that average, and for post-local SGD those that do after `local_from` backward passes."""
        self.local_from, self.backward_passes = local_from, 0
        self.number = -1
        self.handle: Callable[[], Any] = NoneType
        """A weak reference to the handle that owns it."""
        self.accumulators: weakref.ref[Accumulators] = weakref.ref(Accumulators())
        self.sync = True
        """False under `no_sync`."""
        self.retired = False
        self.is_vacant = False
        """Whether all its parameters have left, and it has given up its memory."""
        self._residents = len(params)
        self.full: Unsharded | None = None
        """The only unsharded copy that the program can see. See Note [One copy]."""
        self.is_kept = False
        """Whether `full` outlasts the unit that gathered it, for an alias, an edit or a tied unit."""
        self.edited: set[int] = set()
        """The parameters that this rank has edited in `full` or in place, until the ranks merge the edits."""
        self.is_read_alone = False
        """Whether this rank stores all of it, and gathers it with no message."""
        self.stored_edits: dict[int, tuple[Tensor, Fingerprint]] = {}
        """In place of `edited` if it `is_read_alone`: the local shard before the edits, and after them."""
        self.fingerprints: dict[int, Fingerprint] = {}
        """Of the local shards that the program may write to unseen, from when `full` last showed them."""
        self.times_edited = 0
        self.cached: Unsharded | None = None
        self.share: Kept | None = None
        """The bucket's weights, sharded only within the host. See Note [One cache] for both."""
        self.held_back: Kept | None = None
        """The sum of earlier micro-batches' gradients, full or as a share. See Note [Held back]."""
        self.reads: dict[tuple[int, torch.dtype], Tensor] = {}
        """By index and dtype: the full weights that the program has lately used outside their unit."""
        self._refills = False
        self.hits = 0
        """How often the unit has taken `cached` since the ranks last agreed on the cache."""
        self.is_lent = False
        """Whether the program was given a plain tensor on the shard, through which it can write unseen."""
        self._changed = False
        self.first_refresh = math.inf
        """The backward pass after which it was first gathered only to refresh an alias."""
        self.fresh: list[Tensor | None] = [None] * len(params)
        """This rank's full gradients, until they are reduced."""
        self.differentiable = False
        self.used = 0
        """A bit for each parameter that some rank had a gradient for."""
        self._incoming: list[Tensor] = []
        self.gradients: GradientSet | None = None
        transport, is_sharded = topologies[0].shards, isinstance(params[0], ShardedTensor)
        computed, summed = self.spec.compute_dtype, self.spec.reduce_dtype
        self.narrow_dtypes = {computed} if transport.widens and computed.itemsize < summed.itemsize else set()
        """`{compute_dtype}` if gradients can be sent in it and summed in a wider dtype. Otherwise empty."""
        self._attribute = "_grad_value" if is_sharded else "grad"
        is_one_tensor = len(params) == 1 and self.spec.layout.full_numel == self.spec.layout.numel
        self.adoptable = (
            of_sole_owner() if is_one_tensor and not (is_sharded or transport.lazy) else frozenset()
        )
        """The counts of references that show a gradient to have no other holder. See `adoption.py`."""
        self.adopted: weakref.ref[Tensor] | None = None
        if isinstance(transport.streams, DeviceStreams):
            self.reuses_gradients = is_sharded  # A plain parameter does not say when its memory may go.
        else:
            self.reuses_gradients = transport.results.keeps and len(params) > 1
        self.reuses_gradients &= not self.spec.offload

    @property
    def stage(self) -> int:
        """Which of `topologies` reduces now."""
        return int(self.local_from is not None and self.backward_passes >= self.local_from)

    @property
    def divisor(self) -> float:
        """By how much `.grad` is smaller than the sum of the ranks' gradients."""
        topology = self.topologies[self.stage]
        gain = self.after_reduce.gain if self.after_reduce else 1
        return ((topology.divisor or topology.size) if self.mean else 1) / gain

    @property
    def computes_in_place(self) -> bool:
        """Whether weights that this rank can see need neither a cast nor an upload."""
        return self.spec.compute_dtype == self.spec.dtype and not self.spec.offload

    def lose_parameter(self, *, may_vacate: bool) -> None:
        """A parameter has been cast or moved. The last one frees the memory, as set-up may be far off."""
        self.retired, self._residents = True, self._residents - 1
        self.reads.clear()
        if may_vacate and not self._residents and self.shards.local_shards:
            self.is_vacant, self.shards = True, Shards(self.spec, [])
            self.cached = self.share = self.full = self.gradients = None
            self.is_kept, self.fingerprints = False, {}

    # Changes, for the cache

    def cache(self, full: Unsharded) -> None:
        self._refills, full.refillable = full.refillable, False
        self.cached, full.has_arrived = full, False

    def note_change(self) -> None:
        """The cached copy is stale now. Unless it is in use, it is emptied for the next gather."""
        full, self._changed = self.cached, True
        self.cached = self.share = None
        if full and self._refills and not (full is self.full or full.is_aliased()) and full.empty():
            full.refillable, full.parked = True, None
            self.shards.emptied = full

    def may_hold_back(self) -> bool:
        """Whether only a read of `.grad` could tell that a backward's gradients are not there yet."""
        params = [param for ref in self.params if (param := ref()) is not None]
        is_watched = self.after_reduce or any(map(post_accumulate_hooks, params))
        return not (is_watched or self.retired) and all(stored_gradient(param) is None for param in params)

    def take_change(self) -> bool:
        """Whether the shard may have changed since the last call."""
        changed, self._changed = self._changed or self.is_lent, False
        self.is_lent = self.is_lent and self.shards.is_aliased()
        return changed

    # Before the reduction

    def trainable_adapter(self, index: int) -> TrainableAdapter:
        """Only a parameter that can be trained gets a gradient."""
        return cast(TrainableAdapter, self.adapters[index])

    def add(self, indices: Sequence[int], grads: Sequence[Any], *, are_full: bool = False) -> None:
        """Take this rank's gradients: of the plain weights, or if `are_full` of what their adapters make."""
        for index, grad in zip(indices, grads, strict=True):
            if grad is None:
                continue
            if type(grad) is not Tensor and is_dtensor(grad):  # from arithmetic with a real DTensor
                grad = grad.full_tensor()
            if are_full and index in self.adapters:
                grad = self.trainable_adapter(index).plain_gradient(grad)
            if grad.requires_grad:
                grad, self.differentiable = grad.detach(), True
            if grad.is_sparse:
                grad = grad.to_dense()
            if index in self.reordered:
                grad = self.reordered[index].as_stored(grad)
            if (earlier := self.fresh[index]) is not None:
                grad = earlier.to(torch.promote_types(earlier.dtype, self.spec.reduce_dtype)) + grad
            self.fresh[index] = grad

    def hold(self) -> None:
        """Keep the fresh gradients on this rank, in `.grad`."""
        for index, (ref, grad) in enumerate(zip(self.params, self.fresh, strict=True)):
            if grad is not None and (param := ref()) is not None:
                old = stored_gradient(param)
                if isinstance(old, Unreduced):
                    old.own = old.own.to(grad.device).add_(grad)
                else:
                    own = self.topologies[0].shards.results.copy_of(grad, self.spec.reduce_dtype)
                    store_gradient(param, Unreduced.of(param, own, old, self.names[index]))
        self.fresh = [None] * len(self.params)

    def held(self) -> list[tuple[int, Tensor, Unreduced]]:
        params = ((index, param) for index, ref in enumerate(self.params) if (param := ref()) is not None)
        return [
            (i, param, grad) for i, param in params if isinstance(grad := stored_gradient(param), Unreduced)
        ]

    def take_gradients(self) -> list[Tensor | None]:
        grads, self.fresh = self.fresh, [None] * len(self.params)
        for index, param, held in self.held():
            fresh, own = grads[index], held.own.to(self.topologies[0].device)
            grads[index] = own if fresh is None else own.add_(fresh)
            store_gradient(param, held.reduced)
        return grads

    # After it

    def stored_gradients(self) -> list[Any]:
        return [getattr(ref(), self._attribute, None) for ref in self.params]

    def keeps_result(self) -> bool:
        """Whether the reduced shard itself can be `.grad`."""
        spec = self.spec
        fits = spec.reduce_dtype == spec.grad_dtype and not spec.offload and not self._incoming
        param = self.params[0]()
        return fits and param is not None and getattr(param, self._attribute) is None

    def adopt(self, grads: Sequence[Tensor | None]) -> Tensor | None:
        """The gradient's own memory as the place for its average, if nothing else refers to it."""
        grad, self.adopted = self.adopted and self.adopted(), None
        if grad is None or grad is not grads[0] or grad.dtype != self.spec.reduce_dtype:
            return None
        self.topologies[0].shards.results.hold_heap(out := grad.view(-1))
        return out

    def claim_gradients(self) -> Tensor | None:
        """A buffer for the reduced shard, on which the `.grad` tensors are ready."""
        if not (self.gradients and self.gradients.is_free()):
            params, transport = [ref() for ref in self.params], self.topologies[0].shards
            self.gradients = None
            if any(param is None for param in params):
                return None
            flat = transport.results.take(self.spec.layout.shard_numel, self.spec.grad_dtype)
            self.gradients = GradientSet(flat, self.spec.layout, transport.rank, params, self._free_gradients)
        return self.gradients.claim()

    def _free_gradients(self) -> None:
        """The program has dropped all `.grad`s. Memory that it still refers to stays with it."""
        if self.gradients and not self.topologies[0].shards.results.keeps:
            if self.gradients.is_free():
                self.gradients.free_memory()
            else:
                self.gradients = None

    def receive(self, shard: Tensor, *, now: bool) -> None:
        """Take a reduced shard. Unless `now`, `.grad` is left alone: the user may be about to zero it."""
        transport, gradients = self.topologies[0].shards, self.gradients
        if self.after_reduce and not self.spec.offload:
            self._edit(shard)
        is_claimed = gradients is not None and base_of(shard) is gradients.flat
        if self.spec.offload or (is_claimed and not self._incoming):
            self._incoming.append(shard)
        elif now and self._add_to_gradients(shard):
            pass
        elif self._incoming:
            self._incoming[0].add_(shard)
        elif self.reuses_gradients and (out := self.claim_gradients()) is not None:
            self._incoming.append(out.copy_(shard))
        elif shard.dtype == self.spec.grad_dtype:
            self._incoming.append(shard)
        else:
            self._incoming.append(transport.results.take(shard.numel(), self.spec.grad_dtype).copy_(shard))

    def _edit(self, shard: Tensor) -> None:
        assert self.after_reduce is not None
        clear_padding(shard, self.spec.layout.padding(self.topologies[0].shards.rank))
        self.after_reduce(shard)

    def _add_to_gradients(self, shard: Tensor) -> bool:
        """Add `shard` to `.grad`. Returns False, and does nothing, if any parameter has no gradient yet."""
        if getattr(self.params[0](), self._attribute, None) is None:
            return False
        grads, local_shards = self.stored_gradients(), []
        if self.gradients and self.gradients.is_all_of(grads):
            self.gradients.add(shard)
            return True
        for grad in grads:
            if type(grad) is ShardedTensor:
                local_shards.append(grad._local)
            elif type(grad) is Tensor and not grad.is_sparse:
                local_shards.append(grad)
            else:
                return False
        foreach_add(local_shards, self.topologies[0].shards.split(shard, self.spec.layout))
        return True

    def accumulating(self) -> int:
        """A bit for each parameter that has a reduced gradient already, which all ranks must agree on."""
        mask = 0
        if self.local_from is None:
            for index, ref in enumerate(self.params):
                grad = getattr(ref(), self._attribute, None)
                if grad is not None and (type(grad) is not Unreduced or grad.reduced is not None):
                    mask |= 1 << index
        return mask

    def deliver(self) -> list[Tensor]:
        """Add what has arrived to `.grad`, and return the parameters that any rank used."""
        used, incoming, differentiable = self.used, self._incoming, self.differentiable
        self.used, self._incoming, self.differentiable = 0, [], False
        self.backward_passes += 1
        params = [ref() if used >> index & 1 else None for index, ref in enumerate(self.params)]
        transport = self.topologies[0].shards
        if self.spec.offload:
            transport.streams.finish_copies()
            if self.after_reduce:
                for shard in incoming:
                    self._edit(shard)
        for shard in incoming:
            if self.gradients and base_of(shard) is self.gradients.flat:
                self.gradients.deliver(params)
                continue
            for param, local_shard in zip(params, transport.split(shard, self.spec.layout), strict=True):
                if param is not None:
                    accumulate(param, local_shard)
        if differentiable or (self.gradients and not self.gradients.lease.count):
            self.gradients = None
        if differentiable:
            for param, name in zip(params, self.names, strict=True):
                if param is not None and (grad := stored_gradient(param)) is not None:
                    forbid_differentiation(grad, name)
        return [param for param in params if param is not None]

    def give_zeros(self) -> None:
        """Give a zero gradient to each trainable sharded parameter that has none."""
        for ref in self.params:
            param = ref()
            if isinstance(param, ShardedTensor) and param.requires_grad and stored_gradient(param) is None:
                accumulate(param, torch.zeros_like(param._local, dtype=self.spec.grad_dtype))

    def discard(self) -> None:
        if self._incoming:
            self.gradients = None
        self.used, self._incoming, self.differentiable = 0, [], False


class GradientSet:
    """A bucket's `.grad` tensors on one buffer. Once `zero_grad` has dropped them all, they are reused.

    On an accelerator the buffer gives up its memory in between.
    """

    def __init__(
        self, flat: Tensor, layout: Layout, rank: int, params: Sequence[Any], on_dropped: Callable[[], None]
    ) -> None:
        """`on_dropped` is a bound method, called once the sharded parameters have dropped all `grads`."""
        self.flat = flat = flat.data  # no view, so that it is the base of those that `claim` gives
        self.lease = Lease(weakref.WeakMethod(on_dropped))
        self._padding = layout.padding(rank)
        local_shards = local_shards_of(flat, layout, rank)
        if type(params[0]) is torch.nn.Parameter:
            self.local_shards = self.grads = ReusedTensors(local_shard.data for local_shard in local_shards)
            self._addresses = list(map(Tensor.data_ptr, self.grads))
        else:
            self.local_shards = ReusedTensors(
                (local_shard.data for local_shard in local_shards), references=1
            )
            self.grads = ReusedTensors(
                wrap_gradient(local_shard, param._sharding)
                for local_shard, param in zip(self.local_shards, params, strict=True)
            )
            for grad in self.grads:
                vars(grad)["_lease"] = self.lease
        self._attributes = sum(map(len, map(vars, self.grads)))

    def is_free(self) -> bool:
        """Whether the tensors could pass for new ones: the program holds none, and has marked none."""
        grads = self.grads
        if storage_holders(self.flat.untyped_storage()) != 1 + len(self.local_shards):
            return False
        if any(map(_requires_grad, grads)) or any(map(weakref.getweakrefcount, grads)):
            return False
        if sum(map(len, map(vars, grads))) != self._attributes:
            return False
        return self._is_in_place() and not grads.is_shared() and not self.local_shards.is_shared()

    def claim(self) -> Tensor:
        """The buffer, with memory. The set is not free while the result is held."""
        if not (storage := self.flat.untyped_storage()).nbytes():
            storage.resize_(self.flat.nbytes)
        return self.flat[:]

    def free_memory(self) -> None:
        self.flat.untyped_storage().resize_(0)

    def add(self, shard: Tensor) -> None:
        self.flat.add_(shard)
        clear_padding(self.flat, self._padding)

    def deliver(self, params: Sequence[Tensor | None]) -> None:
        clear_padding(self.flat, self._padding)
        self.lease.count = 0
        for param, local_shard, grad in zip(params, self.local_shards, self.grads, strict=True):
            if isinstance(param, ShardedParameter) and param._grad_value is None:
                param._grad_value = grad
                self.lease.count += 1
            elif type(param) is torch.nn.Parameter and param.grad is None and param.is_contiguous():
                param.grad = grad
                self.lease.count += 1
            elif param is not None:
                accumulate(param, local_shard)

    def is_all_of(self, grads: Sequence[Any]) -> bool:
        """Whether `grads` are this set's tensors, so that reading or scaling the buffer covers them all."""
        return all(map(operator.is_, grads, self.grads)) and self._is_in_place()

    def _is_in_place(self) -> bool:
        """Whether all are still on the buffer, from which `grad.data = ...` takes one."""
        if self.grads is self.local_shards:
            return list(map(Tensor.data_ptr, self.grads)) == self._addresses
        return all(map(operator.is_, map(_local, self.grads), self.local_shards))


_local, _requires_grad = operator.attrgetter("_local"), operator.attrgetter("requires_grad")


def clear_padding(shard: Tensor, stretches: Sequence[tuple[int, int]]) -> None:
    """Zero the padding: a reduction need not write it, and a norm of the flat shard would read it."""
    for start, stop in stretches:
        shard[start:stop].zero_()


def stored_gradient(param: Tensor) -> Tensor | None:
    return param._grad_value if isinstance(param, ShardedParameter) else param.grad


def store_gradient(param: Tensor, grad: Tensor | None) -> None:
    if isinstance(param, ShardedParameter):
        param._grad_value = grad
    else:
        param.grad = grad


def accumulate(param: Tensor, local_shard: Tensor) -> None:
    old = stored_gradient(param)
    held = old if isinstance(old, Unreduced) else None
    old = held.reduced if held is not None else old
    if isinstance(old, ShardedTensor):
        old._local.add_(local_shard)
        return
    if old is not None:
        old.add_(local_shard)
        return
    if isinstance(param, ShardedParameter):
        grad: Tensor = wrap_gradient(local_shard, param._sharding)
    else:
        # Fused optimizers walk a parameter and its gradient in the order of memory.
        grad = local_shard.detach() if param.is_contiguous() else torch.empty_like(param).copy_(local_shard)
    if held is not None:
        held.reduced = grad
    else:
        store_gradient(param, grad)


def forbid_differentiation(grad: Tensor, name: str) -> None:
    def refuse(_: Any) -> None:
        raise ShardingError(
            f"{name}.grad is an average over the ranks, and can't be differentiated again. "
            "Use torch.autograd.grad(loss, params, create_graph=True), which gives this rank's own gradients."
        )

    grad.requires_grad_().register_hook(refuse)
