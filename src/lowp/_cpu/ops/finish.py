"""Raw sums in memory to results, corrected in 64 bits and checked: `requantize`, and the end of a wide product.

A tile's epilogue adds one int32 term to int32 sums in registers. Here the sums may be any int64, and so may each term.
"""

from __future__ import annotations

from typing import NamedTuple

from lowp._cpu.isa.base import Isa
from lowp._cpu.kernels.copy import Matrix, Runs
from lowp._cpu.llvm.ir import BOOL, I32, I64, PTR, Module, Type, Value, Variable, concatenate
from lowp._cpu.llvm.records import Integer, Pointer, Record, Signature
from lowp._cpu.ops.epilogue import Block, Terms
from lowp._cpu.ops.stage import StageCode, StageKind
from lowp._cpu.ops.wide import report_if_any
from lowp._cpu.ops.windows import Slide
from lowp._cpu.program import Code, Scratch, Worker


class RawSums(NamedTuple):
    bits: int
    signed: bool = True
    ready: bool = False  # whether they need no correction and fit the stage, so that 32 bits will do

    def width(self, isa: Isa) -> int:
        """How many are finished at a time. Column totals are read as far."""
        return (4 if self.ready else 2) * isa.lanes


class Borders(Record):
    """For a convolution that pads with 0 because no byte holds its zero point: what each padded tap then owes.

    `owed[i][j]` is a row of int64: the zero point times the centred weights of the taps above i and left of j.
    """

    down: Slide
    across: Slide
    owed: Pointer
    tap_stride: Integer


class Ending(Record):
    terms: Terms
    out: Matrix
    borders: Pointer  # or null
    ragged_sums: Pointer  # a copy of a row's last few sums, so that whole vectors can be loaded
    results: Pointer  # for those that cannot go straight to `out`


class Finish(Signature):
    ending: Ending
    worker: Worker
    block: Block
    raw: Pointer
    raw_stride: Integer
    row_totals: Pointer  # int64: the sum of each row of A
    row_totals_stride: Integer
    column_totals: Pointer  # int64: the sum of each column of B


class Finisher(Record):
    function: Finish
    ending: Ending

    @classmethod
    def of(
        cls, isa: Isa, kind: StageKind, source: RawSums, terms: Terms, out: Matrix, borders: Borders | None = None
    ) -> Finisher:
        ragged_sums, results = (Scratch(source.width(isa) * size) for size in (source.bits // 8, kind.result_bytes))
        ending = Ending(terms=terms, out=out, borders=borders, ragged_sums=ragged_sums, results=results)
        return cls(function=Code(finisher, isa, (kind, source)), ending=ending)


class _RowCorrections:
    """The terms that one row's sums share."""

    def __init__(self, finish: Finish, row: Value) -> None:
        self._finish = finish
        self._terms = finish.ending.terms
        code = finish.code
        self._a_zero = finish.block.a_zero(self._terms, row).to(I64)
        self._centred_total = code.variable(0)
        with code.when(self._terms.needs_row_sums != 0):
            total = (finish.row_totals + row * finish.row_totals_stride).load(I64)
            self._centred_total.set(total - self._terms.k * self._a_zero)
        self._is_padded = code.variable(0, BOOL)
        self._corners = [code.variable(0, PTR) for _ in range(5)]  # the window's far one, and the rectangle's four
        with code.when(finish.ending.borders != 0):
            self._find_corners(Borders.at(finish.ending.borders), finish.block.row + row)

    def _find_corners(self, borders: Borders, pixel: Value) -> None:
        """Finds the rows of `owed` that add up to the padded taps: the window, less the rectangle on the image."""
        down, across = borders.down, borders.across
        top, bottom = down.taps_inside(pixel // across.outputs % down.outputs)
        left, right = across.taps_inside(pixel % across.outputs)
        self._is_padded.set((bottom - top) * (right - left) < down.taps * across.taps)
        corners = (down.taps, across.taps), (top, right), (bottom, left), (bottom, right), (top, left)
        for corner, (i, j) in zip(self._corners, corners, strict=True):
            corner.set(borders.owed + (i * (across.taps + 1) + j) * borders.tap_stride)

    def corrections(self, offsets: list[Value], lanes: int) -> list[Variable]:
        """What to add to the vectors of raw sums that start at these columns of the block."""
        code = self._finish.code
        terms = self._terms
        block = self._finish.block
        vector = I64 * lanes
        values = [code.variable(block.bias(terms, block.column + offset, lanes)) for offset in offsets]
        with code.when(terms.needs_column_sums != 0):
            for value, offset in zip(values, offsets, strict=True):
                value.set(value - (self._finish.column_totals + I64.size * offset).load(vector) * self._a_zero)
        with code.when(terms.needs_row_sums != 0):
            for value, offset in zip(values, offsets, strict=True):
                value.set(value - block.b_zero(terms, block.column + offset, lanes).to(I64) * self._centred_total)
        with code.when(self._is_padded.get()):
            for value, offset in zip(values, offsets, strict=True):
                column = I64.size * (block.first_column + block.column + offset)
                whole, above, beside, far, near = ((corner + column).load(vector) for corner in self._corners)
                value.set(value + whole + above + beside - far - near)
        return values


def finisher(module: Module, isa: Isa, kind: StageKind, source: RawSums) -> None:
    finish = Finish.define(module)
    code = finish.code
    block = finish.block
    ending = finish.ending
    out = ending.out
    element = Type("i", source.bits)
    width = source.width(isa)
    lanes, overflowed = range(0, width, isa.lanes), code.variable(0, BOOL * width)
    with code.loop(0, block.rows) as row:
        terms = None if source.ready else _RowCorrections(finish, row)
        with code.loop(0, block.columns, width) as offset:
            count = (block.columns - offset).min(width)
            origin = finish.raw + row * finish.raw_stride + offset * element.size
            with code.when(count < width):
                out.copy.runs(Runs(ending.ragged_sums, 0), Runs(origin, 0), count=1, length=count * element.size)
            origin = (count < width).select(ending.ragged_sums, origin)
            sums = [(origin + lane * element.size).load(element * isa.lanes) for lane in lanes]
            stage = StageCode(isa, kind, ending.terms.stage, block.first_column + block.column + offset)
            if terms:
                refused = []
                for index, correction in enumerate(terms.corrections([offset + lane for lane in lanes], isa.lanes)):
                    raw = sums[index].to(I64, source.signed)
                    total = raw + correction
                    wrapped = (total ^ raw) & (total ^ correction) < 0  # its sign is that of neither term
                    refused.append(wrapped | stage.refuses(total))
                    sums[index] = total
                wanted = code.constant(I32, range(width)) < count.to(I32)
                overflowed.set(overflowed | concatenate(refused) & wanted)
            (values,) = stage.apply([sums], lanes, [block.row_scale_at(ending.terms, row)])
            target = block.out + row * out.row_stride + offset * out.column_stride
            direct = (count == width) & (out.column_stride == kind.result_bytes)
            direct.select(target, ending.results).store(values)
            with code.when(~direct):
                out.scatter(target, Runs(ending.results, 0), 1, count, kind.result_bytes)
    report_if_any(overflowed, finish.worker)
