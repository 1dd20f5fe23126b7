"""The figures of a plan, read off the steps of a replay model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .._layout import Cut
from .._offload.stepping import parts_of
from .._runtime.buckets.bucket import Bucket
from .._runtime.memory.choice import Key
from .._runtime.step.handle import Handle
from .._runtime.units.param import managed_of
from .events import Kind, Recording
from .job import Job
from .optimizers import bytes_in_parts, optimizer_bytes
from .replay import ReplayModel
from .skeleton import Skeleton
from .spending import Spending, spend
from .wire import Sent


@dataclass(frozen=True, kw_only=True)
class UnitPlan:
    """One unit.

    Attributes:
        name: The module's path, or the class of the root.
        parameters: The elements that it stores. A tied parameter counts once, in the first unit.
        padding: The elements that are added, over all ranks, to make the shards equal.
        shard_bytes: What each rank stores of it.
        gathered_bytes: What it takes while it computes.
    """

    name: str
    parameters: int
    padding: int
    shard_bytes: int
    gathered_bytes: int


@dataclass(frozen=True, kw_only=True)
class Memory:
    """Bytes of tensors on rank 0, which no other rank exceeds.

    Attributes:
        parameters: Its shards, with their padding.
        gradients: The shards of the gradients.
        optimizer: The optimizer's state. If it is offloaded, the parts that pass through the device.
        optimizer_temporaries: What the optimizer's step allocates and frees.
        module_buffers: The model's buffers, which are never sharded.
        in_flight: Gathered and cached weights, full gradients that are held or await their reduction, and
            messages.
        activations: The inputs, and all that forward and backward compute from them.
    """

    parameters: int = 0
    gradients: int = 0
    optimizer: int = 0
    optimizer_temporaries: int = 0
    module_buffers: int = 0
    in_flight: int = 0
    activations: int = 0

    @property
    def total(self) -> int:
        return sum(vars(self).values())


@dataclass(frozen=True, kw_only=True)
class Costs:
    units: tuple[UnitPlan, ...]
    memory: Memory
    at_peak: Memory
    peak_phase: str
    host: Memory
    traffic: Sent
    spending: Spending | None
    recording: Recording
    """The one that the last step played."""


def costs_of(skeleton: Skeleton, recording_for: Callable[[frozenset[Key]], Recording], job: Job) -> Costs:
    trace = recording_for(frozenset())
    replay_model = ReplayModel(skeleton, trace, job)
    root, below = replay_model.root, replay_model.root.tree()[:-1]
    root.handle.name = type(skeleton.model).__name__
    units = tuple(_unit(unit.handle) for unit in (root, *below) if unit.handle.buckets)
    reached = {event.param for event in trace.events if event.kind is Kind.GRADIENT}
    trained = [param for number in sorted(reached) if _bucket_of(param := replay_model.params[number])]
    fused_kernels = job.hardware.fused_kernels and not job.offload
    state, temporaries = optimizer_bytes(job.optimizer, _shards(trained), fused_kernels=fused_kernels)
    buckets = set(filter(None, map(_bucket_of, trained)))
    gradients = sum(bucket.spec.layout.shard_numel * bucket.spec.grad_dtype.itemsize for bucket in buckets)
    stored = {"parameters": sum(unit.shard_bytes for unit in units), "optimizer": state}
    host = Memory()
    if job.offload:
        host = Memory(**stored, gradients=gradients, optimizer_temporaries=temporaries)
        stored, gradients, temporaries = {}, 0, 0
    elif job.offload_optimizer:
        host, parts = Memory(optimizer=stored.pop("optimizer")), list(map(_shards, parts_of(trained)))
        passing, temporaries = bytes_in_parts(job.optimizer, parts, fused_kernels=fused_kernels)
        replay_model.passing_state = {"optimizer": passing}
    stored["module_buffers"] = skeleton.buffer_bytes
    ledger, spending = replay_model.ledger, None
    replay_model.optimizer_state, replay_model.optimizer_temporaries = stored.get("optimizer", 0), temporaries
    ledger.stored = sum(stored.values()) - replay_model.optimizer_state
    # The first step has no plan to follow. Pools that keep their blocks need one more to settle.
    steps = 2 + job.hardware.keeps_buffers
    if job.budget:
        spending = spend(replay_model, recording_for, steps)
    else:
        for _ in range(steps + 2 * bool(job.cache)):  # A cache has made its choice after two more.
            replay_model.step()
    most, at_peak = dict(ledger.most), dict(ledger.at_peak)
    # A pool that keeps its blocks may have more of them than there are gradients. Those are buffers.
    for sizes in (most, at_peak):
        spare = max(sizes.get("gradients", 0) - gradients, 0)
        sizes["gradients"] = sizes.get("gradients", 0) - spare
        sizes["in_flight"] = sizes.get("in_flight", 0) + spare
    return Costs(
        units=units,
        memory=Memory(**stored, **most),
        at_peak=Memory(**stored, **at_peak),
        peak_phase=ledger.peak_phase,
        host=replace(host, activations=replay_model.recording.offloaded_bytes),
        traffic=replay_model.sent,
        spending=spending,
        recording=replay_model.recording,
    )


def _bucket_of(param: Tensor) -> Bucket | None:
    managed = managed_of(param)
    return managed.bucket if managed else None


def _shards(params: Sequence[Tensor]) -> list[tuple[Cut, torch.dtype]]:
    managed = filter(None, map(managed_of, params))
    return [(m.bucket.spec.layout.cuts[m.index], m.bucket.spec.dtype) for m in managed if m.bucket]


def _unit(handle: Handle) -> UnitPlan:
    own = [bucket.spec for bucket in handle.own]
    return UnitPlan(
        name=handle.name,
        parameters=sum(spec.layout.numel for spec in own),
        padding=sum(spec.layout.full_numel - spec.layout.numel for spec in own),
        shard_bytes=sum(spec.layout.shard_numel * spec.dtype.itemsize for spec in own),
        gathered_bytes=sum(s.spec.layout.full_numel * s.spec.compute_dtype.itemsize for s in handle.buckets),
    )
