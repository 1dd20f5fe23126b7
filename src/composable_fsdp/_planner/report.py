"""A plan as data, and that data as a table."""

import enum
import itertools
import textwrap
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from .._text import format_size
from .advice import (
    TIGHT,
    Alternative,
    alternatives,
    largest_batch,
    recommended_cache,
    with_recommended_budget,
)
from .job import Job
from .obstacles import Obstacle, Remedy, obstacle, remedies
from .study import Study
from .wire import Sent

_MOST_MODULES, _WIDTH = 5, 100
_ROWS = {
    "parameters": "parameters",
    "gradients": "gradients",
    "optimizer": "optimizer state",
    "optimizer_temporaries": "optimizer temporaries",
    "module_buffers": "module buffers",
    "in_flight": "buffers in flight",
    "activations": "activations",
}


def as_dict(study: Study, job: Job, limit: int | None) -> dict[str, Any]:
    costs, precision = study.costs(job), job.precision
    unknown = {} if study.has_inputs else {"activations": None}
    trace = study.trace(job)
    dtypes = {"param_dtype": precision.param_dtype, "reduce_dtype": precision.reduce_dtype}
    data: dict[str, Any] = {
        "model": study.name,
        "parameters": study.numel,
        "world_size": job.world_size,
        "tensor_parallel": job.tensor_parallel,
        "shard_group_size": job.shards,
        "ranks_per_host": job.ranks_per_host or job.world_size,
        "micro_batches": job.micro_batches,
        "device": job.hardware.name,
        "strategy": job.strategy.name,
        **{key: dtype and str(dtype).removeprefix("torch.") for key, dtype in dtypes.items()},
        "optimizer": job.optimizer if isinstance(job.optimizer, str) else "custom",
        "recompute": job.recompute,
        "offload_inputs": job.offload_inputs,
        "cpu_offload": job.offload,
        "offload_optimizer": job.offload_optimizer,
        "weight_cache": job.cache,
        "budget": job.budget,
        "spending": costs.spending and asdict(costs.spending),
        "lora_rank": job.lora_rank,
        "quantize": job.quantize,
        "units": list(map(asdict, costs.units)),
        "memory": asdict(costs.memory) | unknown,
        "at_peak": asdict(costs.at_peak) | unknown,
        "peak_bytes": costs.at_peak.total,
        "peak_phase": costs.peak_phase,
        "activations": [asdict(each) | {"shape": list(each.shape)} for each in trace.activations],
        "logits_bytes": trace.logits_bytes,
        "host": asdict(costs.host),
        "traffic": _sent(costs.traffic),
        "notes": study.notes(job),
    }
    if limit is not None:
        data["memory_limit"], data["fits"] = limit, costs.at_peak.total <= limit
        data["recommended_cache"] = recommended_cache(study, job, limit)
        data["recommended_budget"] = _recommended_budget(study, job, limit)
        data["largest_batch"] = largest_batch(study, job, limit)
        data |= _advice(study, job, limit)
    return data


def _sent(traffic: Sent) -> dict[str, int]:
    return asdict(traffic) | {"within_hosts": traffic.within_hosts, "total": traffic.total}


def _recommended_budget(study: Study, job: Job, limit: int) -> dict[str, Any] | None:
    if not (budgeted := with_recommended_budget(study, job, limit)):
        return None
    costs = study.costs(budgeted)
    spending = costs.spending and asdict(costs.spending)
    return {"spending": spending, "peak_bytes": costs.at_peak.total, "traffic": _sent(costs.traffic)}


def _advice(study: Study, job: Job, limit: int) -> dict[str, Any]:
    if study.peak(job) <= limit:
        return {"alternatives": [], "remedies": [], "obstacle": None}
    found = alternatives(study, job, limit)
    return {
        "alternatives": list(map(_plain, found)),
        "remedies": list(map(_plain, remedies(study, job, limit, found))),
        "obstacle": None if found else _plain(obstacle(study, job)),
    }


def _plain(advice: Alternative | Remedy | Obstacle) -> dict[str, Any]:
    changes = {k: v.name if isinstance(v, enum.Enum) else v for k, v in advice.changes.items()}
    return asdict(advice) | {"changes": changes}


