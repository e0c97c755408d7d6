"""A quantized product's sums and epilogue on their own, for raw products that come from other hardware."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from lowp import _cpu
from lowp._spec import overflow
from lowp._spec.checks import INT16, Integers, as_array, check_dtype, check_integer, check_integers, check_out
from lowp._spec.problem import (
    MAX_DEPTH,
    Problem,
    Sizes,
    Spec,
    along_rows,
    broadcasts_to,
    check_bias_suits,
    check_codes,
    check_depth,
    check_eight_bit,
    check_has_axes,
    check_output,
    check_row_scale,
    check_weights,
)
from lowp._spec.stages import SUM_DTYPES, Stage

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, DTypeLike

_SUM_LIMITS = {
    "row_sums": (INT16[0] * MAX_DEPTH, INT16[1] * MAX_DEPTH),
    "column_sums": (-128 * MAX_DEPTH, 255 * MAX_DEPTH),
}


def _sum_last_axis(name: str, values: np.ndarray, dtype: DTypeLike) -> np.ndarray:
    (check_codes if name == "a" else check_eight_bit)(name, values.dtype)
    check_has_axes(name, values.shape)
    check_depth(name, values.shape[-1])
    checked = check_dtype("dtype", dtype, SUM_DTYPES)
    try:
        return _cpu.last_axis_sums(values, checked)
    except OverflowError:
        raise overflow.in_sums(_cpu.last_axis_sums(values, np.dtype(np.int64)), checked) from None


def row_sums(a: ArrayLike, *, dtype: DTypeLike = np.int32) -> np.ndarray:
    """The exact sum of each row of `a`, shaped (..., M). OverflowError if one does not fit `dtype`."""
    return _sum_last_axis("a", as_array("a", a), dtype)


def column_sums(b: ArrayLike, *, dtype: DTypeLike = np.int32) -> np.ndarray:
    """The exact sum of each column of an 8-bit `b`, shaped (..., N). OverflowError if one does not fit `dtype`."""
    values = as_array("b", b)
    return _sum_last_axis("b", values.swapaxes(-1, -2) if values.ndim > 1 else values, dtype)


def _check_sums(name: str, sums: Any) -> np.ndarray | None:
    return None if sums is None else check_integers(name, sums, _SUM_LIMITS[name], np.int64).values


def _as_matrices(shape: tuple[int, ...], rows: np.ndarray | None, columns: np.ndarray | None) -> tuple[Any, ...]:
    """The index that restores the axes which a 1-D `a` or `b` left out of a product, as the sums' shapes show."""
    if not shape:
        return None, None
    row_shape, column_shape = (None if sums is None else sums.shape for sums in (rows, columns))
    if column_shape == () or (column_shape is None and row_shape == shape):
        return ..., None
    if len(shape) == 1 or row_shape == () or (row_shape is None and column_shape == shape):
        return ..., None, slice(None)
    return (...,)


def _fit_sums(name: str, sums: np.ndarray | None, full: tuple[int, ...], needed_for: str | None) -> np.ndarray | None:
    """`sums`, of shape `full` or shared by its batch, if the other operand's zero point needs them."""
    if sums is None:
        if needed_for:
            raise ValueError(f"{name} is required, since {needed_for} is not 0; lowp.{name} computes it")
        return None
    shaped = np.atleast_1d(sums)
    if not broadcasts_to(shaped.shape, full) or shaped.shape[-1] != full[-1]:
        raise ValueError(f"{name} must have shape {full}, or leave out leading axes, not {sums.shape}")
    return shaped if needed_for else None


def requantize(
    acc: ArrayLike,
    output: Stage,
    *,
    bias: ArrayLike | None = None,
    a_zero_point: ArrayLike = 0,
    b_zero_point: ArrayLike = 0,
    row_sums: ArrayLike | None = None,
    column_sums: ArrayLike | None = None,
    depth: int | None = None,
    out: np.ndarray | None = None,
) -> np.ndarray:
    """What `matmul` would give, from the raw product `acc = a @ b`.

    `column_sums` is needed if `a_zero_point` is not 0, `row_sums` if `b_zero_point` is not, and `depth` if both.
    """
    given = as_array("acc", acc)
    dtype = check_dtype("acc", given.dtype, SUM_DTYPES)
    rows, columns = _check_sums("row_sums", row_sums), _check_sums("column_sums", column_sums)
    index = _as_matrices(given.shape, rows, columns)
    raw = given[index]
    *batch, m, n = raw.shape
    k = 0 if depth is None else check_integer("depth", depth, (0, MAX_DEPTH))
    sizes = Sizes(tuple(batch), m, k, n, raw.shape)

    weights = check_weights(Spec((k, n), np.int8), b_zero_point, bias, sizes.batch)
    check_bias_suits(weights.bias, dtype == np.int64)
    values, low, high = check_integers("a_zero_point", a_zero_point, INT16)
    a_zero = Integers(along_rows("a_zero_point", values, sizes), low, high)
    rows = _fit_sums("row_sums", rows, (*batch, m), None if weights.zero_point.is_zero else "b_zero_point")
    columns = _fit_sums("column_sums", columns, (*batch, n), None if a_zero.is_zero else "a_zero_point")
    if depth is None and rows is not None and columns is not None:
        raise ValueError("depth is required, since neither zero point is 0; pass K, the length of a's rows")
    stage = check_output(output, n)
    problem = Problem(sizes, dtype, a_zero, weights, stage, check_row_scale(None, stage, sizes))
    if out is not None:
        check_out(out, given.shape, stage.dtype)

    by_row, by_column = None if rows is None else rows[..., None], None if columns is None else columns[..., None, :]
    try:
        result = _cpu.requantize(problem, None if out is None else out[index], raw, by_row, by_column)
    except OverflowError:
        raise overflow.in_requantize(problem, raw, by_row, by_column, given.shape) from None
    return result.reshape(given.shape) if out is None else out
