"""LiteRT's integer arithmetic on int32 tensors. In the format Qn, the integer 2**(31 - n) stands for 1."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from lowp._graph.primitives import INT32
from lowp._graph.tensor import Tensor, apply, clip, constant, maximum, minimum, select

ALMOST_ONE = 2**31 - 1  # in Q0


class Multiplier(NamedTuple):
    """`fraction * 2**exponent`, with the fraction in Q0."""

    fraction: int
    exponent: int

    @classmethod
    def of(cls, real: Any) -> Multiplier:
        if not math.isfinite(real):
            raise ValueError(f"its scales give the multiplier {real}, which must be finite")
        mantissa, exponent = math.frexp(real)
        fraction = int(math.copysign(math.floor(abs(mantissa) * 2**31 + 0.5), mantissa))
        if fraction == 2**31:
            fraction, exponent = 2**30, exponent + 1
        return cls(0, 0) if exponent < -31 else cls(fraction, exponent)

    @property
    def short_fraction(self) -> int:
        """The fraction in 16 bits."""
        return min((self.fraction + 2**15) >> 16, 2**15 - 1)


def round_away(x: Any) -> np.ndarray:
    """C's `round`, in NumPy."""
    fraction, whole = np.modf(x)
    return whole + np.trunc(2 * fraction)


def round_floats(steps: Tensor, low: Any, high: Any) -> Tensor:
    """To the nearest int32 from `low` to `high`, with ties away from zero. NaN gives `low`."""
    bounded = minimum(maximum(steps, low), high)
    # A whole half would carry the float just under a tie over it.
    nudge = np.nextafter(np.float32(0.5), np.float32(0))
    return (bounded + select(bounded < 0, -nudge, nudge)).cast(INT32)


def fixed(real: float, integer_bits: int) -> int:
    return round(real * 2 ** (31 - integer_bits))


def times(a: Any, b: Any) -> Tensor:
    """Qm times Qn, in Q(m + n)."""
    return apply("high_multiply", a, b)


def shift_right(x: Tensor, bits: Any) -> Tensor:
    """To nearest, with ties away from zero."""
    return x if isinstance(bits, int) and not bits else apply("rounding_shift", x, bits)


def shift_far_right(x: Tensor, bits: Tensor) -> Tensor:
    """A shift by more bits than int32 has leaves nothing."""
    return select(bits > 31, 0, shift_right(x, bits))


def shift_left(x: Tensor, bits: int) -> Tensor:
    """Saturating."""
    limit = 2 ** (31 - bits)
    return select(x >= limit, ALMOST_ONE, clip(x, -limit, limit - 1) << bits)


def rescale(x: Tensor, multiplier: Multiplier, headroom: int = 0) -> Tensor:
    """`x << headroom` times `multiplier`, rounded twice as by `FixedPoint`. A large one wraps, as on x86."""
    left, right = headroom + max(multiplier.exponent, 0), max(-multiplier.exponent, 0)
    if multiplier.fraction == 2**30 and 0 < left <= headroom + 1:  # the usual case for one operand of a sum, and exact
        return shift_right(x << left - 1 if left > 1 else x, right)
    return shift_right(times(x << left if left else x, multiplier.fraction), right)


def exp_of_negative(x: Tensor) -> Tensor:
    """From Q5 to Q0: a Taylor series about -1/8 for the last quarter, then a factor for each higher bit."""
    quarter = fixed(1 / 4, 5)
    last_quarter = (x & quarter - 1) - quarter
    offset = (last_quarter << 5) + fixed(1 / 8, 0)
    square = times(offset, offset)
    high_terms = times(shift_right(times(square, square), 2) + times(square, offset), fixed(1 / 3, 0))
    centre = fixed(math.exp(-1 / 8), 0)
    result = centre + times(centre, offset + shift_right(high_terms + square, 1))
    for bit in range(7):
        factor = fixed(math.exp(-(2**bit) / 4), 0)
        result = select(((last_quarter - x) & (quarter << bit)) > 0, times(result, factor), result)
    return select(x < 0, result, ALMOST_ONE)


def reciprocal(x: Tensor) -> tuple[Tensor, Tensor]:
    """`1 / x` as a fraction in Q0 and a right shift, for `x` above 0."""
    zeros = apply("leading_zeros", x)
    return _half_over(x << zeros - 1), 31 - zeros


def _half_over(half: Tensor) -> Tensor:
    """`0.5 / half` in Q0, for `half` from 1/2 to 1, by three of Newton's steps in Q2."""
    estimate = fixed(48 / 17, 2) + times(half, fixed(-32 / 17, 2))
    for _ in range(3):
        error = fixed(1, 2) - times(half, estimate)
        estimate = estimate + (times(estimate, error) << 2)
    return shift_left(estimate, 1)


def _half_sum(a: Tensor, b: int) -> Tensor:
    """Rounded up, and never overflowing."""
    return (a >> 1) + (b >> 1) + ((a | b) & 1)


def log_of_sum(x: Tensor) -> Tensor:
    """From Q12, at least 1, to Q5. Powers of sqrt(2) come out, and a rational function does what is left."""
    root_half = fixed(0.5**0.5, 0)
    centre = fixed(0.5**0.25, 0)
    fourth_root = 2**0.25
    zeros = apply("leading_zeros", x)
    room = apply("leading_zeros", times(x, root_half)) - 1
    unshifted = select(room < zeros, x << room, ALMOST_ONE)
    rest = minimum(shift_left(times(x << zeros - 1, root_half), 1), unshifted)
    quarter = fixed(1 / 4, 6)
    power = maximum(((12 - zeros) << 25) + quarter, ((12 - room) << 25) - quarter)  # of two, in Q6
    gap = (rest - centre) << 1
    square = times(gap, gap)
    top = times(gap, rest) + times(times(gap, square), fixed(11 / 240 * fourth_root, 0))
    inner = fixed(2 / fourth_root - fourth_root, 0) + gap + times(square, fixed(fourth_root / 20, 0))
    bottom_less_one = times(_half_sum(rest, centre), inner) + times(gap, fixed(fourth_root / 4, 0))
    ratio = times(shift_right(top, 6), _half_over(_half_sum(bottom_less_one, ALMOST_ONE)))
    return shift_left(times(power, fixed(math.log(2), 0)) + ratio, 1)


def inverse_sqrt(x: Tensor) -> tuple[Tensor, Tensor]:
    """`1 / sqrt(x)` as a fraction in Q0 and a right shift, for `x` under 2**29, by five of Newton's steps in Q3."""
    pairs = ((apply("leading_zeros", x) - 1) >> 1) - 1
    half = shift_right((x << 2 * pairs) >> 1, 1)
    estimate = constant(fixed(1, 3), INT32)
    for _ in range(5):
        cube = shift_left(times(times(estimate, estimate), estimate), 6)
        estimate = shift_left(times(fixed(1.5, 3), estimate) - times(half, cube), 3)
    fraction, shift = times(estimate, fixed(math.sqrt(0.5), 0)), 11 - pairs
    fraction = select(shift < 0, fraction << -shift, fraction)
    return select(x > 1, fraction, ALMOST_ONE), select((x > 1) & (shift > 0), shift, 0)
