"""AVX2, exactly, on vpmaddubsw: it saturates a pair of products in 16 bits, so it only gets pairs that fit."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

from lowp._cpu.ir import I8, I16, I32, Function, Value
from lowp._cpu.isa.base import Isa, Tile, round_up
from lowp._cpu.isa.x86 import X86

_MOST_UNFOLDED_ROWS = 4  # measured on Skylake-SP


class Avx2(X86):
    name = "avx2"
    features: tuple[str, ...] = ("avx2",)
    lanes = strip_columns = 8
    tile_rows, tile_strips = 1, 4
    products_per_cycle = 16

    def for_rows(self, m: int) -> Isa:
        return self if m <= _MOST_UNFOLDED_ROWS else self._folded

    @cached_property
    def _folded(self) -> Isa:
        sizes = {"tile_strips": 64 // self.strip_columns, "products_per_cycle": 2 * self.products_per_cycle}
        return type(f"Folded{type(self).__name__}", (Folded, type(self)), sizes)()

    def byte_pairs(self, unsigned: Value, signed: Value) -> Value:
        name = "pmaddubs.w" if self.lanes == 16 else "pmadd.ub.sw"
        return signed.code.call(self._intrinsic(name), I16 * (2 * self.lanes), unsigned, signed)

    def in_order(self, sums: Value) -> Value:
        """Keeps LLVM from regrouping the adds that made `sums`, which takes more registers than there are."""
        return sums.opaque()

    def step(self, code: Function, tile: Tile, sums: Sequence[Value]) -> list[Value]:
        quads = [tile.row(row).load(I32).splat(self.lanes).view(I8) for row in range(tile.rows)]
        updated = list(sums)
        for column, strip in enumerate(tile.strips):  # one at a time, for want of registers
            weights = strip.load(I8 * self.vector_bytes)
            for index, quad in zip(range(column, len(sums), len(tile.strips)), quads, strict=True):
                updated[index] = self.dot_quads(sums[index], quad, weights)
        return updated

    def dot_quads(self, sums: Value, a: Value, b: Value) -> Value:
        ones = sums.code.value(1, I16 * (2 * self.lanes))
        for part in (0x7F, 0x80):  # at most 128 each, so a pair of products fits
            sums = self.in_order(self.dot_pairs(sums, self.byte_pairs(a & part, b), ones))
        return sums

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


class Folded(Avx2):
    """The same instructions for more rows, with A's signs folded into B: see `codegen/folded.py`."""

    tile_rows = 256  # a whole block
    a_is_unsigned = sums_in_vectors = False
    arranges_a = True
    chunk_depth = 64  # its variants of B take 16 KiB
    dot_quads = Isa.dot_quads

    def arranged_row_bytes(self, depth: int) -> int:
        return 3 * round_up(depth, self.chunk_depth) + 4