def as_table(data: dict[str, Any]) -> str:
    sections = [
        _heading(data),
        _units(data["units"]),
        _memory(data),
        _activations(data),
        _traffic(data["traffic"]),
        _spending(data["spending"]),
        data["notes"],
    ]
    if "fits" in data:
        sections.append(_verdict(data))
    return "\n\n".join("\n".join(lines) for lines in sections if lines)


def _heading(data: dict[str, Any]) -> list[str]:
    size, shards = data["world_size"], data["shard_group_size"]
    options = [
        data["strategy"] + (f" in groups of {shards}" if 1 < shards < size else ""),
        data["tensor_parallel"] > 1 and f"tensor parallelism of {data['tensor_parallel']}",
        data["param_dtype"] and f"computing in {data['param_dtype']}",
        data["reduce_dtype"] and f"reducing in {data['reduce_dtype']}",
        data["quantize"] and f"weights in {data['quantize']}",
        data["lora_rank"] and f"LoRA of rank {data['lora_rank']}",
        f"{data['optimizer']} optimizer",
        data["recompute"] and "recomputation",
        data["offload_inputs"] and "offloaded inputs",
        data["cpu_offload"] and "CPU offload",
        data["offload_optimizer"] and "offloaded optimizer state",
        data["weight_cache"] and f"a weight cache of {format_size(data['weight_cache'])}",
        data["budget"] and f"a budget of {format_size(data['budget'])}",
        data["micro_batches"] > 1 and f"{data['micro_batches']} micro-batches",
    ]
    ranks = f"{size} {data['device']} rank{'s' * (size > 1)}"
    if data["ranks_per_host"] < size:
        ranks += f", {data['ranks_per_host']} to a host"
    return [
        f"{data['model']}, {data['parameters']:,} parameters, on {ranks}",
        ", ".join(filter(None, options)),
    ]


def _units(units: list[dict[str, Any]]) -> list[str]:
    """Neighbours that are alike share a row."""
    rows = [["Unit", "count", "parameters", "padding", "shard", "gathered"]]
    for _, run in itertools.groupby(units, lambda unit: {**unit, "name": unit["name"].rpartition(".")[0]}):
        first, *rest = run
        name = first["name"] + (f" to {rest[-1]['name'].rpartition('.')[2]}" if rest else "")
        counts = [f"{number:,}" for number in (1 + len(rest), first["parameters"], first["padding"])]
        rows.append([name, *counts, format_size(first["shard_bytes"]), format_size(first["gathered_bytes"])])
    return _columns(rows)


def _memory(data: dict[str, Any]) -> list[str]:
    columns = {"at most": data["memory"], "at the peak": data["at_peak"]}
    if any(data["host"].values()):
        columns["on the host"] = data["host"]
    rows = [["Memory per rank", *columns]]
    for key, label in _ROWS.items():
        sizes = [column[key] for column in columns.values()]
        rows.append([label, *("unknown" if size is None else format_size(size) for size in sizes)])
    totals = [format_size(sum(filter(None, column.values()))) for column in list(columns.values())[1:]]
    return _columns([*rows, [f"peak, in {data['peak_phase']}", "", *totals]])


def _activations(data: dict[str, Any]) -> list[str]:
    if not (found := data["activations"]):
        return []
    rows = [["Largest activations", "size", "largest tensor"]]
    for each in found[:_MOST_MODULES]:
        # A number alone, as in a Sequential, says too little.
        name = f"{each['module']} ({each['kind']})" if each["module"].endswith("*") else each["module"]
        rows.append([name, format_size(each["bytes"]), f"{each['dtype']} {each['shape']}"])
    if rest := found[_MOST_MODULES:]:
        rows.append(["all others", format_size(sum(each["bytes"] for each in rest)), ""])
    logits = (
        f"Of these, {format_size(data['logits_bytes'])} are the logits, their copies and their gradients."
    )
    return [*_columns(rows), logits] if data["logits_bytes"] else _columns(rows)


def _traffic(traffic: dict[str, int]) -> list[str]:
    labels = {
        "gather": "gathering weights",
        "reduce": "reducing gradients",
        "all_reduce": "averaging replicas",
    }
    rows = [[label, format_size(traffic[key])] for key, label in labels.items() if traffic[key]]
    total = [f"total, in {traffic['collectives']:,} collectives", format_size(traffic["total"])]
    rows.append(total)
    if traffic["across_hosts"]:
        rows.append(["of that, within hosts", format_size(traffic["within_hosts"])])
        rows.append(["of that, across hosts", format_size(traffic["across_hosts"])])
    return _columns([["Sent per rank and step", ""], *rows])


