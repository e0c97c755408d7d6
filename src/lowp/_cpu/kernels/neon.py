"""Arm's microkernels. Each multiplies by lane, which takes several of a row's values in one load."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from lowp._cpu.isa.arm import NeonI8mm, multiply_add_halves
from lowp._cpu.kernels.registers import RegisterTile, StepOperands
from lowp._cpu.llvm.ir import I8, I16, I32, I64, Function, Value, concatenate, interleave


class ByLane(RegisterTile):
    def height(self, strips: int) -> int:
        return self.tile_rows  # each row takes a vector register


class Widening(ByLane):
    """Armv8.0, exactly: bytes are widened for smlal, because two products of -128 overflow a 16-bit lane."""

    strip_columns = 16
    depth_group, depth_step = 1, 8

    def _load(self, place: Value, count: int) -> Value:
        return place.load(I8 * count).to(I16) if self.value_bytes == 1 else place.load(I16 * count)

    def step(self, step: StepOperands, sums: Sequence[Value]) -> list[Value]:
        values, (strip,) = self.depth_step // self.value_bytes, step.strips
        activations = [self._load(step.row(row), values) for row in range(step.rows)]
        for k in range(values):
            line = self._load(strip + k * self.depth_group * self.strip_columns, self.strip_columns)
            weights = [line[first : first + self.lanes] for first in range(0, self.strip_columns, self.lanes)]
            factors = [(vector, row.shuffle([k] * self.lanes)) for row in activations for vector in weights]
            sums = [multiply_add_halves(total, *pair) for total, pair in zip(sums, factors, strict=True)]
        return list(sums)

    def peak_step(self, code: Function, sums: Sequence[Value], operand: Value) -> tuple[list[Value], int]:
        factor = operand.view(I16)[: self.lanes]
        updated = [multiply_add_halves(total, total.view(I16)[: self.lanes], factor) for total in sums]
        return updated, len(sums) * self.lanes


class Halves(Widening):
    """smlal, for operands that are int16 already."""

    value_bytes = 2
    depth_group, depth_step = 2, 16


class DotByLane(ByLane):
    """sdot, which takes each row of A as it lies."""

    strip_columns = 8
    depth_group, depth_step = 4, 8

    def step(self, step: StepOperands, sums: Sequence[Value]) -> list[Value]:
        activations = [step.row(row).load(I8 * self.depth_step).view(I32) for row in range(step.rows)]
        for quad in range(self.depth_step // self.depth_group):
            lanes = [row.shuffle([quad] * self.lanes).view(I8) for row in activations]
            strips = [strip + quad * self.depth_group * self.strip_columns for strip in step.strips]
            sums = self.multiply_group(self.isa.dot_quads, sums, lanes, strips)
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
        offsets = range(0, self.depth_group * self.strip_columns, self.isa.vector_bytes)
        pointers, updated = [strip + offset for strip in strips for offset in offsets], list(sums)
        for column, pointer in enumerate(pointers):
            weights = pointer.load(I8 * self.isa.vector_bytes)
            for row, vector in enumerate(activations):
                index = row * len(pointers) + column
                updated[index] = multiply_add(updated[index], vector, weights)
        return updated


def _zip_halves(x: Value, y: Value) -> list[Value]:
    """The two low halves, then the two high ones. It turns two rows into two vectors of sums, and back."""
    return [vector.view(x.type * 0) for vector in interleave([x.view(I64), y.view(I64)])]


@dataclass(frozen=True, eq=False)
class TwoByTwo(DotByLane):
    """smmla, which multiplies two rows by two columns, eight deep.

    A, arranged       | row 0: k0..k7 | row 1: k0..k7 | row 0: k8..k15 | ...
    B                 | column 0: k0..k7 | column 1: k0..k7 | column 2: k0..k7 | ...
    a vector of sums  | row 0: column 0, column 1 | row 1: column 0, column 1 |
    """

    isa: NeonI8mm
    depth_group = depth_step = 8
    row_group = 2
    arranges_a = True

    def arrange(
        self, target: Value, target_stride: Value, source: Value, stride: Value, rows: Value, depth: Value
    ) -> None:
        code, vector = target.code, I8 * self.isa.vector_bytes
        with code.loop(0, rows, self.row_group) as row, code.loop(0, depth, vector.size) as k:
            upper, lower = ((source + (row + line) * stride + k).load(vector) for line in range(self.row_group))
            (target + row * target_stride + k * self.row_group).store(concatenate(_zip_halves(upper, lower)))

    def start_sums(self, rows: Sequence[Sequence[Value]]) -> list[Value]:
        row_pairs = zip(rows[::2], rows[1::2], strict=True)
        return [total for pair in row_pairs for x, y in zip(*pair, strict=True) for total in _zip_halves(x, y)]

    def step(self, step: StepOperands, sums: Sequence[Value]) -> list[Value]:
        activations = [step.row(row).load(I8 * self.isa.vector_bytes) for row in range(0, step.rows, self.row_group)]
        return self.multiply_group(self.isa.multiply_matrices, sums, activations, step.strips)

    def sums_by_row(self, sums: Sequence[Value], rows: int) -> list[Sequence[Value]]:
        by_row: list[Sequence[Value]] = []
        for pair in super().sums_by_row(sums, rows // 2):
            by_row += zip(*map(_zip_halves, pair[::2], pair[1::2]), strict=True)
        return by_row

    def peak_step(self, code: Function, sums: Sequence[Value], operand: Value) -> tuple[list[Value], int]:
        updated = [self.isa.multiply_matrices(total, operand.view(I8), operand.view(I8)) for total in sums]
        return updated, len(sums) * self.lanes * self.depth_group
