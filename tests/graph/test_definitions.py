"""The graph's NumPy definitions and composite functions, against plain arithmetic."""

import itertools
import math
from fractions import Fraction

import numpy as np
import pytest

import lowp
from lowp._graph import build, functions, reference
from lowp._graph.tensor import Coding, Source, apply, constant, fma, labelled, placeholder

LOW, HIGH = -(2**31), 2**31 - 1
erf = np.vectorize(math.erf)


def run(function, *arrays):
    inputs = [placeholder(f"x{i}", array.shape, array.dtype) for i, array in enumerate(arrays)]
    return reference.run([function(*inputs)], dict(zip(inputs, arrays, strict=True)), {})[0]


def away(fraction):
    return int(math.copysign(math.floor(abs(fraction) + Fraction(1, 2)), fraction))


@pytest.mark.parametrize(
    ("primitive", "exact"),
    [
        ("divide", lambda a, b: int(Fraction(a, b)) if b else 0),
        ("multiply", lambda a, b: a * b),
        ("shift_left", lambda a, b: a << b % 32),
        ("shift_right", lambda a, b: a >> b % 32),
        ("high_multiply", lambda a, b: min(math.floor(Fraction(a * b, 2**31) + Fraction(1, 2)), HIGH)),
        ("rounding_shift", lambda a, b: away(Fraction(a, 2 ** (b % 32)))),
    ],
)
def test_integer_primitives_are_defined_at_the_edges(primitive, exact):
    pairs = list(itertools.product([LOW, LOW + 1, -(2**30), -7, -3, -1, 0, 1, 2, 3, 31, 32, 2**30, HIGH], repeat=2))
    found = run(lambda a, b: apply(primitive, a, b), *np.int32(pairs).T)
    assert found.tolist() == [(exact(a, b) - LOW) % 2**32 + LOW for a, b in pairs]


def test_leading_zeros():
    assert run(lambda x: apply("leading_zeros", x), np.int32([0, 1, 255, HIGH, -1])).tolist() == [32, 31, 24, 1, 0]


