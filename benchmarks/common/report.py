"""The options that all benchmarks take, and their output: a Markdown table, and the same rows as JSON."""

import argparse
import json
import os
import platform
import re
import sys
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch

Row = dict[str, Any]


def parser_for(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--json", type=_output, metavar="FILE", help="also write the results here")
    parser.add_argument("--tiny", action="store_true", help="only check that it runs, on toy sizes")
    return parser


def add_names(parser: argparse.ArgumentParser, flag: str, known: Collection[str], default: Any) -> None:
    text = f"any of {', '.join(known)} (default: {' '.join(default)})"
    parser.add_argument(flag, nargs="+", choices=known, default=list(default), metavar="NAME", help=text)


def positive(text: str) -> int:
    if not text.strip().isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above zero")
    return int(text)


def _output(text: str) -> Path:
    """Checked before the run, so that no result is lost to a typing error."""
    path = Path(text).expanduser()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise argparse.ArgumentTypeError(f"can't make the folder of {path}: {error}") from None
    if path.is_dir():
        raise argparse.ArgumentTypeError(f"{path} is a folder")
    return path


def progress(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def machine(device: str = "cpu") -> str:
    named = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    hardware = f"{len(os.sched_getaffinity(0))} cores of {named[1] if named else platform.machine()}"
    if device == "cuda":
        hardware = f"{torch.cuda.device_count()} of {torch.cuda.get_device_name()}, {hardware}"
    return f"{hardware}, torch {torch.__version__}"


def print_table(rows: list[Row], columns: dict[str, tuple[str, str]]) -> None:
    """`columns` maps a key of the rows to its heading and its format. A missing value is left blank."""
    cells = [[heading for heading, _ in columns.values()]]
    for row in rows:
        cells.append([format(row[key], spec) if key in row else "" for key, (_, spec) in columns.items()])
    widths = [max(4, *map(len, column)) for column in zip(*cells, strict=True)]
    numeric = [bool(spec) for _, spec in columns.values()]
    cells.insert(
        1, ["-" * (width - right) + ":" * right for width, right in zip(widths, numeric, strict=True)]
    )
    for line in cells:
        padded = (c.rjust(w) if n else c.ljust(w) for c, w, n in zip(line, widths, numeric, strict=True))
        print(f"| {' | '.join(padded)} |")


def report(
    args: argparse.Namespace,
    rows: list[Row],
    columns: dict[str, tuple[str, str]],
    device: str = "cpu",
    more: dict[str, tuple[list[Row], dict[str, tuple[str, str]]]] | None = None,
) -> None:
    """`more` has further tables, by their key in the JSON."""
    hardware, tables = machine(device), {"rows": (rows, columns), **(more or {})}
    print(f"\n{hardware}{'. Toy sizes: these figures mean nothing.' if args.tiny else ''}")
    for table in tables.values():
        print()
        print_table(*table)
    if args.json:
        options = {name: value for name, value in vars(args).items() if name != "json"}
        result = {"benchmark": Path(sys.argv[0]).stem, "machine": hardware, "options": options}
        result |= {key: table[0] for key, table in tables.items()}
        args.json.write_text(json.dumps(result, indent=1) + "\n")
