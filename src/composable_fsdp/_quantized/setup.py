"""Finds the quantized parameters and other subclasses that can be sharded, and makes them plain."""

import functools
import weakref
from dataclasses import replace
from typing import Any, cast

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from .._errors import ShardingError
from .._runtime.buckets.adapter import ASSEMBLED
from .._runtime.buckets.bucket import Bucket
from .._runtime.setup.scope import Scope
from .._runtime.units.param import ManagedParam, managed_of
from .._runtime.units.settings import Settings
from .._runtime.units.unit import Unit
from .._tensor.sharded import ShardedTensor
from .._torch.modules import parameters_of
from .._torch.tensors import become
from .._xla.devices import is_lazy
from . import stashes
from .encoding import HOOKS, PLAIN, Encoding, LoneEncoding, Wrapping, speaks_protocol, takes_padding
from .packing import Packing, drop_values, is_from_bitsandbytes


def packing_of(param: Tensor) -> Packing | None:
    if isinstance(param, ShardedTensor):
        return param._sharding.packing
    return None if Wrapping.of(param) else Packing.of(param)


def wrapping_of(param: Tensor) -> Wrapping | None:
    if not isinstance(param, ShardedTensor):
        return Wrapping.of(param)
    if param._sharding.wrapping not in (None, PLAIN):
        return param._sharding.wrapping
    return PLAIN if _set_hooks(param) else None


def _set_hooks(param: Tensor) -> dict[str, Any]:
    """The gather hooks that a program has set on its `_local_tensor`."""
    attributes = managed.shown.attributes if (managed := managed_of(param)) else {}
    return {name: attributes[name] for name in HOOKS if name in attributes}


def _hooks(param: Tensor, wrapping: Wrapping) -> dict[str, Any]:
    of_class = {name: getattr(wrapping.kind, name) for name in HOOKS if hasattr(wrapping.kind, name)}
    return of_class | _set_hooks(param)


def show_weights(scope: Scope) -> None:
    for _, module in scope.modules:
        if stashes.is_stashing(module):
            stashes.show_weight(module)


def is_same_weight(present: Any, new: Any) -> bool:
    """In a forward, PEFT assigns `weight.to(device)` back, for which bitsandbytes makes a new object."""
    if type(new) is not type(present) or ASSEMBLED not in getattr(present, "__dict__", ()):
        return False
    return new is present or (_is_bitsandbytes(new) and new.is_set_to(present))


def _is_bitsandbytes(param: Tensor) -> bool:
    return is_from_bitsandbytes(param, "Params4bit", "Int8Params")


def check_quantized(param: Tensor, name: str, settings: Settings) -> bool:
    """Whether it is quantized, or wraps a plain weight. It raises for one that can't be sharded."""
    replicated = settings.plain
    if (wrapping := Wrapping.of(param)) and not replicated:
        if not (speaks_protocol(param) or settings.facade):
            raise ShardingError(f"{name} is a {wrapping}, which can be sharded only if it is frozen.")
        if not wrapping.holds_one_weight(param):
            raise ShardingError(
                f"{name} is a {wrapping} whose inner tensors are not copies of one weight, so it can be "
                "sharded only if it is frozen. Give each part a Parameter of its own."
            )
        return True
    kind, packing = type(param).__name__, packing_of(param)
    if packing is None:
        if _is_bitsandbytes(param):
            raise ShardingError(
                f"{name} is a {kind} that is not quantized yet, or that an evaluation has repacked. Move the "
                "model to its device, which quantizes it, and shard it before it runs."
            )
        if speaks_protocol(param) and any(isinstance(held, ShardedTensor) for held in vars(param).values()):
            raise ShardingError(
                f"{name} is a {kind} around a sharded weight. Convert the model, then shard it."
            )
        return False
    if param.requires_grad:
        why = ", since it does not hold one plain weight to train" if speaks_protocol(param) else ""
        raise ShardingError(f"{name} is a {kind}, which can be sharded only if it is frozen{why}.")
    may_wait = settings.facade and packing.kind == "NF4Tensor"  # torchtune loads these after sharding.
    if replicated or (param.is_meta and not may_wait) or is_lazy(param.device):
        what = "replicated" if replicated else f"sharded on {param.device.type}"
        raise ShardingError(f"{name} is a {kind}, which can't be {what}. Pass it in ignored_params.")
    return True


def needs_hooks(param: Tensor, settings: Settings) -> bool:
    """Whether its gather hooks must run. FSDP2 always calls them, and a plain process never does."""
    wrapping = wrapping_of(param) if settings.facade else None
    if wrapping is None:
        return False
    return bool(_set_hooks(param) if wrapping.hooks_are_optional else _hooks(param, wrapping))


