"""The `composable-fsdp` command. Each public module here is one subcommand.

Its docstring is the help. It has `add_arguments(parser)`, and `run(args)`, which returns the exit status.
"""

import argparse
import importlib
import os
import pkgutil
import sys
from collections.abc import Sequence

from .._errors import ShardingError


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="composable-fsdp", description="Tools for sharded training.")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for found in pkgutil.iter_modules(__path__):
        if not found.name.startswith("_"):
            module = importlib.import_module(f"{__name__}.{found.name}")
            text = module.__doc__ or ""
            command = commands.add_parser(found.name, help=text.partition("\n")[0], description=text)
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    try:
        return int(args.run(args))
    except BrokenPipeError:
        # The reader has gone, as `head` does. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (ShardingError, OSError) as error:
        print(f"composable-fsdp: {' '.join(str(error).split())}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
