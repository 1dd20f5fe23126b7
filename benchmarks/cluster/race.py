"""Races one rank of a full-size training job on a modelled cluster. It needs g++, and no GPU.

The libraries really run, on torch's fake process group and on a device that only records (`device.cpp`).
`timeline.py` turns the record into time. These are a model's figures, and not a GPU's.

    ours         policy="auto", and no other tuning.
    ours-budget  The same, with `memory=` set to what the device has.
    adapter      The program of `fsdp2`, on our engine.
    fsdp2        With the units that torchtitan gives it.
    fsdp2-tuned  The fastest of several settings of its options and of recomputation that fits the device.
    limit        The rank's own compute and its share of the optimizer, with the job's recomputation and no
                 sharding.

All store float32, compute in bfloat16, clip, and use fused AdamW. `ms` includes this machine's host time, the
least of several steps. `device_ms` has a host that takes no time, and is the same in every run. `host_ms` is
the host's CPU time, and `queued_ms` adds the modelled launches. `gib` is the peak of live tensors in any
step. `calls` counts Python calls for each block and micro-batch, and `files` the library's files that a step
runs through.

`--device cuda` also runs each as one real rank on the fake process group, and prints its kernels, host time
and peak beside the model's. THIS HAS NOT BEEN RUN ON A GPU. The GPU needs the job's memory. The fake group's
own copies count as kernels, and where the device is the slower, the host's time includes waiting for it.
`--device cpu --tiny` checks that path: its kernels are the outermost operators, views included, and its peak
is how much the process has grown.
"""

import argparse
import ast
import shutil
import sys
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1]))

from common.ranks import RankError
from common.report import Row, parser_for, positive, progress, report
from one_rank import find_device

from cluster import device, modelled, real
from cluster.jobs import JOBS, PUBLISHED, Job
from cluster.training import CONTENDERS

DEFAULT = list(CONTENDERS)
NAMES = {"job": ("job", ""), "contender": ("contender", "")}
COLUMNS = NAMES | {
    "tokens_per_s": ("modelled tokens/s", ",.0f"),
    **{key: (key, ".1f") for key in ("ms", "device_ms", "host_ms")},
    **{key: (key, ".2f") for key in ("gib", "sent_gib")},
    **{key: (key, ".0f") for key in ("collectives", "kernels", "syncs", "calls", "files")},
}


def keyword(text: str) -> tuple[str, Any]:
    name, _, value = text.partition("=")
    try:
        return name.strip(), ast.literal_eval(value.strip())
    except (ValueError, SyntaxError):
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=VALUE, with a Python literal") from None


def parse() -> argparse.Namespace:
    parser = parser_for(__doc__)
    add = parser.add_argument
    add("job", choices=[*JOBS, "all", *PUBLISHED], help="all: those that are listed before it")
    add("contenders", nargs="*", default=DEFAULT, help=f"default: {' '.join(DEFAULT)}")
    add("--set", type=keyword, action="append", default=[], metavar="NAME=VALUE", help="for our fully_shard")
    add("--steps", type=positive, default=5, help="how many are timed (default: %(default)s)")
    add("--device", choices=["cuda", "cpu"], help="also run a real rank there; it has not run on a GPU")
    args = parser.parse_args()
    if unknown := [name for name in args.contenders if name not in CONTENDERS]:
        parser.error(f"there is no contender {unknown[0]!r}; choose from {', '.join(CONTENDERS)}")
    if args.device == "cpu" and not args.tiny:
        parser.error("--device cpu needs --tiny")
    if args.device == "cuda" and find_device() != "cuda":
        parser.error("--device cuda: torch sees no GPU")
    if not shutil.which("g++"):
        parser.error("the modelled device needs g++")
    return args


def race(name: str, job: Job, contender: str, args: argparse.Namespace) -> Row:
    """Shows the result at once, so that a later failure or an interruption loses nothing."""
    row: Row = {"job": name, "contender": contender}
    try:
        row |= modelled.measure(contender, job, dict(args.set), args.steps)
        if args.device:
            row |= real.measure(contender, job, dict(args.set), args.steps, args.device)
        found = "  ".join(f"{key} {value:.5g}" for key, value in row.items() if key not in NAMES)
    except RankError as error:
        found = row["error"] = str(error).strip()
    progress(f"{name}, {contender}: {found}")
    return row


def by_job(rows: list[Row]) -> tuple[list[Row], dict[str, tuple[str, str]]]:
    """The exact figures, with a row for each job and a column for each contender."""
    lines: dict[str, Row] = {}
    columns = {"job": ("modelled job: device ms, GiB", "")}
    for row in rows:
        name, line = row["contender"], lines.setdefault(row["job"], {"job": row["job"]})
        columns[name] = name, "s"
        line[name] = "{device_ms:,.1f}, {gib:.1f}".format_map(row) if "gib" in row else "failed"
    return list(lines.values()), columns


def beside_real(rows: list[Row], where: str) -> tuple[list[Row], dict[str, tuple[str, str]]]:
    columns = dict(NAMES)
    figures = ("kernels", "kernels", ".0f"), ("queued_ms", "host ms", ".1f"), ("gib", "peak GiB", ".2f")
    for key, heading, spec in figures:
        columns[key], columns[f"real_{key}"] = (f"modelled {heading}", spec), (f"on {where}", spec)
    return [{key: row[key] for key in columns if key in row} for row in rows], columns


def main() -> None:
    args = parse()
    device.build()
    jobs = JOBS if args.job == "all" else {args.job: (JOBS | PUBLISHED)[args.job]}
    rows = [
        race(name, job.tiny() if args.tiny else job, contender, args)
        for name, job in jobs.items()
        for contender in args.contenders
    ]
    more = {"by_job": by_job(rows)} if len(jobs) > 1 else {}
    if args.device:
        more["real"] = beside_real(rows, args.device)
    report(args, rows, COLUMNS, args.device or "cpu", more)
    if failed := [f"{row['job']}, {row['contender']}" for row in rows if "error" in row]:
        sys.exit(f"These failed: {'; '.join(failed)}.")


if __name__ == "__main__":
    main()
