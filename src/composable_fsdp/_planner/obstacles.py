"""What keeps a job from fitting, and the changes to the program itself that would help."""

from dataclasses import asdict, dataclass, replace
from typing import Any

from .._errors import ShardingError
from .advice import Alternative, alternatives, changed, includes, leanest
from .job import Job
from .study import Study

_LARGE_LOGITS = 0.1
"""The share of the device from which the logits are worth another loss."""
_LARGE_KIND = 0.25
"""The share of the peak from which a kind of tensor is named as a cause."""


@dataclass(frozen=True)
class Remedy:
    """A way to fit that needs more than `plan`'s keywords, which are in `changes`."""

    chunked_loss: bool
    batch: int | None
    changes: dict[str, Any]
    peak_bytes: int


@dataclass(frozen=True)
class Cause:
    kind: str
    """A field of `Memory`."""
    bytes: int
    largest: str | None
    """The module or the unit that has the most of it, or `"the logits"`."""
    largest_bytes: int
    shrinks_with: list[str]


@dataclass(frozen=True)
class Obstacle:
    """What is left on the same ranks after all `changes` that save memory."""

    changes: dict[str, Any]
    peak_bytes: int
    causes: list[Cause]


def remedies(study: Study, job: Job, limit: int, known: list[Alternative]) -> list[Remedy]:
    """Each has been planned and fits, and none only adds to one of the `known` alternatives."""
    job = replace(job, budget=None)
    found = [_remedy(study, job, limit, chunked_loss=True)]
    if not known and study.batch_size > 1:
        try:
            # Where a batch of one is enough by itself, `largest_batch` says more.
            if study.with_batch_size(1).peak(job) > limit:
                found.append(_remedy(study, job, limit, batch=1))
                if not any(found):
                    found.append(_remedy(study, job, limit, chunked_loss=True, batch=1))
        except ShardingError:  # The model, or its loss, takes only the batch that it was given.
            pass
    ways = [{key: value for key, value in way.changes.items() if key != "memory"} for way in known]
    return [each for each in found if each and not any(includes(each.changes, way) for way in ways)]


def _remedy(
    study: Study, job: Job, limit: int, *, chunked_loss: bool = False, batch: int | None = None
) -> Remedy | None:
    study = study.with_batch_size(batch) if batch else study
    if chunked_loss:
        if study.trace(job).logits_bytes < _LARGE_LOGITS * limit:
            return None
        study = study.without_logits(job)
    if (peak := study.peak(job)) <= limit:
        return Remedy(chunked_loss, batch, {}, peak)
    ways = alternatives(study, job, limit)
    return Remedy(chunked_loss, batch, ways[0].changes, ways[0].peak_bytes) if ways else None


def obstacle(study: Study, job: Job) -> Obstacle:
    job = replace(job, budget=None)
    changes = leanest(study, job)
    job = changed(job, changes)
    at_peak = study.costs(job).at_peak
    sizes = sorted(asdict(at_peak).items(), key=lambda item: -item[1])
    large = [sizes[0], *(item for item in sizes[1:] if item[1] >= _LARGE_KIND * at_peak.total)]
    return Obstacle(changes, at_peak.total, [_cause(study, job, kind, size) for kind, size in large])


def _cause(study: Study, job: Job, kind: str, size: int) -> Cause:
    """Only what this job has not done yet, and can do, is advised."""
    precision = ["computing in bfloat16"] if study.computes_in_float32(job) else []
    if kind == "activations":
        trace = study.trace(job)
        name, most = trace.activations[0].module, trace.activations[0].bytes
        ways = ["a smaller batch"] if study.batch_size > 1 else []
        ways.append("shorter or smaller samples")
        if 2 * trace.logits_bytes >= study.costs(job).memory.activations:
            # A loss takes them to float32 whatever the model computes in.
            return Cause(kind, size, "the logits", trace.logits_bytes, ["a chunked loss", *ways])
        return Cause(kind, size, name, most, ways + precision)
    if kind == "in_flight":
        units = study.costs(job).units
        unit = max(units, key=lambda unit: unit.gathered_bytes)
        ways = ["smaller units"] if unit.parameters >= 2 * study.largest_module else []
        if job.prefetch != 0 and study.peak(changed(job, {"prefetch": 0})) < study.peak(job):
            ways.append("prefetch=0")
        return Cause(kind, size, unit.name, unit.gathered_bytes, ways + precision)
    if kind in ("optimizer", "optimizer_temporaries", "gradients") and not job.lora_rank:
        return Cause(kind, size, None, 0, ["training fewer parameters, as LoRA does"])
    return Cause(kind, size, None, 0, [])
