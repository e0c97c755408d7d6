"""Time lowp on your shapes, beside NumPy and whichever other 8-bit libraries are installed."""

from __future__ import annotations

import argparse
import json
import os
from importlib.metadata import version
from typing import Any

from tqdm import tqdm

import lowp
from lowp._bench.layer import CONV_SHAPES, DENSE_SHAPES, SHAPE_FORMS, Shape
from lowp._bench.peers import PEERS
from lowp._bench.race import lead, race, summarize
from lowp._cli import bench_gpu
from lowp._cpu import choose_kernel, host, peak_gops
from lowp._spec.checks import check_choice, check_integer

_DEFAULT_ROUNDS = 7
_CPU_FLAGS = ("conv", "threads", "kernel", "peers", "rounds")
_LEADS = {"over_fastest_exact_peer": True, "over_fastest_peer": False}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("shapes", nargs="*", metavar="SHAPE", help=f"{SHAPE_FORMS}; default: the standard products")
    parser.add_argument("--conv", action="store_true", default=None, help="time the standard convolutions")
    parser.add_argument("--threads", type=int, help="for every library; default: 1")
    parser.add_argument("--kernel", help="one that `lowp info` lists; avx2 also holds fbgemm and onednn to AVX2")
    parser.add_argument("--peers", help=f"`none`, or some of {','.join(PEERS)}; default: those installed")
    parser.add_argument("--rounds", type=int, help=f"how many turns each library gets; default: {_DEFAULT_ROUNDS}")
    parser.add_argument("--gpu", action="store_true", help="time lowp.gpu instead, with transfers shown apart")
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")


def _choose_peers(requested: str | None, held_to_avx2: bool) -> list[str]:
    if requested is None:
        return [name for name, peer in PEERS.items() if peer.is_usable and (peer.avx2_setting or not held_to_avx2)]
    names = [] if requested == "none" else list(dict.fromkeys(name.strip() for name in requested.split(",")))
    for name in names:
        check_choice("each of --peers", name, list(PEERS))
        if not (peer := PEERS[name]).is_usable:
            cpu = " on an x86 CPU" if peer.x86_only else ""
            raise ValueError(f"--peers {name} needs `pip install {' '.join(peer.packages)}`{cpu}")
    return names


def _measure(shapes: list[Shape], args: argparse.Namespace) -> dict[str, Any]:
    cores, kernel = host.usable_cores(), choose_kernel(args.kernel).name
    threads = check_integer(
        "--threads, given the usable cores,", 1 if args.threads is None else args.threads, (1, cores)
    )
    rounds = check_integer("--rounds", _DEFAULT_ROUNDS if args.rounds is None else args.rounds, (1, 1000))
    held_to_avx2 = args.kernel == "avx2" and lowp.kernels()[0] != "avx2"
    peers = _choose_peers(args.peers, held_to_avx2)
    if held_to_avx2:
        os.environ.update({setting: "AVX2" for name in peers if (setting := PEERS[name].avx2_setting)})
    lowp.set_num_threads(threads)

    results, peak = [], 0.0
    for shape in tqdm(shapes, unit="shape", leave=False):
        results.append(race(shape, peers, kernel=args.kernel, threads=threads, rounds=rounds))
        peak = max(peak, peak_gops(kernel))  # like the contenders, the limit keeps its best turn
    rows = [
        {"shape": shape.name, "share_of_limit": found["lowp"]["gops"] / (peak * threads), "results": found}
        | {name: lead(found, exact_only=exact_only) for name, exact_only in _LEADS.items()}
        for shape, found in zip(shapes, results, strict=True)
    ]
    packages = ["numpy", "llvmlite", *(PEERS[name].packages[0] for name in peers)]
    return {
        "cpu": host.description(),
        "kernel": kernel,
        "threads": threads,
        "limit_gops": peak * threads,
        "versions": {"lowp": lowp.__version__} | {name: version(name) for name in packages},
        "shapes": rows,
    } | {name: summarize([row[name] for row in rows]) for name in _LEADS}


def _cell(result: dict[str, Any] | None) -> str:
    return f"{'- ':>9}" if result is None else f"{result['gops']:8.1f}{' ' if result['exact'] else '*'}"


def _print_table(report: dict[str, Any]) -> None:
    print("{cpu}, kernel {kernel}, threads {threads}, limit {limit_gops:.0f} GOPS".format(**report))
    print(", ".join(f"{name} {number}" for name, number in report["versions"].items()), end="\n\n")
    rows = report["shapes"]
    _, *others = dict.fromkeys(name for row in rows for name in row["results"])
    print(f"{'GOPS':20}{'lowp':>8}  of limit", *(f"{name:>8} " for name in others))
    for row in rows:
        cells = (_cell(row["results"].get(name)) for name in others)
        print(f"{row['shape']:20}{_cell(row['results']['lowp'])}{row['share_of_limit']:9.0%}", *cells)
    print()
    if "numpy" in others:
        print("numpy is a float32 product, with no output stage.")
    if all(result["exact"] for row in rows for result in row["results"].values()):
        print("Every result is exact.")
    else:
        print("* marks a wrong result.")
    for name in _LEADS:
        if summary := report[name]:
            print(
                f"lowp {name.replace('_', ' ')}:",
                "geometric mean {geometric_mean:.2f}, worst {worst:.2f}".format(**summary),
            )


def run(args: argparse.Namespace) -> None:
    if args.gpu:
        if given := [f"--{name}" for name in _CPU_FLAGS if getattr(args, name) is not None]:
            raise ValueError(f"--gpu times products on the GPU alone; leave out {' and '.join(given)}")
        report = bench_gpu.measure([Shape.parse(text) for text in args.shapes or bench_gpu.SHAPES])
    else:
        texts = args.shapes + (CONV_SHAPES if args.conv else []) or DENSE_SHAPES
        report = _measure([Shape.parse(text) for text in texts], args)
    if args.json:
        print(json.dumps(report, indent=1))
    else:
        (bench_gpu.print_table if args.gpu else _print_table)(report)
    if not args.gpu and (wrong := [row["shape"] for row in report["shapes"] if not row["results"]["lowp"]["exact"]]):
        raise RuntimeError(f"lowp's result is wrong at {', '.join(wrong)}; please report this bug, with `lowp info`")
