import numpy as np
import pytest
from gpu.oracles import assert_same, assert_within_bound, broadcastable, generators, operand_shapes, random_array
from hypothesis import given
from hypothesis import strategies as st

from lowp import gpu

pytestmark = pytest.mark.usefixtures("device")
each_dtype = pytest.mark.parametrize("dtype", [np.float32, np.float16])


@each_dtype
@given(operand_shapes(), generators, st.sampled_from([1.0, -0.3, 0.0]), st.sampled_from([0.0, 1.0, 2.7]))
def test_products_are_within_the_bound(dtype, shapes, random, alpha, beta):
    a, b = (random_array(random, shape, dtype) for shape in shapes)
    c = random_array(random, broadcastable(random, np.shape(a @ b)), dtype)
    assert_within_bound(gpu.matmul(a, b, alpha=alpha, beta=beta, c=c), a, b, alpha, beta, c)


@each_dtype
@pytest.mark.parametrize("m", [3, 70])
def test_layers_keep_alpha_beta_and_c(dtype, m):
    random = np.random.default_rng(m)
    a, b, c = (random_array(random, shape, dtype) for shape in [(m, 37), (37, 67), (67,)])
    assert_within_bound(gpu.prepare(b, alpha=0.5, beta=-2, c=c)(a), a, b, 0.5, -2, c)


@pytest.mark.parametrize(("dtype", "m"), [(np.float32, 9), (np.float16, 2)])
def test_no_term_of_a_long_sum_is_lost(dtype, m):
    # The bound is loose at this depth, so the terms are small integers, whose float32 sum is exact in any order.
    random = np.random.default_rng(0)
    a, b = (random.integers(-1, 2, shape).astype(dtype) for shape in [(m, 100_000), (100_000, 5)])
    c = np.arange(5, dtype=dtype)
    assert_same(gpu.matmul(a, b, alpha=2, beta=3, c=c), 2 * a.astype(float) @ b + 3 * c, dtype)
    a, b = (random_array(random, x.shape, dtype) for x in (a, b))
    assert_within_bound(gpu.matmul(a, b), a, b)


def test_float16_is_summed_in_float32():
    ones = np.ones(5001, np.float16)  # a float16 sum would stop at 2048
    assert gpu.matmul(ones, ones, alpha=0.25) == 1250


@pytest.mark.parametrize("alpha", [1.0, 0.5, 1 + 2**-11, 1.5, 2**-12])
def test_float16_results_round_as_numpy_does(alpha):
    positive = np.arange(1, 0x7C00, dtype=np.uint16).view(np.float16)  # every finite value, subnormals too
    values = np.concatenate([positive, -positive])[None]
    with np.errstate(over="ignore"):
        assert_same(gpu.matmul(np.ones((1, 1), np.float16), values, alpha=alpha), alpha * values.astype(float), "f2")


def test_zero_beta_ignores_c():
    a = np.ones((3, 3), np.float32)
    assert_same(gpu.matmul(a, a, c=np.full((3, 3), np.nan, np.float32)), a @ a, np.float32)


def test_a_huge_value_stays_in_its_own_row_and_column():
    # Rows of 5 share their quads with their neighbours, whose elements must be masked and not just multiplied by 0.
    a, b = np.ones((3, 5), np.float32), np.ones((5, 3), np.float32)
    a[1, 0] = b[1, 0] = np.inf
    assert_same(gpu.matmul(a, b)[::2, 1:], np.full((2, 2), 5), np.float32)


@each_dtype
def test_any_strides_and_byte_order(dtype):
    random = np.random.default_rng(1)
    swapped = np.dtype(dtype).newbyteorder()
    a = random_array(random, (14, 3), dtype).astype(swapped)[::-2].T
    b = np.broadcast_to(random_array(random, (7, 1), dtype), (7, 5))
    c = random_array(random, (5, 3), dtype).astype(swapped).T
    assert_within_bound(gpu.matmul(a, b, beta=1, c=c), a, b, beta=1, c=c)
    assert_within_bound(gpu.prepare(b.astype(swapped))(a), a, b)


@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [((3,), (3,)), ((3,), (2, 3, 3)), ((2, 3, 3), (3,)), ((3, 0), (0, 3)), ((0, 2, 3), (3, 3)), ((2, 3), (3, 0))],
)
def test_vectors_and_empty_operands_follow_numpy(a_shape, b_shape):
    random = np.random.default_rng(2)
    a, b = (random_array(random, shape, np.float32) for shape in (a_shape, b_shape))
    c = random_array(random, np.shape(a @ b), np.float32)
    result = gpu.matmul(a, b, beta=1, c=c)
    assert type(result) is type(a @ b)
    assert_within_bound(result, a, b, beta=1, c=c)
