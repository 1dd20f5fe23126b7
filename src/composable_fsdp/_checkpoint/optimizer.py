"""Optimizer state by parameter name, so that it fits any order, grouping of units or world size.

The plain state of a sharded parameter is saved for each rank and stays plain: see Note [State keeps its
form]. The runtime therefore gets its one look at an optimizer before a save, and while the state is
empty in a load.
"""

import contextlib
import functools
import itertools
from collections import deque
from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .._api.state_dict_hooks import add_optimizer_hook, without_dtensors
from .._distribute.api import OWNER, WHOLE, DistributedOptimizer
from .._errors import CheckpointError, listing
from .._offload.paging import is_offloadable, offloads_state, put_away
from .._quantized import checkpoint_state, local_step
from .._quantized.low_bit import library_of
from .._runtime.optim.optimizers import managed_by, params_of, takes_parts
from .._runtime.optim.survey import moments_of
from .._runtime.units.param import managed_of
from .._tensor.sharded import ShardedTensor, wrap
from .._tree import map_instances
from . import values
from .model import ModelState
from .reader import Checkpoint, Saved, View

Optimizers = Optimizer | Mapping[str, Optimizer] | None

ONLY = "optimizer"
"""The name of an optimizer that was given without one."""


def by_name(optimizer: object) -> dict[str, Optimizer]:
    if optimizer is None:
        return {}
    named: dict[Any, Any] = dict(optimizer) if isinstance(optimizer, Mapping) else {ONLY: optimizer}
    for name, member in named.items():
        if not isinstance(name, str) or not hasattr(member, "param_groups"):
            raise CheckpointError(
                "optimizer must be an optimizer, or a mapping of names to optimizers, but it has a "
                f"{type(member if isinstance(name, str) else name).__name__}. Put other state in extra."
            )
    return named


def _names(optimizer: Optimizer, model: ModelState, label: str) -> list[list[str]]:
    names = {id(param): name for name, param in model.parameters.items()}
    for index, group in enumerate(optimizer.param_groups):
        if stray := [param for param in group["params"] if id(param) not in names]:
            raise CheckpointError(
                f"Group {index} of {label} has a parameter of shape {tuple(stray[0].shape)} that is not the "
                "model's. To save several modules, pass them in one nn.ModuleDict. Inside "
                "summon_full_params, leave the optimizer out."
            )
    return [[names[id(param)] for param in group["params"]] for group in optimizer.param_groups]


def layers_of(optimizer: Optimizer) -> list[Optimizer]:
    """Wrappers such as accelerate's and post-local SGD's, and last the optimizer that they wrap."""
    inner = vars(optimizer).get("optimizer") or vars(optimizer).get("optim")
    return [optimizer, *(layers_of(inner) if isinstance(inner, Optimizer) else ())]


def needs_parts(optimizer: object) -> bool:
    """Whether quantized state is for parameters that are still to be sharded, as new adapters are.

    It would be read for the full parameter, and so be quantized twice more.
    """
    low_bits = [last for each in by_name(optimizer).values() if library_of(last := layers_of(each)[-1])]
    return any(not managed_of(p) for each in low_bits for p in params_of(each))


def _classes(optimizer: Optimizer) -> list[str]:
    last = layers_of(optimizer)[-1]
    last = last.inner if isinstance(last, DistributedOptimizer) else last
    return [kind.__name__ for kind in type(last).__mro__ if kind not in Optimizer.__mro__]


def describe(
    label: str,
    optimizer: Optimizer,
    model: ModelState,
    put: Callable[[Tensor | None], values.Put],
    put_own: values.Put,
) -> dict[str, Any]:
    """`put` is told which parameter the tensors belong to. `put_own` is for those that no other rank has."""
    managed_by(layers_of(optimizer)[-1])  # shards what the next step would: see Note [State keeps its form]
    names, where = _names(optimizer, model, label), f"optimizers/{label}"
    with without_dtensors(layers_of(optimizer)[-1]):
        packed = dict(optimizer.state_dict())
    groups, state = packed.pop("param_groups"), dict(packed.pop("state"))
    numbered = zip(itertools.chain(*(g["params"] for g in groups)), itertools.chain(*names), strict=True)
    described, distributed = {}, isinstance(layers_of(optimizer)[-1], DistributedOptimizer)
    for number, name in numbered:
        if number in state:
            param = model.parameters[name]
            entry, cut = state.pop(number), isinstance(param, ShardedTensor) and not distributed
            found = entry.get(WHOLE) if distributed else entry
            place, found = (
                local_step.unnested(found) if library_of(layers_of(optimizer)[-1]) else (None, found)
            )
            if problem := local_step.foreign_state(optimizer, param, place):
                raise CheckpointError(problem)
            store = put_own if place else put(None if distributed else param)
            described[name] = {
                "dtype": values.dtype_name(param.dtype),
                "sharded_from": model.first_holder(param) if cut else None,
                "values": values.encode(found, f"{where}/{name}", store),
            }
            if place:
                described[name]["part"] = {"rank": model.rank, "place": str(place)}
            if distributed and entry[OWNER] is not None:
                described[name]["owner"] = model.ranks.index(entry[OWNER])
    options = [{k: v for k, v in group.items() if k not in ("params", "param_names")} for group in groups]
    return {
        "classes": _classes(optimizer),
        "groups": [
            {"params": members, "options": values.encode(chosen, f"{where}/groups/{index}", put(None))}
            for index, (members, chosen) in enumerate(zip(names, options, strict=True))
        ],
        "state": described,
        "other": values.encode({**packed, "state": state}, f"{where}/other", put(None)),
    }


