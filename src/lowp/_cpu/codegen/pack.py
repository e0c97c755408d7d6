"""Packing from any strides: B into panels (see `Isa`), and a matrix A into rows of bytes."""

from __future__ import annotations

from functools import reduce
from itertools import cycle

from lowp._cpu.codegen.copy import Runs, copy_function, copy_runs
from lowp._cpu.ir import I8, I16, I32, I64, PTR, Function, Module, Value, concatenate, interleave
from lowp._cpu.isa import Isa
from lowp._cpu.isa.base import STRIP_HEADER_BYTES
from lowp._cpu.records import BatchAxis, Job, Run, Worker

CHUNK_DEPTH = 64  # rows of B taken at a time; every depth step divides it
READ_ROWS = [PTR, PTR, PTR, I64, I64, I64, I64]  # job, worker, A, first row, rows, first k, depth


def padded_depth(isa: Isa, depth: Value) -> Value:
    return (depth + (isa.depth_step - 1)) & -isa.depth_step


def _read_matrix(module: Module) -> None:
    code = module.function("read_rows", READ_ROWS)
    job, (worker, a, row, rows, k, depth) = Job(code.arguments[0]), code.arguments[1:]
    source = Runs(a + row * job.a_row_stride + k * job.a_depth_stride, job.a_row_stride)
    staged = Runs(worker + job.staged_at, job.staged_stride)
    copy_runs(job, staged, source, rows, depth, job.a_depth_stride, job.a_flip)


class Strip:
    """The strip that starts at `column`, among `columns` packed at `packed`."""

    def __init__(self, isa: Isa, job: Job, packed: Value, column: Value, columns: Value) -> None:
        first, self._isa = column & -isa.tile_columns, isa
        self._panel, self._index = (
            packed + first // isa.strip_columns * job.strip_stride,
            (column - first) // isa.strip_columns,
        )
        self.strips = ((columns - first + (isa.strip_columns - 1)) // isa.strip_columns).min(isa.tile_strips)
        self.header = self._panel + self._index * STRIP_HEADER_BYTES

    def step(self, k: Value) -> Value:
        return self._isa.step_at(self._panel, self.strips, self._index, k)


def _sum_lines(code: Function, isa: Isa, strip: Strip, depth: Value) -> None:
    """Fills the header of a strip whose depth group is 1. One step's lines cannot overflow int16."""
    total = code.variable(0, I32 * isa.strip_columns)
    with code.loop(0, depth, isa.depth_step) as k:
        step = strip.step(k)
        lines = [(step + line * isa.strip_columns).load(I8 * isa.strip_columns) for line in range(isa.depth_step)]
        total.set(total + reduce(Value.__add__, (line.to(I16) for line in lines)).to(I32))
    strip.header.store(total)


def _sum_groups(code: Function, isa: Isa, strip: Strip, depth: Value) -> None:
    """Fills the header of any other strip."""
    vectors = isa.strip_columns * isa.depth_group // isa.vector_bytes
    sums = [code.variable(0, I32 * isa.lanes) for _ in range(vectors)]
    with code.loop(0, depth, isa.depth_step) as k:
        step = strip.step(k)
        for offset, total in zip(range(0, isa.depth_step * isa.strip_columns, isa.vector_bytes), cycle(sums)):
            total.set(isa.sum_quads(total, (step + offset).load(I8 * isa.vector_bytes)))
    totals = concatenate([total.get() for total in sums])
    while totals.type.lanes > isa.strip_columns:
        totals = totals[::2] + totals[1::2]
    strip.header.store(totals)


def _pack_b(module: Module, isa: Isa) -> Function:
    """Packs `depth` x `columns` values. A last strip's spare columns hold junk, whose results are never stored."""
    code = module.function("pack_b", [PTR, PTR, PTR, PTR, I64, I64])
    job, (worker, target, b, depth, columns) = Job(code.arguments[0]), code.arguments[1:]
    width = isa.vector_bytes
    chunk = worker + job.tile_at
    unwanted = chunk + CHUNK_DEPTH * width
    with code.loop(0, depth, CHUNK_DEPTH) as k, code.loop(0, columns, width) as column:
        rows, count = (depth - k).min(CHUNK_DEPTH), (columns - column).min(width)
        padded = padded_depth(isa, rows)
        corner = b + k * job.b_depth_stride + column * job.b_column_stride
        direct = (job.b_column_stride == 1) & (count == width) & (rows == padded)
        with code.when(~direct):
            copy_runs(job, Runs(chunk, width), Runs(corner, job.b_depth_stride), rows, count, job.b_column_stride)
            with code.loop(rows, padded) as row:
                (chunk + row * width).store(job.b_flip.to(I8).splat(width))
        source, stride = direct.select(corner, chunk), direct.select(job.b_depth_stride, width)
        places = []  # of each strip's first step, and how far it moves with the depth
        for start in range(0, width, isa.strip_columns):
            strip, wanted = Strip(isa, job, target, column + start, columns), count > start
            places.append((wanted.select(strip.step(k), unwanted), wanted.select(strip.strips * isa.strip_columns, 0)))
        flip, size = job.b_flip.to(I8).splat(width), isa.strip_columns * isa.depth_group
        with code.loop(0, padded, isa.depth_group) as row:
            lines = [(source + (row + line) * stride).load(I8 * width) ^ flip for line in range(isa.depth_group)]
            packed = concatenate(interleave(lines))
            step = row if isa.depth_step == isa.depth_group else row & -isa.depth_step
            for index, (first, pitch) in enumerate(places):
                (first + step * pitch + (row - step) * isa.strip_columns).store(
                    packed[index * size : (index + 1) * size]
                )
    with code.when(job.needs_column_sums != 0), code.loop(0, columns, isa.strip_columns) as column:
        sum_columns = _sum_lines if isa.depth_group == 1 else _sum_groups
        sum_columns(code, isa, Strip(isa, job, target, column, columns), padded_depth(isa, depth))
    return code


def _prepare_task(module: Module, isa: Isa, pack_b: Function) -> None:
    """Packs one column block of one slice of one group, from the first input into the result."""
    code = module.function("prepare", [PTR, PTR, I64])
    job, worker, index = Job(code.arguments[0]), Worker(code.arguments[1]), code.arguments[2]
    run, part = Run(worker.run), index // job.column_blocks
    column, k = index % job.column_blocks * job.block_columns, part % job.slices * job.slice_depth
    source = run.a + part // job.slices * BatchAxis(job.batch_axes).b
    source += k * job.b_depth_stride + column * job.b_column_stride
    target = run.out + part * job.slice_stride + column // isa.strip_columns * job.strip_stride
    depth, columns = (job.k - k).min(job.slice_depth), (job.n - column).min(job.block_columns)
    code.call(pack_b, None, job.pointer, worker.pointer, target, source, depth, columns)


def packers(module: Module, isa: Isa) -> None:
    copy_function(module, isa)
    _read_matrix(module)
    _prepare_task(module, isa, _pack_b(module, isa))
