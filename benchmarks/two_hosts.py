"""Trains the `busy` transformer across two hosts with a slow link. Needs root and iproute2.

The hosts are network namespaces of this machine. Each contender trains with the link unlimited, and then
with it limited. Bytes are the kernel's count of what one host sent in a step, headers included.

For a model of M bytes on two hosts, ZeRO-3 in two levels sends 1.5 M from each host in each micro-batch: half
of two gathers and of a reduction. With a budget it sends M in a step, for one gather and one reduction. So
does hybrid sharding, in one all-reduce. Bytes within a host show whether its ranks use sockets or share
memory.

"Hidden" is the share of the link's busy time, bytes / rate, by which limiting it did not lengthen the step.
`prefetch=0` still overlaps reductions with backward, so the gap between those two rows is prefetch's part.

With four micro-batches of 64 tokens the link decides. FSDP2's hybrid sharding all-reduces only in the last.
"""

import signal
import sys
from dataclasses import replace

from common.comparison import WARM_UP, timed, wrong_losses
from common.contenders import Job, Trainer
from common.hosts import NoHostsError, bytes_sent, two_hosts
from common.ranks import MIB, Ranks
from common.report import Row, parser_for, positive, progress, report
from common.workloads import SYNTHETIC

COLUMNS = {
    "workload": ("sharding", ""),
    "label": ("contender", ""),
    "free_ms": ("ms, unlimited", ".0f"),
    "ms": ("ms, slow link", ".0f"),
    "hidden": ("hidden", ".0%"),
    "across_mib": ("MiB across", ".1f"),
    "formula_mib": ("formula", ".1f"),
    "bytes_vs_formula": ("across / formula", ".2f"),
    "within_mib": ("MiB within a host", ".1f"),
    "loss": ("loss", ".5f"),
}


def trial(contender: str, job: Job, world: int, mbit: int) -> Row:
    steps = job.workload.steps
    with two_hosts() as hosts, Ranks(world, enter=hosts.enter) as ranks:
        ranks.call(Trainer, contender, job)
        ranks.call("train", WARM_UP + 1)  # A budget measures two steps first.
        free_ms = timed(ranks, steps)["ms"]
        hosts.limit(mbit)
        before = ranks.call(bytes_sent)[0]
        row = timed(ranks, steps)
        after = ranks.call(bytes_sent)[0]
    across, within = ((new - old) / steps for old, new in zip(before, after, strict=True))
    busy_ms = 8 * across / (mbit * 1000)
    hidden = 1 - (row["ms"] - free_ms) / busy_ms
    return row | {
        "free_ms": free_ms,
        "hidden": hidden,
        "across_mib": across / MIB,
        "within_mib": within / MIB,
    }


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--mbit", type=positive, default=1000, help="the link's rate (default: %(default)s)")
    args = parser.parse_args()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Terminated."))  # so that the namespaces are removed
    workload = SYNTHETIC["busy"].tiny() if args.tiny else SYNTHETIC["busy"]
    model_mib = 4 * workload.parameters() / MIB
    rows, faults = [], []
    small = replace(workload, batch=1, tokens=min(workload.tokens, 64), micro_batches=4)
    for name, world, entries in [
        (
            "ZeRO-3, 2 x 1 ranks",
            2,
            [
                ("ours", Job(workload), 1.5),
                ("ours", Job(workload, prefetch=0), 1.5),
                ("fsdp2", Job(workload), 1.5),
            ],
        ),
        ("hybrid, 2 x 2 ranks", 4, [(name, Job(workload, replicas=2), 1) for name in ("ours", "fsdp2")]),
        (
            "4 micro-batches, 2 x 2 ranks",
            4,
            [
                ("ours", Job(small), 6),
                ("ours-budget", Job(small), 1),
                ("fsdp2", Job(small), 6),
                ("fsdp2", Job(small, replicas=2), 1),
            ],
        ),
    ]:
        new = []
        for contender, job, models in entries:
            label = contender if job.prefetch is None else f"{contender}, prefetch={job.prefetch}"
            label += ", hybrid" * (job.replicas > 1 and job.workload is small)
            progress(f"{name}: {label}")
            row, formula = trial(contender, job, world, args.mbit), models * model_mib
            row |= {"formula_mib": formula, "bytes_vs_formula": row["across_mib"] / formula}
            new.append({"workload": name, "contender": contender, "label": label} | row)
        faults += wrong_losses(new, 1e-3)
        rows += new
    report(args, rows, COLUMNS)
    print(f"\nThe slow link carries {args.mbit} Mbit/s each way.")
    sys.exit("\n".join(faults) or None)


if __name__ == "__main__":
    try:
        main()
    except NoHostsError as error:
        sys.exit(str(error))
