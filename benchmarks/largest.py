"""The largest transformer that each contender trains on two ranks within a memory budget.

Layers are added at a fixed width. A model fits if its peak, from the build through three AdamW steps,
stays within the budget; the model with one more layer was tried too, and did not. The sharding
contenders start from the meta device. Memory is sampled as in compare.py, not enforced by a limit.
"""

import functools
from collections.abc import Callable
from dataclasses import replace

from common.contenders import CONTENDERS, Job, Trainer
from common.ranks import MIB, Ranks
from common.report import add_names, parser_for, positive, progress, report
from common.workloads import Transformer

MODEL = Transformer(layers=1, width=512, batch=1, tokens=64, meta=True)
COLUMNS = {
    "contender": ("contender", ""),
    "layers": ("layers", "d"),
    "millions": ("parameters (M)", ".1f"),
    "mib": ("peak MiB a rank", ".0f"),
    "next_mib": ("with one more layer", ".0f"),
}


def search(peak_of: Callable[[int], float], budget: float, guess: int) -> tuple[int, dict[int, float]]:
    """A number of layers that fits where the next does not (0 if none does), and the peaks that were seen.

    Memory is nearly proportional to the layers, so scaling the last guess takes fewer trials than halving.
    """
    peaks: dict[int, float] = {}
    fits, too_many = 0, float("inf")
    while too_many - fits > 1:
        layers = int(min(max(guess, fits + 1), too_many - 1))
        peaks[layers] = peak_of(layers)
        if peaks[layers] <= budget:
            fits = layers
        else:
            too_many = layers
        guess = int(layers * min(budget / max(peaks[layers], 1), 2))
    return fits, peaks


def peak_mib(contender: str, layers: int) -> float:
    with Ranks(2) as ranks:
        ranks.call(Trainer, contender, Job(replace(MODEL, layers=layers)), watch=True)
        ranks.call("train", 3, watch=True)
    progress(f"{contender}, {layers} layers: {ranks.peak_mib:.0f} MiB")
    return ranks.peak_mib


def main() -> None:
    parser = parser_for(__doc__)
    add_names(parser, "--contenders", CONTENDERS, ["ours", "ours-wire", "fsdp2", "fsdp1", "ddp"])
    parser.add_argument("--budget", type=positive, default=640, metavar="MIB", help="default: %(default)s")
    args = parser.parse_args()
    if args.tiny:
        args.budget = 1
    # DDP holds 16 bytes a parameter: the weight, its gradient and AdamW's two moments.
    guess = args.budget * MIB // (16 * MODEL.block_parameters())
    rows = []
    for contender in args.contenders:
        layers, peaks = search(functools.partial(peak_mib, contender), args.budget, guess)
        rows.append({"contender": contender, "layers": layers, "next_mib": peaks[layers + 1]})
        if layers:
            rows[-1] |= {"millions": replace(MODEL, layers=layers).parameters() / 1e6, "mib": peaks[layers]}
    report(args, rows, COLUMNS)
    print(f"\nThe budget is {args.budget} MiB a rank.")


if __name__ == "__main__":
    main()
