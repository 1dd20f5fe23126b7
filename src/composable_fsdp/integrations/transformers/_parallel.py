"""Applies a model's own plans for tensor and expert parallelism, and shards what they leave."""

import copy
import functools
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..._api import arguments
from ..._api.sharding import fully_shard
from ..._errors import ShardingError
from ..._runtime.setup.meshes import split_of
from ..._torch.modules import parameters_of
from ..._transport.context import default_group

_SUMMED = "replicated_with_grad_allreduce"
_EXPERTS = "ep_dispatch_experts"


def shard(model: PreTrainedModel, config: Any, options: dict[str, Any]) -> None:
    """`model` is on the meta device. `config` is a `DistributedConfig`, a dict of its fields, or None."""
    if config is None:
        fully_shard(model, **options)
        return
    config = _checked(config, options)
    device = arguments.device_of(options.get("device_id")) or torch.device("cpu")
    meshes = _meshes(config, device)
    ep_plan = parallelize(model, config, meshes)
    replicas = ("dp_replicate",) * (config.dp_replicate_size > 1)
    own: dict[str, Any] = {**options, "policy": None, "ignored_modules": (), "ignored_params": ()}
    if own.get("reduce_op") != "sum":  # They see the tokens of all batches, whatever their mesh.
        own["gradient_divisor"] = options.get("gradient_divisor") or config.dp_size
    experts = [model.get_submodule(name) for name, style in ep_plan.items() if style == _EXPERTS]
    expert_mesh = _renamed(meshes.get_mesh((*replicas, "efsdp")))
    for module in experts:
        fully_shard(module, mesh=expert_mesh, **own)
    fully_shard(model, mesh=_renamed(meshes.get_mesh((*replicas, "fsdp"))), **options)


def _checked(given: Any, options: dict[str, Any]) -> Any:
    from transformers.distributed.configuration_utils import DistributedConfig

    if not isinstance(given, dict | DistributedConfig):
        raise arguments.wrong("distributed_config", given, "a DistributedConfig or a dict of its fields")
    try:
        config: Any = DistributedConfig(**given) if isinstance(given, dict) else copy.deepcopy(given)
    except (TypeError, ValueError) as error:
        raise ShardingError(f"distributed_config is wrong: {error}") from error
    remedies = {
        "pp_size": (config.pp_size > 1, "Cut the model into stages, and shard each"),
        "fsdp_plan": (config.fsdp_plan, "Pass policy"),
        "fsdp_cpu_offload": (config.fsdp_cpu_offload, "Pass cpu_offload"),
        "fsdp_mixed_precision": (config.fsdp_mixed_precision, "Pass mixed_precision"),
    }
    for field, (given, remedy) in remedies.items():
        if given:
            raise ShardingError(f"distributed_config.{field} can't be honoured. {remedy} instead.")
    if options.pop("mesh", None) is not None or options.get("process_group") is not None:
        raise ShardingError("distributed_config makes the meshes, so give neither mesh nor process_group.")
    return config


def _meshes(config: Any, device: torch.device) -> Any:
    from transformers.distributed.utils import TransformersDeviceMesh

    world, wanted = len(default_group(device).ranks), config.dp_size * config.tp_size
    if world != wanted or not dist.is_initialized():
        raise ShardingError(
            f"distributed_config needs a process group of {wanted} ranks, which is dp_replicate_size times "
            f"fsdp_size times tp_size, and there are {world}."
        )
    dense = {"fsdp": config.fsdp_size, "tp": config.tp_size}
    experts = {"efsdp": config.efsdp_size, "ep": config.ep_size}
    grids = ({"dp_replicate": config.dp_replicate_size, **sizes} for sizes in (dense, experts))
    make = dist.device_mesh.init_device_mesh
    return TransformersDeviceMesh(
        *(make(device.type, tuple(grid.values()), mesh_dim_names=tuple(grid)) for grid in grids)
    )


def _renamed(mesh: Any) -> Any:
    if mesh.ndim == 1:
        return mesh
    names = "replicate", "shard"
    return type(mesh).from_group(mesh.get_all_groups(), mesh.device_type, mesh.mesh, mesh_dim_names=names)


def parallelize(model: Any, config: Any, meshes: Any) -> dict[str, str]:
    """Returns the plan of the experts, by the names of their modules and parameters."""
    from transformers.distributed.expert_parallel import apply_expert_parallelism
    from transformers.distributed.tensor_parallel import apply_tensor_parallelism

    model._mesh_manager, model._tp_size, peers = meshes, config.tp_size, meshes.get_mesh("tp")
    ties = _untie(model)  # The plans name each of them.
    try:
        tp_plan, ep_plan, _ = model._resolve_parallel_plans(_without_sharding(config))
        summed = [name for name, style in tp_plan.items() if style == _SUMMED]
        if tp_plan:
            apply_tensor_parallelism(model, peers, {k: v for k, v in tp_plan.items() if k not in summed})
        if ep_plan:
            apply_expert_parallelism(model, meshes.get_mesh("ep"), peers, ep_plan, config.ep_implementation)
    except ValueError as error:
        raise ShardingError(f"{type(model).__name__} can't be parallelized so: {error}") from error
    for name, module in model.named_modules():
        if name in summed:
            module.forward = functools.partial(_with_summed_gradients, module, module.forward, peers)
    for name, first in ties.items():
        ours, theirs = (split_of(model.get_parameter(each)) for each in (name, first))
        if ours != theirs:
            raise ShardingError(f"{name} is tied to {first}, but the plan divides them in different ways.")
        _assign(model, name, model.get_parameter(first))
    return dict(ep_plan)


def _untie(model: nn.Module) -> dict[str, str]:
    """Returns each name that had an earlier one's parameter, with that one."""
    firsts, ties = dict[int, str](), {}
    for name, param in list(model.named_parameters(remove_duplicate=False)):
        if (first := firsts.setdefault(id(param), name)) != name:
            ties[name] = first
            _assign(model, name, nn.Parameter(torch.empty_like(param), param.requires_grad))
    return ties


def _assign(model: nn.Module, name: str, param: nn.Parameter) -> None:
    path, _, key = name.rpartition(".")
    model.get_submodule(path).register_parameter(key, param)


def _without_sharding(config: Any) -> Any:
    """transformers would ask for a plan for FSDP2, which not every model has."""
    config = copy.copy(config)
    config.fsdp_size = config.dp_replicate_size = 1
    return config


def _with_summed_gradients(module: nn.Module, forward: Any, mesh: Any, *args: Any, **kwargs: Any) -> Any:
    """For a norm of each head, whose weight sees only this rank's heads.

    transformers' own hook on `.grad` would be added again for each gathered weight, and sum earlier
    micro-batches again.
    """
    from torch.distributed.tensor import DTensor, Partial

    holder = parameters_of(module)
    weights: dict[str, Tensor] = {key: weight for key, weight in holder.items() if weight is not None}
    for key, weight in weights.items():
        holder[key] = DTensor.from_local(weight, mesh).to_local(grad_placements=[Partial()])
    try:
        return forward(*args, **kwargs)
    finally:
        holder.update(weights)
