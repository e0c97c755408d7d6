"""What an instruction set supplies. Each default here is plain IR, which is exact on any CPU."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from lowp._cpu.llvm.ir import F32, F64, I8, I16, I32, I64, Function, Type, Value, concatenate, interleave, vector_of
from lowp._spec.checks import INT32

PAST_ANY_CODE = 2.0**17  # a scaled value this large saturates, whatever the zero point
_HALF_INFINITY, _HALF_NAN = 0x7C00, 0x7E00


class Scaling(NamedTuple):
    """Fixed-point arithmetic for one vector of columns, in two parts, so that many rows can share the first."""

    terms: Sequence[Value]  # which depend only on the columns
    formula: Callable[..., Value]  # of a vector of int32 sums, and then the terms

    def __call__(self, sums: Value) -> Value:
        return self.formula(sums, *self.terms)


class Isa:
    """One instruction set: its vectors, its dot products, and quicker forms of a few steps of the output stages."""

    features: tuple[str, ...] = ()  # all that LLVM may use
    lanes = 4  # int32 lanes in a vector
    registers = 16
    a_is_unsigned = True  # in `dot_quads`
    pairs_interleave = True  # in the weights of `multiply_tap_pair`; or else the first tap's all come first
    # Its instruction for bytes: "quads" or "quads by lane" add four products in 32 bits, "pairs" adds two in 16, and
    # "long" only widens each to 16.
    byte_multiply: str | None = None
    shifts_bytes = False  # whether a shift can work within each byte
    masks_stores = False  # whether storing some of a vector's bytes is one instruction

    def __repr__(self) -> str:
        return type(self).__name__

    @property
    def vector_bytes(self) -> int:
        return 4 * self.lanes

    @property
    def dots_bytes(self) -> bool:
        """Whether `dot_quads` is one instruction."""
        return self.byte_multiply in ("quads", "quads by lane")

    def quad_order(self) -> list[int]:
        """Which of a vector's bytes each lane of `quads` holds: vector i has bytes 4i to 4i + 3 of every sixteen."""
        return [16 * (lane // 4) + 4 * vector + lane % 4 for vector in range(4) for lane in range(self.lanes)]

    def natural_order(self) -> list[int]:
        """The shuffle that undoes `quad_order`."""
        return sorted(range(self.vector_bytes), key=self.quad_order().__getitem__)

    def in_register(self, offset: Value) -> Value:
        """An offset that an inner loop should keep as it is, rather than work out again."""
        return offset

    def load_floats(self, source: Value, size: int) -> Value:
        """A vector of float32, from floats of `size` bytes."""
        lanes = self.lanes
        if size > 2:
            return source.load((F32 if size == 4 else F64) * lanes).to(F32)
        return self.widen_halves(source.load(I16 * lanes))

    @property
    def converts_halves(self) -> bool:
        """Without instructions for float16, LLVM would call a library."""
        return not {"f16c", "avx512f", "neon"}.isdisjoint(self.features)

    def widen_halves(self, halves: Value) -> Value:
        """float32, from the bits of float16. That is no `Type`, since nothing computes in it."""
        code, floats = halves.code, F32 * halves.type.lanes
        if self.converts_halves:
            half = halves.type.text.replace("i16", "half")
            viewed = code.emit(halves.type, f"bitcast {halves.typed} to {half}")
            return code.emit(floats, f"fpext {half} {viewed.text} to {floats.text}")
        bits = halves.to(I32)
        magnitude = (bits & 0x7FFF) << 13
        normal = magnitude + (magnitude >= 31 << 23).select(code.value(224 << 23, bits.type), 112 << 23)
        subnormal = ((bits & 0x3FF).to(F32) * 2.0**-24).view(I32)
        return ((magnitude < 1 << 23).select(subnormal, normal) | bits & INT32[0]).view(F32)

    def narrow_to_halves(self, x: Value) -> Value:
        """The bits of the nearest float16, ties to even."""
        code, halves = x.code, I16 * x.type.lanes
        if self.converts_halves:
            half = halves.text.replace("i16", "half")
            narrow = code.emit(halves, f"fptrunc {x.typed} to {half}")
            return code.emit(halves, f"bitcast {half} {narrow.text} to {halves.text}")
        bits = x.view(I32)
        magnitude = bits & INT32[1]
        subnormal = (magnitude.view(F32) + 0.5).view(I32) & 0x7FF  # the sum's last bit is worth 2**-24
        is_odd = (magnitude >> 13) & 1
        normal = ((magnitude - (112 << 23) + 0xFFF + is_odd) >> 13).min(_HALF_INFINITY)
        rounded = (magnitude < 113 << 23).select(subnormal, normal)
        return ((x != x).select(_HALF_NAN, rounded) | ((bits >> 16) & 0x8000)).to(I16)

    def store_first(self, target: Value, values: Value, count: Value) -> None:
        """Stores just the first `count` lanes if it `masks_stores`, and otherwise all of them."""
        if self.masks_stores:
            target.store_where(values, target.code.constant(I16, range(values.type.lanes)) < count.to(I16))
        else:
            target.store(values)

    # Products

    def dot_pairs(self, sums: Value, x: Value, y: Value) -> Value:
        """Adds to each int32 lane the products of its two int16 lanes."""
        products = x.to(I32) * y.to(I32)
        return sums + (products[::2] + products[1::2])

    def add_pairs(self, sums: Value, x: Value, y: Value) -> Value:
        """`dot_pairs`, as one of a long chain in a tile."""
        return self.dot_pairs(sums, x, y)

    def dot_quads(self, sums: Value, a: Value, b: Value) -> Value:
        """Adds to each int32 lane the products of its four bytes: A's, signed as A is here, by B's int8."""
        for x, y in zip(_split_bytes(a, not self.a_is_unsigned), _split_bytes(b, True), strict=True):
            sums = self.dot_pairs(sums, x, y)
        return sums

    def sum_quads(self, sums: Value, b: Value) -> Value:
        """Adds to each int32 lane its four int8 values."""
        return self.dot_quads(sums, b.code.value(1, b.type), b)

    def multiply_tap_pair(self, sums: Sequence[Value], taps: Sequence[Value], weights: Sequence[Value]) -> list[Value]:
        """Adds two vectors of uint8, times four of int16, to four of sums in `quad_order`."""
        zero = taps[0].code.value(0, taps[0].type)
        pairs = [pair for half in interleave(taps, span=16) for pair in interleave([half, zero], span=16)]
        return [self.dot_pairs(*terms) for terms in zip(sums, _as_int16(pairs), _as_int16(weights), strict=True)]

    # Steps of the output stages, on one vector of int32 or float32

    def shift_left_saturating(self, x: Value, shift: Value) -> Value:
        shifted = x << shift
        return (shifted >> shift == x).select(shifted, (x >> 31) ^ INT32[1])

    def multiply_high(self, x: Value, multiplier: Value) -> Value:
        """`(x * multiplier + 2**30) >> 31`, for a multiplier that is not negative."""
        return ((x.to(I64) * multiplier.to(I64) + 2**30) >> 31).to(I32)

    def shift_right_rounding(self, x: Value, shift: Value) -> Value:
        """`x / 2**shift` to the nearest integer, ties up, for `x < 2**31 - 1`. Adding half first could overflow."""
        last = shift.min(1)
        return ((x >> (shift - last)) + last) >> last

    def round_twice(self, multiplier: Value, shift: Value, ties_away: Value) -> Scaling:
        """`multiply_high`, then `shift_right_rounding`, whose ties go away from zero if the scalar `ties_away` is 1."""

        def formula(x: Value, multiplier: Value, shift: Value, away: Value) -> Value:
            high = self.multiply_high(x, multiplier)
            # Taking 1 from a negative value turns ties up into ties away. `high` is never the least int32.
            return self.shift_right_rounding(high + ((high & away) >> 31), shift)

        return Scaling([multiplier, shift, -shift & -ties_away], formula)

    def scale_down(self, multiplier: Value, shift: Value, rounds_product: bool) -> Scaling:
        """`multiply_high`, or its floor unless it `rounds_product`, then `shift_right_rounding` by at least 2."""

        def formula(x: Value, multiplier: Value, shift: Value) -> Value:
            if rounds_product:
                return self.shift_right_rounding(self.multiply_high(x, multiplier), shift)
            return self.shift_right_rounding(((x.to(I64) * multiplier.to(I64)) >> 31).to(I32), shift)

        return Scaling([multiplier, shift], formula)

    def round_to_integer(self, x: Value) -> Value:
        """The nearest integer to `x < 2**31`, ties to even. Past `PAST_ANY_CODE`, any past it on the same side."""
        magic = 3 * 2**22  # floats this large have no fraction, so adding it rounds
        moved = x.clip(-PAST_ANY_CODE, PAST_ANY_CODE) + magic
        return moved.view(I32) - x.code.value(magic, x.type).view(I32)

    def saturate_to_bytes(self, vectors: Sequence[Value], zero_point: Value) -> Value:
        """Up to four vectors plus an int16 scalar, saturated to int8 and joined."""
        halves = concatenate(vectors).clip(-(2**15), 2**15 - 1).to(I16)
        return halves.intrinsic("sadd.sat", zero_point).clip(-128, 127).to(I8)

    def narrow_to_bytes(self, vectors: Sequence[Value], signed: bool) -> Value:
        """Up to four vectors, saturated to int8 or to uint8 and joined."""
        shift = 0 if signed else -128
        return self.saturate_to_bytes(vectors, vectors[0].code.value(shift, I16)) ^ shift

    @property
    def has_fma(self) -> bool:
        return not {"fma", "avx512f", "neon"}.isdisjoint(self.features)

    def fma(self, x: Value, y: Value, z: Value) -> Value:
        """`x * y + z` in float32, rounded once."""
        if self.has_fma:
            return x.code.call(f"llvm.fma.{x.type.suffix}", x.type, x, y, z)
        product, addend = x.to(F64) * y.to(F64), z.to(F64)  # exact
        total = product + addend
        part = total - product
        error = (product - (total - part)) + (addend - part)
        # Rounding to odd keeps the fact that the sum was inexact, so that rounding again is right.
        toward_zero = total.view(I64) + ((total.view(I64) ^ error.view(I64)) >> 63)
        return ((error < 0) | (error > 0)).select((toward_zero | 1).view(F64), total).to(F32)

    def look_up_bytes(self, table: Value, indices: Value) -> Value:
        """For 16 or more unsigned bytes, their entries in a table of 256 bytes."""
        return look_up_each(table, indices, I8)

    def look_up_nibbles(self, table: Value, indices: Value) -> Value:
        """For a vector of bytes below 16, their entries in a table of 16 bytes."""
        return look_up_each(table, indices, I8)

    def sum_bytes(self, run: Value, length: Value) -> Value:
        """The int32 sum of a run of bytes, signed as A is here. It reads up to a vector past the end."""
        code, vector = run.code, I8 * self.vector_bytes
        total, whole = code.variable(0, I32 * self.lanes), length & -self.vector_bytes
        with code.loop(0, whole, self.vector_bytes) as offset:
            total.set(self.dot_quads(total, (run + offset).load(vector), code.value(1, vector)))
        wanted = code.constant(I8, range(self.vector_bytes)) < (length - whole).to(I8)
        return self.dot_quads(total, (run + whole).load(vector), wanted.to(I8, signed=False)).reduce("add")

    def pause(self, code: Function) -> None:
        """Tells the core that this is a spin loop."""


def look_up_each(table: Value, indices: Value, entry: Type) -> Value:
    """The entries at a vector of unsigned bytes, one at a time."""
    places = (indices[lane].to(I64, signed=False) * entry.size for lane in range(indices.type.lanes))
    return vector_of([(table + place).load(entry, constant=True) for place in places])


def quads(lines: Sequence[Value]) -> list[Value]:
    """Four vectors of bytes, with one byte of each to a lane. No byte leaves its sixteen, which x86 does faster."""
    upper, lower = interleave(lines[:2], span=16), interleave(lines[2:], span=16)
    pairs = [_as_int16(halves) for halves in zip(upper, lower, strict=True)]
    return [quad.view(I8) for pair in pairs for quad in interleave(pair, span=8)]


def _as_int16(vectors: Sequence[Value]) -> list[Value]:
    return [vector.view(I16) for vector in vectors]


def _split_bytes(vector: Value, signed: bool) -> tuple[Value, Value]:
    """The even bytes and the odd ones, each widened to int16 where they lie."""
    pairs = vector.view(I16)
    return ((pairs << 8) >> 8, pairs >> 8) if signed else (pairs & 0xFF, pairs.shift_in_zeros(8))
