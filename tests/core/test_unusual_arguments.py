"""Arguments at the edges of what NumPy itself allows."""

import numpy as np
import pytest

import lowp

ONE = np.ones((1, 1), np.int8)


def test_tiny_floats_do_not_trip_a_strict_error_state():
    with np.errstate(all="raise"):
        assert lowp.matmul(ONE, ONE, output=lowp.FloatScale(1e-50, zero_point=3)).item() == 3
        assert lowp.Dense(np.array([[1e-50], [127.0]]))(np.float32([0, 255])).item() == 127 * 255


def test_a_float_bias_of_minus_zero_is_not_taken_for_zero():
    for bias, negative in (0.0, False), (-0.0, True):
        assert np.signbit(lowp.matmul(-ONE, ONE, output=lowp.Dequantize(0, float_bias=bias))).item() == negative


def test_an_array_for_a_kernel_is_a_type_error_after_a_good_call_too():
    lowp.matmul(ONE, ONE, kernel="portable")
    with pytest.raises(TypeError, match="kernel"):
        lowp.matmul(ONE, ONE, kernel=np.array([1, 2]))


def test_an_empty_result_too_wide_to_address_is_refused():
    with pytest.raises(MemoryError, match="too large"):
        lowp.conv2d(np.zeros((0, 1, 1, 1), np.int8), ONE[None, None], padding=2**31 - 1)


@pytest.mark.skipif(np.lib.NumpyVersion(np.__version__) < "2.0.0", reason="NumPy 1 has at most 32 axes")
def test_batches_of_more_than_32_axes():
    a = np.int8([2, 3]).reshape(2, *[1] * 40)
    assert lowp.matmul(a, a).ravel().tolist() == [4, 9]
