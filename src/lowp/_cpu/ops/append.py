"""Copies a cache of keys or values, and puts new rows after those that each member of the batch has."""

from __future__ import annotations

from lowp._cpu.isa.base import Isa
from lowp._cpu.kernels.copy import Matrix, Runs, copier, define_fill
from lowp._cpu.llvm.ir import F32, I32, I64, Module, Operand, Value
from lowp._cpu.llvm.records import Integer, Pointer, Record
from lowp._cpu.ops.blocks import Axis, Blocks, Grid, Position, threads_for
from lowp._cpu.program import Array, Code, Dispatch, Machine, Task, report_bad_index
from lowp._spec.symbols import larger, smaller

_BYTES_PER_CYCLE = 8  # a guess


class AppendAxis(Axis):
    past: Integer
    new: Integer
    counts: Integer
    out: Integer


class AppendJob(Record):
    grid: Grid
    past: Matrix
    new: Pointer
    new_stride: Integer
    new_rows: Integer
    counts: Pointer  # int32: how many rows of `past` each member has
    choices: Integer  # a count must be less than this
    out: Pointer
    out_rows: Integer
    row_bytes: Integer


class AppendTask(Task):
    job: AppendJob


def appender(module: Module, isa: Isa) -> None:
    fill = define_fill(module, isa)
    task = AppendTask.define(module)
    code, job = task.code, task.job
    at = Position(job.grid, AppendAxis, task.index)
    count = (job.counts + at.offsets["counts"]).load(I32).to(I64)
    with code.when((count < 0) | (count >= job.choices)):
        report_bad_index(task.worker, count, job.choices)
        code.leave()

    def from_row(row: Operand) -> Runs:
        return Runs(job.out + at.offsets["out"] + job.row_bytes * row, job.row_bytes)

    def copy(row: Operand, source: Value, stride: Value, rows: Value) -> None:
        with code.when(rows > 0):
            job.past.copy.runs(from_row(row), Runs(source, stride), count=rows, length=job.row_bytes)

    copy(0, job.past.data + at.offsets["past"], job.past.row_stride, count)
    copy(count, job.new + at.offsets["new"], job.new_stride, job.new_rows)
    end = count + job.new_rows
    fill.runs(from_row(end), count=job.out_rows - end, length=job.row_bytes, pattern=code.value(0))


def lower(isa: Isa, machine: Machine, past: Array, new: Array, counts: Array, out: Array) -> list[Dispatch]:
    """All rows are contiguous, and `out` is in C order."""
    if not out.layout.nbytes:
        return []
    batch, heads, rows, size = out.layout.shape
    arrays = {"past": past, "new": new, "counts": counts, "out": out}
    axes = [
        {"length": out.layout.shape[axis], **{name: array.layout.strides[axis] for name, array in arrays.items()}}
        for axis in (1, 0)
    ]
    cycles = out.layout.nbytes // _BYTES_PER_CYCLE
    threads = threads_for(cycles, machine.threads)
    blocks = Blocks(matrices=batch * heads, m=1, n=1, rows=1, columns=1, cycles=cycles, most_threads=threads)
    job = AppendJob(
        grid=blocks.grid(AppendAxis, axes),
        past=Matrix(data=past.start, row_stride=past.layout.strides[2], column_stride=F32.size, copy=Code(copier, isa)),
        new=new.start,
        new_stride=new.layout.strides[2],
        new_rows=new.layout.shape[2],
        counts=counts.start,
        choices=larger(smaller(past.layout.shape[2], rows - new.layout.shape[2]) + 1, 0),
        out=out.start,
        out_rows=rows,
        row_bytes=F32.size * size,
    )
    return [Dispatch(Code(appender, isa), AppendTask, job, blocks.tasks, blocks.threads, cycles)]
