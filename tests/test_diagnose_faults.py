"""`diagnose` on the everyday faults of RTL, planted in an independent model of a device."""

import numpy as np
import pytest
from device_model import Device

import lowp

KINDS = {  # the input's shape, the weights' shape, and the geometry
    "product": ((1, 60, 1, 48), (10, 1, 1, 48), {}),
    "convolution": ((1, 12, 10, 5), (8, 3, 3, 5), {"stride": 2, "padding": ((0, 1), (0, 1))}),
    "depthwise": ((2, 12, 12, 4), (8, 5, 5, 1), {"stride": 2, "padding": ((1, 2), (1, 2)), "groups": 4}),
}


def problem(kind, seed=0, per_channel=True):
    """A right device, its input, and a function that diagnoses results for that input."""
    random, (x_shape, w_shape, geometry) = np.random.default_rng(seed), KINDS[kind]
    x, w = random.integers(-128, 128, x_shape, np.int8), random.integers(-127, 128, w_shape, np.int8)
    bias, count = random.integers(-9000, 9000, len(w)), len(w) if per_channel else 1
    multiplier, shift = random.integers(2**30, 2**31, count), 10 + np.arange(count) % 2
    terms = {"bias": bias, "output": lowp.FixedPoint(multiplier, shift, zero_point=-7)}
    device = Device(w, bias, np.resize(multiplier, len(w)), np.resize(shift, len(w)), 11, -7, **geometry)
    if kind == "product":
        layer = lowp.prepare(w[:, 0, 0].T, a_zero_point=11, **terms)
        return device, x, lambda y: lowp.diagnose(y.reshape(60, 10), layer, x[0, :, 0])
    conv = lowp.prepare_conv2d(w, x_zero_point=11, **geometry, **terms)
    return device, x, lambda y: lowp.diagnose(y, conv, x)


def faults(report):
    return {cause.partition("+")[2] for cause in report.causes}


PLANTED = [
    ("narrow_sum", "wraps in 16 bits", lambda device: {"sum_bits": 16}),
    ("narrow_sum", "wraps in 17 bits", lambda device: {"sum_bits": 17}),
    ("narrow_sum", "saturates in 16 bits.", lambda device: {"sum_bits": 16, "overflow": "saturates"}),
    ("narrow_sum", "saturates in 16 bits at each step", lambda device: {"sum_bits": 16, "overflow": "sticks"}),
    ("short_multiplier", "24 bits (leaving 7 and a sign)", lambda device: {"cut_bits": 24}),
    ("no_bias", "no_bias", lambda device: {"bias": 0 * device.bias}),
    ("input_zero_point", "input's zero point is 0.", lambda device: {"x_zero_point": 0}),
    ("input_zero_point", "input's zero point is -11.", lambda device: {"x_zero_point": -11}),
    ("input_zero_point", "input's zero point is 12.", lambda device: {"x_zero_point": 12}),
    ("output_zero_point", "output's zero point is 0.", lambda device: {"y_zero_point": 0}),
    ("output_zero_point", "output's zero point is -6.", lambda device: {"y_zero_point": -6}),
    ("shift", "too large by 1.", lambda device: {"right_shift": device.right_shift + 1}),
    ("shift", "too small by 2.", lambda device: {"right_shift": device.right_shift - 2}),
    ("shift", "is 10 in every channel", lambda device: {"right_shift": 0 * device.right_shift + 10}),
]


@pytest.mark.parametrize(
    ("kind", "rounding"), [("product", "floor"), ("convolution", "double"), ("depthwise", "single")]
)
@pytest.mark.parametrize(("fault", "wording", "changes"), PLANTED, ids=[wording for _, wording, _ in PLANTED])
def test_a_fault_is_named_with_its_value(kind, rounding, fault, wording, changes):
    device, x, diagnose = problem(kind)
    report = diagnose(device.but(rounding=rounding, **changes(device))(x))
    assert f"{rounding}+{fault}" in report.causes
    assert (faults(report), report.exact) == ({fault}, False)
    assert wording in str(report)


@pytest.mark.parametrize("kind", KINDS)
def test_the_right_device_has_no_fault(kind):
    device, x, diagnose = problem(kind)
    report = diagnose(device(x))
    assert (report.exact, faults(report)) == (True, {""})


@pytest.mark.parametrize("seed", range(6))
def test_any_value_of_a_layer_with_one_scale_is_found(seed):
    device, x, diagnose = problem("convolution", seed, per_channel=False)
    x_zero_point, y_zero_point, shift = np.random.default_rng(seed).integers([-128, -100, 6], [10, -8, 10]).tolist()
    assert f"input's zero point is {x_zero_point}." in str(diagnose(device.but(x_zero_point=x_zero_point)(x)))
    assert f"output's zero point is {y_zero_point}." in str(diagnose(device.but(y_zero_point=y_zero_point)(x)))
    assert f"right_shift is {shift}, not 10." in str(diagnose(device.but(right_shift=[shift] * 8)(x)))


