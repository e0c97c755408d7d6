"""`requantize`: an epilogue on its own, for raw sums from elsewhere."""

from __future__ import annotations

from lowp._cpu.isa.base import Isa
from lowp._cpu.layout import walk
from lowp._cpu.llvm.ir import I64, Module
from lowp._cpu.llvm.records import Integer, Pointer, Record
from lowp._cpu.ops.blocks import Cut, Grid, Position, split
from lowp._cpu.ops.epilogue import Block, Epilogue, EpilogueAxis, matrix
from lowp._cpu.ops.finish import Finisher, RawSums
from lowp._cpu.program import Array, Code, Dispatch, Machine, Task
from lowp._cpu.sizes import even_part, round_up

# Guesses.
_BLOCK_SUMS = 16384
_COLUMN_UNIT = 64
_SUMS_PER_CYCLE = 2


class RequantizeAxis(EpilogueAxis):
    row_totals: Integer


class Requantization(Record):
    grid: Grid
    finisher: Finisher
    raw: Pointer
    raw_stride: Integer
    raw_bytes: Integer
    row_totals: Pointer
    row_totals_stride: Integer
    column_totals: Pointer


class RequantizeTask(Task):
    job: Requantization


def requantizer(module: Module, isa: Isa) -> None:
    task = RequantizeTask.define(module)
    job, ending = task.job, task.job.finisher.ending
    at = Position(job.grid, RequantizeAxis, task.index)
    job.finisher.function(
        ending=ending,
        worker=task.worker,
        block=Block.find(at, ending.terms, ending.out),
        raw=job.raw + at.offsets["a"] + at.row * job.raw_stride + at.column * job.raw_bytes,
        raw_stride=job.raw_stride,
        row_totals=job.row_totals + at.offsets["row_totals"] + at.row * job.row_totals_stride,
        row_totals_stride=job.row_totals_stride,
        column_totals=job.column_totals + at.offsets["b"] + at.column * I64.size,
    )


def lower(
    isa: Isa,
    machine: Machine,
    raw: Array,
    k: int,
    row_totals: Array | None,
    column_totals: Array | None,
    epilogue: Epilogue,
    out: Array,
) -> Dispatch:
    """`raw` has contiguous rows. The totals are int64, (..., M, 1) and (..., 1, N), with `RawSums.width` to spare."""
    strides = {"a": raw.layout.row_strides, "out": out.layout.row_strides, **epilogue.row_strides}
    strides["b_zero"] = epilogue.weight_terms.zero_strides
    strides |= {name: x.layout.row_strides for name, x in (("row_totals", row_totals), ("b", column_totals)) if x}
    path = walk(raw.layout.shape[:-1], strides)
    n = raw.layout.shape[-1]
    dtype = raw.layout.dtype

    columns = even_part(n, _BLOCK_SUMS, _COLUMN_UNIT)
    cycles = path.matrices * path.m * round_up(n, _COLUMN_UNIT) // _SUMS_PER_CYCLE
    cuts = Cut(path.m, _BLOCK_SUMS // columns), Cut(n, columns, _COLUMN_UNIT)
    blocks = split(cycles, machine.threads, path.matrices, *cuts, polls_enough=True)

    source = RawSums(8 * dtype.itemsize, dtype.kind == "i", ready=not epilogue.wide)
    result = matrix(isa, out.start, path.row_strides["out"], out.layout.column_stride)
    job = Requantization(
        grid=blocks.grid(RequantizeAxis, path.axes),
        finisher=Finisher.of(isa, epilogue.kind, source, epilogue.terms(k, 0, path.row_strides), result),
        raw=raw.start,
        raw_stride=path.row_strides["a"],
        raw_bytes=dtype.itemsize,
        row_totals=row_totals and row_totals.start,
        row_totals_stride=path.row_strides.get("row_totals", 0),
        column_totals=column_totals and column_totals.start,
    )
    return Dispatch(Code(requantizer, isa), RequantizeTask, job, blocks.tasks, blocks.threads, cycles)
