"""Compile a .onnx or .tflite model to one object file and a C header."""

from __future__ import annotations

import argparse
import re
from pathlib import Path

from lowp._bench.feeds import parse_size
from lowp._model_files import open_session
from lowp._spec.checks import check_integer
from lowp._storage import replacing


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a .onnx or .tflite file")
    parser.add_argument("-o", "--output", required=True, metavar="DIR", help="the folder for NAME.o and NAME.h")
    parser.add_argument("--name", default="net", help="starts each C name; default: net")
    parser.add_argument("--target", help="x86_64-linux-gnu or aarch64-linux-gnu; default: this machine's")
    parser.add_argument(
        "--kernel", help="such as neon_dot; default: this machine's, or neon or avx2 for another architecture"
    )
    parser.add_argument(
        "--size", action="append", metavar="NAME=128", help="a free size, or a whole shape as in INPUT=1x128"
    )
    parser.add_argument("--threads", type=int, default=4, help="the most that NAME_run_threads may use; default: 4")


def run(args: argparse.Namespace) -> None:
    from lowp._cpu.runtime.threads import MAX_THREADS
    from lowp._export.build import build
    from lowp._export.graph import fixed_graph
    from lowp._export.targets import choose_target

    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", args.name):
        raise ValueError(f"--name must be a letter and then letters, digits or _, as in C, not {args.name!r}")
    threads = check_integer("--threads", args.threads, (1, MAX_THREADS))
    target = choose_target(args.target, args.kernel)
    sizes = dict(map(parse_size, args.size or ()))
    graph = fixed_graph(open_session(args.model), sizes)
    exported = build(graph, target, args.name, threads, Path(args.model).name)

    folder = Path(args.output)
    folder.mkdir(parents=True, exist_ok=True)
    object_path, header_path = folder / f"{args.name}.o", folder / f"{args.name}.h"
    with replacing(object_path) as object_file, replacing(header_path) as header:
        object_file.write(exported.object_file)
        object_file.flush()  # so that a full disk shows before either file is replaced
        header.write(exported.header.encode())
    print(f"{object_path}: {len(exported.object_file):,} bytes, for {target.triple} and {target.kernel.name}")
    print(f"{header_path}: a workspace of {exported.interface.workspace_bytes:,} bytes")
