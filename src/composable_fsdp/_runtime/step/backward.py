"""Takes gradients from autograd, has them reduced, and delivers them at the end of backward.

Note [No hooks on outputs]: a gradient is caught where autograd would accumulate it, so it does not
matter how the weight was used or how the result left its unit. The engine knows which of a bucket's
parameters it will reach; when the last of them arrives, the bucket is reduced.
"""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from ..._errors import ShardingError
from ..._torch.autograd import (
    accumulates_all,
    after_backward,
    graph_task,
    in_backward,
    in_compiled_autograd,
    is_last_on_its_path,
    post_accumulate_hooks,
    running_node,
    will_run,
)
from ..._torch.modules import untraced
from ..._torch.tensors import Unobserved
from ..._transport.streams import at_home, refuse_capture
from ..._tree import leaves
from ..buckets.adoption import references
from ..buckets.bucket import Bucket
from ..schedule.ops import FORWARD_END, SyncPoint
from .handle import Handle, Residents
from .protocols import StoredParam

END = SyncPoint("finishing a backward pass", followed=True)
_RAISED = "a backward pass that raised an error"
_READING = SyncPoint("reading gradients that memory= has held back")


def _when_reached(output: Any, hook: Callable[[object], None]) -> None:
    for leaf in [output] if isinstance(output, Tensor) else leaves(output):
        if isinstance(leaf, Tensor) and leaf.grad_fn is not None:
            leaf.grad_fn.register_prehook(hook)


def refusal_as_input(name: str) -> ShardingError:
    """`backward(inputs=...)` has a tensor that is no leaf retain its gradient, and takes it no further."""
    return ShardingError(
        f"backward(inputs=...) was given {name} as its unit's forward saw it, and that gradient can't reach "
        ".grad. Collect the parameters outside the forward, or use torch.autograd.grad."
    )


class Listener(Protocol):
    def delivered(self, buckets: list[Bucket]) -> None:
        """A backward has ended, and the gradients of these buckets are in `.grad`."""


