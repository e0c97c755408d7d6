"""`lowp bench --bits`: products with block weights."""

from __future__ import annotations

import argparse
import re
from typing import Any

from tqdm import tqdm

import lowp
from lowp._bench import environment
from lowp._bench.blocks import PEERS, SHAPES, BlockCase, race
from lowp._bench.race import summarize
from lowp._cli import bench_options
from lowp._spec.blocks import RUN


def _sizes(text: str) -> tuple[int, int, int]:
    found = re.fullmatch(r"([1-9]\d*)x([1-9]\d*)x([1-9]\d*)", text)
    if not found or int(found[2]) % RUN:
        raise ValueError(f"with --bits, a shape must be MxKxN with K a multiple of {RUN}, not {text!r}")
    return int(found[1]), int(found[2]), int(found[3])


def _measure(args: argparse.Namespace) -> dict[str, Any]:
    shapes = {text: _sizes(text) for text in args.shapes or SHAPES}
    lacks = {name: environment.lacking(*peer.packages) for name, peer in PEERS.items() if args.bits in peer.bits}
    peers = bench_options.choose_peers(args.peers, lacks)
    threads = bench_options.threads(args)
    rounds = bench_options.rounds(args)
    rows: list[dict[str, Any]] = []
    lowp.set_num_threads(threads)
    for text, (m, k, n) in tqdm(shapes.items(), unit="shape", leave=False):
        results = race(BlockCase.random(m, k, n, args.bits), peers, threads=threads, rounds=rounds)
        own, *rivals = (result["gops"] for result in results.values())
        rows.append({"shape": text, "results": results, "over_fastest_peer": own / max(rivals) if rivals else None})
    return environment.describe(None, threads, (PEERS[name].packages[0] for name in peers)) | {
        "bits": args.bits,
        "shapes": rows,
        "over_fastest_peer": summarize([row["over_fastest_peer"] for row in rows]),
    }


def _print_table(report: dict[str, Any]) -> None:
    bench_options.print_setup(report, f", {report['bits']}-bit weights")
    print()
    names = dict.fromkeys(name for row in report["shapes"] for name in row["results"])
    print(f"{'GOPS, GB/s, error':18}", *(f"{name:>21}" for name in names))
    for row in report["shapes"]:
        cells = {name: "{gops:.1f} {gbps:5.1f} {error:6.2%}".format(**found) for name, found in row["results"].items()}
        print(f"{row['shape']:18}", *(f"{cells.get(name, '-'):>21}" for name in names))
    print()
    bench_options.print_lead(report)


def run(args: argparse.Namespace) -> None:
    bench_options.show(args, _measure(args), _print_table)
