"""Sums of 8-bit values along one axis: a staged row's for a product, and `row_sums` and `column_sums`."""

from __future__ import annotations

from lowp._cpu.codegen.block import Block
from lowp._cpu.codegen.copy import Runs, copy_runs
from lowp._cpu.ir import BOOL, I8, I32, I64, PTR, Module, Value
from lowp._cpu.isa import Isa
from lowp._cpu.records import OVERFLOWED


def sum_run(isa: Isa, run: Value, length: Value) -> Value:
    """The int32 sum of bytes in scratch, signed as the instruction set's A is. It reads on to a whole vector."""
    code, vector = run.code, I8 * isa.vector_bytes
    total, whole = code.variable(0, I32 * isa.lanes), length & -isa.vector_bytes
    with code.loop(0, whole, isa.vector_bytes) as offset:
        total.set(isa.dot_quads(total, (run + offset).load(vector), code.value(1, vector)))
    wanted = code.constant(I8, range(isa.vector_bytes)) < (length - whole).to(I8)
    return isa.dot_quads(total, (run + whole).load(vector), wanted.to(I8, signed=False)).reduce("add")


def axis_sums(module: Module, isa: Isa, across: bool, result_bytes: int) -> None:
    """Sums each of a block's `rows` over `k`. With `across`, the rows are neighbours in memory, and share vectors."""
    code = module.function("task", [PTR, PTR, I64])
    block = Block(code)
    job, rows = block.job, block.rows
    staged, stride, totals = block.scratch("staged"), job.staged_stride, block.scratch("totals")
    wide = I64 * isa.lanes
    with code.loop(0, rows, isa.lanes) as row:
        (totals + 8 * row).store(code.value(0, wide))
    with code.loop(0, job.k, job.slice_depth) as k:
        depth = (job.k - k).min(job.slice_depth)
        corner = block.a + block.row * job.a_row_stride + k * job.a_depth_stride
        if across:
            source = Runs(corner, job.a_depth_stride)
            copy_runs(job, Runs(staged, stride), source, depth, rows, job.a_row_stride, job.a_flip)
            with code.loop(0, rows, isa.lanes) as row:
                total = code.variable(0, I32 * isa.lanes)
                with code.loop(0, depth) as line:
                    total.set(
                        total + (staged + line * stride + row).load(I8 * isa.lanes).to(I32, not isa.a_is_unsigned)
                    )
                (totals + 8 * row).store((totals + 8 * row).load(wide) + total.to(I64))
        else:
            source = Runs(corner, job.a_row_stride)
            copy_runs(job, Runs(staged, stride), source, rows, depth, job.a_depth_stride, job.a_flip)
            with code.loop(0, rows) as row:
                part = sum_run(isa, staged + row * stride, depth).to(I64)
                (totals + 8 * row).store((totals + 8 * row).load(I64) + part)
        with code.when(code.call(block.run.poll, BOOL, block.worker.pointer)):
            code.leave()
    with code.loop(0, rows) as row:
        value = (totals + 8 * row).load(I64) - job.k * job.row_zero_shift
        with code.when((value < job.lowest_sum) | (value > job.highest_sum)):
            block.run.address("stop").atomic_replace(0, OVERFLOWED)
        (block.out + row * job.out_row_stride).store(value.to(I64 if result_bytes == 8 else I32))
