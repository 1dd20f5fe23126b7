"""Hooks around an optimizer's step: what the ranks compare, and which tensors the step runs on.

Note [The shadow]: torch's elementwise optimizers step plain local shards, which spares the dispatch of each
operation. Each such optimizer first lists a group's tensors, and then hands the lists to its kernels. The
step runs on a shadow, a shallow copy of the optimizer, which exchanges the listed tensors for their local
shards in between. The real optimizer keeps its own tensors, so a step that raises leaves nothing to undo. A
group with anything out of the ordinary keeps its sharded tensors, which is slower and gives the same result.
"""

import contextlib
import functools
import inspect
import itertools
import operator
import sys
import weakref
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from ..._errors import ShardingError
from ..._quantized import local_step
from ..._tensor.agreement import is_plain
from ..._tensor.history import HISTORY, NO_HISTORY, History
from ..._tensor.parameter import ShardedParameter, parameter_type
from ..._tensor.sharded import ShardedTensor
from ..._tensor.spec import ShardSpec
from ..._torch.autograd import in_backward
from ..._torch.frames import optimizer_step_frame
from ..._torch.modules import (
    HOOK_KEY,
    LISTS_TENSORS,
    compiler_callback,
    never_compiled,
    not_compiled_itself,
    step_hooks_of,
)
from ..._torch.tensors import bump_versions
from ..runtime import Runtime
from ..units.lookup import live_roots
from ..units.param import ManagedParam
from .survey import COUNTERS, ELEMENTWISE, MOMENT_NUMBERS, Survey, recut_state, survey

_KERNEL_CHOICES = {"foreach", "fused", "capturable", "differentiable"}
"""Options that change no result."""


_known: weakref.WeakKeyDictionary[Optimizer, Survey] = weakref.WeakKeyDictionary()
in_parts: set[Optimizer] = set()
"""The optimizers that are in the middle of a step in parts. See Note [A step in parts]."""


