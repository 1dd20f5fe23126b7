"""Draws step time and memory from the --json results of compare.py, real_models.py or gpu.py.

python benchmarks/chart.py out/compare.json --output docs/performance.svg
"""

import argparse
import json
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

MEASURES = {"ms": "ms a step", "mib": "peak MiB a rank"}
COLOURS = {"ours": "#0b5cad", "ours-wire": "#5b9bd5", "ours-cache": "#3aa6a0", "replicate": "#a9c9ea"}
PEER = "#9a9a9a"
PER_LINE = 4
# Names stay text, and the same results give the same file.
STYLE = {"text.parse_math": False, "svg.hashsalt": "chart", "font.size": 9}


def read(path: Path) -> tuple[str, list[dict[str, Any]]]:
    """The machine and the measured rows. A contender that failed has no bar."""
    try:
        result = json.loads(path.read_bytes())
        rows = [
            {key: str(row[key]) for key in ("workload", "contender")}
            | {key: float(row[key]) for key in MEASURES}
            for row in result["rows"]
            if "error" not in row
        ]
        machine = result["machine"] + (", toy sizes" if result["options"]["tiny"] else "")
    except (OSError, ValueError) as error:
        raise SystemExit(f"Can't read {path}: {error}") from None
    except (KeyError, TypeError):
        raise SystemExit(f"{path} is not a result of compare.py, real_models.py or gpu.py.") from None
    if not rows:
        raise SystemExit(f"{path} holds no measurement.")
    return machine, rows


def draw(results: list[tuple[str, list[dict[str, Any]]]]) -> Figure:
    panels = [
        [row for row in rows if row["workload"] == workload]
        for _, rows in results
        for workload in dict.fromkeys(row["workload"] for row in rows)
    ]
    lines = -(-len(panels) // PER_LINE)
    columns = -(-len(panels) // lines)
    figure = Figure(figsize=(3.1 * columns + 0.5, 4 * lines + 0.3), layout="constrained")
    grid = figure.add_gridspec(2 * lines, columns)
    for number, rows in enumerate(panels):
        names = [row["contender"] for row in rows]
        for offset, (key, unit) in enumerate(MEASURES.items()):
            axes = figure.add_subplot(grid[2 * (number // columns) + offset, number % columns])
            bars = axes.barh(names, [row[key] for row in rows], color=[COLOURS.get(n, PEER) for n in names])
            axes.bar_label(bars, fmt="%.0f", padding=3)
            axes.set_title(f"{rows[0]['workload']}: {unit}", loc="left", fontsize=10)
            axes.invert_yaxis()
            axes.margins(x=0.18)
            axes.set_xticks([])
            axes.tick_params(left=False)
            axes.spines[["top", "right", "bottom"]].set_visible(False)
    machines = "; ".join(dict.fromkeys(machine for machine, _ in results))
    figure.supxlabel(f"Shorter is better. {machines}.", fontsize=8, wrap=True)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("results", type=Path, nargs="+")
    parser.add_argument("--output", type=Path, default=Path("out/performance.svg"), help=".svg or .png")
    args = parser.parse_args()
    if args.output.suffix.lower() not in (".svg", ".png"):
        parser.error(f"--output must end in .svg or .png, and is {args.output}")
    results = [read(path) for path in args.results]
    args.output.parent.mkdir(parents=True, exist_ok=True)
    with matplotlib.rc_context(STYLE):
        draw(results).savefig(args.output, dpi=150, metadata={"Date": None})
    print(f"Wrote {args.output}")


if __name__ == "__main__":
    main()
