"""Intel AMX: up to 2 x 2 accumulator tiles of 16 x 16 sums. Its other steps are AVX-512's.

It has run only as a model in plain IR, never on hardware, so it is not the default.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence

from lowp._cpu import host
from lowp._cpu.ir import I8, Function, Operand, Value
from lowp._cpu.isa.avx512_vnni import Avx512Vnni
from lowp._cpu.isa.base import Tile

_FIRST_A, _FIRST_B = 4, 6  # registers 0 to 3 hold the sums
# Palette 1, with each of the eight registers 64 bytes wide and 16 rows high.
CONFIGURATION = struct.pack("<B15x8H16x8B8x", 1, *[64] * 8, *[16] * 8)


def _accumulators(rows: int, columns: int) -> Iterator[tuple[int, int, int]]:
    """Each accumulator's register, first row and first column."""
    for row in range(0, rows, 16):
        for column in range(0, columns, 16):
            yield row // 8 + column // 16, row, column


class Amx(Avx512Vnni):
    name = "amx"
    features = (*Avx512Vnni.features, "amx-tile", "amx-int8")
    tile_rows, tile_strips = 32, 2
    depth_step = 64
    row_group = 16
    sums_in_vectors = False
    products_per_cycle = 512

    def is_usable(self, features: frozenset[str]) -> bool:
        return super().is_usable(features) and host.request_amx()

    def instruction(self, code: Function, name: str, registers: Sequence[int] = (), *operands: Operand) -> None:
        code.call(f"llvm.x86.{name}", None, *(code.value(register, I8) for register in registers), *operands)

    def begin_task(self, code: Function) -> None:
        # Another library on this thread may have configured the tiles its own way.
        configuration = code.stack(64)
        configuration.store(code.constant(I8, CONFIGURATION))
        self.instruction(code, "ldtilecfg", (), configuration)

    def end_task(self, code: Function) -> None:
        self.instruction(code, "tilerelease")

    def load_sums(self, code: Function, start: Value, stride: Value, rows: int, columns: int) -> list[Value]:
        for register, row, column in _accumulators(rows, columns):
            self.instruction(code, "tileloadd64", [register], start + stride * row + 4 * column, stride)
        return []

    def step(self, code: Function, tile: Tile, sums: Sequence[Value]) -> list[Value]:
        for register, row, column in _accumulators(tile.rows, 16 * len(tile.strips)):
            a, b = _FIRST_A + row // 16, _FIRST_B + column // 16
            if column == 0:
                self.instruction(code, "tileloadd64", [a], tile.row(row), tile.row_offsets[1])
            if row == 0:
                self.instruction(code, "tileloadd64", [b], tile.strips[column // 16], 64)
            self.instruction(code, "tdpbusd", [register, a, b])
        return []

    def store_sums(self, code: Function, sums: Sequence[Value], target: Value, rows: int, columns: int) -> None:
        stride = 4 * self.tile_columns
        for register, row, column in _accumulators(rows, columns):
            self.instruction(code, "tilestored64", [register], target + (stride * row + 4 * column), stride)

    def peak_step(self, code: Function, sums: Sequence[Value], operand: Value) -> tuple[list[Value], int]:
        for register, row, column in _accumulators(32, 32):
            self.instruction(code, "tdpbusd", [register, _FIRST_A + row // 16, _FIRST_B + column // 16])
        return list(sums), 32 * 32 * 64