def _spending(spending: dict[str, Any] | None) -> list[str]:
    return textwrap.wrap(spending["announcement"], _WIDTH) if spending else []


def _budget_advice(data: dict[str, Any]) -> list[str]:
    if not (advice := data["recommended_budget"]):
        return []
    instead = " in place of the weight_cache" if data["weight_cache"] else ""
    lines = [f'memory="auto"{instead} would put the rest to use. --budget auto plans that:']
    lines += _spending(advice["spending"])
    now, then = data["traffic"], advice["traffic"]
    if then["total"] != now["total"]:
        across = f", {format_size(then['across_hosts'])} of it across hosts" if now["across_hosts"] else ""
        lines.append(f"Each rank would send {format_size(then['total'])}{across}.")
    return ["", *lines]


def _verdict(data: dict[str, Any]) -> list[str]:
    limit, peak = data["memory_limit"], data["peak_bytes"]
    batch = (
        [f"The largest batch that fits is {size:,} for each rank."] if (size := data["largest_batch"]) else []
    )
    if data["fits"]:
        before = " before activations" if data["memory"]["activations"] is None else ""
        lines = [f"It fits in {format_size(limit)}, with {format_size(limit - peak)} to spare{before}."]
        if peak > TIGHT * limit:
            lines.append("That is tight: the driver, the collectives and fragmentation also take memory.")
        return lines + batch + _budget_advice(data)
    verdict = f"It does not fit in {format_size(limit)}: it needs {format_size(peak - limit)} more."
    lines = [verdict, *batch]
    if data["obstacle"]:
        lines += _obstacle(data["obstacle"])
    rows = [[_changes(found["changes"]), format_size(found["peak_bytes"])] for found in data["alternatives"]]
    for found in data["remedies"]:
        ways = [
            found["chunked_loss"] and "a chunked loss",
            found["batch"] and f"a batch of {found['batch']}",
            _changes(found["changes"]),
        ]
        rows.append([", ".join(filter(None, ways)), format_size(found["peak_bytes"])])
    if rows:
        lines += ["", *_columns([["It would fit with", "peak"], *rows])]
    if any(found["chunked_loss"] for found in data["remedies"]):
        lines.append(
            "A chunked loss runs the head and the loss on a few tokens at a time. Add one chunk's logits."
        )
    return lines


def _obstacle(obstacle: dict[str, Any]) -> list[str]:
    peak, changes = format_size(obstacle["peak_bytes"]), _changes(obstacle["changes"], " and ")
    lines = [
        "No strategy, recomputation, offload or world size is enough.",
        f"With {changes} the peak is still {peak}:" if changes else f"Of the peak of {peak}:",
    ]
    for cause in obstacle["causes"]:
        line = f"  {format_size(cause['bytes'])} are {_ROWS[cause['kind']]}."
        if cause["largest"]:
            size = format_size(cause["largest_bytes"])
            if cause["kind"] == "in_flight":
                line += f" The largest unit is {cause['largest']}, with {size}."
            else:
                line += f" The largest share, up to {size}, is that of {cause['largest']}."
        lines.append(line)
        if cause["shrinks_with"]:
            lines.append(f"    They shrink with: {'; '.join(cause['shrinks_with'])}.")
    return lines


def _changes(changes: dict[str, Any], before_last: str = ", ") -> str:
    words = list(itertools.starmap(_change, changes.items()))
    return before_last.join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def _change(key: str, value: Any) -> str:
    return {
        "strategy": f"{value}",
        "shard_group_size": "sharding over all ranks",
        "recompute": "recomputation",
        "offload_inputs": "offloaded inputs",
        "weight_cache": "no weight cache",
        "memory": "no budget",
        "offload_optimizer": "offloaded optimizer state",
        "cpu_offload": "CPU offload",
        "world_size": f"{value} ranks",
    }[key]


def _columns(rows: Sequence[Sequence[str]]) -> list[str]:
    """The first row is the head. The first column is aligned left, and the others right."""
    rows = [rows[0], *([f"  {first}", *rest] for first, *rest in rows[1:])]
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return ["   ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths)]).rstrip() for row in rows]
