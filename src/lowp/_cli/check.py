"""Compare each layer of a model with a device or the installed runtimes, and name the cause of any difference."""

from __future__ import annotations

import argparse
import json
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from lowp._bench import environment
from lowp._bench.runtimes import RUNTIMES
from lowp._cli import bench_models, inputs
from lowp._diagnosis.report import runs
from lowp._diagnosis.roundings import ROUNDINGS
from lowp._graph.session import Port
from lowp._model_files import open_session

_NAME_END = 20  # characters kept at each end of a long name
_ANSWERS = {True: "yes", False: "no", None: "?"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a .onnx or .tflite file")
    parser.add_argument("--input", action="append", help="in place of random values: FILE, NAME=FILE or X.npz")
    parser.add_argument("--device", metavar="DIR", help="a device's outputs for --input, named as by `lowp dump`")
    inputs.add_conversions(parser)
    parser.add_argument("--size", action="append", metavar="NAME=N", help="a free size, or an input's shape")
    parser.add_argument(
        "--peers",
        help=f"some of {','.join(bench_models.PEERS)}, or none; default: those installed, or none with --device",
    )
    parser.add_argument("--json", action="store_true", help="JSON instead of a table")


def _causes(causes: list[str]) -> str:
    by_fault: dict[str, list[str]] = {}
    for rounding, plus, fault in (cause.partition("+") for cause in causes):
        by_fault.setdefault(plus + fault, []).append(rounding)
    names = (("any" if len(some) == len(ROUNDINGS) else "/".join(some)) + fault for fault, some in by_fault.items())
    return " or ".join(names) or "cause unknown"


def _cell(result: dict[str, Any] | None) -> str:
    if result is None:
        return "-"
    if not result["differing"]:
        return "0, from its own wrong input" if result.get("inputs") == "device" else "0"
    channels = f" in channels {runs(result['channels'])}" if result["channels"] else ""
    return f"{result['differing']:,} by up to {result['largest']}{channels}: {_causes(result['causes'])}"


def _printable(text: str) -> str:
    return text if text.isprintable() else repr(text)


def _labels(names: list[str]) -> list[str]:
    """A long name loses its middle, unless that is all that tells it from another."""
    short = {name: min(name, f"{name[:_NAME_END]}...{name[-_NAME_END:]}", key=len) for name in names}
    uses = Counter(short.values())
    return [short[name] if uses[short[name]] == 1 else name for name in names]


def _compared(rows: list[dict[str, Any]], peer: str) -> int:
    return sum(bool(row["outputs"]) and peer in row["results"] for row in rows)


def _print_table(rows: list[dict[str, Any]], peers: list[str]) -> None:
    lines = [["layer", "operator", "outputs", "saturates", "wraps", *(f"differ on {peer}" for peer in peers)]]
    for row, label in zip(rows, _labels([_printable(row["name"]) for row in rows]), strict=True):
        wraps = f"channels {runs(row['wrapping_channels'])}" if row["wrapping_channels"] else _ANSWERS[row["can_wrap"]]
        is_plain = row["can_wrap"] is None and "place" in row  # an operator that is no product
        outputs = "?" if row["outputs"] is None else f"{row['outputs']:,}"
        cells = [label, row["operator"], outputs, *(["-", "-"] if is_plain else [_ANSWERS[row["can_saturate"]], wraps])]
        lines.append(cells + [_cell(row["results"].get(peer)) for peer in peers])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(map(str.ljust, line, widths)).rstrip())
    print("\nsaturates: can, on x86 without VNNI. wraps: some input takes a sum past 32 bits.")
    counts = [f"{_compared(rows, peer)} of {len(rows)} layers on {peer}" for peer in peers]
    print(f"Compared {', '.join(counts)}." if peers else "No runtime was compared.")
    for row in rows:
        for runtime, reason in row["refusals"].items():
            print(_printable(f"{row['name']} is not checked on {runtime}: {reason}"))


