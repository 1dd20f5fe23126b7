"""Plays the record of `device.cpp` on a modelled cluster, and says how long it takes.

A kernel takes its flops or its bytes at the device's rate, whichever is longer. A collective takes a latency
and a ring's bytes at the rate of the links within a host, or of the network if it crosses hosts. A copy to
or from the host takes a latency and its bytes at the rate of PCIe. Work that runs together shares its device,
link, network, or direction of PCIe. The host takes the CPU time that it really took, plus a launch for each,
and runs at most `QUEUE` launches ahead.

Left out: the multiprocessors that NCCL takes, late ranks, fragmentation, the time to pin memory, and that
collectives on PCIe would share it with copies.
"""

from collections import defaultdict, deque
from typing import NamedTuple

LAUNCH, COLLECTIVE_LAUNCH, SHORTEST_KERNEL, QUEUE = 4e-6, 30e-6, 2e-6, 1024
COPY_LATENCY = 10e-6
PER_HOST = 8
COLLECTIVES, COPIES = ("link", "network"), ("upload", "download")
_LAUNCHES = {
    **dict.fromkeys(("kernel", *COPIES), LAUNCH),
    **dict.fromkeys(COLLECTIVES, COLLECTIVE_LAUNCH),
}


class Cluster(NamedTuple):
    """Rates that programs reach, in flops and bytes a second. They are below the makers' peaks."""

    products: float
    attention: float
    memory: float
    link: float
    """A ring within a host."""
    network: float
    """All that one host can send to others."""
    gib: float
    """What tensors may take: nine tenths of the device."""
    all_to_all: float = 0.9
    """Its rate within a host, as a share of a ring's."""
    pcie: float = 25e9
    """For one device in each direction, while all of a host's devices copy."""


class Row(NamedTuple):
    """One thing that the host asked of the device."""

    kind: str
    """A key of `_LAUNCHES`, "order" for an event or a wait for one, or "sync" where the host waits."""
    name: str
    stream: int
    after: int
    """The row that it waits for, or a negative number."""
    flops: float
    """For a collective, the number of its ranks."""
    bytes: float
    host: float
    """The host's CPU clock, in seconds."""


def sent_bytes(row: Row) -> float:
    ranks = row.flops
    return row.bytes * (ranks - 1) / ranks * (2 if "allreduce" in row.name else 1)


def seconds_alone(row: Row, cluster: Cluster, world: int) -> float:
    if row.kind == "kernel":
        rate = cluster.attention if row.name == "attention" else cluster.products
        return max(row.flops / rate, row.bytes / cluster.memory, SHORTEST_KERNEL)
    latency, direct = 15e-6 + 2e-6 * row.flops, "alltoall" in row.name
    if row.kind == "link":
        return latency + sent_bytes(row) / cluster.link / (cluster.all_to_all if direct else 1)
    if row.kind == "network":
        # One ring over all ranks leaves a host once. Otherwise each of the host's ranks sends its own.
        senders = PER_HOST if direct or row.flops < world else 1
        return latency + senders * sent_bytes(row) / cluster.network
    return COPY_LATENCY + row.bytes / cluster.pcie if row.kind in COPIES else 0


def host_seconds(rows: list[Row]) -> list[float]:
    """What the host spends before each row is queued."""
    return [
        max(row.host - before.host, 0) + _LAUNCHES.get(row.kind, 0)
        for before, row in zip([rows[0], *rows[:-1]], rows, strict=True)
    ]


def play(rows: list[Row], cluster: Cluster, world: int, host: bool = True) -> float:
    """Seconds from the first row to the end of the last. Without `host`, the host takes no time."""
    delays = [*(host_seconds(rows) if host else [0] * len(rows)), 0]
    streams, left, done = defaultdict(deque), {}, set()
    now, issued, queued, host_needs = 0.0, 0, 0, delays[0]

    def is_ready(row: Row) -> bool:
        return row.after < 0 or row.after in done

    def host_is_free() -> bool:
        return (
            issued < len(rows) and queued < QUEUE and (rows[issued].kind != "sync" or is_ready(rows[issued]))
        )

    while issued < len(rows) or any(streams.values()):
        if host_needs <= 0 and host_is_free():
            if rows[issued].kind != "sync":
                streams[rows[issued].stream].append(issued)
                left[issued] = seconds_alone(rows[issued], cluster, world)
                queued += rows[issued].kind in _LAUNCHES
            issued += 1
            host_needs = delays[issued]
            continue
        running = [queue[0] for queue in streams.values() if queue and is_ready(rows[queue[0]])]
        kinds = [rows[at].kind for at in running]
        ends = [left[at] * kinds.count(kind) for at, kind in zip(running, kinds, strict=True)]
        passed = min(ends + [host_needs] * (host_needs > 0))
        now, host_needs = now + passed, host_needs - passed
        for at, kind, end in zip(running, kinds, ends, strict=True):
            left[at] -= passed / kinds.count(kind)
            if end <= passed:
                done.add(streams[rows[at].stream].popleft())
                queued -= kind in _LAUNCHES
    return now
