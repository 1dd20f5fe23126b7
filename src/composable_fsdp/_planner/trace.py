"""Runs one forward and backward of a skeleton, and records its events and its activations."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, cast

import torch
from torch import Tensor, nn

from .._api.recompute import Recomputed, checkpoint_module
from .._errors import ShardingError
from .._recompute.inputs import offloading_on_meta
from .._runtime.buckets.bucket import Bucket
from .._runtime.memory.budget import Budget, Progress
from .._runtime.memory.choice import Choice, Key
from .._runtime.step.protocols import Observer, RunningForward
from .._runtime.step.weights import Weights
from .._runtime.units.forward import Forward
from .._text import first_line
from .._torch.autograd import graph_task, in_backward, run_when_ready
from .._torch.tensors import Operator, Unobserved
from .._tree import leaves, map_instances
from .activations import LOSS, Census, Logits
from .events import Call, Event, Kind, Recording
from .job import Batch, Job
from .kernels import kernels_of_device
from .meter import META, meta_like, on_free, storage_id, tensors_of
from .offload import DryCopy, Host
from .skeleton import Skeleton

_READS = "Some parameters are used outside their unit's forward, and are gathered again for that."


def trace(
    skeleton: Skeleton, batch: Batch, job: Job, uncounted: Logits | None, kept: frozenset[Key] | None
) -> Recording:
    """With a budget, `kept` is what the runtime has chosen neither to recompute nor to offload."""
    recorder, host = _Recorder(skeleton, uncounted), Host(skeleton.values)
    with contextlib.ExitStack() as stack:
        stack.enter_context(kernels_of_device(accelerator=job.hardware.fused_kernels))
        if job.recompute:
            for module in skeleton.recomputed:
                if not isinstance(own := vars(module).get("forward"), Recomputed):
                    checkpoint_module(module)
                    stack.callback(_restore_forward, module, own)
        if job.offload_inputs:
            _offload_inputs(skeleton.model, stack)
        if job.hardware.name != "cpu":
            stack.enter_context(offloading_on_meta(functools.partial(DryCopy, host)))
        recorder.install(stack)
        if kept is not None:
            recorder.act_as_budget(kept, stack)
        try:
            recorder.step(batch)
        except ShardingError:
            raise
        except Exception as error:
            cause = f"{type(error).__name__}: {first_line(error)}"
            raise ShardingError(
                f"A step on the example inputs failed on the meta device ({cause}). "
                "Check the inputs, or plan without them."
            ) from error
    known = set(map(id, skeleton.params))
    if new := [name for name, param in skeleton.model.named_parameters() if id(param) not in known]:
        raise ShardingError(f"The forward makes the parameter {new[0]}. Run one forward before planning.")
    events = list(recorder.events)
    notes = [*recorder.notes, *skeleton.values.notes, *_unreached(skeleton, events)]
    return Recording(
        events, notes, recorder.by_module(), recorder.logits(), recorder.logits_bytes(), host.peak
    )


def _offload_inputs(model: nn.Module, stack: contextlib.ExitStack) -> None:
    for name, module in model.named_modules():
        if isinstance(own := vars(module).get("forward"), Recomputed):
            vars(module)["forward"] = own.with_offload(name)
            stack.callback(_restore_forward, module, own)


def _unreached(skeleton: Skeleton, events: list[Event]) -> list[str]:
    """A note on what other inputs would train too, as images would a model that was given only text."""
    reached = {event.param for event in events if event.kind is Kind.GRADIENT}
    params = skeleton.model.named_parameters()
    sizes = {
        name: p.numel() for name, p in params if p.requires_grad and skeleton.number_of(p) not in reached
    }
    if not sizes:
        return []
    return [
        f"These inputs give no gradient to {sum(sizes.values()):,} trainable parameters, such as "
        f"{max(sizes, key=sizes.__getitem__)}, so no optimizer state is counted for them."
    ]


def _restore_forward(module: nn.Module, own: object) -> None:
    del vars(module)["forward"]
    if own:
        vars(module)["forward"] = own


class _Tap(torch.autograd.Function):
    """Makes a tensor, and hands its gradient to `catch` instead of passing it on."""

    @staticmethod
    def forward(ctx: Any, after: Tensor, make: Callable[[], Tensor], catch: Callable[[Any], None]) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.catch = catch
        return make()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[None, None, None]:
        ctx.catch(grad)
        return None, None, None


_tap: Callable[..., Tensor] = _Tap.apply


class _Listener(Budget):
    """Passes on what recomputed modules report, for the replay model's budget. It measures nothing itself."""

    def __init__(self, report: Callable[..., None]) -> None:
        super().__init__(0, cast(Any, None), lambda: Progress(0, 0, 0), [])
        self._report = report

    def forward_starts(self, unit: str, inputs: Any, *, recorded: bool) -> None:
        pass

    def will_recompute(self, module: str, size: float) -> None:
        self._report(Kind.MEASURED, measured=(module, size))

    def has_offloaded(self, module: str, size: int) -> None:
        self._report(Kind.OFFLOADED, measured=(module, size))


