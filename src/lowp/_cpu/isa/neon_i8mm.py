"""Arm's int8 matrix extension: smmla multiplies two rows by two columns, eight deep.

A, arranged     | row 0: k0..k7 | row 1: k0..k7 | row 0: k8..k15 | ...
B               | column 0: k0..k7 | column 1: k0..k7 | column 2: k0..k7 | ...
an accumulator  | row 0: column 0, column 1 | row 1: column 0, column 1 |
"""

from __future__ import annotations

from collections.abc import Sequence

from lowp._cpu.ir import I8, I64, Function, Value, concatenate, interleave
from lowp._cpu.isa.arm import widening_instruction
from lowp._cpu.isa.base import Tile
from lowp._cpu.isa.neon_dot import NeonDot


def _zip_halves(x: Value, y: Value) -> list[Value]:
    """The two low halves, then the two high ones. It turns two rows into two accumulators, and back."""
    return [vector.view(x.type * 0) for vector in interleave([x.view(I64), y.view(I64)])]


def _multiply_add_matrices(sums: Value, rows: Value, columns: Value) -> Value:
    return widening_instruction("smmla", sums.type, sums, rows, columns)


class NeonI8mm(NeonDot):
    name = "neon_i8mm"
    features = (*NeonDot.features, "i8mm")
    tile_rows = 6
    depth_group = depth_step = 8
    row_group = 2
    arranges_a = True
    products_per_cycle = 96

    def arrange(self, rows: Sequence[Value]) -> Value:
        return concatenate(_zip_halves(*rows))

    def load_sums(self, code: Function, start: Value, stride: Value, rows: int, columns: int) -> list[Value]:
        by_row = super().sums_by_row(super().load_sums(code, start, stride, rows, columns), rows)
        row_pairs = zip(by_row[::2], by_row[1::2], strict=True)
        return [total for pair in row_pairs for x, y in zip(*pair, strict=True) for total in _zip_halves(x, y)]

    def step(self, code: Function, tile: Tile, sums: Sequence[Value]) -> list[Value]:
        activations = [tile.row(row).load(I8 * self.vector_bytes) for row in range(0, tile.rows, self.row_group)]
        return self.multiply_group(_multiply_add_matrices, sums, activations, tile.strips)

    def peak_step(self, code: Function, sums: Sequence[Value], operand: Value) -> tuple[list[Value], int]:
        updated = [_multiply_add_matrices(total, operand.view(I8), operand.view(I8)) for total in sums]
        return updated, len(sums) * self.lanes * self.depth_group

    def sums_by_row(self, sums: Sequence[Value], rows: int) -> list[Sequence[Value]]:
        by_row: list[Sequence[Value]] = []
        for pair in super().sums_by_row(sums, rows // 2):
            by_row += zip(*map(_zip_halves, pair[::2], pair[1::2]), strict=True)
        return by_row
