"""The flags that every race on the CPU takes."""

from __future__ import annotations

import argparse
from collections.abc import Sequence

from lowp._cpu import host
from lowp._spec.checks import check_choice, check_integer

_DEFAULT_ROUNDS = 7


def add_arguments(parser: argparse.ArgumentParser, peers: str) -> None:
    parser.add_argument("--threads", type=int, help="for every library; default: 1")
    parser.add_argument("--peers", help=f"`none`, or some of {peers}; default: those installed")
    parser.add_argument("--rounds", type=int, help=f"how many turns each library gets; default: {_DEFAULT_ROUNDS}")
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    parser.add_argument(
        "--load",
        action="store_true",
        default=None,
        help="add each model's load time and peak memory, in fresh processes",
    )


def threads(args: argparse.Namespace) -> int:
    wanted = 1 if args.threads is None else args.threads
    return check_integer("--threads, given the usable cores,", wanted, (1, host.usable_cores()))


def rounds(args: argparse.Namespace) -> int:
    return check_integer("--rounds", _DEFAULT_ROUNDS if args.rounds is None else args.rounds, (1, 1000))


def named_peers(requested: str, known: Sequence[str]) -> list[str]:
    names = [] if requested == "none" else list(dict.fromkeys(name.strip() for name in requested.split(",")))
    for name in names:
        check_choice("each of --peers", name, known)
    return names
