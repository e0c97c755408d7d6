"""`explain` tells the truth about `matmul`, and workspace stays small however large the problem."""

import ctypes
import tracemalloc

import numpy as np
import pytest
from draws import Draw

import lowp
from lowp import Spec
from lowp._cpu.runtime import threads
from lowp._cpu.runtime.records import ThreadPool

MIB = 1 << 20
PYTHON_OBJECTS = 64 << 10  # tracemalloc also sees the plan's own small objects
TO_BYTES = lowp.FloatScale(2**-8)


def workspace_of(call, out=None):
    """The most memory that a call holds at once, beyond its result."""
    call()  # compiling is no part of it
    threads.settings.value += 1  # forget the plan, and the workspace that is kept for the next call
    ctypes.c_int64.from_address(threads.POOL + ThreadPool.offset("spare_workspace")).value = 0
    tracemalloc.start()
    try:
        result = call()
        return tracemalloc.get_traced_memory()[1] - (0 if result is out else result.nbytes)
    finally:
        tracemalloc.stop()


def test_the_plan_describes_the_result(kernel):
    a, b = Draw(1).eight_bit((3, 1, 5, 7)), Draw(2).eight_bit((2, 7, 9))
    plan, y = lowp.explain(a, b, output=TO_BYTES), lowp.matmul(a, b, output=TO_BYTES)
    assert (plan.shape, plan.dtype, plan.kernel) == (y.shape, y.dtype, kernel)
    assert plan == lowp.explain(Spec(a.shape, a.dtype), Spec(b.shape, b.dtype), output=TO_BYTES)
    assert all(text in str(plan) for text in (kernel, "(3, 2, 5, 9) int8", f"{plan.workspace_bytes:,}"))


def test_the_default_kernel_is_the_first(monkeypatch):
    monkeypatch.delenv("LOWP_KERNEL", raising=False)
    assert lowp.explain(Spec((64, 64), np.uint8), Spec((64, 64), np.int8)).kernel == lowp.kernels()[0]
    assert lowp.kernels()[-1] == "portable"


def test_a_product_too_large_to_run_can_be_explained():
    plan = lowp.explain(Spec((2**40, 2**30), np.uint8), Spec((2**30, 2**20), np.int8))
    assert plan.shape == (2**40, 2**20)
    assert plan.workspace_bytes <= 8 * MIB * plan.threads


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ((1_000_000, 16, 8), {"output": TO_BYTES}),
        ((1_000_000, 16, 8), {"output": TO_BYTES, "a_zero_point": np.ones(1_000_000, np.uint8)}),
        ((2000, 1024, 512), {}),
        ((1, 2048, 2048), {"b_zero_point": 1}),
        ((2, 16, 200_000), {"bias": np.ones(200_000, np.int32), "output": lowp.Dequantize(np.ones(200_000))}),
        ((100, 20_000, 300), {}),
        ((900, 8, 900), {"bias": np.full(900, 2**31 - 1), "out": np.empty((900, 900), np.int32)}),
        ((900, 8, 900), {"out": np.empty((900, 900), np.int32).T}),
    ],
    ids=["tall", "zero point by row", "large", "one row", "wide", "deep", "may overflow", "strided out"],
)
def test_workspace_is_truthful_and_small(machine, sizes, options):
    machine(2)
    m, k, n = sizes
    a, b = np.zeros((m, k), np.uint8), np.zeros((k, n), np.int8)
    plan, used = lowp.explain(a, b, **options), workspace_of(lambda: lowp.matmul(a, b, **options), options.get("out"))
    assert plan.workspace_bytes / 2 - PYTHON_OBJECTS <= used <= plan.workspace_bytes + PYTHON_OBJECTS
    assert used <= 8 * MIB * plan.threads


@pytest.mark.parametrize(("groups", "x_zero_point"), [(1, 3), (4, 3), (1, -3)], ids=["plain", "depthwise", "wide pad"])
def test_a_large_image_needs_little_workspace(machine, groups, x_zero_point):
    machine(1)
    x, w = np.zeros((1, 2240, 2240, 4), np.uint8), np.ones((4, 3, 3, 4 // groups), np.int8)
    conv = lowp.prepare_conv2d(w, stride=2, padding=1, groups=groups, x_zero_point=x_zero_point, output=TO_BYTES)
    assert workspace_of(lambda: conv(x)) <= 8 * MIB
