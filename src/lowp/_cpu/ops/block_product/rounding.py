"""Rounds float rows to 8 bits, run by run, into the order that tiles read them.

all rows        | tile 0's rows | tile 1's ...      (the last tile may have fewer)
a tile's rows   | run 0: row 0, row 1 ... | run 1: row 0 ...
a run           | 32 int8 codes | its step | for each segment: where its sums start, its codes' sum times the step
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import NamedTuple

from lowp._cpu.isa.base import Isa
from lowp._cpu.kernels.copy import Matrix, Runs
from lowp._cpu.llvm.ir import F32, I8, I16, I32, Module, Value, interleave
from lowp._cpu.llvm.records import Integer, Pointer, Record
from lowp._cpu.ops.block_product.panels import tile_shape
from lowp._cpu.ops.stage import VECTORS_AT_ONCE
from lowp._cpu.program import Task
from lowp._spec.blocks import LARGEST_X, LEAST_PEAK, RUN

RUNS_AT_ONCE = 4  # they share the shuffles that reduce them, and their divisions
_MAGNITUDE, _INFINITY = 0x7FFFFFFF, 0x7F800000  # as float32 bits


class RoundedRun(NamedTuple):
    """Where the parts of one row's run are."""

    codes: Value

    @staticmethod
    def size(segment: int) -> int:
        return RUN + F32.size + RUN // segment * (I32.size + F32.size)

    @property
    def step(self) -> Value:
        return self.codes + RUN

    def start(self, segment: int) -> Value:
        """Where a segment's sums start: the sum of its codes, times the lowest weight.

        Weights are stored less that lowest one, so multiplying by them leaves this much out.
        """
        return self.step + (F32.size + segment * (I32.size + F32.size))

    def total(self, segment: int) -> Value:
        """The sum of a segment's rounded values, as a float. The weights' offset multiplies it."""
        return self.start(segment) + I32.size


class Rounding(Record):
    x: Matrix  # with contiguous rows
    m: Integer
    k: Integer
    task_rows: Integer
    lowest: Integer
    rounded: Pointer
    row_bytes: Integer
    ragged: Pointer  # for the end of a row, filled out with zeros


class RoundingTask(Task):
    job: Rounding


def _reduce_each(runs: Sequence[Sequence[Value]], combine: Callable[[Value, Value], Value]) -> Value:
    """Reduces each of four lists of vectors to one value, and gives those as the lanes of one vector."""
    total = reduce(combine, interleave([reduce(combine, vectors) for vectors in runs], span=RUNS_AT_ONCE))
    while total.type.lanes > RUNS_AT_ONCE:
        total = combine(*total.split(total.type.lanes // 2))
    return total


def _round_runs(isa: Isa, source: Value, size: int, targets: list[RoundedRun], segment: int, lowest: Value) -> None:
    code = source.code
    runs = [
        [isa.load_floats(source + size * (RUN * run + first), size) for first in range(0, RUN, isa.lanes)]
        for run in range(RUNS_AT_ONCE)
    ]
    # As bits, NaN is greater than any number.
    peak_bits = _reduce_each([[vector.view(I32) & _MAGNITUDE for vector in run] for run in runs], Value.max)
    peak = peak_bits.view(F32)
    step = (peak_bits < _INFINITY).select((peak < LEAST_PEAK).select(0, peak / LARGEST_X), math.nan)
    inverse = code.value(LARGEST_X, peak.type) / peak.max(LEAST_PEAK)
    codes = [[isa.round_to_integer(vector * inverse[index]) for vector in run] for index, run in enumerate(runs)]
    for index, target in enumerate(targets):
        for first in range(0, len(codes[index]), VECTORS_AT_ONCE):
            narrowed = isa.saturate_to_bytes(codes[index][first : first + VECTORS_AT_ONCE], code.value(0, I16))
            (target.codes + first * isa.lanes).store(narrowed)
        target.step.store(step[index])
    vectors = segment // isa.lanes
    for part in range(RUN // segment):
        sums = _reduce_each([run[part * vectors : (part + 1) * vectors] for run in codes], Value.__add__)
        starts, totals = sums * lowest, sums.to(F32) * step
        for index, target in enumerate(targets):
            target.start(part).store(starts[index])
            target.total(part).store(totals[index])


def round_rows(module: Module, isa: Isa, size: int, segment: int) -> None:
    """For floats of `size` bytes."""
    task = RoundingTask.define(module)
    code, job = task.code, task.job
    tile_rows = tile_shape(isa).rows
    run_bytes = RoundedRun.size(segment)
    width = RUNS_AT_ONCE * RUN
    first_row, lowest = task.index * job.task_rows, job.lowest.to(I32)
    with code.loop(first_row, (first_row + job.task_rows).min(job.m)) as row:
        top = row - row % tile_rows
        stride = (job.m - top).min(tile_rows) * run_bytes
        target = code.variable(job.rounded + top * job.row_bytes + (row - top) * run_bytes)
        with code.loop(0, job.k, width) as k:
            source, is_ragged = job.x.data + row * job.x.row_stride + k * size, job.k - k < width
            with code.when(is_ragged):
                job.ragged.store(code.value(0, I8 * (width * size)))
                job.x.copy.runs(Runs(job.ragged, 0), Runs(source, 0), count=1, length=(job.k - k) * size)
            targets = [RoundedRun(target + stride * run) for run in range(RUNS_AT_ONCE)]
            _round_runs(isa, is_ragged.select(job.ragged, source), size, targets, segment, lowest)
            target.set(target + stride * RUNS_AT_ONCE)
