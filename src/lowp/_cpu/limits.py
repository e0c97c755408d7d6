"""How fast this CPU can multiply at all, to judge a kernel by."""

from __future__ import annotations

import ctypes
import time

import numpy as np

from lowp._cpu import isa, jit
from lowp._cpu.codegen.peak import peak_loop


def peak_gops(kernel: str | None = None) -> float:
    """Billions of operations a second, two to a product, of the kernel's multiply instruction on one thread."""
    address = jit.load(peak_loop, isa.choose(kernel))["peak"]
    peak = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64)(address)
    memory = np.random.default_rng(0).integers(-128, 128, 1024, np.int8)
    best = 0.0
    for _ in range(50):
        start = time.perf_counter()
        products = peak(memory.ctypes.data, 300_000)
        best = max(best, 2 * products / (time.perf_counter() - start))
    return best / 1e9
