"""AVX2, exactly: bytes are widened for vpmaddwd, because vpmaddubsw saturates a pair of products in 16 bits."""

from __future__ import annotations

from collections.abc import Sequence

from lowp._cpu.ir import I8, I16, I32, Function, Value
from lowp._cpu.isa.base import Tile
from lowp._cpu.isa.x86 import X86


class Avx2(X86):
    name = "avx2"
    features = ("avx2",)
    lanes = strip_columns = 8
    tile_rows, tile_strips = 6, 2
    depth_group = depth_step = 2
    arranges_a, arranged_value_bytes = True, 2
    products_per_cycle = 24

    def arrange(self, rows: Sequence[Value]) -> Value:
        return rows[0].to(I16, signed=False)

    def step(self, code: Function, tile: Tile, sums: Sequence[Value]) -> list[Value]:
        weights = [strip.load(I8 * 16).to(I16) for strip in tile.strips]
        updated: list[Value] = []
        for row in range(tile.rows):
            activations = tile.row(row).load(I32).splat(self.lanes).view(I16)
            for strip in weights:
                updated.append(self.dot_pairs(sums[len(updated)], activations, strip))
        return updated

    def peak_step(self, code: Function, sums: Sequence[Value], operand: Value) -> tuple[list[Value], int]:
        # vpmaddwd alone: the add that must follow it can use another pipe.
        zero = code.value(0, operand.type)
        return [self.dot_pairs(zero, total.view(I16), operand.view(I16)) for total in sums], len(sums) * 16
