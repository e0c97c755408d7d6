"""Products with known answers, which a GPU must get right before lowp uses CUDA on it.

The driver compiles lowp's PTX afresh for each chip, and most chips and drivers have never been tried.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from lowp._spec.problem import Problem, Spec, check_matmul, product_sizes
from lowp._spec.stages import FixedPoint, IntegerScale, Stage
from lowp.gpu._cuda.device import CudaDevice
from lowp.gpu._plan import FloatProblem, as_signed, make_program


class _KnownAnswer(NamedTuple):
    a: np.ndarray
    b: np.ndarray
    problem: FloatProblem | Problem
    expected: np.ndarray
    prepared: bool


def _floats(random: np.random.Generator, dtype: type, m: int, k: int, n: int) -> _KnownAnswer:
    # Sums of small integers are exact in any order.
    a: np.ndarray = random.integers(-2, 3, (m, k)).astype(dtype)
    b: np.ndarray = random.integers(-2, 3, (k, n)).astype(dtype)
    problem = FloatProblem(product_sizes(a.shape, b.shape), a.dtype, alpha=0.5, beta=0.0, c_shape=None)
    return _KnownAnswer(a, b, problem, 0.5 * (a.astype(np.int64) @ b.astype(np.int64)), prepared=False)


def _integers(random: np.random.Generator, stage: Stage, m: int, k: int, n: int, *, prepared: bool) -> _KnownAnswer:
    a, b = random.integers(0, 256, (m, k), np.uint8), random.integers(0, 256, (k, n), np.uint8)
    b_zero_point, bias = random.integers(120, 136, n), random.integers(-9999, 9999, n)
    problem = check_matmul(a, b, 121, b_zero_point, bias, stage)
    sums = (a.astype(np.int64) - 121) @ (b - b_zero_point) + bias
    return _KnownAnswer(a, b, problem, stage.reference(sums), prepared)


def _cases() -> Iterator[_KnownAnswer]:
    """Between them they run each kind of kernel, with ragged edges and a depth that goes round its stages."""
    random = np.random.default_rng(0)
    yield _floats(random, np.float32, 130, 37, 67)
    yield _floats(random, np.float32, 1, 520, 36)
    yield _floats(random, np.float16, 130, 300, 264)
    yield _integers(random, FixedPoint.from_scale(4e-4, zero_point=-9), 130, 600, 264, prepared=True)
    yield _integers(random, IntegerScale(3, 13, dtype=np.int8), 5, 1700, 35, prepared=False)


def check(device: CudaDevice) -> None:
    """Raises a RuntimeError if a result is wrong, or if the driver refuses a kernel. The caller holds the lock."""
    chip = device.chip
    device.chip = chip._replace(multiprocessors=1)  # so that small products take the largest tiles
    try:
        for case in _cases():
            device._guarded(_check_case, device, case)
    finally:
        device.chip = chip


def _check_case(device: CudaDevice, case: _KnownAnswer) -> None:
    a = case.a
    b = case.b
    column_sums = None
    specs = Spec(a.shape, a.dtype), Spec(b.shape, b.dtype)
    if case.prepared:
        b, column_sums = device.arrange(as_signed(b)), as_signed(b).sum(0, np.int64)
    program = make_program(device, *specs, case.problem, prepared=case.prepared, column_sums=column_sums)
    plan = program.plan
    result = program.run(device.holding(a), device.holding(b), None)
    found = device.read(result, case.expected.size * plan.dtype.itemsize).view(plan.dtype).reshape(plan.shape)
    if wrong := np.count_nonzero(found != case.expected):
        raise RuntimeError(f"the {plan.kernel} kernel got {wrong} of {found.size} known {a.dtype} results wrong")
