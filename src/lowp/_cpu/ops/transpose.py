"""Copies a batch of matrices whose rows are contiguous into one whose columns are."""

from __future__ import annotations

import math
from collections.abc import Sequence

from lowp._cpu.isa.base import Isa
from lowp._cpu.llvm.ir import Module, Type, Value, concatenate, interleave
from lowp._cpu.llvm.records import Integer, Pointer, Record
from lowp._cpu.ops.blocks import Axis, Cut, Grid, Position, split
from lowp._cpu.program import Code, Dispatch, Late, Machine, Task
from lowp._cpu.sizes import CACHE_LINE

_LINE_BYTES = 16  # of a square tile; every CPU shuffles within this many quickly
_FEW_ROWS = (2, 3, 4)  # such as the planes of an image


class TransposeAxis(Axis):
    source: Integer
    target: Integer


class TransposeJob(Record):
    grid: Grid
    source: Pointer
    source_stride: Integer  # from row to row
    target: Pointer
    target_stride: Integer  # from column to column


class TransposeTask(Task):
    job: TransposeJob


def transposer(module: Module, isa: Isa, element_bytes: int) -> None:
    """Ragged ends are covered by a last tile that overlaps the one before."""
    task = TransposeTask.define(module)
    code = task.code
    job = task.job
    element = Type("i", 8 * element_bytes)
    side = _LINE_BYTES // element_bytes
    at = Position(job.grid, TransposeAxis, task.index)

    source_corner = job.source + at.offsets["source"] + at.row * job.source_stride + at.column * element_bytes
    target_corner = job.target + at.offsets["target"] + at.column * job.target_stride + at.row * element_bytes

    def source(row: Value | int, column: Value) -> Value:
        return source_corner + job.source_stride * row + column * element_bytes

    def target(row: Value | int, column: Value) -> Value:
        return target_corner + column * job.target_stride + row * element_bytes

    for count in _FEW_ROWS:
        with code.when((at.rows == count) & (job.target_stride == count * element_bytes) & (at.columns >= side)):
            with code.loop(0, at.columns, side) as next_column:
                column = next_column.min(at.columns - side)
                lines = concatenate([source(row, column).load(element * side) for row in range(count)])
                target(0, column).store(lines.shuffle([i % count * side + i // count for i in range(count * side)]))
            code.leave()
    with code.when((at.rows >= side) & (at.columns >= side)):
        with code.loop(0, at.columns, side) as next_column, code.loop(0, at.rows, side) as next_row:
            row, column = next_row.min(at.rows - side), next_column.min(at.columns - side)
            tile = [source(row + line, column).load(element * side) for line in range(side)]
            for line, values in enumerate(interleave(tile)):
                target(row, column + line).store(values)
        code.leave()
    with code.loop(0, at.rows) as row, code.loop(0, at.columns) as column:
        target(row, column).store(source(row, column).load(element))


def lower(
    isa: Isa, element_bytes: int, machine: Machine, starts: Sequence[Late], axes: Sequence[Sequence[int]]
) -> list[Dispatch]:
    """`axes` are the columns, the rows and any others. Each is its length, the source's stride and the target's."""
    (n, _, target_stride), (m, source_stride, _), *batch = axes
    matrices = math.prod(axis[0] for axis in batch)
    if not matrices * m * n:
        return []
    cycles = matrices * m * n * element_bytes // 4  # a guess
    cuts = Cut(m, unit=CACHE_LINE), Cut(n, unit=CACHE_LINE)
    blocks = split(cycles, machine.threads, matrices, *cuts, by_columns=True)
    job = TransposeJob(
        grid=blocks.grid(TransposeAxis, [dict(zip(TransposeAxis.fields, axis, strict=True)) for axis in batch]),
        source=starts[0],
        source_stride=source_stride,
        target=starts[1],
        target_stride=target_stride,
    )
    return [Dispatch(Code(transposer, isa, (element_bytes,)), TransposeTask, job, blocks.tasks, blocks.threads, cycles)]
