"""From a task's number to its block of the result."""

from __future__ import annotations

from lowp._cpu.ir import Function, Operand, Value
from lowp._cpu.records import BatchAxis, Job, Run, Worker


class Block:
    """Finds the block of `task(job, worker, index)`, and points the worker at that block's terms."""

    def __init__(self, code: Function) -> None:
        self.job = job = Job(code.arguments[0])
        self.worker = worker = Worker(code.arguments[1])
        self.run = run = Run(worker.run)
        index, columns_outer = code.arguments[2], job.columns_outer != 0

        inner_count = columns_outer.select(job.row_blocks, job.column_blocks)
        outer_count = columns_outer.select(job.column_blocks, job.row_blocks)
        inner, rest = index % inner_count, index // inner_count
        outer, matrix = rest % outer_count, rest // outer_count
        self.row = columns_outer.select(inner, outer) * job.block_rows
        self.column = columns_outer.select(outer, inner) * job.block_columns
        self.rows = (job.m - self.row).min(job.block_rows)
        self.columns = (job.n - self.column).min(job.block_columns)

        offsets = self._batch_offsets(code, matrix)
        self.a, self.b_offset = run.a + offsets["a"], offsets["b"]
        self.out = run.out + offsets["out"] + self.row * job.out_row_stride + self.column * job.out_column_stride
        self.a_key = matrix * job.m + self.row
        for name in ("row_zero", "row_scale", "row_totals"):
            setattr(worker, name, getattr(job, name) + offsets[name] + self.row * getattr(job, f"{name}_step"))
        worker.b_zero, worker.first_column = job.b_zero + offsets["b_zero"], offsets["first_column"]

    def _batch_offsets(self, code: Function, matrix: Value) -> dict[str, Value]:
        names = ("a", "b", "out", "row_zero", "row_scale", "row_totals", "b_zero", "first_column")
        offsets, rest = {name: code.variable(0) for name in names}, code.variable(matrix)
        with code.loop(0, self.job.batch_axis_count) as number:
            axis = BatchAxis.at(self.job.batch_axes, number)
            position = rest % axis.length
            rest.set(rest // axis.length)
            for name, offset in offsets.items():
                offset.set(offset + position * getattr(axis, name))
        return {name: offset.get() for name, offset in offsets.items()}

    @property
    def result(self) -> tuple[Value, ...]:
        """The last arguments of `finish`."""
        return self.out, self.rows, self.column, self.columns

    def b_at(self, k: Operand) -> Value:
        """Where the block's first column of an unprepared B is, at depth `k`."""
        return self.run.b + self.b_offset + self.job.b_depth_stride * k + self.column * self.job.b_column_stride

    def scratch(self, name: str) -> Value:
        return self.worker.pointer + getattr(self.job, f"{name}_at")
