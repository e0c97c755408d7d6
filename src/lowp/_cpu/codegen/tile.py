"""The loop over depth that every instruction set shares, and the stage-free tiles of every size."""

from __future__ import annotations

from lowp._cpu.codegen import folded
from lowp._cpu.ir import I64, PTR, Function, Module, Operand, Value, Variable
from lowp._cpu.isa import Isa
from lowp._cpu.isa.avx2 import Avx2
from lowp._cpu.isa.base import STRIP_HEADER_BYTES, Tile

# start values and their stride, A and its stride, B and its strip stride, padded depth, target, rows, strips
_PARAMETERS = [PTR, I64, PTR, I64, PTR, I64, I64, PTR, I64, I64]
_CHAINS_TO_HIDE_LATENCY = 8
_MOST_ROWS_BOUND_BY_MEMORY = 2
_LEAST_PREFETCHED_DEPTH = 1024  # a shorter strip is over before the hints pay


def multiply(code: Function, isa: Isa, tile: Tile, depth: Value, start: Value, start_stride: Value) -> list[Value]:
    """The start values plus a tile's products. `depth` is padded, and the strips begin at their headers."""

    def advance(sums: list[Variable], k: Value, prefetches: bool = False) -> None:
        a = tile.a + k * (isa.row_group if isa.arranges_a else 1)
        strips = [strip + STRIP_HEADER_BYTES + k * isa.strip_columns for strip in tile.strips]
        for strip in strips if prefetches else ():
            (strip + isa.prefetch_bytes).prefetch()
        updated = isa.step(code, tile._replace(a=a, strips=strips), [total.get() for total in sums])
        for total, value in zip(sums, updated, strict=True):
            total.set(value)

    columns = len(tile.strips) * isa.strip_columns
    sums = [code.variable(value) for value in isa.load_sums(code, start, start_stride, tile.rows, columns)]
    # One row has too few sums to keep the multipliers busy, so odd steps go to a second set.
    doubles = tile.rows == 1 and 0 < len(sums) < _CHAINS_TO_HIDE_LATENCY
    sets = [sums, [code.variable(0, total.type) for total in sums]] if doubles else [sums]
    stride = len(sets) * isa.depth_step
    whole = depth & -stride if doubles else depth

    def run(first: Operand, end: Value, prefetches: bool) -> None:
        with code.loop(first, end, stride) as k:
            for index, totals in enumerate(sets):
                advance(totals, k + index * isa.depth_step, prefetches)

    prefetched: Operand = 0
    if isa.prefetch_bytes and tile.rows <= _MOST_ROWS_BOUND_BY_MEMORY:
        prefetched = (depth >= _LEAST_PREFETCHED_DEPTH).select(whole, 0)
        run(0, prefetched, prefetches=True)
    run(prefetched, whole, prefetches=False)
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
    start, start_stride, a, a_stride, b, strip_stride, depth, target, _, _ = code.arguments
    tile = Tile(a, isa.row_offsets(a_stride, rows), [b + strip_stride * strip for strip in range(strips)])
    sums = multiply(code, isa, tile, depth, start, start_stride)
    isa.store_sums(code, sums, target, rows, strips * isa.strip_columns)
    return code


def tiles(module: Module, isa: Isa) -> None:
    """`tile` writes int32 sums to scratch, for up to `tile_rows` rows and `tile_strips` strips."""
    code = module.function("tile", _PARAMETERS)
    *_, rows, strips = code.arguments
    least = isa.tile_rows if isinstance(isa, Avx2) else isa.row_group  # a folded tile loops over its rows
    for height in range(least, isa.tile_rows + 1, isa.row_group):
        with code.when(rows <= height):
            for width in range(isa.tile_strips, 0, -1):
                with code.when(strips == width):
                    code.call(_tile(module, isa, height, width), None, *code.arguments)
                    code.leave()
