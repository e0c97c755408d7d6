"""From an expression and its operands to a dispatch."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from lowp._cpu.isa.base import Isa
from lowp._cpu.llvm.ir import F32
from lowp._cpu.ops.blocks import CYCLES_PER_TASK, Grid, threads_for
from lowp._cpu.ops.rows import driver
from lowp._cpu.ops.rows.expression import LANES, STRIDED, Expression, Passes
from lowp._cpu.program import Code, Constant, Dispatch, Late, Machine, Scratch
from lowp._cpu.sizes import parts, round_up

# Guesses
_CYCLES_PER_PASS, _CYCLES_PER_MATRIX = 20, 50
_TASKS_PER_THREAD = 2


class RowKernel:
    """An expression, ready for any constants and for operands of any size."""

    def __init__(self, isa: Isa, expression: Expression) -> None:
        passes, nodes = Passes(expression), expression.nodes
        self._code = Code(driver.row_kernel, isa, (expression,))
        self._across, self._reduces, self._passes = expression.across, expression.reduces, passes.count
        self._width = driver.widest(isa, expression)
        self._kept_bytes = [np.dtype(nodes[index].dtype).itemsize for index in passes.kept]
        self._lane_sums = len(driver.lane_sums(expression))
        strided = sum(access.next_column == STRIDED for access in expression.operands)
        self._cycles_per_element = (sum(passes.streams) + len(expression.operands)) / (2 * isa.lanes) + strided

    def lower(
        self, constants: Late, machine: Machine, starts: Sequence[Late], axes: Sequence[Sequence[int]]
    ) -> list[Dispatch]:
        """`axes` are the columns, the rows and any others. Each is its length, then each operand's stride."""
        n, m, *batch = (axis[0] for axis in axes)
        matrices = math.prod(batch)
        splits_rows, splits_columns = not self._across, self._across or not self._reduces
        if not matrices or (splits_rows and not m) or (splits_columns and not n):
            return []
        row_cycles = n * self._cycles_per_element + self._passes * _CYCLES_PER_PASS
        cycles = matrices * (int(m * row_cycles) + _CYCLES_PER_MATRIX)
        threads = threads_for(cycles, machine.threads)
        blocks = parts(max(_TASKS_PER_THREAD * threads * (threads > 1), parts(cycles, CYCLES_PER_TASK)), matrices)
        row_blocks = min(blocks, m) if splits_rows else 1
        columns = round_up(parts(n, parts(blocks, row_blocks)), self._width) if splits_columns else max(n, 1)
        grid = Grid(
            m=max(m, 1),  # a reduction of no rows still has results
            n=n,
            row_blocks=row_blocks,
            row_unit=1,
            column_blocks=(column_blocks := max(parts(n, columns), 1)),
            block_columns=columns,
            columns_outer=False,
            axes=None,
            axis_count=0,
        )
        kept = m * self._width if self._across else round_up(n, LANES)
        scratch = [kept * size for size in self._kept_bytes] + [LANES * self._width * F32.size] * self._lane_sums
        job = driver.Rows(
            grid=grid,
            starts=[driver.Start(data=start) for start in (*starts, *map(Scratch, scratch))],
            axes=Constant(np.array(axes, np.int64)),
            axis_count=len(axes),
            constants=constants,
        )
        tasks = matrices * row_blocks * column_blocks
        return [Dispatch(self._code, driver.RowsTask, job, tasks, min(threads, tasks), cycles)]
