"""What a legal product is, on any device: shapes, dtypes, zero points, and how large its sums can get."""

from __future__ import annotations

import math
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np

from lowp._spec.checks import (
    CODES,
    EIGHT_BIT,
    INT16,
    INT32,
    INT48,
    INT64,
    Integers,
    as_array,
    as_dtype,
    check_dtype,
    check_integer,
    check_integers,
    check_scales,
    either,
    limits,
)
from lowp._spec.stages import STAGES, Dequantize, Stage

MAX_DEPTH = 2**31 - 1
_FREE_ZERO_POINTS = (-128, 0, 128)  # each needs no correction with some signedness
_LEAST_BIAS_BITS = 24


@dataclass(frozen=True)
class Spec:
    """Stands for a C-ordered array of this shape and dtype, so that `explain` needs no data."""

    shape: tuple[int, ...]
    dtype: Any

    def __post_init__(self) -> None:
        sizes = self.shape if np.iterable(self.shape) else [self.shape]
        object.__setattr__(self, "shape", tuple(check_integer("shape", size, (0, INT64[1])) for size in sizes))
        object.__setattr__(self, "dtype", as_dtype("dtype", self.dtype, CODES))


class Sizes(NamedTuple):
    """`batch` products of an (m, k) matrix by a (k, n) one."""

    batch: tuple[int, ...]
    m: int
    k: int
    n: int
    shape: tuple[int, ...]  # of the result, which has no axis for a 1-D operand's m or n

    @property
    def rows(self) -> int:
        return math.prod(self.batch) * self.m


class Weights(NamedTuple):
    """All that comes with the right operand, checked once for any number of products."""

    shape: tuple[int, ...]
    dtype: np.dtype
    zero_point: Integers  # 0-D, or (..., 1, N)
    bias: Integers | None  # (N,)

    def widened(self) -> Weights:
        bias = self.bias and _to_powers_of_two(self.bias, _LEAST_BIAS_BITS)
        return self._replace(zero_point=_widened_zero_point(self.zero_point, self.dtype), bias=bias)


class Problem(NamedTuple):
    """A checked integer product."""

    sizes: Sizes
    a_dtype: np.dtype
    a_zero_point: Integers  # 0-D, or (..., M, 1)
    weights: Weights
    output: Stage
    row_scale: np.ndarray | None  # float32: 0-D, or (..., M, 1)
    is_padded: bool = False  # so that some values of A are its zero point

    @property
    def sum_range(self) -> tuple[int, int]:
        """Bounds on every sum, whatever the operands hold."""
        a_range = _centred_range(self.a_dtype, self.a_zero_point) + (0,) * self.is_padded
        b_range = _centred_range(self.weights.dtype, self.weights.zero_point)
        products = [self.sizes.k * a * b for a in a_range for b in b_range]
        bias = self.weights.bias
        return min(products) + (bias.low if bias else 0), max(products) + (bias.high if bias else 0)

    def sums_fit(self, bounds: tuple[int, int]) -> bool:
        low, high = self.sum_range
        return bounds[0] <= low and high <= bounds[1]

    def widened(self) -> Problem:
        """The same with looser bounds on its zero points and bias, so that one plan serves many of their values."""
        return self._replace(
            a_zero_point=_widened_zero_point(self.a_zero_point, self.a_dtype), weights=self.weights.widened()
        )

    @property
    def may_overflow(self) -> bool:
        """Whether some operands would give a sum that the output stage refuses."""
        return not self.sums_fit(self.output._sum_limits)


def _to_powers_of_two(integers: Integers, least_bits: int) -> Integers:
    bound = 1 << max(max(integers.high, 0).bit_length(), max(~integers.low, 0).bit_length(), least_bits)
    return integers._replace(low=-bound, high=bound - 1)


def _widened_zero_point(zero_point: Integers, dtype: np.dtype) -> Integers:
    if zero_point.low == zero_point.high and zero_point.low in _FREE_ZERO_POINTS:
        return zero_point
    low, high = limits(dtype)
    return zero_point._replace(low=low, high=high) if zero_point.fits((low, high)) else _to_powers_of_two(zero_point, 8)


def _centred_range(dtype: np.dtype, zero_point: Integers) -> tuple[int, int]:
    low, high = limits(dtype)
    return low - zero_point.high, high - zero_point.low


def as_operand(name: str, value: Any) -> np.ndarray | Spec:
    return value if isinstance(value, Spec) else as_array(name, value)


def check_codes(name: str, dtype: np.dtype, allowed: tuple[np.dtype, ...] = CODES) -> np.dtype:
    cast = f"; if its values fit, pass np.asarray({name}, np.int8) or np.uint8"
    hint = "; lowp.quantize converts floats" if dtype.kind == "f" else cast
    return check_dtype(name, dtype, allowed, hint)


def check_eight_bit(name: str, dtype: np.dtype) -> np.dtype:
    return check_codes(name, dtype, EIGHT_BIT)


def check_depth(name: str, depth: int) -> None:
    if depth > MAX_DEPTH:
        raise ValueError(f"{name} has a depth K of {depth}, past the limit of {MAX_DEPTH}; split it and add the parts")


def check_has_axes(name: str, shape: tuple[int, ...]) -> None:
    if not shape:
        raise ValueError(f"{name} must have at least one dimension, but is a scalar; reshape it to (1,) or (1, 1)")


