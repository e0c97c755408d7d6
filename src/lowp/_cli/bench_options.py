"""The flags that every race on the CPU takes, and the lines that every table of one has."""

from __future__ import annotations

import argparse
import json
from collections.abc import Callable, Mapping
from typing import Any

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


def choose_peers(requested: str | None, lacks: Mapping[str, str]) -> list[str]:
    """Those of --peers, or else all that can run. `lacks` has each peer, with what it needs first, if anything."""
    if requested is None:
        return [name for name, needed in lacks.items() if not needed]
    names = [] if requested == "none" else list(dict.fromkeys(name.strip() for name in requested.split(",")))
    for name in names:
        check_choice("each of --peers", name, list(lacks))
        if lacks[name]:
            raise ValueError(f"--peers {name} needs {lacks[name]}")
    return names


def show(args: argparse.Namespace, report: dict[str, Any], print_table: Callable[[dict[str, Any]], None]) -> None:
    if args.json:
        print(json.dumps(report, indent=1))
    else:
        print_table(report)


def print_setup(report: Mapping[str, Any], remark: str = "") -> None:
    print("{cpu}, kernel {kernel}, threads {threads}".format(**report) + remark)
    print(", ".join(f"{name} {number}" for name, number in report["versions"].items()))


def print_lead(report: Mapping[str, Any], key: str = "over_fastest_peer") -> None:
    if lead := report[key]:
        print(f"lowp {key.replace('_', ' ')}: geometric mean {lead['geometric_mean']:.2f}, worst {lead['worst']:.2f}")
