"""The sigmoid and tanh of an integer LSTM: gemmlowp's 16-bit arithmetic, worked out here for every input.

In the format Qn, the integer 2**(15 - n) stands for 1. A table is indexed by the magnitude of its int16 input.
Each function is symmetric: a negative input gives the function's *mirror* less the table's entry.
"""

from __future__ import annotations

import math
from functools import cache

import numpy as np

_HALF_RANGE = 2**15
_ALMOST_ONE = 2**15 - 1  # in Q0
_ONE_IN_Q2 = 2**13
SIGMOID_MIRROR, TANH_MIRROR = _ALMOST_ONE, 0
TANH_START = _HALF_RANGE + 1  # in `gate_table`


def _fixed(real: float, integer_bits: int) -> int:
    return round(real * 2 ** (15 - integer_bits))


def _times(a: np.ndarray | int, b: np.ndarray | int) -> np.ndarray:
    return np.asarray(a * b + 2**14) >> 15


def _shift_right(x: np.ndarray, bits: int) -> np.ndarray:
    """To nearest, with ties away from zero."""
    return np.sign(x) * ((abs(x) + (1 << bits - 1)) >> bits)


def _saturate(x: np.ndarray) -> np.ndarray:
    return x.clip(-_HALF_RANGE, _ALMOST_ONE)


def _exp_of_negatives(integer_bits: int) -> np.ndarray:
    """In Q0, for the inputs from -1 down: a series about -1/8 for the last quarter, then a factor for each bit."""
    x, quarter = -np.arange(1, _HALF_RANGE + 1, dtype=np.int32), _fixed(1 / 4, integer_bits)
    last_quarter = (x & quarter - 1) - quarter
    offset = (last_quarter << integer_bits) + _fixed(1 / 8, 0)
    square = _times(offset, offset)
    high_terms = _times(_shift_right(_times(square, square), 2) + _times(square, offset), _fixed(1 / 3, 0))
    centre = _fixed(math.exp(-1 / 8), 0)
    result = _saturate(centre + _times(centre, offset + _shift_right(high_terms + square, 1)))
    for bit in range(integer_bits + 2):
        factor = _fixed(math.exp(-(2**bit) / 4), 0)
        result = np.where((last_quarter - x) & (quarter << bit), _times(result, factor), result)
    return result


def _two_over_one_plus(x: np.ndarray) -> np.ndarray:
    """Takes Q0 and gives Q2, by three steps of Newton's method."""
    half = (x + _HALF_RANGE) >> 1
    estimate = _fixed(48 / 17, 2) + _times(half, _fixed(-32 / 17, 2))
    for _ in range(3):
        estimate = estimate + (_times(estimate, _ONE_IN_Q2 - _times(half, estimate)) << 2)
    return estimate


def _table(of_zero: int, of_positives: np.ndarray) -> np.ndarray:
    return np.concatenate([[of_zero], of_positives]).astype(np.int16)


@cache
def tanh_table(integer_bits: int) -> np.ndarray:
    """To Q0. The same integers with one more integer bit are twice the input."""
    y = _saturate((_two_over_one_plus(_exp_of_negatives(integer_bits + 1)) - _ONE_IN_Q2) << 2)
    return _table(0, y)


@cache
def cell_table(integer_bits: int) -> np.ndarray:
    """tanh's, up to the entry that all larger inputs share."""
    table = tanh_table(integer_bits)
    return table[: np.flatnonzero(table != table[-1])[-1] + 2].copy()


@cache
def gate_table() -> np.ndarray:
    """From Q3 to Q0: the sigmoid's table, and then tanh's, so that one look-up serves all the gates."""
    y = _saturate(_two_over_one_plus(_exp_of_negatives(3)) << 1)
    return np.concatenate([_table(2**14, y), tanh_table(3)])
