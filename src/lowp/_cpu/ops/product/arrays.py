"""Which way to multiply batches of matrices, as np.matmul broadcasts them."""

from __future__ import annotations

from typing import NamedTuple

from lowp._cpu.kernels import Kernel
from lowp._cpu.layout import Layout, Walk, walk
from lowp._cpu.ops.epilogue import Epilogue
from lowp._cpu.ops.product import small
from lowp._cpu.ops.product.lower import PlannedProduct
from lowp._cpu.ops.product.weights import PackedWeights
from lowp._cpu.program import Array, Dispatch, Machine, Number
from lowp._spec.symbols import is_one

_LEAST_ROWS_TO_TRANSPOSE = 16  # a guess


class Lowered(NamedTuple):
    dispatch: Dispatch
    product: PlannedProduct | None  # None for small products


def rows_may_be_late(b_shape: tuple[int, ...], is_packed: bool, epilogue: Epilogue) -> bool:
    """Whether one plan can serve several counts of rows, with each call giving its own."""
    all_rows_alike = not epilogue.row_strides and not any(epilogue.weight_terms.zero_strides)
    return len(b_shape) == 2 and (is_packed or b_shape[1] > 1) and all_rows_alike


def lower(
    kernel: Kernel,
    machine: Machine,
    a: Array,
    b: Array | PackedWeights,
    epilogue: Epilogue,
    out: Array,
    late_rows: Number | None = None,
) -> Lowered:
    strides = {"a": a.layout.row_strides, "out": out.layout.row_strides, **epilogue.row_strides}
    if isinstance(b, Array) and len(out.layout.shape) > 2:
        strides |= {"b": [*b.layout.row_strides[:-1], 0], "b_zero": epilogue.weight_terms.zero_strides}
    path = walk(out.layout.shape[:-1], strides)
    if isinstance(b, Array):
        k, n = b.layout.shape[-2:]
        if small.suits(path, a, k, n, epilogue):
            return Lowered(small.lower(kernel.isa, machine, path, a, b, epilogue, out), None)
        if is_one(n) and not epilogue.weight_terms.zero_column_stride:
            path, a, b, epilogue, out = _with_more_columns(path, a, b, epilogue, out)
    product = PlannedProduct(kernel.for_bytes, machine, path, a, b, epilogue, out)
    return Lowered(product.dispatch(late_rows), product)


def _with_more_columns(
    path: Walk, a: Array, b: Array, epilogue: Epilogue, out: Array
) -> tuple[Walk, Array, Array, Epilogue, Array]:
    """Restates a product by a vector as one with many columns, if it can, since one column fills just one lane.

    A batch of vectors that share A becomes one matrix. Otherwise A and B change places, and the product is transposed.
    """
    k, depth_stride = b.layout.shape[-2], b.layout.strides[-2]

    def with_columns(array: Array, count: int, stride: int, rows: int = 1, row_stride: int = 0) -> Array:
        return array.viewed(Layout((rows, count), (row_stride, stride), array.layout.dtype))

    if path.axes and not any(path.axes[0].get(name) for name in ("a", *epilogue.row_strides)):
        shared, *others = path.axes  # a batch of vectors is a matrix
        vectors = with_columns(b, shared["length"], shared["b"], k, depth_stride)
        return path._replace(axes=others), a, vectors, epilogue, with_columns(out, shared["length"], shared["out"])
    if path.m < _LEAST_ROWS_TO_TRANSPOSE or epilogue.row_strides or a.layout.dtype.itemsize > 1:
        return path, a, b, epilogue, out
    axes = [{**axis, "a": axis.get("b", 0), "b": axis["a"]} for axis in path.axes]
    return (
        Walk(1, {"a": 0, "out": 0}, axes),
        with_columns(b, k, depth_stride),
        with_columns(a, path.m, path.row_strides["a"], k, a.layout.column_stride),
        epilogue.transposed(a.layout.dtype, b.layout.dtype),
        with_columns(out, path.m, path.row_strides["out"]),
    )
