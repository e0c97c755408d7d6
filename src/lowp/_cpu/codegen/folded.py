"""Exact products at the speed of x86's saturating instruction, by folding A's signs into B.

vpmaddubsw gives `u0 * b0 + u1 * b1` in 16 bits, which always fits if neither `u` exceeds 128. With s the sign of a0,

    a0 * b0 + a1 * b1 = s * (|a0| * b0 + |a1| * b1)             if a1 has the same sign
                      = s * (|a0| * b0 + |a1| * ~b1) - a1       if not, as ~b1 is -b1 - 1

vpmaddwd applies `s` while it widens, and the `- a1` terms add up to one correction for the row. Four depths of B
then have four variants, which are laid out in the level 1 cache, a chunk of the depth at a time. Each four values
of A only say which variant to load, so the loop has the saturating kernel's three vector instructions and no others.

Arranged A, for one tile:

    | chunk 0: row 0 | row 1 | ... | chunk 1: row 0 | ... | int32 corrections |
               magnitudes, int16 signs, int32 offsets of variants: `_CHUNK` bytes each
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from lowp._cpu.ir import I8, I16, I32, I64, Function, Operand, Value, Variable
from lowp._cpu.isa.avx2 import Folded
from lowp._cpu.isa.base import STRIP_HEADER_BYTES

_CHUNK = Folded.chunk_depth
_RECORD_BYTES = 3 * _CHUNK
_COMPLEMENTS = 0, 0xFF00, 0xFF000000, 0xFF00FF00


_LOOKAHEAD = 12  # how far ahead, in depth, a variant's address is worked out; tuned on Skylake-SP


def _chunk(a: Value, rows: Value, k: Operand) -> Value:
    return a + rows * 3 * k


def _corrections(a: Value, rows: Value, depth: Value) -> Value:
    return _chunk(a, rows, (depth + (_CHUNK - 1)) & -_CHUNK)


def arrange(isa: Folded, target: Value, source: Value, stride: Value, rows: Value, depth: Value) -> None:
    """From rows of int8 in scratch, which it reads on to a whole vector."""
    code, width, variant_bytes = target.code, isa.vector_bytes, 4 * isa.tile_columns
    zero, whole = code.value(0, I32 * isa.lanes), depth & -width
    last_bytes = (code.constant(I8, range(width)) < (depth - whole).to(I8)).to(I8)
    offset_steps = code.constant(I16, [-variant_bytes, -2 * variant_bytes] * isa.lanes)

    def fold(values: Value, k: Value) -> None:
        pairs = values.view(I16)
        first = pairs << 8
        differ = (first ^ pairs) >> 15
        record = _chunk(target, rows, k & -_CHUNK) + row * _RECORD_BYTES + (k & _CHUNK - 1)
        record.store(values.max(-values))
        (record + _CHUNK).store(first >> 15 | 1)
        (record + 2 * _CHUNK).store(isa.dot_pairs(zero, differ, offset_steps))
        correction.set(isa.dot_pairs(correction, differ, pairs >> 8))

    with code.loop(0, rows) as row:
        line, correction = source + row * stride, code.variable(zero)
        with code.loop(0, whole, width) as k:
            fold((line + k).load(I8 * width), k)
        with code.when(whole < depth):
            fold((line + whole).load(I8 * width) & last_bytes, whole)
        (_corrections(target, rows, depth) + 4 * row).store(correction.reduce("add"))


def _multiply(isa: Folded, sums: Sequence[Variable], record: Value, variants: Value, depth: int) -> None:
    """One row's products over `depth`, with no loop."""
    row_bytes, addresses = 4 * isa.tile_columns, {}
    centre = depth * row_bytes // 2  # AVX-512's short displacements reach 8 KiB each way
    for k in range(-_LOOKAHEAD, depth, 4):
        if k + _LOOKAHEAD < depth:
            offset = (record + (k + _LOOKAHEAD + 2 * _CHUNK)).load(I32).to(I64, signed=False)
            # An address with an index would cost Intel's cores an extra slot in each multiply.
            addresses[k + _LOOKAHEAD] = (variants + centre + offset).opaque()
        if k >= 0:
            magnitudes, signs = ((record + (k + plane * _CHUNK)).load(I32).splat(isa.lanes) for plane in range(2))
            for index, total in enumerate(sums):
                weights = addresses[k] + (k * row_bytes - centre + index * isa.vector_bytes)
                total.set(isa.dot_folded(total, magnitudes, signs, weights.load(I8 * isa.vector_bytes)))


def tile(code: Function, isa: Folded, strips: int) -> None:
    """The body of `tile` for any number of rows. The variants go after the target's `tile_rows` rows."""
    start, start_stride, a, _, b, strip_stride, depth, target, rows, _ = code.arguments
    vector, row_bytes = I32 * isa.lanes, 4 * isa.tile_columns
    offsets = range(0, strips * isa.vector_bytes, isa.vector_bytes)
    variants, corrections = target + isa.tile_rows * row_bytes, _corrections(a, rows, depth)

    @contextmanager
    def each_row() -> Iterator[tuple[list[Variable], Value]]:
        with code.loop(0, rows) as row:
            sums = [code.variable((source + row * stride + offset).load(vector)) for offset in offsets]
            with code.when(first == 0):
                correction = (corrections + 4 * row).load(I32).splat(isa.lanes)
                for total in sums:
                    total.set(total + correction)
            yield sums, _chunk(a, rows, first) + row * _RECORD_BYTES
            for total, offset in zip(sums, offsets, strict=True):
                (target + row * row_bytes + offset).store(total)

    with code.loop(0, depth.max(1), _CHUNK) as first:
        count = (depth - first).min(_CHUNK)
        with code.loop(0, count, 4) as k:
            for strip, offset in enumerate(offsets):
                packed = b + strip_stride * strip + STRIP_HEADER_BYTES + (first + k) * isa.strip_columns
                (packed + _CHUNK * isa.strip_columns).prefetch(level=2)
                weights = packed.load(vector)
                for index, complement in enumerate(_COMPLEMENTS):
                    (variants + k * row_bytes + (index * row_bytes + offset)).store(weights ^ complement)
        source, stride = (first == 0).select(start, target), (first == 0).select(start_stride, row_bytes)
        unrolls = strips == isa.tile_strips  # for narrower tiles too, it would only slow the first call
        whole, ragged = code.either((count == _CHUNK) & unrolls)
        with whole:
            if unrolls:
                with each_row() as (sums, record):
                    _multiply(isa, sums, record, variants, _CHUNK)
        with ragged, each_row() as (sums, record):
            done: Operand = 0
            for step in (32, 8, 4) if unrolls else (16, 4):
                with code.loop(done, count & -step, step) as k:
                    _multiply(isa, sums, record + k, variants + k * row_bytes, step)
                done = count & -step
