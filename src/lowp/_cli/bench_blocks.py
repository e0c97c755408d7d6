"""`lowp bench --bits`: products with block weights."""

from __future__ import annotations

import argparse
import json
import re
from importlib.metadata import version
from typing import Any

from tqdm import tqdm

import lowp
from lowp._bench.blocks import PEERS, SHAPES, BlockLayer, race
from lowp._bench.race import summarize
from lowp._cli import bench_options
from lowp._cpu import choose_kernel, host
from lowp._spec.blocks import RUN


def _sizes(text: str) -> tuple[int, int, int]:
    found = re.fullmatch(r"([1-9]\d*)x([1-9]\d*)x([1-9]\d*)", text)
    if not found or int(found[2]) % RUN:
        raise ValueError(f"with --bits, a shape must be MxKxN with K a multiple of {RUN}, not {text!r}")
    return int(found[1]), int(found[2]), int(found[3])


def _choose_peers(requested: str | None, bits: int) -> list[str]:
    able = [name for name, peer in PEERS.items() if bits in peer.bits]
    if requested is None:
        return [name for name in able if PEERS[name].is_installed]
    names = bench_options.named_peers(requested, able)
    for name in names:
        if not PEERS[name].is_installed:
            raise ValueError(f"--peers {name} needs `pip install {' '.join(PEERS[name].packages)}`")
    return names


def _measure(args: argparse.Namespace) -> dict[str, Any]:
    shapes, peers = {text: _sizes(text) for text in args.shapes or SHAPES}, _choose_peers(args.peers, args.bits)
    threads, rounds, rows = bench_options.threads(args), bench_options.rounds(args), list[dict[str, Any]]()
    lowp.set_num_threads(threads)
    for text, (m, k, n) in tqdm(shapes.items(), unit="shape", leave=False):
        results = race(BlockLayer.random(m, k, n, args.bits), peers, threads=threads, rounds=rounds)
        own, *rivals = (result["gops"] for result in results.values())
        rows.append({"shape": text, "results": results, "over_fastest_peer": own / max(rivals) if rivals else None})
    packages = ["numpy", "llvmlite", *(PEERS[name].packages[0] for name in peers)]
    return {
        "cpu": host.description(),
        "kernel": choose_kernel(None).name,
        "threads": threads,
        "bits": args.bits,
        "versions": {"lowp": lowp.__version__} | {name: version(name) for name in packages},
        "shapes": rows,
        "over_fastest_peer": summarize([row["over_fastest_peer"] for row in rows]),
    }


def _print_table(report: dict[str, Any]) -> None:
    print("{cpu}, kernel {kernel}, threads {threads}, {bits}-bit weights".format(**report))
    print(", ".join(f"{name} {number}" for name, number in report["versions"].items()), end="\n\n")
    names = dict.fromkeys(name for row in report["shapes"] for name in row["results"])
    print(f"{'GOPS, GB/s, error':18}", *(f"{name:>21}" for name in names))
    for row in report["shapes"]:
        cells = {name: "{gops:.1f} {gbps:5.1f} {error:6.2%}".format(**found) for name, found in row["results"].items()}
        print(f"{row['shape']:18}", *(f"{cells.get(name, '-'):>21}" for name in names))
    if summary := report["over_fastest_peer"]:
        print("\nlowp over fastest peer: geometric mean {geometric_mean:.2f}, worst {worst:.2f}".format(**summary))


def run(args: argparse.Namespace) -> None:
    report = _measure(args)
    if args.json:
        print(json.dumps(report, indent=1))
    else:
        _print_table(report)