@dataclass
class Staged:
    """State that is read and checked, and that the optimizer has not seen yet."""

    optimizer: Optimizer
    packed: dict[str, Any]
    missing: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)

    @torch.inference_mode(False)
    def apply(self) -> None:
        optimizer, state = self.optimizer, self.packed["state"]
        params = params_of(optimizer)
        *wrappers, inner = layers_of(optimizer)
        groups = inner.param_groups
        optimizer.state.clear()  # before the new state takes its room on the device
        is_offloaded = any(map(offloads_state, params)) and (
            takes_parts(inner) or isinstance(inner, DistributedOptimizer)
        )
        packed = self.packed
        if is_offloaded and type(inner).load_state_dict is Optimizer.load_state_dict:
            packed = {**packed, "state": _without_offloaded(state, params)}
        # Newer releases of torch warn of the cast that `_as_saved` undoes, unless told to leave it out.
        with getattr(torch.optim, "preserve_state_dtype_on_load", contextlib.nullcontext)():
            optimizer.load_state_dict(packed)
        add_optimizer_hook(optimizer)
        for wrapper in wrappers:
            if vars(wrapper).get("param_groups") is groups:  # or its scheduler would steer the old groups
                wrapper.param_groups = inner.param_groups
        loaded = dict(optimizer.state)
        for number, param in enumerate(params):
            if number in state and param in loaded:
                loaded[param] = _as_saved(loaded[param], state[number])
        optimizer.state.clear()
        managed_by(inner)  # see Note [State keeps its form]
        optimizer.state.update(loaded)
        if is_offloaded:
            put_away(inner, params)


def _without_offloaded(state: dict[Any, Any], params: list[Tensor]) -> dict[Any, Any]:
    """`load_state_dict` would put it all on the device. So it gets None, for which `_as_saved` makes up."""
    return state | {
        number: map_instances(Tensor, lambda value: None if is_offloadable(value) else value, state[number])
        for number, param in enumerate(params)
        if number in state and offloads_state(param)
    }


def _as_saved(loaded: Any, saved: Any) -> Any:
    """Undo `load_state_dict`'s cast to the parameter's dtype, garbled strings and unbounded deques."""
    if isinstance(loaded, Tensor) and isinstance(saved, Tensor):
        return loaded if loaded.dtype == saved.dtype else saved.to(loaded.device)
    if isinstance(loaded, dict) and isinstance(saved, dict):
        return {key: _as_saved(item, saved[key]) if key in saved else item for key, item in loaded.items()}
    if type(loaded) in (list, tuple) and type(saved) is type(loaded) and len(saved) == len(loaded):
        return type(loaded)(map(_as_saved, loaded, saved))
    if type(loaded) is deque and type(saved) is deque:
        return deque(map(_as_saved, loaded, saved), saved.maxlen)
    is_left_out = loaded is None and isinstance(saved, Tensor)
    return saved if is_left_out or isinstance(saved, str) else loaded


def reads(
    label: str, optimizer: Optimizer, model: ModelState, view: View
) -> Iterator[tuple[Saved, Tensor | None]]:
    """For `Source.expect`: what `stage` will read, unless each rank has state of its own."""
    entries = view.state["optimizers"].get(label, {}).get("state", {})
    for name in itertools.chain(*_names(optimizer, model, label)):
        entry, param = entries.get(name, {}), model.parameters[name]
        if "owner" in entry or "part" in entry:
            continue
        for key in values.tensor_names(entry.get("values")):
            saved = view.tensor(key)
            yield saved, param if saved.shape == tuple(param.shape) else None


