"""The steps of an epilogue that may pass 32 bits: adding a term to each column's sums, and checking the totals.

A product's late bias, a convolution's wide start values and `finish.py` all end with these. They differ in where their
terms come from, and in whether they report an overflow after each tile or once at the end.
"""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from functools import reduce

from lowp._cpu.llvm.ir import F64, I32, I64, Type, Value, concatenate
from lowp._cpu.ops.epilogue import Block, Terms
from lowp._cpu.ops.stage import StageCode, StageKind
from lowp._cpu.program import Worker, report_overflow

_STAGES_ON_FLOATS = ("float32_scale", "float64_scale", "dequantize")


def wide_type(kind: StageKind) -> Type:
    """What holds sums under 2**53. A stage on floats gets float64, as not every CPU converts int64 in vectors."""
    return F64 if kind.arithmetic in _STAGES_ON_FLOATS else I64


def needs_check(kind: StageKind) -> bool:
    """Whether totals of `wide_type` can be out of the stage's range. A stage on floats takes any of them."""
    return wide_type(kind) == I64


def add_wide(kind: StageKind, rows: Sequence[Sequence[Value]], terms: Sequence[Value]) -> list[list[Value]]:
    """Each row's vectors of int32 sums, widened, plus `terms`, which are wide already."""
    wide = wide_type(kind)
    return [[sums.to(wide) + term for sums, term in zip(row, terms, strict=True)] for row in rows]


def add_late_bias(
    kind: StageKind, rows: Sequence[Sequence[Value]], block: Block, terms: Terms, columns: Iterable[Value]
) -> list[list[Value]]:
    """`columns` says where each of a row's vectors starts."""
    lanes = rows[0][0].type.lanes
    biases = [block.bias(terms, column, lanes).to(I32).to(wide_type(kind)) for column in columns]
    return add_wide(kind, rows, biases)


def refused_columns(stage: StageCode, rows: Sequence[Sequence[Value]]) -> Value:
    """A lane for each column, which is set if the stage cannot take that column's total in one of the rows."""
    return reduce(operator.or_, (concatenate([stage.refuses(totals) for totals in row]) for row in rows))


def report_if_any(overflowed: Value, worker: Worker) -> None:
    """The caller must have cleared the lanes past the result's last column, whose totals are junk."""
    with overflowed.code.when(overflowed.reduce("or")):
        report_overflow(worker)