def product_sizes(a_shape: tuple[int, ...], b_shape: tuple[int, ...]) -> Sizes:
    """The sizes of `a @ b`, by the rules of np.matmul."""
    check_has_axes("a", a_shape)
    check_has_axes("b", b_shape)
    rows, k = a_shape[-2:-1], a_shape[-1]
    depth, *columns = b_shape[-2:]
    if k != depth:
        raise ValueError(
            f"a of shape {a_shape} has {k} columns, but b of shape {b_shape} has {depth} rows; they must be equal"
        )
    check_depth("a", k)
    batch = a_shape[:-2]
    if len(b_shape) > 2:
        pairs = zip_longest(reversed(batch), reversed(b_shape[:-2]), fillvalue=1)
        batch = tuple(right if left == 1 else left for left, right in pairs)[::-1]
        if not broadcasts_to(b_shape[:-2], batch):
            raise ValueError(
                f"the batch dimensions of a {a_shape} and b {b_shape} do not broadcast; each pair must be equal or 1"
            )
    return Sizes(batch, math.prod(rows), k, math.prod(columns), (*batch, *rows, *columns))


def broadcasts_to(shape: tuple[int, ...], target: tuple[int, ...]) -> bool:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(size in (1, wanted) for size, wanted in pairs)


def along_rows(name: str, values: np.ndarray, sizes: Sizes) -> np.ndarray:
    """`values` as 0-D, or shaped (..., M, 1)."""
    if values.size == 1:
        return values.reshape(())
    shaped = values[:, None] if values.ndim == 1 else values
    full = (*sizes.batch, sizes.m, 1)
    if not broadcasts_to(shaped.shape, full):
        raise ValueError(f"{name} must be a scalar or one per row, shape ({sizes.m},) or {full}, not {values.shape}")
    return shaped


def along_columns(name: str, values: np.ndarray, batch: tuple[int, ...], n: int) -> np.ndarray:
    """`values` as 0-D, or shaped (..., 1, N)."""
    if values.size == 1:
        return values.reshape(())
    shaped = values[None] if values.ndim == 1 else values
    full = (*batch, 1, n)
    if not broadcasts_to(shaped.shape, full):
        raise ValueError(f"{name} must be a scalar or one per column, shape ({n},) or {full}, not {values.shape}")
    return shaped


def check_bias(bias: Any, n: int) -> Integers | None:
    if bias is None:
        return None
    checked = check_integers("bias", bias, INT48, np.int64)
    if checked.fits(INT32):
        checked = checked._replace(values=checked.values.astype(np.int32))
    if checked.values.shape != (n,):
        raise ValueError(f"bias must have one value per column, shape ({n},), not {checked.values.shape}")
    return checked


def check_bias_suits(bias: Integers | None, has_48_bits: bool) -> None:
    if bias and not has_48_bits and not bias.fits(INT32):
        found = bias.low if bias.low < INT32[0] else bias.high
        raise ValueError(f"bias must be from {INT32[0]} to {INT32[1]}, but has {found}; only int16 inputs take more")


def check_output(output: Any, n: int) -> Stage:
    if not isinstance(output, STAGES):
        names = either([stage.__name__ for stage in STAGES])
        raise TypeError(f"output must be an instance of lowp.{names}, not {output!r}")
    for name in output._per_column:
        values = getattr(output, name)
        if isinstance(values, np.ndarray) and len(values) != n:
            raise ValueError(f"output's {name} must be a scalar or one per column, shape ({n},), not {values.shape}")
    return output


def check_row_scale(row_scale: Any, output: Stage, sizes: Sizes) -> np.ndarray | None:
    """The row scale in force: `row_scale` if given, else the stage's own."""
    if not isinstance(output, Dequantize):
        if row_scale is not None:
            raise ValueError(f"row_scale needs output=Dequantize(...), but the output is {type(output).__name__}")
        return None
    if row_scale is not None:
        return along_rows("row_scale", check_scales("row_scale", row_scale), sizes)
    if output.row_scale is not None:
        return along_rows("row_scale", check_scales("row_scale", output.row_scale), sizes)
    return None


def check_weights(b: np.ndarray | Spec, b_zero_point: Any, bias: Any, batch: tuple[int, ...] = ()) -> Weights:
    dtype = check_eight_bit("b", b.dtype)
    check_has_axes("b", b.shape)
    depth, *columns = b.shape[-2:]
    check_depth("b", depth)
    n = math.prod(columns)
    values, low, high = check_integers("b_zero_point", b_zero_point, INT16)
    zero_point = Integers(along_columns("b_zero_point", values, batch, n), low, high)
    return Weights(b.shape, dtype, zero_point, check_bias(bias, n))


def check_product(
    a: np.ndarray | Spec, weights: Weights, a_zero_point: Any, output: Any, row_scale: Any = None
) -> Problem:
    """The product of `a` and weights that are already checked."""
    dtype = check_codes("a", a.dtype)
    check_bias_suits(weights.bias, dtype.itemsize > 1)
    sizes = product_sizes(a.shape, weights.shape)
    values, low, high = check_integers("a_zero_point", a_zero_point, INT16)
    zero_point = Integers(along_rows("a_zero_point", values, sizes), low, high)
    stage = check_output(output, sizes.n)
    return Problem(sizes, dtype, zero_point, weights, stage, check_row_scale(row_scale, stage, sizes))


def check_matmul(
    a: np.ndarray | Spec, b: np.ndarray | Spec, a_zero_point: Any, b_zero_point: Any, bias: Any, output: Any
) -> Problem:
    check_codes("a", a.dtype)
    check_eight_bit("b", b.dtype)
    weights = check_weights(b, b_zero_point, bias, product_sizes(a.shape, b.shape).batch)
    return check_product(a, weights, a_zero_point, output)
