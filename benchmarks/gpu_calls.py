"""Compares the host's time for a repeated lowp.gpu call with that of an earlier commit.

    python benchmarks/gpu_calls.py [COMMIT] [--rounds 3]

Operands are 32x32 and on the device. A time is the calling thread's CPU time for one call in a burst, with the wait
that ends the burst; a software GPU works on other threads. The two versions take turns, each in a fresh process, and
keep their best. LOWP_GPU_BACKEND picks the back end. The exit status is 1 if any call takes over a quarter of its
earlier time.
"""

from __future__ import annotations

import argparse
import io
import json
import os
import subprocess
import sys
import tarfile
import tempfile
import time
from functools import partial
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
MOST_SHARE = 0.25
BURST = 320


def microseconds() -> dict[str, float]:
    """It uses only public names, so that it runs on any commit."""
    import numpy as np

    import lowp
    import lowp.gpu

    def burst(call) -> float:
        start = time.thread_time()
        for _ in range(BURST):
            result = call()
        np.asarray(result)
        return 1e6 * (time.thread_time() - start) / BURST

    times = {}
    for dtype in ("float32", "float16", "int8"):
        x = lowp.gpu.array(np.ones((32, 32), dtype))
        terms = {"a_zero_point": 3, "bias": np.arange(32), "output": lowp.FixedPoint.from_scale(0.01)}
        terms = terms if dtype == "int8" else {}
        calls = {"matmul": partial(lowp.gpu.matmul, x, x, **terms), "layer": partial(lowp.gpu.prepare(x, **terms), x)}
        for name, call in calls.items():
            np.asarray(call())
            times[f"{dtype} {name}"] = min(burst(call) for _ in range(3))
    return times


def in_child(source: Path) -> dict[str, float]:
    command = [sys.executable, __file__, "--child"]
    return json.loads(subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(source)}))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("commit", nargs="?", default="31de5b5", help="to compare with (default: %(default)s)")
    parser.add_argument("--rounds", type=int, default=3, help="turns for each version (default: %(default)s)")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        print(json.dumps(microseconds()))
        return 0

    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", args.commit, "src"], cwd=ROOT)
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(folder, filter="data")
        rounds = [(in_child(Path(folder, "src")), in_child(ROOT / "src")) for _ in range(args.rounds)]

    print(f"{'us per call':16}{args.commit:>10}{'now':>10}{'share':>8}")
    shares = []
    for name in rounds[0][0]:
        before, now = (min(times[name] for times in version) for version in zip(*rounds, strict=True))
        shares.append(now / before)
        print(f"{name:16}{before:10.1f}{now:10.1f}{shares[-1]:8.2f}")
    return int(max(shares) > MOST_SHARE)


if __name__ == "__main__":
    sys.exit(main())
