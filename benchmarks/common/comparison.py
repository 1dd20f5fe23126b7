"""Step time, peak memory and loss of several contenders, which take turns in one run."""

import argparse
import importlib
import math
import statistics
import sys
from collections.abc import Sequence

import torch

from .contenders import CONTENDERS, OURS, Job, Trainer
from .ranks import MIB, RankError, Ranks
from .report import Row, add_names, parser_for, positive, progress, report
from .workloads import Workload

WARM_UP = 2
COLUMNS = {
    "workload": ("workload", ""),
    "contender": ("contender", ""),
    "ms": ("ms a step", ".1f"),
    "spread": ("range", ">"),
    "mib": ("MiB a rank", ".0f"),
    "loss": ("loss", ".5f"),
    "speed_vs_fsdp2": ("speed / FSDP2", ".2f"),
    "time_vs_ddp": ("time / DDP", ".2f"),
    "memory_vs_ddp": ("memory / DDP", ".2f"),
}


def timed(ranks: Ranks, steps: int) -> Row:
    """The median step of the slowest rank, and the last loss of the first."""
    results = ranks.call("train", steps)
    return {"ms": max(statistics.median(times) for times, _ in results), "loss": results[0][1]}


def trial(contender: str, job: Job, world: int) -> Row:
    with Ranks(world, "nccl" if job.device == "cuda" else "gloo") as ranks:
        ranks.call(job.workload.trainer or Trainer, contender, job)
        ranks.call("train", WARM_UP)
        row = timed(ranks, job.workload.steps)
        if job.device == "cuda":
            return row | {"mib": max(ranks.call("gpu_peak")) / MIB}
        # Memory is sampled, so short steps are repeated until the samples are unlikely to miss the peak.
        ranks.call("train", min(math.ceil(500 / row["ms"]), 4), watch=True)
        return row | {"mib": ranks.peak_mib}


def compare(name: str, job: Job, contenders: Sequence[str], world: int, rounds: int) -> list[Row]:
    job.workload.preload()
    trials: dict[str, list[Row]] = {contender: [] for contender in contenders}
    errors: dict[str, str] = {}
    for number in range(rounds):
        # The order turns, so that no contender always follows the same other.
        for contender in [c for c in trials if c not in errors][:: -1 if number % 2 else 1]:
            progress(f"{name}, round {number + 1} of {rounds}: {contender}")
            try:
                trials[contender].append(found := trial(contender, job, world))
                progress("  {ms:.1f} ms a step, {mib:.0f} MiB a rank, loss {loss:.5f}".format_map(found))
            except RankError as error:
                progress(str(error))
                errors[contender] = str(error).strip().splitlines()[-1]
    rows = {contender: {"workload": name, "contender": contender} for contender in trials}
    for contender, row in rows.items():
        if contender in errors:
            row["error"] = errors[contender]
            continue
        row |= {key: statistics.median(t[key] for t in trials[contender]) for key in ("ms", "mib", "loss")}
        times = row["rounds_ms"] = [t["ms"] for t in trials[contender]]
        row["spread"] = f"{min(times):.0f}-{max(times):.0f}"
    fsdp2, ddp = rows.get("fsdp2", {}), rows.get("ddp", {})
    for row in rows.values():
        if "ms" in row and "ms" in fsdp2:
            row["speed_vs_fsdp2"] = fsdp2["ms"] / row["ms"]
        if "ms" in row and "ms" in ddp:
            row |= {"time_vs_ddp": row["ms"] / ddp["ms"], "memory_vs_ddp": row["mib"] / ddp["mib"]}
    return list(rows.values())


def wrong_losses(rows: list[Row], tolerance: float) -> list[str]:
    """Where ours did not reach the loss of the first peer: speed counts only for the same training."""
    done = [row for row in rows if "loss" in row]
    peer = next((row for row in done if row["contender"] not in OURS), None)
    return [
        f"{row['workload']}: {row['contender']} ends at loss {row['loss']:.5f}, "
        f"{peer['contender']} at {peer['loss']:.5f}"
        for row in done
        if peer
        and row["contender"] in OURS
        and not math.isclose(row["loss"], peer["loss"], rel_tol=tolerance)
    ]


def main(
    description: str | None,
    workloads: dict[str, Workload],
    contenders: Sequence[str],
    *,
    rounds: int,
    world: int = 2,
    device: str = "cpu",
) -> None:
    """Exits with an error if one of ours failed or reached another loss. A peer's failure is only told."""
    parser = parser_for(description)
    add_names(parser, "--workloads", workloads, workloads)
    add_names(parser, "--contenders", CONTENDERS, contenders)
    parser.add_argument("--rounds", type=positive, default=rounds, help="default: %(default)s")
    parser.add_argument("--world-size", type=positive, default=world, help="default: %(default)s")
    args = parser.parse_args()
    _check(parser, args, device)
    rows, faults = [], []
    for name in args.workloads:
        workload = workloads[name].tiny() if args.tiny else workloads[name]
        new = compare(name, Job(workload, device), args.contenders, args.world_size, args.rounds)
        # The libraries round differently in bfloat16, and GPU kernels are not deterministic.
        faults += wrong_losses(new, 2e-2 if workload.bfloat16 or device == "cuda" else 1e-3)
        rows += new
    report(args, rows, COLUMNS, device)
    for row in rows:
        if "error" in row:
            failure = f"{row['workload']}: {row['contender']} failed: {row['error']}"
            (faults.append if row["contender"] in OURS else print)(failure)
    sys.exit("\n".join(faults) or None)


def _check(parser: argparse.ArgumentParser, args: argparse.Namespace, device: str) -> None:
    if device == "cuda" and not torch.cuda.device_count():
        parser.error("torch sees no GPU. compare.py runs on the CPU.")
    if device == "cuda" and args.world_size > torch.cuda.device_count():
        print(f"{args.world_size} ranks share the GPUs and talk over sockets, so the times say little.")
    if "deepspeed" in args.contenders:
        try:
            importlib.import_module("deepspeed")
        except ImportError as error:
            parser.error(f"{error}. Run `pip install deepspeed`, or leave that contender out.")
