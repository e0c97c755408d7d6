"""From a product with block weights to its two dispatches: one rounds the rows, and one multiplies them."""

from __future__ import annotations

from lowp._cpu.llvm.ir import F32
from lowp._cpu.ops.block_product.driver import BlockProductJob, BlockTask, TileOfHeight, block_driver
from lowp._cpu.ops.block_product.panels import Panels, tile_shape
from lowp._cpu.ops.block_product.rounding import RUNS_AT_ONCE, RoundedRun, Rounding, RoundingTask, round_rows
from lowp._cpu.ops.block_product.tile import block_tile, block_unpacker
from lowp._cpu.ops.blocks import CYCLES_PER_TASK, Axis, Blocks, Cut, split
from lowp._cpu.ops.epilogue import matrix
from lowp._cpu.program import Array, Code, Constant, Dispatch, Machine, Number, Scratch, Temporary, chosen
from lowp._cpu.sizes import even_part, round_up
from lowp._spec.blocks import RUN
from lowp._spec.symbols import Symbolic, is_zero, smaller, where

# The cycles are guesses. The rest were swept on Zen 5.
LEAST_TILES_TO_UNPACK = 5  # with fewer tiles of rows, each decodes the packed weights as it goes
SLICE_BYTES = 24 << 10  # of a panel, which stay in the level 1 cache while tiles of rows pass
ROWS_SHARE_OF_L2 = 2  # a task's rounded rows take at most the level 2 cache divided by this
MOST_TASK_ROWS = 256
LEAST_SHARED_TASKS = 8  # so that a thread that starts late leaves its last ones to the others
_CYCLES_TO_ROUND_RUN = 12
_CYCLES_PER_STRIP_RUN = 5  # for each row
_CYCLES_TO_FETCH_STRIP_RUN = 5  # once for all rows


def lower(panels: Panels, machine: Machine, x: Array, out: Array, rows: Number | None = None) -> list[Dispatch]:
    """`x` and `out` are matrices with contiguous rows. With `rows`, a call says how many of those there are."""
    m = x.layout.shape[0]
    if not (m and panels.count):
        return []
    row_bytes = round_up(panels.runs, RUNS_AT_ONCE) * RoundedRun.size(panels.format.segment)
    rounded = Temporary(m * row_bytes)
    return [
        _rounding(panels, machine, x, rows, rounded, row_bytes),
        _product(panels, machine, out, rows, rounded, row_bytes),
    ]


def _rounding(
    panels: Panels, machine: Machine, x: Array, rows: Number | None, rounded: Temporary, row_bytes: int
) -> Dispatch:
    isa = panels.isa
    m, k = x.layout.shape
    size = x.layout.dtype.itemsize
    row_cycles = max(panels.runs, 1) * _CYCLES_TO_ROUND_RUN
    blocks = split(m * row_cycles, machine.threads, 1, Cut(m, unit=tile_shape(isa).rows))
    job = Rounding(
        x=matrix(isa, x.start, x.layout.strides[0], size),
        m=rows or m,
        k=k,
        task_rows=blocks.rows,
        lowest=panels.lowest,
        rounded=rounded,
        row_bytes=row_bytes,
        ragged=Scratch(RUNS_AT_ONCE * RUN * size),
    )
    code = Code(round_rows, isa, (size, panels.format.segment))
    return Dispatch(code, RoundingTask, job, blocks.tasks, blocks.threads, blocks.cycles)


def _blocks(panels: Panels, machine: Machine, m: int, row_bytes: int) -> Blocks:
    tile_rows, strips = tile_shape(panels.isa)
    n = panels.shape[1]
    panel_cycles = max(panels.runs, 1) * strips * (m * _CYCLES_PER_STRIP_RUN + _CYCLES_TO_FETCH_STRIP_RUN)
    most_rows = min(machine.l2_bytes // ROWS_SHARE_OF_L2 // max(row_bytes, 1), MOST_TASK_ROWS)
    rows = Cut(m, most_rows, tile_rows, least=LEAST_TILES_TO_UNPACK * tile_rows)
    most_panels = CYCLES_PER_TASK * rows.fewest_blocks // panel_cycles
    return split(
        panels.count * panel_cycles,
        machine.threads,
        1,
        rows,
        Cut(n, most_panels * panels.columns, panels.columns),
        by_columns=panels.count >= LEAST_SHARED_TASKS,
        least_tasks=LEAST_SHARED_TASKS,
        polls_enough=True,
    )


def _heights(m: int, rows: Number | None, tile_rows: int) -> set[int]:
    """The heights of tile that a call can need. Only these are compiled."""
    if type(m) is Symbolic:
        return set(range(1, tile_rows + 1))
    counts = range(rows.low if rows else m, m + 1)[:tile_rows]
    return {count % tile_rows for count in counts} | {tile_rows if m >= tile_rows else 0}


def _product(
    panels: Panels, machine: Machine, out: Array, rows: Number | None, rounded: Temporary, row_bytes: int
) -> Dispatch:
    isa = panels.isa
    m = out.layout.shape[0]
    tile_rows = tile_shape(panels.isa).rows
    blocks = _blocks(panels, machine, m, row_bytes)
    tiles = blocks.rows // tile_rows
    unpacks = (panels.format.bits < 8) & (tiles >= LEAST_TILES_TO_UNPACK)
    packed, unpacked = panels.format, panels.format.unpacked()
    group_bytes = panels.columns * panels.group_runs * where(unpacks, unpacked.run_bytes, packed.run_bytes)
    slice_groups = even_part(panels.groups, where(tiles > 1, SLICE_BYTES // group_bytes, panels.groups))
    heights = _heights(m, rows, tile_rows)

    def tile(height: int) -> TileOfHeight:
        options = [Code(block_tile, isa, (packed, height, True)), Code(block_tile, isa, (unpacked, height, False))]
        return TileOfHeight(tile=chosen(unpacks, options) if height in heights else None)

    job = BlockProductJob(
        grid=blocks.grid(Axis, [], rows),
        rounded=rounded,
        row_bytes=row_bytes,
        run_bytes=RoundedRun.size(packed.segment),
        weights=Constant(panels.data),
        panel_stride=panels.groups * panels.group_stride,
        runs=panels.runs,
        group_runs=panels.group_runs,
        slice_runs=slice_groups * panels.group_runs,
        slice_stride=slice_groups * panels.group_stride,
        table=None if panels.table is None else Constant(panels.table),
        bias=Constant(panels.bias),
        tiles=[tile(height) for height in range(1, tile_rows + 1)],
        unpack=None if is_zero(unpacks) else Code(block_unpacker, isa, (packed,)),
        unpacks=unpacks,
        unpacked=None if is_zero(unpacks) else Scratch(where(unpacks, slice_groups * group_bytes, 0)),
        totals=Scratch(F32.size * panels.columns * smaller(blocks.rows, m)),
        out=out.start,
        out_stride=out.layout.strides[0],
    )
    return Dispatch(Code(block_driver, isa), BlockTask, job, blocks.tasks, blocks.threads, blocks.cycles)
