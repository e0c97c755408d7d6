"""A product's tasks: pack what is not yet in scratch, then run each panel of the block."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from lowp._cpu.codegen import folded, stream
from lowp._cpu.codegen.block import Block
from lowp._cpu.codegen.pack import READ_ROWS, Strip, padded_depth
from lowp._cpu.codegen.sums import sum_run
from lowp._cpu.ir import BOOL, I8, I32, I64, PTR, Function, Module, Operand, Value
from lowp._cpu.isa import Isa
from lowp._cpu.isa.avx2 import Avx2
from lowp._cpu.records import Job


def _pack_a(module: Module, isa: Isa, arranges: bool) -> Function:
    """Has the job's reader stage the rows as bytes, unless they will do in place, then sums and arranges them."""
    code = module.function("pack_a", READ_ROWS)
    job, (worker, a, first_row, rows, first_k, depth) = Job(code.arguments[0]), code.arguments[1:]
    in_place = job.a_in_place != 0
    with code.when(~in_place):
        code.call(job.read_rows, None, *code.arguments)
    staged = in_place.select(a + first_row * job.a_row_stride + first_k, worker + job.staged_at)
    stride = in_place.select(job.a_row_stride, job.staged_stride)
    with code.when(job.needs_row_sums != 0), code.loop(0, rows) as row:
        (worker + job.row_sums_at + 4 * row).store(sum_run(isa, staged + row * stride, depth))
    if arranges and isinstance(isa, Avx2):
        folded.arrange(isa, worker + job.arranged_at, staged, stride, rows, depth)
    elif arranges:
        with code.loop(0, rows, isa.row_group) as row:
            target = worker + job.arranged_at + row * job.arranged_stride
            with code.loop(0, depth, isa.vector_bytes) as k:
                lines = [
                    (staged + (row + line) * stride + k).load(I8 * isa.vector_bytes) for line in range(isa.row_group)
                ]
                (target + k * isa.row_group).store(isa.arrange(lines))
    return code


def _operands(
    code: Function, isa: Isa, pack_a: Function, block: Block, part: Operand, depth: Value
) -> tuple[Value, Value, Value]:
    """One slice of the block's A, its stride, and its packed B."""
    job, worker = block.job, block.worker
    k, several = part * job.slice_depth, job.slices > 1
    in_place = (job.a_in_place != 0) & (not isa.arranges_a)
    with code.when(~in_place & (several | (worker.packed_a != block.a_key))):
        code.call(pack_a, None, job.pointer, worker.pointer, block.a, block.row, block.rows, k, depth)
        worker.packed_a = block.a_key
    with code.when(job.row_zero_at != 0):  # the reader quantized these rows itself
        worker.row_zero, worker.row_scale = block.scratch("row_zero"), block.scratch("row_scale")
    form = "arranged" if isa.arranges_a else "staged"
    a = in_place.select(block.a + block.row * job.a_row_stride + k, block.scratch(form))
    a_stride = in_place.select(job.a_row_stride, getattr(job, f"{form}_stride"))

    prepared = job.packed_b != 0
    # A block's first byte names it, unless B repeats one column, when blocks differ in width alone.
    key = block.b_at(0).to(I64) * 2 + (block.columns == job.block_columns).to(I64, signed=False)
    with code.when(~prepared & (several | (worker.packed_b != key))):
        source = block.b_at(k)
        code.call(
            job.pack_b, None, job.pointer, worker.pointer, block.scratch("packed_b"), source, depth, block.columns
        )
        worker.packed_b = key
    offset = block.b_offset + part * job.slice_stride + block.column // isa.strip_columns * job.strip_stride
    return a, a_stride, prepared.select(job.packed_b + offset, block.scratch("packed_b"))


def narrow_driver(module: Module, isa: Isa) -> None:
    """For sums that fit 32 bits, over a depth of one slice."""
    pack_a = _pack_a(module, isa, isa.arranges_a)
    code = module.function("task", [PTR, PTR, I64])
    block = Block(code)
    job = block.job
    a, a_stride, b = _operands(code, isa, pack_a, block, 0, job.k)
    isa.begin_task(code)
    with code.loop(0, block.columns, isa.tile_columns) as offset:
        strips, out = b + offset // isa.strip_columns * job.strip_stride, block.out + offset * job.out_column_stride
        extent = block.rows, block.column + offset, (block.columns - offset).min(isa.tile_columns)
        code.call(job.panel, None, *code.arguments[:2], a, a_stride, strips, out, *extent)
    isa.end_task(code)


