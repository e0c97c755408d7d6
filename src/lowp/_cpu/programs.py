"""From checked problems to programs, and the packing that comes before them."""

from __future__ import annotations

import numpy as np

from lowp._cpu import memory
from lowp._cpu.kernels import Kernel
from lowp._cpu.kernels.base import Microkernel
from lowp._cpu.layout import Layout, walk
from lowp._cpu.ops.epilogue import Epilogue, WeightTerms, packed_stage
from lowp._cpu.ops.product import arrays
from lowp._cpu.ops.product.lower import PlannedProduct
from lowp._cpu.ops.product.weights import PackedShape, PackedWeights, lower_packing, pack_in_numpy
from lowp._cpu.program import Argument, Array, Constant, Late, Machine, Number, Program
from lowp._cpu.python.calls import CallsByTag
from lowp._cpu.runtime.threads import this_machine
from lowp._cpu.sizes import round_up
from lowp._spec.checks import INT32
from lowp._spec.problem import Problem, Spec

_ROW_COUNT_BITS = 3  # counts that agree in this many leading bits share a plan, made for up to a quarter more
_PACKINGS = CallsByTag()


def pack(micro: Microkernel, matrices: np.ndarray) -> PackedWeights:
    """Packs matrices of shape (groups, K, N) for this microkernel."""
    shape = PackedShape(micro, *matrices.shape)
    if micro.is_exported:
        return PackedWeights(shape, pack_in_numpy(shape, matrices), matrices.dtype)
    layout, source = Layout.of_result((shape.nbytes,), np.dtype(np.int8)), Array.argument(Layout.of(matrices))
    data, result = memory.empty(shape.nbytes), Argument(layout)
    _PACKINGS[micro].run(
        lambda _: Program(result, [source.start], [lower_packing(shape, this_machine(), source, result)]),
        data,
        matrices,
    )
    return PackedWeights(shape, data, matrices.dtype)


def is_wide(problem: Problem) -> bool:
    return not problem.sums_fit(INT32) or problem.may_overflow


def products_fit(problem: Problem) -> bool:
    return problem._replace(weights=problem.weights._replace(bias=None)).sums_fit(INT32)


def overflow_message(problem: Problem) -> str | None:
    return problem.output._overflow_message if problem.may_overflow else None


def constant_epilogue(problem: Problem, terms: WeightTerms) -> Epilogue:
    """The epilogue whose values are all kept by its program."""
    stage = packed_stage(problem.output)
    zero_point, low, high = problem.a_zero_point
    row_scale = problem.row_scale
    return Epilogue(
        kind=stage.kind,
        stage=Constant(stage.parcel),
        weights=Constant(terms.parcel),
        weight_terms=terms,
        a_zero=low if low == high else 0,
        wide=is_wide(problem),
        products_fit=products_fit(problem),
        row_zero=None if low == high else Array.constant(zero_point),
        row_scale=Array.constant(row_scale) if row_scale is not None and row_scale.ndim else None,
    )


def as_rows(a: Layout, out: Layout) -> tuple[Number, Layout, Layout] | None:
    """A range of row counts, and the two arrays as matrices of the most, if their rows are evenly spaced."""
    path = walk(a.shape[:-1], {"a": a.row_strides, "out": out.row_strides})
    if path.axes or not path.m:
        return None
    unit = 1 << max((path.m - 1).bit_length() - _ROW_COUNT_BITS, 0)
    most = round_up(path.m, unit)

    def as_matrix(layout: Layout, name: str) -> Layout:
        row_stride = path.row_strides[name] if most > 1 else layout.shape[-1] * layout.dtype.itemsize
        return Layout((most, layout.shape[-1]), (row_stride, layout.column_stride), layout.dtype)

    return Number(most - unit + 1, most), as_matrix(a, "a"), as_matrix(out, "out")


def lower_product(
    kernel: Kernel,
    machine: Machine,
    problem: Problem,
    a: np.ndarray | Spec,
    b: np.ndarray | Spec | PackedWeights,
    out: np.ndarray | None,
    epilogue: Epilogue,
    late: tuple[Late, ...] = (),
) -> tuple[Program, PlannedProduct | None]:
    """The program's inputs are `a`, `b` unless it is packed, and then `late`."""
    left, result = Layout.of(a), Layout.of_result(problem.sizes.shape, problem.output.dtype, out)
    rows = None
    if arrays.rows_may_be_late(problem.weights.shape, isinstance(b, PackedWeights), epilogue):
        rows, left, result = as_rows(left, result) or (None, left, result)
    x, y = Array.argument(left), Array.argument(result)
    w = b if isinstance(b, PackedWeights) else Array.argument(Layout.of(b))
    inputs = x.start, *([w.start] if isinstance(w, Array) else []), *late

    # 1-D operands get the axes that np.matmul imagines for them.
    if isinstance(w, Array) and len(w.layout.shape) == 1:
        w, y = w.viewed(w.layout.with_axis(0)), y.viewed(y.layout.with_axis(0))
    if len(left.shape) == 1:
        x, y = x.viewed(left.with_axis(1)), y.viewed(y.layout.with_axis(1))
    dispatch, product = arrays.lower(kernel, machine, x, w, epilogue, y, rows)
    return Program(y.start, inputs, [dispatch], rows, overflow_message(problem)), product


def native(a: np.ndarray) -> np.ndarray:
    return a if a.dtype.isnative else a.astype(a.dtype.newbyteorder("="))
