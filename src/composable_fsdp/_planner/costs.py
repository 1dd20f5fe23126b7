"""The figures of a plan, read off the steps of a replay model."""

from dataclasses import dataclass

from .._runtime.step.handle import Handle
from .._runtime.units.param import managed_of
from .events import Kind, Recording
from .job import Job
from .optimizers import optimizer_bytes
from .replay import ReplayModel
from .skeleton import Skeleton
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
        optimizer: The optimizer's state.
        optimizer_temporaries: What the optimizer's step allocates and frees.
        module_buffers: The model's buffers, which are never sharded.
        in_flight: Gathered and cached weights, full gradients that await their reduction, and messages.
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


def costs_of(skeleton: Skeleton, trace: Recording, job: Job) -> Costs:
    replay_model = ReplayModel(skeleton, trace, job)
    root, below = replay_model.root, replay_model.root.tree()[:-1]
    root.handle.name = type(skeleton.model).__name__
    units = tuple(_unit(unit.handle) for unit in (root, *below) if unit.handle.buckets)
    reached = {event.param for event in trace.events if event.kind is Kind.GRADIENT}
    managed = filter(None, (managed_of(replay_model.params[number]) for number in reached))
    trained = [(each.bucket, each.index) for each in managed if each.bucket]
    state, temporaries = optimizer_bytes(
        job.optimizer,
        [(bucket.spec.layout.cuts[index], bucket.spec.dtype) for bucket, index in trained],
        fused_kernels=job.hardware.fused_kernels and not job.offload,
    )
    buckets = {bucket for bucket, _ in trained}
    gradients = sum(bucket.spec.layout.shard_numel * bucket.spec.grad_dtype.itemsize for bucket in buckets)
    stored = {"parameters": sum(unit.shard_bytes for unit in units), "optimizer": state}
    host = Memory()
    if job.offload:
        host = Memory(**stored, gradients=gradients, optimizer_temporaries=temporaries)
        stored, gradients, temporaries = {}, 0, 0
    # The first step has no plan to follow. Pools that keep their blocks need one more to settle.
    # A cache has made its choice after two more.
    for _ in range(2 + job.hardware.keeps_buffers + 2 * bool(job.cache)):
        replay_model.step(temporaries)
    ledger = replay_model.ledger
    stored["module_buffers"] = skeleton.buffer_bytes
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
        host=host,
        traffic=replay_model.sent,
    )


def _unit(handle: Handle) -> UnitPlan:
    own = [bucket.spec for bucket in handle.own]
    return UnitPlan(
        name=handle.name,
        parameters=sum(spec.layout.numel for spec in own),
        padding=sum(spec.layout.full_numel - spec.layout.numel for spec in own),
        shard_bytes=sum(spec.layout.shard_numel * spec.dtype.itemsize for spec in own),
        gathered_bytes=sum(s.spec.layout.full_numel * s.spec.compute_dtype.itemsize for s in handle.buckets),
    )
