"""A sum of two 8-bit tensors as `(a * p + b * q + c) >> shift`, where that is found to give the same codes.

LiteRT's three rescalings take five times the instructions. Only 65,536 pairs exist, so each one is checked.
"""

from __future__ import annotations

import itertools
from typing import NamedTuple

import numpy as np

_MOST_NUDGE = 3  # of a factor, from the nearest to its real value
_NEAR = 2 * 255 * (_MOST_NUDGE + 1)  # no nudge moves a sum further


class Plane(NamedTuple):
    p: int
    q: int
    c: int
    shift: int


def fit_plane(
    a: np.ndarray, b: np.ndarray, slopes: tuple[float, float], y: np.ndarray, bounds: tuple[int, int]
) -> Plane | None:
    """`y[i, j]` is the result, clamped to `bounds`, for `a[i]` and `b[j]`. All are centred. Sums fit int32."""
    shift = 31 - int(255 * sum(map(abs, slopes)) + 2).bit_length()
    if shift < 1:
        return None
    p, q = (round(slope * 2**shift) for slope in slopes)
    (low, high), (a, b) = bounds, np.broadcast_arrays(a[:, None], b)
    # `c` must lift each sum to its code's floor, and keep it under the next code's.
    to_floor, half = (y << shift) - (a * p + b * q), 1 << shift - 1
    below, above = (y > low) & (to_floor > half - _NEAR), (y < high) & (to_floor + 2 * half < half + _NEAR)
    near = [(to_floor[pairs], a[pairs], b[pairs]) for pairs in (below, above)]
    for more_p, more_q in itertools.product(sorted(range(-_MOST_NUDGE, _MOST_NUDGE + 1), key=abs), repeat=2):
        least, bound = (distance - x * more_p - z * more_q for distance, x, z in near)
        c = int(least.max(initial=half - _NEAR // 2))
        if c < bound.min(initial=_NEAR // 2 - half) + 2 * half:
            sums = a * (p + more_p) + b * (q + more_q) + c
            if np.abs(sums).max() < 2**31 and np.array_equal((sums >> shift).clip(low, high), y):
                return Plane(p + more_p, q + more_q, c, shift)
    return None
