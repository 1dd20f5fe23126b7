"""Finds the quantized parameters and other subclasses that can be sharded, and makes them plain."""

import functools
from typing import Any

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from .._errors import ShardingError
from .._runtime.buckets.bucket import Bucket
from .._runtime.setup.scope import Scope
from .._runtime.units.unit import Unit
from .._tensor.sharded import ShardedTensor
from .._torch.modules import parameters_of
from .._torch.tensors import become
from .._xla.devices import is_lazy
from . import stashes
from .encoding import Encoding, Wrapping, speaks_protocol
from .packing import ASSEMBLED, Packing, drop_values, is_from_bitsandbytes


def packing_of(param: Tensor) -> Packing | None:
    if isinstance(param, ShardedTensor):
        return param._sharding.packing
    return None if Wrapping.of(param) else Packing.of(param)


def wrapping_of(param: Tensor) -> Wrapping | None:
    return param._sharding.wrapping if isinstance(param, ShardedTensor) else Wrapping.of(param)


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


def check_quantized(param: Tensor, name: str, *, replicated: bool) -> bool:
    """Whether it is quantized, or wraps a plain weight. It raises for one that can't be sharded."""
    if Wrapping.of(param) and not replicated:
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
        why = ", since it does not hold one plain weight to train" * speaks_protocol(param)
        raise ShardingError(f"{name} is a {kind}, which can be sharded only if it is frozen{why}.")
    if replicated or param.is_meta or is_lazy(param.device):
        what = "replicated" if replicated else f"sharded on {param.device.type}"
        raise ShardingError(f"{name} is a {kind}, which can't be {what}. Pass it in ignored_params.")
    return True


def keep_descriptions(scope: Scope) -> None:
    """torchao gives a layer an `extra_repr` that reads the weight's shape."""
    for _, module in scope.modules:
        if "extra_repr" in vars(module) and any(map(Packing.of, module.parameters(recurse=False))):
            vars(module)["extra_repr"] = functools.partial(str, module.extra_repr())


def pack(param: Tensor, packing: Packing) -> None:
    """Turns `param` into its vector of bytes. It stays the same object."""
    vector = packing.pack(param)
    assert vector is not None
    drop_values(param)
    become(param, nn.Parameter(vector, requires_grad=False))


def unwrap(param: Tensor, wrapping: Wrapping) -> None:
    plain = nn.Parameter(wrapping.inside(param), param.requires_grad)
    drop_values(param)
    become(param, plain)


def adapter_for(wrapping: Wrapping, param: Tensor, bucket: Bucket, unit: Unit, scope: Scope) -> Wrapping:
    """The `Adapter` for `param`: an `Encoding` if its local shards can be encoded, and else `wrapping`.

    Only local shards of equal size are encoded, since padding would go into a scale such as a mean. A weight
    that layers of two kinds hold is not: an embedding can't use what was encoded for the head.
    """
    cut, modules = bucket.spec.layout.cuts[0], (module for _, module in scope.modules)
    users = [module for module in modules if any(held is param for held in parameters_of(module).values())]
    transport, group = bucket.topologies[0].shards, unit.settings.shard_group.handle
    is_even = cut.shape and cut.numel and not cut.flat and not cut.shape[0] % cut.ranks
    if not is_even or group is None or bucket.shards.visible or transport.lazy:
        return wrapping
    if not unit.runtime.comm.has_values or len(set(map(type, users))) > 1:
        return wrapping
    mesh = DeviceMesh.from_group(group, transport.device.type)
    encoding, executor = (
        Encoding(wrapping, cut, mesh, users[0], unit.settings.precision),
        unit.runtime.executor,
    )
    executor.routes[bucket.number].encode, executor.encodes = encoding.encode, True
    unit.runtime.comm.communicators.expect_others()
    return encoding


def watch_layers(scope: Scope) -> None:
    for _, module in scope.modules:
        if stashes.is_stashing(module) and isinstance(module.weight, ShardedTensor):
            stashes.watch(module)
