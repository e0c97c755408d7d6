"""A product's other work, each on its own: the sums of rows, and turning raw sums into results."""

from __future__ import annotations

import numpy as np

from lowp._cpu import kernels, memory
from lowp._cpu.layout import Layout
from lowp._cpu.ops import requantize as requantizing
from lowp._cpu.ops import sums
from lowp._cpu.ops.epilogue import WeightTerms
from lowp._cpu.ops.parcels import MOST_COLUMNS_AT_ONCE
from lowp._cpu.program import Array, Program
from lowp._cpu.programs import constant_epilogue, native
from lowp._cpu.python.calls import Calls, CallsByTag
from lowp._cpu.runtime.threads import this_machine
from lowp._spec.checks import limits
from lowp._spec.problem import Problem

_SUM_CALLS = CallsByTag()


def last_axis_sums(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    kernel, message = kernels.choose(None), f"a sum does not fit {dtype}; use dtype=np.int64"
    if values.itemsize > 1:
        planes = native(values).view([("low", np.uint8), ("high", np.int8)])
        low, high = (last_axis_sums(planes[name], np.dtype(np.int64)) for name in ("low", "high"))
        totals = np.asarray(low + 256 * high)
        if (totals.astype(dtype) != totals).any():
            raise OverflowError(message)
        return totals.astype(dtype)

    def lower(_: np.ndarray | None) -> Program:
        a, out = Array.argument(Layout.of(values)), Array.argument(Layout.of_result(values.shape[:-1], dtype))
        return Program(out.start, [a.start], [sums.lower(kernel.isa, this_machine(), a, out)], None, message)

    return _SUM_CALLS[kernel.name, dtype].run(lower, None, values)


def _with_slack(totals: np.ndarray) -> np.ndarray:
    padded = memory.empty(totals.size + MOST_COLUMNS_AT_ONCE, totals.dtype)
    padded[: totals.size] = totals.ravel()
    return padded[: totals.size].reshape(totals.shape)


def requantize(
    problem: Problem, out: np.ndarray | None, raw: np.ndarray, rows: np.ndarray | None, columns: np.ndarray | None
) -> np.ndarray:
    """The sums of `rows` and `columns` are int64, shaped (..., M, 1) and (..., 1, N)."""
    isa = kernels.choose(None).isa
    stage = problem.output
    weights = problem.weights
    raw = native(raw)
    if Layout.of(raw).column_stride != raw.itemsize:
        raw = np.ascontiguousarray(raw)
    uncorrected = problem.a_zero_point.is_zero and weights.zero_point.is_zero and not weights.bias
    low, high = limits(raw.dtype)
    lowest, highest = stage._sum_limits
    is_safe = uncorrected and lowest <= low and high <= highest
    epilogue = constant_epilogue(problem, WeightTerms(weights, problem.sizes.n, 0))
    epilogue = epilogue._replace(wide=not (is_safe and raw.dtype == np.int32))
    row_totals = None if rows is None else Array.constant(rows)
    column_totals = None if columns is None else Array.constant(_with_slack(columns))

    def lower(target: np.ndarray | None) -> Program:
        sums, result = Array.argument(Layout.of(raw)), Array.argument(Layout.of_result(raw.shape, stage.dtype, target))
        totals = row_totals, column_totals
        dispatch = requantizing.lower(isa, this_machine(), sums, problem.sizes.k, *totals, epilogue, result)
        return Program(result.start, [sums.start], [dispatch], None, None if is_safe else stage._overflow_message)

    return Calls().run(lower, out, raw)
