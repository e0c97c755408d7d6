import numpy as np
import pytest

from lowp.tflite._planes import fit_plane

A, B = np.arange(-100, 156), np.arange(-255, 1)
BOUNDS = -120, 135


def rounded(slopes):
    return np.floor(A[:, None] * slopes[0] + B * slopes[1] + 0.5).astype(np.int64).clip(*BOUNDS)


@pytest.mark.parametrize("slopes", [(1, 1), (0.5, -0.25), (0.75, 3.125)])
def test_a_plane_gives_every_code_of_its_table(slopes):
    p, q, c, shift = fit_plane(A, B, slopes, rounded(slopes), BOUNDS)
    sums = (A[:, None] * p + B * q + c).astype(np.int32)
    np.testing.assert_array_equal((sums >> shift).clip(*BOUNDS), rounded(slopes))


def test_one_code_off_the_plane_is_enough_to_find_none():
    table = rounded((0.5, 0.25))
    table[128, 128] += 1
    assert fit_plane(A, B, (0.5, 0.25), table, BOUNDS) is None


def test_slopes_too_steep_for_int32_find_none():
    assert fit_plane(A, B, (2.0**23, 1), rounded((2.0**23, 1)), BOUNDS) is None
