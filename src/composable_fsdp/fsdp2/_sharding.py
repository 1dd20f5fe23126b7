"""`fully_shard` with torch's arguments."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, OffloadPolicy
from torch.distributed.tensor import Shard
from torch.utils.weak import WeakIdKeyDictionary

from .._api import arguments
from .._api.install import install, naming, refuse_second_call
from .._api.sharding import check_variables, connect
from .._errors import ShardingError
from .._facade.setup import FacadeSettings
from .._offload.stepping import watch_steps
from .._options import CPUOffload, ShardingStrategy
from .._runtime.setup.build import CALLBACKS
from .._runtime.setup.scope import ignored_parameters
from .._runtime.units.param import managed_of
from .._runtime.units.settings import Settings
from .._tensor.dispatch import expect_facades
from .._torch.fsdp import is_replicated_by_torch
from .._transport.context import Group, default_group
from .._xla.devices import is_lazy
from ._mesh_dims import MeshDims
from ._module import adopt, strategy_for
from ._precision import exempting, precision_of
from ._state import ArgumentError, CallState, state_of

M = TypeVar("M", bound=nn.Module | Sequence[nn.Module])

_FULL_PRECISION, _NO_OFFLOAD = MixedPrecisionPolicy(), OffloadPolicy()


def fully_shard(
    module: M,
    *,
    mesh: DeviceMesh | None = None,
    reshard_after_forward: bool | int | None = None,
    shard_placement_fn: Callable[[nn.Parameter], Any] | None = None,
    mp_policy: MixedPrecisionPolicy = _FULL_PRECISION,
    offload_policy: OffloadPolicy | CPUOffload = _NO_OFFLOAD,
    ignored_params: Iterable[nn.Parameter] | None = None,
    dp_mesh_dims: Any = None,
) -> M:
    """Shard `module`, or each of a list of modules, as `torch.distributed.fsdp.fully_shard` does.

    The arguments are torch's. The module becomes an `FSDPModule`, and keeps its `Parameter` objects.
    `offload_policy` also takes our `CPUOffload`, which can offload the optimizer's state alone.

    Raises:
        ShardingError: The module is left as it was. For a wrong argument it is a `ValueError` too.
    """
    roots = _outermost(module)
    with naming("fully_shard", roots[0]):
        for root in roots:
            refuse_second_call("fully_shard", root)
        check_variables()
        named = None if dp_mesh_dims is None else MeshDims(mesh, dp_mesh_dims)
        mesh = named.data_mesh() if named else mesh
        mesh = _default_mesh() if mesh is None else _checked(mesh)
        offload, pin = arguments.offload_of(offload_policy)
        options: dict[str, Any] = {
            "strategy": _strategy(reshard_after_forward, mesh.size(mesh.ndim - 1)),
            "share_size": reshard_after_forward if type(reshard_after_forward) is int else None,
            "cache": arguments.default_memory(),
            "precision": precision_of(mp_policy),
            "offload": offload,
            "offload_optimizer": arguments.offloads_optimizer(offload_policy),
            "pin": pin,
        }
        together = nn.ModuleList(roots)
        unclaimed = [p for p in together.parameters() if not managed_of(p)]
        replicated = (
            p for sub in filter(is_replicated_by_torch, together.modules()) for p in sub.parameters()
        )
        wanted = set(map(id, (*(() if ignored_params is None else ignored_params), *replicated)))
        earlier = ignored_parameters(together)
        ignored = [param for param in unclaimed if id(param) in wanted]
        own = [param for param in unclaimed if id(param) not in wanted and id(param) not in earlier]
        dims, meshes = _placements(own, shard_placement_fn, mesh)
        apart = list(_on_other_meshes(roots, meshes, mesh, set(map(id, own))))
        expect_facades()
        marking = named.marking(_by_name(roots, own)) if named else contextlib.nullcontext()
        with marking, exempting(together, mp_policy, wanted | earlier):
            states = [_shard([part], other, dims, ignored, options) for part, other in apart]
            state = _shard(roots, mesh, dims, ignored, options)
    for other in (state, *states):
        other.mp_policy = mp_policy
    for other in states:
        state.take_over(other)
    for root in roots:
        adopt(root, state)
    _leave_accumulation_to_autograd(together)
    if options["offload_optimizer"]:
        watch_steps()
    return module


vars(fully_shard)["state"] = state_of


def _outermost(module: Any) -> list[nn.Module]:
    if isinstance(module, nn.ModuleList | nn.ModuleDict) and type(module).forward is nn.Module.forward:
        raise ArgumentError(
            f"fully_shard does not support containers without a forward, such as {type(module).__name__}. "
            "Pass its members, one by one or as a list."
        )
    given: list[Any] = (
        list(module) if isinstance(module, Iterable) and not isinstance(module, nn.Module) else [module]
    )
    if not given or not all(isinstance(member, nn.Module) for member in given):
        raise ArgumentError(f"fully_shard takes a module or a list of them, not {module!r}.")
    inner = {id(sub) for member in given for sub in member.modules() if sub is not member}
    return [member for member in dict.fromkeys(given) if id(member) not in inner]


def _leave_accumulation_to_autograd(model: nn.Module) -> None:
    """By default torchtitan's layers add to a gathered weight's `.grad` themselves, and refuse ours.

    Here gradients add up in the bucket. With this switch off the layers compute the same gradient.
    """
    for module in model.modules():
        is_on = vars(module).get("inplace_wgrad_accum") is True
        if is_on and any(kind.__module__.startswith("torchtitan.") for kind in type(module).__mro__):
            vars(module)["inplace_wgrad_accum"] = False


def _by_name(roots: list[nn.Module], params: list[nn.Parameter]) -> dict[str, Any]:
    wanted, module = set(map(id, params)), roots[0] if len(roots) == 1 else nn.ModuleList(roots)
    return {name: param for name, param in module.named_parameters() if id(param) in wanted}


def _default_mesh() -> DeviceMesh:
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    default_group(device)
    if not dist.is_initialized():
        raise ShardingError("There is no process group. Start one, or launch with torchrun.")
    return init_device_mesh(device.type, (dist.get_world_size(),))


def _checked(mesh: object) -> DeviceMesh:
    if not isinstance(mesh, DeviceMesh) or mesh.ndim > 2:
        raise ArgumentError(f"fully_shard expects a 1D or 2D DeviceMesh but got {mesh}.")
    if is_lazy(torch.device(mesh.device_type)):
        raise ShardingError("FSDP2's interface is not available on XLA. Use composable_fsdp.fully_shard.")
    if mesh.get_coordinate() is None:
        raise ShardingError(f"Rank {dist.get_rank()} is not in mesh. Call this only on its members.")
    return mesh


def _strategy(reshard_after_forward: object, ranks: int) -> ShardingStrategy:
    if reshard_after_forward is None or isinstance(reshard_after_forward, bool):
        return strategy_for(reshard_after_forward is not False)
    if (
        not isinstance(reshard_after_forward, int)
        or reshard_after_forward < 1
        or ranks % reshard_after_forward
    ):
        raise ArgumentError(
            f"reshard_after_forward must be a bool or a factor of {ranks}, not {reshard_after_forward!r}."
        )
    return strategy_for(reshard_after_forward > 1)


def _placements(
    params: list[nn.Parameter], choose: Callable[[nn.Parameter], Any] | None, mesh: DeviceMesh
) -> tuple[WeakIdKeyDictionary, dict[int, DeviceMesh]]:
    """The dimension along which each parameter is cut, and by identity the meshes that are not `mesh`."""
    dims, meshes = WeakIdKeyDictionary(), dict[int, DeviceMesh]()
    if not choose:
        return dims, meshes
    for param in params:
        chosen = choose(param)
        if hasattr(chosen, "mesh_info"):
            _check_result(chosen)
            if chosen.mesh_info.mesh != mesh:
                meshes[id(param)] = _checked(chosen.mesh_info.mesh)
            chosen = chosen.placement
        if chosen is None or not param.ndim:
            continue
        if type(chosen) is not Shard or not -param.ndim <= chosen.dim < param.ndim:
            raise ArgumentError(
                f"shard_placement_fn gave {chosen!r} for a parameter of shape {tuple(param.shape)}. It must "
                "give None, or a Shard of one of its dimensions."
            )
        dims[param] = chosen.dim % param.ndim
    return dims, meshes


def _check_result(result: Any) -> None:
    """Of a `ShardPlacementResult`'s mesh only the ranks are read, so it must be laid out as `mesh` is."""
    info = result.mesh_info
    arguments.refuse_other_fields(result, "placement", "mesh_info")
    arguments.refuse_other_fields(info, "mesh", "shard_mesh_dim", "replicate_mesh_dim")
    if (info.shard_mesh_dim, info.replicate_mesh_dim) != ((0, None) if info.mesh.ndim == 1 else (1, 0)):
        raise ShardingError(
            f"shard_placement_fn gave {info}. It must shard along the last dimension of that mesh, and "
            "replicate along the first if there are two."
        )


