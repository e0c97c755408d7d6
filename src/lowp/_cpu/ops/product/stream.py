"""Thin products with an unprepared B, which is read once where it lies: packing would cost more than multiplying.

Each function leaves int32 raw sums in scratch, a row for each row of A, and then a row of B's column sums
if they are wanted.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce

from lowp._cpu.isa.base import Isa, quads
from lowp._cpu.llvm.ir import I8, I32, Module, Operand, Value, interleave
from lowp._cpu.llvm.records import Integer, Pointer, Signature
from lowp._cpu.ops.epilogue import SIGN_BIT

LINES_AT_ONCE = 8  # more would evict each other from an 8-way cache when N is a power of two
# Prefetches trail the reads by this many bytes, so that if lines share cache sets, they evict only what has been read.
_PREFETCH_LAG = 256
_QUAD = 4  # the bytes that a dot instruction sums into one lane
_COLUMNS_AT_ONCE = 4


class Stream(Signature):
    a: Pointer  # rows in scratch
    a_stride: Integer
    b: Pointer
    b_stride: Integer  # along the axis that is not contiguous
    sums: Pointer
    sums_stride: Integer
    rows: Integer
    depth: Integer
    columns: Integer
    sums_columns: Integer  # 1 if B's column sums are wanted, or else 0


def _load_b(isa: Isa, pointer: Value, flips: bool) -> Value:
    vector = pointer.load(I8 * isa.vector_bytes)
    return vector ^ SIGN_BIT if flips else vector


def along_rows(module: Module, isa: Isa, flips: bool) -> Stream:
    """For a B whose rows are contiguous, and at least a vector wide.

    A ragged last vector starts early, overlapping its neighbour, so `sums` needs a vector's columns free before it.
    """
    function = Stream.define(module, "along_rows")
    code = function.code
    a = function.a
    a_stride = function.a_stride
    b = function.b
    b_stride = function.b_stride
    sums, sums_stride = function.sums, function.sums_stride
    rows = function.rows
    depth = function.depth
    columns = function.columns
    width = isa.vector_bytes
    vector = I32 * isa.lanes
    last = columns - isa.vector_bytes
    needs_column_sums, all_rows = function.sums_columns != 0, rows + function.sums_columns
    with code.loop(0, all_rows) as row, code.loop(0, columns, width) as column:
        (sums + row * sums_stride + I32.size * column).store(code.value(0, I32 * width))

    def accumulate(
        row: Value, column: Value, groups: list[list[Value]], add: Callable[[Value, int, Value], Value]
    ) -> None:
        for part in range(width // isa.lanes):
            slot = sums + row * sums_stride + I32.size * (column + part * isa.lanes)
            total = slot.load(vector)
            for index, weights in enumerate(groups):
                total = add(total, index, weights[part])
            slot.store(total)

    def add_lines(k: Value, load: Callable[[int, Value], Value]) -> None:
        with code.loop(0, columns, width) as column:
            corner = b + k * b_stride + column.min(last)
            loaded = [load(line, corner + line * b_stride) for line in range(LINES_AT_ONCE)]
            groups = [quads(loaded[first : first + _QUAD]) for first in range(0, LINES_AT_ONCE, _QUAD)]
            with code.loop(0, rows) as row:
                values = a + row * a_stride + k
                activations = [(values + _QUAD * i).load(I32).splat(isa.lanes).view(I8) for i in range(len(groups))]
                accumulate(row, column, groups, lambda total, i, weights: isa.dot_quads(total, activations[i], weights))
            with code.when(needs_column_sums):
                accumulate(rows, column, groups, lambda total, _, weights: isa.sum_quads(total, weights))

    def whole_line(_: int, pointer: Value) -> Value:
        (pointer + (LINES_AT_ONCE * b_stride - _PREFETCH_LAG)).prefetch()
        return _load_b(isa, pointer, flips)

    def line_or_zeros(line: int, pointer: Value) -> Value:
        inside = whole + line < depth
        return inside.select(_load_b(isa, inside.select(pointer, b + last), flips), 0)

    whole = depth & -LINES_AT_ONCE
    with code.loop(0, whole, LINES_AT_ONCE) as k:
        add_lines(k, whole_line)
    with code.when(whole < depth):
        add_lines(whole, line_or_zeros)

    # `quads` left the columns in the instruction set's own order. This also moves a ragged last vector into place.
    with code.loop(0, all_rows) as row, code.loop(0, columns, width) as column:
        line = sums + row * sums_stride
        target = line + I32.size * column.min(last)
        target.store((line + I32.size * column).load(I32 * width).shuffle(isa.natural_order()))
    return function


def along_columns(module: Module, isa: Isa, flips: bool) -> Stream:
    """For a B whose columns are contiguous, and at least a vector deep. It takes four columns at a time."""
    function = Stream.define(module, "along_columns")
    code = function.code
    a = function.a
    a_stride = function.a_stride
    b = function.b
    b_stride = function.b_stride
    sums, sums_stride = function.sums, function.sums_stride
    rows = function.rows
    depth = function.depth
    columns = function.columns
    width, last = isa.vector_bytes, depth - isa.vector_bytes
    # The last vector ends where the columns do, and skips the bytes that its neighbour has counted.
    unseen = (code.constant(I8, range(width)) >= (-depth & width - 1).to(I8)).to(I8)

    def add_columns(column: Value, row: Operand, sums_columns: bool) -> None:
        weights = [b + (column + index).min(columns - 1) * b_stride for index in range(_COLUMNS_AT_ONCE)]
        products = [code.variable(0, I32 * isa.lanes) for _ in weights]
        totals = [code.variable(0, I32 * isa.lanes) for _ in weights]

        def accumulate(k: Value, mask: Operand) -> None:
            values = (a + row * a_stride + k).load(I8 * width)
            for product, total, pointer in zip(products, totals, weights, strict=True):
                (pointer + k + _COLUMNS_AT_ONCE * b_stride).prefetch()
                vector = _load_b(isa, pointer + k, flips) & mask
                product.set(isa.dot_quads(product, values, vector))
                if sums_columns:
                    total.set(isa.sum_quads(total, vector))

        with code.loop(0, last, width) as k:
            accumulate(k, -1)
        accumulate(last, unseen)
        (sums + row * sums_stride + I32.size * column).store(_sum_each(products))
        if sums_columns:
            (sums + rows * sums_stride + I32.size * column).store(_sum_each(totals))

    with code.loop(0, columns, _COLUMNS_AT_ONCE) as column:
        with code.when(function.sums_columns != 0):  # the first row takes the column sums too
            add_columns(column, 0, sums_columns=True)
        with code.loop(function.sums_columns, rows) as row:
            add_columns(column, row, sums_columns=False)
    return function


def _sum_each(vectors: Sequence[Value]) -> Value:
    """A vector of four lanes, each of which is the sum of one of `vectors`."""
    total = reduce(Value.__add__, interleave(vectors, span=_COLUMNS_AT_ONCE))
    while total.type.lanes > _COLUMNS_AT_ONCE:
        total = total[: total.type.lanes // 2] + total[total.type.lanes // 2 :]
    return total
