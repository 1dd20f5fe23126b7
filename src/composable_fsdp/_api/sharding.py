"""`fully_shard` and `replicate`."""

from collections.abc import Callable, Iterable
from typing import Any, Generic, Literal, ParamSpec, Protocol, TypeVar, cast

import torch
import torch.distributed as dist
from torch import nn

from .._errors import ShardingError
from .._offload.stepping import watch_steps
from .._options import CPUOffload, MixedPrecision, PostLocalSGD, ShardingStrategy
from .._runtime.runtime import Runtime
from .._runtime.setup.build import CALLBACKS
from .._runtime.setup.meshes import ranks_with_dtensors
from .._runtime.setup.runtimes import runtime_for
from .._runtime.setup.scope import ignored_parameters
from .._runtime.units.lending import lending
from .._runtime.units.lookup import unit_around
from .._runtime.units.settings import Settings
from .._runtime.units.state import _FSDPState, _ReplicateState, _State, state_at
from .._torch.dtensor import pipeline_ranks
from .._torch.fsdp1 import refuse_static_methods
from .._transport.context import Group, transport_choice
from .._transport.host import host_identity
from .._transport.nccl import communicator_choice
from .._xla.devices import is_lazy
from . import arguments
from .install import compute_device, ignored_in, install, naming, refuse_second_call
from .policy import Policy, choose, large_layers

M = TypeVar("M", bound=nn.Module)
P = ParamSpec("P")
R = TypeVar("R", covariant=True)
S = TypeVar("S", bound=_State, covariant=True)


class _Composable(Protocol, Generic[P, R, S]):
    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R: ...

    def state(self, module: nn.Module) -> S | None: ...


def _with_state(kind: type[S]) -> Callable[[Callable[P, R]], _Composable[P, R, S]]:
    def state(module: nn.Module) -> S | None:
        """The state of the call that made `module` a unit, or None."""
        if not isinstance(module, nn.Module):
            raise arguments.wrong("module", module, "an nn.Module")
        found = state_at(module)
        return found if isinstance(found, kind) else None

    def decorate(function: Callable[P, R]) -> _Composable[P, R, S]:
        vars(function)["state"] = state
        return cast(_Composable[P, R, S], function)

    return decorate


@_with_state(_FSDPState)
def fully_shard(
    module: M,
    *,
    policy: Policy = None,
    strategy: ShardingStrategy = ShardingStrategy.FULL_SHARD,
    mesh: dist.device_mesh.DeviceMesh | None = None,
    process_group: dist.ProcessGroup | None = None,
    mixed_precision: MixedPrecision | None = None,
    cpu_offload: CPUOffload | bool | None = None,
    ignored_modules: Iterable[nn.Module] = (),
    ignored_params: Iterable[nn.Parameter] = (),
    device_id: torch.device | str | int | None = None,
    param_init_fn: Callable[[nn.Module], object] | None = None,
    sync_module_states: bool = False,
    flatten_parameters: bool = False,
    shard_size_multiple: int | None = None,
    prefetch: int | None = None,
    reduce_op: Literal["mean", "sum"] = "mean",
    weight_cache: int | str = 0,
    gradient_divisor: float | None = None,
    memory: int | str | None = None,
) -> M:
    """Shard `module`'s parameters, gradients and optimizer state over the ranks, in place.

    All ranks must make the same calls. When sharding by hand, go from children to parents.

    Args:
        module: Keeps its class, its names and its `Parameter` objects.
        policy: Which submodules become units of their own: a set of classes, a function of a module,
            any of FSDP1's wrap policies, or `"auto"`.
        strategy: How long a unit stays gathered, or whether it is sharded at all.
        mesh: The data-parallel ranks. Two dimensions, named `replicate` and `shard`, give hybrid sharding.
        process_group: The ranks, instead of `mesh`. With neither, the default group.
        mixed_precision: The dtypes in which to compute and reduce.
        cpu_offload: Keep shards, gradients and so the optimizer in host memory. A `CPUOffload` can also keep
            only the optimizer's state there.
        ignored_modules: Never sharded or averaged.
        ignored_params: Never sharded or averaged.
        device_id: Where to compute. Without it nothing is moved.
        param_init_fn: Materializes one module's tensors that came from the meta device.
        sync_module_states: Take parameters and buffers from the first rank.
        flatten_parameters: Cut each unit as one vector, not each parameter by rows.
        shard_size_multiple: Pad each shard to a multiple of this many elements.
        prefetch: How many units to gather ahead. `None` also lets small units travel together.
        reduce_op: Whether the ranks' gradients are averaged or summed.
        weight_cache: Memory that each rank may spend on keeping weights gathered until they change: bytes,
            a size such as `"8GiB"`, or `"auto"` for what the device has left after the first steps.
        gradient_divisor: What a mean divides the sum of the gradients by, if not by the number of ranks.
            Experts that get tokens from other ranks need the number of all ranks' batches.
        memory: What all tensors on the device may take together: bytes, a size such as `"70GiB"`, or `"auto"`
            for nine tenths of the device. What the job leaves free is spent on making the step shorter.

    Raises:
        ShardingError: The module is left as it was.
    """
    with naming("fully_shard", module):
        refuse_second_call("fully_shard", module)
        arguments.check_ranks(mesh, process_group)
        strategy = arguments.strategy_of(strategy, mesh)
        offload, pin = arguments.offload_of(cpu_offload)
        if param_init_fn is not None and not callable(param_init_fn):
            raise arguments.wrong("param_init_fn", param_init_fn, "a function of a module")
        options: dict[str, Any] = {
            "offload_optimizer": arguments.offloads_optimizer(cpu_offload),
            "precision": arguments.precision_of(mixed_precision),
            "device": arguments.device_of(device_id),
            "sync_module_states": arguments.flag("sync_module_states", sync_module_states),
            "flatten": arguments.flag("flatten_parameters", flatten_parameters),
            "multiple": arguments.count("shard_size_multiple", shard_size_multiple, 1),
            "prefetch": arguments.count("prefetch", prefetch, 0),
            "mean": arguments.is_mean(reduce_op),
            "divisor": arguments.divisor_of(gradient_divisor, reduce_op),
        }
        chosen, ignored = choose(module, policy), ignored_in(module, ignored_modules, ignored_params)
        shard = strategy is not ShardingStrategy.NO_SHARD
        device = compute_device(module, options["device"])
        cache = options["cache"] = arguments.cache_of(weight_cache, memory, device)
        refused = {
            "cpu_offload": offload or options["offload_optimizer"],
            "memory": bool(cache.memory),
            "weight_cache": bool(cache),
        }
        runtime, groups = _connect(module, device, mesh, process_group, refused, ignored[1], shard)
        settings = Settings(
            api="fully_shard",
            strategy=strategy,
            offload=offload,
            pin=pin,
            param_init_fn=param_init_fn,
            **groups,
            **options,
        )
        layers = large_layers(module, policy, [*chosen, *ignored[0]])
        layers = [layer for layer in layers if not unit_around(layer)]
        with lending(layers):
            install([module], _FSDPState(settings, runtime, CALLBACKS), [*chosen, *layers], ignored)
    if settings.offload_optimizer:
        watch_steps()
    refuse_static_methods([module, *chosen])
    return module


