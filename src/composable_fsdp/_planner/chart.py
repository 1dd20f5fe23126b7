"""Draws a plan's peak against the world size."""

import importlib.util
import io
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from .._errors import ShardingError
from .._options import ShardingStrategy
from .._text import format_size
from .job import Job
from .study import Study

_POINTS = 7
_FORMATS = (".png", ".svg", ".pdf", ".jpg", ".jpeg")


def check_target(path: str | os.PathLike[str]) -> Path:
    """`path`, if a chart can be written there."""
    if importlib.util.find_spec("matplotlib") is None:
        raise ShardingError("A plot needs matplotlib: pip install 'composable-fsdp[plot]'.")
    target = Path(os.path.expanduser(path))
    if target.suffix.lower() not in _FORMATS:
        raise ShardingError(f"{target} must end in an image format: {', '.join(_FORMATS)}.")
    if not target.parent.is_dir():
        raise ShardingError(f"{target} can't be written: there is no folder {target.parent}.")
    return target


def curves(study: Study, job: Job) -> dict[ShardingStrategy, dict[int, int]]:
    """Each strategy's peak, at powers of two up to beyond the job's world size, and at that.

    A budget would only fill what is left, so the curves are without it.
    """
    job = replace(job, budget=None)
    step = (job.shard_group_size or 1) * job.tensor_parallel
    groups = job.world_size // step
    top = max(groups.bit_length() + 1, 4)
    exponents = {round(top * point / (_POINTS - 1)) for point in range(_POINTS)}
    sizes = sorted({job.world_size, *(step << exponent for exponent in exponents)})
    return {
        strategy: {size: study.peak(replace(job, strategy=strategy, world_size=size)) for size in sizes}
        for strategy in ShardingStrategy
    }


def draw(study: Study, job: Job, path: str | os.PathLike[str], limit: int | None) -> None:
    target = check_target(path)
    from matplotlib.figure import Figure
    from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

    figure = Figure(figsize=(7, 4.5), layout="constrained")
    axes: Any = figure.subplots()
    peaks = curves(study, job)
    for (strategy, curve), marker in zip(peaks.items(), "os^", strict=True):
        axes.loglog(list(curve), list(curve.values()), marker=marker, label=strategy.name)
    ring = {"markersize": 14, "fillstyle": "none", "label": "this plan"}
    axes.plot(job.world_size, study.peak(job), "ko", **ring)
    if limit:
        axes.axhline(limit, color="gray", linestyle="--", label=format_size(limit))
    sizes = list(peaks[job.strategy])
    axes.set_xticks(sizes, map(str, sizes))
    axes.set_xticks([], minor=True)
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.yaxis.set_major_formatter(FuncFormatter(lambda size, _: format_size(size)))
    axes.yaxis.set_minor_formatter(NullFormatter())
    axes.set_xlabel("World size")
    axes.set_ylabel("Peak memory per rank" + ("" if study.has_inputs else ", without activations"))
    axes.set_title(study.name, parse_math=False)
    axes.grid(alpha=0.3)
    figure.legend(loc="outside lower center", ncols=5, frameon=False, fontsize="small")
    image = io.BytesIO()  # a failure to draw must not spoil an existing file
    figure.savefig(image, format=target.suffix[1:].lower(), dpi=150)
    target.write_bytes(image.getvalue())