def _require_results(rows: list[dict[str, Any]], peers: list[str], are_named: bool) -> None:
    """Success must not mean that there was nothing to differ. Each peer that was asked for by name must count."""
    idle = [peer for peer in peers if not _compared(rows, peer)]
    if idle and (are_named or idle == peers):
        nothing, culprits = f"no layer was compared on {' or '.join(idle)}", [*idle, "lowp"]
    elif all(row["can_wrap"] is None and not row["results"] for row in rows):
        nothing, culprits = "no layer was checked", ["lowp"]
    else:
        return
    reasons = (
        f"{row['name']!r} on {n}: {row['refusals'][n]}" for n in culprits for row in rows if n in row["refusals"]
    )
    raise RuntimeError(f"{nothing}; {_printable(next(reasons, 'they have no outputs for these inputs'))}")


def _feeds(args: argparse.Namespace, fixed: Collection[str]) -> inputs.Feeds:
    def read(texts: Sequence[str], ports: Sequence[Port], shapes: Any) -> inputs.Feeds:
        given = inputs.one_run(inputs.read(texts, ports, shapes, args))
        if args.device is not None and (missing := [port.name for port in ports if port.name not in {*given, *fixed}]):
            raise ValueError(f"--device needs every input that the device ran on; add --input for {missing}")
        return given

    (case,) = bench_models.cases([args.model], args.size or (), args.input or (), read)
    return dict(case.feeds(1))


def run(args: argparse.Namespace) -> None:
    from lowp._check import compare
    from lowp._cli import check_device

    path, session = Path(args.model), open_session(args.model)
    if not session.lowp_nodes and args.device is None:
        raise ValueError(f"{args.model!r} has no product or convolution of integers to check; quantize it first")
    chosen = bench_models.choose_runtimes(args.peers if args.device is None else args.peers or "none")
    suffix = path.suffix.lower()
    peers = [name for name in chosen if suffix in RUNTIMES[name].suffixes]
    if args.peers and (unfit := [name for name in chosen if name not in peers]):
        raise ValueError(f"--peers {unfit[0]} does not read {path.suffix} files; leave it out")
    feeds = _feeds(args, session._fixed)
    on_device = None if args.device is None else check_device.rows(args.model, feeds, args.device)
    rows = compare.layers(path, session, feeds, peers)
    rows = rows if on_device is None else check_device.merged(on_device, rows)
    runtimes = peers if on_device is None else [check_device.DEVICE, *peers]
    faulty = check_device.differing(rows)
    if args.json:
        versions = environment.versions(RUNTIMES[name].package for name in peers)
        first = {} if on_device is None else {"first_difference": faulty[0]["name"] if faulty else None}
        print(json.dumps({"model": args.model, "versions": versions, **first, "layers": rows}, indent=1))
    else:
        _print_table(rows, runtimes)
        if faulty:
            check_device.print_first(faulty[0])
    if faulty:
        cause = _causes(faulty[0]["results"][check_device.DEVICE]["causes"])
        count = f"{len(faulty)} of {_compared(rows, check_device.DEVICE)} layers differ on the device"
        raise RuntimeError(f"{count}; the first is {faulty[0]['name']!r}: {cause}")
    if far := [row["name"] for row in rows if any(result["largest"] > 1 for result in row["results"].values())]:
        raise RuntimeError(f"{len(far)} of {len(rows)} layers differ by more than one code; the first is {far[0]!r}")
    if not runtimes and args.peers != "none":
        packages = [RUNTIMES[name].package for name in bench_models.PEERS if suffix in RUNTIMES[name].suffixes]
        raise RuntimeError(
            f"nothing was compared, since no installed runtime reads {suffix} files; "
            f"run `pip install {packages[0]}`, or pass --peers none to check only for saturation and wrapping"
        )
    _require_results(rows, runtimes, are_named=bool(args.peers))
