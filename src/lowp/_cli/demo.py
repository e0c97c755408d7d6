"""Run a quantized layer, check every bit of it, and time it beside NumPy."""

from __future__ import annotations

import argparse

import numpy as np
from threadpoolctl import threadpool_limits

import lowp
from lowp._bench.contenders import on_lowp, on_numpy
from lowp._bench.turns import best_seconds
from lowp._bench.workload import ProductShape, Workload
from lowp._cpu import host

_SHAPE = "128x384x1536"  # MiniLM's largest layer, on 128 tokens
_ROUNDS = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The demo has no options."""


def run(args: argparse.Namespace) -> None:
    layer = Workload.random(ProductShape.parse(_SHAPE))
    plan = lowp.explain(layer.a, layer.b)
    print(f"Workload   {_SHAPE} in int8, with a zero point, a bias and a scale per channel")
    print(f"Kernel  {plan.kernel} on {host.description()}, {plan.threads} thread{'s' * (plan.threads > 1)}", flush=True)

    prepared = on_lowp(layer, None)
    prepared.run()
    expected = layer.expected(np.int64)
    if wrong := np.count_nonzero(prepared.read() != expected):
        raise RuntimeError(f"{wrong} results differ from int64 NumPy; please report this bug, with `lowp info`")
    print(f"Check   exact: all {expected.size:,} results equal int64 NumPy, bit for bit\n", flush=True)

    runs = {"lowp int8": prepared.run}
    runs |= {f"NumPy {dtype.__name__}": on_numpy(layer, dtype).run for dtype in (np.float32, np.int32)}
    with threadpool_limits(plan.threads, "blas"):
        seconds = best_seconds(runs, _ROUNDS, rival_pools=plan.threads > 1)
    for name, taken in seconds.items():
        comparison = "" if name == "lowp int8" else f"   lowp is {taken / seconds['lowp int8']:.1f}x as fast"
        print(f"{name:14}{taken * 1e3:9.3f} ms{layer.operations / taken / 1e9:9.1f} GOPS{comparison}")
