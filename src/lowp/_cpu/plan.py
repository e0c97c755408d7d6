"""Blocks, threads and scratch for products and their separate steps, as pure functions of sizes.

The folded constant was tuned on Skylake-SP. The rest are reasoned from cache sizes, and were checked on Zen 5.
"""

from __future__ import annotations

from typing import NamedTuple

from lowp._cpu.codegen.pack import CHUNK_DEPTH
from lowp._cpu.codegen.stream import LINES_AT_ONCE
from lowp._cpu.isa.avx2 import Avx2
from lowp._cpu.isa.base import Isa, round_up
from lowp._cpu.schedule import (
    CYCLES_PER_TASK,
    CYCLES_PER_THREAD,
    Schedule,
    even_part,
    grid,
    parts,
    row_stride,
    schedule,
    task_count,
    threads_for,
)

MAX_SLICE_DEPTH = 8192  # its raw sums fit int32, and a panel of it fits a level 2 cache
_TASKS_PER_THREAD = 8  # so that a quick thread can relieve a slow one
_MOST_PACKED_B_BYTES = 2 << 20
_MOST_TOTALS_BYTES = 1 << 20
_MOST_ROWS = 1024
_FOLDED_A_BYTES = 768 << 10  # read in order and slowly, so any cache will do; more rows share the work on B
_MOST_STREAMED_ROWS = 4


def slice_depth(k: int) -> int:
    return even_part(k, MAX_SLICE_DEPTH, CHUNK_DEPTH) if k > MAX_SLICE_DEPTH else max(k, 1)


def _totals(rows: int, columns: int) -> dict[str, int]:
    return {"totals": 8 * rows * columns, "row_totals": 8 * rows, "column_totals": 8 * columns}


def _busiest_share(size: int, tile: int, threads: int) -> float:
    """The most that one thread does, when `size` is dealt out in whole tiles."""
    return min(parts(parts(size, tile), threads) * tile / max(size, 1), 1)


class ProductShape(NamedTuple):
    matrices: int
    m: int
    k: int
    n: int
    packs_b: bool
    wide: bool
    quantizes_a: bool = False


