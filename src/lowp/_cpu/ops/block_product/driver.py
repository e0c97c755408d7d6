"""A task's loops: over its panels, over slices of their depth, and over tiles of its rows."""

from __future__ import annotations

from lowp._cpu.isa.base import Isa
from lowp._cpu.llvm.ir import F32, Module, Value
from lowp._cpu.llvm.records import Integer, Pointer, Record
from lowp._cpu.ops.block_product.panels import panel_columns, tile_shape
from lowp._cpu.ops.block_product.tile import Tile, Unpack
from lowp._cpu.ops.blocks import Axis, Grid, Position
from lowp._cpu.program import Task


class TileOfHeight(Record):
    tile: Tile


class BlockProductJob(Record):
    grid: Grid
    rounded: Pointer
    row_bytes: Integer  # of one row in `rounded`
    run_bytes: Integer  # of one run of such a row
    weights: Pointer
    panel_stride: Integer
    runs: Integer
    group_runs: Integer
    slice_runs: Integer  # which make whole groups
    slice_stride: Integer
    table: Pointer  # from a code to its value, or null
    bias: Pointer
    tiles: Pointer  # for 1 row, 2 rows...; only the heights that can occur are there
    unpack: Unpack
    unpacks: Integer  # whether each slice is unpacked first, or tiles read the weights as they are
    unpacked: Pointer
    totals: Pointer
    out: Pointer
    out_stride: Integer


class BlockTask(Task):
    job: BlockProductJob


def _copy_vectors(isa: Isa, target: Value, source: Value) -> None:
    """Copies one row of floats that is as wide as a panel."""
    for offset in range(0, F32.size * panel_columns(isa), isa.vector_bytes):
        (target + offset).store((source + offset).load(F32 * isa.lanes))


def _write_out(isa: Isa, job: BlockProductJob, corner: Value, rows: Value, columns: Value) -> None:
    code, totals_stride = corner.code, F32.size * panel_columns(isa)
    whole, ragged = code.either(columns >= panel_columns(isa))
    with whole, code.loop(0, rows) as row:
        _copy_vectors(isa, corner + row * job.out_stride, job.totals + row * totals_stride)
    with ragged, code.loop(0, rows) as row, code.loop(0, F32.size * columns, F32.size) as offset:
        (corner + row * job.out_stride + offset).store((job.totals + row * totals_stride + offset).load(F32))


def block_driver(module: Module, isa: Isa) -> None:
    task = BlockTask.define(module)
    code, job = task.code, task.job
    tile_rows, width = tile_shape(isa).rows, panel_columns(isa)
    totals_stride, at = F32.size * width, Position(job.grid, Axis, task.index)
    with code.loop(at.column, at.column + at.columns, width) as column:
        with code.loop(0, at.rows) as row:
            _copy_vectors(isa, job.totals + row * totals_stride, job.bias + F32.size * column)
        packed = code.variable(job.weights + column // width * job.panel_stride)
        with code.loop(0, job.runs, job.slice_runs) as first:
            part = {"runs": (job.runs - first).min(job.slice_runs), "group_runs": job.group_runs, "table": job.table}
            with code.when(job.unpacks != 0):
                job.unpack(**part, weights=packed, target=job.unpacked)
            weights = (job.unpacks != 0).select(job.unpacked, packed)
            with code.loop(0, at.rows, tile_rows) as row:
                height = (at.rows - row).min(tile_rows)
                x = job.rounded + (at.row + row) * job.row_bytes + first * height * job.run_bytes
                tile = TileOfHeight.at(job.tiles, height - 1).tile
                tile(**part, weights=weights, x=x, totals=job.totals + row * totals_stride)
            packed.set(packed + job.slice_stride)
        _write_out(isa, job, job.out + at.row * job.out_stride + F32.size * column, at.rows, job.grid.n - column)
