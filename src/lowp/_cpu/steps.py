"""Calls for the steps of a product on their own: sums along an axis, and raw sums to results."""

from __future__ import annotations

import numpy as np

from lowp._cpu import jit, threads
from lowp._cpu.call import Call, Fields, make_call
from lowp._cpu.codegen.finish import RawSums, finishers
from lowp._cpu.codegen.pack import packers
from lowp._cpu.codegen.sums import axis_sums
from lowp._cpu.epilogue import Epilogue
from lowp._cpu.isa import Isa
from lowp._cpu.layout import Layout, walk
from lowp._cpu.plan import plan_requantize, plan_sums
from lowp._cpu.product import row_term_strides, term_fields
from lowp._cpu.weights import WeightTerms, flip_shift
from lowp._spec.checks import limits
from lowp._spec.problem import Problem


def last_axis_sums(isa: Isa, a: Layout, dtype: np.dtype) -> Call:
    out = Layout.contiguous(a.shape[:-1], dtype)
    path = walk(out.shape, {"a": a.row_strides, "out": out.strides})
    across = path.row_steps["a"] == 1 and a.column_stride != 1 and path.m >= isa.lanes
    shift, (lowest, highest) = flip_shift(a.dtype, isa.a_is_unsigned), limits(dtype)
    fields = Fields(
        a_row_stride=path.row_steps["a"], a_depth_stride=a.column_stride, out_row_stride=path.row_steps["out"]
    )
    fields.set(a_flip=shift & 0x80, row_zero_shift=shift, lowest_sum=lowest, highest_sum=highest)
    fields.set(copy=jit.load(packers, isa)["copy"])
    fields.batch(path.axes)
    schedule = plan_sums(isa, path.matrices, path.m, a.shape[-1], across, threads.available())
    task = jit.load(axis_sums, isa, across, dtype.itemsize)["task"]
    return make_call(
        task, schedule, fields, out, [a], overflow_message=f"a sum does not fit {dtype}; use dtype=np.int64"
    )


def requantize(
    isa: Isa, problem: Problem, raw: Layout, out: Layout, row_sums: np.ndarray | None, column_sums: np.ndarray | None
) -> Call:
    """`raw` has contiguous rows. The sums are int64, shaped (..., M, 1) and (..., 1, N)."""
    sizes, stage = problem.sizes, problem.output
    terms, epilogue = WeightTerms(problem.weights, sizes.n, 0), Epilogue(stage)
    strides = {"a": raw.row_strides, "out": out.row_strides, "b_zero": terms.zero_strides, **row_term_strides(problem)}
    sums = Fields()
    if row_sums is not None:
        sums.point("row_totals", row_sums)
        strides["row_totals"] = Layout.of(row_sums).row_strides
    if column_sums is not None:
        sums.columns("column_totals", column_sums, np.int64)
        strides["b"] = Layout.contiguous(column_sums.shape, column_sums.dtype).row_strides
    path = walk((*sizes.batch, sizes.m), strides)
    fields = term_fields(problem, path, terms, epilogue, 0)
    fields.include(sums)
    fields.set(k=sizes.k, row_totals_step=path.row_steps.get("row_totals", 0), out_column_stride=out.column_stride)
    fields.set(copy=jit.load(packers, isa)["copy"])

    uncorrected = problem.a_zero_point.is_zero and problem.weights.zero_point.is_zero and not problem.weights.bias
    (low, high), (lowest, highest) = limits(raw.dtype), stage._sum_limits
    safe = uncorrected and lowest <= low and high <= highest
    source = RawSums(8 * raw.dtype.itemsize, raw.dtype.kind == "i", ready=safe and raw.dtype == np.int32)
    task = jit.load(finishers, isa, epilogue.kind, source)["requantize"]
    schedule = plan_requantize(isa, path.matrices, path.m, sizes.n, threads.available())
    return make_call(task, schedule, fields, out, [raw], overflow_message=None if safe else stage._overflow_message)
