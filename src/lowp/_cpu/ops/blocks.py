"""The one formula that cuts a batch of matrices into a block for each task, and finding a task's block again."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from lowp._cpu.llvm.ir import Value
from lowp._cpu.llvm.records import Integer, Pointer, Record
from lowp._cpu.program import Late
from lowp._cpu.sizes import parts
from lowp._spec.symbols import is_one, larger, smaller, where

CYCLES_PER_THREAD = 3_000  # less work than this is not worth handing over
CYCLES_PER_TASK = 10_000_000  # so that Ctrl-C is seen soon
_TASKS_PER_THREAD = 4  # a guess for three threads or more, among which tasks seldom divide evenly
_MATRICES_THAT_BALANCE = 8  # two threads share this many well enough, even if their count is odd


def threads_for(cycles: int, threads: int) -> int:
    return larger(1, smaller(threads, cycles // CYCLES_PER_THREAD))


class Axis(Record):
    """One axis of a batch. A subclass adds how far one move along it takes each of its operator's arrays."""

    length: Integer


class Held(Record, mutable=True):
    """Names the block that is in this thread's scratch, so that its next task need not copy it again. -1 is none."""

    key: Integer


class Grid(Record):
    """How a batch of `m` by `n` matrices is cut into blocks, one for each task.

    The rows are dealt evenly among `row_blocks` only when a task runs, so `m` may be an argument of the call.
    """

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
        """The record from which a task finds its block. An array that `axes` leave out is the same for every matrix."""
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


class Cut(NamedTuple):
    """How the rows, or the columns, may be cut into blocks."""

    size: int
    most: int | None = None  # in one block
    unit: int = 1
    least: int | None = None  # smaller blocks are slow, so they are made only for threads that would be idle

    @property
    def units(self) -> int:
        return larger(parts(self.size, self.unit), 1)

    @property
    def fewest_blocks(self) -> int:
        return 1 if self.most is None else parts(self.units, larger(self.most // self.unit, 1))

    @property
    def most_quick_blocks(self) -> int:
        return self.units if self.least is None else self.units // parts(self.least, self.unit)

    def block(self, count: int) -> int:
        return parts(self.units, count) * self.unit


UNCUT = Cut(1)


def sharing_of_two(cycles: int, threads: int, matrices: int = 1) -> int:
    """How many of the first two threads work on each matrix. Choices that `split` is given may depend on it."""
    return where((threads_for(cycles, threads) > 1) & (matrices == 1), 2, 1)


def split(
    cycles: int,
    threads: int,
    matrices: int,
    rows: Cut,
    columns: Cut = UNCUT,
    *,
    by_columns: int = False,
    least_tasks: int = 2,
    polls_enough: bool = False,
) -> Blocks:
    """Shares `cycles` of work among up to `threads`. It cuts the rows first, or else the columns, and then the other.

    Work that is shared gets `least_tasks`. Long work is cut for Ctrl-C too, unless its tasks are short or poll already.

    No count of blocks ever falls as `threads` rises from two, so neither do the threads used, and no task grows. That
    holds only if the other arguments are the same for all those counts: see `sharing_of_two`.
    """
    threads = threads_for(cycles, threads)
    batch = larger(matrices, 1)
    needed = threads if polls_enough else larger(threads, parts(cycles, CYCLES_PER_TASK))
    wanted = larger(needed, where(threads > 1, least_tasks, 1), where(threads > 2, _TASKS_PER_THREAD * threads, 1))
    is_lopsided = (threads > 1) & (batch % 2 == 1) & (batch < _MATRICES_THAT_BALANCE)

    def in_order(of_rows: int, of_columns: int) -> tuple[int, int]:
        return where(by_columns, of_columns, of_rows), where(by_columns, of_rows, of_columns)

    def grown(count: int, other_count: int, tasks: int, limit: int) -> int:
        return larger(count, smaller(parts(tasks, batch * other_count), limit))

    counts = rows.fewest_blocks, columns.fewest_blocks
    if not is_one(wanted):
        first, second = in_order(*counts)
        first_units, second_units = in_order(rows.units, columns.units)
        first_limit, second_limit = in_order(rows.most_quick_blocks, columns.most_quick_blocks)
        first = grown(first, second, wanted, first_limit)
        first = smaller(first + where(is_lopsided, first % 2, 0), first_units)
        second = grown(second, first, wanted, second_limit)
        if rows.least is not None or columns.least is not None:
            first = grown(first, second, needed, first_units)
            second = grown(second, first, needed, second_units)
        counts = in_order(first, second)
    block = rows.block(counts[0]), columns.block(counts[1])
    return Blocks(matrices, rows.size, columns.size, *block, cycles, threads, rows.unit)


class Position:
    """Where the block of task number `index` is. The task ends here if no rows are left for it."""

    def __init__(self, grid: Grid, axis: type[Axis], index: Value) -> None:
        code, columns_outer = index.code, grid.columns_outer != 0
        row_block, column_block, matrix, rows = (code.variable(value) for value in (0, 0, 0, grid.m))
        with code.when(index > 0):  # the first task skips the divisions, which would slow a tiny call
            inner_count = columns_outer.select(grid.row_blocks, grid.column_blocks)
            outer_count = columns_outer.select(grid.column_blocks, grid.row_blocks)
            inner, outer = index % inner_count, index // inner_count % outer_count
            row_block.set(columns_outer.select(inner, outer))
            column_block.set(columns_outer.select(outer, inner))
            matrix.set(index // inner_count // outer_count)
        with code.when(grid.row_blocks > 1):
            rows.set(grid.m.parts(grid.row_unit * grid.row_blocks) * grid.row_unit)
        self.matrix = matrix.get()
        self.row = row_block * rows
        self.column = column_block * grid.block_columns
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
