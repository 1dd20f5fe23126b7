"""Searches for the smallest changes that make a job fit."""

import itertools
import math
from dataclasses import dataclass, replace
from typing import Any

from .._errors import ShardingError
from .._options import ShardingStrategy
from .job import Job
from .study import Study

_MOST_RANKS, _MOST_CPU_RANKS = 1 << 14, 1 << 8
_MOST_SAMPLES = 1 << 16
TIGHT = 0.9
"""The driver, the collectives and fragmentation may need the rest of a device's memory."""
_FIELDS = {"cpu_offload": "offload", "weight_cache": "cache", "memory": "budget"}


@dataclass(frozen=True)
class Alternative:
    """`changes` holds the keywords to give `plan` instead, and `peak_bytes` is the peak with them."""

    changes: dict[str, Any]
    peak_bytes: int


def alternatives(study: Study, job: Job, limit: int) -> list[Alternative]:
    """Changes that fit: first those on the same ranks, none with a needless change, and then more ranks."""
    if study.peak(job) <= limit:
        return []
    if job.budget:
        return _alternatives_with_budget(study, job, limit)
    found: list[Alternative] = []
    for changes in _combinations(study, job):
        if any(includes(changes, other.changes) for other in found):
            continue
        if study.activation_bytes(changed(job, changes)) <= limit:  # It is known without a replay.
            peak = study.peak(changed(job, changes))
            found += [Alternative(changes, peak)] * (peak <= limit)
    sharded: dict[str, Any] = {"shard_group_size": None} if job.shard_group_size else {}
    if job.strategy is not ShardingStrategy.FULL_SHARD:
        sharded["strategy"] = ShardingStrategy.FULL_SHARD
    bases = [sharded]
    for key in ("recompute", "offload_inputs"):
        if _choices(study, job)[key]:
            bases.append({**bases[-1], key: True})
    for base in bases:
        if study.peak(changed(job, base)) <= limit:
            break
        more = _more_ranks(study, job, base, limit)
        if more and not any(includes(more.changes, other.changes) for other in found):
            found.append(more)
    return found


def _alternatives_with_budget(study: Study, job: Job, limit: int) -> list[Alternative]:
    """A budget spends only what is free, so the search leaves it out. One above the limit has to go."""
    plain, dropped = replace(job, budget=None), {"memory": None} if (job.budget or 0) > limit else {}
    ways = [way.changes for way in alternatives(study, plain, limit)] if study.peak(plain) > limit else [{}]
    found = (Alternative(way | dropped, study.peak(changed(job, way | dropped))) for way in ways)
    return [way for way in found if way.peak_bytes <= limit]


def auto_budget(limit: int) -> int:
    """What `memory="auto"` is on a device of this size."""
    return int(TIGHT * limit)


def with_recommended_budget(study: Study, job: Job, limit: int) -> Job | None:
    """The job with `memory="auto"`, if it has no budget yet, and that one would be spent on anything."""
    if job.budget or not study.has_inputs or study.peak(replace(job, cache=0)) >= auto_budget(limit):
        return None
    job = replace(job, cache=0, budget=auto_budget(limit))
    try:
        spending = study.costs(job).spending
    except ShardingError:  # The plan that was asked for stands without this advice.
        return None
    return job if spending and spending.uses else None


def recommended_cache(study: Study, job: Job, limit: int) -> int:
    """A cache adds at most its size to the peak. Replicas that gather nothing have no use for one."""
    if job.shards == 1 and not (job.offload and job.data_size == 1):
        return 0
    costs = study.costs(replace(job, cache=0, budget=None))
    room = int(TIGHT * limit) - costs.at_peak.total
    return max(min(room, sum(unit.gathered_bytes for unit in costs.units)), 0)