def _carry(total: Value, sums: Value, part: Value) -> None:
    """Adds the int32 sums of slice number `part` to their int64 totals."""
    wide = sums.to(I64)
    total.store((part == 0).select(wide, total.load(wide.type) + wide))


@contextmanager
def _slices(code: Function, block: Block) -> Iterator[tuple[Value, Value]]:
    """A loop over the depth's slices, whose body stages A and carries B's sums. The totals are then finished."""
    job, worker = block.job, block.worker
    with code.loop(0, job.slices) as part:
        yield part, (job.k - part * job.slice_depth).min(job.slice_depth)
        with code.when(job.needs_row_sums != 0), code.loop(0, block.rows) as row:
            _carry(block.scratch("row_totals") + 8 * row, (block.scratch("row_sums") + 4 * row).load(I32), part)
        with code.when(code.call(block.run.poll, BOOL, worker.pointer)):
            code.leave()
    worker.row_totals = block.scratch("row_totals")
    totals = block.scratch("totals"), 8 * job.block_columns, block.scratch("column_totals")
    code.call(job.finish, None, job.pointer, worker.pointer, *totals, *block.result)


def _total(block: Block, row: Value, column: Value) -> Value:
    return block.scratch("totals") + 8 * (row * block.job.block_columns + column)


def wide_driver(module: Module, isa: Isa) -> None:
    """For any sums: each slice's raw sums fit 32 bits, and they are added and corrected in 64."""
    pack_a = _pack_a(module, isa, isa.arranges_a)
    code = module.function("task", [PTR, PTR, I64])
    block = Block(code)
    job, zeros = block.job, block.scratch("tile")
    tile = zeros + 4 * isa.tile_columns
    with _slices(code, block) as (part, depth):
        a, a_stride, b = _operands(code, isa, pack_a, block, part, depth)
        with code.loop(0, block.columns, isa.strip_columns) as offset:
            header = Strip(isa, job, b, offset, block.columns).header.load(I32 * isa.strip_columns)
            _carry(block.scratch("column_totals") + 8 * offset, header, part)
        zeros.store(code.value(0, I32 * isa.tile_columns))
        isa.begin_task(code)
        with code.loop(0, block.columns, isa.tile_columns) as offset, code.loop(0, block.rows, isa.tile_rows) as row:
            rows, columns = (block.rows - row).min(isa.tile_rows), (block.columns - offset).min(isa.tile_columns)
            strips = (columns + (isa.strip_columns - 1)) // isa.strip_columns
            panel = b + offset // isa.strip_columns * job.strip_stride
            operands = a + row * a_stride, a_stride, panel, padded_depth(isa, depth)
            code.call(job.tile, None, zeros, 0, *operands, tile, rows, strips)
            with code.loop(0, rows) as line, code.loop(0, columns, isa.lanes) as lane:
                sums = (tile + 4 * (line * isa.tile_columns + lane)).load(I32 * isa.lanes)
                _carry(_total(block, row + line, offset + lane), sums, part)
        isa.end_task(code)


def stream_driver(module: Module, isa: Isa, transposed: bool, flips: bool) -> None:
    """For a thin product with an unprepared B; see `stream.py`."""
    pack_a = _pack_a(module, isa, arranges=False)
    multiply = (stream.along_columns if transposed else stream.along_rows)(module, isa, flips)
    code = module.function("task", [PTR, PTR, I64])
    block = Block(code)
    job, staged = block.job, block.scratch("staged")
    sums, sums_stride = block.scratch("sums") + 4 * isa.vector_bytes, job.sums_stride
    with _slices(code, block) as (part, depth):
        k = part * job.slice_depth
        code.call(pack_a, None, *code.arguments[:2], block.a, block.row, block.rows, k, depth)
        extent = block.rows, depth, block.columns
        code.call(multiply, None, job.pointer, staged, block.b_at(k), sums, sums_stride, *extent)
        with code.loop(0, block.rows + job.needs_column_sums) as row, code.loop(0, block.columns, isa.lanes) as column:
            total = (row < block.rows).select(_total(block, row, column), block.scratch("column_totals") + 8 * column)
            _carry(total, (sums + row * sums_stride + 4 * column).load(I32 * isa.lanes), part)
