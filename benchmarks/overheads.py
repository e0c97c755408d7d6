"""What lowp loses to everything but multiplying: threads, packing, stages, calls and start-up.

Each line is a ratio of two times taken in turns. Run it with nothing else running.
"""

import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context

import numpy as np

import lowp
from lowp._cpu import choose_kernel, peak_gops

Run = Callable[[], object]
LARGE = 1024, 1024, 1024
FIRST_PRODUCT = "import lowp, numpy; a = numpy.ones((64, 64), numpy.int8); lowp.matmul(a, a)"


def best_seconds(*runs: Run, rounds: int = 40) -> list[float]:
    """Each run's best time for one call, from turns of about 5 ms."""
    best = [math.inf] * len(runs)
    for _ in range(rounds):
        for index, run in enumerate(runs):
            calls, start = max(1, int(0.005 / best[index])), time.perf_counter()
            for _ in range(calls):
                run()
            best[index] = min(best[index], (time.perf_counter() - start) / calls)
    return best


def products(m: int, k: int, n: int, fixed_point: bool = False, transposed: bool = False) -> tuple[Run, Run]:
    """A layer with a bias and per-channel scales: prepared, and through `matmul`."""
    rng = np.random.default_rng(0)
    a, b = rng.integers(-128, 128, (m, k), np.int8), rng.integers(-127, 128, (k, n), np.int8)
    b, out = np.asfortranarray(b) if transposed else b, np.empty((m, n), np.int8)
    scale = rng.uniform(0.5, 1, n) / (137 * k**0.5)
    stage = (lowp.FixedPoint.from_scale if fixed_point else lowp.FloatScale)(scale, zero_point=5)
    bias = rng.integers(-2000, 2000, n, np.int32)
    layer = lowp.prepare(b, a_zero_point=-3, bias=bias, output=stage)
    return lambda: layer(a, out=out), lambda: lowp.matmul(a, b, a_zero_point=-3, bias=bias, output=stage, out=out)


def typical_seconds(threads: int, start_at: float, cores: list[int] | None = None) -> float:
    """The large product's median time over a second, beginning at a moment that other processes share."""
    lowp.set_num_threads(threads)
    if cores:  # only after lowp has counted its cores, so that its threads really do share one
        lowp.explain(lowp.Spec((1, 1), np.int8), lowp.Spec((1, 1), np.int8))
        os.sched_setaffinity(0, cores)
    run, times = products(*LARGE)[0], []
    time.sleep(max(0, start_at - time.time()))
    while time.time() < start_at + 1:
        times += best_seconds(run, rounds=1)
    return float(np.median(times))


def in_processes(count: int, threads: int, cores: list[int] | None = None) -> float:
    """Large products a second, over `count` processes at once."""
    with ProcessPoolExecutor(count, get_context("spawn")) as pool:
        start_at = time.time() + 2
        runs = [pool.submit(typical_seconds, threads, start_at, cores) for _ in range(count)]
        return sum(1 / run.result() for run in runs)


def start_up(program: str, warm_cache: str | None) -> None:
    with tempfile.TemporaryDirectory() as empty:
        subprocess.run(
            [sys.executable, "-c", program], env=os.environ | {"LOWP_CACHE_DIR": warm_cache or empty}, check=True
        )


def report(what: str, ratio: float) -> None:
    print(f"{what:72}{ratio:6.2f}", flush=True)


def main() -> None:
    lowp.set_num_threads(1)
    run = products(*LARGE)[0]
    turns = [(peak_gops(), *best_seconds(run, rounds=10)) for _ in range(20)]
    peak, large = max(peak for peak, _ in turns), min(seconds for _, seconds in turns)
    print(f"{choose_kernel(None).name}: the instruction limit is {peak:.0f} GOPS")
    report("1024x1024x1024: share of that limit", 2 * np.prod(LARGE) / large / 1e9 / peak)

    for shape in LARGE, (1, 1024, 1024), (1, 4096, 4096):
        for transposed in False, True:
            prepared, direct = best_seconds(*products(*shape, transposed=transposed))
            name = "x".join(map(str, shape)) + (", B transposed" if transposed else "")
            report(f"{name}: matmul's speed over a prepared layer's", prepared / direct)

    floating, fixed = best_seconds(*(products(128, 384, 1536, fixed_point)[0] for fixed_point in (False, True)))
    report("128x384x1536: FixedPoint's speed over FloatScale's", floating / fixed)

    a, b = np.ones((1, 16), np.int8), np.ones((16, 16), np.int8)
    ours, numpys = best_seconds(partial(lowp.prepare(b), a), partial(np.matmul, a.astype("f"), b.astype("f")))
    report(f"1x16x16: a prepared call's speed over np.matmul's ({ours * 1e6:.2f} us)", numpys / ours)

    setups = {"one": (1, 1), "gain from two threads": (1, 2), "gain from two independent processes": (2, 1)}
    if sys.platform == "linux":
        setups["two threads' speed on one core"] = 1, 2, [min(os.sched_getaffinity(0))]
    one, *others = np.max([[in_processes(*setup) for setup in setups.values()] for _ in range(3)], axis=0)
    for name, speed in zip(list(setups)[1:], others, strict=True):
        report(f"1024x1024x1024: {name}", speed / one)

    with tempfile.TemporaryDirectory() as cache:
        programs = ("import numpy", cache), (FIRST_PRODUCT, cache), (FIRST_PRODUCT, None)
        numpy, warm, cold = best_seconds(*(partial(start_up, *program) for program in programs), rounds=7)
    report(f"import and a first product, warm cache: time over numpy's ({warm:.2f} s)", warm / numpy)
    report(f"import and a first product, cold cache: time over numpy's ({cold:.2f} s)", cold / numpy)


if __name__ == "__main__":
    main()
