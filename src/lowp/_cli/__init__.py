"""The `lowp` command. Each subcommand is a module with `add_arguments` and `run`; its docstring is its help."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

import lowp
from lowp._cli import bench, check, demo, dump, export, info, matmul, run

_COMMANDS = {
    "demo": demo,
    "info": info,
    "run": run,
    "dump": dump,
    "check": check,
    "export": export,
    "matmul": matmul,
    "bench": bench,
}
_FAILED = 1
_MISUSED = 2
_INTERRUPTED = 130
_FAILURES = ImportError, IndexError, MemoryError, OSError, OverflowError, RuntimeError, TypeError, ValueError


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(_MISUSED, f"{self.prog}: {message}; see `{self.prog} --help`\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="lowp", description=lowp.__doc__)
    parser.add_argument("--version", action="version", version=f"lowp {lowp.__version__}")
    commands = parser.add_subparsers(dest="command", title="commands")
    for name, command in _COMMANDS.items():
        command.add_arguments(commands.add_parser(name, help=command.__doc__, description=command.__doc__))
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs a command line and gives its exit status. A failure is one line on stderr."""
    parser = _parser()
    args = parser.parse_args(arguments)
    if args.command is None:
        parser.print_help()
        return 0
    try:
        _COMMANDS[args.command].run(args)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:  # the reader, such as `head`, has left; Python would complain again as it exits
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _FAILED
    except _FAILURES as error:
        print(f"lowp {args.command}:", *(str(error) or type(error).__name__).split(), file=sys.stderr)
        return _FAILED
    return 0
