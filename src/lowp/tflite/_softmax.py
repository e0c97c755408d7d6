"""SOFTMAX and LOG_SOFTMAX in integers, over the last axis."""

from __future__ import annotations

from functools import cache

import numpy as np

from lowp._graph import build
from lowp._graph.primitives import INT8, INT16, INT32, UINT8
from lowp._graph.tensor import Coding, Tensor, apply, clip, constant, maximum, minimum, select
from lowp._spec.checks import limits
from lowp.tflite._fixed_point import (
    Multiplier,
    exp_of_negative,
    log_of_sum,
    reciprocal,
    rescale,
    shift_far_right,
    shift_right,
    times,
)
from lowp.tflite._node import CODES, TfliteNode, Translator, scale_of
from lowp.tflite._tables import interpolate, knots

_EXP_STEP = 10 / 65535  # the 16-bit table of exp spans -10 to 0
_UNDER_EVERY_CODE = -17 << 26  # a logarithm, in Q5


def _softmax(node: TfliteNode) -> Tensor:
    x = node.input(0, CODES)
    beta = node.options("SoftmaxOptions").Beta()
    if not 0 < beta < np.inf:
        raise ValueError(f"its beta must be above 0, not {beta}")
    if node.dtype not in (x.dtype, INT16):
        raise ValueError(f"its output must be {x.dtype} or int16, not {node.dtype}")
    step, largest = scale_of(x) * beta, build.reduce("max", x, [-1])
    if x.dtype == INT16:
        return _of_sixteen_bits(x.cast(INT32) - largest.cast(INT32), step)
    return _of_eight_bits((largest - x).cast(UINT8), step, node.dtype)


def _exponents(step: float) -> tuple[Tensor, Tensor]:
    """`-gap * step` in Q5 for each gap, and whether it is sure to fit."""
    multiplier = Multiplier.of(min(step * 2**26, 2**31 - 1))
    gaps = constant(np.arange(256), INT32)
    return rescale(-gaps, multiplier), gaps <= (31 << 26) >> max(multiplier.exponent, 0)


def _exp_table(step: float) -> Tensor:
    """`exp(-gap * step)` in Q0 for each gap."""
    exponents, fits = _exponents(step)
    return select(fits, exp_of_negative(exponents), 0)


def _log_softmax(node: TfliteNode) -> Tensor:
    x = node.input(0, (INT8, UINT8))
    low, high = limits(x.dtype)
    if node.coding != Coding(1 / 16, high):
        raise ValueError(f"its output must have the scale 1/16 and the zero point {high}, not {node.coding[:2]}")
    gaps = (build.reduce("max", x, [-1]) - x).cast(UINT8)
    total = build.reduce("sum", build.gather(shift_right(_exp_table(scale_of(x)), 12), gaps), [-1])  # in Q12
    exponents, fits = _exponents(scale_of(x))
    bounded = select(fits, maximum(exponents, _UNDER_EVERY_CODE), _UNDER_EVERY_CODE)
    return maximum(shift_right(build.gather(bounded, gaps) - log_of_sum(total), 22) + high, low).cast(x.dtype)


def _of_eight_bits(gaps: Tensor, step: float, dtype: np.dtype) -> Tensor:
    weights = build.gather(_exp_table(step), gaps)
    total = build.reduce("sum", shift_right(weights, 12), [-1])  # in Q12
    inverse, halvings = reciprocal(total)
    shares = shift_far_right(times(weights, inverse), halvings + (12 - 8 * dtype.itemsize))
    low, high = limits(dtype)
    return minimum(shares + low, high).cast(dtype)


@cache
def _sixteen_bit_tables() -> tuple[np.ndarray, np.ndarray]:
    """exp(x) from -10 to 0, and 1 / (1 + x) from 0 to 1."""
    target = Coding(2 / 65535, 0)
    return (
        knots(np.exp, Coding(_EXP_STEP, 2**15 - 1), target, np.float64),
        knots(lambda x: 1 / (1 + x), Coding(1 / 65535, -(2**15)), target, np.float64),
    )


def _of_sixteen_bits(differences: Tensor, step: float) -> Tensor:
    exp_table, inverse_table = _sixteen_bit_tables()
    arguments = rescale(differences, Multiplier.of(step / _EXP_STEP)) + (2**15 - 1)
    weights = interpolate(exp_table, clip(arguments, *limits(INT16)))
    total = build.reduce("sum", weights, [-1])
    zeros = apply("leading_zeros", total)
    normalized = shift_right(total << zeros - 1, 14)
    inverse = interpolate(inverse_table, clip(normalized - 3 * 2**15, *limits(INT16)))
    return clip(shift_right(weights * inverse, 31 - zeros), 0, 2**15 - 1).cast(INT16)


TRANSLATORS: dict[str, Translator] = {"LOG_SOFTMAX": _log_softmax, "SOFTMAX": _softmax}
