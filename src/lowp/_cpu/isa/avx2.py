"""AVX2, exactly, on vpmaddubsw: it saturates a pair of products in 16 bits, so it only gets pairs that fit.

Its tile is `codegen/folded.py`.
"""

from __future__ import annotations

from collections.abc import Sequence

from lowp._cpu.ir import I8, I16, Function, Value
from lowp._cpu.isa.base import round_up
from lowp._cpu.isa.x86 import X86


class Avx2(X86):
    name = "avx2"
    features: tuple[str, ...] = ("avx2",)
    lanes = strip_columns = 8
    tile_rows, tile_strips = 256, 8  # a whole block, one row in registers at a time
    a_is_unsigned = sums_in_vectors = False
    arranges_a = True
    products_per_cycle = 32
    chunk_depth = 64  # its variants of B take 16 KiB

    def arranged_row_bytes(self, depth: int) -> int:
        return 3 * round_up(depth, self.chunk_depth) + 4

    def byte_pairs(self, unsigned: Value, signed: Value) -> Value:
        name = "pmaddubs.w" if self.lanes == 16 else "pmadd.ub.sw"
        return signed.code.call(self._intrinsic(name), I16 * (2 * self.lanes), unsigned, signed)

    def in_order(self, sums: Value) -> Value:
        """Keeps LLVM from regrouping the adds that made `sums`, which takes more registers than there are."""
        return sums.opaque()

    def dot_quads(self, sums: Value, a: Value, b: Value) -> Value:
        # -a * b is |a| * ~b + |a| for a positive a. A pair of products fits int16 once it is negated.
        magnitudes, positive = a.max(-a), (a > 0).to(I8)
        negated = self.byte_pairs(magnitudes, b ^ positive) - self.byte_pairs(magnitudes, positive)
        return self.in_order(self.dot_pairs(sums, negated, a.code.value(-1, negated.type)))

    def sum_quads(self, sums: Value, b: Value) -> Value:
        pairs = self.byte_pairs(b.code.value(1, b.type), b)
        return self.dot_pairs(sums, pairs, b.code.value(1, pairs.type))

    def dot_folded(self, sums: Value, magnitudes: Value, signs: Value, b: Value) -> Value:
        return self.in_order(self.dot_pairs(sums, self.byte_pairs(magnitudes.view(I8), b), signs.view(I16)))

    def peak_step(self, code: Function, sums: Sequence[Value], operand: Value) -> tuple[list[Value], int]:
        updated = []
        for total in sums:
            operand = operand.opaque()
            updated.append(self.dot_folded(total, operand, operand, operand.view(I8)))
        return updated, len(sums) * self.vector_bytes
