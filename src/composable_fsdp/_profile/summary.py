"""Makes one report from all ranks' logs. Every rank works from the same exchanged numbers."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any, NamedTuple

from .._transport.context import CommContext
from . import lateness
from .advice import Setup, advise
from .lateness import Delay
from .recorder import KINDS, Log, Segment

WAITS = "gathers", "reductions", "late_ranks", "sync_points"
_ROWS = 8
"""How many ranks the timeline shows."""


class Stretch(NamedTuple):
    start: float
    end: float
    kind: str
    """One of `WAITS`, `forward` or `rest`."""
    late_rank: int | None = None


Timeline = dict[int, list[Stretch]]
"""One step of some ranks, in seconds from its start."""


def summarize(
    comm: CommContext, log: Log, setup: Setup, *, length: float, error: float, is_timed: bool
) -> tuple[dict[str, Any], Timeline]:
    """Collective. `length` is the time between two moments that all ranks share, to within `error`.

    The ranks compare times as fractions of that length, which also cancels the drift of their clocks.
    """
    mine = {
        "steps": log.steps,
        "forwards": len(log.forward_starts),
        "synced_backwards": log.synced_backwards,
        "messages": log.messages,
        "end": log.segments[-1].end / length,
        "is_timed": is_timed,
        "sums_in_turn": setup.sums_in_turn,
        "gathers_in_turn": setup.gathers_in_turn,
        "sent": log.sent,
        "memory": log.memory,
    }
    ranks = comm.control.exchange(mine)
    most = {key: max(rank[key] for rank in ranks) for key in ("steps", "forwards", "synced_backwards")}
    steps = most["steps"] or 1
    by_rank = [
        {
            "rank": number,
            "seconds": None,
            "sent_bytes": _with_total({kind: round(size / steps) for kind, size in rank["sent"].items()}),
            "peak_bytes": rank["memory"]["peak"],
        }
        for number, rank in zip(comm.ranks, ranks, strict=True)
    ]
    fullest = max(range(comm.size), key=lambda place: ranks[place]["memory"]["peak"])
    data: dict[str, Any] = {
        "model": None,
        "device": None,
        "world_size": comm.size,
        **most,
        "rank": None,
        "seconds": None,
        "late_ranks": [],
        "sent_bytes": max((rank["sent_bytes"] for rank in by_rank), key=lambda sent: sent["total"]),
        "peak_rank": comm.ranks[fullest],
        "peak_bytes": ranks[fullest]["memory"]["peak"],
        "at_peak": ranks[fullest]["memory"]["kinds"],
        "by_rank": by_rank,
    }
    timeline: Timeline = {}
    if all(rank["is_timed"] for rank in ranks):
        stretches = _stretches(comm, log, setup, ranks, length, error)
        _add_times(comm, data, stretches, length / steps)
        starts = log.step_starts if most["steps"] else log.forward_starts[1:]
        timeline = _timeline(comm, data, stretches, [start / length for start in starts], length)

    setup = Setup(**comm.control.exchange(asdict(setup) if comm.rank == 0 else None)[0] or asdict(setup))
    hosts = {comm.hosts.get(rank) for rank in setup.peers}
    spare = min(rank["memory"]["spare"] for rank in ranks)
    data.update(model=setup.model, device=setup.device, has_first_steps=setup.is_new and most["forwards"] > 0)
    data["advice"] = advise(data, setup, spare=spare, shards_cross_hosts=len(hosts) > 1)
    return data, timeline


def _with_total(sent: dict[str, int]) -> dict[str, int]:
    return sent | {"total": sum(sent.values())}


def _needs(
    comm: CommContext, segments: list[Segment], setup: Setup, ranks: list[dict[str, Any]]
) -> lateness.Needs:
    """Collective. A gather needs only the shard group. On a CPU the host starts a message's second stage."""
    others = [] if comm.simulated else [place for place in range(comm.size) if place != comm.rank]
    peers = [place for place in others if comm.ranks[place] in setup.peers]
    count = max(rank["messages"] for rank in ranks)
    near, far = lateness.last_arrivals(comm.control, lateness.first_times(segments, count), [peers, others])
    needs = {what: [near, far] for what in KINDS} | {"wait for gather": [near], "read": [near]}
    if any(rank["sums_in_turn"] for rank in ranks):
        times = lateness.replica_sum_times(segments, count)
        needs["wait for reduce"] += lateness.last_arrivals(comm.control, times, [others])
    if any(rank["gathers_in_turn"] for rank in ranks):
        times = lateness.first_times(segments, count, "wait for gather")
        neighbours = [p for p in peers if comm.hosts[comm.ranks[p]] == comm.hosts[comm.global_rank]]
        needs["wait for gather"] += lateness.last_arrivals(comm.control, times, [neighbours])
    return needs


