"""From a checked product to a call. Convolution and `Dense` differ only in how rows of A are read."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lowp._cpu import host, jit, threads
from lowp._cpu.call import Call, Fields, make_call
from lowp._cpu.codegen.driver import narrow_driver, stream_driver, wide_driver
from lowp._cpu.codegen.finish import RawSums, finishers
from lowp._cpu.codegen.pack import packers
from lowp._cpu.codegen.panel import narrow_tiles, panels
from lowp._cpu.codegen.quantize import float_reader
from lowp._cpu.codegen.tile import tiles
from lowp._cpu.epilogue import Epilogue
from lowp._cpu.isa import Isa
from lowp._cpu.layout import Layout, Walk, walk
from lowp._cpu.plan import MAX_SLICE_DEPTH, ProductShape, plan_product, plan_stream, slice_depth, suits_streaming
from lowp._cpu.weights import PackedWeights, WeightTerms, flip_shift
from lowp._spec.checks import INT32
from lowp._spec.problem import Problem

_MOST_PANELS_FOR_CLASHING_ROWS = 4
_LEAST_ROWS_TO_FUSE = 24  # a guess: fewer would not repay compiling the narrow tiles


class Operands(NamedTuple):
    """A product's arrays, each as a batch of matrices. `b` is None if it is already packed."""

    a: Layout
    b: Layout | None
    out: Layout


def is_wide(problem: Problem) -> bool:
    """Whether sums must be carried in 64 bits."""
    return problem.sizes.k > MAX_SLICE_DEPTH or not problem.sums_fit(INT32) or problem.may_overflow


def result_layout(problem: Problem, out: np.ndarray | None) -> Layout:
    if out is None:
        return Layout.contiguous(problem.sizes.shape, problem.output.dtype)
    return Layout.of(out)


def as_matrices(a: Layout, b: Layout | None, out: Layout) -> Operands:
    """Gives 1-D operands the axes that np.matmul imagines for them."""
    if b and len(b.shape) == 1:
        b, out = b.with_axis(0), out.with_axis(0)
    if len(a.shape) == 1:
        a, out = a.with_axis(1), out.with_axis(1)
    return Operands(a, b, out)


def row_term_strides(problem: Problem) -> dict[str, list[int]]:
    terms = {"row_zero": problem.a_zero_point.values, "row_scale": problem.row_scale}
    return {name: Layout.of(values).row_strides for name, values in terms.items() if values is not None and values.ndim}


def walk_product(problem: Problem, operands: Operands, terms: WeightTerms) -> Walk:
    a, b, out = operands
    strides = {"a": a.row_strides, "out": out.row_strides, **row_term_strides(problem)}
    if b and problem.sizes.batch:
        strides |= {"b": [*b.row_strides[:-1], 0], "b_zero": terms.zero_strides}
    return walk((*problem.sizes.batch, problem.sizes.m), strides)


def term_fields(problem: Problem, path: Walk, terms: WeightTerms, epilogue: Epilogue, a_shift: int) -> Fields:
    """All that turns raw sums into results, once `a_shift` has been added to A."""
    zero_point, steps = problem.a_zero_point, path.row_steps
    fields = Fields(a_row_stride=steps["a"], out_row_stride=steps["out"], a_flip=a_shift & 0x80, row_zero_shift=a_shift)
    fields.include(terms.fields)
    fields.include(epilogue.fields)
    fields.point("row_zero", zero_point.values)
    if problem.row_scale is not None:
        fields.point("row_scale", problem.row_scale)
    fields.set(row_zero_step=steps.get("row_zero", 0), row_scale_step=steps.get("row_scale", 0))
    fields.set(needs_column_sums=not zero_point.low == zero_point.high == -a_shift)
    fields.batch(path.axes)
    return fields


