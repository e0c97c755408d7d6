"""`Dense`'s rows of A: each row of floats is quantized by its own range, as DynamicQuantizeLinear does a tensor."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from lowp._cpu.isa.base import Isa
from lowp._cpu.kernels.copy import Matrix, Runs
from lowp._cpu.llvm.ir import F32, F64, I16, I32, Module, Operand, Value
from lowp._cpu.llvm.records import Integer, Pointer, Record
from lowp._cpu.ops.epilogue import SIGN_BIT, flip_shift, matrix
from lowp._cpu.ops.product.readers import Reader, Reading, ReadRows
from lowp._cpu.program import Array, Code, Scratch

_SIGN, _INFINITY = -(2**31), 0x7F800000  # as float32 bits
_LARGEST_CODE = 255
_VECTORS_IN_CHUNK = 4  # of floats, which make one vector of bytes
_ORDINARY_SCALES = (2.0**-64, 2.0**64)  # whose reciprocals and remainders are far from subnormal


class _Floats(Record):
    matrix: Matrix  # with contiguous rows
    k: Integer
    ragged_chunk: Pointer
    row_zero: Pointer
    row_scale: Pointer


@contextmanager
def _chunks(
    isa: Isa, job: _Floats, row: Value, start: Operand, length: Value, size: int
) -> Iterator[tuple[Value, list[Value]]]:
    """A loop over four vectors of a row at a time. The last is filled out with zeros, which every range includes."""
    code = row.code
    width = _VECTORS_IN_CHUNK * isa.lanes
    spare = job.ragged_chunk
    with code.loop(0, length, width) as offset:
        source, ragged = row + (offset + start) * size, length - offset < width
        with code.when(ragged):
            spare.store(code.value(0, I16 * (width * size // 2)))
            job.matrix.copy.runs(Runs(spare, 0), Runs(source, 0), count=1, length=(length - offset) * size)
        source = ragged.select(spare, source)
        yield offset, [isa.load_floats(source + index * isa.lanes * size, size) for index in range(_VECTORS_IN_CHUNK)]


def _choose_scale(isa: Isa, job: _Floats, row: Value, size: int) -> tuple[Value, Value]:
    """The row's scale, which is NaN unless the row is finite, and its zero point as uint8."""
    code = row.code
    # Floats are compared by their bits. The largest as a signed integer is the greatest float, the largest as an
    # unsigned one is the most negative, and a NaN wins one or the other.
    greatest, least = code.variable(0, I32 * isa.lanes), code.variable(_SIGN, I32 * isa.lanes)
    with _chunks(isa, job, row, 0, job.k, size) as (_, vectors):
        for vector in vectors:
            greatest.set(greatest.max(vector.view(I32)))
            least.set(least.intrinsic("umax", vector.view(I32)))
    above_bits, below_bits = greatest.reduce("smax"), least.reduce("umax") & ~_SIGN
    above, below = above_bits.view(F32), below_bits.view(F32)
    scale = (above + below) / _LARGEST_CODE
    scale = (scale == math.inf).select(((above.to(F64) + below.to(F64)) / _LARGEST_CODE).to(F32), scale)
    scale = (scale == 0).select(1, scale)
    zero_point = isa.round_to_integer((below / scale).splat(isa.lanes))[0].clip(0, _LARGEST_CODE)
    return (above_bits.max(below_bits) < _INFINITY).select(scale, math.nan), zero_point


def _quantize(
    isa: Isa, read: ReadRows, job: _Floats, row: Value, target: Value, scale: Value, signed_zero: Value, size: int
) -> None:
    def write(divide: Callable[[Value], Value]) -> None:
        with _chunks(isa, job, row, read.first_k, read.depth, size) as (offset, vectors):
            codes = isa.saturate_to_bytes([isa.round_to_integer(divide(x)) for x in vectors], signed_zero)
            (target + offset).store(codes ^ SIGN_BIT if isa.a_is_unsigned else codes)

    if not isa.has_fma:
        return write(lambda x: x / scale)
    reciprocal = (row.code.value(1.0, F32) / scale).splat(isa.lanes)
    negated = (scale * -1).splat(isa.lanes)

    def by_reciprocal(x: Value) -> Value:
        """Adding the exact remainder's share gives the division's own bits, in a fraction of its time."""
        estimate = x * reciprocal
        return isa.fma(isa.fma(estimate, negated, x), reciprocal, estimate)

    is_ordinary = (scale > _ORDINARY_SCALES[0]) & (scale < _ORDINARY_SCALES[1])
    ordinary, extreme = row.code.either(is_ordinary)
    with ordinary:
        write(by_reciprocal)
    with extreme:
        write(lambda x: x / scale)
    return None


def float_rows(module: Module, isa: Isa, size: int) -> None:
    """For floats of `size` bytes."""
    read = ReadRows.define(module)
    code, job = read.code, _Floats.at(read.source)

    def row(index: Value) -> Value:
        return job.matrix.data + read.offset + (read.first_row + index) * job.matrix.row_stride

    # Choosing a scale is a long chain of dependent instructions, so it overlaps with quantizing the row before.
    with code.loop(0, read.rows + 1) as ahead:
        with code.when((read.first_k == 0) & (ahead < read.rows)):
            scale, zero_point = _choose_scale(isa, job, row(ahead), size)
            (job.row_scale + F32.size * ahead).store(scale)
            (job.row_zero + I32.size * ahead).store(zero_point)
        with code.when(ahead > 0):
            index = ahead - 1
            scale = (job.row_scale + F32.size * index).load(F32)
            signed_zero = ((job.row_zero + I32.size * index).load(I32) - SIGN_BIT).to(I16)
            _quantize(isa, read, job, row(index), read.target + index * read.target_stride, scale, signed_zero, size)


def float_reader(isa: Isa, x: Array, row_stride: int) -> Reader:
    size = x.layout.dtype.itemsize

    def read(rows: int) -> Reading:
        row_zero, row_scale = Scratch(I32.size * rows), Scratch(F32.size * rows)
        plane = _Floats(
            matrix=matrix(isa, x.start, row_stride, size),
            k=x.layout.shape[-1],
            ragged_chunk=Scratch(_VECTORS_IN_CHUNK * isa.lanes * size),
            row_zero=row_zero,
            row_scale=row_scale,
        )
        shift = flip_shift(np.dtype(np.uint8), isa.a_is_unsigned)
        return Reading(Code(float_rows, isa, (size,)), [plane], shift, row_zero, row_scale)

    return read