class Backward:
    """Owns the progress of the running backward: which gradients each bucket still waits for.

    It is idle until the first gradient arrives, and then reduces each bucket as it completes. When autograd's
    engine is done, the ranks sync and it delivers `.grad`. If the backward raises, `recover` makes it idle.
    """

    def __init__(self, residents: Residents) -> None:
        self.passes = 0
        self.delivering = False
        self.casts = weakref.WeakKeyDictionary[Bucket, dict[int, weakref.ref[Tensor]]]()
        """By index: what the last forward saw of a bucket's plain parameters, under mixed precision."""
        self.listeners: weakref.WeakSet[Listener] = weakref.WeakSet()
        self._residents, self._schedule, self._executor = residents, residents.schedule, residents.executor
        self._no_handle = Handle(residents, "a dropped module")
        self._callback: weakref.ref[Callable[[], None]] | None = None
        self._task = self._watched_task = self._mismatches = -1
        self._awaited: dict[tuple[Bucket, int], int] = {}
        """How many more gradients each bucket gets from each (nested) call of the engine."""
        self._reached: set[int] = set()
        self._postponed: list[tuple[dict[int, Any], dict[int, Any]]] = []

    @untraced
    def catch(self, ref: Callable[[], StoredParam | None], grads: tuple[Any]) -> tuple[None] | None:
        """The hook on a parameter's accumulator. It takes the gradient, and leaves autograd none."""
        managed = ref()
        param = managed.param() if managed else None
        if managed is None or param is None:
            return None
        bucket, index = managed.bucket, managed.index
        if bucket is None:
            raise ShardingError(
                f"{managed.name} was cast or moved between a forward and its backward. Run the forward again."
            )
        if bucket.adoptable:
            bucket.adopted = weakref.ref(grads[0]) if references(grads) in bucket.adoptable else None
        if self._callback is None or self._callback() is None:
            self._begin()
        if hooks := post_accumulate_hooks(param):
            # autograd is about to call them, and `.grad` is not there yet.
            self._postponed.append((hooks, dict(hooks)))
            hooks.clear()
        grad = grads[0] if param.requires_grad else None
        is_ordinary = type(grad) is Tensor and not (grad.requires_grad or grad.is_sparse)
        if is_ordinary and not (bucket.adapters or bucket.reordered) and bucket.fresh[index] is None:
            bucket.fresh[index] = grad  # All that `add` would do, without a call for each parameter.
        elif grad is not None:
            bucket.add([index], grads, are_full=True)
        key = bucket, graph_task()
        count = self._awaited.get(key) or self._expected(bucket)
        self._awaited[key] = count - 1
        if count <= 1:
            self._complete(bucket)  # If it raises, `_reset` finds the bucket.
            self._awaited.pop(key, None)
        return (None,)

    def arrive_early(self, bucket: Bucket, indices: Sequence[int], grads: Sequence[Tensor | None]) -> None:
        """Take gradients that autograd is not to carry on. It still calls `catch` for each, with none."""
        if self._callback is None or self._callback() is None:
            self._begin()
        if (key := (bucket, graph_task())) not in self._awaited:
            self._awaited[key] = self._expected(bucket)
        bucket.add(indices, grads)

    def watch(self, output: Any, syncs: Callable[[], bool]) -> None:
        """Sync the ranks after a backward through `output`, even if it reaches none of our parameters."""
        _when_reached(output, functools.partial(self._output_reached, syncs))

    def gather_ahead_from(self, output: Any) -> None:
        """Start backward's first gathers when it reaches `output`, which the forward's last unit gave."""
        _when_reached(output, self._last_unit_reached)

    def sync_after_loss(self, output: Any) -> None:
        """Take part in what other ranks' losses need, such as a head, before the model's own collectives."""
        _when_reached(output, self._loss_is_done)

    @untraced
    def _loss_is_done(self, gradients: object) -> None:
        self._schedule.ask(FORWARD_END)

    @untraced
    def _last_unit_reached(self, gradients: object) -> None:
        self._schedule.backward_has_begun()

    @untraced
    def _output_reached(self, syncs: Callable[[], bool], gradients: object) -> None:
        if not accumulates_all():
            self._refuse_casts_as_inputs()
            if self._watched_task != graph_task():
                self._watched_task = graph_task()
                after_backward(self._partial_backward_is_done)
        elif syncs():
            self._begin()
            self._executor.accumulating = True

    def _refuse_casts_as_inputs(self) -> None:
        for bucket, casts in self.casts.items():
            for index, ref in casts.items():
                cast = ref()
                if cast is not None and cast.retains_grad and is_last_on_its_path(cast.grad_fn):
                    del self.casts[bucket]
                    raise refusal_as_input(bucket.names[index])

    @untraced
    def _partial_backward_is_done(self) -> None:
        if not self._executor.accumulating and running_node() is None:
            self._schedule.end_unsynced_backward()

    def _expected(self, bucket: Bucket) -> int:
        self._executor.accumulating |= bucket.sync
        self._reached.add(bucket.number)
        if len(bucket.params) == 1:
            return 1
        return sum(map(will_run, filter(None, bucket.accumulators() or ())))

    def _complete(self, bucket: Bucket) -> None:
        if not bucket.sync:
            with Unobserved():
                bucket.hold()
            self._executor.unsynced.add(bucket)
            return
        if bucket in self._executor.unsynced:
            with Unobserved():
                grads = self._executor.take_held(bucket)
        else:
            grads, bucket.fresh = bucket.fresh, [None] * len(bucket.params)
        handle = bucket.handle() or self._no_handle
        # A backward inside another, as of reentrant checkpointing, may well be followed by more for this
        # unit.
        handle.reduce(
            bucket, grads, may_be_narrow=not self._executor.in_join, is_final=graph_task() == self._task
        )

    def _begin(self) -> None:
        if self._callback is not None and self._callback() is not None:
            return
        refuse_capture(self._executor.devices)
        if in_compiled_autograd():
            raise ShardingError(
                "Compiled autograd can't run a sharded model's backward, and would lose the gradients. "
                "Turn it off. `torch.compile` of the model or its blocks works without it."
            )
        self.recover()
        callback = functools.partial(self._engine_is_done)
        self._callback, self._task = weakref.ref(callback), graph_task()
        self._mismatches = self._schedule.mismatches
        after_backward(callback)

    @untraced
    def _engine_is_done(self) -> None:
        outer = running_node()
        if outer is None:
            self._executor.in_span("finish backward", (), 0, self._finish)
            return
        # This was a backward inside another, as reentrant checkpointing makes. Wait for the outer one.
        assert self._callback is not None
        callback = self._callback()
        assert callback is not None

        @untraced
        def defer(*gradients: object) -> None:
            hook.remove()
            after_backward(callback)

        hook = outer.register_hook(defer)

    def _finish(self) -> None:
        try:
            leftovers = {bucket for bucket, _ in self._awaited}
            if self._executor.accumulating:
                leftovers.update(bucket for bucket in self._executor.unsynced if bucket.sync)
            for bucket in sorted(leftovers, key=lambda bucket: bucket.number):
                self._complete(bucket)
            synced = self._executor.accumulating
            if synced:
                self._schedule.ask(END)
            else:
                self._schedule.end_unsynced_backward()
        finally:
            self._reset()
        if synced:
            self.deliver()

    def reduce_held(self) -> None:
        """Collective. Reduce what `no_sync` has held, as a backward that reached no parameter would."""
        self.recover()
        self._executor.accumulating = True
        self._finish()

    def complete_gradients(self) -> None:
        """Collective if any are overdue. See Note [Held back]."""
        self.recover()
        if self._executor.held_back.overdue:
            self._schedule.ask(_READING)
            self._schedule.ask(_READING, work=lambda *_: self._executor.reduce_held_back())
            self._executor.cache.holding = {}
            self.deliver(call_hooks=False)

    def deliver(self, *, call_hooks: bool = True) -> None:
        """Called on every rank after the sync point that ends the backward."""
        with Unobserved():
            params = at_home(self._executor.devices, self._set_gradients)
        if not call_hooks:
            return
        self.delivering = True
        try:
            with torch.no_grad():
                for param in reversed(params):
                    if hooks := post_accumulate_hooks(param):
                        for hook in list(hooks.values()):
                            hook(param)
        finally:
            self.delivering = False

    def _set_gradients(self) -> list[Tensor]:
        buckets = self._executor.take_reduced()
        self._residents.swap_back()
        self.passes += 1
        if not self._executor.in_join:
            self._schedule.writes.renew_gradients(1)
            # Ranks that add to different old gradients, as after a `zero_grad` on one, have no one average.
            if kept := [(bucket.number, mask) for bucket in buckets if (mask := bucket.accumulating())]:
                self._schedule.writes.count("adding to earlier gradients", hash(tuple(kept)))
        params = [param for bucket in buckets for param in bucket.deliver()]
        for listener in self.listeners or ():
            listener.delivered(buckets)
        return params

    def has_reached(self, bucket: Bucket) -> bool:
        """Whether the running backward has given `bucket` a gradient, which is not in `.grad` yet."""
        return bucket.number in self._reached

    @property
    def is_running(self) -> bool:
        return self._callback is not None and self._callback() is not None

    def why_left(self) -> str | None:
        """If a backward that was to reduce has raised. After a mismatch the ranks have started afresh."""
        has_raised = self._callback is not None and not self.is_running
        return _RAISED if has_raised and self._owes_sync() else None

    def _owes_sync(self) -> bool:
        return self._executor.accumulating and self._mismatches == self._schedule.mismatches

    def recover(self, *, alone: bool = False) -> None:
        """Drop what is left of a backward that raised. It must have raised on every rank.

        `alone` leaves the sync point for later, since the other ranks need not take part in what comes next.
        """
        if self._callback is not None and (self._callback() is None or not in_backward()):
            if self._owes_sync():
                self._schedule.leave(_RAISED)
            self._reset()
        if self._schedule.left and not alone:
            self._schedule.rejoin()

    def _reset(self) -> None:
        for bucket, _ in self._awaited:
            bucket.fresh = [None] * len(bucket.params)
        for hooks, saved in self._postponed:
            hooks.update(saved)
        self._callback, self._awaited, self._reached, self._postponed = None, {}, set(), []
        self._executor.accumulating = False
        if budget := self._executor.cache.budget:
            budget.backward_has_ended()