def _on_other_meshes(
    modules: Iterable[nn.Module], meshes: dict[int, DeviceMesh], default: DeviceMesh, own: set[int]
) -> Iterator[tuple[nn.Module, DeviceMesh]]:
    """A unit has one mesh. So each largest submodule that is all on another becomes a unit of its own."""
    if not meshes:
        return
    for module in modules:
        if any(id(param) in meshes for param in module.parameters(recurse=False)):
            raise ShardingError(
                f"shard_placement_fn gives a parameter of {type(module).__name__} a mesh of its own. That "
                "works only for all parameters of a submodule, such as the experts."
            )
        for child in module.children():
            found = {meshes.get(id(param), default) for param in child.parameters() if id(param) in own}
            if len(found) == 1 and default not in found and type(child).forward is not nn.Module.forward:
                yield child, found.pop()
            else:
                yield from _on_other_meshes([child], meshes, default, own)


def _shard(
    roots: list[nn.Module],
    mesh: DeviceMesh,
    dims: WeakIdKeyDictionary,
    ignored: list[Any],
    options: dict[str, Any],
) -> CallState:
    kind = mesh.device_type
    device = (
        torch.device(kind) if kind == "cpu" else torch.device(kind, torch.accelerator.current_device_index())
    )
    shards = Group.of(mesh.get_group(mesh.ndim - 1))
    if mesh.ndim == 1:
        groups = shards, Group.alone(), shards
    else:
        groups = shards, Group.of(mesh.get_group(0)), Group(tuple(sorted(mesh.mesh.flatten().tolist())))
    runtime, ranks = connect(nn.ModuleList(roots), device, groups, ignored, shard=True)
    settings = Settings(
        api="fully_shard", device=device, facade=FacadeSettings(mesh, dims), **ranks, **options
    )
    state = CallState(settings, runtime, CALLBACKS)
    install(roots, state, (), ([], ignored))
    return state
