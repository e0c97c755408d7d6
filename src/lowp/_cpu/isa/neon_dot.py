"""Arm's dot product extension: sdot by lane, which takes each row of A as it lies."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from lowp._cpu.ir import I8, I32, Function, Value
from lowp._cpu.isa.arm import Arm, widening_instruction
from lowp._cpu.isa.base import Tile


class NeonDot(Arm):
    name = "neon_dot"
    features: tuple[str, ...] = ("neon", "dotprod")
    strip_columns = 8
    tile_rows, tile_strips = 5, 2  # a sixth row takes all 32 registers, and LLVM 20 then spills on Neoverse N1
    depth_group, depth_step = 4, 8
    dots_bytes = True
    products_per_cycle = 32

    def step(self, code: Function, tile: Tile, sums: Sequence[Value]) -> list[Value]:
        activations = [tile.row(row).load(I8 * self.depth_step).view(I32) for row in range(tile.rows)]
        for quad in range(self.depth_step // self.depth_group):
            lanes = [row.shuffle([quad] * self.lanes).view(I8) for row in activations]
            strips = [strip + quad * self.depth_group * self.strip_columns for strip in tile.strips]
            sums = self.multiply_group(self.dot_quads, sums, lanes, strips)
        return list(sums)

    def multiply_group(
        self,
        multiply_add: Callable[[Value, Value, Value], Value],
        sums: Sequence[Value],
        activations: Sequence[Value],
        strips: Sequence[Value],
    ) -> list[Value]:
        """Adds each of `activations` times each vector in one depth group of B.

        Each vector of B is used up before the next is loaded. In any other order LLVM runs out of registers.
        """
        offsets = range(0, self.depth_group * self.strip_columns, self.vector_bytes)
        pointers, updated = [strip + offset for strip in strips for offset in offsets], list(sums)
        for column, pointer in enumerate(pointers):
            weights = pointer.load(I8 * self.vector_bytes)
            for row, vector in enumerate(activations):
                index = row * len(pointers) + column
                updated[index] = multiply_add(updated[index], vector, weights)
        return updated

    def dot_quads(self, sums: Value, a: Value, b: Value) -> Value:
        return widening_instruction("sdot", sums.type, sums, b, a)  # only the last operand can be a lane
