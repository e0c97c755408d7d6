"""Expected results that bypass lowp, and random operands to try."""

import math
from fractions import Fraction

import numpy as np
from hypothesis import strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes

import lowp

generators = st.integers(0, 2**32).map(np.random.default_rng)


def random_array(random, shape, dtype):
    if np.dtype(dtype).kind == "f":
        return np.asarray(random.standard_normal(shape), dtype)
    return random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


@st.composite
def operand_shapes(draw, max_size=70):
    """Shapes that np.matmul takes: 1-D, empty and broadcast ones too."""
    random = draw(generators)
    m, k, n = (int(random.integers(0, random.choice([6, max_size, max_size]))) for _ in range(3))
    a_batch, b_batch = draw(mutually_broadcastable_shapes(num_shapes=2, max_dims=3, max_side=3)).input_shapes
    return (k,) if random.random() < 0.1 else (*a_batch, m, k), (k,) if random.random() < 0.1 else (*b_batch, k, n)


def broadcastable(random, shape):
    """A shape that broadcasts to `shape`."""
    return tuple(size if random.random() < 0.7 else 1 for size in shape[random.choice([0, 0, 1]) :])


def random_zero_points(random, a_shape, b_shape, bound=128):
    """Each is a scalar, one per row or column, or one per row or column of some of the batch."""
    batch = np.broadcast_shapes(a_shape[:-2], b_shape[:-2])
    m, n = math.prod(a_shape[-2:-1]), b_shape[-1] if len(b_shape) > 1 else 1
    a_choices = [(), (m,), (*broadcastable(random, batch), m, 1)]
    b_choices = [(), (n,), (*broadcastable(random, batch), 1, n)]
    return {
        "a_zero_point": random.integers(-bound, bound, a_choices[random.integers(3)]),
        "b_zero_point": random.integers(-bound, bound, b_choices[random.integers(3)]),
        "bias": random.integers(-1000, 1000, n) if random.random() < 0.7 else None,
    }


def exact_sums(a, b, a_zero_point=0, b_zero_point=0, bias=None):
    rows = np.reshape(a_zero_point, (-1, 1)) if np.ndim(a_zero_point) == 1 else a_zero_point
    left = (a[None] if a.ndim == 1 else a).astype(np.int64) - rows
    right = (b[:, None] if b.ndim == 1 else b).astype(np.int64) - b_zero_point
    sums = left @ right + (0 if bias is None else bias)
    return sums.squeeze((-2,) * (a.ndim == 1) + (-1,) * (b.ndim == 1))


def assert_same(found, expected, dtype):
    np.testing.assert_array_equal(np.asarray(found), np.asarray(expected).astype(dtype), strict=True)


def assert_within_bound(found, a, b, alpha=1.0, beta=0.0, c=0.0):
    """The error bound of docs/gpu.md, against float64."""
    found, dtype = np.asarray(found), a.dtype.newbyteorder("=")
    a, b, c = (np.asarray(x, np.float64) for x in (a, b, c))
    exact = alpha * (a @ b) + beta * c
    bound = (a.shape[-1] + 4) * 2.0**-23 * (abs(alpha) * (abs(a) @ abs(b)) + abs(beta * c))
    if dtype == np.float16:
        bound = bound + 2.0**-11 * abs(exact) + 2.0**-25
    assert (found.shape, found.dtype) == (exact.shape, dtype)
    assert np.all(abs(found - exact) <= bound)


def _nearest(x, *, away):
    return -_nearest(-x, away=True) if away and x < 0 else math.floor(x + Fraction(1, 2))


def _fixed_point(acc, multiplier, shift, zero_point, rounding):
    if rounding == "single":
        return _nearest(Fraction(acc * multiplier, 2 ** (31 + shift)), away=False) + zero_point
    x = min(max(acc * 2 ** max(-shift, 0), -(2**31)), 2**31 - 1)
    high = _nearest(Fraction(x * multiplier, 2**31), away=False)
    return _nearest(Fraction(high, 2 ** max(shift, 0)), away=rounding == "double") + zero_point


def _integer_scale(acc, multiplier, shift, offset, rounding):
    quotient = Fraction((acc + offset) * multiplier, 2**shift)
    return math.floor(quotient) if rounding == "floor" else _nearest(quotient, away=True)


def exact_codes(sums, stage):
    """A FixedPoint or IntegerScale stage, in Python's unbounded fractions."""
    fixed = isinstance(stage, lowp.FixedPoint)
    formula, offset = (_fixed_point, stage.zero_point) if fixed else (_integer_scale, stage.offset)
    low, high = stage.clamp or (None, None)

    def code(*integers):
        value = formula(*map(int, integers), stage.rounding)
        value = min(max(value, value if low is None else low), math.inf if high is None else high)
        return min(max(value, np.iinfo(stage.dtype).min), np.iinfo(stage.dtype).max)

    return np.vectorize(code, [np.int64])(sums, stage.multiplier, stage.right_shift, offset)
