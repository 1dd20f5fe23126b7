"""Checks what users pass to `fully_shard` and `replicate`, and puts it into one form."""

import dataclasses
import math
import os
import re
import warnings
from collections.abc import Iterable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn

from .._errors import ShardingError
from .._options import CPUOffload, MixedPrecision, ReducedAsStored, ShardingStrategy
from .._runtime.memory.size import CacheSize
from .._text import parse_size
from .._torch.modules import BatchNorm
from .._torch.versions import torch_release
from .._transport.context import Group, default_group
from .._xla.devices import is_lazy

T = TypeVar("T")

_MESH_NAMES = ({"replicate", "shard"}, {"dp_replicate", "dp_shard"})


def wrong(keyword: str, value: object, expected: str) -> ShardingError:
    shown = f"a {type(value).__name__}" if isinstance(value, nn.Module | torch.Tensor) else repr(value)
    return ShardingError(f"{keyword} must be {expected}, not {shown}.")


def _is_torchs(value: object, *names: str) -> bool:
    """Whether `value` is of one of torch's classes. It goes by name, so torch's FSDP is never imported."""
    return any(
        kind.__name__ in names and kind.__module__.startswith("torch.") for kind in type(value).__mro__
    )


def refuse_other_fields(option: Any, *known: str) -> None:
    """A newer torch may give its option classes fields that we don't know. Only their defaults will do."""
    for field in dataclasses.fields(option):
        default = field.default_factory() if callable(field.default_factory) else field.default
        value = getattr(option, field.name)
        if field.name not in known and value is not default and value != default:
            raise ShardingError(
                f"{type(option).__name__}.{field.name} is set to {value!r}, and composable-fsdp does not "
                "know that field. Leave it at its default, or upgrade composable-fsdp."
            )


