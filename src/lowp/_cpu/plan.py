"""Blocks, threads and scratch, as pure functions of sizes.

The folded and depthwise constants were tuned on Skylake-SP. The rest are reasoned from cache sizes and latencies.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from lowp._cpu.codegen.depthwise import SLOTS_AT_ONCE, TILE_PIXELS
from lowp._cpu.codegen.pack import CHUNK_DEPTH
from lowp._cpu.codegen.stream import LINES_AT_ONCE
from lowp._cpu.isa.avx2 import Avx2
from lowp._cpu.isa.base import Isa, round_up
from lowp._cpu.records import Queue, Worker
from lowp._window import Window

MAX_SLICE_DEPTH = 8192  # its raw sums fit int32, and a panel of it fits a level 2 cache
_CYCLES_PER_THREAD = 8_000  # less work than this is not worth handing over
_CYCLES_PER_TASK = 10_000_000  # so that Ctrl-C is seen soon
_TASKS_PER_THREAD = 8  # so that a quick thread can relieve a slow one
_MOST_PACKED_B_BYTES = 2 << 20
_MOST_TOTALS_BYTES = 1 << 20
_MOST_ROWS = 1024
_FOLDED_A_BYTES = 768 << 10  # read in order and slowly, so any cache will do; more rows share the work on B
_MOST_STREAMED_ROWS = 4
_MOST_PATCH_BYTES = 2 << 20
_PAIRS_BYTES = 40 << 10


def parts(size: int, part: int) -> int:
    return -(-size // part)


def even_part(size: int, most: int, unit: int = 1, multiple: int = 1) -> int:
    """The size, in whole `unit`s, of equal parts of at most about `most`, whose count `multiple` divides."""
    units = max(parts(size, unit), 1)
    return parts(units, round_up(parts(units, max(most // unit, 1)), multiple)) * unit


def slice_depth(k: int) -> int:
    return even_part(k, MAX_SLICE_DEPTH, CHUNK_DEPTH) if k > MAX_SLICE_DEPTH else max(k, 1)


def _threads_for(cycles: int, threads: int) -> int:
    return max(1, min(threads, cycles // _CYCLES_PER_THREAD))


def _row_stride(size: int) -> int:
    """Short rows lie end to end. Long ones start on cache lines, but not all in the same few cache sets."""
    stride = size if size <= 128 else round_up(size, 64)
    return stride + 64 if stride % 512 == 0 else stride


class Schedule(NamedTuple):
    tasks: int
    threads: int
    cycles: int  # a rough estimate of the whole, on one thread
    scratch_bytes: int  # for each thread
    fields: dict[str, int]  # for the `Job`

    @property
    def workspace_bytes(self) -> int:
        return self.threads * self.scratch_bytes


def _schedule(isa: Isa, tasks: int, threads: int, cycles: int, fields: dict[str, int], **regions: int) -> Schedule:
    """Lays out the scratch `regions`. Each has slack after it, since kernels work in whole vectors."""
    tile_bytes = max(4 * isa.tile_columns * (2 + 4 * isa.tile_rows), 2 * CHUNK_DEPTH * isa.vector_bytes)
    offset = Worker.size
    for name, size in {"tile": tile_bytes, **regions}.items():
        fields[f"{name}_at"] = offset
        offset += round_up(size + 8 * isa.lanes, 128)
    return Schedule(tasks, max(1, min(threads, tasks)), cycles, Queue.size + offset, fields)


def _grid(m: int, k: int, n: int, rows: int, columns: int, depth: int) -> dict[str, int]:
    return {
        "m": m,
        "k": k,
        "n": n,
        "block_rows": rows,
        "block_columns": columns,
        "row_blocks": parts(m, rows),
        "column_blocks": parts(n, columns),
        "slice_depth": depth,
        "slices": max(parts(k, depth), 1),
    }


def _tasks(matrices: int, grid: dict[str, int]) -> int:
    return matrices * grid["row_blocks"] * grid["column_blocks"]


def _totals(rows: int, columns: int) -> dict[str, int]:
    return {"totals": 8 * rows * columns, "row_totals": 8 * rows, "column_totals": 8 * columns}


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
    threads = _threads_for(cycles, threads)
    sharing = parts(threads, max(matrices, 1))  # threads on one matrix

    # A block of A stays in the level 2 cache while B's panels pass it.
    most_rows = min(max(min(l2_bytes, 2 << 20) // 4 // padded, 48), _MOST_ROWS)
    row_unit = isa.tile_rows
    if isinstance(isa, Avx2):
        most_rows, row_unit = min(max(_FOLDED_A_BYTES // isa.arranged_row_bytes(padded), 96), isa.tile_rows), 1
    # Threads split whichever operand is larger, and each reads all of the other.
    by_rows = m > most_rows or m > n
    rows = even_part(m, most_rows, row_unit, sharing * (2 if sharing > 1 and m > 4 * n else 1) if by_rows else 1)
    row_blocks = max(parts(m, rows), 1)

    limits = [_CYCLES_PER_TASK * isa.products_per_cycle // (max(rows, 8) * padded)]
    if packs_b:  # one block of rows uses each panel once, so it may as well find it in the cache
        limits.append((l2_bytes // 8 if row_blocks == 1 and not wide else _MOST_PACKED_B_BYTES) // (padded + 16))
    if wide:
        limits.append(_MOST_TOTALS_BYTES // (8 * rows))
    if threads > 1 and not (packs_b and by_rows):
        wanted = max(min(_TASKS_PER_THREAD * threads, cycles // _CYCLES_PER_THREAD), threads)
        limits.append(round_up(parts(n, parts(wanted, matrices * row_blocks)), isa.tile_columns))
    columns = even_part(n, min(limits), isa.tile_columns, 1 if by_rows else sharing)

    fields = _grid(m, k, n, rows, columns, depth) | {"columns_outer": packs_b, "staged_stride": _row_stride(padded)}
    regions = {"staged": rows * fields["staged_stride"], "row_sums": 4 * rows}
    if isa.arranges_a:
        fields["arranged_stride"] = _row_stride(isa.arranged_row_bytes(padded))
        regions["arranged"] = rows * fields["arranged_stride"]
    if packs_b:
        regions["packed_b"] = columns // isa.strip_columns * isa.strip_bytes(depth)
    if wide:
        regions |= _totals(rows, columns)
    if quantizes_a:
        regions |= {"row_zero": 4 * rows, "row_scale": 4 * rows}
    return _schedule(isa, _tasks(matrices, fields), threads, cycles, fields, **regions)


def suits_streaming(isa: Isa, shape: ProductShape, transposed: bool) -> bool:
    """Whether an unprepared B, contiguous along its columns if `transposed` or else its rows, is best left unpacked."""
    if transposed:
        return shape.k >= isa.vector_bytes and min(shape.m, shape.n) <= _MOST_STREAMED_ROWS
    return shape.n >= isa.vector_bytes and shape.m <= _MOST_STREAMED_ROWS


def plan_stream(isa: Isa, shape: ProductShape, threads: int) -> Schedule:
    matrices, m, k, n = shape[:4]
    depth = slice_depth(k)
    cycles = matrices * ((m + 1) * k * max(n, 4) // (2 * isa.vector_bytes) + m * (n + 32) + 100)
    threads = _threads_for(cycles, threads)
    sharing, stride = parts(threads, max(matrices, 1)), _row_stride(depth + LINES_AT_ONCE)
    rows = even_part(m, max(16384 // stride, _MOST_STREAMED_ROWS), 1, sharing if m > n else 1)
    # Long runs of B's rows suit the prefetcher, while the sums must stay in the level 1 cache.
    columns = even_part(n, 4096 // (rows + 1), isa.vector_bytes, 1 if m > n else sharing)
    fields = _grid(m, k, n, rows, columns, depth) | {"staged_stride": stride}
    fields["sums_stride"] = 4 * (columns + isa.vector_bytes)
    regions = {"staged": rows * stride, "row_sums": 4 * rows, "sums": (rows + 1) * fields["sums_stride"]}
    regions |= _totals(rows, columns)
    return _schedule(isa, _tasks(matrices, fields), threads, cycles, fields, **regions)


def plan_packing(isa: Isa, groups: int, k: int, n: int, threads: int) -> Schedule:
    fields = _grid(1, k, n, 1, 256, slice_depth(k))
    cycles = groups * k * round_up(n, isa.strip_columns) // 8
    return _schedule(isa, _tasks(groups, fields) * fields["slices"], _threads_for(cycles, threads), cycles, fields)


def plan_requantize(isa: Isa, matrices: int, m: int, n: int, threads: int) -> Schedule:
    columns = even_part(n, 16384, 64)
    fields = _grid(m, 0, n, even_part(m, 16384 // columns), columns, 1)
    cycles = matrices * m * round_up(n, 64) // 2
    return _schedule(isa, _tasks(matrices, fields), _threads_for(cycles, threads), cycles, fields)


def plan_sums(isa: Isa, matrices: int, m: int, k: int, across: bool, threads: int) -> Schedule:
    """Sums of `m` rows over `k`, staged about 16 KiB at a time."""
    cycles = matrices * m * (k // 16 + 8)
    threads = _threads_for(cycles, threads)
    if across:
        rows = even_part(m, 1024, 64, threads)
        depth, stride = 16384 // rows, _row_stride(rows)
    else:
        depth = min(max(k, 1), 2048)
        stride = _row_stride(depth)
        rows = even_part(m, min(16384 // stride, _MOST_ROWS), 1, threads)
    fields = _grid(m, k, 1, rows, 1, depth) | {"staged_stride": stride}
    staged = (depth if across else rows) * stride
    return _schedule(isa, _tasks(matrices, fields), threads, cycles, fields, staged=staged, totals=8 * rows)


class TapPairs(NamedTuple):
    """How a depthwise window's line of taps falls into pairs, phases and slots: see `codegen/depthwise.py`."""

    per_line: int
    phases: int
    slot_step: int  # from one pair to the next of its phase

    @classmethod
    def of(cls, window: Window) -> TapPairs:
        count, stride, reach = parts(window.size[1], 2), window.stride[1], 2 * window.dilation[1]
        return cls(count, min(stride // math.gcd(stride, reach), count), reach // math.gcd(stride, reach))

    @property
    def extra_slots(self) -> int:
        return round_up((self.per_line - 1) // self.phases * self.slot_step, SLOTS_AT_ONCE)


def _patch_width(window: Window, pixels: int) -> int:
    """The pixels of a staged line that pairing reads. Those past the window's extent are junk that no result uses."""
    pairs = TapPairs.of(window)
    return (pixels + pairs.extra_slots - 1) * window.stride[1] + (2 * pairs.phases - 1) * window.dilation[1] + 1


def suits_depthwise(window: Window) -> bool:
    """Whether the smallest patch of the image fits in scratch; a vast dilation or stride may not."""
    return window.extent(0, 1) * _patch_width(window, TILE_PIXELS) * 64 <= _MOST_PATCH_BYTES


def plan_depthwise(isa: Isa, window: Window, out_shape: tuple[int, ...], threads: int) -> Schedule:
    images, out_height, out_width, n = out_shape
    pairs = TapPairs.of(window)
    steps = window.size[0] * pairs.per_line
    cycles = images * out_height * out_width * parts(n, isa.lanes) * (steps + 8)
    threads = _threads_for(cycles, threads)

    room = _MOST_PATCH_BYTES // window.extent(0, 1)
    channels = even_part(n, min(room // _patch_width(window, TILE_PIXELS), 256), isa.lanes)
    widest = room // max(channels, isa.vector_bytes) - _patch_width(window, 1)
    pixels = even_part(out_width, min(64 + 2 * pairs.extra_slots, widest // window.stride[1] + 1), TILE_PIXELS)
    line_stride = _row_stride(_patch_width(window, pixels) * channels)
    phase_stride = (pixels + pairs.extra_slots) * isa.vector_bytes

    def lines_within(size: int, line_bytes: int) -> int:
        return (size // line_bytes - window.extent(0, 1)) // window.stride[0] + 1

    # The pairs mostly stay in the level 1 cache, unless the lines that neighbouring blocks share would then dominate.
    wanted = max(lines_within(_PAIRS_BYTES, pairs.phases * phase_stride), window.extent(0, 1) // window.stride[0])
    limit = lines_within(_MOST_PATCH_BYTES, max(line_stride, pairs.phases * phase_stride, 8 * pixels * channels))
    lines = even_part(out_height, min(wanted, limit), 1, parts(threads, max(images * parts(n, channels), 1)))

    fields = _grid(out_width, steps, n, pixels, channels, steps)
    fields |= {"block_lines": lines, "line_blocks": parts(out_height, lines)}
    fields |= {"staged_stride": channels, "patch_line_stride": line_stride}
    fields |= {"phases": pairs.phases, "phase_stride": phase_stride, "extra_slots": pairs.extra_slots}
    height = window.extent(0, lines)
    regions = {"staged": height * line_stride, "arranged": height * pairs.phases * phase_stride}
    regions["results"] = 8 * lines * pixels * channels
    return _schedule(isa, _tasks(images * fields["line_blocks"], fields), threads, cycles, fields, **regions)
