"""Batches of products too small to fill a tile. Vectors run across the batch, with one matrix in each lane."""

from __future__ import annotations

from lowp._cpu.isa.base import Isa
from lowp._cpu.kernels.copy import Copy, Matrix, Runs, copier
from lowp._cpu.layout import Walk
from lowp._cpu.llvm.ir import I8, I32, Module, Value
from lowp._cpu.llvm.records import Integer, Pointer, Record
from lowp._cpu.ops.blocks import Cut, Grid, Position, split
from lowp._cpu.ops.epilogue import SIGN_BIT, Block, Epilogue, EpilogueAxis, Terms, flip_shift, matrix
from lowp._cpu.ops.stage import StageCode, StageKind
from lowp._cpu.program import Array, Code, Dispatch, Late, Machine, Scratch, Task

# Tuned on Zen 5.
_LEAST_MATRICES = 16
_MOST_PRODUCTS = 1024  # in one matrix product
_MOST_VALUES = 512  # in its two operands
_PRODUCTS_PER_CYCLE = 8
_VALUES_PER_CYCLE = 4


class _Operand(Record):
    """A or B. Each element is copied to a *plane*: a vector with that element of each of some neighbouring matrices."""

    data: Pointer
    matrix_stride: Integer
    runs: Integer
    run_stride: Integer
    run_length: Integer
    spacing: Integer
    flip: Integer
    planes: Pointer
    row_stride: Integer  # within `planes`
    column_stride: Integer  # within `planes`

    @classmethod
    def of(cls, isa: Isa, start: Late, matrix_stride: int, axes: list[tuple[int, int]], flip: int) -> _Operand:
        """`axes` are the length and stride of its rows and of its columns."""
        (rows, row_stride), (columns, column_stride) = axes
        rows_inner = columns == 1 or (rows > 1 and abs(row_stride) < abs(column_stride))
        (runs, run_stride), (length, spacing) = axes[::-1] if rows_inner else axes
        between_runs = isa.vector_bytes * length
        joined = run_stride == length * spacing
        return cls(
            data=start,
            matrix_stride=matrix_stride,
            runs=1 if joined else runs,
            run_stride=run_stride,
            run_length=runs * length if joined else length,
            spacing=spacing,
            flip=flip & SIGN_BIT,
            planes=Scratch(isa.vector_bytes * runs * length),
            row_stride=isa.vector_bytes if rows_inner else between_runs,
            column_stride=between_runs if rows_inner else isa.vector_bytes,
        )

    def gather(self, isa: Isa, copy: Copy, offset: Value, first: Value, count: Value) -> None:
        with first.code.loop(0, self.runs) as run:
            target = Runs(self.planes + run * self.run_length * isa.vector_bytes, isa.vector_bytes)
            source = Runs(self.data + offset + first * self.matrix_stride + run * self.run_stride, self.spacing)
            copy.runs(target, source, count=self.run_length, length=count, spacing=self.matrix_stride, flip=self.flip)

    def values(self, isa: Isa, row: Value, column: Value, signed: bool) -> list[Value]:
        plane = self.planes + row * self.row_stride + column * self.column_stride
        return [(plane + lane).load(I8 * isa.lanes).to(I32, signed) for lane in range(0, isa.vector_bytes, isa.lanes)]


class SmallProducts(Record):
    grid: Grid  # its rows are the matrices along the batch's innermost axis
    m: Integer
    n: Integer
    a: _Operand
    b: _Operand
    copy: Copy
    terms: Terms
    out: Matrix  # one result of each matrix, as a column
    out_row_stride: Integer
    out_column_stride: Integer
    results: Pointer


class SmallTask(Task):
    job: SmallProducts


def small_products(module: Module, isa: Isa, kind: StageKind) -> None:
    task = SmallTask.define(module)
    code = task.code
    job = task.job
    terms = job.terms
    width = isa.vector_bytes
    at = Position(job.grid, EpilogueAxis, task.index)
    block = Block.find(at, terms, job.out)
    a_zero = block.a_zero(terms, 0)
    with code.loop(0, at.rows, width) as first:
        count = (at.rows - first).min(width)
        job.a.gather(isa, job.copy, at.offsets["a"], at.row + first, count)
        job.b.gather(isa, job.copy, at.offsets["b"], at.row + first, count)
        with code.loop(0, job.m) as row, code.loop(0, job.n) as column:
            b_zero, bias = block.b_zero(terms, column, 0), block.bias(terms, column, 0).to(I32)
            sums = [code.variable(bias.splat(isa.lanes)) for _ in range(width // isa.lanes)]
            with code.loop(0, terms.k) as k:
                left, right = job.a.values(isa, row, k, signed=False), job.b.values(isa, k, column, signed=True)
                for total, x, y in zip(sums, left, right, strict=True):
                    total.set(total + (x - a_zero) * (y - b_zero))
            stage = StageCode(isa, kind, terms.stage, column, one_column=True)
            (results,) = stage.apply([[total.get() for total in sums]], [0] * len(sums), [block.row_scale])
            job.results.store(results)
            corner = block.out + first * job.out.row_stride + row * job.out_row_stride + column * job.out_column_stride
            with code.loop(0, count) as index:
                (corner + index * job.out.row_stride).store(
                    (job.results + index * kind.result_bytes).load(kind.element)
                )


def suits(path: Walk, a: Array, k: int, n: int, epilogue: Epilogue) -> bool:
    if not path.axes or path.axes[0].get("b_zero"):
        return False
    is_plain = a.layout.dtype.itemsize == 1 and not epilogue.wide and not epilogue.row_strides
    products, values = path.m * k * n, (path.m + n) * k
    is_small = (products > 0) & (products <= _MOST_PRODUCTS) & (values <= _MOST_VALUES)
    return is_plain and bool(is_small & (path.axes[0]["length"] >= _LEAST_MATRICES))


def lower(isa: Isa, machine: Machine, path: Walk, a: Array, b: Array, epilogue: Epilogue, out: Array) -> Dispatch:
    inner, *outer = path.axes
    m = path.m
    k, n = b.layout.shape[-2:]
    matrix_cycles = m * k * n // _PRODUCTS_PER_CYCLE + (m + n) * k // _VALUES_PER_CYCLE + 2 * m * n
    batches = path.matrices // inner["length"]
    cycles = path.matrices * matrix_cycles
    blocks = split(cycles, machine.threads, batches, Cut(inner["length"], unit=isa.vector_bytes))
    a_axes, a_shift = [(m, path.row_strides["a"]), (k, a.layout.column_stride)], flip_shift(a.layout.dtype, True)
    b_axes = [(k, b.layout.strides[-2]), (n, b.layout.column_stride)]
    job = SmallProducts(
        grid=blocks.grid(EpilogueAxis, outer),
        m=m,
        n=n,
        a=_Operand.of(isa, a.start, inner["a"], a_axes, a_shift),
        b=_Operand.of(isa, b.start, inner["b"], b_axes, flip_shift(b.layout.dtype, False)),
        copy=Code(copier, isa),
        terms=epilogue.terms(k, a_shift, {}),
        out=matrix(isa, out.start, inner["out"], 0),
        out_row_stride=path.row_strides["out"],
        out_column_stride=out.layout.column_stride,
        results=Scratch(isa.vector_bytes * epilogue.kind.result_bytes),
    )
    code = Code(small_products, isa, (epilogue.kind,))
    return Dispatch(code, SmallTask, job, blocks.tasks, blocks.threads, blocks.cycles)
