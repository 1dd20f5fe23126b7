"""What sharding costs the host as the world and the model grow, on one rank of torch's fake process group.

The model has next to no compute, so a step is the library's own work and the optimizer's. The fake group
sends nothing, but loops over all ranks in each collective; that time is torch's stand-in for the network,
and is taken out. Times are CPU time: waiting for real peers, at set-up too, would come on top.

The fake group has no connections, so a second table has those. Real processes train one unit over
collectives, and the most sockets and point-to-point sends of any rank are counted. Worlds that don't fit on
one machine get only the watchdog's poll, against a real store that all their ranks have written to.
"""

import statistics
import time
from typing import Any

import torch
import torch.distributed as dist
from common import connections
from common.contenders import CONTENDERS, Job
from common.ranks import Ranks
from common.report import Row, parser_for, positive, progress, report
from common.workloads import Workload
from torch import Tensor, nn
from torch.testing._internal.distributed.fake_pg import FakeStore

ROWS = 4096
"""Divides by every world size here, so that nobody pads."""
COLLECTIVES = (
    "all_gather_single",
    "reduce_scatter_single",
    "_allgather_base",
    "_reduce_scatter_base",
    "all_gather_single_coalesced",
    "reduce_scatter_single_coalesced",
)
COLUMNS = {
    "ranks": ("ranks", "d"),
    "units": ("units", "d"),
    "contender": ("contender", ""),
    "setup_ms": ("set-up ms", ".0f"),
    "first_steps_ms": ("first two steps ms", ".0f"),
    "host_ms": ("host ms a step", ".1f"),
    "collectives": ("collectives a step", "d"),
    "growth": ("host time / with a tenth of the units", ".1f"),
}


class Scales(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weights = nn.ParameterList(torch.ones(ROWS) for _ in range(8))

    def forward(self, x: Tensor) -> Tensor:
        for weight in self.weights:
            x = x * weight
        return x


class Chain(Workload):
    def __init__(self, units: int) -> None:
        super().__init__(batch=1)
        self.units = units

    def build(self) -> tuple[nn.Module, type[nn.Module]]:
        return nn.Sequential(*(Scales() for _ in range(self.units))), Scales


class HostClock:
    """The CPU time of this process, which stands still while the fake group works."""

    def __init__(self) -> None:
        self.collectives, self._stopped = 0, 0.0
        for name in COLLECTIVES:  # torch's releases differ in which they have
            if method := getattr(dist.ProcessGroup, name, None):
                setattr(dist.ProcessGroup, name, self._uncounted(method))

    def ms(self) -> float:
        return 1000 * (time.process_time() - self._stopped)

    def _uncounted(self, method: Any) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            start = time.process_time()
            work = method(*args, **kwargs)
            self._stopped += time.process_time() - start
            self.collectives += 1
            return work

        return call


def measure(contender: str, world: int, units: int, steps: int) -> Row:
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=world)
    torch.set_flush_denormal(True)  # What the fake group leaves in a buffer must not slow the arithmetic.
    clock = HostClock()
    start = clock.ms()
    model = CONTENDERS[contender](Job(Chain(units)))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    setup, times = clock.ms() - start, []
    for _ in range(2 + steps):
        start, clock.collectives = clock.ms(), 0
        model(torch.ones(ROWS)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        times.append(clock.ms() - start)
    if not clock.collectives:
        raise RuntimeError(f"{contender} called none of {COLLECTIVES}. Add this torch's names for them.")
    return {
        "setup_ms": setup,
        "first_steps_ms": sum(times[:2]),
        "host_ms": statistics.median(times[2:]),
        "collectives": clock.collectives,
    }


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--units", type=positive, default=24, help="default: %(default)s")
    parser.add_argument("--steps", type=positive, default=7, help="default: %(default)s")
    parser.add_argument("--most-real", type=positive, default=128, help="ranks (default: %(default)s)")
    args = parser.parse_args()
    units, steps = (1, 1) if args.tiny else (args.units, args.steps)
    rows = {}
    for world, count in [(8, units), (256, units), (4096, units), (8, 10 * units)]:
        for contender in ("ours", "fsdp2"):
            progress(f"{world} ranks, {count} units: {contender}")
            with Ranks(1, backend="none") as ranks:
                (row,) = ranks.call(measure, contender, world, count, steps)
            rows[world, count, contender] = {"ranks": world, "units": count, "contender": contender} | row
            if count > units:
                growth = row["host_ms"] / rows[world, units, contender]["host_ms"]
                rows[world, count, contender]["growth"] = growth
    links = []
    for world in (2, 512) if args.tiny else (4, 8, 16, 32, 64, 128, 512, 4096):
        progress(f"{world} ranks: connections")
        links.append(connections.measure(world, real=world <= args.most_real))
    report(args, list(rows.values()), COLUMNS, more={"connections": (links, connections.COLUMNS)})


if __name__ == "__main__":
    main()
