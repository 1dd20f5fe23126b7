"""Draws one step's timeline."""

import io
import os
from typing import Any

from .._planner.chart import check_target
from .summary import Timeline

LABELS = {
    "forward": "forward",
    "rest": "backward, optimizer and the rest",
    "gathers": "waiting for gathers",
    "reductions": "waiting for reductions",
    "late_ranks": "waiting for late ranks",
    "sync_points": "sync points and norms",
}
_COLOURS = dict(zip(LABELS, ["#9e9e9e", "#dcdcdc", "#0072b2", "#009e73", "#d55e00", "#f0e442"], strict=True))
_WIDE_ENOUGH = 0.08
"""A wait for a late rank gets that rank's name if it is this share of the chart."""


def draw(timeline: Timeline, title: str, path: str | os.PathLike[str]) -> None:
    target = check_target(path)
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    figure = Figure(figsize=(10, 1.8 + 0.45 * len(timeline)), layout="constrained")
    axes: Any = figure.subplots()
    length = max((each.end for stretches in timeline.values() for each in stretches), default=0.0)
    for row, stretches in enumerate(timeline.values()):
        bars = [(1000 * each.start, 1000 * (each.end - each.start)) for each in stretches]
        axes.broken_barh(bars, (row - 0.4, 0.8), facecolors=[_COLOURS[each.kind] for each in stretches])
        for start, end, _, late_rank in stretches:
            if late_rank is not None and end - start >= _WIDE_ENOUGH * length:
                middle = 1000 * (start + end) / 2
                axes.text(middle, row, f"for rank {late_rank}", ha="center", va="center", color="white")
    axes.set_yticks(range(len(timeline)), [f"rank {rank}" for rank in timeline])
    axes.set_ylim(len(timeline) - 0.5, -0.5)
    axes.set_xlim(0, 1000 * length or None)
    axes.set_xlabel("Milliseconds")
    axes.set_title(title, parse_math=False)
    patches = [Patch(color=_COLOURS[kind], label=label) for kind, label in LABELS.items()]
    figure.legend(handles=patches, loc="outside lower center", ncols=3, frameon=False, fontsize="small")
    image = io.BytesIO()  # a failure to draw must not spoil an existing file
    figure.savefig(image, format=target.suffix[1:].lower(), dpi=150)
    target.write_bytes(image.getvalue())