class _Recorder(Census, Observer):
    """Counts the activations, and watches what the model does with the weights that the runtime gives it.

    Each weight is swapped for a placeholder, which keeps its gradient from the runtime. The placeholder has a
    storage of its own, by which its uses are recognized.
    """

    def __init__(self, skeleton: Skeleton, uncounted: Logits | None) -> None:
        super().__init__(uncounted)
        self.events: list[Event] = []
        self.notes: dict[str, None] = {}
        self._skeleton, self._task = skeleton, -1
        self._weights: dict[int, tuple[Call, int, object]] = {}
        """By the identity of its storage: a placeholder's call, its parameter, and what reports its end."""
        self._anchor = torch.empty((), device=META, requires_grad=True)
        self._latest: dict[int, Call] = {}
        """By the number of its module: each unit's last forward."""
        self._has_budget = False

    def install(self, stack: contextlib.ExitStack) -> None:
        self.watch(self._skeleton.model, stack)
        runtime = self._skeleton.root.runtime
        runtime.observer = self
        stack.callback(setattr, runtime, "observer", None)
        for number, param in enumerate(self._skeleton.params):
            if param.requires_grad:  # for a gradient from a use outside its unit
                stack.enter_context(param.register_hook(functools.partial(self._gradient, None, number)))
        for unit in self._skeleton.root.tree():
            if (module := unit.module()) is not None and not isinstance(module, torch.jit.ScriptModule):
                stack.enter_context(module.register_forward_hook(self._watch_output))

    def act_as_budget(self, kept: frozenset[Key], stack: contextlib.ExitStack) -> None:
        cache, self._has_budget = self._skeleton.root.runtime.executor.cache, True
        stack.callback(cache.start_measuring, None)
        stack.callback(setattr, cache, "choice", cache.choice)
        cache.choice = Choice(dict.fromkeys(kept, 0))
        cache.start_measuring(_Listener(self._record))

    def step(self, batch: Batch) -> None:
        def to_meta(tensor: Tensor) -> Tensor:
            placeholder = self._skeleton.values.to_meta(tensor)
            self.count(placeholder)
            return placeholder.requires_grad_(tensor.requires_grad)

        args, kwargs = map_instances(Tensor, to_meta, (batch.args, batch.kwargs))
        self.outside = LOSS
        with self:
            loss = (batch.loss_fn or _default_loss)(self._skeleton.model(*args, **kwargs))
            if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.requires_grad:
                raise ShardingError("The loss must be one number that depends on a trainable parameter.")
            self.claim(loss)
            loss.register_hook(self._backward_starts)
            loss.backward()
            self._record(Kind.END)
        self._weights.clear()

    def _backward_starts(self, grad: Tensor) -> None:
        self._task = graph_task()
        self._record(Kind.BACKWARD)

    def _watch_output(self, module: nn.Module, args: Any, output: Any) -> None:
        if (call := self._latest.pop(self._skeleton.number_of(module), None)) and not call.recomputing:
            for leaf in leaves(output):
                if isinstance(leaf, Tensor) and leaf.grad_fn is not None:
                    leaf.grad_fn.register_prehook(lambda _: self._record(Kind.REACHED, call))

    def _record(self, kind: Kind, call: Call | None = None, param: int = 0, **details: Any) -> None:
        task = graph_task() if in_backward() else self._task
        self.events.append(Event(kind, call, param, task=task, peak=self.peak, level=self.live, **details))
        self.peak = self.live

    # Operations

    def use(self, tensor: Tensor, key: int) -> None:
        if key in self._weights:
            (call, param, _), last = self._weights[key], self.events[-1]
            if not call.recomputing and in_backward() and (last.kind, last.call) != (Kind.NEED, call):
                self._record(Kind.NEED, call, param)

    def run(self, func: Operator, args: Any, kwargs: Any, inputs: list[Tensor], storages: list[int]) -> Any:
        values, on_meta = self._skeleton.values, [tensor.is_meta for tensor in inputs]
        if not any(on_meta) and kwargs.get("device") != META:
            return func(*args, **kwargs)
        if not all(on_meta):
            # A tensor made on the CPU during forward would be on the model's device in a real run.
            args, kwargs = map_instances(
                Tensor, lambda tensor: tensor if tensor.is_meta else values.to_meta(tensor), (args, kwargs)
            )
            inputs = tensors_of((*args, *kwargs.values()))
            storages = list(map(storage_id, inputs))
        self.notice(func, args)
        if func.__name__ == "_grouped_mm.default":
            return _grouped_mm(*args)
        remembered = super().run
        return values.run(
            func, args, kwargs, storages, lambda: remembered(func, args, kwargs, inputs, storages)
        )

    # What the runtime reports

    def observe_read(self, bucket: Bucket, index: int, *, casts: bool = False) -> None:
        self.notes[_READS] = None
        self._record(Kind.READ, param=self._skeleton.number_of(bucket.params[index]()), casts=casts)

    def observe_forward(self, forward: RunningForward) -> None:
        opened = cast(Forward, forward)
        opened.enter(self._with_placeholders(opened))

    def observe_loan(self, forward: RunningForward) -> None:
        lent, undo = cast(Forward, forward), contextlib.ExitStack()
        call = Call(self._skeleton.number_of(lent.unit.module()), in_backward(), lent.recorded)
        self._record(Kind.LOAN, call)
        lent.enter(undo)
        for weights in lent.unit.weights:
            self._swap(call, weights, undo)

    @contextlib.contextmanager
    def _with_placeholders(self, opened: Forward) -> Iterator[None]:
        call = Call(self._skeleton.number_of(opened.hooks.module()), in_backward(), opened.recorded)
        self._latest[call.module] = call
        self._record(Kind.OPEN, call)
        with contextlib.ExitStack() as undo:
            undo.callback(self._record, Kind.CLOSE, call)
            for weights in opened.unit.weights:
                self._swap(call, weights, undo)
            yield

    def _swap(self, call: Call, weights: Weights, undo: contextlib.ExitStack) -> None:
        placeholders = [self._placeholder(call, param, weights.dtype) for param in weights.params]
        for holder, key, at in weights.tensor_refs:
            undo.callback(holder.__setitem__, key, holder[key])
            holder[key] = placeholders[at]

    def _placeholder(self, call: Call, param: Tensor, dtype: torch.dtype) -> Tensor:
        def make() -> Tensor:
            with Unobserved():
                return meta_like(param, dtype)

        number = self._skeleton.number_of(param)
        if param.requires_grad and call.with_gradients:
            weight = _tap(self._anchor, make, functools.partial(self._gradient, call, number))
            run_when_ready(weight.grad_fn)
        else:
            weight = make()
        if self._has_budget:  # It must not count as an activation that a recomputation saves.
            vars(weight)["_is_param"] = True
        key = storage_id(weight)
        self._weights[key] = call, number, on_free(weight, functools.partial(self._dropped, key))
        return weight

    def _dropped(self, key: int) -> None:
        self._record(Kind.DROP, *self._weights.pop(key)[:2])

    def _gradient(self, call: Call | None, param: int, grad: Tensor | None) -> None:
        if grad is not None:
            # From here on the replay model counts it, since the strategy decides how long it lives.
            full = grad.untyped_storage().nbytes() == grad.nbytes
            if full:
                self.forget(storage_id(grad))
            self._record(Kind.GRADIENT, call, param, strides=grad.stride() if full else None)


def _grouped_mm(left: Tensor, right: Tensor, offsets: Tensor | None = None, *rest: Any) -> Tensor:
    """Experts' matrix products. The meta kernel insists on bfloat16, which the real ones do not."""
    groups = {(2, 2): (len(offsets if offsets is not None else left),), (3, 3): left.shape[:1]}
    return left.new_empty((*groups.get((left.ndim, right.ndim), ()), left.shape[-2], right.shape[-1]))


def _default_loss(output: Any) -> Tensor | None:
    """The model's own loss if it returns one, or else the sum of its outputs' means."""
    loss = output.get("loss") if isinstance(output, dict) else getattr(output, "loss", None)
    if isinstance(loss, Tensor):
        return loss
    outputs: list[Tensor] = []

    def collect(tensor: Tensor) -> Tensor:
        if tensor.requires_grad:
            outputs.append(tensor.mean())
        return tensor

    map_instances(Tensor, collect, list(output.values()) if isinstance(output, dict) else output)
    return functools.reduce(torch.add, outputs) if outputs else None
