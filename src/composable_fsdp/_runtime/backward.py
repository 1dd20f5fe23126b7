"""Takes gradients from autograd, has them reduced, and delivers them at the end of backward.

Note [No hooks on outputs]: a gradient is caught where autograd would accumulate it, so it does not
matter how the weight was used or how the result left its unit. The engine knows which of a slab's
parameters it will reach; when the last of them arrives, the slab is reduced.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._torch.autograd import (
    accumulates_all,
    after_backward,
    graph_task,
    in_backward,
    post_accumulate_hooks,
    running_node,
    will_run,
)
from .._torch.modules import untraced
from .._torch.tensors import Unobserved
from .._tree import leaves
from .labels import phase
from .plan import REDUCE
from .schedule import FOLLOW, MEET, Schedule
from .slab import Slab
from .traffic import Traffic

END = (FOLLOW, "finishing a backward pass")


class Backward:
    def __init__(
        self,
        schedule: Schedule,
        traffic: Traffic,
        on_slab: Callable[[Slab], None],
        on_unsynced: Callable[[], None],
    ) -> None:
        self.delivering = False
        self.holding: weakref.WeakSet[Slab] = weakref.WeakSet()
        """The slabs that may hold gradients from under `no_sync`."""
        self._schedule, self._traffic = schedule, traffic
        self._on_slab, self._on_unsynced = on_slab, on_unsynced
        self._callback: weakref.ref[Callable[[], None]] | None = None
        self._watched_task, self._owes_meeting = -1, False
        self._awaited: dict[tuple[Slab, int], int] = {}
        """How many more gradients each slab gets from each (nested) call of the engine."""
        self._postponed: list[tuple[dict[int, Any], dict[int, Any]]] = []

    def arrive(self, slab: Slab, index: int, param: Tensor, grad: Tensor | None) -> None:
        self._begin()
        if hooks := post_accumulate_hooks(param):
            # autograd is about to call them, and `.grad` is not there yet.
            self._postponed.append((hooks, dict(hooks)))
            hooks.clear()
        if grad is not None:
            if grad.requires_grad:
                grad, slab.differentiable = grad.detach(), True
            if grad.is_sparse:
                grad = grad.to_dense()
            earlier = slab.fresh[index]
            slab.fresh[index] = grad if earlier is None else earlier + grad
        key = slab, graph_task()
        count = self._awaited.get(key) or self._expected(slab)
        if count > 1:
            self._awaited[key] = count - 1
        else:
            self._awaited.pop(key, None)
            self._complete(slab)

    def watch(self, output: Any, syncs: Callable[[], bool]) -> None:
        """Meet the others after a backward through `output`, even if it reaches none of our parameters."""

        @untraced
        def started(gradients: object) -> None:
            if not accumulates_all():
                if self._watched_task != graph_task():
                    self._watched_task = graph_task()
                    after_backward(self._partial_backward_is_done)
            elif syncs():
                self._begin()
                self._traffic.accumulating = True

        for leaf in leaves(output):
            if isinstance(leaf, Tensor) and leaf.grad_fn is not None:
                leaf.grad_fn.register_prehook(started)

    @untraced
    def _partial_backward_is_done(self) -> None:
        if not self._traffic.accumulating and running_node() is None:
            self._on_unsynced()

    def _expected(self, slab: Slab) -> int:
        self._traffic.accumulating |= slab.sync
        if len(slab.params) == 1:
            return 1
        return sum(will_run(node) for node in slab.accumulators() or () if node is not None)

    def _complete(self, slab: Slab) -> None:
        with Unobserved():
            if not slab.sync:
                slab.hold()
                self.holding.add(slab)
                return
            grads = slab.take_gradients(with_held=slab in self.holding)
        self.holding.discard(slab)
        self._on_slab(slab)
        if any(grad is not None for grad in grads):
            self._schedule.ask((REDUCE, slab.number, slab.stage), grads)

    def _begin(self) -> None:
        if self._callback is not None and self._callback() is not None:
            return
        self.recover()
        callback = functools.partial(self._engine_is_done)
        self._callback = weakref.ref(callback)
        after_backward(callback)

    @untraced
    def _engine_is_done(self) -> None:
        outer = running_node()
        if outer is None:
            with phase("finish backward"):
                self._finish()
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
            leftovers = {slab for slab, _ in self._awaited}
            if self._traffic.accumulating:
                leftovers.update(slab for slab in self.holding if slab.sync)
            for slab in sorted(leftovers, key=lambda slab: slab.number):
                self._complete(slab)
            synced = self._traffic.accumulating
            if synced:
                self._schedule.ask(END)
            else:
                self._on_unsynced()
        finally:
            self._reset()
        if synced:
            self.deliver()

    def take_held(self, slab: Slab) -> list[Tensor | None]:
        self.holding.discard(slab)
        return slab.take_gradients(with_held=True)

    def deliver(self, *, call_hooks: bool = True) -> None:
        """Called on every rank once all have met at the end of backward."""
        slabs, self._traffic.reduced = self._traffic.reduced, {}
        with Unobserved():
            params = [
                p for _, ref in sorted(slabs.items()) if (slab := ref()) and slab.used for p in slab.deliver()
            ]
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

    def recover(self, *, alone: bool = False) -> None:
        """Drop what is left of a backward that raised. It must have raised on every rank.

        `alone` leaves the meeting for later, since the other ranks need not take part in what comes next.
        """
        if self._callback is not None and (self._callback() is None or not in_backward()):
            self._owes_meeting |= self._traffic.accumulating
            self._reset()
        if self._owes_meeting and not alone:
            self._owes_meeting = False
            self._schedule.ask((MEET, "going on after a backward pass that raised an error"))
            self._traffic.discard()

    def _reset(self) -> None:
        for slab, _ in self._awaited:
            slab.fresh = [None] * len(slab.params)
        for hooks, saved in self._postponed:
            hooks.update(saved)
        self._callback, self._awaited, self._postponed = None, {}, []
        self._traffic.accumulating = False
