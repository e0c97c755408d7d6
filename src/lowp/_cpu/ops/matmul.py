"""Batched float32 products. Each result is one chain of fused multiply-adds in order of k, so no tiling changes it."""

from __future__ import annotations

from collections.abc import Sequence

from lowp._cpu.isa.base import Isa
from lowp._cpu.kernels.copy import Matrix, Runs, copier
from lowp._cpu.layout import walk
from lowp._cpu.llvm.ir import F32, I64, Module, Value, interleave
from lowp._cpu.llvm.records import Integer, Pointer, Record, Signature
from lowp._cpu.ops.blocks import Axis, Cut, Grid, Position, split
from lowp._cpu.program import Array, Code, Dispatch, Machine, Scratch, Task
from lowp._cpu.sizes import even_part, parts, round_up
from lowp._spec.symbols import larger, smaller, where

# Guesses. A panel of B should stay in the level 1 cache, and a slice of A's rows in level 2.
_PANEL_BYTES = 32768
_MOST_ROWS = 256
_MOST_COLUMNS = 1024
_LEAST_ROWS_TO_PACK = 24  # fewer read B where it lies, if they can
_CYCLES_PER_MATRIX = 200
_QUAD = 4  # floats in 128 bits, within which every CPU shuffles quickly


def _tile_heights(isa: Isa) -> tuple[int, ...]:
    """The lower ones finish ragged rows."""
    return (8, 4, 2, 1) if isa.registers >= 32 else (6, 4, 2, 1)


def _tile_vectors(isa: Isa) -> int:
    """A tile's width in vectors: as many as leave registers for one row of B and one value of A."""
    return (isa.registers - 1) // (_tile_heights(isa)[0] + 1)


class MatMulAxis(Axis):
    a: Integer
    b: Integer
    out: Integer


class MatMulJob(Record):
    grid: Grid
    a: Pointer
    a_row_stride: Integer
    a_column_stride: Integer
    b: Matrix
    out: Pointer
    out_stride: Integer
    k: Integer
    slice_depth: Integer
    may_read_b_in_place: Integer
    panel: Pointer  # some of B's columns, packed
    edge: Pointer  # the results of a panel that ends within a vector


class MatMulTask(Task):
    job: MatMulJob


class _MultiplyFloats(Signature):
    """`rows` of A times one panel. With `resumes`, the chains start from what `out` holds."""

    a: Pointer
    a_row_stride: Integer
    a_column_stride: Integer
    b: Pointer
    b_stride: Integer
    out: Pointer
    out_stride: Integer
    rows: Integer
    depth: Integer
    resumes: Integer


def _multiply_tile(isa: Isa, panel: _MultiplyFloats, top: Value, height: int, vectors: int) -> None:
    code, vector = panel.code, F32 * isa.lanes
    tile = [(row, column) for row in range(height) for column in range(vectors)]
    sums = {place: code.variable(0, vector) for place in tile}

    def results() -> dict[tuple[int, int], Value]:
        corner = panel.out + top.opaque() * panel.out_stride  # found afresh, so that it takes no register meanwhile
        return {(row, column): corner + row * panel.out_stride + column * vector.size for row, column in tile}

    with code.when(panel.resumes != 0):
        for place, result in results().items():
            sums[place].set(result.load(vector))
    a_offsets = [(row * panel.a_row_stride).opaque() if row else 0 for row in range(height)]
    a, b = code.variable(panel.a + top * panel.a_row_stride), code.variable(panel.b)
    with code.loop(0, panel.depth):
        b_row = [(b + column * vector.size).load(vector) for column in range(vectors)]
        for row in range(height):
            a_value = (a + a_offsets[row]).load(F32).splat(isa.lanes)
            for column in range(vectors):
                sums[row, column].set(isa.fma(a_value, b_row[column], sums[row, column].get()))
        a.set(a + panel.a_column_stride)
        b.set(b + panel.b_stride)
    for place, result in results().items():
        result.store(sums[place].get())


def define_multiply(module: Module, isa: Isa, vectors: int, heights: Sequence[int] = ()) -> _MultiplyFloats:
    panel = _MultiplyFloats.define(module, f"multiply{vectors}")
    code, done = panel.code, panel.code.variable(0)
    for height in heights or _tile_heights(isa):
        with code.loop(done.get(), panel.rows - (height - 1), height) as top:
            _multiply_tile(isa, panel, top, height, vectors)
            done.set(top + height)
    return panel


def _pack_transposed(isa: Isa, panel: Runs, source: Runs, depth: Value, columns: Value) -> None:
    """From columns that each fill a vector or more. A ragged end repeats the last column, or overlaps in depth."""
    code = depth.code
    with code.loop(0, columns, _QUAD) as left:
        starts = [source.start + (left + column).min(columns - 1) * source.stride for column in range(_QUAD)]
        with code.loop(0, depth, isa.lanes) as next_k:
            k = next_k.min(depth - isa.lanes)
            quads = interleave([(start + F32.size * k).load(F32 * isa.lanes) for start in starts], span=_QUAD)
            target = code.variable(panel.start + k * panel.stride + F32.size * left)
            for lane in range(0, isa.lanes, _QUAD):
                for vector in quads:
                    target.store(vector[lane : lane + _QUAD])
                    target.set((target + panel.stride).opaque())  # or each row's offset would take a register


