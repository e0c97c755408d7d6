"""Time lowp on your models or shapes, beside whichever other runtimes and 8-bit libraries are installed."""

from __future__ import annotations

import argparse
import os
from collections.abc import Sequence
from typing import Any

from tqdm import tqdm

import lowp
from lowp._bench import environment
from lowp._bench.peers import PEERS
from lowp._bench.race import lead, race, summarize
from lowp._bench.workload import CONV_SHAPES, DENSE_SHAPES, SHAPE_FORMS, ProductShape
from lowp._cli import bench_blocks, bench_gpu, bench_models, bench_options
from lowp._cpu import choose_kernel, peak_gops
from lowp._model_files import is_model

_CPU_FLAGS = ("conv", "threads", "kernel", "peers", "rounds")
_MODEL_FLAGS = ("size", "input", "load")
_LEADS = {"over_fastest_exact_peer": True, "over_fastest_peer": False}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "shapes",
        nargs="*",
        metavar="MODEL|SHAPE",
        help=f".onnx or .tflite files, or else {SHAPE_FORMS}; default: the standard products",
    )
    bench_options.add_arguments(parser, f"{','.join(bench_models.PEERS)} for models, or of {','.join(PEERS)}")
    models = parser.add_argument_group("for models")
    shapes = parser.add_argument_group("for shapes")
    models.add_argument(
        "--size",
        action="append",
        metavar="NAME=N",
        help="a free size, or an input's shape, such as x=1x128; N=8..128 changes with each call; default: 1",
    )
    models.add_argument("--input", action="append", help="in place of random values: X.npy, NAME=X.npy or X.npz")
    shapes.add_argument("--conv", action="store_true", default=None, help="time the standard convolutions")
    shapes.add_argument("--bits", type=int, choices=(4, 8), help="time float rows on weights in blocks of 32")
    shapes.add_argument("--kernel", help="one that `lowp info` lists; avx2 also holds fbgemm and onednn to AVX2")
    shapes.add_argument("--gpu", action="store_true", default=None, help="time lowp.gpu, with transfers shown apart")


def _measure(shapes: list[ProductShape], args: argparse.Namespace) -> dict[str, Any]:
    kernel = choose_kernel(args.kernel).name
    threads = bench_options.threads(args)
    rounds = bench_options.rounds(args)
    held_to_avx2 = args.kernel == "avx2" and lowp.kernels()[0] != "avx2"
    peers = bench_options.choose_peers(args.peers, {name: peer.lacks for name, peer in PEERS.items()})
    if held_to_avx2:
        if args.peers is None:
            peers = [name for name in peers if PEERS[name].avx2_setting]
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
    setup = environment.describe(kernel, threads, (PEERS[name].packages[0] for name in peers))
    leads = {name: summarize([row[name] for row in rows]) for name in _LEADS}
    return {**setup, "limit_gops": peak * threads, "shapes": rows, **leads}


def _cell(result: dict[str, Any] | None) -> str:
    return f"{'- ':>9}" if result is None else f"{result['gops']:8.1f}{' ' if result['exact'] else '*'}"


def _print_table(report: dict[str, Any]) -> None:
    bench_options.print_setup(report, f", limit {report['limit_gops']:.0f} GOPS")
    print()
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
        bench_options.print_lead(report, name)


def _refuse(args: argparse.Namespace, flags: Sequence[str], reason: str) -> None:
    if given := [f"--{name}" for name in flags if getattr(args, name) is not None]:
        raise ValueError(f"{reason}; leave out {' and '.join(given)}")


def run(args: argparse.Namespace) -> None:
    if any(map(is_model, args.shapes)):
        if others := [text for text in args.shapes if not is_model(text)]:
            raise ValueError(
                f"{others[0]!r} is not a .onnx or .tflite file; time models and shapes in separate commands"
            )
        _refuse(
            args, ("conv", "bits", "kernel", "gpu"), "a model runs on the CPU, with the best kernel or LOWP_KERNEL's"
        )
        bench_models.run(bench_models.cases(args.shapes, args.size or (), args.input or ()), args)
        return
    _refuse(args, _MODEL_FLAGS, "no .onnx or .tflite file is given")
    if args.bits:
        _run_blocks(args)
    elif args.gpu:
        _run_gpu(args)
    else:
        _run_shapes(args)


def _run_blocks(args: argparse.Namespace) -> None:
    _refuse(args, ("conv", "kernel", "gpu"), "--bits times products on the CPU, with the best kernel or LOWP_KERNEL's")
    bench_blocks.run(args)


def _run_gpu(args: argparse.Namespace) -> None:
    _refuse(args, _CPU_FLAGS, "--gpu times products on the GPU alone")
    report = bench_gpu.measure([ProductShape.parse(text) for text in args.shapes or bench_gpu.SHAPES])
    bench_options.show(args, report, bench_gpu.print_table)


def _run_shapes(args: argparse.Namespace) -> None:
    texts = args.shapes + (CONV_SHAPES if args.conv else [])
    report = _measure([ProductShape.parse(text) for text in texts or DENSE_SHAPES], args)
    bench_options.show(args, report, _print_table)
    if wrong := [row["shape"] for row in report["shapes"] if not row["results"]["lowp"]["exact"]]:
        raise RuntimeError(f"lowp's result is wrong at {', '.join(wrong)}; please report this bug, with `lowp info`")
