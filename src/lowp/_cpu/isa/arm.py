"""Armv8.0's NEON, and the extensions that multiply bytes."""

from __future__ import annotations

from collections.abc import Sequence

from lowp._cpu.isa.base import Isa
from lowp._cpu.llvm.ir import I8, I16, I32, Function, Type, Value, concatenate

_FULL_SYSTEM = 15


def instruction(name: str, result: Type, *operands: Value) -> Value:
    """A NEON instruction whose intrinsic is overloaded on its result alone."""
    return operands[0].code.call(f"llvm.aarch64.neon.{name}.{result.suffix}", result, *operands)


def widening_instruction(name: str, result: Type, *operands: Value) -> Value:
    """A NEON instruction whose intrinsic is overloaded on its result and on its narrower operands."""
    return operands[0].code.call(
        f"llvm.aarch64.neon.{name}.{result.suffix}.{operands[-1].type.suffix}", result, *operands
    )


def multiply_add_halves(sums: Value, x: Value, y: Value) -> Value:
    """Adds the products of four int16 lanes. LLVM makes one smlal of it."""
    return sums + instruction("smull", sums.type, x, y)


def _saturate(low: Value, high: Value, element: Type) -> Value:
    """Two vectors saturated to half their width, and joined."""
    return concatenate([instruction("sqxtn", element * half.type.lanes, half) for half in (low, high)])


class Neon(Isa):
    features: tuple[str, ...] = ("neon",)
    registers = 32
    byte_multiply = "long"
    shifts_bytes = True
    a_is_unsigned = False  # smull, sdot and smmla all want both operands signed
    pairs_interleave = False

    def in_order(self, sums: Value) -> Value:
        """Keeps LLVM from regrouping the work around `sums`, which takes more registers than there are."""
        return sums.code.assembly("", "=w,0", sums.type, sums)

    def byte_products(self, a: Value, b: Value) -> tuple[Value, ...]:
        """The products of signed bytes, as a vector of int16 for each half."""
        return tuple(instruction("smull", I16 * 8, *halves) for halves in zip(a.split(8), b.split(8), strict=True))

    def widen_pairs(self, vectors: Sequence[Value]) -> list[Value]:
        """Each vector of int16 as the int32 sums of its neighbouring lanes."""
        return [widening_instruction("saddlp", I32 * self.lanes, vector) for vector in vectors]

    def add_neighbours(self, low: Value, high: Value) -> Value:
        """The sums of neighbouring lanes of `low`, and then those of `high`."""
        return instruction("addp", low.type, low, high)

    def dot_quads(self, sums: Value, a: Value, b: Value) -> Value:
        products = [instruction("smull", I16 * 8, a[half], b[half]) for half in (slice(8), slice(8, 16))]
        pairs = [widening_instruction("saddlp", sums.type, half) for half in products]
        return sums + instruction("addp", sums.type, *pairs)

    def multiply_tap_pair(self, sums: Sequence[Value], taps: Sequence[Value], weights: Sequence[Value]) -> list[Value]:
        values, factors = concatenate(taps).to(I16, signed=False), concatenate(weights).view(I16)
        updated = list(sums)
        for index in range(8):
            part = slice(4 * index, 4 * index + 4)
            updated[index % 4] = multiply_add_halves(updated[index % 4], values[part], factors[part])
        return updated

    def shift_left_saturating(self, x: Value, shift: Value) -> Value:
        return instruction("sqshl", x.type, x, shift)

    def multiply_high(self, x: Value, multiplier: Value) -> Value:
        return instruction("sqrdmulh", x.type, x, multiplier)

    def shift_right_rounding(self, x: Value, shift: Value) -> Value:
        return instruction("srshl", x.type, x, -shift)  # it adds the half in wider arithmetic, so nothing overflows

    def round_to_integer(self, x: Value) -> Value:
        result = I32 * self.lanes
        return x.code.call(f"llvm.aarch64.neon.fcvtns.{result.suffix}.{x.type.suffix}", result, x)  # it saturates

    def saturate_to_bytes(self, vectors: Sequence[Value], zero_point: Value) -> Value:
        pairs = [vectors[first : first + 2] for first in range(0, len(vectors), 2)]
        halves = [_saturate(pair[0], pair[-1], I16).intrinsic("sadd.sat", zero_point) for pair in pairs]
        return _saturate(halves[0], halves[-1], I8)[: self.lanes * len(vectors)]

    def look_up_nibbles(self, table: Value, indices: Value) -> Value:
        return instruction("tbl1", indices.type, table.load(I8 * 16, constant=True), indices)

    def look_up_bytes(self, table: Value, indices: Value) -> Value:
        found = [table.code.value(0, I8 * 16)] * (indices.type.lanes // 16)
        for first in range(0, 256, 64):  # tbx leaves a lane alone if its index is past these 64 entries
            entries, within = (table + first).load(I8 * 64, constant=True).split(16), (indices - first).split(16)
            found = [instruction("tbx4", I8 * 16, old, *entries, new) for old, new in zip(found, within, strict=True)]
        return concatenate(found)

    def pause(self, code: Function) -> None:
        # Most cores treat yield as a no-op. A barrier takes some tens of cycles, as x86's pause does.
        code.call("llvm.aarch64.isb", None, code.value(_FULL_SYSTEM, I32))


class NeonDot(Neon):
    features: tuple[str, ...] = ("neon", "dotprod")
    byte_multiply = "quads by lane"

    def dot_quads(self, sums: Value, a: Value, b: Value) -> Value:
        return widening_instruction("sdot", sums.type, sums, b, a)  # only the last operand can be a lane


class NeonI8mm(NeonDot):
    features = (*NeonDot.features, "i8mm")

    def multiply_matrices(self, sums: Value, rows: Value, columns: Value) -> Value:
        """Adds two rows times two columns, eight deep."""
        return widening_instruction("smmla", sums.type, sums, rows, columns)