def pack(isa: Isa, b: Matrix, panel: Runs, corner: Value, depth: Value, columns: Value) -> None:
    code = corner.code
    # Lanes past a row's end are cleared, since what was there might be subnormal, and slow to multiply.
    with code.when(columns % isa.lanes != 0), code.loop(0, depth) as k:
        (panel.start + (k + 1) * panel.stride + -isa.vector_bytes).store(code.value(0, F32 * isa.lanes))
    by_rows, otherwise = code.either(b.column_stride == F32.size)
    with by_rows:
        b.copy.runs(panel, Runs(corner, b.row_stride), count=depth, length=F32.size * columns)
    with otherwise:
        by_columns, scattered = code.either((b.row_stride == F32.size) & (depth >= isa.lanes))
        with by_columns:
            _pack_transposed(isa, panel, Runs(corner, b.column_stride), depth, columns)
        with scattered, code.loop(0, depth) as k, code.loop(0, columns) as column:
            value = (corner + k * b.row_stride + column * b.column_stride).load(F32)
            (panel.start + k * panel.stride + F32.size * column).store(value)


def float_product(module: Module, isa: Isa) -> None:
    multiplies = {vectors: define_multiply(module, isa, vectors) for vectors in range(1, _tile_vectors(isa) + 1)}
    task = MatMulTask.define(module)
    code = task.code
    job = task.job
    panel_columns = _tile_vectors(isa) * isa.lanes
    at = Position(job.grid, MatMulAxis, task.index)
    with code.loop(0, job.k.max(1), job.slice_depth) as k:  # with no depth, there are still zeros to write
        depth = (job.k - k).min(job.slice_depth)
        with code.when(k > 0):
            task.leave_if_stopped()
        with code.loop(at.column, at.column + at.columns, panel_columns) as left:
            columns = (at.column + at.columns - left).min(panel_columns)
            is_ragged, row_bytes = columns % isa.lanes != 0, F32.size * columns.round_up(isa.lanes)
            b = job.b.data + at.offsets["b"] + k * job.b.row_stride + left * job.b.column_stride
            out = job.out + at.offsets["out"] + at.row * job.out_stride + F32.size * left
            packs = is_ragged | (job.may_read_b_in_place == 0)
            with code.when(packs):
                pack(isa, job.b, Runs(job.panel, row_bytes), b, depth, columns)
            operands = {
                "a": job.a + at.offsets["a"] + at.row * job.a_row_stride + k * job.a_column_stride,
                "a_row_stride": job.a_row_stride,
                "a_column_stride": job.a_column_stride,
                "b": packs.select(job.panel, b),
                "b_stride": packs.select(row_bytes, job.b.row_stride),
                "out": is_ragged.select(job.edge, out),
                "out_stride": is_ragged.select(row_bytes, job.out_stride),
            }
            for vectors, multiply in multiplies.items():
                with code.when(row_bytes == vectors * isa.vector_bytes):
                    multiply(**operands, rows=at.rows, depth=depth, resumes=(k > 0).to(I64))
            with code.when(is_ragged & (k + depth == job.k)):
                edge = Runs(job.edge, row_bytes)
                job.b.copy.runs(Runs(out, job.out_stride), edge, count=at.rows, length=F32.size * columns)


def lower(isa: Isa, machine: Machine, a: Array, b: Array, out: Array) -> list[Dispatch]:
    """`a` and `b` may have any strides, and their leading axes broadcast. The last axis of `out` must be contiguous."""
    if not out.layout.nbytes:
        return []
    assert out.layout.column_stride == F32.size
    k, n = b.layout.shape[-2:]
    strides = {"a": a.layout.row_strides, "b": [*b.layout.row_strides[:-1], 0], "out": out.layout.row_strides}
    path = walk(out.layout.shape[:-1], strides)
    height, panel_columns = _tile_heights(isa)[0], _tile_vectors(isa) * isa.lanes
    cycles = path.matrices * ((path.m + 1) * k * parts(n, isa.lanes) + _CYCLES_PER_MATRIX)
    # Threads share a matrix by columns if they can, since each block of rows packs B again.
    cuts = Cut(path.m, _MOST_ROWS, height, _LEAST_ROWS_TO_PACK), Cut(n, _MOST_COLUMNS, panel_columns)
    blocks = split(cycles, machine.threads, path.matrices, *cuts, by_columns=n >= 4 * panel_columns, polls_enough=True)
    rows = blocks.rows
    row_bytes = F32.size * smaller(round_up(n, isa.lanes), panel_columns)
    depth = even_part(k, _PANEL_BYTES // row_bytes)
    job = MatMulJob(
        grid=blocks.grid(MatMulAxis, path.axes),
        a=a.start,
        a_row_stride=path.row_strides["a"],
        a_column_stride=a.layout.column_stride,
        b=Matrix(
            data=b.start, row_stride=b.layout.strides[-2], column_stride=b.layout.column_stride, copy=Code(copier, isa)
        ),
        out=out.start,
        out_stride=path.row_strides["out"],
        k=k,
        slice_depth=depth,
        may_read_b_in_place=(b.layout.column_stride == F32.size) & (rows < _LEAST_ROWS_TO_PACK),
        panel=Scratch(depth * row_bytes),
        edge=Scratch(where(n % isa.lanes, rows * row_bytes, 0)),
    )
    polls = larger(parts(k, depth), 1)
    return [Dispatch(Code(float_product, isa), MatMulTask, job, blocks.tasks, blocks.threads, cycles, polls)]
