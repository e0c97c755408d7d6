"""The *epilogue* is all that turns raw sums into results: zero points, the bias and the output stage."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from lowp._cpu.isa.base import Isa
from lowp._cpu.kernels.copy import Matrix, copier
from lowp._cpu.layout import Layout
from lowp._cpu.llvm.ir import I32, I64, Operand, Value
from lowp._cpu.llvm.records import Integer, Pointer, Record
from lowp._cpu.ops import parcels
from lowp._cpu.ops.blocks import Axis, Position
from lowp._cpu.ops.parcels import PerColumn, Vector
from lowp._cpu.ops.stage import StageKind, StageParcel
from lowp._cpu.program import Array, Code, Constant, Late, Number
from lowp._float_mode import in_default_float_mode
from lowp._spec.problem import Weights
from lowp._spec.stages import CodeStage, Dequantize, FixedPoint, FloatScale, IntegerScale, Stage

SIGN_BIT = 0x80  # of a byte. `shift & SIGN_BIT` is what to XOR bytes with, to add a `flip_shift` to them.
_NO_ROW_ZERO = Constant(np.zeros(1, np.int32))
_FARTHEST_NEAR_ZERO_POINT = 2**15 - 256  # a value that saturates int16 still saturates int8 once this is added


def flip_shift(dtype: np.dtype, to_unsigned: bool) -> int:
    """What giving each byte the wanted signedness, by flipping its top bit, adds to a value."""
    top_byte = 128 * (to_unsigned - (dtype.kind == "u"))
    return top_byte if dtype.itemsize == 1 else 256 * top_byte + 128 * (to_unsigned - 1)


class PackedStage(NamedTuple):
    kind: StageKind
    parcel: np.ndarray
    tag: str  # the same for stages that one program can serve


def packed_stage(stage: Stage) -> PackedStage:
    """Packs a stage once. It is immutable, so the result is kept on the stage itself."""
    return getattr(stage, "_packed", None) or vars(stage).setdefault("_packed", pack_stage(stage))


@in_default_float_mode
def pack_stage(stage: Stage, channels: np.ndarray | None = None) -> PackedStage:
    """`channels` names the channel in each of the kernel's columns, if they are not the same."""
    arithmetic, vectors, scalars = _arithmetic(stage)
    fields: dict[str, Any] = {name: None if field.is_record else 0 for name, field in StageParcel.fields.items()}
    for name, (values, dtype) in vectors.items():
        fields[name] = PerColumn(values[channels] if channels is not None and np.ndim(values) else values, dtype)
    fields["lowest_sum"], fields["highest_sum"] = stage._sum_limits
    if isinstance(stage, CodeStage):
        flip = SIGN_BIT if stage.dtype == np.uint8 else 0
        low, high = stage._code_limits
        fields |= {"zero_point": getattr(stage, "zero_point", 0) - flip, "low": low - flip, "high": high - flip}
        fields |= {"unsigned_flip": flip, "not_plain_int8": (low, high) != (-128, 127)}
    is_far = stage.dtype.itemsize == 1 and abs(fields["zero_point"]) > _FARTHEST_NEAR_ZERO_POINT
    kind = StageKind(arithmetic, stage.dtype.itemsize, is_far)
    shapes = [np.shape(getattr(stage, name, 0)) for name in (*stage._per_column, "row_scale")]
    tag = f"{kind} {stage.dtype.char} {sorted(set(shapes[:-1]) - {()})} {shapes[-1]}"
    return PackedStage(kind, parcels.pack(StageParcel, **fields | scalars), tag)


