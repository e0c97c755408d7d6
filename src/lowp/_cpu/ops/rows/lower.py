"""From an expression and its operands to a dispatch."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from lowp._cpu.isa.base import Isa
from lowp._cpu.llvm.ir import F32
from lowp._cpu.ops.blocks import UNCUT, Axis, Cut, Grid, split
from lowp._cpu.ops.pace import is_long
from lowp._cpu.ops.rows import driver, sequel
from lowp._cpu.ops.rows.expression import LANES, STRIDED, Expression, Passes
from lowp._cpu.program import Code, Dispatch, Late, Machine, Scratch
from lowp._cpu.sizes import round_up
from lowp._spec.symbols import equal, is_zero, larger, smaller, where

# Guesses
_CYCLES_PER_PASS, _CYCLES_PER_MATRIX = 20, 50
_LEAST_SHARED_TASKS = 4


class RowKernel:
    """An expression, ready for any constants and for operands of any size."""

    def __init__(self, isa: Isa, expression: Expression) -> None:
        passes, nodes = Passes(expression), expression.nodes
        self._codes = {polls: Code(driver.row_kernel, isa, (expression, polls)) for polls in (False, True)}
        self._sequel_code = Code(sequel.layer_then_rows, isa, (expression,))
        self._across = expression.across
        self._reduces = expression.reduces
        self._passes = passes.count
        self._width = driver.widest(isa, expression)
        self._kept_bytes = [np.dtype(nodes[index].dtype).itemsize for index in passes.kept]
        self._lane_sums = len(driver.lane_sums(expression))
        strided = sum(access.next_column == STRIDED for access in expression.operands)
        self._elements_at_once = 2 * isa.lanes
        # The cycles that `_elements_at_once` take. A strided operand takes one for each element.
        self._cycles = sum(passes.streams) + len(expression.operands) + strided * self._elements_at_once

    def lower(
        self, constants: Late, machine: Machine, starts: Sequence[Late], axes: Sequence[Sequence[int]]
    ) -> list[Dispatch]:
        """`axes` are the columns, the rows and any others. Each is its length, then each operand's stride."""
        n, m, *batch = (axis[0] for axis in axes)
        matrices = math.prod(batch)
        splits_rows, splits_columns = not self._across, self._across or not self._reduces
        pieces = matrices * (m if splits_rows else 1) * (n if splits_columns else 1)
        if is_zero(pieces):
            return []
        row_cycles = n * self._cycles + self._passes * _CYCLES_PER_PASS * self._elements_at_once
        cycles = matrices * (m * row_cycles // self._elements_at_once + _CYCLES_PER_MATRIX)
        rows = Cut(larger(m, 1)) if splits_rows else UNCUT
        columns = Cut(larger(n, 1), unit=self._width) if splits_columns else UNCUT
        blocks = split(
            cycles, machine.threads, matrices, rows, columns, by_columns=self._across, least_tasks=_LEAST_SHARED_TASKS
        )
        if self._across:
            uncut_elements = m * self._width
        elif self._reduces:
            uncut_elements = n
        else:
            uncut_elements = 0
        code = self._codes[is_long(uncut_elements * self._cycles // self._elements_at_once)]
        grid = Grid(
            m=larger(m, 1),  # a reduction of no rows still has results
            n=n,
            row_blocks=blocks.row_blocks,
            row_unit=1,
            column_blocks=blocks.column_blocks,
            block_columns=blocks.columns if splits_columns else larger(n, 1),
            columns_outer=False,
            axes=None,
            axis_count=0,
        )
        kept = m * self._width if self._across else round_up(n, LANES)
        scratch = [kept * size for size in self._kept_bytes] + [LANES * self._width * F32.size] * self._lane_sums
        job = driver.RowsJob(
            grid=grid,
            starts=[driver.Start(data=start) for start in (*starts, *map(Scratch, scratch))],
            axes=[driver.Word(value=word) for axis in axes for word in axis],
            axis_count=len(axes),
            constants=constants,
        )
        tasks = where(pieces, blocks.tasks, 0)
        return [Dispatch(code, driver.RowsTask, job, tasks, larger(smaller(blocks.threads, tasks), 1), cycles)]

    def within(
        self, layer: Dispatch, constants: Late, starts: Sequence[Late], axes: Sequence[Sequence[int]]
    ) -> Dispatch | None:
        """One dispatch whose tasks each do a block of `layer`, and then run this kernel on that block.

        None unless the layer's blocks tile the matrix whose columns and rows are `axes`.
        """
        (n, *column_strides), (m, *row_strides) = axes
        if layer.blocks is None or not equal(layer.blocks.n, n):
            return None
        job = sequel.Sequel(
            grid=layer.blocks.grid(Axis, []),
            starts=[driver.Start(data=start) for start in starts],
            axes=[driver.Word(value=word) for axis in axes for word in axis],
            axis_count=len(axes),
            constants=constants,
            layer=layer,
            layer_job=layer.job,
            rows_adjoin=all(equal(down, n * across) for down, across in zip(row_strides, column_strides, strict=True)),
        )
        cycles = layer.cycles + m * n * self._cycles // self._elements_at_once
        return layer._replace(code=self._sequel_code, signature=sequel.SequelTask, job=job, cycles=cycles, blocks=None)