def stage(
    label: str,
    optimizer: Optimizer,
    model: ModelState,
    view: View,
    view_of: Callable[[int], View],
    strict: bool,
) -> Staged:
    """`view` is this rank's, and `view_of` gives another's."""
    names = _names(optimizer, model, label)
    for managed in filter(None, map(managed_of, params_of(optimizer))):
        managed.require_awake("load an optimizer's state")
    saved, classes = view.state["optimizers"][label], _classes(optimizer)
    if classes and saved["classes"] and not set(classes) & set(saved["classes"]):
        raise CheckpointError(f"{label} was saved from {saved['classes'][0]}, but is {classes[0]} now.")
    staged = Staged(optimizer, {**view.value(saved["other"]), "param_groups": []})
    group_of = {name: index for index, group in enumerate(saved["groups"]) for name in group["params"]}
    numbers = itertools.count()
    for index, (group, members) in enumerate(zip(optimizer.param_groups, names, strict=True)):
        sources = list(dict.fromkeys(group_of[name] for name in members if name in group_of))
        if strict and len(sources) > 1:
            raise CheckpointError(
                f"Group {index} of {label} ({listing(members)}) was saved as several groups. Make the same "
                "groups, or pass strict=False to give it the hyperparameters of the first."
            )
        if not members and index < len(saved["groups"]) and not saved["groups"][index]["params"]:
            sources = [index]
        options = {**group, "params": [next(numbers) for _ in members]}
        if sources:
            for key, value in view.value(saved["groups"][sources[0]]["options"]).items():
                on_device = isinstance(value, Tensor) and isinstance(group.get(key), Tensor)
                options[key] = value.to(group[key].device) if on_device else value
        staged.packed["param_groups"].append(options)
        for number, name, param in zip(options["params"], members, group["params"], strict=True):
            first = model.first_holder(param)
            is_own = name in saved["state"] and saved["state"][name].get("sharded_from") == first
            source = view if is_own else view_of(first)
            if name not in group_of:
                staged.missing.append(f"optimizers/{label}/{name}")
                if param in optimizer.state:
                    staged.packed["state"][number] = optimizer.state[param]
            elif name in source.state["optimizers"][label]["state"]:
                last = layers_of(optimizer)[-1]
                read = functools.partial(_read, label, name, param, last, source)
                if isinstance(last, DistributedOptimizer):
                    state = last.entry_for(param, read)
                else:
                    state = _cut_scalars(read(), param) if options.get("fused") else read()
                staged.packed["state"][number] = state
    known = set(itertools.chain(*names))
    staged.unexpected = [f"optimizers/{label}/{name}" for name in group_of if name not in known]
    return staged


def _read(label: str, name: str, param: Tensor, optimizer: Optimizer, view: View) -> Any:
    """A distributed optimizer's state is in the file of the rank that owned it, whatever the world is now."""
    if (owner := view.state["optimizers"][label]["state"][name].get("owner")) is not None:
        view = cast(Checkpoint, view.source).view_of(owner)[0]
    entry = view.state["optimizers"][label]["state"][name]
    if "part" in entry or local_step.steps_on_local_shard(optimizer, param):
        return checkpoint_state.read_state(label, name, param, optimizer, view)
    if isinstance(optimizer, DistributedOptimizer) or (library_of(optimizer) and type(param) is nn.Parameter):
        return view.value(entry["values"])
    return _read_state(entry, param, view, moments_of(optimizer))


def _read_state(entry: dict[str, Any], param: Tensor, view: View, moments: Container[str]) -> Any:
    """A sharded parameter's plain state stays plain. See Note [State keeps its form].

    Its `moments` are cut even if they were saved in full, as a released `fsdp2` adapter has done.
    """

    def get(reference: dict[str, Any]) -> Tensor:
        saved = view.tensor(reference["tensor"])
        is_moment = reference["tensor"].rpartition("/")[2] in moments
        was_unsharded = param.ndim and entry.get("sharded_from") is None  # A plain scalar may count steps.
        may_be_cut = reference.get("sharded") or is_moment or was_unsharded
        like_param = saved.shape == tuple(param.shape) and bool(may_be_cut)
        if not like_param:
            tensor = saved.full()
        elif isinstance(param, ShardedTensor):
            tensor = saved.read_for(param)
        else:
            # Fused optimizers walk a parameter and its state in the order of memory.
            tensor = torch.empty_like(param, dtype=saved.dtype, device="cpu")
            saved.read_into(0, tensor)
        if values.dtype_name(saved.dtype) == entry["dtype"] and (like_param or saved.shape):
            tensor = tensor.to(param.dtype)
        return wrap(tensor, param._sharding) if like_param and isinstance(param, ShardedTensor) else tensor

    return values.decode(entry["values"], get)


def _cut_scalars(state: Any, param: Tensor) -> Any:
    """A fused step runs on local shards, so it needs a scalar's moments cut as the scalar is."""
    if param.ndim or not isinstance(param, ShardedTensor) or not isinstance(state, dict):
        return state
    return state | {
        key: wrap(param._sharding.shard_of(value.to(param.dtype)).clone(), param._sharding)
        for key, value in state.items()
        if key != "step" and type(value) is Tensor and not value.ndim
    }