@_with_state(_ReplicateState)
def replicate(
    module: M,
    *,
    mesh: dist.device_mesh.DeviceMesh | None = None,
    process_group: dist.ProcessGroup | None = None,
    mixed_precision: MixedPrecision | None = None,
    ignored_modules: Iterable[nn.Module] = (),
    ignored_params: Iterable[nn.Parameter] = (),
    device_id: torch.device | str | int | None = None,
    reduce_op: Literal["mean", "sum"] = "mean",
    post_local_sgd: PostLocalSGD | None = None,
) -> M:
    """Keep `module` unsharded on every rank and average its gradients during backward, in place.

    Parameters and buffers start as the first rank's. Submodules that are already sharded stay so.
    The keywords are those of `fully_shard`; `post_local_sgd` averages more locally after a while.
    """
    with naming("replicate", module):
        refuse_second_call("replicate", module)
        arguments.check_ranks(mesh, process_group)
        if not isinstance(post_local_sgd, PostLocalSGD | None):
            raise arguments.wrong("post_local_sgd", post_local_sgd, "a PostLocalSGD or None")
        options: dict[str, Any] = {
            "precision": arguments.precision_of(mixed_precision),
            "device": arguments.device_of(device_id),
            "mean": arguments.is_mean(reduce_op),
        }
        ignored = ignored_in(module, ignored_modules, ignored_params)
        refused = {"post_local_sgd": post_local_sgd is not None}
        device = compute_device(module, options["device"])
        runtime, groups = _connect(module, device, mesh, process_group, refused, ignored[1], False)
        if post_local_sgd:
            options.update(
                local_from=post_local_sgd.start_step, local_group=_local_group(post_local_sgd, runtime)
            )
        settings = Settings(api="replicate", strategy=ShardingStrategy.NO_SHARD, **groups, **options)
        install([module], _ReplicateState(settings, runtime, CALLBACKS), (), ignored)
    return module


def _connect(
    module: nn.Module,
    device: torch.device,
    mesh: Any,
    process_group: Any,
    not_on_xla: dict[str, bool],
    ignored: Iterable[torch.Tensor],
    shard: bool,
) -> tuple[Runtime, dict[str, Any]]:
    for keyword, given in not_on_xla.items():
        if given and is_lazy(device):
            raise ShardingError(f"{keyword} is not available on XLA.")
    check_variables()
    groups = arguments.groups_of(mesh, process_group, device, shard=shard)
    runtime, settings = connect(module, device, groups, ignored, shard)
    return runtime, settings | {"pipeline_ranks": () if is_lazy(device) else pipeline_ranks(mesh)}


def check_variables() -> None:
    transport_choice()
    communicator_choice()


def connect(
    module: nn.Module,
    device: torch.device,
    groups: tuple[Group, Group, Group],
    ignored: Iterable[torch.Tensor],
    shard: bool,
) -> tuple[Runtime, dict[str, Any]]:
    """Collective the first time. The runtime for `module`, and the settings that name its ranks."""
    shard_group, replica_group, everyone = groups
    left_alone = {*map(id, ignored), *ignored_parameters(module)}
    wider = ranks_with_dtensors(module, everyone.ranks, left_alone, with_children=shard)
    return runtime_for(wider or everyone.ranks, device, everyone.handle), {
        "shard_group": shard_group,
        "replica_group": replica_group,
        "data_ranks": tuple(sorted(everyone.ranks)),
        "has_dtensors": wider is not None,
    }


def _local_group(option: PostLocalSGD, runtime: Runtime) -> Group:
    comm = runtime.comm
    if not option.gradient_allreduce:
        return Group.alone()
    if option.subgroup is None:
        hosts = runtime.exchange("calling replicate", host_identity())
        return Group(
            tuple(rank for rank, host in zip(comm.ranks, hosts, strict=True) if host == hosts[comm.rank])
        )
    group = Group.of(option.subgroup)
    if not set(group.ranks) <= set(comm.ranks):
        raise ShardingError(
            f"post_local_sgd.subgroup has ranks {group.ranks}, which are not all among {comm.ranks}."
        )
    return group
