"""Raw sums in memory to results, corrected in 64 bits and checked: `requantize`, and the end of a wide product."""

from __future__ import annotations

from typing import NamedTuple

from lowp._cpu.codegen.block import Block
from lowp._cpu.codegen.copy import Runs, copy_runs, scatter
from lowp._cpu.codegen.stage import StageCode, StageKind, column_vector
from lowp._cpu.ir import BOOL, I32, I64, PTR, Function, Module, Type, Value, concatenate
from lowp._cpu.isa import Isa
from lowp._cpu.records import OVERFLOWED, Job, Run, Worker

# job, worker, raw sums and their stride, int64 column sums, result, rows, first column, columns
_PARAMETERS = [PTR, PTR, PTR, I64, PTR, PTR, I64, I64, I64]


class RawSums(NamedTuple):
    bits: int
    signed: bool = True
    ready: bool = False  # they need no correction and fit the stage, so 32 bits will do


def _corrected(job: Job, worker: Worker, raw: Value, row: Value, column: Value, totals: Value) -> tuple[Value, Value]:
    """The true sums, and which of them the stage cannot take."""
    code, lanes = raw.code, raw.type.lanes
    terms = code.variable(column_vector(job, "bias", worker.first_column + column, I32 * lanes).to(I64))
    a_zero = (worker.row_zero + row * job.row_zero_step).load(I32).to(I64) + job.row_zero_shift
    with code.when(job.needs_column_sums != 0):
        terms.set(terms - totals.load(I64 * lanes) * a_zero)
    with code.when(job.needs_row_sums != 0):
        centred = (worker.row_totals + row * job.row_totals_step).load(I64) - job.k * a_zero
        terms.set(terms - column_vector(job, "b_zero", column, I32 * lanes, base=worker.b_zero).to(I64) * centred)
    sums = raw + terms
    wrapped = (sums ^ raw) & (sums ^ terms) < 0
    return sums, wrapped | (sums < job.lowest_sum) | (sums > job.highest_sum)


def _finish(module: Module, isa: Isa, kind: StageKind, source: RawSums) -> Function:
    code = module.function("finish", _PARAMETERS)
    job, worker = Job(code.arguments[0]), Worker(code.arguments[1])
    raw, raw_stride, column_totals, out, rows, first_column, columns = code.arguments[2:]
    element, vectors = Type("i", source.bits), 4 if source.ready else 2
    width = vectors * isa.lanes
    ragged_sums = worker.pointer + job.tile_at
    results = ragged_sums + 8 * width
    overflowed = code.variable(0, BOOL * width)
    with code.loop(0, rows) as row, code.loop(0, columns, width) as offset:
        count, origin = (columns - offset).min(width), raw + row * raw_stride + offset * element.size
        with code.when(count < width):
            copy_runs(job, Runs(ragged_sums, 0), Runs(origin, 0), 1, count * element.size)
        origin = (count < width).select(ragged_sums, origin)
        starts = range(0, width, isa.lanes)
        sums = [(origin + start * element.size).load(element * isa.lanes) for start in starts]
        column = first_column + offset
        if not source.ready:
            totals = column_totals + 8 * offset
            checked = [
                _corrected(job, worker, vector.to(I64, source.signed), row, column + start, totals + 8 * start)
                for vector, start in zip(sums, starts, strict=True)
            ]
            sums = [vector for vector, _ in checked]
            wanted = code.constant(I32, range(width)) < count.to(I32)
            overflowed.set(overflowed | concatenate([refused for _, refused in checked]) & wanted)
        stage = StageCode(isa, job, kind, worker.first_column + column)
        (values,) = stage.apply([sums], starts, [worker.row_scale + row * job.row_scale_step])
        target = out + row * job.out_row_stride + offset * job.out_column_stride
        direct = (count == width) & (job.out_column_stride == kind.result_bytes)
        direct.select(target, results).store(values)
        with code.when(~direct):
            scatter(job, target, Runs(results, 0), 1, count, kind.element)
    with code.when(overflowed.reduce("or")):
        Run(worker.run).address("stop").atomic_replace(0, OVERFLOWED)
    return code


def finishers(module: Module, isa: Isa, kind: StageKind, source: RawSums) -> None:
    finish = _finish(module, isa, kind, source)
    code = module.function("requantize", [PTR, PTR, I64])
    block = Block(code)
    job = block.job
    raw = block.a + block.row * job.a_row_stride + block.column * (source.bits // 8)
    totals = job.column_totals + block.b_offset + block.column * job.column_totals_step
    code.call(finish, None, *code.arguments[:2], raw, job.a_row_stride, totals, *block.result)
