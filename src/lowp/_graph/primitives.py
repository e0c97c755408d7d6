"""The elementwise primitives, each defined in NumPy for every value of its operands.

Floats are IEEE float32, rounded to nearest even, with subnormals. All NaNs count as one value: CPUs differ in which
they make, so no result may depend on the bits of a NaN. Integers wrap.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from lowp._spec.checks import limits

BOOL = np.dtype(bool)
INT8 = np.dtype(np.int8)
UINT8 = np.dtype(np.uint8)
INT16 = np.dtype(np.int16)
INT32 = np.dtype(np.int32)
INT64 = np.dtype(np.int64)
FLOAT32 = np.dtype(np.float32)
NARROW = (INT8, UINT8, INT16)
INTEGERS = (*NARROW, INT32, INT64)
NUMBERS = (*INTEGERS, FLOAT32)
DTYPES = (BOOL, *NUMBERS)
FLOAT16 = np.dtype(np.float16)
STORED = (*DTYPES, FLOAT16)  # float16 is only moved, and cast to and from float32


class Primitive(NamedTuple):
    define: Callable[..., np.ndarray]
    dtypes: tuple[np.dtype, ...]  # the operands share one of these; `select` has a bool before them
    compares: bool = False  # the result is bool, and not of the operands' dtype


def fma(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
    """`a * b + c`, rounded once."""
    product = np.multiply(a, b, dtype=np.float64)  # exact
    total = np.asarray(product + c)
    # Rounding twice goes wrong only from a tie, whose low bits are 0.
    if not (total.view(np.int64) & (2**28 - 1) == 0).any():
        return total.astype(np.float32)
    part = total - product
    error = (product - (total - part)) + (c - part)
    # Rounding to odd keeps the fact that the sum was inexact.
    moves = (np.abs(error) > 0) & (total.view(np.int64) & 1 == 0)
    return np.where(moves, np.nextafter(total, np.copysign(np.inf, error)), total).astype(np.float32)


def _divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Integers round toward zero, and give 0 when divided by 0."""
    return a / b if a.dtype == FLOAT32 else (a - np.fmod(a, b)) // b


def minimum(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """`b` if they are equal or either is NaN."""
    return np.where(a < b, a, b)


def maximum(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """`b` if they are equal or either is NaN."""
    return np.where(a > b, a, b)


def _cast(x: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Integers wrap. A float becomes an integer toward zero and saturates, with NaN as 0. A bool is `x != 0`."""
    if x.dtype != FLOAT32 or dtype not in INTEGERS:
        return x.astype(dtype)
    low, high = limits(dtype)
    too_high = x >= np.float32(high + 1)
    in_range = np.where(too_high | np.isnan(x), 0, np.maximum(x, np.float32(low)))
    return np.where(too_high, dtype.type(high), in_range.astype(dtype))


def _amount(shift: np.ndarray) -> np.ndarray:
    """Shifts count modulo the dtype's bits."""
    return shift & shift.dtype.type(8 * shift.itemsize - 1)


def _leading_zeros(x: np.ndarray) -> np.ndarray:
    return 32 - np.frexp(x.view(np.uint32).astype(np.float64))[1]


def _high_multiply(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """`a * b / 2**31` to nearest, ties up, saturated: gemmlowp's rounding doubling high multiply."""
    return np.minimum((np.multiply(a, b, dtype=np.int64) + 2**30) >> 31, 2**31 - 1)


def _rounding_shift(x: np.ndarray, shift: np.ndarray) -> np.ndarray:
    """`x / 2**shift` to nearest, ties away from zero."""
    amount = _amount(shift).astype(np.int64)
    return np.sign(x) * ((np.abs(x.astype(np.int64)) + (1 << amount >> 1)) >> amount)


PRIMITIVES = {
    "add": Primitive(np.add, NUMBERS),
    "subtract": Primitive(np.subtract, NUMBERS),
    "multiply": Primitive(np.multiply, NUMBERS),
    "divide": Primitive(_divide, NUMBERS),
    "negative": Primitive(np.negative, NUMBERS),
    "absolute": Primitive(np.abs, NUMBERS),
    "minimum": Primitive(minimum, NUMBERS),
    "maximum": Primitive(maximum, NUMBERS),
    "fma": Primitive(fma, (FLOAT32,)),
    "sqrt": Primitive(np.sqrt, (FLOAT32,)),
    "round": Primitive(np.rint, (FLOAT32,)),
    "floor": Primitive(np.floor, (FLOAT32,)),
    "equal": Primitive(np.equal, DTYPES, compares=True),
    "not_equal": Primitive(np.not_equal, DTYPES, compares=True),
    "less": Primitive(np.less, NUMBERS, compares=True),
    "less_equal": Primitive(np.less_equal, NUMBERS, compares=True),
    "select": Primitive(np.where, DTYPES),
    "and": Primitive(np.bitwise_and, (BOOL, *INTEGERS)),
    "or": Primitive(np.bitwise_or, (BOOL, *INTEGERS)),
    "xor": Primitive(np.bitwise_xor, (BOOL, *INTEGERS)),
    "shift_left": Primitive(lambda x, shift: x << _amount(shift), INTEGERS),
    "shift_right": Primitive(lambda x, shift: x >> _amount(shift), INTEGERS),  # keeps the sign
    "leading_zeros": Primitive(_leading_zeros, (INT32,)),
    "high_multiply": Primitive(_high_multiply, (INT32,)),
    "rounding_shift": Primitive(_rounding_shift, (INT32,)),
    # These three also take the result's dtype.
    "cast": Primitive(_cast, DTYPES),
    "bit_cast": Primitive(np.ndarray.view, (INT32, FLOAT32)),
    "saturate": Primitive(lambda x, dtype: np.clip(x, *limits(dtype)).astype(dtype), (INT32,)),
}
CASTS = ("cast", "bit_cast", "saturate")
