"""A product's blocks and threads, as pure functions of its sizes. The numbers are reasoned, and checked on Zen 5."""

from __future__ import annotations

from typing import NamedTuple

from lowp._cpu.kernels.base import Microkernel
from lowp._cpu.kernels.packing import CHUNK_DEPTH
from lowp._cpu.llvm.ir import I64
from lowp._cpu.ops.blocks import CYCLES_PER_TASK, CYCLES_PER_THREAD, Blocks, Cut, sharing_of_two, split, threads_for
from lowp._cpu.program import Machine
from lowp._cpu.sizes import even_part, parts, round_up, row_stride
from lowp._spec.symbols import larger, smaller, where

MAX_SLICE_DEPTH = 8192  # raw sums of this depth fit int32, and a panel of it fits a level 2 cache
_REBALANCING_TASKS = 16  # so that a quick thread can relieve a slow one
_MOST_PACKED_B_BYTES = 2 << 20
_SHARE_OF_L2_FOR_B_USED_ONCE = 8
_MOST_TOTALS_BYTES = 1 << 20
_MOST_VALUES_IN_BLOCK = 1 << 27  # of A: `Dense` finds the ranges of a block's whole rows with no poll
_LEAST_ROWS_PER_THREAD = 8
_CYCLES_TO_REBALANCE = 400_000  # in less, stealing a task costs more in cache than it gains
_TALL = 4  # with this many times more rows than columns, two threads get two blocks each
_WORTHWHILE_BALANCE = 95  # rows are split if that leaves the busiest thread under this percentage of its work

# How many of each are handled in one cycle.
_WEIGHTS_PACKED = 8
_WEIGHTS_READ = 32
_VALUES_COPIED = 16
_RESULTS_STORED = 4

_PASSES_TO_ARRANGE = 4  # arranging A takes as long as this many copies
_CYCLES_PER_ARRANGED_ROW = 24  # from Zen 3
_CYCLES_PER_MATRIX, _CYCLES_PER_STREAMED_ROW = 100, 32

_MOST_STREAMED_ROWS = 4
_LEAST_STREAMED_COLUMNS = 512  # a guess: long runs of B's rows suit the prefetcher
_STREAMED_A_BYTES, _STREAMED_SUMS = 16384, 4096  # both stay in the level 1 cache


class Shape(NamedTuple):
    matrices: int
    m: int
    k: int
    n: int
    packs_b: bool  # whether tasks pack B themselves, as it was not prepared
    wide: bool  # whether sums are carried in 64 bits
    planes: int = 1  # 2 for an int16 A


def slice_depth(k: int) -> int:
    """How much of the depth is summed in 32 bits at a time."""
    return even_part(k, MAX_SLICE_DEPTH, CHUNK_DEPTH) if k > MAX_SLICE_DEPTH else larger(k, 1)


def product_cycles(micro: Microkernel, shape: Shape) -> int:
    rows, weights = round_up(shape.m * shape.planes, micro.row_group), shape.k * round_up(shape.n, micro.strip_columns)
    multiplying = rows * weights // micro.products_per_cycle
    moving = weights // (_WEIGHTS_PACKED if shape.packs_b else _WEIGHTS_READ)
    copying = rows * shape.k // _VALUES_COPIED
    if micro.arranges_a:
        copying = _PASSES_TO_ARRANGE * copying + rows * _CYCLES_PER_ARRANGED_ROW
    moving += copying
    moving += shape.m * shape.n // _RESULTS_STORED
    return shape.matrices * (multiplying + moving + _CYCLES_PER_MATRIX)


def _busiest(size: int, unit: int, threads: int) -> int:
    """The most that one thread does, when `size` is dealt out in whole units."""
    return smaller(parts(parts(size, unit), threads) * unit, size)