def plan_product(isa: Isa, shape: ProductShape, threads: int, l2_bytes: int) -> Schedule:
    matrices, m, k, n, packs_b, wide, quantizes_a = shape
    depth = slice_depth(k)
    padded = round_up(depth, isa.depth_step)
    lanes_used = round_up(n, isa.strip_columns)
    products = round_up(m, isa.row_group) * k * lanes_used // isa.products_per_cycle
    cycles = matrices * (products + k * lanes_used // (8 if packs_b else 32) + m * n // 4 + m * k // 16 + 100)
    threads = threads_for(cycles, threads)
    sharing = parts(threads, max(matrices, 1))  # threads on one matrix

    # A block of A stays in the level 2 cache while B's panels pass it.
    most_rows = min(max(min(l2_bytes, 2 << 20) // 4 // padded, 48), _MOST_ROWS)
    row_unit = isa.tile_rows
    if isinstance(isa, Avx2):
        most_rows, row_unit = min(max(_FOLDED_A_BYTES // isa.arranged_row_bytes(padded), 96), isa.tile_rows), 1
    # Threads split whichever operand is larger, and each reads all of the other.
    by_rows = m > most_rows or m > n
    if not packs_b and m >= 8 * sharing:  # or rows, if B's few panels would leave a thread idle
        by_rows |= _busiest_share(m, row_unit, sharing) < 0.95 * _busiest_share(n, isa.tile_columns, sharing)
    rows = even_part(m, most_rows, row_unit, sharing * (2 if sharing > 1 and m > 4 * n else 1) if by_rows else 1)
    row_blocks = max(parts(m, rows), 1)

    limits = [CYCLES_PER_TASK * isa.products_per_cycle // (max(rows, 8) * padded)]
    if packs_b:  # one block of rows uses each panel once, so it may as well find it in the cache
        limits.append((l2_bytes // 8 if row_blocks == 1 and not wide else _MOST_PACKED_B_BYTES) // (padded + 16))
    if wide:
        limits.append(_MOST_TOTALS_BYTES // (8 * rows))
    if threads > 1 and not (packs_b and by_rows):
        wanted = max(min(_TASKS_PER_THREAD * threads, cycles // CYCLES_PER_THREAD), threads)
        limits.append(round_up(parts(n, parts(wanted, matrices * row_blocks)), isa.tile_columns))
    columns = even_part(n, min(limits), isa.tile_columns, 1 if by_rows else sharing)

    fields = grid(m, k, n, rows, columns, depth) | {"columns_outer": packs_b, "staged_stride": row_stride(padded)}
    regions = {"staged": rows * fields["staged_stride"], "row_sums": 4 * rows}
    if isa.arranges_a:
        fields["arranged_stride"] = row_stride(isa.arranged_row_bytes(padded))
        regions["arranged"] = rows * fields["arranged_stride"]
    if packs_b:
        regions["packed_b"] = columns // isa.strip_columns * isa.strip_bytes(depth)
    if wide:
        regions |= _totals(rows, columns)
    if quantizes_a:
        regions |= {"row_zero": 4 * rows, "row_scale": 4 * rows}
    return schedule(isa, task_count(matrices, fields), threads, cycles, fields, **regions)


def suits_streaming(isa: Isa, shape: ProductShape, transposed: bool) -> bool:
    """Whether an unprepared B, contiguous along its columns if `transposed` or else its rows, is best left unpacked."""
    if transposed:
        return shape.k >= isa.vector_bytes and min(shape.m, shape.n) <= _MOST_STREAMED_ROWS
    return shape.n >= isa.vector_bytes and shape.m <= _MOST_STREAMED_ROWS


def plan_stream(isa: Isa, shape: ProductShape, threads: int) -> Schedule:
    matrices, m, k, n = shape[:4]
    depth = slice_depth(k)
    cycles = matrices * ((m + 1) * k * max(n, 4) // (2 * isa.vector_bytes) + m * (n + 32) + 100)
    threads = threads_for(cycles, threads)
    sharing, stride = parts(threads, max(matrices, 1)), row_stride(depth + LINES_AT_ONCE)
    rows = even_part(m, max(16384 // stride, _MOST_STREAMED_ROWS), 1, sharing if m > n else 1)
    # Long runs of B's rows suit the prefetcher, while the sums must stay in the level 1 cache.
    columns = even_part(n, 4096 // (rows + 1), isa.vector_bytes, 1 if m > n else sharing)
    fields = grid(m, k, n, rows, columns, depth) | {"staged_stride": stride}
    fields["sums_stride"] = 4 * (columns + isa.vector_bytes)
    regions = {"staged": rows * stride, "row_sums": 4 * rows, "sums": (rows + 1) * fields["sums_stride"]}
    regions |= _totals(rows, columns)
    return schedule(isa, task_count(matrices, fields), threads, cycles, fields, **regions)


def plan_packing(isa: Isa, groups: int, k: int, n: int, threads: int) -> Schedule:
    fields = grid(1, k, n, 1, 256, slice_depth(k))
    cycles = groups * k * round_up(n, isa.strip_columns) // 8
    return schedule(isa, task_count(groups, fields) * fields["slices"], threads_for(cycles, threads), cycles, fields)


def plan_requantize(isa: Isa, matrices: int, m: int, n: int, threads: int) -> Schedule:
    columns = even_part(n, 16384, 64)
    fields = grid(m, 0, n, even_part(m, 16384 // columns), columns, 1)
    cycles = matrices * m * round_up(n, 64) // 2
    return schedule(isa, task_count(matrices, fields), threads_for(cycles, threads), cycles, fields)


def plan_sums(isa: Isa, matrices: int, m: int, k: int, across: bool, threads: int) -> Schedule:
    """Sums of `m` rows over `k`, staged about 16 KiB at a time."""
    cycles = matrices * m * (k // 16 + 8)
    threads = threads_for(cycles, threads)
    if across:
        rows = even_part(m, 1024, 64, threads)
        depth, stride = 16384 // rows, row_stride(rows)
    else:
        depth = min(max(k, 1), 2048)
        stride = row_stride(depth)
        rows = even_part(m, min(16384 // stride, _MOST_ROWS), 1, threads)
    fields = grid(m, k, 1, rows, 1, depth) | {"staged_stride": stride}
    staged = (depth if across else rows) * stride
    return schedule(isa, task_count(matrices, fields), threads, cycles, fields, staged=staged, totals=8 * rows)
