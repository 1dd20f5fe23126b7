"""What offload gains and costs for Llama 8B on eight modelled H100s. It needs g++, and no GPU.

The libraries really run, as in `race.py`. These are a model's figures, and not a GPU's. The host takes no
time, so they are the same in every run. Every block is recomputed, and the loss takes 2,048 tokens at a time.

    tokens  The longest sequence on each rank, in steps of 1,024 tokens, whose peak of live tensors is within
            nine tenths of the device.
    cost    A step of 32,768 tokens on each rank.
    sleep   Entering and leaving `offloaded`, beside the time that the bytes which it frees take over PCIe.

Pinned memory is counted as torch takes it, in powers of two, and needs none of this machine's.
"""

import argparse
import contextlib
import functools
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1]))

import torch
from common.ranks import Ranks
from common.report import Row, parser_for, progress, report
from one_rank import join_fake_world

import composable_fsdp
from cluster import device, timeline, training
from cluster.jobs import H100, LLAMA_8B, Job, Shape

GIB = 2**30
JOB = Job(LLAMA_8B, H100, 8, 32768, recompute_every=1, loss_chunk=2048)
TINY = JOB._replace(
    shape=Shape(8, 256, 256, 128, 512), cluster=H100._replace(gib=0.125), loss_chunk=1024, tokens=2048
)
STRIDE = 1024
SETTINGS: dict[str, tuple[str, dict[str, bool]]] = {
    "fsdp2": ("fsdp2", {}),
    "ours": ("ours", {}),
    "ours-inputs": ("ours", {"offload_inputs": True}),
    "ours-both": ("ours", {"offload_inputs": True, "offload_optimizer": True}),
}
COLUMNS = {
    "contender": ("contender", ""),
    "most_tokens": ("most tokens", ",d"),
    "most_gib": ("their GiB", ".1f"),
    "most_pinned_gib": ("their pinned GiB", ".1f"),
    "ms": ("modelled ms a step", ",.1f"),
    "gib": ("GiB", ".1f"),
    "pinned_gib": ("pinned GiB", ".1f"),
    "copied_gib": ("copied GiB", ".1f"),
    "syncs": ("host waits", "d"),
}
SLEEP_COLUMNS = {
    "phase": ("offloaded", ""),
    "gib": ("GiB moved", ".2f"),
    "ms": ("modelled ms", ",.1f"),
    "ratio": ("/ bytes over PCIe", ".3f"),
    "left_gib": ("GiB on the device", ".3f"),
    "pinned_gib": ("pinned GiB", ".2f"),
}


def settled(contender: str, job: Job) -> training.Trainer:
    device.install(job.cluster)
    join_fake_world(job.ranks)
    trainer = training.trainer_of(contender, job, {}, device.DEVICE)
    tokens = training.tokens_of(job._replace(tokens=job.loss_chunk), device.DEVICE)
    for _ in range(training.settling_steps(contender)):
        trainer.step(tokens)
    return trainer


def figures(job: Job, work: Callable[[], object]) -> dict[str, float]:
    device.take_rows(), device.take_peak(), device.take_pinned_peak()
    work()
    rows = device.take_rows()
    return {
        "ms": 1000 * timeline.play(rows, job.cluster, job.ranks, host=False),
        "gib": device.take_peak() / GIB,
        "pinned_gib": device.take_pinned_peak() / GIB,
        "copied_gib": sum(row.bytes for row in rows if row.kind in timeline.COPIES) / GIB,
        "syncs": sum(row.kind == "sync" for row in rows),
    }


def most_that_fit(peak: Callable[[int], float], limit: float, first: int) -> int:
    """It tries both the result and the next number. The peak is nearly linear, and guides the guesses."""
    fits, too_many, last, count = 0, sys.maxsize, (0, 0.0), first
    while too_many - fits > 1:
        found = peak(count)
        fits, too_many = (count, too_many) if found <= limit else (fits, count)
        slope = (found - last[1]) / (count - last[0])
        guess = count + int((limit - found) // slope) if slope > 0 else 2 * count
        last, count = (count, found), min(max(guess, fits + 1), too_many - 1)
    return fits


def train(contender: str, job: Job, parts: list[str]) -> Row:
    trainer, steps = settled(contender, job), dict[int, dict[str, float]]()

    def step(count: int) -> dict[str, float]:
        """The worse peak of two steps, since the first at a new length has another order of messages."""
        if count not in steps:
            tokens = training.tokens_of(job._replace(tokens=count), device.DEVICE)
            first, second = (figures(job, lambda: trainer.step(tokens)) for _ in range(2))
            steps[count] = second | {"gib": max(first["gib"], second["gib"])}
        return steps[count]

    row: Row = dict(step(job.tokens)) if "cost" in parts else {}
    if "tokens" in parts:
        most = STRIDE * most_that_fit(
            lambda n: step(STRIDE * n)["gib"], job.cluster.gib, job.tokens // STRIDE
        )
        row |= {"most_tokens": most, **{f"most_{key}": step(most)[key] for key in ("gib", "pinned_gib")}}
    return row


def sleep(job: Job) -> list[Row]:
    """Two stays on the host, with steps between them. The first comes as a surprise to the schedule."""
    (model, optimizer, step), rows = settled("ours", job), list[Row]()
    for time in ("first", "later"):
        for _ in range(3):
            step(training.tokens_of(job._replace(tokens=job.loss_chunk), device.DEVICE))
        stack, block = contextlib.ExitStack(), composable_fsdp.offloaded(model, optimizer)
        phases = {
            f"sleeping, {time}": functools.partial(stack.enter_context, block),
            f"waking, {time}": stack.close,
        }
        for phase, work in phases.items():
            before = torch.get_device_module(device.DEVICE).memory_allocated()
            found = figures(job, work)
            after = torch.get_device_module(device.DEVICE).memory_allocated()
            size = abs(after - before)
            ratio = found["ms"] / 1000 / (size / job.cluster.pcie)
            rows.append(found | {"phase": phase, "gib": size / GIB, "ratio": ratio, "left_gib": after / GIB})
    return rows


def in_a_new_process(function: Callable[..., Any], *args: Any) -> Any:
    with Ranks(1, backend="none") as ranks:
        return ranks.call(function, *args)[0]


def parse() -> argparse.Namespace:
    parser, parts = parser_for(__doc__), ["tokens", "cost", "sleep"]
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts, help="default: all")
    parser.add_argument(
        "--contenders", nargs="+", choices=SETTINGS, default=list(SETTINGS), help="default: all"
    )
    args = parser.parse_args()
    if not shutil.which("g++"):
        parser.error("the modelled device needs g++")
    return args


def main() -> None:
    args = parse()
    device.build()
    job, rows = TINY if args.tiny else JOB, []
    if set(args.parts) & {"tokens", "cost"}:
        for name in args.contenders:
            contender, changes = SETTINGS[name]
            rows.append(
                {"contender": name} | in_a_new_process(train, contender, job._replace(**changes), args.parts)
            )
            progress(str(rows[-1]))
    more = {"sleep": (in_a_new_process(sleep, job), SLEEP_COLUMNS)} if "sleep" in args.parts else {}
    report(args, rows, COLUMNS, more=more)


if __name__ == "__main__":
    main()