def params_of(optimizer: Optimizer) -> list[Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"]]


def managed_by(optimizer: Optimizer) -> dict[Runtime, list[ManagedParam]]:
    return _look_at(optimizer).managed_params


def takes_parts(optimizer: Optimizer) -> bool:
    """Whether `offload_optimizer` divides its steps. A wrapper leaves that to the optimizer inside it."""
    return _look_at(optimizer).takes_parts


def last_step_of(optimizer: Optimizer) -> int:
    """Its runtime's clock after its last step, or 0. Loading a state dict makes it 0 again."""
    return _look_at(optimizer).last_step


def _look_at(optimizer: Optimizer) -> Survey:
    if optimizer in in_parts:  # Its groups and its state show only the current part.
        return _known[optimizer]
    groups, known = optimizer.param_groups, _known.get(optimizer)
    key = id(optimizer.state), [len(group["params"]) for group in groups]
    if known and known.key == key and known.groups is groups:
        had_set_up = known.managed_count != ManagedParam.count
        if not (had_set_up and known.is_outdated()):
            return known
    known = _known[optimizer] = survey(optimizer, key, known)
    return known


def _take_on(strays: set[int]) -> None:
    """Set up the models that have gained any of `strays` in their last forward, or past torch's hooks.

    Until then such a parameter has this rank's own gradient.
    """
    for root in live_roots():
        module = root.module()
        if module is not None and not strays.isdisjoint(map(id, module.parameters())):
            root.prepare()


@not_compiled_itself
def _before_step(
    on_first_step: Callable[[Optimizer], None], optimizer: Optimizer, args: Any, kwargs: Any
) -> None:
    is_compiled = torch.compiler.is_compiling() or compiler_callback() is not None
    _start_step(on_first_step, optimizer, args, kwargs, is_compiled)


@never_compiled
def _start_step(
    on_first_step: Callable[[Optimizer], None],
    optimizer: Optimizer,
    args: Any,
    kwargs: Any,
    is_compiled: bool,
) -> None:
    """Ahead of the program's hooks."""
    if optimizer in in_parts:  # A subclass calls the step of its base class.
        return
    known = _look_at(optimizer)
    for hooks in step_hooks_of(optimizer):
        _part_hooks(hooks)
    for runtime, managed_params in known.managed_params.items():
        if runtime.schedule.asleep:
            for managed in managed_params:
                managed.require_awake("be stepped")
    if not known.has_stepped:
        known.has_stepped = True
        on_first_step(optimizer)
    if known.strays:
        _take_on(known.strays)
        known = _look_at(optimizer)
        known.strays = set()
    if known.attachments != ManagedParam.attachments:
        recut_state(optimizer, known)
    closure = _closure_in(optimizer, args, kwargs)
    if in_backward():
        _refuse_step_in_backward(known)
    if known.replicas:
        known.replicas.refuse_unseen_casts()
        if closure is None:
            known.replicas.average_assigned_gradients()
    known.counters.clear()  # of a step that raised
    known.is_in_hook = any(each.state.in_hooks and each.state.stepping for each in known.managed_params)
    for runtime, managed_params in known.managed_params.items():
        runtime.recover()
        if closure is None:
            _refuse_unreduced(runtime, managed_params)
        if runtime.state.start_step(optimizer_step_frame()) and runtime.observer:
            runtime.observer.observe_step(optimizer, closure)
        runtime.state.in_hooks = True
        runtime.count_step()
        params: Iterable[Any] = (managed.param() for managed in known.common.get(runtime, {}).values())
        if any(map(optimizer.state.get, params)):  # Of two optimizers with state, all must step the same.
            writes = runtime.schedule.writes
            writes.count(f"a step of {type(optimizer).__name__}", max(known.stepped_at, writes.started_at))
    _show_native_grads(known, True)
    known.last_step = known.stepped_at = max((runtime.clock for runtime in known.managed_params), default=0)
    if known.managed_params:
        add_last_hook(optimizer, functools.partial(_enter_optimizer, is_compiled))
        after = step_hooks_of(optimizer)[1]
        key = next(iter(after), HOOK_KEY)
        after[key] = functools.partial(_in_turn, after.get(key), _leave_optimizer, None)


def add_last_hook(optimizer: Optimizer, hook: Callable[..., Any]) -> None:
    """For a global hook before a step: have `hook` run in this step, behind all others.

    It shares the entry of the program's last hook. That one may remove itself as it runs, which torch allows
    only if no entry follows.
    """
    before = step_hooks_of(optimizer)[0]
    key = next(reversed(before), HOOK_KEY)
    before[key] = functools.partial(_in_turn, before.get(key), None, hook)


@not_compiled_itself
def _in_turn(theirs: Any, before: Any, after: Any, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
    if before:
        before(optimizer)
    arguments = None if theirs is None else theirs(optimizer, args, kwargs)
    if after:
        args, kwargs = arguments or (args, kwargs)
        arguments = after(optimizer, args, kwargs) or arguments
    return arguments


def _part_hooks(hooks: dict[int, Any]) -> None:
    """Leave only the program's own, which may have changed since the last step."""
    for key, hook in list(hooks.items()):
        while isinstance(hook, functools.partial) and hook.func is _in_turn:
            hook = hooks[key] = hook.args[0]
        if hook is None:
            del hooks[key]


def _closure_in(optimizer: Optimizer, args: Any, kwargs: Any) -> Callable[[], Any] | None:
    position = _closure_position(type(optimizer).step)
    closure = args[position] if len(args) > position else kwargs.get("closure")
    return closure if callable(closure) else None


@never_compiled
def _enter_optimizer(is_compiled: bool, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
    """Behind the program's hooks, which may have changed options, gradients, state and the closure."""
    known, closure = _look_at(optimizer), _closure_in(optimizer, args, kwargs)
    if known.replicas:
        if closure is None:
            known.replicas.average_assigned_gradients(again=True)
        known.replicas.compare_edits()
    for runtime in known.managed_params:
        runtime.state.in_hooks = False
    has_shadow = _has_shadow(optimizer, known, is_compiled)
    compares = not (has_shadow or known.takes_parts)  # A shadow and a step in parts compare by themselves.
    wrapped = closure and functools.partial(_run_closure, optimizer, closure, compares=compares)
    if compares:
        compare_step(optimizer)
    elif not known.takes_parts:
        shadow = shallow_copy(optimizer)
        args, wrapped = (shadow, *args[1:]), functools.partial(_fill_shadow, optimizer, shadow, wrapped)
    if wrapped is None:
        return None
    if len(args) > (position := _closure_position(type(optimizer).step)):
        return (*args[:position], wrapped, *args[position + 1 :]), kwargs
    return args, {**kwargs, "closure": wrapped}


def _has_shadow(optimizer: Optimizer, known: Survey, is_compiled: bool) -> bool:
    # The compiler, `join` and a lazy device each need to see the operations on the real tensors.
    is_watched = is_compiled or any(r.observer or r.comm.lockstep for r in known.managed_params)
    return bool(known.library or (type(optimizer) in ELEMENTWISE and known.has_sharded and not is_watched))


def shallow_copy(optimizer: Optimizer) -> Optimizer:
    shadow = object.__new__(type(optimizer))
    vars(shadow).update(vars(optimizer))
    return shadow


def step_unhooked(optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
    """For a hook before a step: run the step's own method, on the shadow if there is one."""
    step = optimizer_step_frame().f_locals["func"]
    if _has_shadow(optimizer, _look_at(optimizer), False):
        step(shadow := shallow_copy(optimizer), functools.partial(_fill_shadow, optimizer, shadow, None))
    else:
        step(optimizer, *args, **kwargs)


@functools.cache
def _closure_position(step: Callable[..., Any]) -> int:
    """The closure's position among `step`'s arguments. A wrapper's `*args` are taken to start with it."""
    for position, formal in enumerate(inspect.signature(step).parameters.values()):
        if formal.kind is formal.VAR_POSITIONAL:
            return max(position, 1)
        if formal.name == "closure" and formal.kind is not formal.KEYWORD_ONLY:
            return position
    return sys.maxsize


def compare_step(optimizer: Optimizer) -> None:
    """All ranks must step the same parameters, each with the same options and the same state.

    Call it as late as the step allows, since a hook or a closure may change any of them. Each term is
    weighted by its parameter's key, so the order in which a rank lists them does not count.
    """
    known = _look_at(optimizer)
    for runtime, common in known.common.items():
        digest, with_gradients = _digest_of_state(runtime, common, optimizer.state), 0
        for group in optimizer.param_groups:
            keys = 0
            for param in group["params"]:
                if managed := common.get(id(param)):
                    keys += managed.key
                    grad = param._grad_value if isinstance(param, ShardedParameter) else param.grad
                    with_gradients += 0 if grad is None else managed.key
            if keys:
                digest += keys * _compare_options(runtime, optimizer, group)
        runtime.schedule.writes.count(f"a step of {type(optimizer).__name__}", digest + with_gradients)
        if with_gradients and known.has_sharded:
            runtime.merge_late_edits()


def _digest_of_state(runtime: Runtime, common: dict[int, ManagedParam], state: dict[Any, Any]) -> int:
    """Covers each sharded tensor's history, the parameter that it was made for, and where it is now."""
    digest = 0
    for param, entries in state.items():
        if type(entries) is not dict:
            continue
        of_param = 0
        for name, value in entries.items():
            if type(value) is ShardedTensor and (sharding := value._sharding).runtime is runtime:
                history = getattr(value._local, HISTORY, NO_HISTORY)
                of_param += MOMENT_NUMBERS.get(name, 1) * (sharding.key + history.digest)
        digest += of_param * (managed.key if (managed := common.get(id(param))) else 1)
    return digest


def _compare_options(runtime: Runtime, optimizer: Optimizer, group: dict[str, Any]) -> int:
    """Has the ranks compare those that are tensors, and returns a digest of those that are numbers."""
    options: dict[str, Any] = {
        key: group.get(key) for key in sorted(optimizer.defaults.keys() - _KERNEL_CHOICES)
    }
    options["grad_scale"] = getattr(optimizer, "grad_scale", None)
    numbers = []
    for key, option in options.items():
        for value in option if isinstance(option, tuple | list) else [option]:
            if isinstance(value, Real):
                numbers.append(float(value))
            # A Parameter may be a learning rate. In a list it names a weight, perhaps this rank's own.
            elif type(value) is Tensor or (isinstance(option, Tensor) and is_plain(option)):
                runtime.require_equal(f"the weights by {type(optimizer).__name__}'s {key}", value)
    return zlib.crc32(repr(numbers).encode())


def _show_native_grads(known: Survey, show: bool) -> None:
    if not ShardSpec.any_is_compiled:
        return
    for common in known.common.values():
        for managed in common.values():
            if type(param := managed.param()) is ShardedParameter and param._sharding.is_compiled:
                param._show_native_grad(show)


def _refuse_step_in_backward(known: Survey) -> None:
    for runtime, managed_params in known.managed_params.items():
        for managed in managed_params:
            if managed.bucket and runtime.backward.has_reached(managed.bucket):
                raise ShardingError(
                    f"An optimizer steps {managed.name} in the middle of backward, as under "
                    "_apply_optimizer_in_backward, and the averaged gradient is not there yet. Step in a "
                    "hook of register_post_accumulate_grad_hook, which runs once it is."
                )


def _refuse_unreduced(runtime: Runtime, managed_params: list[ManagedParam]) -> None:
    for bucket in runtime.executor.unsynced:
        for index, _, grad in bucket.held():
            if any(managed.bucket is bucket and managed.index == index for managed in managed_params):
                raise grad.refusal()


def _run_closure(optimizer: Optimizer, closure: Callable[[], Any], *, compares: bool) -> Any:
    with contextlib.ExitStack() as stack:
        for runtime in managed_by(optimizer):
            stack.enter_context(runtime.state.closure())
        loss = closure()
        if replicas := _look_at(optimizer).replicas:
            replicas.average_assigned_gradients()
            replicas.note_edits()
    _show_native_grads(_look_at(optimizer), True)
    for runtime, managed_params in managed_by(optimizer).items():
        runtime.look_at_gradients()
        _refuse_unreduced(runtime, managed_params)
    if compares:
        compare_step(optimizer)
    if isinstance(optimizer, torch.optim.LBFGS):
        # It steers by the loss, which must be the one that the averaged gradients belong to.
        runtime, managed_params = next(iter(managed_by(optimizer).items()))
        if bucket := next((managed.bucket for managed in managed_params if managed.bucket), None):
            mine = torch.as_tensor(loss).detach()
            losses = runtime.stack(
                bucket.topologies[bucket.stage], mine, "averaging the loss", across_replicas=True
            )
            return losses.mean(0) if bucket.mean else losses.sum(0)
    return loss


@never_compiled
def _leave_optimizer(optimizer: Optimizer) -> None:
    """Ahead of the program's hooks after a step."""
    known = _known[optimizer]
    _compare_counters(known)
    # A step that ran the model may have applied a rank's own gradients, so the next compares the replicas.
    if known.replicas and all(runtime.state.updating for runtime in known.managed_params):
        known.replicas.note_versions()
    for runtime in known.managed_params:
        runtime.state.in_hooks = True


@never_compiled
def _after_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    if optimizer in in_parts or (known := _known.get(optimizer)) is None:
        return
    _show_native_grads(known, False)
    if known.library:
        local_step.name_places(optimizer)
    for runtime, managed_params in known.managed_params.items():
        runtime.state.in_hooks = known.is_in_hook  # An outer step may go on.
        is_outermost = runtime.state.finish_step(optimizer_step_frame())
        if is_outermost and runtime.weights_are_aliased:
            runtime.refresh_aliases(managed_params)


def watch_optimizers(on_first_step: Callable[[Optimizer], None]) -> None:
    register_optimizer_step_pre_hook(functools.partial(_before_step, on_first_step))
    register_optimizer_step_post_hook(_after_step)


_ORDINARY = {
    parameter_type(keeps_low_precision_grads=False, offloaded=False, was_dtensor=was_dtensor)
    for was_dtensor in (False, True)
}


def _fill_shadow(optimizer: Optimizer, shadow: Optimizer, closure: Callable[[], Any] | None) -> Any:
    """The shadow's closure. It runs after all hooks, which may load a state dict or change an option."""
    loss = closure() if closure else None
    vars(shadow).update(vars(optimizer))
    known = _look_at(optimizer)
    if optimizer not in in_parts:
        compare_step(optimizer)
    if known.library:
        shadow.param_groups, shadow.state = [], defaultdict(dict)
        with torch.no_grad():
            local_step.fill(known.library, optimizer, shadow)
        return loss
    runtimes = len(known.managed_params)
    shadow.param_groups = [part for group in optimizer.param_groups for part in _divided(group, runtimes)]
    vars(shadow)[LISTS_TENSORS] = functools.partial(_list_local_shards, optimizer, weakref.ref(shadow))
    return loss


# What follows goes through many parameters in each step, and so leaves its loops to `map`.
_sharding, _local, _owner = map(operator.attrgetter, ("_sharding", "_local", "_owner"))
_key, _is_shared = operator.attrgetter("key"), operator.attrgetter("is_shared")
_is_summoned, _is_uninitialized = operator.attrgetter("summoned"), operator.attrgetter("uninitialized")


def _divided(group: dict[str, Any], runtimes: int) -> list[dict[str, Any]]:
    """Groups whose parameters are all plain, or all of one type and runtime.

    The ranks compare the numbers of a call on sharded tensors, and an ignored parameter's may differ.
    """
    params = group["params"]
    if runtimes == 1 and _ORDINARY.issuperset(map(type, params)):
        return [group]
    parts = defaultdict(list)
    for param in params:
        runtime = param._sharding.runtime if isinstance(param, ShardedTensor) else None
        parts[runtime, type(param) in _ORDINARY].append(param)
    return [{**group, "params": part} for part in parts.values()]


def _list_local_shards(
    optimizer: Optimizer, shadow: Callable[[], Any], group: dict[str, Any], *lists: list[Any]
) -> Any:
    """Have `optimizer` fill the `lists` for its kernels, and then put local shards in their places.

    They are the parameters that have a gradient, those gradients, and one list for each entry of the state.
    """
    result = getattr(optimizer, LISTS_TENSORS)(group, *lists)
    params, grads, *entries = lists
    shadow().state = optimizer.state
    keys = {id(value): key for key, value in optimizer.state.get(params[0], {}).items()} if params else {}
    named = [(keys.get(id(values[0])), values) for values in entries if values]
    counters = [(key, values) for key, values in named if key in COUNTERS]
    moments = [values for key, values in named if key not in COUNTERS]
    are_numbers = all(_are(Tensor, values) for _, values in counters)
    if group.get("differentiable") or not (are_numbers and _are_ordinary(params, [grads, *moments])):
        return result
    # What follows stands for what dispatch would do around the kernels' writes.
    runtime, name = params[0]._sharding.runtime, f"the weights by {type(optimizer).__name__}'s"
    owners = list(map(_owner, params))
    runtime.before_write(params[0]._sharding.name, owners, owners)
    param_keys = list(map(_key, owners))
    for number, values in enumerate(moments):
        values[:] = map(_local, values)
        _renew_histories(runtime, f"{name} state", number, param_keys, values)
    for key, values in counters:
        _known[optimizer].counters[runtime, f"{name} {key}"].update(zip(param_keys, values, strict=True))
    bump_versions(params)
    params[:], grads[:] = map(_local, params), map(_local, grads)
    shadow().state = defaultdict(dict)  # SGD stores its momentum again, by what is in these lists.
    return result


def _renew_histories(
    runtime: Runtime, name: str, number: int, keys: list[int], moments: list[Tensor]
) -> None:
    """Give a new history to each tensor that the program has made or changed since the last step.

    That tells it from the tensor that it has replaced. `compare_step` has compared the old digests.
    """
    histories = list(map(getattr, moments, itertools.repeat(HISTORY), itertools.repeat(NO_HISTORY)))
    if all(map(_is_shared, histories)):
        return
    shared = History(hash((runtime.clock, number)), is_shared=True)
    for key, moment, history in zip(keys, moments, histories, strict=True):
        if history.tally is not None:
            runtime.require_equal(name, history.tally, key)
        if not history.is_shared:
            setattr(moment, HISTORY, shared)


def _compare_counters(known: Survey) -> None:
    """Have the ranks compare the step counts. They are sorted, as ranks may group parameters differently."""
    for (runtime, name), by_key in known.counters.items():
        values = list(map(by_key.__getitem__, sorted(by_key)))
        is_on_one_device = len(set(map(Tensor.get_device, values))) == 1
        for numbers in [torch.stack(values)] if is_on_one_device else values:
            runtime.require_equal(name, numbers)
    known.counters.clear()


def _are(kind: type, values: list[Any]) -> bool:
    return set(map(type, values)) == {kind}


def _are_ordinary(params: list[Any], others: list[list[Any]]) -> bool:
    """Whether the weights have values, those are in their buckets, and the `others` are sharded alike."""
    if not params or type(params[0]) not in _ORDINARY:
        return False
    owners, shardings = list(map(_owner, params)), list(map(_sharding, params))
    if not all(owners) or any(map(_is_summoned, owners)) or any(map(_is_uninitialized, owners)):
        return False
    return all(_are(ShardedTensor, values) and list(map(_sharding, values)) == shardings for values in others)
