import numpy as np
import pytest
from gpu.oracles import (
    assert_same,
    exact_codes,
    exact_sums,
    generators,
    operand_shapes,
    random_array,
    random_zero_points,
)
from hypothesis import given, settings
from hypothesis import strategies as st

import lowp
from lowp import Accumulator, FixedPoint, IntegerScale, gpu

pytestmark = pytest.mark.usefixtures("device")
eight_bit = st.sampled_from([np.int8, np.uint8])
EXTREMES = [0, 1, -1, 2**30, -(2**30), 2**31 - 1, -(2**31)]
ROUNDINGS = [(FixedPoint, "double"), (FixedPoint, "double_up"), (FixedPoint, "single")]
ROUNDINGS += [(IntegerScale, "floor"), (IntegerScale, "nearest")]


@given(operand_shapes(), eight_bit, eight_bit, generators, st.sampled_from([(128, np.int32), (2**15, np.int64)]))
def test_sums_are_exact(shapes, a_dtype, b_dtype, random, case):
    (bound, dtype), a, b = case, random_array(random, shapes[0], a_dtype), random_array(random, shapes[1], b_dtype)
    options = random_zero_points(random, *shapes, bound)
    assert_same(gpu.matmul(a, b, **options, output=Accumulator(dtype)), exact_sums(a, b, **options), dtype)


@given(operand_shapes(), eight_bit, eight_bit, generators)
def test_layers_are_exact(shapes, a_dtype, b_dtype, random):
    a = random_array(random, shapes[0], a_dtype)
    b = random_array(random, (a.shape[-1], shapes[1][-1]), b_dtype)
    options = random_zero_points(random, a.shape[-2:], b.shape)
    assert_same(gpu.prepare(b, **options)(a), exact_sums(a, b, **options), np.int32)


def any_magnitude(random, n):
    """int32 values of every size. Many have few bits set, which makes ties."""
    values = random_array(random, n, np.int32) >> random.integers(0, 32, n)
    round_ones = random.integers(-7, 8, n) << random.integers(0, 29, n)
    return np.choose(random.integers(0, 3, n), [values, round_ones, random.choice(EXTREMES, n)])


@pytest.mark.parametrize(("kind", "rounding"), ROUNDINGS)
@settings(max_examples=20)
@given(random=generators, data=st.data())
def test_stages_on_sums_of_every_size(kind, rounding, random, data):
    n = 501
    dtype = data.draw(st.sampled_from([np.int8, np.uint8, np.int16] + [np.int32] * 3 * (kind is FixedPoint)))
    common = {
        "multiplier": np.minimum(abs(any_magnitude(random, n)), 2**31 - 1),
        "dtype": dtype,
        "rounding": rounding,
        "clamp": data.draw(st.sampled_from([None, None, (-20, 90), (3, None), (None, 2**40), (7, 7)])),
    }
    if kind is FixedPoint:
        zero_point = data.draw(st.integers(np.iinfo(dtype).min, np.iinfo(dtype).max))
        stage = FixedPoint(right_shift=random.integers(-30, 32, n), zero_point=zero_point, **common)
    else:
        offset = any_magnitude(random, n) * random.integers(0, 2, n)
        stage = IntegerScale(right_shift=random.integers(0, 32, n), offset=offset, **common)
    sums = any_magnitude(random, n)
    found = gpu.matmul(np.zeros(1, np.int8), np.zeros((1, n), np.int8), bias=sums, output=stage)
    assert_same(found, exact_codes(sums, stage), dtype)


@pytest.mark.parametrize(
    ("stage", "expected"),
    [
        (FixedPoint(2**30, 1, rounding="double"), [-2, -1, 1, 1, 2]),
        (FixedPoint(2**30, 1, rounding="double_up"), [-1, 0, 1, 1, 2]),
        (FixedPoint(2**30, 1, rounding="single"), [-1, 0, 0, 1, 2]),
        (IntegerScale(1, 2, dtype=np.int8, rounding="floor"), [-2, -1, 0, 0, 1]),
        (IntegerScale(1, 2, dtype=np.int8, rounding="nearest"), [-2, -1, 0, 1, 2]),
    ],
)
def test_each_rounding_of_a_quarter(stage, expected):
    assert gpu.matmul(np.int8([1]), np.int8([[-6, -2, 1, 2, 6]]), output=stage).tolist() == expected


