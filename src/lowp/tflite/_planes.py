"""A sum of two 8-bit tensors as `(a * p + b * q + c) >> shift`, where that is found to give the same codes.

LiteRT's three rescalings take five times the instructions. Only 65,536 pairs exist, so each one is checked.

`p` and `q` start as the real slopes in fixed point. They are then nudged by a few units, since LiteRT's roundings may
suit a neighbour better. For each nudge, every pair limits `c` from both sides, and a plane fits if some `c` is left.
"""

from __future__ import annotations

import itertools
from typing import NamedTuple

import numpy as np

_MOST_NUDGE = 3
_NUDGES = sorted(range(-_MOST_NUDGE, _MOST_NUDGE + 1), key=abs)
_MOST_MOVE = 255 * (_MOST_NUDGE + 1)  # of a sum, by nudging and rounding one factor


class Plane(NamedTuple):
    p: int
    q: int
    c: int
    shift: int


class _Limits(NamedTuple):
    """Some pairs of codes, and the limit that each puts on `c` before any nudge."""

    a: np.ndarray
    b: np.ndarray
    c: np.ndarray

    def where(self, chosen: np.ndarray) -> _Limits:
        return _Limits(self.a[chosen], self.b[chosen], self.c[chosen])

    def nudged(self, p_nudge: int, q_nudge: int) -> np.ndarray:
        return self.c - self.a * p_nudge - self.b * q_nudge


def fit_plane(
    a: np.ndarray, b: np.ndarray, slopes: tuple[float, float], y: np.ndarray, bounds: tuple[int, int]
) -> Plane | None:
    """`y[i, j]` is the result, clamped to `bounds`, for `a[i]` and `b[j]`. All have had their zero points taken off."""
    largest_result = int(255 * sum(map(abs, slopes)) + 2)
    shift = 31 - largest_result.bit_length()  # the most that keeps every sum within int32
    if shift < 1:
        return None
    one, half = 2**shift, 2 ** (shift - 1)
    p, q = (round(slope * one) for slope in slopes)
    a, b = np.broadcast_arrays(a[:, None], b)
    low, high = bounds

    # A pair gives its code if `least_c <= c < least_c + one`. A code at a bound is also given by any sum beyond it.
    least_c = y * one - (a * p + b * q)
    floors, ceilings = _Limits(a, b, least_c), _Limits(a, b, least_c + one)
    # Rounding to nearest puts `c` close to a half. To save time, the search leaves out limits that are far from there.
    floors = floors.where((y > low) & (floors.c > half - 2 * _MOST_MOVE))
    ceilings = ceilings.where((y < high) & (ceilings.c < half + 2 * _MOST_MOVE))

    for p_nudge, q_nudge in itertools.product(_NUDGES, repeat=2):
        floor = floors.nudged(p_nudge, q_nudge).max(initial=half - _MOST_MOVE)
        ceiling = ceilings.nudged(p_nudge, q_nudge).min(initial=half + _MOST_MOVE)
        plane = Plane(p + p_nudge, q + q_nudge, int(floor), shift)
        if floor < ceiling and _gives_every_code(plane, a, b, y, bounds):
            return plane
    return None


def _gives_every_code(plane: Plane, a: np.ndarray, b: np.ndarray, y: np.ndarray, bounds: tuple[int, int]) -> bool:
    sums = a * plane.p + b * plane.q + plane.c
    fits_int32 = np.abs(sums).max() < 2**31
    return fits_int32 and np.array_equal((sums >> plane.shift).clip(*bounds), y)