def plan_product(micro: Microkernel, shape: Shape, machine: Machine) -> Blocks:
    m = shape.m
    n = shape.n
    depth = round_up(slice_depth(shape.k), micro.depth_unit)
    cycles = product_cycles(micro, shape)
    sharing = sharing_of_two(cycles, machine.threads, shape.matrices)
    most_rows, row_unit = (larger(rows // shape.planes, 1) for rows in micro.block_rows(depth, machine.l2_bytes))
    if shape.wide and not shape.packs_b:
        most_rows = smaller(most_rows, _MOST_VALUES_IN_BLOCK // larger(shape.k, 1))

    # Threads split the rows of A and of the result, or else B, whichever is larger. Each reads all of the other.
    by_rows = (m > most_rows) | (m > n if shape.packs_b else m * (shape.k + n) > shape.k * n)
    if not shape.packs_b:  # they also split the rows if B has so few panels that a thread would be left idle
        row_load, column_load = _busiest(m, row_unit, sharing) * n, _busiest(n, micro.tile_columns, sharing) * m
        by_rows |= (m >= _LEAST_ROWS_PER_THREAD * sharing) & (100 * row_load < _WORTHWHILE_BALANCE * column_load)
    row_shares = where((sharing > 1) & (m > _TALL * n), 2 * sharing, sharing)
    rows = even_part(m, most_rows, row_unit, where(by_rows, row_shares, 1))  # for one or two threads
    row_blocks = larger(parts(m, rows), 1)

    most_columns = CYCLES_PER_TASK * micro.products_per_cycle // (larger(rows, _LEAST_ROWS_PER_THREAD) * depth)
    if shape.packs_b:
        # If only one block of rows will read the packed B, it is packed in pieces small enough to stay in the cache.
        used_once = (row_blocks == 1) & (not shape.wide)
        room = where(used_once, machine.l2_bytes // _SHARE_OF_L2_FOR_B_USED_ONCE, _MOST_PACKED_B_BYTES)
        most_columns = smaller(most_columns, room * micro.strip_columns // micro.strip_bytes(depth))
    if shape.wide:
        most_columns = smaller(most_columns, _MOST_TOTALS_BYTES // (I64.size * rows))
    if machine.threads > 1:
        tasks = larger(smaller(_REBALANCING_TASKS, cycles // CYCLES_PER_THREAD), 1)
        column_blocks = parts(tasks, larger(shape.matrices * row_blocks, 1))
        balanced = smaller(most_columns, round_up(parts(n, larger(column_blocks, 1)), micro.tile_columns))
        rows_suffice = by_rows & (shape.packs_b | (cycles < _CYCLES_TO_REBALANCE))
        most_columns = where((threads_for(cycles, machine.threads) == 1) | rows_suffice, most_columns, balanced)
    # A few rows stay together, since their time goes on B, and each block of them would bring it again.
    unit = where(by_rows | (m >= 2 * _LEAST_ROWS_PER_THREAD), row_unit, rows)
    cuts = Cut(m, rows, unit, _LEAST_ROWS_PER_THREAD), Cut(n, most_columns, micro.tile_columns)
    blocks = split(cycles, machine.threads, shape.matrices, *cuts, by_columns=1 - by_rows, polls_enough=True)
    return blocks._replace(columns_outer=shape.packs_b)


def suits_streaming(micro: Microkernel, shape: Shape, transposed: bool) -> bool:
    """Whether an unprepared B, contiguous along its columns if `transposed` or else its rows, is best left unpacked."""
    if transposed:
        return bool((shape.k >= micro.isa.vector_bytes) & (smaller(shape.m, shape.n) <= _MOST_STREAMED_ROWS))
    return bool((shape.n >= micro.isa.vector_bytes) & (shape.m <= _MOST_STREAMED_ROWS))


def plan_stream(micro: Microkernel, shape: Shape, machine: Machine) -> Blocks:
    m = shape.m
    n = shape.n
    width = micro.isa.vector_bytes
    passes = m * shape.planes + 1  # over B; one is for its column sums
    multiplying = passes * shape.k * larger(n, _MOST_STREAMED_ROWS) // (2 * width)
    cycles = shape.matrices * (multiplying + m * (n + _CYCLES_PER_STREAMED_ROW) + _CYCLES_PER_MATRIX)
    most_rows = larger(_STREAMED_A_BYTES // (shape.planes * row_stride(slice_depth(shape.k))), _MOST_STREAMED_ROWS)
    rows = even_part(m, most_rows)
    most_columns = _STREAMED_SUMS // (rows * shape.planes + 1)
    cuts = Cut(m, rows, where(m > n, 1, rows)), Cut(n, most_columns, width, _LEAST_STREAMED_COLUMNS)
    return split(cycles, machine.threads, shape.matrices, *cuts, by_columns=m <= n, polls_enough=True)
