"""The loop over depth that every instruction set shares, and the stage-free tiles of every size."""

from __future__ import annotations

from typing import NamedTuple

from lowp._cpu.codegen import folded
from lowp._cpu.ir import I64, PTR, Function, Module, Value, Variable
from lowp._cpu.isa import Isa
from lowp._cpu.isa.avx2 import Avx2
from lowp._cpu.isa.base import Tile

# start values and their stride, A and its stride, B's panel, padded depth, target, rows, strips
_PARAMETERS = [PTR, I64, PTR, I64, PTR, I64, PTR, I64, I64]
_CHAINS_TO_HIDE_LATENCY = 8
_MOST_ROWS_BOUND_BY_MEMORY = 2  # tuned on Zen 5, like the next
_PREFETCH_BYTES = 2048


class Extent(NamedTuple):
    rows: int
    strips: int
    depth: Value  # padded


def multiply(
    isa: Isa, extent: Extent, a: Value, a_stride: Value, panel: Value, start: Value, start_stride: Value
) -> list[Value]:
    """The start values plus a tile's products."""
    code, (rows, strips, depth) = a.code, extent
    row_offsets, columns = isa.row_offsets(a_stride, rows), strips * isa.strip_columns

    def advance(sums: list[Variable], k: Value) -> None:
        steps = [isa.step_at(panel, strips, strip, k) for strip in range(strips)]
        if rows <= _MOST_ROWS_BOUND_BY_MEMORY:
            for line in range(0, isa.depth_step * columns, 64):
                (steps[0] + (_PREFETCH_BYTES + line)).prefetch()
        tile = Tile(a + k * (isa.row_group if isa.arranges_a else 1), row_offsets, steps)
        for total, value in zip(sums, isa.step(code, tile, [total.get() for total in sums]), strict=True):
            total.set(value)

    sums = [code.variable(value) for value in isa.load_sums(code, start, start_stride, rows, columns)]
    # Too few sums would leave the multipliers waiting, so odd steps then go to a second set.
    doubles = 0 < len(sums) < _CHAINS_TO_HIDE_LATENCY
    sets = [sums, [code.variable(0, total.type) for total in sums]] if doubles else [sums]
    stride = len(sets) * isa.depth_step
    whole = depth & -stride if doubles else depth
    with code.loop(0, whole, stride) as k:
        for index, totals in enumerate(sets):
            advance(totals, k + index * isa.depth_step)
    if not doubles:
        return [total.get() for total in sums]
    with code.when(whole < depth):
        advance(sums, whole)
    return [total + other for total, other in zip(*sets, strict=True)]


def _tile(module: Module, isa: Isa, rows: int, strips: int) -> Function:
    code = module.function(f"tile_{rows}x{strips * isa.strip_columns}", _PARAMETERS)
    if isinstance(isa, Avx2):
        folded.tile(code, isa, strips)
        return code
    start, start_stride, a, a_stride, panel, depth, target, _, _ = code.arguments
    sums = multiply(isa, Extent(rows, strips, depth), a, a_stride, panel, start, start_stride)
    isa.store_sums(code, sums, target, rows, strips * isa.strip_columns)
    return code


def tiles(module: Module, isa: Isa) -> None:
    """`tile` writes int32 sums to scratch, for up to `tile_rows` rows and a whole panel."""
    code = module.function("tile", _PARAMETERS)
    *_, rows, strips = code.arguments
    least = isa.tile_rows if isinstance(isa, Avx2) else isa.row_group  # a folded tile loops over its rows
    for height in range(least, isa.tile_rows + 1, isa.row_group):
        with code.when(rows <= height):
            for width in range(isa.tile_strips, 0, -1):
                with code.when(strips == width):
                    code.call(_tile(module, isa, height, width), None, *code.arguments)
                    code.leave()
