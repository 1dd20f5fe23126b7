"""`plan` and `Plan`."""

import dataclasses
import math
import os
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .._api import arguments
from .._api.install import naming
from .._api.policy import Policy
from .._errors import ShardingError
from .._options import CPUOffload, MixedPrecision, ShardingStrategy
from .._text import parse_size
from . import advice, chart, report
from .activations import Activations
from .adapters import QUANTIZATIONS
from .costs import Memory, UnitPlan
from .job import Batch, Hardware, Job
from .optimizers import Factory, optimizer_of
from .skeleton import Skeleton
from .spending import Spending
from .study import Study, undisturbed
from .wire import Sent

_DEVICES = {"cuda": "cuda", "gpu": "cuda", "xpu": "xpu", "cpu": "cpu"}
_MOST_RANKS, _MOST_MICRO_BATCHES = 1 << 20, 1 << 12
_GPUS_PER_HOST = 8


class Plan:
    """What one training step costs each rank. `print` it for a table.

    Attributes:
        units: The units that have parameters, the root first.
        memory: The most that each kind of tensor takes on the device. They don't all peak together.
        at_peak: What each takes at the moment when their sum is largest.
        peak_bytes: That sum.
        peak_phase: `"forward"`, `"backward"` or `"optimizer step"`.
        activations: `memory.activations` by the module that made them, the largest first.
        host: What offload keeps in host memory, for each rank.
        traffic: The bytes that each rank sends.
        spending: What `memory` is spent on, or None. All other figures are those with this choice.
        notes: What had to be assumed.
    """

    def __init__(self, study: Study, job: Job) -> None:
        self._study, self._job = study, job
        costs = study.costs(job)
        self.world_size, self.strategy = job.world_size, job.strategy
        self.units: tuple[UnitPlan, ...] = costs.units
        self.memory: Memory = costs.memory
        self.at_peak: Memory = costs.at_peak
        self.peak_bytes, self.peak_phase = costs.at_peak.total, costs.peak_phase
        self.activations: tuple[Activations, ...] = study.trace(job).activations
        self.host: Memory = costs.host
        self.traffic: Sent = costs.traffic
        self.spending: Spending | None = costs.spending
        self.notes = tuple(study.notes(job))

    def fits(self, memory: int | float | str) -> bool:
        """Whether the peak is within a device's `memory`: bytes, or a size such as `"80GB"`."""
        return self.peak_bytes <= parse_size(memory)

    def alternatives(self, memory: int | float | str) -> list[advice.Alternative]:
        """The smallest changes after which the job would fit. There are none if it does, or nothing helps."""
        return advice.alternatives(self._study, self._job, parse_size(memory))

    def largest_batch(self, memory: int | float | str) -> int | None:
        """The most samples for each rank that fit in `memory`, up to 65,536. It may be 0.

        None if there are no example inputs, or the step does not run on more or fewer of their rows.
        """
        return advice.largest_batch(self._study, self._job, parse_size(memory))

    def recommended_cache(self, memory: int | float | str) -> int:
        """The `weight_cache` that fits in a device's `memory` with a margin, up to all the weights."""
        return advice.recommended_cache(self._study, self._job, parse_size(memory))

    def to_dict(self, memory: int | float | str | None = None) -> dict[str, Any]:
        """All figures, ready for JSON. With `memory`, also whether it fits and what would."""
        return report.as_dict(self._study, self._job, None if memory is None else parse_size(memory))

    def table(self, memory: int | float | str | None = None) -> str:
        """`to_dict` for a person to read."""
        return report.as_table(self.to_dict(memory))

    def plot(self, path: str | os.PathLike[str], memory: int | float | str | None = None) -> None:
        """Draw the peak against the world size for each strategy. It needs matplotlib."""
        chart.draw(self._study, self._job, path, None if memory is None else parse_size(memory))

    def __str__(self) -> str:
        return self.table()

    def __repr__(self) -> str:
        return f"Plan({self._study.name}, world_size={self.world_size}, peak_bytes={self.peak_bytes})"


