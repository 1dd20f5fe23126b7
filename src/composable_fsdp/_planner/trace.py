"""Runs one forward and backward of a skeleton, and records its events and its activations."""

import contextlib
import functools
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .._api.recompute import Recomputed, checkpoint_module
from .._errors import ShardingError
from .._options import MixedPrecision
from .._runtime.casting import CastBuffers, cast_floats
from .._runtime.scope import DOOR
from .._runtime.storing import dtypes_of
from .._torch.autograd import in_backward, run_when_ready
from .._torch.tensors import Op, Unobserved
from .._tree import map_instances
from .events import Call, Event, Kind, Trace
from .job import Batch, Job
from .kernels import kernels_of_device
from .meter import META, Meter, blank_like, on_free, storage_id, tensors_of
from .skeleton import Bone, Skeleton
from .text import first_line

_READS = "Some parameters are used outside their unit's forward, so the traffic for them is an estimate."


def trace(skeleton: Skeleton, batch: Batch, job: Job) -> Trace:
    recorder = _Recorder(skeleton, job.precision)
    with contextlib.ExitStack() as stack:
        stack.enter_context(kernels_of_device(accelerator=job.hardware.fused_kernels))
        for module in skeleton.recomputed if job.recompute else ():
            if not isinstance(own := vars(module).get("forward"), Recomputed):
                checkpoint_module(module)
                stack.callback(_restore_forward, module, own)
        recorder.install(stack)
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
    events = list(recorder.events)
    return Trace(events, [*recorder.notes, *skeleton.values.notes, *_unreached(skeleton, events)])


def _unreached(skeleton: Skeleton, events: list[Event]) -> list[str]:
    """A note on what other inputs would train too, as images would a model that was given only text."""
    reached = {event.param for event in events if event.kind is Kind.GRADIENT}
    params = skeleton.model.named_parameters()
    sizes = {name: p.numel() for name, p in params if p.requires_grad and id(p) not in reached}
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