def _arithmetic(stage: Stage) -> tuple[str, dict[str, tuple[Any, type]], dict[str, Any]]:
    """A stage's `StageKind.arithmetic`, and the vectors and scalars that it reads."""
    vectors: dict[str, tuple[Any, type]]
    if isinstance(stage, FixedPoint):
        vectors = {"scale": (stage.multiplier, np.int32), "shift": (stage.right_shift, np.int32)}
        scales_down = np.all(stage.right_shift >= 2)
        if stage.rounding == "single":
            return "scaled_down_once" if scales_down else "single_rounding", vectors, {}
        if stage.rounding == "q15":
            vectors = {"scale": (stage._q15_multiplier, np.int32), "shift": (stage.right_shift + 14, np.int32)}
            return "q15_rounding", vectors, {}
        negatives_are_clamped = stage._code_limits[0] >= stage.zero_point  # so their ties do not matter
        if (stage.rounding == "double_up" or negatives_are_clamped) and scales_down:
            return "scaled_down", vectors, {}
        shifts_left = bool(np.any(stage.right_shift < 0))
        if shifts_left:
            vectors["shift"] = np.maximum(stage.right_shift, 0), np.int32
            vectors["left_shift"] = np.maximum(-stage.right_shift, 0), np.int32
        return "double_rounding", vectors, {"ties_away": stage.rounding == "double", "scale_reaches_one": shifts_left}
    if isinstance(stage, IntegerScale):
        named = {"scale": stage.multiplier, "shift": stage.right_shift, "addend": stage.offset}
        vectors = {name: (values, np.int32) for name, values in named.items()}
        return "integer_scale", vectors, {"ties_away": stage.rounding == "nearest"}
    if isinstance(stage, FloatScale):
        if stage.rounding == "away":
            return "float64_scale", {"scale": (stage.scale, np.float64)}, {}
        reaches_one = bool(np.max(stage.scale, initial=0) >= 1)
        return "float32_scale", {"scale": (stage.scale, np.float32)}, {"scale_reaches_one": reaches_one}
    if isinstance(stage, Dequantize):
        bias = -0.0 if stage.float_bias is None else stage.float_bias  # which changes no float, not even a zero's sign
        reals = *stage._real_limits, stage.row_scale if isinstance(stage.row_scale, float) else 1
        bits = np.array(reals, np.float32).view(np.int32).tolist()
        vectors = {"scale": (stage.scale, np.float32), "addend": (bias, np.float32)}
        return "dequantize", vectors, dict(zip(("low", "high", "row_scale"), bits, strict=True))
    return "accumulator", {}, {}


class WeightParcel(Record):
    b_zero: Vector  # int32
    bias: Vector  # int64


class WeightTerms:
    """B's zero point, once `shift` is added to B, and the bias."""

    def __init__(self, weights: Weights, n: int, shift: int) -> None:
        values, low, high = weights.zero_point
        values = np.array(low) if low == high else np.broadcast_to(values, (*values.shape[:-1], n))
        self.zero_strides = Layout.contiguous(values.shape, np.dtype(np.int32)).row_strides
        self.zero_column_stride = I32.size if values.ndim else 0
        self.needs_row_sums = not low == high == -shift
        bias = weights.bias.values.squeeze() if weights.bias else 0  # one column's bias becomes a scalar
        self.parcel = parcels.pack(
            WeightParcel, b_zero=PerColumn(values + shift, np.int32), bias=PerColumn(bias, np.int64)
        )


_B_ZERO_AT = parcels.first_vector_at(WeightParcel)
_ONE_INT32 = Layout((), (), np.dtype(np.int32))


class RowTerm(Record):
    data: Pointer
    stride: Integer


class Terms(Record):
    """sum = raw + bias - a_zero * (column_sum - k * b_zero) - b_zero * row_sum"""

    k: Integer
    stage: Pointer
    weights: Pointer
    a_zero: Integer  # added to each row's own
    b_zero: Integer
    replaces_b_zero: Integer  # whether `b_zero` stands in for the zero points in `weights`
    row_zero: RowTerm  # int32
    row_scale: RowTerm  # float32
    rows_start_at_block: Integer  # whether `row_zero` and `row_scale` hold only one block's rows, as a reader's do
    needs_row_sums: Integer
    needs_column_sums: Integer


class EpilogueAxis(Axis):
    a: Integer
    b: Integer
    out: Integer
    row_zero: Integer
    row_scale: Integer
    b_zero: Integer
    first_column: Integer  # in columns: the groups of a convolution