def test_fma_rounds_once():
    # The product is 2**-24 less 2**-70, so in float64 the first two sums are ties, which would go to the even side.
    a, b = np.float32([2**-24 + 2**-47]), np.float32([1 - 2**-23])
    odd = 1 + 2**-23
    assert run(fma, a, b, np.float32([odd, -odd, np.inf])).tolist() == [odd, -odd, np.inf]


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int32, np.int64])
def test_floats_saturate_when_cast(dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    found = run(lambda x: x.cast(dtype), np.float32([np.nan, np.inf, -np.inf, high + 1, 2.9, -0.9]))
    assert found.tolist() == [0, high, low, high, 2, 0]


def test_a_float_sum_runs_in_sixteen_lanes():
    def total(positions):
        x = np.zeros(40, np.float32)
        x[positions] = 2**24, 1, 1  # a lone 1 is lost when it meets the first
        return run(lambda x: build.reduce("sum", x, [0]), x).item() - 2**24

    assert [total([0, 1, 17]), total([0, 16, 32]), total([0, 1, 9]), total([0, 8, 4])] == [2, 0, 2, 0]


def test_extremes_pass_over_nan_and_padding():
    x = np.float32([np.nan, -3, -2, np.nan])
    assert run(lambda x: build.reduce("max", x, [0]), x).item() == -2
    pooled = run(lambda x: build.pool("max", x, (1, 2), padding=(0, 1)), x.reshape(1, 1, 4, 1))
    assert pooled.ravel().tolist() == [-np.inf, -3, -2, -2, -np.inf]


@pytest.mark.parametrize("index", [-1, 3])
def test_a_gather_checks_its_indices(index):
    with pytest.raises(IndexError, match=f"from 0 to 2, but is {index}"):
        run(build.gather, np.int8([1, 2, 3]), np.int64([0, index]))


def test_constants_fold_and_keep_their_label_and_coding():
    with labelled(Source("weights", "Transpose")):
        w = build.transpose(constant([[1, 2, 3]], np.int8, Coding(np.ones(3), np.zeros(3), 1)), (1, 0))
    assert (w.value.tolist(), w.coding.axis, w.label) == ([[1], [2], [3]], 0, (("weights", "Transpose"),))
    assert build.broadcast(w, (2**40, 3, 1)).value is None


@pytest.mark.parametrize(
    ("name", "exact", "reach", "error"),
    [
        ("exp", np.exp, 87, 2e-7),
        ("tanh", np.tanh, 12, 5e-7),
        ("erf", erf, 6, 7e-7),
        ("sigmoid", lambda x: 1 / (1 + np.exp(-x)), 87, 3e-7),
        ("softplus", lambda x: np.log1p(np.exp(x)), 87, 5e-7),
        ("atan", np.arctan, 20, 3e-7),
        ("sin", np.sin, 3, 4e-7),
    ],
)
def test_a_function_keeps_its_stated_relative_error(name, exact, reach, error):
    x = np.float32([*np.linspace(-reach, reach, 20_000), 1e-20, np.nan])
    np.testing.assert_allclose(run(getattr(functions, name), x), exact(x.astype(float)), rtol=error)


@pytest.mark.parametrize("name", ["sin", "cos"])
def test_a_wave_keeps_its_phase_for_large_angles(name):
    x = np.float32([*np.linspace(-20, 20, 20_000), *np.geomspace(1, 3e38, 50_000), np.inf, np.nan])
    found = run(getattr(functions, name), x)
    errors = abs(found[:-2] - getattr(np, name)(x[:-2].astype(float)))
    assert (errors <= np.clip(3e-14 * abs(x[:-2]), 3e-7, 2)).all()
    assert np.isnan(found[-2:]).all()


def test_log_and_exp_at_the_ends_of_their_ranges():
    x = np.float32([*np.geomspace(1e-44, 3e38, 5000), *np.linspace(0.5, 2, 5000), 0, -1, np.inf, np.nan])
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(run(functions.log, x), np.log(x.astype(float)), rtol=2e-7)
    assert run(functions.exp, np.float32([-np.inf, -1e30, 0, 100, np.inf])).tolist() == [0, 0, 1, np.inf, np.inf]


@pytest.mark.parametrize(
    ("name", "exact", "error"),
    [("exp", np.exp, 2e-7), ("sigmoid", lambda x: 1 / (1 + np.exp(-x)), 3e-7), ("tanh", np.tanh, 5e-7)],
)
def test_a_function_is_right_wherever_float32_can_hold_its_result(name, exact, error):
    last = np.float32(88.72283)  # whose exp is finite
    ends = [*np.linspace(-120, -85, 5000), *np.linspace(85, last, 5000), np.nextafter(last, np.float32(89))]
    x = np.float32([*ends, 1e-42, 3.4e38, -3.4e38, np.inf, -np.inf])
    with np.errstate(over="ignore"):
        expected = exact(x.astype(float))
        expected[np.isinf(np.float32(expected))] = np.inf
    np.testing.assert_allclose(run(getattr(functions, name), x), expected, rtol=error, atol=2.0**-149)


@pytest.mark.parametrize("name", ["gelu", "gelu_tanh"])
def test_a_gelu_is_the_identity_far_above_zero_and_zero_far_below(name):
    x = np.float32([20, 1e6, 1e20, np.finfo(np.float32).max])
    np.testing.assert_allclose(run(getattr(functions, name), x), x, rtol=4e-7)
    np.testing.assert_allclose(run(getattr(functions, name), -x), 0, atol=1e-6)


def test_both_gelus_keep_their_stated_error():
    x = np.float32([*np.linspace(-10, 10, 20_000), -1e6, 1e6]).astype(float)
    gates = {"gelu": erf(x / 2**0.5), "gelu_tanh": np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))}
    for name, gate in gates.items():
        error = run(getattr(functions, name), np.float32(x)) - x * (1 + gate) / 2
        assert (abs(error) <= 4e-7 * np.maximum(abs(x), 1)).all()