@pytest.mark.parametrize(("kind", "rounding"), [(Accumulator, None), *ROUNDINGS])
@pytest.mark.parametrize("m", [1, 35])
def test_results_equal_the_cpus(kind, rounding, m):
    random = np.random.default_rng(m)
    a, b = random_array(random, (2, m, 131), np.uint8), random_array(random, (131, 67), np.int8)
    options = random_zero_points(random, a.shape, b.shape)
    if kind is FixedPoint:
        options["output"] = FixedPoint.from_scale(random.uniform(1e-5, 1e-3, 67), zero_point=-3, rounding=rounding)
    elif kind is IntegerScale:
        options["output"] = IntegerScale(random.integers(1, 99, 67), 20, offset=10**6, rounding=rounding)
    np.testing.assert_array_equal(gpu.matmul(a, b, **options), lowp.matmul(a, b, **options), strict=True)


@pytest.mark.parametrize("m", [1, 9])
def test_long_sums_are_exact(m):
    random = np.random.default_rng(m)
    a, b = random_array(random, (m, 100_000), np.uint8), random_array(random, (100_000, 5), np.int8)
    options = {"a_zero_point": random.integers(100, 150, m), "b_zero_point": np.arange(5), "bias": np.arange(5)}
    sums = exact_sums(a, b, **options)
    assert_same(gpu.matmul(a, b, **options), sums, np.int32)
    if m == 1:
        stage = FixedPoint.from_scale(1e-5)
        assert_same(gpu.prepare(b, **options, output=stage)(a), exact_codes(sums, stage), np.int8)


def test_the_largest_terms_carry_into_64_bits():
    a, b = np.full((1, 100_000), 255, np.uint8), np.full((100_000, 1), -128, np.int8)
    found = gpu.matmul(a, b, a_zero_point=-(2**15), b_zero_point=2**15 - 1, output=Accumulator(np.int64))
    assert found.item() == 100_000 * (255 + 2**15) * (-128 - 2**15 + 1)


@pytest.mark.parametrize(
    ("output", "bias", "step", "name"),
    [
        (Accumulator(), 2**31 - 1, 1, "int32"),
        (Accumulator(), -(2**31), -1, "int32"),
        (Accumulator(np.uint32), 0, -1, "uint32"),
        (FixedPoint(2**30, 0), 2**31 - 1, 1, "FixedPoint"),
        (IntegerScale(1, 0), -(2**31), -1, "IntegerScale"),
    ],
)
def test_only_a_true_overflow_is_refused(output, bias, step, name):
    b = np.int8([[step]])
    assert_same(gpu.matmul(np.int8([0]), b, bias=[bias], output=output), output.reference([bias]), output.dtype)
    with pytest.raises(OverflowError, match=name):
        gpu.matmul(gpu.array(np.int8([1])), b, bias=[bias], output=output)
    assert_same(gpu.matmul(np.int8([0]), b, bias=[bias], output=output), output.reference([bias]), output.dtype)


def test_uint32_holds_what_int32_cannot():
    a, b = np.full((1, 40_000), 255, np.uint8), np.full((40_000, 1), 255, np.uint8)
    assert gpu.matmul(a, b, output=Accumulator(np.uint32)).item() == 40_000 * 255 * 255
    with pytest.raises(OverflowError, match=r"Accumulator\(np.int64\)"):
        gpu.matmul(a, b)


def test_a_sum_that_fits_only_once_it_is_centred():
    a, b = np.full((1, 70_000), 255, np.uint8), np.full((70_000, 1), -128, np.int8)
    assert gpu.prepare(b, a_zero_point=128)(a).item() == 70_000 * 127 * -128


def test_no_depth_leaves_the_bias():
    a, b = np.zeros((2, 0), np.uint8), np.zeros((0, 3), np.uint8)
    assert gpu.matmul(a, b, a_zero_point=9, bias=[1, 2, 3]).tolist() == [[1, 2, 3]] * 2
    assert gpu.prepare(b, b_zero_point=9, bias=[1, 2, 3])(a).tolist() == [[1, 2, 3]] * 2


def test_a_layer_owns_copies():
    random = np.random.default_rng(0)
    a, b = random_array(random, (10, 3), np.int8)[::-2].T, random_array(random, (7, 5), np.uint8).T
    options = {"a_zero_point": np.int32([1, 2, 3]), "b_zero_point": np.arange(7), "bias": np.arange(7, dtype=">i4")}
    layer, expected = gpu.prepare(b, **options), exact_sums(a, b, **options)
    for original in (b, *options.values()):
        original[...] = 0
    assert_same(layer(a), expected, np.int32)
