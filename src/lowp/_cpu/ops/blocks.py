"""Cutting a batch of matrices into one block for each task, and finding a task's block again."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from lowp._cpu.llvm.ir import Value
from lowp._cpu.llvm.records import Integer, Pointer, Record
from lowp._cpu.program import Late
from lowp._cpu.sizes import parts
from lowp._spec.symbols import larger, smaller

CYCLES_PER_THREAD = 3_000  # less work than this is not worth handing over
CYCLES_PER_TASK = 10_000_000  # so that Ctrl-C is seen soon


def threads_for(cycles: int, threads: int) -> int:
    return larger(1, smaller(threads, cycles // CYCLES_PER_THREAD))


class Axis(Record):
    """One axis of a batch. A subclass adds how far one move along it takes each of its operator's arrays."""

    length: Integer


class Held(Record, mutable=True):
    """Names the block that is in this thread's scratch. It starts as -1."""

    key: Integer


class Grid(Record):
    """The rows are dealt evenly among `row_blocks` when a task runs, so their number can come late."""

    m: Integer
    n: Integer
    row_blocks: Integer
    row_unit: Integer
    column_blocks: Integer
    block_columns: Integer
    columns_outer: Integer  # whether neighbouring tasks share columns, or else rows
    axes: Pointer  # innermost first
    axis_count: Integer


class Blocks(NamedTuple):
    """A plan: `matrices` of `m` by `n`, in blocks of up to `rows` by `columns`."""

    matrices: int
    m: int
    n: int
    rows: int
    columns: int
    cycles: int  # a rough estimate of the whole, on one thread
    most_threads: int
    row_unit: int = 1
    columns_outer: bool = False

    @property
    def row_blocks(self) -> int:
        return parts(self.m, self.rows)

    @property
    def column_blocks(self) -> int:
        return parts(self.n, self.columns)

    @property
    def tasks(self) -> int:
        return self.matrices * self.row_blocks * self.column_blocks

    @property
    def threads(self) -> int:
        return larger(1, smaller(self.most_threads, self.tasks))

    def grid(self, axis: type[Axis], axes: Sequence[Mapping[str, int]], late_m: Late | None = None) -> Grid:
        """An array that `axes` leave out does not move."""
        return Grid(
            m=late_m or self.m,
            n=self.n,
            row_blocks=self.row_blocks,
            row_unit=self.row_unit,
            column_blocks=self.column_blocks,
            block_columns=self.columns,
            columns_outer=self.columns_outer,
            axes=[axis(**{**dict.fromkeys(axis.fields, 0), **moves}) for moves in axes] or None,
            axis_count=len(axes),
        )


class Position:
    """Where the block of task number `index` is. The task ends here if no rows are left for it."""

    def __init__(self, grid: Grid, axis: type[Axis], index: Value) -> None:
        code, columns_outer = index.code, grid.columns_outer != 0
        row_block, column_block, matrix, rows = (code.variable(value) for value in (0, 0, 0, grid.m))
        with code.when(index > 0):  # divisions are a good part of a tiny call
            inner_count = columns_outer.select(grid.row_blocks, grid.column_blocks)
            outer_count = columns_outer.select(grid.column_blocks, grid.row_blocks)
            inner, outer = index % inner_count, index // inner_count % outer_count
            row_block.set(columns_outer.select(inner, outer))
            column_block.set(columns_outer.select(outer, inner))
            matrix.set(index // inner_count // outer_count)
        with code.when(grid.row_blocks > 1):
            rows.set(grid.m.parts(grid.row_unit * grid.row_blocks) * grid.row_unit)
        self.matrix, self.row, self.column = matrix.get(), row_block * rows, column_block * grid.block_columns
        self.rows = (grid.m - self.row).min(rows)
        self.columns = (grid.n - self.column).min(grid.block_columns)
        with code.when(self.rows <= 0):
            code.leave()

        offsets = {name: code.variable(0) for name in axis.fields if name != "length"}
        with code.loop(0, grid.axis_count) as number:
            moves = axis.at(grid.axes, number)
            place = matrix % moves.length
            matrix.set(matrix // moves.length)
            for name, offset in offsets.items():
                offset.set(offset + place * getattr(moves, name))
        self.offsets = {name: offset.get() for name, offset in offsets.items()}  # of the block's matrix
