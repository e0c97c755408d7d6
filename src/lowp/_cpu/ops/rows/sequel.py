"""A row kernel that runs within the dispatch before it, on each block of that one's result while it is in the cache."""

from __future__ import annotations

from lowp._cpu.isa.base import Isa
from lowp._cpu.llvm.ir import Module
from lowp._cpu.llvm.records import Integer, Pointer
from lowp._cpu.ops.blocks import Axis, Position
from lowp._cpu.ops.rows.driver import KernelCode, RowsJob, RowsTask
from lowp._cpu.ops.rows.expression import Expression
from lowp._cpu.program import Task


class Sequel(RowsJob):
    """Its grid is the layer's. The layer's matrices, one under another, are the row kernel's one matrix."""

    layer: Task
    layer_job: Pointer
    rows_adjoin: Integer  # whether each operand's rows follow one another as its columns do


class SequelTask(RowsTask):
    job: Sequel


def layer_then_rows(module: Module, isa: Isa, expression: Expression) -> None:
    task = SequelTask.define(module)
    job, grid = task.job, task.job.grid
    job.layer(job=job.layer_job, worker=task.worker, index=task.index)
    at = Position(grid, Axis, task.index)
    at.row += at.matrix * grid.m
    # Whole rows are taken as one long row, so that short ones fill vectors too.
    is_one_run = (job.rows_adjoin != 0) & (at.columns == grid.n)
    at.columns = is_one_run.select(at.rows * at.columns, at.columns)
    at.rows = is_one_run.select(1, at.rows)
    KernelCode(task, at, isa, expression, polls=False).write()
