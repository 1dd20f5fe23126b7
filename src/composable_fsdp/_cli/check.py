"""Vet a cluster: train in each way, compare with one process, and measure the collectives.

Start it as you start a job: torchrun --nproc-per-node 8 -m composable_fsdp check. Rank 0 prints a report
that is fit for a bug report. All ranks exit with 1 if anything is wrong.
"""

import argparse
import datetime
import functools
import os
import traceback
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

from .._api.arguments import device_of
from .._check.bandwidth import Collectives
from .._check.facts import MUST_AGREE, facts_of, facts_of_transport, summarize
from .._check.sharing import allow_shared_device
from .._check.training import Trials
from .._checkpoint.group import CheckpointGroup
from .._errors import CheckpointError, ShardingError
from .._text import format_size, parse_size
from .._transport.context import Group, default_group
from .._transport.host import launched_here
from .._transport.nccl import POSED_HOST
from ._progress import printable

_LARGEST_MESSAGE = 4 << 30


def _seconds(text: str) -> datetime.timedelta:
    if not text.strip().isdecimal() or not 0 < int(text) <= 86400:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of seconds, from 1 to 86400")
    return datetime.timedelta(seconds=int(text))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--device", help="a kind of device, such as cuda or cpu (default: the accelerator, if there is one)")
    add("--folder", type=Path, default=Path(), help="on all hosts, for a temporary checkpoint (default: .)")
    add("--size", help="of the timed messages (default: 64MiB on an accelerator, 16MiB on CPUs)")
    add("--timeout", type=_seconds, default="120", help="seconds to wait for a rank (default: %(default)s)")


def _device(kind: str | None) -> torch.device:
    """The one of this rank's number on its host. Only ranks that were told the kind may share one."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    name = (kind or (accelerator.type if accelerator else "cpu")).strip().lower()
    if name == "cpu":
        return torch.device("cpu")
    if accelerator is None or name != accelerator.type or name == "xla":
        found = f"{accelerator.type} and cpu" if accelerator else "only cpu"
        raise ShardingError(f"--device {kind!r} can't be checked: this host has {found}.")
    count, ranks = torch.accelerator.device_count(), launched_here() or 1
    if kind is None and ranks > count > 1:
        raise ShardingError(
            f"This host has {ranks} ranks and {count} devices. Pass --nproc-per-node {count}, or "
            f"--device {name} to let them share."
        )
    device = device_of(int(os.environ.get("LOCAL_RANK", 0)) % count)
    assert device is not None
    torch.accelerator.set_device_index(device.index)
    return device


class _Report:
    """Printed by the first rank as it grows, so that a hang shows where it is."""

    def __init__(self, group: CheckpointGroup) -> None:
        self.failed: list[str] = []
        self._group = group

    def say(self, name: str = "", text: str = "") -> None:
        if self._group.rank == 0:
            print(f"  {printable(name):<22} {printable(text)}" if text else name, flush=True)

    def facts(self, find: Callable[[], dict[str, str]]) -> list[dict[str, str]]:
        everyone = self._group.ask(find)
        for name, values, agree in summarize(everyone):
            wrong = name in MUST_AGREE and not agree
            self.failed += [name] * wrong
            self.say(name, "FAILED  the ranks differ: " * wrong + (values or "(empty)"))
        return everyone

    def attempt(self, name: str, work: Callable[[], float], describe: Callable[[float], str]) -> None:
        """`describe` gets the largest of the ranks' results."""
        try:
            self.say(name, f"ok      {describe(max(self._group.ask(work)))}")
        except CheckpointError as error:
            self.failed.append(name)
            self.say(name, f"FAILED  {' '.join(str(error).removeprefix('check failed ').split())}")
            if (cause := error.__cause__) and not isinstance(cause, ShardingError):
                traceback.print_exception(cause)


def _speed(nbytes: float, seconds: float) -> str:
    return f"{1000 * seconds:8.2f} ms {nbytes / seconds / 1e9:8.2f} GB/s"


def _check(args: argparse.Namespace, world: Group, device: torch.device, size: int) -> list[str]:
    group = CheckpointGroup(nn.Module(), "check")
    assert group.runtime is not None
    comm, report = group.runtime.comm, _Report(group)
    report.say(f"composable-fsdp check on {group.size} rank{'s' * (group.size > 1)}")
    everyone = report.facts(lambda: facts_of(device))
    collectives = group.do(lambda: Collectives(comm.transport(world, device, "collectives"), size))
    report.facts(lambda: facts_of_transport(comm.transport(world, device)))

    report.say("\nTraining, and the largest error against one process as a share of the weights' change")
    trials, hosts = Trials(group, device, args.folder), [facts["host"] for facts in everyone]
    for name, trial in trials.all(hosts.count(hosts[0])):
        report.attempt(name, trial, "{:.1e}".format)

    if group.size > 1:
        report.say(
            f"\nCollectives of {format_size(collectives.nbytes)}: time, and bytes through a rank's link"
        )
        if any(POSED_HOST in facts.get("NCCL_HOSTID", "") for facts in everyone):
            report.say(
                "Ranks share a device and talk over sockets, so these speeds say nothing of the hardware."
            )
        for name, share, measure in collectives.all():
            report.attempt(name, measure, functools.partial(_speed, share * collectives.nbytes))
    report.say(f"\nFAILED: {', '.join(report.failed)}" if report.failed else "\nAll is well.")
    group.do(lambda: None)  # torchrun stops all ranks once one has failed, so the report must be out.
    return report.failed


def run(args: argparse.Namespace) -> int:
    device, was_started = _device(args.device), dist.is_initialized()
    size = parse_size(args.size or ("16MiB" if device.type == "cpu" else "64MiB"))
    if size > _LARGEST_MESSAGE:
        raise ShardingError(f"--size is {args.size}, and the most is 4GiB.")
    precision = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    before_start = None if device.type == "cpu" else functools.partial(allow_shared_device, device)
    try:
        failed = _check(args, default_group(device, args.timeout, before_start), device, size)
    finally:
        torch.set_float32_matmul_precision(precision)
    if dist.is_initialized() and not was_started:
        dist.destroy_process_group()
    return int(bool(failed))
