"""Peak memory while a model that was built on the meta device is sharded and filled.

The ideal is a rank's share plus one unit. The peak is the kernel's high-water mark of resident memory on
the fullest rank, so that no short spike is missed. It covers the build, `fully_shard` and the filling.
"""

from dataclasses import replace
from pathlib import Path

import torch
from common.contenders import CONTENDERS, Job
from common.ranks import MIB, Ranks, kernel_mib
from common.report import parser_for, positive, progress, report
from common.workloads import Transformer

MODEL = Transformer(layers=12, width=1024, batch=1, tokens=8, meta=True)
COLUMNS = {
    "ranks": ("ranks", "d"),
    "contender": ("contender", ""),
    "model_mib": ("model MiB", ".0f"),
    "ideal_mib": ("share + one unit", ".0f"),
    "peak_mib": ("peak MiB", ".0f"),
    "ratio": ("peak / (share + one unit)", ".2f"),
}


def start(contender: str, workload: Transformer) -> torch.nn.Module:
    model = CONTENDERS[contender](Job(workload))
    for param in model.parameters():
        if not param.to_local().isfinite().all():  # Ours fills at this first use.
            raise RuntimeError(f"{contender} left a parameter unfilled")
    return model


def peak_mib(contender: str, workload: Transformer) -> float:
    start(contender, workload.tiny())  # loads the code, which is resident memory too
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = kernel_mib("/proc/self/status", "VmRSS")
    start(contender, workload)
    return kernel_mib("/proc/self/status", "VmHWM") - before


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--world-sizes", type=positive, nargs="+", default=[2, 4], help="default: 2 4")
    args = parser.parse_args()
    workload = replace(MODEL, layers=4, width=256) if args.tiny else MODEL
    model, unit = 4 * workload.parameters() / MIB, 4 * workload.block_parameters() / MIB
    rows = []
    for world in args.world_sizes:
        for contender in ("ours", "ours-wire", "fsdp2"):
            progress(f"{world} ranks: {contender}")
            with Ranks(world) as ranks:
                peak = max(ranks.call(peak_mib, contender, workload))
            ideal = model / world + unit
            sizes = {"model_mib": model, "ideal_mib": ideal, "peak_mib": peak, "ratio": peak / ideal}
            rows.append({"ranks": world, "contender": contender} | sizes)
    report(args, rows, COLUMNS)


if __name__ == "__main__":
    main()
