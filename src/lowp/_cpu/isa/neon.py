"""Armv8.0 NEON, exactly: bytes are widened for smlal, because two products of -128 overflow a 16-bit lane."""

from __future__ import annotations

from collections.abc import Sequence

from lowp._cpu.ir import I8, I16, Function, Value
from lowp._cpu.isa.arm import Arm, instruction, multiply_add_halves, widening_instruction
from lowp._cpu.isa.base import Tile


class Neon(Arm):
    name = "neon"
    features = ("neon",)
    strip_columns = 16
    tile_rows, tile_strips = 5, 1  # a sixth row spills, as B must be widened well ahead of its use
    depth_group, depth_step = 1, 8
    products_per_cycle = 4

    def step(self, code: Function, tile: Tile, sums: Sequence[Value]) -> list[Value]:
        activations = [tile.row(row).load(I8 * self.depth_step).to(I16) for row in range(tile.rows)]
        (strip,) = tile.strips
        for k in range(self.depth_step):
            line = (strip + k * self.strip_columns).load(I8 * self.strip_columns).to(I16)
            weights = [line[first : first + self.lanes] for first in range(0, self.strip_columns, self.lanes)]
            factors = [(vector, row.shuffle([k] * self.lanes)) for row in activations for vector in weights]
            sums = [multiply_add_halves(total, *pair) for total, pair in zip(sums, factors, strict=True)]
        return list(sums)

    def peak_step(self, code: Function, sums: Sequence[Value], operand: Value) -> tuple[list[Value], int]:
        factor = operand.view(I16)[: self.lanes]
        updated = [multiply_add_halves(total, total.view(I16)[: self.lanes], factor) for total in sums]
        return updated, len(sums) * self.lanes

    def dot_quads(self, sums: Value, a: Value, b: Value) -> Value:
        products = [instruction("smull", I16 * 8, a[half], b[half]) for half in (slice(8), slice(8, 16))]
        pairs = [widening_instruction("saddlp", sums.type, half) for half in products]
        return sums + instruction("addp", sums.type, *pairs)
