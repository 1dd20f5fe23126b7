"""The replay model: a sharded model that computes nothing, and uses its weights as a recording says."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .._runtime.units.lookup import HOOKS, unit_around
from .._runtime.units.param import managed_of
from .._torch.autograd import in_backward, set_priority
from .._torch.modules import BatchNorm, parameters_of, submodules_of
from .events import Call, Event, Kind, Recording
from .job import Job
from .ledger import Ledger
from .meter import META
from .skeleton import Skeleton
from .wire import DryCommContext, Sent


class _Shell(nn.Module):
    def __init__(self) -> None:
        nn.Module.__init__(self)

    def forward(self, play: Callable[[], None]) -> None:
        play()


class _NormShell(_Shell, BatchNorm):
    """Its parameters keep their precision."""


class _Save(torch.autograd.Function):
    """Saves a weight, as a product with it would."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(weight)
        return anchor


class _Cue(torch.autograd.Function):
    """In backward, it gives its input the gradient that `play` returns."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, weight: Tensor, play: Callable[[], Tensor | None]) -> Tensor:
        ctx.play = play
        return anchor

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor | None, None]:
        return None, ctx.play(), None


_save: Callable[..., Tensor] = _Save.apply
_cue: Callable[..., Tensor] = _Cue.apply


class ReplayModel:
    """Owns a tree of empty modules with the skeleton's parameters, which is sharded for one job.

    Its forward calls those modules, so the units' own hooks run. Its backward is autograd's: each recorded
    gradient has a node, these run in the recorded order, and each first plays the events that came before.
    """

    def __init__(self, skeleton: Skeleton, recording: Recording, job: Job) -> None:
        self.ledger, self.sent = Ledger(), Sent()
        self.optimizer_state = self.optimizer_temporaries = 0
        """On the device. The state is there from the end of the first step."""
        self.passing_state: dict[str, int] = {}
        """Offloaded state, which is on the device only during the optimizer's step."""
        self._job, self._has_stepped = job, False
        self.params = [
            nn.Parameter(torch.empty(param.shape, dtype=param.dtype, device=META), param.requires_grad)
            for param in skeleton.params
        ]
        self._modules = [(_NormShell if isinstance(m, BatchNorm) else _Shell)() for m in skeleton.modules]
        for shell, (children, params) in zip(self._modules, skeleton.outline, strict=True):
            submodules_of(shell).update((name, self._modules[at]) for name, at in children.items())
            parameters_of(shell).update((name, self.params[at]) for name, at in params.items())
        self.root = skeleton.shard(self._modules, job, DryCommContext(job, self.ledger, self.sent))
        self._numbers = {id(param): number for number, param in enumerate(self.params)}
        self._cues: defaultdict[int, list[Tensor]] = defaultdict(list)
        self._saved: dict[tuple[Call | None, int], Tensor] = {}
        self._deferring: set[Call | None] = set()
        """The calls at whose output backward's first gathers start."""
        self._anchor = torch.empty(0, device=META, requires_grad=True)
        self.load(recording)

    def load(self, recording: Recording) -> None:
        """Play this from the next step on."""
        self.recording, self._events, self._position = recording, recording.events, 0
        self._gradients: defaultdict[Call | None, list[int]] = defaultdict(list)
        """For each call, the positions of the events that need a node."""
        for position, event in enumerate(self._events):
            if event.kind in (Kind.GRADIENT, Kind.END):
                self._gradients[event.call].append(position)
        with_cues = {self._events[at].task for positions in self._gradients.values() for at in positions}
        self._tasks_without_gradients = {event.task for event in self._events} - with_cues - {-1}

    def step(self) -> None:
        """Leave this step's figures in `ledger` and `sent`."""
        ledger, job, sent = self.ledger, self._job, vars(self.sent)
        ledger.phase = "forward"
        ledger.restart()
        sent.update(vars(Sent()))
        # Unless something is kept between them, all micro-batches after the first are alike.
        played = job.micro_batches if job.cache or job.budget else min(job.micro_batches, 2)
        for _ in range(played):
            before = dict(sent)
            self._micro_batch()
        sent.update({key: n + (n - before[key]) * (job.micro_batches - played) for key, n in sent.items()})
        ledger.phase = "optimizer step"
        with ledger:
            self.root.runtime.count_step()
        if not self._has_stepped:
            ledger.stored, self._has_stepped = ledger.stored + self.optimizer_state, True
        ledger.beside(
            activations=self._events[-1].level,
            optimizer_temporaries=self.optimizer_temporaries,
            **self.passing_state,
        )
        for param in self.params:
            if param.grad is not None and (managed := managed_of(param)) and managed.bucket:
                managed.bucket.note_change()  # as the optimizer would
            param.grad = None

    def _micro_batch(self) -> None:
        self.ledger.phase, self._position = "forward", 0
        self.ledger.beside()
        with self.ledger:
            self._make_cues(None, dict(enumerate(self.params)))
            self._play_until(None)
        self._saved.clear()
        self._deferring.clear()

    def _play_until(self, last: Kind | None) -> None:
        """Play up to and with the next event of this kind that is not inside a call or a backward."""
        while self._position < len(self._events):
            if (event := self._advance()) and event.kind is last:
                return

    def _advance(self) -> Event | None:
        """Play the next event, or the whole run of autograd's engine that it starts."""
        event = self._events[self._position]
        if event.kind is Kind.GRADIENT and event.task in self._cues:
            self._backward(event.task)
        elif event.task in self._tasks_without_gradients and not in_backward():
            self._inner_backward(event.task)
        else:
            self._position += 1
            self.ledger.beside(activations=event.peak)
            self.ledger.beside(activations=event.level)
            self._play(event)
            return event
        return None

    def _play(self, event: Event) -> None:
        if event.kind is Kind.OPEN and event.call:
            self._call(event.call)
        elif event.kind is Kind.LOAN and event.call:
            with torch.set_grad_enabled(event.call.with_gradients):
                list(self._modules[event.call.module].parameters())  # To look at them is to borrow them.
            self._use_weights(event.call)
        elif event.kind is Kind.MEASURED:
            if (budget := self.root.runtime.executor.cache.budget) and budget.is_measuring:
                budget.will_recompute(*event.measured)
        elif event.kind is Kind.OFFLOADED:
            if budget := self.root.runtime.executor.cache.budget:
                budget.has_offloaded(event.measured[0], int(event.measured[1]))
        elif event.kind is Kind.REACHED and event.call in self._deferring:
            self.root.runtime.schedule.backward_has_begun()
        elif event.kind is Kind.BACKWARD:
            self.ledger.phase = "backward"
            self._backward(event.task)
        elif event.kind is Kind.NEED:
            node: Any = self._saved[event.call, event.param].grad_fn
            _ = node.saved_tensors
        elif event.kind is Kind.DROP:
            self._saved.pop((event.call, event.param), None)
        elif event.kind is Kind.READ and (managed := managed_of(self.params[event.param])):
            managed.read(casts=event.casts)

    # Forward

    def _call(self, call: Call) -> None:
        module = self._modules[call.module]
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(call.with_gradients))
            if call.recomputing:
                stack.enter_context(vars(module)[HOOKS].reopened())
            (module.forward if call.recomputing else module)(functools.partial(self._inside, call))

    def _inside(self, call: Call) -> None:
        self._use_weights(call)
        self._play_until(Kind.CLOSE)
        unit = vars(self._modules[call.module])[HOOKS].unit
        if unit.runtime.schedule.defers_gathers and not unit.children:
            self._deferring.add(call)

    @torch.enable_grad()
    def _use_weights(self, call: Call) -> None:
        unit = unit_around(self._modules[call.module])
        assert unit is not None
        weights = {
            self._numbers[id(each.params[at])]: holder[key]
            for each in unit.weights
            for holder, key, at in each.tensor_refs
        }
        for param, weight in weights.items():
            # torch's checkpoint keeps what a recomputation saves, and shows it to no other hook.
            self._saved[call, param] = weight.detach() if call.recomputing else _save(self._anchor, weight)
        self._make_cues(call, weights)

    # Backward

    def _make_cues(self, call: Call | None, weights: dict[int, Tensor]) -> None:
        for position in self._gradients.get(call, ()):
            event = self._events[position]
            weight = weights[event.param] if event.kind is Kind.GRADIENT else self._anchor
            cue = _cue(
                self._anchor, weight, functools.partial(self._gradient, event, weight.shape, weight.dtype)
            )
            set_priority(cue.grad_fn, len(self._events) - position)
            self._cues[event.task].append(cue)

    def _backward(self, task: int) -> None:
        cues = self._cues.pop(task)
        torch.autograd.backward(cues, [self._anchor.detach()] * len(cues))

    @torch.enable_grad()
    def _inner_backward(self, task: int) -> None:
        """The forward has called `autograd.grad` for its inputs, as a gradient penalty does."""

        def play() -> None:
            while self._events[self._position].task == task:
                self._advance()

        cue = _cue(self._anchor, self._anchor, play)
        torch.autograd.grad(cue, self._anchor, self._anchor.detach(), allow_unused=True)

    def _gradient(self, event: Event, shape: torch.Size, dtype: torch.dtype) -> Tensor | None:
        self._play_until(event.kind)
        assert self._events[self._position - 1] is event
        if event.kind is Kind.END:
            return None
        if event.strides:
            return torch.empty_strided(shape, event.strides, dtype=dtype, device=META)
        return torch.empty(shape, dtype=dtype, device=META)
