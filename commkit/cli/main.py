"""Parses the command line, and turns errors into one line."""

import argparse
import sys
from collections.abc import Sequence

from commkit.cli import bench, build, doctor, explain, tune
from commkit.errors import CommError
from commkit.testing import RankError
from commkit.version import __version__


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="commkit", description="Collectives for LLM inference.")
    parser.add_argument("--version", action="version", version=f"commkit {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for module in (bench, doctor, explain, tune, build):
        name = module.__name__.rpartition(".")[2]
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    args = parser.parse_args(argv)
    try:
        return int(args.run(args))
    except (CommError, RankError, ValueError, OSError, argparse.ArgumentTypeError) as error:
        print(f"commkit {args.command}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
