"""Times one product for `lowp bench --gpu`."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from lowp._spec.problem import Spec
from lowp.gpu._array import array
from lowp.gpu._choice import current_device
from lowp.gpu._matmul import explain, matmul


def best_seconds(action: Callable[[], object], repeats: int = 3) -> float:
    """The shortest time that `action` takes, until the device has finished all the work that it started."""
    device, best = current_device(), math.inf
    for _ in range(repeats):
        device.wait()
        start = time.perf_counter()
        action()
        device.wait()
        best = min(best, time.perf_counter() - start)
    return best


def time_product(m: int, k: int, n: int, dtype: Any) -> dict[str, Any]:
    """The `adapter` in words, and the seconds to `upload` both operands, to `compute` and to `download` the result."""
    plan = explain(Spec((m, k), dtype), Spec((k, n), dtype))
    random = np.random.default_rng(0)
    a, b = (random.integers(0, 4, shape, np.int8).astype(dtype) for shape in ((m, k), (k, n)))
    device_a, device_b = array(a), array(b)
    result = matmul(device_a, device_b)  # compiles the shader
    return {
        "adapter": str(plan.adapter),
        "upload": best_seconds(lambda: (array(a), array(b))),
        "compute": best_seconds(lambda: matmul(device_a, device_b)),
        "download": best_seconds(lambda: np.asarray(result)),
    }