def flag(keyword: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise wrong(keyword, value, "True or False")
    return value


def count(keyword: str, value: object, least: int) -> int | None:
    if value is not None and (type(value) is not int or value < least):
        raise wrong(keyword, value, f"None or an integer of at least {least}")
    return value


def cache_size_of(value: object) -> CacheSize:
    text = str(value).strip().lower()
    if text == "auto":
        return CacheSize(auto=True)
    if value is None or re.fullmatch(r"0+\.?0* ?([kmgtp]i?)?b?", text):
        return CacheSize()
    try:
        return CacheSize(parse_size(int(text) if text.isdecimal() else value))
    except ShardingError as error:
        raise wrong("weight_cache", value, 'a number of bytes, a size such as "8GiB", or "auto"') from error


MEMORY_VARIABLE = "COMPOSABLE_FSDP_MEMORY"


def memory_of(value: object, keyword: str = "memory") -> CacheSize:
    if value is None:
        return CacheSize()
    if (text := str(value).strip().lower()) == "auto":
        return CacheSize(memory=math.inf)
    try:
        return CacheSize(memory=parse_size(int(text) if text.isdecimal() else value))
    except ShardingError as error:
        raise wrong(keyword, value, 'a number of bytes, a size such as "70GiB", or "auto"') from error


def default_memory() -> CacheSize:
    return memory_of(os.environ.get(MEMORY_VARIABLE, "").strip() or None, MEMORY_VARIABLE)


def cache_of(weight_cache: object, memory: object, device: torch.device) -> CacheSize:
    """The environment's budget is a default, so it gives way to either keyword, and to XLA."""
    cache, budget = cache_size_of(weight_cache), memory_of(memory)
    if cache and budget:
        raise ShardingError("memory decides what is cached too. Give memory or weight_cache, not both.")
    return cache or budget or (CacheSize() if is_lazy(device) else default_memory())


def is_mean(reduce_op: object) -> bool:
    if not isinstance(reduce_op, str) or reduce_op not in ("mean", "sum"):
        raise wrong("reduce_op", reduce_op, '"mean" or "sum"')
    return reduce_op == "mean"


def divisor_of(value: Any, reduce_op: object) -> float | None:
    if value is None:
        return None
    if type(value) not in (int, float) or not 0 < value < math.inf:
        raise wrong("gradient_divisor", value, "None or a positive number")
    if reduce_op == "sum":
        raise ShardingError('gradient_divisor is for a mean. Leave out reduce_op="sum".')
    return float(value)


def strategy_of(value: Any, mesh: Any) -> ShardingStrategy:
    if isinstance(value, ShardingStrategy):
        return value
    if not _is_torchs(value, "ShardingStrategy"):
        raise wrong("strategy", value, "a ShardingStrategy")
    hybrid = {"HYBRID_SHARD": "FULL_SHARD", "_HYBRID_SHARD_ZERO2": "SHARD_GRAD_OP"}
    if value.name in hybrid and getattr(mesh, "ndim", 0) != 2:
        raise ShardingError(
            f"strategy={value.name} needs a 2-D mesh with the dimensions replicate and shard."
        )
    name = hybrid.get(value.name, value.name)
    if name not in ShardingStrategy.__members__:
        raise ShardingError(f"composable-fsdp does not know torch's strategy {name}.")
    return ShardingStrategy[name]


def precision_of_policy(policy: Any) -> MixedPrecision:
    """What FSDP2's policy means to the installed torch. The caller sees to `param_dtype_override_fn`."""
    fields = ("param_dtype", "reduce_dtype", "output_dtype", "cast_forward_inputs")
    refuse_other_fields(policy, *fields, "param_dtype_override_fn")
    kind = ReducedAsStored if torch_release() >= (2, 15) else MixedPrecision
    return kind(**{name: getattr(policy, name) for name in fields})


def precision_of(value: Any) -> MixedPrecision:
    if value is None or isinstance(value, MixedPrecision):
        return value or MixedPrecision()
    if _is_torchs(value, "MixedPrecisionPolicy"):
        if getattr(value, "param_dtype_override_fn", None) is not None:
            raise ShardingError(
                "param_dtype_override_fn works only with composable_fsdp.fsdp2.fully_shard. Here, to keep a "
                "module in full precision, call fully_shard on it first, without mixed_precision."
            )
        return precision_of_policy(value)
    if not _is_torchs(value, "MixedPrecision"):
        raise wrong("mixed_precision", value, "a MixedPrecision or None")
    ignored = list(value._module_classes_to_ignore)
    if len(ignored) != 1 or not issubclass(ignored[0], BatchNorm):
        raise ShardingError(
            "mixed_precision._module_classes_to_ignore can't be honoured. To keep a module in full "
            "precision, call fully_shard on it first, without mixed_precision."
        )
    if value.cast_forward_inputs:
        cast: bool | None = True
    else:
        cast = None if value.cast_root_forward_inputs else False
    keep = value.keep_low_precision_grads and value.param_dtype is not None
    dtypes = {name: getattr(value, name) for name in ("param_dtype", "reduce_dtype", "buffer_dtype")}
    casts = ("cast_forward_inputs", "cast_root_forward_inputs")
    refuse_other_fields(value, *dtypes, *casts, "keep_low_precision_grads", "_module_classes_to_ignore")
    return MixedPrecision(**dtypes, keep_low_precision_grads=keep, cast_forward_inputs=cast)


def offload_of(value: Any) -> tuple[bool, bool]:
    """Whether to offload, and whether to pin."""
    if value is None or isinstance(value, bool):
        return bool(value), True
    if isinstance(value, CPUOffload):
        return value.offload_params, True
    if _is_torchs(value, "CPUOffload"):
        refuse_other_fields(value, "offload_params")
        return bool(value.offload_params), True
    if _is_torchs(value, "CPUOffloadPolicy"):
        refuse_other_fields(value, "pin_memory")
        return True, bool(value.pin_memory)
    if _is_torchs(value, "OffloadPolicy"):
        if type(value).__name__ != "OffloadPolicy":
            raise ShardingError(
                f"composable-fsdp does not know where {type(value).__name__} offloads to. Use "
                "CPUOffloadPolicy, or no offload."
            )
        refuse_other_fields(value)
        return False, True
    raise wrong("cpu_offload", value, "True, False or a CPUOffload")


def offloads_optimizer(value: object) -> bool:
    """Whether only the optimizer's state is offloaded. Beside offloaded shards it is on the host anyway."""
    return isinstance(value, CPUOffload) and value.offload_optimizer and not value.offload_params


def device_of(value: Any, keyword: str = "device_id") -> torch.device | None:
    if value is None:
        return None
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if isinstance(value, bool) or not isinstance(value, int | str | torch.device):
        raise wrong(keyword, value, "a device, its name or its index")
    if isinstance(value, int) and accelerator is None:
        raise ShardingError(
            f'{keyword}={value} is the index of an accelerator, and there is none. Pass "cpu".'
        )
    try:
        device = (
            torch.device(accelerator.type, value)
            if isinstance(value, int) and accelerator
            else torch.device(value)
        )
        if device.type == "meta":
            raise RuntimeError("nothing can be computed there")
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ShardingError(f"{keyword}={value!r} can't be used: {str(error).splitlines()[0]}") from error


def warn_if_left_on_cpu(module: nn.Module) -> None:
    global _warned
    on_cpu = (param.device.type in ("cpu", "meta") for param in module.parameters())
    if not _warned and torch.accelerator.is_available() and any(on_cpu):
        _warned = True
        warnings.warn(
            f"{type(module).__name__} is on the CPU and will be trained there, although this machine has "
            'an accelerator. Pass device_id to move it, or device_id="cpu" to stay.',
            stacklevel=4,
        )


_warned = False


def members_of(keyword: str, values: Any, kind: type[T], known: Iterable[T]) -> list[T]:
    """The ignored modules or parameters, which must all lie in the module."""
    expected = f"a collection of {kind.__name__}s"
    if values is None:
        return []
    is_container = isinstance(values, nn.ModuleList | nn.ParameterList)
    if (isinstance(values, str | torch.Tensor | nn.Module) and not is_container) or not isinstance(
        values, Iterable
    ):
        raise wrong(keyword, values, expected)
    members, identities = list(values), set(map(id, known))
    for member in members:
        if not isinstance(member, kind):
            raise wrong(keyword, member, expected)
        if id(member) not in identities:
            raise ShardingError(f"{keyword} holds a {type(member).__name__} that is not inside the module.")
    return members


def check_ranks(mesh: Any, process_group: Any) -> None:
    if mesh is not None and process_group is not None:
        raise ShardingError("Give mesh or process_group, not both.")
    if process_group is not None and not isinstance(process_group, dist.ProcessGroup):
        if process_group == dist.GroupMember.NON_GROUP_MEMBER:
            raise ShardingError(
                f"Rank {dist.get_rank()} is not in process_group. Call this only on its members."
            )
        raise wrong("process_group", process_group, "a ProcessGroup")
    if mesh is None:
        return
    if not isinstance(mesh, dist.device_mesh.DeviceMesh):
        raise wrong("mesh", mesh, "a DeviceMesh")
    if mesh.ndim > 1 and (mesh.ndim > 2 or set(mesh.mesh_dim_names or ()) not in _MESH_NAMES):
        raise ShardingError(
            f"mesh has {mesh.ndim} dimensions named {mesh.mesh_dim_names}. A 2-D mesh must name them "
            "replicate and shard, or dp_replicate and dp_shard. Of a larger mesh, pass that slice."
        )
    if not is_lazy(torch.device(mesh.device_type)) and mesh.get_coordinate() is None:
        raise ShardingError(f"Rank {dist.get_rank()} is not in mesh. Call this only on its members.")


def groups_of(
    mesh: Any, process_group: Any, device: torch.device, *, shard: bool
) -> tuple[Group, Group, Group]:
    """The ranks that share shards with this one, those that hold its replicas, and all of them."""
    if is_lazy(device):
        from .._xla import comm as xla_comm

        return xla_comm.groups_of(mesh, process_group, shard=shard)
    if mesh is not None and mesh.ndim == 2:
        everyone = Group(tuple(sorted(mesh.mesh.flatten().tolist())))
        if shard:
            names = sorted(mesh.mesh_dim_names, reverse=True)
            return Group.of(mesh.get_group(names[0])), Group.of(mesh.get_group(names[1])), everyone
    elif mesh is not None or process_group is not None:
        everyone = Group.of(process_group or mesh.get_group())
    else:
        everyone = default_group(device)
    return (everyone, Group.alone(), everyone) if shard else (Group.alone(), everyone, everyone)
