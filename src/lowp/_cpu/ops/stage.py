"""The output stages on vectors of sums. Tiles, depthwise convolution and `requantize` all end here."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple

from lowp._cpu.isa.base import PAST_ANY_CODE, Isa, Scaling
from lowp._cpu.llvm.ir import F32, F64, I8, I16, I32, I64, Type, Value, Variable, concatenate
from lowp._cpu.llvm.records import Integer, Record
from lowp._cpu.ops import parcels
from lowp._cpu.ops.parcels import Vector

VECTORS_AT_ONCE = 4  # which make one vector of bytes
_SCALINGS = ("double_rounding", "scaled_down", "scaled_down_once")  # the arithmetic that is a `Scaling`


class StageKind(NamedTuple):
    """What of a stage is compiled in. All else, signedness and most roundings included, is read at run time."""

    arithmetic: str  # "accumulator", one of `_SCALINGS`, or a method of `StageCode`
    result_bytes: int
    far_zero_point: bool = False  # from 8-bit codes, so that it cannot be added in 16 bits

    @property
    def element(self) -> Type:
        return Type("i", 8 * self.result_bytes)


class StageParcel(Record):
    scale: Vector  # or the multiplier
    shift: Vector
    left_shift: Vector
    addend: Vector  # IntegerScale's offset, or Dequantize's float bias
    row_scale: Integer  # float32 bits, for a call with no scale of its own for each row
    zero_point: Integer
    low: Integer  # the result's bounds; float32 bits for Dequantize
    high: Integer
    unsigned_flip: Integer  # 0x80 for uint8 codes, whose zero point and bounds are then 128 lower
    not_plain_int8: Integer  # whether 8-bit codes need the bounds or the flip
    scale_reaches_one: Integer  # so a scaled int32 may not fit int32, or a left shift is needed
    ties_away: Integer
    lowest_sum: Integer
    highest_sum: Integer


class StageCode:
    """A stage for the columns from `column` on, or with `one_column`, for that column in every lane."""

    def __init__(self, isa: Isa, kind: StageKind, parcel: Value, column: Value, one_column: bool = False) -> None:
        self.isa = isa
        self.kind = kind
        self.column = column
        self.code = column.code
        self.parcel, self._one_column = StageParcel.at(parcel), one_column

    def refuses(self, sums: Value) -> Value:
        """Which of these int64 sums the stage cannot take."""
        return (sums < self.parcel.lowest_sum) | (sums > self.parcel.highest_sum)

    def apply(
        self, rows: Sequence[Sequence[Value]], offsets: Sequence[int], row_scales: Sequence[Value]
    ) -> Iterator[Value]:
        """Each row's results, end to end, for up to four vectors of whole sums that the stage accepts.

        A row's vectors start at `offsets` from `column`, and `row_scales` point at the rows' scales.
        """
        joined = VECTORS_AT_ONCE // len(offsets)
        if self.kind.element == I8 and joined > 1 and len(rows) % joined == 0:
            return self._apply_joined(rows, offsets, joined)
        if self.kind.arithmetic == "double_rounding":
            rows = self._shifted_left(rows, offsets)
        if self.kind.arithmetic == "float32_scale":
            rows = self._scaled(rows, offsets)
        results = (self._row(sums, offsets, scale) for sums, scale in zip(rows, row_scales, strict=True))
        return iter(self._clamped(list(results))) if self.kind.element == I8 else results

    def _apply_joined(self, rows: Sequence[Sequence[Value]], offsets: Sequence[int], joined: int) -> Iterator[Value]:
        """Short rows become bytes several at a time, in full vectors."""
        long_rows = [[*chain(*rows[first : first + joined])] for first in range(0, len(rows), joined)]
        width = len(offsets) * self.isa.lanes
        for results in self.apply(long_rows, [*offsets] * joined, [self.parcel.pointer] * len(long_rows)):
            yield from (results[first : first + width] for first in range(0, joined * width, width))

    # Steps that most layers do without are behind a branch, one for all of the rows.

    def _scaled(self, rows: Sequence[Sequence[Value]], offsets: Sequence[int]) -> list[list[Value]]:
        scales = [self._parameter("scale", offset, F32) for offset in offsets]
        values = [[self.code.variable(x.to(F32) * y) for x, y in zip(sums, scales, strict=True)] for sums in rows]
        with self.code.when((self.parcel.scale_reaches_one != 0) | (rows[0][0].type.bits > 32)):
            for value in chain(*values):
                value.set(value.min(PAST_ANY_CODE))
        return [[value.get() for value in row] for row in values]

    def _clamped(self, rows: Sequence[Value]) -> list[Value]:
        parcel, values = self.parcel, [self.code.variable(row) for row in rows]
        with self.code.when(parcel.not_plain_int8 != 0):
            for value in values:
                value.set(value.clip(parcel.low.to(I8), parcel.high.to(I8)) ^ parcel.unsigned_flip.to(I8))
        return [value.get() for value in values]

    def _shifted_left(self, rows: Sequence[Sequence[Value]], offsets: Sequence[int]) -> list[list[Value]]:
        values = [[self.code.variable(vector.to(I32)) for vector in sums] for sums in rows]
        with self.code.when(self.parcel.scale_reaches_one != 0):  # which is rare
            for offset, *column in zip(offsets, *values, strict=True):
                for value in column:
                    value.set(self.isa.shift_left_saturating(value.get(), self._parameter("left_shift", offset)))
        return [[value.get() for value in row] for row in values]

    def _row(self, sums: Sequence[Value], offsets: Sequence[int], row_scale: Value) -> Value:
        if self.kind.arithmetic == "accumulator":
            return concatenate([vector.to(self.kind.element) for vector in sums])
        if self.kind.arithmetic == "dequantize":
            scale = row_scale.load(F32)
            return concatenate([self.dequantize(*pair, scale).view(I32) for pair in zip(sums, offsets, strict=True)])
        if self.kind.arithmetic in _SCALINGS:
            return self._codes([self._scaling(offset)(x.to(I32)) for x, offset in zip(sums, offsets, strict=True)])
        return self._codes([getattr(self, self.kind.arithmetic)(*pair) for pair in zip(sums, offsets, strict=True)])

    def _parameter(self, name: str, offset: int, element: Type = I32) -> Value:
        vector = getattr(self.parcel, name)
        if self._one_column:
            return parcels.load(self.parcel, vector, self.column, element).splat(self.isa.lanes)
        return parcels.load(self.parcel, vector, self.column, element * self.isa.lanes, offset)

    def _scaling(self, offset: int) -> Scaling:
        """The two kinds that scale down are for shifts of at least 2 whose ties go up."""
        multiplier, shift = self._parameter("scale", offset), self._parameter("shift", offset)
        if self.kind.arithmetic == "double_rounding":
            return self.isa.round_twice(multiplier, shift, self.parcel.ties_away.to(I32))
        return self.isa.scale_down(multiplier, shift, rounds_product=self.kind.arithmetic == "scaled_down")

    def single_rounding(self, sums: Value, offset: int) -> Value:
        product = sums.to(I32).to(I64) * self._parameter("scale", offset).to(I64)
        shift = (self._parameter("shift", offset) + 30).to(I64)
        return ((product >> shift) + 1) >> 1

    def q15_rounding(self, sums: Value, offset: int) -> Value:
        product = sums.to(I64) * self._parameter("scale", offset).to(I64)
        return ((product >> self._parameter("shift", offset).to(I64)) + 1) >> 1

    def integer_scale(self, sums: Value, offset: int) -> Value:
        multiplier, shift, addend = (self._parameter(name, offset).to(I64) for name in ("scale", "shift", "addend"))
        product = sums.to(I32).to(I64) * multiplier + addend * multiplier
        half = ((1 << shift) >> 1) & -self.parcel.ties_away
        return (product + half + ((product & -half) >> 63)) >> shift

    def float32_scale(self, scaled: Value, offset: int) -> Value:
        return self.isa.round_to_integer(scaled)

    def float64_scale(self, sums: Value, offset: int) -> Value:
        scaled = (sums.to(F64) * self._parameter("scale", offset, F64)).clip(-PAST_ANY_CODE, PAST_ANY_CODE)
        return (scaled + scaled).to(I32) - scaled.to(I32)  # both truncate, which leaves ties away from zero

    def dequantize(self, sums: Value, offset: int, row_scale: Value) -> Value:
        scale = self._parameter("scale", offset, F32) * row_scale
        low, high = (bound.to(I32).view(F32) for bound in (self.parcel.low, self.parcel.high))
        return (sums.to(F32) * scale + self._parameter("addend", offset, F32)).clip(low, high)

    def _codes(self, values: list[Value]) -> Value:
        """Adds the zero point and saturates. All but bytes, which `_clamped` finishes, are clamped too."""
        parcel = self.parcel
        element = self.kind.element
        width = values[0].type * 0
        if element == I8 and width == I32 and not self.kind.far_zero_point:
            return self.isa.saturate_to_bytes(values, parcel.zero_point.to(I16))
        zero_point, low, high = (term.to(width) for term in (parcel.zero_point, parcel.low, parcel.high))
        moved = [x + zero_point if width == I64 else x.intrinsic("sadd.sat", zero_point) for x in values]
        return concatenate([value.clip(low, high).to(element) for value in moved])


class HeldStage(StageCode):
    """A stage that derives a `Scaling`'s terms once, for code that comes back to the same columns many times."""

    column: Variable

    def __init__(self, isa: Isa, kind: StageKind, parcel: Value, column: Value, offsets: Sequence[int]) -> None:
        super().__init__(isa, kind, parcel, column.code.variable(column))
        self._held: dict[int, tuple[Scaling, list[Variable]]] = {}
        for offset in offsets if kind.arithmetic in _SCALINGS else ():
            scaling = super()._scaling(offset)
            self._held[offset] = scaling, [self.code.variable(term) for term in scaling.terms]

    def move_to(self, column: Value) -> None:
        self.column.set(column)
        for offset, (_, variables) in self._held.items():
            for variable, term in zip(variables, super()._scaling(offset).terms, strict=True):
                variable.set(term)

    def _scaling(self, offset: int) -> Scaling:
        scaling, variables = self._held[offset]
        return scaling._replace(terms=variables)