def check_hooks(param: Tensor, name: str, settings: Settings) -> None:
    """Refuses gather hooks that FSDP2 would call, and we could not."""
    if not (needs_hooks(param, settings) and (wrapping := wrapping_of(param))):
        return
    ranks, hooks = len(settings.shard_group.ranks), _hooks(param, wrapping)
    if len(hooks) < len(HOOKS):
        problem = "It must have both fsdp_pre_all_gather and fsdp_post_all_gather."
    elif isinstance(param, ShardedTensor) and param._sharding.split:
        problem = "It is tensor-parallel."
    elif not (param.ndim and param.numel()):
        problem = "It has no rows to gather. Make it a plain Parameter."
    elif param.shape[0] % ranks and not takes_padding(hooks["fsdp_pre_all_gather"]):
        problem = (
            f"{ranks} ranks can't share its {param.shape[0]} rows evenly. Give fsdp_pre_all_gather the "
            "arguments (mesh, outer_size, outer_stride, module, mp_policy), and have it pad its results."
        )
    else:
        return
    raise ShardingError(f"{name} is a {wrapping}, whose gather hooks can't be called. {problem}")


def check_cut(param: Tensor, name: str, *, is_on_whole_mesh: bool, has_shard_dim: bool) -> None:
    if not (packing_of(param) or wrapping_of(param)):
        return
    if is_on_whole_mesh:
        raise ShardingError(f"{name} is quantized or has gather hooks, so it can't take dp_mesh_dims.")
    if has_shard_dim:
        raise ShardingError(f"{name} is quantized or has gather hooks, so it must be cut by rows.")


def _require_hooks(managed: ManagedParam, wrapping: Wrapping, unit: Unit) -> None:
    """Only its hooks say that a subclass may be trained as the plain weight inside it."""
    if not managed.shown.has_hooks:
        raise ShardingError(
            f"{managed.name} is a {wrapping} without gather hooks, which can be sharded only if it is "
            "frozen. Define fsdp_pre_all_gather and fsdp_post_all_gather, or make it a plain Parameter."
        )


def keep_descriptions(scope: Scope) -> None:
    """torchao gives a layer an `extra_repr` that reads the weight's shape."""
    for _, module in scope.modules:
        if "extra_repr" in vars(module) and any(map(Packing.of, module.parameters(recurse=False))):
            vars(module)["extra_repr"] = functools.partial(str, module.extra_repr())


def make_plain(param: Tensor, settings: Settings) -> tuple[Packing | None, Wrapping | None]:
    """Turns `param` into its vector of bytes, or the weight that it wraps. It stays the same object."""
    packing, wrapping = packing_of(param), wrapping_of(param)
    if isinstance(param, ShardedTensor) or not (packing or wrapping):
        return packing, wrapping
    if wrapping:
        plain = nn.Parameter(wrapping.inside(param), param.requires_grad)
    elif packing:
        plain = nn.Parameter(cast(Tensor, packing.pack(param)), requires_grad=False)
        if settings.facade and packing.kind == "NF4Tensor":
            packing = replace(packing, mesh=settings.facade.mesh)
    drop_values(param)
    become(param, plain)
    return packing, wrapping


def adapter_for(managed: ManagedParam, bucket: Bucket, unit: Unit, scope: Scope) -> Packing | Wrapping | None:
    param = cast(Tensor, managed.param())
    if packing := packing_of(param):
        return packing
    wrapping = wrapping_of(param)
    return wrapping and _wrapping_adapter(wrapping, managed, bucket, unit, scope)


def _wrapping_adapter(
    wrapping: Wrapping, managed: ManagedParam, bucket: Bucket, unit: Unit, scope: Scope
) -> Wrapping:
    """An `Encoding` if the parameter's local shards are encoded, and else `wrapping`.

    Unless it `needs_hooks`, only local shards of equal size are encoded, since padding would go into a scale
    such as a mean. Nor is a weight that layers of two kinds hold: an embedding can't use what was encoded for
    the head.
    """
    param, settings = cast(Tensor, managed.param()), unit.settings
    cut, modules = bucket.spec.layout.cuts[0], (module for _, module in scope.modules)
    users = [module for module in modules if any(held is param for held in parameters_of(module).values())]
    transport, group = bucket.topologies[0].shards, settings.shard_group.handle
    managed.shown.hooks_are_called = managed.shown.has_hooks
    if not _hooks(param, wrapping):
        unit.checks[functools.partial(_require_hooks, managed, wrapping)] = None
        return wrapping
    if not unit.runtime.comm.has_values:
        return wrapping
    refresh = None
    if needs_hooks(param, settings):
        refresh = functools.partial(managed.shown.refresh, wrapping=wrapping)
    else:
        is_even = cut.shape and cut.numel and not cut.flat and not cut.shape[0] % cut.ranks
        is_sent = group is not None and not (bucket.shards.visible or transport.lazy)
        if not (is_even and is_sent) or len(set(map(type, users))) > 1:
            return wrapping
    if settings.facade:
        mesh = settings.facade.mesh
        group = mesh.get_group(mesh.ndim - 1)
    mesh = DeviceMesh.from_group(cast(Any, group), transport.device.type)
    arguments = wrapping, cut, mesh, users[0], settings.precision, managed.shown.attributes, refresh
    if transport.size == 1:
        own = weakref.proxy(bucket)
        return LoneEncoding(lambda: own.shards.local_shards[0], *arguments)
    encoding = unit.runtime.executor.routes[bucket.number].encoder = Encoding(*arguments)
    unit.runtime.comm.communicators.expect_others()
    return encoding


def watch_layers(scope: Scope) -> None:
    for _, module in scope.modules:
        if stashes.is_stashing(module) and isinstance(module.weight, ShardedTensor):
            stashes.watch(module)