class Block(Record, mutable=True):
    """One task's part of the result, and where its terms start."""

    out: Pointer
    row: Integer
    rows: Integer
    column: Integer
    columns: Integer
    first_column: Integer  # of its matrix, among the columns of the bias and the stage
    b_zero_offset: Integer
    row_zero: Pointer
    row_scale: Pointer

    @classmethod
    def find(cls, position: Position, terms: Terms, out: Matrix) -> Block:
        offsets, row = position.offsets, (terms.rows_start_at_block != 0).select(0, position.row)
        return cls.local(
            row.code,
            out=out.data + offsets["out"] + position.row * out.row_stride + position.column * out.column_stride,
            row=position.row,
            rows=position.rows,
            column=position.column,
            columns=position.columns,
            first_column=offsets["first_column"],
            b_zero_offset=offsets["b_zero"],
            row_zero=terms.row_zero.data + offsets["row_zero"] + row * terms.row_zero.stride,
            row_scale=terms.row_scale.data + offsets["row_scale"] + row * terms.row_scale.stride,
        )

    def a_zero(self, terms: Terms, row: Operand) -> Value:
        return (self.row_zero + terms.row_zero.stride * row).load(I32) + terms.a_zero.to(I32)

    def row_scale_at(self, terms: Terms, row: Operand) -> Value:
        return self.row_scale + terms.row_scale.stride * row

    def b_zero(self, terms: Terms, column: Value, lanes: int) -> Value:
        parcel = WeightParcel.at(terms.weights)
        stored = parcels.load(parcel, parcel.b_zero, column, I32 * lanes, offset=self.b_zero_offset)
        return (terms.replaces_b_zero != 0).select(terms.b_zero.to(I32), stored)

    def bias(self, terms: Terms, column: Value, lanes: int) -> Value:
        parcel = WeightParcel.at(terms.weights)
        return parcels.load(parcel, parcel.bias, self.first_column + column, I64 * lanes)


class Epilogue(NamedTuple):
    """An epilogue as a program holds it. Per-row arrays are shaped (..., M, 1), or hold one value for all rows."""

    kind: StageKind
    stage: Late
    weights: Late
    weight_terms: WeightTerms  # for what is known of the parcel; its values are not read
    a_zero: int | Number
    wide: bool  # whether sums may not fit 32 bits, or must be checked
    row_zero: Array | None = None
    row_scale: Array | None = None
    b_zero: int | Late | None = None  # in place of the parcel's, once B is int8
    products_fit: bool = False  # whether the sums fit 32 bits before the bias is added

    def transposed(self, a_dtype: np.dtype, b_dtype: np.dtype) -> Epilogue:
        """The epilogue of the transposed product. No term may differ from row to row or from column to column."""
        row_zero = Array(self.weights + _B_ZERO_AT, _ONE_INT32) if self.needs_row_sums else None
        b_shift = flip_shift(a_dtype, False)
        b_zero = self.a_zero + b_shift if self.needs_column_sums(b_shift) else 0
        return self._replace(a_zero=-flip_shift(b_dtype, False), row_zero=row_zero, b_zero=b_zero)

    @property
    def needs_row_sums(self) -> bool:
        return self.weight_terms.needs_row_sums if self.b_zero is None else self.b_zero != 0

    @property
    def row_strides(self) -> dict[str, list[int]]:
        arrays = {"row_zero": self.row_zero, "row_scale": self.row_scale}
        return {name: array.layout.row_strides for name, array in arrays.items() if array}

    def needs_column_sums(self, a_shift: int) -> bool:
        known = {self.a_zero.low, self.a_zero.high} if isinstance(self.a_zero, Number) else {self.a_zero}
        return self.row_zero is not None or known != {-a_shift}

    def terms(self, k: int, a_shift: int, strides: Mapping[str, int], rows_start_at_block: bool = False) -> Terms:
        """The terms for an A that has had `a_shift` added to it. `strides` are from row to row."""
        row_scale = self.row_scale.start if self.row_scale else self.stage + StageParcel.offset("row_scale")
        row_zero = self.row_zero.start if self.row_zero else _NO_ROW_ZERO
        return Terms(
            k=k,
            stage=self.stage,
            weights=self.weights,
            a_zero=self.a_zero + a_shift,
            b_zero=self.b_zero or 0,
            replaces_b_zero=self.b_zero is not None,
            row_zero=RowTerm(data=row_zero, stride=strides.get("row_zero", 0)),
            row_scale=RowTerm(data=row_scale, stride=strides.get("row_scale", 0)),
            rows_start_at_block=rows_start_at_block,
            needs_row_sums=self.needs_row_sums,
            needs_column_sums=self.needs_column_sums(a_shift),
        )


def matrix(isa: Isa, start: Late, row_stride: int, column_stride: int) -> Matrix:
    return Matrix(data=start, row_stride=row_stride, column_stride=column_stride, copy=Code(copier, isa))
