"""`Dense`'s rows of A: each row of floats is quantized by its own range, as DynamicQuantizeLinear does a tensor."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager

from lowp._cpu.codegen.copy import Runs, copy_runs
from lowp._cpu.codegen.pack import READ_ROWS
from lowp._cpu.ir import F32, F64, I16, I32, Module, Operand, Value
from lowp._cpu.isa import Isa
from lowp._cpu.records import Job

_SIGN, _INFINITY = -(2**31), 0x7F800000


def _load_floats(source: Value, lanes: int, size: int) -> Value:
    if size > 2:
        return source.load((F32 if size == 4 else F64) * lanes).to(F32)
    # Integer steps, since LLVM calls a library for float16 on CPUs without an instruction for it.
    bits = source.load(I16 * lanes).to(I32)
    magnitude = (bits & 0x7FFF) << 13
    normal = magnitude + (magnitude >= 31 << 23).select(bits.code.value(224 << 23, bits.type), 112 << 23)
    subnormal = ((bits & 0x3FF).to(F32) * 2.0**-24).view(I32)
    return ((magnitude < 1 << 23).select(subnormal, normal) | bits & _SIGN).view(F32)


@contextmanager
def _chunks(
    isa: Isa, job: Job, spare: Value, row: Value, start: Operand, length: Value, size: int
) -> Iterator[tuple[Value, list[Value]]]:
    """A loop over four vectors of a row at a time. The last is filled out with zeros, which every range includes."""
    code, width = row.code, 4 * isa.lanes
    with code.loop(0, length, width) as offset:
        source, ragged = row + (offset + start) * size, length - offset < width
        with code.when(ragged):
            spare.store(code.value(0, I16 * (width * size // 2)))
            copy_runs(job, Runs(spare, 0), Runs(source, 0), 1, (length - offset) * size)
        source = ragged.select(spare, source)
        yield offset, [_load_floats(source + index * isa.lanes * size, isa.lanes, size) for index in range(4)]


def _choose_scale(isa: Isa, job: Job, spare: Value, row: Value, size: int) -> tuple[Value, Value]:
    """The row's scale, which is NaN unless the row is finite, and its zero point as uint8."""
    code = row.code
    # As bits, the largest signed is the greatest float, the largest unsigned the least, and NaN beats both.
    greatest, least = code.variable(0, I32 * isa.lanes), code.variable(_SIGN, I32 * isa.lanes)
    with _chunks(isa, job, spare, row, 0, job.k, size) as (_, vectors):
        for vector in vectors:
            greatest.set(greatest.max(vector.view(I32)))
            least.set(least.intrinsic("umax", vector.view(I32)))
    above_bits, below_bits = greatest.reduce("smax"), least.reduce("umax") & ~_SIGN
    above, below = above_bits.view(F32), below_bits.view(F32)
    scale = (above + below) / 255
    scale = (scale == math.inf).select(((above.to(F64) + below.to(F64)) / 255).to(F32), scale)
    scale = (scale == 0).select(1, scale)
    zero_point = isa.round_to_integer((below / scale).splat(isa.lanes))[0].clip(0, 255)
    return (above_bits.max(below_bits) < _INFINITY).select(scale, math.nan), zero_point


def float_reader(module: Module, isa: Isa, size: int) -> None:
    """For contiguous rows of floats of `size` bytes."""
    code = module.function("read_rows", READ_ROWS)
    job, (worker, a, first_row, rows, k, depth) = Job(code.arguments[0]), code.arguments[1:]
    spare = worker + job.tile_at
    with code.loop(0, rows) as index:
        row = a + (first_row + index) * job.a_row_stride
        scale_slot, zero_slot = worker + job.row_scale_at + 4 * index, worker + job.row_zero_at + 4 * index
        with code.when(k == 0):
            scale, zero_point = _choose_scale(isa, job, spare, row, size)
            scale_slot.store(scale)
            zero_slot.store(zero_point)
        scale, signed_zero = scale_slot.load(F32), (zero_slot.load(I32) - 128).to(I16)
        target = worker + job.staged_at + index * job.staged_stride
        with _chunks(isa, job, spare, row, k, depth, size) as (offset, vectors):
            codes = isa.narrow_to_bytes([isa.round_to_integer(vector / scale) for vector in vectors], signed_zero)
            (target + offset).store(codes ^ 0x80 if isa.a_is_unsigned else codes)