@pytest.mark.parametrize("clamp", [(-7, 127), (3, 127)], ids=["kept", "moved"])
def test_a_wrong_output_zero_point_under_a_relu(clamp):
    device, x, _ = problem("product")
    stage = lowp.FixedPoint(device.multiplier, device.right_shift, zero_point=-7, clamp=(-7, None))
    conv = lowp.prepare_conv2d(device.w, x_zero_point=11, bias=device.bias, output=stage)
    assert "output's zero point is 3." in str(lowp.diagnose(device.but(y_zero_point=3, clamp=clamp)(x), conv, x))


def test_the_faults_of_a_device_that_stands_in_for_a_float_scale():
    device, x, _ = problem("product")
    stage = lowp.FloatScale(device.multiplier / 2.0 ** (31 + device.right_shift), zero_point=-7, rounding="away")
    conv = lowp.prepare_conv2d(device.w, x_zero_point=11, bias=device.bias, output=stage)
    for fault, changes in [("short_multiplier", {"cut_bits": 24}), ("shift", {"right_shift": device.right_shift + 1})]:
        assert f"double+{fault}" in lowp.diagnose(device.but(**changes)(x), conv, x).causes


def test_raw_sums_and_floats_have_faults_too():
    device, x, _ = problem("product")
    a, b = x[0, :, 0], device.w[:, 0, 0].T
    sums = a.astype(int) @ b
    assert "wraps in 17 bits" in str(lowp.diagnose((sums + 2**16) % 2**17 - 2**16, lowp.prepare(b), a))
    assert "zero point is 0." in str(lowp.diagnose(sums, lowp.prepare(b, a_zero_point=np.arange(60)), a))
    layer = lowp.prepare(b, output=lowp.Dequantize(0.5, row_scale=np.arange(60), float_bias=device.bias))
    assert faults(lowp.diagnose(sums * 0.5 * np.arange(60)[:, None], layer, a)) == {"no_bias"}


@pytest.mark.parametrize("kind", ["convolution", "depthwise"])
def test_misplaced_padding(kind):
    device, x, diagnose = problem(kind)
    padding = tuple(pair[::-1] for pair in device.padding)
    report = diagnose(device.but(padding=padding)(x))
    assert faults(report) == {"misplaced_padding"}
    assert f"the padding is {padding}" in str(report)


@pytest.mark.parametrize("order", [(0, 3, 1, 2), (0, 2, 1, 3)])
def test_layout_whether_or_not_the_shape_shows_it(order):
    device, x, diagnose = problem("convolution")
    y = device.but(rounding="floor")(x)
    for observed in (y.transpose(order), y.transpose(order).reshape(y.shape)):
        report = diagnose(observed)
        assert (report.causes, report.exact) == (["floor+layout"], False)
        assert f"in the order {order}" in str(report)


@pytest.mark.parametrize("kind", KINDS)
def test_a_miss_is_offered_only_if_it_is_near(kind):
    device, x, diagnose = problem(kind)
    for far in (
        np.random.default_rng(0).integers(-128, 128, device(x).shape),
        device.but(w=device.w[:, ::-1, :, ::-1])(x),
    ):
        assert diagnose(far).causes == []
        assert "Nearest" not in str(diagnose(far))
        assert " fits " not in str(diagnose(far))
    y = device.but(sum_bits=16)(x)
    y.flat[7] ^= 64
    assert "double+narrow_sum (1 wrong if the sum wraps in 16 bits)" in str(diagnose(y))


@pytest.mark.parametrize("rounding", ["double", "single"])
@pytest.mark.parametrize("cut_bits", [16, 17, 20])
def test_the_probe_does_not_take_a_cut_multiplier_for_q15(cut_bits, rounding):
    stage, bias = lowp.FixedPoint.from_scale([0.25, 0.001003]), np.array([0, 120_100])
    w, x = np.ones((2, 1, 1, 1), np.int8), np.arange(-128, 128, dtype=np.int8).reshape(1, -1, 1, 1)
    device = Device(w, bias, stage.multiplier, stage.right_shift, cut_bits=cut_bits, rounding=rounding)
    report = lowp.diagnose(device(x), lowp.prepare_conv2d(w, bias=bias, output=stage), x)
    assert report.causes == [f"{rounding}+short_multiplier"]
    assert f"{cut_bits} bits" in str(report)
