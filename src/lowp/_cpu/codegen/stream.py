"""Thin products with an unprepared B, which is read once where it lies: packing would cost more than multiplying.

Each function leaves int32 raw sums in scratch, a row for each staged row of A. The caller stages a last row
of ones, whose sums are B's column sums.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

from lowp._cpu.ir import I8, I16, I32, I64, PTR, Function, Module, Operand, Value, Variable, interleave
from lowp._cpu.isa import Isa
from lowp._cpu.records import Job

# job, staged A, B's corner, sums and their stride, rows, depth, columns
_PARAMETERS = [PTR, PTR, PTR, PTR, I64, I64, I64, I64]
LINES_AT_ONCE = 8  # more would evict each other from an 8-way cache when N is a power of two


def _load_b(isa: Isa, pointer: Value, flips: bool) -> Value:
    vector = pointer.load(I8 * isa.vector_bytes)
    return vector ^ 0x80 if flips else vector


def along_rows(module: Module, isa: Isa, flips: bool) -> Function:
    """For a B whose rows are contiguous, and at least a vector wide.

    A ragged last vector starts early, overlapping its neighbour, so `sums` needs a vector's columns free before it.
    """
    code = module.function("along_rows", _PARAMETERS)
    job, (a, b, sums, sums_stride, rows, depth, columns) = Job(code.arguments[0]), code.arguments[1:]
    width, vector, last = isa.vector_bytes, I32 * isa.lanes, columns - isa.vector_bytes
    a_stride = job.staged_stride
    with code.loop(0, rows) as row:
        (a + row * a_stride + depth).store(code.value(0, I8 * LINES_AT_ONCE))  # so that repeated lines add nothing
        with code.loop(0, columns, width) as column:
            (sums + row * sums_stride + 4 * column).store(code.value(0, I32 * width))

    with code.loop(0, depth, LINES_AT_ONCE) as k:
        lines = [b + (k + line).min(depth - 1) * job.b_depth_stride for line in range(LINES_AT_ONCE)]
        with code.loop(0, columns, width) as column:
            loaded = [_load_b(isa, line + column.min(last), flips) for line in lines]
            quads = [_quads(loaded[first : first + 4]) for first in range(0, LINES_AT_ONCE, 4)]
            with code.loop(0, rows) as row:
                corner = a + row * a_stride + k
                activations = [(corner + 4 * index).load(I32).splat(isa.lanes).view(I8) for index in range(len(quads))]
                for part in range(4):
                    slot = sums + row * sums_stride + 4 * (column + part * isa.lanes)
                    total = slot.load(vector)
                    for values, weights in zip(activations, quads, strict=True):
                        total = isa.dot_quads(total, values, weights[part])
                    slot.store(total)

    order = [index // 4 % 4 * isa.lanes + index // 16 * 4 + index % 4 for index in range(width)]
    with code.loop(0, rows) as row, code.loop(0, columns, width) as column:
        line = sums + row * sums_stride
        (line + 4 * column.min(last)).store((line + 4 * column).load(I32 * width).shuffle(order))
    return code


def _quads(lines: Sequence[Value]) -> list[Value]:
    """Four lines as four depths to a lane. Vector i holds columns 4i to 4i + 3 of every sixteen."""
    upper, lower = interleave(lines[:2], span=16), interleave(lines[2:], span=16)
    pairs = [[half.view(I16) for half in halves] for halves in zip(upper, lower, strict=True)]
    return [quad.view(I8) for pair in pairs for quad in interleave(pair, span=8)]


def along_columns(module: Module, isa: Isa, flips: bool) -> Function:
    """For a B whose columns are contiguous, and at least a vector deep. It takes two rows by four columns at a time."""
    code = module.function("along_columns", _PARAMETERS)
    job, (a, b, sums, sums_stride, rows, depth, columns) = Job(code.arguments[0]), code.arguments[1:]
    width, last = isa.vector_bytes, depth - isa.vector_bytes
    # The last vector ends where the columns do, and skips the bytes that its neighbour has counted.
    unseen = (code.constant(I8, range(width)) >= (-depth & width - 1).to(I8)).to(I8)

    def accumulate(totals: list[list[Variable]], a: list[Value], b: list[Value], k: Value, mask: Operand) -> None:
        loaded = [_load_b(isa, pointer + k, flips) for pointer in b]
        for line, pointer in zip(totals, a, strict=True):
            values = (pointer + k).load(I8 * width) & mask
            for total, vector in zip(line, loaded, strict=True):
                total.set(isa.dot_quads(total, values, vector))

    with code.loop(0, columns, 4) as column, code.loop(0, rows, 2) as row:
        weights = [b + (column + index).min(columns - 1) * job.b_column_stride for index in range(4)]
        pair = [row, (row + 1).min(rows - 1)]
        activations = [a + index * job.staged_stride for index in pair]
        totals = [[code.variable(0, I32 * isa.lanes) for _ in weights] for _ in pair]
        with code.loop(0, last, width) as k:
            accumulate(totals, activations, weights, k, -1)
        accumulate(totals, activations, weights, last, unseen)
        for index, line in zip(pair, totals, strict=True):
            (sums + index * sums_stride + 4 * column).store(_sum_each(line))
    return code


def _sum_each(vectors: Sequence[Value]) -> Value:
    """The sums of four vectors' lanes."""
    total = reduce(Value.__add__, interleave(vectors, span=4))
    while total.type.lanes > 4:
        total = total[: total.type.lanes // 2] + total[total.type.lanes // 2 :]
    return total
