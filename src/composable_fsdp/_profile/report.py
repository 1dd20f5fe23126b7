"""The report as data and as text."""

import copy
import os
from collections.abc import Sequence
from typing import Any

from .._errors import ShardingError
from .._text import format_size
from .chart import LABELS, draw
from .summary import WAITS, Timeline

_UNFINISHED = "There is no report: the block of profile is still running, or it raised an error."
_NAMED = 0.02
"""A late rank is named if it cost this share of the time."""
_MEMORY = {
    "parameters": "parameters",
    "gradients": "gradients",
    "optimizer": "optimizer state",
    "kept": "kept by the cache or budget",
    "in_flight": "buffers in flight",
    "activations": "activations and the rest",
    "unsampled": "brief, or before the block",
}


class Profile:
    """What `profile` has measured, once its block has ended. No method needs the other ranks."""

    def __init__(self) -> None:
        self._data: dict[str, Any] | None = None
        self._timeline: Timeline = {}

    def fill(self, data: dict[str, Any], timeline: Timeline) -> None:
        self._data, self._timeline = data, timeline

    def to_dict(self) -> dict[str, Any]:
        """The report as JSON values. Times are in seconds, and like the bytes sent they are for one step."""
        if self._data is None:
            raise ShardingError(_UNFINISHED)
        return copy.deepcopy(self._data)

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Draw the slowest step's timeline, with a row for each of up to eight ranks. Needs matplotlib."""
        data = self.to_dict()
        if data["seconds"] is None:
            raise ShardingError(f"There is no timeline: the events of {data['device']} can't time.")
        what = "slowest step" if data["steps"] else "slowest forward pass" if data["forwards"] else "block"
        draw(self._timeline, f"{data['model']}: the {what}", path)

    def __repr__(self) -> str:
        if (data := self._data) is None:
            return _UNFINISHED
        advice = [f"What would help most: {data['advice']}"]
        sections = [_heading(data), _time(data), _sent(data), _memory(data), advice]
        return "\n\n".join("\n".join(lines) for lines in sections if lines)


def _count(number: int, noun: str, ending: str = "s") -> str:
    return f"{number:,} {noun}{ending * (number != 1)}"


def _heading(data: dict[str, Any]) -> list[str]:
    ranks, forwards = _count(data["world_size"], f"{data['device']} rank"), data["forwards"]
    steps = _count(data["steps"], "step") if data["steps"] else "no optimizer step"
    lines = [f"{data['model']} on {ranks}: {steps}, {_count(forwards, 'forward pass', 'es')}"]
    if data["has_first_steps"]:
        lines.append("These include the model's first steps, which are slower than those that follow.")
    return lines


def _period(data: dict[str, Any]) -> str:
    return "per step" if data["steps"] else "in the block"


def _time(data: dict[str, Any]) -> list[str]:
    if (seconds := data["seconds"]) is None:
        return []
    total = seconds["total"]

    def row(label: str, part: float) -> list[str]:
        return [label, _format_time(part), f"{part / total if total else 0:.0%}"]

    rows = [row(LABELS[kind], seconds[kind]) for kind in WAITS]
    rows += [row("computation and the rest", seconds["rest"]), ["total", _format_time(total)]]
    where = f", on rank {data['rank']}, which waited longest" if data["world_size"] > 1 else ""
    lines = _table(f"Time {_period(data)}{where}", rows)
    late = [each for each in data["late_ranks"][:4] if each["seconds"] >= _NAMED * total]
    if late:
        rows = [row(f"rank {each['rank']}", each["seconds"]) for each in late]
        lines += ["", *_table(f"Waited for each late rank {_period(data)}", rows)]
    return lines


def _sent(data: dict[str, Any]) -> list[str]:
    labels = {"gathers": "gathering weights", "reductions": "reducing gradients", "other": "other"}
    sent = data["sent_bytes"]
    rows = [[label, format_size(sent[kind])] for kind, label in labels.items() if sent[kind]]
    return _table(f"Sent by a rank {_period(data)}", [*rows, ["total", format_size(sent["total"])]])


def _memory(data: dict[str, Any]) -> list[str]:
    sizes = data["at_peak"]
    rows = [[label, format_size(sizes[kind])] for kind, label in _MEMORY.items() if sizes[kind]]
    total = "total, without activations" if sizes["activations"] is None else "total"
    where = f", on rank {data['peak_rank']}, which held most" if data["world_size"] > 1 else ""
    return _table(f"Memory at the peak{where}", [*rows, [total, format_size(data["peak_bytes"])]])


def _table(title: str, rows: Sequence[Sequence[str]]) -> list[str]:
    return [title, *(f"  {label:<28}{size:>9}{''.join(share):>6}".rstrip() for label, size, *share in rows)]


def _format_time(seconds: float) -> str:
    return f"{seconds:,.2f} s" if seconds >= 1 else f"{1000 * seconds:.1f} ms"
