"""`row_sums` and `column_sums`: exact sums of 8-bit values along an array's last axis.

A row kernel cannot stand in for this. Its integer sums wrap, where these must raise OverflowError, and it would widen
each byte to an int64 lane, where this adds a whole vector of bytes at a time.
"""

from __future__ import annotations

from lowp._cpu.isa.base import Isa
from lowp._cpu.kernels.copy import Matrix, Runs
from lowp._cpu.layout import walk
from lowp._cpu.llvm.ir import I8, I32, I64, Module, Type, Value
from lowp._cpu.llvm.records import Integer, Pointer, Record
from lowp._cpu.ops.blocks import Axis, Cut, Grid, Position, split
from lowp._cpu.ops.epilogue import SIGN_BIT, flip_shift, matrix
from lowp._cpu.program import Array, Code, Dispatch, Machine, Scratch, Task, report_overflow
from lowp._cpu.sizes import CACHE_LINE, parts, round_up, row_stride
from lowp._spec.checks import limits

# Guesses. The copied values should stay in the level 1 cache.
_COPIED_BYTES = 16384
_MOST_ROWS = 1024
_MOST_DEPTH = 2048
_VALUES_PER_CYCLE = 16
_CYCLES_PER_ROW = 8


class SumsAxis(Axis):
    a: Integer
    out: Integer


class SumsJob(Record):
    grid: Grid
    a: Matrix
    k: Integer
    slice_depth: Integer
    shift: Integer  # what flipping adds to each value
    out: Pointer
    out_stride: Integer
    lowest: Integer
    highest: Integer
    copied: Pointer
    copied_stride: Integer
    totals: Pointer  # int64


class SumsTask(Task):
    job: SumsJob


def _add_across(isa: Isa, job: SumsJob, corner: Value, rows: Value, depth: Value) -> None:
    code = corner.code
    a = job.a
    copied = Runs(job.copied, job.copied_stride)
    a.copy.runs(copied, Runs(corner, a.column_stride), count=depth, length=rows, flip=job.shift & SIGN_BIT)
    with code.loop(0, rows, isa.lanes) as row:
        sums, totals = code.variable(0, I32 * isa.lanes), job.totals + I64.size * row
        with code.loop(0, depth) as line:
            values = (copied.start + line * copied.stride + row).load(I8 * isa.lanes)
            sums.set(sums + values.to(I32, signed=not isa.a_is_unsigned))
        totals.store(totals.load(I64 * isa.lanes) + sums.to(I64))


def _add_along(isa: Isa, job: SumsJob, corner: Value, rows: Value, depth: Value) -> None:
    a = job.a
    copied = Runs(job.copied, job.copied_stride)
    flip = job.shift & SIGN_BIT
    a.copy.runs(copied, Runs(corner, a.row_stride), count=rows, length=depth, spacing=a.column_stride, flip=flip)
    with corner.code.loop(0, rows) as row:
        total = job.totals + I64.size * row
        total.store(total.load(I64) + isa.sum_bytes(copied.start + row * copied.stride, depth).to(I64))


def axis_sums(module: Module, isa: Isa, across: bool, result_bytes: int) -> None:
    """Sums each row. With `across`, the rows are neighbours in memory, so one vector holds several."""
    task = SumsTask.define(module)
    code, job = task.code, task.job
    at = Position(job.grid, SumsAxis, task.index)
    with code.loop(0, at.rows, isa.lanes) as row:
        (job.totals + I64.size * row).store(code.value(0, I64 * isa.lanes))
    with code.loop(0, job.k, job.slice_depth) as k:
        corner = job.a.data + at.offsets["a"] + at.row * job.a.row_stride + k * job.a.column_stride
        (_add_across if across else _add_along)(isa, job, corner, at.rows, (job.k - k).min(job.slice_depth))
        task.leave_if_stopped()
    with code.loop(0, at.rows) as row:
        total = (job.totals + I64.size * row).load(I64) - job.k * job.shift
        with code.when((total < job.lowest) | (total > job.highest)):
            report_overflow(task.worker)
        (job.out + at.offsets["out"] + (at.row + row) * job.out_stride).store(total.to(Type("i", 8 * result_bytes)))


def lower(isa: Isa, machine: Machine, a: Array, out: Array) -> Dispatch:
    path = walk(out.layout.shape, {"a": a.layout.row_strides, "out": out.layout.strides})
    k, dtype = a.layout.shape[-1], out.layout.dtype
    across = path.row_strides["a"] == 1 and a.layout.column_stride != 1 and path.m >= isa.lanes
    cycles = path.matrices * path.m * (k // _VALUES_PER_CYCLE + _CYCLES_PER_ROW)
    depth = min(max(k, 1), _MOST_DEPTH)
    stride = row_stride(depth)
    cut = Cut(path.m, _MOST_ROWS, CACHE_LINE) if across else Cut(path.m, min(_COPIED_BYTES // stride, _MOST_ROWS))
    blocks = split(cycles, machine.threads, path.matrices, cut, polls_enough=True)
    rows = blocks.rows
    if across:
        depth, stride = _COPIED_BYTES // rows, row_stride(rows)
    job = SumsJob(
        grid=blocks.grid(SumsAxis, path.axes),
        a=matrix(isa, a.start, path.row_strides["a"], a.layout.column_stride),
        k=k,
        slice_depth=depth,
        shift=flip_shift(a.layout.dtype, isa.a_is_unsigned),
        out=out.start,
        out_stride=path.row_strides["out"],
        lowest=limits(dtype)[0],
        highest=limits(dtype)[1],
        copied=Scratch(depth * stride if across else rows * stride + isa.vector_bytes),
        copied_stride=stride,
        totals=Scratch(I64.size * round_up(rows, isa.lanes)),
    )
    code = Code(axis_sums, isa, (across, dtype.itemsize))
    return Dispatch(code, SumsTask, job, blocks.tasks, blocks.threads, cycles, parts(k, depth) + 1)
