"""A product's tasks: pack what is not yet in scratch, then run each panel of the block."""

from __future__ import annotations

from lowp._cpu.codegen.block import Block
from lowp._cpu.codegen.pack import READ_ROWS, padded_depth
from lowp._cpu.codegen.sums import sum_run
from lowp._cpu.ir import BOOL, I8, I32, I64, PTR, Function, Module, Operand, Value
from lowp._cpu.isa import Isa
from lowp._cpu.records import Job


def _pack_a(module: Module, isa: Isa) -> Function:
    """Has the job's reader stage the rows as bytes, then sums and arranges them as needed."""
    code = module.function("pack_a", READ_ROWS)
    job, worker, rows, depth = Job(code.arguments[0]), code.arguments[1], code.arguments[4], code.arguments[6]
    code.call(job.read_rows, None, *code.arguments)
    staged, stride = worker + job.staged_at, job.staged_stride
    with code.when(job.needs_row_sums != 0), code.loop(0, rows) as row:
        (worker + job.row_sums_at + 4 * row).store(sum_run(isa, staged + row * stride, depth))
    if isa.arranges_a:
        with code.loop(0, rows, isa.row_group) as row:
            target = worker + job.arranged_at + row * job.arranged_stride
            with code.loop(0, depth, isa.vector_bytes) as k:
                lines = [
                    (staged + (row + line) * stride + k).load(I8 * isa.vector_bytes) for line in range(isa.row_group)
                ]
                (target + k * (isa.arranged_value_bytes * isa.row_group)).store(isa.arrange(lines))
    return code


def _operands(
    code: Function, isa: Isa, pack_a: Function, block: Block, part: Operand, depth: Value
) -> tuple[Value, Value, Value]:
    """One slice of the block's A, its stride, and its packed B."""
    job, worker = block.job, block.worker
    k, several = part * job.slice_depth, job.slices > 1
    in_place = job.a_in_place != 0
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
    key = block.b_key * 2 + (block.columns == job.block_columns).to(I64, signed=False)
    with code.when(~prepared & (several | (worker.packed_b != key))):
        source = block.run.b + block.b_offset + k * job.b_depth_stride + block.column * job.b_column_stride
        code.call(
            job.pack_b, None, job.pointer, worker.pointer, block.scratch("packed_b"), source, depth, block.columns
        )
        worker.packed_b = key
    offset = block.b_offset + part * job.slice_stride + block.column // isa.strip_columns * job.strip_stride
    return a, a_stride, prepared.select(job.packed_b + offset, block.scratch("packed_b"))


def narrow_driver(module: Module, isa: Isa) -> None:
    """For sums that fit 32 bits, over a depth of one slice."""
    pack_a = _pack_a(module, isa)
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


def _carry(total: Value, part: Value, is_first: Value) -> None:
    """Adds one slice's int32 sums to their int64 totals."""
    wide = part.to(I64)
    total.store(is_first.select(wide, total.load(wide.type) + wide))


def wide_driver(module: Module, isa: Isa) -> None:
    """For any sums: each slice's raw sums fit 32 bits, and they are added and corrected in 64."""
    pack_a = _pack_a(module, isa)
    code = module.function("task", [PTR, PTR, I64])
    block = Block(code)
    job, worker = block.job, block.worker
    totals, totals_stride = block.scratch("sums"), 8 * job.block_columns
    zeros = block.scratch("tile")
    tile = zeros + 4 * isa.tile_columns
    with code.loop(0, job.slices) as part:
        depth, is_first = (job.k - part * job.slice_depth).min(job.slice_depth), part == 0
        a, a_stride, b = _operands(code, isa, pack_a, block, part, depth)
        with code.when(job.needs_row_sums != 0), code.loop(0, block.rows) as row:
            _carry(block.scratch("row_totals") + 8 * row, (block.scratch("row_sums") + 4 * row).load(I32), is_first)
        with code.loop(0, block.columns, isa.strip_columns) as offset:
            header = (b + offset // isa.strip_columns * job.strip_stride).load(I32 * isa.strip_columns)
            _carry(block.scratch("column_totals") + 8 * offset, header, is_first)
        zeros.store(code.value(0, I32 * isa.tile_columns))
        isa.begin_task(code)
        with code.loop(0, block.columns, isa.tile_columns) as offset, code.loop(0, block.rows, isa.tile_rows) as row:
            rows, columns = (block.rows - row).min(isa.tile_rows), (block.columns - offset).min(isa.tile_columns)
            strips = (columns + (isa.strip_columns - 1)) // isa.strip_columns
            operands = (
                a + row * a_stride,
                a_stride,
                b + offset // isa.strip_columns * job.strip_stride,
                job.strip_stride,
            )
            code.call(job.tile, None, zeros, 0, *operands, padded_depth(isa, depth), tile, rows, strips)
            with code.loop(0, rows) as line, code.loop(0, columns, isa.lanes) as lane:
                sums = (tile + 4 * (line * isa.tile_columns + lane)).load(I32 * isa.lanes)
                _carry(totals + (row + line) * totals_stride + 8 * (offset + lane), sums, is_first)
        isa.end_task(code)
        with code.when(code.call(block.run.poll, BOOL, worker.pointer)):
            code.leave()
    worker.row_totals = block.scratch("row_totals")
    code.call(
        job.finish, None, *code.arguments[:2], totals, totals_stride, block.scratch("column_totals"), *block.result
    )
