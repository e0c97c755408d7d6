"""Times exported models beside their sessions, on this machine's kernel or on LOWP_KERNEL. It needs cc and OpenMP.

    python benchmarks/exported.py mobilenet_v2.tflite minilm.onnx --size sequence_length=128 --threads 2

Both are called from Python, in turns, and each figure is the least of the rounds' means.
"""

from __future__ import annotations

import argparse
import ctypes
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

import lowp
from lowp._bench.feeds import Sizes, parse_size, random_feeds, size_names
from lowp._cpu import memory
from lowp._export.build import build
from lowp._export.graph import fixed_graph
from lowp._export.targets import choose_target
from lowp._model_files import open_session

ROUNDS, ROUND_SECONDS = 9, 0.1
PAUSE_SECONDS = 0.05  # for the other side's idle threads to stop spinning
CALLER = """
#include "net.h"
static void parallel(void *context, int count, void (*work)(void *, int), void *job) {
    #pragma omp parallel for schedule(static, 1) num_threads(THREADS)
    for (int i = 0; i < count; i++) work(job, i);
}
static void **a;
long workspace_bytes(void) { return NET_THREADS_WORKSPACE_BYTES(THREADS); }
void bind_arrays(void **arrays) { a = arrays; }
int run(void) { return THREADS > 1 ? net_run_threads(ARRAYS, THREADS, parallel, 0) : net_run(ARRAYS); }
"""


def link(folder: Path, arrays: int, threads: int) -> ctypes.CDLL:
    (folder / "caller.c").write_text(CALLER)
    macros = f"-DTHREADS={threads}", "-DARRAYS=" + ",".join(f"a[{number}]" for number in range(arrays))
    command = ["cc", "-O2", "-fopenmp", "-shared", "-fPIC", *macros, "caller.c", "net.o", "-o", "net.so"]
    subprocess.run(command, cwd=folder, check=True)
    return ctypes.CDLL(str(folder / "net.so"))


def mean_seconds(call: Callable[[], object]) -> float:
    time.sleep(PAUSE_SECONDS)
    start, calls = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < ROUND_SECONDS:
        call()
        calls += 1
    return elapsed / calls


def compare(path: Path, sizes: Sizes, threads: int, folder: Path) -> str:
    session = open_session(path)
    sizes = {name: size for name, size in sizes.items() if name in size_names(session.get_inputs())}
    graph = fixed_graph(session, sizes)
    exported = build(graph, choose_target(None, None), "net", threads, path.name)
    (folder / "net.o").write_bytes(exported.object_file)
    (folder / "net.h").write_text(exported.header)

    feeds = random_feeds(graph.inputs, {}, seed=0)
    expected = session.run(None, feeds)
    results = [np.empty_like(y) for y in expected]
    library = link(folder, len(feeds) + len(results) + 1, threads)
    workspace = memory.empty(library.workspace_bytes())
    addresses = np.array([array.ctypes.data for array in (*feeds.values(), *results, workspace)], np.uintp)
    library.bind_arrays(addresses.ctypes)
    library.net_reset(workspace.ctypes)
    if library.run() or [y.tobytes() for y in results] != [y.tobytes() for y in expected]:
        raise SystemExit(f"{path.name}: the exported model differs from its session")

    rounds = [(mean_seconds(partial(session.run, None, feeds)), mean_seconds(library.run)) for _ in range(ROUNDS)]
    in_session, in_object = np.min(rounds, axis=0)
    times = f"{1000 * in_session:12.4f}{1000 * in_object:12.4f}{in_session / in_object:8.2f}"
    return f"{times}{len(exported.object_file):14,}{workspace.nbytes:12,}  {path.name}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--size", action="append", default=[], type=parse_size, help="as for lowp export")
    parser.add_argument("--threads", type=int, default=1)
    args = parser.parse_args()
    lowp.set_num_threads(args.threads)
    print(f"{'session ms':>12}{'object ms':>12}{'gain':>8}{'object bytes':>14}{'workspace':>12}")
    for path in args.models:
        with tempfile.TemporaryDirectory() as folder:
            print(compare(path, dict(args.size), args.threads, Path(folder)))


if __name__ == "__main__":
    main()