def largest_batch(study: Study, job: Job, limit: int) -> int | None:
    """The peak is nearly linear in the batch, so each guess lies on the line through the last two."""
    if not (size := study.batch_size):
        return None
    job = replace(job, budget=None)  # It spends only what the batch leaves free.
    fits, too_large, last = 0, _MOST_SAMPLES + 1, None
    while too_large - fits > 1:
        try:
            peak = study.with_batch_size(size).peak(job)
        except ShardingError:  # The model, or its loss, takes only the batch that it was given.
            return None
        fits, too_large = (size, too_large) if peak <= limit else (fits, size)
        slope = (peak - last[1]) / (size - last[0]) if last else study.costs(job).memory.activations / size
        guess = size + math.floor((limit - peak) / slope) if slope > 0 else 8 * size
        last, size = (size, peak), min(max(guess, fits + 1), too_large - 1)
    return fits


def leanest(study: Study, job: Job) -> dict[str, Any]:
    """All changes on the same ranks that lower the peak."""
    changes = {key: values[-1] for key, values in _choices(study, job).items() if values}
    for key in reversed(list(changes)):
        others = {other: value for other, value in changes.items() if other != key}
        if _is_possible(study, job, others) and study.peak(changed(job, others)) <= study.peak(
            changed(job, changes)
        ):
            changes = others
    return changes


def _choices(study: Study, job: Job) -> dict[str, list[Any]]:
    order = [ShardingStrategy.NO_SHARD, ShardingStrategy.SHARD_GRAD_OP, ShardingStrategy.FULL_SHARD]
    has_host = job.hardware.name != "cpu"
    return {
        "weight_cache": [0] * bool(job.cache),
        "strategy": order[order.index(job.strategy) + 1 :] if job.data_size > 1 else [],
        "shard_group_size": [None] * (job.shard_group_size not in (None, job.data_size)),
        "recompute": [True] * (study.has_inputs and not job.recompute),
        "offload_inputs": [True] * (study.has_inputs and has_host and not job.offload_inputs),
        "offload_optimizer": [True] * (has_host and not job.offload and not job.offload_optimizer),
        "cpu_offload": [True] * (has_host and not job.offload),
    }


def _combinations(study: Study, job: Job) -> list[dict[str, Any]]:
    """Fewest changes first, and among as many, those that cost the least speed."""
    choices = _choices(study, job)
    combinations = (
        dict(zip(keys, values, strict=True))
        for count in range(1, len(choices) + 1)
        for keys in itertools.combinations(choices, count)
        for values in itertools.product(*(choices[key] for key in keys))
    )
    return [changes for changes in combinations if _is_possible(study, job, changes)]


def _is_possible(study: Study, job: Job, changes: dict[str, Any]) -> bool:
    if "cpu_offload" in changes and "offload_optimizer" in changes:  # The first does the second too.
        return False
    return "offload_inputs" not in changes or study.recomputes(changed(job, changes))


def includes(changes: dict[str, Any], other: dict[str, Any]) -> bool:
    return other.items() <= changes.items()


def changed(job: Job, changes: dict[str, Any]) -> Job:
    return replace(job, **{_FIELDS.get(key, key): value for key, value in changes.items()})


def _more_ranks(study: Study, job: Job, base: dict[str, Any], limit: int) -> Alternative | None:
    """The fewest doublings of the world that fit. Padding grows with it, so more is not always less."""
    size = job.world_size
    costs = study.costs(changed(job, base))
    if costs.memory.activations >= limit:
        return None
    stored = size * (costs.memory.parameters + (0 if job.offload_optimizer else costs.memory.optimizer))
    before = costs.at_peak.total
    while (size := 2 * size) <= (_MOST_CPU_RANKS if job.hardware.pairwise else _MOST_RANKS):
        if stored / size > 1.1 * (limit - costs.memory.activations):
            continue  # too small beyond doubt, so not worth a run
        changes = {**base, "world_size": size}
        peak = study.peak(changed(job, changes))
        if peak <= limit:
            return Alternative(changes, peak)
        if peak >= before and size > 4:
            return None
        before = peak
    return None
