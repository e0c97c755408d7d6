"""`Dense` on the floats that random problems do not draw."""

import numpy as np
import oracle
import pytest

import lowp

RANDOM = np.random.default_rng(0)
X, W, BIAS = RANDOM.standard_normal((9, 150)), RANDOM.standard_normal((150, 70)), RANDOM.standard_normal(70)


def test_gaussian_data_is_within_two_percent():
    exact = X @ W + BIAS
    assert np.linalg.norm(lowp.Dense(W, BIAS)(X) - exact) < 0.02 * np.linalg.norm(exact)


def test_a_row_does_not_depend_on_its_batch(kernel):
    dense, x = lowp.Dense(W, BIAS), X * 10.0 ** np.arange(9)[:, None]
    oracle.assert_same(np.stack([dense(row) for row in x]), dense(x))


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("poison", [np.nan, -np.nan, np.inf, -np.inf], ids=["nan", "-nan", "inf", "-inf"])
def test_a_row_that_is_not_finite_spoils_itself_alone(kernel, dtype, poison):
    x = X.astype(dtype)
    x[2, 0] = x[7, -1] = poison
    y = lowp.Dense(W, BIAS)(x)
    assert np.isnan(y[[2, 7]]).all()
    oracle.assert_same(y, oracle.dense(x, W, BIAS))


@pytest.mark.parametrize("size", [0, 1e-300, 1e-45, 1e-43, 1e-41, 1e-38, 1e30, 3e38, 1e300])
def test_tiny_and_huge_rows(kernel, size):
    x, w = np.vstack([np.tanh(X), np.ones(150), -np.ones(150)]) * size, W / 1000
    oracle.assert_same(lowp.Dense(w)(x), oracle.dense(x, w))


def test_every_float16(kernel):
    x, w = np.arange(2**16, dtype=np.uint16).view(np.float16)[:, None], np.ones((1, 1))
    oracle.assert_same(lowp.Dense(w)(x), oracle.dense(x, w))


def test_ties_go_to_even(kernel):
    assert lowp.Dense(np.eye(5) * 127)(np.float32([255, 0.5, 1.5, 2.5, 3.5])).tolist() == [32385, 0, 254, 254, 508]


def test_zero_rows_and_columns_give_the_bias():
    assert lowp.Dense(np.float32([[0, 3], [0, 4]]), [7, 8])(np.float32([[0, 0], [-0.0, 0]])).tolist() == [[7, 8]] * 2


def test_a_depth_whose_sums_pass_32_bits():
    x, w = np.ones(70_000, np.float32), np.ones((70_000, 1))
    np.testing.assert_allclose(lowp.Dense(w)(x), 70_000, rtol=1e-6)


def test_values_beside_a_tie_round_as_a_division_does(kernel):
    """Each row's range makes its scale, and holds the floats nearest to every half step of that."""
    peaks = np.float32(np.random.default_rng(1).uniform(1, 2, (200, 1)) * 2.0 ** np.arange(-100, 100)[:, None])
    ties = (np.arange(255, dtype=np.float32) + 0.5) * (peaks / np.float32(255))
    for nudge in (-1, 0, 1):
        x = np.hstack([(ties.view(np.int32) + nudge).view(np.float32), peaks])
        oracle.assert_same(lowp.Dense(np.eye(256))(x), oracle.dense(x, np.eye(256)))