def plan(
    model: nn.Module,
    *,
    world_size: int,
    policy: Policy = "auto",
    strategy: ShardingStrategy = ShardingStrategy.FULL_SHARD,
    mixed_precision: MixedPrecision | None = None,
    optimizer: str | Factory = "adamw",
    example_inputs: Any = None,
    loss_fn: Callable[[Any], Tensor] | None = None,
    recompute: Policy | bool = False,
    cpu_offload: CPUOffload | bool | None = None,
    shard_group_size: int | None = None,
    flatten_parameters: bool = False,
    shard_size_multiple: int | None = None,
    prefetch: int | None = None,
    device: torch.device | str = "cuda",
    weight_cache: int | str = 0,
    tensor_parallel: int = 1,
    lora_rank: int | None = None,
    quantize: str | None = None,
    memory: int | str | None = None,
    micro_batches: int = 1,
    ranks_per_host: int | None = None,
    offload_inputs: bool = False,
    offload_optimizer: bool = False,
) -> Plan:
    """Work out the memory and traffic of training `model` sharded, in this process and with no ranks.

    The keywords that `fully_shard` also has mean the same here.

    Args:
        model: Not sharded yet, on any device, as a rule the meta device. It is not changed.
        world_size: The number of ranks.
        optimizer: A name such as `"adamw"`, `"adamw-fused"` or `"sgd"`, or a function of the parameters.
        example_inputs: One rank's batch: a tensor, a tuple of arguments or a dict of keywords. Without
            it, activations are not counted.
        loss_fn: From the model's output to the loss. The default is the output's `loss`, or its mean.
        recompute: Plan for `checkpoint_module` on each unit, or on what this policy matches.
        shard_group_size: Hybrid sharding: shard over this many ranks, and replicate across such groups.
        device: The kind of device to plan for, `"cuda"`, `"xpu"` or `"cpu"`. It need not be present.
        tensor_parallel: How many of the ranks share each batch, and divide the layers as the model's
            `tp_plan` says. What they have is sharded over the rest.
        lora_rank: Freeze the model, and train LoRA adapters of this rank on its linear layers.
        quantize: Store the linear layers frozen, in bitsandbytes' `"nf4"`, `"fp4"` or `"int8"`.
        memory: `fully_shard`'s budget, as a size. A device's size goes to `fits` and the other methods.
        micro_batches: How many forward and backward passes a step has, each on `example_inputs`.
        ranks_per_host: How many neighbouring ranks share a host. The default is 8, and for the CPU all.
        offload_inputs: Plan for `offload=True` on each module that is recomputed.
        offload_optimizer: Short for `cpu_offload=CPUOffload(offload_params=False, offload_optimizer=True)`.

    Raises:
        ShardingError: If an argument is wrong, or the model does not run on the meta device.
    """
    with naming("plan", model), undisturbed():
        if type(world_size) is not int or not 1 <= world_size <= _MOST_RANKS:
            raise arguments.wrong("world_size", world_size, f"an integer from 1 to {_MOST_RANKS}")
        if type(tensor_parallel) is not int or tensor_parallel < 1 or world_size % tensor_parallel:
            raise arguments.wrong("tensor_parallel", tensor_parallel, f"a divisor of world_size {world_size}")
        group = arguments.count("shard_group_size", shard_group_size, 1) or 1
        if world_size % (group * tensor_parallel):
            times = f" times tensor_parallel {tensor_parallel}" * (tensor_parallel > 1)
            raise ShardingError(f"shard_group_size {group}{times} must divide world_size {world_size}.")
        kind = _DEVICES.get(str(device).lower().partition(":")[0])
        if kind is None:
            raise arguments.wrong("device", device, '"cuda", "xpu" or "cpu"')
        if (cache := arguments.cache_size_of(weight_cache)).auto:
            raise ShardingError(
                'weight_cache="auto" needs the device. Ask the plan for recommended_cache(memory).'
            )
        budget = arguments.memory_of(memory).memory
        if math.isinf(budget):
            raise ShardingError('memory="auto" needs the device. Give nine tenths of its size.')
        if budget:
            arguments.cache_of(weight_cache, memory, torch.device("meta"))  # It refuses to have both.
        if type(micro_batches) is not int or not 1 <= micro_batches <= _MOST_MICRO_BATCHES:
            raise arguments.wrong(
                "micro_batches", micro_batches, f"an integer from 1 to {_MOST_MICRO_BATCHES}"
            )
        per_host = arguments.count("ranks_per_host", ranks_per_host, 1)
        scheme = quantize.strip().lower() if isinstance(quantize, str) else quantize
        if scheme not in (None, *QUANTIZATIONS):
            raise arguments.wrong("quantize", quantize, f"one of {', '.join(QUANTIZATIONS)}, or None")
        if scheme and tensor_parallel > 1:
            raise ShardingError("Quantized weights can't have tensor parallelism.")
        job = Job(
            world_size=world_size,
            tensor_parallel=tensor_parallel,
            shard_group_size=shard_group_size,
            strategy=arguments.strategy_of(strategy, None),
            precision=arguments.precision_of(mixed_precision),
            optimizer=optimizer_of(optimizer),
            recompute=bool(recompute),
            offload_inputs=arguments.flag("offload_inputs", offload_inputs),
            offload=arguments.offload_of(cpu_offload)[0],
            offload_optimizer=arguments.flag("offload_optimizer", offload_optimizer)
            or arguments.offloads_optimizer(cpu_offload),
            flatten=arguments.flag("flatten_parameters", flatten_parameters),
            multiple=arguments.count("shard_size_multiple", shard_size_multiple, 1),
            prefetch=arguments.count("prefetch", prefetch, 0),
            cache=cache.bytes,
            budget=int(budget) or None,
            micro_batches=micro_batches,
            ranks_per_host=per_host or (None if kind == "cpu" else _GPUS_PER_HOST),
            lora_rank=arguments.count("lora_rank", lora_rank, 1),
            quantize=scheme,
            hardware=Hardware.of(kind),
        )
        if (job.offload or job.offload_optimizer or job.offload_inputs) and kind == "cpu":
            raise ShardingError("Offload frees an accelerator's memory, and this plan is for the CPU.")
        batch = _batch_of(example_inputs, loss_fn)
        study = Study(Skeleton(model, policy, recompute, job), batch)
        if job.offload_inputs and not study.recomputes(job):
            raise ShardingError(
                "Only the inputs of recomputed modules are offloaded. Plan with recompute too."
            )
        return Plan(study, job)


def _batch_of(inputs: Any, loss_fn: Callable[[Any], Tensor] | None) -> Batch | None:
    if loss_fn is not None and (inputs is None or not callable(loss_fn)):
        raise arguments.wrong("loss_fn", loss_fn, "a function of the output for example_inputs")
    if inputs is None:
        return None
    if isinstance(inputs, Mapping):
        return Batch((), dict(inputs), loss_fn)
    if isinstance(inputs, tuple | list):
        return Batch(tuple(inputs), {}, loss_fn)
    if isinstance(inputs, Tensor) or dataclasses.is_dataclass(inputs):
        return Batch((inputs,), {}, loss_fn)
    raise arguments.wrong("example_inputs", inputs, "a tensor, a tuple of arguments or a dict of keywords")