def _stretches(
    comm: CommContext, log: Log, setup: Setup, ranks: list[dict[str, Any]], length: float, error: float
) -> list[Stretch]:
    """Collective. This rank's block without a gap, up to the moment at which the last rank left it."""
    segments = [each._replace(start=each.start / length, end=each.end / length) for each in log.segments]
    needs = _needs(comm, segments, setup, ranks)
    stretches, delays = [], []
    for segment in segments:
        delay = lateness.delay_in(segment, needs, error / length)
        kind = KINDS.get(segment.what) or ("forward" if segment.what == "forward" else "rest")
        stretches.append(Stretch(delay.end if delay else segment.start, segment.end, kind))
        if delay:
            delays.append(delay)
    last = max(range(comm.size), key=lambda place: ranks[place]["end"])
    if ranks[last]["end"] > segments[-1].end:
        delays.append(Delay(segments[-1].end, ranks[last]["end"], last))

    all_delays = lateness.share_delays(comm.control, delays)
    for delay in delays:
        for start, end, place in lateness.first_causes(delay, all_delays, {comm.rank}):
            stretches.append(Stretch(start, end, "late_ranks", comm.ranks[place]))
    return sorted((each for each in stretches if each.end > each.start), key=lambda each: each.start)


def _add_times(comm: CommContext, data: dict[str, Any], stretches: Sequence[Stretch], scale: float) -> None:
    """Collective. An average would halve the delay that one of two ranks causes, so one rank is shown."""
    seconds: dict[str, float] = dict.fromkeys(["total", *WAITS, "rest"], 0.0)
    waited_for = defaultdict[int, float](float)
    for start, end, kind, late_rank in stretches:
        duration = (end - start) * scale
        seconds["total"] += duration
        seconds[kind if kind in WAITS else "rest"] += duration
        if late_rank is not None:
            waited_for[late_rank] += duration
    worst = sorted(waited_for.items(), key=lambda pair: -pair[1])[:_ROWS]
    longest: dict[int, float] = {}
    for rank, (theirs, late) in zip(data["by_rank"], comm.control.exchange([seconds, worst]), strict=True):
        rank["seconds"] = theirs
        for late_rank, duration in late:
            longest[late_rank] = max(longest.get(late_rank, 0.0), duration)
    shown = max(data["by_rank"], key=lambda rank: sum(rank["seconds"][kind] for kind in WAITS))
    data["rank"], data["seconds"] = shown["rank"], shown["seconds"]
    data["late_ranks"] = [
        {"rank": rank, "seconds": longest[rank]} for rank in sorted(longest, key=lambda rank: -longest[rank])
    ]


def _timeline(
    comm: CommContext, data: dict[str, Any], stretches: Sequence[Stretch], starts: list[float], length: float
) -> Timeline:
    """Collective. The slowest step of the rank that is shown, on that rank, the latest ones and the first."""
    edges = [stretches[0].start, *starts, stretches[-1].end] if stretches else [0.0, 0.0]
    slowest = max(itertools.pairwise(edges), key=lambda step: step[1] - step[0])
    first, last, length = comm.control.exchange([*slowest, length])[comm.ranks.index(data["rank"])]
    late = [late["rank"] for late in data["late_ranks"][: _ROWS // 2]]
    shown = sorted(list(dict.fromkeys([data["rank"], *late, *comm.ranks]))[:_ROWS])
    mine = []
    if comm.global_rank in shown:
        inside = (each for each in stretches if each.end > first and each.start < last)
        for what, run in itertools.groupby(inside, lambda each: each[2:]):
            alike = list(run)
            start, end = max(alike[0].start, first), min(alike[-1].end, last)
            mine.append([(start - first) * length, (end - first) * length, *what])
    rows = dict(zip(comm.ranks, comm.control.exchange(mine), strict=True))
    if comm.simulated:
        shown = [comm.global_rank]
    return {rank: list(itertools.starmap(Stretch, rows[rank])) for rank in shown}
