"""The one change that would help most: the first remedy that applies to the longest wait."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from .._errors import name_ranks
from .._runtime.schedule.checks import FIRST_FORWARDS
from .._runtime.units.unit import Unit
from .._text import format_size
from .._transport.levels import TwoLevelTransport
from .memory import gathered_bytes

NEGLIGIBLE = 0.05
"""A wait below this share of the step is not worth a change."""
_MORE_WORK = "Give each rank a larger batch, so that there is more computation for the same messages."


@dataclass(frozen=True)
class Setup:
    """How the model is sharded. The values are plain, so that all ranks can advise from rank 0's."""

    model: str
    device: str
    peers: Sequence[int] = ()
    """The ranks that this one gathers from."""
    sums_in_turn: bool = False
    """Whether the host starts a reduction's sum across the replicas, as on a CPU's hybrid mesh."""
    gathers_in_turn: bool = False
    """Whether the host starts a gather's second level, when it waits for the first."""
    is_new: bool = False
    """Whether the model has yet to run the steps from which the ranks plan their messages or their budget."""
    uses_fsdp2_api: bool = False
    has_budget: bool = False
    takes_budget: bool = True
    """`replicate` has no `memory`."""
    offloads: bool = False
    prefetches: bool = True
    compute_itemsize: int = 4
    reduce_itemsize: int = 4
    """Like `compute_itemsize`, that of the largest bucket."""
    unit_bytes: int = 0
    """The largest unit, gathered."""
    full_bytes: int = 0
    """All gradients, unsharded."""
    shard_bytes: int = 0
    """This rank's part of all weights."""


def setup_of(name: str, units: Sequence[Unit], device: torch.device) -> Setup:
    buckets = [bucket for unit in units for bucket in unit.handle.own]
    if not buckets:
        return Setup(name, device.type)
    largest = max((bucket.spec for bucket in buckets), key=lambda spec: spec.layout.full_numel)
    topologies = {topology for bucket in buckets for topology in bucket.topologies}
    budget = units[0].runtime.executor.cache.budget
    forwards = max(sum(unit.handle.forwards.values()) for unit in units)
    return Setup(
        model=name,
        device=device.type,
        peers=sorted({rank for topology in topologies for rank in topology.shard_ranks}),
        gathers_in_turn=device.type == "cpu"
        and any(isinstance(t.shards, TwoLevelTransport) for t in topologies),
        sums_in_turn=device.type == "cpu"
        and any(min(t.shards.size, t.replicas.size) > 1 for t in topologies),
        is_new=forwards < FIRST_FORWARDS or bool(budget and budget.is_measuring),
        uses_fsdp2_api=any(unit.settings.facade for unit in units),
        takes_budget=any(unit.settings.api != "replicate" for unit in units),
        has_budget=budget is not None,
        offloads=device.type != "cpu" and any(bucket.spec.offload for bucket in buckets),
        prefetches=any(unit.settings.prefetch != 0 for unit in units),
        compute_itemsize=largest.compute_dtype.itemsize,
        reduce_itemsize=largest.reduce_dtype.itemsize,
        unit_bytes=max(sum(map(gathered_bytes, unit.handle.own)) for unit in units),
        shard_bytes=sum(b.spec.layout.shard_numel * b.spec.dtype.itemsize for b in buckets),
        full_bytes=sum(b.spec.layout.full_numel * b.spec.reduce_dtype.itemsize for b in buckets),
    )


def advise(data: dict[str, Any], setup: Setup, *, spare: int, shards_cross_hosts: bool) -> str:
    """`spare` is what the fullest rank's device has left."""
    seconds = data["seconds"]
    if not (data["forwards"] or data["steps"] or data["synced_backwards"]):
        return "Run the model inside the block. There was nothing to measure."
    if seconds is None:
        return f"Profile on a device whose events can time. Those of {setup.device} can't."
    longest = max(("late_ranks", "gathers", "reductions", "sync_points"), key=seconds.__getitem__)
    matters = seconds[longest] >= NEGLIGIBLE * seconds["total"]
    if matters and longest == "late_ranks":
        return _for_late_ranks(data["late_ranks"])
    # Offload also moves the optimizer to the host, which shows as no wait.
    if setup.offloads and spare > 4 * setup.shard_bytes:
        return (
            f"Turn off CPU offload. The device has {format_size(spare)} to spare, which is room for the "
            "weights, the gradients and Adam's state."
        )
    if not matters:
        return (
            "Speed up the computation or the data loading, which torch.profiler can tell apart. "
            f"No kind of wait takes {NEGLIGIBLE:.0%} of the time."
        )
    if longest == "gathers" and (data["sent_bytes"]["gathers"] or setup.offloads):
        return _for_gathers(setup, spare, shards_cross_hosts)
    if longest == "reductions" and data["sent_bytes"]["reductions"]:
        return _for_reductions(setup, spare, data["synced_backwards"] / (data["steps"] or float("inf")))
    return _MORE_WORK


def _for_late_ranks(late: list[dict[str, Any]]) -> str:
    ranks = [each["rank"] for each in late if each["seconds"] >= late[0]["seconds"] / 2]
    if len(ranks) == 1:
        return (
            f"Find what holds up {name_ranks(ranks)}: its data loading, longer batches, work that it does "
            "alone, or a slow device."
        )
    return f"Give the ranks batches of equal cost. The others wait in turn for {name_ranks(ranks)}."


def _for_gathers(setup: Setup, spare: int, shards_cross_hosts: bool) -> str:
    if not setup.prefetches:
        return "Leave out prefetch=0, so that gathers run beside the computation."
    if not setup.has_budget and spare >= setup.unit_bytes:
        return _budget(setup, spare, "keep weights gathered")
    if setup.compute_itemsize > 2:
        return f"Gather in bfloat16, with {_precision(setup, 'param_dtype')}. That halves the bytes."
    if shards_cross_hosts:
        return "Shard within each host and replicate across the hosts, with a mesh of two dimensions."
    return _MORE_WORK


def _for_reductions(setup: Setup, spare: int, backwards_per_step: float) -> str:
    if backwards_per_step > 1 and not setup.has_budget:
        if setup.takes_budget and spare >= setup.unit_bytes:
            return _budget(setup, spare, "hold gradients across micro-batches")
        if spare >= setup.full_bytes:
            how = "set_requires_gradient_sync(False)" if setup.uses_fsdp2_api else "no_sync(model)"
            return f"Reduce once a step: run all micro-batches but the last under {how}."
    if setup.reduce_itemsize > 2:
        return (
            f"Reduce in bfloat16, with {_precision(setup, 'reduce_dtype')}. "
            "That halves the bytes, and rounds the sums more."
        )
    return _MORE_WORK


def _budget(setup: Setup, spare: int, purpose: str) -> str:
    how = "Set COMPOSABLE_FSDP_MEMORY=auto" if setup.uses_fsdp2_api else 'Pass memory="auto" to fully_shard'
    return f"{how}. The device has {format_size(spare)} to spare, which can {purpose}."


def _precision(setup: Setup, keyword: str) -> str:
    return f"{'MixedPrecisionPolicy' if setup.uses_fsdp2_api else 'MixedPrecision'}({keyword}=torch.bfloat16)"
