"""How fast this CPU can multiply at all, to judge a kernel by."""

from __future__ import annotations

import ctypes
import time

import numpy as np

from lowp._cpu import kernels
from lowp._cpu.kernels.peak import MEMORY_BYTES, Peak, peak_loop
from lowp._cpu.program import Code
from lowp._cpu.python.bind import locate

_SAMPLES, _TURNS = 50, 300_000


def peak_gops(kernel: str | None = None) -> float:
    """Billions of operations a second, two to a product, of the kernel's multiply instruction on one thread."""
    address = locate(Code(peak_loop, kernels.choose(kernel).microkernels[kernels.BYTES]), Peak.__name__)
    peak = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64)(address)
    memory = np.random.default_rng(0).integers(-128, 128, MEMORY_BYTES, np.int8)
    best = 0.0
    for _ in range(_SAMPLES):
        start = time.perf_counter()
        products = peak(memory.ctypes.data, _TURNS)
        best = max(best, 2 * products / (time.perf_counter() - start))
    return best / 1e9