class _Recorder(Meter):
    """Does for the skeleton what the runtime's hooks do, with blank weights that are not counted."""

    def __init__(self, skeleton: Skeleton, precision: MixedPrecision) -> None:
        super().__init__()
        self.events: list[Event] = []
        self.notes: dict[str, None] = {}
        self._skeleton, self._precision = skeleton, precision
        self._open: dict[Bone, tuple[nn.Module, contextlib.ExitStack]] = {}
        self._weights: dict[int, tuple[Call, object]] = {}
        self._resting: dict[int, int] = {}
        """For each tensor that stands for a parameter while its unit is closed, that parameter."""
        self._identities = {
            id(spot): id(spot.tensor) for bone in skeleton.bones for spot in bone.scope.parameters
        }
        self._anchor = torch.empty((), device=META, requires_grad=True)

    def install(self, stack: contextlib.ExitStack) -> None:
        resting: dict[int, Tensor] = {}
        for bone in self._skeleton.bones:
            for spot in bone.scope.parameters:
                param = spot.tensor
                if id(param) not in resting:
                    resting[id(param)] = self._at_rest(param, spot.in_norm)
                stack.callback(spot.holder.__setitem__, spot.key, param)
                spot.holder[spot.key] = resting[id(param)]
            # `checkpoint_module` finds its unit through the door, and asks it for the weights.
            unit = types.SimpleNamespace(reopened=functools.partial(self._reopened, bone))
            for _, module in bone.scope.modules:
                vars(module)[DOOR] = types.SimpleNamespace(unit=unit)
                stack.callback(vars(module).pop, DOOR)
            enter, leave = functools.partial(self._enter, bone), functools.partial(self._leave, bone)
            for module in dict.fromkeys([bone.scope.modules[0][1], *bone.scope.with_parameters]):
                stack.enter_context(module.register_forward_pre_hook(enter, prepend=True, with_kwargs=True))
                stack.enter_context(module.register_forward_hook(leave, always_call=True))

    def _at_rest(self, param: Tensor, in_norm: bool) -> Tensor:
        dtype = dtypes_of(param.dtype, in_norm, self._precision)[0]
        tensor = nn.Parameter(blank_like(param, dtype), param.requires_grad)
        self._resting[id(tensor)] = id(param)
        if param.requires_grad:
            tensor.register_post_accumulate_grad_hook(self._accumulated)
        return tensor

    def step(self, batch: Batch) -> None:
        def stand_in(tensor: Tensor) -> Tensor:
            blank = self._skeleton.values.stand_in(tensor)
            self.count(blank)
            return blank.requires_grad_(tensor.requires_grad)

        args, kwargs = map_instances(Tensor, stand_in, (batch.args, batch.kwargs))
        with self:
            loss = (batch.loss_fn or _default_loss)(self._skeleton.model(*args, **kwargs))
            if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.requires_grad:
                raise ShardingError("The loss must be one number that depends on a trainable parameter.")
            self._record(Kind.TURN)
            loss.backward()
            self._record(Kind.END)
        self._weights.clear()

    def _record(self, kind: Kind, call: Call | None = None, param: int = 0, strides: Any = None) -> None:
        self.events.append(Event(kind, call, param, strides, self.peak, self.live))
        self.peak = self.live

    # Operations

    def use(self, tensor: Tensor, key: int) -> None:
        if key in self._weights:
            call, last = self._weights[key][0], self.events[-1]
            if not call.recomputing and in_backward() and (last.kind, last.call) != (Kind.NEED, call):
                self._record(Kind.NEED, call)
        elif id(tensor) in self._resting:
            self.notes[_READS] = None
            self._record(Kind.READ, param=self._resting[id(tensor)])

    def run(self, func: Op, args: Any, kwargs: Any, inputs: list[Tensor], storages: list[int]) -> Any:
        values, on_meta = self._skeleton.values, [tensor.is_meta for tensor in inputs]
        if not any(on_meta) and kwargs.get("device") != META:
            return func(*args, **kwargs)
        if not all(on_meta):
            # A tensor made on the CPU during forward would be on the model's device in a real run.
            args, kwargs = map_instances(
                Tensor, lambda tensor: tensor if tensor.is_meta else values.stand_in(tensor), (args, kwargs)
            )
            inputs = tensors_of((*args, *kwargs.values()))
            storages = list(map(storage_id, inputs))
        if func.__name__ == "_grouped_mm.default":
            return _grouped_mm(*args)
        remembered = super().run
        return values.run(
            func, args, kwargs, storages, lambda: remembered(func, args, kwargs, inputs, storages)
        )

    # Units

    def _enter(self, bone: Bone, module: nn.Module, args: Any, kwargs: Any) -> Any:
        if bone in self._open:
            return None
        outermost = not self._open and not in_backward()
        self._start(bone, module)
        dtype, cast = self._precision.param_dtype, self._precision.cast_forward_inputs
        return cast_floats((args, kwargs), dtype) if dtype and (outermost if cast is None else cast) else None

    def _leave(self, bone: Bone, module: nn.Module, args: Any, output: Any) -> Any:
        if bone not in self._open or self._open[bone][0] is not module:
            return None
        self._open.pop(bone)[1].close()
        dtype = self._precision.output_dtype
        return cast_floats(output, dtype) if dtype and module is bone.module() else None

    @contextlib.contextmanager
    def _reopened(self, bone: Bone, module: nn.Module) -> Iterator[None]:
        if bone in self._open or not in_backward():
            yield
            return
        self._start(bone, module)
        try:
            yield
        finally:
            self._open.pop(bone)[1].close()

    def _start(self, bone: Bone, module: nn.Module) -> None:
        call, undo = Call(bone, in_backward()), contextlib.ExitStack()
        self._open[bone] = module, undo
        self._record(Kind.OPEN, call)
        undo.callback(self._record, Kind.CLOSE, call)
        # Made before anything that the unit computes, this node runs once backward has passed all of it.
        gate = _tap(self._anchor, _token, lambda _: self._record(Kind.DONE, call))
        weights = {param: self._weight(call, param, spot.tensor, gate) for param, spot in bone.params.items()}
        for spot in bone.scope.parameters:
            undo.callback(spot.holder.__setitem__, spot.key, spot.tensor)
            spot.holder[spot.key] = weights[self._identities[id(spot)]]
        if dtype := self._precision.buffer_dtype:
            places = [(spot.holder, spot.key) for spot in bone.scope.buffers if not spot.in_norm]
            undo.callback(CastBuffers(places, dtype).restore)

    def _weight(self, call: Call, param: int, like: Tensor, gate: Tensor) -> Tensor:
        def make() -> Tensor:
            with Unobserved():
                return blank_like(like)

        if like.requires_grad and gate.requires_grad:
            weight = _tap(gate, make, functools.partial(self._gradient, call, param))
            assert weight.grad_fn is not None
            run_when_ready(weight.grad_fn)
        else:
            weight = make()
        key = storage_id(weight)
        self._weights[key] = call, on_free(weight, functools.partial(self._dropped, key, param))
        return weight

    def _dropped(self, key: int, param: int) -> None:
        self._record(Kind.DROP, self._weights.pop(key)[0], param)

    def _gradient(self, call: Call | None, param: int, grad: Tensor | None) -> None:
        if grad is not None:
            # From here on the replay counts it, since the strategy decides how long it lives.
            whole = grad.untyped_storage().nbytes() == grad.nbytes
            if whole:
                self.forget(storage_id(grad))
            self._record(Kind.GRADIENT, call, param, grad.stride() if whole else None)

    def _accumulated(self, tensor: Tensor) -> None:
        self._gradient(None, self._resting[id(tensor)], tensor.grad)
        tensor.grad = None


def _grouped_mm(left: Tensor, right: Tensor, offsets: Tensor | None = None, *rest: Any) -> Tensor:
    """Experts' matrix products. The meta kernel insists on bfloat16, which the real ones do not."""
    groups = {(2, 2): (len(offsets if offsets is not None else left),), (3, 3): left.shape[:1]}
    return left.new_empty((*groups.get((left.ndim, right.ndim), ()), left.shape[-2], right.shape[-1]))


def _token() -> Tensor:
    with Unobserved():
        return torch.empty((), device=META)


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