def test_softmax_layer_norm_and_the_float_product():
    x = np.random.default_rng(0).normal(2, 3, (5, 37)).astype(np.float32)
    masked = np.where(np.arange(37) < 30, x, np.float32(-np.inf))
    np.testing.assert_allclose(run(functions.softmax, masked), np.exp(masked) / np.exp(masked).sum(1)[:, None], 2e-6)
    normal = (x - x.mean(1)[:, None]) / np.sqrt(x.var(1)[:, None] + 0.1)
    np.testing.assert_allclose(run(lambda x: functions.layer_norm(x, 2, 1, 0.1), x), 2 * normal + 1, atol=2e-6)
    np.testing.assert_allclose(run(build.matmul, x, x.T), x.astype(float) @ x.T, atol=2e-4)


def test_quantizing_rounds_ties_to_even_before_the_zero_point():
    steps = np.float32([0.5, 1.5, -0.5, 1e9, -np.inf])
    assert run(lambda x: functions.round_to_codes(x, 3, np.int8), steps).tolist() == [3, 5, 3, 127, -128]


def test_dequantizing_follows_the_coding():
    codes = np.uint8([3, 5, 255, 0])
    assert run(lambda x: functions.dequantize(x.coded(Coding(0.5, 3))), codes).tolist() == [0, 1, 126, -1.5]


def test_a_dynamically_quantized_product_equals_lowps():
    random = np.random.default_rng(0)
    x, w = random.normal(1, 1, (4, 9)).astype(np.float32), random.integers(-128, 128, (9, 3), np.int8)
    terms = {"scale": [0.1, 0.2, 0.3], "float_bias": [1, 2, 3]}

    def layer(x):
        codes, scale, zero_point = functions.dynamic_quantize(x)
        return build.product(codes, constant(w), a_zero_point=zero_point, factor=scale, output=lowp.Dequantize(**terms))

    q = lowp.quantize(x, dtype=np.uint8, symmetric=False)
    expected = lowp.matmul(q.values, w, a_zero_point=q.zero_point, output=lowp.Dequantize(**terms, row_scale=q.scale))
    np.testing.assert_array_equal(run(layer, x), expected)


def test_a_linear_resize_equals_interp():
    x, positions = np.float32([[1, 3, 9], [0, -4, 4]]), np.array([-0.5, 0.25, 1.5, 2, 7])
    found = run(lambda x: functions.resize_linear(x, positions, 1), x)
    np.testing.assert_array_equal(found, [np.interp(positions, range(3), row) for row in x])


@pytest.mark.parametrize("seed", range(20))
def test_a_transposed_convolution_equals_scattering(seed):
    random = np.random.default_rng(seed)
    taps, stride, dilation, sides = random.integers(1, 5, (4, 2))
    before, size = random.integers(0, 4, 2), random.integers(1, 14, 2)
    x, w = random.integers(-128, 128, (2, *sides, 2), np.int8), random.integers(0, 256, (3, *taps, 2), np.uint8)
    expected = np.full((2, 40, 40, 3), [1, 2, 3])
    for pixel, tap in itertools.product(np.ndindex(*sides), np.ndindex(*taps)):
        row, column = pixel * stride + tap * dilation
        expected[:, row, column] += (x[:, *pixel].astype(int) - 5) @ (w[:, *tap].astype(int) - 100).T
    terms = {"stride": stride, "dilation": dilation, "x_zero_point": 5, "w_zero_point": 100, "bias": [1, 2, 3]}
    found = run(lambda x: functions.transposed_convolution(x, constant(w), size, before=before, **terms), x)
    np.testing.assert_array_equal(found, expected[:, before[0] :, before[1] :][:, : size[0], : size[1]])
