"""Host time and peak memory of one rank of a larger world, on one GPU and without a network.

The rank is the first of torch's fake process group, whose collectives send nothing. It holds what a real
rank would, and launches the same computation, but its losses mean nothing and it waits for no peer.

Host time runs until Python has queued a step, and the step's time until the device has finished it. Where
the device is the slower, the host may wait for it too. Memory is the peak of the device's allocator. Without
an accelerator it runs on the CPU, with smaller models, and memory is how much the process has grown.

This script has not been run on a GPU.
"""

import dataclasses
import functools
import statistics
import sys
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from common.contenders import CONTENDERS, Job, adamw
from common.ranks import MIB, RankError, Ranks
from common.report import Row, add_names, parser_for, positive, report
from common.workloads import FOR_GPUS, SYNTHETIC, Workload
from torch.autograd import DeviceType
from torch.autograd.profiler_util import FunctionEvent
from torch.profiler import ProfilerActivity, profile
from torch.testing._internal.distributed.fake_pg import FakeStore

WORKLOADS = "deep", "wide", "wide-bf16", "busy"
WARM_UP = 4
"""Enough for the library to follow a recorded order."""
COLUMNS = {
    "workload": ("workload", ""),
    "contender": ("contender", ""),
    "host_ms": ("host ms a step", ".1f"),
    "ms": ("ms a step", ".1f"),
    "mib": ("peak MiB", ".0f"),
    "reserved_mib": ("peak reserved MiB", ".0f"),
    "host_vs_fsdp2": ("host time / FSDP2", ".2f"),
    "memory_vs_fsdp2": ("memory / FSDP2", ".2f"),
}


def join_fake_world(world: int) -> None:
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=world)


class Rank:
    """Lives in a process of its own, so that each contender starts with an empty allocator.

    `prepare` sets a model up, and returns a function that queues one step.
    """

    def __init__(self, prepare: Callable[[], Callable[[], object]], device: str, world: int) -> None:
        join_fake_world(world)
        torch.set_flush_denormal(True)  # What the fake group leaves in a buffer must not slow the arithmetic.
        self._on_cpu, self._device = device == "cpu", torch.get_device_module(device)
        self._step = prepare()

    def train(self, steps: int) -> Row:
        queued, finished = [], []
        for _ in range(steps):
            self._device.synchronize()
            start = time.perf_counter()
            self._step()
            queued.append(1000 * (time.perf_counter() - start))
            self._device.synchronize()
            finished.append(1000 * (time.perf_counter() - start))
        return {"host_ms": statistics.median(queued), "ms": statistics.median(finished)}

    def peak(self, steps: int) -> Row:
        """Of these steps. What the set-up has left in the allocator's cache does not count."""
        self._device.empty_cache()
        self._device.reset_peak_memory_stats()
        self.train(steps)
        return {
            "mib": self._device.max_memory_allocated() / MIB,
            "reserved_mib": self._device.max_memory_reserved() / MIB,
        }

    def kernels(self) -> int:
        """How many kernels and copies a step gives a GPU. On the CPU, its outermost operators."""
        activity = ProfilerActivity.CPU if self._on_cpu else ProfilerActivity.CUDA
        with profile(activities=[activity]) as profiler:
            self.train(1)
        return sum(map(_is_outermost_operator if self._on_cpu else _ran_on_gpu, profiler.events()))


def _is_outermost_operator(event: FunctionEvent) -> bool:
    parent = event.cpu_parent
    return event.name.startswith("aten::") and not (parent and parent.name.startswith("aten::"))


def _ran_on_gpu(event: FunctionEvent) -> bool:
    return event.device_type == DeviceType.CUDA and not event.is_user_annotation


def prepare(contender: str, job: Job) -> Callable[[], None]:
    model = CONTENDERS[contender](job)
    optimizer = adamw(model)
    inputs, labels = (tensor.to(job.device) for tensor in job.workload.draw(torch.Generator()))

    def step() -> None:
        job.workload.loss(model(inputs), labels).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def find_device() -> str:
    with Ranks(1, backend="none") as ranks:  # A process that has asked CUDA can't fork one that uses it.
        return ranks.call(_device_type)[0]


def _device_type() -> str:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return accelerator.type if accelerator else "cpu"


def workload_for(name: str, device: str) -> Workload:
    base, _, precision = name.partition("-")
    workloads = SYNTHETIC if device == "cpu" else FOR_GPUS
    return dataclasses.replace(workloads[base], bfloat16=precision == "bf16")


def measure(contender: str, job: Job, world: int) -> Row:
    with Ranks(1, backend="none") as ranks:
        ranks.call(Rank, functools.partial(prepare, contender, job), job.device, world)
        ranks.call("train", WARM_UP)
        (row,) = ranks.call("train", job.workload.steps)
        if job.device != "cpu":
            return row | ranks.call("peak", 2)[0]
        ranks.call("train", 2, watch=True)
        return row | {"mib": ranks.peak_mib}


def compare(name: str, job: Job, world: int) -> list[Row]:
    """Prints each result at once, so that a later failure or an interruption loses nothing."""
    rows = []
    for contender in ("ours", "fsdp2"):
        rows.append(row := {"workload": name, "contender": contender})
        try:
            row |= measure(contender, job, world)
            found = "{host_ms:.1f} ms on the host, {ms:.1f} ms a step, {mib:.0f} MiB".format_map(row)
        except RankError as error:
            found = row["error"] = str(error).strip()
        print(f"{name}, {contender}: {found}", flush=True)
    ours, fsdp2 = rows
    if "error" not in ours and "error" not in fsdp2:
        ours["host_vs_fsdp2"] = ours["host_ms"] / fsdp2["host_ms"]
        ours["memory_vs_fsdp2"] = ours["mib"] / fsdp2["mib"]
    return rows


def main() -> None:
    parser = parser_for(__doc__)
    add_names(parser, "--workloads", WORKLOADS, WORKLOADS)
    parser.add_argument("--world-size", type=positive, default=8, help="default: %(default)s")
    args = parser.parse_args()
    device = find_device()
    print(f"One rank of {args.world_size}, on {device}.", flush=True)
    rows = []
    for name in args.workloads:
        workload = workload_for(name, device)
        rows += compare(name, Job(workload.tiny() if args.tiny else workload, device), args.world_size)
    report(args, rows, COLUMNS, device)
    if failed := [f"{row['workload']}, {row['contender']}" for row in rows if "error" in row]:
        sys.exit(f"These failed: {'; '.join(failed)}.")


if __name__ == "__main__":
    main()
