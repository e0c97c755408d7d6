"""AMX's trial. lowp's use of it has never run on hardware, so each CPU checks it, and times it against VNNI, once."""

from __future__ import annotations

import itertools
import json
import time
import warnings
from collections.abc import Callable
from functools import cache

import numpy as np

from lowp._cpu import host
from lowp._cpu.kernels import Kernel
from lowp._cpu.llvm import cache as disk
from lowp._cpu.llvm import cache_key
from lowp._cpu.ops.epilogue import WeightTerms
from lowp._cpu.program import Machine
from lowp._cpu.programs import constant_epilogue, lower_product, pack
from lowp._cpu.python.bind import bind
from lowp._spec.problem import check_matmul
from lowp._spec.stages import RAW_SUMS, FloatScale, Stage

# A product goes by the verdict on the largest of these sizes that it reaches.
_ROWS, _DEPTHS, _LEAST_COLUMNS = (4, 16, 64), (64, 256, 1024), 32
_TIMED_COLUMNS, _ROUNDS, _CALLS = 256, 7, 8
_MOST_TIME = 0.9  # of VNNI's
_CHECKED_SHAPES = (77, 192, 170), (20, 101, 64), (5, 64, 17)  # whole and ragged tiles, with A in place and copied
_STAGE = FloatScale(2**-12)


def for_shape(kernel: Kernel, m: int, k: int, n: int, may_try: bool = True) -> Kernel:
    """`kernel`, unless it has a fallback that suits this shape better. Only then is the system asked for AMX."""
    if kernel.fallback is None:
        return kernel
    rows, depth = (max((size for size in sizes if size <= x), default=0) for sizes, x in ((_ROWS, m), (_DEPTHS, k)))
    if not (rows and depth and n >= _LEAST_COLUMNS and may_try):
        return kernel.fallback
    return kernel if [rows, depth] in _verdict(kernel) and host.request_amx() else kernel.fallback


@cache
def _verdict(kernel: Kernel) -> list[list[int]]:
    """The rows and depths at which AMX wins. A refusal by the system is this process's alone, so it is not stored."""
    key = cache_key.key(_verdict.__name__, kernel.for_bytes)
    if stored := key and disk.read(key):
        return json.loads(stored)
    if not host.request_amx():
        return []
    wins = []
    if all(_is_right(kernel, shape, stage) for shape in _CHECKED_SHAPES for stage in (RAW_SUMS, _STAGE)):
        wins = [[m, k] for m, k in itertools.product(_ROWS, _DEPTHS) if _wins(kernel, (m, k, _TIMED_COLUMNS))]
    else:
        warnings.warn("AMX gave a wrong answer on this CPU, so lowp uses VNNI; please report it", stacklevel=1)
    if key:
        disk.write(key, json.dumps(wins).encode())
    return wins


def _product(
    kernel: Kernel, shape: tuple[int, int, int], stage: Stage
) -> tuple[Callable[[], object], np.ndarray, np.ndarray]:
    (m, k, n), random = shape, np.random.default_rng(0)
    a, b = random.integers(0, 256, (m, k), np.uint8), random.integers(-128, 128, (k, n), np.int8)
    problem = check_matmul(a, b, 0, 0, None, stage)
    epilogue, packed = constant_epilogue(problem, WeightTerms(problem.weights, n, 0)), pack(kernel.for_bytes, b[None])
    call = bind(lower_product(kernel, Machine(1, host.l2_bytes()), problem, a, packed, None, epilogue)[0])
    return lambda: call(None, a), a, b


def _is_right(kernel: Kernel, shape: tuple[int, int, int], stage: Stage) -> bool:
    run, a, b = _product(kernel, shape, stage)
    return np.array_equal(run(), stage.reference(a.astype(np.int64) @ b))  # type: ignore[arg-type]


def _wins(kernel: Kernel, shape: tuple[int, int, int]) -> bool:
    assert kernel.fallback
    runs = [_product(contender, shape, _STAGE)[0] for contender in (kernel, kernel.fallback)]
    with_tiles, without = np.min([[_seconds(run) for run in runs] for _ in range(_ROUNDS)], axis=0)
    return bool(with_tiles < _MOST_TIME * without)


def _seconds(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    for _ in range(_CALLS):
        run()
    return time.perf_counter() - start