class Product:
    """A product that is planned, with nothing compiled until `call`."""

    def __init__(
        self,
        isa: Isa,
        problem: Problem,
        operands: Operands,
        terms: WeightTerms,
        path: Walk | None = None,
        team: threads.Team | None = None,
    ) -> None:
        self._isa, self._problem, self._operands, self._terms, self._team = isa, problem, operands, terms, team
        self._path = path = path or walk_product(problem, operands, terms)
        k, n = problem.sizes.k, problem.sizes.n
        quantizes_a = operands.a.dtype.kind == "f"
        self.shape = ProductShape(path.matrices, path.m, k, n, operands.b is not None, is_wide(problem), quantizes_a)
        b = operands.b
        self._transposed = b is not None and b.strides[-2] == 1 and (b.column_stride != 1 or n == 1)
        contiguous = b is not None and (self._transposed or b.column_stride == 1)
        self.streams_b = contiguous and suits_streaming(isa, self.shape, self._transposed)
        if self.streams_b:
            self.schedule = plan_stream(isa, self.shape, threads.available(team))
        else:
            self.schedule = plan_product(isa, self.shape, threads.available(team), host.l2_bytes())

    @property
    def vector_bytes(self) -> int:
        """The memory of the call's own copies of the zero points, the bias and the stage's vectors."""
        problem = self._problem
        bias = problem.weights.bias and problem.weights.bias.values
        checked = problem.a_zero_point.values, problem.weights.zero_point.values, problem.row_scale, bias
        padded = self._terms.fields.nbytes + Epilogue(problem.output).fields.nbytes
        return padded + sum(values.nbytes for values in checked if values is not None)

    def _reads_a_in_place(self, fields: Fields) -> bool:
        isa, shape, values = self._isa, self.shape, fields.values
        needs_staging = self.streams_b or isa.row_group > 1 or values["a_flip"] or values["needs_row_sums"]
        if needs_staging or values["a_depth_stride"] != 1:
            return False
        if isa.arranges_a:
            return shape.k % isa.vector_bytes == 0
        # Rows a multiple of 1 KiB apart share cache sets, which costs more than a copy if many panels read them.
        clashes = values["a_row_stride"] % 1024 == 0 and shape.m > 1
        few_panels = shape.n <= _MOST_PANELS_FOR_CLASHING_ROWS * isa.tile_columns
        return shape.k % isa.depth_step == 0 and (few_panels or not clashes)

    def call(
        self,
        out: Layout,
        inputs: Sequence[Layout],
        epilogue: Epilogue,
        packed: PackedWeights | None = None,
        reader: Fields | None = None,
    ) -> Call:
        """The call for arrays laid out as `out` and `inputs`. `reader` replaces the plain reading of A's rows."""
        isa, problem, (a, b, result) = self._isa, self._problem, self._operands
        fields = term_fields(problem, self._path, self._terms, epilogue, flip_shift(problem.a_dtype, isa.a_is_unsigned))
        packing = jit.load(packers, isa)
        fields.set(copy=packing["copy"], a_depth_stride=a.column_stride, out_column_stride=result.column_stride)
        if reader:
            fields.include(reader)
        elif self.shape.quantizes_a:
            fields.set(read_rows=jit.load(float_reader, isa, a.dtype.itemsize)["read_rows"])
            fields.set(row_zero_step=4, row_scale_step=4)
        else:
            fields.set(read_rows=packing["read_rows"], a_in_place=self._reads_a_in_place(fields))
        if packed:
            fields.include(packed.fields)
        elif b:
            fields.set(pack_b=packing["pack_b"], strip_stride=isa.strip_bytes(slice_depth(self.shape.k)))
            fields.set(b_depth_stride=b.strides[-2], b_column_stride=b.column_stride)
        if self.shape.wide or self.streams_b:
            fields.set(finish=jit.load(finishers, isa, epilogue.kind, RawSums(64))["finish"], row_totals_step=8)
        else:
            fields.set(panel=jit.load(panels, isa, epilogue.kind)["panel"])
            if isa.sums_in_vectors and self.shape.n % isa.tile_columns and self.shape.m >= _LEAST_ROWS_TO_FUSE:
                fields.set(narrow_tiles=jit.load(narrow_tiles, isa, epilogue.kind)["narrow_tiles"])
        if self.streams_b:
            task = jit.load(stream_driver, isa, self._transposed, bool(fields.values["b_flip"]))["task"]
        else:
            fields.set(tile=jit.load(tiles, isa)["tile"])
            task = jit.load(wide_driver if self.shape.wide else narrow_driver, isa)["task"]
        message = problem.output._overflow_message if problem.may_overflow else None
        return make_call(task, self.schedule, fields, out, inputs, overflow_message=message, team=self._team)
