"""AVX2, exactly, on vpmaddubsw: it saturates a pair of products in 16 bits, so it only gets pairs that fit."""

from __future__ import annotations

from lowp._cpu.isa.x86 import X86
from lowp._cpu.llvm.ir import BOOL, I8, I16, Value


class Avx2(X86):
    features: tuple[str, ...] = ("avx2", "fma", "f16c")
    lanes = 8
    a_is_unsigned = False
    byte_multiply = "pairs"

    def byte_pairs(self, unsigned: Value, signed: Value) -> Value:
        name = "pmaddubs.w" if self.lanes == 16 else "pmadd.ub.sw"
        return signed.code.call(self._intrinsic(name), I16 * (2 * self.lanes), unsigned, signed)

    def move_signs(self, a: Value, b: Value) -> tuple[Value, Value]:
        """Bytes with the same products as `a` and `b`, of which the first are unsigned. No `b` may be -128."""
        if self.lanes == 8 and "avx2" in self.features:
            b = b.code.call("llvm.x86.avx2.psign.b", b.type, b, a)
        else:
            b = (a < 0).select(-b, b)
        return a.code.call(f"llvm.abs.{a.type.suffix}", a.type, a, a.code.value(0, BOOL)), b

    def dot_quads(self, sums: Value, a: Value, b: Value) -> Value:
        # -a * b is |a| * ~b + |a| for a positive a. A pair of products fits int16 once it is negated.
        magnitudes, positive = a.max(-a), (a > 0).to(I8)
        negated = self.byte_pairs(magnitudes, b ^ positive) - self.byte_pairs(magnitudes, positive)
        return self.add_pairs(sums, negated, a.code.value(-1, negated.type))

    def sum_quads(self, sums: Value, b: Value) -> Value:
        pairs = self.byte_pairs(b.code.value(1, b.type), b)
        return self.dot_pairs(sums, pairs, b.code.value(1, pairs.type))

    def add_pairs(self, sums: Value, x: Value, y: Value) -> Value:
        return self.in_order(self.dot_pairs(sums, x, y))

    def dot_folded(self, sums: Value, magnitudes: Value, signs: Value, b: Value) -> Value:
        return self.add_pairs(sums, self.byte_pairs(magnitudes.view(I8), b), signs.view(I16))


class Avx512Bw(Avx2):
    """AVX-512 without VNNI, as on Skylake-SP: the same instructions on 512-bit registers."""

    features = ("avx512f", "avx512bw", "avx512dq", "avx512vl")
    lanes, registers = 16, 32
