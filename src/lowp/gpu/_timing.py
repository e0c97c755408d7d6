"""Times one product for `lowp bench --gpu`."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

import numpy as np

from lowp._spec.problem import Spec
from lowp.gpu._array import array
from lowp.gpu._choice import current_device
from lowp.gpu._matmul import explain, matmul, prepare

_BURST_SECONDS = 0.02
_MOST_IN_A_BURST = 500


def best_seconds(action: Callable[[], object], wait: Callable[[], object], repeats: int = 3) -> float:
    """The time of one call in the fastest of some bursts, each of which lasts until `wait` finds its work finished."""

    def burst(count: int) -> float:
        wait()
        start = time.perf_counter()
        for _ in range(count):
            action()
        wait()
        return (time.perf_counter() - start) / count

    action()  # which may compile
    count = min(max(int(_BURST_SECONDS / burst(1)), 1), _MOST_IN_A_BURST)
    return min(burst(count) for _ in range(repeats))


def operands(m: int, k: int, n: int, dtype: Any) -> list[np.ndarray]:
    """Values that use all their bits, since a GPU draws less power on simple ones, and so runs faster."""
    random, shapes = np.random.default_rng(0), ((m, k), (k, n))
    if np.dtype(dtype).kind == "f":
        return [random.standard_normal(shape, np.float32).astype(dtype) for shape in shapes]
    return [random.integers(-128, 128, shape, np.int8) for shape in shapes]


def time_product(m: int, k: int, n: int, dtype: Any) -> dict[str, Any]:
    """The `adapter` in words, and the seconds for each step.

    Those are to `upload` both operands, to `compute` with `matmul` or with a `layer`, and to `download` the result.
    """
    plan, wait = explain(Spec((m, k), dtype), Spec((k, n), dtype)), current_device().wait
    a, b = operands(m, k, n, dtype)
    device_a = array(a)
    device_b = array(b)
    layer = prepare(b)
    result = layer(device_a)
    return {
        "adapter": str(plan.adapter),
        "upload": best_seconds(lambda: (array(a), array(b)), wait),
        "compute": best_seconds(lambda: matmul(device_a, device_b), wait),
        "layer": best_seconds(lambda: layer(device_a), wait),
        "download": best_seconds(lambda: np.asarray(result), wait),
    }
