"""One contender's figures for one job, from its steps on the device that only records."""

import sys
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from common.ranks import Ranks
from one_rank import join_fake_world
from torch import Tensor

from . import device, timeline, training
from .jobs import Job

GIB = 2**30


def measure(contender: str, job: Job, options: dict[str, Any], steps: int) -> dict[str, float]:
    with Ranks(1, backend="none") as ranks:
        return ranks.call(_run, contender, job, options, steps)[0]


def _run(contender: str, job: Job, options: dict[str, Any], steps: int) -> dict[str, float]:
    device.install(job.cluster)
    join_fake_world(job.ranks)
    step = training.prepare(contender, job, options, device.DEVICE)
    device.take_peak()
    for _ in range(training.settling_steps(contender)):
        _record(step)
    rows = min((_record(step) for _ in range(steps)), key=lambda rows: rows[-1].host - rows[0].host)
    collectives, calls = [row for row in rows if row.kind in timeline.COLLECTIVES], _calls_by_file(step)
    milliseconds = 1000 * timeline.play(rows, job.cluster, job.ranks)
    return {
        "tokens_per_s": 1000 * job.tokens * job.micro_batches / milliseconds,
        "ms": milliseconds,
        "device_ms": 1000 * timeline.play(rows, job.cluster, job.ranks, host=False),
        "host_ms": 1000 * (rows[-1].host - rows[0].host),
        "queued_ms": 1000 * sum(timeline.host_seconds(rows)),
        "gib": device.take_peak() / GIB,
        "sent_gib": sum(map(timeline.sent_bytes, collectives)) / GIB,
        "collectives": len(collectives),
        "kernels": sum(row.kind == "kernel" for row in rows),
        "syncs": sum(row.kind == "sync" for row in rows),
        "calls": calls.total() / job.shape.layers / job.micro_batches,
        "files": sum("composable_fsdp" in name or "_fully_shard" in name for name in calls),
    }


def _record(step: Callable[[], Tensor]) -> list[timeline.Row]:
    device.take_rows()
    step().item()
    return device.take_rows()


def _calls_by_file(step: Callable[[], Tensor]) -> Counter[str]:
    calls = Counter[str]()
    with torch.autograd.set_multithreading_enabled(False):
        sys.setprofile(lambda frame, event, _: event == "call" and calls.update([frame.f_code.co_filename]))
        step().item()
        sys.setprofile(None)
    return calls
