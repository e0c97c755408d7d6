"""The loop over depth that every instruction set shares, and the stage-free tiles of every size."""

from __future__ import annotations

from lowp._cpu.codegen import folded
from lowp._cpu.ir import I64, PTR, Function, Module, Value, Variable
from lowp._cpu.isa import Isa
from lowp._cpu.isa.avx2 import Avx2
from lowp._cpu.isa.base import STRIP_HEADER_BYTES, Tile

# start values and their stride, A and its stride, B and its strip stride, padded depth, target, b_is_far, rows, strips
_PARAMETERS = [PTR, I64, PTR, I64, PTR, I64, I64, PTR, I64, I64, I64]
_CHAINS_TO_HIDE_LATENCY = 8
_MOST_SETS_OF_SUMS = 4
_PREFETCH_BYTES = 2048  # tuned on Zen 5, where it slows a B that is in the level 2 cache


def sets_of_sums(isa: Isa, rows: int, strips: int) -> int:
    """How many it takes for a tile to have enough sums to keep the multipliers busy: a power of two."""
    chains = rows * strips * isa.strip_columns // isa.lanes
    return next((sets for sets in (1, 2) if sets * chains >= _CHAINS_TO_HIDE_LATENCY), _MOST_SETS_OF_SUMS)


def multiply(
    code: Function,
    isa: Isa,
    tile: Tile,
    depth: Value,
    start: Value,
    start_stride: Value,
    sets: int = 1,
    prefetches: bool = False,
) -> list[Value]:
    """The start values plus a tile's products. `depth` is padded, and the strips begin at their headers.

    Steps go in turn to each of `sets` of sums.
    """

    def advance(sums: list[Variable], k: Value) -> None:
        a = tile.a + k * (isa.row_group if isa.arranges_a else 1)
        strips = [strip + STRIP_HEADER_BYTES + k * isa.strip_columns for strip in tile.strips]
        for strip in strips if prefetches else ():
            (strip + _PREFETCH_BYTES).prefetch()
        updated = isa.step(code, tile._replace(a=a, strips=strips), [total.get() for total in sums])
        for total, value in zip(sums, updated, strict=True):
            total.set(value)

    columns = len(tile.strips) * isa.strip_columns
    sums = [code.variable(value) for value in isa.load_sums(code, start, start_stride, tile.rows, columns)]
    others = [[code.variable(0, total.type) for total in sums] for _ in range(sets - 1)]
    stride = sets * isa.depth_step
    whole = depth & -stride if others else depth
    with code.loop(0, whole, stride) as k:
        for index, totals in enumerate([sums, *others]):
            advance(totals, k + index * isa.depth_step)
    if others:
        with code.loop(whole, depth, isa.depth_step) as k:
            advance(sums, k)
    return [sum(rest, total.get()) for total, *rest in zip(sums, *others, strict=True)]


def _tile(module: Module, isa: Isa, rows: int, strips: int) -> Function:
    code = module.function(f"tile_{rows}x{strips * isa.strip_columns}", _PARAMETERS)
    if isinstance(isa, Avx2):
        folded.tile(code, isa, strips)
        return code
    start, start_stride, a, a_stride, b, strip_stride, depth, target, *_ = code.arguments
    tile = Tile(a, isa.row_offsets(a_stride, rows), [b + strip_stride * strip for strip in range(strips)])
    sums = multiply(code, isa, tile, depth, start, start_stride)
    isa.store_sums(code, sums, target, rows, strips * isa.strip_columns)
    return code


def _one_row(module: Module, isa: Isa) -> Function:
    """One row takes one strip at a time. B is then read in order, which Zen 5's caches deliver a fifth faster."""
    code = module.function("one_row", _PARAMETERS)
    start, start_stride, a, a_stride, b, strip_stride, depth, target, far, _, strips = code.arguments
    sets = sets_of_sums(isa, 1, 1)
    for prefetches, branch in zip((True, False), code.either(far != 0), strict=True):
        with branch, code.loop(0, strips) as strip:
            tile, offset = (
                Tile(a, isa.row_offsets(a_stride, 1), [b + strip_stride * strip]),
                4 * isa.strip_columns * strip,
            )
            sums = multiply(code, isa, tile, depth, start + offset, start_stride, sets, prefetches)
            isa.store_sums(code, sums, target + offset, 1, isa.strip_columns)
    return code


def tiles(module: Module, isa: Isa) -> None:
    """`tile` writes int32 sums to scratch, for up to `tile_rows` rows and `tile_strips` strips."""
    code = module.function("tile", _PARAMETERS)
    *_, rows, strips = code.arguments
    least = isa.tile_rows if isinstance(isa, Avx2) else isa.row_group  # a folded tile loops over its rows
    if least == 1:
        with code.when(rows == 1):
            code.call(_one_row(module, isa), None, *code.arguments)
            code.leave()
    for height in range(max(least, 2), isa.tile_rows + 1, isa.row_group):
        with code.when(rows <= height):
            for width in range(isa.tile_strips, 0, -1):
                with code.when(strips == width):
                    code.call(_tile(module, isa, height, width), None, *code.arguments)
                    code.leave()
